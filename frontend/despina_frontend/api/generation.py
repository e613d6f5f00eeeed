"""The fields that the text routes share, and how they become the one request that Triton takes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, model_validator

from despina_frontend.api.sampling import Limit, SamplingFields, StageSampling, merge_alias
from despina_frontend.api.schema import Count, EmptyIsAbsent, FieldError, Items, JsonObject, NumTop, OnlyNumbers, Schema
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_TOOLS, ChatRequest, Message, NamedTool, Tool
from despina_wire.sampling import OWN_NAMES, FieldNames, Sampling

_Request = TypeVar("_Request", bound=Sampling)

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolChoiceMode = Literal["none", "auto", "required"]
TOOL_NAME_PATTERN = r"^[A-Za-z0-9_.:/-]{1,128}$"
ToolParameters = Annotated[JsonObject, BeforeValidator(lambda given: {} if given == [] else given)]
"""PHP's empty object, `[]`, is read as `{}`."""
_RequestId = Annotated[str, Field(max_length=256)]
_Marker = Annotated[str, Field(min_length=1, max_length=64)]
_Shape = Annotated[
    Items[Annotated[int, Field(ge=1, le=2**31)]],
    Field(max_length=2),
    OnlyNumbers,
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
]


def check_tool_choice_mode(allowed_tools: object) -> None:
    """For a validator of `tool_choice`, which is the field that the error names."""
    if isinstance(allowed_tools, dict) and allowed_tools.get("mode") not in (None, *get_args(ToolChoiceMode)):
        raise FieldError("must have the mode none, auto or required")


class StreamOptions(Schema):
    table = "stream_options"

    include_usage: bool = False
    """Adds a last chunk with `usage` and `timings`."""


class ReplyOptions(Schema):
    # The fields that only the frontend acts on.
    table = "reply_options"

    model: str = ""
    """Left out, it is the first model that is served for the route."""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    request_id: _RequestId = ""
    """The end of the reply's `id`."""
    rid: _RequestId = ""
    """SGLang's name for `request_id`."""
    return_tokens_as_token_ids: bool = False
    return_stage_metrics: bool = False

    @model_validator(mode="after")
    def _merge_request_id(self) -> Self:
        if self.rid:
            merge_alias(self, "rid", "request_id", self.rid, "")
        return self

    def reply_options(self) -> "ReplyOptions":
        """These fields alone, for a reply to keep. The whole request may hold hundreds of megabytes of base64."""
        return ReplyOptions.model_construct(**{name: getattr(self, name) for name in ReplyOptions.model_fields})


class GenerationFields(SamplingFields, ReplyOptions):
    table = "generation"

    sampling_params_list: Items[StageSampling | None] = Field(default_factory=list, max_length=1)
    """One entry, for the one generating stage. It is laid over the other fields."""

    def wire_request(
        self, kind: type[_Request], headers: Mapping[str, str], answer_schema: JsonObject | None, **converted: Any
    ) -> _Request:
        """`converted` are the route's own fields that have another form on the wire, `logprobs` among them."""
        fields, constraint = self, self.constraint(answer_schema=answer_schema)
        if stage := next(iter(self.sampling_params_list), None):
            fields, constraint = stage.laid_over(self), stage.constraint("sampling_params_list[0].") or constraint
            if stage.logprobs is not None:
                converted["logprobs"] = stage.logprobs
        request = kind(**fields.wire_fields(kind, headers, self.model) | converted, constraint=constraint)
        request.check()
        return request


class ChatFields(GenerationFields):
    # What every API that ends in a chat takes, apart from its messages, tools and response format.
    table = "chat_fields"

    logprobs: bool = False
    top_logprobs: NumTop = 0
    parallel_tool_calls: bool = True

    chat_template: str | None = None
    """Only with --trust-request-chat-template."""
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    documents: Items[JsonObject] = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False

    enable_thinking: bool | None = None
    reasoning_effort: Annotated[ReasoningEffort | None, EmptyIsAbsent] = None
    include_reasoning: bool = True
    thinking_budget: Count | None = None
    thinking_token_budget: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    reasoning_budget_tokens: Limit | None = None
    thinking_start_token: Annotated[_Marker | None, EmptyIsAbsent] = None
    thinking_end_token: Annotated[_Marker | None, EmptyIsAbsent] = None

    resize_shape: _Shape = Field(default_factory=list)
    """A box that images are shrunk into: one side for both, or two."""
    mm_processor_kwargs: JsonObject = Field(default_factory=dict)
    use_audio_in_video: bool | None = None
    """Whether an omni model hears the sound tracks of videos. It may be in `mm_processor_kwargs` too."""

    @model_validator(mode="after")
    def _merge_use_audio_in_video(self) -> Self:
        """False is what every model does, so only true is passed on."""
        inner = self.mm_processor_kwargs.pop("use_audio_in_video", None)
        if not isinstance(inner, bool | None):
            raise FieldError("must have true or false for 'use_audio_in_video'", "mm_processor_kwargs")
        merge_alias(self, "mm_processor_kwargs", "use_audio_in_video", inner)
        if self.use_audio_in_video:
            self.mm_processor_kwargs["use_audio_in_video"] = True
        return self

    @model_validator(mode="after")
    def _merge_thinking_budgets(self) -> Self:
        for alias in ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"):
            if (budget := getattr(self, alias)) not in (None, -1):
                merge_alias(self, alias, "thinking_budget", budget)
        return self

    def chat_request(
        self,
        headers: Mapping[str, str],
        messages: list[Message],
        *,
        tools: Sequence[Tool] = (),
        tool_choice: ToolChoiceMode | NamedTool = "auto",
        response_format: JsonObject | None = None,
        drop_oldest_turns: bool = False,
        names: FieldNames = OWN_NAMES,
    ) -> ChatRequest:
        """`response_format` is the JSON schema of the answer. Errors, here and in the stages, use `names`."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs': true.", "top_logprobs")
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"'{names.tools}' must hold at most {MAX_TOOLS} tools.", names.tools)
        stage = next(iter(self.sampling_params_list), None)
        files = (each for message in messages for each in message.attachments)
        (stage.laid_over(self) if stage else self).key_files(files, headers)
        return self.wire_request(
            ChatRequest,
            headers,
            answer_schema=None,
            messages=messages,
            tools=list(tools),
            tool_choice=tool_choice,
            response_format=response_format,
            logprobs=self.top_logprobs if self.logprobs else None,
            mm_processor_kwargs={name: value for name, value in self.mm_processor_kwargs.items() if value is not None},
            drop_oldest_turns=drop_oldest_turns,
            names=names,
        )


class ReasoningOptions(Schema):
    """OpenRouter's controls for reasoning, which SGLang reads too."""

    effort: Annotated[ReasoningEffort | None, EmptyIsAbsent] = None
    enabled: bool | None = None
    enable: bool | None = None
    max_tokens: Limit = -1
    exclude: bool = False

    def merge_into(self, fields: ChatFields, param: str) -> None:
        merge_alias(fields, param, "enable_thinking", self.enable if self.enabled is None else self.enabled)
        merge_alias(fields, param, "reasoning_effort", self.effort)
        merge_alias(fields, param, "thinking_budget", None if self.max_tokens == -1 else self.max_tokens)
        fields.include_reasoning &= not self.exclude
