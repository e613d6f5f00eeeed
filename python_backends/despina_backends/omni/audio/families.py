"""How each family's audio encoder divides a sound into windows, and how many tokens those make.

No token attends beyond its window, so the encoder takes one window at a time. build.py describes its inputs.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.asr.features import FRAME_SAMPLES, Features, log_mel
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.media.audio import MAX_SECONDS, SAMPLE_RATE, Samples

MIN_SAMPLES = 3 * FRAME_SAMPLES
"""A shorter sound would make no token, so silence is added to it."""


class AudioEncoderShape(msgspec.Struct, frozen=True):
    num_mels: int


class AudioWindows(ABC):
    chunk_frames: int
    """The convolutions see this many frames at a time, and positions start anew with each such chunk."""
    window_frames: int
    stride: int
    """Frames for each position of the encoder's layers."""
    pooled: int
    """Positions for each of the decoder's tokens."""
    max_samples = MAX_SECONDS * SAMPLE_RATE

    @abstractmethod
    def num_frames(self, num_samples: int) -> int: ...

    @abstractmethod
    def features(self, samples: Samples, filters: NDArray[np.float32]) -> Features: ...

    def spans(self, num_samples: int) -> list[range]:
        """The frames of each window that makes a token."""
        total = self.num_frames(num_samples)
        spans = [range(start, min(start + self.window_frames, total)) for start in range(0, total, self.window_frames)]
        return [span for span in spans if self._num_positions(len(span)) >= self.pooled]

    def num_tokens(self, num_samples: int) -> int:
        return sum(self._num_positions(len(span)) // self.pooled for span in self.spans(num_samples))

    def encoder_inputs(self, features: Features, span: range) -> dict[str, NDArray[Any]]:
        width, window = self._chunk_width(len(features), len(span)), features[span.start : span.stop]
        chunks = np.pad(window, [(0, -len(window) % width), (0, 0)]).reshape(-1, width, window.shape[1])
        kept = np.arange(self._num_positions(len(span)))
        inputs = {"features": chunks.swapaxes(1, 2).copy(), "kept": kept, "places": kept % -(-width // self.stride)}
        if self.pooled > 1:
            inputs["pooled"] = kept[: len(kept) - len(kept) % self.pooled].reshape(-1, self.pooled)
        return inputs

    @abstractmethod
    def _chunk_width(self, sound_frames: int, window_frames: int) -> int:
        """A last chunk that is shorter is padded with zeros to this."""

    def _num_positions(self, num_frames: int) -> int:
        whole, rest = divmod(num_frames, self.chunk_frames)
        return whole * math.ceil(self.chunk_frames / self.stride) + math.ceil(rest / self.stride)


class Qwen25Windows(AudioWindows):
    """Whisper's encoder on two seconds at a time. Its processor would cut off a sound that is too long."""

    stride, pooled = 2, 2

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.chunk_frames = self.window_frames = 2 * checkpoint.config()["audio_config"].get("n_window", 100)
        saved = checkpoint.read("processor_config.json").get("feature_extractor")
        seconds = (saved or checkpoint.read("preprocessor_config.json")).get("chunk_length", 300)
        self.max_samples = seconds * SAMPLE_RATE

    def num_frames(self, num_samples: int) -> int:
        return math.ceil(num_samples / FRAME_SAMPLES)

    def features(self, samples: Samples, filters: NDArray[np.float32]) -> Features:
        """As if silence followed, up to the longest sound."""
        padded = min(len(samples) + SAMPLE_RATE, self.max_samples)
        return log_mel(samples, filters, padded)[: self.num_frames(len(samples))]

    def _chunk_width(self, sound_frames: int, window_frames: int) -> int:
        return window_frames


class Qwen3Windows(AudioWindows):
    """Three convolutions over time and pitch, on each second, and attention over several of those."""

    stride, pooled = 8, 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config()["audio_config"]
        self.chunk_frames = 2 * config.get("n_window", 50)
        self.window_frames = config.get("n_window_infer", 800) // self.chunk_frames * self.chunk_frames

    def num_frames(self, num_samples: int) -> int:
        return num_samples // FRAME_SAMPLES

    def features(self, samples: Samples, filters: NDArray[np.float32]) -> Features:
        return log_mel(samples, filters, len(samples))

    def _chunk_width(self, sound_frames: int, window_frames: int) -> int:
        return min(sound_frames, self.chunk_frames)


def audio_windows(checkpoint: Checkpoint) -> AudioWindows:
    families = {"qwen2_5_omni": Qwen25Windows, "qwen3_omni_moe": Qwen3Windows}
    return families[checkpoint.config()["model_type"].removesuffix("_thinker")](checkpoint)
