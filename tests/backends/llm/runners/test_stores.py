"""The KV cache's memory on the host: in pages for our kernels, and in slots for other attention."""

import psutil
import pytest

from despina_backends.llm.loading import host_slots, paged_layout
from despina_backends.llm.models.tables import DecoderShape
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.pages import HostPageStore
from despina_backends.llm.runners.slots import HostSlotStore
from despina_wire.errors import SetupError

DEFAULT_MODEL = [(5, 64)] * 64


def resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def test_free_pages_go_back_to_the_system_and_others_keep_their_contents():
    before, store = resident_mb(), HostPageStore(1 << 20, 0, 100 << 30)
    store.pages[:200] = 1
    assert resident_mb() - before == pytest.approx(200, abs=10)
    for page in range(200):
        store.free(page)
    store.place(150, 0, 0)
    store.shrink()
    assert resident_mb() - before < 45 and store.pages[150].all()


def test_no_page_is_given_beyond_the_end():
    store = HostPageStore(4096, 0, 0)
    with pytest.raises(MemoryError):
        store.place(len(store.pages), 0, 0)


def test_a_slots_memory_follows_the_tokens_in_use():
    before = resident_mb()
    store = HostSlotStore(DEFAULT_MODEL, 32, 8192)
    for tensor in store.tensors:
        tensor[3, :, :1024] = 1
    assert resident_mb() - before == pytest.approx(64 * store.page_bytes / 2**20, abs=10)
    store.vacate(3)
    assert resident_mb() - before < 10


def test_a_page_outlives_its_slot_with_tensors_of_different_shapes():
    store = HostSlotStore([(2, 24), (2, 8), (2, 24)], 2, 100)
    for value, tensor in enumerate(store.tensors, 1):
        tensor[0, :, :20] = value
    store.place(0, slot=0, block=0)
    store.vacate(0)
    store.place(1, slot=1, block=0)
    store.copy(0, 1, 9)
    assert [tensor.sum() for tensor in store.tensors] == [9 * 48 * 1, 9 * 16 * 2, 9 * 48 * 3]


def test_more_slots_than_there_is_address_space_for_are_refused():
    with pytest.raises(SetupError, match="address space; lower --max-sequences"):
        host_slots(DEFAULT_MODEL, 8192, EngineOptions(checkpoint="", max_sequences=1 << 30))


def test_more_pages_than_there_is_address_space_for_are_refused():
    with pytest.raises(SetupError, match="address space; set --memory-budget"):
        paged_layout(DecoderShape(1, 1, 64, 9, 512, 1.0, [], {0: 128}), "int8", EngineOptions(checkpoint=""), 1 << 60)
