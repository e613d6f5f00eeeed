"""What a kind of model declares about itself. Each package has its own in `kind.py`, and `registry` lists them.

The supervisor imports every `kind.py`, so those import their model's libraries inside the functions that need them.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import msgspec

from despina_backends.core.checkpoint import Checkpoint
from despina_wire.base import Record

GIB = 1 << 30
GPU_STAGE_BYTES = GIB
"""An allowance for a stage's CUDA context, and for the values of one run."""

pulling = ContextVar("pulling", default=False)
"""Whether `prepare` runs for `despina pull`. It then also fetches what requests would, and waits for no server."""

Spec_co = TypeVar("Spec_co", covariant=True)
"""The runtime's `GraphSpec`, which this layer cannot import."""


class KVPool(msgspec.Struct, frozen=True):
    """The sizes that a KV cache on a GPU can have. The supervisor chooses one, as its stage's `kv_cache_mb`."""

    device: str = ""
    least_bytes: int = 0
    """For one whole context."""
    wanted_bytes: int = 0
    """For a full batch of chats of the usual length."""
    most_bytes: int = 0


class Prepared(msgspec.Struct):
    """A model that is downloaded and built, and the memory that it will take."""

    checkpoint: str = ""
    """For the stages' `checkpoint` parameter: as a rule a folder, so that they need no network."""
    weight_bytes: int = 0
    """About how much of the host's memory its weights take when loaded."""
    gpu_bytes: dict[str, int] = {}
    """And of each GPU's, by its name, with what its stages need there to work. A GPU's path on a CPU is `cpu`."""
    kv_pool: KVPool | None = None
    """It comes on top of those."""
    context_length: int = 0
    """Set if another server decides it, for the stages' parameter of that name."""
    needs_compiling: bool = False
    """Whether that was left until its GPU has room."""
    cached: list[str] = []
    """The checksums of what it uses in the graph cache, by their paths within that."""

    def include(self, other: "Prepared") -> None:
        """Add the memory of another part of the same model."""
        self.weight_bytes += other.weight_bytes
        self.kv_pool = self.kv_pool or other.kv_pool
        for device, size in other.gpu_bytes.items():
            self.gpu_bytes[device] = self.gpu_bytes.get(device, 0) + size


@dataclass(frozen=True)
class StageSpec:
    name: str
    """Its Triton model has this name, or this name with a suffix that starts with `--`."""
    stage_class: str
    """As `module:Class`, since only Triton's Python can import it."""
    options: type[Record]
    """The `parameters` that its config.pbtxt takes."""
    is_probed: bool = True
    """Whether its work can be long, so that it must learn of an ensemble's cancellation. See `stages.probes`."""

    @property
    def model_py(self) -> str:
        module, _, name = self.stage_class.partition(":")
        return f"from {module} import {name}\n\nTritonPythonModel = {name}\n"


@dataclass(frozen=True, kw_only=True)
class ModelKind(Generic[Spec_co]):
    name: str
    """Also the name of its ensemble. If the model repository has none, one is made from `stages` and `jobs`."""
    description: str
    """The checkpoints that it serves, for the message that refuses another."""
    matches: Callable[[Checkpoint], bool]
    """Whether a checkpoint is of this kind. Only its config.json and its `marker_files` have been downloaded."""
    marker_files: tuple[str, ...] = ()

    stages: tuple[StageSpec, ...]
    """In the order that a request passes them."""
    voice_stages: tuple[StageSpec, ...] = ()
    """Those of them that only a spoken reply needs."""
    jobs: tuple[str, ...]
    """A route finds its model by a job."""
    optional_jobs: tuple[str, ...] = ()
    """Jobs that only some checkpoints do, as they report when they load."""
    extends: "ModelKind[Spec_co] | None" = None
    """The kind whose requests it also takes. It then gets the custom stages of that kind's ensemble too."""
    joins_chat: Literal["before", "after"] | None = None
    """Whether its stages can be joined to a chat's: to prepare the request, or to work on the answer's events."""

    prepare: Callable[[str, dict[str, str]], Prepared]
    """Download and build a checkpoint, given its source and the parameters that `stage_options` reads."""
    graph_specs: Callable[[str, int | None], Sequence[Spec_co]]
    """Download a checkpoint, given its source and a context length, and list what `despina build` can export."""
    gpu_estimate_bytes: int = 2 * GIB
    """What a model is taken to need until it has been downloaded."""
    work_bytes: int = 0
    """What KV caches leave free, on its GPU or on the host, for the values that it has only while it works."""

    @property
    def bases(self) -> "list[ModelKind[Spec_co]]":
        """The kind that it extends, and those that that one does."""
        return [self.extends, *self.extends.bases] if self.extends else []
