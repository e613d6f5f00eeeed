"""The paged KV cache, as the scheduler sees it: block tables over pools of pages, within a budget. It has no tensor.

Running sequences and the prefix cache share the pages of whole blocks. Only a block that a sequence goes on to fill
is copied.

A recurrent state cannot be cut at a token, so a prefix can be used only up to a snapshot of it. One may be as large as
a thousand tokens' keys, so snapshots are kept where a later prompt is likely to branch off, and sparsely elsewhere.
"""

import sys
from dataclasses import dataclass, field

from despina_backends.llm.block_pool import BLOCK_TOKENS, NO_PAGE, BlockPool, PageStore, blocks_for
from despina_backends.llm.prefix_cache import PrefixCache

_REWRITTEN_TOKENS = 8
"""A chat template may write so many of a prompt's last tokens differently in the next turn, as it drops reasoning."""
_SNAPSHOT_BYTES_PER_BLOCK = 1 << 20
"""What the sparse snapshots may take."""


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
    branches: set[int] = field(default_factory=set)
    """The lengths at which a snapshot of its recurrent state is wanted."""
    last_snapshot: int = 0


class KVCache:
    def __init__(self, stores: list[PageStore], budget: KVBudget, chunk_tokens: int) -> None:
        """`chunk_tokens` is the most that one pass adds to a sequence."""
        self.budget = budget
        self._pools = [BlockPool(store) for store in stores]
        self._prefixes = PrefixCache(self._pools)
        self._chunk_tokens = chunk_tokens
        self.block_bytes = sum(store.page_bytes for store in stores)
        self._states = [store for store in stores if store.is_recurrent]
        self._snapshot_spacing = (
            sum(each.page_bytes for each in self._states) // _SNAPSHOT_BYTES_PER_BLOCK * BLOCK_TOKENS
        )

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

    def max_draft_tokens(self, position: int) -> int:
        """How many tokens after the one at this position can be taken back."""
        in_block = BLOCK_TOKENS - 1 - position % BLOCK_TOKENS
        return min((min(store.max_rewind, in_block) for store in self._states), default=sys.maxsize)

    def shareable(self, length: int) -> int:
        """How much of a common prefix one sequence can compute for another."""
        return length - length % BLOCK_TOKENS if self._states else length

    def expect_branch(self, table: BlockTable, length: int) -> None:
        """Another sequence is likely to share this many of its tokens."""
        if self._states:
            table.branches.add(self.shareable(length))

    def prefill_stop(self, table: BlockTable, start: int, stop: int, length: int) -> int:
        """Where a chunk of a prompt of this length had best end, up to `stop`, so that its state can be kept."""
        if start < self.shareable(stop) and stop < length:
            stop = self.shareable(stop)
        return min([stop, *(branch for branch in table.branches if branch > start)])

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
        try:
            for pool, pages, oldest in zip(self._pools, table.pages, table.oldest, strict=True):
                for block in range(max(oldest, length // BLOCK_TOKENS * pool.store.shares_pages), len(pages)):
                    self._make_own(pool, table, pages, block, min(BLOCK_TOKENS, length - block * BLOCK_TOKENS))
        except Exception:
            self.close(table, [])
            raise
        if self._states:
            table.last_snapshot = length
            self.expect_branch(table, self._prefixes.common_length(namespace, token_ids))
            self.expect_branch(table, len(token_ids) - _REWRITTEN_TOKENS)
        return table, length

    def grow(self, table: BlockTable, token_ids: list[int], start: int, stop: int) -> None:
        """Get ready for a pass over these positions. `token_ids` has at least those before them."""
        is_due = start % BLOCK_TOKENS == 0 and start - table.last_snapshot >= self._snapshot_spacing
        if self._states and start > table.last_snapshot and (is_due or start in table.branches):
            self.publish(table, token_ids[:start])
            table.last_snapshot = start
        for group, (pool, pages) in enumerate(zip(self._pools, table.pages, strict=True)):
            if table.oldest[group] < (oldest := pool.oldest_needed(start)):
                if not pool.store.is_recurrent:
                    self.publish(table, token_ids[:start], with_state=False)
                self._slide(group, table, oldest)
            if pool.store.is_recurrent:
                pages += [NO_PAGE] * (blocks_for(stop) - 1 - len(pages))
                if len(pages) == blocks_for(stop) and pages[-1] in pool.cached:
                    self._make_own(pool, table, pages, len(pages) - 1, BLOCK_TOKENS)
            while len(pages) < blocks_for(stop):
                pages.append(self._allocate(pool, table.slot, len(pages)))

    def publish(self, table: BlockTable, token_ids: list[int], *, with_state: bool = True) -> None:
        """Let other sequences share these, its computed tokens."""
        self._prefixes.insert(table.namespace, token_ids, table.pages, with_state)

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
                if not (self._pools[group].store.is_recurrent and (block + 1) * BLOCK_TOKENS in table.branches):
                    self._prefixes.mark_passed(group, pages[block])
                self._pools[group].release(pages[block])
                pages[block] = NO_PAGE
        table.oldest[group] = oldest
        self._evict()

    def _make_own(self, pool: BlockPool, table: BlockTable, pages: list[int], block: int, num_tokens: int) -> None:
        source, pages[block] = pages[block], self._allocate(pool, table.slot, block)
        try:
            pool.store.copy(source, pages[block], num_tokens)
        finally:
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
