"""The supervisor: it loads the first models, restarts Triton, and answers frontends, probes and scrapes."""

import asyncio
import copy
import os
import secrets
import socket
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from despina_backends.core.sharing import ROSTER_VARIABLE
from despina_tools.settings import Settings
from despina_tools.supervisor.blueprints import Blueprint
from despina_tools.supervisor.changes import Changes
from despina_tools.supervisor.command_line import adapt_repository
from despina_tools.supervisor.http import refusal
from despina_tools.supervisor.loader import Loader
from despina_tools.supervisor.model_store import ModelStore, find_kind
from despina_tools.supervisor.plain_models import PlainModels
from despina_tools.supervisor.processes import temporary_prefix
from despina_tools.supervisor.recovery import Backoff, Recovery, Watchdog
from despina_tools.supervisor.repository import Repository, default_repository
from despina_tools.supervisor.residency import Residency
from despina_tools.supervisor.rollout import Lineup, Place, Rollout
from despina_tools.supervisor.triton import MODELS_FOLDER, run_triton
from despina_wire import tensors
from despina_wire.catalogue import (
    LOAD_SOCKET_VARIABLE,
    METRICS_QUERY,
    POLL_SECONDS,
    Catalogue,
    Lease,
    ServedModel,
    StageLoad,
    why_not_ready,
)
from despina_wire.changes import STAGE_SECRET_VARIABLE, Change
from despina_wire.errors import RequestError, SetupError, unavailable
from despina_wire.logs import log
from despina_wire.packing import Packed

_STATUS_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_QUEUE_GAUGES = {
    "requests": ("despina_stage_requests", "Requests that a stage has taken and not finished."),
    "running": ("despina_slots_in_use", "Sequences that run; in stages other than generate, requests."),
    "waiting": ("despina_queue_length", "Sequences that wait for room; in stages other than generate, requests."),
}


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._repository = Repository(settings.model_repository or default_repository())
        self._store: ModelStore | None = None
        self._lineup = Lineup()
        self._changes: Changes | None = None
        self._hangup = asyncio.Event()
        self._num_reports: Counter[str] = Counter()
        """Of each stage's queue, which are also its heartbeat."""
        self._loader: Loader | None = None
        """Present while Triton runs."""
        self._residency: Residency | None = None
        self._rollout: Rollout | None = None
        """These two are present while Triton serves."""
        self._restarts = 0
        self._is_draining = False
        self.started = asyncio.Event()
        """Set once the models that load at the start have answered for the first time."""

    @property
    def _models(self) -> list[ServedModel]:
        return self._lineup.models

    @property
    def _all_models(self) -> Iterable[ServedModel]:
        """With those that come or go."""
        return self._store.models.values() if self._store else ()

    def read_again(self) -> None:
        """As soon as Triton serves."""
        if not self._is_draining:
            log.info("Reading the model repository again, for SIGHUP.")
            self._hangup.set()

    async def run(self) -> NoReturn:
        """Serve until cancelled. Only a fault of the first start is raised."""
        kinds = [await find_kind(source) for source in self._settings.models]
        read = copy.deepcopy(self._repository)
        adapt_repository(self._repository, self._settings, kinds)
        self._store = store = ModelStore(self._repository, self._settings.gpu_memory)
        for name, model in store.models.items():
            self._lineup.put(Place(name, model, Blueprint.of(self._repository, name)))
        self._changes = changes = Changes(self._settings, kinds, read, self._repository, self._lineup)
        for model in self._models:
            if model.loads_at_start:
                await store.prepare(model)
        async with self._workspace() as workspace:
            backoff, plain = Backoff(), PlainModels(workspace / MODELS_FOLDER, self._repository.plain_models)
            while True:
                began = time.monotonic()
                try:
                    await self._serve_once(workspace, store, plain, changes)
                except* (SetupError, OSError) as faults:
                    fault = faults.exceptions[0]
                if not (self.started.is_set() or plain.has_lost_triton):
                    raise fault
                seconds = backoff.after(time.monotonic() - began)
                log.warning("%s Starting Triton again in %g s.", fault, seconds)
                self._restarts += 1
                await asyncio.sleep(seconds)

    async def drain(self) -> None:
        """Returns when frontends have had time to hear of it, and no stage has had work for as long."""
        self._is_draining = True
        quiet_since = time.monotonic()
        while self._residency and time.monotonic() - quiet_since < 2 * POLL_SECONDS:
            if any(load.requests for model in self._all_models for load in model.loads):
                quiet_since = time.monotonic()
            await asyncio.sleep(0.1)

    async def relay_http(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._loader.triton.http.relay(request) if self._loader else refusal(503, "Triton is starting.")

    async def answer_status(self, request: web.BaseRequest) -> web.Response:
        """Probes and metrics, for a Triton that runs with no frontend beside it."""
        match request.path:
            case "/health/live":
                status, text = 200, "live\n"
            case "/health/ready":
                fault = await self._why_not_ready()
                status, text = (503, f"{fault}\n") if fault else (200, "ready\n")
            case "/metrics":
                status, text = 200, await self._metrics()
            case _:
                status, text = 404, "This port has /health/live, /health/ready and /metrics.\n"
        return web.Response(status=status, body=text.encode(), headers=_STATUS_HEADERS)

    def collect(self) -> Iterator[Metric]:
        """Makes this a Prometheus collector."""
        for field, (name, meaning) in _QUEUE_GAUGES.items():
            family = GaugeMetricFamily(name, meaning, labels=["model", "stage"])
            for model in self._models:
                known = {load.stage: getattr(load, field) for load in model.loads}
                for stage in model.cancel_at:
                    family.add_metric([model.id, stage], known.get(stage, 0))
            yield family
        loaded = GaugeMetricFamily("despina_model_loaded", "1 while a model serves.", labels=["model"])
        deaths = CounterMetricFamily("despina_model_deaths", "Times that a stage of it has died.", labels=["model"])
        memory = GaugeMetricFamily("despina_model_resident_bytes", "Its stages' memory on the host.", labels=["model"])
        for model in self._models:
            loaded.add_metric([model.id], model.state == "loaded")
            deaths.add_metric([model.id], model.deaths)
            memory.add_metric([model.id], self._loader.resident_bytes([model.ensemble]) if self._loader else 0)
        yield from (loaded, deaths, memory)
        own_bytes = self._loader.triton.resident_bytes if self._loader else 0
        yield GaugeMetricFamily("despina_triton_resident_bytes", "Triton's memory, without its stages.", own_bytes)
        yield CounterMetricFamily("despina_triton_restarts", "Times that Triton was started again.", self._restarts)
        failures = self._changes.num_failures if self._changes else 0
        yield CounterMetricFamily("despina_failed_changes", "By /admin/models or SIGHUP.", failures)

    async def _metrics(self) -> str:
        tritons_own = await self._loader.triton.http.metrics() if self._loader else ""
        return generate_latest(self).decode() + tritons_own

    async def _why_not_ready(self) -> str:
        if fault := why_not_ready(self._catalogue()):
            return fault
        return "" if self._loader and await self._loader.triton.client.is_live() else "Triton does not answer."

    def _catalogue(self) -> Catalogue:
        may_unload = bool(self._settings.memory_budget or (self._store and self._store.shares_gpus))
        has_started, retiring = self._residency is not None, self._lineup.retiring
        return Catalogue(self._models, has_started, may_unload, is_draining=self._is_draining, retiring=retiring)

    @asynccontextmanager
    async def _workspace(self) -> AsyncIterator[Path]:
        # A socket in the abstract namespace has no file to leave behind, and no limit from the folder's length.
        socket_name = f"despina-{uuid.uuid4().hex}"
        self._repository.entries[tensors.CONTROL_MODEL].set("supervisor", socket_name)
        os.environ[LOAD_SOCKET_VARIABLE] = load_name = f"{socket_name}-load"
        os.environ[STAGE_SECRET_VARIABLE] = secrets.token_hex(16)
        temporary = Path(tempfile.gettempdir())
        with temporary_prefix(temporary) as prefix, self._receiving_queue_reports(load_name):
            (folder := temporary / f"{prefix}work").mkdir(0o700)
            (folder / MODELS_FOLDER).mkdir()
            os.environ[ROSTER_VARIABLE] = str(folder / "roster.json")
            async with await asyncio.start_unix_server(self._answer, f"\0{socket_name}"):
                yield folder

    async def _serve_once(self, workspace: Path, store: ModelStore, plain: PlainModels, changes: Changes) -> None:
        """Run one Triton. The fault that ends it is raised, alone or in a group."""
        plain.has_lost_triton = False
        async with run_triton(workspace, self._settings) as triton:
            await triton.wait_until_live()
            self._loader = loader = Loader(triton, self._repository, workspace / MODELS_FOLDER)
            residency = Residency(loader, store, self._settings.memory_budget)
            rollout = Rollout(self._lineup, self._repository, store, loader, residency)
            watchdog = Watchdog(loader.processes, self._num_reports)
            try:
                async with asyncio.TaskGroup() as tasks:
                    # These come first, since Triton or a stage may hang while models load.
                    tasks.create_task(triton.probe_liveness())
                    tasks.create_task(watchdog.run())
                    await loader.load(tensors.CONTROL_MODEL, tensors.CONTROL_MODEL)
                    for model in self._models:
                        if model.loads_at_start:
                            await (residency.load_or_report if self.started.is_set() else residency.load)(model)
                    loading = tasks.create_task(plain.start(triton))
                    if not self.started.is_set():
                        await loading
                        if plain.has_lost_triton:
                            raise SetupError("Triton died.")
                    tasks.create_task(plain.watch(triton, tasks))
                    tasks.create_task(residency.retry_failed_models())
                    tasks.create_task(residency.keep_within_budget())
                    tasks.create_task(residency.grow_kv_caches())
                    tasks.create_task(changes.follow(self._hangup, rollout, partial(plain.update, triton)))
                    self._residency, self._rollout, triton.shows_log = residency, rollout, True
                    self.started.set()
                    await Recovery(loader, residency, store.models.values(), watchdog).watch(tasks)
            finally:
                self._loader = self._residency = self._rollout = None
                plain.stop(triton)
                await rollout.close()
                await residency.close()

    @contextmanager
    def _receiving_queue_reports(self, socket_name: str) -> Iterator[None]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
            listener.setblocking(False)
            listener.bind(f"\0{socket_name}")
            asyncio.get_running_loop().add_reader(listener, self._read_queue_report, listener)
            try:
                yield
            finally:
                asyncio.get_running_loop().remove_reader(listener)

    def _read_queue_report(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError, msgspec.DecodeError):
            load = msgspec.json.decode(listener.recv(4096), type=StageLoad)
            self._num_reports[load.stage] += 1
            for model in self._all_models:
                if load.stage in model.cancel_at and model.state == "loaded":
                    model.loads = [*(other for other in model.loads if other.stage != load.stage), load]

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A frontend's message, which the `control` model relays."""
        with closing(writer), suppress(ConnectionError):
            message = (await reader.read()).strip()
            catalogue = self._catalogue()
            try:
                if message == METRICS_QUERY:
                    catalogue.metrics = await self._metrics()
                elif message not in (b"", b"{}") and "admin_key" in Packed(message).decode(dict):
                    catalogue.changed = self._change(Packed(message).decode(Change))
                elif message not in (b"", b"{}"):
                    catalogue.granted = self._grant(Packed(message).decode(Lease))
            except RequestError as error:
                catalogue.refused = error.event
            writer.write(msgspec.json.encode(catalogue))

    def _change(self, change: Change) -> str:
        assert self._changes is not None
        return self._changes.ask(change, None if self._is_draining else self._rollout)

    def _grant(self, lease: Lease) -> str:
        if self._residency is None:
            raise unavailable("The server is loading its models.")
        return self._residency.grant(lease)
