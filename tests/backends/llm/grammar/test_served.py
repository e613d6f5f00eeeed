"""Constraints, key order and custom tools, through the server on real weights."""

import datetime
import json
import re
from decimal import Decimal
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest

from support.checkpoints import SMALL
from support.servers import data_events, user

SCHEMA = {"properties": {"n": {"enum": [7]}}, "required": ["n"], "type": "object", "additionalProperties": False}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
GBNF = 'root ::= "Z" [0-9]{2}'
SPELLINGS = [
    ({"structured_outputs": {"choice": ["Z11", "Z22"]}}, r"Z11|Z22"),
    ({"structured_outputs": {"regex": r" Z\d\d"}}, r" Z\d\d"),
    ({"structured_outputs": {"json": SCHEMA}}, r'\{"n": 7}'),
    ({"structured_outputs": {"grammar": GBNF}}, r"Z\d\d"),
    ({"guided_choice": ["Z11", "Z22"]}, r"Z11|Z22"),
    ({"guided_regex": r"Z\d\d"}, r"Z\d\d"),
    ({"guided_json": json.dumps(SCHEMA)}, r'\{"n": 7}'),
    ({"guided_grammar": 'start: "Z" /[0-9]{2}/'}, r"Z\d\d"),
    ({"grammar": GBNF}, r"Z\d\d"),
    ({"ebnf": GBNF}, r"Z\d\d"),
    ({"json_schema": SCHEMA}, r'\{"n": 7}'),
    ({"regex": r"Z\d\d"}, r"Z\d\d"),
]
ROUTES = {
    "/v1/chat/completions": {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi", "store": False},
}


def post(server, route, **fields):
    return server.http.post(route, json={"model": SMALL, "temperature": 0} | ROUTES[route] | fields)


def text_of(server, route, **fields):
    reply = post(server, route, **fields)
    assert reply.status_code == 200, reply.text
    if route == "/v1/responses":
        return reply.json()["output"][-1]["content"][0]["text"]
    choices = [body["choices"][0] for body in (data_events(reply) if fields.get("stream") else [reply.json()])]
    assert choices[-1]["finish_reason"] == "stop"
    return "".join(c.get("text") or c.get("message", c.get("delta", {})).get("content") or "" for c in choices)


@pytest.mark.parametrize(("fields", "pattern"), SPELLINGS)
def test_every_spelling_is_enforced_on_every_route(server, fields, pattern):
    for route in ROUTES:
        assert re.fullmatch(pattern, text := text_of(server, route, **fields))
        if route != "/v1/responses":
            assert text_of(server, route, stream=True, **fields) == text


def test_a_completion_takes_a_response_format(server):
    assert text_of(server, "/v1/completions", response_format=RESPONSE_FORMAT) == '{"n": 7}'


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *((route, {"regex": "(a"}) for route in ROUTES),
        ("/v1/completions", {"regex": "a", "response_format": RESPONSE_FORMAT}),
        ("/v1/completions", {"regex": "a" * 70_000}),
        ("/v1/chat/completions", {"regex": "a", "response_format": RESPONSE_FORMAT}),
        ("/v1/chat/completions", {"regex": "a", "tools": [{"function": {"name": "f"}}], "tool_choice": "required"}),
    ],
)
def test_a_bad_or_second_constraint_is_a_400_before_the_stream(server, route, fields):
    reply = post(server, route, stream=True, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "regex")


def test_an_optional_argument_survives_a_history_that_wrote_the_required_one_first(server):
    properties = {"colour": {"type": "string"}, "room": {"type": "string"}}
    tool = {"name": "light", "parameters": {"type": "object", "properties": properties, "required": ["room"]}}
    messages = []
    for room, colour in [("kitchen", "red"), ("hall", "green")]:
        made = {"id": room, "function": {"name": "light", "arguments": json.dumps({"room": room, "colour": colour})}}
        messages += [*user(f"Make the {room} {colour}."), {"role": "assistant", "tool_calls": [made]}]
        messages += [
            {"role": "tool", "tool_call_id": room, "content": "Done."},
            {"role": "assistant", "content": "OK."},
        ]
    fields = {"messages": messages + user("Make the bedroom blue."), "tools": [{"function": tool}], "max_tokens": 60}
    reply = post(server, "/v1/chat/completions", tool_choice={"function": {"name": "light"}}, **fields)
    (made,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert made["function"]["arguments"] == '{"room": "bedroom", "colour": "blue"}'


class Ticket(pydantic.BaseModel):
    price: Annotated[Decimal, pydantic.WithJsonSchema({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"})]
    day: datetime.date
    meals: set[Literal["lunch", "dinner"]]


def test_parse_fills_a_decimal_a_date_and_a_set(client):
    messages = user("The ticket for 2025-03-04 has the price 12.50, with lunch.")
    reply = client.chat.completions.parse(model=SMALL, messages=messages, response_format=Ticket, temperature=0)
    assert reply.choices[0].message.parsed.price == Decimal("12.50")


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [("regex", "YES|NO", "YES|NO"), ("lark", 'start: "say \\"" /[a-z]{2}/ "\\"" LF\n%import common.LF', 'say ".."\n')],
)
def test_a_custom_tool_is_held_to_its_grammar(client, syntax, definition, pattern):
    tool = {"type": "custom", "name": "vote", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    fields = {"tools": [tool], "tool_choice": {"type": "custom", "name": "vote"}, "temperature": 0, "store": False}
    assert re.fullmatch(pattern, client.responses.create(model=SMALL, input="Is ice cold?", **fields).output[0].input)


def test_chat_takes_a_custom_tool_streams_its_input_and_reads_it_back(client):
    grammar = {"syntax": "regex", "definition": 'say "é[a-z]{2}"\n'}
    tools = [
        {"type": "function", "function": {"name": "pass"}},
        {"type": "custom", "custom": {"name": "vote", "format": {"type": "grammar", "grammar": grammar}}},
    ]
    named, messages = {"type": "custom", "custom": {"name": "vote"}}, [{"role": "user", "content": "Is ice cold?"}]
    create = partial(client.chat.completions.create, model=SMALL, tools=tools, temperature=0, max_tokens=40)
    message = create(messages=messages, tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "vote")
    assert re.fullmatch(grammar["definition"], call.custom.input)

    inputs = ["", ""]
    for chunk in create(messages=messages, tool_choice=named, n=2, stream=True):
        for part in chunk.choices[0].delta.tool_calls or ():
            inputs[chunk.choices[0].index] += part.custom["input"]
    assert inputs == [call.custom.input] * 2

    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert create(messages=messages, tool_choice=only).choices[0].message.tool_calls[0].type == "custom"

    messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Counted."}]
    tokens = client.post("/tokenize", body={"messages": messages, "tools": tools}, cast_to=object)["tokens"]
    prompt = client.post("/detokenize", body={"tokens": tokens}, cast_to=object)["prompt"]
    assert json.dumps({"input": call.custom.input}, ensure_ascii=False) in prompt
