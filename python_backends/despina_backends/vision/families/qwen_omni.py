"""Qwen2.5-Omni and Qwen3-Omni, which see as Qwen2.5-VL and Qwen3-VL do, and weave a video's sound into its frames."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import Architecture, Join, Norm, Step
from despina_backends.vision.families import qwen
from despina_backends.vision.processors import PromptReplacement

_MERGER = "visual.merger"


class OmniKwargs(qwen.QwenKwargs, kw_only=True):
    use_audio_in_video: bool = False


class QwenOmniProcessor(qwen.Qwen2VLProcessor):
    kwargs_type = OmniKwargs
    part_types = {kind: kind for kind in ("image", "video", "audio")}
    sound_markers: ClassVar[tuple[str, str]]
    has_paired_markers: ClassVar[bool]
    """As in `Tile`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config()
        self._positions_per_second: float = config.get("position_id_per_seconds", 25)
        self._positions_per_chunk = int(self._positions_per_second * config.get("seconds_per_chunk", 2))

    def sound(self, num_tokens: int) -> PromptReplacement:
        return self._replacement([Tile(rows=1, columns=num_tokens, is_sound=True)])

    def with_sound(self, video: PromptReplacement, num_tokens: int) -> PromptReplacement:
        """A video whose sound track has this many tokens."""
        size = video.tiles[0].num_tokens
        times = np.repeat([frame.moment for frame in video.tiles], size)
        heard_before = self._sound_before(times).clip(max=num_tokens).reshape(-1, size)
        tiles, heard = [], 0

        def hear_until(stop: int) -> None:
            nonlocal heard
            if stop > heard:
                tiles.append(Tile(rows=1, columns=stop - heard, moment=heard, is_sound=True))
                heard = stop

        for frame, counts in zip(video.tiles, heard_before, strict=True):
            for count, first, length in zip(*np.unique(counts, return_index=True, return_counts=True), strict=True):
                hear_until(int(count))
                tiles += _rectangles(frame, int(first), int(first + length))
        hear_until(num_tokens)
        marked = [structs.replace(tile, has_paired_markers=self.has_paired_markers) for tile in tiles]
        return PromptReplacement(self._replacement(marked).text.join(self.sound_markers), marked)

    @abstractmethod
    def _sound_before(self, times: NDArray[np.float64]) -> NDArray[np.int64]:
        """How many tokens of sound come before each of a video's tokens, given their positions in time."""

    def _replacement(self, tiles: list[Tile]) -> PromptReplacement:
        text = "".join(self.placeholders["audio" if tile.is_sound else "video"] * tile.num_tokens for tile in tiles)
        return PromptReplacement(text, tiles)

    def _interval(self, seconds: float) -> float:
        return round(seconds * self._positions_per_second, 6)  # A last digit must not move a frame past a sound.


class Qwen25OmniProcessor(QwenOmniProcessor):
    """Frames and sound take turns in chunks of two seconds, the frames first."""

    placeholders = {"image": "<|IMAGE|>", "video": "<|VIDEO|>", "audio": "<|AUDIO|>"}
    sound_markers = ("<|audio_bos|>", "<|audio_eos|>")
    has_paired_markers = True

    def _sound_before(self, times: NDArray[np.float64]) -> NDArray[np.int64]:
        """No chunk is without a token of the video: where frames are further apart, it takes one from the next."""
        indices = np.arange(len(times))
        chunks = indices + np.minimum.accumulate(times // self._positions_per_chunk - indices)
        return np.asarray(chunks * self._positions_per_chunk, np.int64)


class Qwen3OmniProcessor(QwenOmniProcessor):
    """Frames and sound come in the order of their times, which are not rounded."""

    placeholders = qwen.Qwen2VLProcessor.placeholders | {"audio": "<|audio_pad|>"}
    sound_markers = ("<|audio_start|>", "<|audio_end|>")
    has_paired_markers = False

    def _sound_before(self, times: NDArray[np.float64]) -> NDArray[np.int64]:
        return np.ceil(times).astype(np.int64)

    def _moment(self, exact: float) -> float:
        return exact


def _rectangles(frame: Tile, first: int, stop: int) -> Iterator[Tile]:
    """The tiles for a run of a frame's tokens."""
    while first < stop:
        top, left = divmod(first, frame.columns)
        rows = 1 if left else max(1, (stop - first) // frame.columns)
        columns = min(frame.columns - left, stop - first)
        yield structs.replace(frame, top=top, left=left, rows=rows, columns=columns)
        first += rows * columns


def qwen25_omni_encoder(config: Any) -> Architecture:
    return replace(qwen.qwen25_encoder(config), queries_keys_values=["attn.q", "attn.k", "attn.v"])


def qwen3_omni_encoder(config: Any) -> Architecture:
    def mlp(merger: str) -> list[Step]:
        return qwen.gelu_mlp(f"{merger}.mlp.0", f"{merger}.mlp.2")

    deepstack: dict[int, list[Step]] = {
        layer: [Join(), Norm(f"{_MERGER}_list.{index}.ln_q"), *mlp(f"{_MERGER}_list.{index}")]
        for index, layer in enumerate(config.vision_config.deepstack_visual_indexes)
    }
    projector = [Norm(f"{_MERGER}.ln_q"), Join(), *mlp(_MERGER)]
    return replace(qwen.qwen35_encoder(config), projector=projector, deepstack_projectors=deepstack)
