"""Find out whether a chat template shows all of a tool's schema. Some walk it, and pass over what they do not know."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from despina_backends.llm.grammar.json_values import Schema

_Path = tuple[str, ...]
"""The steps from a tool's parameters to a schema in them. Each is a keyword, or a property's name after a dot."""

_PROPERTY = ".a"
"""Stands for any property but those in `_KEYWORD_NAMES`."""
_KEYWORD_NAMES = {"description", "type", "properties", "required", "nullable", "items", "enum", "title", "default"}
"""A template may take a property of such a name for the keyword."""
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_CHILDREN = ("items", "additionalProperties")
_CONTRASTS: dict[str, tuple[Schema, Schema]] = {
    "type": ({"type": "string"}, {"type": "boolean"}),
    "types": ({"type": ["string", "null"]}, {"type": ["boolean", "null"]}),
    "enum": ({"type": "string", "enum": ["x"]}, {"type": "string", "enum": ["y"]}),
    "const": ({"type": "string", "const": "x"}, {"type": "string", "const": "y"}),
}
"""A template shows a kind of fact if it renders these two differently."""


class SchemaProbe:
    """Probes for each kind of fact in each kind of place once, when a tool first has it there."""

    def __init__(self, render: Callable[[Schema], str]) -> None:
        """`render` gives the prompt for a tool with these parameters."""
        self._render = render
        self._shows = cache(self._probe)

    def shows_whole(self, parameters: Schema) -> bool:
        return all(self._shows(path, fact) for path, fact in _facts(parameters))

    def _probe(self, path: _Path, fact: str) -> bool:
        one, other = (self._render(_schema_with(path, leaf)) for leaf in _CONTRASTS[fact])
        return one != other


def _facts(parameters: Schema) -> Iterator[tuple[_Path, str]]:
    """A deep path is cut to its last two steps, so that no request can call for more than a fixed set of probes."""
    waiting: list[tuple[_Path, Any]] = [((), parameters)]
    while waiting:
        path, schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        if path and "type" in schema:
            yield path, "types" if isinstance(schema["type"], list) else "type"
        yield from ((path, keyword) for keyword in ("enum", "const") if keyword in schema)
        steps = [(keyword, schema[keyword]) for keyword in _CHILDREN if schema.get(keyword)]
        steps += [(key, each) for key in _LISTS if isinstance(schema.get(key), list) for each in schema[key]]
        if "$ref" in schema:
            steps.append(("$ref", {"type": "object"}))
        if isinstance(properties := schema.get("properties"), dict):
            # One with no type of its own has at least its name to show.
            steps += [
                (f".{name}" if name in _KEYWORD_NAMES else _PROPERTY, {"type": ""} | each)
                for name, each in properties.items()
                if isinstance(each, dict)
            ]
        above = path if len(path) < 2 else (_PROPERTY, path[-1])
        waiting += [((*above, step), each) for step, each in steps]


def _schema_with(path: _Path, leaf: Schema) -> Schema:
    schema, definitions = leaf, {}
    for step in reversed(path):
        schema = schema | {"description": "A"}
        if step == "$ref":
            schema, definitions = {"$ref": "#/$defs/A"}, {"$defs": {"A": schema}}
        elif step.startswith("."):
            schema = {"type": "object", "properties": {step[1:]: schema}, "required": []}
        else:
            kind = {"items": "array", "prefixItems": "array", "additionalProperties": "object"}.get(step)
            schema = ({"type": kind} if kind else {}) | {step: [schema] if step in _LISTS else schema}
    return schema | definitions
