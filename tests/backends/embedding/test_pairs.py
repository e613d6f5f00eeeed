"""What a pair costs to read."""

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from despina_backends.embedding.input_processor import EmbeddingInputProcessor
from despina_backends.embedding.pairs import JoinedPairs
from despina_wire.embedding import ScoreRequest
from despina_wire.errors import RequestError


def test_a_long_query_is_not_repeated_for_any_number_of_documents():
    tokenizer = Tokenizer(WordLevel({"a": 0}))
    tokenizer.pre_tokenizer = Whitespace()
    pairs = JoinedPairs(EmbeddingInputProcessor(tokenizer, "", 1, 4096), False)
    assert len(pairs.read(ScoreRequest(queries=["a " * 1024], documents=[""] * 1024))) == 1024
    with pytest.raises(RequestError, match=r"1024 tokens with 1025 documents.*send fewer 'documents'"):
        pairs.read(ScoreRequest(queries=["a " * 1024], documents=[""] * 1025))
