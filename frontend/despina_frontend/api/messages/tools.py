"""The tools of a Messages request, and its choice among them."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from despina_frontend.api.generation import TOOL_NAME_PATTERN, ToolChoiceMode
from despina_frontend.api.responses.tools import AllowedCallers, type_of
from despina_frontend.api.schema import FieldError, Items, JsonObject, Schema, one_of, unsupported_field
from despina_wire.errors import RequestError
from despina_wire.requests import NamedTool, Tool

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset", "wait")
"""The prefixes of the types of the tools that Anthropic runs."""
_KNOWN_TO_CLAUDE = ("bash", "text_editor", "memory", "computer", "browser")
"""And of those that a client runs, but sends no schema for."""


def _as_schema(given: object) -> object:
    """One MCP server's broken schema must not end an agent's session, so it allows any input."""
    return given if isinstance(given, dict) else {"type": "object", "additionalProperties": True}


class MessagesTool(Schema):
    table = "messages_tool"

    type: Literal["custom"] = "custom"
    name: Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
    description: str = ""
    input_schema: Annotated[JsonObject, BeforeValidator(_as_schema)] = {}
    input_examples: Items[JsonObject] = []
    """The model is shown them after the description."""
    strict: bool = False
    allowed_callers: AllowedCallers = None
    """If given, it must include `direct`."""
    defer_loading: bool = False
    """The model is shown the tool once a `tool_reference` names it."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_forms(cls, given: JsonObject) -> JsonObject:
        for name in filter(given.get, ("function", "parameters")):
            raise unsupported_field("OpenAI's form of a tool in place of 'input_schema'", name)
        return given

    def to_wire(self) -> Tool:
        examples = (f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class BuiltInTool(Schema):
    """A tool that Anthropic runs, such as `web_search`. It is accepted, and never offered to the model."""

    type: str
    name: str = ""


def _tool_schema(given: JsonObject) -> type[Schema]:
    if (kind := type_of(given, "custom")) == "custom":
        return MessagesTool
    if kind.startswith(_HOSTED):
        return BuiltInTool
    if kind.startswith(_KNOWN_TO_CLAUDE):
        raise unsupported_field("tools whose schema only Claude knows (give a 'name' and an 'input_schema')", "type")
    raise unsupported_field("tools of that type", "type")


AnyTool = Annotated[MessagesTool | BuiltInTool, one_of(_tool_schema)]


class MessagesToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if bool(self.name) != (self.type == "tool"):
            raise FieldError("is needed with the type tool, and has no place with another", "name")
        return self

    def to_wire(self) -> ToolChoiceMode | NamedTool:
        if self.type == "tool":
            return NamedTool(name=self.name)
        return "required" if self.type == "any" else self.type


class ToolChange(NamedTuple):
    """What the history says of a tool."""

    name: str
    is_shown: bool = True
    definition: MessagesTool | BuiltInTool | None = None


def offered_tools(tools: Sequence[AnyTool], choice: MessagesToolChoice, changes: Iterable[ToolChange]) -> list[Tool]:
    """No tool is deferred where only Anthropic's own search could have found it."""
    loads_all = any(tool.type.startswith("tool_search") for tool in tools)
    shown, defined = {choice.name: True}, {}
    for name, is_shown, definition in changes:
        shown[name] = is_shown
        if definition:
            defined[name] = definition
    tools = [*(tool for tool in tools if tool.name not in defined), *defined.values()]
    if choice.name and any(isinstance(tool, BuiltInTool) and tool.name == choice.name for tool in tools):
        raise RequestError("'tool_choice' names one of Anthropic's own tools, and none is served.", "tool_choice")
    own = (tool for tool in tools if isinstance(tool, MessagesTool))
    return [tool.to_wire() for tool in own if shown.get(tool.name, loads_all or not tool.defer_loading)]
