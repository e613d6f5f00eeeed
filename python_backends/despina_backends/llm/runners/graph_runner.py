"""The CPU's runner: an emitted decoder graph on ONNX Runtime, with the KV cache bound in place."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from despina_backends.llm.block_pool import BLOCK_TOKENS, PageStore
from despina_backends.llm.lora import LoraAdapter
from despina_backends.llm.models.shapes import kv_number_bytes
from despina_backends.llm.models.tables import (
    ADAPTED_GRAPH_FILE,
    DRAFT_GRAPH_FILE,
    DecoderShape,
    DecoderTables,
    Projection,
    widened,
)
from despina_backends.llm.runners.base import Floats, Logits, MultimodalChunk, positions_of
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.pages import HostPageStore, HostStateStore
from despina_backends.llm.runners.slots import HostSlotStore
from despina_backends.runtime.cpu import CpuGraph, Interruption, open_session, read_weights

Inputs = dict[str, NDArray[Any]]

_MAX_PADDING = 256
"""Attention spends about as long on this many padding tokens as one more pass spends on reading the weights."""


class Layout(Protocol):
    """Where a form of attention keeps the KV cache, and how it is told of a pass's chunks."""

    stores: list[PageStore]
    num_slots: int
    context_length: int

    def passes(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]: ...

    def span(self, chunks: list[Chunk]) -> range:
        """The slots that must be bound for a pass."""

    def bind(self, binding: Any, span: range) -> None: ...

    def inputs(self, chunks: list[Chunk]) -> Inputs: ...


class GraphRunner:
    samples_on_device = False

    def __init__(
        self, graph: CpuGraph, tables: DecoderTables, layout: Layout, threads: int, adapters: list[LoraAdapter]
    ) -> None:
        self.name, self.precision = graph.runner, graph.precision
        self.vocab_size, self.embedding_width = tables.shape.vocab_size, tables.embedding_width
        self.hidden_width = tables.shape.hidden_width
        self.stores, self.num_slots, self.context_length = layout.stores, layout.num_slots, layout.context_length
        self._tables, self._layout = tables, layout
        # ONNX Runtime's own matmuls keep a rearranged copy of their weights, so they would hold these twice.
        weights = read_weights(graph.path) if graph.kernels and graph.precision != "fp32" else None
        self._adapter_inputs: dict[str, dict[str, Floats]] = {}
        # Requests with no adapter run a graph that has no room for one, and pay nothing.
        self._open = partial(open_session, threads=threads, kernels=graph.kernels, weights=weights)
        self._sessions: dict[str | None, Any] = {None: self._open(graph.path)}
        self._adapted_path = graph.folder / ADAPTED_GRAPH_FILE
        self._interruption = Interruption()
        self._binding = lru_cache(maxsize=64)(self._bind_kv_cache)
        self._has_positions, self._draft_path = tables.shape.has_mrope, graph.folder / DRAFT_GRAPH_FILE
        for adapter in adapters:
            self.add_adapter(adapter)

    def add_adapter(self, adapter: LoraAdapter) -> None:
        inputs = adapter_inputs(adapter, self._tables.shape.matmuls)
        other = next(iter(self._adapter_inputs), None)
        self._sessions[adapter.name] = self._open(self._adapted_path) if other is None else self._sessions[other]
        self._adapter_inputs[adapter.name] = inputs

    def remove_adapter(self, name: str) -> None:
        self._binding.cache_clear()  # Bindings hold its arrays' addresses.
        del self._sessions[name], self._adapter_inputs[name]

    def draft_head(self) -> "GraphRunner | None":
        """A runner of the checkpoint's own multi-token head, over this one's weights and pages."""
        if not self._draft_path.exists():
            return None
        head = copy(self)
        head._sessions, head._has_positions = {None: self._open(self._draft_path)}, False
        head._binding = lru_cache(head._bind_kv_cache)
        return head

    def run_until_interrupted(self, chunks: Sequence[Chunk], spares_core: bool) -> list[Logits] | None:
        return self._interruption.run(partial(self.run, chunks), spares_core)

    def interrupt(self) -> None:
        self._interruption.request()

    def run(self, chunks: Sequence[Chunk], options: onnxruntime.RunOptions | None = None) -> list[Logits]:
        by_slot: dict[int, Logits] = {}
        for group in self._passes(chunks):
            logits = self._run_pass(group, options)
            for chunk, stop in zip(group, accumulate(chunk.num_logits for chunk in group), strict=True):
                by_slot[chunk.slot] = logits[stop - chunk.num_logits : stop]
        return [by_slot[chunk.slot] for chunk in chunks]

    def _run_pass(self, chunks: list[Chunk], options: onnxruntime.RunOptions | None) -> Logits:
        inputs = self._layout.inputs(chunks)
        inputs["embeddings"] = self._embeddings(chunks)
        if self._has_positions:
            inputs["positions"] = np.concatenate([positions_of(chunk) for chunk in chunks])
        if self._tables.layer_table is not None:
            token_ids = np.concatenate([chunk.token_ids for chunk in chunks])
            for first, rows in _images(chunks):
                token_ids[first : first + len(rows)] = self._tables.shape.image_token_id
            inputs["layer_embeddings"] = widened(self._tables.layer_table[token_ids])
        logits = np.empty((len(inputs["wanted"]), self.vocab_size), np.float32)
        adapter, scale = chunks[0].adapter or (None, 0.0)
        if adapter:
            inputs["adapter_scale"] = np.array(scale, np.float32)
        binding = self._binding(self._layout.span(chunks), adapter)
        for name, array in inputs.items():
            binding.bind_input(name, *_address(array))
        binding.bind_output("logits", *_address(logits))
        if self.hidden_width:
            hidden = np.empty((len(inputs["embeddings"]), self.hidden_width), np.float32)
            binding.bind_output("hidden", *_address(hidden))
        self._sessions[adapter].run_with_iobinding(binding, options)
        if self.hidden_width:
            for chunk, stop in zip(chunks, accumulate(len(chunk.token_ids) for chunk in chunks), strict=True):
                if chunk.hidden_states is not None:
                    chunk.hidden_states[:] = hidden[stop - len(chunk.token_ids) : stop]
        return logits

    def _embeddings(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        embeddings = self._tables.embed([token for chunk in chunks for token in chunk.token_ids])
        for first, rows in _images(chunks):
            embeddings[first : first + len(rows)] = rows
        return embeddings

    def _bind_kv_cache(self, span: range, adapter: str | None) -> Any:
        binding = self._sessions[adapter].io_binding()
        for name, array in self._adapter_inputs[adapter].items() if adapter else ():
            binding.bind_input(name, *_address(array))
        self._layout.bind(binding, span)
        return binding

    def _passes(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        for adapter in {chunk.adapter for chunk in chunks}:
            yield from self._layout.passes([chunk for chunk in chunks if chunk.adapter == adapter])


def _images(chunks: list[Chunk]) -> Iterator[tuple[int, Floats]]:
    """Each run of embeddings that replace tokens, with the index of its first among the packed tokens."""
    first = 0
    for chunk in chunks:
        for offset, rows in chunk.embeddings if isinstance(chunk, MultimodalChunk) else ():
            yield first + offset, rows
        first += len(chunk.token_ids)


def _address(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """A binding by address holds no reference: the array must outlive the run."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


class PagedLayout:
    """For our attention kernel, which takes all chunks end to end in one pass. Layers of one window share a store."""

    def __init__(
        self, shape: DecoderShape, precision: str, num_slots: int, context_length: int, max_bytes: int
    ) -> None:
        self.num_slots, self.context_length = num_slots, context_length
        self._short_length = shape.short_length
        self._stores = {
            window: HostPageStore(BLOCK_TOKENS * numbers * kv_number_bytes(precision), window, max_bytes)
            for window, numbers in shape.token_numbers.items()
        }
        self._states = HostStateStore(shape.state_bytes, 0, max_bytes) if shape.state_bytes else None
        self.stores: list[PageStore] = [*self._stores.values(), *filter(None, [self._states])]

    def passes(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        yield chunks

    def span(self, chunks: list[Chunk]) -> range:
        return range(0)

    def bind(self, binding: Any, span: range) -> None:
        for window, store in self._stores.items():
            binding.bind_input(f"pages.{window}", *_address(store.pages))
        if self._states:
            binding.bind_input("states", *_address(self._states.pages))

    def inputs(self, chunks: list[Chunk]) -> Inputs:
        each = [(row, at, at) for row, chunk in enumerate(chunks) for at in range(chunk.start, chunk.stop)]
        places = np.array(each, np.int32)
        for first, rows in _images(chunks):
            places[first : first + len(rows), 2] = places[first + len(rows) - 1, 1]
        inputs: Inputs = {"places": places, "wanted": _wanted(chunks)}
        if self._short_length:
            is_long = [chunk.rope_length > self._short_length for chunk in chunks]
            inputs["is_long"] = np.array(is_long, np.int64)[places[:, 0]]
        if self._states:
            firsts = accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)
            inputs["runs"] = np.array(list(map(self._run_of, chunks, firsts)), np.int32)
        for group, window in enumerate(self._stores):
            tables = np.zeros((len(chunks), max(len(chunk.pages[group]) for chunk in chunks)), np.int32)
            for table, chunk in zip(tables, chunks, strict=True):
                table[: len(chunk.pages[group])] = chunk.pages[group]
            inputs[f"tables.{window}"] = tables
        return inputs

    def _run_of(self, chunk: Chunk, first: int) -> tuple[int, ...]:
        pages = chunk.pages[len(self._stores)]
        source, target = (pages[(stop - 1) // BLOCK_TOKENS] for stop in (chunk.start or chunk.stop, chunk.stop))
        return first, len(chunk.token_ids), chunk.start, chunk.num_draft_tokens, source, target


class PaddedLayout:
    """For GroupQueryAttention, which takes a padded row for each of a run of slots."""

    def __init__(self, slots: HostSlotStore) -> None:
        self.stores: list[PageStore] = [slots]
        self.num_slots, self.context_length = slots.num_slots, slots.context_length
        self._tensors = slots.tensors

    def bind(self, binding: Any, span: range) -> None:
        for index, tensor in enumerate(self._tensors):
            address = _address(tensor[span.start : span.stop])
            binding.bind_input(f"past.{index}", *address)
            binding.bind_output(f"present.{index}", *address)

    def passes(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Group chunks of like length, since each slot of a pass's span is padded to its longest chunk."""
        group: list[Chunk] = []
        for chunk in sorted(chunks, key=lambda chunk: len(chunk.token_ids)):
            joined = [*group, chunk]
            padding = len(self.span(joined)) * len(chunk.token_ids) - sum(len(member.token_ids) for member in joined)
            if padding > _MAX_PADDING:
                yield group
                joined = [chunk]
            group = joined
        yield group

    def span(self, chunks: list[Chunk]) -> range:
        slots = [chunk.slot for chunk in chunks]
        return range(min(slots), max(slots) + 1)

    def inputs(self, chunks: list[Chunk]) -> Inputs:
        span, width = self.span(chunks), max(len(chunk.token_ids) for chunk in chunks)
        spread, position_ids = np.zeros((2, len(span), width), np.int64)
        new_lengths, last_indices = np.zeros((2, len(span)), np.int32)
        collect: list[int] = []
        for chunk in chunks:
            row, length = chunk.slot - span.start, len(chunk.token_ids)
            spread[row, :length] = range(len(collect), len(collect) + length)
            position_ids[row, :length] = range(chunk.start, chunk.stop)
            new_lengths[row], last_indices[row] = length, chunk.stop - 1
            collect += range(row * width, row * width + length)
        return {
            "spread": spread,
            "collect": np.array(collect, np.int64),
            "position_ids": position_ids,
            "new_lengths": new_lengths,
            "last_indices": last_indices,
            "total_length": np.array(max(chunk.stop for chunk in chunks), np.int32),
            "wanted": _wanted(chunks),
        }


def _wanted(chunks: list[Chunk]) -> NDArray[np.int64]:
    stops = accumulate(len(chunk.token_ids) for chunk in chunks)
    rows = [row for chunk, stop in zip(chunks, stops, strict=True) for row in range(stop - chunk.num_logits, stop)]
    return np.array(rows, np.int64)


def adapter_inputs(adapter: LoraAdapter, matmuls: list[list[Projection]]) -> dict[str, Floats]:
    """An adapter as graph inputs. A fused matmul gets its `down`s side by side, and its `up`s along a diagonal."""
    adapter.require_fit({each.name: (each.inputs, each.outputs) for matmul in matmuls for each in matmul})
    inputs = {}
    for index, matmul in enumerate(matmuls):
        downs, ups, first = [], [], 0
        width = sum(each.outputs for each in matmul)
        for each in matmul:
            if each.name in adapter.factors:
                down, up = adapter.factors[each.name]
                downs.append(down)
                ups.append(np.pad(up, [(0, 0), (first, width - first - each.outputs)]))
            first += each.outputs
        inputs[f"down.{index}"] = np.hstack(downs or [np.zeros((matmul[0].inputs, 1), np.float32)])
        inputs[f"up.{index}"] = np.vstack(ups or [np.zeros((1, width), np.float32)])
    return inputs
