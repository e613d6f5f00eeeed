"""The models that may be loaded: each is downloaded and built once, which shows the memory that it takes.

Checkpoints are recognised, downloaded and built outside Triton, where the operator sees the progress. For that this
module runs as a child process, so that Ctrl-C ends the work at once and its imports do not stay in memory.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from despina_backends import registry
from despina_backends.core.disk_cache import cache_home, held, hold, prune, release
from despina_backends.core.kind import KVPool, Prepared
from despina_backends.core.progress import building_for
from despina_backends.llm.kind import GENERATE
from despina_backends.runtime import cuda_context
from despina_tools.supervisor.gpu_plan import Tenant
from despina_tools.supervisor.processes import child, lines_of
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError
from despina_wire.logs import is_json, relay

if TYPE_CHECKING:  # The child process should not wait for Triton's client to import.
    from despina_tools.supervisor.folders import Entry
    from despina_tools.supervisor.repository import Repository

_RENEWAL_SECONDS = 3600
_STAGE_BYTES = 100 << 20
"""About what a stage's process holds beside its weights."""


class ModelStore:
    def __init__(self, repository: "Repository", gpu_memory: int | None = None) -> None:
        """`gpu_memory` is the most that all models may take of each GPU."""
        self._gpu_memory = gpu_memory
        self._repository = repository
        self.models = {model.ensemble: model for model in repository.served_models()}
        """With every model that has been served or tried, so that a name never loses its meaning."""
        self.retired: set[str] = set()
        """Those that were replaced or removed, or whose change failed. None of them loads again."""
        self._cached: dict[str, set[str]] = {}
        """What each holds in the graph cache, until it is released."""
        self._prepared: dict[str, Prepared] = {}
        self.uncompiled: dict[str, Callable[[], Awaitable[object]]] = {}
        """For a model whose engines have yet to be compiled on its GPU, what does that."""

    def add(self, ensemble: str) -> ServedModel:
        return self.models.setdefault(ensemble, self._repository.served_model(ensemble))

    async def prepare(self, model: ServedModel, *, is_gpu_in_use: bool = False) -> int:
        """Returns about how many bytes it takes to load. Afterwards its stages need no network to do so."""
        if model.ensemble not in self._prepared:
            source, own, parameters = self._recipe(model)
            self._prepared[model.ensemble] = prepared = await self._prepare(
                model.ensemble, source, model.jobs, parameters, is_gpu_in_use
            )
            if prepared.needs_compiling:
                self.uncompiled[model.ensemble] = partial(self._prepare, model.ensemble, source, model.jobs, parameters)
            for stage in own:
                stage.set("checkpoint", prepared.checkpoint)
                if prepared.context_length and stage.has_option("context_length"):
                    stage.set("context_length", str(prepared.context_length))
        return self.load_bytes(model.ensemble)

    async def pull(self, model: ServedModel) -> None:
        """Prepare it for a later server, with all that its requests would fetch."""
        source, _, parameters = self._recipe(model)
        await _in_child(source, model.jobs, parameters, False, True)

    def _recipe(self, model: ServedModel) -> tuple[str, list["Entry"], dict[str, str]]:
        """Its checkpoint, the stages that read that, and their parameters."""
        source = self._repository.checkpoint_of(model.ensemble)
        own = [stage for stage in self._repository.stages_of(model.ensemble) if stage.get("checkpoint") == source]
        parameters = {
            f"{stage.role}.{key}" if stage.spec else key: stage.get(key)
            for stage in own
            for key in stage.config.parameters
        }
        return source, own, parameters

    def release(self, ensemble: str) -> None:
        """Let the graph cache prune what only this retired model used."""
        for name in self._cached.pop(ensemble, set()).difference(*self._cached.values()):
            release(cache_home() / name)

    async def _prepare(self, ensemble: str, *arguments: Any) -> Prepared:
        prepared = await prepare(*arguments)
        self._cached.setdefault(ensemble, set()).update(prepared.cached)
        return prepared

    def load_bytes(self, ensemble: str) -> int:
        return self._prepared[ensemble].weight_bytes + _STAGE_BYTES * len(self._repository.stages_of(ensemble))

    def work_bytes(self, ensemble: str) -> int:
        """What a loaded model takes of the host's memory only while it works."""
        return 0 if self._prepared[ensemble].gpu_bytes.keys() - {"cpu"} else self._kind(ensemble).work_bytes

    @property
    def shares_gpus(self) -> bool:
        """Whether a model may have to leave a GPU."""
        return len(present := self._present()) > 1 and any(map(self.gpus, present))

    def gpus(self, ensemble: str) -> dict[str, int]:
        """What a prepared model takes of each. With a stated size, the CPU counts as one where it runs a GPU's path."""
        sizes = self._prepared.get(ensemble, Prepared()).gpu_bytes
        return {device: size for device, size in sizes.items() if device != "cpu" or self._gpu_memory}

    def sharers(self, device: str) -> list[str]:
        """The models that use it or, until they are prepared, that may."""

        def devices(name: str) -> Iterable[str]:
            return self.gpus(name) if name in self._prepared else map(_device_of, self._repository.stages_of(name))

        return [name for name in self._present() if device in devices(name)]

    def tenant(self, ensemble: str, device: str) -> Tenant:
        kind, pool = self._kind(ensemble), self.kv_pool(ensemble)
        size = self.gpus(ensemble).get(device, kind.gpu_estimate_bytes) + kind.work_bytes
        return Tenant(ensemble, size, pool if pool.device == device else KVPool())

    def kv_pool(self, ensemble: str) -> KVPool:
        return self._prepared.get(ensemble, Prepared()).kv_pool or KVPool()

    def size_kv_cache(self, ensemble: str, size: int) -> None:
        for stage in self._repository.stages_of(ensemble):
            if stage.spec is GENERATE:
                stage.set("kv_cache_mb", str(size >> 20))

    async def free_bytes(self, device: str) -> int:
        """At most the stated size."""
        stated = self._gpu_memory or sys.maxsize
        return stated if device == "cpu" else min(stated, await free_gpu_bytes(device))

    def _present(self) -> list[str]:
        return [name for name, model in self.models.items() if name not in self.retired or model.state == "loaded"]

    def _kind(self, ensemble: str) -> registry.Kind:
        return self._repository.entries[ensemble].kind


def _device_of(stage: "Entry") -> str:
    """If there is a GPU."""
    if not stage.has_option("device"):
        return ""
    return "cuda:0" if (named := stage.get("device")) in ("", "auto", "cuda") else named


async def free_gpu_bytes(device: str) -> int:
    """A child asks, since that takes a CUDA context, which would stay."""
    return int(await _last_line(cuda_context.__name__, device.partition(":")[2], f"Measuring {device}"))


async def find_kind(source: str) -> registry.Kind:
    return registry.KINDS_BY_NAME[await _in_child(source)]


async def prepare(source: str, jobs: list[str], parameters: dict[str, str], defers: bool = False) -> Prepared:
    prepared = msgspec.json.decode(await _in_child(source, jobs, parameters, defers), type=Prepared)
    for name in prepared.cached:
        hold(cache_home() / name)
    _renew_cache_locks(prepared.cached)
    return prepared


def _renew_cache_locks(names: list[str]) -> None:
    """A model that is unloaded may load again. Renewing the hold makes the end of a long run its graphs' last use."""
    if kept := [name for name in names if cache_home() / name in held()]:
        for name in kept:
            hold(cache_home() / name)
        asyncio.get_running_loop().call_later(_RENEWAL_SECONDS, _renew_cache_locks, kept)


async def _in_child(source: str, *arguments: object) -> str:
    """A source alone is only recognised."""
    return await _last_line(__name__, json.dumps([source, *arguments]), f"Preparing '{source}'")


async def _last_line(module: str, argument: str, work: str) -> str:
    """Of a child process. It is its answer or its error."""
    command = [sys.executable, "-P", "-m", module, argument]
    pipe = asyncio.subprocess.PIPE
    draws_progress = sys.stderr.isatty() and not is_json()  # A terminal that was closed is no longer one.
    async with child(*command, stdout=pipe, stderr=None if draws_progress else pipe) as process:
        assert process.stdout is not None
        output, _, _ = await asyncio.gather(process.stdout.read(), _relay(process.stderr), process.wait())
    answer = output.decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        raise SetupError(answer or f"{work} ended with status {process.returncode}.")
    return answer


async def _relay(stream: asyncio.StreamReader | None) -> None:
    if stream:
        async for line in lines_of(stream):
            relay(line, "prepare")


def _prepare_here(source: str, jobs: list[str], parameters: dict[str, str], defers: bool, pulls: bool = False) -> str:
    from despina_backends.runtime.graph import deferred_compiling  # The supervisor has no use for ONNX Runtime.

    try:
        with building_for(source), deferred_compiling() if defers else nullcontext(list[str]()) as deferred:
            prepared = (registry.pull if pulls else registry.prepare)(source, jobs, parameters)
        prepared.needs_compiling = bool(deferred)
    finally:
        prune()  # Also after a failure, which may be for lack of room.
    home = cache_home().absolute()
    prepared.cached = [str(path.relative_to(home)) for path in held() if path.is_relative_to(home)]
    return json.dumps(msgspec.to_builtins(prepared))


def _main(source: str, *arguments: Any) -> None:
    try:
        print(_prepare_here(source, *arguments) if arguments else registry.kind_of(source, reads_weights=False).name)
    except (SetupError, OSError) as error:
        print(" ".join(str(error).splitlines()))
        sys.exit(1)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
