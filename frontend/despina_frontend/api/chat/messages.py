"""A chat's messages, in the forms that clients send, and how they become the wire's."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from despina_frontend.api.chat.tools import FunctionCall, MessageToolCall
from despina_frontend.api.content import (
    Content,
    MaybeText,
    ReasoningPart,
    ReasoningText,
    joined,
    refuse_reasoning,
    texts_and_files,
)
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Items, Schema
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_MESSAGES, Attachment, Message

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
_ASSISTANT_FIELDS = frozenset(("tool_calls", "function_call", "audio", *_REASONING_FIELDS))


class MessageAudio(Schema):
    """An earlier reply's `audio`. A client may send back all of it, or only its id."""

    id: MaybeText = None
    transcript: MaybeText = None


class ChatMessage(Schema):
    table = "message"

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ""
    """Only an assistant or a function may leave it out."""
    name: str | None = None
    tool_call_id: str | None = None

    refusal: Content = ""
    tool_calls: Items[MessageToolCall] | None = None
    function_call: Annotated[FunctionCall | None, EmptyIsAbsent] = None
    audio: Annotated[MessageAudio | None, EmptyIsAbsent] = None
    prefix: Annotated[bool, EmptyIsAbsent] = False
    """On the last message, it sets `continue_final_message`."""

    reasoning_content: ReasoningText = ""
    reasoning: ReasoningText = ""
    thinking: ReasoningText = ""
    """Ollama's name for the reasoning. `thinking_blocks` is LiteLLM's, and `reasoning_details` OpenRouter's."""
    thinking_blocks: ReasoningText = ""
    reasoning_details: ReasoningText = ""

    @model_validator(mode="before")
    @classmethod
    def _check_role(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("role") in ("system", "developer", "user", "tool", "function"):
            for name in filter(given.get, sorted(_ASSISTANT_FIELDS.intersection(given))):
                raise FieldError("belongs only in an assistant's message", name)
            if given.get("content") is None and given["role"] != "function":
                raise FieldError("must be a string or a list of parts", "content")
        return given

    @model_validator(mode="after")
    def _check_reasoning_parts(self) -> Self:
        if self.role != "assistant":
            refuse_reasoning(self.content, "content")
        refuse_reasoning(self.refusal, "refusal")
        return self

    def parts(self, param: str) -> list[str | Attachment]:
        """A spoken reply's transcript stands in where there is no content."""
        parts = texts_and_files(self.content, f"{param}.content")
        if not any(parts):
            if self.audio and self.audio.transcript is None:
                cause = f"'{param}.audio.id' names no unexpired reply that was spoken for this API key"
                raise RequestError(f"{cause}; send its transcript as 'content'.", f"{param}.audio.id")
            parts = [self.audio.transcript] if self.audio and self.audio.transcript else []
        if self.refusal and any(refusal := texts_and_files(self.refusal, f"{param}.refusal")):
            parts += refusal
        return parts

    def earlier_reasoning(self) -> str:
        """Libraries repeat it in several places, so only the first is read."""
        given = self.reasoning_content or self.reasoning or self.thinking or self.thinking_blocks
        if (given := given or self.reasoning_details) or isinstance(self.content, str):
            return given
        return "\n".join(part.text for part in self.content if isinstance(part, ReasoningPart) and part.text)


Messages = Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]


def wire_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    """Legacy function calls have no ids, so each gets one from its place, which later turns do not change."""
    converted, num_legacy_calls, legacy_id = [], 0, ""
    for index, message in enumerate(messages):
        calls = [each.call.to_wire(each.id) for each in message.tool_calls or ()]
        if message.function_call and not calls:  # Some libraries write one call in both forms.
            num_legacy_calls += 1
            legacy_id = f"call_{num_legacy_calls:04}"
            calls = [message.function_call.to_wire(legacy_id)]
        answered_id = legacy_id if message.role == "function" else ""
        content, attachments = joined(message.parts(f"messages[{index}]"))
        converted.append(
            Message(
                role="tool" if message.role == "function" else message.role,
                content=content,
                attachments=attachments,
                name=message.name,
                reasoning=message.earlier_reasoning(),
                tool_calls=calls,
                tool_call_id=answered_id if message.tool_call_id is None else message.tool_call_id,
            )
        )
    return converted
