"""The interface to what differs between SQLite and PostgreSQL: transactions, locks and compaction."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

FORMAT_LOCK = "despina's format"
"""Held during a migration."""
BYTES_PER_SECOND = 4 << 20
"""The slowest that a working database is taken to write."""

_MUTEX_SECONDS = 5.0
"""A thread that holds the mutex for longer is waiting for a server that has gone silent."""


class Locks(ABC):
    """Named locks that every frontend on a database sees, and that end with the process that holds them.

    A frontend holds one for each response and batch that it is running, so one with no lock has been cut off.
    """

    def __init__(self) -> None:
        self._held: set[int] = set()
        self._mutex = threading.Lock()

    def hold(self, name: str) -> None:
        with self._with_mutex():
            self._take(lock_number(name))
            self._held.add(lock_number(name))

    def release(self, name: str) -> None:
        self._held.discard(lock_number(name))
        with suppress(TimeoutError), self._with_mutex():
            self._drop(lock_number(name))

    def is_held(self, name: str) -> bool:
        if lock_number(name) in self._held:
            return True
        with self._with_mutex():
            return lock_number(name) in self._held or self._is_taken(lock_number(name))

    @contextmanager
    def _with_mutex(self) -> Iterator[None]:
        if not self._mutex.acquire(timeout=_MUTEX_SECONDS):
            raise TimeoutError("the database does not answer")
        try:
            yield
        finally:
            self._mutex.release()

    @abstractmethod
    def renew(self) -> None:
        """Take again any locks that were lost with a connection."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _take(self, number: int) -> None: ...

    @abstractmethod
    def _drop(self, number: int) -> None: ...

    @abstractmethod
    def _is_taken(self, number: int) -> bool: ...


def lock_number(name: str) -> int:
    """62 bits, which fit both a file offset and a bigint."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 2


class Backend(ABC):
    """A statement that waits long for another's lock raises `BusyError`, so that its thread is free for others."""

    engine: sa.Engine
    locks: Locks

    def close(self) -> None:
        self.locks.close()
        self.engine.dispose()

    def take_over(self, name: str, query: sa.Select[*tuple[Any, ...]]) -> sa.Row[*tuple[Any, ...]] | None:
        """Take a lock that nobody holds, if `query` finds a row. Locking that row keeps two from doing so at once."""
        if self.locks.is_held(name):
            return None
        with ExitStack() as on_failure:
            with self.writing() as connection:
                if (row := connection.execute(query.with_for_update()).first()) is None or self.locks.is_held(name):
                    return None
                self.locks.hold(name)
                on_failure.callback(self.locks.release, name)
            on_failure.pop_all()
        return row

    @abstractmethod
    def writing(self, extra_seconds: float = 0.0) -> AbstractContextManager[sa.Connection]:
        """A transaction, whose statements may each take `extra_seconds` more than ordinary ones."""

    @abstractmethod
    def migrating(self) -> AbstractContextManager[sa.Connection]:
        """A transaction that may change tables, for one frontend at a time."""

    @abstractmethod
    def flush_log(self) -> None:
        """Empty the write-ahead log of deleted rows, if the database lets a client do so."""

    @abstractmethod
    def compact(self, max_bytes: int, *, or_if_sparse: bool = False) -> None:
        """Vacuum a database of up to `max_bytes`, unless it does that itself."""
