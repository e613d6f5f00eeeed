"""Learn that an ensemble's client has cancelled, which Triton tells only to the steps that it starts afterwards.

So a stage with long work is two steps of its ensemble. The first starts the work, and its only responses are probes.
Triton brings each probe back as a request to the second step. The first of those carries the work's responses, and
the later ones show whether the client is still there. A token thus passes no more steps than it would without probes.
"""

import time
import uuid
from typing import Any

import triton_python_backend_utils as pb_utils

from despina_backends.stages.sender import FINAL, Channel, Response, json_tensor
from despina_wire import tensors

_INTERVAL_SECONDS = 1.0
_NAMED_INTERVAL_SECONDS = 4.0
"""A client with unique ids, such as the frontend, cancels by them, so probes only find that it has died."""
_PROBES_PER_TICK = 8
"""Each costs about a millisecond, so a long queue is probed in turns."""
_LOST_TICKS = 60
"""After an error in any step, Triton starts no more of them."""


class ProbedChannel(Channel):
    def __init__(self, prober: Any, outputs: list[str], request_id: str) -> None:
        super().__init__(None, outputs)
        self.id = uuid.uuid4().hex.encode()
        self.due_at = 0.0
        self._interval = _NAMED_INTERVAL_SECONDS if request_id.startswith(tensors.UNIQUE_PREFIX) else _INTERVAL_SECONDS
        self.ticks_waited: int | None = 0
        """Set while a probe is out."""
        self.is_probing = True
        self._prober = prober
        self._held: list[Response] = []
        self._is_abandoned = False

    def is_cancelled(self) -> bool:
        return self._is_broken or self._is_abandoned

    def write(self, response: Response) -> None:
        self._held.append(response)
        self._flush()

    def start(self) -> None:
        """A request that has already ended, with nothing to say, needs no second step."""
        if self._held == [Response(is_last=True)]:
            self._stop_probing()
        else:
            self.probe()

    def probe(self) -> None:
        self.due_at, self.ticks_waited = time.monotonic() + self._interval, 0
        self._prober.send(pb_utils.InferenceResponse([json_tensor(tensors.PROBE, self.id)]))

    def take_probe(self, sender: Any) -> None:
        self.ticks_waited = None
        if self._sender is None:
            self._sender = sender
        else:
            self._is_abandoned = self._is_abandoned or sender.is_cancelled()
            sender.send(flags=FINAL)
        self._flush()

    def give_up(self) -> None:
        self.ticks_waited, self._is_abandoned = None, True
        self._stop_probing()
        self._flush()

    def _flush(self) -> None:
        """The last response waits for the other steps to end, so that Triton marks it as the ensemble's final one."""
        while self._held and self._sender is not None:
            if self._held[0].is_last:
                if self.ticks_waited is not None:
                    return
                self._stop_probing()
            super().write(self._held.pop(0))

    def _stop_probing(self) -> None:
        if self.is_probing:
            self.is_probing = False
            self._prober.send(flags=FINAL)


class Probes:
    """Sends and takes back the probes of a stage's open requests. It belongs to the sender's thread."""

    def __init__(self) -> None:
        self._channels: dict[bytes, ProbedChannel] = {}
        self._saw_cancellation = False

    def add(self, channel: ProbedChannel) -> None:
        self._channels[channel.id] = channel
        channel.start()

    def take(self, probe: bytes, sender: Any) -> None:
        channel = self._channels.get(probe)
        if channel and channel.is_probing:
            channel.take_probe(sender)
            self._saw_cancellation |= channel.is_cancelled()
        else:
            sender.send(flags=FINAL)

    def tick(self, is_executing: bool) -> None:
        """While the stage is executing, probes wait in Triton's queue, and are not late."""
        self._channels = {name: each for name, each in self._channels.items() if each.is_probing}
        due, now = [], time.monotonic()
        for channel in self._channels.values():
            if channel.ticks_waited is not None:
                channel.ticks_waited += not is_executing
                if channel.ticks_waited > _LOST_TICKS:
                    channel.give_up()
            elif channel.due_at < now and not channel.is_cancelled():
                due.append(channel)
        # A client that has left may have had many requests.
        turn, self._saw_cancellation = None if self._saw_cancellation else _PROBES_PER_TICK, False
        for channel in sorted(due, key=lambda each: each.due_at)[:turn]:
            channel.probe()
