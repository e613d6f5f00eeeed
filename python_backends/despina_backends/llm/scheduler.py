"""The scheduler: which sequences run, and which of their tokens are in the next step.

A step has one budget of tokens. Each decoding sequence gets its one token, and the draft tokens that are likely to
pay. Prefills share the rest in chunks. A batch's sequences run only in steps of their own, when no live one has work,
and give up their slots and pages to any live one that lacks room.
"""

import sys
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import count
from operator import itemgetter

from despina_backends.core.fairness import Flow, flow_of
from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.kv_cache import BlockTable, KVCache
from despina_backends.llm.prefix_cache import common_length
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.speculative import Draft, PassCost
from despina_wire.owners import is_batch

_MIN_SHARED_TOKENS = 8
"""A sequence waits for a running one to prefill their common prefix, if that saves this many tokens."""

_DOUBLE_COST_DEPTH = 4096
"""Around this deep in a context, a token's attention costs as much as its matmuls."""

_SURE_BESIDE_PREFILL = 0.5
"""Beside a prefill, a draft token takes a row from it, and so must be at least this likely."""

_arrivals = count()


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of a request: its prompt, and the tokens generated so far."""

    token_ids: list[int]
    logits_from: int
    """The first position whose logits are still needed. Only the tokens before it may come from a cache."""
    namespace: str = ""
    """Only sequences with the same one share a prefix."""
    priority: int = 0
    """The lower, the more urgent."""
    adapter: LoraRequest | None = None
    owner: str = ""
    draft: Draft = field(default_factory=list)
    max_draft_tokens: int = 0
    """How long a draft may be, if another proposer has a better one."""
    arrival: int = field(default_factory=_arrivals.__next__)
    num_computed_tokens: int = 0
    """How many of its tokens are in the KV cache."""
    unbroken: list[range] = field(default_factory=list)
    """Runs of positions within which no chunk may end."""
    is_in_pass: bool = False
    """From when its chunk is scheduled until it advances."""
    is_batch: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_batch = is_batch(self.owner)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    def advance(self, num_computed_tokens: int) -> None:
        """Keep this many tokens. What rejected draft tokens left behind them is overwritten later."""
        self.num_computed_tokens = num_computed_tokens
        self.logits_from = max(self.logits_from, num_computed_tokens)
        self.draft, self.max_draft_tokens, self.is_in_pass = [], 0, False

    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival


class Scheduler:
    """After the chunks of `schedule` have run, the caller advances each sequence, and appends what it samples.

    Owners get max-min fair shares. A share is the larger of an owner's fractions of the slots and of the KV cache.
    """

    def __init__(
        self,
        kv_cache: KVCache,
        num_slots: int,
        step_tokens: int,
        pass_cost: PassCost,
        is_priority_global: bool = False,
    ) -> None:
        self._kv_cache = kv_cache
        self._num_slots = num_slots
        self._step_tokens = step_tokens
        self._pass_cost = pass_cost
        self._is_priority_global = is_priority_global
        self._queues: dict[str, list[Sequence]] = {}
        """Each owner's waiting sequences, by rank. The owner who last got a slot comes last."""
        self.num_waiting = 0
        self.running: dict[Sequence, BlockTable] = {}
        # These keep their pages through one more admission, so that waiting sequences share them under any budget.
        self._finished: dict[Sequence, BlockTable] = {}
        self._lacked_room = False
        self._lacks_memory: Sequence | None = None
        self.starved: list[Sequence] = []
        """Waiting sequences for which there is no memory just now, even if they ran alone."""

    @property
    def is_idle(self) -> bool:
        """A running sequence may have nothing to compute, as a talker's has while it waits for text."""
        return not (self._queues or self._finished or any(each.num_pending_tokens for each in self.running))

    @property
    def has_live_work(self) -> bool:
        is_waiting = not all(map(is_batch, self._queues))
        return is_waiting or any(each.num_pending_tokens and not each.is_batch for each in self.running)

    @property
    def num_queued(self) -> int:
        """The live sequences that lack a slot or memory: not those about to be admitted, or waiting to share a prefill.

        Any thread may ask.
        """
        num_waiting = sum(len(queue) for owner, queue in self._queues.copy().items() if not is_batch(owner))
        num_free = 0 if self._lacked_room else self._num_slots - sum(not each.is_batch for each in self.running.copy())
        return max(0, num_waiting - num_free)

    def add(self, sequence: Sequence) -> None:
        insort(self._queues.setdefault(sequence.owner, []), sequence, key=Sequence.rank)
        self.num_waiting += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence.is_in_pass:  # A recurrent state may have moved on from its computed tokens, so none stays cached.
            sequence.advance(0)
        if sequence in self.running:
            self._finished[sequence] = self.running.pop(sequence)
        else:
            self._dequeue(sequence)

    @property
    def num_needed_bytes(self) -> int:
        """For the running sequences, and for the first that waits for memory."""
        first = self._lacks_memory if self._queues else None
        waiting = self._kv_cache.bytes_for(len(first.token_ids)) if first else 0
        return self._num_promised_bytes() + waiting + self._kv_cache.block_bytes * len(self.running)

    def schedule(self, batch_step_tokens: int | None = None) -> list[tuple[Sequence, Chunk]]:
        """`batch_step_tokens` is a smaller budget for a step of a batch's sequences."""
        is_batch_step = not self.has_live_work
        for sequence in [each for each, table in self.running.items() if each.namespace != table.namespace]:
            self._preempt(sequence)
        self._lacked_room = not self._admit(is_batch_step) and not is_batch_step
        while self._finished:
            self._close(*self._finished.popitem())
        while self.running and self._num_promised_bytes() > self._limit(len(self.running)):
            self._preempt(self._pick_victim(self.running))
        active = [sequence for sequence in self.running if sequence.is_batch == is_batch_step]
        for sequence in active:
            most = self._kv_cache.max_draft_tokens(sequence.num_computed_tokens)
            sequence.draft, sequence.max_draft_tokens = sequence.draft[:most], min(sequence.max_draft_tokens, most)
        if not is_batch_step and len(active) < len(self.running):
            self._make_room_for_drafts(sum(max(len(each.draft), each.max_draft_tokens) for each in active))
        lengths = self._split_budget(active, (is_batch_step and batch_step_tokens) or self._step_tokens)
        return [(sequence, self._chunk(sequence, length)) for sequence, length in lengths.items() if length]

    def room_for_drafts(self) -> int:
        """How many tokens in all the running sequences can hold beyond their own."""
        spare = self._limit(len(self.running)) - self._num_promised_bytes()
        return max(0, spare // self._kv_cache.block_bytes - len(self.running)) * BLOCK_TOKENS

    def lengthen(self, sequence: Sequence, stop: int) -> None:
        """Give its scheduled chunk's tables pages for more draft tokens, within `room_for_drafts`."""
        self._kv_cache.grow(self.running[sequence], sequence.token_ids, sequence.num_computed_tokens, stop)

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.owner]
        del queue[bisect_left(queue, sequence.rank(), key=Sequence.rank)]
        self.num_waiting -= 1
        if not queue:
            del self._queues[sequence.owner]

    def _admit(self, is_batch_step: bool) -> bool:
        """Admit waiting sequences, the owner with the least share first. Returns whether there was room for all."""
        num_skipped: Counter[str] = Counter()  # At the head of each owner's queue.
        had_room, shares = True, self._shares() if self._queues else {}
        self._lacks_memory, self.starved = None, []
        while heads := [
            queue[num_skipped[owner]]
            for owner, queue in self._queues.items()
            if num_skipped[owner] < len(queue) and queue[0].is_batch == is_batch_step
        ]:
            sequence = min(heads, key=lambda head: (self._flow(head)[0], shares.get(head.owner, 0.0)))
            if self._kv_cache.bytes_for(len(sequence.token_ids)) > self._limit(1):
                self.starved.append(sequence)
                self._lacks_memory = self._lacks_memory or sequence
                num_skipped[sequence.owner] += 1
                continue
            # Free room is kept for the first that lacked it, or small sequences would starve a large one.
            is_shut_out = not had_room or len(self.running) == self._num_slots
            if not is_shut_out or self._preemptible_by(sequence):
                if self._waits_for_prefix(sequence):
                    num_skipped[sequence.owner] += 1
                    continue
                if self._make_room(sequence):
                    self._allocate(sequence)
                    shares = self._shares()
                    continue
                self._lacks_memory = self._lacks_memory or sequence
            had_room, num_skipped[sequence.owner] = False, sys.maxsize
        return had_room and not self.starved

    def _make_room(self, sequence: Sequence) -> bool:
        while self._finished and not self._has_room(sequence):
            self._close(*self._finished.popitem())
        while not self._has_room(sequence):
            if not (preemptible := self._preemptible_by(sequence)):
                return False
            self._preempt(self._pick_victim(preemptible))
        return True

    def _make_room_for_drafts(self, num_tokens: int) -> None:
        """The pages of a paused batch must not cost live sequences their speculative decoding."""
        while num_tokens and self.room_for_drafts() < num_tokens:
            if not (paused := [sequence for sequence in self.running if sequence.is_batch]):
                return
            self._preempt(self._pick_victim(paused))

    def _flow(self, sequence: Sequence) -> Flow:
        return flow_of(sequence.owner, sequence.priority, self._is_priority_global)

    def _by_owner(self) -> dict[str, list[Sequence]]:
        owned: dict[str, list[Sequence]] = {}
        for sequence in self.running:
            owned.setdefault(sequence.owner, []).append(sequence)
        return owned

    def _share(self, sequences: list[Sequence]) -> float:
        size = sum(self._kv_cache.bytes_for(len(sequence.token_ids)) for sequence in sequences)
        return max(len(sequences) / self._num_slots, size / max(1, self._kv_cache.budget.running))

    def _shares(self) -> dict[str, float]:
        return {owner: self._share(sequences) for owner, sequences in self._by_owner().items()}

    def _preemptible_by(self, sequence: Sequence) -> list[Sequence]:
        """Its owner's less urgent sequences, and the last of each owner who would still have as large a share."""
        owned, tier = self._by_owner(), self._flow(sequence)[0]
        own = owned.pop(sequence.owner, [])
        found = [other for other in own if other.priority > sequence.priority]
        wanted = self._share([*own, sequence])
        for others in owned.values():
            *kept, last = sorted(others, key=Sequence.rank)
            if (self._flow(last)[0], self._share(kept)) >= (tier, wanted):
                found.append(last)
        return found

    def _pick_victim(self, sequences: Iterable[Sequence]) -> Sequence:
        """The last sequence of the owner with the largest share. An only sequence is spared while an owner has two."""
        owned, shares = self._by_owner(), self._shares()

        def victim_rank(each: Sequence) -> tuple[int, float, tuple[int, int]]:
            return self._flow(each)[0], shares[each.owner] * (len(owned[each.owner]) > 1), each.rank()

        return max(sequences, key=victim_rank)

    def _has_room(self, sequence: Sequence) -> bool:
        """A block is left for each running sequence, so that one is not admitted only to be preempted at once."""
        if len(self.running) + len(self._finished) >= self._num_slots:
            return False
        kv_cache = self._kv_cache
        wanted = kv_cache.bytes_for(len(sequence.token_ids)) + kv_cache.block_bytes * len(self.running)
        lacking = self._num_promised_bytes() + wanted - self._limit(len(self.running) + 1)
        return lacking <= 0 or lacking <= kv_cache.match(sequence.namespace, self._offer_prefix(sequence))[1]

    def _limit(self, num_running: int) -> int:
        budget = self._kv_cache.budget
        return budget.running if num_running > 1 else max(budget.running, budget.alone)

    def _num_promised_bytes(self) -> int:
        """What is held, and what the running sequences need for the tokens that they have."""
        to_come = (self._kv_cache.bytes_to_grow(table, len(each.token_ids)) for each, table in self.running.items())
        return self._kv_cache.held_bytes + sum(to_come)

    def _waits_for_prefix(self, sequence: Sequence) -> bool:
        """Whether a running prefill will soon compute its prefix. This is how a request's choices share a prompt."""
        for other, table in self.running.items():
            is_as_urgent = (other.is_batch, other.priority) <= (sequence.is_batch, sequence.priority)
            if other.num_pending_tokens > 1 and is_as_urgent:
                shared = self._kv_cache.shareable(_common_prefix_length(sequence, other))
                gain = shared - other.num_computed_tokens
                if gain >= _MIN_SHARED_TOKENS or (gain > 0 and shared == sequence.logits_from):
                    self._kv_cache.expect_branch(table, shared)
                    return True
        return False

    def _offer_prefix(self, sequence: Sequence) -> list[int]:
        """Publish the sequence that has computed most of its prefix. Returns the tokens that may come from a cache."""
        holders = self.running | self._finished
        shared = {other: min(_common_prefix_length(sequence, other), other.num_computed_tokens) for other in holders}
        if any(shared.values()):
            best = max(shared, key=shared.__getitem__)
            computed = best.token_ids[: best.num_computed_tokens]
            self._kv_cache.publish(holders[best], computed, with_state=shared[best] == len(computed))
        return sequence.token_ids[: sequence.logits_from]

    def _allocate(self, sequence: Sequence) -> None:
        """Give it the lowest free slot, and the longest prefix that is cached."""
        taken = {table.slot for table in (self.running | self._finished).values()}
        slot = next(slot for slot in count() if slot not in taken)
        table, sequence.num_computed_tokens = self._kv_cache.open(
            slot, sequence.namespace, self._offer_prefix(sequence)
        )
        self._dequeue(sequence)
        if sequence.owner in self._queues:
            self._queues[sequence.owner] = self._queues.pop(sequence.owner)
        self.running[sequence] = table

    def _close(self, sequence: Sequence, table: BlockTable) -> None:
        self._kv_cache.close(table, sequence.token_ids[: sequence.num_computed_tokens])

    def _preempt(self, sequence: Sequence) -> None:
        self._close(sequence, self.running[sequence])
        del self.running[sequence]  # Only now, so that the engine still finds it if the KV cache has failed.
        sequence.advance(0)
        self.add(sequence)

    def _split_budget(self, active: list[Sequence], step_tokens: int) -> dict[Sequence, int]:
        """Each sequence's tokens: one for a decode, and an equal part of the rest for each owner's prefills."""
        lengths = {sequence: int(sequence.num_pending_tokens == 1) for sequence in active}
        prefills: dict[Flow, list[Sequence]] = {}
        for sequence in (sequence for sequence in lengths if sequence.num_pending_tokens > 1):
            prefills.setdefault(self._flow(sequence), []).append(sequence)
        self._add_draft_tokens(lengths, step_tokens, is_beside_prefill=bool(prefills))
        budget = float(step_tokens - sum(lengths.values()))
        # Those who need least come first, and leave the rest of their part to the others.
        flows = sorted(prefills, key=lambda flow: (flow[0], sum(each.num_pending_tokens for each in prefills[flow])))
        for index, flow in enumerate(flows):
            num_sharing = sum(tier == flow[0] for tier, _ in flows[index:])
            if budget >= 1 or flow[0] == flows[0][0]:
                budget -= _split_prefill(prefills[flow], budget / num_sharing, lengths)
        return lengths

    def _add_draft_tokens(self, lengths: dict[Sequence, int], step_tokens: int, *, is_beside_prefill: bool) -> None:
        """Add the likeliest draft tokens, for as long as each raises the expected tokens per second of the pass."""
        proposed = [(probability, sequence) for sequence in lengths for _, probability in sequence.draft]
        if not proposed:
            return
        num_decoding, cost = sum(lengths.values()), self._pass_cost.of
        room = min((step_tokens - num_decoding) // (4 if is_beside_prefill else 1), self.room_for_drafts())
        expected = float(num_decoding)
        for rows, (probability, sequence) in enumerate(nlargest(room, proposed, key=itemgetter(0)), num_decoding):
            least = _SURE_BESIDE_PREFILL if is_beside_prefill else expected * (cost(rows + 1) / cost(rows) - 1)
            if probability <= least:
                break
            lengths[sequence] += 1
            expected += probability

    def _chunk(self, sequence: Sequence, length: int) -> Chunk:
        start, table = sequence.num_computed_tokens, self.running[sequence]
        stop, sequence.is_in_pass = start + length, True
        if sequence.num_pending_tokens > 1:
            stop = self._kv_cache.prefill_stop(table, start, stop, len(sequence.token_ids))
            stop = next((run.stop for run in sequence.unbroken if stop - 1 in run), stop)
        num_logits = max(0, stop - max(start, sequence.logits_from))
        draft_ids = [token_id for token_id, _ in sequence.draft[: max(0, stop - len(sequence.token_ids))]]
        token_ids = sequence.token_ids[start:stop] + draft_ids
        self._kv_cache.grow(table, sequence.token_ids, start, stop)
        return Chunk(
            table.slot,
            start,
            token_ids,
            num_logits,
            sequence.adapter,
            pages=table.pages,
            num_draft_tokens=len(draft_ids),
        )


def _common_prefix_length(sequence: Sequence, other: Sequence) -> int:
    if sequence.namespace != other.namespace:
        return 0
    return min(common_length(sequence.token_ids, other.token_ids), sequence.logits_from)


def _split_prefill(prefills: list[Sequence], budget: float, lengths: dict[Sequence, int]) -> float:
    """Add to `lengths` the chunks of one owner's prefills, and return their cost.

    Half of the budget goes to the prompt whose turn it is, and half to the shortest ones. So a short prompt does not
    wait for a long one, and a long one is never starved.
    """
    first, left = min(prefills, key=Sequence.rank), budget
    shortest_first = sorted(prefills, key=lambda sequence: (sequence.priority, sequence.num_pending_tokens))
    for sequence, share in [(first, 0.5), *((sequence, 1.0) for sequence in shortest_first)]:
        # Shorter chunks keep others' streams smooth, but read the weights more often.
        cost = 1 + sequence.num_computed_tokens // 256 * 256 / _DOUBLE_COST_DEPTH if len(lengths) > 1 else 1
        least = int(sequence is first and not lengths[first])
        length = max(least, min(sequence.num_pending_tokens - lengths[sequence], int(left * share / cost)))
        lengths[sequence] += length
        left -= length * cost
    return budget - left
