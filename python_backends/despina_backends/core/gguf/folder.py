"""A GGUF model's folder in the cache, which has all that a checkpoint's has but the weights."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from despina_backends.core import hub
from despina_backends.core.disk_cache import cached, file_stamp
from despina_backends.core.gguf.manifest import CutOffError, Stamp, UnusableError
from despina_backends.core.gguf.source import Files
from despina_wire.errors import SetupError

FORMAT = 2
"""Raise this with any change to what the folder holds."""

_HEADER_BYTES = 32 << 20
"""Twice the metadata of the largest vocabularies."""
_TABLE_BYTES = 1 << 20
"""The later parts of a split file start with only their table of tensors."""


def find_folder(source: str, files: Files, *, with_weights: bool) -> Path:
    """Without weights, only the starts of a repository's files are downloaded, which is enough to refuse them."""
    try:
        if isinstance(files.home, Path):
            return _of_files([files.home / name for name in files.names])
        if not with_weights and not hub.has_downloaded(files.home, files.names):
            with suppress(CutOffError):
                key = {"format": FORMAT, "gguf": [files.home, *files.names]}
                return _cached(key, partial(_write_preview, files.home, files.names), files.names[0], [])
        snapshot = hub.download(files.home, files.names)
        return _of_files([snapshot / name for name in files.names])
    except UnusableError as error:
        raise SetupError(f"Cannot serve '{source}': {error}.") from None


def _of_files(paths: list[Path]) -> Path:
    for path in paths:
        if not os.access(path, os.R_OK):
            raise UnusableError(f"{path.name} is missing or cannot be read; check the file and its permissions")
    stamps = list(map(file_stamp, paths))
    write = partial(_write, paths, [size for _, size, _ in stamps], stamps)
    return _cached({"format": FORMAT, "gguf": stamps}, write, paths[0].name, ("gguf", paths[0]))


def _cached(key: dict[str, object], write: Callable[[Path], None], name: str, lineage: Sequence[object]) -> Path:
    """Messages name the folder, so it is named after the file."""
    label = re.sub(r"[^A-Za-z0-9-]+", "_", Path(name).stem)[:100]
    return cached(key, write, label=f"{label}-", lineage=lineage)


def _write_preview(model_id: str, names: list[str], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        paths = [Path(scratch, Path(name).name) for name in names]
        sizes = [
            hub.download_start(model_id, name, _TABLE_BYTES if index else _HEADER_BYTES, path)
            for index, (name, path) in enumerate(zip(names, paths, strict=True))
        ]
        _write(paths, sizes, [], folder)


def _write(paths: list[Path], sizes: list[int], stamps: list[Stamp], folder: Path) -> None:
    from despina_backends.core.gguf.convert import write_folder  # Later starts need none of its libraries.

    write_folder(paths, sizes, stamps, folder)
