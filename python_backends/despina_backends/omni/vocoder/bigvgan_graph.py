"""Write BigVGAN, which turns a log-mel spectrogram into sound."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from transformers.models.qwen2_5_omni.configuration_qwen2_5_omni import Qwen2_5OmniBigVGANConfig
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniUpSample1d

from despina_backends.omni.vocoder.layers import FILTER_REACH, Emitted, Layers
from despina_backends.omni.vocoder.token2wav import MOST_MEL_FRAMES, BigVganShape

_FLOOR_DB, _REFERENCE_DB = -115, 20
"""Levels from the floor to 0, relative to the reference, become -1 to 1."""


def emit_bigvgan(layers: Layers, settings: dict[str, Any]) -> Emitted:
    config, graph = Qwen2_5OmniBigVGANConfig(**settings), layers.graph
    lowpass = Qwen2_5OmniUpSample1d().filter.numpy().ravel()

    def residual_block(x: str, name: str, taps: int, dilations: list[int]) -> str:
        for index, dilation in enumerate(dilations):
            y = layers.snake(x, f"{name}.activations.{2 * index}.act", lowpass)
            y = layers.convolve(y, layers.affine(f"{name}.convs1.{index}"), dilation, taps // 2 * dilation)
            y = layers.snake(y, f"{name}.activations.{2 * index + 1}.act", lowpass)
            x = layers.convolve(y, layers.affine(f"{name}.convs2.{index}"), 1, taps // 2, residual=x)
        return x

    mel = graph.scaled(graph.input("mel", np.float32, ["frames", config.mel_dim]), 40 / math.log(10) / -_FLOOR_DB)
    levels = graph.op("Add", mel, graph.scalar(1 + 2 * _REFERENCE_DB / _FLOOR_DB))
    first, last = layers.affine("conv_pre"), layers.affine("conv_post")
    padding = first.weight.shape[2] // 2
    x = layers.convolve_exactly(graph.op("Clip", levels, graph.scalar(-1), graph.scalar(1)), first, pads=[padding] * 2)

    blocks = list(zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True))
    block_reach = max(
        sum(taps // 2 * (each + 1) + 2 * FILTER_REACH for each in dilations) for taps, dilations in blocks
    )
    hop, reach = 1, float(padding)
    for stage, (rate, size) in enumerate(zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True)):
        if (size - rate) % 2:
            raise ValueError("its vocoder does not make a whole number of samples for each frame")
        transposed, cut = layers.affine(f"ups.{stage}.0"), (size - rate) // 2
        side = -(-cut // rate)
        x = layers.convolve(x, transposed.untransposed(rate, cut, range(-side, side + 1)), padding=side)
        x = layers.reshaped(x, -1, len(transposed.bias))
        names = (f"resblocks.{stage * len(blocks) + index}" for index in range(len(blocks)))
        branches = [residual_block(x, name, *block) for name, block in zip(names, blocks, strict=True)]
        x = graph.scaled(reduce(partial(graph.op, "Add"), branches), 1 / len(blocks))
        reach += side / hop + block_reach / (hop * rate)
        hop *= rate
    padding = last.weight.shape[2] // 2
    layers.waveform(layers.snake(x, "activation_post.act", lowpass), last, padding)

    shape = BigVganShape(hop, math.ceil(reach + (FILTER_REACH + padding) / hop))
    sizes = 1, MOST_MEL_FRAMES // 4 + 2 * shape.reach, MOST_MEL_FRAMES + 2 * shape.reach
    return Emitted(shape, {"frames": sizes}, lambda random: {"mel": random.normal(-4, 2, (8, config.mel_dim))})
