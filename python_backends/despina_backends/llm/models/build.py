"""Write a Llama-family decoder as an ONNX graph that updates its KV cache in place. This imports torch.

Tokens are packed. Beside the inputs of its form of attention, the graph takes:

    embeddings  [tokens, hidden]  and beside them any DeepStack features, which join the residual after the first layers
    wanted      [logit_rows]      the packed tokens whose logits are returned
    positions   [tokens, 3]       only in a family with M-RoPE

`add_adapter_inputs` makes a second graph of it, over the same weights, where matmul N gains a low-rank term:

    down.N [inputs, rank]    up.N [rank, outputs]    adapter_scale []
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from despina_backends.core.checkpoint import Checkpoint, scaled_length
from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.models.calibration import SAMPLE, input_powers
from despina_backends.llm.models.families import ACTIVATIONS, FAMILIES, SIGMOID_GATES
from despina_backends.llm.models.shapes import MAX_DECODE_WIDTH, MAX_PREFILL_WIDTH, MAX_ROWS, kv_number_bytes
from despina_backends.llm.models.tables import (
    ADAPTED_GRAPH_FILE,
    EMBEDDINGS_FILE,
    DecoderShape,
    DecoderTables,
    Projection,
)
from despina_backends.llm.tokenizer import load_tokenizer
from despina_backends.runtime.emit.attention import (
    AttentionForm,
    AttentionLayer,
    AxialRotary,
    PaddedAttention,
    PagedAttention,
    StandardAttention,
)
from despina_backends.runtime.emit.matmul import matmul_for
from despina_backends.runtime.emit.standard import Sample, finish_export, write_standard_graph
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter, Progress, layer_progress, write_graph
from despina_backends.runtime.kernels import DOMAIN
from despina_backends.runtime.spec import GRAPH_FILE, Profile, write_shape

_DECODE: Profile = {
    "slots": (1, 1, MAX_ROWS),
    "width": (1, 1, MAX_DECODE_WIDTH),
    "tokens": (1, 1, MAX_ROWS * MAX_DECODE_WIDTH),
    "logit_rows": (1, 1, MAX_ROWS * MAX_DECODE_WIDTH),
}
_PREFILL: Profile = {
    "slots": (1, 1, 1),
    "width": (1, MAX_PREFILL_WIDTH // 2, MAX_PREFILL_WIDTH),
    "tokens": (1, MAX_PREFILL_WIDTH // 2, MAX_PREFILL_WIDTH),
    "logit_rows": (1, 1, MAX_PREFILL_WIDTH),
}
_SAMPLE_CAPACITY = 2 * MAX_DECODE_WIDTH
"""No slot is smaller."""


class DecoderSource(Weights):
    """A checkpoint's tensors and settings. A weightless model of transformers supplies the settings' defaults."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._checkpoint = checkpoint
        whole: Any = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.config: Any = whole.get_text_config()
        self.context_length = scaled_length(self.config.to_dict())
        self._is_tied = any(getattr(config, "tie_word_embeddings", False) for config in (whole, self.config))
        self.num_deepstack_layers = len(getattr(getattr(whole, "vision_config", None), "deepstack_visual_indexes", ()))
        self.family = FAMILIES[self.config.model_type]
        with torch.device("meta"):
            self._model = AutoModel.from_config(self.config, trust_remote_code=False)
        self.head_size: int = self._model.layers[0].self_attn.head_dim
        self.attention_scale: float = self._model.layers[0].self_attn.scaling
        self.activation: str = getattr(self.config, "hidden_activation", None) or self.config.hidden_act

    def output_weight(self) -> Floats:
        tied = self._is_tied and "lm_head.weight" not in self
        return self.weight("model.embed_tokens.weight" if tied else "lm_head.weight")

    @property
    def embedding_scale(self) -> float:
        return self.config.hidden_size**0.5 if self.family.scaled_embeddings else 1.0

    def calibrate(self) -> dict[str, Floats]:
        """The mean square of each projection's inputs, by its name."""
        table = self.stored("model.embed_tokens.weight")
        token_ids = torch.tensor(load_tokenizer(self._checkpoint).encode(SAMPLE.read_text("utf-8")).ids)
        embeddings = table[token_ids[token_ids < len(table)][: self.context_length]].float() * self.embedding_scale
        return input_powers(self._model, self, embeddings, layer_progress("table of activations"))

    def layer_type(self, layer: int) -> str:
        if types := getattr(self.config, "layer_types", None):
            return str(types[layer])
        slides = self.family.windows_all_layers and self.config.sliding_window
        return "sliding_attention" if slides else "full_attention"

    def window(self, layer: int) -> int:
        return int(self.config.sliding_window) if self.layer_type(layer) == "sliding_attention" else 0

    def is_rotated(self, layer: int) -> bool:
        """Whether attention rotates this layer's queries and keys. M-RoPE is applied before it."""
        rotates = getattr(self.config, "no_rope_layers", None)  # Despite its name, it has 1 for those that do.
        return not self.family.has_mrope and (not rotates or bool(rotates[layer]))

    def rotary_tables(self, layer_type: str) -> tuple[Floats, Floats]:
        """Cosines and sines, [positions, head_size / 2]."""
        rotary = type(self._model.rotary_emb)(self.config)
        positions = torch.arange(self.context_length)[None]
        per_type = [layer_type] if layer_type in self.config.rope_parameters else []
        cos, sin = rotary(torch.zeros(1), positions, *per_type)
        return cos[0, :, : self.head_size // 2].numpy(), sin[0, :, : self.head_size // 2].numpy()

    def axial_frequencies(self) -> tuple[Floats, float]:
        """[axes, head_size / 2], and the scale. A step along one axis shows which frequencies are its own."""
        rotary = type(self._model.rotary_emb)(self.config)
        _, sin = rotary(torch.zeros(1), torch.eye(3)[:, None])
        return ((sin[0, :, : self.head_size // 2] != 0) * rotary.inv_freq).numpy(), rotary.attention_scaling


class DecoderEmitter:
    def __init__(
        self, graph: GraphWriter, source: DecoderSource, attention: AttentionForm, precision: str = "fp32"
    ) -> None:
        self._graph = graph
        self._source = source
        self._config = source.config
        self._attention_form = attention
        self._precision = precision
        self._with_kernels = isinstance(attention, PagedAttention)
        is_calibrated = precision == "int4" or (precision == "int8" and self._with_kernels)
        self._input_powers = source.calibrate() if is_calibrated else {}
        self._rotary_tables: dict[str, list[str]] = {}
        self._axial = AxialRotary(graph, *source.axial_frequencies()) if source.family.has_mrope else None
        self._matmul_values: list[tuple[str, str]] = []
        self.matmuls: list[list[Projection]] = []
        is_whole = self._config.hidden_size % 16 == self._config.intermediate_size % 16 == 0
        self._is_fused = self._with_kernels and is_whole

    def emit(self, progress: Progress) -> None:
        graph, num_layers = self._graph, self._config.num_hidden_layers
        graph.input("wanted", np.int64, ["logit_rows"])
        residual, *deepstack = self._embeddings()
        x = self._norm(residual, "model.layers.0.input_layernorm")
        for layer in progress(range(num_layers)):
            prefix, is_last = f"model.layers.{layer}", layer == num_layers - 1
            x = self._attention(x, layer)
            if is_last:  # Nothing after the last attention reads the other tokens.
                x, residual = graph.op("Gather", x, "wanted"), graph.op("Gather", residual, "wanted")
            x = self._linear(x, f"{prefix}.self_attn.o_proj")
            x, residual = self._mlp(x, residual, prefix)
            if layer < len(deepstack):
                deep = graph.op("Gather", deepstack[layer], "wanted") if is_last else deepstack[layer]
                x = graph.op("Add", x, deep)
            following = "model.norm" if is_last else f"model.layers.{layer + 1}.input_layernorm"
            x, residual = self._add_and_norm(x, residual, following)
        graph.output(self._logits(x), "logits", ["logit_rows", self._config.vocab_size])

    def add_adapter_inputs(self) -> None:
        self._graph.input("adapter_scale", np.float32, [])
        for index, (x, y) in enumerate(self._matmul_values):
            self._graph.amend(y, partial(self._add_low_rank, index, x))

    def _embeddings(self) -> list[str]:
        graph, count = self._graph, 1 + self._source.num_deepstack_layers
        joined = graph.input("embeddings", np.float32, ["tokens", count * self._config.hidden_size])
        return graph.op_with_outputs(count, "Split", joined, axis=1, num_outputs=count) if count > 1 else [joined]

    def _add_low_rank(self, index: int, x: str, y: str) -> str:
        graph, matmul = self._graph, self.matmuls[index]
        down = graph.input(f"down.{index}", np.float32, [matmul[0].inputs, f"rank_{index}"])
        up = graph.input(f"up.{index}", np.float32, [f"rank_{index}", sum(each.outputs for each in matmul)])
        return graph.op("Add", y, graph.op("MatMul", graph.op("Mul", graph.op("MatMul", x, down), "adapter_scale"), up))

    def _attention(self, x: str, layer: int) -> str:
        config, source = self._config, self._source
        layer_type = source.layer_type(layer)
        if source.is_rotated(layer) and layer_type not in self._rotary_tables:
            self._rotary_tables[layer_type] = list(map(self._graph.constant, source.rotary_tables(layer_type)))
        settings = AttentionLayer(
            index=layer,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_size=source.head_size,
            scale=source.attention_scale,
            window=source.window(layer),
            softcap=float(getattr(config, "attn_logit_softcapping", None) or 0),
            rotary_tables=self._rotary_tables[layer_type] if source.is_rotated(layer) else [],
        )
        return self._attention_form.emit(self._queries_keys_values(x, f"model.layers.{layer}.self_attn"), settings)

    def _queries_keys_values(self, x: str, prefix: str) -> str:
        graph, config, head_size = self._graph, self._config, self._source.head_size
        names = [f"{prefix}.{each}_proj" for each in "qkv"]
        if self._precision == "int4" and config.num_key_value_heads < config.num_attention_heads:
            packed = graph.op("Concat", self._linear(x, names[0]), self._linear(x, *names[1:]), axis=1)
        else:
            packed = self._linear(x, *names)
        if not (self._source.family.head_norms or self._axial):
            return packed
        query_width, key_width = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
        query, key, value = graph.op_with_outputs(
            3, "Split", packed, graph.ints(query_width, key_width, key_width), axis=1
        )
        if self._source.family.head_norms:
            query, key = self._head_norm(query, f"{prefix}.q_norm"), self._head_norm(key, f"{prefix}.k_norm")
        if self._axial:
            query, key = self._axial.rotate(query), self._axial.rotate(key)
        return graph.op("Concat", query, key, value, axis=1)

    def _mlp(self, attended: str, residual: str, prefix: str) -> tuple[str, str]:
        """Returns the MLP's output, and the residual that it is yet to join."""
        output_norms = self._source.family.output_norms
        if output_norms:
            attended = self._norm(attended, f"{prefix}.post_attention_layernorm")
        norm = "pre_feedforward_layernorm" if output_norms else "post_attention_layernorm"
        x, residual = self._add_and_norm(attended, residual, f"{prefix}.{norm}")
        x = self._linear(self._gated(x, f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"), f"{prefix}.mlp.down_proj")
        return (self._norm(x, f"{prefix}.post_feedforward_layernorm") if output_norms else x), residual

    def _gated(self, x: str, gate: str, up: str) -> str:
        graph = self._graph
        if self._is_fused and (factors := SIGMOID_GATES.get(self._source.activation)):
            settings = graph.constant(np.array(factors, np.float32))
            return graph.op("GatedActivation", self._linear(x, gate, up), settings, domain=DOMAIN)
        activation, attributes = ACTIVATIONS[self._source.activation]
        return graph.op("Mul", graph.op(activation, self._linear(x, gate), **attributes), self._linear(x, up))

    def _logits(self, x: str) -> str:
        graph = self._graph
        logits = self._matmul(x, "lm_head", self._source.output_weight())
        if cap := getattr(self._config, "final_logit_softcapping", None):
            return graph.op("Mul", graph.op("Tanh", graph.op("Div", logits, graph.scalar(cap))), graph.scalar(cap))
        return logits

    def _linear(self, x: str, *names: str) -> str:
        """One matmul for all the named projections, their outputs side by side."""
        graph, source = self._graph, self._source
        weights = {name: source.weight(f"{name}.weight") for name in names}
        y = self._matmul(x, names[0], np.concatenate(list(weights.values())))
        self._matmul_values.append((x, y))
        self.matmuls.append([Projection(name, weight.shape[1], len(weight)) for name, weight in weights.items()])
        if f"{names[0]}.bias" not in source:
            return y
        return graph.op("Add", y, graph.constant(np.concatenate([source.weight(f"{name}.bias") for name in names])))

    def _matmul(self, x: str, name: str, weight: Floats) -> str:
        """For what they save, four bits cost most in the output layer, and in grouped heads' keys and values."""
        is_sensitive = self._precision == "int4" and name.endswith(("lm_head", "k_proj"))
        matmul = matmul_for("int8" if is_sensitive else self._precision, self._with_kernels)
        return matmul(self._graph, x, weight, self._input_powers.get(name))

    def _norm(self, x: str, name: str) -> str:
        epsilon = self._config.rms_norm_eps
        return self._graph.op("SimplifiedLayerNormalization", x, self._norm_weight(name), axis=-1, epsilon=epsilon)

    def _head_norm(self, x: str, name: str) -> str:
        heads = self._graph.op("Reshape", x, self._graph.ints(0, -1, self._source.head_size))
        return self._graph.op("Flatten", self._norm(heads, name), axis=1)

    def _add_and_norm(self, x: str, residual: str, name: str) -> tuple[str, str]:
        """Returns the normalised sum, and the sum."""
        if self._is_fused:
            operands = x, residual, self._norm_weight(name), self._graph.scalar(self._config.rms_norm_eps)
            normed, total = self._graph.op_with_outputs(2, "AddAndNorm", *operands, domain=DOMAIN)
            return normed, total
        normed, _, _, total = self._graph.op_with_outputs(
            4,
            "SkipSimplifiedLayerNormalization",
            x,
            residual,
            self._norm_weight(name),
            domain=MICROSOFT,
            epsilon=self._config.rms_norm_eps,
        )
        return normed, total

    def _norm_weight(self, name: str) -> str:
        return self._graph.constant(self._source.weight(f"{name}.weight") + np.float32(self._source.family.norm_offset))


class DecoderBuilder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = DecoderSource(checkpoint)

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        with write_graph(folder / GRAPH_FILE) as graph:
            attention = (
                PagedAttention(graph, BLOCK_TOKENS, kv_number_bytes(precision))
                if with_kernels
                else PaddedAttention(graph)
            )
            emitter = DecoderEmitter(graph, self._source, attention, precision)
            emitter.emit(layer_progress(f"{precision} graph"))
        emitter.add_adapter_inputs()
        graph.save(folder / ADAPTED_GRAPH_FILE)
        self._write_tables(emitter, folder)

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            emitter = DecoderEmitter(graph, self._source, StandardAttention(graph))  # The writer narrows its weights.
            emitter.emit(layer_progress(f"{precision} decoder"))
        self._write_tables(emitter, folder)
        tables = DecoderTables(folder)
        in_place = {f"present.{index}": f"past.{index}" for index in range(2 * tables.shape.num_layers)}
        cases = [(_DECODE, _sample(tables, [0, 3], 2)), (_PREFILL, _sample(tables, [0], MAX_DECODE_WIDTH + 4))]
        finish_export(folder, cases, in_place)

    def _write_tables(self, emitter: DecoderEmitter, folder: Path) -> None:
        source = self._source
        config, table = source.config, source.stored("model.embed_tokens.weight")
        table = table.view(torch.uint16) if table.dtype == torch.bfloat16 else table
        np.save(folder / EMBEDDINGS_FILE, table.numpy())
        shape = DecoderShape(
            num_layers=config.num_hidden_layers,
            num_kv_heads=config.num_key_value_heads,
            head_size=source.head_size,
            vocab_size=config.vocab_size,
            context_length=source.context_length,
            embedding_scale=source.embedding_scale,
            matmuls=emitter.matmuls,
            windows=list(map(source.window, range(config.num_hidden_layers))),
            has_mrope=source.family.has_mrope,
            num_deepstack_layers=source.num_deepstack_layers,
        )
        write_shape(folder, shape)


def _sample(tables: DecoderTables, starts: list[int], width: int) -> Sample:
    shape, positions = tables.shape, np.add.outer(starts, np.arange(width))
    token_ids = np.random.default_rng(0).integers(min(shape.vocab_size, 5000), size=positions.size)
    cache = np.zeros((len(starts), shape.num_kv_heads, _SAMPLE_CAPACITY, shape.head_size))
    return {f"past.{index}": cache for index in range(2 * shape.num_layers)} | {
        "embeddings": tables.embed(token_ids.tolist()),
        "positions": positions.reshape(-1, 1).repeat(3, 1),
        "position_ids": positions,
        "starts": np.array(starts),
        "key_positions": np.arange(positions.max() + 1),
        "wanted": np.array([1, positions.size - 1]),
    }
