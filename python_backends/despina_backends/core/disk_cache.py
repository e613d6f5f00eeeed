"""The on-disk cache of graphs, exports, engines, tokenizers and kernels: fill it, verify it and prune it.

An entry is a folder, named by the digest of its key. Its checksums file has two more uses: a process that uses the
entry holds a shared lock on it, and its modification time is the entry's last use. An entry that was
pulled has a note of its models' files, and another until its first use.
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash
from filelock import FileLock

from despina_backends.core.machine import reachable
from despina_backends.core.progress import announce_build
from despina_wire.errors import SetupError

KEY_FILE = "key.json"
LINEAGE_FILE = "lineage.json"
CHECKSUMS_FILE = "checksums.json"
_PULLED_FILE, _UNUSED_FILE = "pulled", "unused"

UNUSED_SECONDS = 30 * 24 * 3600
_TRUSTED_SECONDS = 120
"""A start opens a graph twice: to prepare it, and in its stage. Only the first reads all of it."""
_FULL_BYTES = 1 << 20

_ENTRY = re.compile(r"((?:[\w-]+-)?[0-9a-f]{24})(?:\.lock|\.partial)?")
_BLOB = re.compile(r"[0-9a-f]{40,64}")

_held: dict[Path, BinaryIO] = {}


def cache_home() -> Path:
    if chosen := os.environ.get("DESPINA_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "despina"


def digest_of(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def entry_name(key: Mapping[str, object], label: str) -> str:
    return re.sub(r"[^\w-]+", "_", label) + digest_of(key)


def file_stamp(file: Path) -> tuple[str, int, int]:
    """Changes whenever the file does, without reading it.

    The hub names a blob by its content. So its time can be in whole seconds, which are all that `tar` and images keep.
    """
    path, stat = file.resolve(), file.stat()
    is_blob = path.parent.name == "blobs" and _BLOB.fullmatch(path.name)
    return bytes(path).hex(), stat.st_size, stat.st_mtime_ns // 10**9 if is_blob else stat.st_mtime_ns


def cached(
    key: Mapping[str, object],
    build: Callable[[Path], None],
    home: str = "",
    label: str = "",
    *,
    lineage: Sequence[object] = (),
) -> Path:
    """The folder for `key`. If there is none, or it is damaged, `build` fills one, which appears whole or not at all.

    `lineage` is what stays the same when the model's files change or Despina is upgraded: the kind of graph, the
    model's folder and the precision. Of the folders that share one, pruning keeps only the last that was used.
    """
    name, failed = entry_name(key, label), f"Cannot write to {home or cache_home()}"
    try:
        folder = reachable(home or f"{cache_home()}/graphs", create=True) / name
        if hold_if_intact(folder):
            return folder
        if folder.exists():
            failed = f"{home or cache_home()} holds a damaged or outdated graph, {name}, and cannot take a new one"
        with FileLock(folder.with_suffix(".lock")):
            if not hold_if_intact(folder):
                _fill(folder, key, lineage, build)
    except OSError as error:
        remedy = "--engines names another" if home else "DESPINA_CACHE moves it"
        raise SetupError(f"{failed}: {error.strerror}; {remedy}.") from None
    return folder


def _fill(folder: Path, key: Mapping[str, object], lineage: Sequence[object], build: Callable[[Path], None]) -> None:
    if folder.exists():
        print(f"despina: The cached {folder.name} is damaged or outdated; building it again.", file=sys.stderr)
    _discard(folder)
    (partial := folder.with_suffix(".partial")).mkdir()
    try:
        if lineage:
            announce_build(str(lineage[0]).strip("-").replace("_", " "))
        build(partial)
        (partial / KEY_FILE).write_text(json.dumps(key, indent=2))
        if lineage:
            (partial / LINEAGE_FILE).write_text(json.dumps(lineage, default=_identity))
        write_checksums(partial)
        partial.rename(folder)
        hold(folder / CHECKSUMS_FILE)
    except Exception:
        if shutil.disk_usage(partial).free < _FULL_BYTES:  # Each library has its own way of not saying so.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _discard(folder: Path) -> None:
    """The caller holds its lock. It is renamed first, so that a kill leaves only an abandoned build."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(partial), ignore_errors=True)


def _identity(source: Path) -> tuple[str, int]:
    """The inode tells apart two models that are mounted in turn at one path."""
    return bytes(source.resolve()).hex(), source.stat().st_ino


def write_checksums(folder: Path) -> None:
    """All of its files are on the disk when this returns."""
    files, path = list(folder.iterdir()), folder / CHECKSUMS_FILE
    path.write_bytes(msgspec.json.encode({file.name: _checksum(file) for file in files}))
    for file in (*files, path):
        with file.open("rb") as content:
            os.fsync(content.fileno())


def hold_if_intact(folder: Path) -> bool:
    """Whether an entry's files are as they were written."""
    hold(folder / CHECKSUMS_FILE)
    try:
        return _verify(folder / CHECKSUMS_FILE)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return False


def hold(path: Path) -> None:
    """Note the use, and keep the files from being pruned while this process lives."""
    with suppress(OSError):  # A read-only cache cannot be pruned either.
        file, earlier = path.open("rb"), _held.get(path)
        _held[path] = file
        fcntl.flock(file, fcntl.LOCK_SH)
        if earlier:  # It may be of files that have since been built again.
            earlier.close()
        os.utime(path)
        path.with_name(_UNUSED_FILE).unlink(missing_ok=True)


def release(path: Path) -> None:
    if file := _held.pop(path, None):
        file.close()


def held() -> list[Path]:
    return list(_held)


def keep_held(origin: Path) -> None:
    """Keep what this process holds from ageing while `origin` exists, and from being superseded before it is used."""
    for folder in {path.parent for path in _held if path.is_relative_to(cache_home().absolute())}:
        with suppress(OSError):
            (folder / _PULLED_FILE).write_bytes(b"\0".join({*_origins(folder), bytes(origin.absolute())}))
            (folder / _UNUSED_FILE).touch()


def _origins(folder: Path) -> list[bytes]:
    """The files of the models that it was pulled for, if they are still there."""
    try:
        return list(filter(os.path.exists, (folder / _PULLED_FILE).read_bytes().split(b"\0")))
    except OSError:
        return []


def _verify(path: Path) -> bool:
    checksums = msgspec.json.decode(path.read_bytes(), type=dict[str, str])
    # Unlike the time of modification, that of the last change cannot be set back.
    stats = [(path.parent / name).stat() for name in checksums]
    stamp = msgspec.json.encode([checksums, [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]])
    verified = path.with_suffix(".verified")
    with suppress(OSError):
        since = max([time.time() - _TRUSTED_SECONDS, *(stat.st_ctime for stat in stats)])
        if since < verified.stat().st_mtime and verified.read_bytes() == stamp:
            return True
    if any(_checksum(path.parent / name) != checksum for name, checksum in checksums.items()):
        return False
    with suppress(OSError):
        verified.write_bytes(stamp)
    return True


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()


def prune() -> None:
    """Remove what no process holds, and no start is likely to want. What is locked or cannot be removed stays."""
    _prune_entries(cache_home() / "graphs")
    _prune_entries(cache_home() / "engines")


def _prune_entries(home: Path) -> None:
    folders = {home / match[1] for path in home.glob("*") if (match := _ENTRY.fullmatch(path.name))}
    lineages: set[bytes] = set()
    for folder in sorted(folders, key=_last_use, reverse=True):
        with suppress(OSError):
            _prune_entry(folder, lineages)


def _prune_entry(folder: Path, lineages: set[bytes]) -> None:
    """`lineages` has those of the entries that were used later. Raises `OSError` if a process builds or holds it."""
    is_superseded = False
    with suppress(FileNotFoundError):
        # Only a later pull replaces what waits for its first use, and not the graph of a server that still runs.
        lineage = (folder / LINEAGE_FILE).read_bytes() + b"!" * (folder / _UNUSED_FILE).exists()
        is_superseded = lineage in lineages
        lineages.add(lineage)
    if folder.exists() and not _is_ours(folder):
        return
    if is_superseded or _is_stale(folder):
        with FileLock(lock := folder.with_suffix(".lock"), timeout=0), ExitStack() as stack:
            with suppress(FileNotFoundError):
                checksums = stack.enter_context((folder / CHECKSUMS_FILE).open("r+b"))
                fcntl.flock(checksums, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_superseded or _is_stale(folder):  # A build may have ended meanwhile.
                _discard(folder)
            lock.unlink()
    _prune_entries(folder)  # An export that is in use gathers plans for other versions of TensorRT, GPUs and shapes.


def _is_ours(folder: Path) -> bool:
    """Whether its name is the digest of its key."""
    try:
        return not folder.is_symlink() and folder.name.endswith(digest_of(json.loads((folder / KEY_FILE).read_bytes())))
    except (OSError, ValueError):
        return False


def _is_stale(folder: Path) -> bool:
    return _last_use(folder) < time.time() - UNUSED_SECONDS and not _origins(folder)


def _last_use(folder: Path) -> float:
    """An entry with no checksums is never used."""
    try:
        return (folder / CHECKSUMS_FILE).stat().st_mtime
    except OSError:
        return 0
