"""Run sequences through a runner with no engine, on the real allocator: to check its logits, and to time it."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from despina_backends.llm.kv_cache import BlockTable, KVBudget, KVCache
from despina_backends.llm.models.check import STEPS, check_sequences, rounds_within, thinned_logits
from despina_backends.llm.models.shapes import MAX_PREFILL_WIDTH
from despina_backends.llm.runners.base import DeviceLogits, Logits, LogitsRow, LogitsRows, Runner, on_host
from despina_backends.llm.runners.chunk import Chunk, SamplingMetadata

_CHUNK_TOKENS = MAX_PREFILL_WIDTH // 2
_TIMED_SEQUENCES, _TIMED_PROMPT, _TIMED_STEPS = 16, 128, 8


class WrongLogitsError(Exception):
    pass


class Driver:
    """The runner's KV cache must be empty, and is so again after `close`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._kv_cache = KVCache(runner.stores, KVBudget(sys.maxsize, idle=0), _CHUNK_TOKENS)
        self._sequences: dict[int, tuple[BlockTable, list[int]]] = {}

    def step(self, new: Mapping[int, list[int]], num_logits: int = 1) -> dict[int, LogitsRows]:
        """Append tokens to each slot's sequence in one pass. Returns the logits of each one's last tokens."""
        chunks, greedy = [], SamplingMetadata(uniforms=(0.0,) * num_logits)
        for slot, token_ids in new.items():
            if slot not in self._sequences:
                self._sequences[slot] = self._kv_cache.open(slot, str(slot), [])[0], []
            table, known = self._sequences[slot]
            self._kv_cache.grow(table, known, len(known), len(known) + len(token_ids))
            chunks.append(Chunk(slot, len(known), token_ids, num_logits, sampling=greedy, pages=table.pages))
            known += token_ids
        return dict(zip(new, self._runner.run(chunks), strict=True))

    def prefill(self, slot: int, token_ids: list[int]) -> None:
        for start in range(0, len(token_ids), _CHUNK_TOKENS):
            self.step({slot: token_ids[start : start + _CHUNK_TOKENS]}, 0)

    def start(self, prompts: Sequence[list[int]]) -> dict[int, LogitsRows]:
        for slot, prompt in enumerate(prompts):
            self.prefill(slot, prompt[:-1])
        return self.step({slot: prompt[-1:] for slot, prompt in enumerate(prompts)})

    def step_greedily(self, last: Mapping[int, LogitsRows]) -> dict[int, LogitsRows]:
        return self.step({slot: [_best(rows[-1])] for slot, rows in last.items()})

    def close(self) -> None:
        while self._sequences:
            self._kv_cache.close(self._sequences.popitem()[1][0], [])


def _best(row: LogitsRow) -> int:
    return row.sampled[1] if isinstance(row, DeviceLogits) and row.sampled else int(on_host(row).argmax())


def decode(
    runner: Runner, prompts: Sequence[list[int]], count: int, logits: list[Logits] | None = None
) -> list[list[int]]:
    """Greedy replies of `count` tokens. `logits` gets each step's, as [sequences, vocab_size]."""
    replies: list[list[int]] = [[] for _ in prompts]
    with closing(Driver(runner)) as driver:
        found = driver.start(prompts)
        for left in reversed(range(count)):
            for reply, rows in zip(replies, found.values(), strict=True):
                reply.append(_best(rows[-1]))
            if logits is not None:
                logits.append(np.stack([on_host(rows[-1]) for rows in found.values()]))
            found = driver.step_greedily(found) if left else {}
    return replies


def step_seconds(runner: Runner, num_sequences: int, prompt_tokens: int, num_steps: int) -> float:
    """The median time of a decode step, which ends when its tokens reach the host."""
    prompts = np.random.default_rng(0).integers(runner.vocab_size, size=(num_sequences, prompt_tokens)).tolist()
    with closing(Driver(runner)) as driver:
        found, times = driver.start(prompts), [time.perf_counter()]
        for _ in range(num_steps):
            found = driver.step_greedily(found)
            times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def brief_timing(runner: Runner) -> float:
    """The seconds of one sequence's decode step and of a batch's, together."""
    num_steps = min(_TIMED_STEPS, runner.context_length - 1)
    prompt_tokens = min(_TIMED_PROMPT, runner.context_length - num_steps)
    counts = 1, min(_TIMED_SEQUENCES, runner.num_slots)
    return sum(step_seconds(runner, count, prompt_tokens, num_steps) for count in counts)


def check_runner(runner: Runner, expected: Sequence[Logits], max_bytes: int, tolerance: float) -> None:
    """Raises `WrongLogitsError` unless it gives the expected logits, those at each sequence's `checked_positions`.

    The sequences take no more than `max_bytes` of the KV cache.
    """
    sequences = check_sequences(runner.vocab_size, runner.context_length)[: runner.num_slots]
    bytes_for = KVCache(runner.stores, KVBudget(max_bytes), _CHUNK_TOKENS).bytes_for
    while sequences[1:] and sum(bytes_for(len(each)) for each in sequences) > max_bytes:
        sequences.pop()
    with closing(Driver(runner)) as driver:
        starts = [0] * len(sequences)
        for index, lengths in enumerate(rounds_within(runner.context_length)):
            stops = [length - sum(STEPS) for length in lengths]
            for slot, token_ids in enumerate(sequences):  # What is left shares one pass with the others'.
                alone = max(0, stops[slot] - starts[slot] - _CHUNK_TOKENS // 2)
                driver.prefill(slot, token_ids[starts[slot] : starts[slot] + alone])
                starts[slot] += alone
            steps = []
            for width in STEPS:
                stops = [stop + width for stop in stops]
                new = {slot: each[starts[slot] : stops[slot]] for slot, each in enumerate(sequences)}
                steps.append(driver.step(new, width))
                starts = stops.copy()
            for slot in range(len(sequences)):
                found = thinned_logits(np.stack([on_host(row) for step in steps for row in step[slot]]))
                error = _error(found, expected[slot][index * len(found) : (index + 1) * len(found)])
                if not error <= tolerance:
                    raise WrongLogitsError(f"its logits are {error:.0%} off after {lengths[slot]} tokens of a batch")


def _error(found: Logits, expected: Logits) -> float:
    """The worst of the three kinds of step. Of a kind's three rows the median counts, since rounding alone can send
    one token to other experts. Tokens that the model bans are left out."""
    is_allowed = (expected > -1e4).all(0)
    errors = np.linalg.norm((found - expected)[:, is_allowed], axis=1) / np.linalg.norm(expected[:, is_allowed], axis=1)
    return float(np.median(errors.reshape(-1, 3), 1).max())
