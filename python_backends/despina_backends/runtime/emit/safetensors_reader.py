"""Read the tensors of safetensors files. This imports torch."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.runtime.emit.stored import Stored


@dataclass
class Plain(Stored):
    path: Path
    name: str
    shape: tuple[int, ...]
    is_quantized = False

    def read(self, expert: int | None) -> torch.Tensor:
        # A mapping of its own, which ends with the tensor. One for the file would keep all that was read resident.
        file = safe_open(self.path, "pt")
        tensor: torch.Tensor = file.get_tensor(self.name) if expert is None else file.get_slice(self.name)[expert]
        return tensor


def safetensors_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in checkpoint.weight_files():
        file = safe_open(path, "pt")
        tensors |= {name: Plain(path, name, tuple(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118
    return tensors
