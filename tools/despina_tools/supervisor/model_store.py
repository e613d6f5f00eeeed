"""The models that may be loaded: each is downloaded and built once, and told its share of a GPU before it loads.

Checkpoints are recognised, downloaded and built outside Triton, where the operator sees the progress. For that this
module runs as a child process, so that Ctrl-C ends the work at once and its imports do not stay in memory.
"""

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Any

import msgspec

from despina_backends import registry
from despina_backends.core.disk_cache import cache_home, held, hold, prune
from despina_backends.core.kind import Prepared
from despina_tools.supervisor.processes import child, lines_of
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError
from despina_wire.logs import is_json, relay

if TYPE_CHECKING:  # The child process should not wait for Triton's client to import.
    from despina_tools.supervisor.repository import Entry, Repository

_RENEWAL_SECONDS = 3600
_STAGE_BYTES = 100 << 20
"""About what a stage's process holds beside its weights."""


class ModelStore:
    def __init__(self, repository: "Repository") -> None:
        self._repository = repository
        self.models = {model.ensemble: model for model in repository.served_models()}
        self._prepared: dict[str, Prepared] = {}

    async def prepare(self, model: ServedModel) -> int:
        """Returns about how many bytes it takes to load. Afterwards its stages need no network to do so."""
        stages = self._repository.stages_of(model.ensemble)
        if model.ensemble not in self._prepared:
            source = self._repository.checkpoint_of(model.ensemble)
            own = [stage for stage in stages if stage.get("checkpoint") == source]
            parameters = {
                f"{stage.role}.{key}" if stage.spec else key: stage.get(key)
                for stage in own
                for key in stage.config.parameters
            }
            self._prepared[model.ensemble] = prepared = await prepare(source, model.jobs, parameters)
            for stage in own:
                stage.set("checkpoint", prepared.checkpoint)
        return self.load_bytes(model.ensemble)

    def load_bytes(self, ensemble: str) -> int:
        return self._prepared[ensemble].weight_bytes + _STAGE_BYTES * len(self._repository.stages_of(ensemble))

    def work_bytes(self, ensemble: str) -> int:
        """What a loaded model takes of the host's memory only while it works."""
        return 0 if self._prepared[ensemble].gpu_bytes else self._kind(self.models[ensemble]).work_bytes

    def share_gpu(self, model: ServedModel) -> None:
        """A KV cache takes what is free of its GPU. Just before it loads, tell it what to leave for other models."""
        for stage in filter(_has_kv_cache, self._repository.stages_of(model.ensemble)):
            if not self._stages_on(device := _device_of(stage), model):
                continue
            others = [other for other in self.models.values() if other is not model and self._stages_on(device, other)]
            unloaded = [other for other in others if other.state != "loaded"]
            # Its own work counts twice, since its vision encoder may load after it.
            reserve = sum(self._kind(each).work_bytes for each in (model, model, *others))
            reserve += sum(self._gpu_bytes(device, other) for other in unloaded)
            num_caches = 1 + sum(any(map(_has_kv_cache, self._stages_on(device, other))) for other in unloaded)
            stage.set("gpu_reserve_mb", str(reserve >> 20))
            stage.set("gpu_sharers", str(num_caches))

    def _stages_on(self, device: str, model: ServedModel) -> list["Entry"]:
        """None, if preparing the model showed that it does not use the device."""
        if (prepared := self._prepared.get(model.ensemble)) and device not in prepared.gpu_bytes:
            return []
        return [stage for stage in self._repository.stages_of(model.ensemble) if _device_of(stage) == device]

    def _gpu_bytes(self, device: str, model: ServedModel) -> int:
        prepared = self._prepared.get(model.ensemble)
        return prepared.gpu_bytes[device] if prepared else self._kind(model).gpu_estimate_bytes

    def _kind(self, model: ServedModel) -> registry.Kind:
        return self._repository.entries[model.ensemble].kind


def _has_kv_cache(stage: "Entry") -> bool:
    return stage.has_option("gpu_sharers")


def _device_of(stage: "Entry") -> str:
    """If there is a GPU."""
    named = stage.get("device") if stage.has_option("device") else "cpu"
    return "cuda:0" if named in ("", "auto", "cuda") else named


async def find_kind(source: str) -> registry.Kind:
    return registry.KINDS_BY_NAME[await _in_child(source)]


async def prepare(source: str, jobs: list[str], parameters: dict[str, str]) -> Prepared:
    prepared = msgspec.json.decode(await _in_child(source, jobs, parameters), type=Prepared)
    _renew_cache_locks(prepared.cached)
    return prepared


def _renew_cache_locks(names: list[str]) -> None:
    """A model that is unloaded may load again. Renewing the hold makes the end of a long run its graphs' last use."""
    for name in names:
        hold(cache_home() / name)
    asyncio.get_running_loop().call_later(_RENEWAL_SECONDS, _renew_cache_locks, names)


async def _in_child(source: str, *arguments: object) -> str:
    """Returns the child's last line, which is its answer or its error. A source alone is only recognised."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([source, *arguments])]
    pipe = asyncio.subprocess.PIPE
    draws_progress = sys.stderr.isatty() and not is_json()  # A terminal that was closed is no longer one.
    async with child(*command, stdout=pipe, stderr=None if draws_progress else pipe) as process:
        assert process.stdout is not None
        output, _, _ = await asyncio.gather(process.stdout.read(), _relay(process.stderr), process.wait())
    answer = output.decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        raise SetupError(answer or f"Preparing '{source}' ended with status {process.returncode}.")
    return answer


async def _relay(stream: asyncio.StreamReader | None) -> None:
    if stream:
        async for line in lines_of(stream):
            relay(line, "prepare")


def _prepare_here(source: str, jobs: list[str], parameters: dict[str, str]) -> str:
    try:
        prepared = registry.prepare(source, jobs, parameters)
    finally:
        prune()  # Also after a failure, which may be for lack of room.
    home = cache_home().absolute()
    prepared.cached = [str(path.relative_to(home)) for path in held() if path.is_relative_to(home)]
    return json.dumps(msgspec.to_builtins(prepared))


def _main(source: str, *arguments: Any) -> None:
    try:
        print(_prepare_here(source, *arguments) if arguments else registry.kind_of(source).name)
    except (SetupError, OSError) as error:
        print(" ".join(str(error).splitlines()))
        sys.exit(1)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
