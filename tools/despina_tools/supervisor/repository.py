"""Read a model repository, adapt it to the command line, and write the copy that Triton loads."""

import compileall
import copy
import hashlib
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

from google.protobuf import text_format

from despina_backends import registry
from despina_backends.core.gguf.source import served_name
from despina_backends.core.options import read_options
from despina_backends.diffusion.lora import adapter_files
from despina_tools.supervisor.ensembles import chain, is_chain, stage_config, with_probes
from despina_tools.supervisor.folders import Entry, PlainModel, read_folders
from despina_wire import tensors
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError
from despina_wire.logs import log

_LONGEST_NAME = 200
_TEXT = "--text"


def default_repository() -> Path:
    """Inside the package in a wheel, and at the top of a checkout."""
    packaged = Path(__file__).parents[1] / "model_repository"
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "model_repository"


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries, self.plain_models = read_folders(folder)
        self.public_names: dict[str, str] = {}
        """By the name that direct callers of Triton know, the ensemble that has it after a swap."""
        self._linked: set[str] = set()
        """Names that plain models have had. Writing to one would write into the operator's folder."""
        if (control := tensors.CONTROL_MODEL) not in self.entries:
            self.entries[control] = read_folders(default_repository())[0][control]
        for name, entry in self.entries.items():
            if entry.get("load") not in ("", "at_start", "on_first_use"):
                raise SetupError(f"The 'load' parameter of '{name}' must be at_start or on_first_use.")
        for name in (step for entry in self.entries.values() for step in entry.steps):
            if name not in self.entries:
                lack = "config.pbtxt that Despina can read for its" if name in self.plain_models else "model"
                raise SetupError(f"The model repository {folder} has no {lack} '{name}'.")
        named = {name for name, entry in self.entries.items() if entry.get("checkpoint")}
        for ensemble in [entry for entry in self.entries.values() if entry.steps]:
            self._share_checkpoint(ensemble, named)

    def models(self) -> list[Entry]:
        """The ensembles that are served. The first for a job is its default."""
        return [entry for entry in self.entries.values() if entry.get("jobs") and entry.steps]

    def served_models(self) -> list[ServedModel]:
        return [self.served_model(model.name) for model in self.models()]

    def served_model(self, name: str) -> ServedModel:
        ensemble = self.entries[name]
        return ServedModel(
            id=served_name(self.checkpoint_of(name)),
            ensemble=name,
            jobs=ensemble.get("jobs").split(),
            cancel_at=ensemble.steps,
            loads_at_start=ensemble.get("load") != "on_first_use",
            created=int(time.time()),
            text_ensemble=self.text_ensemble(name),
            voice_stages=self._voice_stages(name),
        )

    def has(self, name: str) -> bool:
        return name in self.entries or name in self.plain_models or name in self._linked

    def names_for(self, ensemble: str) -> list[str]:
        """Those that it has in Triton besides its own."""
        pairs = [(name, own) for name, own in self.public_names.items() if name != own]
        pairs += [(f"{name}{_TEXT}", f"{own}{_TEXT}") for name, own in pairs]
        return [name for name, own in pairs if own == ensemble]

    def text_ensemble(self, name: str) -> str:
        """Triton cannot skip a step, so a model that speaks gets a second ensemble, for replies that are not spoken."""
        if not (skipped := self._voice_stages(name)):
            return ""
        stages = [self.entries[stage].config for stage in self.entries[name].steps if stage not in skipped]
        own = f"{name}{_TEXT}"
        self.entries[own] = Entry(chain(own, stages))
        return own

    def stages_of(self, name: str) -> list[Entry]:
        """An ensemble's stages, each once and in order. A stage is its own."""
        return [self.entries[stage] for stage in dict.fromkeys(self.entries[name].steps or [name])]

    def main_stage(self, ensemble: str) -> Entry:
        """The stage that holds the model: its kind's last, or the operator's replacement for that."""
        stages, role = self.stages_of(ensemble), self.entries[ensemble].kind.stages[-1].name
        return max(reversed(stages), key=lambda stage: (stage.role == role, bool(stage.get("checkpoint"))))

    def checkpoint_of(self, ensemble: str) -> str:
        return self.main_stage(ensemble).get("checkpoint")

    def template_for(self, kind: registry.Kind) -> Entry:
        """The ensemble that a model on the command line copies. A repository with none of that kind gets one."""
        if own := self.entries.get(kind.name) or next((each for each in self.models() if each.kind is kind), None):
            own.set("jobs", own.get("jobs") or " ".join(kind.jobs))  # With none, it is served only when it is named.
            return own
        stages = []
        for spec in kind.stages:
            name = f"{spec.name}--{kind.name}" if kind.extends and spec in kind.extends.stages else spec.name
            has_carry = spec is not kind.stages[-1] or kind.joins_chat == "before"
            stages.append(self.entries.setdefault(name, Entry(stage_config(name, has_carry=has_carry))).config)
        ensemble = self.entries[kind.name] = Entry(chain(kind.name, stages))
        ensemble.set("jobs", " ".join(kind.jobs))
        return ensemble

    def serve_only(self, models: list[tuple[str, Entry]]) -> None:
        """Replace the models with these, each a checkpoint and the ensemble to copy for it.

        The first of a kind keeps the plain Triton names, and the others get a suffix.
        """
        names = [served_name(source) for source, _ in models]
        _require_distinct(names)
        copies = [copy.deepcopy([template, *self.stages_of(template.name)]) for _, template in models]
        self.entries = {tensors.CONTROL_MODEL: self.entries[tensors.CONTROL_MODEL]}
        for (source, _), name, members in zip(models, names, copies, strict=True):
            suffix = self.free_suffix([entry.name for entry in members], name)
            for entry in members:
                entry.config.name += suffix
                entry.config.parameters.pop("load", None)
                for step in entry.config.ensemble_scheduling.step:
                    step.model_name += suffix
                self.entries[entry.name] = entry
            self.set_checkpoint(members[0].name, source)

    def join(self, ensembles: list[str]) -> str:
        """Add an ensemble of all their stages, since Triton cannot skip a step. Returns its name."""
        name = "--then--".join(ensembles)
        if len(name) > _LONGEST_NAME:
            name = f"joined--{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        parts = [self.entries[self.text_ensemble(ensemble) or ensemble] for ensemble in ensembles]
        stages = [self.entries[stage].config for part in parts for stage in part.steps]
        self.entries[name] = Entry(chain(name, stages))
        return name

    def override(self, parameters: dict[str, str]) -> None:
        """Also checks the result, so that a mistake does not cost a download."""
        for entry in self.entries.values():
            for key in filter(entry.has_option, parameters):
                entry.set(key, parameters[key])
            if entry.spec:
                read_options({key: entry.get(key) for key in entry.config.parameters}, entry.spec.options)

    def check(self) -> None:
        """Once the command line has been applied."""
        if not (self.models() or self.plain_models):
            cause = "it has no Triton model, and no ensemble with a 'jobs' parameter"
            raise SetupError(f"{self.folder} is no model repository: {cause}.")
        for model in self.models():
            if not self.checkpoint_of(model.name):
                remedy = f"set 'checkpoint' in its stage '{self.main_stage(model.name).name}'"
                other = "remove 'jobs' to serve it on Triton's ports alone"
                raise SetupError(f"The ensemble '{model.name}' has jobs and names no checkpoint; {remedy}, or {other}.")
        self.reserve_names(self.plain_models)

    def reserve_names(self, plain_models: dict[str, PlainModel]) -> None:
        """Keep later entries from taking their names. One whose name is taken already cannot be served."""
        taken = "rename it, since Despina has a model of that name"
        ours = self.entries.keys() | self.public_names.keys()
        self._linked = self._linked | plain_models.keys()
        self.plain_models = {
            name: replace(model, fault=taken) if name in ours else model for name, model in plain_models.items()
        }

    def set_checkpoint(self, ensemble: str, source: str) -> None:
        """A custom stage keeps a checkpoint of its own, unless that is the model's."""
        previous = self.checkpoint_of(ensemble)
        for stage in self.stages_of(ensemble):
            if stage.spec or (previous and stage.get("checkpoint") == previous):
                stage.set("checkpoint", source)

    def set_checkpoints(self, by_ensemble: dict[str, str]) -> None:
        names = [model.name for model in self.models()]
        for name, source in by_ensemble.items():
            if name not in names:
                raise SetupError(f"--checkpoint names '{name}', and the ensembles are {', '.join(names)}.")
            self.set_checkpoint(name, source)
        if by_ensemble:
            _require_distinct([model.id for model in self.served_models()])

    def set_devices(self, chosen: dict[str, str]) -> None:
        """By a model's name, or an ensemble's, or a stage's. Where no stage has the plain name, it means the role."""
        ensembles = {model.id: model.ensemble for model in self.served_models()}
        for name, device in chosen.items():
            own = name if name in self.entries else ensembles.get(name)
            named = self.stages_of(own) if own else [each for each in self.entries.values() if each.role == name]
            stages = [stage for stage in named if stage.has_option("device")]
            if not stages:
                movable = ", ".join(name for name, entry in self.entries.items() if entry.has_option("device"))
                raise SetupError(
                    f"--device names '{name}', which is no model or ensemble with these stages: {movable}."
                )
            for stage in stages:
                stage.set("device", device)

    def add_adapters(self, listed: list[str]) -> None:
        """Each is NAME=PATH, and belongs to the first language model or, as its files tell, the first image model."""
        models = self.served_models()
        text, image = (next((model for model in models if job in model.jobs), None) for job in ("completion", "image"))
        taken = {"default", *(model.id for model in models)}
        for item in listed:
            name, _, path = item.partition("=")
            if not name or not path or len(item.splitlines()) > 1:
                raise SetupError(f"--lora takes NAME=PATH, not {item!r}.")
            if name in taken:
                raise SetupError(f"The adapter's name '{name}' is taken.")
            taken.add(name)
            base = image if image and (not text or path.endswith(".safetensors") or adapter_files(path)) else text
            if base is None:
                raise SetupError("--lora needs a language model or an image model to change.")
            for stage in self.adapted_stages(base.ensemble):
                stage.set("lora", f"{stage.get('lora')}\n{item}".lstrip("\n"))

    def adapted_stages(self, ensemble: str) -> list[Entry]:
        """Those that are told of its adapters."""
        main = self.main_stage(ensemble)
        return [stage for stage in self.stages_of(ensemble) if stage.has_option("lora") or stage is main]

    def set_draft_model(self, source: str) -> None:
        """It belongs to the first language model."""
        stages = (stage for model in self.served_models() for stage in self.stages_of(model.ensemble))
        if not (stage := next((stage for stage in stages if stage.has_option("draft_model")), None)):
            raise SetupError("--draft-model needs a language model to draft for.")
        stage.set("draft_model", source)

    def set_engine_url(self, url: str) -> None:
        """It belongs to the first language model."""
        if not (model := next((model for model in self.served_models() if "completion" in model.jobs), None)):
            raise SetupError("--engine-url needs a language model.")
        for stage in self.stages_of(model.ensemble):
            if stage.has_option("engine_url"):
                stage.set("engine_url", url)
            if stage.has_option("engine_model"):
                stage.set("engine_model", stage.get("engine_model") or model.id)

    def write(self, folder: Path, names: list[str]) -> None:
        """Leaves alone what is up to date, since Triton restarts a loaded stage whose files have changed."""
        for name in names:
            entry, config = self.entries[name], folder / name / "config.pbtxt"
            text = text_format.MessageToString(with_probes(entry.config))
            if config.exists() and config.read_text("utf-8") == text:
                continue
            if config.exists():  # Its code stays as it was, whatever has become of the operator's folder.
                config.write_text(text, "utf-8")
                continue
            (folder / name / "1").mkdir(parents=True, exist_ok=True)
            if entry.source:
                _copy_files(entry.source, folder / name)
            elif entry.spec:
                (folder / name / "1" / "model.py").write_text(entry.spec.model_py)
            config.write_text(text, "utf-8")
            # Otherwise the stub writes __pycache__, which is such a change.
            compileall.compile_dir(folder / name, quiet=2)

    def write_as(self, folder: Path, ensemble: str, name: str) -> None:
        config = with_probes(self.entries[ensemble].config)
        config.name = name
        if (folder / name).is_symlink():  # A plain ensemble has been given jobs.
            (folder / name).unlink()
        (folder / name / "1").mkdir(parents=True, exist_ok=True)
        (folder / name / "config.pbtxt").write_text(text_format.MessageToString(config), "utf-8")

    def free_suffix(self, names: list[str], label: str) -> str:
        """What makes all these names new."""
        suffix = ""
        while any(self.has(name + suffix) for name in names):
            suffix += "_" if suffix else suffix_for(label)
        return suffix

    def _voice_stages(self, name: str) -> list[str]:
        """None, if the operator has wired the ensemble in a way that would not work without them."""
        entry = self.entries[name]
        if not (entry.get("jobs") and entry.kind.voice_stages and is_chain(entry.config)):
            return []
        return [stage.name for stage in self.stages_of(name) if stage.spec in entry.kind.voice_stages]

    def _share_checkpoint(self, ensemble: Entry, named: set[str]) -> None:
        """Built-in stages take their ensemble's checkpoint, but for those in `named`, which have their own."""
        stages = self.stages_of(ensemble.name)
        holders = [self.main_stage(ensemble.name), *(stage for stage in reversed(stages) if stage.spec)]
        source = next((stage.get("checkpoint") for stage in holders if stage.name in named), "")
        if ensemble.get("checkpoint"):
            raise SetupError(f"Move the 'checkpoint' of '{ensemble.name}' to its stage '{holders[0].name}'.")
        for stage in stages:
            if not (source and stage.spec) or stage.get("checkpoint") == source:
                continue
            if stage.name in named:
                differ = f"'{stage.name}' names {stage.get('checkpoint')}, and its model is {source}"
                log.warning("The stage %s. If that is not meant, remove its 'checkpoint'.", differ)
                continue
            if shared := stage.get("checkpoint") and stage.name:  # It cannot hold the tokenizers of two models.
                stage = copy.deepcopy(stage)
                stage.config.name += self.free_suffix([shared], ensemble.name)
                self.entries[stage.name] = stage
                for step in ensemble.config.ensemble_scheduling.step:
                    step.model_name = stage.name if step.model_name == shared else step.model_name
            stage.set("checkpoint", source)


def suffix_for(label: str) -> str:
    """Triton hangs on a space in a name, and fails on a slash or non-ASCII."""
    return "--" + re.sub(r"[^A-Za-z0-9._-]", "_", label.replace("/", "--"))


def _require_distinct(names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"Two of the models would both be called '{repeated[0]}'.")


def _copy_files(source: Path, target: Path) -> None:
    """File by file, since a read-only source would make a read-only copy."""
    for path in source.rglob("*"):
        if path.is_file() and "__pycache__" not in (inner := path.relative_to(source)).parts:
            (target / inner).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / inner)
