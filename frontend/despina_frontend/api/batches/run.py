"""Run one batch, from wherever the store says that it has got to. Only a few of its lines are ever in memory."""

import asyncio
import hmac
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING

from despina_frontend.api.batches.client import BatchClient
from despina_frontend.api.batches.lines import MAX_REQUESTS, Line, LineParser, LineRequest, read_lines
from despina_frontend.api.batches.results import Results
from despina_frontend.api.files import read_file
from despina_frontend.middleware.auth import current_owner, in_batch
from despina_frontend.store.records import Batch
from despina_frontend.store.store import Store
from despina_wire.errors import RequestError, logged_failure
from despina_wire.events import Failed

if TYPE_CHECKING:
    from despina_frontend.store.database import Database

_SAVE_SECONDS = 0.5
"""How often answers are stored, and a cancellation is looked for. A crash costs the work of this long."""
_MAX_OPEN_BYTES = 32 << 20
"""Of the requests that are being answered."""
_MAX_RESTING = 256
"""So many requests may wait for a model that is down, and hold up none for other models."""
_MAX_PENDING_BYTES = 8 << 20
"""Of the answers that wait for the store."""
_YIELD_SECONDS = 1.0
"""While live requests are open, new lines start only this often. The engines put live work first, but cannot do so
for this process, or between two models that share a GPU."""
_LOOK_SECONDS = 0.02
_SMALL_LINE_LENGTH = 1 << 15

_REFUSALS = {
    "cancelled": Failed(409, "The batch was cancelled before this request was answered.", code="batch_cancelled"),
    "expired": Failed(408, "The completion window ended before this request was answered.", code="batch_expired"),
}


class _Superseded(Exception):
    """Another frontend has gone on with the batch, as one may that saw no lock during an outage of the database."""


class BatchRun:
    def __init__(
        self, batch: Batch, answered: bytes, store: Store, client: BatchClient, num_runs: Callable[[], int]
    ) -> None:
        """`num_runs` counts the batches that share the client's capacity."""
        self.owner = batch.owner
        self._batch = batch
        self._answered = answered
        self._store = store
        self._client = client
        self._num_runs = num_runs
        self._is_suspended = False
        self._open: dict[asyncio.Task[None], int] = {}
        """Each request that is being answered, with its size."""
        self._num_resting = 0
        self._has_changed = asyncio.Event()
        self._allowance, self._allowed_at = 0, time.monotonic()
        """How many more lines may start beside live requests, and when that was last granted."""

    def suspend(self) -> None:
        """Have `run` store what is answered, and leave the rest to the next frontend."""
        self._is_suspended = True

    async def run(self) -> None:
        """It raises if the store fails. Whoever takes the batch up next goes on from what was stored."""
        current_owner.set(self._batch.owner)
        in_batch.set(True)
        with suppress(_Superseded):
            try:
                await self._run()
            except RequestError as error:
                if error.event.status >= 500:
                    raise
                cause = error.event.code or "invalid_request_error", error.event.message
                await self._store.write(lambda database: database.batches.end(self._batch, "failed", cause), math.inf)

    async def _run(self) -> None:
        if not self._batch.total:
            total = await self._count()
            await self._change(lambda database: database.batches.begin(self._batch, total))
        results = Results(self._batch.progress, self._answered, self._batch.total)
        if not self._early_end():
            await self._saving(results, self._answer_all(results), self._early_end)
        status = "completed"
        if self._is_unfinished() and (early_end := self._early_end()):
            status = early_end
            await self._saving(results, self._refuse_all(results, _REFUSALS[status]), lambda: None)
        if not self._is_unfinished():
            await self._store.write(lambda database: database.batches.end(self._batch, status), math.inf)

    def _is_unfinished(self) -> bool:
        return self._batch.progress.completed + self._batch.progress.failed < self._batch.total

    def _early_end(self) -> str | None:
        if self._batch.status == "cancelling":
            return "cancelled"
        return "expired" if time.time() >= self._batch.expires_at else None

    async def _count(self) -> int:
        total = 0
        async for _ in self._lines():
            if (total := total + 1) > MAX_REQUESTS:
                message = f"The file has more than {MAX_REQUESTS} lines; split it into several batches."
                raise RequestError(message, code="too_many_tasks")
        if not total:
            raise RequestError("The file has only blank lines.", code="empty_file")
        return total

    async def _saving(self, results: Results, work: Coroutine[None, None, None], stop: Callable[[], object]) -> None:
        """Store the results of `work` as they come, until it ends or is to `stop`."""
        task = asyncio.create_task(work)
        try:
            while not (task.done() or self._is_suspended or stop()):
                await asyncio.wait([task], timeout=_SAVE_SECONDS)
                await self._save(results)
        finally:
            for each in (task, *self._open):
                each.cancel()
        await asyncio.wait([task, *self._open])
        await self._save(results)
        if not task.cancelled():
            task.result()

    async def _save(self, results: Results) -> None:
        seen = self._batch
        if results.num_pending_bytes:
            taken = results.take()
            await self._change(lambda database: database.batches.append(seen, *taken))
            self._has_changed.set()
        else:
            batch = await self._store.read(lambda database: database.batches.find(seen.owner, seen.id))
            if batch is None or batch.progress != seen.progress:
                raise _Superseded
            self._batch = batch

    async def _change(self, query: Callable[["Database"], Batch | None]) -> None:
        if (batch := await self._store.write(query, math.inf)) is None:
            raise _Superseded
        self._batch = batch

    async def _answer_all(self, results: Results) -> None:
        owner = self._batch.owner.encode()
        cache_key = await self._store.read(lambda database: hmac.new(database.secret, owner, "sha256").hexdigest())

        async def answer(index: int, request: LineRequest, body: bytes) -> None:
            try:
                results.add_answer(index, request, await self._client.answer(self._batch, cache_key, body, self._rest))
            except Exception as error:
                results.add_error(index, request, logged_failure(error))

        async for index, request in self._unanswered(results):
            if isinstance(request.body, Failed):
                results.add_error(index, request, request.body)
                continue
            await self._wait_for_turn(len(request.body))
            task = asyncio.create_task(answer(index, request, request.body))
            self._open[task] = len(request.body)
            task.add_done_callback(self._forget)
        await asyncio.gather(*self._open)

    async def _refuse_all(self, results: Results, cause: Failed) -> None:
        async for index, request in self._unanswered(results):
            results.add_error(index, request, request.body if isinstance(request.body, Failed) else cause)

    async def _unanswered(self, results: Results) -> AsyncIterator[tuple[int, LineRequest]]:
        """Each with its index among the file's requests."""
        parser, index = LineParser(self._batch.endpoint), 0
        async for line in self._lines():
            if len(line.text) > _SMALL_LINE_LENGTH:
                request = await asyncio.to_thread(parser.parse, line)
            else:
                await asyncio.sleep(0)
                request = parser.parse(line)
            if not results.is_answered(index):
                await self._until(lambda: results.num_pending_bytes < _MAX_PENDING_BYTES)
                yield index, request
            index += 1

    def _lines(self) -> AsyncIterator[Line]:
        return read_lines(read_file(self._store, self._batch.input))

    async def _wait_for_turn(self, size: int) -> None:
        def has_room() -> bool:
            fits = sum(self._open.values()) + size <= _MAX_OPEN_BYTES
            return not self._open or (fits and self._num_active * self._num_runs() < self._client.max_open_requests)

        await self._until(has_room)
        while self._client.has_live_requests and not self._allowance:
            await asyncio.sleep(_LOOK_SECONDS)
            if time.monotonic() > self._allowed_at + _YIELD_SECONDS:
                self._allowance, self._allowed_at = self._client.max_open_requests - self._num_active, time.monotonic()
        self._allowance = max(0, self._allowance - 1)
        if not self._client.has_live_requests:
            self._allowed_at = time.monotonic()

    @property
    def _num_active(self) -> int:
        return len(self._open) - min(self._num_resting, _MAX_RESTING)

    async def _rest(self, seconds: float) -> None:
        self._num_resting += 1
        self._has_changed.set()
        try:
            await asyncio.sleep(seconds)
        finally:
            self._num_resting -= 1

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._has_changed.clear()
            await self._has_changed.wait()

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._open[task]
        self._has_changed.set()
