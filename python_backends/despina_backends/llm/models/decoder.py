"""Write a decoder as an ONNX graph that updates its KV cache in place.

Tokens are packed. Beside the inputs of its mixers, the graph takes:

    embeddings        [tokens, hidden]  and beside them any DeepStack features, which join the first layers' residual
    wanted            [logit_rows]      the packed tokens whose logits are returned
    positions         [tokens, 3]       only in a family with M-RoPE
    layer_embeddings  [tokens, layers * width]  only in one with per-layer embeddings

It gives `logits`, and in an omni model also `hidden` [tokens, hidden], the states that a talker reads.

`Parts.add_adapter_inputs` makes a second graph of it, over the same weights, where matmul N gains a low-rank term:

    down.N [inputs, rank]    up.N [rank, outputs]    adapter_scale []

A multi-token head is one more layer. At each position it reads the token there and the hidden state before it, and
predicts the next token. The decoder's graph writes its keys and values, and a graph of its own drafts from them.
"""

from dataclasses import replace

import numpy as np

from despina_backends.llm.models.feed_forward import FeedForward
from despina_backends.llm.models.mixers import Mixers
from despina_backends.llm.models.parts import Parts, Residual
from despina_backends.llm.models.source import HEAD_LAYER
from despina_backends.runtime.emit.attention import AttentionForm, AttentionLayer, PagedAttention
from despina_backends.runtime.emit.writer import Progress


class DecoderEmitter:
    def __init__(self, parts: Parts, attention: AttentionForm) -> None:
        self._parts, self._graph, self._source = parts, parts.graph, parts.source
        self.mixers, self._feed_forward = Mixers(parts, attention), FeedForward(parts)
        self._hidden_size: int = parts.source.config.hidden_size
        self._hidden, self._head_offset = "", 0
        """The output layer's input, and where the head's own is in a page of states."""
        self.extra_width = parts.source.num_deepstack_layers * self._hidden_size

    def emit(self, progress: Progress) -> None:
        graph, source, attention = self._graph, self._source, self.mixers.attention
        num_layers = source.config.num_hidden_layers
        shown = None if source.hidden_layer is None else source.hidden_layer % (num_layers + 1)
        keeps_rows = source.has_draft_head or shown == num_layers
        wanted = graph.input("wanted", np.int64, ["logit_rows"])
        embeddings, *deepstack = self._embeddings()
        residual, layer_inputs = Residual(self._parts, embeddings), self._layer_inputs(embeddings)
        if shown == 0:
            self._show(embeddings)
        for layer in progress(range(num_layers)):
            prefix = f"model.layers.{layer}"
            x, projection = self.mixers.emit(
                self._read(residual, prefix, source.family.norms.before_mixer), prefix, layer
            )
            if layer == source.last_writer and not keeps_rows:  # Nothing later reads the other tokens.
                x = graph.op("Gather", x, wanted)
                residual.narrow(wanted)
                for later in (deepstack, layer_inputs):
                    later[layer:] = [graph.op("Gather", each, wanted) for each in later[layer:]]
                if layer < num_layers - 1 and isinstance(attention, PagedAttention):
                    attention.narrow(wanted)
            self._finish_layer(self._parts.linear(x, projection), residual, prefix)
            if layer + 1 == shown < num_layers:
                self._show(residual.total())
            if layer < len(deepstack):
                residual.add(deepstack[layer])
            if layer_inputs:
                self._add_layer_input(layer_inputs[layer], residual, prefix)
            if source.has(f"{prefix}.layer_scalar"):
                residual.scale(source.weight(f"{prefix}.layer_scalar").item())
        self._hidden = residual.normed(f"model.{source.family.final_norm}")
        if shown == num_layers:
            self._show(self._hidden)
        if source.has_draft_head:
            self._head_offset = self.mixers.states.page_bytes
            self._start_head(embeddings, self._hidden, replace(self._head_attention(), num_heads=0))
        if keeps_rows:
            self._hidden = graph.op("Gather", self._hidden, wanted)
        graph.output(self._logits(self._hidden), "logits", ["logit_rows", source.config.vocab_size])

    def emit_draft_head(self, decoder: "DecoderEmitter") -> None:
        """Each chunk is one token. The head's own hidden state stands in for the decoder's, for the next draft."""
        graph, states = self._graph, self.mixers.states
        graph.input("wanted", np.int64, ["logit_rows"])
        embeddings = graph.input("embeddings", np.float32, ["tokens", self._hidden_size])
        states.page_bytes = decoder._head_offset
        x, residual = self._start_head(embeddings, embeddings, self._head_attention())
        output = f"{HEAD_LAYER}.self_attn.{self._source.family.attention_output}"
        self._finish_layer(self._parts.linear(x, output), residual, HEAD_LAYER)
        hidden, states.page_bytes = residual.normed("mtp.norm"), decoder._head_offset
        states.previous(hidden, self._hidden_size)
        logits = graph.borrow(decoder._graph, "logits", {decoder._hidden: hidden})
        graph.output(logits, "logits", ["logit_rows", self._source.config.vocab_size])

    def _embeddings(self) -> list[str]:
        """The first layer's input, and what joins the residual after each of the first layers."""
        given = self._graph.input("embeddings", np.float32, ["tokens", self._hidden_size + self.extra_width])
        return self._graph.split(given, *[self._hidden_size] * (1 + self._source.num_deepstack_layers))

    def _show(self, hidden: str) -> None:
        self._graph.output(self._graph.op("Identity", hidden), "hidden", ["tokens", self._hidden_size])

    def _head_attention(self) -> AttentionLayer:
        """No hidden state comes before the first token. Positions are those of text, which a draft can know."""
        config = self._source.config
        like = self.mixers.settings(f"{HEAD_LAYER}.self_attn", config.layer_types.index("full_attention"))
        rope = like.rope and replace(like.rope, frequencies=like.rope.frequencies.sum(0, keepdims=True))
        return replace(like, index=config.num_hidden_layers, rope=rope, first_seen=1)

    def _start_head(self, embeddings: str, hidden: str, attention: AttentionLayer) -> tuple[str, Residual]:
        parts, before = self._parts, self.mixers.states.previous(hidden, self._hidden_size)
        both = [parts.norm(embeddings, "mtp.pre_fc_norm_embedding"), parts.norm(before, "mtp.pre_fc_norm_hidden")]
        residual = Residual(parts, parts.matmul(self._graph.joined(both), "mtp.fc"))
        x = self._read(residual, HEAD_LAYER, self._source.family.norms.before_mixer)
        return self.mixers.attend(x, f"{HEAD_LAYER}.self_attn", attention), residual

    def _finish_layer(self, mixed: str, residual: Residual, prefix: str) -> None:
        norms = self._source.family.norms
        self._write(mixed, residual, prefix, norms.after_mixer)
        x = self._feed_forward.emit(self._read(residual, prefix, norms.before_mlp), residual, prefix)
        self._write(x, residual, prefix, norms.after_mlp)

    def _read(self, residual: Residual, prefix: str, norm: str) -> str:
        return residual.normed(f"{prefix}.{norm}") if norm else residual.total()

    def _write(self, x: str, residual: Residual, prefix: str, norm: str) -> None:
        x = self._parts.norm(x, f"{prefix}.{norm}") if norm else x
        residual.add(self._graph.scaled(x, self._source.setting("residual_multiplier", 1)))

    def _layer_inputs(self, embeddings: str) -> list[str]:
        parts, graph, config = self._parts, self._graph, self._source.config
        if not (width := self._source.setting("hidden_size_per_layer_input")):
            return []
        whole = config.num_hidden_layers * width
        projected = graph.scaled(parts.linear(embeddings, "model.per_layer_model_projection"), self._hidden_size**-0.5)
        own = graph.scaled(graph.input("layer_embeddings", np.float32, ["tokens", whole]), width**0.5)
        both = graph.op("Add", parts.norm(projected, "model.per_layer_projection_norm", whole), own)
        return graph.split(graph.scaled(both, 0.5**0.5), *[width] * config.num_hidden_layers)

    def _add_layer_input(self, layer_input: str, residual: Residual, prefix: str) -> None:
        parts = self._parts
        gate = parts.activate(parts.linear(residual.total(), f"{prefix}.per_layer_input_gate"))
        x = parts.linear(self._graph.op("Mul", gate, layer_input), f"{prefix}.per_layer_projection")
        self._write(x, residual, prefix, "post_per_layer_input_norm")

    def _logits(self, x: str) -> str:
        graph, source = self._graph, self._source
        logits = self._parts.matmul(graph.scaled(x, 1 / source.setting("logits_scaling", 1)), "lm_head")
        if cap := source.setting("final_logit_softcapping"):
            return graph.scaled(graph.op("Tanh", graph.scaled(logits, 1 / cap)), cap)
        return logits
