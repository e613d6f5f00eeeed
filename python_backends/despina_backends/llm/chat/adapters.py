"""Give a template its tools and earlier calls where it takes them in another way than transformers' usual one.

Adapters run after the request's text has been escaped, so the markers that they add stay special tokens.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from despina_backends.llm.parsers.tool_format import ToolFormat

Turn = dict[str, Any]
"""A message as a template takes it."""
Variables = dict[str, Any]
Adapter = Callable[[Variables, ToolFormat], Variables]

_dumps = partial(json.dumps, ensure_ascii=False)

_TOOLS_NOTE = """## Tools
You can call these tools:

{tools}

To call a tool, write exactly this, with its name and with arguments that fit its parameters:
{example}"""
_TOOL = "### {name}\nDescription: {description}\n\nParameters: {parameters}"


def with_calls_in_content(variables: Variables, form: ToolFormat) -> Variables:
    """For a template that leaves out `tool_calls`, since its makers kept a reply as the model wrote it."""

    def written(turn: Turn) -> Turn:
        calls = [
            (call["id"].rpartition(":")[2], call["function"]["name"], call["function"]["arguments"])
            for call in turn["tool_calls"]
        ]
        return _extended({key: turn[key] for key in turn.keys() - {"tool_calls"}}, "\n", form.write(calls))

    return variables | {"messages": [written(turn) if "tool_calls" in turn else turn for turn in variables["messages"]]}


def _with_arguments_as_text(variables: Variables, _: ToolFormat) -> Variables:
    def as_text(call: Turn) -> Turn:
        return call | {"function": call["function"] | {"arguments": _dumps(call["function"]["arguments"])}}

    messages = [
        turn | {"tool_calls": list(map(as_text, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in variables["messages"]
    ]
    return variables | {"messages": messages}


def _with_xml_tools(variables: Variables, _: ToolFormat) -> Variables:
    return variables | {"xml_tools": variables["tools"]} if variables["tools"] else variables


def _with_tools_in_system_field(variables: Variables, _: ToolFormat) -> Variables:
    if not variables["tools"]:
        return variables
    system, *rest = _from_system(variables["messages"])
    return variables | {"messages": [system | {"tools": _dumps(_functions(variables))}, *rest]}


def _with_tools_in_system_text(variables: Variables, form: ToolFormat) -> Variables:
    if not variables["tools"]:
        return variables
    tools = [_TOOL.format_map(tool | {"parameters": _dumps(tool["parameters"])}) for tool in _functions(variables)]
    note = _TOOLS_NOTE.format(tools="\n\n".join(tools), example=form.write([("0", "tool_name", {"key": "value"})]))
    system, *rest = _from_system(variables["messages"])
    return variables | {"messages": [_extended(system, "\n\n", note), *rest]}


def _functions(variables: Variables) -> list[dict[str, Any]]:
    return [tool["function"] for tool in variables["tools"]]


def _from_system(turns: list[Turn]) -> list[Turn]:
    return turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]


def _extended(turn: Turn, gap: str, text: str) -> Turn:
    content = turn["content"]
    if isinstance(content, list):
        return turn | {"content": [*content, {"type": "text", "text": gap + text}]}
    return turn | {"content": content + gap + text if content else text}


CALL_ADAPTERS: list[list[Adapter]] = [[], [_with_arguments_as_text]]
"""A template gets the first with which it writes a call in a known format."""
TOOL_ADAPTERS: list[list[Adapter]] = [
    [],
    [_with_xml_tools],
    [_with_tools_in_system_field],
    [_with_tools_in_system_text],
]
"""A template gets the first with which it shows a tool."""
