"""A chat's `tools` and `tool_choice`, and the calls in its earlier turns."""

import json
from typing import Annotated, Literal

from pydantic import Field, WrapValidator

from despina_frontend.api.custom_tools import CustomToolText, InputGrammar, custom_tool, input_as_arguments, text_or
from despina_frontend.api.generation import TOOL_NAME_PATTERN, ToolChoiceMode, ToolParameters, check_tool_choice_mode
from despina_frontend.api.schema import Items, JsonObject, Schema, one_of, unsupported_field
from despina_wire.requests import Tool, ToolCall

_Name = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]


def _is_custom(given: JsonObject) -> bool:
    if given.get("type") not in (None, "function", "custom"):
        raise unsupported_field("tools other than functions and custom tools in chat", "type")
    return given.get("type") == "custom"


def _by_type(function: type[Schema], custom: type[Schema]) -> WrapValidator:
    return one_of(lambda given: custom if _is_custom(given) else function)


class FunctionDefinition(Schema):
    table = "function"

    name: _Name
    description: str = ""
    parameters: ToolParameters = {}
    """A JSON schema."""
    strict: bool = False

    def to_wire(self) -> Tool:
        return Tool(name=self.name, description=self.description, parameters=self.parameters, strict=self.strict)


class ChatGrammarFormat(Schema):
    type: Literal["grammar"]
    grammar: InputGrammar


class CustomDefinition(Schema):
    """A tool whose input is one string, which a grammar may constrain."""

    name: _Name
    description: str = ""
    format: Annotated[CustomToolText | ChatGrammarFormat, text_or(ChatGrammarFormat)] = CustomToolText()

    def to_wire(self) -> Tool:
        grammar = self.format.grammar if isinstance(self.format, ChatGrammarFormat) else None
        return custom_tool(self.name, self.description, grammar)


class ChatFunctionTool(Schema):
    table = "tool"

    type: Literal["function"] = "function"
    definition: FunctionDefinition = Field(alias="function")


class ChatCustomTool(Schema):
    table = "custom_tool"

    type: Literal["custom"]
    definition: CustomDefinition = Field(alias="custom")


ChatTool = Annotated[ChatFunctionTool | ChatCustomTool, _by_type(ChatFunctionTool, ChatCustomTool)]


class ToolName(Schema):
    name: str


class FunctionChoice(Schema):
    type: Literal["function"] = "function"
    tool: ToolName = Field(alias="function")


class CustomChoice(Schema):
    type: Literal["custom"]
    tool: ToolName = Field(alias="custom")


class AllowedTools(Schema):
    mode: ToolChoiceMode = "auto"
    tools: Items[Annotated[FunctionChoice | CustomChoice, _by_type(FunctionChoice, CustomChoice)]]


class AllowedToolsChoice(Schema):
    """The model is shown only these of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _choice_schema(given: JsonObject) -> type[Schema]:
    if given.get("type") != "allowed_tools":
        return CustomChoice if _is_custom(given) else FunctionChoice
    check_tool_choice_mode(given.get("allowed_tools"))
    return AllowedToolsChoice


ToolChoice = ToolChoiceMode | Annotated[FunctionChoice | CustomChoice | AllowedToolsChoice, one_of(_choice_schema)]


class FunctionCall(Schema):
    name: str
    arguments: str | JsonObject = "{}"
    """JSON text, or an object, as Ollama's clients send it."""

    def to_wire(self, call_id: str) -> ToolCall:
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)
        return ToolCall(id=call_id, name=self.name, arguments=text)


class CustomCall(Schema):
    name: str
    input: str = ""

    def to_wire(self, call_id: str) -> ToolCall:
        return ToolCall(id=call_id, name=self.name, arguments=input_as_arguments(self.input))


class MessageFunctionCall(Schema):
    type: Literal["function"] = "function"
    id: str = ""
    call: FunctionCall = Field(alias="function")


class MessageCustomCall(Schema):
    type: Literal["custom"]
    id: str = ""
    call: CustomCall = Field(alias="custom")


MessageToolCall = Annotated[MessageFunctionCall | MessageCustomCall, _by_type(MessageFunctionCall, MessageCustomCall)]
