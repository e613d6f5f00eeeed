"""A matmul's weight, [outputs, inputs]: floats, or the codes that a quantized checkpoint came with."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A weight is its code's level, times its block's scale, plus its block's minimum."""

    codes: NDArray[np.uint8]
    """[outputs, inputs], one in each byte."""
    bits: int
    scales: Floats
    """[outputs, blocks]. Blocks are equal runs of a row's codes."""
    minimums: Floats | None = None
    levels: Floats | None = None
    """What each code stands for, where that is not its own number, as in FP8 and MXFP4."""
    order: NDArray[np.int64] | None = None
    """The input that each column of the codes belongs to, where they are sorted into their blocks."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def block_size(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "QuantizedMatrix":
        minimums = None if self.minimums is None else self.minimums[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], minimums=minimums)


Matrix = Floats | QuantizedMatrix


def dequantized(matrix: Matrix) -> Floats:
    if not isinstance(matrix, QuantizedMatrix):
        return matrix
    values = matrix.codes.astype(np.float32) if matrix.levels is None else matrix.levels[matrix.codes]
    blocks = values.reshape(*matrix.scales.shape, -1)
    blocks *= matrix.scales[..., None]
    if matrix.minimums is not None:
        blocks += matrix.minimums[..., None]
    weight = blocks.reshape(matrix.shape)
    return weight if matrix.order is None else weight[:, np.argsort(matrix.order)]
