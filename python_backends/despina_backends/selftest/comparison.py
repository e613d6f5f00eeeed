"""What a hot path is asked to run on, and what comes of it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina_backends.llm.runners import dtypes

TOLERANCES = dtypes.TOLERANCES | {"int8": 0.1}
"""For the norm of an error, relative to the result's."""
_TIMED_RUNS = 3


@dataclass(frozen=True)
class Target:
    path: str
    runner: str
    """`cpu` is the CPU graph with our kernels. The others are a GPU's, which a CPU can run too, except TensorRT."""
    device: str
    folder: Path

    @property
    def options(self) -> dict[str, Any]:
        """A stage's `DeviceOptions`."""
        options: dict[str, Any] = {"checkpoint": str(self.folder), "device": self.device}
        if self.runner == "cpu":
            return options
        # Half precision is a GPU's default, and sends a CPU down the same path.
        precision = None if self.device != "cpu" else "bf16" if self.runner == "torch" else "fp16"
        return options | {"runner": self.runner, "precision": precision}

    @property
    def reference_options(self) -> dict[str, Any]:
        return {"checkpoint": str(self.folder), "device": "cpu", "precision": "fp32"}


@dataclass(frozen=True)
class Comparison:
    ran_on: str
    error: float
    tolerance: float
    milliseconds: float
    work: str
    """What took that long."""
    fault: str = ""
    """Such as that it fell back to another runner."""


def relative_error(found: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The worst of several results. It is NaN if any is."""
    errors = []
    for own, other in zip(found, expected, strict=True):
        if own.shape != other.shape:
            raise ValueError(f"a result has the shape {own.shape}, and should have {other.shape}")
        errors.append(np.linalg.norm(own.astype(np.float64) - other) / np.linalg.norm(other.astype(np.float64)))
    return float(np.max(errors))


def milliseconds(work: Callable[[], object]) -> float:
    """The median. The work has run before, and ends with its result on the host."""
    times = []
    for _ in range(_TIMED_RUNS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)
