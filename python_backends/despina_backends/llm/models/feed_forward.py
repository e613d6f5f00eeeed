"""The part of a decoder's layer that takes each token alone: a gated MLP, a mixture of experts, or both."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from despina_backends.llm.models.families import SIGMOID_GATES, Mlp
from despina_backends.llm.models.parts import Parts, Residual
from despina_backends.llm.models.source import gates_first
from despina_backends.runtime.emit.experts import expert_matmul_for
from despina_backends.runtime.emit.matrix import Matrix, dequantized
from despina_backends.runtime.emit.writer import MICROSOFT
from despina_backends.runtime.kernels import DOMAIN


class FeedForward:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._graph, self._source = parts, parts.graph, parts.source

    def emit(self, x: str, residual: Residual, prefix: str) -> str:
        """`x` is the residual, after any norm."""
        graph, source, family = self._graph, self._source, self._source.family
        block = f"{prefix}.{family.experts.name}".rstrip(".")
        if source.has(f"{prefix}.pre_feedforward_layernorm_2"):
            return self._side_by_side(x, residual.total(), prefix)
        outputs = []
        if source.has(f"{prefix}.{family.mlp.name}.{family.mlp.down}"):
            outputs.append(self._mlp(x, prefix, family.mlp))
        if source.has(f"{block}.shared_expert"):
            gate = graph.op("Sigmoid", self._parts.linear(x, f"{block}.shared_expert_gate"))
            outputs.append(graph.op("Mul", self._mlp(x, block, Mlp("shared_expert")), gate))
        if source.has(f"{block}.experts"):
            outputs.append(self._experts(x, block, *self._route(x, block)))
        return reduce(lambda total, each: graph.op("Add", total, each), outputs)

    def _side_by_side(self, x: str, residual: str, prefix: str) -> str:
        """Gemma 4's: the MLP, the router and the experts each have norms of their own."""
        parts, graph, source = self._parts, self._graph, self._source
        scale = source.weight(f"{prefix}.router.scale") * np.float32(source.config.hidden_size**-0.5)
        shares, chosen = self._route(parts.norm(residual, scale), prefix)
        own = graph.op("Gather", graph.constant(source.weight(f"{prefix}.router.per_expert_scale")), chosen)
        routed = parts.norm(residual, f"{prefix}.pre_feedforward_layernorm_2")
        both = (
            self._mlp(x, prefix, source.family.mlp),
            self._experts(routed, prefix, graph.op("Mul", shares, own), chosen),
        )
        normed = (parts.norm(y, f"{prefix}.post_feedforward_layernorm_{index}") for index, y in enumerate(both, 1))
        return graph.op("Add", *normed)

    def _mlp(self, x: str, prefix: str, mlp: Mlp) -> str:
        down = f"{prefix}.{mlp.name}.{mlp.down}"
        both = self._parts.linear(x, *(f"{prefix}.{mlp.name}.{name}" for name in mlp.gate_and_up))
        return self._parts.linear(self._gated(both, self._source.part(down).in_features), down)

    def _gated(self, both: str, width: int) -> str:
        """`both` has the gates, and then the ups."""
        graph, factors = self._graph, SIGMOID_GATES.get(self._source.activation)
        limit = self._source.setting("swiglu_limit")
        if self._parts.with_kernels and factors and width % 16 == 0 and not limit:
            return graph.op("GatedActivation", both, graph.constant(np.array(factors, np.float32)), domain=DOMAIN)
        gate, up = graph.split(both, width, width)
        if not limit:
            return graph.op("Mul", self._parts.activate(gate), up)
        gate = graph.op("Clip", gate, "", graph.scalar(limit))
        up = graph.op("Add", graph.op("Clip", up, graph.scalar(-limit), graph.scalar(limit)), graph.scalar(1))
        alpha = self._source.config.swiglu_alpha
        return graph.op("Mul", graph.op("QuickGelu", gate, domain=MICROSOFT, alpha=alpha), up)

    def _route(self, x: str, block: str) -> tuple[str, str]:
        """Each token's shares and experts, [tokens, k]. A router stays in floats, since a near tie decides much."""
        graph, source = self._graph, self._source
        name = f"{block}.{source.family.experts.router}"
        scores = graph.op("MatMul", x, graph.constant(dequantized(source.projection(name)).T))
        if source.has(f"{name}.bias"):
            scores = graph.op("Add", scores, graph.constant(source.weight(f"{name}.bias")))
        scores = ranks = graph.op("Sigmoid" if source.family.experts.has_sigmoid else "Softmax", scores)
        if source.has(f"{block}.expert_bias"):
            ranks = graph.op("Add", scores, graph.constant(source.weight(f"{block}.expert_bias")))
        shares, chosen = graph.op_with_outputs(2, "TopK", ranks, graph.ints(self._num_chosen), axis=1)
        if ranks != scores:
            shares = graph.op("GatherElements", scores, chosen, axis=1)
        if getattr(source.part(name), "norm_topk_prob", True):
            shares = graph.op("Div", shares, graph.op("ReduceSum", shares, graph.ints(1)))
        return graph.scaled(shares, source.setting("routed_scaling_factor", 1)), chosen

    @property
    def _num_chosen(self) -> int:
        return int(self._source.setting("top_k_experts") or self._source.config.num_experts_per_tok)

    def _experts(self, x: str, block: str, shares: str, chosen: str) -> str:
        graph, source, prefix = self._graph, self._source, f"{block}.experts"
        hidden_size, count = source.config.hidden_size, self._num_chosen
        width = source.part(f"{prefix}.down_proj")[0].numel() // hidden_size
        both = self._expert_linear(graph.op("Unsqueeze", x, graph.ints(1)), chosen, prefix, "gate_up_proj")
        gated = self._gated(graph.op("Reshape", both, graph.ints(-1, 2 * width)), width)
        y = self._expert_linear(graph.op("Reshape", gated, graph.ints(-1, count, width)), chosen, prefix, "down_proj")
        mixed = graph.op("MatMul", graph.op("Unsqueeze", shares, graph.ints(1)), y)
        return graph.op("Squeeze", mixed, graph.ints(1))

    def _expert_linear(self, x: str, chosen: str, prefix: str, name: str) -> str:
        parts, graph, source = self._parts, self._graph, self._source
        matmul, power = (
            expert_matmul_for(parts.precision, parts.with_kernels),
            parts.input_powers.get(f"{prefix}.{name}"),
        )
        num_experts, num_pieces = len(source.part(f"{prefix}.{name}")), len(source.expert(prefix, name, 0))
        stacks = (
            _Lazy(num_experts, lambda index, piece=piece: source.expert(prefix, name, index)[piece])  # type: ignore[misc]
            for piece in range(num_pieces)
        )
        y = graph.joined([matmul(graph, x, chosen, stack, power) for stack in stacks])
        if not source.has(f"{prefix}.{name}_bias"):
            return y
        bias = source.weight(f"{prefix}.{name}_bias")
        if source.family.experts.is_interleaved and name == "gate_up_proj":
            bias = bias[:, gates_first(bias.shape[1])]
        return graph.op("Add", y, graph.op("Gather", graph.constant(bias), chosen))


class _Lazy(Sequence[Matrix]):
    def __init__(self, length: int, read: Callable[[int], Matrix]) -> None:
        self._indices, self._read = range(length), read

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._indices[index])
