"""Map a Responses request and its items to the chat request that Triton takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from despina_frontend.api.content import joined
from despina_frontend.api.custom_tools import input_as_arguments
from despina_frontend.api.fields import unsupported
from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.responses.items import AdditionalToolsItem, LocatedItem, image_attachment
from despina_frontend.api.responses.schema import ResponseRequest
from despina_frontend.api.responses.tools import Function, apply_tool_choice, echoed_tools, flat_name, functions_of
from despina_frontend.api.schema import parse
from despina_frontend.http.body import Body
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_MESSAGES, Attachment, ChatRequest, Message, ToolCall
from despina_wire.sampling import FieldNames

_CALL_TYPES = ("function_call", "custom_tool_call")
_ECHOED = {"instructions", "previous_response_id", "store", "background", "metadata", "max_tool_calls", "truncation"}
_ECHOED_IF_GIVEN = {"user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}


@dataclass(frozen=True)
class Translation:
    chat: ChatRequest
    options: ReplyOptions
    store: bool
    background: bool
    functions: dict[str, Function]
    """By the name that the model calls."""
    settings: Body
    """The fields that a response repeats from its request."""


def translate(body: ResponseRequest, headers: Mapping[str, str], items: list[LocatedItem]) -> Translation:
    messages, functions = _messages(body, items), list(_functions(body, items))
    tools, tool_choice = apply_tool_choice(body.tool_choice, functions)
    chat = body.chat_request(
        headers,
        messages,
        tools=tools,
        tool_choice=tool_choice,
        response_format=body.text.format.answer_schema() if body.text.format else None,
        names=_field_names(body),
        drop_oldest_turns=body.truncation == "auto",
    )
    if chat.n > 1:
        raise unsupported("n", "several choices in one response")
    by_name = {function.tool.name: function for function in functions}
    return Translation(chat, body.reply_options(), body.store, body.background, by_name, _settings(body, chat))


def _field_names(body: ResponseRequest) -> FieldNames:
    """A client may also set the limit and the effort by chat's names."""
    return FieldNames(
        messages="input",
        response_format="text.format",
        max_tokens="max_tokens" if body.max_output_tokens is None else "max_output_tokens",
        reasoning_effort="reasoning.effort" if body.reasoning.effort else "reasoning_effort",
    )


def _functions(body: ResponseRequest, items: list[LocatedItem]) -> Iterator[Function]:
    yield from functions_of(body.tools, "tools")
    for param, item in items:
        if item["type"] == "additional_tools":  # It is stored as it was sent, and may come from an earlier turn.
            yield from functions_of(parse(AdditionalToolsItem, item, param).tools, f"{param}.tools")


def _messages(body: ResponseRequest, items: list[LocatedItem]) -> list[Message]:
    """An assistant's reasoning, text and calls in a row are one turn, and so one message."""
    if body.reasoning.context == "current_turn":
        items = _without_earlier_reasoning(items)
    messages = [Message(role="system", content=body.instructions)] if body.instructions else []
    turns = [(param, item) for param, item in items if item["type"] != "additional_tools"]
    for is_assistant, group in groupby(turns, lambda located: _is_from_assistant(located[1])):
        if is_assistant:
            messages.append(_assistant_message([item for _, item in group]))
        else:
            messages += [_input_message(param, item) for param, item in group]
    if not messages:
        raise RequestError("'input' must be a string, or a list with at least one message.", "input")
    if len(messages) > MAX_MESSAGES:
        message = f"With the turns before it, 'input' makes more than {MAX_MESSAGES} messages"
        raise RequestError(f"{message}; 'truncation' can drop the oldest.", "input", code="context_length_exceeded")
    return messages


def _without_earlier_reasoning(items: list[LocatedItem]) -> list[LocatedItem]:
    start = max((index for index, (_, item) in enumerate(items) if item.get("role") == "user"), default=0)
    return [(param, item) for param, item in items[:start] if item["type"] != "reasoning"] + items[start:]


def _is_from_assistant(item: Body) -> bool:
    return item.get("role") == "assistant" or item["type"] in ("reasoning", *_CALL_TYPES)


def _assistant_message(items: list[Body]) -> Message:
    reasoning = [item["content"] or item["summary"] for item in items if item["type"] == "reasoning"]
    return Message(
        role="assistant",
        content=_text_of([item["content"] for item in items if item["type"] == "message"]),
        reasoning=_text_of(reasoning),
        tool_calls=[_tool_call(item) for item in items if item["type"] in _CALL_TYPES],
    )


def _text_of(contents: list[list[Body]]) -> str:
    return "\n".join(part["text"] for parts in contents for part in parts if part["text"])


def _tool_call(item: Body) -> ToolCall:
    arguments = input_as_arguments(item["input"]) if "input" in item else item["arguments"]
    name = flat_name(item.get("namespace", ""), item["name"])
    return ToolCall(id=item["call_id"], name=name, arguments=arguments or "{}")


def _input_message(param: str, item: Body) -> Message:
    if item["type"] == "message":
        content, images = _content(item, "content", param)
        return Message(role=item["role"], content=content, attachments=images)
    content, images = _content(item, "output", param)
    return Message(
        role="tool", content=content, attachments=images, name=item.get("name"), tool_call_id=item["call_id"]
    )


def _content(item: Body, field: str, param: str) -> tuple[str, list[Attachment]]:
    """An image of an earlier turn has no field of its own to blame, only `previous_response_id`."""
    if isinstance(item[field], str):
        return item[field], []
    parts: list[str | Attachment] = [
        image_attachment(part, f"{param}.{field}[{index}]" if param.startswith("input") else param)
        if part["type"] == "input_image"
        else part["text"]
        for index, part in enumerate(item[field])
    ]
    return joined(parts) if any(parts) else ("", [])


def _settings(body: ResponseRequest, chat: ChatRequest) -> Body:
    reasoning, choice = body.reasoning, body.tool_choice
    return body.model_dump(include=_ECHOED | (_ECHOED_IF_GIVEN & body.model_fields_set)) | {
        "tools": echoed_tools(body.tools),
        "tool_choice": choice if isinstance(choice, str) else choice.as_sent(with_nulls=True),
        "parallel_tool_calls": chat.parallel_tool_calls,
        "text": body.text.echo(),
        "reasoning": {"effort": chat.reasoning_effort, "summary": reasoning.summary or reasoning.generate_summary},
        "max_output_tokens": chat.max_tokens,
        "temperature": chat.temperature,
        "top_p": chat.top_p,
        "top_logprobs": chat.logprobs or 0,
        "service_tier": "default",
    }
