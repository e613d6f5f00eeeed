"""How a model writes tool calls, as data. `formats` lists the known ones, and `calls` makes a state machine of one."""

import hashlib
import re
import secrets
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from despina_backends.llm.grammar.notation import JSON, Notation

Spellings = str | tuple[str, ...]
"""One text, or several that a model may write in its place. The first is the usual one."""


def spellings(text: Spellings) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


class CallIds:
    """The ids of calls. Those that a model writes are passed over, since they repeat from one reply to the next."""

    pattern = "[a-zA-Z0-9_-]{1,64}"
    """What `$id` stands for."""

    def new(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def replayed(self, call_id: str, name: str, number: int) -> str:
        """The id of an earlier call, as the chat template takes it. `number` counts the calls before it."""
        return call_id


class NineCharacterIds(CallIds):
    """Mistral's templates refuse any others."""

    pattern = "[a-zA-Z0-9]{9}"

    def new(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def replayed(self, call_id: str, name: str, number: int) -> str:
        return call_id if re.fullmatch(self.pattern, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class NamedIds(CallIds):
    """Kimi's templates write the id in the name's place."""

    pattern = "[0-9]{1,5}"

    def replayed(self, call_id: str, name: str, number: int) -> str:
        return f"functions.{name}:{number}"


@dataclass(frozen=True)
class Tags:
    """Arguments as a pair of tags for each. A string is bare between them, and any other value is in `notation`."""

    key: str
    """With `$key`."""
    end: str
    start: Spellings = ""
    """Between the key and the value, perhaps after a space or a newline."""
    string_start: str = ""
    """In its place for a string, where the tag tells the type."""
    notation: Notation = JSON
    padding: str = ""
    """Before `end`, and no part of the value. A model may leave it out."""

    def write(self, arguments: dict[str, Any]) -> str:
        end = self.padding + self.end
        return "".join(self.key.replace("$key", key) + self._value(value) + end for key, value in arguments.items())

    def _value(self, value: Any) -> str:
        start = spellings(self.start)[0]
        return (self.string_start or start) + value if isinstance(value, str) else start + self.notation.spell(value)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are `opening`, then for each `start`, `head`, the arguments and `end`, and then `closing`.

    In these, `$name` is the tool's name and `$id` the call's id. A model may write a little whitespace, or none,
    between any two of them and in place of a newline.
    """

    opening: Spellings = ""
    start: str = ""
    head: Spellings
    arguments: Notation | Tags = JSON
    end: Spellings = ""
    separator: str | None = ""
    """Between two calls. `None` if a reply holds only one."""
    is_list: bool = False
    """The calls are in square brackets, with commas between them."""
    closing: str = ""
    ids: CallIds = field(default_factory=CallIds)

    thinking_markers: tuple[str, str] | None = None
    """For a format that has its own reasoning block."""
    calls_while_reasoning: bool = False
    """`opening` may come with the reasoning block still open, and ends it."""
    answer_marker: str = ""
    """What opens the answer. A format that has one is always held to its grammar."""
    preamble_marker: str = ""
    """What opens text that comes before a call, and ends as reasoning does."""
    answer_tags: tuple[str, ...] = ()
    """A model may write these around its answer, and they are no part of it."""

    sign: str = ""
    """A text by which to know a template of this format that cannot write its calls."""

    @property
    def markers(self) -> str:
        """All its texts, in which to look for a tokenizer's special tokens."""
        texts = [self.opening, self.start, self.head, self.end, self.separator or "", self.closing]
        texts += [self.thinking_markers or "", self.answer_marker, self.preamble_marker, self.answer_tags]
        if isinstance(syntax := self.arguments, Tags):
            texts += [syntax.key, syntax.end, syntax.start, syntax.string_start]
        else:
            texts.append(syntax.delimiter)
        return "\0".join(each for text in texts for each in spellings(text))

    def write(self, calls: list[tuple[str, str, dict[str, Any]]]) -> str:
        """Each call is what stands for its `$id`, its tool's name, and its arguments."""
        call = string.Template(f"{self.start}{spellings(self.head)[0]}${{arguments}}{spellings(self.end)[0]}")
        written = [
            call.substitute(id=call_id, name=name, arguments=self.arguments.write(arguments))
            for call_id, name, arguments in calls
        ]
        body = f"[{', '.join(written)}]" if self.is_list else (self.separator or "").join(written)
        return spellings(self.opening)[0] + body + self.closing

    def match_length(self, text: str, name: str, arguments: dict[str, Any]) -> int:
        """How much of such a call `text` holds, whitespace aside. Zero unless it has all up to the arguments' end."""
        text = "".join(text.split())
        found = (re.search(pattern, text) for pattern in self._patterns(name, arguments))
        length = max((len(match[0]) for match in found if match), default=0)
        return length and length + len(self.closing) * ("".join(self.closing.split()) in text)

    def _patterns(self, name: str, arguments: dict[str, Any]) -> Iterator[str]:
        for opening, head in product(spellings(self.opening), spellings(self.head)):
            call = opening + "[" * self.is_list + self.start + head.replace("$name", name)
            parts = "".join((call + self.arguments.write(arguments)).split()).split("$id")
            yield self.ids.pattern.join(map(re.escape, parts))
