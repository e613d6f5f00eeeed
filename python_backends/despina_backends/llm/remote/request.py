"""One request on the upstream: a stream for each of its choices, and the events that they give."""

import asyncio
from dataclasses import replace

from msgspec import structs

from despina_backends.core.engine import Job
from despina_backends.llm.grammar.matcher import RequestGrammar
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.remote.choice import RemoteChoice, scored_token
from despina_backends.llm.remote.fields import Grammars, stream_request
from despina_backends.llm.remote.slots import Slots
from despina_backends.llm.request_state import RequestStats
from despina_backends.llm.sampler import TokenBans
from despina_backends.llm.structured_output import StructuredOutput
from despina_backends.llm.task import Task
from despina_backends.llm.upstream import Body, Chunk, RefusalError, Stream, Upstream, UpstreamError
from despina_wire.errors import RequestError
from despina_wire.events import Event, Scored, Token

_REFUSAL_SECONDS = 2
"""`Accepted` waits this long for a first token, since until it is sent a refusal can still be an HTTP status."""


class RemoteRequest:
    def __init__(self, task: Task, model: TextModel, context_length: int, common: Body, job: Job) -> None:
        """`common` has the fields that all its requests to the upstream share."""
        self._task = structs.replace(task, sampling=model.with_defaults(task.sampling))
        self._model = replace(model, eos_ids=model.eos_ids.union(task.end_ids))
        self._context_length = context_length
        self._common = common
        self._job = job
        self._bans = TokenBans.of(task.sampling, model)
        self._stats = RequestStats(task)
        self._is_accepted = False
        self.grammar: RequestGrammar | None = None
        self.upstream_grammars = Grammars()
        """These two are set before `run`, if the reply has a grammar."""

    async def run(self, upstream: Upstream, slots: Slots) -> None:
        """Ends the job with `Done`, or raises."""
        timer = asyncio.get_running_loop().call_later(_REFUSAL_SECONDS, self._emit, [])
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt_index in range(len(self._task.prompts)):
                    tasks.create_task(self._run_prompt(prompt_index, upstream, slots, tasks))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            timer.cancel()
        self._emit([self._stats.done()])

    async def _run_prompt(self, prompt_index: int, upstream: Upstream, slots: Slots, tasks: asyncio.TaskGroup) -> None:
        sampling = self._task.sampling
        if sampling.prompt_logprobs is not None:
            async with slots.hold(sampling.owner, sampling.priority):
                self._stats.start()
                self._emit([await self._score_prompt(prompt_index, upstream)])
        for index in range(prompt_index * sampling.n, (prompt_index + 1) * sampling.n):
            tasks.create_task(self._run_choice(index, upstream, slots))

    async def _score_prompt(self, prompt_index: int, upstream: Upstream) -> Scored:
        """vLLM does not stream these."""
        prompt, vocabulary = self._task.prompts[prompt_index], self._model.vocabulary
        num_top, token_ids = self._task.sampling.prompt_logprobs or 0, prompt.token_ids
        body = self._common | {"prompt": token_ids, "echo": True, "max_tokens": 0, "prompt_logprobs": num_top}
        try:
            answer = await upstream.ask("/v1/completions", body, Chunk)
        except RequestError as error:
            raise self._blamed(error, "prompt_logprobs") from None
        tokens = [Token(token_ids[0], vocabulary.bytes_of(token_ids[0]))]
        for position, entries in enumerate(answer.choices[0].prompt_logprobs or ()):
            if position and entries:
                logprobs = {token_id: entry.logprob for token_id, entry in entries.items()}
                offset = prompt.offsets[position] if prompt.offsets else 0
                tokens.append(scored_token(token_ids[position], logprobs, num_top, offset, vocabulary))
                tokens[-1].rank = entries[token_ids[position]].rank
        if len(tokens) != len(token_ids):
            raise UpstreamError("gave no prompt_logprobs")
        return Scored(prompt_index, tokens)

    async def _run_choice(self, index: int, upstream: Upstream, slots: Slots) -> None:
        task, model, usage = self._task, self._model, self._stats.usage
        async with slots.hold(task.sampling.owner, task.sampling.priority):
            self._stats.start()
            room = self._context_length - len(task.prompts[index // task.sampling.n].token_ids)
            form = task.reply_format
            structured = StructuredOutput(form, model.vocabulary, self.grammar) if form else None
            choice = RemoteChoice(index, task, model, room, structured, self._bans)
            choice.begin()
            while not choice.is_finished:
                if len(choice.dictated_ids) == 1 and task.sampling.logprobs is None:
                    choice.push(choice.dictated_ids[0])
                else:
                    await self._read_stream(choice, upstream)
            self._send(choice)
        usage.completion_tokens += len(choice.token_ids)
        usage.reasoning_tokens += structured.num_reasoning_tokens if structured else 0

    async def _read_stream(self, choice: RemoteChoice, upstream: Upstream) -> None:
        """Returns when the choice is finished, or needs another stream."""
        # As with a local model, a prompt's cached tokens count once.
        counts_cache = not choice.token_ids and choice.index % self._task.sampling.n == 0
        path, body = stream_request(self._task, choice, self.upstream_grammars, self._model.vocabulary)
        try:
            async with upstream.stream(path, self._common | body) as chunks:
                has_ended = await self._follow(choice, chunks)
                # After a complete grammar only an end token can come.
                if has_ended or (choice.structured and choice.structured.is_complete):
                    num_cached = await chunks.read_cached_tokens()
                    self._stats.usage.cached_tokens += num_cached if counts_cache else 0
        except RequestError as error:
            raise self._blamed(error) from None

    async def _follow(self, choice: RemoteChoice, chunks: Stream) -> bool:
        """Read for as long as the choice wants. Returns whether the upstream has ended there too."""
        while True:
            for output in await chunks.read():
                if not choice.read(output):
                    self._send(choice)
                    return output.finish_reason is not None
            self._send(choice)

    def _send(self, choice: RemoteChoice) -> None:
        if choice.token_ids or choice.is_finished:
            self._stats.first_token()
            self._emit([*choice.take_deltas()])

    def _emit(self, events: list[Event]) -> None:
        if not self._is_accepted:
            self._is_accepted, events = True, [self._stats.accepted(), *events]
        if events:
            self._job.emit(events)

    def _blamed(self, error: RequestError, default: str | None = None) -> RequestError:
        """A refusal by the upstream, with the field as our client called it."""
        if not isinstance(error, RefusalError):
            return error
        task, param = self._task, error.event.param or default
        if self.grammar and (param or "structured_outputs").startswith("structured_outputs"):
            param = self.grammar.param
        param = {
            "prompt": task.prompt_field,
            "messages": task.prompt_field,
            "max_tokens": task.sampling.names.max_tokens,
        }.get(param or "", param)
        return RequestError(f"The model's engine refuses {repr(param) if param else 'the request'}: {error}", param)
