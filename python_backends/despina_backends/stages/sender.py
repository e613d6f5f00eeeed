"""Send a stage's responses to Triton. That blocks, so a thread of its own does it for all of the stage's requests."""

import queue
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from despina_wire import tensors
from despina_wire.errors import logged_failure
from despina_wire.events import Event, Usage
from despina_wire.logs import log
from despina_wire.packing import SHARED_MEMORY, Packed, is_shortage, shortage

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

_SMALL_BYTES = 1 << 16
_GROWTH_BYTES = 1 << 20
"""The step by which Triton grows a stage's shared memory."""
_TICK_SECONDS = 0.5

_Action = Callable[[], None]


@dataclass
class Response:
    events: list[Event] = field(default_factory=list)
    carry: Packed = field(default_factory=Packed)
    is_last: bool = False
    own_usage: Usage | None = None
    """That of its `Done`, if this stage did the work. The sender adds the peak memory, which spares the engine."""


def json_tensor(name: str, data: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([data], dtype=object))


class Channel:
    """Turns one request's responses into tensors. Its methods block, and belong to the sender's thread."""

    def __init__(self, sender: Any, outputs: list[str]) -> None:
        self._sender = sender
        self._outputs = outputs
        self._is_broken = False

    def is_cancelled(self) -> bool:
        """Whether nobody will read the rest."""
        return self._is_broken or bool(self._sender.is_cancelled())

    def write(self, response: Response) -> None:
        """A response that cannot be sent ends the request with a failure."""
        if self._is_broken:
            return
        try:
            self._send(response)
        except Exception as error:
            self._is_broken = True
            self._send(Response([logged_failure(shortage() if is_shortage(str(error)) else error)], is_last=True))

    def _send(self, response: Response) -> None:
        flags, carry = FINAL if response.is_last else 0, response.carry
        if not (response.events or carry.json):
            self._sender.send(flags=flags)
            return
        events = msgspec.json.encode(response.events)
        outputs = [json_tensor(tensors.EVENTS, events)]
        # An ensemble's next step waits for every tensor that it maps, so even empty ones are sent.
        if tensors.CARRY in self._outputs:
            outputs.append(json_tensor(tensors.CARRY, carry.json))
        if tensors.CARRY_MEDIA in self._outputs:
            outputs.append(pb_utils.Tensor(tensors.CARRY_MEDIA, np.frombuffer(carry.media or b"\0", np.uint8)))
        if flags and _may_not_fit(len(events) + len(carry.json) + len(carry.media)):
            # A final response closes the sender even if it fails, and nothing could then end the request.
            self._sender.send(pb_utils.InferenceResponse(outputs))
            self._sender.send(flags=flags)
        else:
            self._sender.send(pb_utils.InferenceResponse(outputs), flags)


def _may_not_fit(size: int) -> bool:
    return size > _SMALL_BYTES and shutil.disk_usage(SHARED_MEMORY).free < 2 * (size + _GROWTH_BYTES)


class Sender:
    """Keeps each request's events in order, and merges those that pile up into one response."""

    def __init__(self, tick: _Action, peak_memory_bytes: Callable[[], int]) -> None:
        """`tick` is called about twice a second. Both are called on the thread that sends."""
        self._peak_memory_bytes = peak_memory_bytes
        self._tick = tick
        self._queue: queue.SimpleQueue[tuple[Channel, Response] | _Action | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="outbox", daemon=True)
        self._thread.start()

    def put(self, channel: Channel, response: Response) -> None:
        self._queue.put((channel, response))

    def soon(self, action: _Action) -> None:
        """Call it on the thread that sends."""
        self._queue.put(action)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _loop(self) -> None:
        due = 0.0
        while self._send_pending(max(due - time.monotonic(), 0)):
            if time.monotonic() >= due:
                self._tick()
                due = time.monotonic() + _TICK_SECONDS

    def _send_pending(self, timeout: float) -> bool:
        try:
            items = [self._queue.get(timeout=timeout)]
        except queue.Empty:
            return True
        while not self._queue.empty():
            items.append(self._queue.get())
        actions: list[_Action] = []
        measured: list[Usage] = []
        newest: dict[Channel, Response] = {}
        for item in filter(None, items):
            if not isinstance(item, tuple):
                actions.append(item)
                continue
            channel, response = item
            if response.own_usage:
                measured.append(response.own_usage)
            if (earlier := newest.get(channel)) is None or earlier.carry.json:  # A response holds one carry.
                earlier = newest[channel] = Response()
                actions.append(partial(channel.write, earlier))
            earlier.events += response.events
            earlier.carry, earlier.is_last = response.carry, response.is_last
        if measured:
            actions.insert(0, partial(self._add_peak_memory, measured))
        for action in actions:
            try:
                action()
            except Exception:
                log.exception("A response could not be sent")
        return None not in items

    def _add_peak_memory(self, usages: list[Usage]) -> None:
        """An earlier stage's figure stands, as a denoiser's does."""
        peak = self._peak_memory_bytes()
        for usage in usages:
            usage.peak_memory_bytes = usage.peak_memory_bytes or peak
