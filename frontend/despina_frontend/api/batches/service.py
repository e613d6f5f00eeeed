"""Take up the batches that no frontend runs: new ones, and those whose frontend has stopped."""

import asyncio
import time
from contextlib import suppress
from contextvars import Context

from despina_frontend.api.batches.client import BatchClient
from despina_frontend.api.batches.run import BatchRun
from despina_frontend.store.records import Batch
from despina_frontend.store.store import Store
from despina_wire.errors import RequestError
from despina_wire.logs import log

MAX_RUNS, MAX_RUNS_PER_OWNER = 16, 4
"""In one frontend. Further batches wait, the oldest first."""
_MAX_ENDING_RUNS = 4
"""Beside those, for batches that have been cancelled or have expired, and so need no model."""
_CLOSE_SECONDS = 3.0


class BatchService:
    def __init__(self, store: Store, client: BatchClient) -> None:
        self.client = client
        self._store = store
        self._runs: dict[str, tuple[BatchRun, asyncio.Task[None]]] = {}
        self._named: set[str] = set()
        self._woken = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._polling = asyncio.create_task(self._store.poll(self._take_up, self._woken))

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

    async def _take_up(self) -> None:
        unended = await self._store.read(lambda database: database.batches.unended())
        self._name_foreign([batch for batch, _ in unended])
        for batch, stops_at in unended:
            if stops_at <= time.time():
                is_wanted = len(self._runs) < MAX_RUNS + _MAX_ENDING_RUNS
            else:
                is_wanted = self._has_room(batch.owner) and self.client.can_run(batch)
            if is_wanted and batch.id not in self._runs:
                await self._take(batch.id)

    def _name_foreign(self, batches: list[Batch]) -> None:
        """After a restart with other models, a batch would otherwise wait with no word of why."""
        foreign = [each for each in batches if self.client.models_for(each.endpoint) and not self.client.can_run(each)]
        for batch in foreign:
            if batch.id not in self._named:
                log.info("%s is left to a server of %s, with the first as its default.", batch.id, batch.models)
        self._named = {batch.id for batch in foreign}

    def _has_room(self, owner: str) -> bool:
        num_own = sum(run.owner == owner for run, _ in self._runs.values())
        return len(self._runs) < MAX_RUNS and num_own < MAX_RUNS_PER_OWNER

    async def _take(self, batch_id: str) -> None:
        if taken := await self._store.write(lambda database: database.batches.take(batch_id)):
            run = BatchRun(*taken, self._store, self.client, lambda: len(self._runs))
            self._runs[batch_id] = run, asyncio.create_task(self._run(batch_id, run), context=Context())

    async def _run(self, batch_id: str, run: BatchRun) -> None:
        try:
            with suppress(RequestError):  # The store has logged its failure, and the next poll tries again.
                await run.run()
        except Exception:
            log.exception("A batch failed, and will be taken up again")
        finally:
            del self._runs[batch_id]
            await self._store.release(batch_id)
