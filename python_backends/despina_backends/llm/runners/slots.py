"""The KV cache's memory for attention that needs a sequence's keys side by side: torch's, TensorRT's, ONNX Runtime's.

Each running sequence has a slot that spans the whole context, and its pages are places in that slot. So it shares no
page with another, and the pages that stay cached are copied out when it leaves.
"""

import math
import mmap
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from despina_backends.llm.block_pool import BLOCK_TOKENS, PageStore
from despina_backends.llm.models.shapes import KVShapes


def bytes_per_token(shapes: KVShapes, item_bytes: int) -> int:
    return item_bytes * sum(heads * size for heads, size in shapes)


class SlotStore(PageStore):
    """One tensor of [slots, heads, capacity, head_size] for each layer's keys, and one for its values.

    Tensors of one shape are stacked in one region, so that a few operations copy a page of all layers.
    """

    shares_pages = False

    def __init__(self, shapes: KVShapes, num_slots: int, context_length: int, capacity: int, item_bytes: int) -> None:
        self.num_slots = num_slots
        self.context_length = context_length
        self.page_bytes = BLOCK_TOKENS * bytes_per_token(shapes, item_bytes)
        regions = {
            (heads, size): self._allocate((shapes.count((heads, size)), num_slots, heads, capacity, size))
            for heads, size in dict.fromkeys(shapes)
        }
        unused = {shape: iter(region) for shape, region in regions.items()}
        self.tensors = [next(unused[shape]) for shape in shapes]
        self._regions = list(regions.values())
        self._places: dict[int, tuple[int, int]] = {}
        """The slot and block of each page that is in a slot."""
        self._saved: dict[int, list[Any]] = {}

    def place(self, page: int, slot: int, block: int) -> None:
        self._places[page] = slot, block

    def copy(self, source: int, target: int, num_tokens: int) -> None:
        for found, own in zip(self._saved.get(source) or self._view(source), self._view(target), strict=True):
            own[:, :, :num_tokens] = found[:, :, :num_tokens]

    def free(self, page: int) -> None:
        self._places.pop(page, None)
        self._saved.pop(page, None)

    def vacate(self, slot: int) -> None:
        try:
            for page in [page for page, (at, _) in self._places.items() if at == slot]:
                self._saved[page] = list(map(self._clone, self._view(page)))
                del self._places[page]
        finally:
            self._clear(slot)

    def _view(self, page: int) -> list[Any]:
        slot, block = self._places[page]
        return [region[:, slot, :, block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS] for region in self._regions]

    @abstractmethod
    def _allocate(self, dimensions: tuple[int, ...]) -> Any:
        """A region of zeros, in NumPy or in torch."""

    @abstractmethod
    def _clone(self, tensor: Any) -> Any: ...

    @abstractmethod
    def _clear(self, slot: int) -> None: ...


SlotsFor = Callable[[KVShapes, int], SlotStore]
"""Makes the slots for tensors of these shapes, if each sequence takes this many bytes besides."""


class HostSlotStore(SlotStore):
    """A slot is only address space: Linux supplies memory as tokens are written, and takes it back when they leave."""

    def __init__(self, shapes: KVShapes, num_slots: int, context_length: int, dtype: DTypeLike = np.float32) -> None:
        self._dtype = np.dtype(dtype)
        self._mappings: list[mmap.mmap] = []
        # A whole number of the system's pages for each head, whatever its size.
        capacity = context_length + -context_length % (mmap.PAGESIZE // self._dtype.itemsize)
        super().__init__(shapes, num_slots, context_length, capacity, self._dtype.itemsize)

    def _allocate(self, dimensions: tuple[int, ...]) -> NDArray[Any]:
        from despina_backends.llm.runners.pages import reserve  # The GPU's check runs without what that imports.

        # With huge pages, a slot's first token would take 2 MiB for every head.
        self._mappings.append(reserve(self._dtype.itemsize * math.prod(dimensions), mmap.MADV_NOHUGEPAGE))
        return np.frombuffer(self._mappings[-1], self._dtype).reshape(dimensions)

    def _clone(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return tensor.copy()

    def _clear(self, slot: int) -> None:
        for mapping, region in zip(self._mappings, self._regions, strict=True):
            tensor_bytes, slot_bytes = region.strides[:2]
            for index in range(len(region)):
                mapping.madvise(mmap.MADV_DONTNEED, index * tensor_bytes + slot * slot_bytes, slot_bytes)
