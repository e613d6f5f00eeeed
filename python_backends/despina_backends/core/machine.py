"""What the host gives this process: its cores and memory, within a container's limits, and usable paths."""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_NO_LIMIT = 1 << 60


class _MemoryFiles(NamedTuple):
    """Where a version of cgroups keeps a group's figures."""

    root: str
    limit: str
    usage: str
    cached: tuple[str, str]
    """Keys of memory.stat."""


_MEMORY_FILES = {
    "": _MemoryFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _MemoryFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}
"""By the controller's name in /proc/self/cgroup."""


def usable_cores() -> int:
    """Physical cores: a second thread on a core slows a matrix product down."""
    limits = [len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or math.inf]
    if len(quota := _numbers(_CGROUP / "cpu.max")) == 2:
        limits.append(quota[0] // quota[1])
    return max(1, int(min(limits)))


def usable_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _, _ in _memory_limits())])


def free_memory() -> int:
    """What could be had now, if the kernel dropped its cached files."""
    free = [psutil.virtual_memory().available]
    for limit, folder, files in _memory_limits():
        words = _words(folder / "memory.stat")
        cached = sum(int(count) for name, count in zip(words[::2], words[1::2], strict=True) if name in files.cached)
        free.append(limit - sum(_numbers(folder / files.usage)) + cached)
    return min(free)


def _memory_limits() -> Iterator[tuple[int, Path, _MemoryFiles]]:
    """Of this process's cgroup, and of those above it: a container's, or a service's."""
    for line in _words(_OWN_CGROUPS, "\n"):
        _, controller, name = line.split(":", 2)
        if files := _MEMORY_FILES.get(controller):
            own = Path(name.lstrip("/"))
            for folder in (_CGROUP / files.root / each for each in (own, *own.parents)):
                yield from ((limit, folder, files) for limit in _numbers(folder / files.limit) if limit < _NO_LIMIT)


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _words(path) if word.isdigit()]


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in os.fsdecode(path.read_bytes()).split(separator) if word]
    except OSError:
        return []


def interpreter() -> str:
    """The Python to start a child with. In the stub, `sys.executable` may be empty."""
    return sys.executable or shutil.which("python3") or "python3"


def reachable(folder: str, *, create: bool = False) -> Path:
    """The folder, under a name that this process can pass to any library.

    Triton's stub starts Python with ASCII for file names, whatever the locale. There, a folder with another name
    is held open, and named by its descriptor.
    """
    folder = os.path.expanduser(folder)  # noqa: PTH111
    name = folder.encode(errors="surrogateescape")
    if create:
        os.makedirs(name, exist_ok=True)  # noqa: PTH103
    if folder.isascii() or sys.getfilesystemencoding() != "ascii" or not os.path.isdir(name):  # noqa: PTH112
        return Path(folder).absolute()
    return Path(f"/proc/{os.getpid()}/fd/{os.open(name, os.O_PATH)}")
