"""Bring a model in beside the one that it replaces, and let that one finish its requests."""

import asyncio
import os
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from despina_backends.llm.kind import GENERATE
from despina_tools.supervisor.blueprints import Adapter, Blueprint
from despina_tools.supervisor.loader import Loader
from despina_tools.supervisor.model_store import ModelStore
from despina_tools.supervisor.repository import Repository
from despina_tools.supervisor.residency import Residency
from despina_wire.catalogue import NOTICE_SECONDS, ServedModel
from despina_wire.changes import STAGE_SECRET_VARIABLE, AdapterChange
from despina_wire.errors import SetupError
from despina_wire.events import Failed
from despina_wire.logs import log

Result = TypeVar("Result")

_PASSING_SECONDS = 60
"""The most that an adapter waits for the requests that are still in earlier stages."""


@dataclass
class Place:
    """A model's place among those served, which outlasts a swap."""

    name: str
    """The ensemble that direct callers of Triton know it by."""
    model: ServedModel
    blueprint: Blueprint


@dataclass
class Lineup:
    """What is served. It outlives each Triton."""

    places: dict[str, Place] = field(default_factory=dict)
    """The first for a job is its default."""
    retiring: list[ServedModel] = field(default_factory=list)
    _history: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """By each id that has been served, its rank and its former ids. It has them again if it comes back."""

    def put(self, place: Place) -> None:
        model, old = place.model, self.places.get(place.name)
        rank, former = self._history.get(old.model.id if old else model.id, (len(self._history), []))
        others = [each.model for each in self.places.values() if each is not old and each.model.id != model.id]
        for other in others:
            other.former_ids = [each for each in other.former_ids if each != model.id]
        taken = {model.id, *(name for other in others for name in (other.id, *other.former_ids))}
        model.former_ids = [each for each in (*former, *([old.model.id] if old else ())) if each not in taken]
        self._history[model.id] = rank, model.former_ids
        model.first_id = next(iter(self._history))
        ranked = sorted((self.places | {place.name: place}).values(), key=lambda each: self._history[each.model.id][0])
        self.places = {each.name: each for each in ranked}

    @property
    def models(self) -> list[ServedModel]:
        return [place.model for place in self.places.values()]


class Rollout:
    """Lives as long as one Triton process. Its caller makes one change at a time."""

    def __init__(
        self, lineup: Lineup, repository: Repository, store: ModelStore, loader: Loader, residency: Residency
    ) -> None:
        self._lineup = lineup
        self._repository = repository
        self._store = store
        self._loader = loader
        self._residency = residency
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._tasks.difference_update(tasks)
        for model in self._lineup.retiring:
            self._store.release(model.ensemble)
        self._lineup.retiring.clear()
        for name in self._lineup.places:
            self._publish(name)

    async def put(self, name: str, blueprint: Blueprint, *, loads: bool = True) -> None:
        """Serve it in this place. If that fails, nothing has changed."""
        old = place.model if (place := self._lineup.places.get(name)) else None
        was_loaded = old is not None and old.state == "loaded"
        model = self._store.add(blueprint.add_to(self._repository, name))
        try:
            if loads:
                await self._residency.bring_in(model)
        except BaseException:
            self._store.retired.add(model.ensemble)
            self._store.release(model.ensemble)
            if old and was_loaded and old.state == "unloaded":  # It gave up its memory for nothing.
                self._residency.bring_back(old.ensemble)
            raise
        self._lineup.put(Place(name, model, blueprint))
        if old:
            self._retire(name, old)
        else:
            self._publish(name)
            await self._residency.publish(model)
        log.info("'%s' is served%s.", model.id, f" in the place of {self._called(old, model)}" if old else "")

    def remove(self, place: Place) -> asyncio.Task[None]:
        """The task ends when its requests have, and its memory is free."""
        del self._lineup.places[place.name]
        return self._retire(place.name, place.model)

    async def put_adapter(self, place: Place, name: str, adapter: Adapter | None) -> bool:
        """Into the running model; `None` removes it. False if that takes a new load, which is left to the caller."""
        model, stage = place.model, self._repository.main_stage(place.model.ensemble)
        if model.state != "loaded" or model.description is None or stage.spec is not GENERATE:
            return False
        if adapter and name not in place.blueprint.adapters and name in place.blueprint.default_adapters:
            return False  # It becomes a default again.
        description, before = model.description, model.description.adapters
        change = AdapterChange(
            secret=os.environ[STAGE_SECRET_VARIABLE], name=name, path=adapter.path if adapter else ""
        )
        with self._residency.holding(model, is_in_use=True):
            try:
                if adapter is None:
                    description.adapters = [each for each in before if each != name]
                    await self._let_requests_reach(model, stage.name)
                *_, last = await self._loader.ask(stage.name, change)
            finally:
                description.adapters = before
        if isinstance(last, Failed):
            if last.status == 501:
                return False
            raise SetupError(last.message)
        place.blueprint = place.blueprint.with_adapters({name: adapter})
        place.blueprint.set_adapters_in(self._repository, model.ensemble)  # For its next load.
        model.description.adapters = list(place.blueprint.adapters)
        log.info("%s: the adapter '%s' is %s.", model.id, name, "served" if adapter else "removed")
        return True

    async def _let_requests_reach(self, model: ServedModel, stage: str) -> None:
        """A request takes its adapter only there."""
        await asyncio.sleep(NOTICE_SECONDS)
        give_up = time.monotonic() + _PASSING_SECONDS
        for earlier in model.cancel_at[: model.cancel_at.index(stage)]:
            while time.monotonic() < give_up and any(  # noqa: ASYNC110
                load.stage == earlier and load.requests for load in model.loads
            ):
                await asyncio.sleep(0.1)

    def _retire(self, name: str, model: ServedModel) -> asyncio.Task[None]:
        self._store.retired.add(model.ensemble)
        self._lineup.retiring.append(model)
        return self.spawn(self._drain(name, model))

    async def _drain(self, name: str, model: ServedModel) -> None:
        await asyncio.sleep(NOTICE_SECONDS)
        await self._residency.wait_for_leases(model)
        if successor := self._publish(name):
            await self._residency.publish(successor)
        await self._residency.unload_when_idle(model)
        self._store.release(model.ensemble)
        log.info("The ensemble '%s' of '%s' has finished its requests, and is unloaded.", model.ensemble, model.id)
        # If it died meanwhile, frontends have yet to hear of that.
        self.spawn(asyncio.sleep(NOTICE_SECONDS)).add_done_callback(lambda _: self._forget(model))

    def _forget(self, model: ServedModel) -> None:
        self._lineup.retiring = [each for each in self._lineup.retiring if each is not model]

    def _publish(self, name: str) -> ServedModel | None:
        """The model that now has that name in Triton, whenever it is loaded."""
        if place := self._lineup.places.get(name):
            self._repository.public_names[name] = place.model.ensemble
        return place.model if place else None

    @staticmethod
    def _called(old: ServedModel, new: ServedModel) -> str:
        return "its earlier version" if old.id == new.id else f"'{old.id}'"
