"""Rewrite a request's messages and tools into what its chat template can render, emulating tools where it has none.

Each rule looks only at adjacent messages, so a longer history renders with the same prefix, and hits the prefix cache.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

from msgspec.structs import replace

from despina_backends.llm.chat.adapters import Turn
from despina_backends.llm.chat.template import Capabilities, ChatTemplate
from despina_backends.llm.parsers.formats import EMULATED, TOOL_FORMATS
from despina_backends.llm.parsers.tool_format import CallIds
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_MESSAGES, ChatRequest, Message, NamedTool, Tool, ToolCall

_SYSTEM_ROLES = ("system", "developer")
_dumps = partial(json.dumps, ensure_ascii=False)

# Small models are sensitive to each of these words; benchmarks/emulation.py measures a change.
_TOOLS_NOTE = """You can call these functions:
{signatures}

{uses}

If a function fits the request, your reply must start with <tool_call>."""
_TOOL_EXAMPLE = """purpose
{purpose}
assistant
<tool_call>
{{"name": {name}, "arguments": {{...}}}}
</tool_call>"""
"""SmolLM2 makes few calls from a description of the format. It needs an example that follows its role's name."""
_ANSWER_NUDGE = "Answer my question in plain words."
"""Keeps a model from repeating its call. Only for the newest results: in an old turn it would stop later calls."""


@dataclass(frozen=True)
class _ToolStep:
    """A message, with the results of its tool calls."""

    message: Message
    results: list[Message | None]
    """One for each of its calls."""


def callable_tools(request: ChatRequest) -> list[Tool]:
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        return [tool for tool in request.tools if tool.name == choice.name]
    return [] if choice == "none" else request.tools


def template_inputs(request: ChatRequest, template: ChatTemplate) -> tuple[list[Turn], list[Turn] | None]:
    """The template's variables `messages` and `tools`."""
    if sum(len(message.tool_calls) for message in request.messages) > MAX_MESSAGES:  # Each may become a turn.
        param = request.names.messages
        raise RequestError(f"'{param}' must hold at most {MAX_MESSAGES} tool calls.", param)
    tools = [_described(tool) for tool in callable_tools(request)]
    emulates_tools = bool(tools) and template.tool_parser == EMULATED
    wrapped = (
        [] if emulates_tools else [{"type": "function", "function": _shown_whole(tool, template)} for tool in tools]
    )
    can = template.capabilities(bool(wrapped))

    system = list(takewhile(lambda message: message.role in _SYSTEM_ROLES, request.messages))
    steps = _with_ids(_with_results(request.messages[len(system) :]), template.tool_format.ids, can)
    messages = list(_rewritten(list(steps), can, emulates_tools))
    if emulates_tools:
        system.append(Message(role="system", content=_tools_note(tools)))
    if request.response_format not in (None, {"type": "object"}):  # Its descriptions are meant for the model.
        note = f"Write your answer as JSON that fits this schema:\n{_dumps(request.response_format)}"
        system.append(Message(role="system", content=note))
    messages = _after_system(_joined(system), messages, can) if system else _alternated(messages, can)

    turns = list(map(_turn, messages))
    if not can.empty_content:
        for turn in turns[:-1] if request.continue_final_message else turns:
            if not turn["content"] and "tool_calls" not in turn:
                turn["content"] = " "
    return turns, wrapped or None


def renderable_tools(tools: list[Turn], template: ChatTemplate) -> list[Turn]:
    """Some templates walk a schema, and fail on what they do not expect. Such a schema goes in the description."""

    def renderable(tool: Turn) -> Turn:
        if template.probe({"role": "user", "content": "Go"}, tools=[tool]):
            return tool
        parameters = {"type": "object", "properties": {}, "required": []}
        return tool | {"function": _with_schema_note(tool["function"]) | {"parameters": parameters}}

    return [renderable(tool) for tool in tools]


def _shown_whole(function: Turn, template: ChatTemplate) -> Turn:
    """The grammar holds a call to the whole schema, so the model must see the parts that its template leaves out."""
    return function if template.schemas.shows_whole(function["parameters"]) else _with_schema_note(function)


def _with_schema_note(function: Turn) -> Turn:
    note = f"Its arguments fit this JSON schema: {_dumps(function['parameters'])}"
    return function | {"description": f"{function['description'].removesuffix(note).rstrip()} {note}".lstrip()}


def _described(tool: Tool) -> Turn:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _rewritten(steps: list[_ToolStep], can: Capabilities, emulates_tools: bool) -> Iterator[Message]:
    """What the template has no role for becomes the user's text, where it stands."""
    for step in steps:
        message = step.message
        if message.role in _SYSTEM_ROLES:
            yield replace(message, role="system" if can.late_system else "user")
        elif message.role == "tool" and not can.result_without_call:
            yield Message(role="user", content=message.content)
        elif not message.tool_calls:
            yield message
        elif can.calls:
            yield from _split_calls(step, can)
        else:
            yield from _calls_as_text(step, step is steps[-1]) if emulates_tools else _calls_as_data(step)


def _after_system(system: Message, messages: list[Message], can: Capabilities) -> list[Message]:
    """Where the template would refuse or drop the system message, it leads a turn of the user's."""
    if not can.system or not (messages or can.only_system):
        size = 1 if messages and messages[0].role == "user" else 0
        return _alternated([_joined([replace(system, role="user"), *messages[:size]]), *messages[size:]], can)
    messages = _alternated(messages, can)
    user_turns = [index for index, message in enumerate(messages) if message.role == "user"]
    if can.system_before_any_end or not user_turns or messages[-1].role == "user":
        return [replace(system, role="system"), *messages]
    messages[user_turns[-1]] = _joined([system, messages[user_turns[-1]]])
    return messages


def _turn(message: Message) -> Turn:
    turn: Turn = {"role": message.role, "content": message.content}
    if message.name:
        turn["name"] = message.name
    if message.reasoning:
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.content and message.tool_calls:  # Templates of gpt-oss's kind refuse all three together.
            del turn["thinking"]
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
            for call in message.tool_calls
        ]
    if message.role == "tool":
        turn |= {"tool_call_id": message.tool_call_id, "name": message.name or ""}
    return turn


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Templates want an object. A call that was cut off keeps its text, under a key that says so."""
    try:
        parsed = json.loads(call.arguments or "{}")
        _dumps(parsed).encode()
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"incomplete_arguments": call.arguments}


def _with_results(messages: Iterable[Message]) -> list[_ToolStep]:
    """Give each result to its call: most templates write no ids, so a model can pair them only by their order.

    Ids may repeat, and a result with none answers the first open call of the latest turn that made any.
    """
    steps: list[_ToolStep] = []
    waiting: dict[str, deque[tuple[_ToolStep, int]]] = {}
    for message in messages:
        if message.role == "tool" and _pair_result(waiting.get(message.tool_call_id, deque()), message):
            continue
        steps.append(step := _ToolStep(message, [None] * len(message.tool_calls)))
        if message.tool_calls:
            opened = defaultdict[str, deque[tuple[_ToolStep, int]]](deque)
            for index, call in enumerate(message.tool_calls):
                for call_id in {call.id, ""}:
                    opened[call_id].append((step, index))
            waiting |= opened
    return steps


def _pair_result(waiting: deque[tuple[_ToolStep, int]], result: Message) -> bool:
    while waiting:
        step, index = waiting.popleft()
        if step.results[index] is None:
            call = step.message.tool_calls[index]
            step.results[index] = replace(result, tool_call_id=call.id, name=result.name or call.name)
            return True
    return False


def _with_ids(steps: list[_ToolStep], ids: CallIds, can: Capabilities) -> Iterator[_ToolStep]:
    """With ids that the template takes."""
    numbers = count()
    for step in steps:
        message = step.message
        if message.tool_calls:
            numbers = numbers if can.call_ids else count()  # Such a template numbers the calls of each turn itself.
            calls = [replace(call, id=ids.replayed(call.id, call.name, next(numbers))) for call in message.tool_calls]
            pairs = zip(calls, step.results, strict=True)
            results = [result and replace(result, tool_call_id=call.id) for call, result in pairs]
            yield _ToolStep(replace(message, tool_calls=calls), results)
        elif message.role == "tool":
            call_id = ids.replayed(message.tool_call_id, message.name or "", next(numbers))
            yield _ToolStep(replace(message, tool_call_id=call_id), [])
        else:
            yield step


def _split_calls(step: _ToolStep, can: Capabilities) -> Iterator[Message]:
    """A turn and its results, as several turns where the template would lose a part of one."""
    message = step.message
    if message.tool_calls and message.content and not can.text_beside_call:
        yield replace(message, tool_calls=[], reasoning="")
        message = replace(message, content="")
    if can.parallel_calls or not message.tool_calls:
        yield message
        yield from filter(None, step.results)
        return
    for call, result in zip(message.tool_calls, step.results, strict=True):
        yield replace(message, tool_calls=[call])
        if result:
            yield result
        message = replace(message, content="", reasoning="")


def _alternated(messages: Iterable[Message], can: Capabilities) -> list[Message]:
    """Join neighbours that the template cannot take in a row, or put an empty turn between them."""
    runs: list[list[Message]] = []
    for message in messages:
        before = runs[-1][-1] if runs else None
        if before and _must_join(before, message, can):
            runs[-1].append(message)
            continue
        if empty := _turn_between(before, message, can):
            runs.append([empty])
        runs.append([message])
    return [_joined(run) for run in runs]


def _joined(run: list[Message]) -> Message:
    """As one turn, with the role and the calls of the last."""
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(message.content for message in run if message.content)
    reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
    return replace(run[-1], content=content, reasoning=reasoning, name=run[0].name or run[-1].name)


def _must_join(before: Message, message: Message, can: Capabilities) -> bool:
    if before.role != message.role or before.tool_calls:
        return False
    if message.tool_calls:
        return can.text_beside_call and not can.text_before_call
    return not {"user": can.two_users, "assistant": can.two_assistants}.get(message.role, True)


def _turn_between(before: Message | None, message: Message, can: Capabilities) -> Message | None:
    if before is None:
        return None if message.role == "user" or can.assistant_first else Message(role="user", content="")
    if before.role == "tool" or before.tool_calls:
        return Message(role="assistant", content="") if message.role == "user" and not can.user_after_call else None
    if before.role == "assistant" and message.tool_calls and not can.text_before_call:
        return Message(role="user", content="")
    return None


def _tools_note(tools: list[dict[str, Any]]) -> str:
    signatures = [_dumps({"name": tool["name"], "parameters": tool["parameters"]}) for tool in tools]
    uses = [
        _TOOL_EXAMPLE.format(purpose=tool["description"] or tool["name"], name=_dumps(tool["name"])) for tool in tools
    ]
    return _TOOLS_NOTE.format(signatures="\n".join(signatures), uses="\n\n".join(uses))


def _calls_as_text(step: _ToolStep, is_newest: bool) -> Iterator[Message]:
    """The calls as the model is to write them, and their results as one turn of the user's."""
    calls = TOOL_FORMATS[EMULATED].write([("", call.name, _arguments(call)) for call in step.message.tool_calls])
    yield replace(step.message, content="\n".join(filter(None, [step.message.content, calls])), tool_calls=[])
    if any(step.results):
        results = [f"Result:\n{result.content}" if result else "No result." for result in step.results]
        yield Message(role="user", content="\n\n".join([*results, _ANSWER_NUDGE] if is_newest else results))


def _calls_as_data(step: _ToolStep) -> Iterator[Message]:
    """For a model that may make no call. It would copy whatever stood for one in its own turn."""
    if step.message.content:
        yield replace(step.message, tool_calls=[])
    entries = [
        f"Answer from this result of {call.name} for {call.arguments}:\n{result.content}"
        if result
        else f"There is no result of {call.name} for {call.arguments}."
        for call, result in zip(step.message.tool_calls, step.results, strict=True)
    ]
    yield Message(role="user", content="\n\n".join(entries))
