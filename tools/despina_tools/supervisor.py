"""Runs beside Triton: answers frontends, loads the first models, and starts again when a process dies."""

import asyncio
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from despina_tools.loader import Loader
from despina_tools.ports import address
from despina_tools.prepare import find_kind
from despina_tools.repository import Repository, default_repository
from despina_tools.residency import Residency
from despina_tools.settings import Settings
from despina_tools.shelf import Shelf
from despina_tools.triton import run_triton
from despina_wire import tensors
from despina_wire.catalogue import Catalogue, Lease
from despina_wire.client import TritonClient
from despina_wire.errors import RequestError, SetupError, unavailable
from despina_wire.packing import Packed

_LONGEST_BACKOFF_SECONDS = 30


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._repository = Repository(settings.model_repository or default_repository())
        self._residency: Residency | None = None
        """Present while Triton serves."""
        self.started = asyncio.Event()
        """Set once the models that load at the start have answered for the first time."""

    async def run(self) -> NoReturn:
        """Serve until cancelled. Only a fault of the first start is raised."""
        await self._adapt_repository()
        self._shelf = Shelf(self._repository)
        self._first_models = [model for model in self._shelf.models.values() if model.loads_at_start]
        for model in self._first_models:
            await self._shelf.prepare(model)
        async with self._workspace() as workspace:
            backoff = 0.0
            while True:
                began = time.monotonic()
                try:
                    fault = await self._serve_once(workspace)
                except SetupError as error:
                    if not self.started.is_set():
                        raise
                    fault = str(error)
                was_steady = time.monotonic() - began > 2 * _LONGEST_BACKOFF_SECONDS
                backoff = 0.5 if was_steady else min(max(0.5, 2 * backoff), _LONGEST_BACKOFF_SECONDS)
                print(f"despina: {fault} Starting Triton again in {backoff:g} s.", file=sys.stderr)
                await asyncio.sleep(backoff)

    async def _adapt_repository(self) -> None:
        settings = self._settings
        self._repository.set_checkpoints(settings.checkpoints)
        if settings.models:
            self._repository.serve_only([(source, await find_kind(source)) for source in settings.models])
        self._repository.override(settings.parameters)
        self._repository.set_devices(settings.devices)
        if settings.lora:
            self._repository.add_adapters(settings.lora)

    @asynccontextmanager
    async def _workspace(self) -> AsyncIterator[Path]:
        # A socket in the abstract namespace has no file to leave behind, and no limit from the folder's length.
        socket_name = f"despina-{uuid.uuid4().hex}"
        self._repository.entries[tensors.CONTROL_MODEL].set("supervisor", socket_name)
        with tempfile.TemporaryDirectory(prefix="despina-") as folder:
            (Path(folder) / "models").mkdir()
            async with await asyncio.start_unix_server(self._answer, f"\0{socket_name}"):
                yield Path(folder)

    async def _serve_once(self, workspace: Path) -> str:
        """Returns the fault that ended it. Stopping all of Triton also ends the streams that a dead stage left open."""
        settings, folder = self._settings, workspace / "models"
        async with AsyncExitStack() as stack:
            client = TritonClient(address(settings.triton_host, settings.triton_port))
            stack.push_async_callback(client.close)
            triton = await stack.enter_async_context(run_triton(folder, workspace, settings))
            loader = Loader(triton, client, self._repository, folder)
            residency = Residency(loader, self._shelf, settings.memory_budget)
            stack.push_async_callback(residency.close)
            await loader.wait_until_live()
            await loader.load(tensors.CONTROL_MODEL, tensors.CONTROL_MODEL)
            for model in self._first_models:
                await (residency.load_or_report if self.started.is_set() else residency.load)(model)
            stack.callback(asyncio.create_task(residency.keep_mending()).cancel)
            if settings.memory_budget:
                stack.callback(asyncio.create_task(residency.keep_within_budget()).cancel)
            self._residency = residency
            stack.callback(setattr, self, "_residency", None)
            self.started.set()
            return f"{await loader.watch()} died."

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            asked = await reader.read()
            catalogue = Catalogue(
                list(self._shelf.models.values()), self._residency is not None, bool(self._settings.memory_budget)
            )
            try:
                if asked.strip() not in (b"", b"{}"):
                    catalogue.granted = self._grant(Packed(asked).decode(Lease))
            except RequestError as error:
                catalogue.refused = error.event
            writer.write(msgspec.json.encode(catalogue))

    def _grant(self, lease: Lease) -> str:
        if self._residency is None:
            raise unavailable("The server is loading its models.")
        return self._residency.grant(lease)
