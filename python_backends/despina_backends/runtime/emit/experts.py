"""The forms that the matmul of a mixture of experts takes in a graph."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
from onnx import TensorProto

from despina_backends.runtime.emit.matmul import MatMul, kernel_inputs, matmul_for
from despina_backends.runtime.emit.matrix import Matrix, dequantized
from despina_backends.runtime.emit.standard import StandardWriter, narrowed
from despina_backends.runtime.emit.writer import Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN


class ExpertMatMul(Protocol):
    def __call__(
        self, graph: GraphWriter, x: str, chosen: str, weights: Sequence[Matrix], input_power: Floats | None = None
    ) -> str:
        """Emits `x[token, slot] @ weights[chosen[token, slot]].T`, as [tokens, k, outputs].

        `chosen` is int64 [tokens, k], and no token names an expert twice. `x` is [tokens, k, inputs], or
        [tokens, 1, inputs] if a token's experts share a row. `weights` may read each expert when it is indexed.
        """


def expert_matmul_for(precision: str, with_kernels: bool = False) -> ExpertMatMul:
    if with_kernels and precision != "fp32":
        return partial(_own, precision=precision)
    return partial(_plain, matmul=matmul_for(precision))


def _own(
    graph: GraphWriter,
    x: str,
    chosen: str,
    weights: Sequence[Matrix],
    input_power: Floats | None = None,
    *,
    precision: str,
) -> str:
    kernel, operands, orders = kernel_inputs(weights, precision, input_power)
    if orders is not None:
        x = graph.op(
            "GatherElements", _per_slot(graph, x, chosen), graph.op("Gather", graph.constant(orders), chosen), axis=2
        )
    return graph.op(f"Experts{kernel}", x, *map(graph.constant, operands), chosen, domain=DOMAIN)


def _plain(
    graph: GraphWriter,
    x: str,
    chosen: str,
    weights: Sequence[Matrix],
    input_power: Floats | None = None,
    *,
    matmul: MatMul,
) -> str:
    """Sort the rows by expert, and give each expert a matmul. One with no rows reads nothing."""
    if isinstance(graph, StandardWriter):
        return _batched(graph, x, chosen, weights)
    num_experts, inputs = len(weights), weights[0].shape[1]
    experts = graph.op("Reshape", chosen, graph.ints(-1))
    # TopK refuses to choose from nothing, so each pair counts the pairs that go before it.
    hits = _matches(graph, experts, graph.constant(np.arange(num_experts)[:, None]), TensorProto.INT64)
    running = graph.op("CumSum", graph.op("Reshape", hits, graph.ints(-1)), graph.constant(np.array(0)), exclusive=1)
    before = graph.op("Reshape", running, graph.op("Shape", hits), allowzero=1)
    places = graph.op("GatherElements", before, graph.op("Unsqueeze", experts, graph.ints(0)))
    rows = graph.op("Reshape", _per_slot(graph, x, chosen), graph.ints(-1, inputs))
    rows = graph.op("ScatterND", rows, graph.op("Transpose", places), rows)
    counts = graph.op("ReduceSum", hits, graph.ints(1), keepdims=0)
    parts = graph.op_with_outputs(num_experts, "Split", rows, counts)
    products = [matmul(graph, part, weights[expert], input_power) for expert, part in enumerate(parts)]
    places = graph.op("Reshape", places, graph.op("Shape", chosen), allowzero=1)
    return graph.op("Gather", graph.op("Concat", *products, axis=0), places)


def _batched(graph: StandardWriter, x: str, chosen: str, weights: Sequence[Matrix]) -> str:
    """For TensorRT, where no shape may depend on a value: every token meets each expert that the step may use.

    Those are as many as the step has pairs of a token and an expert, or all, so decode reads few.
    """
    num_experts, (outputs, inputs) = len(weights), weights[0].shape
    stack = np.empty((num_experts, inputs, outputs), graph.narrow)
    for expert in range(num_experts):
        stack[expert] = narrowed(dequantized(weights[expert]).T, graph.narrow)
    pairs = graph.op("Unsqueeze", chosen, graph.ints(2))
    hits = _matches(graph, pairs, graph.constant(np.arange(num_experts)), TensorProto.FLOAT)
    is_used = graph.op("ReduceMax", hits, graph.ints(0, 1), keepdims=0)
    _, used_first = graph.op_with_outputs(2, "TopK", is_used, graph.ints(num_experts))
    num_pairs = graph.op("Shape", graph.op("Reshape", chosen, graph.ints(-1)))
    used = graph.op("Slice", used_first, graph.ints(0), graph.op("Min", num_pairs, graph.ints(num_experts)))
    hits = _matches(graph, pairs, used, TensorProto.FLOAT)  # [tokens, k, used]
    slots, places = (graph.op("ArgMax", hits, axis=axis, keepdims=0) for axis in (1, 2))
    rows = _picked(graph, _per_slot(graph, x, chosen), slots)  # [tokens, used, inputs]
    y = graph.op("MatMul", graph.op("Transpose", rows, perm=[1, 0, 2]), graph.op("Gather", graph.constant(stack), used))
    return _picked(graph, graph.op("Transpose", y, perm=[1, 0, 2]), places)


def _matches(graph: GraphWriter, left: str, right: str, dtype: int) -> str:
    return graph.op("Cast", graph.op("Equal", left, right), to=dtype)


def _per_slot(graph: GraphWriter, x: str, chosen: str) -> str:
    return graph.op("Expand", x, graph.op("Concat", graph.op("Shape", chosen), graph.ints(1), axis=0))


def _picked(graph: GraphWriter, rows: str, indices: str) -> str:
    """`rows[token, indices[token]]`."""
    return graph.op("GatherND", rows, graph.op("Unsqueeze", indices, graph.ints(2)), batch_dims=1)
