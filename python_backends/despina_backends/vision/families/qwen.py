"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, field, structs
from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import Activation, Architecture, Join, Linear, Norm, Step, rope_frequencies
from despina_backends.vision.patches import VisionEncoderShape
from despina_backends.vision.processors import (
    AUTO_TOKENS,
    CLIP_COLOURS,
    LOW_PIXELS,
    ImagePlan,
    PromptReplacement,
    VideoKwargs,
    VideoProcessor,
    fit_pixels,
)
from despina_backends.vision.task import Crop, Size
from despina_wire.base import Record
from despina_wire.errors import RequestError

_IMAGE, _VIDEO, _START, _END = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
_MIN_TOKENS, _FRAME_TOKENS = 4, 768

_PixelCount = Annotated[int, Meta(ge=1, le=2**24)]


class _PixelBounds(Record, kw_only=True):
    """Despite their names, both count pixels."""

    shortest_edge: _PixelCount | None = None
    longest_edge: _PixelCount | None = None


class QwenKwargs(VideoKwargs, kw_only=True):
    min_pixels: _PixelCount | None = None
    max_pixels: _PixelCount | None = None
    size: _PixelBounds = field(default_factory=_PixelBounds)


class Qwen2VLProcessor(VideoProcessor[QwenKwargs]):
    """Encodes an image as one tile at about its own size, and a video as one tile for every two frames."""

    kwargs_type: type[QwenKwargs] = QwenKwargs
    defaults = {
        "resample": Image.Resampling.BICUBIC,
        **CLIP_COLOURS,
        "size": {},
        "patch_size": 14,
        "merge_size": 2,
        "temporal_patch_size": 2,
    }
    placeholders = {"image": _IMAGE, "video": _VIDEO}
    default_fps = 2.0

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = self.settings
        self.frames_per_tile = settings["temporal_patch_size"]
        self._token_side: int = settings["patch_size"] * settings["merge_size"]
        self._min_pixels: int = settings.get("min_pixels") or settings["size"].get("shortest_edge") or 56 * 56
        self._max_pixels: int = settings.get("max_pixels") or settings["size"].get("longest_edge") or 28 * 28 * 1280

    def image(self, size: Size, detail: str, kwargs: QwenKwargs) -> ImagePlan:
        fitted = fit_pixels(size, self._token_side, *self._bounds(detail, kwargs))
        tile = self._tile(fitted)
        return ImagePlan(PromptReplacement(self.placeholders["image"] * tile.stop, [tile]), [Crop(size=fitted)])

    def frame_pixels(self, detail: str, kwargs: QwenKwargs) -> int:
        return min(self._bounds(detail, kwargs)[1], _FRAME_TOKENS * self._token_side**2)

    def frame_size(self, size: Size, detail: str, kwargs: QwenKwargs) -> Size:
        max_pixels = self.frame_pixels(detail, kwargs)
        return fit_pixels(size, self._token_side, min(self._bounds(detail, kwargs)[0], max_pixels), max_pixels)

    def video(self, size: Size, seconds: list[float], duration: float) -> PromptReplacement:
        interval = self._interval(duration / len(seconds) * self.frames_per_tile)
        count = math.ceil(len(seconds) / self.frames_per_tile)
        tiles = [self._tile(size, self._moment(index * interval)) for index in range(count)]
        return PromptReplacement(self.placeholders["video"] * sum(tile.stop for tile in tiles), tiles)

    def _interval(self, seconds: float) -> float:
        """How far apart in position two tiles are, if they are this far apart in time."""
        return 1

    def _moment(self, exact: float) -> float:
        return int(exact)

    def _tile(self, size: Size, moment: float = 0) -> Tile:
        return Tile(rows=size[1] // self._token_side, columns=size[0] // self._token_side, moment=moment)

    def _bounds(self, detail: str, kwargs: QwenKwargs) -> tuple[int, int]:
        min_pixels, max_pixels = (
            kwargs.min_pixels or kwargs.size.shortest_edge,
            kwargs.max_pixels or kwargs.size.longest_edge,
        )
        if min_pixels and max_pixels and min_pixels > max_pixels:
            raise RequestError("'min_pixels' is more than 'max_pixels'.", "mm_processor_kwargs")
        default_min, default_max = self._min_pixels, self._max_pixels
        if detail != "high":
            default_min = min(default_min, _MIN_TOKENS * self._token_side**2)
            default_max = min(default_max, AUTO_TOKENS * self._token_side**2)
        max_pixels = max_pixels or max(default_max, min_pixels or 0)
        max_pixels = min(max_pixels, LOW_PIXELS) if detail == "low" else max_pixels
        return min(min_pixels or default_min, max_pixels), max_pixels


class Qwen25VLProcessor(Qwen2VLProcessor):
    """Its temporal positions are proportional to the time in the video."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._tokens_per_second: float = checkpoint.read("config.json")["vision_config"].get("tokens_per_second", 4)

    def _interval(self, seconds: float) -> float:
        return seconds * self._tokens_per_second


class Qwen3VLProcessor(Qwen2VLProcessor):
    """Writes each video tile's time as text before it, and positions the tile as an image."""

    def video(self, size: Size, seconds: list[float], duration: float) -> PromptReplacement:
        tile, count = self._tile(size), self.frames_per_tile
        groups = [seconds[first : first + count] for first in range(0, len(seconds), count)]
        texts = [f"<{(group[0] + group[-1]) / 2:.1f} seconds>{_START}{_VIDEO * tile.stop}{_END}" for group in groups]
        return PromptReplacement("".join(texts), [tile] * len(groups))

    def before_expanding(self, prompt: str) -> str:
        return prompt.replace(f"{_START}{_VIDEO}{_END}", _VIDEO)


def qwen2_encoder(config: Any) -> Architecture:
    vision = config.vision_config
    width = getattr(vision, "embed_dim", vision.hidden_size)
    frequencies = rope_frequencies(vision.rope_parameters["rope_theta"], width // vision.num_heads // 4)
    return Architecture(
        shape=VisionEncoderShape(
            vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size, has_rotary=True
        ),
        width=width,
        num_layers=vision.depth,
        num_heads=vision.num_heads,
        activation=vision.hidden_act,
        epsilon=1e-6,
        patches="visual.patch_embed.proj",
        layer="visual.blocks.{}",
        norms=("norm1", "norm2"),
        queries_keys_values=["attn.qkv"],
        attention_output="attn.proj",
        mlp=["mlp.fc1", "mlp.fc2"],
        projector=[Norm("visual.merger.ln_q"), Join(), *gelu_mlp("visual.merger.mlp.0", "visual.merger.mlp.2")],
        frequencies=np.kron(np.eye(2, dtype=np.float32), frequencies),
    )


def qwen25_encoder(config: Any) -> Architecture:
    vision, arch = config.vision_config, qwen2_encoder(config)
    merge = vision.spatial_merge_size
    windowed = frozenset(range(vision.depth)).difference(vision.fullatt_block_indexes)
    window_side = vision.window_size // merge // vision.patch_size * merge if windowed else 0
    return replace(
        arch,
        shape=structs.replace(arch.shape, window_side=window_side),
        mlp=["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
        windowed_layers=windowed,
    )


def qwen35_encoder(config: Any) -> Architecture:
    arch, table_side = qwen2_encoder(config), math.isqrt(config.vision_config.num_position_embeddings)
    return replace(
        arch,
        shape=structs.replace(arch.shape, table_form="bilinear", table_side=table_side),
        position_table="visual.pos_embed.weight",
        mlp=["mlp.linear_fc1", "mlp.linear_fc2"],
        projector=[
            Norm("visual.merger.norm"),
            Join(),
            *gelu_mlp("visual.merger.linear_fc1", "visual.merger.linear_fc2"),
        ],
    )


def qwen3_encoder(config: Any) -> Architecture:
    """Qwen3.5's, with DeepStack."""

    def merger(prefix: str) -> list[Step]:
        return [Join(), Norm(f"{prefix}.norm"), *gelu_mlp(f"{prefix}.linear_fc1", f"{prefix}.linear_fc2")]

    layers = enumerate(config.vision_config.deepstack_visual_indexes)
    deepstack = {layer: merger(f"visual.deepstack_merger_list.{index}") for index, layer in layers}
    return replace(qwen35_encoder(config), deepstack_projectors=deepstack)


def gelu_mlp(first: str, second: str) -> list[Step]:
    return [Linear(first), Activation("gelu"), Linear(second)]
