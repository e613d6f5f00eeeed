"""What builders take from torch: a checkpoint's tensors for an emitter, or a whole module's trace."""

import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from safetensors import safe_open

from despina_backends.core.checkpoint import Checkpoint, plain_name
from despina_backends.runtime.emit.matrix import Matrix
from despina_backends.runtime.emit.writer import Floats
from despina_backends.runtime.spec import GRAPH_FILE, WEIGHTS_FILE


class Weights:
    """Reads tensors one at a time, by the names that `plain` makes of their stored ones."""

    def __init__(self, checkpoint: Checkpoint, plain: Callable[[str], str] = plain_name) -> None:
        names = {path: safe_open(path, "pt").keys() for path in checkpoint.weight_files()}
        self._places = {plain(name): (path, name) for path, own in names.items() for name in own}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored(self, name: str) -> torch.Tensor:
        if name not in self._places:
            raise ValueError(f"its weights have no tensor {name}")
        path, stored_as = self._places[name]
        # A mapping of its own, which ends with the tensor. One for the file would keep all that was read resident.
        tensor: torch.Tensor = safe_open(path, "pt").get_tensor(stored_as)
        return tensor

    def weight(self, name: str) -> Floats:
        return self.stored(name).float().numpy()

    def matrix(self, name: str, expert: int | None = None) -> Matrix:
        """A matmul's weight. `expert` picks one from a tensor that stacks them."""
        stored = self.stored(name)
        return (stored if expert is None else stored[expert]).float().numpy()


def trace_graph(module: torch.nn.Module, example: dict[str, torch.Tensor], axes: dict[int, str], folder: Path) -> None:
    """Write the graph of `module(*example.values())`. `axes` names the dimensions that vary, in every input.

    A trace holds only for the branches that it took, so the caller must check the graph on other shapes.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of every branch on a shape.
        traced = f"{scratch}/{GRAPH_FILE}"
        torch.onnx.export(
            module,
            tuple(example.values()),
            traced,
            input_names=list(example),
            dynamic_axes=dict.fromkeys(example, axes),
            opset_version=20,
            dynamo=False,  # The tracing exporter takes seconds, and needs no further package.
        )
        # The runtime maps a side file, so only the rows of an embedding table that are used become resident.
        onnx.save(onnx.load(traced), folder / GRAPH_FILE, save_as_external_data=True, location=WEIGHTS_FILE)
    shutil.copymode(folder / GRAPH_FILE, folder / WEIGHTS_FILE)  # onnx lets only its owner read it.
