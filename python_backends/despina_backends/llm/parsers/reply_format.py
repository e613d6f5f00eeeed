"""What a reply may hold beside plain text, and its state machine: reasoning, then an answer, tool calls, or both.

The prompt stage works the format out, and the generate stage enforces it.
"""

from typing import Any, Literal

import msgspec

from despina_backends.llm.grammar.json_schema import SchemaReader
from despina_backends.llm.grammar.json_values import Schema
from despina_backends.llm.grammar.languages import read_language
from despina_backends.llm.grammar.limits import GrammarError, blaming
from despina_backends.llm.grammar.states import Edge, Function, Markers, State, Text
from despina_backends.llm.parsers.calls import call_edges
from despina_backends.llm.parsers.formats import EMULATED, TOOL_FORMATS
from despina_backends.llm.parsers.tool_format import ToolFormat, spellings
from despina_wire.base import Record
from despina_wire.requests import Tool
from despina_wire.sampling import OWN_NAMES, Constraint, FieldNames

_CUSTOM_TOOL_PARAMETERS = {"properties": {"input": {"type": "string"}}, "required": ["input"]}


class Thinking(Record, kw_only=True):
    """The reasoning block, between its two markers."""

    start: str
    end: str
    state: Literal["unopened", "open", "closed"] = "unopened"
    """Where the prompt leaves the block."""
    budget: int | None = None
    is_shown: bool = True


class ReplyFormat(Record, kw_only=True):
    tool_parser: str = msgspec.field(default=EMULATED, name="dialect")
    """A key of `TOOL_FORMATS`."""
    thinking: Thinking | None = None
    tools: list[Tool] = []
    must_call: bool = False
    many_calls: bool = True
    ends_at_a_call: bool = False
    """No call is allowed, but the model has seen some, and may begin one."""
    schema: dict[str, Any] | None = None
    constraint: Constraint | None = None
    """For the answer, in place of a schema."""
    names: FieldNames = OWN_NAMES

    @property
    def tool_format(self) -> ToolFormat:
        return TOOL_FORMATS[self.tool_parser]

    @property
    def markers(self) -> str:
        """The texts that its parser looks for. The special tokens in them are not hidden from it."""
        thinking = (self.thinking.start, self.thinking.end) if self.thinking else ()
        own = (self.tool_format.markers,) if self.needs_grammar else self.tool_format.answer_tags
        return "\0".join([*thinking, *own])

    @property
    def needs_grammar(self) -> bool:
        constrains_answer = self.schema is not None or self.constraint is not None
        return bool(self.tools or self.ends_at_a_call or constrains_answer or self.tool_format.answer_marker)


def first_state(reply_format: ReplyFormat) -> State:
    body, thinking = _body(reply_format), reply_format.thinking
    if thinking is None or thinking.state == "closed":
        return body
    reasoning = Text("reasoning", {thinking.end: Edge(body)}, may_end=not reply_format.needs_grammar)
    if reply_format.tool_format.calls_while_reasoning:
        openings = spellings(reply_format.tool_format.opening)
        reasoning.edges |= {marker: edge for marker, edge in body.edges.items() if marker in openings}
    if thinking.state == "open":
        return reasoning
    opening = {thinking.start.lstrip(" ") or thinking.start: Edge(reasoning)}
    if isinstance(body, Markers):
        return Markers(opening | body.edges, body.otherwise)
    return Markers(opening, body)


def answer_state(first: State, thinking: Thinking) -> State | None:
    """Where the reasoning's end marker leads, if the reply can reason."""
    if thinking.state == "closed":
        return None
    assert isinstance(first, Markers | Text)
    reasoning = first if thinking.state == "open" else first.edges[thinking.start.lstrip(" ") or thinking.start].target
    return reasoning.edges[thinking.end].target if isinstance(reasoning, Text) else None


def _body(reply_format: ReplyFormat) -> Markers | Text:
    form, reader = reply_format.tool_format, SchemaReader()
    functions = [_function(tool, reader, reply_format.names.tools) for tool in reply_format.tools]
    with blaming(reply_format.names.tools):
        calls = call_edges(form, functions, reply_format.many_calls, reader.budget) if functions else {}
    if reply_format.must_call:
        # A preamble could put the call off forever.
        return Markers({marker: edge for marker, edge in calls.items() if marker != form.preamble_marker})
    answer = _answer(reply_format, reader)
    if form.answer_marker:
        return Markers(calls | {form.answer_marker: Edge(answer)})
    tags = dict.fromkeys(form.answer_tags, Edge(answer))
    if answer.value is None and answer.language is None:
        answer.edges = calls | tags
        if reply_format.ends_at_a_call:
            answer.edges = dict.fromkeys(call_edges(form, [], False, reader.budget), Edge(Markers(may_end=True))) | tags
        # A model whose reasoning the budget cut short may still write the end marker later.
        if reply_format.thinking and reply_format.thinking.budget is not None:
            answer.edges[reply_format.thinking.end] = Edge(answer)
        return answer
    # The grammar's lexer does not backtrack, so it cannot tell a call in bare JSON from the answer.
    calls = {marker: edge for marker, edge in calls.items() if not marker.startswith("{")} | tags
    return Markers(calls, answer) if calls or reply_format.thinking else answer


def _function(tool: Tool, reader: SchemaReader, param: str) -> Function:
    if tool.input_constraint is None:
        with blaming(param, f"The schema of {tool.name} in '{param}'"):
            return Function(tool.name, *reader.parameters(tool), tool.strict, None)
    with blaming(param, f"The grammar of {tool.name} in '{param}'"):
        reader.budget.tick()
        parameters = reader.parameters(Tool(name=tool.name, parameters=_CUSTOM_TOOL_PARAMETERS))
        return Function(tool.name, *parameters, tool.strict, read_language(tool.input_constraint))


def _answer(reply_format: ReplyFormat, reader: SchemaReader) -> Text:
    answer, constraint = Text("answer", may_end=True), reply_format.constraint
    with blaming(constraint.param if constraint else reply_format.names.response_format):
        if constraint and constraint.kind != "json":
            answer.language = read_language(constraint)
        elif (schema := _parsed(constraint.source) if constraint else reply_format.schema) is not None:
            answer.value = reader.read(schema)
    return answer


def _parsed(source: str) -> Schema:
    try:
        return msgspec.json.decode(source, type=Schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise GrammarError(str(error)) from None
