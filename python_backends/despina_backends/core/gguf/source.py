"""Which GGUF files a model's source names: a file, or a folder or repository with perhaps a `:TAG`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from despina_backends.core import hub
from despina_backends.core.gguf.manifest import MAGIC
from despina_wire.errors import SetupError

_DEFAULT_TAG = "Q4_K_M"
_SUFFIX = ".gguf"
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*))$", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(mtp|eagle3|dflash)-|(^|/)\._", re.IGNORECASE)
"""Files that lie beside a model: its vision encoder, its calibration, its drafts, and macOS's attributes."""
_REVISION = re.compile(r"@[^:]*")
_OTHER_WEIGHTS = re.compile(r"\.safetensors|\.onnx$|pytorch_model")


@dataclass(frozen=True)
class Files:
    names: list[str]
    """All of a split file's parts, in order."""
    home: Path | str
    """A folder, or a Hugging Face id."""


def served_name(source: str) -> str:
    """What requests call a model: its id with any tag but no revision, or the name of its folder or GGUF file."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if _is_file(source):
        return re.sub(r"\.gguf$", "", _SHARD.sub("", path.name), flags=re.IGNORECASE)
    if not (path.is_dir() or source.startswith(hub.PATH_STARTS)):
        return _REVISION.sub("", source)
    if path.name.startswith(":"):  # A folder's tag, after a slash.
        return served_name(source.rpartition(":")[0]) + path.name
    return (path.resolve() if path.name in ("", "..") else path).name


def find_files(source: str) -> Files | None:
    """`None` means that `source` is a checkpoint of the usual kind."""
    path = _path(source)
    if _is_file(source):
        if not path.is_file():
            raise SetupError(
                f"There is no file '{source}'; give a GGUF file's path, or OWNER/REPOSITORY:{_DEFAULT_TAG}."
            )
        return _whole(source, Files(_shards(path.name), path.parent), None)
    base, _, tag = (source, "", "") if path.exists() or ":" not in source else source.rpartition(":")
    if (pin := _REVISION.search(tag)) and not hub.local_folder(base):  # It may stand on either side of the tag.
        base, tag = base + pin[0], tag[: pin.start()]
    if folder := hub.local_folder(base):
        if not tag and any(folder.glob("*.safetensors")):
            return None
        names = [str(each.relative_to(folder)) for pattern in ("*", "*/*") for each in folder.glob(pattern)]
    else:
        names = hub.file_names(base)
    if tag and not (names or folder):  # A mirror that lists nothing still serves a file by its name.
        if not tag.lower().endswith(_SUFFIX):
            raise SetupError(f"The hub lists no files of '{base}'; check its name, or give '{base}:FILE.gguf'.")
        return Files(_shards(tag), base)
    stored = sorted(name for name in names if name.lower().endswith(_SUFFIX))
    if not tag and (not stored or any(map(_OTHER_WEIGHTS.search, names))):
        return None
    return _whole(source, Files(_shards(_choose(base, tag, stored)), folder or base), stored)


def _path(source: str) -> Path:
    """Triton's stub takes file names for ASCII, and reaches others as bytes."""
    return Path(os.path.expanduser(os.fsdecode(source.encode(errors="surrogateescape")))).absolute()  # noqa: PTH111


def _is_file(source: str) -> bool:
    """Ollama's files have no suffix."""
    path, is_named = _path(source), source.lower().endswith(_SUFFIX)
    try:
        if is_named or not path.is_file():
            return is_named and (path.is_file() or not (":" in source or path.is_dir()))
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise SetupError(f"Cannot read '{source}': {error.strerror}; check its path and its permissions.") from None


def _shards(name: str) -> list[str]:
    if not (match := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{index + 1:05}-of-{match[2]}", name) for index in range(max(1, int(match[2])))]


def _whole(source: str, files: Files, listed: list[str] | None) -> Files:
    for name in files.names:
        if not (name in listed if listed else Path(files.home, name).is_file()):
            raise SetupError(f"Cannot serve '{source}': its part {name} is missing; put all its parts in one folder.")
    return files


def _choose(base: str, tag: str, names: list[str]) -> str:
    """By a file's name, or else by the whole quantization at its end, or else by any run of its words."""
    if named := [name for name in names if tag.lower() in (name.lower(), Path(name).name.lower())]:
        return named[0]
    models = {_SHARD.sub("", name)[: -len(_SUFFIX)]: name for name in reversed(names) if not _COMPANION.search(name)}
    if not models:
        remedy = "leave out the tag, or name a repository of GGUF files" if tag else "give the model's own file"
        raise SetupError(f"'{base}' lists no GGUF file of a model; {remedy}.")
    tags = {stem: match[1].upper() if (match := _TAG.search(stem)) else "" for stem in models}
    wanted = tag or _DEFAULT_TAG
    within = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    found = [stem for stem in models if tags[stem] == wanted.upper()] or list(filter(within.search, models))
    if len(found := found or ([] if tag else list(models))) == 1:
        return models[found[0]]
    labels = list(tags.values())
    choices = sorted(
        tags[each] if tags[each] and labels.count(tags[each]) == 1 else models[each] for each in found or models
    )
    cause = "holds several GGUF files" if found else f"has no GGUF file for '{tag}'"
    raise SetupError(f"'{base}' {cause}; name one as '{base}:{choices[0]}'. The choices are {', '.join(choices)}.")
