"""One response: its call to the models, and the events and items that come of it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from despina_frontend.api.realtime.audio import Encoder, as_base64, bytes_per_second
from despina_frontend.api.realtime.connection import Connection, error_of, new_id
from despina_frontend.api.realtime.conversation import Conversation, Item, Speech
from despina_frontend.api.realtime.schema import NamedFunction, ResponseSettings
from despina_frontend.http.body import Body
from despina_frontend.triton.calls import Call
from despina_wire.errors import RequestError
from despina_wire.events import Delta, Done, Failed, FinishReason, Usage
from despina_wire.requests import ChatRequest, Message, NamedTool
from despina_wire.sampling import FieldNames
from despina_wire.tts import SAMPLE_RATE, AudioChunk, SpeechParams

_DELTA_SECONDS = 0.5
"""Clients limit the size of a message, some to 1 MiB."""
_NAMES = FieldNames(messages="conversation", max_tokens="max_output_tokens", reasoning_effort="reasoning.effort")


def chat_request(settings: ResponseSettings, messages: list[Message], may_truncate: bool) -> ChatRequest:
    opening = [Message(role="system", content=settings.instructions)] if settings.instructions else []
    if not (opening or messages):
        raise RequestError("There is nothing to respond to: no instructions, and no items.", "conversation")
    output, choice = settings.audio.output, settings.tool_choice
    effort = settings.reasoning.effort if settings.reasoning else None
    return ChatRequest(
        messages=[*opening, *messages],
        tools=[tool.to_wire() for tool in settings.tools],
        tool_choice=NamedTool(name=choice.name) if isinstance(choice, NamedFunction) else choice,
        parallel_tool_calls=settings.parallel_tool_calls,
        max_tokens=None if settings.max_output_tokens == "inf" else int(settings.max_output_tokens),
        temperature=settings.temperature,
        reasoning_effort=effort or "none",
        speech=SpeechParams(voice=output.voice, format="pcm", speed=output.speed) if settings.is_spoken else None,
        drop_oldest_turns=may_truncate,
        names=_NAMES,
    )


@dataclass
class _ToolCall:
    id: str
    name: str
    arguments: str = ""


class Response:
    """Calls to tools are reported at the end. Their text overtakes the audio of what the model said before them."""

    def __init__(
        self,
        connection: Connection,
        conversation: Conversation,
        settings: ResponseSettings,
        queued_ms: Callable[[], float],
    ) -> None:
        """`queued_ms` tells how long the client will still be playing earlier answers."""
        self.id = new_id("resp")
        self.settings = settings
        self.message: Item | None = None
        self.first_audio_at: float | None = None
        self.done: Done | None = None
        self.task: asyncio.Task[None] | None = None
        self.num_bytes = settings.num_bytes
        """What it holds beside the conversation."""
        self._queued_ms = queued_ms
        self._earlier_ids = {item.id for item in conversation.items}
        """Its items follow these, and come before any that are added while it is being made."""
        self._connection = connection
        self._conversation = conversation
        self._encoder = Encoder(settings.audio.output.format, SAMPLE_RATE)
        self._output: list[Item] = []
        self._calls: dict[int, _ToolCall] = {}
        self._plays_until = 0.0
        self._is_aligned = True
        self._finish_reason: FinishReason | None = None
        connection.emit("response.created", response=self._body("in_progress"))

    @property
    def is_in_conversation(self) -> bool:
        return self.settings.conversation == "auto"

    @property
    def played_ms(self) -> float:
        """If the client plays the audio as it comes."""
        speech = self.message and self.message.speech
        return max(0.0, speech.duration_ms - self.unplayed_ms) if speech else 0.0

    @property
    def unplayed_ms(self) -> float:
        """Until its audio ends, with the wait for earlier answers."""
        speech = self.message and self.message.speech
        return max(0.0, self._plays_until - time.monotonic()) * 1000 if speech and not speech.is_truncated else 0.0

    async def read(self, call: Call, is_aligned: bool) -> None:
        """`Speech` explains `is_aligned`."""
        self._is_aligned = is_aligned
        async for event in call:
            if isinstance(event, Delta):
                self._take_delta(event)
            elif isinstance(event, AudioChunk):
                self._take_audio(event)
            elif isinstance(event, Done):
                self.done = event
            await self._connection.wait_for_room()

    def end(self, cause: Failed | str | None, extra: Body) -> None:
        """`cause` is a failure, or the reason for cancelling. `extra` goes into the last event."""
        details: Body | None = None
        if isinstance(cause, Failed):
            details = {"type": "failed", "error": error_of(cause)}
        elif cause:
            details = {"type": "cancelled", "reason": cause}
        elif self._finish_reason == "length":
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        if self.message:
            self._end_message(self.message, "incomplete" if details else "completed")
        calls = [] if cause else list(self._calls.values())
        for call in calls:
            self._report_call(call, is_whole=not details or call is not calls[-1])
        body = self._body(details["type"] if details else "completed")
        usage = self.done.usage if self.done and self.done.usage else Usage(0, 0, 0, 0, 0, 0)
        self._connection.emit(
            "response.done", response=body | {"status_details": details, "usage": _usage(usage)}, **extra
        )

    def _take_delta(self, delta: Delta) -> None:
        self._finish_reason = delta.finish_reason or self._finish_reason
        for each in delta.calls:
            self._calls.setdefault(each.index, _ToolCall(each.id, each.name)).arguments += each.arguments
        if delta.text and not self.settings.is_spoken:
            message = self.message or self._start_message()
            message.body["content"][0]["text"] += delta.text
            self._emit_part("response.output_text.delta", delta=delta.text)

    def _take_audio(self, chunk: AudioChunk) -> None:
        if not (chunk.data or chunk.transcript):
            return
        message = self.message or self._start_message()
        assert message.speech is not None
        seconds = len(chunk.data) / 2 / SAMPLE_RATE
        wait_ms = self._queued_ms() if self.is_in_conversation and not self._plays_until else 0.0
        self._plays_until = max(self._plays_until, time.monotonic() + wait_ms / 1000) + seconds
        message.speech.add(chunk.transcript, seconds * 1000)
        message.body["content"][0]["transcript"] = message.speech.text
        if chunk.transcript:
            self._emit_part("response.output_audio_transcript.delta", delta=chunk.transcript)
        audio, size = (
            self._encoder.encode(chunk.data),
            int(_DELTA_SECONDS * bytes_per_second(self.settings.audio.output.format)),
        )
        for start in range(0, len(audio), size):
            self.first_audio_at = self.first_audio_at or time.monotonic()
            self._emit_part("response.output_audio.delta", delta=as_base64(audio[start : start + size]))

    def _start_message(self) -> Item:
        message = self.message = self._start_item({"type": "message", "role": "assistant", "content": []})
        if self.settings.is_spoken:
            message.speech, part = Speech(self._is_aligned), {"type": "output_audio", "transcript": ""}
        else:
            part = {"type": "output_text", "text": ""}
        message.body["content"].append(part)
        self._emit_part("response.content_part.added", part=_bare(part))
        return message

    def _end_message(self, message: Item, status: str) -> None:
        part = message.body["content"][0]
        if message.speech:
            message.speech.is_whole = self.done is not None
            part["transcript"] = message.speech.text_until(message.speech.duration_ms)
            self._emit_part("response.output_audio.done")
            self._emit_part("response.output_audio_transcript.done", transcript=part["transcript"])
        else:
            self._emit_part("response.output_text.done", text=part["text"])
        self._emit_part("response.content_part.done", part=_bare(part))
        self._end_item(message, status)

    def _report_call(self, call: _ToolCall, is_whole: bool) -> None:
        item = self._start_item({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        item.body["arguments"] = call.arguments
        self._emit("response.function_call_arguments.delta", call_id=call.id, delta=call.arguments)
        if is_whole:
            self._emit(
                "response.function_call_arguments.done", call_id=call.id, name=call.name, arguments=call.arguments
            )
        self._end_item(item, "completed" if is_whole else "incomplete")

    def _start_item(self, fields: Body) -> Item:
        item = Item({"id": new_id("item"), "object": "realtime.item", "status": "in_progress", **fields})
        self._output.append(item)
        self._emit_item("added")
        if self.is_in_conversation:
            earlier = (each.id for each in reversed(self._conversation.items) if each.id in self._earlier_ids)
            self._conversation.add(item, next(earlier, "root"))
            self._earlier_ids.add(item.id)
            self._conversation.announce(item, "added")
        return item

    def _end_item(self, item: Item, status: str) -> None:
        item.body["status"] = status
        if item in self._conversation.items:
            self._conversation.announce(item, "done")
        self._emit_item("done")

    def _emit_item(self, kind: str) -> None:
        index, body = len(self._output) - 1, self._output[-1].body
        self._connection.emit(f"response.output_item.{kind}", response_id=self.id, output_index=index, item=body)

    def _emit_part(self, kind: str, **fields: object) -> None:
        self._emit(kind, content_index=0, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        """An event about the newest item."""
        index, item_id = len(self._output) - 1, self._output[-1].id
        self._connection.emit(kind, response_id=self.id, output_index=index, item_id=item_id, **fields)

    def _body(self, status: str) -> Body:
        settings = self.settings
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "conversation_id": self._conversation.id if self.is_in_conversation else None,
            "output": [item.body for item in self._output],
            "output_modalities": ["audio" if settings.is_spoken else "text"],
            "max_output_tokens": settings.max_output_tokens,
            "audio": {"output": settings.audio.output.model_dump(exclude_none=True, exclude={"speed"})},
            "metadata": settings.metadata,
            "usage": None,
        }


def _bare(part: Body) -> Body:
    """In a part's own events, its type has no direction."""
    return part | {"type": part["type"].removeprefix("output_")}


def _usage(usage: Usage) -> Body:
    """Sound is tokens only for an omni model. The rest count as text."""
    cached = _input_details(usage.cached_tokens, usage.cached_audio_tokens)
    read = _input_details(usage.prompt_tokens, usage.prompt_audio_tokens)
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "input_token_details": read | {"cached_tokens": usage.cached_tokens, "cached_tokens_details": cached},
        "output_token_details": {"text_tokens": usage.completion_tokens, "audio_tokens": usage.talker_tokens},
    }


def _input_details(num_tokens: int, num_audio_tokens: int) -> Body:
    return {"text_tokens": num_tokens - num_audio_tokens, "audio_tokens": num_audio_tokens, "image_tokens": 0}
