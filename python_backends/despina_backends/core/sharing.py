"""How the stages of one server share the host's cores and memory.

The supervisor writes a roster of their processes. Each stage looks at what the others use, and makes do with the rest.
"""

import fcntl
import math
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from despina_backends.core.machine import free_memory, usable_cores, usable_memory

ROSTER_VARIABLE = "DESPINA_ROSTER"

_CORE_SECONDS = 0.05
"""How long a share of the cores holds."""
_BUSY_CORES = 0.3
"""A stage that uses less than this is taken to be idle."""
_FLOCK = struct.Struct("hhqqi4x")
"""Linux's `struct flock`."""


class Roster(msgspec.Struct):
    process_ids: list[int] = []
    memory_budget: int | None = None
    loading_bytes: int = 0
    """What a model that is about to load will take."""
    work_bytes: int = 0
    """What the loaded ones take only while they work."""

    @classmethod
    def read(cls) -> "Roster":
        """With no supervisor, it is empty."""
        with suppress(KeyError, FileNotFoundError):
            return msgspec.json.decode(Path(os.environ[ROSTER_VARIABLE]).read_bytes(), type=cls)
        return cls()

    def write(self) -> None:
        path = Path(os.environ[ROSTER_VARIABLE])
        path.with_suffix(".new").write_bytes(msgspec.json.encode(self))
        path.with_suffix(".new").replace(path)


class SpareMemory(NamedTuple):
    """How many more bytes a stage may take, or must give back if negative."""

    safe: int
    """Before the machine runs out."""
    for_work: int
    """Also within the budget of all models."""
    for_caches: int
    """This is less, so that every model drops what it only caches before any must stop work."""
    ample: int
    """This also leaves the machine room for sudden needs, which come faster than caches can shrink."""


def resident_bytes(process_id: int) -> int:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process_id).memory_info().rss
    return 0


def spare_memory() -> SpareMemory:
    roster, total, free = Roster.read(), usable_memory(), free_memory()
    for_caches = for_work = safe = free - _margin(total)
    if budget := roster.memory_budget:
        left = budget - sum(map(resident_bytes, {*roster.process_ids, os.getpid()}))
        for_work, for_caches = min(safe, left), min(safe, left - budget // 16)
    wanted = roster.loading_bytes + sum(_wanted_by(each) for each in roster.process_ids if each != os.getpid())
    return SpareMemory(safe, for_work, for_caches - wanted, safe - 2 * _margin(total) - roster.work_bytes)


def want_memory(size: int) -> None:
    """Have the other stages' caches leave this many bytes spare, until the next call."""
    if ROSTER_VARIABLE in os.environ and size != _wanted_by(os.getpid()):
        _wish_of(os.getpid()).write_text(str(size))


def _wanted_by(process_id: int) -> int:
    with suppress(FileNotFoundError, ValueError):  # It is empty while it is written.
        return int(_wish_of(process_id).read_text())
    return 0


def _wish_of(process_id: int) -> Path:
    return Path(os.environ[ROSTER_VARIABLE]).with_name(f"wanted-{process_id}")


def most_memory() -> int:
    """What a stage could have if no other held any."""
    total = usable_memory()
    return min(total - _margin(total), Roster.read().memory_budget or total)


def _margin(total: int) -> int:
    """For the system, and for what a step takes between two looks at the memory."""
    return max(total // 32, 128 << 20)


class LiveWork:
    """Whether stages that compute on the CPU have live requests. Each says so by a lock, which dies with it."""

    def __init__(self) -> None:
        self._file = os.open(Path(os.environ[ROSTER_VARIABLE]).with_name("live"), os.O_RDWR | os.O_CREAT, 0o600)

    def declare(self, has_any: bool) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_SH if has_any else fcntl.LOCK_UN)

    def is_elsewhere(self) -> bool:
        """It only asks, so it can never hold up `declare`."""
        answer = fcntl.fcntl(self._file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


class CoreShare:
    """How many threads this stage should use, going by the processor time that the others have just taken."""

    def __init__(self) -> None:
        self._cores = self._share = usable_cores()
        self._looked_at = 0.0
        self._cpu_seconds: dict[int, float] = {}

    def now(self) -> int:
        if (elapsed := time.monotonic() - self._looked_at) >= _CORE_SECONDS:
            self._looked_at = time.monotonic()
            with suppress(OSError):  # With no file descriptor to spare, say, the last share stands.
                self._share = share_of(self._cores, self._busy_loads(elapsed))
        return self._share

    def _busy_loads(self, elapsed: float) -> list[float]:
        earlier = self._cpu_seconds
        self._cpu_seconds = {each: _cpu_seconds(each) for each in Roster.read().process_ids if each != os.getpid()}
        loads = {each: (seconds - earlier.get(each, seconds)) / elapsed for each, seconds in self._cpu_seconds.items()}
        # The stage before this one has worked too, but has stopped now that it has handed its request on.
        return [load for each, load in loads.items() if load >= _BUSY_CORES and _is_running(each)]


def share_of(cores: int, busy: list[float]) -> int:
    """What others leave of the cores, but at least an equal part. `busy` has the cores that each keeps busy."""
    return max(1, cores // (1 + len(busy)), cores - math.ceil(sum(busy)))


def _is_running(process_id: int) -> bool:
    """Whether any of its threads is."""
    with suppress(OSError):
        states = (path.read_bytes().rpartition(b") ")[2] for path in Path(f"/proc/{process_id}/task").glob("*/stat"))
        return any(state.startswith(b"R") for state in states)
    return False


def _cpu_seconds(process_id: int) -> float:
    with suppress(psutil.NoSuchProcess):
        times = psutil.Process(process_id).cpu_times()
        return times.user + times.system
    return 0.0
