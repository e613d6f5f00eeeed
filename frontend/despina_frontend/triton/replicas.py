"""The Triton replicas: each one's state, leases on its models, and the pool that discovers and polls them."""

import asyncio
import socket
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from despina_wire.catalogue import LEASE_SECONDS, POLL_SECONDS, Catalogue, Lease, ServedModel, why_not_ready
from despina_wire.changes import Change
from despina_wire.client import TritonClient
from despina_wire.errors import RequestError, unavailable
from despina_wire.logs import log

_SILENCE_SECONDS = 15.0
"""How long a Triton may be silent before its open calls are given up, and how long its control model may be away."""
_RESOLVE_SECONDS = 5.0
_LEASE_POLL_SECONDS = 0.1
_BEST_FIRST = ("loaded", "loading", "unloaded", "restarting", "failed")

_lease_tasks: set[asyncio.Task[None]] = set()
"""The event loop holds only weak references to tasks."""


class Replica:
    """One Triton, with the catalogue of models that its supervisor last reported."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.client = TritonClient(address)
        self.catalogue = Catalogue([])
        self.is_up = False
        self.calls: Counter[str] = Counter()
        """This frontend's open calls, by ensemble. Those of batches have `BATCH_PREFIX` before it."""
        self.calls_at_refresh: Counter[str] = Counter()
        """The same, when the catalogue was last fetched."""
        self._silent_since: float | None = None
        self._watchdogs: dict[asyncio.Timeout, dict[str, int]] = {}

    @property
    def is_serving(self) -> bool:
        return self.is_up and self.catalogue.has_started and not self.catalogue.is_draining

    @property
    def running_models(self) -> list[ServedModel]:
        """All that may have open calls."""
        return [*self.catalogue.models, *self.catalogue.retiring]

    def record_of(self, model: ServedModel) -> ServedModel | None:
        """Its record of a model, or of an adapter's parent, or of the model that has taken its place."""
        name = model.parent or model.id
        own = next((each for each in self.catalogue.models if each.id == name or name in each.former_ids), None)
        lacks_adapter = own and model.parent and not (own.description and model.id in own.description.adapters)
        return None if lacks_adapter else own

    async def refresh(self, lease: Lease | Change | None = None, *, with_metrics: bool = False) -> Catalogue:
        """Fetch the catalogue. While Triton itself is live, this waits for a control model that is restarting."""
        began = time.monotonic()
        while True:
            try:
                answer = await self.client.catalogue(lease, with_metrics=with_metrics)
                break
            except RequestError:
                if not (self.is_up and time.monotonic() - began < _SILENCE_SECONDS and await self.client.is_live()):
                    self._note_silence(began)
                    raise
            await asyncio.sleep(0.1)
        self.catalogue, self.is_up, self._silent_since, self.calls_at_refresh = answer, True, None, +self.calls
        deaths = {model.ensemble: model.deaths for model in self.running_models}
        for watchdog, before in list(self._watchdogs.items()):
            if any(deaths.get(name, 0) > count for name, count in before.items()):
                self._fire(watchdog)
        if answer.refused:
            raise RequestError.from_event(answer.refused)
        return answer

    @asynccontextmanager
    async def watching(self, models: list[ServedModel]) -> AsyncIterator[None]:
        """Fail the enclosed call if a stage of these models dies, since Triton would leave it open forever."""
        names = [model.ensemble for model in models]
        before = {model.ensemble: model.deaths for model in self.running_models if model.ensemble in names}
        try:
            async with asyncio.timeout(None) as watchdog:
                self._watchdogs[watchdog] = before
                try:
                    yield
                finally:
                    self._watchdogs.pop(watchdog, None)
        except TimeoutError:
            dead = [model for model in self.running_models if model.deaths > before.get(model.ensemble, model.deaths)]
            cause = f"A stage of the model '{dead[0].id}' died" if dead else "Triton stopped answering"
            raise unavailable(f"{cause} during the request.") from None

    def _note_silence(self, since: float) -> None:
        self.is_up = False
        self._silent_since = self._silent_since or since
        if time.monotonic() - self._silent_since > _SILENCE_SECONDS:
            for watchdog in list(self._watchdogs):
                self._fire(watchdog)

    def _fire(self, watchdog: asyncio.Timeout) -> None:
        del self._watchdogs[watchdog]
        watchdog.reschedule(0)


Target = tuple[Replica, list[ServedModel]]
"""A replica, and its own records of the models that the request passes through."""


def any_serving(replicas: list[Replica]) -> bool:
    return any(replica.is_serving for replica in replicas)


def not_ready(replicas: list[Replica]) -> RequestError:
    causes = (why_not_ready(replica.catalogue) for replica in replicas if replica.is_up)
    return unavailable(next(filter(None, causes), "Triton is not ready."))


def removed(model: ServedModel) -> RequestError:
    return RequestError(f"The model '{model.id}' has been removed.", "model", status=404, code="model_not_found")


@asynccontextmanager
async def leased(replica: Replica, models: list[ServedModel], *, has_parts: bool = False) -> AsyncIterator[str]:
    """Have the supervisor load the models and keep them loaded. Yields the ensemble that passes through them all.

    A call that `has_parts` leaves its model idle between them, so only a lease keeps a swap from parting them.
    """
    if len(models) == 1 and models[0].state == "loaded" and not (replica.catalogue.may_unload or has_parts):
        yield models[0].ensemble
        return
    lease = Lease(uuid.uuid4().hex, [model.ensemble for model in models])
    released = asyncio.Event()
    granted: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    # One task sends all of a lease's messages, so that its end cannot overtake a renewal.
    task = asyncio.create_task(_renew_lease(replica, lease, granted, released))
    _lease_tasks.add(task)
    task.add_done_callback(_lease_tasks.discard)
    try:
        yield await granted
    finally:
        released.set()


async def _renew_lease(replica: Replica, lease: Lease, granted: asyncio.Future[str], released: asyncio.Event) -> None:
    while not released.is_set():
        try:
            if (ensemble := (await replica.refresh(lease)).granted) and not granted.done():
                granted.set_result(ensemble)
        except RequestError as error:
            if not granted.done():
                granted.set_exception(error)
        with suppress(TimeoutError):
            await asyncio.wait_for(released.wait(), LEASE_SECONDS / 6 if granted.done() else _LEASE_POLL_SECONDS)
    with suppress(RequestError):
        await replica.refresh(Lease(lease.id))


async def resolve(name: str) -> list[str]:
    """The addresses of HOST:PORT. IPv4 is preferred, or a dual-stack Triton would count twice."""
    host, _, port = name.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    ipv4 = {f"{address[0]}:{port}" for family, _, _, _, address in found if family == socket.AF_INET}
    return sorted(ipv4 or {f"[{address[0]}]:{port}" for *_, address in found})


@dataclass
class ReplicaGroup:
    """The replicas that one HOST:PORT resolves to."""

    name: str
    replicas: list[Replica] = field(default_factory=list)
    known: list[ServedModel] = field(default_factory=list)
    """Its models as last seen, so that an alias keeps its meaning while the group is down."""
    is_known: bool = False
    """Whether it has said what it serves, which may be nothing."""


class ReplicaPool:
    def __init__(self, names: Iterable[str]) -> None:
        self.groups = [ReplicaGroup(name) for name in dict.fromkeys(names)]
        self._polled: dict[str, Replica] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        for group in self.groups:
            self._spawn(self._discover(group))

    @property
    def replicas(self) -> list[Replica]:
        return list(dict.fromkeys(replica for group in self.groups for replica in group.replicas))

    @property
    def models(self) -> list[ServedModel]:
        """As last polled, each in its best state on any replica. Adapters come last."""
        best: dict[str, ServedModel] = {}
        for group in self.groups:
            serving = [model for each in group.replicas if each.is_serving for model in each.catalogue.models]
            reported = [model for each in group.replicas for model in each.catalogue.models]
            group.known = serving if any_serving(group.replicas) else group.known or reported
            group.is_known |= bool(group.known) or any_serving(group.replicas)
            for model in serving or [_as_absent(model) for model in group.known]:
                best[model.id] = min(best.get(model.id, model), model, key=_state_rank)
        adapters = [(base, name) for base in best.values() if base.description for name in base.description.adapters]
        return [*best.values(), *(replace(base, id=name, parent=base.id) for base, name in adapters)]

    async def refresh(self) -> None:
        """Fetch every catalogue, or raise if no replica is up.

        A slow replica is left to its own polling, unless no other is serving.
        """
        refreshing = [self._spawn(self._refresh_quietly(replica)) for replica in self.replicas]
        if refreshing:
            _, slow = await asyncio.wait(refreshing, timeout=POLL_SECONDS / 2)
            if slow and not any_serving(self.replicas):
                await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
        if not any(replica.is_up for replica in self.replicas):
            raise not_ready([])

    async def close(self) -> None:
        replicas = list(self._polled.values())
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for replica in replicas:
            await replica.client.close()

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _discover(self, group: ReplicaGroup) -> None:
        while True:
            with suppress(OSError, UnicodeError):  # A fault of the name server takes no replica away.
                group.replicas = [self._replica(address) for address in await resolve(group.name)]
            all_are_up = group.replicas and all(replica.is_up for replica in group.replicas)
            await asyncio.sleep(_RESOLVE_SECONDS if all_are_up else POLL_SECONDS)

    def _replica(self, address: str) -> Replica:
        if address not in self._polled:
            self._polled[address] = Replica(address)
            self._spawn(self._poll(self._polled[address]))
        return self._polled[address]

    async def _poll(self, replica: Replica) -> None:
        """A replica that has left its group is still polled until its calls have ended."""
        was_up, wanted_at = False, time.monotonic()
        while time.monotonic() - wanted_at < _RESOLVE_SECONDS:
            await self._refresh_quietly(replica)
            if was_up and not replica.is_up:
                log.warning("The Triton at %s does not answer.", replica.address)
            was_up = replica.is_up
            await asyncio.sleep(POLL_SECONDS)
            if replica in self.replicas or replica.calls.total():
                wanted_at = time.monotonic()
        del self._polled[replica.address]
        await replica.client.close()

    async def _refresh_quietly(self, replica: Replica) -> None:
        with suppress(RequestError):
            await replica.refresh()


def _as_absent(model: ServedModel) -> ServedModel:
    return replace(model, state="restarting") if model.state == "loaded" else model


def _state_rank(model: ServedModel) -> tuple[bool, int]:
    return bool(model.fault), _BEST_FIRST.index(model.state)
