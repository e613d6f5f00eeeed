"""The LLM engine: continuous batching of all of one model's requests. A step schedules, runs and updates."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from despina_backends.core.engine import Job, QueueStats, StepEngine
from despina_backends.core.fairness import FairExecutor
from despina_backends.llm.draft_model import DraftModel
from despina_backends.llm.kind import STEP_TOKENS, EngineOptions
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.lora import adapter_paths, find_adapter
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.parsers.reply_format import ReplyFormat
from despina_backends.llm.reply_history import ReplyHistory
from despina_backends.llm.request_state import RequestLimits, RequestState
from despina_backends.llm.runners.base import LogitsRows, Runner
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.scheduler import Scheduler, Sequence
from despina_backends.llm.speculative import PassCost
from despina_backends.llm.structured_output import GrammarCompiler
from despina_backends.llm.task import Task, check_task, check_tiles
from despina_wire.base import RunsOn
from despina_wire.errors import RequestError, logged_failure, unavailable
from despina_wire.events import Described

_STARVED_SECONDS = 10
"""How long a sequence waits for other models to give up memory, when there is none even for it alone."""


@dataclass(frozen=True)
class EngineSetup:
    """What loading found out about the runner and the machine."""

    pass_cost: PassCost
    budget: Callable[[int, int], KVBudget]
    """The KV cache's just now, given the bytes that it has, and those that its sequences need."""
    context_length: int
    draft_model: DraftModel | None = None


class LLMEngine(StepEngine[Task, RequestState]):
    request_type = Task
    tick_seconds = 0.25

    def __init__(
        self,
        runner: Runner,
        model: TextModel,
        options: EngineOptions,
        setup: EngineSetup,
        runs_on: Iterable[RunsOn] = (),
    ) -> None:
        self._runner = runner
        self._runs_on = list(runs_on)
        self._model = model
        self._setup = setup
        self._adapter_paths = adapter_paths(options.lora)
        self._step_tokens = step_tokens = options.step_tokens or STEP_TOKENS
        stores = [*runner.stores, *(setup.draft_model.stores if setup.draft_model else ())]
        self._kv_cache = KVCache(stores, setup.budget(0, 0), step_tokens)
        self._scheduler = Scheduler(
            self._kv_cache, runner.num_slots, step_tokens, setup.pass_cost, options.global_priority
        )
        # With no prefix cache, nothing of a request outlives it.
        self._history = None if options.prefix_cache_mb == 0 else ReplyHistory()
        self._starved_since: dict[Sequence, float] = {}
        self._limits = RequestLimits(setup.context_length, options.draft_tokens, runner.samples_on_device)
        self._grammars = GrammarCompiler(model.vocabulary, model.eos_ids, runner.vocab_size)
        self._state_of: dict[Sequence, RequestState] = {}
        super().__init__(options.max_sequences + options.max_queued)
        self._compilers = self._add_pool(FairExecutor(2, "grammar", num_spare=1))

    def describe(self) -> Described:
        runner = self._runner
        described = Described(self._limits.context_length, runner.name, runner.precision, runs_on=list(self._runs_on))
        described.adapters, described.max_sequences = list(self._adapter_paths), runner.num_slots
        return described

    def submit(self, task: Task, job: Job) -> None:
        check_task(task, self._runner.vocab_size, self._limits.context_length)
        check_tiles(task, self._runner.embedding_width)
        constrained = task.reply_format if task.reply_format and task.reply_format.needs_grammar else None
        for name in ("min_tokens", "ignore_eos"):
            if constrained and getattr(task.sampling, name):
                raise RequestError(f"'{name}' cannot be honoured where tools or a schema decide the reply's end.", name)
        lora = task.sampling.lora
        adapter = (find_adapter(self._adapter_paths, [lora.name, *lora.other_names]), lora.scale) if lora else None
        state = RequestState(task, self._model, self._limits, adapter, self._history or ReplyHistory())
        self._admit(job, task.sampling.owner)
        self._attach(state, job)
        if constrained:
            self._compilers.submit(job.owner, partial(self._compile, state, constrained, job))
        else:
            self._soon(state, partial(self._start, state))

    def stats(self) -> QueueStats:
        return QueueStats(len(self._scheduler.running), self._scheduler.num_queued)

    def _compile(self, state: RequestState, reply_format: ReplyFormat, job: Job) -> None:
        """This runs off the loop, so that other streams go on, and so that cancelling need not wait for it."""
        try:
            job.check()
            state.grammar = self._grammars.compile(reply_format)
            self._soon(state, partial(self._start, state))
        except Exception as error:
            self._soon(state, partial(self._deliver, state, [logged_failure(error)]))

    def _start(self, state: RequestState) -> None:
        self._deliver(state, [state.stats.accepted()])
        for sequence in state.unfinished:
            self._state_of[sequence] = state
            self._scheduler.add(sequence)

    def _is_idle(self) -> bool:
        return self._scheduler.is_idle

    def _tick(self) -> None:
        with suppress(OSError):  # With no file descriptor to spare, say, the last budget stands.
            self._kv_cache.resize(self._setup.budget(self._kv_cache.used_bytes, self._scheduler.num_needed_bytes))

    def _step(self) -> None:
        draft_model = self._setup.draft_model
        try:
            batch = self._scheduler.schedule()
            if draft_model:
                batch = draft_model.extend(batch, self._scheduler, self._step_tokens)
            results = self._runner.run(
                [self._state_of[sequence].prepare_chunk(sequence, chunk) for sequence, chunk in batch]
            )
        except Exception as error:
            failed = logged_failure(error)
            # With none running, admission failed. It would fail again in every step, as it does on a lost GPU.
            for state in {self._state_of[sequence] for sequence in self._scheduler.running or self._state_of}:
                self._deliver(state, [failed])
            return
        for (sequence, chunk), logits in zip(batch, results, strict=True):
            if sequence in self._state_of:
                self._update(sequence, chunk, logits)
        if draft_model:
            draft_model.learn()
        self._refuse_starved()
        if self._starved_since and not batch:
            time.sleep(0.05)

    def _refuse_starved(self) -> None:
        now, budget = time.monotonic(), self._kv_cache.budget
        self._starved_since = {each: self._starved_since.get(each, now) for each in self._scheduler.starved}
        for sequence, since in self._starved_since.items():
            if now - since > _STARVED_SECONDS and sequence in self._state_of:
                length = len(sequence.token_ids)
                needs = f"{length} tokens need {self._kv_cache.bytes_for(length) >> 20} MiB of KV cache"
                has = f"the machine has {max(0, budget.running, budget.alone) >> 20} MiB to spare"
                self._deliver(self._state_of[sequence], [unavailable(f"{needs}, and {has}.").event])

    def _update(self, sequence: Sequence, chunk: Chunk, logits: LogitsRows) -> None:
        state = self._state_of[sequence]
        try:
            events = state.update(sequence, chunk, logits)
        except Exception as error:
            events = [logged_failure(error)]
        if sequence not in state.unfinished:
            self._release(sequence)
        self._deliver(state, events)

    def _drop(self, state: RequestState) -> None:
        for sequence in state.unfinished.keys() & self._state_of.keys():
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self._state_of[sequence]
        self._scheduler.remove(sequence)
