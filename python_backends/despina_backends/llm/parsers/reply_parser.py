"""Run a reply's state machine over its text as it streams, and give the reasoning, the answer and the tool calls."""

from collections.abc import Callable

from despina_backends.llm.detokenizer import StopMatcher
from despina_backends.llm.grammar.checks import AsJson, RepeatCheck
from despina_backends.llm.grammar.notation import JsonReader, escaped
from despina_backends.llm.grammar.states import Arguments, BareValue, Edge, Markers, State, Text
from despina_wire.events import CallDelta, Delta

_MAX_GAP = 8


class _BareReader:
    """Reads a `BareValue` as JSON. It holds text back for as long as that may be a value of another type."""

    def __init__(self, state: BareValue) -> None:
        self._state = state
        self._end = StopMatcher([state.padding + state.end, state.end])
        self._others = state.others and state.others.fork()
        self._brackets = [each for each in "[{" if self._others and self._others.accepts(each.encode())]
        self._first = ""
        """Its first character that is no space."""
        self._held = ['"']
        self.rest: str | None = None

    def read(self, text: str) -> str:
        text = self._end.add(text)
        self._held.append(text)
        self._first = self._first or text.lstrip()[:1]
        self.rest = self._end.rest if self._end.matched else None
        if self._others and self._others.accepts(text.encode()):
            self._others.advance(text.encode())
        else:
            self._others = None
        # No grammar has spaced an array or an object here, so it cannot be judged before its end.
        if self._others or any(bracket.startswith(self._first) for bracket in self._brackets):
            if self.rest is None:
                return ""
            if other := self._as_other("".join(self._held[1:])):
                return other
        (quote, *pieces), self._held = self._held, [""]
        return quote + escaped("".join(pieces)) + ("" if self.rest is None else '"')

    def _as_other(self, text: str) -> str:
        state = self._state
        text = state.notation.respell(text) if self._first in self._brackets else text
        others = state.others and state.others.fork()
        if not (others and others.accepts((text + state.end).encode(), as_end=True)):
            return ""
        value = JsonReader(state.notation, state.end).read(text)
        return value if RepeatCheck(state.value, others, AsJson()).allows(value.encode()) else ""


class ReplyParser:
    """Holds back little but a marker's length and trailing whitespace. How the text is split makes no difference."""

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
                case Arguments() | BareValue():
                    text = self._read_arguments(self.state, text, out)
            if self.state is not before:
                self.first_text = text

    def flush(self, out: Delta) -> None:
        """Release what was held in case it began a marker, and the whitespace that is all of a cut-off reasoning."""
        if isinstance(self.state, Markers) and self.state.otherwise and not self.num_calls:
            self.add(self._fall_back(self.state.otherwise), out)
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
        if isinstance(state, Arguments):
            self._reader: JsonReader | _BareReader = JsonReader(state.notation, state.end)
        elif isinstance(state, BareValue):
            self._reader = _BareReader(state)

    def _follow(self, edge: Edge, out: Delta) -> None:
        if edge.call:
            out.calls.append(CallDelta(self.num_calls, id=self._new_id(), name=edge.call))
            self.num_calls += 1
        self._write_arguments(edge.arguments, out)
        self._enter(edge.target, trims_start=True)

    def _read_marker(self, state: Markers, text: str, out: Delta) -> str:
        self._held += text
        start = self._held if _is_verbatim(state.otherwise) else self._held[:_MAX_GAP].lstrip() + self._held[_MAX_GAP:]
        if not start or any(marker != start and marker.startswith(start) for marker in state.edges):
            return ""
        if marker := max(filter(start.startswith, state.edges), key=len, default=""):
            self._follow(state.edges[marker], out)
            return start[len(marker) :]
        if state.otherwise is None:
            raise ValueError("The reply left its grammar.")
        return self._fall_back(state.otherwise)

    def _fall_back(self, state: State) -> str:
        held = self._held
        self._enter(state, trims_start=self._trims_start)
        return held

    def _read_text(self, state: Text, text: str, out: Delta) -> str:
        self._write(state, self._markers.add(text), out)
        if self._markers.matched is None:
            return ""
        rest = self._markers.rest
        self._follow(state.edges[self._markers.matched], out)
        return rest

    def _write(self, state: Text, text: str, out: Delta) -> None:
        match state.channel:
            case "answer":
                out.text += self._trimmed(text, state)
            case "reasoning":
                out.reasoning += self._trimmed(text, state)
            case "key":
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

    def _read_arguments(self, state: Arguments | BareValue, text: str, out: Delta) -> str:
        self._write_arguments(self._reader.read(text), out)
        if (rest := self._reader.rest) is None:
            return ""
        self._enter(state.then, trims_start=True)
        return rest

    def _write_arguments(self, text: str, out: Delta) -> None:
        if text and out.calls:
            out.calls[-1].arguments += text
        elif text:
            out.calls.append(CallDelta(self.num_calls - 1, text))


def _is_verbatim(state: State | None) -> bool:
    return isinstance(state, Text) and state.is_verbatim
