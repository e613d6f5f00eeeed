"""Run the application under uvicorn, inside the caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvicorn

from despina_frontend.app import create_app
from despina_frontend.files.loader import FileLoader
from despina_frontend.gateway import Gateway
from despina_frontend.images.outputs import Outputs
from despina_frontend.responses.service import Responses
from despina_frontend.store.store import Store


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the caller, who has more to stop."""
        yield


@asynccontextmanager
async def run_frontend(
    listener: socket.socket,
    triton_address: str,
    store: Store,
    media_hosts: Iterable[str] = (),
    output_root: Path | None = None,
) -> AsyncIterator[Gateway]:
    loader = FileLoader(media_hosts)
    gateway = Gateway(triton_address)
    responses = Responses(gateway, store, loader)
    config = uvicorn.Config(
        create_app(gateway, responses, loader, Outputs(store, output_root)),
        lifespan="off",
        log_level="warning",
        access_log=False,
        # Longer than clients keep an idle connection, so that we never close one as it is reused.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield gateway
    finally:
        server.should_exit = True
        await gateway.close()
        await responses.close()
        await serving
