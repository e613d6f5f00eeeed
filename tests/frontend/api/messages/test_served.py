"""/v1/messages on real weights, through the `anthropic` package."""

import uuid
from typing import Literal

import anthropic
import pydantic
import pytest

from support.checkpoints import SMALL
from support.servers import user

WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "input_schema": {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]},
}
MARKERS = {"enable_thinking": True, "thinking_start_token": "<think>", "thinking_end_token": "</think>"}


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    def create(messages, extra=None, **fields):
        extra_body = {"temperature": 0} | (extra or {})
        fields = {"model": SMALL, "messages": messages, "max_tokens": 8, "extra_body": extra_body} | fields
        if request.param == "whole":
            return claude.messages.create(**fields)
        with claude.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def num_input(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_chats_reply(server, claude, ask):
    message = ask(user("Tell a story."), system="Be kind.")
    chat = server.chat(messages=[{"role": "system", "content": "Be kind."}, *user("Tell a story.")]).json()
    assert [block.text for block in message.content] == [chat["choices"][0]["message"]["content"]]
    assert (message.model, message.stop_reason, message.usage.output_tokens) == (SMALL, "max_tokens", 8)
    count = claude.messages.count_tokens(model=SMALL, messages=user("Tell a story."), system="Be kind.")
    assert num_input(message) == chat["usage"]["prompt_tokens"] == count.input_tokens


def test_a_stream_names_its_events_and_starts_with_the_prompts_length(server, claude):
    lines = server.http.post("/v1/messages?beta=true", json={"messages": user("Hi"), "max_tokens": 1, "stream": True})
    names = [line.removeprefix("event: ") for line in lines.text.splitlines() if line.startswith("event: ")]
    blocks = [f"content_block_{name}" for name in ("start", "delta", "stop")]
    assert [name for name in names if name != "ping"] == ["message_start", *blocks, "message_delta", "message_stop"]
    start, *_, end, _ = claude.beta.messages.create(model=SMALL, messages=user("Hi"), max_tokens=1, stream=True)
    assert start.message.usage.input_tokens == num_input(end) > 10


def test_a_prefill_is_continued_up_to_its_stop_sequence(ask):
    message = ask(
        [*user("Count."), {"role": "assistant", "content": "1, 2, 3, 4,"}], stop_sequences=["x", " 7"], max_tokens=20
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 5, 6,", "stop_sequence", " 7")


def test_a_new_billing_line_still_hits_the_cache(ask):
    rules = {"type": "text", "text": f"{uuid.uuid4()} Be brief.", "cache_control": {"type": "ephemeral"}}
    first, second = (
        ask(user("Hi"), system=[{"type": "text", "text": f"x-anthropic-billing-header: cch={n};"}, rules], max_tokens=n)
        for n in (0, 1)
    )
    assert first.content == [] and first.usage.input_tokens > 20 and second.usage.input_tokens == 1


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_call_and_its_result_make_a_loop(server, ask, choice):
    tools, question = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}], user("Weather in Paris?")
    first = ask(question, tools=tools, tool_choice=choice, max_tokens=40)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Hailstones"}
    second = ask([*question, first.to_param(), *user([result])], tools=tools, tool_choice={"type": "none"})
    called = {"id": call.id, "function": {"name": "weather", "arguments": call.input}}
    history = [{"role": "assistant", "tool_calls": [called]}, {"role": "tool", "content": "Hailstones"}]
    chat = server.chat(messages=question + history).json()
    assert second.content[0].text == chat["choices"][0]["message"]["content"]
    assert num_input(second) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    "schema",
    [
        "object",
        {"type": "nonsense", "properties": 3},
        {
            "type": "object",
            "properties": {"a": {"$ref": "#/nowhere"}, "b": {"type": "string", "pattern": "(?<=a)\\1("}},
        },
        {"type": "object", "properties": {"a": {"type": "array", "minItems": 10**9}}, "propertyNames": {"not": {}}},
    ],
)
def test_a_tools_schema_never_fails_a_request(claude, schema):
    fields = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}, "max_tokens": 1}
    assert claude.messages.create(model=SMALL, messages=user("Hi"), **fields).stop_reason == "max_tokens"


def test_thinking_keeps_to_its_budget_and_suits_a_model_that_cannot(ask):
    thinking = {"type": "enabled", "budget_tokens": 4}
    message = ask(user("Tell a story."), MARKERS, thinking=thinking, max_tokens=14)
    assert [block.type for block in message.content] == ["thinking", "text"] and message.content[0].signature
    assert 4 <= message.usage.output_tokens_details.thinking_tokens < 10
    assert [block.type for block in ask(user("Hi"), thinking=thinking, max_tokens=2).content] == ["text"]


def test_parse_gives_an_object_of_the_schema(claude):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    message = claude.messages.parse(model=SMALL, messages=user("Name a city."), max_tokens=30, output_format=Place)
    assert isinstance(message.parsed_output, Place) and message.stop_reason == "end_turn"


def test_a_long_prompt_is_refused_in_the_words_that_start_a_compaction(claude, ask):
    count = claude.messages.count_tokens(model=SMALL, messages=user("a " * 9000)).input_tokens
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask(user("a " * 9000))
    assert raised.value.body["error"]["message"] == f"prompt is too long: {count} tokens > 8192 maximum"


def test_models_are_listed_in_anthropics_form(server, claude):
    (model,) = claude.models.list()
    assert (model.id, model.type, model.max_input_tokens) == (SMALL, "model", 8192)
    assert claude.models.retrieve(SMALL) == model and list(claude.models.list(after_id=SMALL)) == []
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.models.retrieve("claude-x")
    assert raised.value.body["error"]["type"] == "not_found_error"
    assert "has_more" not in server.http.get("/v1/models").json()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "kind"),
    [
        ("POST", "/v1/messages", b"{", 400, "invalid_request_error"),
        (
            "POST",
            "/messages/",
            b'{"model": "x", "messages": [{"role": "user", "content": "a"}]}',
            404,
            "not_found_error",
        ),
        ("POST", "/v1/messages/count_tokens", b'{"a": [%b0]}' % (b"0," * 1_000_001), 413, "request_too_large"),
        ("GET", "/v1/messages", b"", 405, "invalid_request_error"),
        ("GET", "/v1/messages/nothing", b"", 404, "not_found_error"),
        ("POST", "/v1/messages/batches", b"{}", 501, "api_error"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_an_error_is_in_anthropics_form(server, method, path, body, status, kind):
    response = server.http.request(method, path, content=body)
    error = response.json()
    assert (response.status_code, error["type"], error["error"]["type"]) == (status, "error", kind)
    assert error["request_id"] == response.headers["request-id"] and error["error"]["message"]
