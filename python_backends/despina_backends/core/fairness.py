"""Share an engine among the owners of its requests, which are API keys, so that none can starve another."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

from despina_wire.errors import busy
from despina_wire.owners import is_batch

Flow = tuple[int, str]
"""A tier and an owner. A lower tier goes first, and the owners in one tier get equal shares."""
_Work = tuple[Future[None], Callable[[], None]]

_BATCH_TIER = 1 << 65
"""Behind any priority of 64 bits."""


def flow_of(owner: str, priority: int = 0, is_priority_global: bool = False) -> Flow:
    """Unless the operator says otherwise, live work is in one tier, and a priority orders only its owner's work."""
    if is_batch(owner):
        return _BATCH_TIER, owner
    return priority if is_priority_global else 0, owner


class FairLimit:
    """The bound on open requests. An owner with less than an equal part of it is admitted even when it is reached.

    Batches are counted apart, against a bound of the same size.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = {False: Counter[str](), True: Counter[str]()}
        self._lock = threading.Lock()

    def acquire(self, owner: str) -> None:
        """Raise a 429 if `owner` may open no more."""
        with self._lock:
            held = self._held[is_batch(owner)]
            share = self._limit // len(held.keys() | {owner})
            if held.total() >= self._limit and held[owner] >= share:
                raise busy(f"The server is busy with {held.total()} requests")
            held[owner] += 1

    def release(self, owner: str) -> None:
        with self._lock:
            self._held[is_batch(owner)] -= Counter([owner])


class FairClock:
    """Fair queueing: chooses the flow that has been served least, by the costs that its steps were charged."""

    def __init__(self) -> None:
        self._spent: dict[Flow, float] = {}

    def choose(self, flows: Collection[Flow]) -> Flow:
        """A flow that was idle saves nothing up: it starts level with the least served."""
        start = min((self._spent[flow] for flow in flows if flow in self._spent), default=0.0)
        self._spent = {flow: self._spent.get(flow, start) for flow in flows}
        return min(self._spent, key=lambda flow: (flow[0], self._spent[flow]))

    def charge(self, flow: Flow, cost: float) -> None:
        self._spent[flow] += cost


class FairExecutor:
    """A pool of threads whose queue takes the owners in turn, batches last, and each one's work in order.

    Spare threads are only for owners who have none, so that they need not wait for the end of another's long work.
    """

    def __init__(self, num_threads: int, name: str, num_spare: int = 0) -> None:
        self._num_threads = num_threads
        self._pool = ThreadPoolExecutor(num_threads + num_spare, name)
        self._queues: dict[str, deque[_Work]] = {}
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()

    def submit(self, owner: str, work: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            self._queues.setdefault(owner, deque()).append((future, work))
        self._pool.submit(self._run)
        return future

    def shutdown(self) -> None:
        """Wait for all the work that has not been cancelled."""
        self._pool.shutdown()

    def _run(self) -> None:
        while turn := self._take_turn():
            owner, (future, work) = turn
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
            with self._lock:
                self._running -= Counter([owner])

    def _take_turn(self) -> tuple[str, _Work] | None:
        with self._lock:
            owner = min(self._queues, key=lambda each: (is_batch(each), self._running[each]), default=None)
            if owner is None or (self._running[owner] and self._running.total() >= self._num_threads):
                return None
            work = (queue := self._queues.pop(owner)).popleft()
            if queue:
                self._queues[owner] = queue
            self._running[owner] += 1
            return owner, work
