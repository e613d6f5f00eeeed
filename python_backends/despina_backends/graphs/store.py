"""The on-disk cache of built graphs."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from despina_backends.paths import reachable
from despina_wire.errors import SetupError

_FULL_BYTES = 1 << 20


def cache_home() -> Path:
    if chosen := os.environ.get("DESPINA_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "despina"


def cached(key: Mapping[str, object], build: Callable[[Path], None], home: str = "", label: str = "") -> Path:
    """The folder for `key`. If there is none, `build` fills one, which appears whole or not at all."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    try:
        folder = reachable(home or f"{cache_home()}/graphs", create=True) / f"{label.replace('.', '_')}{digest}"
        if not folder.is_dir():
            with FileLock(folder.with_suffix(".lock")):
                if not folder.is_dir():
                    _fill(folder, key, build)
    except OSError as error:
        remedy = "--engines names another" if home else "DESPINA_CACHE moves it"
        raise SetupError(f"Cannot write to {home or cache_home()}: {error.strerror}; {remedy}.") from None
    return folder


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Around the reading of a cached folder's files."""
    try:
        yield
    except (OSError, ValueError, EOFError):
        raise SetupError(f"The cached graph is damaged; delete {folder}, and it will be built again.") from None


def _fill(folder: Path, key: Mapping[str, object], build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        (partial / "key.json").write_text(json.dumps(key, indent=2))
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    except Exception:
        if shutil.disk_usage(partial).free < _FULL_BYTES:  # Each library has its own way of not saying so.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
