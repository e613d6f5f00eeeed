"""A compiled grammar, and the matcher that says which of a model's tokens it allows next."""

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from despina_backends.llm.grammar.checks import (
    AsJson,
    BareInputCheck,
    Check,
    ParameterCheck,
    QuotedInputCheck,
    RepeatCheck,
)
from despina_backends.llm.grammar.lark import ByteMatcher, compile_matcher, require_no_error
from despina_backends.llm.grammar.limits import GrammarError, TimeMeter, blaming, is_wide
from despina_backends.llm.grammar.notation import JSON, JsonReader
from despina_backends.llm.grammar.states import Arguments, State, TaggedArguments, Text
from despina_backends.llm.grammar.writer import write_grammar
from despina_backends.llm.tokenizer import Vocabulary

_MAX_CHECKED_TOKENS = 128


def special_ids_in(vocabulary: Vocabulary, markers: str) -> frozenset[int]:
    data = markers.encode()
    return frozenset(token_id for token_id in vocabulary.special_ids if vocabulary.bytes_of(token_id) in data)


class GrammarTokenizer:
    """A model's vocabulary, with the attributes that llguidance's `TokenizerWrapper` reads.

    The special tokens in `markers` are plain bytes to a grammar. No grammar allows any other special token.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, eos_ids: frozenset[int], vocab_size: int, markers: str) -> None:
        self._vocabulary = vocabulary
        self.eos_ids = eos_ids
        self.eos_token_id = min(eos_ids, default=vocab_size)
        self.tokens = [*vocabulary.all_bytes(vocab_size), b"<end>"]
        hidden = vocabulary.special_ids - special_ids_in(vocabulary, markers)
        self.special_token_ids = sorted(
            token_id for token_id in {*hidden, *eos_ids, vocab_size} if token_id <= vocab_size
        )
        self._single = {data: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}
        self._hidden = frozenset(self.special_token_ids)
        self.single_byte_ids = list(self._single.values())
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def foreign_ids(self, markers: str) -> frozenset[int]:
        """The special tokens that are markers only of other formats."""
        return self._vocabulary.special_ids - self._hidden - special_ids_in(self._vocabulary, markers)

    def spellings(self, markers: str) -> dict[int, list[int]]:
        """A request's own markers that are special tokens, each as the plain tokens of its text."""
        hidden = (special_ids_in(self._vocabulary, markers) & self._hidden) - self.eos_ids
        return {token_id: self(self._vocabulary.bytes_of(token_id)) for token_id in hidden}

    def __call__(self, data: bytes) -> list[int]:
        token_ids = self._vocabulary.encode_continuation(data.decode())
        if self._hidden.isdisjoint(token_ids) and b"".join(self.tokens[i] for i in token_ids) == data:
            return token_ids
        return [self._single[bytes([byte])] for byte in data if bytes([byte]) in self._single]


class Grammar:
    """Shared by every choice of every request that has the same reply format. Its matchers are never advanced."""

    def __init__(self, first_state: State, tokenizer: GrammarTokenizer, markers: str, param: str) -> None:
        """`param` is the request's field to blame for it."""
        self.first_state, self.tokenizer, self.param = first_state, tokenizer, param
        source = write_grammar(first_state)
        with blaming(param):
            self.byte_matcher = ByteMatcher.compile(source)
            self.matcher = compile_matcher(source, tokenizer.compiled)
        self.spellings = tokenizer.spellings(markers)
        self.foreign_ids = tokenizer.foreign_ids(markers)


class RequestGrammar:
    """One request's use of a grammar. Its choices share one allowance of time."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._meter = TimeMeter(grammar.param)
        self.first_state, self.param = grammar.first_state, grammar.param

    def new_matcher(self) -> "GrammarMatcher":
        with self._meter:
            return GrammarMatcher(self._grammar, self._meter)


class GrammarMatcher:
    """One choice's position in a grammar."""

    def __init__(self, grammar: Grammar, meter: TimeMeter) -> None:
        self._grammar = grammar
        self._meter = meter
        self._matcher = grammar.matcher.deep_copy()
        self._byte_matcher = grammar.byte_matcher.fork()
        self._checks = self._checks_of(grammar.first_state)
        self._last_ids: list[int] = []

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def allows(self, token_id: int) -> bool:
        with self._meter:
            return self._allows(token_id)

    def token_mask(self, logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        # Forced text is spelt as the tokenizer would, since a model that did not want it would pick odd pieces.
        if (forced := self.forced_tokens()) and self.allows(forced[0]):
            return np.asarray(np.arange(len(logits)) == forced[0])
        grammar = self._grammar
        with self._meter:
            words = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            require_no_error(self._matcher)
            mask = np.unpackbits(words, count=len(logits), bitorder="little").view(np.bool_)
            mask[list(grammar.spellings)] = [self._allows(token_id) for token_id in grammar.spellings]
            mask[[token_id for token_id in grammar.foreign_ids if token_id < len(mask)]] = False
            if self._checks:
                mask = self._checked_mask(mask, logits)
            mask[list(grammar.tokenizer.eos_ids)] = self._matcher.is_accepting()
            if not mask.any():
                raise GrammarError("no text can follow what has been written")
        return mask

    def forced_tokens(self) -> list[int]:
        """The first of the tokens that the grammar leaves no choice about."""
        with self._meter:
            data = self._byte_matcher.forced()
        return self._grammar.tokenizer.compiled.tokenize_partial(data, self._last_ids)[0] if data else []

    def advance(self, token_id: int) -> None:
        self._last_ids = self._grammar.spellings.get(token_id, [token_id])
        data = self._grammar.tokenizer.tokens[token_id]
        with self._meter:
            self._matcher.consume_tokens(self._last_ids)
            require_no_error(self._matcher)
            self._byte_matcher.advance(data)
            for check in self._checks:
                check.advance(data)
        self._checks = [check for check in self._checks if not check.is_done]
        self._meter.count_token()

    def enter(self, state: State, text: str) -> None:
        """The reply has come to `state`, and has given it `text`."""
        with self._meter:
            for check in self._checks_of(state):
                check.advance(text.encode())
                self._checks += [] if check.is_done else [check]

    def _allows(self, token_id: int) -> bool:
        if token_id in self._grammar.tokenizer.eos_ids:
            return self._matcher.is_accepting()
        if token_id in self._grammar.foreign_ids:
            return False
        spelling = self._grammar.spellings.get(token_id, [token_id])
        return self._matcher.validate_tokens(spelling) == len(spelling) and self._passes_checks(token_id)

    def _checks_of(self, state: State) -> list[Check]:
        match state:
            case Arguments(input=language) if language:
                return [QuotedInputCheck(language.matcher.fork(), _as_json(state))]
            case TaggedArguments(input=language) if language:
                return [BareInputCheck(language.matcher.fork(), state)]
            case TaggedArguments(parameters=parameters) if is_wide(parameters):
                return [ParameterCheck(state)]
            case Arguments(value=value) | Text(value=value) if value and value.needs_check:
                return [RepeatCheck(value, self._byte_matcher, _as_json(state))]
        return []

    def _passes_checks(self, token_id: int) -> bool:
        return all(check.allows(self._grammar.tokenizer.tokens[token_id]) for check in self._checks)

    def _checked_mask(self, mask: NDArray[np.bool_], logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        """A check takes one token at a time, so it gets the likeliest, and the single bytes, which spell any text."""
        token_ids = np.flatnonzero(mask)
        if len(token_ids) > _MAX_CHECKED_TOKENS:
            token_ids = token_ids[np.argpartition(logits[token_ids], -_MAX_CHECKED_TOKENS)[-_MAX_CHECKED_TOKENS:]]
        candidates = {*token_ids.tolist(), *(each for each in self._grammar.tokenizer.single_byte_ids if mask[each])}
        checked = np.zeros_like(mask)
        checked[list(filter(self._passes_checks, candidates))] = True
        return checked


def _as_json(state: State) -> AsJson:
    if isinstance(state, Arguments) and state.notation != JSON:
        return AsJson(JsonReader(state.notation, state.end))
    return AsJson()
