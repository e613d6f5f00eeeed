"""A session's WebSocket, and the tasks that live as long as it does.

Events are queued without waiting, so they and the state that they report change in one step.
"""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from despina_frontend.http.body import Body
from despina_frontend.http.errors import error_body
from despina_wire.events import Failed

MAX_EVENT_BYTES = 16 << 20
"""A larger message closes the socket, since it cannot be skipped without being read."""
SMALL_EVENT_BYTES = 1 << 17

_MAX_UNREAD_EVENTS = 64
_MAX_UNSENT_BYTES = 8 << 20
_CLOSE_SECONDS = 2

_Result = TypeVar("_Result")


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Tasks:
    """A session's background work, which all ends with it."""

    def __init__(self) -> None:
        self._open: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = asyncio.create_task(work)
        self._open.add(task)
        task.add_done_callback(self._open.discard)
        return task

    async def close(self) -> None:
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)


class Connection:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()
        self._num_unsent_bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._writer = asyncio.create_task(self._write())
        self._unread: asyncio.Queue[bytes] = asyncio.Queue(_MAX_UNREAD_EVENTS)
        self._is_gone = asyncio.Event()
        self._reader = asyncio.create_task(self._read())

    @property
    def has_unread(self) -> bool:
        return not self._unread.empty()

    def emit(self, kind: str, /, **fields: object) -> None:
        event = msgspec.json.encode({"type": kind, "event_id": new_id("event"), **fields})
        self._unsent.put_nowait(event)
        self._count(len(event))

    def emit_error(self, cause: Failed, event_id: str | None = None) -> None:
        self.emit("error", error=error_of(cause) | {"event_id": event_id})

    async def wait_for_room(self) -> None:
        """Whatever makes events waits here between two steps, which bounds what a slow reader leaves unsent."""
        await self._has_room.wait()

    async def wait_until_gone(self) -> None:
        """Returns once the client has gone, even if some of its messages are unread."""
        await self._is_gone.wait()

    async def receive(self) -> bytes:
        await self.wait_for_room()
        message = await self._unread.get()
        self._unread.task_done()
        return message

    async def close(self, code: int) -> None:
        try:
            with suppress(TimeoutError, WebSocketDisconnect, RuntimeError):  # The last: the client has closed it.
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._unsent.join()
                    await self._socket.close(code)
        finally:
            self._writer.cancel()
            self._reader.cancel()

    async def _read(self) -> None:
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            data = message.get("bytes") or (message.get("text") or "").encode()
            await self._unread.put(data)
            if len(data) > SMALL_EVENT_BYTES:
                await self._unread.join()
        self._is_gone.set()

    async def _write(self) -> None:
        while True:
            event = await self._unsent.get()
            try:
                await self._socket.send_text(event.decode())
            except (WebSocketDisconnect, RuntimeError):  # `_read` cannot learn of it while its queue is full.
                self._is_gone.set()
            self._count(-len(event))
            self._unsent.task_done()

    def _count(self, num_bytes: int) -> None:
        self._num_unsent_bytes += num_bytes
        if self._num_unsent_bytes > _MAX_UNSENT_BYTES:
            self._has_room.clear()
        else:
            self._has_room.set()


def error_of(cause: Failed) -> Body:
    error: Body = error_body(cause)["error"]
    return error
