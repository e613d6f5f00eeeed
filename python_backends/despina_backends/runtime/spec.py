"""What a modality states about a network, so that the runtime can build, cache and run its graphs.

A network has two forms, each a cached folder that holds `GRAPH_FILE`:

- The CPU graph is quantized and fused for this machine, and may use our own kernels.
- The export is in ONNX's standard operators, so TensorRT can compile it. Any machine can use it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

FORMAT = 6
"""Raise this with any change to what `emit/` writes. Every graph is then built again."""

GRAPH_FILE = "graph.onnx"
WEIGHTS_FILE = "weights.bin"
_SHAPE_FILE = "shape.json"

Sizes = tuple[int, int, int]
"""The smallest, the optimal and the largest size of a dimension."""
Profile = dict[str, Sizes]
"""One of TensorRT's optimization profiles, by the names of the dimensions."""

Shape = TypeVar("Shape", bound=msgspec.Struct)


class GraphBuilder(Protocol):
    """Writes either form of one network into an empty folder. It may use torch."""

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        """Write the CPU graph."""

    def export(self, precision: str, folder: Path) -> None:
        """Write the export, and end with `finish_export`."""


@dataclass(frozen=True, kw_only=True)
class CpuSettings:
    precisions: tuple[str, ...] = ("fp32",)
    """The first is the default, and stands in for any that is not listed."""
    kernel_precisions: tuple[str, ...] = ()
    """Those in which the graph takes our own kernels, on a machine that has them."""
    libraries: tuple[str, ...] = ("onnx", "transformers")
    """A new version of one of these means a new build."""
    is_fused: bool = True
    """An emitted graph is. A traced one is not, so ONNX Runtime optimizes it."""
    spins: bool = True
    """Whether idle threads spin between operators. Long operators gain nothing by it, and it slows other stages."""
    builds_in_child: bool = True
    """A child process takes torch's memory away with it, but needs seconds to start."""


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    precisions: tuple[str, ...] = ("fp16", "fp32")
    """The next is tried if one gives wrong results, as half precision does when it overflows."""
    sizes: Profile = field(default_factory=dict)
    """These override each of the export's profiles."""
    ceilings: dict[str, int] = field(default_factory=dict)
    """These cap the sizes in its last profile."""


@dataclass(frozen=True, kw_only=True)
class GraphSpec:
    name: str
    format: int
    """Raise it with any change to what the builder writes."""
    source: Path
    """The model's folder. A graph supersedes those that were built from its earlier contents."""
    config: object
    """All that the builder reads besides the weights, as JSON values."""
    weights: Sequence[Path]
    builder: Callable[[], GraphBuilder]
    """A `partial` of a module-level function, so that it can be pickled for a child process.

    That function imports the builder's module in its body, which keeps torch out of the process that serves.
    """
    cpu: CpuSettings = CpuSettings()
    export: ExportSettings = ExportSettings()

    def write_cpu_graph(self, precision: str, with_kernels: bool, folder: Path) -> None:
        self.builder().build(precision, with_kernels, folder)

    def write_export(self, precision: str, folder: Path) -> None:
        self.builder().export(precision, folder)


def write_shape(folder: Path, shape: msgspec.Struct) -> None:
    """Save beside a graph the sizes that serving needs, since it cannot ask transformers for them."""
    (folder / _SHAPE_FILE).write_bytes(msgspec.json.encode(shape))


def read_shape(folder: Path, kind: type[Shape]) -> Shape:
    return msgspec.json.decode((folder / _SHAPE_FILE).read_bytes(), type=kind)
