"""Bound the streams that are open on the upstream, and share them among owners, of whom it knows nothing."""

import asyncio
import heapq
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count

from despina_backends.core.fairness import flow_of
from despina_wire.owners import is_batch

_Waiter = tuple[int, int, asyncio.Future[None]]
"""Its priority, its place in the order of arrival, and its wake-up."""


class Slots:
    """No stream is preempted. So an owner with less than an equal share gets a slot even when all are taken.

    A batch's streams count against no live one, and start only while there is none.
    """

    def __init__(self, limit: int, is_priority_global: bool) -> None:
        self._limit = limit
        self._is_priority_global = is_priority_global
        self._held: Counter[str] = Counter()
        self._queues: dict[str, list[_Waiter]] = {}
        self._arrivals = count()
        self.num_running = self.num_waiting = 0

    @asynccontextmanager
    async def hold(self, owner: str, priority: int) -> AsyncIterator[None]:
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queues.setdefault(owner, []), (priority, next(self._arrivals), granted))
        self.num_waiting += not is_batch(owner)
        try:
            self._grant()
            await granted
            yield
        finally:
            if granted.cancelled():
                self.num_waiting -= not is_batch(owner)
            else:
                self._held -= Counter([owner])
                self.num_running -= 1
            self._grant()

    def _grant(self) -> None:
        while self._queues:
            owner = min(self._queues, key=self._turn)
            queue = self._queues[owner]
            granted = queue[0][2]
            if not granted.cancelled():
                if not self._has_room(owner):
                    return
                self._held[owner] += 1
                self.num_running += 1
                self.num_waiting -= not is_batch(owner)
                granted.set_result(None)
            heapq.heappop(queue)
            if not queue:
                del self._queues[owner]

    def _has_room(self, owner: str) -> bool:
        rivals = {each for each in self._held.keys() | self._queues.keys() if is_batch(each) <= is_batch(owner)}
        if is_batch(owner) and not all(map(is_batch, rivals)):
            return False
        return sum(self._held[each] for each in rivals) < self._limit or self._held[owner] < self._limit // len(rivals)

    def _turn(self, owner: str) -> tuple[int, int, int]:
        priority, arrival, _ = self._queues[owner][0]
        return flow_of(owner, priority, self._is_priority_global)[0], self._held[owner], arrival
