"""Who leaves a GPU, and what a KV cache gets, for compose's models and for any."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_backends.core.kind import GIB, KVPool
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.memory import device_kv_bytes
from despina_backends.llm.scheduler import Scheduler, Sequence
from despina_tools.commands.doctor_plan import DEFAULT_MODELS
from despina_tools.supervisor.gpu_plan import Plan, Tenant, Use, plan_load
from support.scripted import COST, ListStore

CHAT, VISION, WHISPER, EMBEDDER, IMAGES = (each.tenant for each in DEFAULT_MODELS)
CARD = int(21.5 * GIB)
"""The least that a card of 24 GB has free, as an L4 with ECC does."""


def loaded(tenant, use, pool_gib=0):
    return replace(tenant, use=use, pool_bytes=int(pool_gib * GIB))


@pytest.mark.parametrize("others", [[], [loaded(EMBEDDER, Use.BUSY)], [loaded(WHISPER, Use.BUSY)]])
def test_the_scheduler_runs_64_chats_of_1000_tokens_in_what_a_24_gb_card_gives(others):
    plan = plan_load(CARD, CHAT, others)
    token_bytes = 2 * 36 * 8 * 128 * 2
    cache = KVCache([ListStore()], KVBudget(plan.pool_bytes // token_bytes), 1024)  # That store counts tokens.
    scheduler = Scheduler(cache, 64, 64_000, COST, False)
    for number in range(64):
        scheduler.add(Sequence([number] * 1000, 999))
    assert [len(chunk.token_ids) for _, chunk in scheduler.schedule()] == [1000] * 64 and not plan.leaving


def test_nothing_is_kept_for_a_model_that_is_not_asked_for():
    assert plan_load(80 * GIB, CHAT, []).pool_bytes == 80 * GIB - CHAT.fixed_bytes


def test_headroom_comes_only_from_beyond_the_wanted_size():
    sizes = [plan_load(card, CHAT, [], headroom=20 * GIB).pool_bytes for card in (CARD, 80 * GIB)]
    assert sizes == [9 * GIB, 60 * GIB - CHAT.fixed_bytes]


@pytest.mark.parametrize(
    ("use", "expected"),
    [(Use.STALE, Plan([CHAT.name])), (Use.RECENT, Plan([], [CHAT.name])), (Use.BUSY, Plan([], [CHAT.name]))],
)
def test_a_cache_that_has_taken_the_card_shrinks_if_it_is_used(use, expected):
    assert plan_load(CARD, EMBEDDER, [loaded(CHAT, use, 12)]) == expected


def test_an_idle_model_leaves_before_a_cache_shrinks():
    others = [loaded(CHAT, Use.BUSY, 9), loaded(EMBEDDER, Use.STALE)]
    assert plan_load(CARD, WHISPER, others) == Plan([EMBEDDER.name])


def test_the_chat_model_gets_its_batch_back_from_idle_models_only():
    for use, leaving in ((Use.STALE, [IMAGES.name]), (Use.BUSY, [])):
        plan = plan_load(CARD, CHAT, [loaded(EMBEDDER, use), loaded(IMAGES, use)])
        assert plan.leaving == leaving and (plan.pool_bytes >= 9 * GIB) == bool(leaving)


def test_the_models_of_one_request_stay_before_busy_ones():
    others = [loaded(VISION, Use.BUSY, 1), loaded(CHAT, Use.JOINED, 2)]
    assert plan_load(CARD, IMAGES, others) == Plan([VISION.name])


@pytest.mark.parametrize(
    ("config", "token_bytes", "state_mib"),
    [
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36_864, 0),
        ({"num_hidden_layers": 2, "num_attention_heads": 4, "qk_nope_head_dim": 8, "qk_rope_head_dim": 2}, 320, 0),
        (DEFAULT_MODELS[0].text_config | {"layer_types": ["linear_attention"] * 27 + ["full"] * 9}, 36_864, 108),
        ({"num_hidden_layers": 24}, 0, 96),
    ],
)
def test_a_sequence_is_sized_from_any_familys_config(config, token_bytes, state_mib):
    assert device_kv_bytes(config, 1000) == 1024 * token_bytes + (state_mib << 20)


@st.composite
def tenants(draw):
    found = []
    for index in range(draw(st.integers(1, 6))):
        sizes = sorted(draw(st.just([0] * 4) | st.lists(st.integers(1, 40), min_size=4, max_size=4)))
        held = draw(st.none() | st.sampled_from(sizes))
        pool = KVPool("", sizes[0], sizes[2], sizes[3])
        found.append(Tenant(str(index), draw(st.integers(1, 30)), pool, draw(st.sampled_from(Use)), held))
    return found


@given(tenants(), st.integers(0, 100), st.integers(0, 50))
def test_every_plan_fits_and_no_busy_model_leaves_that_could_stay(everyone, spare, headroom):
    newcomer, others = replace(everyone[0], pool_bytes=None), everyone[1:]
    plan = plan_load(capacity := newcomer.least_bytes + spare, newcomer, others, headroom)
    staying = [each for each in others if each.pool_bytes is not None and each.name not in plan.leaving]
    sizes = [
        each.least_bytes if each.name in plan.shrinking else each.fixed_bytes + each.pool_bytes for each in staying
    ]
    assert newcomer.fixed_bytes + plan.pool_bytes + sum(sizes) <= capacity
    assert newcomer.pool.least_bytes <= plan.pool_bytes <= newcomer.pool.most_bytes
    busy = [each for each in others if each.use <= Use.BUSY]
    if sum(each.least_bytes for each in busy) <= spare:
        assert not {each.name for each in busy} & set(plan.leaving)
