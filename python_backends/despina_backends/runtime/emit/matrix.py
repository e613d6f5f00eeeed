"""A matmul's weight, [outputs, inputs]: floats, or the codes that a quantized checkpoint came with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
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
    scale_units: Floats | None = None
    """[outputs, superblocks]. Where scales are small whole numbers of these float16s, they are stored in a byte."""
    minimum_units: Floats | None = None
    """The same for minimums that have units of their own, as in Q4_K."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def block_size(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "QuantizedMatrix":
        return replace(self, **{name: array[rows] for name, array in self.by_row.items()})

    @property
    def by_row(self) -> dict[str, Any]:
        """The fields that have a row for each output."""
        names = "codes", "scales", "minimums", "scale_units", "minimum_units"
        return {name: array for name in names if (array := getattr(self, name)) is not None}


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


def joined(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Stack the rows of adjacent matrices that can share a matmul."""
    return [_stacked(list(run)) for _, run in groupby(matrices, _form)]


def _form(matrix: Matrix) -> object:
    if not isinstance(matrix, QuantizedMatrix):
        return None
    tables = [None if table is None else table.tobytes() for table in (matrix.levels, matrix.order)]
    return matrix.bits, tables, {name: array.shape[1] for name, array in matrix.by_row.items()}


def _stacked(run: list[Any]) -> Matrix:
    first: Matrix = run[0]
    if len(run) == 1:
        return first
    if not isinstance(first, QuantizedMatrix):
        return np.asarray(np.concatenate(run))
    stacks: dict[str, Any] = {name: np.concatenate([each.by_row[name] for each in run]) for name in first.by_row}
    return replace(first, **stacks)
