"""The forms that a matmul takes in a graph, one for each precision."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from despina_backends.runtime.emit.matrix import Matrix, QuantizedMatrix, dequantized
from despina_backends.runtime.emit.quantize import (
    BLOCK_SIZE,
    GROUP,
    Packed,
    column_scales,
    quantize_blocks,
    quantize_int4,
    quantize_int8,
)
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN

Quantizer = Callable[[Floats, Floats], Packed]


class MatMul(Protocol):
    def __call__(self, graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None) -> str:
        """Emits `x @ weight.T`. Rounding loses less if it is told the mean square of each input."""


def _dense(graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None) -> str:
    return graph.op("MatMul", x, graph.constant(dequantized(weight).T))


def _own(
    graph: GraphWriter, x: str, weight: Floats, input_power: Floats | None = None, *, kind: str, quantize: Quantizer
) -> str:
    scales = column_scales(weight, input_power)
    factors = np.pad(1 / scales, (0, -len(scales) % GROUP))
    operands: list[NDArray[Any]] = [*quantize(weight, scales), np.array(len(weight), np.int32), factors]
    return graph.op(kind, x, *map(graph.constant, operands), domain=DOMAIN)


def _blocked(graph: GraphWriter, x: str, weight: Floats, input_power: Floats | None = None, *, bits: int) -> str:
    if input_power is not None:
        by_column = column_scales(weight, input_power)
        x, weight = graph.op("Div", x, graph.constant(by_column)), weight * by_column
    codes, scales = quantize_blocks(weight, bits)
    return graph.op(
        "MatMulNBits",
        x,
        graph.constant(codes),
        graph.constant(scales),
        domain=MICROSOFT,
        N=weight.shape[0],
        K=weight.shape[1],
        bits=bits,
        block_size=BLOCK_SIZE,
        accuracy_level=4,  # Activations are rounded to 8 bits too, block by block, so rows do not affect each other.
    )


def _rounded(
    graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None, *, bits: int, with_kernels: bool
) -> str:
    if isinstance(weight, QuantizedMatrix):
        weight, bits = dequantized(weight), 8
    if not with_kernels:
        return _blocked(graph, x, weight, input_power, bits=bits)
    return _own(
        graph, x, weight, input_power, kind=f"MatMulInt{bits}", quantize={8: quantize_int8, 4: quantize_int4}[bits]
    )


def matmul_for(precision: str, with_kernels: bool = False) -> MatMul:
    if precision == "fp32":
        return _dense
    return partial(_rounded, bits=8 if precision == "int8" else 4, with_kernels=with_kernels)
