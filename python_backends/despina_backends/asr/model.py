"""Run Whisper's encoder on a window of audio, and its decoder token by token."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.asr.features import FRAMES_PER_POSITION, Features
from despina_backends.asr.tokenizer import WhisperTokenizer
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.kind import Prepared
from despina_backends.runtime.cpu import CpuSession, find_cpu_graph, open_session
from despina_backends.runtime.exports import first_export
from despina_backends.runtime.graph import count_weights, device_memory, open_export, prepare_export
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import GraphSpec, read_shape
from despina_wire.events import Described

if TYPE_CHECKING:
    from despina_backends.runtime.accelerated import AcceleratedGraph

DECODER_FILE = "decoder.onnx"
FILTERS_FILE = "filters.npy"

_PADDING_POSITIONS = 5
_POOL_SIZE = 10
_UNPOOLED_POSITIONS, _LAST_POSITIONS = 20, 3
"""Those just after the audio, and at the window's end, differ from their neighbours."""

Floats = NDArray[np.float32]
Encoded = dict[str, Any]
"""The encoder's output for one window: the keys and values of each layer's cross-attention, where the decoder is."""
Pass = Callable[[str, dict[str, NDArray[np.int64]]], Floats]
"""Gives one of the decoder's outputs for some tokens, and adds them to its sequence's KV cache."""


class WhisperShape(msgspec.Struct, frozen=True):
    """The sizes are the decoder's."""

    num_layers: int
    num_heads: int
    head_size: int
    context_length: int
    vocab_size: int
    can_align: bool
    """Whether the checkpoint names its alignment heads, which words are timed by."""
    language_names: dict[str, str]
    """By code."""


class _CpuDecoder:
    def __init__(self, spec: GraphSpec, placement: Placement) -> None:
        graph = find_cpu_graph(spec, placement.cpu_precision)
        self._shape = read_shape(graph.folder, WhisperShape)
        self._session = open_session(graph.folder / DECODER_FILE, placement.threads, graph.kernels)
        cache_ids = range(2 * self._shape.num_layers)
        self._pasts, self._presents = [f"past.{each}" for each in cache_ids], [f"present.{each}" for each in cache_ids]
        self.runs_on = placement.report("hear.decoder", graph.runner, graph.precision, "cpu")

    def take(self, tensors: Encoded) -> Encoded:
        return {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}

    def start(self, encoded: Encoded) -> Pass:
        empty = np.zeros((1, self._shape.num_heads, 0, self._shape.head_size), np.float32)
        return partial(self._run, encoded | dict.fromkeys(self._pasts, empty))

    def _run(self, state: dict[str, Floats], output: str, inputs: dict[str, NDArray[np.int64]]) -> Floats:
        result, *presents = self._session.run([output, *self._presents], state | inputs)
        state.update(zip(self._pasts, presents, strict=True))
        return np.asarray(result)


class _ExportedDecoder:
    """All keys and values stay on the device. Only tokens go there, and one output comes back."""

    def __init__(self, graph: "AcceleratedGraph") -> None:
        self._graph = graph
        self.runs_on = graph.report("hear.decoder")

    def take(self, tensors: Encoded) -> Encoded:
        return self._graph.executor.placed(tensors)

    def start(self, encoded: Encoded) -> Pass:
        return partial(self._run, encoded | self._graph.empty_caches())

    def _run(self, state: Encoded, output: str, inputs: dict[str, NDArray[np.int64]]) -> Floats:
        result: Floats = self._graph.run_tensors(state | inputs)[output].cpu().numpy()
        return result


class Whisper:
    """A loaded checkpoint. Its decoder leaves the CPU only if its encoder has."""

    def __init__(self, encoder: GraphSpec, decoder: GraphSpec, placement: Placement) -> None:
        self._export = open_export(encoder, placement)
        self._encoder = self._export or CpuSession(
            find_cpu_graph(encoder, placement.cpu_precision), encoder.cpu, placement
        )
        first = self._encoder.report("hear.encoder" if self._export else "hear")
        self.shape = read_shape(self._encoder.folder, WhisperShape)
        self.tokenizer = _load_tokenizer(encoder, self.shape)
        self.mel_filters = np.load(self._encoder.folder / FILTERS_FILE)
        exported = self._export and open_export(decoder, placement)
        self.decoder = _ExportedDecoder(exported) if exported else _CpuDecoder(encoder, placement)
        parts = [first, self.decoder.runs_on] if self._export else [first]
        self.description = Described(0, first.runner, first.precision, runs_on=parts)

    def encode(self, features: Features, pool_padding: bool = False) -> Encoded:
        """On the CPU the convolutions skip most of the padding, where all positions but the last give one result.

        Whisper cannot do without the padding, on which it parks much of its attention. But neighbours there are nearly
        alike, so with `pool_padding` one is computed for each few, and attended to as often as they would be.
        """
        num_positions = len(features) // FRAMES_PER_POSITION
        if self._export:  # A TensorRT engine is fastest with one shape.
            inputs = {"features": features.T[None], "sources": np.arange(num_positions)}
            return self.decoder.take(self._export.run_tensors(inputs))
        differing = np.flatnonzero((features != features[-1]).any(1))
        num_kept = min(num_positions, int(differing.max(initial=0)) // FRAMES_PER_POSITION + _PADDING_POSITIONS)
        sources = np.arange(num_positions).clip(max=num_kept - 2)
        sources[-1] = num_kept - 1
        kept = np.ascontiguousarray(features[: num_kept * FRAMES_PER_POSITION].T)
        stand_ins = np.arange(num_positions)
        if pool_padding:
            pooled = stand_ins[num_kept + _UNPOOLED_POSITIONS : -_LAST_POSITIONS]
            pooled[:] = np.minimum(pooled - np.arange(len(pooled)) % _POOL_SIZE + _POOL_SIZE // 2, pooled[-1:])
        positions, rows = np.unique(stand_ins, return_inverse=True)
        inputs = {"features": kept[None], "sources": sources[positions], "positions": positions, "rows": rows}
        return self._encoder.run(inputs)


class Decoder:
    """One sequence over one window. Only its first pass may take more than one token."""

    def __init__(self, whisper: Whisper, encoded: Encoded) -> None:
        self._pass = whisper.decoder.start(encoded)
        self._length = 0

    def logits_after(self, token_ids: Sequence[int]) -> Floats:
        logits: Floats = self._run("logits", token_ids)[0]
        return logits

    def alignment(self, token_ids: Sequence[int]) -> Floats:
        """[heads, tokens, positions]: where in the window the model looks for what follows each token."""
        return self._run("alignment", token_ids)

    def _run(self, output: str, token_ids: Sequence[int]) -> Floats:
        start, self._length = self._length, self._length + len(token_ids)
        inputs = {"token_ids": np.array(token_ids, np.int64), "positions": np.arange(start, self._length)}
        return self._pass(output, inputs)


def prepare_whisper(encoder: GraphSpec, decoder: GraphSpec, placement: Placement) -> Prepared:
    """Build what `Whisper` will open, and estimate its memory."""
    prepared, is_exported = Prepared(str(encoder.source)), prepare_export(encoder, placement)
    if is_exported:
        prepared.include(device_memory(count_weights(encoder.weights), placement))
    if is_exported and prepare_export(decoder, placement):
        shape = read_shape(first_export(encoder, placement).folder, WhisperShape)
    else:
        cpu_graph = find_cpu_graph(encoder, placement.cpu_precision)
        shape = read_shape(cpu_graph.folder, WhisperShape)
        # Of the embedding table, only the rows that are used become resident.
        prepared.weight_bytes += cpu_graph.resident_bytes - 4 * shape.vocab_size * shape.num_heads * shape.head_size
    _load_tokenizer(encoder, shape)  # A tokenizer that does not fit is reported here, in one sentence.
    return prepared


def _load_tokenizer(spec: GraphSpec, shape: WhisperShape) -> WhisperTokenizer:
    return WhisperTokenizer(Checkpoint(spec.source), shape.vocab_size, shape.context_length, shape.language_names)
