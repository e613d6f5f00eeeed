"""Gemma 3: SigLIP, and a projector that pools."""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import Architecture, Linear, Norm, Pool, siglip
from despina_backends.vision.patches import patch_positions
from despina_backends.vision.processors import ImagePlan, ImageProcessor, PromptReplacement
from despina_backends.vision.task import Box, Crop, Size
from despina_wire.base import Record

_START, _IMAGE, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


class Gemma3Kwargs(Record, kw_only=True):
    do_pan_and_scan: bool | None = None
    pan_and_scan_min_crop_size: Annotated[int, Meta(ge=16)] | None = None
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=16)] | None = None
    pan_and_scan_min_ratio_to_activate: Annotated[float, Meta(ge=1)] | None = None


class Gemma3Processor(ImageProcessor[Gemma3Kwargs]):
    """Squeezes an image into one square tile. With pan and scan, crops along its longer side follow."""

    kwargs_type = Gemma3Kwargs
    defaults = {
        "resample": Image.Resampling.BILINEAR,
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    placeholders = {"image": _START}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.read("config.json")
        self._side: int = config["vision_config"].get("image_size", 224)
        tokens_per_side = math.isqrt(config.get("mm_tokens_per_image", 256))
        self._tile = Tile(rows=tokens_per_side, columns=tokens_per_side)

    @property
    def tile_tokens(self) -> set[str]:
        return {_IMAGE}

    def image(self, size: Size, detail: str, kwargs: Gemma3Kwargs) -> ImagePlan:
        settings = self._settings_with(kwargs)
        boxes = _pan_and_scan(size, settings) if settings["do_pan_and_scan"] and detail != "low" else []
        text = one = f"\n\n{_START}{_IMAGE * self._tile.stop}{_END}\n\n"
        if boxes:  # The model was trained with these words.
            text = f"Here is the original image {one} and here are some crops to help you see better"
            text += f" {one}" * len(boxes)
        crops = [Crop(box=box, size=(self._side, self._side)) for box in (None, *boxes)]
        return ImagePlan(PromptReplacement(text, [self._tile] * len(crops)), crops)


def _pan_and_scan(size: Size, settings: dict[str, Any]) -> list[Box]:
    (width, height), (short, long), least = size, sorted(size), settings["pan_and_scan_min_crop_size"]
    count = min(max(2, min(math.floor(long / short + 0.5), long // least)), settings["pan_and_scan_max_num_crops"])
    step = math.ceil(long / count)
    if long / short < settings["pan_and_scan_min_ratio_to_activate"] or min(short, step) < least:
        return []
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(start, 0, stop, height) if width >= height else (0, start, width, stop) for start, stop in spans]


def gemma3_encoder(config: Any) -> Architecture:
    vision, prefix = config.vision_config, "multi_modal_projector"
    side = vision.image_size // vision.patch_size
    merge = side // math.isqrt(config.mm_tokens_per_image)
    norm, projection = f"{prefix}.mm_soft_emb_norm", f"{prefix}.mm_input_projection"
    arch = siglip(vision, "vision_tower", merge, [Pool(), Norm(norm), Linear(projection)])
    return replace(
        arch,
        rewrites={
            arch.position_table: lambda table: table[patch_positions(side, side, merge) @ [side, 1]],
            f"{norm}.weight": lambda weight: weight + 1,
            f"{projection}.weight": np.transpose,
        },
    )
