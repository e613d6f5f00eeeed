"""Continuous batching of one decoder's sequences over a paged KV cache. A step schedules, runs and updates."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from despina_backends.core.engine import QueueStats, RequestT, StateT, StepEngine
from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.draft_model import DraftModel
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.lora import AdapterHost
from despina_backends.llm.options import STEP_TOKENS, EngineOptions
from despina_backends.llm.runners.base import Interruptible, LogitsRows, Runner
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.scheduler import Scheduler, Sequence
from despina_backends.llm.speculative import PassCost
from despina_wire.errors import NO_KV_CACHE_CODE, logged_failure
from despina_wire.events import Failed

_STARVED_SECONDS = 10
"""How long a sequence waits for other models to give up memory, when there is none even for it alone."""

Result = tuple[Sequence, Chunk, LogitsRows]


@dataclass(frozen=True)
class EngineSetup:
    """What loading found out about the runner and the machine."""

    pass_cost: PassCost
    budget: Callable[[int, int], KVBudget]
    """The KV cache's just now, given the bytes that it has, and those that its sequences need."""
    context_length: int
    draft_model: DraftModel | None = None
    adapter_host: AdapterHost | None = None
    """If the runner can take adapters while it runs."""


class DecoderEngine(StepEngine[RequestT, StateT]):
    """A subclass adds its requests' sequences, and says what goes into a chunk and what becomes of its logits."""

    tick_seconds = 0.25
    can_repeat_chunks = False
    """Whether a chunk that was prepared and broken off may be prepared again."""

    def __init__(
        self, runner: Runner, options: EngineOptions, setup: EngineSetup, last_stores: Iterable[PageStore] = ()
    ) -> None:
        """Call this last, since it starts the loop. `last_stores` are further groups of the KV cache."""
        self._runner = runner
        self._setup = setup
        self._step_tokens = step_tokens = options.step_tokens or STEP_TOKENS
        stores = [*runner.stores, *(setup.draft_model.stores if setup.draft_model else ()), *last_stores]
        self._kv_cache = KVCache(stores, setup.budget(0, 0), step_tokens)
        self._scheduler = Scheduler(
            self._kv_cache, runner.num_slots, step_tokens, setup.pass_cost, options.global_priority
        )
        # A recurrent state is changed in place, and a draft model has moved on before the pass.
        can_rewind = self.can_repeat_chunks and not (setup.draft_model or any(store.is_recurrent for store in stores))
        self._interruptible = runner if can_rewind and isinstance(runner, Interruptible) else None
        self._starved_since: dict[Sequence, float] = {}
        self._state_of: dict[Sequence, StateT] = {}
        super().__init__(options.num_sequences + options.max_queued)

    def stats(self) -> QueueStats:
        return QueueStats(len(self._scheduler.running), self._scheduler.num_queued)

    @abstractmethod
    def _prepare(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """The scheduled chunk as the runner needs it."""

    @abstractmethod
    def _update(self, results: list[Result]) -> None:
        """Advance each sequence, unless an earlier one of the batch has ended its request. It must not raise."""

    def _add(self, sequence: Sequence, state: StateT) -> None:
        self._state_of[sequence] = state
        self._scheduler.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self._state_of[sequence]
        self._scheduler.remove(sequence)

    def _is_idle(self) -> bool:
        return self._scheduler.is_idle

    def _has_live_work(self) -> bool:
        return self._scheduler.has_live_work

    def _interrupt_batches(self) -> None:
        if self._interruptible:
            self._interruptible.interrupt()

    def _tick(self) -> None:
        with suppress(OSError):  # With no file descriptor to spare, say, the last budget stands.
            self._kv_cache.resize(self._setup.budget(self._kv_cache.used_bytes, self._scheduler.num_needed_bytes))

    def _step(self) -> None:
        draft_model = self._setup.draft_model
        try:
            batch = self._scheduler.schedule(None if self._interruptible else self._batch_step_size(self._step_tokens))
            if draft_model:
                batch = draft_model.extend(batch, self._scheduler, self._step_tokens)
            chunks = [self._prepare(sequence, chunk) for sequence, chunk in batch]
            if self._interruptible and batch and batch[0][0].is_batch:
                logits = self._interruptible.run_until_interrupted(chunks, spares_core=self._expects_live_work())
            else:
                logits = self._runner.run(chunks)
        except Exception as error:
            failed = logged_failure(error)
            # With none running, admission failed. It would fail again in every step, as it does on a lost GPU.
            for state in {self._state_of[sequence] for sequence in self._scheduler.running or self._state_of}:
                self._deliver(state, [failed])
            return
        if logits is None:
            for sequence, _ in batch:
                sequence.advance(sequence.num_computed_tokens)
            return
        self._update(list(zip((sequence for sequence, _ in batch), chunks, logits, strict=True)))
        if draft_model:
            draft_model.learn()
        self._refuse_starved()
        if self._starved_since and not batch:
            self._wait_for_command(0.05)

    def _refuse_starved(self) -> None:
        now, budget = time.monotonic(), self._kv_cache.budget
        self._starved_since = {each: self._starved_since.get(each, now) for each in self._scheduler.starved}
        for sequence, since in self._starved_since.items():
            if now - since > _STARVED_SECONDS and sequence in self._state_of:
                length = len(sequence.token_ids)
                needs = f"{length} tokens need {self._kv_cache.bytes_for(length) >> 20} MiB of KV cache"
                has = f"the machine has {max(0, budget.running, budget.alone) >> 20} MiB to spare"
                self._deliver(self._state_of[sequence], [Failed(503, f"{needs}, and {has}.", code=NO_KV_CACHE_CODE)])
