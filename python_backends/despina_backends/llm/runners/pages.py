"""The KV cache's memory for our attention kernel, which reads pages wherever they are."""

import mmap
from contextlib import suppress
from itertools import groupby

import numpy as np

from despina_backends.llm.block_pool import PageStore
from despina_backends.runtime.kernels import MAX_REWIND

_MAP_NORESERVE = 0x4000  # Linux's, on x86-64 and Arm. Python names it from 3.13 on.
_KEPT_BYTES = 32 << 20
"""Of free pages, so that a run of short requests does not take and return the same memory."""
_SPARE_PAGES = 8
"""A page and its copy exist side by side for a moment, beyond any budget."""


def reserve(size: int, advice: int) -> mmap.mmap:
    """Address space that takes memory only where it is written."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # A kernel that has no huge pages refuses advice about them.
        mapping.madvise(advice)
    return mapping


class HostPageStore(PageStore):
    def __init__(self, block_bytes: int, window: int, max_bytes: int) -> None:
        """`block_bytes` is what all of its layers keep of a block."""
        self.window = window
        self.page_bytes = block_bytes + -block_bytes % mmap.PAGESIZE
        # Or one head's keys would fall into the same sets of the CPU's cache in every page.
        if self.page_bytes % (32 * mmap.PAGESIZE) == 0:
            self.page_bytes += mmap.PAGESIZE
        num_pages = max_bytes // self.page_bytes + _SPARE_PAGES
        self._mapping = reserve(num_pages * self.page_bytes, mmap.MADV_HUGEPAGE)
        self.pages = np.frombuffer(self._mapping, np.uint8).reshape(num_pages, self.page_bytes)
        self._resident_free: set[int] = set()

    def place(self, page: int, slot: int, block: int) -> None:
        if page >= len(self.pages):
            raise MemoryError("the KV cache has no page left")
        self._resident_free.discard(page)

    def copy(self, source: int, target: int, num_tokens: int) -> None:
        self.pages[target] = self.pages[source]

    def free(self, page: int) -> None:
        self._resident_free.add(page)

    def shrink(self) -> None:
        """Adjacent pages go in one call, which keeps the system's huge pages whole."""
        surplus = sorted(self._resident_free)[max(1, _KEPT_BYTES // self.page_bytes) :]
        for _, run in groupby(enumerate(surplus), key=lambda pair: pair[1] - pair[0]):
            pages = [page for _, page in run]
            self._mapping.madvise(mmap.MADV_DONTNEED, pages[0] * self.page_bytes, len(pages) * self.page_bytes)
        self._resident_free.difference_update(surplus)


class HostStateStore(HostPageStore):
    """For our recurrent kernels."""

    is_recurrent = True
    max_rewind = MAX_REWIND
