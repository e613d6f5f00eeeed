"""Load and unload ensembles in one running Triton, and know their processes."""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import msgspec
from tritonclient.grpc import service_pb2

from despina_backends.core.sharing import resident_bytes
from despina_tools.supervisor.ensembles import role_of
from despina_tools.supervisor.folders import missing_code
from despina_tools.supervisor.repository import Repository
from despina_tools.supervisor.triton import StageProcess, Triton
from despina_wire.errors import SetupError
from despina_wire.events import Described, Event
from despina_wire.logs import log
from despina_wire.packing import REMEDY, is_shortage
from despina_wire.requests import DescribeRequest


class Loader:
    def __init__(self, triton: Triton, repository: Repository, folder: Path) -> None:
        """`folder` is the copy of `repository` that Triton reads."""
        self.triton = triton
        self._repository = repository
        self._folder = folder
        self._loaded: set[str] = set()
        self._processes: dict[str, StageProcess] = {}
        """By stage. Ensembles that share a stage share its process."""
        self._stuck: set[str] = set()
        """Stages that Triton may never let go, since a request that a dead stage left open holds them."""
        self._published: dict[str, str] = {}
        """By each further name that Triton has, the ensemble whose stages it passes."""
        self._num_changes = 0
        """Loads and unloads that Triton is busy with."""

    async def load(self, name: str, shown_as: str) -> None:
        stages = self._stages(name)
        # A stage that runs may have had its adapters changed, and Triton would restart it for that new config.
        self._repository.write(self._folder, [name, *(stage for stage in stages if stage not in self._processes)])
        for stage in stages:
            if cause := missing_code(self._folder / stage, self._repository.entries[stage]):
                raise SetupError(f"The stage '{role_of(stage)}' cannot load: {cause}.")
        message = service_pb2.RepositoryModelLoadRequest(model_name=name)
        try:
            with self._changing():
                await self.triton.client.stub.RepositoryModelLoad(message, metadata=self.triton.credentials)
        except grpc.aio.AioRpcError as error:
            await self.unload(name)  # Those of its stages that did load.
            raise SetupError(_cause(error.details() or "", shown_as)) from None
        self._loaded.add(name)
        self._processes |= (found := self.triton.stage_processes(stages))
        if dead := [stage for stage in stages if stage not in found and self._repository.entries[stage].is_python]:
            await self.unload(name, is_broken=True)
            raise SetupError(f"The stage '{dead[0]}' died while it loaded.")
        if text_ensemble := self._repository.text_ensemble(name):
            try:
                await self.load(text_ensemble, shown_as)
            except SetupError:
                await self.unload(name)
                raise
        await self.publish(name)

    async def publish(self, ensemble: str) -> None:
        """Give a loaded ensemble the name that direct callers know. Their open requests end where they began."""
        for own in filter(self._loaded.__contains__, (ensemble, self._repository.text_ensemble(ensemble))):
            for name in (name for name in self._repository.names_for(own) if self._published.get(name) != own):
                message = service_pb2.RepositoryModelLoadRequest(model_name=name)
                try:
                    self._repository.write_as(self._folder, own, name)
                    await self.triton.client.stub.RepositoryModelLoad(message, metadata=self.triton.credentials)
                    self._published[name] = own
                except (grpc.aio.AioRpcError, OSError):
                    log.warning("Triton's ensemble '%s' is now called '%s'.", name, own)

    async def close(self, ensemble: str) -> None:
        """Triton then gives it no new request. Its stages stay, for those that it has and their cancellations."""
        for own in filter(None, (self._repository.text_ensemble(ensemble), ensemble)):
            await self._unload_models(self._take_names(own))

    async def load_joined(self, ensembles: list[str]) -> str:
        """Returns the name of an ensemble of all their stages."""
        name = self._repository.join(ensembles)
        await self.load(name, name)
        return name

    async def unload(self, name: str, *, is_broken: bool = False) -> None:
        """Returns when the stages that nothing else needs have ended.

        Triton lets open requests finish first. Those of a broken ensemble never will, so its stages are ended by us.
        """
        if (text_ensemble := self._repository.text_ensemble(name)) in self._loaded:
            await self.unload(text_ensemble, is_broken=is_broken)
        if is_broken:
            self._stuck.update(self._stages(name))
        self._loaded.discard(name)
        needed = {stage for other in self._loaded for stage in self._stages(other)}
        unneeded = [stage for stage in self._stages(name) if stage not in needed]
        processes = {stage: self._processes.pop(stage) for stage in unneeded if stage in self._processes}
        await asyncio.gather(*(process.dismiss() for stage, process in processes.items() if stage in self._stuck))
        self._stuck.difference_update(unneeded)
        with self._changing():
            await self._unload_models([*self._take_names(name), *unneeded])
            while self.triton.stage_processes(unneeded):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def describe(self, ensemble: str) -> Described:
        for event in await self.ask(ensemble, DescribeRequest()):
            if isinstance(event, Described):
                return event
        raise SetupError(f"The ensemble '{ensemble}' loaded, but does not describe itself.")

    async def ask(self, name: str, request: msgspec.Struct) -> list[Event]:
        """An ensemble's or a stage's events. Triton would leave the request open if a stage died."""

        async def read() -> list[Event]:
            return [event async for batch in self.triton.client.infer(name, "", request) for event in batch]

        processes, reading = self._own(self._stages(name)), asyncio.create_task(read())
        try:
            while not reading.done() and all(process.is_alive for process in processes):
                await asyncio.wait([reading], timeout=0.25)
            if reading.done() and reading.result():
                return reading.result()
        finally:
            reading.cancel()
        raise SetupError(f"'{name}' loaded, but does not answer.")

    def processes(self) -> dict[str, StageProcess]:
        """With those that are starting or ending. Finding these means reading all of /proc."""
        return self.triton.stage_processes() if self._num_changes else self._processes

    def take_dead(self) -> dict[str, float]:
        """The stages that have died since the last call, each with the seconds that it had served."""
        dead = {stage: process for stage, process in self._processes.items() if not process.is_alive}
        for stage, process in dead.items():
            process.kill()
            del self._processes[stage]
        return {stage: time.monotonic() - process.found_at for stage, process in dead.items()}

    def resident_bytes(self, names: list[str]) -> int:
        return sum(map(resident_bytes, self.process_ids(names)))

    def process_ids(self, names: list[str]) -> list[int]:
        return [each.process.pid for each in self._own({stage for name in names for stage in self._stages(name)})]

    def _take_names(self, ensemble: str) -> list[str]:
        """Those in Triton that lead to its stages. Its own may have gone to its successor."""
        further = [name for name, own in self._published.items() if own == ensemble]
        for name in further:
            del self._published[name]
        return further if ensemble in self._published else [*further, ensemble]

    async def _unload_models(self, names: list[str]) -> None:
        for name in dict.fromkeys(names):
            with suppress(grpc.aio.AioRpcError):  # A Triton that died is noticed elsewhere.
                message = service_pb2.RepositoryModelUnloadRequest(model_name=name)
                await self.triton.client.stub.RepositoryModelUnload(message, metadata=self.triton.credentials)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._num_changes += 1
        try:
            yield
        finally:
            self._num_changes -= 1

    def _own(self, stages: Iterable[str]) -> list[StageProcess]:
        return [self._processes[stage] for stage in stages if stage in self._processes]

    def _stages(self, name: str) -> list[str]:
        return self._repository.entries[name].steps or [name]


def _cause(details: str, shown_as: str) -> str:
    """Triton wraps a stage's exception in its own words and a traceback."""
    if ours := re.search(r"SetupError: (.*)", details):
        return ours[1]
    if is_shortage(details):
        return f"There is too little shared memory to load '{shown_as}'; {REMEDY}."
    if dead := re.search(r"Stub process '(.*)_\d+_\d+' is not healthy", details):
        return f"The stage '{dead[1]}' died while it loaded; it may lack memory."
    cause = details.strip().partition("\n")[0].rpartition("UNAVAILABLE state: ")[2].rstrip(".;")
    return f"Triton cannot load '{shown_as}': {cause[:400]}; --verbose shows its log."
