"""`Stage` and `Reply`: the public base of every Triton model in an ensemble, Despina's own or an operator's."""

import json
import logging
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from despina_backends.runtime.cuda_context import sticky_error
from despina_backends.runtime.peak_memory import peak_memory_bytes
from despina_backends.stages.cancellations import Cancellations
from despina_backends.stages.probes import ProbedChannel, Probes
from despina_backends.stages.sender import Channel, Response, Sender
from despina_wire import tensors
from despina_wire.catalogue import LOAD_SOCKET_VARIABLE, StageLoad, dismissal_address
from despina_wire.errors import RequestError, logged_failure
from despina_wire.events import Done, Event, Failed, event_list_type
from despina_wire.logs import fields, inherit_logs, log, request_log
from despina_wire.packing import Packed, pack

_HEARTBEAT_SECONDS = 5


def parameters_of(args: dict[str, str]) -> dict[str, str]:
    """The `parameters` of a model's config.pbtxt, from the arguments that Triton gives to `initialize`."""
    config = json.loads(args["model_config"])
    return {name: value["string_value"] for name, value in config.get("parameters", {}).items()}


class Reply:
    """The responses to one Triton request. It may be written from any thread, and that never blocks."""

    def __init__(
        self, request_id: str, channel: Channel, sender: Sender, on_end: Callable[["Reply", list[Event]], None]
    ) -> None:
        self.request_id = request_id
        self.has_work = False
        """Otherwise the stage only follows an earlier one's events."""
        self.is_cancellation = False
        self.log_id = ""
        """Set if its end is to be logged."""
        self.started_at = time.perf_counter()
        self._channel = channel
        self._sender = sender
        self._on_end = on_end

    def is_cancelled(self) -> bool:
        """Whether its client has cancelled the stream, or left. This one blocks."""
        return self._channel.is_cancelled()

    def emit(self, events: list[Event]) -> None:
        """`Done` or `Failed` at the end closes the reply."""
        usage = last.usage if isinstance(last := events[-1], Done) and self.has_work else None
        self._put(Response(events, is_last=isinstance(last, Done | Failed), own_usage=usage))

    def hand_on(self, carry: msgspec.Struct | Packed) -> None:
        """Give the next stage work, and stay open."""
        self._put(Response(carry=_packed(carry)))

    def close(self, carry: msgspec.Struct | Packed | None = None) -> None:
        """End the reply here. `carry` is the next stage's request; a `Packed` one goes on as it is."""
        self._put(Response(carry=_packed(carry) if carry else Packed(), is_last=True))

    @contextmanager
    def failing_as_event(self) -> Iterator[None]:
        """A Triton error from one step of an ensemble leaks the request, so a failure travels as data."""
        try:
            yield
        except Exception as error:
            self.emit([logged_failure(error)])

    def _put(self, response: Response) -> None:
        if response.is_last:
            self._on_end(self, response.events)
        self._sender.put(self._channel, response)


class Stage(ABC):
    """A decoupled Python model. A model.py names a subclass `TritonPythonModel`.

    A subclass gives `load`, `handle` and `unload`. Triton calls `initialize`, `execute` and `finalize`.
    """

    @abstractmethod
    def load(self, parameters: dict[str, str]) -> None:
        """Get ready to serve. `parameters` are those of config.pbtxt."""

    @abstractmethod
    def handle(self, request: Packed, reply: Reply) -> None:
        """Start the work and return at once. It ends by closing `reply`, unless this call raises."""

    @abstractmethod
    def unload(self) -> None:
        """Close every open reply."""

    def forward(self, events: list[Event], reply: Reply) -> None:
        """Pass on earlier stages' events that came with no work."""
        if events:
            reply.emit(events)
        if not (events and isinstance(events[-1], Done | Failed)):
            reply.close()

    def queue(self) -> tuple[int, int]:
        """How many requests run, and how many wait; by default one runs. It is called from another thread."""
        count = sum(reply.has_work for reply in self._open.copy())
        return min(count, 1), max(count - 1, 0)

    def outage(self) -> str:
        """Why it cannot serve for now, which turns readiness off. It is called from another thread."""
        return ""

    def peak_memory_bytes(self) -> int:
        """For the `Usage` of its own work; 0 gives none. It is called from another thread."""
        return peak_memory_bytes()

    def initialize(self, args: dict[str, str]) -> None:
        inherit_logs()
        threading.excepthook = _die
        self.load(parameters_of(args))
        self.cancellations = Cancellations()
        self._name, self._reporter = args["model_name"], _QueueReporter()
        self._open: set[Reply] = set()
        self._outputs = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self._probes, self._is_executing = Probes(), False
        self._sender = Sender(self._tick, self.peak_memory_bytes)

    def execute(self, requests: list[Any]) -> None:
        self._is_executing = True
        for request in requests:
            if probe := _input(request, tensors.PROBE):
                self._sender.soon(partial(self._probes.take, probe, request.get_response_sender()))
                continue
            channel = self._channel_for(request)
            reply = Reply(request.request_id(), channel, self._sender, self._end)
            self._open.add(reply)
            with reply.failing_as_event():
                self._dispatch(request, reply)
            if isinstance(channel, ProbedChannel):
                self._sender.soon(partial(self._probes.add, channel))
        self._is_executing = False

    def finalize(self) -> None:
        self.unload()
        self._sender.close()

    def _channel_for(self, request: Any) -> Channel:
        if list(request.requested_output_names()) != [tensors.PROBE]:
            return Channel(request.get_response_sender(), self._outputs)
        return ProbedChannel(request.get_response_sender(), self._outputs, request.request_id())

    def _tick(self) -> None:
        if self._reporter.is_dismissed():
            os._exit(0)
        self.cancellations.cancel_where(Reply.is_cancelled)
        self._probes.tick(self._is_executing)
        load = StageLoad(self._name, len(self._open), *self.queue(), self.outage(), self._count_batch_requests())
        self._reporter.report(load)

    def _count_batch_requests(self) -> int:
        return 0

    def _end(self, reply: Reply, events: list[Event]) -> None:
        self.cancellations.forget(reply, "" if reply.is_cancellation else reply.request_id)
        self._open.discard(reply)
        status = events[-1].status if events and isinstance(events[-1], Failed) else 200
        if status == 500:
            self._sender.soon(self._exit_if_ruined)
        if reply.log_id:
            elapsed_ms = round((time.perf_counter() - reply.started_at) * 1000, 1)
            request_log.info(
                "stage", extra=fields(request_id=reply.log_id, stage=self._name, status=status, ms=elapsed_ms)
            )

    def _exit_if_ruined(self) -> None:
        """After a sticky CUDA error every request would fail. Dead, the stage is started again."""
        if error := sticky_error():
            log.error("The stage '%s' met %s, which only a new process gets over.", self._name, error)
            os._exit(1)

    def _dispatch(self, request: Any, reply: Reply) -> None:
        if _input(request, tensors.CANCEL):
            reply.is_cancellation = True
            if not reply.request_id:
                raise RequestError("A cancellation needs the id of the request that it ends.")
            self.cancellations.cancel(reply.request_id)
            reply.emit([Done()])
            return
        work, upstream = _input(request, tensors.REQUEST), _input(request, tensors.UPSTREAM)
        events = Packed(upstream).decode(event_list_type()) if upstream else []
        reply.has_work = bool(work)
        # Of the many batches that a stage only follows, the last stands for all.
        if request_log.isEnabledFor(logging.INFO) and (work or (events and isinstance(events[-1], Done | Failed))):
            reply.log_id = json.loads(request.parameters()).get(tensors.LOG_ID, reply.request_id)
        if upstream and not work:
            self.forward(events, reply)
            return
        media = pb_utils.get_input_tensor_by_name(request, tensors.MEDIA)
        self._receive(events, Packed(work or b"", b"" if media is None else media.as_numpy().tobytes()), reply)

    def _receive(self, events: list[Event], request: Packed, reply: Reply) -> None:
        """Work, and the earlier stages' events that came before it."""
        if events:
            reply.emit(events)
        self.handle(request, reply)


class _QueueReporter:
    """Tells the supervisor of the stage's queue, by datagrams that are also a heartbeat. It never blocks."""

    def __init__(self) -> None:
        self._address = f"\0{os.environ.get(LOAD_SOCKET_VARIABLE, '')}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(dismissal_address(os.getpid()))
        self._sent: StageLoad | None = None
        self._sent_at = 0.0

    def is_dismissed(self) -> bool:
        """Whether the supervisor has told this process to exit."""
        with suppress(BlockingIOError):
            return bool(self._socket.recv(1))
        return False

    def report(self, load: StageLoad) -> None:
        if load != self._sent or time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
            with suppress(OSError):  # The next report makes up for it.
                self._socket.sendto(msgspec.json.encode(load), self._address)
                self._sent, self._sent_at = load, time.monotonic()


def _packed(carry: msgspec.Struct | Packed) -> Packed:
    return carry if isinstance(carry, Packed) else pack(carry)


def _die(fault: threading.ExceptHookArgs) -> None:
    """Without one of its threads a stage would hang. Dead, it is started again."""
    log.error("A stage lost a thread", exc_info=fault.exc_value)
    os._exit(1)


def _input(request: Any, name: str) -> Any:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()[0]
