"""The GPU's runner: it runs any network over a KV cache of fixed size, and samples on the device.

A step's chunks are laid out as padded batches over adjacent slots. Their sizes are rounded up, so few shapes occur.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.models.shapes import MAX_DECODE_WIDTH, MAX_PREFILL_WIDTH, MAX_ROWS, KVShapes, capacity_for
from despina_backends.llm.runners.base import DeviceLogits, Floats, Logits, MultimodalChunk, positions_of
from despina_backends.llm.runners.chunk import Chunk, LoraRequest, SamplingMetadata
from despina_backends.llm.runners.slots import SlotStore

_WIDTHS = (1, 4, MAX_DECODE_WIDTH)
_LEAST_LENGTH = 256

Indices = NDArray[np.int64]


class DeviceSlotStore(SlotStore):
    """Unlike on the host, every slot takes its memory at once.

    Attention multiplies what it masks by zero, so a slot must never hold a value that is not finite.
    """

    def __init__(self, shapes: KVShapes, num_slots: int, context_length: int, dtype: torch.dtype, device: str) -> None:
        self.reach = 0
        """No step has seen further into any slot."""
        self._dtype, self._device = dtype, device
        super().__init__(shapes, num_slots, context_length, capacity_for(context_length), dtype.itemsize)

    def _allocate(self, dimensions: tuple[int, ...]) -> Tensor:
        if self._device != "cpu":
            return torch.zeros(dimensions, dtype=self._dtype, device=self._device)
        # NumPy's zeros take no memory until they are written.
        zeros = np.zeros(math.prod(dimensions) * self._dtype.itemsize, np.uint8)
        return torch.from_numpy(zeros).view(self._dtype).view(dimensions)

    def _clone(self, tensor: Tensor) -> Tensor:
        try:
            return tensor.clone()
        except torch.OutOfMemoryError:
            raise MemoryError from None

    def _clear(self, slot: int) -> None:
        for region in self._regions:
            region[:, slot, :, : self.reach + MAX_DECODE_WIDTH] = 0


@dataclass
class PaddedBatch:
    """A row for each slot. Padding repeats its row's last position, and a row with no chunk is written past the end."""

    slots: range
    length: int
    """How far into the slots attention looks."""
    adapter: LoraRequest | None
    token_ids: Indices
    positions: Indices
    """Both are [rows, width]."""
    axes: Floats
    """[rows, width, 3], for M-RoPE."""
    starts: Indices
    wanted: list[int] = field(default_factory=list)
    """The flat indices of the tokens whose logits are needed."""
    logit_slots: list[int] = field(default_factory=list)
    """The slot of each of those."""
    embeddings: list[tuple[int, Floats]] = field(default_factory=list)
    """Embeddings that replace those of tokens, each run with the flat index of its first token."""

    def put(self, chunk: Chunk, first: int, stop: int) -> None:
        """Tokens `first` to `stop` of the chunk."""
        row, width = chunk.slot - self.slots.start, self.token_ids.shape[1]
        self.token_ids[row, : stop - first] = chunk.token_ids[first:stop]
        self.positions[row] = np.arange(first, first + width).clip(max=stop - 1) + chunk.start
        self.axes[row, : stop - first] = positions_of(chunk)[first:stop]
        self.starts[row] = chunk.start + first
        wanted = range(max(first, len(chunk.token_ids) - chunk.num_logits), stop)
        self.wanted += [row * width + index - first for index in wanted]
        self.logit_slots += [chunk.slot] * len(wanted)
        for offset, rows in chunk.embeddings if isinstance(chunk, MultimodalChunk) else ():
            if len(inside := rows[max(0, first - offset) : max(0, stop - offset)]):
                self.embeddings.append((row * width + max(0, offset - first), inside))


def rounded(count: int) -> int:
    """Up to a power of two."""
    return 1 << (max(1, count) - 1).bit_length()


def plan_batches(
    chunks: Sequence[Chunk], num_slots: int, context_length: int, reads_images_whole: bool = False
) -> Iterator[PaddedBatch]:
    def blank(slots: range, width: int, reach: int, adapter: LoraRequest | None) -> PaddedBatch:
        shape, length = (len(slots), width), min(context_length, max(_LEAST_LENGTH, rounded(reach)))
        token_ids, positions = np.zeros((2, *shape), np.int64)
        starts = np.full(len(slots), context_length)
        return PaddedBatch(slots, length, adapter, token_ids, positions, np.zeros((*shape, 3), np.float32), starts)

    groups: dict[tuple[int, LoraRequest | None], list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        if (count := len(chunk.token_ids)) <= MAX_DECODE_WIDTH:
            groups[chunk.slot - chunk.slot % MAX_ROWS, chunk.adapter].append(chunk)
            continue
        images = chunk.embeddings if reads_images_whole and isinstance(chunk, MultimodalChunk) else ()
        cuts = range(0, count, MAX_PREFILL_WIDTH)
        kept = [cut for cut in cuts if not any(at < cut < at + len(rows) for at, rows in images)]
        for first, stop in pairwise([*kept, count]):
            batch = blank(range(chunk.slot, chunk.slot + 1), stop - first, chunk.start + stop, chunk.adapter)
            batch.put(chunk, first, stop)
            yield batch
    for (base, adapter), group in groups.items():
        slots = range(base, min(num_slots, base + rounded(max(chunk.slot for chunk in group) - base + 1)))
        width = next(width for width in _WIDTHS if all(len(chunk.token_ids) <= width for chunk in group))
        batch = blank(slots, width, max(chunk.stop for chunk in group), adapter)
        for chunk in group:
            batch.put(chunk, 0, len(chunk.token_ids))
        yield batch


class Network(Protocol):
    """The decoder's forward pass: `StaticNetwork` in torch, or `ExportedNetwork` in TensorRT or ONNX Runtime."""

    precision: str
    vocab_size: int
    embedding_width: int

    @property
    def name(self) -> str: ...

    @property
    def reads_images_whole(self) -> bool:
        """Whether an image's tokens see each other both ways, so that one batch must have them all."""

    def forward(self, batch: PaddedBatch, kv_cache: DeviceSlotStore) -> Tensor:
        """Write the batch into the KV cache, and return [wanted, vocab_size], which the caller then owns."""


class DeviceRunner:
    samples_on_device = True

    def __init__(self, network: Network, kv_cache: DeviceSlotStore) -> None:
        self.precision = network.precision
        self.hidden_width = 0
        self.vocab_size, self.embedding_width = network.vocab_size, network.embedding_width
        self.stores: list[PageStore] = [kv_cache]
        self.num_slots, self.context_length = kv_cache.num_slots, kv_cache.context_length
        self._kv_cache = kv_cache
        self._network = network

    @property
    def name(self) -> str:
        return self._network.name

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk]) -> list[list[DeviceLogits]]:
        kv_cache, parts, logit_slots = self._kv_cache, [], []
        for batch in plan_batches(
            chunks, kv_cache.num_slots, kv_cache.context_length, self._network.reads_images_whole
        ):
            kv_cache.reach = max(kv_cache.reach, batch.length)
            parts.append(self._network.forward(batch, kv_cache))
            logit_slots += batch.logit_slots
        rows: dict[int, list[DeviceLogits]] = {chunk.slot: [] for chunk in chunks}
        if logit_slots:
            logits = torch.cat(parts) if parts[1:] else parts[0]
            for index, slot in enumerate(logit_slots):
                rows[slot].append(DeviceLogits(partial(_fetch, logits, index)))
            _sample(logits, logit_slots, {chunk.slot: chunk.sampling for chunk in chunks if chunk.sampling}, rows)
        return [rows[chunk.slot] for chunk in chunks]


def _fetch(logits: Tensor, index: int) -> Logits:
    row: Logits = logits[index].float().cpu().numpy()
    return row


def _sample(
    logits: Tensor, logit_slots: list[int], settings: dict[int, SamplingMetadata], rows: dict[int, list[DeviceLogits]]
) -> None:
    indices = [index for index, slot in enumerate(logit_slots) if slot in settings]
    if not indices:
        return
    waiting = {slot: zip(rows[slot], each.uniforms, strict=True) for slot, each in settings.items()}
    pairs = [next(waiting[logit_slots[index]]) for index in indices]
    chosen = logits if len(indices) == len(logit_slots) else logits[indices]
    token_ids = sample_tokens(
        chosen, [settings[logit_slots[index]] for index in indices], [uniform for _, uniform in pairs]
    )
    for (row, uniform), token_id in zip(pairs, token_ids, strict=True):
        row.sampled = (uniform, token_id) if token_id >= 0 else None


def sample_tokens(logits: Tensor, settings: list[SamplingMetadata], uniforms: list[float]) -> list[int]:
    """For the same random number, each row gives the token that `Sampler` would. One that is not finite gives -1."""
    largest, token_ids = logits.max(1)
    if any(each.temperature for each in settings):
        columns = [(s.temperature, s.top_k, s.top_p, s.min_p, u) for s, u in zip(settings, uniforms, strict=True)]
        temperature, top_k, top_p, min_p, uniform = (
            torch.tensor(columns, dtype=torch.float64).to(logits.device).T[..., None]
        )
        scores = logits.float() - largest.float()[:, None]
        weights = (scores / temperature.where(temperature > 0, 1).float()).exp()
        if any(each.temperature and (each.top_k or each.top_p < 1) for each in settings):
            weights = weights * _is_among_best(scores, weights, top_k.long(), top_p)
        totals = (weights * (weights >= min_p.float())).cumsum(1, dtype=torch.float64)
        sampled = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0]
        token_ids = sampled.where(temperature[:, 0] > 0, token_ids)
    found: list[int] = token_ids.where(largest.isfinite(), -1).tolist()
    return found


def _is_among_best(scores: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    size = scores.shape[1]
    is_kept = ordered >= ordered.gather(1, top_k.where(top_k > 0, size).clamp(max=size) - 1)
    kept = (weights.gather(1, order) * is_kept).double()
    totals = kept.cumsum(1)
    is_kept &= (totals - kept < top_p * totals[:, -1:]) | (top_p >= 1)
    is_kept[:, 0] = True
    return torch.empty_like(is_kept).scatter_(1, order, is_kept)
