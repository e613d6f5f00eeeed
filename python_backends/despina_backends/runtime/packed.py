"""A quantized weight that torch takes for a tensor of floats. Only the rows that a matmul is reading are widened.

So a model of transformers needs no change for it, and neither does the way that transformers renames, joins and stacks
a checkpoint's tensors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from despina_backends.runtime.emit.matrix import Matrix, QuantizedMatrix
from despina_backends.runtime.emit.torch_io import Weights

aten = torch.ops.aten

_CPU_BAND, _DEVICE_BAND = 1 << 18, 1 << 25
"""How many weights are widened at once: what a core's cache holds, or enough to be worth a kernel's launch."""


@dataclass(frozen=True)
class Codes:
    """A `QuantizedMatrix` on a device."""

    codes: Tensor
    """With four bits, a row's first half is in the low nibbles, and its second half in the high ones."""
    num_inputs: int
    scales: Tensor
    minimums: Tensor | None
    levels: Tensor | None
    columns: Tensor | None
    """The column of the codes that each input has."""

    @classmethod
    def of(cls, matrix: QuantizedMatrix, device: str) -> "Codes":
        def moved(array: Any) -> Any:
            return None if array is None else torch.tensor(np.ascontiguousarray(array), device=device)

        codes, (half, odd) = matrix.codes, divmod(matrix.shape[1], 2)
        if matrix.bits <= 4 and not odd:
            codes = np.bitwise_or(codes[:, :half], codes[:, half:] << 4)
        columns = None if matrix.order is None else np.argsort(matrix.order)
        return cls(moved(codes), matrix.shape[1], *map(moved, (matrix.scales, matrix.minimums, matrix.levels, columns)))

    def widened(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        codes, scales = self.codes[rows], self.scales[rows]
        if codes.shape[1] < self.num_inputs:
            codes = torch.cat([codes & 15, codes >> 4], 1)
        values = codes.float() if self.levels is None else self.levels.index_select(0, codes.flatten().int())
        blocks = values.view(*scales.shape, -1).mul_(scales[..., None])
        if self.minimums is not None:
            blocks += self.minimums[rows][..., None]
        weight = blocks.flatten(1).to(dtype)
        return weight if self.columns is None else weight.index_select(1, self.columns)


class PackedTensor(Tensor):
    """A matrix, or a stack of experts. An operator that it does not know gets all of its floats, for that call."""

    matrices: list[list[Codes]]
    """Each as its runs of rows, which may have come in different formats."""
    is_transposed: bool
    """Whether inputs come before outputs."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, matrices: list[list[Codes]], dtype: torch.dtype, is_stack: bool, is_transposed: bool
    ) -> "PackedTensor":
        runs = matrices[0]
        sizes = sum(len(run.codes) for run in runs), runs[0].num_inputs
        shape = [len(matrices)] * is_stack + list(sizes[::-1] if is_transposed else sizes)
        packed: PackedTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=runs[0].codes.device)
        packed.matrices, packed.is_transposed = matrices, is_transposed
        return packed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := _without_widening(func.overloadpacket, *args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs))
        return func(*args, **kwargs)

    def widened(self) -> Tensor:
        whole = [torch.cat([run.widened(slice(None), self.dtype) for run in runs]) for runs in self.matrices]
        floats = torch.stack(whole) if self.ndim == 3 else whole[0]
        return floats.mT.contiguous() if self.is_transposed else floats

    def times(self, inputs: Tensor) -> Tensor:
        """[rows, outputs], from [rows, inputs]."""
        band = max(1, (_CPU_BAND if self.is_cpu else _DEVICE_BAND) // inputs.shape[1])
        bands = [(run, slice(at, at + band)) for run in self.matrices[0] for at in range(0, len(run.codes), band)]
        return torch.cat([inputs @ run.widened(rows, self.dtype).T for run, rows in bands], 1)


def _without_widening(operator: Any, first: Any = None, *more: Any, **named: Any) -> Tensor | None:
    if operator in (aten.mm, aten.addmm):
        *_, inputs, weight = first, *more
        if isinstance(weight, PackedTensor) and weight.is_transposed and not named:
            return weight.times(inputs) if operator is aten.mm else weight.times(inputs) + first
    elif operator in (aten.stack, aten.cat):
        return _joined(first, more[0] if more else 0, is_new_axis=operator is aten.stack)
    elif isinstance(first, PackedTensor):
        matrices, dtype, is_stack, is_transposed = first.matrices, first.dtype, first.ndim == 3, first.is_transposed
        if operator in (aten.detach, aten.alias, aten.clone, aten._to_copy):
            is_here = named.get("device") in (None, first.device)
            return PackedTensor(matrices, named.get("dtype") or dtype, is_stack, is_transposed) if is_here else None
        if operator is aten.t or (operator is aten.transpose and {(-1 - axis) % first.ndim for axis in more} == {0, 1}):
            return PackedTensor(matrices, dtype, is_stack, not is_transposed)
        if operator is aten.select and is_stack and more[0] == 0:
            return PackedTensor([matrices[more[1]]], dtype, False, is_transposed)
        if operator is aten.embedding and len(matrices[0]) == 1 and not is_transposed:
            return matrices[0][0].widened(more[0].flatten(), dtype).view(*more[0].shape, -1)
    return None


def _joined(parts: list[Any], axis: int, *, is_new_axis: bool) -> Tensor | None:
    """Experts that are stacked, or a gate's outputs before those of its `up`."""
    head = parts[0]
    if not all(isinstance(part, PackedTensor) and part.is_transposed == head.is_transposed for part in parts):
        return None
    if is_new_axis and axis == 0 and head.ndim == 2:
        return PackedTensor([part.matrices[0] for part in parts], head.dtype, True, head.is_transposed)
    if not is_new_axis and axis % head.ndim == head.ndim - 2 + head.is_transposed:
        experts = zip(*(part.matrices for part in parts), strict=True)
        matrices = [[run for runs in expert for run in runs] for expert in experts]
        return PackedTensor(matrices, head.dtype, head.ndim == 3, head.is_transposed)
    return None


def packed_tensor(weights: Weights, name: str, dtype: torch.dtype, device: str) -> Tensor:
    """Floats, if the checkpoint has no codes for it that can be kept."""
    shape = weights.shape_of(name)
    if not weights.has_codes(name) or len(shape) not in (2, 3):
        return weights.stored(name).to(dtype) if weights.has_codes(name) else weights.stored(name)
    is_stack, matrices = len(shape) == 3, []
    for expert in range(shape[0]) if is_stack else [None]:
        matrix: Matrix = weights.matrix(name, expert)
        if not isinstance(matrix, QuantizedMatrix):
            return weights.stored(name).to(dtype)
        matrices.append([Codes.of(matrix, device)])
    return PackedTensor(matrices, dtype, is_stack, is_stack and _is_published_transposed(weights, name))


def _is_published_transposed(weights: Weights, name: str) -> bool:
    """As gpt-oss's experts are. A square stack does not show it, but a module's two are never both square."""
    module = name.removesuffix(".weight").rpartition(".")[0] + "."
    stacks = (other for other in weights if other.startswith(module) and len(weights.shape_of(other)) == 3)
    return any(weights.matrix(other, 0).shape != weights.shape_of(other)[1:] for other in stacks)
