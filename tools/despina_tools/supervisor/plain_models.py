"""Serve a repository's plain Triton models, which know nothing of Despina, on Triton's own ports.

Triton reads their folders as they are, through links. None of their faults is a fault of the server's.
"""

import asyncio
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import grpc
from tritonclient.grpc import service_pb2

from despina_tools.supervisor.folders import PlainModel
from despina_tools.supervisor.recovery import Backoff
from despina_tools.supervisor.triton import StageProcess, Triton
from despina_wire.logs import log

_PATIENCE_SECONDS = 30
"""A load that takes longer goes on in the background, so that one that hangs holds up nothing."""
_WATCH_SECONDS = 0.25
_REAPING_SECONDS = 1
_MISSING_BACKEND = re.compile(r"backend library for backend '([^']+)'")


class PlainModels:
    """Outlives each Triton, so that a model that brought one down is not given to the next."""

    def __init__(self, folder: Path, models: dict[str, PlainModel]) -> None:
        """`folder` is the one that Triton reads."""
        self._folder = folder
        self.wanted = models
        self.failures: dict[str, str] = {}
        self._loaded: dict[str, PlainModel] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._processes: dict[str, list[StageProcess]] = {}
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)
        self._fatal: set[str] = set()
        self.has_lost_triton = False
        """Whether the last Triton died while one of these loaded."""

    async def start(self, triton: Triton) -> None:
        self._loaded, self._processes = {}, {}
        await self._load_all(triton, [name for name in self.wanted if name not in self._fatal])

    async def update(self, triton: Triton, models: dict[str, PlainModel]) -> list[str]:
        """Returns those that failed or still load. Triton keeps a model serving until its new version has loaded."""
        removed, self.wanted = self.wanted.keys() - models.keys(), models
        self._fatal.clear()
        await self._load_all(triton, [name for name, model in models.items() if self._loaded.get(name) != model])
        for name in removed:
            self.failures.pop(name, None)
            self._loaded.pop(name, None)
            if (link := self._folder / name).is_symlink():
                await self._unload(triton, name)
                link.unlink()
                log.info("Removed the Triton model '%s'.", name)
        return list(self.failures.keys() | self._loading.keys())

    async def watch(self, triton: Triton, restarts: asyncio.TaskGroup) -> NoReturn:
        """Triton does not start a Python model's process again. Other backends' models live in its own."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for name, processes in list(self._processes.items()):
                # Triton reaps a process that it has ended itself, such as an old version's, and never one that died.
                if not triton.has_exited and (dead := [each for each in processes if each.is_zombie]):
                    await asyncio.sleep(_REAPING_SECONDS)
                    if any(each.is_zombie for each in dead) and self._processes.get(name) is processes:
                        restarts.create_task(self._restart(triton, name, self._processes.pop(name)))

    def stop(self, triton: Triton) -> None:
        """Call this before Triton is killed."""
        for name, task in self._loading.items():
            task.cancel()
            if triton.has_exited:
                self._blame(name)
        self._loading = {}

    async def _load_all(self, triton: Triton, names: list[str]) -> None:
        """One at a time, which shows who kills Triton. An ensemble loads its steps, and so goes before them."""
        self._link()
        for name in sorted(names, key=lambda name: not self.wanted[name].steps):
            if triton.has_exited or self.has_lost_triton or self.wanted.get(name) in (None, self._loaded.get(name)):
                continue
            faults = {each: self.wanted[each].fault for each in self._with_steps(name)}
            steps = (f"its step '{each}' cannot load" for each in faults if faults[each])
            if fault := faults[name] or next(steps, ""):
                self._fail(name, fault)
                continue
            task = self._loading.get(name) or asyncio.create_task(self._load(triton, name))
            self._loading[name] = task
            if not (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
                log.warning("The Triton model '%s' is still loading, and the rest goes on without it.", name)

    def _link(self) -> None:
        for name, model in self.wanted.items():
            if not model.fault:
                with suppress(OSError):  # It is there already, or else its load fails.
                    (self._folder / name).symlink_to(model.folder)

    async def _load(self, triton: Triton, name: str) -> None:
        loading = {each: self.wanted[each] for each in self._with_steps(name)}
        try:
            message = service_pb2.RepositoryModelLoadRequest(model_name=name)
            await triton.client.stub.RepositoryModelLoad(message, metadata=triton.credentials)
        except grpc.aio.AioRpcError as error:
            await asyncio.sleep(_REAPING_SECONDS * (error.code() == grpc.StatusCode.UNAVAILABLE))
            if triton.has_exited:
                self._blame(name)
            else:
                self._fail(name, _cause(error.details() or ""))
        else:
            for each in loading:
                self.failures.pop(each, None)
                if self._loaded.get(each) != loading[each]:
                    log.info("The Triton model '%s' is served on Triton's ports.", each)
            self._loaded |= loading
        finally:
            self._loading.pop(name, None)
        self._note_processes(triton, list(loading))

    def _with_steps(self, name: str) -> list[str]:
        found = [name] if name in self.wanted else []
        for each in found:
            found += [step for step in self.wanted[each].steps if step in self.wanted and step not in found]
        return found

    def _note_processes(self, triton: Triton, names: list[str]) -> None:
        running = triton.model_processes()
        self._processes |= {name: running.get(name, []) for name in names if name in self._loaded}

    async def _restart(self, triton: Triton, name: str, processes: list[StageProcess]) -> None:
        lifetime = time.monotonic() - processes[0].found_at
        for each in processes:
            each.kill()
        await self._unload(triton, name)
        seconds = self._backoffs[name].after(lifetime)
        log.warning("The Triton model '%s' died. Loading it again in %g s.", name, seconds)
        await asyncio.sleep(seconds)
        await self._load_all(triton, [each for each in self.wanted if name in self._with_steps(each)])

    async def _unload(self, triton: Triton, name: str) -> None:
        """Triton lets open requests finish, and unloads the ensembles that have it as a step."""
        self._processes.pop(name, None)
        self._loaded = {each: model for each, model in self._loaded.items() if name not in (each, *model.steps)}
        with suppress(grpc.aio.AioRpcError):  # A Triton that died is noticed elsewhere.
            message = service_pb2.RepositoryModelUnloadRequest(model_name=name)
            await triton.client.stub.RepositoryModelUnload(message, metadata=triton.credentials)

    def _blame(self, name: str) -> None:
        self._fatal.update(each for each in self.wanted if name in self._with_steps(each))
        self.has_lost_triton = True
        self._loaded.pop(name, None)
        self._fail(name, "Triton died while it loaded, so it is left out until the next SIGHUP")

    def _fail(self, name: str, cause: str) -> None:
        outcome = "stays as it was" if name in self._loaded else "is not served"
        self.failures[name] = f"The Triton model '{name}' {outcome}: {cause}."
        log.warning("%s", self.failures[name])


def _cause(details: str) -> str:
    if missing := _MISSING_BACKEND.search(details):
        backend = missing[1]
        return (
            f"this Triton has no '{backend}' backend; run Despina in its Triton image, which has NVIDIA's backends, "
            f"or put libtriton_{backend}.so in the model's folder"
        )
    return details.strip().partition("\n")[0].rpartition("UNAVAILABLE state: ")[2].rstrip(".; ")[:400]
