"""Read a JSON schema into the values that it allows.

llguidance can compile a whole schema, but then it fixes the order of an object's keys.
"""

from functools import cached_property
from itertools import combinations, product
from math import prod
from typing import Any
from urllib.parse import unquote

from despina_backends.llm.grammar.json_values import (
    MAX_COUNT,
    PLAIN_CHARACTER,
    Array,
    Object,
    Scalar,
    ScalarReader,
    Schema,
    Value,
    are_disjoint,
    prune,
    type_of,
)
from despina_backends.llm.grammar.lark import literal
from despina_backends.llm.grammar.limits import CompileBudget, GrammarError, TooCostlyError, is_wide
from despina_backends.llm.grammar.regex import Pattern
from despina_wire.requests import Tool

Parts = list[Schema]
"""Schemas that a value must all fit. What they refer to and combine is among them already."""

_ALL_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEYWORD_TYPES: dict[str, set[str]] = {
    **{key: {"integer"} for key in _COUNTS},
    **{key: {"integer", "number"} for key in ("minimum", "maximum", "multipleOf")},
    **{key: {"integer", "number", "boolean"} for key in ("exclusiveMinimum", "exclusiveMaximum")},
    **{key: {"string"} for key in ("$ref", "pattern", "format")},
    **{key: {"array"} for key in ("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems")},
    **{key: {"object"} for key in ("properties", "patternProperties")},
    **{key: {"object", "boolean"} for key in ("additionalProperties", "additionalItems", "propertyNames")},
    "items": {"object", "boolean", "array"},
    "type": {"string", "array"},
    "uniqueItems": {"boolean"},
    "const": set(_ALL_TYPES),
}
_UNENFORCED = {
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}
_ANY_KEY = rf'/(?:{PLAIN_CHARACTER}|\\["\\bfnrt]|\\u00[01][0-9a-f])*/'
_STRING = {"type": "string"}

_MAX_ALTERNATIVES = 2000
_MAX_DEPTH = 64
_MAX_PARTS = 1000
_MAX_PROPERTIES = 1500
"""In one object. The parser has an item for each that may come next, and takes 2,000."""


class SchemaReader:
    """Reads the schemas of one request, which share its limits."""

    def __init__(self) -> None:
        self.budget = CompileBudget()
        self.scalars = ScalarReader(self.budget)

    def read(self, schema: Schema) -> Value:
        return _SchemaWalk(self, schema, is_strict=True).value([schema])

    def parameters(self, tool: Tool) -> tuple[Value, Value]:
        """A `Function`'s `arguments` and `listed_arguments`.

        A function fails on an argument that it does not have, so the object is closed unless its schema opens it.
        """
        schema = tool.parameters
        listed, required = schema.get("properties") or {}, schema.get("required") or []
        is_plain = isinstance(listed, dict) and isinstance(required, list) and not _COMBINATORS & schema.keys()
        is_plain = is_plain and all(isinstance(name, str) and name in listed for name in required)
        if is_plain and schema.get("additionalProperties") is None and not _is_bare_properties(schema):
            schema = schema | {"additionalProperties": False}
        try:
            value = _SchemaWalk(self, schema, tool.strict).value([schema, {"type": "object"}])
        except GrammarError as error:
            if tool.strict or isinstance(error, TooCostlyError):
                raise
            return self.read({"type": "object"}), self.read(_names_only(listed))
        return value, value


def _is_bare_properties(schema: Schema) -> bool:
    """Some write the properties where the schema belongs, or wrap it. To close that would allow only `{}`."""
    inner = (value for key, value in schema.items() if key not in ("$defs", "definitions", "default"))
    return "properties" not in schema and any(isinstance(value, dict) and "type" in value for value in inner)


def _names_only(listed: Any) -> Schema:
    if not (isinstance(listed, dict) and listed):
        return {"type": "object", "additionalProperties": True}
    types = {name: each.get("type") if isinstance(each, dict) else each for name, each in listed.items()}
    properties = {name: _STRING if str(kind).lower() in ("str", "string") else {} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


class _SchemaResolver:
    """Expands a schema's references and combinators into plain alternatives. Subschemas are told apart by `id`."""

    def __init__(self, root: Schema, is_strict: bool, budget: CompileBudget) -> None:
        self._root = root
        self._is_strict = is_strict
        self._budget = budget
        self._alternatives: dict[int, list[Parts]] = {}
        self.exclusive: list[list[Any]] = []
        """The options of each `oneOf` that was met. They are expanded as those of an `anyOf`."""

    def unenforced(self, what: str) -> None:
        if self._is_strict:
            raise GrammarError(f"no grammar can enforce {what}")

    def alternatives(self, schemas: list[Any], depth: int = 0) -> list[Parts]:
        """The ways to fit all of `schemas`."""
        return self._combined([self._expand(schema, depth) for schema in schemas])

    def _combined(self, choices: list[list[Parts]]) -> list[Parts]:
        if prod(map(len, choices)) > _MAX_ALTERNATIVES:
            raise GrammarError(f"a value has more than {_MAX_ALTERNATIVES} alternatives")
        combined = []
        for chosen in product(*choices):
            self._budget.tick()
            combined.append(list({id(part): part for parts in chosen for part in parts}.values()))
            if len(combined[-1]) > _MAX_PARTS:
                raise GrammarError(f"a value must fit more than {_MAX_PARTS} schemas at once")
        return combined

    def _expand(self, schema: Any, depth: int) -> list[Parts]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if not isinstance(schema, dict):
            raise GrammarError(f"a schema must be an object, and one is of type {type_of(schema)}")
        if id(schema) not in self._alternatives:
            if depth > _MAX_DEPTH:
                raise GrammarError("a '$ref' leads back to itself, or through too many others")
            self._alternatives[id(schema)] = self._expand_once(schema, depth + 1)
        return self._alternatives[id(schema)]

    def _expand_once(self, schema: Schema, depth: int) -> list[Parts]:
        if schema.get("not") in ({}, True):  # As zod writes `undefined`.
            return []
        for keyword in sorted(_UNENFORCED & schema.keys()):
            if schema[keyword] is not None:
                self.unenforced(f"'{keyword}'")
        own, choices = _checked(schema), []
        rest = {key: own[key] for key in own.keys() - {"$ref", "allOf", "anyOf", "oneOf"}}
        for keyword, given in own.items():  # In order, since properties are listed as they are met.
            if keyword == "$ref":
                choices.append(self._expand(self._target(given), depth))
            elif keyword == "allOf":
                choices.append(self.alternatives(given, depth))
            elif keyword in ("anyOf", "oneOf"):
                choices.append([parts for option in given for parts in self._expand(option, depth)])
            elif rest and (keyword == "properties" or "properties" not in rest):
                choices.append([[rest]])
        if "oneOf" in own:
            beside = {key: value for key, value in schema.items() if key != "oneOf"}
            self.exclusive.append([{"allOf": [beside, option]} for option in own["oneOf"]])
        return self._combined(choices)

    def _target(self, reference: str) -> Any:
        base, _, fragment = reference.partition("#")
        start, *steps = unquote(fragment).split("/")
        found = self._named.get(f"#{start}" if start else base) if start or base else self._root
        for step in steps:
            if isinstance(found, list):
                found = found[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(found) else None
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        if found is None:
            raise GrammarError(f"the '$ref' {reference[:100]!r} points to nothing in the schema")
        return found

    @cached_property
    def _named(self) -> dict[str, Schema]:
        """The schemas that have an `$id` or an `$anchor`."""
        named: dict[str, Schema] = {}
        unread: list[Any] = [self._root]
        while unread:
            self._budget.tick()
            each = unread.pop()
            if isinstance(each, dict):
                for key, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(name := each.get(key), str):
                        named |= dict.fromkeys([prefix + name.rstrip("#"), prefix + name.rpartition("/")[2]], each)
            unread += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
        return named


class _SchemaWalk:
    """The reading of one schema. Unless it `is_strict`, a keyword that cannot be enforced is ignored."""

    def __init__(self, reader: SchemaReader, root: Schema, is_strict: bool) -> None:
        self._budget, self._scalars = reader.budget, reader.scalars
        self._is_strict = is_strict
        self._resolver = _SchemaResolver(root, is_strict, reader.budget)
        self._values: dict[tuple[int, ...], Value] = {}
        self._unread: list[tuple[Value, list[Any]]] = []
        self._all: list[Value] = []

    def value(self, schemas: list[Any]) -> Value:
        root = self._value(schemas)
        self._read_all()
        exclusive = self._resolver.exclusive if self._is_strict else []
        options = [[self._value([option]) for option in each] for each in list(exclusive)]
        self._read_all()
        if root not in prune(self._all, self._budget):
            raise GrammarError("no value fits it")
        if not all(are_disjoint(*pair, self._budget) for each in options for pair in combinations(each, 2)):
            raise GrammarError("the options of a 'oneOf' may overlap; write 'anyOf'")
        has_sets = any(array.is_set for value in self._all for array in value.arrays)
        may_repeat_keys = any(each.others or is_wide(each.properties) for value in self._all for each in value.objects)
        for value in self._all:
            value.needs_check = has_sets or may_repeat_keys
        return root

    def _value(self, schemas: list[Any]) -> Value:
        """The value that fits all of these. It is filled in later, since it may hold itself."""
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        key = tuple(distinct)
        if key not in self._values:
            self._values[key] = self._new(Value())
            self._unread.append((self._values[key], list(distinct.values())))
        return self._values[key]

    def _new(self, value: Value) -> Value:
        self._all.append(value)
        return value

    def _read_all(self) -> None:
        while self._unread:
            value, schemas = self._unread.pop()
            for parts in self._resolver.alternatives(schemas):
                self._budget.count(1 + sum(len(part.get("enum", ())) for part in parts) // 10)
                types = _types_of(parts)
                if any("enum" in part or "const" in part for part in parts):
                    value.scalars += self._scalars.listed(parts, types)
                    continue
                value.scalars += self._scalars.of_types(parts, types, self._is_strict)
                value.objects += [self._object(parts)] if "object" in types else []
                value.arrays += [self._array(parts)] if "array" in types else []

    def _array(self, parts: Parts) -> Array:
        forms = [_items(part) for part in parts]
        length = max((len(first) for first, _ in forms), default=0)
        self._budget.count(length)
        first = [self._value([own[at] if at < len(own) else rest for own, rest in forms]) for at in range(length)]
        is_set = any(part.get("uniqueItems") for part in parts)
        return Array(first, self._value([rest for _, rest in forms]), *_range(parts, "Items"), is_set)

    def _object(self, parts: Parts) -> Object:
        needed = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys([*(name for part in parts for name in part.get("properties", ())), *needed])
        if len(names) > _MAX_PROPERTIES:
            raise GrammarError(f"an object has more than {_MAX_PROPERTIES} properties")
        properties = {name: self._member(parts, name) for name in names}
        shape = Object(properties, [name for name in names if name in needed], self._others(parts, list(names)))
        shape.is_opened = any(part.get("additionalProperties", False) is not False for part in parts)
        shape.is_opened |= any("patternProperties" in part for part in parts)
        shape.takes_any_key = not any("patternProperties" in part or "propertyNames" in part for part in parts)
        at_least, at_most = _range(parts, "Properties")
        at_least = 0 if at_least <= len(needed) and at_most is None else at_least
        # Beside listed keys, a grammar counts only those.
        if names and (at_least or at_most is not None) and (is_wide(properties) or at_least > len(names)):
            self._resolver.unenforced("this 'minProperties' or 'maxProperties'")
        else:
            shape.at_least, shape.at_most = at_least, at_most
            shape.others = [] if names and at_most is not None else shape.others
        return shape

    def _member(self, parts: Parts, name: str) -> Value:
        self._budget.count(1)
        schemas = []
        for part in parts:
            patterns = part.get("patternProperties", {}).items()
            own = [schema for pattern, schema in patterns if self._scalars.is_found(pattern, name)]
            own += [part["properties"][name]] if name in part.get("properties", ()) else []
            schemas += own or [part.get("additionalProperties", True)]
        return self._value([True if schema is None else schema for schema in schemas])

    def _others(self, parts: Parts, names: list[str]) -> list[tuple[Value, Value]]:
        """One kind of key for each pattern, which it alone matches, and one that matches none."""
        patterns = dict.fromkeys(pattern for part in parts for pattern in part.get("patternProperties", ()))
        found = {pattern: Pattern(pattern).found_anywhere() for pattern in patterns}
        rules = [rule for part in parts if (rule := part.get("propertyNames", True)) not in (True, {}, _STRING)]
        if names and rules in ([{"enum": names}], [_STRING | {"enum": names}]):  # As zod writes a record of an enum.
            return []
        others = []
        for own in [*patterns, None]:
            self._budget.count(len(patterns))
            schemas = [p.get("patternProperties", {}).get(own, p.get("additionalProperties", True)) for p in parts]
            if any(schema is False for schema in schemas):
                continue
            if rules and not (names or patterns):
                key = self._value([*rules, _STRING])
            else:
                key = self._key([each if p == own else f"~{each}" for p, each in found.items()], names)
            others.append((key, self._value(schemas)))
        if rules and others and (names or patterns):
            self._resolver.unenforced("'propertyNames' beside listed properties")
        return others

    def _key(self, patterns: list[str], taken: list[str]) -> Value:
        bodies = [f"/{PLAIN_CHARACTER}*/" if patterns else _ANY_KEY, *patterns]
        bodies += [f"~({' | '.join(literal(literal(name)[1:-1]) for name in taken)})"] if taken else []
        terminal = f'"\\"" ({" & ".join(bodies)}) "\\""'
        if patterns:
            self._scalars.is_possible(terminal)  # To raise for a pattern that does not compile.
        bare = ["/(?s:.*)/", *patterns, *([f"~({' | '.join(map(literal, taken))})"] if taken else [])]
        return self._new(Value([Scalar(frozenset({"string"}), terminal, bare=" & ".join(bare))]))


def _types_of(parts: Parts) -> frozenset[str]:
    types = _ALL_TYPES
    for part in parts:
        if "type" in part:
            types &= {*part["type"], "integer"} if "number" in part["type"] else set(part["type"])
    return types


def _checked(schema: Schema) -> Schema:
    """Its keywords that constrain a value, type-checked. Generators write null for none, and PHP `[]` for `{}`."""
    own = {
        key: value for key, value in schema.items() if key in _KEYWORD_TYPES and (value is not None or key == "const")
    }
    if own.get("properties") == []:
        del own["properties"]
    for key, value in own.items():
        if type_of(value) not in _KEYWORD_TYPES[key] or (key in _COUNTS and value < 0):
            raise GrammarError(f"'{key}' cannot be {str(value)[:64]!r}")
    if "type" in own:
        own["type"] = own["type"] if isinstance(own["type"], list) else [own["type"]]
        for name in own["type"]:
            if not isinstance(name, str) or name not in _ALL_TYPES:
                raise GrammarError(f"{str(name)[:64]!r} is no type of JSON Schema")
    if not all(isinstance(name, str) for name in own.get("required", ())):
        raise GrammarError("'required' must list names")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and bound in own:  # Draft 4.
            own[exclusive] = own.pop(bound)
    return own


def _items(part: Schema) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the rest."""
    if isinstance(part.get("items"), list):  # Before the draft of 2020.
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _range(parts: Parts, noun: str) -> tuple[int, int | None]:
    at_least = max((int(part.get(f"min{noun}", 0)) for part in parts), default=0)
    at_most = min((int(part.get(f"max{noun}", MAX_COUNT)) for part in parts), default=MAX_COUNT)
    if at_least >= MAX_COUNT:
        raise GrammarError(f"'min{noun}' is {MAX_COUNT} or more")
    return at_least, (at_most if at_most < MAX_COUNT else None)
