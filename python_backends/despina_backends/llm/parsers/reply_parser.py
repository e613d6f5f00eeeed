"""Run a reply's state machine over its text as it streams, and give the reasoning, the answer and the tool calls."""

import json
import re
from collections.abc import Callable

from despina_backends.llm.detokenizer import StopMatcher
from despina_backends.llm.grammar.states import Arguments, Edge, Markers, State, Text
from despina_wire.events import CallDelta, Delta

_JSON_STRUCTURE = re.compile(r'[{}"\\]')
_MAX_GAP = 8


class ReplyParser:
    """Holds back only a marker's length and trailing whitespace. How the text is split makes no difference."""

    def __init__(self, state: State, new_id: Callable[[], str]) -> None:
        self._new_id = new_id
        self.num_calls = 0
        self.first_text = ""
        """What the current state got of the text in which it began."""
        self._enter(state, trims_start=isinstance(state, Text) and state.channel == "reasoning")

    @property
    def is_reasoning(self) -> bool:
        return isinstance(self.state, Text) and self.state.channel == "reasoning"

    @property
    def has_finished_calls(self) -> bool:
        return bool(self.num_calls) and isinstance(self.state, Markers) and self.state.may_end

    def add(self, text: str, out: Delta) -> None:
        while text:
            before = self.state
            match self.state:
                case Text():
                    text = self._read_text(self.state, text, out)
                case Markers():
                    text = self._read_marker(self.state, text, out)
                case Arguments():
                    text = self._read_arguments(self.state, text, out)
            if self.state is not before:
                self.first_text = text

    def flush(self, out: Delta) -> None:
        """Release what was held in case it began a marker, and the whitespace that is all of a cut-off reasoning."""
        if isinstance(self.state, Markers) and self.state.otherwise and not self.num_calls:
            self.add(self._fall_back(self.state.otherwise, out), out)
        if isinstance(self.state, Text) and self.state.channel in ("answer", "reasoning"):
            self._write(self.state, self._markers.flush(), out)
            if self.state.channel == "answer" and not self._trims_start:
                out.text += "".join(self._spaces)
            elif self.is_reasoning and self._trims_start:
                out.reasoning += "".join(self._spaces)

    def _enter(self, state: State, *, trims_start: bool) -> None:
        self.state = state
        self._trims_start = trims_start and not _is_verbatim(state)
        self._held = ""
        self._spaces: list[str] = []
        self._markers = StopMatcher(state.edges if isinstance(state, Text) else ())
        self._depth, self._in_string, self._escaped_at = 0, False, -1

    def _follow(self, edge: Edge, out: Delta) -> None:
        if edge.call:
            out.calls.append(CallDelta(self.num_calls, id=self._new_id(), name=edge.call))
            self.num_calls += 1
        self._write_arguments(edge.arguments, out)
        self._enter(edge.target, trims_start=True)

    def _read_marker(self, state: Markers, text: str, out: Delta) -> str:
        self._held += text
        start = self._held if _is_verbatim(state.otherwise) else self._held[:_MAX_GAP].lstrip() + self._held[_MAX_GAP:]
        for marker, edge in state.edges.items():
            if start.startswith(marker):
                self._follow(edge, out)
                return start[len(marker) :]
        if not start or any(marker.startswith(start) for marker in state.edges):
            return ""
        if state.otherwise is None:
            raise ValueError("The reply left its grammar.")
        return self._fall_back(state.otherwise, out)

    def _fall_back(self, state: State, out: Delta) -> str:
        held = self._held
        self._enter(state, trims_start=self._trims_start)
        if isinstance(state, Text) and state.channel == "string":
            self._write_arguments('"', out)
        return held

    def _read_text(self, state: Text, text: str, out: Delta) -> str:
        self._write(state, self._markers.add(text), out)
        if self._markers.matched is None:
            return ""
        if state.channel == "string":
            self._write_arguments('"', out)
        rest = self._markers.rest
        self._follow(state.edges[self._markers.matched], out)
        return rest

    def _write(self, state: Text, text: str, out: Delta) -> None:
        match state.channel:
            case "answer":
                out.text += self._trimmed(text, state)
            case "reasoning":
                out.reasoning += self._trimmed(text, state)
            case "string":
                self._write_arguments(json.dumps(text, ensure_ascii=False)[1:-1], out)
            case "arguments":
                self._write_arguments(text, out)

    def _trimmed(self, text: str, state: Text) -> str:
        """Whitespace next to a marker is the format's, and not the reply's."""
        if self._trims_start and text.strip():
            text, self._spaces, self._trims_start = text.lstrip(), [], False
        body = text.rstrip() if state.edges or self._trims_start else text
        if not body:
            self._spaces.append(text)
            return ""
        spaces, self._spaces = self._spaces, [text[len(body) :]]
        return "".join(spaces) + body

    def _read_arguments(self, state: Arguments, text: str, out: Delta) -> str:
        text = text if self._depth else text.lstrip()
        for match in _JSON_STRUCTURE.finditer(text):
            if match.start() == self._escaped_at:
                continue
            if match[0] == "\\":
                self._escaped_at = match.end()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    self._write_arguments(text[: match.end()], out)
                    self._enter(state.then, trims_start=True)
                    return text[match.end() :]
        self._escaped_at -= len(text)
        self._write_arguments(text, out)
        return ""

    def _write_arguments(self, text: str, out: Delta) -> None:
        if text and out.calls:
            out.calls[-1].arguments += text
        elif text:
            out.calls.append(CallDelta(self.num_calls - 1, text))


def _is_verbatim(state: State | None) -> bool:
    return isinstance(state, Text) and state.is_verbatim
