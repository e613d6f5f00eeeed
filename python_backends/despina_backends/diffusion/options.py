"""The `parameters` of the image stages' config.pbtxt."""

from typing import Annotated, Literal

from msgspec import Meta

from despina_backends.options import Positive
from despina_wire.sampling import Record


class DiffusionOptions(Record, kw_only=True):
    """The three stages share them, since each builds the same pipeline around its own networks."""

    checkpoint: str
    runner: Literal["graph", "torch"] = "graph"
    """For the networks that have a graph."""
    threads: Positive | None = None
    lora: str = ""
    """Adapters, one NAME=PATH on each line."""
    no_safety_checker: bool = False
    max_pixels: Positive = 2048 * 2048
    batch_pixels: Positive = 1024 * 1024
    work_memory_mb: Positive | None = None
    max_queued: Annotated[int, Meta(ge=0)] = 256
    embedding_cache_mb: Annotated[int, Meta(ge=0)] = 64
