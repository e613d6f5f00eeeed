"""Pages of the KV cache, counted by reference.

A block is BLOCK_TOKENS positions of a sequence. Layers that keep the same positions are a group, and a page holds one
block for one group. Here a page is only a number: its memory belongs to a runner's `PageStore`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from heapq import heappop, heappush

BLOCK_TOKENS = 16
NO_PAGE = -1


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


def most_pages(window: int, length: int, chunk_tokens: int) -> int:
    """That a sequence holds at once for a group of attention layers, on its way to this length."""
    return min(blocks_for(length), blocks_for(window + chunk_tokens) + 1) if window else blocks_for(length)


class PageStore(ABC):
    """The memory of one group of layers."""

    page_bytes: int
    window = 0
    """How many positions a token sees, with its own. 0 is all."""
    is_recurrent = False
    """Whether a page holds the state after a block's last computed token, in place of something for each token.

    A pass reads the page of the token before its chunk, and writes that of the chunk's last token.
    """
    max_rewind = 0
    """How many of a chunk's last tokens a recurrent state can take back, if they lie in the block of the one before."""
    shares_pages = True
    """Otherwise a sequence must have its own copy of each page, in its slot."""

    @abstractmethod
    def place(self, page: int, slot: int, block: int) -> None:
        """A free page now holds this block of the sequence in this slot."""

    @abstractmethod
    def copy(self, source: int, target: int, num_tokens: int) -> None: ...

    @abstractmethod
    def free(self, page: int) -> None: ...

    def vacate(self, slot: int) -> None:  # noqa: B027
        """The slot's sequence has left. Raises `MemoryError` if pages of it that are not free could not be kept."""

    def shrink(self) -> None:  # noqa: B027
        """Give the memory of free pages back to the system."""


class BlockPool:
    """A page is held by running sequences, or idle if only the prefix cache has it, or else free."""

    def __init__(self, store: PageStore) -> None:
        self.store = store
        self.held: Counter[int] = Counter()
        self.cached: set[int] = set()
        self._free: list[int] = []
        self._num_pages = 0

    @property
    def held_bytes(self) -> int:
        return len(self.held) * self.store.page_bytes

    @property
    def used_bytes(self) -> int:
        return (self._num_pages - len(self._free)) * self.store.page_bytes

    def oldest_needed(self, position: int) -> int:
        """The first block that the token at this position reads."""
        window = 2 if self.store.is_recurrent else self.store.window
        return max(0, position + 1 - window) // BLOCK_TOKENS if window else 0

    def most_pages(self, length: int, chunk_tokens: int) -> int:
        """That a sequence holds at once, on its way to this length."""
        return 2 if self.store.is_recurrent else most_pages(self.store.window, length, chunk_tokens)

    def allocate(self, slot: int, block: int) -> int:
        """The lowest free page, so that the memory in use stays together."""
        page = self._free[0] if self._free else self._num_pages
        self.store.place(page, slot, block)
        if self._free:
            heappop(self._free)
        else:
            self._num_pages += 1
        self.held[page] = 1
        return page

    def release(self, page: int) -> None:
        self.held[page] -= 1
        if not self.held[page]:
            del self.held[page]
            self._free_if_unused(page)

    def evict(self, page: int) -> None:
        self.cached.remove(page)
        self._free_if_unused(page)

    def _free_if_unused(self, page: int) -> None:
        if page not in self.held and page not in self.cached:
            heappush(self._free, page)
            self.store.free(page)
