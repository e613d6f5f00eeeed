"""What a reader of checkpoints gives `Weights` for each tensor. This imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from despina_backends.runtime.emit.matrix import Matrix, QuantizedMatrix, dequantized


class Stored(ABC):
    """A tensor that is still on disk. A format states `shape`, `is_quantized` and `read`."""

    shape: tuple[int, ...]
    """As in the unquantized checkpoint. Stacked experts are its first axis."""
    is_quantized: bool

    @abstractmethod
    def read(self, expert: int | None) -> torch.Tensor | QuantizedMatrix:
        """All of it, or one expert's slice. A quantized stack is only asked for its slices."""

    def matrix(self, expert: int | None, is_transposed: bool) -> Matrix:
        read = self.read(expert)
        if isinstance(read, QuantizedMatrix):
            return read
        return (read.T if is_transposed else read).contiguous().float().numpy()

    def pieces(self, num_rows: int) -> Iterator[Matrix]:
        """A table of tokens, some rows at a time."""
        whole = self.matrix(None, is_transposed=False)
        return (whole[start : start + num_rows] for start in range(0, len(whole), num_rows))

    def tensor(self) -> torch.Tensor:
        """The values that the unquantized checkpoint would have."""
        if self.is_quantized and len(self.shape) == 3:
            return torch.stack([_values(self.read(expert)) for expert in range(self.shape[0])])
        return _values(self.read(None))


def _values(read: torch.Tensor | QuantizedMatrix) -> torch.Tensor:
    return torch.from_numpy(dequantized(read)) if isinstance(read, QuantizedMatrix) else read
