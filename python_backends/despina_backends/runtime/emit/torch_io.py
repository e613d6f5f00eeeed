"""What builders take from torch: a checkpoint's tensors for an emitter, or a whole module's trace."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import torch

from despina_backends.core.checkpoint import Checkpoint, plain_name
from despina_backends.runtime.emit.gguf_reader import gguf_tensors
from despina_backends.runtime.emit.matrix import Matrix
from despina_backends.runtime.emit.safetensors_reader import safetensors_tensors
from despina_backends.runtime.emit.stored import Stored
from despina_backends.runtime.emit.writer import Floats
from despina_backends.runtime.spec import GRAPH_FILE, WEIGHTS_FILE


class Weights:
    """Reads tensors one at a time, by the names that `plain` makes of those in the unquantized checkpoint."""

    def __init__(self, checkpoint: Checkpoint, plain: Callable[[str], str] = plain_name) -> None:
        tensors = gguf_tensors(checkpoint) if checkpoint.is_gguf else safetensors_tensors(checkpoint)
        self._tensors = {plain(name): tensor for name, tensor in tensors.items()}
        self.is_quantized = any(tensor.is_quantized for tensor in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def has_codes(self, name: str) -> bool:
        return self._find(name).is_quantized

    def stored(self, name: str) -> torch.Tensor:
        """In its stored type, or dequantized to float32."""
        return self._find(name).tensor()

    def weight(self, name: str) -> Floats:
        return self.stored(name).float().numpy()

    def matrix(self, name: str, expert: int | None = None, *, is_transposed: bool = False) -> Matrix:
        """A matmul's weight, [outputs, inputs], with any codes as they are.

        `expert` picks one from a tensor that stacks them. `is_transposed` says that the family's unquantized
        checkpoints have it as [inputs, outputs].
        """
        return self._find(name).matrix(expert, is_transposed)

    def pieces(self, name: str, num_rows: int) -> Iterator[Matrix]:
        """The same, some rows at a time, for a table that is too large to unpack at once."""
        return self._find(name).pieces(num_rows)

    def _find(self, name: str) -> Stored:
        if name not in self._tensors:
            raise ValueError(f"its weights have no tensor {name}")
        return self._tensors[name]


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
