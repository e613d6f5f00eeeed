"""Runs a model of transformers with any cache, or none: each sequence has the model's own cache object.

What grows by one entry a token, as keys and values do, lies in our slots, so the prefix cache holds it once. The rest
of the object is a recurrent page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from despina_backends.llm.block_pool import BLOCK_TOKENS, PageStore
from despina_backends.llm.runners.base import Logits, MultimodalChunk
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.runners.slots import SlotsFor
from despina_backends.llm.runners.state_layout import Path, State, StateLayout, map_tensors, tensors_of
from despina_backends.llm.runners.torch_model import TorchModel, TorchRunner

_TOKEN_ID_BYTES = 40
_PAGES_PER_SEQUENCE = 3
"""The two that it holds, and the one that the scheduler keeps free for it."""


class StateStore(PageStore):
    """No pass changes a state that it reads, so a copy is one more reference."""

    is_recurrent = True

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._states: dict[int, Any] = {}

    def before(self, chunk: Chunk) -> Any:
        return self._states[chunk.pages[-1][(chunk.start - 1) // BLOCK_TOKENS]]

    def keep(self, chunk: Chunk, state: Any) -> None:
        self._states[chunk.pages[-1][(chunk.stop - 1) // BLOCK_TOKENS]] = state

    def place(self, page: int, slot: int, block: int) -> None:
        pass

    def copy(self, source: int, target: int, num_tokens: int) -> None:
        self._states[target] = self._states[source]

    def free(self, page: int) -> None:
        self._states.pop(page, None)


@dataclass(frozen=True)
class Stepping:
    """How a model has to be called so that it goes on from a state as one whole pass would."""

    by_token: bool
    """Whether only a sequence's first pass may have several tokens."""
    takes_positions: bool
    """Otherwise it counts them itself."""
    batches: bool
    """Whether decoding sequences may share a pass."""


class StateRunner(TorchRunner):
    def __init__(self, stepping: Stepping, context_length: int, model: TorchModel, slots_for: SlotsFor) -> None:
        layout = StateLayout(model, context_length)
        super().__init__(model, slots_for(layout.shapes, _PAGES_PER_SEQUENCE * layout.page_bytes))
        self._layout, self._stepping = layout, stepping
        self._slots = dict(zip(layout.axes, self._tensors, strict=True))
        self._states = StateStore(layout.page_bytes)
        self.stores.append(self._states)

    def run(self, chunks: Sequence[Chunk]) -> list[Logits]:
        by_slot: dict[int, Logits] = {}
        decoding: dict[LoraRequest | None, list[Chunk]] = {}
        for chunk in chunks:
            if self._stepping.batches and chunk.start and len(chunk.token_ids) == 1:
                decoding.setdefault(chunk.adapter, []).append(chunk)
            else:
                by_slot[chunk.slot] = self._run_alone(chunk)
        for group in decoding.values():
            found = self._run_together(group) if group[1:] else [self._run_alone(group[0])]
            by_slot |= {chunk.slot: logits for chunk, logits in zip(group, found, strict=True)}
        return [by_slot[chunk.slot] for chunk in chunks]

    def _run_alone(self, chunk: Chunk) -> Logits:
        def resumed(path: Path, tensor: Tensor) -> Tensor:
            """Models update their states in place, but never their past keys."""
            return self._past(chunk, path, tensor) if path in self._slots else tensor.clone()

        state: Any = map_tensors(self._states.before(chunk), resumed) if chunk.start else None
        count, found = len(chunk.token_ids), []
        for first, stop in pairwise(range(count + 1) if chunk.start and self._stepping.by_token else (0, count)):
            parts = [_part(chunk, first, stop)]
            inputs = {"position_ids": self._model.positions(parts)} if self._stepping.takes_positions else {}
            logits, state = self._layout.run(parts, state, **inputs)
            found += logits
        self._keep(chunk, state)
        return np.concatenate(found)

    def _run_together(self, chunks: list[Chunk]) -> list[Logits]:
        """One token of each. A tensor with no rows is a counter, and the batch takes the longest sequence's."""
        states = [self._states.before(chunk) for chunk in chunks]
        tensors = list(map(tensors_of, states))
        longest = max(range(len(chunks)), key=lambda row: chunks[row].start)

        def stacked(path: Path, tensor: Tensor) -> Tensor:
            if path not in self._slots:
                return torch.cat([own[path] for own in tensors]) if tensor.ndim else tensor.clone()
            padded = self._slots[path].new_zeros(len(chunks), *tensor.shape[1:])
            for row, (chunk, own) in enumerate(zip(chunks, tensors, strict=True)):
                place = padded[row, None].narrow(self._layout.axes[path], -chunk.start, chunk.start)
                place.copy_(self._past(chunk, path, own[path]))
            return padded

        inputs = {"position_ids": self._model.positions(chunks)}
        inputs |= {"attention_mask": self._model.padding_mask(chunks)} if self._slots else {}
        logits, state = self._layout.run(chunks, map_tensors(states[longest], stacked), **inputs)
        after = tensors_of(state)

        def taken(row: int, path: Path, old: Tensor) -> Tensor:
            if not old.ndim:
                return old + after[path] - tensors[longest][path]
            own, length = after[path][row, None], chunks[row].stop
            return own.narrow(self._layout.axes[path], -length, length) if path in self._slots else own

        for row, chunk in enumerate(chunks):
            self._keep(chunk, map_tensors(states[row], partial(taken, row)))
        return logits

    def _past(self, chunk: Chunk, path: Path, kept: Tensor) -> Tensor:
        return self._slots[path][chunk.slot, :, : chunk.start].view(kept.shape)

    def _keep(self, chunk: Chunk, state: State) -> None:
        """Of a tensor that goes into the slot, the page keeps only the shape."""

        def kept(path: Path, tensor: Tensor) -> Tensor:
            if path not in self._slots:  # A view would keep alive more than is counted.
                return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
            place = self._slots[path][chunk.slot, :, chunk.start : chunk.stop]
            place.copy_(tensor.narrow(self._layout.axes[path], chunk.start, len(chunk.token_ids)).reshape(place.shape))
            return torch.empty_like(tensor, device="meta")

        self._states.keep(chunk, map_tensors(state, kept))


class UncachedRunner(TorchRunner):
    """For a model with no cache that works. A sequence's state is its tokens, and each pass reads them all."""

    def __init__(self, context_length: int, model: TorchModel, slots_for: SlotsFor) -> None:
        self._states = StateStore(_TOKEN_ID_BYTES * context_length)
        super().__init__(model, slots_for([], _PAGES_PER_SEQUENCE * self._states.page_bytes))
        self.stores.append(self._states)
        self.embedding_width = self.hidden_width = 0

    def run(self, chunks: Sequence[Chunk]) -> list[Logits]:
        return list(map(self._run_alone, chunks))

    def _run_alone(self, chunk: Chunk) -> Logits:
        token_ids = (self._states.before(chunk) if chunk.start else []) + chunk.token_ids
        self._states.keep(chunk, token_ids)
        if not chunk.num_logits:
            return np.empty((0, self.vocab_size), np.float32)
        return self._model.run([replace(chunk, start=0, token_ids=token_ids)], use_cache=False)[0][0]


def _part(chunk: Chunk, first: int, stop: int) -> Chunk:
    """Its tokens from `first` to `stop`."""
    num_logits = min(stop - first, max(0, stop - len(chunk.token_ids) + chunk.num_logits))
    part = replace(chunk, start=chunk.start + first, token_ids=chunk.token_ids[first:stop], num_logits=num_logits)
    if not isinstance(part, MultimodalChunk):
        return part
    runs = ((max(0, at - first), rows[max(0, first - at) : max(0, stop - at)]) for at, rows in part.embeddings)
    positions = None if part.positions is None else part.positions[first:stop]
    return replace(part, embeddings=tuple(run for run in runs if len(run[1])), positions=positions)
