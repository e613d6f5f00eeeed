"""The contract that every stage keeps with Triton."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from despina_backends.stages.cancellations import Cancellations
from despina_backends.stages.outbox import Outbox, Response
from despina_wire import tensors
from despina_wire.errors import RequestError, logged_failure
from despina_wire.events import Done, Event, Failed
from despina_wire.packing import Packed, pack


def parameters_of(args: dict[str, str]) -> dict[str, str]:
    config = json.loads(args["model_config"])
    return {name: value["string_value"] for name, value in config.get("parameters", {}).items()}


class Reply:
    """The responses to one Triton request. It may be written from any thread, and that never blocks."""

    def __init__(self, request: Any, outbox: Outbox, cancellations: Cancellations) -> None:
        self.request_id: str = request.request_id()
        self._sender = request.get_response_sender()
        self._outbox = outbox
        self._cancellations = cancellations

    def is_cancelled(self) -> bool:
        """Whether Triton's own cancellation has reached this stage. This one blocks."""
        return bool(self._sender.is_cancelled())

    def emit(self, events: list[Event]) -> None:
        """`Done` or `Failed` at the end closes the reply."""
        self._put(Response(events, is_last=isinstance(events[-1], Done | Failed)))

    def hand_on(self, carry: msgspec.Struct) -> None:
        """Give the next stage work, and stay open."""
        self._put(Response(carry=pack(carry)))

    def close(self, carry: msgspec.Struct | None = None) -> None:
        self._put(Response(carry=pack(carry) if carry else Packed(), is_last=True))

    @contextmanager
    def failing_as_event(self) -> Iterator[None]:
        """A Triton error from one step of an ensemble leaks the request, so a failure travels as data."""
        try:
            yield
        except Exception as error:
            self.emit([logged_failure(error)])

    def _put(self, response: Response) -> None:
        if response.is_last:
            self._cancellations.forget(self)
        self._outbox.put(self._sender, response)


class Stage(ABC):
    """A decoupled Python model. A model.py names a subclass `TritonPythonModel`."""

    @abstractmethod
    def load(self, parameters: dict[str, str]) -> None: ...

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

    def initialize(self, args: dict[str, str]) -> None:
        self.load(parameters_of(args))
        self.cancellations = Cancellations()
        outputs = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self._outbox = Outbox(outputs, lambda: self.cancellations.cancel_where(Reply.is_cancelled))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            reply = Reply(request, self._outbox, self.cancellations)
            with reply.failing_as_event():
                self._dispatch(request, reply)

    def finalize(self) -> None:
        self.unload()
        self._outbox.close()

    def _dispatch(self, request: Any, reply: Reply) -> None:
        if _input(request, tensors.CANCEL):
            if not reply.request_id:
                raise RequestError("A cancellation needs the id of the request that it ends.")
            self.cancellations.cancel(reply.request_id)
            reply.emit([Done()])
            return
        work, upstream = _input(request, tensors.REQUEST), _input(request, tensors.UPSTREAM)
        events = Packed(upstream).decode(list[Event]) if upstream else []
        if upstream and not work:
            self.forward(events, reply)
            return
        if events:
            reply.emit(events)
        media = pb_utils.get_input_tensor_by_name(request, tensors.MEDIA)
        self.handle(Packed(work or b"", b"" if media is None else media.as_numpy().tobytes()), reply)


def _input(request: Any, name: str) -> Any:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()[0]
