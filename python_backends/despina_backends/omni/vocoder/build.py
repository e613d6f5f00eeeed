"""Build either form of one of a vocoder's networks. This imports torch."""

from pathlib import Path

import numpy as np
import torch

from despina_backends.core.checkpoint import SPEAKERS_FILE, Checkpoint
from despina_backends.omni.vocoder.bigvgan_graph import emit_bigvgan
from despina_backends.omni.vocoder.code2wav_graph import emit_code2wav
from despina_backends.omni.vocoder.dit_graph import emit_dit
from despina_backends.omni.vocoder.layers import Emitted, KernelLayers, Layers
from despina_backends.omni.vocoder.networks import CODE2WAV, DIT, Network
from despina_backends.runtime.emit.standard import finish_export, write_standard_graph
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.spec import GRAPH_FILE, write_shape


class VocoderBuilder:
    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self._checkpoint = checkpoint
        self._network = network
        self._weights = Weights(checkpoint, lambda name: name.removeprefix(network.prefix))

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        with write_graph(folder / GRAPH_FILE) as graph:
            self._emit((KernelLayers if with_kernels else Layers)(graph, self._weights, precision), folder)

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            emitted = self._emit(Layers(graph, self._weights), folder)
        finish_export(folder, [(emitted.profile, emitted.sample(np.random.default_rng(0)))])

    def _emit(self, layers: Layers, folder: Path) -> Emitted:
        settings = self._network.settings(self._checkpoint)
        if self._network == CODE2WAV:
            emitted = emit_code2wav(layers, settings)
        elif self._network == DIT:
            speakers = torch.load(self._checkpoint.folder / SPEAKERS_FILE, map_location="cpu", weights_only=True)
            emitted = emit_dit(layers, settings, speakers)
        else:
            emitted = emit_bigvgan(layers, settings)
        write_shape(folder, emitted.shape)
        return emitted
