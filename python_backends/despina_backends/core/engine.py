"""The contract that every engine keeps, and the two ways in which engines run their work.

A stage gives each request to `Engine.submit` with a `Job`, through which the engine answers. Work that batches runs in
a `StepEngine`'s loop, and work that does not runs in a `WorkerPool`. Nothing here knows of Triton.
"""

import math
import queue
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from despina_backends.core.fairness import FairExecutor, FairLimit
from despina_backends.core.sharing import LiveWork
from despina_wire.errors import RequestError, logged_failure, unavailable
from despina_wire.events import Described, Done, Event, Failed
from despina_wire.owners import is_batch
from despina_wire.packing import Packed

CANCELLED = Failed(499, "The request was cancelled.", code="cancelled")
SHUTTING_DOWN = unavailable("The model is shutting down.").event

_SMALL_REQUEST_BYTES = 16_384
_BATCH_PAUSE_SECONDS = 0.1
"""Batches stay paused for this long after a live request, since its client's next one often follows at once."""
_EXPECTANT_SECONDS = 10.0
"""For this long after a live request, a batch gives up some speed so that the next one starts sooner."""
_SHORT_STEP_DIVISOR = 4

RequestT = TypeVar("RequestT")
StateT = TypeVar("StateT")
PoolT = TypeVar("PoolT", bound="WorkerPool | FairExecutor")


class QueueStats(NamedTuple):
    """What `despina_slots_in_use` and `despina_queue_length` show. The LLM counts sequences, and the rest requests.

    A batch's work never counts as waiting, since routing and autoscaling take a queue for a lack of capacity.
    """

    running: int
    waiting: int


class _Header(msgspec.Struct):
    job: str = ""
    owner: str = ""


@dataclass(frozen=True)
class RawRequest:
    """A request of which only the kind and the owner have been read, so that a large one queues before it is parsed."""

    packed: Packed
    kind: str
    owner: str

    @classmethod
    def peek(cls, packed: Packed) -> "RawRequest":
        header: _Header = packed.decode(_Header)
        return cls(packed, header.job, header.owner)

    @property
    def is_large(self) -> bool:
        return len(self.packed.json) + len(self.packed.media) >= _SMALL_REQUEST_BYTES


class Sink(Protocol):
    """Where a job's output goes. In a stage it is the request's `Reply`. No method may block."""

    def emit(self, events: list[Event]) -> None: ...

    def hand_on(self, carry: msgspec.Struct) -> None: ...

    def close(self, carry: msgspec.Struct | None = None) -> None: ...


class Job:
    """One request's way to its client, and the client's way to stop it. Any thread may use it, and nothing blocks.

    A job ends once, with `close` or with a `Done` or `Failed` event. Whatever is written after that is dropped.
    """

    def __init__(self, sink: Sink, num_bytes: int = 0) -> None:
        self.owner = ""
        """The tenant whose fair share it uses. The engine sets this when it admits the job."""
        self.num_bytes = num_bytes
        """The size of the request as it arrived."""
        self.cancel_reason: Failed | None = None
        self.has_ended = False
        self._sink = sink
        self._lock = threading.Lock()
        self._on_cancel: list[Callable[[Failed], None]] = []
        self._on_end: list[Callable[[], None]] = []

    def emit(self, events: list[Event]) -> None:
        """Send events to the client. `Done` or `Failed` at the end ends the job."""
        if self._end() if isinstance(events[-1], Done | Failed) else not self.has_ended:
            self._sink.emit(events)

    def hand_on(self, carry: msgspec.Struct) -> None:
        """Give the next stage work, and stay open."""
        if not self.has_ended:
            self._sink.hand_on(carry)

    def close(self, carry: msgspec.Struct | None = None) -> None:
        """End the job here, and leave the rest of the reply to the next stage or to a later job."""
        if self._end():
            self._sink.close(carry)

    def cancel(self, reason: Failed = CANCELLED) -> None:
        """Ask the engine to stop. It ends the job with `reason` as soon as the work allows."""
        with self._lock:
            self.cancel_reason = reason = self.cancel_reason or reason
            callbacks, self._on_cancel = self._on_cancel, []
        for callback in callbacks:
            callback(reason)

    def check(self) -> None:
        """Raise if the job has been cancelled. Long work calls this between its parts."""
        if self.cancel_reason:
            raise RequestError.from_event(self.cancel_reason)

    def on_cancel(self, callback: Callable[[Failed], None]) -> None:
        """Call back on the thread that cancels, or at once if the job has been cancelled already."""
        with self._lock:
            if (reason := self.cancel_reason) is None and not self.has_ended:
                self._on_cancel.append(callback)
        if reason:
            callback(reason)

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back just before the last response, so that a client who has read it finds its place free."""
        self._on_end.append(callback)

    def _end(self) -> bool:
        """Return whether this call is the one that ended the job."""
        with self._lock:
            if self.has_ended:
                return False
            self.has_ended = True
            # The callbacks refer back to the job, and such a cycle would keep the request's memory.
            callbacks, self._on_end, self._on_cancel = self._on_end, [], []
        for callback in callbacks:
            callback()
        return True


class Engine(ABC, Generic[RequestT]):
    """Runs the requests of one stage. Its public methods may be called from any thread."""

    request_type: Any
    """The record, or union of records, that `submit` takes. With `RawRequest`, the engine parses requests itself."""

    def __init__(self, max_jobs: int = sys.maxsize) -> None:
        self._limit = FairLimit(max_jobs)
        self._open_jobs: set[Job] = set()
        self._live_jobs: set[Job] = set()
        self._batch_owned: set[Job] = set()
        """Each open job is in one of these two."""
        self._live_ended_at = -math.inf
        self.live_work: LiveWork | None = None
        """Set by the stage of an engine that shares the cores with others."""
        self._declaring = threading.Lock()
        self._pools: list[WorkerPool | FairExecutor] = []
        self._is_closed = False

    @abstractmethod
    def submit(self, request: RequestT, job: Job) -> None:
        """Start the work and return at once, or raise to refuse it. Any later failure ends `job` with an event."""

    @abstractmethod
    def describe(self) -> Described:
        """This engine's part of the model's description. What only another stage knows is left empty."""

    def stats(self) -> QueueStats:
        running = self._open_jobs.copy().intersection(self._running_jobs())
        return QueueStats(len(running), len(self._live_jobs.copy() - running))

    @property
    def num_batch_jobs(self) -> int:
        return len(self._batch_owned)

    def outage(self) -> str:
        """Why it refuses work for now, as a sentence. That turns readiness off, and no restart would help."""
        return ""

    def close(self) -> None:
        """End every open job, and wait for the engine's threads."""
        self._is_closed = True
        for job in self._open_jobs.copy():
            job.cancel(SHUTTING_DOWN)
        for pool in self._pools:
            pool.shutdown()

    def _admit(self, job: Job, owner: str, *, is_bounded: bool = True) -> None:
        """Count the job as open until it ends, or raise if the queue is full. `submit` must not raise after this."""
        if self._is_closed:
            raise RequestError.from_event(SHUTTING_DOWN)
        if is_bounded:
            self._limit.acquire(owner)
            job.on_end(partial(self._limit.release, owner))
        job.owner = owner
        jobs = self._batch_owned if is_batch(owner) else self._live_jobs
        jobs.add(job)
        self._open_jobs.add(job)
        job.on_end(partial(self._forget, job, jobs))
        if jobs is self._live_jobs:
            self._declare_live_work()
            if self._batch_owned:
                self._interrupt_batches()

    def _forget(self, job: Job, jobs: set[Job]) -> None:
        if jobs is self._live_jobs:
            self._live_ended_at = time.monotonic()
        jobs.remove(job)
        self._open_jobs.remove(job)
        self._declare_live_work()

    def _declare_live_work(self) -> None:
        if self.live_work:
            with self._declaring:
                self.live_work.declare(bool(self._live_jobs))

    def _interrupt_batches(self) -> None:
        """A live job has been admitted beside a batch's. An engine that can break off that one's step does so."""

    def _add_pool(self, pool: PoolT) -> PoolT:
        """`close` shuts pools down in the order of their adding, so add a pool before those that it feeds."""
        self._pools.append(pool)
        return pool

    def _running_jobs(self) -> list[Job]:
        return [job for pool in self._pools if isinstance(pool, WorkerPool) for job in pool.running.copy()]


class WorkerPool:
    """Threads for work that does not batch. Owners take turns, and each owner's work keeps its order.

    Each size class has threads of its own, so that a small request never waits behind a large one. A job that is
    cancelled while it waits ends at once, unless the pool `keeps_order`: then its work still runs in its turn.
    """

    def __init__(self, name: str, num_threads: int = 1, num_spare: int = 0, *, keeps_order: bool = False) -> None:
        self.running: list[Job] = []
        self._new_executor = partial(FairExecutor, num_threads, name, num_spare)
        self._executors: dict[int, FairExecutor] = {}
        self._keeps_order = keeps_order

    def submit(self, job: Job, work: Callable[[], None], size_class: int = 0) -> None:
        """`work` ends the job, passes it to another queue, or raises, which ends it with a `Failed` event."""
        executor = self._executors.get(size_class) or self._executors.setdefault(size_class, self._new_executor())
        future = executor.submit(job.owner, partial(self._run, job, work))
        if not self._keeps_order:
            job.on_cancel(lambda reason: job.emit([reason]) if future.cancel() else None)

    def shutdown(self) -> None:
        for executor in list(self._executors.values()):
            executor.shutdown()

    def _run(self, job: Job, work: Callable[[], None]) -> None:
        self.running.append(job)
        try:
            if not self._keeps_order:
                job.check()
            work()
        except Exception as error:
            job.emit([job.cancel_reason or logged_failure(error)])  # An interrupted graph raises an error of its own.
        finally:
            self.running.remove(job)


def size_class(num_pixels: int) -> int:
    """Sizes within a factor of four share a class, and so do all that are under 65,536."""
    return ((num_pixels >> 16).bit_length() + 1) // 2


class StepEngine(Engine[RequestT], Generic[RequestT, StateT]):
    """An engine whose one thread runs steps in a loop, and owns each request's state, a `StateT`.

    `submit` admits the job, calls `_attach`, and queues the state with `_soon`. Those may be called from any thread.
    The other private methods belong to the loop's, where cancellations also arrive, between two steps.
    """

    tick_seconds: float | None = None
    """If set, `_tick` is called about this often: between two steps, and while there is none."""

    def __init__(self, max_jobs: int) -> None:
        """Call this after setting up what `_is_idle` reads: it starts the thread."""
        super().__init__(max_jobs)
        self._jobs: dict[StateT, Job] = {}
        self._batch_jobs: list[Job] = []
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ticked_at = time.monotonic()
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        super().close()
        self._inbox.put(None)
        self._thread.join()

    @abstractmethod
    def _is_idle(self) -> bool: ...

    @abstractmethod
    def _step(self) -> None:
        """Run one batch, and `_deliver` its events and its failures."""

    @abstractmethod
    def _drop(self, state: StateT) -> None:
        """Free whatever an ended request holds. It may have been cancelled before it was queued."""

    def _tick(self) -> None:
        pass

    def _has_live_work(self) -> bool:
        """Whether the next step would serve a live request. It is asked only while there are batch jobs too."""
        return bool(self._live_jobs)

    def _batch_step_size(self, full_size: int) -> int:
        """For a step of batch work that a live request would have to wait out."""
        return max(1, full_size // _SHORT_STEP_DIVISOR) if self._expects_live_work() else full_size

    def _expects_live_work(self) -> bool:
        return time.monotonic() - self._live_ended_at < _EXPECTANT_SECONDS

    def _pause_seconds(self) -> float:
        """How long the next step is put off, if it would be one of batch work while live requests are about."""
        if not self.num_batch_jobs or self._has_live_work():
            return 0.0
        is_wanted = self._live_jobs or (self.live_work and self.live_work.is_elsewhere())
        since = 0.0 if is_wanted else time.monotonic() - self._live_ended_at
        return max(0.0, _BATCH_PAUSE_SECONDS - since)

    def _attach(self, state: StateT, job: Job) -> None:
        """Hand an admitted job to the loop."""
        self._inbox.put(partial(self._jobs.__setitem__, state, job))
        job.on_cancel(lambda reason: self._soon(state, partial(self._deliver, state, [reason])))

    def _soon(self, state: StateT, action: Callable[[], None]) -> None:
        """Run `action` between two steps, unless the request has ended by then."""
        self._inbox.put(lambda: action() if state in self._jobs else None)

    def _mark_running(self, states: Iterable[StateT]) -> None:
        """Have `stats` count these requests as running, and the loop's others as waiting."""
        self._batch_jobs = [self._jobs[state] for state in states]

    def _deliver(self, state: StateT, events: list[Event]) -> None:
        if events and isinstance(events[-1], Done | Failed):
            self._drop(state)
            self._end_job(state, self._jobs.pop(state), events)
        elif events:
            self._jobs[state].emit(events)

    def _end_job(self, state: StateT, job: Job, events: list[Event]) -> None:
        """An engine whose result is a carry overrides this."""
        job.emit(events)

    def _running_jobs(self) -> list[Job]:
        return [*super()._running_jobs(), *self._batch_jobs]

    def _wait_for_command(self, seconds: float) -> None:
        """For a step that can do nothing yet. Unlike a sleep, it holds up no new request."""
        with suppress(queue.Empty):
            if command := self._inbox.get(timeout=seconds):
                command()
            else:
                self._inbox.put(None)

    def _loop(self) -> None:
        while self._read_inbox():
            self._step()

    def _read_inbox(self) -> bool:
        """Wait until there is a step to run. Return false once the engine is closed."""
        while True:
            if self.tick_seconds and time.monotonic() - self._ticked_at >= self.tick_seconds:
                self._tick()
                self._ticked_at = time.monotonic()
            pause = self._pause_seconds()
            if not pause and not self._is_idle() and self._inbox.empty():
                return True
            try:
                command = self._inbox.get(timeout=pause or self.tick_seconds)
            except queue.Empty:
                continue
            if command is None:
                return False
            command()
