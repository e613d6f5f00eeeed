"""The engine whose tokens come from an upstream. One thread reads all the streams, and watches its health."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import uvloop

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.engine import Engine, Job, QueueStats
from despina_backends.core.fairness import FairExecutor
from despina_backends.llm.grammar.limits import run_on_deep_stack
from despina_backends.llm.grammar.writer import write_portable_grammar
from despina_backends.llm.lora import find_adapter
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.parsers.reply_format import ReplyFormat, answer_state
from despina_backends.llm.remote.fields import Grammars, common_fields, refuse_unsupported
from despina_backends.llm.remote.request import RemoteRequest
from despina_backends.llm.remote.slots import Slots
from despina_backends.llm.structured_output import GrammarCompiler, constraining_format
from despina_backends.llm.task import Task, check_task
from despina_backends.llm.upstream import CHECK_SECONDS, SilenceError, Upstream, UpstreamError, verify
from despina_wire.base import Failed, RunsOn
from despina_wire.errors import RequestError, SetupError, logged_failure
from despina_wire.events import Described
from despina_wire.logs import log

_Result = TypeVar("_Result")

_MAX_SEQUENCES = 1024
"""The most that vLLM batches by default."""


class RemoteEngine(Engine[Task]):
    request_type = Task

    def __init__(self, options: EngineOptions) -> None:
        self._max_sequences = options.max_sequences or _MAX_SEQUENCES
        super().__init__(self._max_sequences + options.max_queued)
        self._options = options
        checkpoint = find_checkpoint(options.checkpoint, with_weights=False)
        model = TextModel.read(checkpoint)
        self._model = model = replace(model, vocab_size=checkpoint.text_config().get("vocab_size", model.vocab_size))
        self._grammars = GrammarCompiler(model.vocabulary, model.eos_ids, model.vocab_size)
        self._compilers = self._add_pool(FairExecutor(2, "grammar", num_spare=1))
        self._slots = Slots(self._max_sequences, options.global_priority)
        self._outage: RequestError | None = None
        self._is_suspect = asyncio.Event()
        """A request has failed, so the next check comes at once, and looks further."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()
        try:
            self._wait_for(self._connect())
        except UpstreamError as error:
            self.close()
            raise SetupError(error.explained(options.engine_url)) from None

    def describe(self) -> Described:
        runs_on = RunsOn("generate", "vllm", "remote", "remote")
        described = Described(self._context_length, runs_on.runner, runs_on.precision, runs_on=[runs_on])
        described.adapters, described.max_sequences = self._served.adapters, self._max_sequences
        return described

    def submit(self, task: Task, job: Job) -> None:
        check_task(task, self._model.vocab_size, self._context_length)
        refuse_unsupported(task, self._model)
        constrained, name = constraining_format(task), self._served.name
        if lora := task.sampling.lora:
            name = find_adapter({each: each for each in self._served.adapters}, [lora.name, *lora.other_names])
        if outage := self._outage:
            raise RequestError.from_event(outage.event)
        common = common_fields(task.sampling, name, self._options.global_priority)
        request = RemoteRequest(task, self._model, self._context_length, common, job)
        self._admit(job, task.sampling.owner)
        self._loop.call_soon_threadsafe(self._start, request, constrained, job)

    def stats(self) -> QueueStats:
        return QueueStats(self._slots.num_running, self._slots.num_waiting)

    def outage(self) -> str:
        return str(self._outage or "")

    def close(self) -> None:
        super().close()
        self._wait_for(self._disconnect())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait_for(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _connect(self) -> None:
        options = self._options
        self._upstream = Upstream(options.engine_url)
        self._served = await verify(self._upstream, options.engine_model, self._model, options.context_length)
        self._context_length = options.context_length or self._served.context_length
        self._spawn(self._watch())

    async def _disconnect(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._upstream.close()

    def _start(self, request: RemoteRequest, constrained: ReplyFormat | None, job: Job) -> None:
        task = self._spawn(self._serve(request, constrained, job))

        def stop(reason: Failed) -> None:
            task.cancel()
            job.emit([reason])

        def stop_soon(reason: Failed) -> None:
            self._loop.call_soon_threadsafe(stop, reason)

        job.on_cancel(stop_soon)

    async def _serve(self, request: RemoteRequest, constrained: ReplyFormat | None, job: Job) -> None:
        try:
            if constrained:
                compiling = self._compilers.submit(job.owner, partial(self._compile, request, constrained))
                await asyncio.wrap_future(compiling)
            await request.run(self._upstream, self._slots)
        except Exception as error:
            if isinstance(error, UpstreamError):
                self._is_suspect.set()
                if not self._outage:
                    log.warning("A request failed. %s", error.explained(self._options.engine_url))
            job.emit([logged_failure(error)])

    def _compile(self, request: RemoteRequest, reply_format: ReplyFormat) -> None:
        """The grammar is followed on both sides: there to mask the logits, and here to check each token."""
        request.grammar = grammar = self._grammars.compile(reply_format)
        model, first = self._model, grammar.first_state
        write = partial(write_portable_grammar, added_ids=model.vocabulary.added_ids, eos_ids=model.eos_ids)
        thinking = reply_format.thinking
        answer = answer_state(first, thinking) if thinking and thinking.budget is not None else None
        request.upstream_grammars = run_on_deep_stack(lambda: Grammars(write(first), write(answer) if answer else ""))

    async def _watch(self) -> None:
        url = self._options.engine_url
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_suspect.wait(), CHECK_SECONDS)
            try:
                await self._check()
            except UpstreamError as fault:
                if str(fault) != self.outage():
                    log.warning("%s", fault.explained(url))
                self._outage = fault
                for job in self._open_jobs.copy() if isinstance(fault, SilenceError) else ():
                    job.cancel(fault.event)
            else:
                if self._outage:
                    log.info("The engine at %s serves again.", url)
                self._outage = None

    async def _check(self) -> None:
        """What returns after an outage may be another model, so it is verified as at the start."""
        was_suspect, name = self._is_suspect.is_set(), self._served.name
        self._is_suspect.clear()
        if self._outage:
            found = await verify(self._upstream, name, self._model, self._context_length)
        else:
            await self._upstream.check_health()
            found = await self._upstream.find_model(name) if was_suspect else self._served
        if found.name != name:
            raise UpstreamError("now serves another model", found.name)
