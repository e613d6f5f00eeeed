"""The body of /chat/completions for a language model."""

from collections.abc import Mapping
from typing import Annotated, Literal, NotRequired, Self

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import TypedDict

from despina_frontend.api.chat.messages import Messages, wire_messages
from despina_frontend.api.chat.stream import ChatFormat, FunctionsFormat
from despina_frontend.api.chat.tools import (
    AllowedToolsChoice,
    ChatTool,
    CustomChoice,
    FunctionChoice,
    FunctionDefinition,
    ToolChoice,
    ToolName,
)
from despina_frontend.api.constraints import ResponseFormat
from despina_frontend.api.generation import (
    ChatFields,
    ReasoningEffort,
    ReasoningOptions,
    ToolChoiceMode,
)
from despina_frontend.api.replies import ChoiceFields, ReplyFields
from despina_frontend.api.sampling import Limit, StageSampling
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Items, JsonObject, Schema, unsupported_field
from despina_frontend.api.speech import AudioParams
from despina_wire.requests import ChatRequest, NamedTool
from despina_wire.sampling import OWN_NAMES, FieldNames, Sampling

_LEGACY_NAMES = FieldNames(tools="functions", tool_choice="function_call")


class Thinking(Schema):
    """Anthropic's and DeepSeek's switch for reasoning, which SGLang reads too."""

    type: Literal["enabled", "disabled", "adaptive", "auto"] = "auto"
    budget_tokens: Limit = -1
    effort: Annotated[ReasoningEffort | None, EmptyIsAbsent] = None

    def merge_into(self, fields: ChatFields, param: str) -> None:
        is_on = {"enabled": True, "disabled": False}.get(self.type)
        ReasoningOptions(enabled=is_on, effort=self.effort, max_tokens=self.budget_tokens).merge_into(fields, param)


_Switch = BeforeValidator(lambda given: given if isinstance(given, bool) else given or None)
"""Marks an optional field that is absent if empty, but off if false."""


class ChatCompletionRequest(ChatFields):
    table = "chat"

    messages: Messages
    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, EmptyIsAbsent] = "auto"
    functions: Annotated[Items[FunctionDefinition] | None, EmptyIsAbsent] = None
    """The legacy form of `tools`. The reply then makes at most one call."""
    function_call: Annotated[ToolChoiceMode | ToolName, EmptyIsAbsent] = "auto"
    response_format: ResponseFormat | None = None
    modalities: Items[str] = Field(default_factory=list)
    """With `audio` in it, the reply is spoken too."""
    audio: Annotated[AudioParams | None, EmptyIsAbsent] = None
    sampling_params_list: Items[StageSampling | None] = Field(default_factory=list, max_length=2)
    """The first entry is laid over the other fields. The second is for an omni model's talker."""
    thinking: Annotated[Thinking | bool | None, _Switch] = None
    reasoning: Annotated[ReasoningOptions | bool | None, _Switch] = None

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.functions and (self.tools or self.tool_choice != "auto"):
            raise FieldError("and 'function_call' cannot be mixed with 'tools' and 'tool_choice'", "functions")
        if not self.functions and self.function_call not in ("none", "auto"):
            raise unsupported_field("'function_call' without 'functions'", "function_call")
        if self.functions:
            self.parallel_tool_calls = False  # The reply has room for one.
        if isinstance(self.tool_choice, AllowedToolsChoice):
            allowed, names = self.tool_choice.allowed_tools, {tool.definition.name for tool in self.tools}
            if not names.issuperset(kept := {each.tool.name for each in allowed.tools}):
                raise FieldError("allows a function that is not among the tools", "tool_choice")
            self.tools = [tool for tool in self.tools if tool.definition.name in kept]
        return self

    @model_validator(mode="after")
    def _check_modalities(self) -> Self:
        if set(self.modalities) - {"text", "audio"}:
            raise unsupported_field("replies other than text and audio from a language model", "modalities")
        if self.audio and "audio" not in self.modalities:
            raise FieldError("""needs 'modalities': ["text", "audio"]""", "audio")
        if self.sampling_params_list[1:] and "audio" not in self.modalities:
            raise FieldError("has an entry for a talker, and 'modalities' asks for no audio", "sampling_params_list")
        return self

    @model_validator(mode="after")
    def _merge_chat_aliases(self) -> Self:
        if self.messages[-1].prefix:
            self.continue_final_message = True
        for param, given in (("thinking", self.thinking), ("reasoning", self.reasoning)):
            if given is not None:
                (ReasoningOptions(enabled=given) if isinstance(given, bool) else given).merge_into(self, param)
        return self

    def to_wire(self, headers: Mapping[str, str]) -> ChatRequest:
        definitions = [*(self.functions or ()), *(tool.definition for tool in self.tools)]  # Only one of them is given.
        request = self.chat_request(
            headers,
            wire_messages(self.messages),
            tools=[definition.to_wire() for definition in definitions],
            tool_choice=self._wire_tool_choice(),
            response_format=self.response_format.answer_schema() if self.response_format else None,
            names=_LEGACY_NAMES if self.functions else OWN_NAMES,
        )
        if "audio" in self.modalities:
            request.speech = (self.audio or AudioParams()).to_wire()
            if talker := next(iter(self.sampling_params_list[1:]), None):
                constraint = talker.constraint("sampling_params_list[1].")
                request.speech.sampling = Sampling(**talker.wire_fields(Sampling, headers, ""), constraint=constraint)
        return request

    def reply_format(self, request: ChatRequest) -> ChatFormat:
        """`request` is what `to_wire` gave."""
        custom_names = {tool.definition.name for tool in self.tools if tool.type == "custom"}
        return (FunctionsFormat if self.functions else ChatFormat)(request, self.reply_options(), custom_names)

    def _wire_tool_choice(self) -> ToolChoiceMode | NamedTool:
        match self.function_call if self.functions else self.tool_choice:
            case ToolName() as tool:
                return NamedTool(name=tool.name)
            case FunctionChoice(tool=tool) | CustomChoice(tool=tool):
                return NamedTool(name=tool.name)
            case AllowedToolsChoice(allowed_tools=allowed):
                return allowed.mode
            case mode:
                return mode


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | list[JsonObject] | None
    refusal: None
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[JsonObject]]
    function_call: NotRequired[JsonObject]
    audio: NotRequired[JsonObject]


class ChatChoice(ChoiceFields):
    message: ReplyMessage


class ChatCompletion(ReplyFields):
    """A stream's chunks have `delta` in place of `message`."""

    choices: list[ChatChoice]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[JsonObject | None]]
