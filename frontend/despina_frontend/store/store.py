"""The database as the event loop sees it: opened on first use, and queried on other threads."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from starlette.requests import HTTPConnection

from despina_frontend.http.byte_budget import lock_if_large
from despina_frontend.store.records import BusyError, default_path
from despina_wire.errors import RequestError, SetupError

if TYPE_CHECKING:
    from despina_frontend.store.database import Database

BUSY_SECONDS = 30.0
"""How long a request waits for another's lock."""
PURGE_SECONDS = 60.0
POLL_SECONDS = 2.0
"""How soon work that another frontend has left is taken up."""

_FAILED_POLL_SECONDS = 20.0
_FIRST_PURGE_SECONDS = 10.0
"""A start waits no longer for it."""
_FLUSH_SECONDS = 3.0
_COMPACT_ON_DELETE_BYTES = 4 << 20
"""A file of up to this size is rewritten quickly enough for each deletion."""
_COMPACT_ON_PURGE_BYTES = 64 << 20
"""A file of up to this size is rewritten too quickly to hold up writers."""
_EXPIRY_COMPACT_SECONDS = 3600.0
"""Something may expire every minute, and a rewrite for each would wear the disk."""
_PAUSE_SECONDS = 0.05
_HANG_SECONDS = 2.0
"""A query that took this long to fail met a silent server."""

_Result = TypeVar("_Result")
_Query = Callable[["Database"], _Result]
_log = logging.getLogger(__name__)


class Store:
    """Readers have threads of their own, so they go on while writers wait for a lock."""

    def __init__(self, url: str | None, days: int) -> None:
        self.days = days
        self._url = url
        self._database: Database | None = None
        self._opening = threading.Lock()
        self._readers = ThreadPoolExecutor(4, "store-read")
        self._writers = ThreadPoolExecutor(4, "store-write")
        self._large_work = asyncio.Lock()
        self._hung_at = -math.inf
        self._has_removed = False
        """Whether the log may hold removed rows."""
        self._compact_at = -math.inf
        """When a vacuum is due. At first it is, since an earlier process may have left removed rows behind."""

    async def read(self, query: _Query[_Result]) -> _Result:
        return await self._run(self._readers, query, BUSY_SECONDS)

    async def write(self, query: _Query[_Result], wait_seconds: float = BUSY_SECONDS) -> _Result:
        return await self._run(self._writers, query, wait_seconds)

    async def release(self, name: str) -> None:
        """Give up a lock. Unlike a query, this takes effect also while the database is down."""
        if self._database:
            await asyncio.to_thread(self._database.release, name)

    async def poll(self, work: Callable[[], Awaitable[None]], woken: asyncio.Event | None = None) -> None:
        """Call `work` every `POLL_SECONDS`, and when `woken`, once there is a database."""
        woken = woken or asyncio.Event()
        while True:
            woken.clear()
            pause = POLL_SECONDS
            try:
                if await self._exists():
                    await work()
            except RequestError:  # It has been logged.
                pause = _FAILED_POLL_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await woken.wait()

    async def erase(self) -> None:
        """Scrub deleted rows from the database's files. If another program is reading them, the next purge does."""
        self._compact_at = -math.inf
        await self._compact_and_flush(
            lambda database: database.backend.compact(_COMPACT_ON_DELETE_BYTES), _FLUSH_SECONDS
        )

    async def check(self) -> None:
        """Raises a `SetupError` if the database cannot be used."""
        try:
            await self._until_free(self._writers, lambda _: None, BUSY_SECONDS)
        except BusyError:
            raise SetupError("Cannot open the store: another program keeps it locked; check --store.") from None

    async def purge(self, *, is_starting: bool = False) -> None:
        """A failure is logged, and the next purge makes up for it."""
        if not await self._exists():
            return
        with suppress(RequestError):
            while await self.write(lambda database: database.purge_some()):
                self._has_removed = True
                self._compact_at = min(self._compact_at, time.monotonic() + _EXPIRY_COMPACT_SECONDS)
            if self._compact_at <= time.monotonic():
                self._compact_at = math.inf
                await self._compact_and_flush(
                    lambda db: db.backend.compact(_COMPACT_ON_PURGE_BYTES, or_if_sparse=is_starting), BUSY_SECONDS
                )
            elif self._has_removed:
                await self._flush_log()

    async def keep_purging(self, first: asyncio.Task[None]) -> None:
        await first
        while True:
            await asyncio.sleep(PURGE_SECONDS)
            await self.purge()

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def _exists(self) -> bool:
        """The default one is not made until a request needs it."""
        return bool(self._url or self._database) or await asyncio.to_thread(_has_default_file)

    async def _compact_and_flush(self, compact: _Query[None], wait_seconds: float) -> None:
        with suppress(RequestError):  # It needs room on the disk, and the log is to be flushed without it too.
            await self.write(compact, wait_seconds)
        await self._flush_log()

    async def _flush_log(self) -> None:
        self._has_removed = False
        try:
            await self.write(lambda database: database.backend.flush_log(), _FLUSH_SECONDS)
        except RequestError:
            self._has_removed = True

    def _close(self) -> None:
        for threads in (self._readers, self._writers):
            threads.shutdown(cancel_futures=True)
        if self._database:
            self._database.close()

    async def _run(self, threads: ThreadPoolExecutor, query: _Query[_Result], wait_seconds: float) -> _Result:
        try:
            return await self._until_free(threads, query, wait_seconds)
        except Exception as error:
            # Only the first line, since a database quotes rows in those that follow.
            _log.error("The store failed with %s: %s", type(error).__name__, str(error).partition("\n")[0])
            raise unavailable() from None

    async def _until_free(self, threads: ThreadPoolExecutor, query: _Query[_Result], wait_seconds: float) -> _Result:
        due = time.monotonic() + wait_seconds
        while True:
            try:
                attempt = partial(self._attempt, query, time.monotonic(), due)
                async with lock_if_large(self._large_work):
                    return await asyncio.get_running_loop().run_in_executor(threads, attempt)
            except BusyError:
                if time.monotonic() > due:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    def _attempt(self, query: _Query[_Result], queued_at: float, due: float) -> _Result:
        """Queries that queued behind a hang fail at once. Otherwise each would wait out its own timeout in turn."""
        began = time.monotonic()
        if queued_at < self._hung_at:
            raise TimeoutError("the query before this one got no answer")
        if began > due:
            raise BusyError("the queries before this one took too long")
        try:
            return query(self._opened())
        except Exception as error:
            if not isinstance(error, BusyError) and time.monotonic() > began + _HANG_SECONDS:
                self._hung_at = time.monotonic()
            raise

    def _opened(self) -> "Database":
        with self._opening:
            if self._database is None:
                from despina_frontend.store.database import open_database

                self._database = open_database(self._url, self.days)
            return self._database


@asynccontextmanager
async def open_store(url: str | None, days: int) -> AsyncIterator[Store]:
    """A store that the operator named is checked now. The default one costs nothing until it has been used."""
    store = Store(url, days)
    try:
        if url is not None:
            await store.check()
        first = asyncio.create_task(store.purge(is_starting=True))
        purging = asyncio.create_task(store.keep_purging(first))
        try:
            await asyncio.wait([first], timeout=_FIRST_PURGE_SECONDS)
            yield store
        finally:
            purging.cancel()
    finally:
        await store.close()


def store_of(request: HTTPConnection) -> Store:
    store: Store = request.app.state.responses.store
    return store


def unavailable() -> RequestError:
    message = "The store of responses and files is unavailable; the server's log has the details."
    return RequestError(message, status=503, code="store_unavailable")


def _has_default_file() -> bool:
    with suppress(OSError):
        return default_path().exists()
    return False
