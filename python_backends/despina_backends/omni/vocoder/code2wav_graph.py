"""Write Code2Wav: a transformer with a sliding window over the frames, then causal convolutions that upsample them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from despina_backends.omni.vocoder.code2wav import CHUNKING, Code2WavShape
from despina_backends.omni.vocoder.layers import Emitted, Layers, quarter_turn, rope_frequencies

_DILATIONS = (1, 3, 9)


def emit_code2wav(layers: Layers, settings: dict[str, Any]) -> Emitted:
    config = Qwen3OmniMoeCode2WavConfig(**settings)
    if config.hidden_act != "silu":
        raise ValueError(f"its vocoder's activation is {config.hidden_act}")
    emitter = _Emitter(layers, config)
    emitter.decode(emitter.upsample(emitter.transform()))
    frequencies = rope_frequencies(dict(config.rope_parameters or {}), emitter.head_size).tolist()
    window = config.sliding_window
    shape = Code2WavShape(config.num_quantizers, config.codebook_size, window, frequencies, emitter.states)

    def sample(random: np.random.Generator) -> dict[str, NDArray[Any]]:
        frames = random.integers(config.codebook_size, size=(3, config.num_quantizers))
        return shape.inputs(frames, 0) | shape.first_state()

    sizes = 1, CHUNKING.cheap, CHUNKING.most
    keys = window + sizes[0], window + sizes[1], window + sizes[2]
    return Emitted(shape, {"frames": sizes, "keys": keys, "seam": (1, 2, 2)}, sample)


class _Emitter:
    def __init__(self, layers: Layers, config: Any) -> None:
        self.states: dict[str, list[int]] = {}
        self.head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self._layers = layers
        self._graph = layers.graph
        self._config = config

    def transform(self) -> str:
        layers, graph, config = self._layers, self._graph, self._config
        codes = graph.input("codes", np.int64, ["frames", config.num_quantizers])
        embeddings = graph.widened(graph.op("Gather", layers.parameter("code_embedding.weight"), codes))
        x = graph.op("ReduceMean", embeddings, graph.ints(1), keepdims=0)
        for index in range(config.num_hidden_layers):
            name = f"pre_transformer.layers.{index}"
            attended = self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn")
            x = self._add_scaled(x, attended, f"{name}.self_attn.o_proj", f"{name}.self_attn_layer_scale.scale")
            both = layers.affine(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
            projected = layers.convolve(self._norm(x, f"{name}.post_attention_layernorm"), both)
            gate, up = graph.split(projected, config.intermediate_size, config.intermediate_size)
            inner = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
            x = self._add_scaled(x, inner, f"{name}.mlp.down_proj", f"{name}.mlp_layer_scale.scale")
        return self._norm(x, "pre_transformer.norm")

    def upsample(self, x: str) -> str:
        layers, graph, width = self._layers, self._graph, self._config.hidden_size
        for index, ratio in enumerate(self._config.upsampling_ratios):
            spread = layers.affine(f"upsample.{index}.0.conv").untransposed(ratio, 0, range(1))
            x, name = layers.reshaped(layers.convolve(x, spread), -1, width), f"upsample.{index}.1"
            depthwise = layers.affine(f"{name}.dwconv.conv")
            y = layers.convolve_exactly(
                self._after_past(x, depthwise.weight.shape[2] - 1, width), depthwise, group=width
            )
            norm = layers.parameter(f"{name}.norm.weight"), layers.parameter(f"{name}.norm.bias")
            y = layers.convolve(
                graph.op("LayerNormalization", y, *norm, epsilon=1e-6), layers.affine(f"{name}.pwconv1")
            )
            x = self._add_scaled(x, graph.op("Gelu", y), f"{name}.pwconv2", f"{name}.gamma")
        return x

    def decode(self, x: str) -> None:
        layers, rates = self._layers, self._config.upsample_rates
        x = self._causal(x, "decoder.0.conv")
        for index, rate in enumerate(rates, 1):
            name = f"decoder.{index}.block"
            x = self._transposed(layers.snake(x, f"{name}.0"), f"{name}.1.conv", rate)
            for place, dilation in enumerate(_DILATIONS, 2):
                y = self._causal(layers.snake(x, f"{name}.{place}.act1"), f"{name}.{place}.conv1.conv", dilation)
                y = layers.snake(y, f"{name}.{place}.act2")
                x = layers.convolve(y, layers.affine(f"{name}.{place}.conv2.conv"), residual=x)
        last = layers.affine(f"decoder.{len(rates) + 2}.conv")
        _, channels, taps = last.weight.shape
        layers.waveform(self._after_past(layers.snake(x, f"decoder.{len(rates) + 1}"), taps - 1, channels), last, 0)

    def _norm(self, x: str, name: str) -> str:
        gain = self._layers.parameter(f"{name}.weight")
        return self._graph.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=self._config.rms_norm_eps)

    def _add_scaled(self, x: str, y: str, linear: str, scale: str) -> str:
        """The scale is kept apart from the weights, since it may be too small for half precision to hold both."""
        layers, graph = self._layers, self._graph
        y = graph.widened(layers.convolve(y, layers.affine(linear)))
        return graph.op("Add", x, graph.op("Mul", y, layers.parameter(scale)))

    def _attention(self, x: str, name: str) -> str:
        layers, graph, config, size = self._layers, self._graph, self._config, self.head_size
        heads, shared = config.num_attention_heads, config.num_key_value_heads
        projected = layers.convolve(x, layers.affine(*(f"{name}.{each}_proj" for each in "qkv")))
        # [heads of keys, heads that share each, frames, size]
        queries, keys, values = (
            graph.op("Transpose", layers.reshaped(part, 0, shared, -1, size), perm=[1, 2, 0, 3])
            for part in graph.split(projected, heads * size, shared * size, shared * size)
        )
        cos, sin = (graph.input(each, np.float32, ["frames", size]) for each in ("cos", "sin"))
        queries, keys = (layers.rotated(each, cos, sin, quarter_turn(size, False)) for each in (queries, keys))
        keys, values = (self._after_state(each, [shared, 1, config.sliding_window, size], 2) for each in (keys, values))
        mask = graph.input("mask", np.float32, ["frames", "keys"])
        keys = graph.op("Transpose", keys, perm=[0, 1, 3, 2])
        attended = layers.attend(graph.scaled(queries, size**-0.5), keys, values, mask)
        return layers.reshaped(graph.op("Transpose", attended, perm=[2, 0, 1, 3]), 0, -1)

    def _causal(self, x: str, name: str, dilation: int = 1) -> str:
        affine = self._layers.affine(name)
        _, channels, taps = affine.weight.shape
        return self._layers.convolve(self._after_past(x, (taps - 1) * dilation, channels), affine, dilation)

    def _transposed(self, x: str, name: str, rate: int) -> str:
        """Its outputs lie between two rows, so the very first row gives none, and the first run must have no past.

        A state's first row is never read. So it has one row and then two, since TensorRT's inputs should not be empty.
        """
        layers, affine = self._layers, self._layers.affine(name)
        channels, outputs, _ = affine.weight.shape
        state = self._new_state([1, channels], ["seam", channels])
        rows = self._graph.op("Concat", state, x, axis=0)
        self._graph.output(layers.sliced(rows, -2), f"next.{state}", [2, channels])
        spread = affine.untransposed(rate, 0, range(-1, 1))
        return layers.reshaped(layers.convolve(layers.sliced(rows, 1), spread), -1, outputs)

    def _after_past(self, x: str, num_rows: int, channels: int) -> str:
        return self._after_state(x, [num_rows, channels], 0)

    def _after_state(self, x: str, shape: list[int], axis: int) -> str:
        """`x` after its last rows from earlier runs."""
        state = self._new_state(shape, list(shape))
        joined = self._graph.op("Concat", state, x, axis=axis)
        self._graph.output(self._layers.sliced(joined, -shape[axis], axis=axis), f"next.{state}", shape)
        return joined

    def _new_state(self, first_shape: list[int], dimensions: list[int | str]) -> str:
        name = f"state.{len(self.states)}"
        self.states[name] = first_shape
        return self._graph.input(name, np.float32, dimensions)
