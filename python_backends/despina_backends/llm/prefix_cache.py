"""The prefix cache: a tree of token blocks, which names the pages that hold them."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from despina_backends.llm.block_pool import BLOCK_TOKENS, NO_PAGE, BlockPool, blocks_for
from despina_wire.owners import is_batch


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix. It bisects, so that long lists are compared in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


@dataclass(eq=False, slots=True)
class Block:
    """Its pages hold only after the tokens of the blocks above it."""

    namespace: str
    parent: "Block | None"
    token_ids: tuple[int, ...]
    """Fewer than BLOCK_TOKENS only in a leaf."""
    pages: list[int]
    """One for each pool. A group that does not keep every position may lack its page."""
    children: dict[tuple[int, ...], "Block"] = field(default_factory=dict)


class PrefixCache:
    """Sequences share a prefix only within one namespace.

    Any block may be evicted: a running sequence keeps the pages that it holds, and inserts them again when it ends.
    The namespaces of batches, which are marked as their owners are, go before all others.
    """

    def __init__(self, pools: list[BlockPool]) -> None:
        self._pools = pools
        self._has_state = any(pool.store.is_recurrent for pool in pools)
        self._block_of: dict[tuple[int, int], Block] = {}
        """By pool and page."""
        self._roots: dict[str, dict[tuple[int, ...], Block]] = {}
        # Least recently used first. A block always comes after its children, so the first one is a leaf.
        self._recency = {True: OrderedDict[Block, None](), False: OrderedDict[Block, None]()}
        """By whether they are of a batch."""
        self._passed: OrderedDict[tuple[Block, int], None] = OrderedDict()
        """Pages that a window has slid past, by block and pool. Only a sequence that branches off there needs them."""

    def match(self, namespace: str, token_ids: list[int]) -> tuple[list[Block], int]:
        """The longest prefix from which every group can go on: its blocks, the last perhaps in part, and its length."""
        path, length = self._walk(namespace, token_ids)
        while length and (usable := self._usable_length(path, length)) < length:
            length = usable
        return path[: blocks_for(length)], length

    def common_length(self, namespace: str, token_ids: list[int]) -> int:
        """How many of these tokens an earlier sequence had, whether or not every group can go on from there."""
        return self._walk(namespace, token_ids)[1]

    def insert(self, namespace: str, token_ids: list[int], tables: list[list[int]], with_state: bool) -> None:
        """Offer a sequence's pages, which hold these tokens. Those of blocks that are cached already are not taken."""
        path, length = self._walk(namespace, token_ids)
        if length < len(token_ids) and length % BLOCK_TOKENS:
            partial = path.pop()
            # Its longer version is about to come, and stands in for it, unless it has a recurrent state.
            if len(partial.token_ids) == length % BLOCK_TOKENS and not self._has_state:
                self._remove(partial)
        recency = self._recency[is_batch(namespace)]
        for start in range(len(path) * BLOCK_TOKENS, len(token_ids), BLOCK_TOKENS):
            key = tuple(token_ids[start : start + BLOCK_TOKENS])
            block = Block(namespace, path[-1] if path else None, key, [NO_PAGE] * len(self._pools))
            self._siblings(block)[key], recency[block] = block, None
            path.append(block)
        if path and len(path[-1].token_ids) > len(token_ids) - (len(path) - 1) * BLOCK_TOKENS:
            self.touch(path)
            path.pop()  # The sequence's own page holds only a part of that block.
        for group, (pool, table) in enumerate(zip(self._pools, tables, strict=True)):
            last = pool.oldest_needed(len(token_ids)) if with_state else len(path)
            for index in range(last if pool.store.is_recurrent else 0, len(path)):
                self._offer(path[index], group, table[index])
        self.touch(path)

    def mark_passed(self, group: int, page: int) -> None:
        if block := self._block_of.get((group, page)):
            self._passed[block, group] = None

    def touch(self, path: list[Block]) -> None:
        recency = self._recency[bool(path) and is_batch(path[0].namespace)]
        for block in reversed(path):
            recency.move_to_end(block)

    def evict_one(self) -> bool:
        """Returns whether there was anything left to evict."""
        if self._passed:
            self._drop_page(*next(iter(self._passed)))
        elif recency := self._recency[True] or self._recency[False]:
            self._remove(next(iter(recency)))
        else:
            return False
        return True

    def _offer(self, block: Block, group: int, page: int) -> None:
        if page == NO_PAGE:
            return
        self._passed.pop((block, group), None)
        if block.pages[group] == NO_PAGE:
            if shorter := self._block_of.get((group, page)):  # The page has been filled further since.
                self._remove(shorter)
            block.pages[group], self._block_of[group, page] = page, block
            self._pools[group].cached.add(page)

    def _usable_length(self, path: list[Block], length: int) -> int:
        """`length`, or a shorter one to try."""
        last = blocks_for(length) - 1
        for group, pool in enumerate(self._pools):
            if pool.store.is_recurrent and last * BLOCK_TOKENS + len(path[last].token_ids) != length:
                return last * BLOCK_TOKENS
            for index in range(last, pool.oldest_needed(length) - 1, -1):
                if path[index].pages[group] == NO_PAGE:
                    return index * BLOCK_TOKENS
        return length

    def _walk(self, namespace: str, token_ids: list[int]) -> tuple[list[Block], int]:
        """The blocks of the longest stored prefix, the last perhaps in part, and that prefix's length."""
        path: list[Block] = []
        children = self._roots.get(namespace, {})
        for start in range(0, len(token_ids), BLOCK_TOKENS):
            key = tuple(token_ids[start : start + BLOCK_TOKENS])
            if key not in children:
                lengths = {block: common_length(other, key) for other, block in children.items() if other[0] == key[0]}
                if not lengths:
                    return path, start
                # A state serves only after all of its block's tokens.
                whole = {block for block in lengths if self._has_state and lengths[block] == len(block.token_ids)}
                best = max(whole or lengths, key=lambda block: (lengths[block], -len(block.token_ids)))
                return [*path, best], start + lengths[best]
            path.append(children[key])
            children = path[-1].children
        return path, len(token_ids)

    def _siblings(self, block: Block) -> dict[tuple[int, ...], Block]:
        return block.parent.children if block.parent else self._roots.setdefault(block.namespace, {})

    def _drop_page(self, block: Block, group: int) -> None:
        self._passed.pop((block, group), None)
        if block.pages[group] != NO_PAGE:
            del self._block_of[group, block.pages[group]]
            self._pools[group].evict(block.pages[group])
            block.pages[group] = NO_PAGE

    def _remove(self, leaf: Block) -> None:
        for group in range(len(self._pools)):
            self._drop_page(leaf, group)
        del self._siblings(leaf)[leaf.token_ids], self._recency[is_batch(leaf.namespace)][leaf]
        if not self._roots[leaf.namespace]:
            del self._roots[leaf.namespace]
