"""Qwen3-Omni's vocoder, streamed. It is causal, so each run hands the next the rows that its layers look back on."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.omni.vocoder.base import MASKED, Chunking, Floats, Frames
from despina_backends.runtime.graph import Graph
from despina_backends.runtime.spec import read_shape

CHUNKING = Chunking(unit=1, first=2, cheap=12, most=24)


class Code2WavShape(msgspec.Struct):
    num_codebooks: int
    codebook_size: int
    window: int
    frequencies: list[float]
    """RoPE's."""
    states: dict[str, list[int]]
    """The shape that each starts with, as zeros. The graph gives its next value as `next.` and its name."""

    def first_state(self) -> dict[str, Floats]:
        return {name: np.zeros(shape, np.float32) for name, shape in self.states.items()}

    def inputs(self, frames: Frames, start: int) -> dict[str, NDArray[Any]]:
        """All but the state, for frames from position `start` on."""
        keys = np.arange(start - self.window, start + len(frames))
        queries = keys[self.window :, None]
        is_seen = (keys >= 0) & (keys <= queries) & (keys > queries - self.window)
        angles = queries * np.tile(self.frequencies, 2)
        floats = {"cos": np.cos(angles), "sin": np.sin(angles), "mask": np.where(is_seen, 0, MASKED)}
        codes = frames + np.arange(self.num_codebooks) * self.codebook_size
        return {"codes": codes} | {name: array.astype(np.float32) for name, array in floats.items()}


class Code2Wav:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._shape = read_shape(graph.folder, Code2WavShape)
        self.chunking = CHUNKING
        self.num_codebooks, self.codebook_size = self._shape.num_codebooks, self._shape.codebook_size
        self.speakers: list[str] = []

    def start(self, speaker: str, seed: int) -> "_Utterance":
        return _Utterance(self._graph, self._shape)


class _Utterance:
    def __init__(self, graph: Graph, shape: Code2WavShape) -> None:
        self._graph = graph
        self._shape = shape
        self._state = shape.first_state()
        self._position = 0

    def decode(self, frames: Frames, count: int) -> Iterator[Floats]:
        outputs = self._graph.run(self._shape.inputs(frames, self._position) | self._state)
        self._state = {name: outputs[f"next.{name}"] for name in self._state}
        self._position += count
        yield outputs["samples"]
