"""The paged KV cache's memory on a device: one tensor, taken at load, whose frames hold the pages of every group.

A device cannot hand memory from one group to another as the host does. So layers with the same window are dealt into
groups whose pages are all of one size, and any frame can hold any group's page.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from despina_backends.llm.block_pool import BLOCK_TOKENS, PageStore, blocks_for, most_pages
from despina_backends.llm.runners.chunk import Chunk

_SCRATCH = 0
"""The frame that padding writes and reads. It is also the first entry of each table."""


@dataclass(frozen=True)
class KVLayer:
    num_heads: int
    key_size: int
    value_size: int
    window: int = 0

    @property
    def block_numbers(self) -> int:
        return self.num_heads * BLOCK_TOKENS * (self.key_size + self.value_size)


@dataclass(frozen=True)
class LayerPages:
    keys: Tensor
    values: Tensor
    """Both are [frames, heads, BLOCK_TOKENS, head_size], and contiguous within a frame."""
    table: Tensor
    """The frame of each block of a step's sequences, one sequence after another."""


class PageLayout:
    """Where each layer's keys and values are in a page."""

    def __init__(self, layers: Sequence[KVLayer], dtype: torch.dtype) -> None:
        self.layers, self.dtype = layers, dtype
        by_window = Counter[int]()
        for layer in layers:
            by_window[layer.window] += layer.block_numbers
        self.page_numbers = max(min(by_window.values()), *(layer.block_numbers for layer in layers))
        self.page_bytes = self.page_numbers * dtype.itemsize
        self.windows: list[int] = []
        """Each group's."""
        self.places: list[tuple[int, int]] = []
        """Each layer's group, and its offset in that group's pages."""
        ends: dict[int, tuple[int, int]] = {}
        for layer in layers:
            group, offset = ends.get(layer.window, (0, self.page_numbers))
            if offset + layer.block_numbers > self.page_numbers:
                group, offset = len(self.windows), 0
                self.windows.append(layer.window)
            self.places.append((group, offset))
            ends[layer.window] = group, offset + layer.block_numbers

    def bytes_for(self, length: int, chunk_tokens: int) -> int:
        """The most that one sequence holds on its way to this length."""
        return self.page_bytes * sum(most_pages(window, length, chunk_tokens) for window in self.windows)


class DevicePageStore(PageStore):
    def __init__(self, memory: Tensor, free_frames: list[int], window: int) -> None:
        """All groups share `memory`, [frames, numbers], and its free frames."""
        self.window, self.page_bytes = window, memory[0].nbytes
        self._memory, self._free_frames = memory, free_frames
        self.frames = np.full(len(memory) + 1, _SCRATCH, np.int32)
        """Of each page. The last is for `NO_PAGE`."""

    def place(self, page: int, slot: int, block: int) -> None:
        if not self._free_frames:
            raise MemoryError("the KV cache has no page left")
        self.frames[page] = self._free_frames.pop()

    def copy(self, source: int, target: int, num_tokens: int) -> None:
        self._memory[self.frames[target]] = self._memory[self.frames[source]]

    def free(self, page: int) -> None:
        self._free_frames.append(int(self.frames[page]))
        self.frames[page] = _SCRATCH


class DevicePages:
    """Nothing is ever cleared: attention loads only the positions that its sequence has written."""

    def __init__(
        self,
        layout: PageLayout,
        max_bytes: int,
        num_slots: int,
        context_length: int,
        device: torch.device,
        spare_blocks: int = 2,
    ) -> None:
        """Spare blocks come on top of `max_bytes`, since a page and its copy exist side by side for a moment."""
        self.max_bytes, self.num_slots, self.context_length = max_bytes, num_slots, context_length
        num_groups = len(layout.windows)
        num_frames = 1 + max_bytes // layout.page_bytes + spare_blocks * num_groups
        memory = torch.empty(num_frames, layout.page_numbers, dtype=layout.dtype, device=device)
        free_frames = list(range(num_frames - 1, _SCRATCH, -1))
        self.stores = [DevicePageStore(memory, free_frames, window) for window in layout.windows]
        num_entries = 1 + num_slots * blocks_for(context_length)
        # CUDA graphs read the tables where they are. Rows are aligned alike, so that one kernel serves every group.
        self._tables = torch.zeros(num_groups, num_entries + -num_entries % 4, dtype=torch.int32, device=device)
        self.layers = []
        for layer, (group, offset) in zip(layout.layers, layout.places, strict=True):
            sizes = [layer.num_heads * BLOCK_TOKENS * size for size in (layer.key_size, layer.value_size)]
            parts = memory[:, offset : offset + layer.block_numbers].split(sizes, 1)
            keys, values = (part.view(num_frames, layer.num_heads, BLOCK_TOKENS, -1) for part in parts)
            self.layers.append(LayerPages(keys, values, self._tables[group]))

    def places(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The frame of each of its sequence's tokens in the first group, and its row in that frame."""
        positions = np.arange(chunk.stop)
        frames = self.stores[0].frames[chunk.pages[0]][positions // BLOCK_TOKENS]
        both = torch.from_numpy(np.stack([frames, positions % BLOCK_TOKENS])).to(self._tables.device)
        return both[0], both[1]

    def load_tables(self, chunks: Sequence[Chunk]) -> NDArray[np.int64]:
        """Bring these sequences' tables to the device. Returns the entry at which each one begins."""
        counts = [blocks_for(chunk.stop) for chunk in chunks]
        tables = np.empty((len(self.stores), sum(counts)), np.int32)
        for group, store in enumerate(self.stores):
            pages: list[int] = []
            for chunk, count in zip(chunks, counts, strict=True):
                pages += chunk.pages[group][:count]
            tables[group] = store.frames[pages]
        self._tables[:, 1 : 1 + tables.shape[1]].copy_(torch.from_numpy(tables), non_blocking=True)
        return np.cumsum([1, *counts[:-1]])
