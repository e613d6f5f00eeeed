"""Checks for the rules that llguidance cannot state. Each vets the bytes of a token that the grammar allows."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from despina_backends.llm.grammar.json_values import Array, Object, Value
from despina_backends.llm.grammar.lark import ByteMatcher, literal
from despina_backends.llm.grammar.limits import is_wide
from despina_backends.llm.grammar.notation import JsonReader, overlap
from despina_backends.llm.grammar.states import TaggedArguments

_ESCAPES = {
    **{f"\\u{code:04x}".encode(): bytes([code]) for code in (*range(0x20), 0x7F)},
    **{json.dumps(character)[1:-1].encode(): character.encode() for character in '"\\\b\f\n\r\t'},
}
"""Those that the grammar of a JSON string allows."""
_ESCAPE = re.compile(rb"\\u....|\\[^u]")
_WHOLE_CHARACTERS = re.compile(rb'(?:[^"\\]|\\u....|\\[^u])*')
_STRUCTURE = re.compile(rb'[{}\[\],"\\]')


class Check(ABC):
    is_done = False

    @abstractmethod
    def allows(self, data: bytes) -> bool: ...

    @abstractmethod
    def advance(self, data: bytes) -> None: ...


class AsJson:
    """Gives a check the JSON that a reply's bytes stand for. With no reader, they are JSON already.

    A token may hold a part of a character, so the reader gets each byte as a character of Latin-1.
    """

    def __init__(self, reader: JsonReader | None = None) -> None:
        self._reader = reader

    def advance(self, data: bytes) -> bytes:
        return self._reader.read(data.decode("latin-1")).encode("latin-1") if self._reader else data

    def after(self, data: bytes) -> tuple[bytes, "AsJson"]:
        """What `data` would give, and a copy that has read it."""
        fork = AsJson(copy(self._reader)) if self._reader else self
        return fork.advance(data), fork

    def meanings(self) -> list[bytes]:
        return [each.encode("latin-1") for each in self._reader.meanings()] if self._reader else [b""]


class _InputCheck(Check):
    """Holds a custom tool's one argument to its own grammar, whatever way the call wraps it."""

    _opening: re.Pattern[bytes]

    def __init__(self, matcher: ByteMatcher) -> None:
        self._matcher = matcher
        self._is_inside = False
        self._held = b""

    def allows(self, data: bytes) -> bool:
        if (inside := self._inside(data)) is None:
            return True
        text, held = self._split(inside)
        return self._matcher.accepts(text, as_end=True) if held is None else self._can_go_on(text, held)

    def advance(self, data: bytes) -> None:
        if (inside := self._inside(data)) is None:
            self._held += data
            return
        text, held = self._split(inside)
        self._matcher.advance(text)
        self._is_inside, self._held, self.is_done = True, held or b"", held is None

    def _inside(self, data: bytes) -> bytes | None:
        written = self._held + data
        if self._is_inside:
            return written
        opening = self._opening.search(written)
        return written[opening.end() :] if opening else None

    @abstractmethod
    def _split(self, written: bytes) -> tuple[bytes, bytes | None]:
        """The input's text, and the bytes whose meaning is still open; `None` for those if the input has ended."""

    @abstractmethod
    def _can_go_on(self, text: bytes, held: bytes) -> bool: ...


class QuotedInputCheck(_InputCheck):
    """For an input in a string, which this reads as JSON's."""

    _opening = re.compile(rb'"input": "')

    def __init__(self, matcher: ByteMatcher, as_json: AsJson) -> None:
        super().__init__(matcher)
        self._as_json = as_json

    def allows(self, data: bytes) -> bool:
        text, after = self._as_json.after(data)
        return any(map(super().allows, (text + meaning for meaning in after.meanings())))

    def advance(self, data: bytes) -> None:
        super().advance(self._as_json.advance(data))

    def _split(self, written: bytes) -> tuple[bytes, bytes | None]:
        rest = _WHOLE_CHARACTERS.sub(b"", written, count=1)
        text = _ESCAPE.sub(lambda escape: _ESCAPES[escape[0].lower()], written[: len(written) - len(rest)])
        return text, (None if rest.startswith(b'"') else rest)

    def _can_go_on(self, text: bytes, held: bytes) -> bool:
        endings = [meant for escape, meant in _ESCAPES.items() if escape.startswith(held.lower())] if held else [b""]
        return any(self._matcher.accepts(text + ending) for ending in endings)


class BareInputCheck(_InputCheck):
    """For an input between tags."""

    def __init__(self, matcher: ByteMatcher, state: TaggedArguments) -> None:
        super().__init__(matcher)
        self._opening = re.compile(state.input_start.encode())
        self._end = state.value_end.encode()
        self._padding = state.padding.encode()

    def _split(self, written: bytes) -> tuple[bytes, bytes | None]:
        text, end, _ = written.partition(self._end)
        if end:
            return text.removesuffix(self._padding), None
        held = overlap(written, self._padding + self._end) or overlap(written, self._end)
        return written.removesuffix(held), held

    def _can_go_on(self, text: bytes, held: bytes) -> bool:
        return self._matcher.accepts(text + held) or (bool(held) and self._matcher.accepts(text, as_end=True))


class ParameterCheck(Check):
    """Each tagged parameter comes once, and the required ones all come, where there are too many for the grammar."""

    def __init__(self, state: TaggedArguments) -> None:
        self._unused = frozenset(marker.encode() for marker in state.parameters)
        self._required = frozenset(marker.encode() for marker in state.required)
        self._closer = state.closer.encode()
        self._end = state.value_end.encode()
        self._current = b""

    def allows(self, data: bytes) -> bool:
        unused, current = self._after(data)
        markers = unused if unused & self._required else {*unused, self._closer}
        return any(marker.startswith(current) or current.startswith(marker) for marker in markers)

    def advance(self, data: bytes) -> None:
        self._unused, self._current = self._after(data)
        self.is_done = self._current.startswith(self._closer)

    def _after(self, data: bytes) -> tuple[frozenset[bytes], bytes]:
        ended, _, current = (self._current + data).rpartition(self._end)
        unused = frozenset(marker for marker in self._unused if not ended.startswith(marker)) if ended else self._unused
        return unused, current.lstrip()


class _Container(NamedTuple):
    """An object or an array that has begun, with the shapes that the schema may mean for it."""

    parent: "_Container | None"
    objects: list[Object]
    arrays: list[Array]
    start: int
    """The offset of the bracket or the comma before its current member."""
    seen: frozenset[bytes] = frozenset()
    """Its keys, or its items if it is a set, as they were written."""
    key: bytes | None = None
    position: int = 0

    @property
    def is_set(self) -> bool:
        return any(array.is_set for array in self.arrays)

    def current_values(self) -> list[Value]:
        if self.key is None:
            return [array.item(self.position) for array in self.arrays]
        name = json.loads(self.key.decode(errors="replace"))
        listed = [each.properties[name] for each in self.objects if name in each.properties]
        return listed or [value for each in self.objects for _, value in each.others]

    def may_end(self) -> bool:
        if not any(is_wide(each.properties) for each in self.objects):
            return True
        return any(self._is_whole(each) for each in self.objects)

    def _is_whole(self, shape: Object) -> bool:
        listed = {name: literal(name).encode() for name in shape.properties}
        fits = bool(shape.others) or self.seen <= set(listed.values())
        return fits and all(listed[name] in self.seen for name in shape.required)

    def repeats(self) -> Iterator[bytes]:
        """The members that would be repeats, from their comma on, where the grammar may offer nothing else."""
        if self.is_set:
            yield from (b", " + item + end for item in self.seen for end in (b",", b"]"))
        elif self.key is None and not all(each.takes_any_key for each in self.objects):
            yield from (b", " + key for key in self.seen)


class _Position(NamedTuple):
    text: bytes = b""
    open: _Container | None = None
    in_string: bool = False
    escaped_at: int = -1
    is_done: bool = False


class RepeatCheck(Check):
    """Keeps JSON from repeating a key or an item of a set, and a wide object from ending without a required key."""

    def __init__(self, value: Value, matcher: ByteMatcher, as_json: AsJson) -> None:
        """`matcher` follows the whole reply, and its owner advances it."""
        self._value = value
        self._matcher = matcher
        self._as_json = as_json
        self._position = _Position()

    def allows(self, data: bytes) -> bool:
        """Nor may a token lead to where only a repeat can follow, such as a comma after the last free key."""
        text, after = self._as_json.after(data)
        if (position := self._after(text)) is None:
            return False
        banned, each = [], position.open
        while each:
            for repeat in each.repeats() if each.seen else ():
                if repeat.startswith(begun := position.text[each.start :][: len(repeat)]):
                    banned.append(repeat[len(begun) :])
            each = each.parent
        return not banned or self._matcher.can_avoid(data, banned, lambda more: after.after(more)[0])

    def advance(self, data: bytes) -> None:
        self._position = self._after(self._as_json.advance(data)) or _Position(is_done=True)
        self.is_done = self._position.is_done

    def _after(self, data: bytes) -> _Position | None:
        before, top, in_string, escaped_at, _ = self._position
        text = before + data
        if top is None and text.lstrip()[:1] not in b"{[":
            return _Position(is_done=True)
        for found in _STRUCTURE.finditer(text, len(before)):
            sign, at = found[0], found.start()
            if at == escaped_at or (in_string and sign not in b'"\\'):
                continue
            if sign == b"\\":
                escaped_at = at + 1
            elif sign in b"{[":
                top = self._opened(top, sign, at)
            elif top and sign == b'"':
                in_string = not in_string
                if not in_string and top.objects and top.key is None:
                    if (key := text[top.start + 1 : at + 1].lstrip()) in top.seen:
                        return None
                    top = top._replace(key=key, seen=top.seen | {key})
            elif top:
                item = {text[top.start + 1 : at].lstrip()} if top.is_set else set()
                if item & top.seen or (sign == b"}" and not top.may_end()):
                    return None
                if sign == b",":
                    top = top._replace(start=at, seen=top.seen | item, key=None, position=top.position + 1)
                elif (top := top.parent) is None:
                    return _Position(is_done=True)
        return _Position(text, top, in_string, escaped_at)

    def _opened(self, parent: _Container | None, sign: bytes, at: int) -> _Container:
        values = dict.fromkeys(parent.current_values()) if parent else [self._value]
        if sign == b"{":
            return _Container(parent, [each for value in values for each in value.objects], [], at)
        return _Container(parent, [], [each for value in values for each in value.arrays], at)
