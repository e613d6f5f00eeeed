"""Write Token2Wav's DiT, for one evaluation of the flow. Rows are [blocks, 2, block size]: guided, and unconditioned.

What depends only on the time, on a code or on the speaker is computed here, and stored as a table. So the graph has
neither the speaker encoder nor the modulation's weights, which are two fifths of the network's.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.models.qwen2_5_omni.configuration_qwen2_5_omni import Qwen2_5OmniDiTConfig
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from despina_backends.omni.vocoder.layers import Affine, Emitted, Layers, quarter_turn, rope_frequencies
from despina_backends.omni.vocoder.token2wav import MOST_BLOCKS, TIMES, DitShape
from despina_backends.runtime.emit.writer import Floats

Speakers = dict[str, dict[str, Any]]

_TIME_SCALE, _LONGEST_PERIOD = 1000, 10_000
_BEFORE, _OWN, _AFTER = range(3)
"""The blocks that a block may see, as the mask has them."""


def emit_dit(layers: Layers, settings: dict[str, Any], speakers: Speakers) -> Emitted:
    config = Qwen2_5OmniDiTConfig(**settings)
    if config.block_size % config.repeats:
        raise ValueError("its vocoder's blocks do not hold whole codes")
    emitter = _Emitter(layers, config)
    emitter.emit(speakers)
    shape = DitShape(
        codebook_size=config.num_embeds + 1,
        repeats=config.repeats,
        block_size=config.block_size,
        look_ahead_blocks=max(1, len(config.look_ahead_layers)),
        mel_bins=config.mel_dim,
        speakers=list(speakers),
        past=emitter.past_shape if emitter.looking_back else [],
    )

    def sample(random: np.random.Generator) -> dict[str, NDArray[Any]]:
        codes = random.integers(shape.codebook_size, size=2 * shape.block_size // shape.repeats - 1)
        inputs = shape.inputs(codes, shape.speakers[0], False, 1)
        mel = random.standard_normal((len(inputs["codes"]), shape.block_size, shape.mel_bins))
        return inputs | {"mel": mel, "time": np.array([5]), "past": random.standard_normal(shape.past)}

    return Emitted(shape, {"blocks": (1, MOST_BLOCKS // 4, MOST_BLOCKS + shape.look_ahead_blocks)}, sample)


class _Emitter:
    def __init__(self, layers: Layers, config: Any) -> None:
        self.looking_back = [index for index in range(config.num_hidden_layers) if index in config.look_backward_layers]
        self.past_shape = [len(self.looking_back), 2 * config.block_size, config.hidden_size]
        self._layers = layers
        self._graph = layers.graph
        self._config = config
        self._times = self._embed_times()
        self._next_pasts: list[str] = []

    def emit(self, speakers: Speakers) -> None:
        layers, graph, config = self._layers, self._graph, self._config
        x = self._embed(speakers)
        for index in range(config.num_hidden_layers):
            name = f"transformer_blocks.{index}"
            shift, scale, gate, inner_shift, inner_scale, inner_gate = self._modulation(f"{name}.attn_norm.linear")
            y = self._attention(self._norm(x, scale, shift), f"{name}.attn", index)
            x = self._add_gated(x, layers.convolve(y, layers.affine(f"{name}.attn.to_out.0")), gate)
            y = layers.convolve(self._norm(x, inner_scale, inner_shift), layers.affine(f"{name}.ff.ff.0"))
            y = layers.convolve(graph.op("Gelu", y, approximate="tanh"), layers.affine(f"{name}.ff.ff.3"))
            x = self._add_gated(x, y, inner_gate)
        last = layers.affine("proj_out")
        y = graph.op("MatMul", self._norm(x, *self._modulation("norm_out.linear")), graph.constant(last.weight.T))
        sizes = 2, config.block_size, config.mel_dim
        velocity = layers.reshaped(graph.op("Add", graph.widened(y), graph.constant(last.bias)), -1, *sizes)
        graph.output(velocity, "velocity", ["blocks", *sizes])
        if self._next_pasts:
            graph.output(graph.op("Concat", *self._next_pasts, axis=0), "next.past", self.past_shape)

    def _embed_times(self) -> Floats:
        """At the start and the thirds of each step, and at the end, as the modulations read them."""
        times = np.interp(np.arange(3 * len(TIMES) - 2) / 3, np.arange(len(TIMES)), TIMES)
        first, second = (self._layers.affine(f"time_embed.time_mlp.{index}") for index in (0, 2))
        angles = _TIME_SCALE * times[:, None] * _LONGEST_PERIOD ** -np.linspace(0, 1, first.weight.shape[1] // 2)
        waves = np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
        return _silu(_applied(second, _silu(_applied(first, waves))))

    def _modulation(self, name: str) -> list[Floats]:
        """Tables of [times, width]."""
        table = _applied(self._layers.affine(name), self._times)
        return np.split(table, table.shape[1] // self._config.hidden_size, axis=1)

    def _at_time(self, table: Floats) -> str:
        graph = self._graph
        row = graph.op("Gather", graph.widened(graph.constant(table)), graph.input("time", np.int64, [1]))
        return self._layers.reshaped(row, -1)

    def _norm(self, x: str, scale: Floats, shift: Floats) -> str:
        return self._graph.op("LayerNormalization", x, self._at_time(1 + scale), self._at_time(shift), epsilon=1e-6)

    def _add_gated(self, x: str, y: str, gate: Floats) -> str:
        return self._graph.op("Add", x, self._graph.op("Mul", y, self._at_time(gate)))

    def _embed(self, speakers: Speakers) -> str:
        layers, graph, config, size = self._layers, self._graph, self._config, self._config.block_size
        projection = layers.affine("input_embed.proj")
        widths = np.cumsum([config.mel_dim, config.enc_dim, config.emb_dim])
        of_mel, of_reference, of_code, of_speaker = np.split(projection.weight.T, widths)
        references, vectors = self._encode(speakers)
        by_speaker = references @ of_reference + vectors @ of_speaker + projection.bias
        by_code = layers.weights.weight("text_embed.codec_embed.weight") @ of_code

        mel = graph.input("mel", np.float32, ["blocks", size, config.mel_dim])
        x = graph.widened(graph.op("Unsqueeze", graph.op("MatMul", mel, graph.constant(of_mel)), graph.ints(1)))
        codes = graph.op("Gather", graph.constant(by_code), graph.input("codes", np.int64, ["blocks", 2, size]))
        voices = graph.op("Gather", graph.constant(by_speaker[:, None]), graph.input("speakers", np.int64, [2]))
        return layers.reshaped(graph.op("Add", graph.op("Add", x, codes), voices), -1, config.hidden_size)

    @torch.no_grad()
    def _encode(self, speakers: Speakers) -> tuple[Floats, Floats]:
        """For each speaker, [2, width]: of its reference recording and its vector, and of zeros as long."""
        encoder, weights = ECAPA_TimeDelayNet(self._config).eval(), self._layers.weights
        encoder.load_state_dict({key: weights.stored(f"input_embed.spk_encoder.{key}") for key in encoder.state_dict()})

        def with_zeros(tensor: torch.Tensor) -> torch.Tensor:
            return torch.cat([tensor, torch.zeros_like(tensor)]).float()

        references = [encoder(with_zeros(each["ref_mel"])) for each in speakers.values()]
        return torch.cat(references).numpy(), torch.cat(
            [with_zeros(each["cond"]) for each in speakers.values()]
        ).numpy()

    def _attention(self, x: str, name: str, index: int) -> str:
        layers, graph, config = self._layers, self._graph, self._config
        size, heads, head_size = config.block_size, config.num_attention_heads, config.head_dim
        looks_back, looks_ahead = index in self.looking_back, index in config.look_ahead_layers
        if looks_back:
            x = self._after_past(x, self.looking_back.index(index))
        scales = np.repeat(np.array([head_size**-0.5, 1, 1], np.float32), heads * head_size)
        projected = layers.convolve(x, layers.affine(*(f"{name}.to_{each}" for each in "qkv")).scaled(scales))
        # [blocks, 2, heads, rows, head size]
        by_head = graph.op(
            "Transpose", layers.reshaped(projected, -1, 2, size, 3 * heads, head_size), perm=[0, 1, 3, 2, 4]
        )
        queries, keys, values = graph.op_with_outputs(3, "Split", by_head, axis=2, num_outputs=3)
        first, stop = _BEFORE if looks_back else _OWN, 1 + (_AFTER if looks_ahead else _OWN)
        queries = self._rotated(layers.sliced(queries, 1) if looks_back else queries, _OWN, _OWN + 1)
        keys, values = (self._windows(each, looks_back, looks_ahead) for each in (keys, values))
        keys = graph.op("Transpose", self._rotated(keys, first, stop), perm=[0, 1, 2, 4, 3])
        mask = layers.sliced(graph.input("mask", np.float32, ["blocks", 3, size]), first, stop, axis=1)
        attended = layers.attend(queries, keys, values, layers.reshaped(mask, -1, 1, 1, 1, (stop - first) * size))
        return layers.reshaped(graph.op("Transpose", attended, perm=[0, 1, 3, 2, 4]), -1, heads * head_size)

    def _after_past(self, x: str, place: int) -> str:
        """A layer's inputs after those of the block before, which take half the room of its keys and values."""
        layers, graph = self._layers, self._graph
        blocks = layers.reshaped(x, -1, *self.past_shape[1:])
        self._next_pasts.append(graph.op("Gather", blocks, graph.input("last_kept", np.int64, [1])))
        past = layers.sliced(graph.input("past", np.float32, self.past_shape), place, place + 1)
        return graph.op("Concat", layers.reshaped(past, *self.past_shape[1:]), x, axis=0)

    def _windows(self, blocks: str, looks_back: bool, looks_ahead: bool) -> str:
        """The rows that each block sees. What stands after the last block is masked, so any block will do."""
        layers, graph = self._layers, self._graph
        parts = [layers.sliced(blocks, 0, -1), layers.sliced(blocks, 1)] if looks_back else [blocks]
        if looks_ahead:
            parts.append(layers.sliced(graph.op("Concat", parts[-1], layers.sliced(blocks, 0, 1), axis=0), 1))
        return graph.op("Concat", *parts, axis=3) if len(parts) > 1 else blocks

    def _rotated(self, x: str, first: int, stop: int) -> str:
        """Only the first head has RoPE. Since only distances count, positions start anew in each block's window."""
        layers, graph, config = self._layers, self._graph, self._config
        frequencies = rope_frequencies(config.rope_parameters, config.head_dim).repeat(2)
        angles = np.arange(first * config.block_size, stop * config.block_size)[:, None] * frequencies
        cos, sin = (graph.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin))
        head = layers.rotated(layers.sliced(x, 0, 1, axis=2), cos, sin, quarter_turn(config.head_dim, True))
        return graph.op("Concat", head, layers.sliced(x, 1, axis=2), axis=2)


def _applied(affine: Affine, x: Floats) -> Floats:
    return x @ affine.weight.T + affine.bias


def _silu(x: Floats) -> Floats:
    return torch.nn.functional.silu(torch.from_numpy(x)).numpy()
