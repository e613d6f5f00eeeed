"""What every part of a decoder's graph is made of: projections, norms and the residual stream."""

from functools import partial

import numpy as np

from despina_backends.llm.models.families import ACTIVATIONS
from despina_backends.llm.models.source import DecoderSource
from despina_backends.llm.models.tables import Projection
from despina_backends.runtime.emit.matmul import matmul_for
from despina_backends.runtime.emit.matrix import joined
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN

_SENSITIVE = ("lm_head", "k_proj", "in_proj_b", "shared_expert_gate")
"""For what they save, four bits cost most in the output layer, in grouped heads' keys and values, and in gates."""


class Parts:
    def __init__(
        self,
        graph: GraphWriter,
        source: DecoderSource,
        precision: str = "fp32",
        with_kernels: bool = False,
        input_powers: dict[str, Floats] | None = None,
    ) -> None:
        self.graph, self.source, self.precision, self.with_kernels = graph, source, precision, with_kernels
        self.input_powers = input_powers or {}
        self.matmuls: list[list[Projection]] = []
        """Those that an adapter may change."""
        self._matmul_values: list[tuple[str, str]] = []

    def linear(self, x: str, *names: str) -> str:
        """All the named projections, their outputs side by side, in as few matmuls as can be."""
        graph, source = self.graph, self.source
        y = self.matmul(x, *names)
        self._matmul_values.append((x, y))
        self.matmuls.append([Projection(name, *source.part(f"{name}.weight").shape[::-1]) for name in names])
        if not source.has(f"{names[0]}.bias"):
            return y
        return graph.op("Add", y, graph.constant(np.concatenate([source.weight(f"{name}.bias") for name in names])))

    def matmul(self, x: str, *names: str) -> str:
        precision = "int8" if self.precision == "int4" and names[0].endswith(_SENSITIVE) else self.precision
        matmul, weights = matmul_for(precision, self.with_kernels), joined(list(map(self.source.projection, names)))
        return self.graph.joined([matmul(self.graph, x, each, self.input_powers.get(names[0])) for each in weights])

    def add_adapter_inputs(self) -> None:
        self.graph.input("adapter_scale", np.float32, [])
        for index, (x, y) in enumerate(self._matmul_values):
            self.graph.amend(y, partial(self._add_low_rank, index, x))

    def activate(self, x: str) -> str:
        kind, attributes = ACTIVATIONS[self.source.activation]
        return self.graph.op(kind, x, **attributes)

    def norm_weight(self, name: str) -> Floats:
        return self.source.weight(f"{name}.weight") + np.float32(self.source.family.norm_offset)

    def norm(self, x: str, weight: str | Floats, width: int = 0) -> str:
        """`weight` is a norm's name, or its values. If it is less than `width`, each such run has a norm of its own."""
        graph, values = self.graph, self.norm_weight(weight) if isinstance(weight, str) else weight
        if width > len(values):
            runs = self.norm(graph.op("Reshape", x, graph.ints(-1, len(values))), values)
            return graph.op("Reshape", runs, graph.ints(-1, width))
        return graph.op("SimplifiedLayerNormalization", x, graph.constant(values), axis=-1, epsilon=self.source.epsilon)

    def add_and_norm(self, x: str, residual: str, name: str) -> tuple[str, str]:
        """Returns the normalised sum, and the sum."""
        graph, epsilon = self.graph, self.source.epsilon
        operands = x, residual, graph.constant(self.norm_weight(name))
        if self.with_kernels and self.source.config.hidden_size % 16 == 0:
            outputs = graph.op_with_outputs(2, "AddAndNorm", *operands, graph.scalar(epsilon), domain=DOMAIN)
        else:
            kind = "SkipSimplifiedLayerNormalization"
            outputs = graph.op_with_outputs(4, kind, *operands, domain=MICROSOFT, epsilon=epsilon)
        return outputs[0], outputs[-1]

    def _add_low_rank(self, index: int, x: str, y: str) -> str:
        graph, matmul = self.graph, self.matmuls[index]
        down = graph.input(f"down.{index}", np.float32, [matmul[0].inputs, f"rank_{index}"])
        up = graph.input(f"up.{index}", np.float32, [f"rank_{index}", sum(each.outputs for each in matmul)])
        return graph.op("Add", y, graph.op("MatMul", graph.op("Mul", graph.op("MatMul", x, down), "adapter_scale"), up))


class Residual:
    """The residual stream. An addition waits, so that it can be fused with the norm that follows."""

    def __init__(self, parts: Parts, start: str) -> None:
        self._parts, self._total, self._pending = parts, start, ""

    def add(self, x: str) -> None:
        self._total, self._pending = self.total(), x

    def total(self) -> str:
        if self._pending:
            self._total, self._pending = self._parts.graph.op("Add", self._pending, self._total), ""
        return self._total

    def normed(self, name: str) -> str:
        if not self._pending:
            return self._parts.norm(self._total, name)
        (normed, self._total), self._pending = self._parts.add_and_norm(self._pending, self._total, name), ""
        return normed

    def scale(self, factor: float) -> None:
        self._total = self._parts.graph.scaled(self.total(), factor)

    def narrow(self, rows: str) -> None:
        self._total = self._parts.graph.op("Gather", self.total(), rows)
