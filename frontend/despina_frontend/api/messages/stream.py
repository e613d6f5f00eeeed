"""Turn the events of a chat call into Anthropic's events, and into the message that they add up to."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import msgspec
from pydantic_core import from_json

from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.messages.blocks import signature_of
from despina_frontend.api.usage import UsageFields, usage_fields
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import Framing
from despina_frontend.http.errors import anthropic_error_body
from despina_wire.events import Accepted, Delta, Done, Event, Usage
from despina_wire.requests import ChatRequest

FRAMING = Framing(
    names_events=True,
    error=lambda cause, _: anthropic_error_body(cause),
    end=b"",
    keep_alive=b'event: ping\ndata: {"type": "ping"}\n\n',
)

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
"""For each type of block, the type of its deltas and the field that has their text."""
_THINKING = {"type": "thinking", "thinking": "", "signature": ""}
_TEXT = {"type": "text", "text": ""}

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class AnthropicMessage(UsageFields):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Body]
    stop_reason: StopReason
    stop_sequence: str | None


class MessageBuilder:
    """`add` takes one event from Triton, and yields the events to stream. After the last, `message` is whole."""

    def __init__(self, chat: ChatRequest, options: ReplyOptions, model: str, shows_thinking: bool) -> None:
        self._chat = chat
        self._options = options
        self._shows_thinking = shows_thinking
        self._blocks: list[Body] = []
        self._block: Body | None = None
        """The open one, as it was started. `_chunks` is its text."""
        self._chunks: list[str] = []
        self._last = Delta(0)
        head = {"id": f"msg_{options.request_id or uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self.message: Body = head | {"model": model, "content": [], "stop_reason": None, "stop_sequence": None}

    def add(self, event: Event) -> Iterator[Body]:
        match event:
            case Accepted(prompts=[prompt]):  # What the prefix cache has is not known until the request runs.
                usage = _usage(Usage(prompt.num_tokens, 0, 0, 0, 0, 0))
                yield {"type": "message_start", "message": self.message | {"usage": usage}}
            case Delta():
                yield from self._add_delta(event)
            case Done(usage=Usage() as totals):
                yield from self._close(is_complete=self._last.finish_reason != "length")
                reason = self._stop_reason(totals)
                sequence = self._last.stop_reason if reason == "stop_sequence" else None
                stop = {"stop_reason": reason, "stop_sequence": sequence}
                fields = usage_fields(event, self._options.return_stage_metrics) | {"usage": _usage(totals)}
                self.message |= {"content": self._blocks} | stop | fields
                yield {"type": "message_delta", "delta": stop} | fields
                yield {"type": "message_stop"}

    def _add_delta(self, delta: Delta) -> Iterator[Body]:
        self._last = delta
        for start, text in ((_THINKING, delta.reasoning), (_TEXT, delta.text)):
            if text:
                yield from () if self._block is start else self._open(start)
                yield from self._write(text)
        for call in delta.calls:
            if call.id:
                yield from self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            if call.arguments:
                yield from self._write(call.arguments)

    def _open(self, start: Body) -> Iterator[Body]:
        yield from self._close(is_complete=True)
        self._block, self._chunks = start, []
        yield self._event("start", content_block=start)

    def _write(self, text: str) -> Iterator[Body]:
        assert self._block is not None
        self._chunks.append(text)
        if self._shows_thinking or self._block is not _THINKING:
            kind, field = _DELTAS[self._block["type"]]
            yield self._event("delta", delta={"type": kind, field: text})

    def _close(self, is_complete: bool) -> Iterator[Body]:
        if self._block is None:
            return
        text = "".join(self._chunks)
        fields: Body
        if self._block is _THINKING:
            shown, omitted = (text, "") if self._shows_thinking else ("", text)
            fields = {"thinking": shown, "signature": signature_of(omitted)}
            yield self._event("delta", delta={"type": "signature_delta", "signature": fields["signature"]})
        elif self._block is _TEXT:
            fields = {"text": text}
        else:
            fields = {"input": msgspec.Raw(text.encode()) if is_complete else _partial_input(text)}
        yield self._event("stop")
        self._blocks.append(self._block | fields)
        self._block = None

    def _event(self, kind: str, **fields: object) -> Body:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}

    def _stop_reason(self, usage: Usage) -> StopReason:
        finish, cause, limit = self._last.finish_reason, self._last.stop_reason, self._chat.max_tokens
        if finish == "length":
            has_room = cause is None and (limit is None or usage.completion_tokens < limit)
            return "model_context_window_exceeded" if has_room else "max_tokens"
        if finish == "tool_calls":
            return "tool_use"
        return "stop_sequence" if isinstance(cause, str) else "end_turn"


def _partial_input(arguments: str) -> object:
    """The arguments that a cut-off call had completed, as the SDKs read them from a stream."""
    with suppress(ValueError):
        return from_json(arguments, allow_partial=True)
    return {}


def _usage(usage: Usage) -> Body:
    """Anthropic's three counts of input add up to the prompt. Writing to our cache costs nothing apart."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
