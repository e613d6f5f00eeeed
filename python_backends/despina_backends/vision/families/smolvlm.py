"""SmolVLM, SmolVLM2 and Idefics3."""

import math
from dataclasses import replace
from datetime import timedelta
from typing import Any

from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import Architecture, Join, Linear, siglip
from despina_backends.vision.processors import (
    ImagePlan,
    LongestEdge,
    PromptReplacement,
    VideoKwargs,
    VideoProcessor,
    grid_crops,
)
from despina_backends.vision.task import Crop, Size

_IMAGE, _BORDER, _GLOBAL = "<image>", "<fake_token_around_image>", "<global-img>"


class SmolVLMKwargs(VideoKwargs, kw_only=True):
    size: LongestEdge | None = None
    do_image_splitting: bool | None = None


class SmolVLMProcessor(VideoProcessor[SmolVLMKwargs]):
    """Splits an image into a grid of square tiles, followed by one tile of the whole image."""

    kwargs_type = SmolVLMKwargs
    defaults = {
        "resample": Image.Resampling.LANCZOS,
        "size": {"longest_edge": 1456},
        "do_image_splitting": True,
    }
    part_types = {"image": "image", "video": "image"}  # Only some of these templates know of video.
    placeholders = {"image": _IMAGE, "video": _IMAGE}
    default_fps = 1.0

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.read("config.json")
        vision_config = config["vision_config"]
        self._side: int = vision_config.get("image_size", 224)
        tokens_per_side = self._side // vision_config.get("patch_size", 32) // config.get("scale_factor", 2)
        self._tile = Tile(rows=tokens_per_side, columns=tokens_per_side)
        self._tokens = _IMAGE * tokens_per_side**2
        self._global_view = f"{_BORDER}{_GLOBAL}{self._tokens}{_BORDER}"

    def image(self, size: Size, detail: str, kwargs: SmolVLMKwargs) -> ImagePlan:
        side = self._side
        scaled = _with_longest(size, self._longest(size, detail, kwargs))
        splits = self.settings["do_image_splitting"] if kwargs.do_image_splitting is None else kwargs.do_image_splitting
        columns, rows = _grid(scaled, side) if splits else (1, 1)
        sizes, whole = [scaled, (columns * side, rows * side)], Crop(size=(side, side))
        if rows == columns == 1:
            return ImagePlan(PromptReplacement(self._global_view, [self._tile]), [whole], sizes)
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self._tokens}" for column in range(columns))
            for row in range(rows)
        ]
        replacement = PromptReplacement("\n".join([*lines, "", self._global_view]), [self._tile] * (rows * columns + 1))
        return ImagePlan(replacement, [*grid_crops(columns, rows, side), whole], sizes)

    def frame_pixels(self, detail: str, kwargs: SmolVLMKwargs) -> int:
        return self._side**2

    def frame_size(self, size: Size, detail: str, kwargs: SmolVLMKwargs) -> Size:
        return self._side, self._side

    def video(self, size: Size, seconds: list[float], duration: float) -> PromptReplacement:
        """The text is the one that SmolVLM2 was trained with."""
        length = timedelta(seconds=int(duration))
        opening = f"You are provided the following series of {len(seconds)} frames from a {length} [H:MM:SS] video.\n"
        frames = [f"\nFrame from {int(at) // 60:02}:{int(at) % 60:02}:{self._global_view}" for at in seconds]
        return PromptReplacement("".join([opening, *frames, "\n\n"]), [self._tile] * len(seconds))

    def _longest(self, size: Size, detail: str, kwargs: SmolVLMKwargs) -> int:
        if detail == "low":
            return self._side
        if kwargs.size:
            return kwargs.size.longest_edge
        default: int = self.settings["size"]["longest_edge"]
        return default if detail == "high" else min(default, max(1, max(size) // self._side) * self._side)


def _with_longest(size: Size, longest: int) -> Size:
    """Scale to this longest side. As in the model's processor, the other side is rounded up to an even number."""
    width, height = size
    other = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    other = max(1, other + other % 2)
    return (longest, other) if width >= height else (other, longest)


def _grid(size: Size, side: int) -> Size:
    """Columns and rows. The longer side is rounded up to whole tiles, and the other is scaled and rounded up."""
    width, height = size
    along = math.ceil(max(size) / side)
    other = int(along * side / (width / height)) if width >= height else int(along * side * (width / height))
    across = max(1, math.ceil(other / side))
    return (along, across) if width >= height else (across, along)


def smolvlm_encoder(config: Any) -> Architecture:
    from despina_backends.vision.families.build import smolvlm_table_rows

    projection, rows = Linear("connector.modality_projection.proj"), smolvlm_table_rows(config)
    arch = siglip(config.vision_config, "vision_model", config.scale_factor, [Join(), projection])
    return replace(arch, rewrites={arch.position_table: lambda table: table[rows]})
