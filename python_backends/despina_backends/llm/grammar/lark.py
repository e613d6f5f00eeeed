"""Grammars in llguidance's Lark syntax: compile one, and follow it byte by byte, with no model's vocabulary."""

import json
import re
from collections.abc import Callable, Collection
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from despina_backends.llm.grammar.limits import GrammarError

_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=2_000_000)
"""The default fuel, a tenth of this, is too little for a password's pattern: four lookaheads and a length."""
_END = 256
_ALLOWED = 200
"""The value of an allowed token in `compute_logit_bias`."""
_MAX_AHEAD_BYTES = 48
_MAX_SEARCH_STEPS = 200
_NAMED_TOKEN = re.compile(r'(?://|#).*|/(?:\\.|[^/\\\n])+/?|"(?:\\.|[^"\\\n])*"?|<\[(\d{1,9})\]>')
"""It also matches comments, patterns and strings, to pass over them."""
NO_FORCING = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def spell_tokens(lark: str, bytes_of: Callable[[int], bytes]) -> tuple[str, set[str]]:
    """Write each token that a grammar names by its id, as in `<[2]>`, as its text. Returns those texts too."""
    texts = set()

    def spell(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        text = bytes_of(int(match[1])).decode(errors="replace")
        if not text or "\ufffd" in text:
            raise GrammarError(f"{match[0]} is no token with a text of its own")
        texts.add(text)
        return literal(text)

    return _NAMED_TOKEN.sub(spell, lark), texts


def pack_grammars(lark: str, named: dict[str, str]) -> str:
    """A grammar, with those that it calls as `@name`.

    Left to itself, llguidance works out all the text that a grammar forces, and tokenizes it anew for every token, with
    the GIL held. `0{100000}` makes that take seconds, so `ByteMatcher` looks a short way ahead instead.
    """
    first = {"lark_grammar": f"{NO_FORCING}\n{lark}"}
    return json.dumps({"grammars": [first, *({"name": name, "lark_grammar": each} for name, each in named.items())]})


def compile_matcher(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    require_no_error(matcher)
    return matcher


def require_no_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(_summary(matcher.get_error()))


def validation_error(lark: str) -> str:
    """Empty if the grammar compiles."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return _summary(messages[0]).removeprefix("failed to compile JSON schema: ") if is_error else ""


def _summary(message: str) -> str:
    """One line of llguidance's error, without the place in a grammar that the caller never saw."""
    first = re.sub(r"^(at \d+\(\d+\): )+", "", message.strip().partition("\n")[0])
    detail = re.search(r"(?m)^error: (.*)", message)
    return f"{first[:200]} {detail[1][:100]}" if detail else first[:300]


class _Bytes:
    bos_token_id = None
    eos_token_id = _END
    special_token_ids = (_END,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, data: bytes) -> list[int]:
        return list(data)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


class ByteMatcher:
    """With 256 tokens, a mask takes microseconds."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._ahead = b""
        """Forced bytes that the matcher has read, and the model has yet to write."""

    @classmethod
    def compile(cls, grammar: str) -> "ByteMatcher":
        matcher = compile_matcher(grammar, _byte_tokenizer())
        matcher.compute_logit_bias()
        if matcher.stop_reason() == "NoExtensionBias":
            raise GrammarError("no text fits it")
        require_no_error(matcher)
        return cls(matcher)

    def fork(self) -> "ByteMatcher":
        """A copy. Call this only before any byte is read."""
        return ByteMatcher(self._matcher.deep_copy())

    def accepts(self, data: bytes, *, as_end: bool = False) -> bool:
        """Not for a matcher that `forced` has moved ahead."""
        if not data:
            return not as_end or self._matcher.is_accepting()
        tokens = [*data, _END] if as_end else list(data)
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def advance(self, data: bytes) -> None:
        unread, self._ahead = data[len(self._ahead) :], self._ahead[len(data) :]
        if unread:
            self._matcher.consume_tokens(list(unread))
            require_no_error(self._matcher)

    def forced(self) -> bytes:
        """The start of the text that the grammar leaves no choice about."""
        while len(self._ahead) < _MAX_AHEAD_BYTES:
            mask = self._matcher.compute_logit_bias()
            if mask[_END] or mask.count(_ALLOWED) != 1:
                break
            byte = mask.index(_ALLOWED)
            self._matcher.consume_token(byte)
            self._ahead += bytes([byte])
        require_no_error(self._matcher)
        return self._ahead

    def can_avoid(self, data: bytes, banned: Collection[bytes], meaning: Callable[[bytes], bytes]) -> bool:
        """Whether `data`, which fits, can go on with text whose `meaning` starts with none of `banned`."""
        unread, forced = data[len(self._ahead) :], self._ahead[len(data) :]
        if any(map(meaning(forced).startswith, banned)):
            return False
        paths = [(b"", banned)]
        for _ in range(_MAX_SEARCH_STEPS):
            if not paths:
                return False
            path, ahead = paths.pop()
            allowed = self._next_after(unread + path)
            if _END in allowed:
                return True
            for byte in allowed:
                meant = meaning(forced + path + bytes([byte]))
                if not (near := [each for each in ahead if each.startswith(meant) or meant.startswith(each)]):
                    return True
                if all(len(each) > len(meant) for each in near):
                    paths.append((path + bytes([byte]), near))
        return True

    def _next_after(self, data: bytes) -> set[int]:
        self._matcher.consume_tokens(list(data))
        mask = self._matcher.compute_logit_bias()
        self._matcher.rollback(len(data))
        return {byte for byte, bias in enumerate(mask) if bias}
