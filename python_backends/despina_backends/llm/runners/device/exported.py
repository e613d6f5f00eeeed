"""A decoder's export on TensorRT or ONNX Runtime, whose attention needs each sequence in a slot.

A step's chunks are laid out as padded batches over adjacent slots. Their sizes are rounded up, so few shapes occur, and
on TensorRT each is a CUDA graph.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.models.shapes import MAX_DECODE_WIDTH, MAX_PREFILL_WIDTH, MAX_ROWS
from despina_backends.llm.models.tables import DecoderTables
from despina_backends.llm.runners.base import Floats, MultimodalChunk, positions_of
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.device.cuda_graphs import (
    MAX_REPLAYED_ROWS,
    CapturedGraphs,
    Function,
    Inputs,
    recorder_for,
)
from despina_backends.llm.runners.device.runner import deliver_hidden, rounded
from despina_backends.llm.runners.device.slots import DeviceSlotStore
from despina_backends.runtime.accelerated import AcceleratedGraph, TensorRTExecutor

_WIDTHS = (1, 4, MAX_DECODE_WIDTH)
_LEAST_LENGTH = 256

Indices = NDArray[np.int64]


@dataclass
class PaddedBatch:
    """A row for each slot. Padding repeats its row's last position, and a row with no chunk is written past the end."""

    slots: range
    length: int
    """How far into the slots any token sees, rounded up."""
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
    hidden_targets: list[tuple[int, Floats]] = field(default_factory=list)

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
        if chunk.hidden_states is not None:
            self.hidden_targets.append((row * width, chunk.hidden_states[first:stop]))
        for offset, rows in chunk.embeddings if isinstance(chunk, MultimodalChunk) else ():
            if len(inside := rows[max(0, first - offset) : max(0, stop - offset)]):
                self.embeddings.append((row * width + max(0, offset - first), inside))


def plan_batches(chunks: Sequence[Chunk], num_slots: int, context_length: int) -> Iterator[PaddedBatch]:
    def blank(slots: range, width: int, reach: int) -> PaddedBatch:
        shape, length = (len(slots), width), min(context_length, max(_LEAST_LENGTH, rounded(reach)))
        token_ids, positions = np.zeros((2, *shape), np.int64)
        starts = np.full(len(slots), context_length)
        return PaddedBatch(slots, length, token_ids, positions, np.zeros((*shape, 3), np.float32), starts)

    groups: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        if (count := len(chunk.token_ids)) <= MAX_DECODE_WIDTH:
            groups[chunk.slot - chunk.slot % MAX_ROWS].append(chunk)
            continue
        for first, stop in pairwise([*range(0, count, MAX_PREFILL_WIDTH), count]):
            batch = blank(range(chunk.slot, chunk.slot + 1), stop - first, chunk.start + stop)
            batch.put(chunk, first, stop)
            yield batch
    for base, group in groups.items():
        slots = range(base, min(num_slots, base + rounded(max(chunk.slot for chunk in group) - base + 1)))
        width = next(width for width in _WIDTHS if all(len(chunk.token_ids) <= width for chunk in group))
        batch = blank(slots, width, max(chunk.stop for chunk in group))
        for chunk in group:
            batch.put(chunk, 0, len(chunk.token_ids))
        yield batch


class ExportedNetwork:
    def __init__(self, graph: AcceleratedGraph, tables: DecoderTables, kv_cache: DeviceSlotStore) -> None:
        self._graph, self._tables, self._kv_cache = graph, tables, kv_cache
        self.runtime, self.precision = graph.executor.name, graph.export.precision
        self.vocab_size, self.embedding_width = tables.shape.vocab_size, tables.embedding_width
        self.num_slots, self.context_length = kv_cache.num_slots, kv_cache.context_length
        self.hidden_width = tables.shape.hidden_width
        self.stores: list[PageStore] = [kv_cache]
        device = graph.executor.device
        self.graphs = CapturedGraphs(
            recorder_for(device) if isinstance(graph.executor, TensorRTExecutor) else None, device
        )

    def forward(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Tensor, list[int]]]:
        for batch in plan_batches(chunks, self.num_slots, self.context_length):
            self._kv_cache.reach = max(self._kv_cache.reach, batch.length)
            yield self._forward(batch), batch.logit_slots

    def _forward(self, batch: PaddedBatch) -> Tensor:
        count, (rows, width) = len(batch.wanted), batch.token_ids.shape
        results = None
        if self.graphs.is_on and width in _WIDTHS and rows * width <= MAX_REPLAYED_ROWS:
            inputs = self._inputs(batch, rows * width)
            key = batch.slots, *(tensor.shape for tensor in inputs.values())
            results = self.graphs.run(key, partial(self._for_capture, batch.slots), inputs, count)
        if results is None:
            results = self._run(self._graph.run_tensors, batch.slots, self._inputs(batch, max(1, count)))
        deliver_hidden(results[1:], batch.hidden_targets)
        return results[0][:count]

    def _inputs(self, batch: PaddedBatch, num_logits: int) -> Inputs:
        embeddings = self._tables.embed(batch.token_ids.ravel().tolist())
        for first, rows in batch.embeddings:
            embeddings[first : first + len(rows)] = rows
        inputs = {
            "embeddings": embeddings,
            "positions": batch.axes.reshape(-1, 3),
            "position_ids": batch.positions,
            "starts": batch.starts,
            "key_lengths": batch.positions[:, -1] + 1,
            "key_positions": np.arange(batch.length),
            "wanted": np.array(batch.wanted + [0] * (num_logits - len(batch.wanted))),
        }
        return {
            name: torch.from_numpy(each) for name, each in inputs.items() if name in self._graph.export.manifest.inputs
        }

    def _for_capture(self, slots: range) -> Function:
        assert isinstance(self._graph.executor, TensorRTExecutor)
        return partial(self._run, self._graph.executor.for_capture().run, slots)

    def _run(self, run: Callable[[Mapping[str, Tensor]], Inputs], slots: range, inputs: Inputs) -> list[Tensor]:
        pasts = {f"past.{index}": each[slots.start : slots.stop] for index, each in enumerate(self._kv_cache.tensors)}
        outputs = run(inputs | pasts)
        return [outputs[name] for name in ("logits", "hidden") if name in outputs]
