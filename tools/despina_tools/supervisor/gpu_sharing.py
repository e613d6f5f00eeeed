"""Make room on the GPUs for each model that loads, by the plan of `gpu_plan`, and lose no request on the way."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from despina_tools.supervisor.gpu_plan import Plan, Use, plan_load
from despina_tools.supervisor.leases import Leases
from despina_tools.supervisor.model_store import ModelStore
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError, unavailable
from despina_wire.logs import log

_BUSY_SECONDS = 1
"""So that a client who sends one request after another keeps its model busy."""
_RECENT_SECONDS = 120
_SHORTEST_TURN, _LONGEST_TURN = 5, 60
"""Within these, a turn lasts twice as long as its load did, so that taking turns is not all loading."""
_WORTH_GROWING = 1.25
_POLL_SECONDS = 0.1
_MEASURED_SECONDS = 10
"""How long a measurement refuses requests, since another program may give its memory back."""


class GpuSharing:
    """Models go by the names of their ensembles."""

    def __init__(
        self,
        store: ModelStore,
        leases: Leases,
        evict: Callable[[ServedModel], Awaitable[None]],
        bring_back: Callable[[str], None],
    ) -> None:
        self._store = store
        self._leases = leases
        self._evict = evict
        self._bring_back = bring_back
        self._lock = asyncio.Lock()
        """Held from a plan to the end of its load. It is fair, so models take their turns in order."""
        self._empty_bytes: dict[str, int] = {}
        """What each GPU had free with none of our models on it."""
        self._capacities: dict[str, int] = {}
        self._measured_at: dict[str, float] = {}
        self._pool_bytes: dict[str, int] = {}
        self._loaded_at: dict[str, float] = {}
        self._turn_ends_at = 0.0
        self._displaced: set[str] = set()
        """Models that have had to give way, which shows that this server's others are used too."""
        self._compiling: set[str] = set()
        """These are not loaded, but their room is theirs."""
        self.draining: set[str] = set()
        """These finish the requests that they have, and new ones wait."""

    @property
    def is_in_use(self) -> bool:
        return bool(self._capacities)

    def require_room_for_all(self, names: tuple[str, ...]) -> None:
        """Otherwise the models of one request would evict each other for ever."""
        if shortage := self._shortage(names):
            models = " and ".join(f"'{self._store.models[name].id}'" for name in names)
            raise unavailable(f"This request passes {models}, which need {shortage}; move one with --device.")

    @asynccontextmanager
    async def room_for(self, model: ServedModel) -> AsyncIterator[bool]:
        """Load it within this. It yields false if busy models have the room, and no request waits for this one."""
        name = model.ensemble
        if not self._store.gpus(name):
            yield True
            return
        if name in self._store.uncompiled and not await self._compile(name):
            yield False
            return
        async with self._lock:
            await self._measure(name)
            if (plan := await self._clear(name)) is None:
                yield False
                return
            self._pool_bytes[name], began = plan.pool_bytes, time.monotonic()
            if plan.pool_bytes:
                self._store.size_kv_cache(name, plan.pool_bytes)
                log.info("%s: its KV cache may take %d MiB of the GPU.", model.id, plan.pool_bytes >> 20)
            try:
                yield True
            finally:
                for other in plan.shrinking:
                    self._bring_back(other)
            self._loaded_at[name] = now = time.monotonic()
            self._turn_ends_at = now + min(max(_SHORTEST_TURN, 2 * (now - began)), _LONGEST_TURN)

    async def grow(self, model: ServedModel) -> None:
        """Load it again if sequences wait for its KV cache, and the models that it shrank for are no longer used."""
        name = model.ensemble
        if self._lock.locked() or name not in self._pool_bytes or not any(load.waiting for load in model.loads):
            return
        async with self._lock:
            plan, held = self._plan(name), self._pool_bytes[name]
            wanted = min(plan.pool_bytes, self._store.kv_pool(name).wanted_bytes)
            if wanted <= held * _WORTH_GROWING or plan.shrinking:
                return
            if any(self._use(other) is not Use.STALE for other in plan.leaving):
                return
            with self._drained([name]):
                while self._has_requests(name):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                log.warning("Loading '%s' again, with a larger KV cache.", model.id)
                await self._evict(model)
            self._bring_back(name)

    async def _compile(self, name: str) -> bool:
        """TensorRT needs the GPU for minutes. Those who gave way come back meanwhile, if they fit beside it."""
        async with self._lock:
            await self._measure(name)
            if (plan := await self._clear(name)) is None:
                return False
            self._compiling.add(name)
        try:
            for other in plan.shrinking:
                self._bring_back(other)
            await self._store.uncompiled[name]()
            del self._store.uncompiled[name]
        finally:
            self._compiling.discard(name)
        return True

    def _shortage(self, names: Sequence[str]) -> str:
        for device, capacity in self._capacities.items():
            sizes = [self._store.tenant(name, device).least_bytes for name in names if device in self._store.gpus(name)]
            if sizes[1:] and sum(sizes) > capacity and time.monotonic() - self._measured_at[device] < _MEASURED_SECONDS:
                return f"{sum(sizes) >> 20} MiB of {device} together, and it has {capacity >> 20} MiB"
        return ""

    async def _clear(self, name: str) -> Plan | None:
        leases = self._leases.on(name, time.monotonic())
        if leases and all(self._shortage(lease.ensembles) for lease in leases):
            return None  # Its requests are about to be refused, so no model leaves for them.
        while any(self._lacks_room_for_now(name, device) for device in self._store.gpus(name)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        while True:
            plan = self._plan(name)
            if time.monotonic() >= self._turn_ends_at or all(self._use(each) > Use.BUSY for each in plan.leaving):
                break
            if not self._is_awaited(name):
                return None
            await asyncio.sleep(_POLL_SECONDS)
        with self._drained(displaced := [*plan.leaving, *plan.shrinking]):
            while any(map(self._has_requests, displaced)):
                if not self._is_awaited(name):
                    return None
                await asyncio.sleep(_POLL_SECONDS)
            for other in displaced:
                model, newcomer = self._store.models[other], self._store.models[name]
                how = "Unloading" if other in plan.leaving else "Shrinking the KV cache of"
                log.warning("%s '%s', to make room on the GPU for '%s'.", how, model.id, newcomer.id)
                await self._evict(model)
        self._displaced.update(displaced)
        return plan

    @contextmanager
    def _drained(self, names: list[str]) -> Iterator[None]:
        self.draining = set(names)
        try:
            yield
        finally:
            self.draining = set()

    def _plan(self, name: str) -> Plan:
        oldest = self._leases.on(name, time.monotonic())[:1]
        joined = {other for lease in oldest for other in lease.ensembles}
        whole = Plan()
        for device in self._store.gpus(name):
            others, headroom = [], 0
            for other in sorted(self._store.sharers(device), key=self._last_used, reverse=True):
                tenant = self._store.tenant(other, device)
                if other == name or other in self._compiling:
                    continue
                if self._is_loaded(other) or self._is_coming(other):
                    held = self._held_bytes(other, device) if self._is_loaded(other) else None
                    use = Use.JOINED if other in joined else self._use(other)
                    others.append(replace(tenant, use=use, pool_bytes=held))
                elif name in self._displaced:  # Or a large GPU would restart it for each of its other models.
                    headroom += tenant.fixed_bytes + tenant.pool.wanted_bytes
            capacity = self._capacities[device] - self._compiling_bytes(device)
            plan = plan_load(capacity, self._store.tenant(name, device), others, headroom)
            whole.leaving += [other for other in plan.leaving if other not in whole.leaving]
            whole.shrinking += plan.shrinking
            whole.pool_bytes += plan.pool_bytes
        whole.shrinking = [other for other in whole.shrinking if other not in whole.leaving]
        return whole

    async def _measure(self, name: str) -> None:
        """What is free now shows other programs, and models that take more than was reckoned."""
        for device, size in self._store.gpus(name).items():
            loaded = [other for other in self._store.sharers(device) if self._is_loaded(other)]
            ours = sum(self._store.tenant(each, device).fixed_bytes + self._held_bytes(each, device) for each in loaded)
            free = await self._store.free_bytes(device)
            if not (ours := ours + self._compiling_bytes(device)):
                self._empty_bytes[device] = free
            self._capacities[device] = min(most := self._empty_bytes[device], free + ours)
            self._measured_at[device] = time.monotonic()
            if size > most:
                needs = f"'{self._store.models[name].id}' needs about {size >> 20} MiB of {device}"
                raise SetupError(f"{needs}, which has {most >> 20} MiB for all models.")

    def _compiling_bytes(self, device: str) -> int:
        names = self._compiling.intersection(self._store.sharers(device))
        return sum(self._store.tenant(name, device).least_bytes for name in names)

    def _lacks_room_for_now(self, name: str, device: str) -> bool:
        taken = self._compiling_bytes(device)
        return bool(taken) and taken + self._store.tenant(name, device).least_bytes > self._capacities[device]

    def _held_bytes(self, name: str, device: str) -> int:
        return self._pool_bytes[name] if self._store.kv_pool(name).device == device else 0

    def _use(self, name: str) -> Use:
        now, model = time.monotonic(), self._store.models[name]
        has_work = self._is_awaited(name) or any(load.requests for load in model.loads)
        if has_work or now - self._leases.last_used(name) < _BUSY_SECONDS:
            return Use.BUSY
        return Use.STALE if self._is_loaded(name) and now - self._last_used(name) >= _RECENT_SECONDS else Use.RECENT

    def _last_used(self, name: str) -> float:
        return max(self._leases.last_used(name), self._loaded_at.get(name, 0))

    def _is_loaded(self, name: str) -> bool:
        return self._store.models[name].state == "loaded"

    def _is_coming(self, name: str) -> bool:
        model = self._store.models[name]
        has_yet_to_start = model.loads_at_start and model.state == "unloaded" and name not in self._loaded_at
        return has_yet_to_start or model.state in ("loading", "restarting") or self._is_awaited(name)

    def _is_awaited(self, name: str) -> bool:
        return bool(self._leases.on(name, time.monotonic()))

    def _has_requests(self, name: str) -> bool:
        return any(lease.is_granted for lease in self._leases.on(name, time.monotonic()))
