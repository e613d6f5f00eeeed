"""The paged KV cache, as the scheduler sees it: block tables over pools of pages, within a budget. It has no tensor.

Running sequences and the prefix cache share the pages of whole blocks. Only a block that a sequence goes on to fill
is copied.
"""

import sys
from dataclasses import dataclass

from despina_backends.llm.block_pool import BLOCK_TOKENS, NO_PAGE, BlockPool, PageStore, blocks_for
from despina_backends.llm.prefix_cache import PrefixCache


@dataclass(frozen=True)
class KVBudget:
    """In bytes."""

    running: int
    """For the pages of running sequences."""
    idle: int = sys.maxsize
    """For those that only the prefix cache has."""
    total: int = sys.maxsize
    """Idle pages give way while both together take more."""
    alone: int = 0
    """A sequence that runs alone may take this much, if that is more than `running`."""


@dataclass(eq=False, slots=True)
class BlockTable:
    """A running sequence's pages."""

    slot: int
    namespace: str
    pages: list[list[int]]
    """For each pool, the page of each block."""
    oldest: list[int]
    """For each pool, the first block that it still holds."""


class KVCache:
    def __init__(self, stores: list[PageStore], budget: KVBudget, chunk_tokens: int) -> None:
        """`chunk_tokens` is the most that one pass adds to a sequence."""
        self.budget = budget
        self._pools = [BlockPool(store) for store in stores]
        self._prefixes = PrefixCache(self._pools)
        self._chunk_tokens = chunk_tokens
        self.block_bytes = sum(store.page_bytes for store in stores)
        self.can_rewind = not any(store.is_recurrent for store in stores)
        """Whether tokens can be taken back once they are computed, as a draft's may have to be."""

    @property
    def held_bytes(self) -> int:
        return sum(pool.held_bytes for pool in self._pools)

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self._pools)

    def bytes_for(self, length: int) -> int:
        """The most that one sequence holds on its way to this length."""
        return sum(pool.most_pages(length, self._chunk_tokens) * pool.store.page_bytes for pool in self._pools)

    def bytes_to_grow(self, table: BlockTable, length: int) -> int:
        return sum(
            max(0, pool.most_pages(length, self._chunk_tokens) - len(pages) + oldest) * pool.store.page_bytes
            for pool, pages, oldest in zip(self._pools, table.pages, table.oldest, strict=True)
        )

    def match(self, namespace: str, token_ids: list[int]) -> tuple[int, int]:
        """How many of these tokens are cached, and how many bytes it saves that running sequences hold them too."""
        path, length = self._prefixes.match(namespace, token_ids)
        return length, sum(
            pool.store.page_bytes * sum(block.pages[group] in pool.held for block in path[: length // BLOCK_TOKENS])
            for group, pool in enumerate(self._pools)
            if pool.store.shares_pages and not (pool.store.window or pool.store.is_recurrent)
        )

    def open(self, slot: int, namespace: str, token_ids: list[int]) -> tuple[BlockTable, int]:
        """A table that holds the longest cached prefix of these tokens, and that prefix's length."""
        path, length = self._prefixes.match(namespace, token_ids)
        self._prefixes.touch(path)
        table = BlockTable(slot, namespace, [], [pool.oldest_needed(length) for pool in self._pools])
        for group, (pool, oldest) in enumerate(zip(self._pools, table.oldest, strict=True)):
            found = [block.pages[group] for block in path[oldest:]]
            pool.held.update(found)
            table.pages.append([NO_PAGE] * oldest + found)
        for pool, pages, oldest in zip(self._pools, table.pages, table.oldest, strict=True):
            for block in range(max(oldest, length // BLOCK_TOKENS * pool.store.shares_pages), len(pages)):
                self._make_own(pool, table, pages, block, min(BLOCK_TOKENS, length - block * BLOCK_TOKENS))
        return table, length

    def grow(self, table: BlockTable, token_ids: list[int], start: int, stop: int) -> None:
        """Get ready for a pass over these positions. `token_ids` has at least those before them."""
        for group, (pool, pages) in enumerate(zip(self._pools, table.pages, strict=True)):
            if table.oldest[group] < (oldest := pool.oldest_needed(start)):
                self.publish(table, token_ids[:start])
                self._slide(group, table, oldest)
            if pool.store.is_recurrent:
                pages += [NO_PAGE] * (blocks_for(stop) - 1 - len(pages))
                if len(pages) == blocks_for(stop) and pages[-1] in pool.cached:
                    self._make_own(pool, table, pages, len(pages) - 1, BLOCK_TOKENS)
            while len(pages) < blocks_for(stop):
                pages.append(self._allocate(pool, table.slot, len(pages)))

    def publish(self, table: BlockTable, token_ids: list[int]) -> None:
        """Let other sequences share these, its computed tokens."""
        self._prefixes.insert(table.namespace, token_ids, table.pages)

    def close(self, table: BlockTable, token_ids: list[int]) -> None:
        """Its computed tokens stay cached, as far as the budget allows."""
        self.publish(table, token_ids)
        for pool, pages in zip(self._pools, table.pages, strict=True):
            for page in pages:
                if page != NO_PAGE:
                    pool.release(page)
            pages.clear()
        self._evict()
        try:
            for pool in self._pools:
                pool.store.vacate(table.slot)
        except MemoryError:  # A full GPU costs what is cached, and no request.
            while self._prefixes.evict_one():
                pass

    def resize(self, budget: KVBudget) -> None:
        self.budget = budget
        self._evict()
        for pool in self._pools:
            pool.store.shrink()

    def _slide(self, group: int, table: BlockTable, oldest: int) -> None:
        pages = table.pages[group]
        for block in range(table.oldest[group], oldest):
            if pages[block] != NO_PAGE:
                self._prefixes.mark_passed(group, pages[block])
                self._pools[group].release(pages[block])
                pages[block] = NO_PAGE
        table.oldest[group] = oldest
        self._evict()

    def _make_own(self, pool: BlockPool, table: BlockTable, pages: list[int], block: int, num_tokens: int) -> None:
        source, pages[block] = pages[block], self._allocate(pool, table.slot, block)
        pool.store.copy(source, pages[block], num_tokens)
        pool.release(source)
        self._evict()

    def _allocate(self, pool: BlockPool, slot: int, block: int) -> int:
        self._evict(pool.store.page_bytes)
        return pool.allocate(slot, block)

    def _evict(self, room: int = 0) -> None:
        while (idle := self.used_bytes - self.held_bytes) and (
            idle > self.budget.idle or self.used_bytes + room > self.budget.total
        ):
            self._prefixes.evict_one()
