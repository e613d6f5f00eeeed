"""What a vocoder offers its stage, and how a stream of codes is cut into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Frames = NDArray[np.int64]
"""[frames, codebooks]"""

MASKED = -1e4
"""Added to the score of a key that a query must not see. Half precision holds it."""


@dataclass(frozen=True, kw_only=True)
class Chunking:
    """In frames of codes. The first chunk is small, for an early sound, and later ones large, which is cheaper."""

    unit: int
    """Every chunk but the last is a multiple of this."""
    first: int
    cheap: int
    """No chunk waits for more frames than this."""
    most: int
    look_ahead: int = 0
    """How many frames after a chunk must be known too."""

    def next_size(self, num_done: int, num_waiting: int, is_whole: bool) -> int:
        """0 means to wait for more.

        A chunk waits for at most half as much as has been heard, so a talker at 1.5 times real time leaves no gap.
        """
        most = min(self.most, 4 * num_done) or self.first
        if is_whole and num_waiting <= most + self.look_ahead:
            return num_waiting
        fewest = max(self.unit, min(self.cheap, num_done // 2)) if num_done else self.first
        size = min(num_waiting - self.look_ahead, most) // self.unit
        return size * self.unit if size >= fewest // self.unit else 0


class Utterance(Protocol):
    """The state of one choice's sound."""

    def decode(self, frames: Frames, count: int) -> Iterator[Floats]:
        """The sound of the next `count` frames, or as much of it as is final. The rest of `frames` is the look-ahead.

        It yields after each run of a graph, if only an empty array, so that its caller can turn to other work.
        """


class Vocoder(Protocol):
    chunking: Chunking
    num_codebooks: int
    codebook_size: int
    speakers: list[str]
    """Empty if the codes alone carry the voice."""

    def start(self, speaker: str, seed: int) -> Utterance: ...
