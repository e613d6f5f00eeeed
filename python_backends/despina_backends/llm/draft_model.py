"""Speculative decoding with a small model of the same vocabulary, or with the target's own multi-token head."""

from dataclasses import dataclass, replace

import numpy as np

from despina_backends.llm.runners.base import Logits, Runner, on_host
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.scheduler import Scheduler, Sequence
from despina_backends.llm.speculative import PassCost

Batch = list[tuple[Sequence, Chunk]]

_SURE_PROBABILITY = 0.7
"""Another proposer's draft stands if its first token is this likely."""
_PRIOR_HIT_RATES = (0.25, 0.45, 0.65, 0.8, 0.92)
"""How often a token is accepted, by the fifth in which the draft model's own probability for it lies."""
_LEARNING_RATE = 0.02


@dataclass(slots=True)
class _Drafting:
    sequence: Sequence
    chunk: Chunk
    """The target's, with the draft so far."""
    levels: list[int]
    """Each draft token's index in the hit rates."""
    probability: float = 1.0
    """That all of the draft so far is accepted."""


class DraftModel:
    """A small model reads every chunk before the target does, and its pages share the target's blocks.

    So a cached prefix serves both. A head has the target's stores, where the target's pass writes its keys and values.
    """

    def __init__(self, runner: Runner, cost: PassCost, target: Runner, target_cost: PassCost) -> None:
        self._runner, self._cost, self._target_cost = runner, cost, target_cost
        self._is_head = runner.stores is target.stores
        self.stores = [] if self._is_head else runner.stores
        self._first_store = 0 if self._is_head else len(target.stores)
        self._vocab_size = min(runner.vocab_size, target.vocab_size)  # Either may be padded.
        for store in self.stores:
            store.window += bool(store.window)  # Each chunk is read from one token earlier.
        self._hit_rates = list(_PRIOR_HIT_RATES)
        self._drafted: list[_Drafting] = []

    def extend(self, batch: Batch, scheduler: Scheduler, step_tokens: int) -> Batch:
        """The batch, with the drafts that raise its expected tokens per second."""
        end = self._runner.context_length
        within = [
            (sequence, chunk if chunk.stop <= end else replace(chunk, token_ids=chunk.token_ids[: end - chunk.start]))
            for sequence, chunk in batch
            if chunk.start < end
        ]
        self._drafted = [
            _Drafting(sequence, _with_draft(chunk, []), [])
            for sequence, chunk in within
            if sequence.max_draft_tokens and not (sequence.draft and sequence.draft[0][1] >= _SURE_PROBABILITY)
        ]
        own = {each.sequence: each.chunk for each in self._drafted}
        rows = sum(len(own.get(sequence, chunk).token_ids) for sequence, chunk in batch)
        if self._is_head:
            if not self._would_pay(self._drafted, len(batch), rows, 0):
                self._drafted = []
                return batch
            first = [self._own(chunk, [], True) for chunk in own.values()]
        else:  # The last token of an accepted draft has not been read, so each chunk starts one token early.
            first = [
                self._own(own.get(each, chunk), each.token_ids[: chunk.start][-1:], each in own)
                for each, chunk in within
            ]
        logits = [on_host(rows[0]) for rows in self._runner.run(first) if len(rows)] if first else []
        room = min(step_tokens - rows, scheduler.room_for_drafts())
        self._draft(logits, scheduler, len(batch), rows, rows + room)
        own = {each.sequence: each.chunk for each in self._drafted}
        return [(sequence, own.get(sequence, chunk)) for sequence, chunk in batch]

    def learn(self) -> None:
        """Call it once the step's tokens are sampled."""
        for each in self._drafted:
            sampled = each.sequence.token_ids[each.chunk.start + 1 :]
            for level, proposed, token_id in zip(each.levels, each.chunk.token_ids[1:], sampled, strict=False):
                self._hit_rates[level] += _LEARNING_RATE * ((proposed == token_id) - self._hit_rates[level])
        # A rate so low that it is never tried would never be corrected.
        pairs = zip(self._hit_rates, _PRIOR_HIT_RATES, strict=True)
        self._hit_rates = [rate + _LEARNING_RATE / 20 * (prior - rate) for rate, prior in pairs]

    def _draft(self, logits: list[Logits], scheduler: Scheduler, expected: float, rows: int, max_rows: int) -> None:
        active, target_cost, spent = self._drafted, self._target_cost.of, self._cost.of(2 * len(logits))
        while active:
            going_on = []
            for each, row in zip(active, logits, strict=True):
                token_id, level = self._best(row)
                probability = each.probability * self._hit_rates[level]
                least = expected * (target_cost(rows + 1) - target_cost(rows)) / (spent + target_cost(rows))
                if rows >= max_rows or probability <= least:
                    continue
                each.chunk = _with_draft(each.chunk, [*each.chunk.token_ids[1:], token_id])
                each.levels, each.probability = [*each.levels, level], probability
                scheduler.lengthen(each.sequence, each.chunk.stop)
                expected, rows = expected + probability, rows + 1
                if len(each.levels) < each.sequence.max_draft_tokens and each.chunk.stop < self._runner.context_length:
                    going_on.append(each)
            if not self._would_pay(going_on, expected, rows, spent):
                return
            active, spent = going_on, spent + self._cost.of(len(going_on))
            last = [
                replace(each.chunk, start=each.chunk.stop - 1, token_ids=each.chunk.token_ids[-1:]) for each in active
            ]
            logits = [on_host(found[0]) for found in self._runner.run([self._own(chunk, [], True) for chunk in last])]

    def _would_pay(self, drafting: list[_Drafting], expected: float, rows: int, spent: float) -> bool:
        """Whether one more token for each is likely to raise the step's tokens per second."""
        target_cost = self._target_cost.of
        gain = sum(each.probability for each in drafting) * sum(self._hit_rates) / len(self._hit_rates)
        cost = self._cost.of(len(drafting)) + target_cost(rows + len(drafting)) - target_cost(rows)
        return bool(drafting) and gain * (spent + target_cost(rows)) > expected * cost

    def _own(self, chunk: Chunk, before: list[int], has_logits: bool) -> Chunk:
        """The draft model's form of a target's chunk. It sees no image, and has no adapter."""
        token_ids = [each if 0 <= each < self._vocab_size else 0 for each in (*before, *chunk.token_ids)]
        pages = chunk.pages[self._first_store :]
        return Chunk(chunk.slot, chunk.start - len(before), token_ids, int(has_logits), pages=pages)

    def _best(self, logits: Logits) -> tuple[int, int]:
        token_id = int(logits[: self._vocab_size].argmax())
        total = np.exp(logits[logits > logits[token_id] - 8] - logits[token_id]).sum()
        return token_id, min(int(len(self._hit_rates) / max(total, 1)), len(self._hit_rates) - 1)


def _with_draft(chunk: Chunk, draft_ids: list[int]) -> Chunk:
    token_ids = [chunk.token_ids[0], *draft_ids]
    return replace(chunk, token_ids=token_ids, num_logits=len(token_ids), num_draft_tokens=len(draft_ids))
