"""Structured output: compile a request's reply format, hold each choice to it, and parse its reasoning and calls."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import chain

import msgspec
import numpy as np

from despina_backends.llm.grammar.lark import spell_tokens
from despina_backends.llm.grammar.limits import blaming, run_on_deep_stack
from despina_backends.llm.grammar.matcher import (
    Grammar,
    GrammarMatcher,
    GrammarTokenizer,
    RequestGrammar,
    special_ids_in,
)
from despina_backends.llm.parsers.formats import THINKING_MARKERS, TOOL_FORMATS
from despina_backends.llm.parsers.reply_format import ReplyFormat, first_state
from despina_backends.llm.parsers.reply_parser import ReplyParser
from despina_backends.llm.runners.base import Logits, LogitsRow, on_host
from despina_backends.llm.task import Task
from despina_backends.llm.tokenizer import Vocabulary
from despina_wire.errors import RequestError
from despina_wire.events import Delta

_MAX_CACHED_FORMAT_BYTES = 1 << 18
_ALL_MARKERS = "\0".join([*chain(*THINKING_MARKERS), *(each.markers for each in TOOL_FORMATS.values())])


def constraining_format(task: Task) -> ReplyFormat | None:
    """The task's reply format if that needs a grammar, beside which some fields are refused."""
    if not (task.reply_format and task.reply_format.needs_grammar):
        return None
    for name in ("min_tokens", "ignore_eos"):
        if getattr(task.sampling, name):
            raise RequestError(f"'{name}' cannot be honoured where tools or a schema decide the reply's end.", name)
    return task.reply_format


class GrammarCompiler:
    """Compiles reply formats for one model, and caches the latest."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: frozenset[int], vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = GrammarTokenizer(vocabulary, eos_ids, vocab_size, _ALL_MARKERS)
        self._compile_cached = lru_cache(maxsize=16)(self._compile)

    def compile(self, reply_format: ReplyFormat) -> RequestGrammar:
        """This may take seconds, in which it holds the GIL only briefly."""
        encoded = msgspec.json.encode(reply_format)
        is_small = len(encoded) < _MAX_CACHED_FORMAT_BYTES
        return RequestGrammar(self._compile_cached(encoded) if is_small else self._compile(encoded))

    def _compile(self, encoded: bytes) -> Grammar:
        def work() -> Grammar:
            reply_format = msgspec.json.decode(encoded, type=ReplyFormat)
            constraint, schema = reply_format.constraint, reply_format.schema
            param = reply_format.names.tools if schema is None else reply_format.names.response_format
            param = constraint.param if constraint else param
            markers = reply_format.markers
            if constraint and constraint.kind == "lark":
                with blaming(param):
                    constraint.source, named = spell_tokens(constraint.source, self._vocabulary.bytes_of)
                markers = "\0".join([markers, *named])
            return Grammar(first_state(reply_format), self._tokenizer, markers, param)

        return run_on_deep_stack(work)


class StructuredOutput:
    """One choice's grammar matcher and reply parser. It wraps the sampler, and reads the detokenizer's text."""

    def __init__(self, reply_format: ReplyFormat, vocabulary: Vocabulary, grammar: RequestGrammar | None) -> None:
        self._thinking = reply_format.thinking
        self._vocabulary = vocabulary
        self._grammar = grammar
        state = grammar.first_state if grammar else first_state(reply_format)
        self._parser = ReplyParser(state, reply_format.tool_format.ids.new)
        self._forced_end: list[int] = []
        """What is left to write of the end marker, once the thinking budget is spent."""
        self._hides_reasoning = self._thinking is not None and not self._thinking.is_shown
        self.marker_ids = special_ids_in(vocabulary, reply_format.markers)
        """Special tokens that the parser must see."""
        self.num_reasoning_tokens = 0
        self.hides_last_token = False

    @cached_property
    def _matcher(self) -> GrammarMatcher | None:
        """Made with the first token, when an error ends only this request."""
        return self._grammar.new_matcher() if self._grammar else None

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and self._matcher.is_complete

    @property
    def has_finished_calls(self) -> bool:
        return self._parser.has_finished_calls

    def sample(self, row: LogitsRow, sample: Callable[[LogitsRow], int], between_characters: bool) -> int | None:
        """The next token, or `None` if the model has made its calls and wants to go on with anything but another.

        Checking one token costs far less than masking all, so the mask is made only when an unmasked sample breaks
        the grammar.
        """
        if forced := self.forced_end(between_characters):
            return forced[0]
        token_id = sample(row)
        if self.allows(token_id):
            return token_id
        return None if self.has_finished_calls else sample(self.masked(on_host(row)))

    def forced_end(self, between_characters: bool) -> list[int]:
        """The tokens that must come next, since the thinking budget is spent."""
        if self._thinking and between_characters and not self._forced_end and self._has_spent_budget():
            self._forced_end = self._vocabulary.encode_continuation(self._thinking.end)
        return self._forced_end

    def allows(self, token_id: int) -> bool:
        return self._matcher is None or self._matcher.allows(token_id)

    def masked(self, logits: Logits) -> Logits:
        return np.where(self._matcher.token_mask(logits), logits, -np.inf) if self._matcher else logits

    def forced_tokens(self) -> list[int]:
        """Tokens that are all but sure to come next."""
        return self._forced_end or (self._matcher.forced_tokens() if self._matcher else [])

    def add(self, token_id: int, text: str, out: Delta) -> None:
        self._forced_end = self._forced_end[1:]
        if self._matcher:
            self._matcher.advance(token_id)
        was_reasoning, before = self._parser.is_reasoning, self._parser.state
        self._parser.add(text, out)
        if self._matcher and self._parser.state is not before:
            self._matcher.enter(self._parser.state, self._parser.first_text)
        if not self._parser.is_reasoning:
            self._forced_end = []
        is_reasoning = was_reasoning or self._parser.is_reasoning
        self.num_reasoning_tokens += is_reasoning
        self.hides_last_token = is_reasoning and self._hides_reasoning
        self._hide_reasoning(out)

    def finish(self, text: str, out: Delta) -> None:
        """`text` is what the detokenizer still held."""
        if not self._parser.num_calls and self._grammar is None:
            self._parser.add(text, out)
        self._parser.flush(out)
        self._hide_reasoning(out)
        if self._parser.num_calls and out.finish_reason == "stop":
            out.finish_reason = "tool_calls" if self._parser.has_finished_calls else "length"

    def _hide_reasoning(self, out: Delta) -> None:
        if self._hides_reasoning:
            out.reasoning = ""

    def _has_spent_budget(self) -> bool:
        budget = self._thinking.budget if self._thinking else None
        return budget is not None and self._parser.is_reasoning and self.num_reasoning_tokens >= budget
