"""The text engine as an omni model's thinker: it also gives a talker the answer's tokens, and its hidden states."""

import uuid
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.sharing import most_memory
from despina_backends.llm.batching import EngineSetup, Result
from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.choice import Choice
from despina_backends.llm.engine import LLMEngine, NewState
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.request_state import RequestState
from despina_backends.llm.runners.base import Floats, LogitsRows, Runner
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.pages import HostPageStore
from despina_backends.llm.scheduler import Sequence
from despina_backends.llm.task import Task
from despina_backends.omni.talker.families import talker_family
from despina_backends.omni.talker.messages import PromptStates, SpokenTokens, TalkerPrompt
from despina_wire.base import RunsOn
from despina_wire.errors import SetupError
from despina_wire.events import Accepted, Delta, Event
from despina_wire.packing import Blob
from despina_wire.tts import SpokenReply

_PIECE_BYTES = 4 << 20
"""Triton keeps the memory that a large tensor took."""


class HiddenStateStore(HostPageStore):
    """One more group of the KV cache, so that a cached prefix still has its hidden states."""

    def __init__(self, width: int) -> None:
        super().__init__(BLOCK_TOKENS * width * 4, 0, most_memory())
        self.width = width
        self._rows = self.pages.view(np.float32)[:, : BLOCK_TOKENS * width].reshape(-1, BLOCK_TOKENS, width)

    def write(self, chunk: Chunk) -> None:
        self._rows[self._places(chunk, range(chunk.start, chunk.stop))] = chunk.hidden_states

    def read(self, chunk: Chunk, positions: Iterable[int]) -> Floats:
        """Of any computed positions of the chunk's sequence."""
        rows: Floats = self._rows[self._places(chunk, positions)]
        return rows

    def _places(self, chunk: Chunk, positions: Iterable[int]) -> tuple[Any, Any]:
        blocks, offsets = np.divmod(np.fromiter(positions, np.int64), BLOCK_TOKENS)
        return [chunk.pages[-1][block] for block in blocks], offsets


class AnswerTokens:
    """Finds the tokens that make up a choice's answer: not its reasoning, calls, markers or stop string.

    Text is released some tokens late while it may become one of those, so it is matched with the tokens' bytes.
    """

    def __init__(self) -> None:
        self._held = b""
        self._spans: list[tuple[int, int, int]] = []
        """The position of each token that may yet be spoken, and where its bytes start and stop in `_held`."""

    def add(self, position: int, data: bytes) -> None:
        self._spans.append((position, len(self._held), len(self._held) + len(data)))
        self._held += data

    def release(self, delta: Delta) -> list[int]:
        """The positions of the tokens that have a part in this delta's text."""
        text = delta.text.encode()
        if not (text or delta.reasoning or delta.calls):
            return []
        if not text:
            first = last = len(self._held)
        elif (first := 0 if self._held.startswith(text) else self._held.rfind(text)) >= 0:
            last = first + len(text)
        else:  # Bytes that are no UTF-8 were replaced.
            first, last = 0, len(self._held)
        spoken = [position for position, start, stop in self._spans if start < last and stop > first]
        self._spans = [(position, start - last, stop - last) for position, start, stop in self._spans if start >= last]
        self._held = self._held[last:]
        return spoken


@dataclass
class _Speech:
    """Of one choice."""

    choice: int
    answer: AnswerTokens = field(default_factory=AnswerTokens)
    unsent: list[int] = field(default_factory=list)
    """Positions. A token has its hidden state only after the pass that takes it as input."""
    is_over: bool = False


class SpokenRequestState(RequestState):
    def __init__(self, store: HiddenStateStore, reads_every_state: bool, task: Task, *others: Any) -> None:
        super().__init__(task, *others)
        assert task.speech is not None
        self.lead = SpokenReply(uuid.uuid4().hex, task.speech, task.sampling.owner)
        self.is_accepted = False
        self.carries: list[PromptStates] = []
        """To be sent before the events of the same step."""
        self._store, self._reads_every_state = store, reads_every_state
        self._speeches = {sequence: _Speech(choice) for sequence, choice in self.unfinished.items()}
        self._has_sent_prompt = False

    def talker_prompt(self) -> TalkerPrompt:
        task, sampling = self._task, self._task.sampling
        tiles = [structs.replace(tile, embeddings=None) for tile in task.tiles]
        return TalkerPrompt(task.prompts[0].token_ids, tiles, sampling.cache_salt, sampling.seed, sampling.priority)

    def _advance(self, sequence: Sequence, chunk: Chunk, logits: LogitsRows) -> list[Event]:
        speech = self._speeches[sequence]
        if speech.is_over:
            sequence.advance(chunk.stop)
            events = []
        else:
            events = super()._advance(sequence, chunk, logits)
        num_known = sequence.num_computed_tokens if self._reads_every_state else len(sequence.token_ids)
        ready = speech.unsent[: bisect_left(speech.unsent, num_known)]
        del speech.unsent[: len(ready)]
        if is_last := speech.is_over and not speech.unsent:
            super()._finish(sequence)
        if ready and not self._has_sent_prompt:
            self.carries, self._has_sent_prompt = list(self._prompt_states(chunk)), True
        if not (ready or is_last):
            return events
        states = self._store.read(chunk, ready).tobytes() if self._reads_every_state else b""
        return [*events, SpokenTokens(speech.choice, [sequence.token_ids[at] for at in ready], states, is_last)]

    def _observe(self, sequence: Sequence, choice: Choice, delta: Delta) -> None:
        speech, vocabulary, position = self._speeches[sequence], self._model.vocabulary, len(sequence.token_ids)
        if choice.token_ids and (delta.text or not delta.finish_reason):
            token_id = choice.token_ids[-1]
            if token_id not in vocabulary.special_ids or not self._sampling.skip_special_tokens:
                speech.answer.add(position, vocabulary.bytes_of(token_id))
        speech.unsent += speech.answer.release(delta)
        if delta.finish_reason and position in speech.unsent[-1:]:  # A reply that is cut off says its last word too.
            sequence.token_ids.append(choice.token_ids[-1])

    def _finish(self, sequence: Sequence) -> None:
        self._speeches[sequence].is_over = True

    def _prompt_states(self, chunk: Chunk) -> Iterator[PromptStates]:
        task, size = self._task, max(1, _PIECE_BYTES // (4 * self._store.width))
        if self._reads_every_state:
            positions = list(range(len(task.prompts[0].token_ids)))
        else:
            positions = [at for tile in task.tiles for at in range(tile.start, tile.stop)]
        for first in range(0, len(positions), size):
            yield PromptStates(
                self.lead.reply, Blob(self._store.read(chunk, positions[first : first + size]).tobytes())
            )


class ThinkerEngine(LLMEngine):
    """Every request's hidden states are kept, since a reply that is spoken may continue one that was not."""

    def __init__(
        self, runner: Runner, model: TextModel, options: EngineOptions, setup: EngineSetup, runs_on: Iterable[RunsOn]
    ) -> None:
        if not runner.hidden_width:
            raise SetupError(f"A talker needs its thinker's hidden states, and '{runner.name}' gives none.")
        self._store = HiddenStateStore(runner.hidden_width)
        family = talker_family(find_checkpoint(options.checkpoint))
        self._spoken_state = partial(SpokenRequestState, self._store, family.reads_every_state)
        super().__init__(runner, model, options, setup, runs_on, [self._store])

    def _state_type(self, task: Task) -> NewState:
        return RequestState if task.speech is None else self._spoken_state

    def _prepare(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        states = np.empty((len(chunk.token_ids), self._store.width), np.float32)
        return replace(super()._prepare(sequence, chunk), hidden_states=states)

    def _update(self, results: list[Result]) -> None:
        for _, chunk, _ in results:
            self._store.write(chunk)
        super()._update(results)

    def _deliver(self, state: RequestState, events: list[Event]) -> None:
        if events and isinstance(state, SpokenRequestState):
            if isinstance(events[0], Accepted):
                state.is_accepted, events = True, [state.talker_prompt(), *events]
            while state.carries:
                self._jobs[state].hand_on(state.carries.pop(0))
            events = [state.lead, *events] if state.is_accepted else events
        super()._deliver(state, events)
