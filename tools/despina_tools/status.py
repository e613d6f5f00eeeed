"""Probes and metrics over HTTP, for a Triton that runs with no frontend beside it."""

import asyncio
import socket
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus

from despina_tools.supervisor import Supervisor


async def serve_status(listener: socket.socket, supervisor: Supervisor) -> asyncio.Server:
    return await asyncio.start_server(partial(_answer, supervisor), sock=listener)


async def _answer(supervisor: Supervisor, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        async with asyncio.timeout(10):
            _, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(maxsplit=2)
            status, text = await _page(supervisor, target.partition(b"?")[0])
            body = text.encode()
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)
            await writer.drain()


async def _page(supervisor: Supervisor, path: bytes) -> tuple[HTTPStatus, str]:
    match path:
        case b"/health/live":
            return HTTPStatus.OK, "live\n"
        case b"/health/ready":
            fault = await supervisor.fault()
            return HTTPStatus.SERVICE_UNAVAILABLE if fault else HTTPStatus.OK, f"{fault or 'ready'}\n"
        case b"/metrics":
            return HTTPStatus.OK, await supervisor.metrics()
    return HTTPStatus.NOT_FOUND, "This port has /health/live, /health/ready and /metrics.\n"
