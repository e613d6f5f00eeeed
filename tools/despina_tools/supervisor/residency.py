"""Load models when requests lease them, and unload idle ones to keep within the memory budget and the GPUs."""

import asyncio
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from despina_backends.core.machine import free_memory, usable_memory
from despina_backends.core.sharing import Roster
from despina_tools.supervisor.gpu_sharing import GpuSharing
from despina_tools.supervisor.leases import Leases
from despina_tools.supervisor.loader import Loader
from despina_tools.supervisor.model_store import ModelStore
from despina_wire.catalogue import NOTICE_SECONDS, Lease, ServedModel
from despina_wire.errors import RequestError, SetupError, unavailable
from despina_wire.logs import log

_RETRY_SECONDS = 3
"""How long a failure is the answer, before a request may try again."""
_ROOM_WAIT_SECONDS = 30
_SHRINK_SECONDS = 1
"""How long KV caches are given to drop their idle prefixes."""
_FAILED_RETRY_SECONDS = 10
_GROW_SECONDS = 2
_IDLE_SECONDS = 1
"""Stages report twice a second, and a request between two of them is in neither report."""


class Residency:
    """Lives as long as one Triton process. Models go by the names of their ensembles."""

    def __init__(self, loader: Loader, store: ModelStore, budget_bytes: int | None) -> None:
        self._loader = loader
        self._store = store
        self._budget = budget_bytes
        self._leases = Leases()
        self._gpus = GpuSharing(store, self._leases, self._evict, self.bring_back)
        self._lock = asyncio.Lock()
        """Held while anything loads or unloads, so that memory is counted once."""
        self._joined: dict[tuple[str, ...], str] = {}
        """The ensemble that chains these models. Here and below, a key of one name is a model alone."""
        self._tasks: dict[tuple[str, ...], asyncio.Task[None]] = {}
        self._failures: dict[tuple[str, ...], tuple[str, float]] = {}
        """The cause, and until when it is the answer."""
        self._dead: set[str] = set()
        """Models with a dead stage. Only `reload` brings them back."""
        self._is_closed = False

    def grant(self, lease: Lease) -> str:
        """The ensemble for the lease, or nothing yet. It never waits: loading goes on in the background."""
        names = tuple(lease.ensembles)
        if len(set(names)) < len(names) or not self._store.models.keys() >= set(names):
            raise RequestError("A lease names ensembles that are served, each once.")
        record = self._leases.record(lease, time.monotonic())
        if not record.is_granted:
            self._require_current(names)
        if missing := [name for name in names if self._store.models[name].state != "loaded"]:
            self._gpus.require_room_for_all(names)
        for name in missing:
            self._start((name,))
        if missing or not names or (self._gpus.draining.intersection(names) and not record.is_granted):
            return ""
        if names[1:] and names not in self._joined:
            self._start(names)
            return ""
        record.is_granted = True
        return self._joined.get(names, names[0])

    async def load(self, model: ServedModel) -> None:
        """A model that only found no room has not failed, so the server stays ready."""
        if model.ensemble in self._store.retired:
            model.state, model.failure = "unloaded", ""
            return
        model.state = "restarting" if model.state == "restarting" else "loading"
        try:
            needed = await self._store.prepare(model, is_gpu_in_use=self._gpus.is_in_use)
            async with self._gpus.room_for(model) as has_room:
                if not has_room:
                    model.state, model.failure = "unloaded", ""
                    return
                give_up = time.monotonic() + _ROOM_WAIT_SECONDS * bool(self._loaded())
                while model.ensemble not in self._store.retired:
                    if await self._load_if_room(model, needed) or time.monotonic() >= give_up:
                        break
                    await asyncio.sleep(0.1)
        except (SetupError, RequestError, OSError) as error:
            model.state, model.failure = "failed", str(error)
            raise SetupError(str(error)) from None
        if model.ensemble not in self._loaded():
            model.state, model.failure = "unloaded", ""
            if model.ensemble in self._store.retired:
                return
            if self._exceeds_budget(needed):
                raise SetupError(f"{self._needs(model, needed)}, and the models in use leave less.")
            raise SetupError(
                f"'{model.id}' needs about {needed >> 20} MiB, and only {free_memory() >> 20} MiB is free."
            )

    async def load_or_report(self, model: ServedModel) -> None:
        with suppress(RequestError):  # It has only just failed.
            self._start((model.ensemble,))
            await self._tasks[model.ensemble,]

    async def bring_in(self, model: ServedModel) -> None:
        """Load a model that no request knows of yet. It gets room as if one waited for it."""
        await self._store.prepare(model, is_gpu_in_use=self._gpus.is_in_use)
        if self._store.gpus(
            model.ensemble
        ):  # A model that had the GPU to itself took no leases, and may have to leave.
            await asyncio.sleep(NOTICE_SECONDS)
        with self.holding(model, is_in_use=False):
            await self.load(model)
        if model.state != "loaded":
            raise SetupError(f"There is no room for '{model.id}' on its GPU.")

    @contextmanager
    def holding(self, model: ServedModel, *, is_in_use: bool) -> Iterator[None]:
        """A lease of our own."""
        lease = Lease(uuid.uuid4().hex, [model.ensemble])
        record = self._leases.record(lease, time.monotonic())
        record.lapses_at, record.is_granted = math.inf, is_in_use
        try:
            yield
        finally:
            self._leases.record(Lease(lease.id), time.monotonic())

    async def publish(self, model: ServedModel) -> None:
        async with self._lock:
            await self._loader.publish(model.ensemble)

    async def wait_for_leases(self, model: ServedModel) -> None:
        """Of a retired model, and for any load or restart of it that has begun."""
        name = model.ensemble
        while (  # noqa: ASYNC110
            any(lease.is_granted for lease in self._leases.on(name, time.monotonic()))
            or any(name in names for names in self._tasks)
            or name in self._dead
        ):
            await asyncio.sleep(0.1)

    async def unload_when_idle(self, model: ServedModel) -> None:
        """Triton would wait for its requests too, but with the lock held, and deaf to their cancellations."""
        async with self._lock:
            await self._loader.close(model.ensemble)
        busy_at = time.monotonic()
        while model.state == "loaded" and time.monotonic() - busy_at < _IDLE_SECONDS:
            others = [self._store.models[name] for name in self._loaded() if name not in self._store.retired]
            shared = {stage for other in others for stage in other.cancel_at}
            if any(load.requests for load in model.loads if load.stage not in shared):
                busy_at = time.monotonic()
            await asyncio.sleep(0.1)
        await self._evict(model)

    def bring_back(self, name: str) -> None:
        if not self._is_closed:
            with suppress(RequestError):  # It has died meanwhile, and recovery loads it.
                self._start((name,))

    def mark_dead(self, model: ServedModel, cause: str) -> None:
        """Frontends end its requests when they see this."""
        model.state, model.failure, model.loads = "restarting", cause, []
        model.deaths += 1
        self._dead.add(model.ensemble)

    async def discard(self, model: ServedModel) -> None:
        """All its stages go, since the requests that died with one would keep Triton from ever ending the others."""
        async with self._lock:
            await self._unload(model, is_broken=True)
            self._write_roster()

    async def reload(self, model: ServedModel) -> None:
        with suppress(SetupError):  # Its `failure` has the cause.
            await self.load(model)
        if model.state != "failed":
            self._dead.discard(model.ensemble)

    async def retry_failed_models(self) -> NoReturn:
        """A failed model that loads at the start makes the server unready, so no request may come to try it again."""
        while True:
            await asyncio.sleep(_FAILED_RETRY_SECONDS)
            for model in list(self._store.models.values()):
                if model.loads_at_start and model.state == "failed":
                    await self.load_or_report(model)

    async def keep_within_budget(self) -> None:
        """Models grow with use. The most recently used one stays, however large."""
        while self._budget:
            await asyncio.sleep(1)
            async with self._lock:
                await self._make_room(0, spare=1)

    async def grow_kv_caches(self) -> NoReturn:
        while True:
            await asyncio.sleep(_GROW_SECONDS)
            for model in list(self._store.models.values()):
                await self._gpus.grow(model)

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        self._is_closed = True
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for model in self._store.models.values():
            model.state, model.failure, model.loads = "unloaded", model.failure if model.loads_at_start else "", []

    def _require_current(self, names: tuple[str, ...]) -> None:
        for name in self._store.retired.intersection(names):
            raise unavailable(f"The ensemble '{name}' has been replaced or removed; the catalogue has what is served.")

    def _start(self, names: tuple[str, ...]) -> None:
        self._require_current(names)
        if names[0] in self._dead:
            raise unavailable(self._store.models[names[0]].fault)
        failure, until = self._failures.get(names, ("", 0))
        if time.monotonic() < until:
            raise unavailable(failure)
        if names not in self._tasks:
            self._tasks[names] = asyncio.create_task(self._load_or_join(names))

    async def _load_or_join(self, names: tuple[str, ...]) -> None:
        try:
            await (self._join(names) if names[1:] else self.load(self._store.models[names[0]]))
        except (SetupError, OSError) as error:
            failure = f"The model '{' + '.join(self._store.models[name].id for name in names)}' cannot load: {error}"
            log.warning("%s", failure)
            self._failures[names] = (failure, time.monotonic() + _RETRY_SECONDS)
        finally:
            del self._tasks[names]

    async def _join(self, names: tuple[str, ...]) -> None:
        async with self._lock:
            if set(names) <= set(self._loaded()):
                self._joined[names] = await self._loader.load_joined(list(names))

    async def _load_if_room(self, model: ServedModel, needed: int) -> bool:
        if self._budget and needed > self._budget:
            raise SetupError(f"{self._needs(model, needed)}.")
        if needed > usable_memory():
            raise SetupError(
                f"'{model.id}' needs about {needed >> 20} MiB, and this machine has {usable_memory() >> 20} MiB."
            )
        async with self._lock:
            if model.ensemble in self._store.retired:  # Its successor had the lock, and must not leave for it.
                return False
            if not self._budget and needed > free_memory() + self._num_cache_bytes():
                return False
            self._write_roster(needed)
            has_room = await self._make_room(needed) and needed <= free_memory()
            self._write_roster()
            if has_room:
                await self._load_stages(model)
                self._write_roster()
            return has_room

    async def _load_stages(self, model: ServedModel) -> None:
        await self._loader.load(model.ensemble, model.id)
        try:
            description = await self._loader.describe(model.ensemble)
        except (SetupError, RequestError):
            await self._loader.unload(model.ensemble, is_broken=True)
            raise
        model.state, model.failure, model.description = "loaded", "", description
        jobs = dict.fromkeys([*model.jobs, *description.more_jobs])
        model.jobs = [job for job in jobs if job not in description.lacks_jobs]
        for part in description.runs_on:
            place = f"{part.name} runs on {part.runner} ({part.device}, {part.precision})"
            log.info("%s: %s%s.", model.id, place, f": {part.note}" if part.note else "")
        if description.why_no_images:
            log.info("%s: takes only text, since %s.", model.id, description.why_no_images)

    async def _make_room(self, needed: int, spare: int = 0) -> bool:
        """Idle prefixes go first, and then idle models, but none for a model that would not fit even then."""
        give_up = time.monotonic() + _SHRINK_SECONDS * bool(self._loaded())
        while (self._exceeds_budget(needed) or needed > free_memory()) and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        while self._budget and self._exceeds_budget(needed):
            loaded = self._loaded()
            idle = self._leases.idle(loaded, time.monotonic())
            in_use = self._loader.resident_bytes([name for name in loaded if name not in idle])
            if not idle or len(loaded) <= spare or (needed and in_use + needed > self._budget):
                return False
            evicted = self._store.models[idle[0]]
            evicted.state, evicted.loads = "unloaded", []
            log.warning("Unloading '%s', to keep within the memory budget.", evicted.id)
            await self._unload(evicted)
            self._write_roster(needed)
        return True

    async def _evict(self, model: ServedModel) -> None:
        async with self._lock:
            if model.state == "loaded":
                model.state, model.loads = "unloaded", []
                await self._unload(model)
                self._write_roster()

    async def _unload(self, model: ServedModel, *, is_broken: bool = False) -> None:
        for names in [names for names in self._joined if model.ensemble in names]:
            await self._loader.unload(self._joined.pop(names), is_broken=is_broken)
        await self._loader.unload(model.ensemble, is_broken=is_broken)

    def _num_cache_bytes(self) -> int:
        """About how much the loaded models have grown by, and so might give back."""
        return sum(
            max(0, self._loader.resident_bytes([name]) - self._store.load_bytes(name)) for name in self._loaded()
        )

    def _exceeds_budget(self, needed: int) -> bool:
        return bool(self._budget and self._loader.resident_bytes(self._loaded()) + needed > self._budget)

    def _write_roster(self, loading_bytes: int = 0) -> None:
        loaded = self._loaded()
        work_bytes = sum(map(self._store.work_bytes, loaded))
        with suppress(OSError):  # With a full disk, stages go by the last one.
            Roster(self._loader.process_ids(loaded), self._budget, loading_bytes, work_bytes).write()

    def _loaded(self) -> list[str]:
        return [name for name, model in self._store.models.items() if model.state == "loaded"]

    def _needs(self, model: ServedModel, needed: int) -> str:
        return f"'{model.id}' needs about {needed >> 20} MiB of a --memory-budget of {(self._budget or 0) >> 20} MiB"
