"""The body of a Messages request, and how it becomes the chat request that Triton takes."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from despina_frontend.api.fields import unsupported
from despina_frontend.api.generation import ChatFields, ReasoningEffort
from despina_frontend.api.messages.blocks import (
    AssistantTurn,
    SystemTurn,
    TextBlocks,
    Turn,
    UserTurn,
    one_type,
    system_messages,
    tool_changes,
)
from despina_frontend.api.messages.tools import AnyTool, MessagesToolChoice, offered_tools
from despina_frontend.api.sampling import StopStrings, merge_alias
from despina_frontend.api.schema import Count, EmptyIsAbsent, FieldError, Items, JsonObject, Schema
from despina_frontend.http.body import check_text_size
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_MESSAGES, ChatRequest, Message
from despina_wire.sampling import FieldNames

_NAMES = FieldNames(response_format="output_config.format", reasoning_effort="output_config.effort")


class ThinkingConfig(Schema):
    table = "messages_thinking"

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    """The first two let the model reason, if it can. The others turn that off."""
    budget_tokens: Count | None = None
    display: str = "summarized"
    """`summarized` gives the whole reasoning. With `omitted` or `updates`, only the block's signature holds it."""


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Schema):
    table = "messages_output"

    effort: ReasoningEffort | None = None
    format: Annotated[OutputFormat | None, EmptyIsAbsent] = None


class KeptTurns(Schema):
    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: Annotated[int, Field(ge=1)] = 1


class ClearThinking(Schema):
    """The model does not read the reasoning of older turns. A turn goes on through its tools' results."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[KeptTurns, BeforeValidator(lambda given: {"type": given} if given == "all" else given)] = (
        KeptTurns()
    )

    def apply(self, turns: list[Turn]) -> None:
        num_later_turns, has_replied = 0, False
        for turn in reversed(turns if self.keep.type != "all" else []):
            if isinstance(turn, AssistantTurn):
                has_replied = True
                if num_later_turns >= self.keep.value:
                    turn.clear_thinking()
            elif isinstance(turn, UserTurn) and not turn.results:
                num_later_turns, has_replied = num_later_turns + has_replied, False


class ContextManagement(Schema):
    edits: Annotated[
        Items[Annotated[ClearThinking, one_type("edits", clear_thinking_20251015=ClearThinking)]], Field(max_length=8)
    ] = []


class MessagesRequest(ChatFields):
    table = "messages"

    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: TextBlocks = []
    stop_sequences: StopStrings = []
    tools: Items[AnyTool] = []
    tool_choice: Annotated[MessagesToolChoice, EmptyIsAbsent] = MessagesToolChoice()
    thinking: Annotated[ThinkingConfig | None, EmptyIsAbsent] = None
    """Left out, the model does not reason, unless the request gives an effort or one of chat's reasoning fields."""
    output_config: Annotated[OutputConfig, EmptyIsAbsent] = OutputConfig()
    output_format: Annotated[OutputFormat | None, EmptyIsAbsent] = None
    """The older name of `output_config.format`."""
    context_management: Annotated[ContextManagement, EmptyIsAbsent] = ContextManagement()

    @model_validator(mode="after")
    def _set_chat_fields(self) -> Self:
        if self.stop_sequences:
            merge_alias(self, "stop_sequences", "stop", self.stop_sequences, [])
        if self.tool_choice.disable_parallel_tool_use:
            self.parallel_tool_calls = False
        if self.output_format and self.output_config.format not in (None, self.output_format):
            raise FieldError("and 'output_config.format' are one setting, and differ", "output_format")
        for edit in self.context_management.edits:
            edit.apply(self.messages)
        return self

    @model_validator(mode="after")
    def _set_reasoning(self) -> Self:
        """An effort turns reasoning on. Unlike `enable_thinking` it suits every model, and agents always ask."""
        efforts = (turn.output_config.effort for turn in reversed(self.messages) if isinstance(turn, SystemTurn))
        merge_alias(self, "output_config", "reasoning_effort", next(filter(None, efforts), self.output_config.effort))
        if self.thinking is None:
            asks = (self.reasoning_effort, self.thinking_budget, self.thinking_start_token, self.chat_template_kwargs)
            if self.enable_thinking is None and not any(asks):
                self.enable_thinking = False
        elif self.thinking.type in ("enabled", "adaptive"):
            if self.enable_thinking is False:
                raise FieldError("and 'enable_thinking' are one setting, and differ", "thinking")
            self.reasoning_effort = self.reasoning_effort or "high"  # Anthropic's default.
            merge_alias(self, "thinking", "thinking_budget", self.thinking.budget_tokens)
        else:
            merge_alias(self, "thinking", "enable_thinking", False)
        return self

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is None or self.thinking.display == "summarized"

    def to_wire(self, headers: Mapping[str, str], *, is_counted: bool = False) -> ChatRequest:
        """A history that `is_counted` gets no reply, so it may end with a call."""
        messages = self._wire_messages()
        if messages[-1].role == "assistant" and not self.add_generation_prompt:
            if messages[-1].tool_calls and not is_counted:
                raise RequestError("'messages' ends with a tool_use block that has no tool_result.", "messages")
            self.continue_final_message = not messages[-1].tool_calls
        answer = self.output_config.format or self.output_format
        chat = self.chat_request(
            headers,
            messages,
            tools=offered_tools(self.tools, self.tool_choice, tool_changes(self.messages)),
            tool_choice=self.tool_choice.to_wire(),
            response_format=(answer.schema_ or {"type": "object"}) if answer else None,
            names=_NAMES,
        )
        if chat.n > 1 or chat.logprobs is not None or chat.prompt_logprobs is not None or chat.return_token_ids:
            raise unsupported("sampling_params_list", "several choices, probabilities or token ids in a message")
        return chat

    def _wire_messages(self) -> list[Message]:
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        messages = list(system_messages(self.system))
        for index, turn in enumerate(self.messages):
            if not (isinstance(turn, SystemTurn) and turn.clear_at == "next_user_message" and index < last_user):
                messages += turn.to_wire(f"messages[{index}]")
        if messages[-1:] == [Message(role="assistant", content="")]:  # An empty prefill asks for a whole reply.
            messages.pop()
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"'messages' must hold from 1 to {MAX_MESSAGES} turns and tool results.", "messages")
        # A document's `data` is text, though the body's reader took it for a file.
        calls = (call for message in messages for call in message.tool_calls)
        check_text_size(sum(len(each.content) for each in messages) + sum(len(call.arguments) for call in calls))
        return messages
