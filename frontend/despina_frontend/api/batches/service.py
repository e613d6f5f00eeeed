"""Take up the batches that no frontend runs: new ones, and those whose frontend has stopped."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from contextvars import Context

from despina_frontend.api.batches.client import BatchClient
from despina_frontend.api.batches.run import BatchRun
from despina_frontend.store.records import OpenBatch
from despina_frontend.store.store import Store
from despina_wire.errors import RequestError
from despina_wire.logs import log

MAX_RUNS, MAX_RUNS_PER_OWNER = 16, 4
"""In one frontend. Further batches wait, the oldest first."""
_MAX_ENDING_RUNS = 4
"""Beside those, for batches that have been cancelled or have expired, and so need no model."""
_CLOSE_SECONDS = 3.0


class BatchService:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs: dict[OpenBatch, tuple[BatchRun, asyncio.Task[None]]] = {}
        self._woken = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None

    def start(self, client: BatchClient) -> None:
        self._polling = asyncio.create_task(self._store.poll(lambda: self._take_up(client), self._woken))

    def wake(self) -> None:
        """Look at the store now."""
        self._woken.set()

    async def close(self) -> None:
        """What is answered is stored. The requests that are under way are left to the next frontend."""
        if self._polling:
            self._polling.cancel()
        for run, _ in self._runs.values():
            run.suspend()
        if tasks := [task for _, task in self._runs.values()]:
            for late in (await asyncio.wait(tasks, timeout=_CLOSE_SECONDS))[1]:
                late.cancel()

    async def _take_up(self, client: BatchClient) -> None:
        for batch in await self._store.read(lambda database: database.batches.unended()):
            if self._has_room(batch) and (taken := await self._store.write(lambda db: db.batches.take(batch.id))):  # noqa: B023
                run = BatchRun(*taken, self._store, client, lambda: len(self._runs))
                self._runs[batch] = run, asyncio.create_task(self._run(batch, run), context=Context())

    def _has_room(self, batch: OpenBatch) -> bool:
        if batch.stops_at <= time.time():
            return len(self._runs) < MAX_RUNS + _MAX_ENDING_RUNS
        owners = Counter(each.owner for each in self._runs)
        return len(self._runs) < MAX_RUNS and owners[batch.owner] < MAX_RUNS_PER_OWNER

    async def _run(self, batch: OpenBatch, run: BatchRun) -> None:
        try:
            with suppress(RequestError):  # The store has logged its failure, and the next poll tries again.
                await run.run()
        except Exception:
            log.exception("A batch failed, and will be taken up again")
        finally:
            del self._runs[batch]
            await self._store.release(batch.id)
