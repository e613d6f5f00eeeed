"""Send a reply, whole, as server-sent events or as a file, for as long as its client is there."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from despina_frontend.http.body import Body
from despina_frontend.http.errors import error_body
from despina_frontend.metrics import BROKEN_STREAMS
from despina_wire.errors import RequestError, logged_failure
from despina_wire.events import Failed
from despina_wire.logs import log

KEEP_ALIVE_SECONDS = 5.0

_SLICE_BYTES = 1 << 20
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), *_UNBUFFERED]


@dataclass(frozen=True)
class Framing:
    """What differs between the routes' streams."""

    names_events: bool
    error: Callable[[Failed, Body], Body]
    """The event for a failure, given the event before it."""
    end: bytes
    keep_alive: bytes = b": keep-alive\n\n"


def _typed_error(cause: Failed, previous: Body) -> Body:
    """The spec has the error's fields at the top, and the SDKs look for them under `error`."""
    body = error_body(cause)
    return {**body, **body["error"], "type": "error", "sequence_number": previous.get("sequence_number", -1) + 1}


CHUNKS = Framing(names_events=False, error=lambda cause, _: error_body(cause), end=b"data: [DONE]\n\n")
TYPED_EVENTS = Framing(names_events=True, error=_typed_error, end=b"")


class _CancellableResponse(Response, ABC):
    """Its work is cancelled when the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._deliver(scope, receive, send))
        watch = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()

    @abstractmethod
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class Delivery(_CancellableResponse):
    """Nothing is sent before the first body is ready, so an error until then keeps its own status.

    A stream may start with an empty body, which sends only the headers.
    """

    def __init__(self, bodies: AsyncGenerator[Body, None], stream: bool, framing: Framing = CHUNKS) -> None:
        super().__init__()
        self._bodies = bodies
        self._stream = stream
        self._framing = framing

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._bodies) as bodies:
            first = await anext(bodies)
            if self._stream:
                await _EventStream(send, self._framing).send_all(first, bodies)
            else:
                await _send_json(msgspec.json.encode(first), send)


class LateResponse(_CancellableResponse):
    """A response whose headers are known only when its work is done."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._make())(scope, receive, send)


class FileDelivery(_CancellableResponse):
    """A file that is sent while it is made. An error before its first bytes keeps its own status."""

    def __init__(self, parts: AsyncGenerator[bytes, None], content_type: str) -> None:
        super().__init__()
        self._parts = parts
        self._content_type = content_type.encode()

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            first = await anext(parts)
            headers = [(b"content-type", self._content_type), *_UNBUFFERED]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for part in parts:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
            except RequestError as error:
                # A file has no place for an error. Left without its last chunk, it makes the client raise one.
                _record_broken_stream(error.event)
                return
            await send({"type": "http.response.body"})


class _EventStream:
    def __init__(self, send: Send, framing: Framing) -> None:
        self._send = send
        self._framing = framing
        self._previous: Body = {}
        self._is_idle = False

    async def send_all(self, first: Body, rest: AsyncGenerator[Body, None]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeper = asyncio.create_task(self._keep_alive())
        try:
            if first:
                await self._send_event(first)
            async for body in rest:
                await self._send_event(body)
        except Exception as error:
            _record_broken_stream(cause := logged_failure(error))
            await self._send_event(self._framing.error(cause, self._previous))
        finally:
            keeper.cancel()
        await self._send({"type": "http.response.body", "body": self._framing.end})

    async def _send_event(self, body: Body) -> None:
        data = encode_line(body)
        self._is_idle, self._previous = False, body
        name = b"event: %b\n" % body["type"].encode() if self._framing.names_events else b""
        await self._write(b"%bdata: %b\n\n" % (name, data))

    async def _keep_alive(self) -> None:
        while True:
            self._is_idle = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_idle:
                await self._write(self._framing.keep_alive)

    async def _write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


def encode_line(body: Body) -> bytes:
    """JSON that stays one line, also for a client that splits lines as Python does."""
    data = msgspec.json.encode(body)
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


async def _send_json(data: bytes, send: Send) -> None:
    """In slices, since the server copies what it is given, more than once."""
    headers = [(b"content-length", b"%d" % len(data)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for start in range(0, len(data), _SLICE_BYTES):
        stop = start + _SLICE_BYTES
        await send({"type": "http.response.body", "body": data[start:stop], "more_body": stop < len(data)})


def _record_broken_stream(cause: Failed) -> None:
    """The message of a 4xx is not logged, since it may quote the request."""
    BROKEN_STREAMS.labels(cause.status).inc()
    log.warning("A reply broke off with %d%s", cause.status, f": {cause.message}" if cause.status >= 500 else ".")


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
