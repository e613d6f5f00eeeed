"""The scheduler and the paged KV cache, over pages that record what each token has seen."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.prefix_cache import common_length
from despina_backends.llm.scheduler import Scheduler, Sequence
from support.scripted import COST, ListStore

STORES = {
    "full": {},
    "slots": {"shares_pages": False},
    "narrow": {"window": 5},
    "wide": {"window": 33},
    "recurrent": {"is_recurrent": True},
}


def history(sequence, start, stop):
    """For each token, all that a real key depends on: its namespace, and the tokens up to it."""
    return [hash((sequence.namespace, *sequence.token_ids[: place + 1])) for place in range(start, stop)]


class Rig:
    """`budget` and `cache` count tokens, for each kind of layer."""

    def __init__(self, num_slots=4, budget=1000, cache=1000, step_tokens=32, is_priority_global=False, kinds=("full",)):
        self.stores = [ListStore(**STORES[kind]) for kind in kinds]
        self.kv_cache = KVCache(self.stores, KVBudget(budget * len(kinds), cache * len(kinds)), step_tokens)
        self.scheduler = Scheduler(self.kv_cache, num_slots, step_tokens, COST, is_priority_global)
        self.num_slots, self.step_tokens = num_slots, step_tokens
        self.final_lengths, self.rows, self.ended = {}, {}, []
        self.num_run = 0

    def cached(self, token_ids, namespace=""):
        return self.kv_cache.match(namespace, list(token_ids))[0]

    def add(self, token_ids, new_tokens=1, scored=False, **options):
        sequence = Sequence(list(token_ids), 0 if scored else len(token_ids) - 1, **options)
        self.final_lengths[sequence] = len(token_ids) + new_tokens
        self.rows[sequence] = sequence.logits_from
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_lengths[sequence]
        self.ended.append(sequence)

    def step(self):
        is_batch_step = all(sequence.is_batch for sequence in self.final_lengths)
        batch = self.scheduler.schedule()
        assert all(sequence.is_batch == is_batch_step for sequence, _ in batch)
        assert len({chunk.slot for _, chunk in batch}) == len(batch)
        assert sum(len(chunk.token_ids) for _, chunk in batch) <= max(self.step_tokens, self.num_slots)
        active = [sequence for sequence in self.scheduler.running if sequence.is_batch == is_batch_step]
        assert {sequence for sequence in active if sequence.num_pending_tokens == 1} <= dict(batch).keys()
        for sequence, chunk in batch:
            self._run(sequence, chunk)
        used, held, budget = self.kv_cache.used_bytes, self.kv_cache.held_bytes, self.kv_cache.budget
        assert used == BLOCK_TOKENS * sum(len(store.pages) for store in self.stores)
        assert held <= budget.running and used - held <= budget.idle and used <= max(held, budget.total)
        return {sequence: len(chunk.token_ids) for sequence, chunk in batch}

    def _run(self, sequence, chunk):
        for store, table in zip(self.stores, chunk.pages, strict=True):
            window = 2 if store.is_recurrent else store.window or chunk.stop
            oldest, first = max(0, chunk.start + 1 - window), chunk.stop - 1 if store.is_recurrent else chunk.start
            assert store.read(table, oldest, chunk.start) == history(sequence, oldest, chunk.start)
            if store.is_recurrent:  # A new state leaves nothing of the one before.
                store.write(table, first - first % BLOCK_TOKENS, [None] * BLOCK_TOKENS)
            store.write(table, first, history(sequence, first, chunk.stop))
        assert chunk.token_ids == sequence.token_ids[chunk.start : chunk.stop] != []
        if chunk.num_logits:  # Each position's logits come once, in order.
            assert chunk.stop - chunk.num_logits == self.rows[sequence]
            self.rows[sequence] = chunk.stop
        self.num_run += len(chunk.token_ids)
        sequence.advance(chunk.stop)
        if not sequence.num_pending_tokens:
            assert chunk.num_logits
            sequence.token_ids.append(len(sequence.token_ids) % 2)
            if len(sequence.token_ids) == self.final_lengths[sequence]:
                self.end(sequence)

    def drain(self):
        for _ in range(5000):
            if self.scheduler.is_idle:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")


prompts = st.builds(
    lambda stem, tail: [7] * stem + tail, st.integers(0, 45), st.lists(st.integers(0, 1), min_size=1, max_size=25)
)
arrivals = st.fixed_dictionaries(
    {
        "token_ids": prompts,
        "new_tokens": st.integers(1, 30),
        "scored": st.booleans(),
        "namespace": st.sampled_from(["a", "b", "batch:a"]),
        "priority": st.integers(0, 1),
        "owner": st.sampled_from([*"xyz", "batch:x"]),
    }
)


@given(
    rig=st.builds(
        Rig,
        num_slots=st.integers(1, 5),
        budget=st.integers(112, 250),
        cache=st.integers(0, 200),
        step_tokens=st.integers(1, 64),
        is_priority_global=st.booleans(),
        kinds=st.lists(st.sampled_from(list(STORES)), min_size=1, max_size=3),
    ),
    script=st.lists(st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 20)), min_size=3, max_size=14),
)
def test_every_sequence_sees_its_own_history_within_the_budgets(rig, script):
    for arrival, steps, cancelled in script:
        rig.add(**arrival)
        for _ in range(steps):
            rig.step()
        if cancelled is not None and cancelled < len(rig.final_lengths):
            rig.end(list(rig.final_lengths)[cancelled])
    rig.drain()
    assert len(rig.ended) == len(script)
    assert not rig.kv_cache.held_bytes
    rig.kv_cache.resize(KVBudget(0, total=0))
    assert not any(store.pages for store in rig.stores)


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_common_length_is_where_lists_first_differ(stem, first, second):
    assert common_length([*stem, 0, *first], [*stem, 1, *second]) == len(stem)
    assert common_length(stem, stem + first) == len(stem)


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt():
    rig = Rig()
    stream = rig.add([1], new_tokens=50)
    rig.step()
    long, short = rig.add(range(100, 600)), rig.add(range(10))
    assert rig.step() == {stream: 1, long: 21, short: 10}


@pytest.mark.parametrize("room", [{"num_slots": 3}, {"budget": 250}])
@pytest.mark.parametrize("is_priority_global", [False, True])
def test_a_live_sequence_takes_a_batchs_room_and_has_its_steps_to_itself(room, is_priority_global):
    rig = Rig(**room, is_priority_global=is_priority_global)
    for start in range(6):
        rig.add(range(start, start + 64), new_tokens=9, owner="batch:me", priority=-5)
    assert sum(rig.step().values()) == 32 and not rig.scheduler.num_queued
    live = rig.add(range(100, 164), new_tokens=2, owner="me", priority=5)
    assert [rig.step() for _ in range(3)] == [{live: 32}, {live: 32}, {live: 1}]
    rig.drain()
    assert len(rig.ended) == 7


def test_a_paused_batch_gives_up_its_pages_for_a_live_draft():
    rig = Rig(budget=192)
    for start in (200, 300):
        rig.add(range(start, start + 40), new_tokens=50, owner="batch:me")
    for _ in range(4):
        rig.step()
    live = rig.add(range(40), new_tokens=9)
    while live.num_pending_tokens > 1:
        rig.step()
    assert len(rig.scheduler.running) == 3 and not rig.scheduler.room_for_drafts()
    live.draft = [(1, 0.99)] * 3
    assert [(each, len(chunk.token_ids)) for each, chunk in rig.scheduler.schedule()] == [(live, 4)]


def test_a_batch_evicts_no_live_prefix():
    rig = Rig(cache=80)
    rig.add([1] * 32)
    for token_id in range(2, 9):
        rig.add([token_id] * 32, owner="batch:me", namespace="batch:")
        rig.drain()
    assert (rig.cached([1] * 32), rig.cached([8] * 32, "batch:"), rig.cached([2] * 32, "batch:")) == (32, 32, 0)


def test_choices_share_their_prompt_even_with_no_prefix_cache():
    rig = Rig(cache=0)
    for _ in range(10):
        rig.add(range(100))
    rig.drain()
    assert rig.num_run == 100 + 9


def test_a_prefix_outlives_its_request_to_the_token_but_only_in_its_namespace():
    rig = Rig()
    rig.add(range(50))
    rig.drain()
    assert rig.cached([*range(37), 99]) == 37
    assert rig.cached(range(50), "other") == 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    rig = Rig(cache=80)
    first, second, third = ([start] * 32 for start in (1, 2, 3))
    for prompt in (first, second, first, third):
        rig.add(prompt)
        rig.drain()
    assert [rig.cached(prompt) for prompt in (first, second, third)] == [32, 16, 32]


def test_choices_and_later_turns_share_whole_blocks_with_no_copy():
    rig = Rig(num_slots=8, budget=640 + 16 * 16)
    for _ in range(8):
        rig.add(range(645), new_tokens=10)
    while len(rig.scheduler.running) < 8:
        rig.step()
    assert rig.kv_cache.used_bytes == 640 + 8 * 16
    rig.drain()
    rig.add([*range(645), 1, 0, 999])
    rig.drain()
    assert rig.stores[0].num_copied == 7 * 4 + 7 and rig.num_run == 645 + 7 + 8 * 9 + 1


def test_a_sliding_layer_holds_only_its_window_and_what_it_has_passed_is_evicted_first():
    rig = Rig(cache=10_000, kinds=("full", "wide"))
    rig.add(range(1000, 1064))
    rig.drain()
    sequence = rig.add(range(800), new_tokens=5)
    while len(sequence.token_ids) < 803:
        rig.step()
    assert rig.kv_cache.held_bytes == 816 + 48
    rig.drain()
    assert rig.cached(range(400)) == 400
    rig.kv_cache.resize(KVBudget(2000, total=816 + 48 + 64 + 64))
    assert (rig.cached(sequence.token_ids[:803]), rig.cached(range(1000, 1064)), rig.cached(range(400))) == (803, 64, 0)


def test_a_recurrent_state_is_resumed_only_where_it_was_kept_and_takes_no_draft():
    rig = Rig(kinds=("full", "recurrent"))
    rig.add(range(70))
    rig.drain()
    assert [rig.cached([*range(length), 999]) for length in (70, 69, 40, 20)] == [70, 48, 32, 0]
    sequence = rig.add([5], new_tokens=3)
    rig.step()
    sequence.draft = [(0, 0.99)]
    assert rig.step() == {sequence: 1}


def test_large_states_are_kept_only_where_prompts_have_branched():
    rig = Rig(kinds=("full", "recurrent"))
    rig.kv_cache._snapshot_spacing = 1000
    for tail in (1, 2):
        assert rig.cached([*range(50), 3]) == 0
        rig.add([*range(50), *[tail] * 60], new_tokens=40)
        rig.drain()
    assert rig.cached([*range(50), 3]) == 48
    assert len(rig.stores[1].pages) == 1 + 2 * 2  # And near each prompt's end, and at each reply's.


def test_a_state_that_a_failed_pass_may_have_changed_is_not_cached():
    rig = Rig(kinds=("full", "recurrent"))
    sequence = rig.add(range(5), new_tokens=9)
    rig.step()
    rig.scheduler.schedule()
    rig.end(sequence)
    rig.drain()
    assert rig.cached([*range(5), 99]) == 0


def test_choices_that_share_a_snapshot_start_together():
    rig = Rig(num_slots=8, step_tokens=128, kinds=("full", "recurrent"))
    for _ in range(8):
        rig.add(range(44), new_tokens=9)
    assert [len(rig.step()) for _ in range(3)] == [1, 8, 8]


def test_no_chunk_ends_within_an_unbroken_run():
    rig = Rig(step_tokens=32)
    rig.add(range(100), unbroken=[range(20, 70)])
    assert [len(chunk.token_ids) for _, chunk in rig.scheduler.schedule()] == [70]


def test_when_memory_shrinks_idle_prefixes_go_first_and_then_a_sequence_waits_and_resumes():
    rig = Rig(step_tokens=100)
    rig.add([1] * 64)
    rig.drain()
    old, new = rig.add([2] * 40, new_tokens=8), rig.add([3] * 40, new_tokens=8)
    rig.step()
    rig.kv_cache.resize(KVBudget(96, total=96))
    assert (rig.cached([1] * 64), set(rig.step())) == (0, {old, new})
    rig.kv_cache.resize(KVBudget(48, total=48))
    assert set(rig.step()) == {old}
    rig.drain()
    assert rig.ended[1:] == [old, new]


def test_a_prompt_that_no_memory_is_free_for_holds_up_nobody_and_says_what_it_needs():
    rig = Rig(budget=100)
    large, small = rig.add([1] * 160), rig.add([2] * 5)
    assert (set(rig.step()), rig.scheduler.starved) == ({small}, [large])
    rig.step()
    assert rig.scheduler.num_needed_bytes == 160


def test_a_sure_draft_gets_its_rows_beside_a_prefill():
    rig = Rig()
    stream = rig.add([1], new_tokens=50)
    rig.step()
    stream.draft, long = [(0, 0.9), (1, 0.8), (0, 0.3)], rig.add(range(100, 600))
    assert {each: len(chunk.token_ids) for each, chunk in rig.scheduler.schedule()} == {stream: 3, long: 29}


def test_lower_priority_goes_first():
    rig = Rig(num_slots=1)
    late, early, middle = (rig.add([priority + 9], priority=priority) for priority in (5, -1, 0))
    rig.drain()
    assert rig.ended == [early, middle, late]


def test_an_urgent_sequence_takes_the_slot_of_a_less_urgent_one_which_then_resumes():
    rig = Rig(num_slots=1)
    patient = rig.add([1, 2], new_tokens=30, priority=1)
    rig.step()
    urgent = rig.add([3])
    rig.drain()
    assert (rig.ended, rig.num_run) == ([urgent, patient], 31 + 1)


def test_when_memory_runs_out_the_newest_sequence_gives_way():
    rig = Rig(budget=128)
    old, new = rig.add([1] * 40, new_tokens=40), rig.add([2] * 40, new_tokens=40)
    for _ in range(30):
        rig.step()
    assert (list(rig.scheduler.running), new.num_computed_tokens, rig.scheduler.num_waiting) == ([old], 0, 1)


def test_the_queue_leaves_out_those_that_free_slots_await():
    rig = Rig(num_slots=3)
    counts = []
    for _ in range(5):
        rig.add([1] * 100)
        counts.append(rig.scheduler.num_queued)
    assert counts == [0, 0, 0, 1, 2]
    rig.step()  # The first computes the prompt that all share.
    assert (rig.scheduler.num_waiting, rig.scheduler.num_queued) == (4, 2)


def test_the_queue_holds_those_that_lack_memory_until_they_have_it():
    rig = Rig(budget=100)
    rig.add([1] * 70)
    rig.add([2] * 70)
    rig.step()
    assert (len(rig.scheduler.running), rig.scheduler.num_queued) == (1, 1)
    rig.drain()
    rig.add([3])
    assert rig.scheduler.num_queued == 0


def owners_running(rig):
    return Counter(sequence.owner for sequence in rig.scheduler.running)


@pytest.mark.parametrize("priority", [0, -1000])
def test_an_owner_of_many_choices_gives_way_to_another_at_once(priority):
    rig = Rig()
    for _ in range(20):
        rig.add([1, 2], new_tokens=100, owner="greedy", priority=priority)
    for _ in range(3):
        rig.step()
    modest = rig.add([3], new_tokens=2, owner="modest")
    rig.step()
    rig.step()
    assert rig.ended == [modest]


def test_owners_who_want_more_than_there_is_get_equal_slots_and_keep_them():
    rig = Rig(num_slots=7)
    for owner in "abc":
        for number in range(10):
            rig.add([number], new_tokens=50, owner=owner)
        rig.step()
    assert sorted(owners_running(rig).values()) == [2, 2, 3]
    running = dict(rig.scheduler.running)
    for _ in range(20):
        rig.step()
    assert rig.scheduler.running == running


def test_with_fewer_slots_than_owners_they_take_turns():
    rig = Rig(num_slots=1)
    for owner in "aaabbbccc":
        rig.add([1], new_tokens=2, owner=owner, priority=-ord(owner))
    rig.drain()
    assert "".join(sequence.owner for sequence in rig.ended) == "abcabcabc"


def test_an_owner_who_holds_the_memory_gives_way_too():
    rig = Rig(num_slots=8, budget=400, step_tokens=400)
    for start in range(3):
        rig.add([start] * 115, new_tokens=10, owner="greedy")
    rig.step()
    modest = rig.add([9] * 40, owner="modest")
    rig.step()
    assert rig.ended == [modest]


def test_owners_share_the_prefill_equally_whatever_their_priority_and_prompts():
    rig = Rig(num_slots=8)
    for start in range(5):
        rig.add([start] * 100, owner="greedy", priority=-1000)
    modest = rig.add([9] * 150, owner="modest")
    lengths = rig.step()
    assert (lengths[modest], sum(lengths.values())) == (16, 32)


def test_an_urgent_sequence_takes_its_own_owners_slot_when_both_have_their_share():
    rig = Rig(num_slots=2)
    other, own = rig.add([1], new_tokens=50, owner="a", priority=9), rig.add([2], new_tokens=50, owner="b")
    rig.add([3], owner="a", priority=9)
    rig.step()
    urgent = rig.add([4], new_tokens=5, owner="b", priority=-1)
    assert (set(rig.step()), own.num_computed_tokens) == ({other, urgent}, 0)


def test_the_operator_may_let_priority_count_across_owners():
    rig = Rig(num_slots=2, is_priority_global=True)
    rig.add([1], new_tokens=50, owner="batch", priority=1)
    rig.step()
    urgent = {rig.add([start], new_tokens=5, owner="live") for start in (2, 3)}
    assert set(rig.step()) == urgent
