"""A reply as a state machine. Markers, which are literal strings such as `<tool_call>`, lead from state to state."""

from dataclasses import dataclass, field
from typing import Literal

from despina_backends.llm.grammar.json_values import Value
from despina_backends.llm.grammar.languages import Language
from despina_backends.llm.grammar.lark import ByteMatcher
from despina_backends.llm.grammar.notation import Notation

Channel = Literal["reasoning", "answer", "key"]
"""`key` is the name of an argument that the schema does not list."""


@dataclass(frozen=True)
class Edge:
    """Where a marker leads, and what it adds to the reply's tool calls."""

    target: "State"
    call: str = ""
    """The tool whose call this marker begins."""
    arguments: str = ""
    """JSON that this marker stands for."""


@dataclass(eq=False)
class Markers:
    """After a little whitespace, one of the markers comes next.

    One may be the start of another only if its next character tells them apart, as with the names of two tools.
    """

    edges: dict[str, Edge] = field(default_factory=dict)
    otherwise: "State | None" = None
    """Reads the text instead, if it starts with no marker."""
    may_end: bool = False


@dataclass(eq=False, kw_only=True)
class TaggedArguments(Markers):
    """Before a call's first parameter. The grammar lets each come once, in any order; the parser needs no such rule."""

    parameters: dict[str, "State"]
    """For each marker, the state that reads the value, and leads on to `between`."""
    required: list[str]
    between: Markers
    closer: str
    value_end: str
    padding: str
    may_repeat: bool
    input: Language | None
    input_start: str
    """A pattern for the tags before the input."""


@dataclass(eq=False)
class Text:
    """Text for a channel, or for none, up to the first marker. One of the last three fields may constrain it."""

    channel: Channel | None
    edges: dict[str, Edge] = field(default_factory=dict)
    may_end: bool = False
    value: Value | None = None
    language: Language | None = None
    pattern: str = ""

    @property
    def is_verbatim(self) -> bool:
        """Whitespace before it is part of it."""
        return self.language is not None and self.language.may_start_with_space


@dataclass(eq=False)
class Arguments:
    """A call's arguments, which their own closing bracket ends, or else one of them, up to `end`."""

    value: Value
    then: "State"
    notation: Notation
    end: str = ""
    padding: str = ""
    """May come before `end`."""
    input: Language | None = None


@dataclass(eq=False)
class BareValue:
    """An argument up to `end`, in which a string has no quotes and no escapes."""

    value: Value
    then: "State"
    notation: Notation
    end: str
    padding: str
    """Where this comes just before `end`, it is no part of the value."""
    others: ByteMatcher | None = None
    """Takes its values that are no strings, with their end. A text that could be either is read as one of them."""


@dataclass(frozen=True)
class Function:
    """A tool, ready for a grammar."""

    name: str
    arguments: Value
    listed_arguments: Value
    """The same, unless the schema is flawed: then `arguments` is any object, and this has the names that it lists."""
    is_strict: bool
    input: Language | None
    """What its one argument, `input`, is held to."""


State = Markers | Text | Arguments | BareValue
