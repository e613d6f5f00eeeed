"""A text whose values are too large for half precision, among texts whose values are not."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from support.embedders import embed, write_embedder

TEXTS = ["a fox", "a volcano", "a hill"]


def too_large_a_word(weights, word):
    weights["embed_tokens.weight"][word, 0] = 1e5


def too_large_a_product(weights, word):
    """Only this word has anything in the first channel, which the first MLP amplifies. T5 would clamp the result."""
    layer = "encoder.block.0.layer"
    weights["shared.weight"][:, 0] = weights[f"{layer}.0.SelfAttention.o.weight"][0] = 0
    weights["shared.weight"][word, 0] = 100
    weights[f"{layer}.1.DenseReluDense.wi.weight"][0, 0] = 5000
    weights[f"{layer}.1.DenseReluDense.wo.weight"][:, 0] *= 100


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "change"), [("qwen3", too_large_a_word), ("t5", too_large_a_product)])
def test_every_text_gets_its_right_vector(tmp_path, kind, change):
    word = write_embedder(tmp_path, kind).tokenizer.convert_tokens_to_ids("volcano")
    change(weights := load_file(tmp_path / "model.safetensors"), word)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed(tmp_path, TEXTS, precision="fp16"), expected, atol=0.01)
