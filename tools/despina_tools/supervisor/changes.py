"""Decide what /admin/models and SIGHUP change, one change at a time. `rollout` carries each out."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from despina_backends.core.gguf.source import served_name
from despina_backends.diffusion.lora import adapter_files
from despina_backends.registry import Kind
from despina_backends.turn.kind import SILERO, TURN_DETECTION
from despina_tools.settings import Settings
from despina_tools.supervisor.blueprints import Adapter, Blueprint
from despina_tools.supervisor.command_line import HEARING_JOBS, adapt_repository
from despina_tools.supervisor.custom_stages import check_joins
from despina_tools.supervisor.folders import PlainModel
from despina_tools.supervisor.model_store import find_kind
from despina_tools.supervisor.repository import Repository, suffix_for
from despina_tools.supervisor.rollout import Lineup, Place, Rollout
from despina_wire.changes import Change, is_secret
from despina_wire.errors import RequestError, SetupError, logged_failure, unavailable
from despina_wire.events import Failed
from despina_wire.logs import log

_KEPT_OUTCOMES = 256

UpdatePlainModels = Callable[[dict[str, PlainModel]], Awaitable[list[str]]]
"""Gives the names of those that are not served as they should be."""


@dataclass
class _Edit:
    """What /admin/models has done to a place. It is laid over each new reading of the repository."""

    listed: str = ""
    """The checkpoint that the repository named then, if it had this place. Once it names another, the edit ends."""
    model: tuple[str, Kind] | None = None
    is_removed: bool = False
    adapters: dict[str, Adapter | None] = field(default_factory=dict)


class Changes:
    def __init__(
        self, settings: Settings, kinds: list[Kind], read: Repository, live: Repository, lineup: Lineup
    ) -> None:
        """`read` is the repository as it is on the disk, and `live` the one that Triton gets."""
        self._settings = settings
        self._kinds = kinds
        self._read = read
        self._live = live
        self._lineup = lineup
        self._listed = {name: place.blueprint for name, place in lineup.places.items()}
        """The models of the last reading."""
        self._edits: dict[str, _Edit] = {}
        self._lock = asyncio.Lock()
        self._outcomes: dict[str, asyncio.Task[Failed | str]] = {}
        self.num_failures = 0

    def ask(self, change: Change, rollout: Rollout | None) -> str:
        """The id that has changed, or nothing yet. It never waits, and the change goes on if nobody asks again."""
        if not is_secret(change.admin_key, self._settings.admin_key):
            cause = "has another" if self._settings.admin_key else "was started with no"
            raise RequestError(f"The Triton's half of this server {cause} --admin-key.", status=403, code="forbidden")
        if change.id not in self._outcomes:
            if rollout is None:
                raise unavailable("The server is starting or stopping, and takes no change now.")
            for earlier in [key for key, task in self._outcomes.items() if task.done()][:-_KEPT_OUTCOMES]:
                del self._outcomes[earlier]
            self._outcomes[change.id] = rollout.spawn(self._carry_out(change, rollout))
        if not (task := self._outcomes[change.id]).done():
            return ""
        if task.cancelled():
            raise unavailable("Triton stopped during the change; /v1/models shows what is served.")
        if isinstance(outcome := task.result(), Failed):
            raise RequestError.from_event(outcome)
        return outcome

    async def follow(self, hangup: asyncio.Event, rollout: Rollout, update_plain: UpdatePlainModels) -> NoReturn:
        """A SIGHUP that comes during a reading brings one more."""
        while True:
            await hangup.wait()
            async with self._lock:
                hangup.clear()
                try:
                    failures = await self._read_again(rollout, update_plain)
                except asyncio.CancelledError:
                    hangup.set()  # The next Triton takes it up.
                    raise
            outcome = f"{failures} of its changes failed" if failures else "what is served agrees with it"
            (log.warning if failures else log.info)("The model repository has been read again, and %s.", outcome)

    async def _carry_out(self, change: Change, rollout: Rollout) -> Failed | str:
        try:
            async with self._lock:
                if not change.removes:
                    job = await asyncio.to_thread(_job_of_adapter, change)
                    return await (self._put_adapter(change, job, rollout) if job else self._put_model(change, rollout))
                draining = await self._remove(change.model, rollout)
            if draining:
                await draining
        except Exception as error:
            return self._failure(f"The change to '{change.model}'", error)
        return change.model

    def _failure(self, what: str, error: Exception) -> Failed:
        self.num_failures += 1
        if isinstance(error, SetupError | OSError):
            error = RequestError(str(error), "model", code="change_failed")
        failed = logged_failure(error)
        log.warning("%s failed, so nothing has changed. %s", what, failed.message)
        return failed

    async def _put_model(self, change: Change, rollout: Rollout) -> str:
        source, own_id = change.model, served_name(change.model)
        place = self._place_of(change.replaces, "replaces") if change.replaces else self._find(own_id)
        self._require_free(own_id, place)
        kind = await find_kind(source)
        name = place.name if place else self._new_name(kind, own_id)
        fitting = place.blueprint if place and place.blueprint.kind is kind else self._listed.get(name)
        blueprint = await asyncio.to_thread(self._for_source, self._read, fitting, source, kind)
        if place:
            self._require_successor(place, blueprint)
            blueprint = replace(blueprint, adapters=place.blueprint.adapters)
        self._check_joins({key: each.blueprint for key, each in self._lineup.places.items()} | {name: blueprint})
        await rollout.put(name, blueprint)
        self._edit(name).model = source, kind
        detects_turns = any(TURN_DETECTION.name in model.jobs for model in self._lineup.models)
        if blueprint.jobs & HEARING_JOBS and not detects_turns:
            try:
                await self._put_model(Change(id="", admin_key="", model=SILERO), rollout)
            except SetupError as error:
                log.warning("Realtime sessions have no turn detector: %s", error)
        return own_id

    async def _put_adapter(self, change: Change, job: str, rollout: Rollout) -> str:
        name = change.name or change.replaces or Path(change.model).name.removesuffix(".safetensors")
        if change.replaces and (change.replaces != name or not self._base_of(name)):
            raise RequestError("An adapter replaces the adapter of its own 'name', which must be served.", "replaces")
        if "=" in name:
            raise RequestError("An adapter's name has no '='; give another as 'name'.", "name")
        first = next((place for place in self._lineup.places.values() if job in place.model.jobs), None)
        place = self._place_of(change.base, "base") if change.base else self._base_of(name) or first
        if place is None or not any(stage.has_option("lora") for stage in place.blueprint.stages):
            raise RequestError("An adapter needs a language model or an image model as its 'base'.", "base")
        if self._base_of(name) is not place:
            self._require_free(name, None, is_adapter=True)
        adapter = Adapter.at(change.model)
        if not await rollout.put_adapter(place, name, adapter):
            await rollout.put(place.name, place.blueprint.with_adapters({name: adapter}))
        self._edit(place.name).adapters[name] = adapter
        return name

    async def _remove(self, name: str, rollout: Rollout) -> asyncio.Task[None] | None:
        if place := self._base_of(name):
            if not await rollout.put_adapter(place, name, None):
                await rollout.put(place.name, place.blueprint.with_adapters({name: None}))
            self._edit(place.name).adapters[name] = None
            if place.name not in self._listed or name not in self._listed[place.name].adapters:
                del self._edits[place.name].adapters[name]  # The repository may yet list one of that name.
            return None
        place = self._place_of(name, "model")
        self._edits.pop(place.name, None)
        if place.name in self._listed:
            self._edit(place.name).is_removed = True
        return rollout.remove(place)

    async def _read_again(self, rollout: Rollout, update_plain: UpdatePlainModels) -> int:
        """Returns how many changes failed. Models come before any goes, so no job is left with none."""
        failed_before = self.num_failures
        try:
            read, listed, wanted = await asyncio.to_thread(self._plan, dict(self._edits))
        except Exception as error:
            self._failure("Reading the model repository again", error)
            return 1
        self._read, self._listed = read, listed
        self._edits = {
            name: edit for name, edit in self._edits.items() if name in listed or name in self._lineup.places
        }
        self._live.reserve_names(read.plain_models)
        unserved_jobs: set[str] = set()
        for name, blueprint in wanted.items():
            try:
                await self._bring_about(name, blueprint, wanted, rollout)
                if name in self._edits and self._has_ended(name, self._edits[name], listed):
                    del self._edits[name]
            except Exception as error:
                self._failure(f"The change to '{name}'", error)
                unserved_jobs |= set() if name in self._lineup.places else blueprint.jobs
        for place in list(self._lineup.places.values()):
            if place.name not in wanted and not place.blueprint.jobs & unserved_jobs:
                edit = self._edits.pop(place.name, _Edit())
                rollout.remove(place)
                if not edit.listed and (heir := self._find(place.model.id)):
                    self._edit(heir.name).adapters |= edit.adapters
        self.num_failures += len(await update_plain(self._live.plain_models))
        return self.num_failures - failed_before

    def _plan(self, edits: dict[str, _Edit]) -> tuple[Repository, dict[str, Blueprint], dict[str, Blueprint]]:
        """The repository, its models, and those with the edits laid over them."""
        read = Repository(self._read.folder)
        adapted = copy.deepcopy(read)
        adapt_repository(adapted, self._settings, self._kinds)
        listed = {model.name: Blueprint.of(adapted, model.name) for model in adapted.models()}
        wanted = dict(listed)
        for name, edit in edits.items():
            if self._has_ended(name, edit, listed):
                continue
            if edit.is_removed:
                wanted.pop(name, None)
                continue
            blueprint = self._for_source(read, listed.get(name), *edit.model) if edit.model else listed[name]
            adapters = {key: each and Adapter.at(each.path) for key, each in edit.adapters.items()}
            # An added model that the repository now lists moves into that ensemble.
            own = name if edit.listed else next((key for key in listed if listed[key].id == blueprint.id), name)
            wanted[own] = (blueprint if own == name else wanted.get(own, listed[own])).with_adapters(adapters)
        self._check_joins(wanted)
        return read, listed, wanted

    async def _bring_about(self, name: str, new: Blueprint, wanted: dict[str, Blueprint], rollout: Rollout) -> None:
        place, is_lazy = self._lineup.places.get(name), new.ensemble.get("load") == "on_first_use"
        if place is None or place.model.id != new.id:
            namesake = self._find(new.id)  # If that is on its way out, its ensemble was only renamed.
            self._require_free(new.id, namesake if namesake and namesake.name not in wanted else place)
        for adapter in new.adapters.keys() - (place.blueprint.adapters if place else {}).keys():
            if not ((base := self._base_of(adapter)) and base.name not in wanted):
                self._require_free(adapter, None, is_adapter=True)
        if place is None:
            return await rollout.put(name, new, loads=not is_lazy)
        old = place.blueprint
        if old.digest == new.digest:
            changed = [key for key in old.adapters | new.adapters if old.adapters.get(key) != new.adapters.get(key)]
            if all([await rollout.put_adapter(place, key, new.adapters.get(key)) for key in changed]):
                return None
        # Only a load shows that it works. But a model that nobody has used is not downloaded for a change of settings.
        is_unused = is_lazy and place.model.description is None and place.model.state != "loading"
        return await rollout.put(name, new, loads=not (is_unused and old.source == new.source))

    def _for_source(self, read: Repository, listed: Blueprint | None, source: str, kind: Kind) -> Blueprint:
        """In the listed model's ensemble if it fits there, and otherwise as if the command line had named it."""
        if listed and listed.kind is kind:
            blueprint = listed.with_source(source)
            return blueprint if blueprint.id == listed.id else replace(blueprint, adapters={})
        names = {served_name(source), *(stage.name for stage in kind.stages)}
        devices = {name: device for name, device in self._settings.devices.items() if name in names}
        alone = Settings([source], parameters=self._settings.parameters, devices=devices)
        adapt_repository(adapted := copy.deepcopy(read), alone, [kind])
        return replace(Blueprint.of(adapted, adapted.models()[0].name), adapters={})

    def _require_successor(self, place: Place, new: Blueprint) -> None:
        old = place.blueprint
        refuse = partial(RequestError, param="replaces", status=409, code="conflict")
        if lacking := old.jobs - new.jobs:
            raise refuse(f"'{new.id}' does not serve {min(lacking)}, as '{old.id}' does; add it, and remove that one.")
        if lacking := {stage.role for stage in old.stages if not stage.spec} - {stage.role for stage in new.stages}:
            raise refuse(
                f"Requests for '{new.id}' would not pass the stage '{min(lacking)}', as those for '{old.id}' do."
            )
        if old.id != new.id and old.adapters:
            raise refuse(f"These adapters were made for '{old.id}', so remove them first: {', '.join(old.adapters)}.")
        if old.id != new.id and any(stage.get("engine_url") for stage in old.stages):
            raise refuse(f"'{old.id}' runs at --engine-url, and only that server can change it.")

    def _check_joins(self, blueprints: dict[str, Blueprint]) -> None:
        together = copy.copy(self._read)
        together.entries = {}
        for name, blueprint in blueprints.items():
            blueprint.add_to(together, name)
        check_joins(together)

    def _require_free(self, name: str, place: Place | None, *, is_adapter: bool = False) -> None:
        is_former = is_adapter and any(name in model.former_ids for model in self._lineup.models)
        if name in ("", "default") or is_former or self._base_of(name) or self._find(name) not in (None, place):
            raise RequestError(f"The name '{name}' is taken.", "model", status=409, code="conflict")

    def _new_name(self, kind: Kind, own_id: str) -> str:
        name = kind.name + suffix_for(own_id)[:120]
        while name in self._lineup.places or name in self._listed or name in self._live.plain_models:
            name += "_"
        return name

    def _edit(self, name: str) -> _Edit:
        if name not in self._edits or self._has_ended(name, self._edits[name], self._listed):
            self._edits[name] = _Edit(self._listed[name].source if name in self._listed else "")
            if not self._edits[name].listed:
                own = self._lineup.places[name].blueprint
                self._edits[name].model = own.source, own.kind
        return self._edits[name]

    @staticmethod
    def _has_ended(name: str, edit: _Edit, listed: dict[str, Blueprint]) -> bool:
        return edit.listed != (listed[name].source if name in listed else "")

    def _find(self, name: str) -> Place | None:
        return next((place for place in self._lineup.places.values() if place.model.id == name), None)

    def _base_of(self, adapter: str) -> Place | None:
        return next((place for place in self._lineup.places.values() if adapter in place.blueprint.adapters), None)

    def _place_of(self, name: str, param: str) -> Place:
        if place := self._find(name):
            return place
        served = ", ".join(model.id for model in self._lineup.models) or "none"
        message = f"No model has the id '{name[:200]}'. Served: {served}."
        raise RequestError(message, param, status=404, code="model_not_found")


def _job_of_adapter(change: Change) -> str:
    """That of the model which it is for, or nothing if it is no adapter."""
    folder = Path(change.model).expanduser()
    if (folder / "adapter_config.json").is_file():
        return "completion"
    is_model = any((folder / name).is_file() for name in ("config.json", "model_index.json"))
    if not is_model and adapter_files(change.model):  # A checkpoint's folder may hold one such file too.
        return "image"
    if param := "name" if change.name else "base" if change.base else "":
        cause = f"'{change.model}' is no folder of a PEFT adapter, and no LoRA file, on the server"
        raise RequestError(f"'{param}' is for an adapter, and {cause}.", param)
    return ""
