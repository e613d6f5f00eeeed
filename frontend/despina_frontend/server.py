"""Run the application under uvicorn, inside the caller's event loop, with limits on its connections."""

import asyncio
import resource
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from opentelemetry.trace import Tracer
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from despina_frontend.api import admin
from despina_frontend.api.batches.client import BatchClient
from despina_frontend.api.batches.service import BatchService
from despina_frontend.api.images.outputs import Outputs
from despina_frontend.api.realtime.connection import MAX_EVENT_BYTES
from despina_frontend.api.responses.service import ResponseService
from despina_frontend.app import create_app, guarded
from despina_frontend.http.errors import error_response
from despina_frontend.media import FileLoader
from despina_frontend.media_cache import MediaCache
from despina_frontend.middleware import Policy
from despina_frontend.store.store import Store
from despina_frontend.triton.aliases import Aliases
from despina_frontend.triton.gateway import Gateway
from despina_wire.errors import unavailable

FIRST_REQUEST_SECONDS = 20
"""For a new connection to send its headers."""
KEEP_ALIVE_SECONDS = 75
"""For the headers of its next request. It is longer than clients keep one idle, so none is closed in reuse."""
UNREAD_SECONDS = 600
"""The kernel drops a connection whose peer takes nothing for this long."""


def max_connections() -> int:
    """A request may hold a file or another socket too, and the supervisor and the store need the rest."""
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(8, (open_files * 3 // 4 - 64) // 2)


class BoundedProtocol(HttpToolsProtocol):
    """A connection is idle until a request's headers are whole. At the limit, the longest idle one makes room."""

    def __init__(self, *args: Any, idle: OrderedDict["BoundedProtocol", asyncio.TimerHandle], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._idle = idle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > max_connections():
            if not self._idle:
                self._refuse()
                return
            next(iter(self._idle))._close()
        self._await_request(FIRST_REQUEST_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_wait()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        self._end_wait()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._await_request(KEEP_ALIVE_SECONDS)
        super().on_response_complete()

    def _await_request(self, seconds: float) -> None:
        self._idle[self] = self.loop.call_later(seconds, self._close)

    def _end_wait(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _close(self) -> None:
        """The end of a reply that is still on its way is sent first."""
        self._end_wait()
        if not self.transport.get_write_buffer_size():
            self.connections.discard(self)
        self.transport.close()

    def _refuse(self) -> None:
        reply = error_response(unavailable(f"The server has its limit of {max_connections()} connections.").event)
        headers = b"".join(b"%b: %b\r\n" % header for header in reply.raw_headers)
        self.transport.write(
            b"HTTP/1.1 503 Service Unavailable\r\n%bconnection: close\r\n\r\n%b" % (headers, bytes(reply.body))
        )
        self._close()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The caller handles signals, since it also has Triton to stop."""
        yield


@dataclass(frozen=True)
class Frontend:
    gateway: Gateway
    responses: ResponseService
    batches: BatchService
    policy: Policy

    async def drain(self) -> None:
        """Returns when its open requests and background responses have ended. Batches are left to the next frontend."""
        self.policy.is_draining = True
        self.responses.stop_resuming()
        await self.batches.close()
        while self.policy.open_requests or self.gateway.open_calls or self.responses.open_runs:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@asynccontextmanager
async def run_frontend(
    listener: socket.socket,
    tritons: Iterable[str],
    store: Store,
    policy: Policy,
    tracer: Tracer | None,
    media_hosts: Iterable[str] = (),
    output_root: Path | None = None,
    *,
    media_cache_bytes: int = 0,
) -> AsyncIterator[Frontend]:
    gateway = Gateway(tritons, Aliases(policy.aliases, policy.served_names), tracer)
    loader = FileLoader(media_hosts, MediaCache(store, media_cache_bytes) if media_cache_bytes else None)
    responses = ResponseService(gateway, store, loader)
    new_app = partial(create_app, gateway, responses, loader, Outputs(store, output_root))
    app = new_app()
    app.state.batches = batches = BatchService(store, BatchClient(new_app(), gateway, policy))
    if policy.admin_key:
        app.include_router(admin.router)
    config = uvicorn.Config(
        guarded(app, policy, tracer),
        http=partial(BoundedProtocol, idle=OrderedDict()),  # type: ignore[arg-type]
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=MAX_EVENT_BYTES,
        ws_per_message_deflate=False,  # Audio hardly shrinks, and the cores are wanted for the models.
        ws_ping_timeout=None,  # A client that is slow to read is also slow to answer. Sessions have their own limit.
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    responses.start_resuming(policy.request_seconds)
    batches.start()
    try:
        yield Frontend(gateway, responses, batches, policy)
    finally:
        server.should_exit = True
        responses.stop_resuming()
        await batches.close()
        await gateway.close()
        await responses.close()
        await serving
