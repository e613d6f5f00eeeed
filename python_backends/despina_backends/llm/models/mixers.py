"""The part of a decoder's layer that looks at other tokens: attention, a gated DeltaNet or a short convolution."""

import numpy as np

from despina_backends.llm.models.parts import Parts
from despina_backends.runtime.emit.attention import AttentionForm, AttentionLayer
from despina_backends.runtime.emit.recurrent import RecurrentStates


class Mixers:
    def __init__(self, parts: Parts, attention: AttentionForm) -> None:
        self._parts, self._graph, self._source = parts, parts.graph, parts.source
        self.attention = attention
        self.states = RecurrentStates(parts.graph)

    def emit(self, x: str, prefix: str, layer: int) -> tuple[str, str]:
        """Returns the mixed values, and the name of the projection that is to follow."""
        if self._source.has(name := f"{prefix}.linear_attn"):
            return self._delta_net(x, name), f"{name}.out_proj"
        if self._source.has(name := f"{prefix}.conv"):
            return self._short_convolution(x, name), f"{name}.out_proj"
        name = f"{prefix}.self_attn"
        return self.attend(x, name, self.settings(name, layer)), f"{name}.{self._source.family.attention_output}"

    def settings(self, prefix: str, layer: int) -> AttentionLayer:
        source, module = self._source, self._source.part(prefix)
        return AttentionLayer(
            index=source.writer_of(layer),
            num_heads=source.config.num_attention_heads,
            num_kv_heads=source.config.num_attention_heads // module.num_key_value_groups,
            head_size=module.head_dim,
            scale=module.scaling,
            window=source.window(layer),
            softcap=float(source.setting("attn_logit_softcapping", 0)),
            rope=source.rope_of(layer),
            sinks=source.weight(f"{prefix}.sinks") if source.has(f"{prefix}.sinks") else None,
            sees_image=source.layer_type(layer) in source.image_layer_types,
            is_shared=layer > source.last_writer,
        )

    def attend(self, x: str, prefix: str, layer: AttentionLayer) -> str:
        """With no heads, the layer only writes its keys and values."""
        parts, graph, source, family = self._parts, self._graph, self._source, self._source.family
        names = [name for each in family.queries_keys_values if source.has(name := f"{prefix}.{each}")]
        norms = [name for each in family.head_norms if source.has(name := f"{prefix}.{each}")]
        if not layer.num_heads:
            keys, values = graph.split(parts.linear(x, *names[1:]), *layer.widths[1:])
            return self.attention.emit(graph.joined([parts.norm(keys, norms[1], layer.widths[1]), values]), layer)
        if parts.precision == "int4" and layer.num_kv_heads < layer.num_heads and len(names) > 1:
            packed = graph.joined([parts.linear(x, names[0]), parts.linear(x, *names[1:])])
        else:
            packed = parts.linear(x, *names)
        growth = source.config.rope_parameters.get("llama_4_scaling_beta")
        if not (norms or growth):
            return self.attention.emit(packed, layer)
        query, *others = graph.split(packed, *(source.part(name).out_features for name in names))
        if family.has_output_gate:
            heads = graph.op("Reshape", query, graph.ints(-1, 2 * layer.head_size))
            halves = graph.split(heads, layer.head_size, layer.head_size)
            query, gate = (graph.op("Reshape", half, graph.ints(-1, layer.widths[0])) for half in halves)
        pieces = [query, *others, *others][: 3 if others else 1]  # With no projection for values, they are the keys'.
        for index, name in enumerate(norms):
            pieces[index] = parts.norm(pieces[index], name, layer.widths[index])
        if family.has_value_norm and others:
            pieces[2] = parts.norm(pieces[2], np.ones(layer.head_size, np.float32), layer.widths[2])
        if growth:
            pieces[0] = graph.op("Mul", pieces[0], self._query_scales(growth))
        attended = self.attention.emit(graph.joined(pieces), layer)
        return graph.op("Mul", attended, graph.op("Sigmoid", gate)) if family.has_output_gate else attended

    def _query_scales(self, growth: float) -> str:
        """Queries grow with the logarithm of how many original contexts lie behind them."""
        graph, original = self._graph, self._source.config.rope_parameters["original_max_position_embeddings"]
        scales = 1 + growth * np.log1p(np.arange(self._source.context_length // original + 1, dtype=np.float32))
        laps = graph.op("Div", self.attention.positions(), graph.ints(original))
        return graph.op("Gather", graph.constant(scales[:, None]), laps)

    def _delta_net(self, x: str, prefix: str) -> str:
        parts, source, module = self._parts, self._source, self._source.part(prefix)
        mixed, gate = self._graph.split(
            parts.linear(x, f"{prefix}.in_proj_qkv", f"{prefix}.in_proj_z"), module.conv_dim, module.value_dim
        )
        gates = self._graph.joined([gate, parts.linear(x, f"{prefix}.in_proj_b", f"{prefix}.in_proj_a")])
        mixed = self.states.convolution(mixed, source.weight(f"{prefix}.conv1d.weight")[:, 0], has_silu=True)
        rates = np.stack([np.exp(source.weight(f"{prefix}.A_log")), source.weight(f"{prefix}.dt_bias")])
        norm = source.weight(f"{prefix}.norm.weight")  # The one norm with no offset.
        return self.states.delta_net(mixed, gates, module.num_k_heads, module.head_k_dim, rates, norm, source.epsilon)

    def _short_convolution(self, x: str, prefix: str) -> str:
        graph, source = self._graph, self._source
        before, after, x = graph.split(self._parts.linear(x, f"{prefix}.in_proj"), *[source.config.hidden_size] * 3)
        x = self.states.convolution(graph.op("Mul", before, x), source.weight(f"{prefix}.conv.weight")[:, 0])
        if source.has(f"{prefix}.conv.bias"):
            x = graph.op("Add", x, graph.constant(source.weight(f"{prefix}.conv.bias")))
        return graph.op("Mul", after, x)
