"""Runs a model of transformers whose only state is keys and values. They lie in our slots, so it batches and drafts."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from despina_backends.llm.runners.base import Logits
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.runners.slots import SlotsFor
from despina_backends.llm.runners.torch_model import TorchModel, TorchRunner

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
"""The last is a layer with no attention, or one that reads an earlier layer's keys."""


class SlotRunner(TorchRunner):
    """Chunks of one length and adapter share a pass. Pasts are padded on the left, as these models expect."""

    def __init__(self, model: TorchModel, slots_for: SlotsFor) -> None:
        """Raises `NotImplementedError` for a model with any other state."""
        cache = model.run([Chunk(0, 0, [0, 0], 1)], use_cache=True)[1].get("cache")
        layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
        # Chunked attention counts its chunks, and scales its queries, by the padded length.
        is_chunked = "chunked_attention" in (getattr(model.config, "layer_types", None) or ())
        if is_chunked or not layers or any(type(layer) not in _PLAIN_LAYERS for layer in layers):
            raise NotImplementedError
        self._has_keys = [getattr(layer, "keys", None) is not None for layer in layers]
        pairs = [(layer.keys, layer.values) for layer, has in zip(layers, self._has_keys, strict=True) if has]
        super().__init__(model, slots_for([(each.shape[1], each.shape[3]) for pair in pairs for each in pair], 0))

    def run(self, chunks: Sequence[Chunk]) -> list[Logits]:
        by_slot: dict[int, Logits] = {}
        for _, group in groupby(sorted(chunks, key=_pass_key), key=_pass_key):
            by_slot |= self._run_pass(list(group))
        return [by_slot[chunk.slot] for chunk in chunks]

    def _run_pass(self, chunks: list[Chunk]) -> dict[int, Logits]:
        tensors = iter(self._tensors)
        layers: list[Any] = [
            _SlotLayer(next(tensors), next(tensors), chunks) if has else DummyLayer() for has in self._has_keys
        ]
        inputs = {"position_ids": self._model.positions(chunks), "attention_mask": self._model.padding_mask(chunks)}
        logits, _ = self._model.run(chunks, cache=Cache(layers=layers), use_cache=True, **inputs)
        return {chunk.slot: rows for chunk, rows in zip(chunks, logits, strict=True)}


class _SlotLayer(DynamicLayer):
    """One layer's KV cache, as transformers sees them during one pass."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, chunks: list[Chunk]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._slot_keys, self._slot_values, self._chunks = keys, values, chunks
        self._length = max(chunk.start for chunk in chunks)
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._length += key_states.shape[2]
        return self._append(self._slot_keys, key_states), self._append(self._slot_values, value_states)

    def _append(self, slots: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Store `new`, [rows, heads, tokens, head_size], and return it behind each row's past."""
        for chunk, row in zip(self._chunks, new, strict=True):
            slots[chunk.slot, :, chunk.start : chunk.stop] = row
        if len(new) == 1:
            return slots[self._chunks[0].slot, None, :, : self._length]
        padded = new.new_zeros((*new.shape[:2], self._length, new.shape[3]))
        for chunk, row in zip(self._chunks, padded, strict=True):
            row[:, -chunk.stop :] = slots[chunk.slot, :, : chunk.stop]
        return padded


def _pass_key(chunk: Chunk) -> tuple[LoraRequest | tuple[()], int]:
    return chunk.adapter or (), len(chunk.token_ids)
