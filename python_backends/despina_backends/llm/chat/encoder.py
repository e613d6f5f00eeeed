"""Encode a rendered chat so that only the template's own special tokens are special."""

import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer


class ChatEncoder:
    """`escape` hides the special tokens typed in a request from the template, and `encode_chat` spells them out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._specials = {token_id: token for token_id, token in added.items() if token.special}
        self._ids = {token.content: token_id for token_id, token in self._specials.items()}
        self._special = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        # No request can guess it, and no template filter changes digits.
        self._mark = f"{secrets.randbelow(10**30):030}"
        self._escaped = re.compile(rf"{self._mark}(\d{{10}})")

    def encode(self, text: str, add_special_tokens: bool, with_offsets: bool = False) -> Encoding:
        # Unlike `Tokenizer.encode`, these release the GIL.
        encode_batch = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
        encoding: Encoding = encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return encoding

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: f"{self._mark}{self._ids[match[0]]:010}", value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def has_escapes(self, rendered: str) -> bool:
        return self._mark in rendered

    def encode_chat(self, rendered: str, add_special_tokens: bool) -> list[int]:
        if not self.has_escapes(rendered):
            return list(self.encode(rendered, add_special_tokens).ids)
        aliased = self._special.sub(lambda match: self._alias(self._ids[match[0]]), rendered)
        text = self._escaped.sub(lambda match: str(self._specials[int(match[1])].content), aliased)
        tokenizer, true_ids = self._literal
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return [true_ids.get(token_id, token_id) for token_id in encoding.ids]

    def _alias(self, token_id: int) -> str:
        return f"<{self._mark}:{token_id}>"

    @cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokenizer that reads special tokens as text and knows them by alias instead, and each alias's true id.

        Encoding the stretches between special tokens one by one would be simpler, but SentencePiece would then
        start each with a space.
        """
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(self._alias(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for token_id, token in self._specials.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._alias(token_id)): token_id for token_id in self._specials}
