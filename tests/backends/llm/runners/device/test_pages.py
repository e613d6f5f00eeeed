"""The paged KV cache on a device: what it holds, and how groups of layers share it."""

import random

import pytest
import torch

from despina_backends.core.kind import GIB
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.memory import DEVICE_WORK_BYTES, slots_shortfall
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.device.loading import plan_slots, pool_bytes
from despina_backends.llm.runners.device_pages import DevicePages, KVLayer, PageLayout
from despina_backends.llm.scheduler import Scheduler, Sequence
from despina_tools.commands.doctor_plan import DEFAULT_MODELS
from despina_tools.supervisor.gpu_plan import plan_load
from despina_wire.errors import SetupError
from support.scripted import COST

CHAT = DEFAULT_MODELS[0]
QWEN3_4B = PageLayout([KVLayer(8, 128, 128)] * 36, torch.bfloat16)
GEMMA3_4B = PageLayout([KVLayer(4, 256, 256, 1024 * (layer % 6 < 5)) for layer in range(34)], torch.bfloat16)
CARD = int(21.5 * GIB)
"""The least that a card of 24 GB has free."""


def options(**fields):
    return EngineOptions(checkpoint="", **fields).for_device()


def run_to_the_end(layout, pool, prompts, length):
    """On the real pages, which have no memory here. Returns the most sequences that decoded in one step."""
    given = options()
    pages = DevicePages(layout, pool, given.num_sequences, 8192, torch.device("meta"))
    cache = KVCache(pages.stores, KVBudget(pool, total=pool), given.step_tokens)
    scheduler, most = Scheduler(cache, pages.num_slots, given.step_tokens, COST), 0
    for prompt in prompts:
        scheduler.add(Sequence(prompt, len(prompt) - 1))
    while not scheduler.is_idle:
        batch = scheduler.schedule()
        for sequence, chunk in batch:
            sequence.advance(chunk.stop)
            if chunk.num_logits and len(sequence.token_ids) < length:
                sequence.token_ids.append(1)
        # Those that are full wait for the others, so that all are at their longest together.
        if all(not each.num_pending_tokens for each in scheduler.running):
            most = max(most, len(scheduler.running))
            for sequence in list(scheduler.running):
                scheduler.remove(sequence)
    return most


def test_the_default_model_holds_64_chats_of_1000_tokens_on_a_24_gb_card():
    planned = options(kv_cache_mb=plan_load(CARD, CHAT.tenant, []).pool_bytes >> 20)
    pool = pool_bytes(planned, CARD - CHAT.weight_bytes - GIB, QWEN3_4B.bytes_for(8192, 1024))
    assert run_to_the_end(QWEN3_4B, pool, [[number] * 990 for number in range(64)], 1000) == 64
    assert "holds only 10 whole contexts" in slots_shortfall(CHAT.text_config, planned, 8192, None)


def test_a_shared_prefix_is_held_once():
    prompts = [[0] * 960 + [number] * 30 for number in range(1, 65)]
    assert run_to_the_end(QWEN3_4B, GIB, prompts, 1000) == 64


def test_sliding_and_full_layers_take_their_frames_from_one_pool():
    assert sorted(GEMMA3_4B.windows) == [0] + [1024] * 6
    assert GEMMA3_4B.bytes_for(8192, 1024) < 0.4 * 8192 * 34 * 4 * 512 * 2
    lengths = [random.Random(seed).choice([20, 900, 3000]) for seed in range(24)]
    assert run_to_the_end(GEMMA3_4B, GIB, [[n % 5] * 17 + [n] * each for n, each in enumerate(lengths)], 40) > 3


def test_no_two_layers_overlap_whatever_their_shapes():
    layers = [KVLayer(2, 8, 8, 5), KVLayer(1, 24, 4), KVLayer(2, 8, 8, 5), KVLayer(1, 8, 8, 5), KVLayer(1, 24, 4)]
    pages = DevicePages(layout := PageLayout(layers, torch.float32), 0, 1, 16, torch.device("cpu"))
    for store in pages.stores:
        store.place(0, 0, 0)
    frames = [pages.stores[group].frames[0] for group, _ in layout.places]
    parts = [
        part[frame] for layer, frame in zip(pages.layers, frames, strict=True) for part in (layer.keys, layer.values)
    ]
    for value, part in enumerate(parts):
        part.fill_(value)
    assert all((part == value).all() for value, part in enumerate(parts))


def test_the_pool_is_what_is_free_or_given_and_no_more_than_could_be_used():
    def pool(free, **fields):
        return pool_bytes(options(**fields), free * GIB + DEVICE_WORK_BYTES, GIB) / GIB

    assert [pool(8), pool(8, kv_cache_mb=3072), pool(80, max_sequences=2, prefix_cache_mb=1024)] == [8, 3, 3]
    with pytest.raises(SetupError, match="takes up to 1024 MiB of the GPU, and 0 MiB is free"):
        pool(0)


@pytest.mark.parametrize(("pool", "num_slots"), [(1, 1), (16, 12), (65, 64)])
def test_slots_and_their_idle_prefixes_stay_within_the_pool(pool, num_slots):
    assert plan_slots(options(), pool * GIB, GIB) == (num_slots, KVBudget(num_slots * GIB, (pool - num_slots) * GIB))


def test_an_export_is_tried_if_its_slots_hold_every_sequence_or_it_is_named():
    for fields in ({"max_sequences": 8}, {"runner": "tensorrt"}, {"runner": "onnxruntime"}):
        assert not slots_shortfall(CHAT.text_config, options(**fields), 8192, 12 * GIB)
    assert not slots_shortfall(CHAT.text_config, options(), 1024, 12 * GIB)
