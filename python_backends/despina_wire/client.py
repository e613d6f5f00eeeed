"""Talk to Triton over gRPC, in the wire's terms."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina_wire import tensors
from despina_wire.catalogue import METRICS_QUERY, Catalogue, Lease
from despina_wire.changes import Change
from despina_wire.errors import unavailable
from despina_wire.events import Event, decode_events
from despina_wire.logs import request_id as logged_id
from despina_wire.packing import Packed, is_shortage, pack, shortage

_LENGTH_BYTES = 4
"""Triton writes each element of a BYTES tensor behind its length."""

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Notice soon that Triton has come up.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
]


class TritonClient:
    """Uses the generated stubs, since tritonclient's own layer would build arrays for every token.

    A request's id must be empty, or one that no other request ever has.
    """

    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def close(self) -> None:
        await self._channel.close()

    async def is_live(self) -> bool:
        try:
            await self.stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=2)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            return False
        return True

    async def catalogue(self, lease: Lease | Change | None = None, *, with_metrics: bool = False) -> Catalogue:
        asked = pack(lease) if lease else Packed(METRICS_QUERY if with_metrics else b"{}")
        try:
            response = await self.stub.ModelInfer(_packed_request(tensors.CONTROL_MODEL, "", asked), timeout=5)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            raise unavailable("Triton is not ready.") from None
        return msgspec.json.decode(response.raw_output_contents[0][_LENGTH_BYTES:], type=Catalogue)

    def infer(self, model: str, request_id: str, request: msgspec.Struct) -> AsyncIterator[list[Event]]:
        """Each response's events. gRPC can only cancel a whole stream, so each request gets its own."""
        packed = _packed_request(model, request_id, pack(request))
        if name := logged_id.get():
            packed.parameters[tensors.LOG_ID].string_param = name
        return self._stream(packed)

    async def cancel(self, stage: str, request_id: str) -> None:
        """Triton does not pass an ensemble's cancellation on to a running stage, so we tell the stage."""
        async for _ in self._stream(_request(stage, request_id, tensors.CANCEL, "BOOL", b"\x01")):
            pass

    async def _stream(self, request: Any) -> AsyncIterator[list[Event]]:
        try:
            call = self.stub.ModelStreamInfer(iter([request]))
        except grpc.aio.UsageError:  # A call that was slow to stop has outlived the channel.
            raise unavailable("The server is shutting down.") from None
        try:
            async for response in call:
                if cause := response.error_message:
                    raise shortage() if is_shortage(cause) else unavailable(f"Triton refused the request: {cause:.300}")
                answer = response.infer_response
                for output, content in zip(answer.outputs, answer.raw_output_contents, strict=True):
                    if output.name == tensors.EVENTS:  # A stage that is called directly also gives its carry.
                        yield decode_events(content[_LENGTH_BYTES:])
        except grpc.aio.AioRpcError:
            raise unavailable("The connection to Triton was lost.") from None
        finally:
            call.cancel()


def _packed_request(model: str, request_id: str, packed: Packed) -> Any:
    content = len(packed.json).to_bytes(_LENGTH_BYTES, "little") + packed.json
    request = _request(model, request_id, tensors.REQUEST, "BYTES", content)
    if packed.media:
        request.inputs.add(name=tensors.MEDIA, datatype="UINT8", shape=[len(packed.media)])
        request.raw_input_contents.append(packed.media)
    return request


def _request(model: str, request_id: str, name: str, datatype: str, content: bytes) -> Any:
    inputs = [{"name": name, "datatype": datatype, "shape": [1]}]
    marked_id = request_id and tensors.UNIQUE_PREFIX + request_id
    return service_pb2.ModelInferRequest(model_name=model, id=marked_id, inputs=inputs, raw_input_contents=[content])
