"""One request inside the engine: its sequences, what each makes of its logits, and the events that they give."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from despina_backends.llm.choice import Choice
from despina_backends.llm.grammar.matcher import RequestGrammar
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.multimodal import MultimodalPrompt
from despina_backends.llm.reply_history import HistoryProposer, ReplyHistory
from despina_backends.llm.runners.base import LogitsRows, on_host
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.sampler import TokenBans, token_logprobs
from despina_backends.llm.scheduler import Sequence
from despina_backends.llm.speculative import Draft, NgramProposer, Prediction, PredictionProposer, Proposer, best_draft
from despina_backends.llm.structured_output import StructuredOutput
from despina_backends.llm.task import Task
from despina_wire.events import Accepted, Delta, Done, Event, Prompt, Scored, StageReport, Token, Usage
from despina_wire.owners import BATCH_PREFIX, is_batch

_FORCED_PROBABILITY = 0.9
"""The model may still spell the text that a grammar forces with other tokens."""


@dataclass(frozen=True)
class RequestLimits:
    context_length: int
    draft_tokens: int
    samples_on_device: bool = False
    embedding_width: int = 0


class RequestStats:
    """A request's counts and times, and the events that open and close its stream."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.usage = Usage(sum(len(prompt.token_ids) for prompt in task.prompts), 0, 0, 0.0, 0.0, 0.0)
        self.usage.prompt_audio_tokens = sum(tile.num_tokens for tile in task.tiles if tile.is_sound)
        self._arrived_at = time.perf_counter()
        self._started_at = self._first_token_at = 0.0

    def accepted(self) -> Accepted:
        """Token ids are sent back only on request."""
        keep = self._task.sampling.return_token_ids
        return Accepted(
            [
                Prompt(each.token_ids if keep else [], each.num_characters, each.echo, num_tokens=len(each.token_ids))
                for each in self._task.prompts
            ]
        )

    def start(self) -> None:
        """Only the first call counts, as with `first_token`."""
        self._started_at = self._started_at or time.perf_counter()

    def first_token(self) -> None:
        self._first_token_at = self._first_token_at or time.perf_counter()

    def done(self) -> Done:
        now, usage = time.perf_counter(), self.usage
        cached_sounds = (tile for tile in self._task.tiles if tile.is_sound and tile.start < usage.cached_tokens)
        usage.cached_audio_tokens = sum(min(tile.stop, usage.cached_tokens) - tile.start for tile in cached_sounds)
        usage.queue_wait_ms = (self._started_at - self._arrived_at) * 1000
        usage.prompt_ms = (self._first_token_at - self._started_at) * 1000
        usage.predicted_ms = (now - self._first_token_at) * 1000
        elapsed_ms = (now - self._arrived_at) * 1000
        report = StageReport("generate", elapsed_ms, usage.prompt_tokens, "tokens", usage.completion_tokens, "tokens")
        return Done(usage, [*self._task.stages, report])


@dataclass(frozen=True, slots=True)
class _Decoding:
    """What a sequence has from its first sampled token on."""

    choice: Choice
    proposers: list[Proposer]
    prediction: PredictionProposer | None
    """It is among the proposers too."""


class RequestState:
    """The engine passes each scheduled chunk through `prepare_chunk`, runs it, and gives its logits to `update`."""

    def __init__(
        self, task: Task, model: TextModel, limits: RequestLimits, adapter: LoraRequest | None, history: ReplyHistory
    ) -> None:
        self._history = history
        self._task = task
        self._model = replace(model, eos_ids=model.eos_ids.union(task.end_ids)) if task.end_ids else model
        self._limits = limits
        self.adapter = adapter
        self.grammar: RequestGrammar | None = None
        """Set before the first step, if the reply has a grammar."""
        self._sampling = model.with_defaults(task.sampling)
        self._bans = TokenBans.of(task.sampling, model)
        self._prediction = Prediction(task.prediction) if task.prediction else None
        self._multimodal = (
            MultimodalPrompt(task.prompts[0].token_ids, task.tiles, limits.embedding_width) if task.tiles else None
        )
        self.unfinished = {self._new_sequence(index): index for index in range(len(task.prompts) * task.sampling.n)}
        """Each sequence that has work left, with its choice's index."""
        self._decodings: dict[Sequence, _Decoding] = {}
        # The next three are by the index of the prompt.
        self._num_cached_tokens: dict[int, int] = {}
        self._prompt_logprobs: dict[int, list[Token]] = {}
        # A prompt's other choices may hit the prefix cache and get ahead of its logprobs, which must be sent first.
        scored = () if task.sampling.prompt_logprobs is None else range(len(task.prompts))
        self._held: dict[int, list[Event]] = {prompt_index: [] for prompt_index in scored}
        self.stats = RequestStats(task)

    def prepare_chunk(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Note that this chunk is about to run, and return it as the runner needs it."""
        self.stats.start()
        self._num_cached_tokens.setdefault(self.unfinished[sequence] // self._sampling.n, chunk.start)
        chunk = self._multimodal.fill(chunk) if self._multimodal else chunk
        if self._model.rope:
            chunk = replace(chunk, rope_length=self._rope_length(self.unfinished[sequence], len(sequence.token_ids)))
        # Each of its rows of logits must be for a new token, and none for a prompt's logprobs.
        if self._limits.samples_on_device and chunk.num_logits == chunk.stop - len(sequence.token_ids) + 1 > 0:
            return replace(chunk, sampling=self._decoding(sequence).choice.sampler.metadata(chunk.num_logits))
        return chunk

    def update(self, sequence: Sequence, chunk: Chunk, logits: LogitsRows) -> list[Event]:
        """Use a chunk's logits: advance its sequence, and append the tokens that they give."""
        events = self._advance(sequence, chunk, logits)
        if self.unfinished:
            return events
        self.stats.usage.cached_tokens = sum(self._num_cached_tokens.values())
        return [*events, self.stats.done()]

    def _advance(self, sequence: Sequence, chunk: Chunk, logits: LogitsRows) -> list[Event]:
        index = self.unfinished[sequence]
        prompt_index = index // self._sampling.n
        events = self._score_prompt(prompt_index, chunk, logits) if self._scores_prompt(index) else []
        draft_ids = chunk.token_ids[len(sequence.token_ids) - chunk.start :]
        sequence.advance(chunk.stop - len(draft_ids))
        if not sequence.num_pending_tokens:
            self.stats.first_token()
            self._held.get(prompt_index, events).extend(
                self._decode(sequence, logits[-1 - len(draft_ids) :], draft_ids)
            )
        return events

    def _decode(self, sequence: Sequence, logits: LogitsRows, draft_ids: list[int]) -> Iterator[Delta]:
        """Sample as if there were no draft. An accepted draft token only means that the next logits are here too."""
        decoding, usage = self._decoding(sequence), self.stats.usage
        choice = decoding.choice
        usage.drafted_tokens += len(draft_ids)
        for row, draft_id in zip(logits, [*draft_ids, None], strict=True):
            delta = choice.step(row)
            self._observe(sequence, choice, delta)
            if decoding.prediction:
                decoding.prediction.observe(choice.token_ids)
            if delta.text or delta.reasoning or delta.calls or delta.tokens or delta.finish_reason:
                yield delta
            if delta.finish_reason:
                self._finish(sequence)
                return
            sequence.token_ids.append(choice.token_ids[-1])
            if self._model.rope and self._restart_if_rescaled(sequence):
                return
            if choice.token_ids[-1] != draft_id:
                break
            sequence.advance(sequence.num_computed_tokens + 1)
            usage.accepted_drafts += 1
        if limit := min(self._limits.draft_tokens, choice.max_tokens - len(choice.token_ids) - 1):
            sequence.draft, sequence.max_draft_tokens = self._propose(decoding, limit), limit

    def _observe(self, sequence: Sequence, choice: Choice, delta: Delta) -> None:
        """For a subclass. The choice's newest token is not in its sequence yet."""

    def _propose(self, decoding: _Decoding, limit: int) -> Draft:
        if (structured := decoding.choice.structured) and (forced := structured.forced_tokens()):
            return [(token_id, _FORCED_PROBABILITY) for token_id in forced[:limit]]
        draft = best_draft(decoding.proposers, limit)
        # An n-gram may run on into an image, whose negative ids are no tokens.
        return list(takewhile(lambda proposed: proposed[0] >= 0, draft)) if self._multimodal else draft

    def _finish(self, sequence: Sequence) -> None:
        del self.unfinished[sequence]
        decoding, usage = self._decodings.pop(sequence), self.stats.usage
        usage.completion_tokens += len(decoding.choice.token_ids)
        if structured := decoding.choice.structured:
            usage.reasoning_tokens += structured.num_reasoning_tokens
        if prediction := decoding.prediction:
            usage.accepted_prediction_tokens += prediction.num_accepted
            usage.rejected_prediction_tokens += prediction.num_rejected

    def _prompt_ids(self, index: int) -> list[int]:
        return self._task.prompts[index // self._sampling.n].token_ids

    def _new_sequence(self, index: int) -> Sequence:
        token_ids = self._multimodal.cache_ids if self._multimodal else self._prompt_ids(index)
        logits_from = 0 if self._scores_prompt(index) else len(token_ids) - 1
        namespace, sampling = self._namespace(index, len(token_ids)), self._sampling
        sequence = Sequence(list(token_ids), logits_from, namespace, sampling.priority, self.adapter, sampling.owner)
        if self._multimodal and self._model.reads_images_whole:
            sequence.unbroken = self._multimodal.spans
        return sequence

    def _decoding(self, sequence: Sequence) -> _Decoding:
        if sequence not in self._decodings:
            prediction = PredictionProposer(self._prediction) if self._prediction else None
            proposers: list[Proposer] = [prediction] if prediction else []
            proposers.append(NgramProposer(sequence.token_ids))
            proposers.append(HistoryProposer(self._history, sequence.namespace, sequence.token_ids))
            self._decodings[sequence] = _Decoding(self._new_choice(self.unfinished[sequence]), proposers, prediction)
        return self._decodings[sequence]

    def _new_choice(self, index: int) -> Choice:
        task, model, prompt_ids = self._task, self._model, self._prompt_ids(index)
        room = self._limits.context_length - len(prompt_ids)
        structured = StructuredOutput(task.reply_format, model.vocabulary, self.grammar) if task.reply_format else None
        return Choice(
            index, self._sampling, model, prompt_ids, room, task.starts_text, structured, task.drops_space, self._bans
        )

    def _namespace(self, index: int, num_tokens: int) -> str:
        """All that cached keys and values depend on beside the tokens, and the request's salt."""
        mark = BATCH_PREFIX * is_batch(self._sampling.owner)
        return mark + repr((self._sampling.cache_salt, self.adapter, self._rope_length(index, num_tokens)))

    def _rope_length(self, index: int, num_tokens: int) -> int:
        rope = self._model.rope
        return rope.prefill_length(len(self._prompt_ids(index)), num_tokens) if rope else 0

    def _restart_if_rescaled(self, sequence: Sequence) -> bool:
        """A sequence that has grown into other rotary frequencies must be prefilled again."""
        namespace = self._namespace(self.unfinished[sequence], len(sequence.token_ids))
        if namespace == sequence.namespace:
            return False
        sequence.namespace = namespace
        sequence.advance(0)
        return True

    def _scores_prompt(self, index: int) -> bool:
        """A prompt's logprobs come from its first choice."""
        return self._sampling.prompt_logprobs is not None and index % self._sampling.n == 0

    def _score_prompt(self, prompt_index: int, chunk: Chunk, logits: LogitsRows) -> list[Event]:
        """Collect a prefill chunk's logprobs. The last chunk releases them, and the events that waited for them."""
        prompt, vocabulary = self._task.prompts[prompt_index], self._model.vocabulary
        token_ids, first, num_top = prompt.token_ids, chunk.stop - len(logits), self._sampling.prompt_logprobs or 0
        if first >= len(token_ids) or not len(logits):
            return []
        tokens = self._prompt_logprobs.setdefault(
            prompt_index, [Token(token_ids[0], vocabulary.bytes_of(token_ids[0]))]
        )
        for position, row in zip(range(first + 1, len(token_ids)), logits, strict=False):
            offset = prompt.offsets[position] if prompt.offsets else 0
            tokens.append(token_logprobs(on_host(row), token_ids[position], num_top, offset, vocabulary))
        if chunk.stop < len(token_ids):
            return []
        return [Scored(prompt_index, self._prompt_logprobs.pop(prompt_index)), *self._held.pop(prompt_index)]
