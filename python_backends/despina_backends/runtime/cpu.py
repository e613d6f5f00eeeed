"""The CPU graph of a spec: find or build it in the cache, and open it on ONNX Runtime."""

import mmap
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime
from numpy.typing import NDArray

from despina_backends.core.disk_cache import cached, digest_of, file_stamp
from despina_backends.runtime import builder
from despina_backends.runtime.kernels import find_kernels, share_cores
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import FORMAT, GRAPH_FILE, WEIGHTS_FILE, CpuSettings, GraphSpec
from despina_wire.base import RunsOn

_Result = TypeVar("_Result")

_spared_threads = ContextVar("spared_threads", default=0)


@dataclass(frozen=True)
class CpuGraph:
    folder: Path
    precision: str
    kernels: Path | None
    """The library of our own operators, if the graph was built for it."""
    why_no_kernels: str = ""

    @property
    def path(self) -> Path:
        return self.folder / GRAPH_FILE

    @property
    def runner(self) -> str:
        return "onnxruntime+kernels" if self.kernels else "onnxruntime"

    @property
    def resident_bytes(self) -> int:
        """A table in a `.npy` file is mapped, so only the rows that are used become resident."""
        return sum(path.stat().st_size for path in self.folder.iterdir() if path.suffix != ".npy")


def find_cpu_graph(spec: GraphSpec, precision: str | None = None) -> CpuGraph:
    """Builds it if the cache lacks it. The key tells changed weights by their size and time, without reading them."""
    precision = precision if precision and precision in spec.cpu.precisions else spec.cpu.precisions[0]
    kernels, why_no_kernels = find_kernels() if precision in spec.cpu.kernel_precisions else (None, "")
    with_kernels = kernels is not None
    key = {
        "name": spec.name,
        "format": [FORMAT, spec.format],
        "revision": digest_of([spec.config, *map(file_stamp, spec.weights)]),
        "precision": precision,
        "with_kernels": with_kernels,
        "libraries": {name: version(name) for name in spec.cpu.libraries},
    }
    build: Callable[[Path], None] = partial(spec.write_cpu_graph, precision, with_kernels)
    if spec.cpu.builds_in_child:
        build = partial(builder.build_in_child, f"a graph from {spec.source}", build)
    folder = cached(key, build, lineage=(spec.name, spec.source, precision, with_kernels))
    return CpuGraph(folder, precision, kernels, why_no_kernels)


class CpuSession:
    """The CPU graph as a `Graph`."""

    is_export = False

    def __init__(self, graph: CpuGraph, settings: CpuSettings, placement: Placement) -> None:
        self.folder = graph.folder
        self._graph = graph
        self._placement = placement
        self._session = open_session(
            graph.path, placement.threads, graph.kernels, is_fused=settings.is_fused, spins=settings.spins
        )
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(
        self, inputs: Mapping[str, NDArray[Any]], options: onnxruntime.RunOptions | None = None
    ) -> dict[str, NDArray[Any]]:
        return dict(zip(self._outputs, self._session.run(None, inputs, options), strict=True))

    def report(self, name: str) -> RunsOn:
        return self._placement.report(name, self._graph.runner, self._graph.precision, "cpu")


def open_session(
    path: Path,
    threads: int,
    kernels: Path | None,
    weights: mmap.mmap | None = None,
    *,
    is_fused: bool = True,
    spins: bool = True,
) -> onnxruntime.InferenceSession:
    """`CpuSettings` explains `is_fused` and `spins`."""
    options = onnxruntime.SessionOptions()
    if weights:
        options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if kernels:
        options.register_custom_ops_library(str(kernels))
    options.intra_op_num_threads = threads
    if is_fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Shapes change at every step, so a plan of the memory is never used twice.
    options.enable_mem_pattern = False
    # Between runs the cores belong to Triton and the frontend.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not spins:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return _Session(path, options, kernels, weights)


class _Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Before each run, it tells our kernels how many of its threads they may use."""

    def __init__(
        self, path: Path, options: onnxruntime.SessionOptions, kernels: Path | None, weights: mmap.mmap | None
    ) -> None:
        super().__init__(path, options, providers=["CPUExecutionProvider"])
        self._kernels, self._num_threads = kernels, options.intra_op_num_threads
        self._weights = weights  # The runtime reads them in place, but holds no reference.

    def _share_cores(self) -> None:
        if self._kernels:
            share_cores(self._kernels, max(1, self._num_threads - _spared_threads.get()))

    def run(self, *arguments: Any) -> Any:
        self._share_cores()
        return super().run(*arguments)

    def run_with_iobinding(self, *arguments: Any) -> None:
        self._share_cores()
        super().run_with_iobinding(*arguments)


class Interruption:
    """Lets another thread break off a run of a CPU graph, at its next operator."""

    def __init__(self) -> None:
        self._options = onnxruntime.RunOptions()
        self._options.log_severity_level = 4  # It would warn of each.

    def request(self) -> None:
        """It ends the run that is under way, or else the next."""
        self._options.terminate = True

    def run(self, work: Callable[[onnxruntime.RunOptions], _Result], spares_core: bool = False) -> _Result | None:
        """None if it was broken off. With `spares_core` our kernels leave one to the request that will break it off."""
        token = _spared_threads.set(spares_core)
        try:
            return work(self._options)
        except Exception:
            if not self._options.terminate:
                raise
        finally:
            _spared_threads.reset(token)
        self._options.terminate = False
        return None


def read_weights(path: Path) -> mmap.mmap:
    """The weights of the graph at `path`, in huge pages, which are read faster than a mapped file's small ones."""
    file = path.with_name(WEIGHTS_FILE)
    memory = mmap.mmap(-1, max(1, file.stat().st_size), mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    with file.open("rb") as weights:
        weights.readinto(memory)
    return memory
