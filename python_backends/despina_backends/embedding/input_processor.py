"""Tokenize, truncate and pad the inputs of an embedding request, or refuse them."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from despina_backends.core.batching import Tokens
from despina_backends.llm.task import require_known
from despina_backends.llm.truncation import Affixes, cut
from despina_wire.embedding import EmbeddingRequest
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
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._vocab_size = vocab_size
        self._max_characters = max(_MAX_CHARACTERS, (context_length + _MARGIN_TOKENS) * _CHARACTERS_PER_TOKEN)
        self._affixes = Affixes.of(tokenizer)
        self._prefix, self._suffix = self._affixes

    def read(self, request: EmbeddingRequest) -> list[Tokens]:
        length, side = self._max_length(request.truncate_prompt_tokens), request.truncation_side
        return [
            np.array(self._truncated(self._token_ids(each, side, param), length, side, param), np.int32)
            for param, each in request.inputs()
        ]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """With special tokens, these are the ids that the text is embedded by."""
        if len(text) > self._max_characters:
            raise context_exceeded(self.context_length, f"has {len(text)} characters", "prompt")
        if add_special_tokens:
            return [*self._prefix, *self._encode(self._prompt + text), *self._suffix]
        return self._encode(text)

    def detokenize(self, token_ids: list[int]) -> str:
        require_known(token_ids, self._vocab_size, "tokens")
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _max_length(self, requested: int | None) -> int | None:
        least, param = len(self._prefix) + len(self._suffix) + 1, "truncate_prompt_tokens"
        if requested is not None and requested != -1 and requested < least:
            raise RequestError(f"'{param}' must be -1, or {least} or more.", param)
        return requested if requested is None or 0 < requested < self.context_length else self.context_length

    def _token_ids(self, given: str | list[int], side: str, param: str) -> list[int]:
        if not isinstance(given, str):
            self._check_token_ids(given, param)
            return given
        enough = self.context_length + _MARGIN_TOKENS
        num_characters = enough * _CHARACTERS_PER_TOKEN
        while True:
            token_ids = self.tokenize(cut(given, num_characters, side), add_special_tokens=True)
            if len(token_ids) > enough or num_characters >= len(given):
                return token_ids
            if num_characters == self._max_characters:
                raise context_exceeded(self.context_length, f"in '{param}' has {len(given)} characters", param)
            num_characters = min(4 * num_characters, self._max_characters)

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
            is_exact = len(token_ids) <= self.context_length + _MARGIN_TOKENS
            found = f"in '{param}' has {len(token_ids) if is_exact else 'far more'}"
            raise context_exceeded(self.context_length, f"{found}; split it, or set 'truncate_prompt_tokens'", param)
        return token_ids

    def _encode(self, text: str) -> list[int]:
        # Unlike `encode`, this lets go of the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def padded(texts: list[Tokens], pad_id: int) -> dict[str, NDArray[np.int64]]:
    """The graph's inputs, both [texts, tokens]."""
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    token_ids = np.full(mask.shape, pad_id, np.int64)
    token_ids[mask] = np.concatenate(texts)
    return {"token_ids": token_ids, "mask": mask.astype(np.int64)}
