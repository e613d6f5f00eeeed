"""What takes many seconds in a server: giving up on room, and trying a failed model again."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from despina_backends.core.sharing import ROSTER_VARIABLE, Roster
from despina_tools.supervisor import residency
from despina_wire.catalogue import Lease, ServedModel
from despina_wire.errors import RequestError, SetupError
from despina_wire.events import Described


@pytest.fixture(autouse=True)
def roster_file(monkeypatch, tmp_path):
    monkeypatch.setenv(ROSTER_VARIABLE, str(tmp_path / "roster.json"))
    monkeypatch.setattr(residency, "_SHRINK_SECONDS", 0)


def with_room_for_one(size=1, budget=1):
    models = {name: ServedModel(name, name, ["chat"], [], 0) for name in "ab"}
    loader = AsyncMock(resident_bytes=lambda names: size * len(names), process_ids=lambda _: [])
    loader.describe.return_value = Described(0, "graph", "fp32")
    store = Mock(models=models, prepare=AsyncMock(return_value=size), work_bytes=lambda _: 0, load_bytes=lambda _: size)
    store.gpus.return_value, store.retired = {}, set()
    return residency.Residency(loader, store, budget), loader, *models.values()


@pytest.mark.parametrize(("total", "cause"), [(4000, "only 300 MiB is free"), (400, "this machine has 400 MiB")])
def test_a_model_that_the_machine_has_no_memory_for_is_refused_with_the_sizes(monkeypatch, total, cause):
    monkeypatch.setattr(residency, "usable_memory", lambda: total << 20)
    monkeypatch.setattr(residency, "free_memory", lambda: 300 << 20)
    resident, loader, a, _ = with_room_for_one(500 << 20, budget=None)
    with pytest.raises(SetupError, match=f"'a' needs about 500 MiB, and {cause}"):
        asyncio.run(resident.load(a))
    assert not loader.load.called and not Roster.read().loading_bytes


def test_a_model_that_found_no_room_has_not_failed(monkeypatch):
    monkeypatch.setattr(residency, "_ROOM_WAIT_SECONDS", 0)
    resident, _, a, b = with_room_for_one()

    async def crowd():
        await resident.load(a)
        assert resident.grant(Lease("in use", ["a"])) == "a"
        await resident.load(b)

    with pytest.raises(SetupError, match="the models in use leave less"):
        asyncio.run(crowd())
    assert (a.state, b.state, b.failure) == ("loaded", "unloaded", "")


@pytest.mark.parametrize("fault", [SetupError("It is gone."), OSError("The disk is full.")])
def test_a_model_of_the_start_is_mended_with_no_request(monkeypatch, fault):
    monkeypatch.setattr(residency, "_FAILED_RETRY_SECONDS", 0)
    monkeypatch.setattr(residency, "_RETRY_SECONDS", 0)
    resident, loader, a, b = with_room_for_one()
    a.loads_at_start = False
    loader.load.side_effect = [fault, fault, fault, None]

    async def mend():
        for model in (a, b):
            await resident.load_or_report(model)
            assert (model.state, model.failure) == ("failed", str(fault))
        mending = asyncio.create_task(resident.retry_failed_models())
        for _ in range(100):
            await asyncio.sleep(0)
        mending.cancel()

    asyncio.run(mend())
    assert (a.state, b.state, b.failure) == ("failed", "loaded", "")


def test_a_replaced_model_that_waited_for_room_does_not_evict_its_successor():
    resident, loader, old, new = with_room_for_one()

    async def swap():
        loading, loaded = asyncio.Event(), asyncio.Event()

        async def load(*_):
            loading.set()
            await loaded.wait()

        async def replace():
            await resident.bring_in(new)
            resident._store.retired.add("a")

        await resident.load(old)
        loader.load.side_effect = load
        change = asyncio.create_task(replace())
        await loading.wait()
        assert not resident.grant(Lease("waits", ["a"]))
        await asyncio.sleep(0.01)
        loaded.set()
        await change
        await resident.wait_for_leases(old)
        with pytest.raises(RequestError, match="has been replaced"):
            resident.grant(Lease("waits", ["a"]))

    asyncio.run(swap())
    assert (old.state, new.state) == ("unloaded", "loaded")
