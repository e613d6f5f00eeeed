"""`despina serve`: the supervisor, the frontend, or both, until a signal comes."""

import asyncio
import json
import shlex
import signal
import socket
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import uvloop

from despina_tools.ports import address, listen
from despina_tools.settings import Settings
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError

if TYPE_CHECKING:
    from despina_frontend.gateway import Gateway

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "completion": ("completions", {"prompt": "Hello"}),
    "speech": ("audio/speech", {"input": "Hello!", "voice": "alloy"}),
    "image": ("images/generations", {"prompt": "A lighthouse at dawn", "response_format": "url"}),
    "embedding": ("embeddings", {"input": "Hello"}),
}


def serve(settings: Settings) -> None:
    # Ports come first: a busy one should not cost a download.
    listener = None if settings.triton_only else listen(settings.host, settings.port, "--port")
    if not settings.frontend_only:
        with (
            listen(settings.triton_host, settings.triton_port, "--triton-port") as grpc,
            listen(settings.triton_host, settings.triton_http_port, "--triton-http-port") as http,
        ):
            settings = replace(settings, triton_port=grpc.getsockname()[1], triton_http_port=http.getsockname()[1])
    uvloop.run(_serve(settings, listener))


async def _serve(settings: Settings, listener: socket.socket | None) -> None:
    """Each form imports only its own half, since each container has only its own requirements."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    triton = address(settings.triton_host, settings.triton_port)
    ends: list[asyncio.Task[object]] = [asyncio.create_task(stop.wait())]
    async with AsyncExitStack() as stack:
        if listener is not None:  # Before the models, for the same reason as the ports.
            from despina_frontend.store.store import open_store

            store = await stack.enter_async_context(open_store(settings.store, settings.store_days))
        if not settings.frontend_only:
            from despina_tools.supervisor import Supervisor

            supervisor = Supervisor(settings)
            ends.append(asyncio.create_task(supervisor.run()))
            stack.push_async_callback(_cancel, ends[-1])
        if listener is None:
            announcing = asyncio.create_task(_announce_triton(supervisor.started, triton))
        else:
            from despina_frontend.server import run_frontend

            frontend = run_frontend(listener, triton, store, settings.allow_media_host, settings.output_root)
            gateway = await stack.enter_async_context(frontend)
            url = f"http://{address(settings.host, listener.getsockname()[1])}"
            announcing = asyncio.create_task(_announce_api(gateway, url, triton))
        stack.push_async_callback(_cancel, announcing)
        if settings.frontend_only:
            print(f"Waiting for Triton at {triton}", flush=True)
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)


async def _cancel(task: asyncio.Task[object]) -> None:
    """Raises the task's own error, if it had ended with one."""
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def _announce_triton(started: asyncio.Event, triton: str) -> None:
    await started.wait()
    print(f"Despina is ready: Triton's gRPC is at {triton}", flush=True)


async def _announce_api(gateway: "Gateway", url: str, triton: str) -> None:
    while True:
        with suppress(RequestError):
            models = await gateway.require_ready()
            break
        await asyncio.sleep(0.1)
    print(
        f"Despina is ready at {url}/v1 with {', '.join(model.id for model in models)} (Triton's gRPC is at {triton})\n"
        f"  {_example(url, models[0])}",
        flush=True,
    )


def _example(url: str, model: ServedModel) -> str:
    job = model.jobs[0]
    if job == "transcription":
        return f"curl {url}/v1/audio/transcriptions -F {shlex.quote(f'model={model.id}')} -F file=@speech.wav"
    route, fields = _EXAMPLES.get(job, _EXAMPLES["chat"])
    body = shlex.quote(json.dumps({"model": model.id, **fields}))
    return f"curl {url}/v1/{route} -H 'Content-Type: application/json' -d {body}{' -o hello.mp3' * (job == 'speech')}"
