"""The tools of a Responses request. The model knows only functions, so custom tools and namespaces become functions."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, JsonValue, ModelWrapValidatorHandler, model_validator

from despina_frontend.api.custom_tools import CustomToolText, InputGrammar, custom_tool, text_or
from despina_frontend.api.generation import TOOL_NAME_PATTERN, ToolChoiceMode, ToolParameters, check_tool_choice_mode
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Items, JsonObject, Schema, one_of, unsupported_field
from despina_wire.errors import RequestError
from despina_wire.requests import NamedTool, Tool

_HOSTED = (
    *("web_search", "file_search", "tool_search", "computer", "code_interpreter", "image_generation", "mcp"),
    *("shell", "local_shell", "apply_patch", "programmatic_tool_calling"),
)
"""The prefixes of the types of OpenAI's own tools; some go on with a date."""


def type_of(given: JsonObject, default: str) -> str:
    kind = given.get("type")
    if not isinstance(kind, str | None):
        raise FieldError("must be a string", "type")
    return default if kind is None else kind


def _allow_direct_calls(callers: JsonValue) -> JsonValue:
    if callers and not (isinstance(callers, list) and "direct" in callers):
        raise unsupported_field("calls from programs")
    return callers


AllowedCallers = Annotated[JsonValue, AfterValidator(_allow_direct_calls)]


class Echoed(Schema):
    # An object that a response repeats as it was sent, with the fields that no schema knows.
    _as_sent: JsonObject

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, given: JsonObject, validate: ModelWrapValidatorHandler[Self]) -> Self:
        parsed = validate(given)
        parsed._as_sent = given
        return parsed

    def as_sent(self, *, with_nulls: bool = False) -> JsonObject:
        return {name: value for name, value in self._as_sent.items() if with_nulls or value is not None}


class _CallableTool(Echoed):
    name: str
    description: str = ""
    strict: bool = False
    output_schema: JsonValue = None
    """The JSON schema of the tool's result, which the model is shown."""
    allowed_callers: AllowedCallers = None
    """If given, it must include `direct`."""

    def _described(self, *notes: str) -> str:
        schema = self.output_schema and json.dumps(self.output_schema, ensure_ascii=False)
        return "\n".join(filter(None, [*notes, f"Its result fits this JSON schema: {schema}" if schema else ""]))


class ResponseFunctionTool(_CallableTool):
    type: Literal["function"] = "function"
    parameters: ToolParameters = {}

    def to_wire(self, name: str, namespace_description: str) -> Tool:
        description = self._described(namespace_description, self.description)
        return Tool(name=name, description=description, parameters=self.parameters, strict=self.strict)


class CustomToolGrammar(InputGrammar):
    type: Literal["grammar"]


class ResponseCustomTool(_CallableTool):
    """A tool whose input is one string, which a grammar may constrain."""

    type: Literal["custom"]
    format: Annotated[CustomToolText | CustomToolGrammar, text_or(CustomToolGrammar)] = CustomToolText()

    def to_wire(self, name: str, namespace_description: str) -> Tool:
        grammar = self.format if isinstance(self.format, CustomToolGrammar) else None
        return custom_tool(name, self._described(namespace_description, self.description), grammar)


class HostedTool(Echoed):
    """One of OpenAI's own tools, such as `web_search`. It is accepted, and never offered to the model."""

    type: str


def _plain_tool_class(given: JsonObject) -> type[Schema]:
    kind = type_of(given, "function")
    if kind in ("function", "custom"):
        return ResponseCustomTool if kind == "custom" else ResponseFunctionTool
    if kind.startswith(_HOSTED):
        return HostedTool
    raise unsupported_field("tools of that type", "type")


class ToolNamespace(Echoed):
    """A group of tools. The model calls each as `NAMESPACE__NAME`."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Annotated[ResponseFunctionTool | ResponseCustomTool | HostedTool, one_of(_plain_tool_class)]]


def _tool_class(given: JsonObject) -> type[Schema]:
    return ToolNamespace if given.get("type") == "namespace" else _plain_tool_class(given)


ResponseTool = Annotated[ResponseFunctionTool | ResponseCustomTool | ToolNamespace | HostedTool, one_of(_tool_class)]


class ToolReference(Echoed):
    """Names one tool, or all those of a namespace."""

    type: str = "function"
    name: str | None = None
    namespace: Annotated[str | None, EmptyIsAbsent] = None

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.name is None and not self.type.startswith(_HOSTED):
            raise FieldError("is required", "name")
        return self

    def select(self, functions: list["Function"], param: str) -> list["Function"]:
        if self.name is None or self.type.startswith(_HOSTED):
            return []
        if self.type == "namespace":
            found = [function for function in functions if function.namespace == self.name]
        else:
            wanted = flat_name(self.namespace or "", self.name)
            found = [function for function in functions if function.tool.name == wanted]
            found = found or [function for function in functions if function.name == wanted]
        if not found:
            raise RequestError(f"'{param}' names a tool that is not among the tools.", param)
        return found


class ResponseAllowedTools(Echoed):
    """Offers the model only some of the tools."""

    type: Literal["allowed_tools"]
    mode: ToolChoiceMode = "auto"
    tools: Items[ToolReference]


def _choice_class(given: JsonObject) -> type[Schema]:
    if given.get("type") != "allowed_tools":
        return ToolReference
    check_tool_choice_mode(given)
    return ResponseAllowedTools


ResponseToolChoice = ToolChoiceMode | Annotated[ToolReference | ResponseAllowedTools, one_of(_choice_class)]


@dataclass(frozen=True)
class Function:
    """A tool as the model sees it, with what is needed to report a call in the client's terms."""

    tool: Tool
    namespace: str
    name: str
    is_custom: bool


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def functions_of(tools: Sequence[ResponseTool], param: str, parent: ToolNamespace | None = None) -> Iterator[Function]:
    namespace, description = (parent.name, parent.description) if parent else ("", "")
    for index, tool in enumerate(tools):
        if isinstance(tool, ToolNamespace):
            yield from functions_of(tool.tools, f"{param}[{index}].tools", tool)
        elif not isinstance(tool, HostedTool):
            if not re.fullmatch(TOOL_NAME_PATTERN, name := flat_name(namespace, tool.name)):
                at = f"{param}[{index}].name"
                raise RequestError(f"'{at}', with its namespace, must match {TOOL_NAME_PATTERN}.", at)
            yield Function(tool.to_wire(name, description), namespace, tool.name, tool.type == "custom")


def apply_tool_choice(
    choice: ResponseToolChoice, functions: list[Function]
) -> tuple[list[Tool], ToolChoiceMode | NamedTool]:
    """The wire's `tools` and `tool_choice`."""
    tools = [function.tool for function in functions]
    if isinstance(choice, ResponseAllowedTools):
        found = (each.select(functions, f"tool_choice.tools[{index}]") for index, each in enumerate(choice.tools))
        allowed = {function.tool.name for selected in found for function in selected}
        return [tool for tool in tools if tool.name in allowed], choice.mode
    if isinstance(choice, ToolReference):
        if len(named := choice.select(functions, "tool_choice")) != 1:
            raise RequestError("'tool_choice' must name one function or custom tool; none is hosted.", "tool_choice")
        return tools, NamedTool(name=named[0].tool.name)
    return tools, choice


def echoed_tools(tools: list[ResponseTool]) -> list[JsonObject]:
    """The `tools` of a response: those that the model was offered."""
    defaults = {"parameters": None, "strict": False, "type": "function"}
    offered = (tool for tool in tools if not isinstance(tool, HostedTool))
    return [(defaults if tool.type == "function" else {"type": tool.type}) | tool.as_sent() for tool in offered]
