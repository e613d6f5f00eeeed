"""Read the folders of a model repository, and tell Despina's ensembles and stages from plain Triton models."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from despina_backends import registry
from despina_backends.core.kind import StageSpec
from despina_tools.supervisor.ensembles import Config, ordered_steps, role_of
from despina_wire import tensors
from despina_wire.errors import SetupError

_NAME = re.compile(r"[A-Za-z0-9._-]+")
_NAME_RULE = "Triton takes only letters, digits, '.', '_' and '-' in a name"

Stamp = tuple[tuple[str, int, int], ...]
"""Each file's path, size and time of change."""


@dataclass
class Entry:
    """One Triton model: a stage, an ensemble, or `control`."""

    config: Config
    source: Path | None = None
    """Its folder in the repository, unless it was made here."""

    @property
    def name(self) -> str:
        return str(self.config.name)

    def get(self, parameter: str) -> str:
        return str(self.config.parameters[parameter].string_value) if parameter in self.config.parameters else ""

    def set(self, parameter: str, value: str) -> None:
        self.config.parameters[parameter].string_value = value

    @property
    def role(self) -> str:
        return role_of(self.name)

    @property
    def is_python(self) -> bool:
        return bool(self.config.backend == "python")

    @property
    def spec(self) -> StageSpec | None:
        """Only built-in stages have one."""
        return registry.STAGES.get(self.role) if self.is_python else None

    def has_option(self, parameter: str) -> bool:
        return self.spec is not None and parameter in self.spec.options.__struct_fields__

    @property
    def kind(self) -> registry.Kind:
        """Of an ensemble that is a served model."""
        return registry.kind_for_jobs(self.get("jobs").split())

    @property
    def steps(self) -> list[str]:
        return [step.model_name for step in ordered_steps(self.config)]


@dataclass(frozen=True)
class PlainModel:
    """An operator's model that is no part of Despina's ensembles. Two readings are equal if nothing has changed."""

    folder: Path
    stamp: Stamp
    steps: tuple[str, ...] = ()
    fault: str = ""
    """Why it cannot be given to Triton."""


def read_folders(folder: Path) -> tuple[dict[str, Entry], dict[str, PlainModel]]:
    """A name tells nothing: a team may well have an `embed` or a `decode` of its own."""
    if not folder.is_dir():
        raise SetupError(f"{folder} is no model repository: it is not a folder.")
    paths = [path for path in sorted(folder.iterdir()) if _is_model(path)]
    read: dict[str, Entry] = {}
    for path in paths:
        if (config := path / "config.pbtxt").exists():
            try:
                read[path.name] = _read_entry(config)
            except SetupError:
                if _may_be_ours(config):
                    raise
    ours = {name for name, entry in read.items() if _is_ours(entry)}
    ours |= {step for name in ours for step in read[name].steps if step in read}
    plain = {}
    for path in paths:
        if path.name not in ours:
            steps = tuple(read[path.name].steps if path.name in read else ())
            fault = _fault(path.name, steps, ours) or (missing_code(path, read[path.name]) if path.name in read else "")
            plain[path.name] = PlainModel(path.absolute(), stamp_of(path), steps, fault)
    return {name: entry for name, entry in read.items() if name in ours}, plain


def missing_code(folder: Path, entry: Entry) -> str:
    """Triton never ends the load of a Python model that lacks its file, nor lets that name load again."""
    policy, file = entry.config.version_policy, entry.config.default_model_filename or "model.py"
    versions = sorted((each for each in folder.glob("*/") if each.name.isdecimal()), key=lambda each: int(each.name))
    if policy.HasField("specific"):
        versions = [each for each in versions if int(each.name) in policy.specific.versions]
    elif not policy.HasField("all"):
        versions = versions[-(policy.latest.num_versions or 1) :]
    lacking = [each for each in versions if entry.is_python and not (each / file).is_file()]
    return f"it has no {lacking[0].name}/{file}" if lacking else ""


def stamp_of(place: Path | str) -> Stamp:
    """Of a file, or of all that are under a folder, through links too. Empty if there is no such path."""
    path = os.path.expanduser(place)  # noqa: PTH111  These two raise for no name, however odd.
    files = [Path(path)] if os.path.isfile(path) else []  # noqa: PTH113
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    stamp = []
    for file in sorted(files):
        with suppress(OSError):
            stamp.append((str(file), (status := file.stat()).st_size, status.st_mtime_ns))
    return tuple(stamp)


def _is_model(path: Path) -> bool:
    if path.name.startswith(".") or not os.access(path, os.R_OK | os.X_OK) or not path.is_dir():
        return False
    return any(each.name == "config.pbtxt" or (each.name.isdecimal() and each.is_dir()) for each in path.iterdir())


def _is_ours(entry: Entry) -> bool:
    """By the tensors of the stages' contract. An ensemble that has them and no jobs may be a kind's template."""
    inputs, outputs = ({each.name for each in side} for side in (entry.config.input, entry.config.output))
    if entry.name == tensors.CONTROL_MODEL:
        return tensors.CATALOGUE in outputs
    if tensors.EVENTS not in outputs or not inputs & {tensors.REQUEST, tensors.UPSTREAM}:
        return False
    if entry.steps:
        return bool(entry.get("jobs").split()) or entry.name in registry.KINDS_BY_NAME
    return entry.is_python and bool(entry.config.model_transaction_policy.decoupled)


def _may_be_ours(config: Path) -> bool:
    """Of a file that we cannot read. If it is not, Triton has the last word, since it may know newer fields."""
    with suppress(OSError):
        text = config.read_bytes().replace(b"\0", b"").decode(errors="replace")
        return f'"{tensors.EVENTS}"' in text or f'"{tensors.CATALOGUE}"' in text
    return True


def _fault(name: str, steps: tuple[str, ...], ours: set[str]) -> str:
    if not _NAME.fullmatch(name):
        return f"rename it, since {_NAME_RULE}"
    if shared := [step for step in steps if step in ours]:
        remedy = "give it a 'jobs' parameter and the tensors of 'chat', or have a Python model call Despina's"
        return f"its step '{shared[0]}' is one of Despina's, which come and go with their own ensembles; {remedy}"
    return ""


def _read_entry(path: Path) -> Entry:
    try:
        config = text_format.Parse(path.read_text("utf-8-sig"), model_config_pb2.ModelConfig())
        ordered_steps(config)
    except UnicodeError:
        raise SetupError(f"Cannot read {path}: it is not in UTF-8; save it in that encoding.") from None
    except CycleError:
        raise SetupError(f"Cannot read {path}: its steps feed each other in a circle.") from None
    except (OSError, text_format.ParseError) as error:
        raise SetupError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None
    if not _NAME.fullmatch(path.parent.name):
        raise SetupError(f"Rename {path.parent}: {_NAME_RULE}.")
    config.name = path.parent.name
    return Entry(config, path.parent)
