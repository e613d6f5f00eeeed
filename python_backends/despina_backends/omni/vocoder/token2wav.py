"""Qwen2.5-Omni's vocoder, streamed: a DiT carries noise to a mel spectrogram by flow matching, and BigVGAN sounds that.

The DiT attends within blocks of mel frames, and a few layers also see the block before or after. What those layers saw
of a chunk's last block is kept for each evaluation of the flow, so the past is never solved again. The block after a
chunk is solved with it and thrown away, since it lacks its own successor. That is the one approximation.

BigVGAN is run with all the frames that can reach a sample on either side, so its seams are exact.
"""

from collections.abc import Generator, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.omni.vocoder.base import MASKED, Chunking, Floats, Frames
from despina_backends.runtime.graph import Graph
from despina_backends.runtime.spec import read_shape

TIMES = 1 - np.cos(np.pi / 2 * np.linspace(0, 1, 10))
"""The ends of the solver's steps, which are shortest near the noise."""
GUIDANCE = 0.5
MOST_BLOCKS, _CHEAP_BLOCKS = 16, 8
MOST_MEL_FRAMES = 512
"""That one run of BigVGAN sounds, besides its context."""

_NO_SOUND = np.zeros(0, np.float32)


class DitShape(msgspec.Struct):
    codebook_size: int
    repeats: int
    """Mel frames for each code."""
    block_size: int
    """In mel frames."""
    look_ahead_blocks: int
    mel_bins: int
    speakers: list[str]
    past: list[int]
    """The shape of what the layers that look back keep of a block. Empty if none does."""

    def inputs(self, codes: NDArray[np.int64], speaker: str, is_first: bool, num_kept: int) -> dict[str, NDArray[Any]]:
        """Those that all of a chunk's evaluations share. Each block is there twice: guided, and unconditioned."""
        size, codes = self.block_size, codes.repeat(self.repeats)
        blocks = np.pad(codes, (0, -len(codes) % size)).reshape(-1, size)
        keys = np.arange(-size, blocks.size + size).reshape(-1, size)
        mask = np.where((keys >= len(codes)) | ((keys < 0) & is_first), MASKED, 0).astype(np.float32)
        inputs = {
            "codes": np.stack([blocks, np.zeros_like(blocks)], axis=1),
            "speakers": 2 * self.speakers.index(speaker) + np.arange(2),
            "mask": np.stack([mask[:-2], mask[1:-1], mask[2:]], axis=1),
        }
        return inputs | ({"last_kept": np.array([num_kept - 1])} if self.past else {})


class BigVganShape(msgspec.Struct):
    hop: int
    """Samples for each mel frame."""
    reach: int
    """How many mel frames on either side bear on a frame's samples."""


def flow_noise(seed: int, blocks: range, block_size: int, mel_bins: int) -> Floats:
    """[blocks, block_size, mel_bins]. A block's noise is the same in whichever chunk it is solved."""
    generators = (np.random.default_rng([seed % 2**64, block]) for block in blocks)
    return np.stack([each.standard_normal((block_size, mel_bins), np.float32) for each in generators])


class Token2Wav:
    def __init__(self, dit: Graph, bigvgan: Graph) -> None:
        self._dit, self._bigvgan = dit, bigvgan
        shape = self._dit_shape = read_shape(dit.folder, DitShape)
        self._bigvgan_shape = read_shape(bigvgan.folder, BigVganShape)
        unit = shape.block_size // shape.repeats
        self.chunking = Chunking(
            unit=unit,
            first=unit * min(MOST_BLOCKS, self._bigvgan_shape.reach // shape.block_size + 1),
            cheap=unit * _CHEAP_BLOCKS,
            most=unit * MOST_BLOCKS,
            look_ahead=unit * shape.look_ahead_blocks,
        )
        self.num_codebooks, self.codebook_size, self.speakers = 1, shape.codebook_size, shape.speakers

    def start(self, speaker: str, seed: int) -> "_Utterance":
        flow = _Flow(self._dit, self._dit_shape, speaker or self.speakers[0], seed)
        return _Utterance(flow, self._bigvgan, self._bigvgan_shape)


class _Flow:
    def __init__(self, graph: Graph, shape: DitShape, speaker: str, seed: int) -> None:
        self.shape = shape
        self._graph = graph
        self._speaker = speaker
        self._seed = seed
        self._num_blocks = 0
        self._pasts: dict[int, Floats] = {}
        """By the number of the evaluation."""

    def solve(self, codes: NDArray[np.int64], count: int) -> Generator[Floats, None, Floats]:
        """Returns the mel frames of the first `count` codes, by Runge and Kutta's 3/8 rule."""
        shape, first = self.shape, self._num_blocks
        num_kept = -(-count * shape.repeats // shape.block_size)
        inputs = shape.inputs(codes, self._speaker, first == 0, num_kept)
        x = flow_noise(self._seed, range(first, first + len(inputs["codes"])), shape.block_size, shape.mel_bins)
        for step, span in enumerate(np.diff(TIMES).tolist()):
            k1 = yield from self._velocity(4 * step, x, inputs)
            k2 = yield from self._velocity(4 * step + 1, x + span * k1 / 3, inputs)
            k3 = yield from self._velocity(4 * step + 2, x + span * (k2 - k1 / 3), inputs)
            k4 = yield from self._velocity(4 * step + 3, x + span * (k1 - k2 + k3), inputs)
            x = x + (k1 + 3 * (k2 + k3) + k4) * (span / 8)
        self._num_blocks += num_kept
        return x.reshape(-1, shape.mel_bins)[: count * shape.repeats]

    def _velocity(self, number: int, x: Floats, inputs: dict[str, NDArray[Any]]) -> Generator[Floats, None, Floats]:
        step, stage = divmod(number, 4)
        inputs = inputs | {"mel": x, "time": np.array([3 * step + stage])}
        if self.shape.past:
            inputs["past"] = self._pasts[number] if self._num_blocks else np.zeros(self.shape.past, np.float32)
        outputs = self._graph.run(inputs)
        if self.shape.past:
            self._pasts[number] = outputs["next.past"]
        yield _NO_SOUND
        guided, plain = outputs["velocity"].swapaxes(0, 1)
        return np.asarray(guided + (guided - plain) * GUIDANCE)


class _Utterance:
    def __init__(self, flow: _Flow, graph: Graph, shape: BigVganShape) -> None:
        self._flow = flow
        self._graph = graph
        self._shape = shape
        self._mel = np.zeros((0, flow.shape.mel_bins), np.float32)
        self._num_sounded = 0
        """Of the frames in `_mel`, which stay only as context."""

    def decode(self, frames: Frames, count: int) -> Iterator[Floats]:
        mel = yield from self._flow.solve(frames[:, 0], count)
        self._mel = np.concatenate([self._mel, mel])
        hop, reach = self._shape.hop, self._shape.reach
        num_held = reach if count < len(frames) else 0  # Only the last chunk has no look-ahead.
        while (stop := min(len(self._mel) - num_held, self._num_sounded + MOST_MEL_FRAMES)) > self._num_sounded:
            samples = self._graph.run({"mel": self._mel[: stop + reach]})["samples"]
            yield samples[self._num_sounded * hop : stop * hop]
            self._mel, self._num_sounded = self._mel[max(0, stop - reach) :], min(stop, reach)
