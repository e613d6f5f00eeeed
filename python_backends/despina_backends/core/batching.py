"""Dynamic batching for models that give one output for each token sequence, such as embedders and rerankers."""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from despina_backends.core.engine import Job, RawRequest, StepEngine, WorkerPool
from despina_backends.core.fairness import FairClock, flow_of
from despina_wire.errors import RequestError, logged_failure
from despina_wire.events import Accepted, Done, Event, StageReport, Usage
from despina_wire.owners import is_batch
from despina_wire.packing import Packed

Tokens = NDArray[np.int32]
Outputs = NDArray[np.float32]

_MAX_RUNNING = 32
"""Requests that are admitted beside those that `max_queued` lets wait."""
_FREE_PADDING_TOKENS = 16
"""A batch of its own costs about as much as this many tokens."""
_PADDING_SHARE = 0.15


@dataclass(frozen=True)
class BatchInputs:
    """What one request gives the model, and how each row of the output is reported."""

    sequences: list[Tokens]
    to_event: Callable[[int, Outputs], Event | list[Event]]
    """Takes a sequence's index, and its row. Where a result needs several rows, it gives a list of those now known."""


class _BatchState:
    def __init__(self, inputs: BatchInputs, owner: str) -> None:
        self.flow, self.is_batch = flow_of(owner), is_batch(owner)
        self.sequences, self.to_event = inputs.sequences, inputs.to_event
        self.waiting = sorted(range(len(self.sequences)), key=lambda index: len(self.sequences[index]))
        """Indices of the sequences that have yet to run, by length, so that neighbours need little padding."""
        self.lengths = [len(self.sequences[index]) for index in self.waiting]
        self._queued_at = time.monotonic()
        self._started_at = 0.0

    def take(self, count: int) -> list[int]:
        self._started_at = self._started_at or time.monotonic()
        taken = self.waiting[-count:]
        del self.waiting[-count:], self.lengths[-count:]
        return taken

    def put_back(self, taken: list[int]) -> None:
        self.waiting += taken
        self.lengths += [len(self.sequences[index]) for index in taken]

    def done(self, stage: str, unit: str) -> Done:
        num_tokens, work_ms = sum(map(len, self.sequences)), (time.monotonic() - self._started_at) * 1000
        usage = Usage(num_tokens, 0, 0, (self._started_at - self._queued_at) * 1000, work_ms, 0.0)
        return Done(usage, [StageReport(stage, work_ms, num_tokens, "tokens", len(self.sequences), unit)])


class BatchingEngine(StepEngine[RawRequest, _BatchState]):
    """Runs the sequences of all open requests in batches that mix them. A subclass gives `prepare` and `describe`.

    Owners, and then each owner's requests, take turns to lead a batch, so that no query waits out a bulk request.
    """

    request_type = RawRequest
    stage_name: str
    output_unit: str
    """These two name the stage and its outputs in a reply's `StageReport`."""
    costly_kinds: tuple[str, ...] = ()
    """Requests that are tokenized among the large ones, whatever their size."""
    is_interruptible = False
    """Whether `_interrupt_batches` ends `_run_until_interrupted`."""

    def __init__(self, run: Callable[[list[Tokens]], Outputs], batch_tokens: int, max_queued: int) -> None:
        """`run` returns a row for each sequence. `batch_tokens` bounds a batch, padding included."""
        self._run = run
        self._batch_tokens = batch_tokens
        self._queue: deque[_BatchState] = deque()
        self._clock = FairClock()
        super().__init__(_MAX_RUNNING + max_queued)
        self._tokenizers = self._add_pool(WorkerPool("tokenize"))

    @abstractmethod
    def prepare(self, request: Packed) -> BatchInputs | Event:
        """Parse and tokenize a request, on a worker thread. One that needs no model is answered with an event."""

    def submit(self, request: RawRequest, job: Job) -> None:
        self._admit(job, request.owner, is_bounded=request.kind not in ("tokenize", "detokenize"))
        size_class = 2 if is_batch(request.owner) else request.is_large or request.kind in self.costly_kinds
        self._tokenizers.submit(job, partial(self._tokenize, request.packed, job), size_class)

    def _tokenize(self, request: Packed, job: Job) -> None:
        prepared = self.prepare(request)
        if isinstance(prepared, BatchInputs):
            state = _BatchState(prepared, job.owner)
            self._attach(state, job)
            self._soon(state, partial(self._enqueue, state))
        else:
            job.emit([Accepted(), prepared, Done()])

    def _enqueue(self, state: _BatchState) -> None:
        if state.waiting:
            self._queue.append(state)
        self._deliver(state, [Accepted()] if state.waiting else [Accepted(), Done()])

    def _is_idle(self) -> bool:
        return not self._queue

    def _has_live_work(self) -> bool:
        return not all(state.is_batch for state in self._queue)

    def _drop(self, state: _BatchState) -> None:
        if state in self._queue:
            self._queue.remove(state)

    def _run_until_interrupted(self, sequences: list[Tokens]) -> Outputs | None:
        """For the work of /batches. None if it has made way for a live request."""
        return self._run(sequences)

    def _step(self) -> None:
        batch = self._schedule()
        self._mark_running(batch)
        run = self._run_until_interrupted if next(iter(batch)).is_batch else self._run
        try:
            outputs = run([state.sequences[index] for state, taken in batch.items() for index in taken])
            if outputs is None:
                for state, taken in batch.items():
                    state.put_back(taken)
                return
            rows = iter(outputs)
            results = {state: self._events(state, {at: next(rows) for at in taken}) for state, taken in batch.items()}
        except Exception as error:
            failed = logged_failure(error)
            for state in batch:
                self._deliver(state, [failed])
            return
        for state, events in results.items():
            if events:
                self._deliver(state, events)

    def _events(self, state: _BatchState, rows: dict[int, Outputs]) -> list[Event]:
        """A row that is not finite fails its own request, and none of the others in the batch."""
        for index, row in rows.items():
            if not np.isfinite(row).all():
                return [RequestError(f"The model's result for input {index} is not finite.", status=422).event]
        results = (state.to_event(index, row) for index, row in rows.items())
        events = [event for result in results for event in (result if isinstance(result, list) else [result])]
        return events if state.waiting else [*events, state.done(self.stage_name, self.output_unit)]

    def _schedule(self) -> dict[_BatchState, list[int]]:
        """The indices of each request's sequences that go into the next batch."""
        flow = self._clock.choose([state.flow for state in self._queue])
        states = sorted(self._queue, key=lambda state: state.flow != flow)
        states = [state for state in states if state.is_batch == states[0].is_batch]
        is_waited_out = states[0].is_batch and not self.is_interruptible
        num_tokens = self._batch_step_size(self._batch_tokens) if is_waited_out else self._batch_tokens
        counts = plan_batch((state.lengths for state in states), num_tokens)
        batch = {state: state.take(count) for state, count in zip(states, counts, strict=True) if count}
        for state, taken in batch.items():
            self._clock.charge(state.flow, sum(len(state.sequences[index]) for index in taken))
        self._queue.remove(states[0])
        self._queue.append(states[0])
        return batch


def plan_batch(queues: Iterable[Sequence[int]], batch_tokens: int) -> list[int]:
    """How many sequences to take from the end of each queue of lengths. The first queue always gives one."""
    counts: list[int] = []
    rows = width = tokens = 0
    for lengths in queues:
        before = rows
        for length in reversed(lengths):
            size = (rows + 1) * max(width, length)
            padding = size - tokens - length
            if rows and (size > batch_tokens or padding > _FREE_PADDING_TOKENS + _PADDING_SHARE * size):
                break
            rows, width, tokens = rows + 1, max(width, length), tokens + length
        counts.append(rows - before)
    return counts
