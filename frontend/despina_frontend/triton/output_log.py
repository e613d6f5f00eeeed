"""The log of `--enable-log-outputs`: one line for each choice or transcript, whatever the route, streamed or not."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import msgspec

from despina_wire.asr import Transcribed
from despina_wire.events import Delta, Done, Event
from despina_wire.logs import output_log, printable


@dataclass
class _Output:
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each call's name, and the pieces of its arguments."""


class OutputLog:
    """For one call. It follows the reader, so a try that was given up, or a draft that nobody took, is not logged."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._open: dict[int, _Output] = {}

    async def follow(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            if isinstance(event, Delta):
                self._add(event)
            elif isinstance(event, Transcribed):
                self._add(Delta(0, "".join(segment.text for segment in event.segments)))
            elif isinstance(event, Done):
                self.flush("stop")
            yield event

    def flush(self, finish_reason: str | None = None) -> None:
        """Log what is unfinished. With no reason, it was cut off by a failure or by its client."""
        for choice in sorted(self._open):
            self._write(choice, finish_reason)

    def _add(self, delta: Delta) -> None:
        output = self._open.setdefault(delta.choice, _Output())
        output.texts.append(delta.text)
        output.reasoning.append(delta.reasoning)
        for call in delta.calls:
            if call.id or not output.calls:
                output.calls.append((call.name, []))
            output.calls[-1][1].append(call.arguments)
        if delta.finish_reason:
            self._write(delta.choice, delta.finish_reason)

    def _write(self, choice: int, finish_reason: str | None) -> None:
        output = self._open.pop(choice)
        line: dict[str, object] = {"choice": choice, "finish_reason": finish_reason, "text": "".join(output.texts)}
        if reasoning := "".join(output.reasoning):
            line["reasoning"] = reasoning
        if output.calls:
            line["tool_calls"] = [{"name": name, "arguments": "".join(pieces)} for name, pieces in output.calls]
        output_log.info("From '%s': %s", self._model, printable(msgspec.json.encode(line).decode()))
