"""Get a spec's graph running: on TensorRT, else on ONNX Runtime on the device, else as the CPU graph.

`open_graph` is that whole chain, and `prepare_graph` does its slow part before the stage loads. A model that falls
back to torch instead, as decoders and diffusion networks do, takes the steps singly: `open_export`,
`prepare_export` and `find_cpu_graph`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import onnxruntime
from numpy.typing import NDArray

from despina_backends.core.kind import GPU_STAGE_BYTES, Prepared
from despina_backends.core.safetensors_header import read_entries
from despina_backends.runtime.cpu import CpuSession, find_cpu_graph
from despina_backends.runtime.exports import find_plan, first_export, plan_path
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import GraphSpec
from despina_wire.base import RunsOn
from despina_wire.errors import SetupError

if TYPE_CHECKING:
    from despina_backends.runtime.accelerated import AcceleratedGraph

TORCH_BYTES = 350 << 20
"""What a stage holds for importing torch."""

_deferred: ContextVar[list[str] | None] = ContextVar("deferred", default=None)


class Graph(Protocol):
    """A graph that is ready to run. Any thread may run it."""

    folder: Path
    """What its builder wrote."""
    is_export: bool
    """An export is fast only for the shapes in its profiles."""

    def run(
        self, inputs: Mapping[str, NDArray[Any]], options: onnxruntime.RunOptions | None = None
    ) -> dict[str, NDArray[Any]]:
        """Only the CPU graph heeds `options`."""

    def report(self, name: str) -> RunsOn:
        """Where it runs, and why any better runner was passed over."""


def open_graph(spec: GraphSpec, placement: Placement) -> Graph:
    """Builds whatever the cache lacks. Raises if TensorRT is demanded and cannot run it."""
    export = open_export(spec, placement)
    return export or CpuSession(find_cpu_graph(spec, placement.cpu_precision), spec.cpu, placement)


def open_export(spec: GraphSpec, placement: Placement) -> "AcceleratedGraph | None":
    """The export, on the best runner that gives the reference's results. If none does, the placement notes why."""
    if not placement.can_run_exports():
        return None
    from despina_backends.runtime.accelerated import accelerate  # It imports torch.

    return accelerate(spec, placement)


def prepare_graph(spec: GraphSpec, placement: Placement, *, prefix: str = "") -> Prepared:
    """Build what `open_graph` will open, where the operator sees the progress, and estimate its memory.

    Where other graphs are made from the same files, its device holds the tensors whose names have this `prefix`.
    """
    prepared = Prepared(str(spec.source))
    if prepare_export(spec, placement):
        prepared.include(device_memory(count_weights(spec.weights, prefix), placement))
    else:
        prepared.weight_bytes += find_cpu_graph(spec, placement.cpu_precision).resident_bytes
    return prepared


def prepare_export(spec: GraphSpec, placement: Placement) -> bool:
    """Export and compile, and return whether `open_export` will have something to run.

    A failure raises only if TensorRT is demanded. Otherwise the stage meets it again, and reports its fallback.
    """
    if not placement.can_run_exports():
        return False
    export = None
    try:
        export = first_export(spec, placement)
        if compiler := placement.compiler:
            deferred = _deferred.get() if compiler.needs_gpu else None
            if deferred is None or plan_path(export, compiler, placement.gpu).is_file():
                find_plan(export, compiler, placement.gpu, retries=True)
            else:
                deferred.append(spec.name)
    except SetupError as error:
        placement.pass_over(str(error))
        return export is not None and "onnxruntime" in placement.export_runners
    return True


@contextmanager
def deferred_compiling() -> Iterator[list[str]]:
    """Within it `prepare_export` only lists what it would compile on a GPU, which other models may have filled."""
    token = _deferred.set(names := list[str]())
    try:
        yield names
    finally:
        _deferred.reset(token)


def device_memory(num_weights: int, placement: Placement) -> Prepared:
    return stage_memory(num_weights * (4 if placement.precision == "fp32" else 2), placement)


def stage_memory(weight_bytes: int, placement: Placement) -> Prepared:
    """The memory of a stage that runs an export or torch."""
    host_bytes = TORCH_BYTES + (0 if placement.gpu else weight_bytes)
    return Prepared(weight_bytes=host_bytes, gpu_bytes={placement.device: weight_bytes + GPU_STAGE_BYTES})


def count_weights(files: Iterable[Path], prefix: str = "") -> int:
    """Of unquantized files. A pickled one has no header, and is taken to hold float32."""
    return sum(
        path.stat().st_size // 4
        if path.suffix == ".bin"
        else sum(math.prod(entry.shape) for name, entry in read_entries([path]).items() if name.startswith(prefix))
        for path in files
    )
