"""Send a stage's responses from a thread of their own, since Triton's `send` blocks."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from despina_wire import tensors
from despina_wire.events import Event
from despina_wire.packing import Packed

_TICK_SECONDS = 0.5

_log = logging.getLogger(__name__)


@dataclass
class Response:
    events: list[Event] = field(default_factory=list)
    carry: Packed = field(default_factory=Packed)
    is_last: bool = False


def json_tensor(name: str, data: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([data], dtype=object))


class Outbox:
    """Keeps each request's events in order, and merges those that pile up into one response."""

    def __init__(self, outputs: list[str], tick: Callable[[], None]) -> None:
        """`tick` is called about twice a second, on the thread that sends."""
        self._tick = tick
        self._outputs = outputs
        self._queue: queue.SimpleQueue[tuple[Any, Response] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="outbox", daemon=True)
        self._thread.start()

    def put(self, sender: Any, response: Response) -> None:
        self._queue.put((sender, response))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _loop(self) -> None:
        due = 0.0
        while self._send_pending():
            if time.monotonic() > due:
                self._tick()
                due = time.monotonic() + _TICK_SECONDS

    def _send_pending(self) -> bool:
        try:
            items = [self._queue.get(timeout=_TICK_SECONDS)]
        except queue.Empty:
            return True
        while not self._queue.empty():
            items.append(self._queue.get())
        merged: list[tuple[Any, Response]] = []
        newest: dict[Any, Response] = {}
        for sender, response in filter(None, items):
            if (earlier := newest.get(sender)) is None or earlier.carry.json:  # A response holds one carry.
                earlier = newest[sender] = Response()
                merged.append((sender, earlier))
            earlier.events += response.events
            earlier.carry, earlier.is_last = response.carry, response.is_last
        for sender, response in merged:
            try:
                self._send(sender, response)
            except Exception:
                _log.exception("A response could not be sent")
        return None not in items

    def _send(self, sender: Any, response: Response) -> None:
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if response.is_last else 0
        if not (response.events or response.carry.json):
            sender.send(flags=flags)
            return
        outputs = [json_tensor(tensors.EVENTS, msgspec.json.encode(response.events))]
        # An ensemble's next step waits for every tensor that it maps, so even empty ones are sent.
        if tensors.CARRY in self._outputs:
            outputs.append(json_tensor(tensors.CARRY, response.carry.json))
        if tensors.CARRY_MEDIA in self._outputs:
            outputs.append(pb_utils.Tensor(tensors.CARRY_MEDIA, np.frombuffer(response.carry.media or b"\0", np.uint8)))
        sender.send(pb_utils.InferenceResponse(outputs), flags)
