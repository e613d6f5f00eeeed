"""The LLM engine: checks a task, compiles its grammar, and turns its sequences' logits into events."""

import dataclasses
import threading
import uuid
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from despina_backends.core.engine import Job
from despina_backends.core.fairness import FairExecutor
from despina_backends.llm.batching import DecoderEngine, EngineSetup, Result
from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.lora import (
    AdapterHost,
    LoraAdapter,
    adapter_paths,
    default_adapter,
    default_adapters,
    find_adapter,
    read_adapter,
)
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.parsers.reply_format import ReplyFormat
from despina_backends.llm.reply_history import ReplyHistory
from despina_backends.llm.request_state import RequestLimits, RequestState
from despina_backends.llm.runners.base import Runner
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.scheduler import Sequence
from despina_backends.llm.structured_output import GrammarCompiler, constraining_format
from despina_backends.llm.task import Task, check_task, check_tiles
from despina_wire.base import RunsOn
from despina_wire.errors import RequestError, SetupError, logged_failure
from despina_wire.events import Described, Done, Event, Failed

_BUNDLED_EVENTS = 256

NewState = Callable[[Task, TextModel, RequestLimits, LoraRequest | None, ReplyHistory], RequestState]


class LLMEngine(DecoderEngine[Task, RequestState]):
    request_type = Task
    can_repeat_chunks = True

    def __init__(
        self,
        runner: Runner,
        model: TextModel,
        options: EngineOptions,
        setup: EngineSetup,
        runs_on: Iterable[RunsOn] = (),
        last_stores: Iterable[PageStore] = (),
    ) -> None:
        self._runs_on = list(runs_on)
        self._model = model
        self._adapter_paths = adapter_paths(options.lora)
        self._default_adapters = default_adapters(options.default_mm_loras, self._adapter_paths)
        self._adapter_keys = {name: name for name in self._adapter_paths}
        """What the runner and the prefix cache call each. New weights get a new key, and so share no prefix."""
        self._retired_keys: list[str] = []
        """Their weights stay until the requests that took them have ended."""
        self._adapters_lock = threading.Lock()
        """Held from taking a key until its request is on its way to the loop."""
        # With no prefix cache, nothing of a request outlives it.
        self._history = None if options.prefix_cache_mb == 0 else ReplyHistory()
        self._limits = RequestLimits(
            setup.context_length, options.draft_tokens, runner.samples_on_device, runner.embedding_width
        )
        self._held_events: dict[RequestState, list[Event]] = {}
        self._grammars = GrammarCompiler(model.vocabulary, model.eos_ids, runner.vocab_size)
        super().__init__(runner, options, setup, last_stores)
        self._compilers = self._add_pool(FairExecutor(2, "grammar", num_spare=1))

    def describe(self) -> Described:
        runner = self._runner
        described = Described(self._limits.context_length, runner.name, runner.precision, runs_on=list(self._runs_on))
        described.adapters, described.max_sequences = list(self._adapter_paths), runner.num_slots
        return described

    def submit(self, task: Task, job: Job) -> None:
        check_task(task, self._runner.vocab_size, self._limits.context_length)
        check_tiles(task, self._runner.embedding_width)
        constrained = constraining_format(task)
        with self._adapters_lock:
            adapter = self._adapter_for(task)
            state = self._state_type(task)(task, self._model, self._limits, adapter, self._history or ReplyHistory())
            self._admit(job, task.sampling.owner)
            self._attach(state, job)
        if constrained:
            self._compilers.submit(job.owner, partial(self._compile, state, constrained, job))
        else:
            self._soon(state, partial(self._start, state))

    def _adapter_for(self, task: Task) -> LoraRequest | None:
        if lora := task.sampling.lora:
            return self._adapter_keys[find_adapter(self._adapter_paths, [lora.name, *lora.other_names])], lora.scale
        name = default_adapter(self._default_adapters, task.modalities)
        return (self._adapter_keys[name], 1.0) if name else None

    def change_adapter(self, name: str, path: str, job: Job) -> None:
        """Add or replace it, or with no path remove it. Open requests keep the weights that they began with."""
        if not (host := self._setup.adapter_host):
            raise RequestError(f"'{self._runner.name}' takes no adapters while it runs.", status=501)

        def read() -> None:
            try:
                adapter = dataclasses.replace(read_adapter(name, path), name=uuid.uuid4().hex) if path else None
                self._inbox.put(lambda: job.emit([self._put_adapter(host, name, path, adapter)]))
            except Exception as error:
                job.emit([_adapter_failure(error)])

        self._compilers.submit("", read)

    def _put_adapter(self, host: AdapterHost, name: str, path: str, adapter: LoraAdapter | None) -> Event:
        if adapter:
            try:
                host.add_adapter(adapter)
            except Exception as error:
                failed = _adapter_failure(error)
                return replace(failed, message=failed.message.replace(adapter.name, name))
        with self._adapters_lock:
            if (old := self._adapter_keys.pop(name, None)) is not None:
                self._inbox.put(partial(self._retired_keys.append, old))  # Behind every request that has it.
                del self._adapter_paths[name]
            if adapter:
                self._adapter_keys[name], self._adapter_paths[name] = adapter.name, path
            else:
                self._default_adapters = {key: own for key, own in self._default_adapters.items() if own != name}
        return Done()

    def _tick(self) -> None:
        super()._tick()
        if self._retired_keys and (host := self._setup.adapter_host):
            for key in set(self._retired_keys) - {state.adapter[0] for state in self._jobs if state.adapter}:
                self._retired_keys.remove(key)
                host.remove_adapter(key)

    def _state_type(self, task: Task) -> NewState:
        return RequestState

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
            self._add(sequence, state)

    def _prepare(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        return self._state_of[sequence].prepare_chunk(sequence, chunk)

    def _update(self, results: list[Result]) -> None:
        for sequence, chunk, logits in results:
            if (state := self._state_of.get(sequence)) is None:
                continue
            try:
                events = state.update(sequence, chunk, logits)
            except Exception as error:
                events = [logged_failure(error)]
            if sequence not in state.unfinished:
                self._release(sequence)
            self._deliver(state, self._bundled(state, events) if sequence.is_batch else events)

    def _bundled(self, state: RequestState, events: list[Event]) -> list[Event]:
        """Nobody reads along with a batch, and a response for each token would keep Triton and the frontend busy."""
        held = self._held_events.setdefault(state, [])
        held += events
        is_due = len(held) >= _BUNDLED_EVENTS or (held and isinstance(held[-1], Done | Failed))
        return self._held_events.pop(state) if is_due else []

    def _drop(self, state: RequestState) -> None:
        self._held_events.pop(state, None)
        for sequence in state.unfinished.keys() & self._state_of.keys():
            self._release(sequence)


def _adapter_failure(error: Exception) -> Failed:
    return Failed(400, str(error)) if isinstance(error, SetupError) else logged_failure(error)
