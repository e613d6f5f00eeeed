"""Restart a model whose stage has died or hangs, while the other models go on. Triton notices neither."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import psutil

from despina_tools.supervisor.loader import Loader
from despina_tools.supervisor.residency import Residency
from despina_tools.supervisor.triton import StageProcess
from despina_wire import tensors
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError
from despina_wire.logs import log

_CHECK_SECONDS = 2.0
_STOPPED_SECONDS = 40
_STOPPED_CONTROL_SECONDS = 6
"""Frontends give up their calls after 15 s without it."""
_SILENT_SECONDS = 90
_IDLE_CPU_SECONDS = 0.01 * _SILENT_SECONDS
"""Threads that only wait for a lock wake now and then, and use less than this."""

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.5, 30.0
_STEADY_SECONDS = 60.0

_WATCH_SECONDS = 0.25
_DEATHS_PER_TRITON = 32
"""Triton never frees what a dead stage's open requests hold, which is about 70 threads for a model."""


class Backoff:
    """How long to wait before a restart."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def after(self, lifetime: float) -> float:
        """It doubles with each death, until something has served for a minute."""
        doubled = min(max(_SHORTEST_SECONDS, 2 * self._seconds), _LONGEST_SECONDS)
        self._seconds = _SHORTEST_SECONDS if lifetime >= _STEADY_SECONDS else doubled
        return self._seconds


@dataclass
class _Heartbeat:
    num_reports: int
    cpu_seconds: float
    """When its silence began."""
    silent_seconds: float = 0
    stopped_seconds: float = 0
    has_reported: bool = False
    """A stage is silent while it loads, and one of the operator's own may always be."""


class Watchdog:
    """A slow step reports from another thread or, if it holds the GIL, uses the CPU. A hung one does neither."""

    def __init__(self, processes: Callable[[], Mapping[str, StageProcess]], num_reports: Mapping[str, int]) -> None:
        self._processes = processes
        self._num_reports = num_reports
        self._heartbeats: dict[psutil.Process, _Heartbeat] = {}
        self.killed: set[str] = set()
        """The stages whose latest process hung."""

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self.check(_CHECK_SECONDS)

    def check(self, seconds: float) -> None:
        """Time is counted in checks, so a pause of this process or of the whole machine is held against no stage."""
        earlier, self._heartbeats = self._heartbeats, {}
        for stage, each in self._processes().items():
            if each.process not in earlier:
                self.killed.discard(stage)
            with suppress(psutil.NoSuchProcess):
                record = self._heartbeats[each.process] = self._update(stage, each.process, earlier, seconds)
                if symptom := self._symptom(stage, record):
                    log.warning("The stage '%s' %s, and is taken to hang.", stage, symptom)
                    self.killed.add(stage)
                    each.kill()

    def _update(
        self, stage: str, process: psutil.Process, earlier: dict[psutil.Process, _Heartbeat], seconds: float
    ) -> _Heartbeat:
        num_reports, cpu_seconds = self._num_reports.get(stage, 0), sum(process.cpu_times()[:2])
        record = earlier.get(process, _Heartbeat(num_reports, cpu_seconds))
        has_reported = num_reports > record.num_reports
        if has_reported or cpu_seconds - record.cpu_seconds > _IDLE_CPU_SECONDS:
            return _Heartbeat(num_reports, cpu_seconds, has_reported=has_reported or record.has_reported)
        is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        record.stopped_seconds = record.stopped_seconds + seconds if is_stopped else 0
        record.silent_seconds += seconds
        return record

    def _symptom(self, stage: str, record: _Heartbeat) -> str:
        if record.stopped_seconds >= (_STOPPED_CONTROL_SECONDS if stage == tensors.CONTROL_MODEL else _STOPPED_SECONDS):
            return f"has been stopped for {record.stopped_seconds:g} s"
        if record.has_reported and record.silent_seconds >= _SILENT_SECONDS:
            return f"has neither reported nor computed for {record.silent_seconds:g} s"
        return ""


class Recovery:
    """Lives as long as one Triton process."""

    def __init__(self, loader: Loader, residency: Residency, models: Iterable[ServedModel], watchdog: Watchdog) -> None:
        """`models` is a view, which follows the changes."""
        self._watchdog = watchdog
        self._loader = loader
        self._residency = residency
        self._models = models
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)

    async def watch(self, restarts: asyncio.TaskGroup) -> NoReturn:
        """Raises a fault that calls for a new Triton."""
        deaths = 0
        while not self._loader.triton.has_exited:
            for stage, lifetime in self._loader.take_dead().items():
                deaths += 1
                cause = f"Its stage '{stage}' {'hung' if stage in self._watchdog.killed else 'died'}"
                if stage == tensors.CONTROL_MODEL:
                    restarts.create_task(self._restart_control(cause, lifetime))
                for model in self._models:
                    if stage in model.cancel_at and model.state == "loaded":
                        self._residency.mark_dead(model, cause)
                        restarts.create_task(self._restart(model, lifetime))
            is_idle = not any(load.requests for model in self._models for load in model.loads)
            if deaths >= _DEATHS_PER_TRITON * (1 if is_idle else 2):
                raise SetupError(f"Triton holds the remains of {deaths} stages.")
            await asyncio.sleep(_WATCH_SECONDS)
        raise SetupError("Triton died.")

    async def _restart(self, model: ServedModel, lifetime: float) -> None:
        await self._residency.discard(model)
        while model.state in ("restarting", "failed"):
            await self._wait(model.id, model.failure, lifetime)
            await self._residency.reload(model)
            lifetime = 0

    async def _restart_control(self, cause: str, lifetime: float) -> None:
        name = tensors.CONTROL_MODEL
        while True:
            await self._loader.unload(name, is_broken=True)
            await self._wait(name, cause, lifetime)
            try:
                return await self._loader.load(name, name)
            except (SetupError, OSError) as error:
                cause, lifetime = str(error), 0

    async def _wait(self, name: str, cause: str, lifetime: float) -> None:
        seconds = self._backoffs[name].after(lifetime)
        log.warning("'%s' is down: %s. Loading it again in %g s.", name, cause.rstrip("."), seconds)
        await asyncio.sleep(seconds)
