"""SmolLM2's template has no tools and no reasoning, so this is emulation on real weights."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion

from support.checkpoints import SMALL
from support.servers import data_events, user

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
BODY = {"model": SMALL, "messages": user("What is the weather in Paris?"), "temperature": 0}
THINKING = {"thinking_start_token": "<think>", "thinking_end_token": "</think>", "enable_thinking": True}


def named(name):
    return {"type": "function", "function": {"name": name}}


class Country(pydantic.BaseModel):
    name: Literal["France", "Spain"]


class City(pydantic.BaseModel):
    country: Country
    is_capital: bool


@pytest.mark.parametrize("choice", ["required", named("weather")])
def test_every_finished_call_fits_its_schema(server, choice):
    reply = server.chat(
        "Weather in Rome?", tools=TOOLS, tool_choice=choice, n=8, temperature=1.5, seed=1, max_tokens=120
    )
    finished = [
        c for c in ChatCompletion.model_validate(reply.json(), strict=True).choices if c.finish_reason != "length"
    ]
    assert len(finished) >= 6
    for each in finished:
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        for call in each.message.tool_calls:
            schema = WEATHER if call.function.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.function.arguments), schema)


def test_a_streamed_call_comes_in_pieces_that_the_sdk_joins(client):
    body = BODY | {"tools": TOOLS, "tool_choice": named("weather")}
    (whole,) = client.chat.completions.create(**body).choices[0].message.tool_calls
    with client.chat.completions.stream(**body) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 3 and call.id.count("call_") == 1
    assert (call.type, call.function.name, call.function.arguments) == ("function", "weather", whole.function.arguments)
    assert json.loads(whole.function.arguments)["city"] == "Paris"


def test_the_model_chooses_to_call_and_then_answers_from_the_result(client):
    first = client.chat.completions.create(**BODY, tools=TOOLS, max_tokens=60).choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "It is sunny in Paris."}
    body = BODY | {"messages": [*BODY["messages"], first, result], "max_tokens": 40}
    assert "sunny" in client.chat.completions.create(**body, tools=TOOLS).choices[0].message.content


def test_a_tool_with_no_parameters_gets_an_empty_object(server):
    message = server.chat(tools=TOOLS, tool_choice=named("now"), max_tokens=60).json()["choices"][0]["message"]
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "now", "arguments": "{}"}]


def test_allowed_tools_narrow_the_choice_and_none_hides_them(server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("now")]}}
    reply = server.chat("Weather?", tools=TOOLS, tool_choice=allowed, max_tokens=60).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "now"
    assert server.chat(tools=TOOLS, tool_choice="none").json()["choices"] == server.chat().json()["choices"]


def test_a_cut_off_call_may_be_replayed(server):
    choice = server.chat(tools=TOOLS, tool_choice=named("weather"), max_tokens=20).json()["choices"][0]
    assert choice["finish_reason"] == "length" and choice["message"]["tool_calls"]
    assert server.chat(messages=[*user("Hi"), choice["message"], *user("Go on.")], tools=TOOLS).status_code == 200


def test_parse_fills_a_nested_model(client):
    reply = client.chat.completions.parse(**BODY | {"messages": user("Paris is in France.")}, response_format=City)
    assert reply.choices[0].message.parsed.country.name == "France"


def test_json_object_gives_an_object(server):
    reply = server.chat("Give a JSON object with the key 'a'.", response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(reply.json()["choices"][0]["message"]["content"]), dict)


def test_reasoning_goes_out_under_both_names_and_a_schema_holds_after_it(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "c", "schema": City.model_json_schema()}}
    fields = THINKING | {"thinking_budget": 6, "response_format": response_format, "max_tokens": 200}
    reply = server.chat(**fields).json()
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] != ""
    assert 0 < reply["usage"]["completion_tokens_details"]["reasoning_tokens"] < 12
    deltas = [chunk["choices"][0]["delta"] for chunk in data_events(server.chat(**fields, stream=True))]
    for key in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == message[key]
    assert message["content"].startswith('{"country": {"name": "')


@pytest.mark.parametrize(
    "schema", [{"type": "thing"}, {"$ref": "#/$defs/Gone"}, {"properties": 5}, {"type": "object", "required": 5}]
)
def test_a_bad_schema_is_a_400_before_the_stream(client, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    for param, value in [("response_format", response_format), ("tools", [tool])]:
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**BODY, stream=True, **{param: value})
        assert caught.value.param == param


@pytest.mark.parametrize(
    "value", [{"not": {"type": "array"}}, {"type": "string", "pattern": "(?<!a)b"}, {"type": "str"}]
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(server, value):
    parameters = {"type": "object", "properties": {"a": value}}
    for strict, status in [(False, 200), (True, 400)]:
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}
        assert server.chat(tools=[tool], max_tokens=1).status_code == status


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": [named("a b")]}, "tools[0].function.name"),
        ({"tools": [named("a"), named("a")]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos"),
        ({"thinking_start_token": "<t>"}, "thinking_end_token"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, fields, param):
    assert server.chat(**fields).json()["error"]["param"] == param


def test_no_part_of_a_format_is_dropped(server):
    schema = {"const": {"a": 1}}
    reply = server.chat(response_format={"type": "json_object", "schema": schema})
    assert reply.json()["choices"][0]["message"]["content"] == '{"a": 1}'
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "description": "A tally.", "schema": schema}}
    prompt = server.chat(response_format=response_format, return_token_ids=True).json()["prompt_token_ids"]
    assert "A tally." in server.http.post("/detokenize", json={"tokens": prompt}).text


def test_a_schema_in_the_wrong_place_is_refused(server):
    response_format = {"type": "json_schema", "json_schema": WEATHER}
    assert server.chat(response_format=response_format).json()["error"]["param"] == "response_format.json_schema.schema"
    reply = server.http.post("/v1/responses", json={"input": "Hi", "text": {"format": response_format}})
    assert reply.json()["error"]["param"] == "text.format.schema"
