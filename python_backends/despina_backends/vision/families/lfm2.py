"""LFM2-VL: SigLIP 2, which sees an image in its own proportions."""

import math
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, structs
from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import Activation, Architecture, Join, Linear, Norm, Step, siglip, swap_inputs
from despina_backends.vision.processors import ImagePlan, ImageProcessor, PromptReplacement, fit_pixels, grid_crops
from despina_backends.vision.task import Crop, Size
from despina_wire.base import Record
from despina_wire.errors import RequestError

_START, _IMAGE, _THUMBNAIL, _END = "<|image_start|>", "<image>", "<|img_thumbnail|>", "<|image_end|>"

_TokenCount = Annotated[int, Meta(ge=1, le=1024)]


class Lfm2Kwargs(Record, kw_only=True):
    do_image_splitting: bool | None = None
    min_image_tokens: _TokenCount | None = None
    max_image_tokens: _TokenCount | None = None


class Lfm2Processor(ImageProcessor[Lfm2Kwargs]):
    """Encodes a small image as one tile at about its own size. For a large one, a grid of square tiles comes first."""

    kwargs_type = Lfm2Kwargs
    defaults = {
        "resample": Image.Resampling.BILINEAR,
        "encoder_patch_size": 16,
        "downsample_factor": 2,
        "min_image_tokens": 64,
        "max_image_tokens": 256,
        "do_image_splitting": True,
        "max_pixels_tolerance": 2.0,
        "tile_size": 512,
        "min_tiles": 2,
        "max_tiles": 10,
        "use_thumbnail": True,
    }
    placeholders = {"image": _IMAGE}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._token_side: int = self.settings["encoder_patch_size"] * self.settings["downsample_factor"]

    def image(self, size: Size, detail: str, kwargs: Lfm2Kwargs) -> ImagePlan:
        settings, step = self._settings_with(kwargs), self._token_side
        if (kwargs.min_image_tokens or 0) > settings["max_image_tokens"]:
            raise RequestError("'min_image_tokens' is more than 'max_image_tokens'.", "mm_processor_kwargs")
        min_pixels, max_pixels = (settings[name] * step**2 for name in ("min_image_tokens", "max_image_tokens"))
        whole = Crop(source=0, size=fit_pixels(size, step, min(min_pixels, max_pixels), max_pixels, min_steps=1))
        pixels = math.prod(max(settings["encoder_patch_size"], round(side / step) * step) for side in size)
        splits = settings["do_image_splitting"] and pixels > max_pixels * settings["max_pixels_tolerance"]
        columns, rows = _grid(size, settings) if splits and detail != "low" else (1, 1)
        if rows == columns == 1:
            return self._plan([""], [whole], [])
        side = settings["tile_size"]
        labels = [f"<|img_row_{row + 1}_col_{column + 1}|>" for row in range(rows) for column in range(columns)]
        crops = grid_crops(columns, rows, side)
        if settings["use_thumbnail"]:
            labels, crops = [*labels, _THUMBNAIL], [*crops, whole]
        return self._plan(labels, crops, [(columns * side, rows * side)])

    def _plan(self, labels: list[str], crops: list[Crop], sizes: list[Size]) -> ImagePlan:
        step = self._token_side
        tiles = [Tile(rows=crop.size[1] // step, columns=crop.size[0] // step) for crop in crops]
        text = "".join(label + _IMAGE * tile.stop for label, tile in zip(labels, tiles, strict=True))
        return ImagePlan(PromptReplacement(f"{_START}{text}{_END}", tiles), crops, sizes)


def _grid(size: Size, settings: dict[str, Any]) -> Size:
    """The columns and rows nearest to the image's proportions. Among equals, the most that the image half fills."""
    least, most, (width, height) = settings["min_tiles"], settings["max_tiles"], size
    sides = range(1, most + 1)

    def misfit(grid: Size) -> tuple[float, int]:
        count = math.prod(grid)
        is_filled = 2 * width * height > count * settings["tile_size"] ** 2
        return abs(width / height - grid[0] / grid[1]), -count if is_filled else count

    return min(((columns, rows) for columns in sides for rows in sides if least <= columns * rows <= most), key=misfit)


def lfm2_encoder(config: Any) -> Architecture:
    vision, prefix = config.vision_config, "multi_modal_projector"
    projector: list[Step] = [
        Join(),
        *([Norm(f"{prefix}.layer_norm", 1e-5)] if config.projector_use_layernorm else []),
        Linear(f"{prefix}.linear_1"),
        Activation(config.projector_hidden_act),
        Linear(f"{prefix}.linear_2"),
    ]
    arch = siglip(vision, "vision_tower", config.downsample_factor, projector)
    return replace(
        arch,
        shape=structs.replace(arch.shape, table_form="antialiased", table_side=math.isqrt(vision.num_patches)),
        rewrites={f"{arch.patches}.weight": lambda weight: swap_inputs(weight, vision.patch_size**2)},
    )
