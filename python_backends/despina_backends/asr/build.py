"""Write Whisper's two graphs, for the CPU or as exports. This imports torch.

The encoder takes one window of audio, and gives each decoder layer N its keys and values:

    features   [1, mels, frames]
    sources    [audio_positions]                     which of the convolutions' outputs stands at each
    keys.N     [heads, head_size, audio_positions]
    values.N   [heads, audio_positions, head_size]

On the CPU it computes rows, each of which may stand for several positions. So `sources` is [rows], and it also takes:

    positions  [rows]                                where each row lies
    rows       [audio_positions]                     which row gives each position its keys and values

The decoder takes the keys and values, and either a whole prompt or one more token:

    token_ids, positions   [tokens]
    past.N, present.N      [1, heads, length, head_size]              keys at even N, and values at odd
    logits                 [1, vocabulary]                            after the last token
    alignment              [aligned heads, tokens, audio_positions]   those heads' cross-attention weights

In the decoder's export `length` is the whole context, and `present.N` is `past.N`, written in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from despina_backends.asr.features import WINDOW_FRAMES
from despina_backends.asr.model import DECODER_FILE, FILTERS_FILE, WhisperShape
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.runtime.emit.matmul import MatMul, matmul_for
from despina_backends.runtime.emit.standard import Sample, finish_export, write_standard_graph
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter, write_graph
from despina_backends.runtime.spec import GRAPH_FILE, write_shape

_EPSILON = 1e-5
_PATTERN_SIZE = 1009
"""A sample's keys repeat so many random values, so that the reference compresses."""


@dataclass
class WhisperEmitter:
    graph: GraphWriter
    config: Any
    weight: Callable[[str], Floats]
    matmul: MatMul
    dtype: DTypeLike = np.float32
    """Of all keys and values."""

    def __post_init__(self) -> None:
        heads, positions = self.config.decoder_attention_heads, self.config.max_source_positions
        self._head_size = self.config.d_model // heads
        self._keys, self._values = (heads, self._head_size, positions), (heads, positions, self._head_size)

    def encoder(self, with_rows: bool = False) -> None:
        graph, config = self.graph, self.config
        x = graph.input("features", np.float32, [1, config.num_mel_bins, "frames"])
        for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
            x = graph.op("Conv", x, *self._parameters(name), pads=[1, 1], strides=[stride])
            x = graph.op("Gelu", x, domain=MICROSOFT)
        x = graph.op("Transpose", graph.op("Squeeze", x, graph.ints(0)))
        x = graph.op("Gather", x, graph.input("sources", np.int64, ["num_rows" if with_rows else "audio_positions"]))
        places, rows = self._constant("encoder.embed_positions.weight"), ""
        if with_rows:
            places = graph.op("Gather", places, graph.input("positions", np.int64, ["num_rows"]))
            rows = graph.input("rows", np.int64, [config.max_source_positions])
        x, heads = graph.op("Add", x, places), config.encoder_attention_heads
        for index in range(config.encoder_layers):
            x, _ = self._self_attention(x, f"encoder.layers.{index}.self_attn", heads, [], rows)
            x = self._feed_forward(x, f"encoder.layers.{index}")
        encoded = self._norm(x, "encoder.layer_norm")
        for index in range(config.decoder_layers):
            name = f"decoder.layers.{index}.encoder_attn"
            keys, values = self._linear(encoded, f"{name}.k_proj"), self._affine(encoded, f"{name}.v_proj")
            keys, values = (graph.op("Gather", each, rows) if rows else each for each in (keys, values))
            graph.output(self._by_head(keys, [1, 2, 0]), f"keys.{index}", self._keys, self.dtype)
            graph.output(self._by_head(values, [1, 0, 2]), f"values.{index}", self._values, self.dtype)

    def decoder(self, aligned_heads: list[tuple[int, int]]) -> None:
        graph = self.graph
        embedded = [
            graph.op("Gather", self._constant(f"decoder.{table}.weight"), graph.input(name, np.int64, ["tokens"]))
            for table, name in (("embed_tokens", "token_ids"), ("embed_positions", "positions"))
        ]
        x, alignments = graph.op("Add", *map(graph.widened, embedded)), []
        for index in range(self.config.decoder_layers):
            layer = f"decoder.layers.{index}"
            x = self._cached_attention(x, f"{layer}.self_attn", (2 * index, 2 * index + 1))
            x, attention = self._cross_attention(x, index)
            if aligned := [head for at, head in aligned_heads if at == index]:
                alignments.append(graph.op("Gather", attention, graph.ints(*aligned)))
            x = self._feed_forward(x, layer)
        last = self._norm(graph.op("Gather", x, graph.ints(-1)), "decoder.layer_norm")
        graph.output(self._linear(last, "proj_out"), "logits", [1, "vocabulary"])
        if alignments:
            graph.output(graph.op("Concat", *alignments, axis=0), "alignment", ["aligned", "tokens", "audio_positions"])

    def _cached_attention(self, x: str, name: str, cache_ids: tuple[int, int]) -> str:
        graph, heads = self.graph, self.config.decoder_attention_heads
        pasts = [graph.input(f"past.{each}", np.float32, [1, heads, "past", "head_size"]) for each in cache_ids]
        x, presents = self._self_attention(x, name, heads, pasts)
        for each, present in zip(cache_ids, presents, strict=True):
            graph.output(present, f"present.{each}", [1, heads, "present", "head_size"])
        return x

    def _self_attention(self, x: str, name: str, heads: int, pasts: list[str], rows: str = "") -> tuple[str, list[str]]:
        """With `pasts` it is causal, and also gives what they become."""
        graph, weight = self.graph, np.concatenate([self.weight(f"{name}.{each}_proj.weight") for each in "qkv"])
        joined = self.matmul(graph, self._norm(x, f"{name}_layer_norm"), weight)
        parts = graph.op_with_outputs(3, "Split", graph.op("Unsqueeze", joined, graph.ints(0)), axis=2, num_outputs=3)
        if rows:
            parts = [parts[0], *(graph.op("Gather", each, rows, axis=1) for each in parts[1:])]
        query_bias, value_bias = self.weight(f"{name}.q_proj.bias"), self.weight(f"{name}.v_proj.bias")
        attended, *presents = graph.op_with_outputs(
            1 + len(pasts),
            "MultiHeadAttention",
            *parts,
            graph.constant(np.concatenate([query_bias, np.zeros_like(query_bias), value_bias])),
            *(["", "", *pasts] if pasts else []),
            domain=MICROSOFT,
            num_heads=heads,
            unidirectional=int(bool(pasts)),
        )
        attended = graph.op("Squeeze", attended, graph.ints(0))
        return graph.op("Add", x, self._affine(attended, f"{name}.out_proj")), presents

    def _cross_attention(self, x: str, index: int) -> tuple[str, str]:
        """In plain operators, since words are timed by its weights, which it also gives."""
        graph, name = self.graph, f"decoder.layers.{index}.encoder_attn"
        keys = graph.input(f"keys.{index}", self.dtype, self._keys)
        values = graph.input(f"values.{index}", self.dtype, self._values)
        scale = graph.scalar(self._head_size**-0.5)
        queries = graph.op("Mul", self._affine(self._norm(x, f"{name}_layer_norm"), f"{name}.q_proj"), scale)
        attention = graph.op("Softmax", graph.op("MatMul", self._by_head(queries, [1, 0, 2]), keys))
        attended = graph.op("Flatten", graph.op("Transpose", graph.op("MatMul", attention, values), perm=[1, 0, 2]))
        return graph.op("Add", x, self._affine(attended, f"{name}.out_proj")), attention

    def _feed_forward(self, x: str, layer: str) -> str:
        wide = self._linear(self._norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
        active = self.graph.op("BiasGelu", wide, self._constant(f"{layer}.fc1.bias"), domain=MICROSOFT)
        return self.graph.op("Add", x, self._affine(active, f"{layer}.fc2"))

    def _norm(self, x: str, name: str) -> str:
        """The runtime's operator that also adds the residual is three times as slow as the parts."""
        return self.graph.op("LayerNormalization", x, *self._parameters(name), epsilon=_EPSILON)

    def _by_head(self, x: str, order: list[int]) -> str:
        """`order` rearranges [rows, heads, head_size]."""
        split = self.graph.op("Reshape", x, self.graph.ints(0, self.config.decoder_attention_heads, -1))
        return self.graph.op("Transpose", split, perm=order)

    def _affine(self, x: str, name: str) -> str:
        return self.graph.op("Add", self._linear(x, name), self._constant(f"{name}.bias"))

    def _linear(self, x: str, name: str) -> str:
        return self.matmul(self.graph, x, self.weight(f"{name}.weight"))

    def _parameters(self, name: str) -> tuple[str, str]:
        return self._constant(f"{name}.weight"), self._constant(f"{name}.bias")

    def _constant(self, name: str) -> str:
        return self.graph.constant(self.weight(name))


class ExportedDecoderEmitter(WhisperEmitter):
    """Its KV cache has one shape and never moves, so a step copies nothing and needs no new plan."""

    def _cached_attention(self, x: str, name: str, cache_ids: tuple[int, int]) -> str:
        graph, normal = self.graph, self._norm(x, f"{name}_layer_norm")
        shape = [1, self.config.decoder_attention_heads, self.config.max_target_positions, self._head_size]
        parts = [(self._linear if each == "k" else self._affine)(normal, f"{name}.{each}_proj") for each in "qkv"]
        queries, *new = (graph.op("Unsqueeze", self._by_head(part, [1, 0, 2]), graph.ints(0)) for part in parts)
        presents = []
        for each, part in zip(cache_ids, new, strict=True):
            present = graph.op("TensorScatter", graph.input(f"past.{each}", self.dtype, shape), part, self._start)
            presents.append(graph.output(present, f"present.{each}", shape, self.dtype))
        attended = graph.op("Transpose", graph.op("Attention", queries, *presents, self._mask), perm=[0, 2, 1, 3])
        return graph.op("Add", x, self._affine(graph.op("Flatten", attended, axis=2), f"{name}.out_proj"))

    @cached_property
    def _start(self) -> str:
        return self.graph.op("Gather", "positions", self.graph.ints(0))

    @cached_property
    def _mask(self) -> str:
        """[1, 1, tokens, length]"""
        graph = self.graph
        places = graph.constant(np.arange(self.config.max_target_positions))
        return graph.op("GreaterOrEqual", graph.op("Unsqueeze", "positions", graph.ints(0, 1, 3)), places)


class WhisperBuilder:
    """Its export is the encoder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = config = WhisperConfig.from_dict(checkpoint.read("config.json"))
        if config.activation_function != "gelu" or 2 * config.max_source_positions != WINDOW_FRAMES:
            raise ValueError("only a Whisper with GELU and a window of 30 seconds is served")
        self._weights = Weights(checkpoint, lambda name: name.removeprefix("model."))
        listed = checkpoint.read("generation_config.json").get("alignment_heads") or []
        # A distilled checkpoint may still list its teacher's heads.
        are_own = all(layer < config.decoder_layers and head < config.decoder_attention_heads for layer, head in listed)
        self._aligned = listed if are_own else []
        self._shape = WhisperShape(
            num_layers=config.decoder_layers,
            num_heads=config.decoder_attention_heads,
            head_size=config.d_model // config.decoder_attention_heads,
            context_length=config.max_target_positions,
            vocab_size=config.vocab_size,
            can_align=bool(self._aligned),
            language_names=LANGUAGES,
        )

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        matmul = matmul_for(precision, with_kernels)
        with write_graph(folder / GRAPH_FILE) as graph:
            WhisperEmitter(graph, self._config, self._weight, matmul).encoder(with_rows=True)
        with write_graph(folder / DECODER_FILE, "decoder.bin") as graph:
            WhisperEmitter(graph, self._config, self._weight, matmul).decoder(self._aligned)
        self._describe(folder)

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            WhisperEmitter(graph, self._config, self._weight, matmul_for("fp32"), graph.narrow).encoder()
        self._describe(folder)
        frames, length = WINDOW_FRAMES, self._config.max_source_positions
        features = np.random.default_rng(0).uniform(-1, 1, (1, self._config.num_mel_bins, frames))
        profile = {"frames": (frames, frames, frames), "audio_positions": (length, length, length)}
        finish_export(folder, [(profile, {"features": features, "sources": np.arange(length)})])

    def _describe(self, folder: Path) -> None:
        filters = WhisperFeatureExtractor(self._config.num_mel_bins).mel_filters
        np.save(folder / FILTERS_FILE, filters.astype(np.float32))
        write_shape(folder, self._shape)

    def _weight(self, name: str) -> Floats:
        is_tied = name == "proj_out.weight" and name not in self._weights
        return self._weights.weight("decoder.embed_tokens.weight" if is_tied else name)


class DecoderExporter(WhisperBuilder):
    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            emitter = ExportedDecoderEmitter(graph, self._config, self._weight, matmul_for("fp32"), graph.narrow)
            emitter.decoder(self._aligned)
        shape, random = self._shape, np.random.default_rng(0)
        heads, size, length = shape.num_heads, shape.head_size, shape.context_length
        in_place = {f"present.{index}": f"past.{index}" for index in range(2 * shape.num_layers)}
        state = dict.fromkeys(in_place.values(), np.zeros((1, heads, length, size), graph.narrow))
        positions = self._config.max_source_positions
        for index in range(shape.num_layers):
            for name, sides in (("keys", (size, positions)), ("values", (positions, size))):
                pattern = random.normal(size=_PATTERN_SIZE).astype(graph.narrow)
                state[f"{name}.{index}"] = np.resize(pattern, (heads, *sides))

        def sample(start: int, stop: int) -> Sample:
            token_ids = random.integers(shape.vocab_size, size=stop - start)
            return state | {"token_ids": token_ids, "positions": np.arange(start, stop)}

        step, prompt = {"tokens": (1, 1, 1)}, {"tokens": (2, 4, length)}
        finish_export(folder, [(step, sample(3, 4)), (prompt, sample(0, length // 2))], in_place)
