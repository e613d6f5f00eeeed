"""The loop in which the requests of one encoder-decoder model take turns."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial

from despina_backends.machine import usable_memory
from despina_backends.seq2seq.job import Job
from despina_backends.seq2seq.model import Seq2SeqModel
from despina_backends.seq2seq.runner import Runner
from despina_backends.seq2seq.task import Seq2SeqTask
from despina_backends.text.loop import Emit, EngineLoop
from despina_backends.text.options import EngineOptions
from despina_wire.errors import RequestError, logged_failure
from despina_wire.event_base import RunsOn
from despina_wire.events import Described, Event


class Seq2SeqEngine(EngineLoop[Job]):
    def __init__(self, runner: Runner, model: Seq2SeqModel, options: EngineOptions, runs_on: RunsOn) -> None:
        self._runs_on = runs_on
        self._runner = runner
        self._model = model
        budget_bytes = options.kv_cache_mb << 20 if options.kv_cache_mb else usable_memory() // 2
        self._budget_tokens = budget_bytes // runner.bytes_per_token
        self._max_rows = options.max_sequences
        self._waiting: list[Job] = []
        self._running: OrderedDict[Job, Iterator[list[Event]]] = OrderedDict()
        super().__init__(options.max_sequences + options.max_queued)

    def describe(self) -> Described:
        return Described.of(self._model.context_length, self._runs_on)

    def submit(self, task: Seq2SeqTask, emit: Emit) -> Callable[[], None]:
        """Emit `Accepted` at once or raise, and return a function that cancels the request."""
        job = Job(task, self._model, self._runner, self._max_rows)
        if job.num_tokens > self._budget_tokens:
            message = f"This request may need {job.num_tokens} tokens of cache, and there are {self._budget_tokens}"
            raise RequestError(f"{message}; lower 'max_tokens', 'num_beams' or 'n'.", "max_tokens")
        cancel = self._take_on(job, emit)
        emit([job.accepted()])
        self._soon(job, partial(insort, self._waiting, job, key=lambda waiting: waiting.priority))
        return cancel

    def _is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def _admit(self) -> None:
        """A search with more beams than there are rows runs alone."""
        while self._waiting and (not self._running or self._fit([*self._running, self._waiting[0]])):
            job = self._waiting.pop(0)
            self._running[job] = job.steps()

    def _fit(self, jobs: list[Job]) -> bool:
        has_rows = sum(job.num_rows for job in jobs) <= self._max_rows
        return has_rows and sum(job.num_tokens for job in jobs) <= self._budget_tokens

    def _step(self) -> None:
        self._admit()
        job = next(iter(self._running))
        self._running.move_to_end(job)
        try:
            events = next(self._running[job])
        except Exception as error:
            events = [logged_failure(error)]
        self._deliver(job, events)

    def _drop(self, job: Job) -> None:
        if self._running.pop(job, None) is None and job in self._waiting:
            self._waiting.remove(job)
