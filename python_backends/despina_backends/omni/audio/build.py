"""Write an audio encoder, with its projection into the decoder, as an ONNX graph of one window. This imports torch.

    features   [chunks, mels, frames]
    kept       [tokens]                  which of the convolutions' outputs are not padding
    places     [tokens]                  each one's position in its chunk
    pooled     [merged, tokens in each]  if the decoder's tokens are means of several

It gives `embeddings`, as the decoder takes them.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.omni.audio.families import AudioEncoderShape, AudioWindows, audio_windows
from despina_backends.runtime.emit.matmul import MatMul, matmul_for
from despina_backends.runtime.emit.standard import finish_export, write_standard_graph
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import Floats, GraphWriter, layer_progress, write_graph
from despina_backends.runtime.spec import GRAPH_FILE, Profile, write_shape
from despina_backends.vision.architecture import Activation, Join, Linear, Norm, Pool, Step, Transformer, plain_name
from despina_backends.vision.build import EncoderEmitter

_TOWER = "audio_tower"
_MAX_TIMESCALE = 10_000


@dataclass(frozen=True, kw_only=True)
class AudioArchitecture(Transformer):
    windows: AudioWindows
    num_mels: int
    convolutions: dict[str, int]
    """With their strides. They go over time alone, or over pitch too, as their weights tell."""
    convolution_output: str = ""


def _architecture(audio: Any, windows: AudioWindows) -> AudioArchitecture:
    last_norm = Norm(f"{_TOWER}.ln_post")
    projector: list[Step]
    if hasattr(audio, "downsample_hidden_size"):
        convolutions, output = {f"{_TOWER}.conv2d{number}": 2 for number in (1, 2, 3)}, f"{_TOWER}.conv_out"
        activation = Activation(audio.activation_function)
        projector = [last_norm, Linear(f"{_TOWER}.proj1"), activation, Linear(f"{_TOWER}.proj2")]
    else:
        convolutions, output = {f"{_TOWER}.conv1": 1, f"{_TOWER}.conv2": 2}, ""
        projector = [Pool(), last_norm, Linear(f"{_TOWER}.proj")]
    return AudioArchitecture(
        windows=windows,
        num_mels=audio.num_mel_bins,
        convolutions=convolutions,
        convolution_output=output,
        width=audio.d_model,
        num_layers=audio.encoder_layers,
        num_heads=audio.encoder_attention_heads,
        activation=audio.activation_function,
        epsilon=1e-5,
        layer=f"{_TOWER}.layers.{{}}",
        norms=("self_attn_layer_norm", "final_layer_norm"),
        queries_keys_values=["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        attention_output="self_attn.out_proj",
        mlp=["fc1", "fc2"],
        projector=projector,
    )


class AudioEncoderEmitter(EncoderEmitter[AudioArchitecture]):
    def _embed(self) -> str:
        graph, arch = self._graph, self._arch
        x = graph.input("features", np.float32, ["chunks", arch.num_mels, "frames"])
        num_axes = len(self._weights.shape_of(f"{next(iter(arch.convolutions))}.weight")) - 2
        if num_axes == 2:
            x = graph.op("Unsqueeze", x, graph.ints(1))
        for name, stride in arch.convolutions.items():
            operands = self._constant(f"{name}.weight"), self._constant(f"{name}.bias")
            x = graph.op("Conv", x, *operands, pads=[1, 1] * num_axes, strides=[stride] * num_axes)
            x = self._activate(x, "gelu")
        by_time = graph.op("Transpose", x, perm=[0, num_axes + 1, *range(1, num_axes + 1)])
        x = graph.op("Gather", graph.op("Flatten", by_time, axis=2), graph.input("kept", np.int64, ["tokens"]))
        if arch.convolution_output:
            x = self._linear(x, arch.convolution_output)
        table = graph.constant(_sinusoids(math.ceil(arch.windows.chunk_frames / arch.windows.stride), arch.width))
        return graph.op("Add", x, graph.op("Gather", table, graph.input("places", np.int64, ["tokens"])))

    def _merge(self, x: str, step: Join | Pool) -> str:
        graph = self._graph
        groups = graph.op("Gather", x, graph.input("pooled", np.int64, ["merged", self._arch.windows.pooled]))
        return graph.op("ReduceMean", groups, graph.ints(1), keepdims=0)

    def _bias(self, linear: str) -> Floats:
        """As in Whisper, the keys may have none."""
        is_absent = linear.endswith("k_proj") and f"{linear}.bias" not in self._weights
        return np.zeros(self._arch.width, np.float32) if is_absent else super()._bias(linear)


def _sinusoids(length: int, width: int) -> Floats:
    angles = np.outer(np.arange(length), _MAX_TIMESCALE ** -np.linspace(0, 1, width // 2))
    return np.asarray(np.concatenate([np.sin(angles), np.cos(angles)], axis=1), np.float32)


class AudioEncoderBuilder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        whole = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        config = getattr(whole, "thinker_config", whole)
        self._weights = Weights(checkpoint, plain_name)
        self._architecture = _architecture(config.audio_config, audio_windows(checkpoint))
        self._shape = AudioEncoderShape(self._architecture.num_mels)

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        with write_graph(folder / GRAPH_FILE) as graph:
            self._emit(graph, matmul_for(precision, with_kernels), precision, folder)

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            self._emit(graph, matmul_for("fp32"), precision, folder)
        windows = self._architecture.windows
        features = np.random.default_rng(0).uniform(-1, 1, (windows.window_frames, self._architecture.num_mels))
        whole = windows.encoder_inputs(features.astype(np.float32), range(len(features)))
        (chunks, _, frames), tokens = whole["features"].shape, len(whole["kept"])
        profile: Profile = {"chunks": (1, chunks, chunks), "frames": (3, frames, frames), "tokens": (1, tokens, tokens)}
        if "pooled" in whole:
            profile["merged"] = (1, len(whole["pooled"]), len(whole["pooled"]))
        finish_export(folder, [(profile, whole)])

    def _emit(self, graph: GraphWriter, matmul: MatMul, precision: str, folder: Path) -> None:
        emitter = AudioEncoderEmitter(graph, self._weights, self._architecture, matmul)
        emitter.emit(layer_progress(f"{precision} audio encoder"))
        write_shape(folder, self._shape)
