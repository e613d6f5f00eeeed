"""Anthropic's request as the wire's, and the wire's events as Anthropic's, with no model between."""

import asyncio
import typing

import msgspec
import pytest
from anthropic import types
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import beta
from pydantic import TypeAdapter

from despina_frontend.api.fields import section
from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.messages import blocks, schema, tools
from despina_frontend.api.messages.stream import FRAMING, MessageBuilder
from despina_frontend.api.schema import parse
from despina_frontend.http import delivery
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, CallDelta, Delta, Done, Prompt, Usage
from despina_wire.requests import NamedTool
from support.servers import user

CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {"city": "Évora"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def wire(messages=None, **fields):
    return parse(schema.MessagesRequest, {"messages": messages or user("Hi")} | fields).to_wire({})


def text(words):
    return {"type": "text", "text": words}


def assistant(*content):
    return [{"role": "assistant", "content": list(content)}]


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "a", "content": content} | fields


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "another server's"}


def turns(chat):
    return [(message.role, message.content) for message in chat.messages]


@pytest.mark.parametrize(
    ("ours", "theirs", "ignored"),
    [
        (schema.MessagesRequest, types.message_create_params.MessageCreateParamsStreaming, ""),
        (schema.MessagesRequest, beta.message_create_params.MessageCreateParamsStreaming, ""),
        (schema.MessagesRequest, beta.message_count_tokens_params.MessageCountTokensParams, ""),
        (schema.ThinkingConfig, beta.BetaThinkingConfigEnabledParam, ""),
        (schema.OutputConfig, beta.BetaOutputConfigParam, ""),
        (schema.ClearThinking, beta.BetaClearThinking20251015EditParam, ""),
        (tools.MessagesTool, beta.BetaToolParam, ""),
        (tools.MessagesToolChoice, beta.BetaToolChoiceToolParam, ""),
        (blocks.SystemTurn, beta.BetaSystemMessageParam, ""),
        (blocks.TextBlock, beta.BetaTextBlockParam, ""),
        (blocks.ImageBlock, beta.BetaImageBlockParam, ""),
        (blocks.Base64Source, beta.BetaBase64ImageSourceParam, "media_type"),
        (blocks.DocumentBlock, beta.BetaRequestDocumentBlockParam, ""),
        (blocks.SearchResultBlock, beta.BetaSearchResultBlockParam, ""),
        (blocks.ToolUseBlock, beta.BetaToolUseBlockParam, ""),
        (blocks.ToolResultBlock, beta.BetaToolResultBlockParam, ""),
        (blocks.ThinkingBlock, beta.BetaThinkingBlockParam, ""),
    ],
)
def test_every_field_of_anthropics_sdk_is_read_or_has_a_row(ours, theirs, ignored):
    known = {*ours.model_fields, *(section(ours.table) if ours.table else ())}
    assert typing.get_type_hints(theirs).keys() - known == set(ignored.split())


def test_no_field_that_chat_or_responses_honours_is_dropped():
    rows = section("chat") | section("responses")
    honoured = {name for name, row in rows.items() if row.kind in ("honoured", "aliases")}
    assert honoured - section("messages").keys() == {"max_tool_calls"}


def test_results_keep_their_place_their_images_and_their_failure():
    answers = [result([text("See:"), IMAGE]), result("No such city", is_error=True), text("Go on")]
    chat = wire(user("Hi") + assistant(thought("Hm"), text("Wait"), CALL, CALL) + user(answers))
    assert turns(chat)[1:] == [
        ("assistant", "Wait"),
        ("tool", "See:"),
        ("tool", "Error:\nNo such city"),
        ("user", "Go on"),
    ]
    _, called, seen, *_ = chat.messages
    assert (called.reasoning, [call.arguments for call in called.tool_calls]) == ("Hm", ['{"city": "Évora"}'] * 2)
    assert [(each.at, each.param) for each in seen.attachments] == [(4, "messages[2].content[0].content[1]")]


def test_documents_and_search_results_are_marked_text():
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    pages = {"type": "document", "context": "C", "source": {"type": "content", "content": [text("P"), IMAGE]}}
    found = {"type": "search_result", "source": "S", "title": "", "content": [text("R")]}
    (message,) = wire(user([document, pages, found])).messages
    assert message.content == (
        "<document>\n<title>T</title>\nD\n</document>\n<document>\n<context>C</context>\nP</document>\n"
        "<search_result>\n<source>S</source>\nR\n</search_result>"
    )
    assert message.attachments[0].param == "messages[0].content[1].source.content[1]"


def test_the_billing_line_is_dropped_and_later_system_messages_stay_in_place():
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    once = {"role": "system", "content": "Once", "clear_at": "next_user_message"}
    always = {"role": "system", "content": "Always", "output_config": {"effort": "low"}}
    chat = wire([*user("A"), once, always, *assistant(text("B")), *user("C"), once], system=system)
    assert [content for _, content in turns(chat)] == ["Be brief.", "A", "Always", "B", "C", "Once"]
    assert chat.reasoning_effort == "low"
    assert turns(wire(system="x-anthropic-billing-header: cch=2;\nBe brief."))[0] == ("system", "Be brief.")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (False, None, None)),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, (False, "low", None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, (None, "high", 9)),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}}, (None, "medium", None)),
        ({"output_config": {"effort": "max"}}, (None, "max", None)),
        ({"chat_template_kwargs": {"enable_thinking": True}}, (None, None, None)),
    ],
)
def test_a_model_reasons_only_if_asked(fields, expected):
    chat = wire(**fields)
    assert (chat.enable_thinking, chat.reasoning_effort, chat.thinking_budget) == expected


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "123"), (None, "23"), ({"type": "thinking_turns", "value": 2}, "123")]
)
def test_old_thinking_is_cleared_by_whole_turns(keep, kept):
    history = user("A") + assistant(thought("1"), text("B")) + user("C") + assistant(thought("2"), CALL)
    history += user([result("D")]) + assistant(thought("3"), {"type": "redacted_thinking", "data": "x"}) + user("E")
    chat = wire(history, context_management={"edits": [{"type": "clear_thinking_20251015", "keep": keep}]})
    assert "".join(message.reasoning for message in chat.messages) == kept


def test_built_in_tools_are_left_out_and_deferred_ones_wait_for_a_reference():
    given = [SEARCH, {"name": "f", "input_examples": [{"a": 1}]}, {"name": "g", "defer_loading": True}]
    assert [(tool.name, tool.description) for tool in wire(tools=given).tools] == [("f", 'Example input: {"a": 1}')]
    history = user("Hi") + assistant(CALL) + user([result([{"type": "tool_reference", "tool_name": "g"}])])
    search = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}
    for chat in (wire(history, tools=given), wire(tools=[*given, search])):
        assert [tool.name for tool in chat.tools] == ["f", "g"]


def test_system_messages_add_and_remove_tools():
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "g"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "h"}}},
    ]
    given = [{"name": "f"}, {"name": "g", "defer_loading": True}]
    chat = wire([*user("Hi"), {"role": "system", "content": changes}], tools=given)
    assert ([tool.name for tool in chat.tools], turns(chat)) == (["g", "h"], [("user", "Hi")])


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", False)),
        ({"type": "any"}, ("required", True)),
        ({"type": "none"}, ("none", True)),
        ({"type": "tool", "name": "f"}, (NamedTool(name="f"), True)),
    ],
)
def test_each_tool_choice(choice, expected):
    chat = wire(tools=[{"name": "f"}], tool_choice=choice)
    assert (chat.tool_choice, chat.parallel_tool_calls) == expected


def test_only_a_prefill_with_words_is_continued():
    assert wire(user("Hi") + assistant(text("Well"))).continue_final_message
    assert wire(user("Hi") + assistant(text(""))) == wire(user("Hi"))


def document(**fields):
    return {"messages": user([{"type": "document", "source": {"type": "text", "data": "a"}} | fields])}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (document(source={"type": "base64", "media_type": "application/pdf"}), "messages[0].content[0].source.type"),
        (document(citations={"enabled": True}), "messages[0].content[0].citations"),
        (document(source={"type": "text", "data": "a" * (17 << 20)}), None),
        (
            {"messages": user([IMAGE | {"source": {"type": "file", "file_id": "f"}}])},
            "messages[0].content[0].source.type",
        ),
        ({"messages": user([CALL])}, "messages[0].content[0].type"),
        ({"messages": user([result("a", status="running")])}, "messages[0].content[0].status"),
        ({"messages": user([{"text": "a"}])}, "messages[0].content[0].type"),
        ({"messages": user(7)}, "messages[0].content"),
        ({"messages": assistant({"type": "server_tool_use"})}, "messages[0].content[0].type"),
        ({"messages": assistant(thought("") | {"signature": "despina.!"})}, "messages[0].content[0].signature"),
        ({"messages": user("Hi") + assistant(CALL)}, "messages"),
        ({"messages": assistant()}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [{"name": "f", "parameters": {"type": "object"}}]}, "tools[0].parameters"),
        ({"tools": [{"name": "f", "allowed_callers": ["code_execution_20250825"]}]}, "tools[0].allowed_callers"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0].type"),
        ({"stop_sequences": ["a"], "stop": ["b"]}, "stop_sequences"),
        ({"thinking": {"type": "adaptive"}, "enable_thinking": False}, "thinking"),
        ({"sampling_params_list": [{"n": 2}]}, "sampling_params_list"),
    ],
)
def test_what_cannot_be_honoured_is_named(fields, param):
    with pytest.raises(RequestError) as raised:
        wire(**fields)
    assert (raised.value.event.status, raised.value.event.param) == (400 if param else 413, param)


def built(*deltas, shows_thinking=True, **fields):
    """The whole message, which must be what the SDK makes of the events."""
    builder, joined, buffers = MessageBuilder(wire(**fields), ReplyOptions(), "m", shows_thinking), None, {}
    for each in (Accepted([Prompt([], num_tokens=9)]), *deltas, Done(Usage(9, 4, 5, 0, 0, 0, 2))):
        for body in builder.add(each):
            event = TypeAdapter(types.RawMessageStreamEvent).validate_json(msgspec.json.encode(body), strict=True)
            joined = accumulate_event(event=event, current_snapshot=joined, json_bufs=buffers)
    whole = types.Message.model_validate_json(msgspec.json.encode(builder.message), strict=True)
    assert joined.model_dump(exclude_none=True) == whole.model_dump(exclude_none=True, exclude={"timings"})
    return whole


def test_thinking_text_and_parallel_calls_are_blocks_in_order():
    message = built(
        Delta(0, reasoning="H"),
        Delta(0, "So", reasoning="m", calls=[CallDelta(0, '{"a"', "one", "f")]),
        Delta(0, calls=[CallDelta(0, ": 1}"), CallDelta(1, "{}", "two", "g")], finish_reason="tool_calls"),
    )
    thinking, words, first, second = message.content
    assert (thinking.thinking, words.text, first.input, second.id, second.input) == ("Hm", "So", {"a": 1}, "two", {})
    assert (message.stop_reason, message.usage.input_tokens, message.usage.cache_read_input_tokens) == (
        "tool_use",
        5,
        4,
    )


def test_a_call_that_is_cut_off_keeps_its_whole_arguments():
    cut = Delta(0, calls=[CallDelta(0, '{"a": 1, "b": "x', "one", "f")], finish_reason="length")
    message = built(cut, max_tokens=5)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"a": 1})
    assert built(cut, max_tokens=6).stop_reason == "model_context_window_exceeded"


def test_omitted_thinking_comes_back_in_its_signature():
    (block,) = built(Delta(0, reasoning="Café", finish_reason="stop"), shows_thinking=False).content
    assert block.thinking == ""
    assert wire(user("A") + assistant(block.model_dump()) + user("B")).messages[1].reasoning == "Café"


def test_an_idle_stream_gets_pings(monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.001)
    sent, pinged = [], asyncio.Event()

    async def bodies():
        yield {"type": "message_start"}
        await pinged.wait()

    async def send(message):
        sent.append(message.get("body"))
        if len(sent) > 2:
            pinged.set()

    asyncio.run(delivery.Delivery(bodies(), True, FRAMING)({}, asyncio.Event().wait, send))
    assert sent[2] == b'event: ping\ndata: {"type": "ping"}\n\n'
