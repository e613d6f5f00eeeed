"""The engine of an encoder-decoder model, such as T5 or NLLB, whose requests take turns a pass at a time."""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import partial

import numpy as np

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.engine import Job, StepEngine
from despina_backends.core.fairness import FairClock, Flow, flow_of
from despina_backends.llm.choice import Choice
from despina_backends.llm.memory import most_kv_bytes
from despina_backends.llm.models.config import TextModel, choose_context_length, sampling_defaults
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.request_state import RequestStats
from despina_backends.llm.runners.base import Logits
from despina_backends.llm.sampler import TokenBans
from despina_backends.runtime.placement import place
from despina_backends.seq2seq.input_processor import LanguageTokenizer
from despina_backends.seq2seq.runner import Runner
from despina_backends.seq2seq.search import BeamSearch, Row, SampledSearch, Search
from despina_backends.seq2seq.task import Seq2SeqModel, Seq2SeqTask, check_seq2seq_task
from despina_wire.base import RunsOn
from despina_wire.errors import RequestError, SetupError, logged_failure
from despina_wire.events import Described, Event, Prompt
from despina_wire.owners import is_batch


class _Seq2SeqState:
    """One request: its prompts in turn, each encoded and then decoded by sampling or by beam search."""

    def __init__(self, task: Seq2SeqTask, model: Seq2SeqModel, runner: Runner, options: EngineOptions) -> None:
        check_seq2seq_task(task, model)
        self._task = task
        self._model = model
        self._runner = runner
        self._sampling = sampling = model.text.with_defaults(task.sampling)
        self._bans = TokenBans.of(sampling, model.text)
        wanted = model.context_length if sampling.max_tokens is None else sampling.max_tokens
        self._max_tokens = min(wanted, model.context_length)
        self.num_rows = task.num_beams if task.num_beams > 1 else min(sampling.n, options.num_sequences)
        self.num_tokens = self.num_rows * (max(len(prompt.token_ids) for prompt in task.prompts) + self._max_tokens)
        """The most that its cache can come to hold."""
        self.priority = sampling.priority
        self.flow = flow_of(sampling.owner, sampling.priority, options.global_priority)
        self.stats = RequestStats(task)

    def steps(self) -> Iterator[list[Event]]:
        """Each item costs at most one pass of the encoder or the decoder. The last holds `Done`."""
        self.stats.start()
        for number, prompt in enumerate(self._task.prompts):
            for search in self._searches(number * self._sampling.n):
                yield from self._decode(prompt, search)
                self.stats.usage.completion_tokens += search.num_generated
        yield [self.stats.done()]

    def _searches(self, first_index: int) -> Iterator[Search]:
        if self._task.num_beams > 1 and self._max_tokens:
            yield BeamSearch(first_index, self._task, self._model, self._max_tokens, self._bans)
            return
        indices = range(first_index, first_index + self._sampling.n)
        for start in range(0, len(indices), self.num_rows):
            yield SampledSearch([self._choice(index) for index in indices[start : start + self.num_rows]])

    def _choice(self, index: int) -> Choice:
        model = self._model
        return Choice(index, self._sampling, model.text, [model.start_id], self._max_tokens, True, bans=self._bans)

    def _decode(self, prompt: Prompt, search: Search) -> Iterator[list[Event]]:
        decoder = self._runner.encode(prompt.token_ids)
        yield []
        rows, forced_id = [Row(0, self._model.start_id)], self._model.first_token_of(self._task)
        while rows:
            logits = decoder.step(rows)
            self.stats.first_token()
            rows, deltas = search.step(logits if forced_id is None else _forced_logits(forced_id, logits))
            forced_id = None
            yield [*deltas]


class Seq2SeqEngine(StepEngine[Seq2SeqTask, _Seq2SeqState]):
    """Requests that fit the cache run together and take turns, a pass each. The others wait."""

    request_type = Seq2SeqTask

    def __init__(self, runner: Runner, model: Seq2SeqModel, options: EngineOptions, runs_on: RunsOn) -> None:
        self._runs_on = runs_on
        self._runner = runner
        self._model = model
        # Its cache is not paged, and cannot shrink when others need the memory, so by default it leaves them half.
        self._budget_tokens = most_kv_bytes(options) // (1 if options.kv_cache_mb else 2) // runner.bytes_per_token
        self._options = options
        self._clock = FairClock()
        self._waiting: list[_Seq2SeqState] = []
        self._running: OrderedDict[_Seq2SeqState, Iterator[list[Event]]] = OrderedDict()
        super().__init__(options.num_sequences + options.max_queued)

    def describe(self) -> Described:
        return Described.of(self._model.context_length, self._runs_on)

    def submit(self, task: Seq2SeqTask, job: Job) -> None:
        state = _Seq2SeqState(task, self._model, self._runner, self._options)
        if state.num_tokens > self._budget_tokens:
            message = f"This request may need {state.num_tokens} tokens of cache, and there are {self._budget_tokens}"
            raise RequestError(f"{message}; lower 'max_tokens', 'num_beams' or 'n'.", "max_tokens")
        self._admit(job, task.sampling.owner)
        job.emit([state.stats.accepted()])
        self._attach(state, job)
        self._soon(state, partial(insort, self._waiting, state, key=lambda waiting: waiting.priority))

    def _is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def _start_waiting(self) -> None:
        """The flow with the fewest rows goes first. Its first request needs only memory, however many rows it has.

        Nothing is preempted here, so a batch's rows count against no live request, and it leaves them half the memory.
        """
        while self._waiting:
            rows: Counter[Flow] = Counter()
            for state in self._running:
                rows[state.flow] += state.num_rows
            state = min(self._waiting, key=lambda each: (each.flow[0], rows[each.flow]))
            is_live = not is_batch(state.flow[1])
            num_rows = sum(count for (_, owner), count in rows.items() if not (is_live and is_batch(owner)))
            has_rows = not rows[state.flow] or num_rows + state.num_rows <= self._options.num_sequences
            budget = self._budget_tokens if is_live or not self._running else self._budget_tokens // 2
            if not has_rows or sum(each.num_tokens for each in (*self._running, state)) > budget:
                return
            self._waiting.remove(state)
            self._running[state] = state.steps()

    def _step(self) -> None:
        self._start_waiting()
        self._mark_running(self._running)
        flow = self._clock.choose([state.flow for state in self._running])
        state = next(state for state in self._running if state.flow == flow)
        self._clock.charge(flow, state.num_rows)
        self._running.move_to_end(state)
        try:
            events = next(self._running[state])
        except Exception as error:
            events = [logged_failure(error)]
        self._deliver(state, events)

    def _drop(self, state: _Seq2SeqState) -> None:
        if self._running.pop(state, None) is None and state in self._waiting:
            self._waiting.remove(state)


def _forced_logits(token_id: int, logits: Logits) -> Logits:
    certain = np.full_like(logits, -np.inf)
    certain[:, token_id] = 0
    return certain


def load_seq2seq_engine(checkpoint: Checkpoint, options: EngineOptions) -> Seq2SeqEngine:
    if options.cpu_precision not in (None, "fp32"):
        raise SetupError("An encoder-decoder model runs on torch, which offers only fp32; leave out --precision.")
    if options.lora:
        raise SetupError("An encoder-decoder model takes no adapters; leave out --lora.")
    context_length = choose_context_length(options.context_length, checkpoint.context_length())
    placement = place(options)
    if placement.is_accelerated:
        placement.pass_over("an encoder-decoder model runs only on the CPU, in fp32")
    generation = checkpoint.read("config.json") | checkpoint.read("generation_config.json")
    start_id, eos = generation.get("decoder_start_token_id"), generation.get("eos_token_id")
    if start_id is None or eos is None:
        raise SetupError(f"Cannot serve {checkpoint.folder}: it must name a decoder_start_token_id and eos_token_id.")
    eos_ids = frozenset(eos if isinstance(eos, list) else [eos])
    vocabulary = LanguageTokenizer(checkpoint).vocabulary
    defaults = sampling_defaults(generation, samples_by_default=False)
    runner = Runner(checkpoint, placement.threads)
    text = TextModel(vocabulary, eos_ids, defaults, runner.vocab_size)
    model = Seq2SeqModel(text, context_length, start_id, generation.get("forced_bos_token_id"))
    return Seq2SeqEngine(runner, model, options, placement.report("generate", "torch", "fp32", "cpu"))
