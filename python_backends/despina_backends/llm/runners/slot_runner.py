"""Runs a model of transformers whose only state is keys and values. We keep those, so it batches and drafts.

On the host they lie in slots, which attention reads in place. On a device, where a slot would take its whole context at
once, they lie in pages, and each layer gathers them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from despina_backends.llm.runners.base import Logits
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.runners.device_pages import DevicePages, KVLayer, PageLayout
from despina_backends.llm.runners.slots import SlotsFor
from despina_backends.llm.runners.torch_model import TorchModel, TorchRunner

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
"""The last is a layer with no attention, or one that reads an earlier layer's keys."""

MAX_PADDED_TOKENS = 32_768
"""In one pass, since each layer copies every past, as long as the longest."""

PagesFor = Callable[[PageLayout], DevicePages]
Append = Callable[[Chunk, Tensor], Tensor]
"""Stores a chunk's keys or values, [heads, tokens, head_size], and returns them behind its sequence's past."""


class SlotRunner(TorchRunner):
    """Chunks of one length and adapter share a pass. Pasts are padded on the left, as these models expect."""

    def __init__(self, model: TorchModel, slots_for: SlotsFor, pages_for: PagesFor | None = None) -> None:
        """Raises `NotImplementedError` for a model with any other state."""
        cache = model.run([Chunk(0, 0, [0, 0], 1)], use_cache=True)[1].get("cache")
        layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
        # Chunked attention counts its chunks, and scales its queries, by the padded length.
        is_chunked = "chunked_attention" in (getattr(model.config, "layer_types", None) or ())
        if is_chunked or not layers or any(type(layer) not in _PLAIN_LAYERS for layer in layers):
            raise NotImplementedError
        self._has_keys = [getattr(layer, "keys", None) is not None for layer in layers]
        pairs = [(layer.keys, layer.values) for layer, has in zip(layers, self._has_keys, strict=True) if has]
        kv_layers = [KVLayer(keys.shape[1], keys.shape[3], values.shape[3]) for keys, values in pairs]
        is_paged = pairs and all(keys.shape[1] == values.shape[1] for keys, values in pairs)
        self._pages = pages_for(PageLayout(kv_layers, model.dtype)) if pages_for and is_paged else None
        shapes = [(each.shape[1], each.shape[3]) for pair in pairs for each in pair]
        super().__init__(model, self._pages or slots_for(shapes, 0))

    def run(self, chunks: Sequence[Chunk]) -> list[Logits]:
        by_slot: dict[int, Logits] = {}
        for _, group in groupby(sorted(chunks, key=_pass_key), key=_pass_key):
            waiting = sorted(group, key=lambda chunk: -chunk.stop)
            while waiting:
                count = max(1, MAX_PADDED_TOKENS // waiting[0].stop)
                by_slot |= self._run_pass(waiting[:count])
                del waiting[:count]
        return [by_slot[chunk.slot] for chunk in chunks]

    def _run_pass(self, chunks: list[Chunk]) -> dict[int, Logits]:
        append: Callable[..., Tensor] = _append_to_slot
        if self._pages:
            append = partial(_append_to_pages, {chunk.slot: self._pages.places(chunk) for chunk in chunks})
        tensors = (partial(append, tensor) for tensor in self._tensors)
        layers: list[Any] = [
            _SlotLayer(next(tensors), next(tensors), chunks) if has else DummyLayer() for has in self._has_keys
        ]
        inputs = {"position_ids": self._model.positions(chunks), "attention_mask": self._model.padding_mask(chunks)}
        logits, _ = self._model.run(chunks, cache=Cache(layers=layers), use_cache=True, **inputs)
        return {chunk.slot: rows for chunk, rows in zip(chunks, logits, strict=True)}


def _append_to_slot(slots: Tensor, chunk: Chunk, new: Tensor) -> Tensor:
    slots[chunk.slot, :, chunk.start : chunk.stop] = new
    return slots[chunk.slot, :, : chunk.stop]


def _append_to_pages(places: dict[int, tuple[Tensor, Tensor]], pages: Tensor, chunk: Chunk, new: Tensor) -> Tensor:
    (frames, rows), by_head = places[chunk.slot], pages.transpose(0, 1)
    by_head[:, frames[chunk.start :], rows[chunk.start :]] = new.to(pages.dtype)
    return by_head[:, frames, rows]


class _SlotLayer(DynamicLayer):
    """One layer's KV cache, as transformers sees them during one pass."""

    def __init__(self, keys: Append, values: Append, chunks: list[Chunk]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._append_keys, self._append_values, self._chunks = keys, values, chunks
        self._length = max(chunk.start for chunk in chunks)
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._length += key_states.shape[2]
        return self._append(self._append_keys, key_states), self._append(self._append_values, value_states)

    def _append(self, append: Append, new: Tensor) -> Tensor:
        """Store `new`, [rows, heads, tokens, head_size], and return it behind each row's past."""
        if len(new) == 1:
            return append(self._chunks[0], new[0])[None]
        padded = new.new_zeros((*new.shape[:2], self._length, new.shape[3]))
        for chunk, own, row in zip(self._chunks, new, padded, strict=True):
            row[:, -chunk.stop :] = append(chunk, own)
        return padded


def _pass_key(chunk: Chunk) -> tuple[LoraRequest | tuple[()], int]:
    return chunk.adapter or (), len(chunk.token_ids)
