"""Make a tool format and a request's tools into the part of a reply's state machine that reads calls."""

import json
import re
from dataclasses import replace
from functools import cache, partial

from despina_backends.llm.grammar.json_values import Object, Value
from despina_backends.llm.grammar.lark import ByteMatcher
from despina_backends.llm.grammar.limits import CompileBudget, GrammarError
from despina_backends.llm.grammar.notation import Notation
from despina_backends.llm.grammar.states import (
    Arguments,
    BareValue,
    Edge,
    Function,
    Markers,
    State,
    TaggedArguments,
    Text,
)
from despina_backends.llm.grammar.writer import write_grammar
from despina_backends.llm.parsers.tool_format import Spellings, Tags, ToolFormat, spellings

Edges = dict[str, Edge]

_UNLISTED_KEY = "[a-zA-Z0-9_.-]{1,64}"
_TAG_GAP = r"[ \n]?"


def call_edges(form: ToolFormat, tools: list[Function], many: bool, budget: CompileBudget) -> Edges:
    """The markers that begin the calls, with all that follows them. With no tools, nothing does."""
    calls, closed = Markers(), _path(form, form.closing, Markers(may_end=True))
    # A section's last marker says nothing more, and some models end their turn with it.
    closed.may_end = True
    after = _path(form, "]", closed) if form.is_list else closed
    ending = _path(form, form.end, after)
    syntax = form.arguments
    states = (
        _TagStates(syntax, ending, budget).arguments if isinstance(syntax, Tags) else partial(_whole, syntax, ending)
    )
    _link(form, calls.edges, form.start, None)
    for tool in tools:
        arguments = states(tool)
        for head in spellings(form.head):
            _link(form, calls.edges, f"{form.start}\n{head}", arguments, tool.name)
    if many and form.separator is not None:
        after.edges |= _path(form, "," if form.is_list else form.separator, calls).edges
    edges: Edges = {}
    for opening in spellings(form.opening):
        edges |= _path(form, f"{opening}\n{'[' * form.is_list}", calls).edges
    if form.preamble_marker and form.thinking_markers:
        edges[form.preamble_marker] = Edge(Text("answer", {form.thinking_markers[1]: Edge(calls)}))
    return edges


def _path(form: ToolFormat, text: Spellings, target: Markers) -> Markers:
    """The state that reads `text`, and leads to `target`."""
    first = Markers()
    for each in spellings(text):
        _link(form, first.edges, each, target)
    return first if first.edges else target


def _link(form: ToolFormat, edges: Edges, text: str, target: State | None, name: str = "") -> None:
    """Add the markers of `text` one after another, sharing those that are there already."""
    pieces = [piece.strip() for piece in re.split(r"\n|(\$id)", text) if piece and piece.strip()]
    named = next((piece for piece in pieces if "$name" in piece), None)
    for piece, following in zip(pieces, [*pieces[1:], None], strict=False):
        if piece == "$id":
            continue
        marker, call = piece.replace("$name", name), name if piece is named else ""
        between = Text(None, pattern=form.ids.pattern) if following == "$id" else Markers()
        state = edges.setdefault(marker, Edge(between if following or target is None else target, call)).target
        if isinstance(state, Markers | Text):
            edges = state.edges


def _whole(notation: Notation, ending: State, tool: Function) -> State:
    return Arguments(tool.arguments, ending, notation, input=tool.input)


class _TagStates:
    """Makes the states for arguments in tags."""

    def __init__(self, tags: Tags, ending: Markers, budget: CompileBudget) -> None:
        self._tags = tags
        ((self._closer, self._closed),) = ending.edges.items()
        self._budget = budget
        self._compile = cache(ByteMatcher.compile)

    def arguments(self, tool: Function) -> TaggedArguments:
        shapes, tags = tool.listed_arguments.objects, self._tags
        if len(shapes) != 1 and tool.is_strict:
            raise GrammarError("this model's calls cannot be held to a choice between objects")
        between = Markers()
        keys: dict[str, str] = {}
        parameters: dict[str, State] = {}
        for name, values in _properties(shapes).items():
            marker = tags.key.replace("$key", name)
            keys[marker] = f"{json.dumps(name, ensure_ascii=False)}: "
            parameters[marker] = self._opened(_either(values), between)
        others = [value for shape in shapes if shape.takes_any_key for _, value in shape.others]
        if may_repeat := bool(others and not parameters):  # The model has only the description to go by.
            marker, _, key_end = tags.key.partition("$key")
            value = Edge(self._opened(_either(others), between), arguments='": ')
            keys[marker], parameters[marker] = '"', Text("key", {key_end: value}, pattern=_UNLISTED_KEY)

        def edges(lead: str, closing: str) -> Edges:
            members = {marker: Edge(parameters[marker], arguments=lead + key) for marker, key in keys.items()}
            return members | {self._closer: replace(self._closed, arguments=closing)}

        between.edges = edges(", ", "}")
        needed = [set(shape.required) for shape in shapes]
        return TaggedArguments(
            edges("{", "{}"),
            parameters=parameters,
            required=[tags.key.replace("$key", name) for name in sorted(set.intersection(*needed) if needed else ())],
            between=between,
            closer=self._closer,
            value_end=tags.end,
            padding=tags.padding,
            may_repeat=may_repeat,
            input=tool.input,
            input_start=self._input_start(),
        )

    def _input_start(self) -> str:
        start = self._tags.string_start or spellings(self._tags.start)[0]
        return re.escape(self._tags.key.replace("$key", "input")) + (start and f"{_TAG_GAP}?{re.escape(start)}")

    def _opened(self, value: Value, after: State) -> State:
        """What follows a key."""
        tags = self._tags
        parts = [(tags.start, value)]
        if tags.string_start:
            parts = [(tags.string_start, value.strings()), (tags.start, value.without_strings())]
        states = [(starts, self._value(part, after)) for starts, part in parts if not part.is_empty]
        edges = {start: Edge(state) for starts, state in states for start in spellings(starts)}
        return edges[""].target if "" in edges else Text(None, edges, pattern=_TAG_GAP)

    def _value(self, value: Value, after: State) -> State:
        tags, strings, rest = self._tags, value.strings().scalars, value.without_strings()
        is_any_text = any(scalar.is_any_string for scalar in strings)
        # The lexer never goes back, so it would read the start of an array as a string that has a length or a pattern.
        has_containers = rest.objects or rest.arrays or any(each.types & {"object", "array"} for each in rest.scalars)
        can_be_bare = strings and not has_containers and all(scalar.bare_before(tags.end) for scalar in strings)
        if not (is_any_text or can_be_bare):
            return Arguments(value, after, tags.notation, tags.end, tags.padding)
        if rest.is_empty:
            return BareValue(value, after, tags.notation, tags.end, tags.padding)
        self._budget.tick()
        others = self._compile(write_grammar(Arguments(rest, Markers(may_end=True), tags.notation, tags.end)))
        return BareValue(value, after, tags.notation, tags.end, tags.padding, others)


def _properties(shapes: list[Object]) -> dict[str, list[Value]]:
    properties: dict[str, list[Value]] = {}
    for shape in shapes:
        for name, value in shape.properties.items():
            properties.setdefault(name, []).append(value)
    return properties


def _either(values: list[Value]) -> Value:
    return Value(
        [scalar for each in values for scalar in each.scalars],
        [shape for each in values for shape in each.objects],
        [shape for each in values for shape in each.arrays],
        any(each.needs_check for each in values),
    )
