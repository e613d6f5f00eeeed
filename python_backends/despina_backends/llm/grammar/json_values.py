"""The JSON values that a schema allows, as a graph with no references or combinators left in it.

Objects and arrays are ours to write. Strings, numbers and constants are left to llguidance's own schema compiler.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from despina_backends.llm.grammar.lark import literal, validation_error
from despina_backends.llm.grammar.limits import CompileBudget, GrammarError, limit_intersections
from despina_backends.llm.grammar.regex import Pattern
from despina_backends.llm.grammar.string_formats import BARE_PATTERNS, JSON_FORMATS

Schema = dict[str, Any]

PLAIN_CHARACTER = r'[^"\\\x00-\x1f\x7f]'
"""One that JSON writes as itself."""
MAX_COUNT = 10**7
"""No reply is this long, so a higher maximum is dropped."""

_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_NUMBER_KEYWORDS = {*_BOUNDS, "multipleOf"}
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_WIDEST_BOUND = 2**63 - 1024
"""llguidance reads a bound as a float, which must fit in 64 bits."""
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Scalar:
    types: frozenset[str]
    lark: str
    """`%json` and a schema, or else the body of a terminal."""
    values: list[Any] | None = None
    """All of them, if the schema lists them."""
    is_any_string: bool = False
    bare: str = ""
    """For strings, the body of a terminal for their text, with no quotes or escapes. Empty if there can be none."""

    @property
    def is_string(self) -> bool:
        """No scalar holds both strings and other values."""
        return "string" in self.types

    def bare_before(self, end: str) -> str:
        """`bare`, for text that stops at the first `end`."""
        if self.values is not None:
            return "" if any(end in word for word in self.values) else self.bare
        return self.bare and f"({self.bare}) & ~({_ANY_TEXT} {literal(end)} {_ANY_TEXT})"


@dataclass(eq=False)
class Value:
    """Any one of these. With none, there is no such value."""

    scalars: list[Scalar] = field(default_factory=list)
    objects: list["Object"] = field(default_factory=list)
    arrays: list["Array"] = field(default_factory=list)
    needs_check: bool = False
    """Somewhere in its schema is a set, or an object whose keys no grammar can keep from repeating."""

    @property
    def is_empty(self) -> bool:
        return not (self.scalars or self.objects or self.arrays)

    def strings(self) -> "Value":
        return Value([scalar for scalar in self.scalars if scalar.is_string])

    def without_strings(self) -> "Value":
        return replace(self, scalars=[scalar for scalar in self.scalars if not scalar.is_string])


@dataclass(eq=False)
class Object:
    properties: dict[str, Value]
    required: list[str]
    others: list[tuple[Value, Value]]
    """The keys that are not listed, and their values."""
    is_opened: bool = False
    """The schema asks for other keys, and does not merely fail to forbid them."""
    takes_any_key: bool = False
    at_least: int = 0
    at_most: int | None = None

    def is_possible(self, possible: set[Value]) -> bool:
        if self.at_most is not None and self.at_most < max(self.at_least, len(self.required)):
            return False
        has_others = any(key in possible and member in possible for key, member in self.others)
        has_enough = has_others or sum(member in possible for member in self.properties.values()) >= self.at_least
        return has_enough and all(self.properties[name] in possible for name in self.required)


@dataclass(eq=False)
class Array:
    first: list[Value]
    rest: Value
    at_least: int = 0
    at_most: int | None = None
    is_set: bool = False

    def item(self, index: int) -> Value:
        return self.first[index] if index < len(self.first) else self.rest

    def is_possible(self, possible: set[Value]) -> bool:
        if self.at_most is not None and self.at_most < self.at_least:
            return False
        return all(item in possible for item in [*self.first, self.rest][: self.at_least])


def prune(values: list[Value], budget: CompileBudget) -> set[Value]:
    """Return the values that some JSON fits, and remove from all of them whatever needs one of the rest."""
    possible = {value for value in values if value.scalars}
    num_known = -1
    while num_known < len(possible):
        num_known = len(possible)
        for value in reversed(values):
            budget.tick()
            if value not in possible and any(each.is_possible(possible) for each in value.objects + value.arrays):
                possible.add(value)
    for value in values:
        value.objects = [each for each in value.objects if each.is_possible(possible)]
        value.arrays = [each for each in value.arrays if each.is_possible(possible)]
        for each in value.objects:
            each.properties = {name: member for name, member in each.properties.items() if member in possible}
            each.others = [(key, member) for key, member in each.others if key in possible and member in possible]
            if not each.others:
                each.takes_any_key = False
        for array in value.arrays:
            items = [*array.first, array.rest]
            if (end := next((index for index, item in enumerate(items) if item not in possible), None)) is not None:
                array.at_most = end if array.at_most is None else min(end, array.at_most)
    return possible


def are_disjoint(one: Value, other: Value, budget: CompileBudget, depth: int = 0) -> bool:
    """Whether no value is both: by its type, its constants, or a key that one of them needs."""
    budget.tick()
    if depth > 2 or (one.arrays and other.arrays):
        return False
    for first, second in ((one, other), (other, one)):
        kinds = {kind for kind, shapes in (("object", second.objects), ("array", second.arrays)) if shapes}
        if any(scalar.types & kinds for scalar in first.scalars):
            return False
    return all(_scalars_differ(a, b) for a in one.scalars for b in other.scalars) and all(
        _required_key_differs(a, b, budget, depth) or _required_key_differs(b, a, budget, depth)
        for a in one.objects
        for b in other.objects
    )


def _required_key_differs(one: Object, other: Object, budget: CompileBudget, depth: int) -> bool:
    for name in one.required:
        theirs = [other.properties[name]] if name in other.properties else [value for _, value in other.others]
        if all(are_disjoint(one.properties[name], value, budget, depth + 1) for value in theirs):
            return True
    return False


def _scalars_differ(one: Scalar, other: Scalar) -> bool:
    if one.values is None or other.values is None:
        return not one.types & other.types
    return set(map(_value_key, one.values)).isdisjoint(map(_value_key, other.values))


def type_of(value: Any) -> str:
    """Here, "number" stands for the numbers that are no integers."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _value_key(value: Any) -> str:
    return json.dumps(int(value) if type_of(value) == "integer" else value, sort_keys=True)


class ScalarReader:
    """Each method takes the schemas that a value must all fit, and leaves out what no value can."""

    def __init__(self, budget: CompileBudget) -> None:
        self._budget = budget
        self._errors: dict[str, str] = {}

    def listed(self, parts: list[Schema], types: frozenset[str]) -> list[Scalar]:
        lists = [part["enum"] for part in parts if "enum" in part] + [[p["const"]] for p in parts if "const" in p]
        values = [value for value in lists[0] if type_of(value) in types]
        for other in lists[1:]:
            self._budget.tick()
            keys = set(map(_value_key, other))
            values = [value for value in values if _value_key(value) in keys]
        limits = [limit for part in parts if (limit := _limits(part, _NUMBER_KEYWORDS | {"minLength", "maxLength"}))]
        patterns = [Pattern(part["pattern"]) for part in parts if "pattern" in part]
        limits += [{"pattern": str(pattern)} for pattern in patterns if not pattern.num_lookaheads]
        words, rest = ([each for each in values if isinstance(each, str) is wanted] for wanted in (True, False))
        scalars = []
        for some in filter(None, (words, rest)):
            if self.is_possible(lark := _json({"enum": some}, limits)):
                bare = _bare(patterns, limits, words=words) if some is words else ""
                scalars.append(Scalar(frozenset(map(type_of, some)), lark, None if limits else some, bare=bare))
        return scalars

    def of_types(self, parts: list[Schema], types: frozenset[str], is_strict: bool) -> Iterator[Scalar]:
        if "null" in types:
            yield Scalar(frozenset({"null"}), _json({"type": "null"}, []), [None])
        if "boolean" in types:
            yield Scalar(frozenset({"boolean"}), _json({"type": "boolean"}, []), [True, False])
        if "integer" in types:
            limits = [limit for part in parts if (limit := _limits(part, _NUMBER_KEYWORDS))]
            lark = _json({"type": "number" if "number" in types else "integer"}, limits)
            if self.is_possible(lark):
                yield Scalar(types & {"integer", "number"}, lark)
        if "string" in types:
            yield from self._strings([part for part in parts if _STRING_KEYWORDS & part.keys()], is_strict)

    def is_found(self, pattern: str, text: str) -> bool:
        """Python's own engine could backtrack forever, with the GIL held."""
        return self.is_possible(_json({"const": text}, [{"pattern": str(Pattern(pattern))}]))

    def _strings(self, parts: list[Schema], is_strict: bool) -> Iterator[Scalar]:
        lengths = [limit for part in parts if (limit := _limits(part, {"minLength", "maxLength"}))]
        formats = [part["format"] for part in parts if part.get("format") in JSON_FORMATS]
        sources = [part["pattern"] for part in parts if "pattern" in part]
        patterns = [Pattern(source) for source in sources if self._can_enforce(source, is_strict)]
        # zod gives both a format and a pattern, and where the two disagree, it is the pattern that it checks.
        for named in [formats, []] if formats and patterns else [formats]:
            lark = _string(patterns, lengths, [JSON_FORMATS[name] for name in named])
            if self.is_possible(lark):
                is_any = not (lengths or formats or patterns)
                yield Scalar(frozenset({"string"}), lark, is_any_string=is_any, bare=_bare(patterns, lengths, named))
                return

    def _can_enforce(self, pattern: str, is_strict: bool) -> bool:
        try:
            self.is_possible(_string([Pattern(pattern)], [], []))
        except GrammarError:
            if is_strict:
                raise
            return False
        return True

    def is_possible(self, lark: str) -> bool:
        """Whether any text fits a `Scalar.lark`. This raises if it does not compile."""
        if lark not in self._errors:
            self._budget.tick()
            grammar = f"start: {lark}" if lark.startswith("%json") else f"start: VALUE\nVALUE: {lark}"
            self._errors[lark] = validation_error(grammar)
        error = self._errors[lark]
        if error and not error.startswith("Unsatisfiable"):
            raise GrammarError(error)
        return not error


def _json(schema: Schema, limits: list[Schema]) -> str:
    """Whitespace is fixed as chat templates write it, which leaves a model no room to stall in."""
    return f"%json {json.dumps(schema | ({'allOf': limits} if limits else {}) | _STYLE)}"


def _limits(part: Schema, keywords: set[str]) -> Schema:
    limits = {key: part[key] for key in sorted(keywords & part.keys())}
    for key in _BOUNDS.keys() & limits.keys():
        if _BOUNDS[key] * limits[key] > _WIDEST_BOUND:
            limits[key] = _BOUNDS[key] * _WIDEST_BOUND
    if limits.get("maxLength", 0) > MAX_COUNT:
        del limits["maxLength"]
    return {key: int(value) if key.endswith("Length") else value for key, value in limits.items()}


def _string(patterns: list[Pattern], lengths: list[Schema], formats: list[Schema]) -> str:
    limit_intersections(sum(1 + pattern.num_lookaheads for pattern in patterns) - 1)
    if not any(pattern.num_lookaheads for pattern in patterns):
        return _json({"type": "string"}, [*lengths, *formats, *({"pattern": str(each)} for each in patterns)])
    # A terminal sees a string as it is written, so this one holds nothing that needs an escape.
    patterns = [*patterns, *(Pattern(each["pattern"]) for each in formats if "pattern" in each)]
    bodies = [*(f"/{PLAIN_CHARACTER}{count}/" for count in _counts(lengths) or ["*"]), *map(_matching, patterns)]
    return f'"\\"" ({" & ".join(bodies)}) "\\""'


def _bare(patterns: list[Pattern], limits: list[Schema], formats: Iterable[str] = (), words: Iterable[str] = ()) -> str:
    bodies = [f"({choices})"] if (choices := " | ".join(map(literal, words))) else []
    bodies += [*(f"/(?s:.){count}/" for count in _counts(limits)), *map(_bare_format, formats)]
    with suppress(GrammarError):  # With no terminal for its pattern, the string is written in JSON's quotes.
        return " & ".join([*bodies, *map(_matching, patterns)]) or _ANY_TEXT
    return ""


@cache
def _bare_format(name: str) -> str:
    return Pattern(BARE_PATTERNS[name]).matching_whole()


def _counts(limits: list[Schema]) -> list[str]:
    lengths = [each for each in limits if each.keys() & {"minLength", "maxLength"}]
    return [f"{{{each.get('minLength', 0)},{each.get('maxLength', '')}}}" for each in lengths]


def _matching(pattern: Pattern) -> str:
    """For a `Decimal` with few digits, pydantic 2.12 anchors only the last alternative, so any text would match."""
    source = str(pattern)
    return pattern.matching_whole() if source.startswith("^") and source.endswith("$)") else pattern.found_anywhere()
