"""The forms that a matmul takes in a graph, one for each precision."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from despina_backends.runtime.emit.codes import CodeForm, as_bytes, by_block, code_form, pack_codes, zero_points
from despina_backends.runtime.emit.matrix import Matrix, QuantizedMatrix, dequantized, joined
from despina_backends.runtime.emit.quantize import (
    BLOCK_SIZE,
    GROUP,
    STREAMS,
    Codes,
    column_scales,
    quantize,
    quantize_blocks,
)
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN

_SAMPLED_EXPERTS = 4


class MatMul(Protocol):
    def __call__(self, graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None) -> str:
        """Emits `x @ weight.T`. Rounding loses less if it is told the mean square of each input.

        A quantized weight keeps its codes in any precision but fp32. If no operator holds them, it takes 8 bits.
        """


def matmul_for(precision: str, with_kernels: bool = False) -> MatMul:
    if precision == "fp32":
        return _dense
    return partial(_own if with_kernels else _blocked, precision=precision)


class KernelInputs(NamedTuple):
    kernel: str
    """The end of the operator's name."""
    operands: list[NDArray[Any]]
    """Those after x, as `kernels/matmul.h` lists them."""
    orders: NDArray[np.int64] | None = None
    """[experts, inputs], if x must first be put in the order of the codes."""


def kernel_inputs(weights: Sequence[Matrix], precision: str, input_power: Floats | None) -> KernelInputs:
    """One matrix, or the experts of a mixture, as our own operators read them. Only a few are held at once."""
    return _kept(weights) or _rounded(weights, precision, input_power)


def _kept(weights: Sequence[Matrix]) -> KernelInputs | None:
    """None unless all have codes of one form."""
    stack, forms, orders = _Stack(len(weights)), set[CodeForm](), []
    for index in range(len(weights)):
        weight = weights[index]
        if not isinstance(weight, QuantizedMatrix) or not (form := code_form(weight)) or forms - {form}:
            return None
        forms.add(form)
        orders.append(np.arange(weight.shape[1]) if weight.order is None else weight.order)
        stack.append(*pack_codes(weight, form))
    table, operands = np.array(orders, np.int64), stack.operands(len(weight), np.zeros(0, np.float32))
    return KernelInputs("Codes", operands, table if (np.diff(table) != 1).any() else None)


def _rounded(weights: Sequence[Matrix], precision: str, input_power: Floats | None) -> KernelInputs:
    # Experts share the rounding of x, and so the factors.
    sampled = [weights[index] for index in range(0, len(weights), -(-len(weights) // _SAMPLED_EXPERTS))]
    bits = 4 if precision == "int4" and not any(isinstance(weight, QuantizedMatrix) for weight in sampled) else 8
    sample = dequantized(joined(list(map(dequantized, sampled)))[0])
    by_column, outputs, stack = column_scales(sample, input_power), len(sampled[0]), _Stack(len(weights))
    for index in range(len(weights)):
        weight = dequantized(weights[index]) if index else sample[:outputs]
        stack.append(*quantize(weight, by_column, bits))
    factors = np.pad(1 / by_column, (0, -len(by_column) % GROUP))
    return KernelInputs(f"Int{bits}", stack.operands(outputs, factors))


class _Stack:
    """Each expert's codes go straight to their place, so that a layer's are never held twice."""

    def __init__(self, num_experts: int) -> None:
        self._codes = np.empty((num_experts, STREAMS, 0), np.uint8)
        self._scales: list[NDArray[np.uint16]] = []

    def append(self, codes: Codes, scales: NDArray[np.uint16]) -> None:
        if not self._scales:
            self._codes = np.empty((len(self._codes), STREAMS, codes.size // STREAMS), np.uint8)
        self._codes[len(self._scales)] = codes.reshape(STREAMS, -1)
        self._scales.append(scales.ravel())

    def operands(self, outputs: int, factors: Floats) -> list[NDArray[Any]]:
        size = max(map(len, self._scales))  # One expert's scales may need more bits than another's.
        scales = np.array([np.pad(each, (0, size - len(each))) for each in self._scales])
        return [self._codes, scales, np.array(outputs, np.int32), factors]


def _dense(graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None) -> str:
    return graph.op("MatMul", x, graph.constant(dequantized(weight).T))


def _own(graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None, *, precision: str) -> str:
    kernel, operands, orders = kernel_inputs([weight], precision, input_power)
    if orders is not None:
        x = graph.op("Gather", x, graph.constant(orders[0]), axis=-1)
    return graph.op(f"MatMul{kernel}", x, *map(graph.constant, operands), domain=DOMAIN)


def _blocked(graph: GraphWriter, x: str, weight: Matrix, input_power: Floats | None = None, *, precision: str) -> str:
    if isinstance(weight, QuantizedMatrix) and (form := code_form(weight)):
        return _blocked_codes(graph, x, as_bytes(weight, form), min(form.block_size, 128))
    bits = 4 if precision == "int4" and not isinstance(weight, QuantizedMatrix) else 8
    floats = dequantized(weight)
    if input_power is not None:
        by_column = column_scales(floats, input_power)
        x, floats = graph.op("Div", x, graph.constant(by_column)), floats * by_column
    return _n_bits(graph, x, floats.shape, bits, BLOCK_SIZE, *quantize_blocks(floats, bits))


def _blocked_codes(graph: GraphWriter, x: str, weight: QuantizedMatrix, block_size: int) -> str:
    if weight.order is not None:
        x = graph.op("Gather", x, graph.constant(weight.order), axis=-1)
    bits, padding = 4 if weight.bits <= 4 else 8, -weight.shape[1] % block_size

    def packed(codes: Codes) -> Codes:
        if bits == 8:
            return codes
        codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
        return np.asarray(codes[:, 0::2] | codes[:, 1::2] << 4, np.uint8)

    scales, zeros = by_block(weight, weight.scales, block_size), zero_points(weight)
    codes = packed(np.pad(weight.codes, [(0, 0), (0, padding)])).reshape(*scales.shape, -1)
    multiply = partial(_n_bits, graph, x, weight.shape, bits, block_size, codes, scales)
    if zeros is not None and (zeros == 1 << bits - 1).all():
        return multiply()
    if zeros is not None and zeros.min() >= 0 and zeros.max() < 1 << bits:
        return multiply(packed(by_block(weight, zeros.astype(np.uint8), block_size)))
    # Zero points that are not codes would take the operator's slow path, so the rest meets the sums of x's blocks.
    assert weight.minimums is not None
    middle = 1 << weight.bits - 1
    rest = weight.minimums + middle * weight.scales
    blocks = graph.op("Reshape", x, graph.ints(-1, rest.shape[1], weight.block_size))
    sums = graph.op("ReduceSum", blocks, graph.ints(2), keepdims=0)
    y = multiply() if weight.bits == bits else multiply(packed(np.full(scales.shape, middle, np.uint8)))
    return graph.op("Add", y, _dense(graph, sums, rest))


def _n_bits(
    graph: GraphWriter, x: str, shape: Sequence[int], bits: int, block_size: int, *operands: NDArray[Any]
) -> str:
    return graph.op(
        "MatMulNBits",
        x,
        *map(graph.constant, operands),
        domain=MICROSOFT,
        N=shape[0],
        K=shape[1],
        bits=bits,
        block_size=block_size,
        accuracy_level=4,  # Activations are rounded to 8 bits too, block by block, so rows do not affect each other.
    )
