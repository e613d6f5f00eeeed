"""What the grammar of a JSON schema lets a model write, and what it keeps a model from."""

import datetime
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from itertools import permutations
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema

from despina_wire.errors import RequestError
from despina_wire.requests import Tool
from support.grammars import SYNTAXES, babbles, call, says

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
LIGHT = {"type": "object", "properties": {"colour": STRING, "room": STRING, "level": INTEGER}, "required": ["room"]}
CLOSED_LIGHT = LIGHT | {"additionalProperties": False}


def holding(value, **more):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], "additionalProperties": False} | more


def calls(arguments, schema, tool_parser="hermes", strict=False):
    """The arguments that come out if the model may write these, or else `None`."""
    reply = says(
        call(tool_parser, arguments), tool_parser=tool_parser, tools=[Tool(name="f", parameters=schema, strict=strict)]
    )
    return reply and json.loads(reply.arguments[0])


def answers(value, schema):
    return says(value if isinstance(value, str) else json.dumps(value), schema=schema) is not None


def without_repeats(text):
    def as_dict(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    return json.loads(text, object_pairs_hook=as_dict)


@pytest.mark.parametrize("tool_parser", SYNTAXES)
def test_keys_come_in_any_order_once_each_and_the_required_ones_all_come(tool_parser):
    for pairs in permutations([("colour", "red"), ("room", "hall"), ("level", 3)]):
        assert calls(pairs, LIGHT, tool_parser) == dict(pairs)
    assert calls({"room": "hall"}, LIGHT, tool_parser) == {"room": "hall"}
    for wrong in [{}, {"colour": "red"}, [("room", "a"), ("level", 1), ("room", "b")], {"room": "a", "other": "b"}]:
        assert calls(wrong, LIGHT, tool_parser) is None


@pytest.mark.parametrize("tool_parser", ["hermes", "qwen-xml", "lfm2", "gemma4"])
@pytest.mark.parametrize(
    ("value", "wrap"),
    [
        (LIGHT, lambda light: light),
        ({"type": "array", "items": {"$ref": "#/$defs/Light"}}, lambda light: [{"room": "a"}, light]),
        ({"anyOf": [{"type": "null"}, holding(INTEGER), {"$ref": "#/$defs/Light"}]}, lambda light: light),
        ({"oneOf": [CLOSED_LIGHT, holding(INTEGER)]}, lambda light: light),
        ({"allOf": [{"$ref": "#light"}, {"properties": {"level": {"minimum": 0}}}]}, lambda light: light),
        ({"type": "object", "additionalProperties": LIGHT}, lambda light: {"any": light}),
        ({"type": "object", "patternProperties": {"^x": LIGHT}}, lambda light: {"xy": light}),
        ({"type": "array", "prefixItems": [INTEGER, LIGHT], "items": False}, lambda light: [1, light]),
    ],
)
def test_the_order_is_free_at_any_depth(tool_parser, value, wrap):
    schema = holding(value, **{"$defs": {"Light": LIGHT | {"$anchor": "light"}}})
    right = {"v": wrap({"level": 1, "room": "hall", "colour": "red"})}
    assert calls(right, schema, tool_parser, strict=True) == right
    assert calls({"v": wrap({"level": 1, "colour": "red"})}, schema, tool_parser, strict=True) is None


@pytest.mark.parametrize("tool_parser", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(("size", "num_required"), [(40, 5), (63, 63), (64, 2), (100, 70)])
def test_so_it_is_for_any_number_of_properties(tool_parser, size, num_required):
    names = [f"field_{number}" for number in range(size)]
    schema = {"properties": dict.fromkeys(names, INTEGER), "required": names[-num_required:]}
    pairs = [(name, 1) for name in random.Random(size).sample(names, size)]
    assert calls(pairs, schema, tool_parser) == dict(pairs)
    assert calls([*pairs, pairs[3]], schema, tool_parser) is None
    assert calls([pair for pair in pairs if pair[0] != names[-1]], schema, tool_parser) is None
    tools = [Tool(name="f", parameters=schema)]
    reply = babbles(
        size, likes=",\npar", max_tokens=4000, tool_parser=tool_parser, tools=tools, must_call=True, many_calls=False
    )
    jsonschema.validate(without_repeats(reply.arguments[0]), schema)


def test_an_answer_keeps_its_required_keys_in_order_and_takes_the_others_anywhere():
    schema = {"properties": {"note": STRING, "steps": STRING, "result": INTEGER}, "required": ["result", "steps"]}
    assert answers({"steps": "a", "result": 1, "note": "b"}, schema)
    assert answers({"steps": "a", "note": "b", "result": 1, "unlisted": 2}, schema)
    assert not answers({"result": 1, "steps": "a"}, schema)
    assert not answers({"unlisted": 2, "steps": "a", "result": 1}, schema)


def test_an_unlisted_key_comes_once_too():
    assert answers('{"a": {"a": 1}, "ab": [{"a": 1}, {"a": "\\"a"}]}', {"type": "object"})
    assert not answers('{"a": 1, "b": {}, "a": 2}', {"type": "object"})


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "array", "uniqueItems": True}, ["a", "ab", 1, 12, [1, 1], [1]], ["a", 1, "a"]),
        ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [1, 1, 1], [1, 2, 3, 4]),
        ({"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [1], [1, "a", 2]),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, {"b": 1, "a": 2}, {"c": 1}),
        ({"propertyNames": {"enum": ["a"]}, "required": ["a"]}, {"a": 1}, {"a": 1, "b": 1}),
        ({"type": "object", "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
        (CLOSED_LIGHT | {"minProperties": 2}, {"room": "a", "level": 1}, {"room": "a"}),
        (CLOSED_LIGHT | {"maxProperties": 2}, {"level": 1, "room": "a"}, {"level": 1, "colour": "", "room": "a"}),
        (
            LIGHT | {"anyOf": [{"required": ["level"]}, {"required": ["colour"]}]},
            {"room": "", "level": 1},
            {"room": ""},
        ),
        ({"properties": {"a": False, "b": {"enum": []}, "c": True}}, {"c": 1}, {"a": 1}),
        ({"properties": {"xa": INTEGER}, "patternProperties": {"^x": {"minimum": 5}}}, {"xa": 5}, {"xa": 4}),
        ({"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d)(?!.*  ).{8,}$"}, "two Words 9", "two  Words 9"),
        ({"type": "string", "pattern": r"^[\w-.]+(?:!|$)"}, "a-b.c! d", "a b"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "string", "format": "a-note"}, "anything", 1),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"anyOf": [{"not": {}}, {"type": "string", "enum": ["a", 1]}]}, "a", 1),
    ],
)
def test_each_keyword_is_enforced(schema, right, wrong):
    assert answers({"v": right}, holding(schema)) and not answers({"v": wrong}, holding(schema))


FLAWED = [
    holding({"$ref": "#/$defs/Gone"}),
    holding({"$ref": "https://example.com/schema.json"}),
    holding({"type": "str"}),
    holding({"type": "string", "required": True}),
    holding({"type": "array", "items": "string"}),
    holding({"type": "string", "enum": "a"}),
    holding({"type": "integer", "minimum": "1"}),
    holding({"type": "integer", "minimum": 2, "maximum": 1}),
    holding({"type": {"type": "string"}}),
    holding({"$ref": "#/properties/v"}),
    holding("string"),
    holding(STRING, type="dict"),
    holding(STRING, required="v"),
    {"type": "object", "properties": [{"name": "v"}]},
    {"$ref": "#/$defs/Gone"},
]


@pytest.mark.parametrize("schema", [*FLAWED, {"type": "string"}, {"v": STRING}], ids=json.dumps)
def test_a_flawed_tool_takes_any_object_and_the_others_keep_their_schemas(schema):
    tools = [Tool(name="f", parameters=schema), Tool(name="light", parameters=LIGHT)]
    assert says(call("hermes", {"v": [1], "w": "x"}), tools=tools).arguments == ['{"v": [1], "w": "x"}']
    assert says(call("hermes", {"v": 1}).replace("1", "one"), tools=tools) is None
    assert says(call("hermes", {"room": "a"}, "light"), tools=tools)
    assert says(call("hermes", {"room": 1}, "light"), tools=tools) is None
    assert calls({"v": 1}, schema, "qwen-xml") in ({"v": 1}, {"v": "1"})


@pytest.mark.parametrize(
    "schema",
    [
        *FLAWED,
        holding({"not": STRING}),
        holding({"oneOf": [STRING, {"maxLength": 3}]}),
        holding({"type": "string", "pattern": "(?<!a)b"}),
    ],
    ids=json.dumps,
)
def test_a_strict_tool_or_an_answer_is_refused_for_it(schema):
    tools = [Tool(name="f", parameters=schema, strict=True)]
    for param, fields in [("tools", {"tools": tools}), ("response_format", {"schema": schema})]:
        with pytest.raises(RequestError) as caught:
            says("", **fields)
        assert caught.value.event.param == param


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tree(pydantic.BaseModel):
    left: "Tree | None"


def decimal_as(pattern):
    """With the pattern that pydantic 2.12 writes."""
    return Annotated[Decimal, pydantic.WithJsonSchema(STRING | {"pattern": pattern})]


TYPES = [
    decimal_as(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
    decimal_as(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
    *(datetime.date, datetime.datetime, datetime.time, pydantic.AwareDatetime),
    *(uuid.UUID, pydantic.UUID4, ipaddress.IPv4Address, pydantic.IPvAnyAddress, pathlib.Path, Fraction, bytes),
    pydantic.constr(min_length=2, max_length=5, pattern=r"^[a-z]+\d$"),
    pydantic.conint(gt=3, le=99, multiple_of=5),
    pydantic.confloat(ge=0, lt=1),
    *(tuple[int, str], tuple[bool, ...], pydantic.conset(Colour, min_length=2), set[str], frozenset[int]),
    *(dict[str, int], dict[Colour, bool], Tree, Any),
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[:40])
def test_whatever_a_model_writes_for_a_pydantic_type_parses(kind):
    model = pydantic.create_model("Model", v=(kind, ...))
    schema = to_strict_json_schema(model)
    tools = [Tool(name="f", parameters=schema, strict=True)]
    texts = [babbles(seed, schema=schema).text for seed in range(6)]
    texts += [babbles(seed, tools=tools, must_call=True, many_calls=False).arguments[0] for seed in range(2)]
    for text in texts:
        model.model_validate_json(text)
        jsonschema.validate(without_repeats(text), schema)


@pytest.mark.parametrize("items", [{"enum": ["a", "ab", 1, 12]}, holding({"type": "boolean"}), {"type": "boolean"}])
def test_a_model_that_would_go_on_for_ever_ends_a_set_when_no_item_is_left(items):
    schema = {"type": "array", "items": items, "uniqueItems": True, "minItems": 2}
    for seed in range(4):
        jsonschema.validate(json.loads(babbles(seed, likes=",", schema=schema).text), schema)
