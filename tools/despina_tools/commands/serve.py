"""`despina serve`: run the supervisor, the frontend or both until a signal comes, and announce them."""

import asyncio
import errno
import json
import os
import shlex
import shutil
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from despina_backends.core.options import ENGINE_KEY_VARIABLE
from despina_tools.settings import Settings, address, read_settings
from despina_tools.supervisor.platform_check import require_supported_platform
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, SetupError
from despina_wire.logs import configure_logs, log
from despina_wire.packing import ADVISED_BYTES, REMEDY, SHARED_MEMORY

if TYPE_CHECKING:
    from despina_frontend.triton.gateway import Gateway

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "completion": ("completions", {"prompt": "Hello"}),
    "speech": ("audio/speech", {"input": "Hello!", "voice": "alloy"}),
    "image": ("images/generations", {"prompt": "A lighthouse at dawn", "response_format": "url"}),
    "video": ("chat/completions", {"messages": [{"role": "user", "content": "A lighthouse at dawn"}]}),
    "embedding": ("embeddings", {"input": "Hello"}),
    "score": ("rerank", {"query": "Which animal purrs?", "documents": ["Dogs bark.", "Cats purr."]}),
    "classify": ("classify", {"input": "Superb!"}),
}
_OPEN_FILES = 65536
_Drain = Callable[[], Coroutine[Any, Any, None]]
_TERMINAL_SECONDS = 2


def serve(arguments: list[str]) -> None:
    settings = read_settings(arguments)
    configure_logs(settings.log_format, settings.log_prompts, settings.enable_log_outputs)
    if settings.engine_key:  # The stage inherits it, so that it stands in no file and in no command line of ours.
        os.environ[ENGINE_KEY_VARIABLE] = settings.engine_key
    if not settings.frontend_only:
        require_supported_platform()
    _raise_file_limit()
    import uvloop  # Like `resource`, it is missing on Windows.

    # Ports come first: a busy one should not cost a download.
    listener = None if settings.triton_only else listen(settings.host, settings.port, "--port")
    status = listen(settings.triton_host, settings.status_port, "--status-port") if settings.status_port else None
    warn_of_exposure(settings, listener)
    with ExitStack() as ports:
        triton_http = None
        if not settings.frontend_only:
            warn_of_little_shared_memory()
            grpc = ports.enter_context(listen(settings.triton_host, settings.triton_port, "--triton-port"))
            triton_http = listen(settings.triton_host, settings.triton_http_port, "--triton-http-port")
            settings = replace(settings, triton_port=ports.enter_context(reserve(grpc)).getsockname()[1])
        uvloop.run(_serve(settings, listener, triton_http, status))


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Port 0 picks a free one."""
    try:
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise SetupError(f"Cannot listen on '{host}': it is not the name or address of a host.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} on {host} is already in use; choose another with {flag}.") from None
        raise SetupError(f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}.") from None


def reserve(listener: socket.socket) -> socket.socket:
    """Trade it for a socket that lets a child listen on its port, and keeps the kernel from handing that out."""
    with listener:
        holder, place = socket.socket(listener.family), listener.getsockname()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(place)
    return holder


def _raise_file_limit() -> None:
    """Shells and systemd start a process with 1,024 or fewer, and leave it to ask for more."""
    import resource  # Windows has none, and must get as far as being told what Despina needs.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _serve(
    settings: Settings, listener: socket.socket | None, triton_http: socket.socket | None, status: socket.socket | None
) -> None:
    """Each mode imports only its own half, since each container has only its own requirements."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    read_again: Callable[[], None] = partial(
        log.info, "SIGHUP changes nothing in a frontend; send it to the server that runs Triton."
    )
    tritons = settings.triton_address or [settings.triton_grpc]
    ends: list[asyncio.Task[object]] = []
    drains: list[_Drain] = []
    async with AsyncExitStack() as stack:

        def start(work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
            stack.push_async_callback(_cancel, task := asyncio.create_task(work))
            return task

        if listener is not None:  # Before the models, for the same reason as the ports.
            from despina_frontend.store.store import open_store
            from despina_frontend.tracing import open_tracer

            tracer = await stack.enter_async_context(open_tracer())
            store = await stack.enter_async_context(open_store(settings.store, settings.store_days))
        if triton_http is not None:
            from despina_tools.supervisor.http import serve_guarded
            from despina_tools.supervisor.supervisor import Supervisor

            supervisor = Supervisor(settings)
            ends.append(start(supervisor.run()))
            drains.append(supervisor.drain)
            read_again = supervisor.read_again
            await stack.enter_async_context(serve_guarded(triton_http, supervisor.relay_http, settings))
            if status:
                await stack.enter_async_context(serve_guarded(status, supervisor.answer_status, settings))
        start(_follow_hangups(hangup, read_again))
        if listener is None:
            start(announce_triton(supervisor.started, tritons[0]))
        else:
            from despina_frontend.middleware import Policy
            from despina_frontend.server import run_frontend

            policy = Policy(settings.api_key, settings.cors_origin, settings.request_timeout, settings.allow_host)
            policy.aliases, policy.served_names = settings.alias, settings.served_model_name
            policy.admin_key = settings.admin_key
            running = run_frontend(
                listener,
                tritons,
                store,
                policy,
                tracer,
                settings.allow_media_host,
                settings.output_root,
                media_cache_bytes=int(settings.mm_processor_cache_gb * 2**30),
            )
            frontend = await stack.enter_async_context(running)
            drains.insert(0, frontend.drain)  # Its open requests may yet need a Triton that takes work.
            url = f"http://{address(settings.host, listener.getsockname()[1])}"
            start(announce_api(frontend.gateway, url, tritons, bool(settings.api_key)))
        if settings.frontend_only:
            log.info("Waiting for Triton at %s", ", ".join(tritons))
        ends.append(start(_until_stopped(signals, drains, settings.drain_seconds)))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)


async def _until_stopped(signals: asyncio.Queue[int], drains: list[_Drain], seconds: int) -> None:
    """SIGTERM drains. SIGINT, or a second signal, stops at once."""

    async def drain() -> None:
        for each in drains:
            await each()

    if await signals.get() == signal.SIGTERM and seconds:
        log.info("Finishing open requests, for at most %d s.", seconds)
        tasks = [asyncio.create_task(drain()), asyncio.create_task(signals.get())]
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


async def _follow_hangups(hangup: asyncio.Event, read_again: Callable[[], None]) -> None:
    """A terminal that closes sends SIGHUP too, maybe several times, and must not put half an edit into service."""
    had_terminal = _has_terminal()
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(hangup.wait(), _TERMINAL_SECONDS if had_terminal else None)
        await asyncio.sleep(0.2 * had_terminal)  # A shell may pass the signal on before it has ended.
        if had_terminal and not (had_terminal := _has_terminal()):
            await asyncio.sleep(_TERMINAL_SECONDS)
            log.info("The terminal has closed, and serving goes on. To stop, send SIGTERM to process %d.", os.getpid())
        elif hangup.is_set():
            read_again()
        hangup.clear()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


async def _cancel(task: asyncio.Task[object]) -> None:
    """Raises the task's own error, if it had ended with one."""
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def warn_of_exposure(settings: Settings, listener: socket.socket | None) -> None:
    if listener and not (settings.api_key or ip_address(listener.getsockname()[0]).is_loopback):
        log.warning("Listening on %s with no --api-key: whoever reaches it can use it.", settings.host)
    if not settings.frontend_only:
        check_triton_host(settings.triton_host)


def warn_of_little_shared_memory() -> None:
    with suppress(OSError):  # Starting Triton tells of these.
        if (free := shutil.disk_usage(SHARED_MEMORY).free) < ADVISED_BYTES // 4:
            log.warning("Only %d MiB of shared memory is free, so large requests will fail; %s.", free >> 20, REMEDY)


def check_triton_host(host: str) -> None:
    with suppress(OSError, UnicodeError):  # Listening tells of these.
        addresses = [ip_address(place[0]) for *_, place in socket.getaddrinfo(host, None)]
        if any(each.is_global for each in addresses):
            raise SetupError(f"--triton-host {host} is a public address, and Triton takes no API key.")
        if not all(each.is_loopback for each in addresses):
            log.warning("Triton listens on %s, and takes no API key: keep that network private.", host)


async def announce_triton(started: asyncio.Event, triton: str) -> None:
    await started.wait()
    log.info("Despina is ready: Triton's gRPC is at %s", triton)


async def announce_api(gateway: "Gateway", url: str, tritons: list[str], needs_key: bool) -> None:
    while True:
        with suppress(RequestError):
            models = await gateway.require_ready()
            break
        await asyncio.sleep(0.1)
    names = ", ".join(model.name for model in await gateway.listing()) or "no model for the API"
    key = ' -H "Authorization: Bearer $DESPINA_API_KEY"' * needs_key
    for target in gateway.aliases.unserved(models):
        log.warning("An --alias stands for '%s', which is not served, so it answers 404. Served: %s.", target, names)
    lines = [
        f"Despina is ready at {url}/v1 with {names} (Triton's gRPC is at {', '.join(tritons)})",
        f"  Playground: {url}/",
    ]
    if example := models and _example(url, models[0]):
        lines.append(f"  {example}{key}")
    log.info("%s", "\n".join(lines))


def _example(url: str, model: ServedModel) -> str:
    """A curl command for the model's first job, if that has an example."""
    job = model.jobs[0]
    if job == "transcription":
        return f"curl {url}/v1/audio/transcriptions -F {shlex.quote(f'model={model.id}')} -F file=@speech.wav"
    if job not in _EXAMPLES:
        return ""
    route, fields = _EXAMPLES[job]
    body = shlex.quote(json.dumps({"model": model.id, **fields}))
    return f"curl {url}/v1/{route} -H 'Content-Type: application/json' -d {body}{' -o hello.mp3' * (job == 'speech')}"
