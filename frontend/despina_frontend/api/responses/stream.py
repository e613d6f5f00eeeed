"""Turn the events of a chat call into the Responses API's events, and into the response that they add up to."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from despina_frontend.api.chat.stream import ChatFormat
from despina_frontend.api.custom_tools import InputReader
from despina_frontend.api.replies import ChoiceDelta, DeltaSplitter
from despina_frontend.api.responses.items import new_id, new_item_id
from despina_frontend.api.responses.tools import Function
from despina_frontend.api.responses.translation import Translation
from despina_frontend.api.usage import usage_fields
from despina_frontend.http.body import Body
from despina_wire.events import CallDelta, Done, Event, Failed, Usage


class ItemWriter(ABC):
    """An output item while it is being generated."""

    item_type: str
    text_event: str
    """Its text is streamed as `response.{text_event}.delta` events, and ends with a `.done`."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._id = new_item_id(self.item_type)
        self._chunks: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._chunks)

    def open(self) -> list[Body]:
        item = self._item("in_progress")
        empty: Body = {name: [] for name in ("content", "summary") if name in item}
        return [{"type": "response.output_item.added", "output_index": self._index, "item": item | empty}]

    def add(self, text: str) -> list[Body]:
        self._chunks.append(text)
        return [self._delta(text)] if text else []

    def close(self, status: str) -> list[Body]:
        """The last event holds the finished item."""
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self._item(status)}
        return [*self._closing(), done]

    def _item(self, status: str) -> Body:
        return {"type": self.item_type, **self._fields(), "id": self._id, "status": status}

    def _event(self, kind: str, **fields: object) -> Body:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index, **fields}

    def _delta(self, text: str) -> Body:
        return self._event(f"{self.text_event}.delta", delta=text)

    @abstractmethod
    def _fields(self) -> Body:
        """Those of this type of item."""

    @abstractmethod
    def _closing(self) -> list[Body]: ...


class PartWriter(ItemWriter):
    """An item whose text is the one part of its `content` or `summary`."""

    part_type: str
    part_event = "content_part"
    index_field = "content_index"

    def open(self) -> list[Body]:
        return [*super().open(), self._event(f"{self.part_event}.added", part=self._part())]

    def _part(self) -> Body:
        return {"type": self.part_type, "text": self.text}

    def _event(self, kind: str, **fields: object) -> Body:
        return super()._event(kind, **fields) | {self.index_field: 0}

    def _closing(self) -> list[Body]:
        text_done = self._event(f"{self.text_event}.done", text=self.text)
        return [text_done, self._event(f"{self.part_event}.done", part=self._part())]


class MessageWriter(PartWriter):
    item_type = "message"
    part_type = text_event = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.logprobs: list[Body] = []
        self._num_logprobs_sent = 0

    def _part(self) -> Body:
        return super()._part() | {"annotations": [], "logprobs": list(self.logprobs)}

    def _fields(self) -> Body:
        return {"role": "assistant", "content": [self._part()]}

    def _delta(self, text: str) -> Body:
        logprobs, self._num_logprobs_sent = self.logprobs[self._num_logprobs_sent :], len(self.logprobs)
        return super()._delta(text) | {"logprobs": logprobs}

    def _closing(self) -> list[Body]:
        text_done, part_done = super()._closing()
        return [text_done | {"logprobs": self.logprobs}, part_done]


class ReasoningWriter(PartWriter):
    item_type = "reasoning"
    part_type = text_event = "reasoning_text"

    def _fields(self) -> Body:
        return {"summary": [], "content": [self._part()]}


class SummaryWriter(PartWriter):
    """The reasoning as its own summary, which is the only form that some clients show."""

    item_type = "reasoning"
    part_type = "summary_text"
    text_event = "reasoning_summary_text"
    part_event = "reasoning_summary_part"
    index_field = "summary_index"

    def _fields(self) -> Body:
        return {"summary": [self._part()], "content": []}


class FunctionCallWriter(ItemWriter):
    item_type = "function_call"
    text_event = "function_call_arguments"

    def __init__(self, index: int, call_id: str, function: Function) -> None:
        super().__init__(index)
        self._call = {"call_id": call_id, "name": function.name}
        if function.namespace:
            self._call["namespace"] = function.namespace

    def _fields(self) -> Body:
        return {"arguments": self.text} | self._call

    def _closing(self) -> list[Body]:
        return [self._event(f"{self.text_event}.done", name=self._call["name"], arguments=self.text)]


class CustomCallWriter(FunctionCallWriter):
    item_type = "custom_tool_call"
    text_event = "custom_tool_call_input"

    @cached_property
    def _input(self) -> InputReader:
        return InputReader()

    def add(self, text: str) -> list[Body]:
        return super().add(self._input.read(text))

    def _fields(self) -> Body:
        return {"input": self.text} | self._call

    def _closing(self) -> list[Body]:
        return [self._event(f"{self.text_event}.done", input=self.text)]


class OutputBuilder:
    """Sorts a reply's text into output items, one open at a time. `items` are those that the `done` events held."""

    def __init__(self, functions: Mapping[str, Function], as_summary: bool) -> None:
        self.items: list[Body] = []
        self._functions = functions
        self._reasoning_writer = SummaryWriter if as_summary else ReasoningWriter
        self._writer: ItemWriter | None = None
        self._logprobs: list[Body] = []
        """Those of tokens whose text is still held back."""

    def add(self, delta: ChoiceDelta, logprobs: Iterable[Body]) -> Iterator[Body]:
        self._logprobs += logprobs
        if delta.reasoning:
            yield from self._continue(self._reasoning_writer)
            yield from self._write(delta.reasoning)
        if delta.text:
            yield from self._continue(MessageWriter)
            yield from self._write(delta.text)
        for call in delta.calls:
            if call.id:
                yield from self._close("completed")
                yield from self._open(self._call_writer(call))
            yield from self._write(call.arguments)

    def end(self, is_complete: bool) -> Iterator[Body]:
        """A complete reply has a message, even if it is empty: agents ask again until they get one."""
        if is_complete and not isinstance(self._writer, FunctionCallWriter):
            yield from self._continue(MessageWriter)
        if self._writer:
            yield from self._write("")
        yield from self._close("completed" if is_complete else "incomplete")

    def _call_writer(self, call: CallDelta) -> ItemWriter:
        function = self._functions[call.name]
        return (CustomCallWriter if function.is_custom else FunctionCallWriter)(len(self.items), call.id, function)

    def _continue(self, kind: type[ItemWriter]) -> Iterator[Body]:
        if not isinstance(self._writer, kind):
            yield from self._close("completed")
            yield from self._open(kind(len(self.items)))

    def _open(self, writer: ItemWriter) -> list[Body]:
        self._writer = writer
        return writer.open()

    def _write(self, text: str) -> list[Body]:
        assert self._writer is not None
        if isinstance(self._writer, MessageWriter):
            self._writer.logprobs += self._logprobs
        self._logprobs = []
        return self._writer.add(text)

    def _close(self, status: str) -> list[Body]:
        if self._writer is None:
            return []
        events, self._writer = self._writer.close(status), None
        self.items.append(events[-1]["item"])
        return events


class ResponseBuilder:
    """`add` takes one event from Triton, and yields the events to stream."""

    def __init__(self, translation: Translation, model: str) -> None:
        self.id = new_id("resp")
        self._format = ChatFormat(translation.chat, translation.options)
        self._splitter = DeltaSplitter(1, self._format.scores_prompt)
        self._output = OutputBuilder(
            translation.functions, as_summary=bool(translation.settings["reasoning"]["summary"])
        )
        self._token_ids: list[int] = []
        self._is_truncated = False
        head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        blanks = dict.fromkeys(("completed_at", "error", "incomplete_details"))
        self._fields: Body = head | blanks | translation.settings

    def resume(self, stored: Body) -> None:
        """Be the response that was stored when it first began."""
        self.id = stored["id"]
        self._fields |= {name: stored[name] for name in ("id", "created_at", "model")}

    def response(self, status: str) -> Body:
        return self._fields | {"status": status, "output": list(self._output.items)}

    def add(self, event: Event) -> Iterator[Body]:
        for delta in self._splitter.split(event):
            yield from self._add_delta(delta)
        if isinstance(event, Done):
            self._fields |= usage_fields(event, self._format.options.return_stage_metrics)
            self._fields |= {"usage": _usage(event.usage)} if event.usage else {}
            self._fields |= {"token_ids": self._token_ids} if self._format.request.return_token_ids else {}
            yield from self._output.end(is_complete=not self._is_truncated)

    def abort(self) -> Iterator[Body]:
        return self._output.end(is_complete=False)

    def finished(self) -> Body:
        if self._is_truncated:
            return self.response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self.response("completed") | {"completed_at": int(time.time())}

    def failed(self, cause: Failed) -> Body:
        code = "server_error" if cause.status >= 500 else "invalid_prompt"
        return self.response("failed") | {"error": {"code": code, "message": cause.message}}

    def _add_delta(self, delta: ChoiceDelta) -> Iterator[Body]:
        """Chat's own format names the tokens, so both routes agree on them."""
        self._fields |= self._format.about_prompt(delta)
        self._token_ids += [token.id for token in delta.tokens]
        if delta.finish_reason:
            self._is_truncated = delta.finish_reason == "length"
            self._fields["stop_reason"] = delta.stop_reason
        has_logprobs = self._format.request.logprobs is not None
        return self._output.add(delta, map(self._format.token_logprobs, delta.tokens) if has_logprobs else ())


def last_event(response: Body, number: int) -> Body:
    """The stream's final event. There is none for a cancellation, and `incomplete` is the nearest."""
    kind = "incomplete" if response["status"] == "cancelled" else response["status"]
    return {"type": f"response.{kind}", "sequence_number": number, "response": response}


def _usage(usage: Usage) -> Body:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
