"""Tokenize, truncate and pad the texts of a request to embed or classify, or refuse them."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from despina_backends.core.batching import Tokens
from despina_backends.llm.task import require_known
from despina_backends.llm.truncation import Affixes, cut
from despina_wire.embedding import InputsRequest
from despina_wire.errors import RequestError, context_exceeded

_SEND_TEXT = "LangChain sends text with check_embedding_ctx_length=False"
_CHARACTERS_PER_TOKEN = 16
_MARGIN_TOKENS = 128
"""A long text is read only as far as shows it to be too long. The word at that cut may split into this many more."""
_MAX_CHARACTERS = 1 << 20
"""Tokenizing takes hundreds of bytes for each."""


class EmbeddingInputProcessor:
    def __init__(self, tokenizer: Tokenizer, prompt: str, vocab_size: int, context_length: int) -> None:
        self.context_length = context_length
        self.tokenizer = tokenizer
        self.prompt = prompt
        self._vocab_size = vocab_size
        self._max_characters = max(_MAX_CHARACTERS, (context_length + _MARGIN_TOKENS) * _CHARACTERS_PER_TOKEN)
        self._affixes = Affixes.of(tokenizer)
        self._prefix, self._suffix = self._affixes
        self.num_added = len(self._prefix) + len(self._suffix)

    def read(self, request: InputsRequest) -> list[Tokens]:
        length, side = self.max_length(request.truncate_prompt_tokens, self.num_added), request.truncation_side
        return [
            np.array(self._truncated(self._token_ids(each, side, param), length, side, param), np.int32)
            for param, each in request.inputs()
        ]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """With special tokens, these are the ids that the text is embedded by."""
        if len(text) > self._max_characters:
            raise context_exceeded(self.context_length, f"has {len(text)} characters", "prompt")
        if add_special_tokens:
            return [*self._prefix, *self.encode(self.prompt + text), *self._suffix]
        return self.encode(text)

    def detokenize(self, token_ids: list[int]) -> str:
        require_known(token_ids, self._vocab_size, "tokens")
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False))

    def max_length(self, requested: int | None, num_reserved: int) -> int | None:
        """What inputs are cut to, if they may be."""
        least, param = num_reserved + 1, "truncate_prompt_tokens"
        if requested is not None and requested != -1 and requested < least:
            raise RequestError(f"'{param}' must be -1, or {least} or more.", param)
        return requested if requested is None or 0 < requested < self.context_length else self.context_length

    def _token_ids(self, given: str | list[int], side: str, param: str) -> list[int]:
        if not isinstance(given, str):
            self._check_token_ids(given, param)
            return given
        return self.with_affixes(self.read_end(given, side, param, self.prompt)[1])

    def with_affixes(self, token_ids: list[int]) -> list[int]:
        return [*self._prefix, *token_ids, *self._suffix]

    def without_affixes(self, tokens: Tokens) -> Tokens:
        return tokens[len(self._prefix) : len(tokens) - len(self._suffix)]

    def read_end(self, text: str, side: str, param: str, prompt: str = "", least: int = 0) -> tuple[str, list[int]]:
        """The text or, cut on `side`, more of it than the context or `least` tokens; and its ids after the prompt's."""
        enough = max(self.context_length, least) + _MARGIN_TOKENS
        num_characters = min(enough * _CHARACTERS_PER_TOKEN, self._max_characters)
        while True:
            token_ids = self.encode(prompt + (part := cut(text, num_characters, side)))
            if len(token_ids) > enough or num_characters >= len(text):
                return part, token_ids
            if num_characters == self._max_characters:
                raise context_exceeded(self.context_length, f"in '{param}' has {len(text)} characters", param)
            num_characters = min(4 * num_characters, self._max_characters)

    def too_long(
        self, length: int, param: str, remedy: str = "split it, or set 'truncate_prompt_tokens'"
    ) -> RequestError:
        count = length if length <= self.context_length + _MARGIN_TOKENS else "far more"
        return context_exceeded(self.context_length, f"in '{param}' has {count}; {remedy}", param)

    def _check_token_ids(self, token_ids: list[int], param: str) -> None:
        """Some clients send the ids of OpenAI's tokenizer, which would give a vector that means nothing."""
        if not (self._prefix or self._suffix):
            cause = "this model adds no special tokens by which its ids could be told from OpenAI's"
            raise RequestError(f"'{param}' must be text, since {cause}; {_SEND_TEXT}.", param)
        ends = token_ids[: len(self._prefix)] + token_ids[len(token_ids) - len(self._suffix) :]
        if ends != self._prefix + self._suffix or max(token_ids) >= self._vocab_size:
            form = ", ".join([*map(str, self._prefix), "...", *map(str, self._suffix)])
            raise RequestError(
                f"'{param}' must hold this model's own token ids, as /tokenize gives them: [{form}], each below "
                f"{self._vocab_size}. Or send text; {_SEND_TEXT}.",
                param,
            )

    def _truncated(self, token_ids: list[int], length: int | None, side: str, param: str) -> list[int]:
        if not token_ids:
            raise RequestError(f"'{param}' gives no tokens.", param)
        if length:
            return self._affixes.truncated(token_ids, length, side)
        if len(token_ids) > self.context_length:
            raise self.too_long(len(token_ids), param)
        return token_ids

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, this lets go of the GIL.
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def padded(texts: list[Tokens], pad_id: int) -> dict[str, NDArray[np.int64]]:
    """The graph's inputs, each [texts, tokens]. A text is its ids, or [tokens, 2] with each token's type too."""
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    inputs = {"token_ids": np.full(mask.shape, pad_id, np.int64), "mask": mask.astype(np.int64)}
    if (tokens := np.concatenate(texts)).ndim == 2:
        inputs["type_ids"] = np.zeros(mask.shape, np.int64)
        tokens, inputs["type_ids"][mask] = tokens.T
    inputs["token_ids"][mask] = tokens
    return inputs
