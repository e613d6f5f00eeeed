"""One model as the repository and the command line describe it, before it is downloaded or has names in Triton."""

import copy
import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from despina_backends.core.gguf.source import find_files, served_name
from despina_backends.llm.lora import adapter_paths, default_adapters
from despina_backends.registry import Kind
from despina_tools.supervisor.folders import Entry, Stamp, stamp_of
from despina_tools.supervisor.repository import Repository
from despina_wire.errors import SetupError

_DEFAULTS = "default_mm_loras"


@dataclass(frozen=True)
class Adapter:
    path: str
    stamp: Stamp

    @classmethod
    def at(cls, path: str) -> Self:
        return cls(path, stamp_of(path))


@dataclass(frozen=True)
class Blueprint:
    repository: Repository
    """It has only this model, with no adapters."""
    adapters: dict[str, Adapter]
    digest: str
    """Of all else that the model depends on: its configs, its stages' files, and its checkpoints on the disk."""

    @classmethod
    def of(cls, repository: Repository, ensemble: str, source: str = "") -> Self:
        """With `source` in the place of its checkpoint."""
        own = copy.copy(repository)
        members = [repository.entries[ensemble], *repository.stages_of(ensemble)]
        own.entries = {entry.name: entry for entry in copy.deepcopy(members)}
        if source:
            own.set_checkpoint(ensemble, source)
        adapters: dict[str, Adapter] = {}
        for stage in own.adapted_stages(ensemble):
            listing = "\n".join(line for line in stage.get("lora").splitlines() if "=" in line)
            adapters |= {name: Adapter.at(path) for name, path in adapter_paths(listing).items()}
            stage.config.parameters.pop("lora", None)
            if not source:  # Only a default whose adapter is removed later is dropped.
                default_adapters(stage.get(_DEFAULTS), adapters)
        return cls(own, adapters, hashlib.sha256(repr(list(map(_state_of, own.entries.values()))).encode()).hexdigest())

    @property
    def ensemble(self) -> Entry:
        return self.repository.models()[0]

    @property
    def stages(self) -> list[Entry]:
        return self.repository.stages_of(self.ensemble.name)

    @property
    def source(self) -> str:
        return self.repository.checkpoint_of(self.ensemble.name)

    @property
    def id(self) -> str:
        return served_name(self.source)

    @property
    def kind(self) -> Kind:
        return self.ensemble.kind

    @property
    def jobs(self) -> set[str]:
        return set(self.ensemble.get("jobs").split())

    @property
    def default_adapters(self) -> set[str]:
        return {line.partition("=")[2] for stage in self.stages for line in stage.get(_DEFAULTS).splitlines()}

    def with_source(self, source: str) -> Self:
        return replace(self.of(self.repository, self.ensemble.name, source), adapters=self.adapters)

    def with_adapters(self, changes: dict[str, Adapter | None]) -> Self:
        """`None` removes one."""
        return replace(self, adapters={name: each for name, each in (self.adapters | changes).items() if each})

    def add_to(self, repository: Repository, name: str) -> str:
        """Under names that nothing there has had, so that it can load beside what it replaces. Returns its own."""
        ensemble, *stages = copy.deepcopy([self.ensemble, *self.stages])
        suffix = _free_version(repository, [stage.name for stage in stages])
        for stage in stages:
            stage.config.name += suffix
            repository.entries[stage.name] = stage
        for step in ensemble.config.ensemble_scheduling.step:
            step.model_name += suffix
        ensemble.config.name = name + _free_version(repository, [name])
        repository.entries[ensemble.name] = ensemble
        self.set_adapters_in(repository, ensemble.name)
        return ensemble.name

    def set_adapters_in(self, repository: Repository, ensemble: str) -> None:
        listing = "\n".join(f"{name}={adapter.path}" for name, adapter in self.adapters.items())
        for stage in repository.adapted_stages(ensemble):
            stage.config.parameters.pop("lora", None)
            if listing:
                stage.set("lora", listing)
            if defaults := stage.get(_DEFAULTS).splitlines():
                stage.set(_DEFAULTS, "\n".join(each for each in defaults if each.partition("=")[2] in self.adapters))


def _free_version(repository: Repository, names: list[str]) -> str:
    suffix, version = "", 1
    while any(repository.has(name + suffix) for name in names):
        suffix = f"--v{(version := version + 1)}"
    return suffix


def _state_of(entry: Entry) -> list[object]:
    """Code counts by its text, since a checkout or a ConfigMap touches files that have not changed."""
    state: list[object] = [entry.config.SerializeToString(deterministic=True)]
    for file, *details in stamp_of(entry.source) if entry.source else ():
        if (path := Path(file)).name != "config.pbtxt":
            state.append((file, path.read_bytes() if path.suffix == ".py" else details))
    return [*state, *(_checkpoint_stamp(entry.get(parameter)) for parameter in ("checkpoint", "draft_model"))]


def _checkpoint_stamp(source: str) -> Stamp:
    """Of a local one. A GGUF file may have further parts, or be named as FOLDER:TAG."""
    if not (stamp := stamp_of(source) or stamp_of(source.rpartition(":")[0])):
        return ()
    with suppress(SetupError):
        if (files := find_files(source)) and isinstance(files.home, Path):
            return tuple(each for name in files.names for each in stamp_of(files.home / name))
    return stamp
