"""Bound the bytes of bodies, files and stored history that all open requests hold together."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from despina_wire.errors import busy

MAX_HELD_BYTES = 1 << 30
"""Room for two of the largest requests, each with its files both in base64 and decoded."""
FREE_BYTES = 1 << 20
"""A request of up to this size is not counted, so uploads never crowd out text."""

_SMALL_BYTES = 1 << 15

_Result = TypeVar("_Result")


class ByteBudgetMiddleware:
    """Gives each request a share of the budget, which the tasks that it starts inherit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.shares: set[_Share] = set()
        self.large_work = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        share = _Share(self)
        self.shares.add(share)
        token = _share.set(share)
        try:
            await self._app(scope, receive, send)
        finally:
            share.release()
            _share.reset(token)


@dataclass(eq=False)
class _Share:
    budget: ByteBudgetMiddleware
    num_bytes: int = 0
    num_holders: int = 1

    def release(self) -> None:
        self.num_holders -= 1
        if not self.num_holders:
            self.budget.shares.discard(self)


_share: ContextVar[_Share] = ContextVar("share")


def spend(num_bytes: int) -> None:
    """Count bytes against the request that this task serves, or refuse it."""
    if (share := _share.get(None)) is None:
        return
    share.num_bytes += num_bytes
    counted = (each.num_bytes for each in share.budget.shares if each.num_bytes > FREE_BYTES)
    if share.num_bytes > FREE_BYTES and sum(counted) > MAX_HELD_BYTES:
        share.budget.shares.discard(share)  # At once, or other requests would be refused too while it unwinds.
        raise busy("The server is busy with other large requests")


def resize(num_bytes: int) -> None:
    """For a session, which lets bytes go again, and outlives a refusal: count this many in place of all so far."""
    if share := _share.get(None):
        before = share.num_bytes
        try:
            if num_bytes > before:
                spend(num_bytes - before)
            before = num_bytes
        finally:
            share.num_bytes = before
            share.budget.shares.add(share)


def hold_until_done(task: asyncio.Task[None]) -> None:
    """Keep this request's share for work that may outlive its reply."""
    if share := _share.get(None):
        share.num_holders += 1
        task.add_done_callback(lambda _: share.release())


def lock_if_large(lock: asyncio.Lock) -> AbstractAsyncContextManager[None]:
    """Large requests use a pool's threads one at a time. More would gain nothing under the GIL, and starve others."""
    share = _share.get(None)
    return lock if share and share.num_bytes > FREE_BYTES else nullcontext()


async def in_thread_if_large(work: Callable[[], _Result]) -> _Result:
    """Run work whose time grows with the request, off the event loop unless the request is small."""
    if (share := _share.get(None)) is None or share.num_bytes <= _SMALL_BYTES:
        return work()
    async with lock_if_large(share.budget.large_work):
        return await asyncio.to_thread(work)
