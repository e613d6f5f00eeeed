"""Mistral 3 and Ministral 3: Pixtral's encoder, and a projector that merges patches."""

import math
from typing import Any

import numpy as np
from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import (
    Activation,
    Architecture,
    Join,
    Linear,
    Norm,
    rope_frequencies,
    swap_inputs,
)
from despina_backends.vision.patches import VisionEncoderShape
from despina_backends.vision.processors import (
    AUTO_TOKENS,
    CLIP_COLOURS,
    LOW_PIXELS,
    ImagePlan,
    ImageProcessor,
    LongestEdge,
    PromptReplacement,
)
from despina_backends.vision.task import Crop, Size
from despina_wire.base import Record

_IMAGE, _BREAK, _END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"


class PixtralKwargs(Record, kw_only=True):
    size: LongestEdge | None = None


class PixtralProcessor(ImageProcessor[PixtralKwargs]):
    """Encodes an image whole, at about its own size. A token ends each row, so each row is a tile."""

    kwargs_type = PixtralKwargs
    defaults = {"resample": Image.Resampling.BICUBIC, **CLIP_COLOURS, "size": {"longest_edge": 1024}}
    placeholders = {"image": _IMAGE}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.read("config.json")
        self._token_side: int = config["vision_config"].get("patch_size", 16) * config.get("spatial_merge_size", 2)

    def image(self, size: Size, detail: str, kwargs: PixtralKwargs) -> ImagePlan:
        step, longest = self._token_side, self._settings_with(kwargs)["size"]["longest_edge"]
        usual_pixels = math.inf if detail == "high" or kwargs.size else AUTO_TOKENS * step**2
        max_pixels = LOW_PIXELS if detail == "low" else usual_pixels
        shrink = max(1, max(size) / longest, math.sqrt(math.prod(size) / max_pixels))
        columns, rows = (max(1, math.ceil(math.floor(side / shrink) / step)) for side in size)
        text = _BREAK.join([_IMAGE * columns] * rows) + _END
        crop = Crop(size=(columns * step, rows * step), num_tiles=rows)
        return ImagePlan(PromptReplacement(text, [Tile(rows=1, columns=columns)] * rows), [crop])


def mistral3_encoder(config: Any) -> Architecture:
    vision, prefix = config.vision_config, "multi_modal_projector"
    if not isinstance(config.vision_feature_layer, int):
        raise ValueError("its projector reads several layers of the vision encoder, which is not supported")
    head_size, merger = vision.hidden_size // vision.num_attention_heads, f"{prefix}.patch_merger.merging_layer"
    # Rows take the even frequencies, and columns the odd ones.
    by_axis = rope_frequencies(vision.rope_parameters["rope_theta"], head_size // 2).reshape(-1, 2).T
    return Architecture(
        shape=VisionEncoderShape(vision.patch_size, config.spatial_merge_size, has_rotary=True),
        width=vision.hidden_size,
        num_layers=range(vision.num_hidden_layers + 1)[config.vision_feature_layer],
        num_heads=vision.num_attention_heads,
        activation=vision.hidden_act,
        epsilon=1e-5,
        patches="vision_tower.patch_conv",
        input_norm="vision_tower.ln_pre",
        frequencies=(np.eye(2, dtype=np.float32)[..., None] * by_axis).reshape(2, -1),
        layer="vision_tower.transformer.layers.{}",
        norms=("attention_norm", "ffn_norm"),
        queries_keys_values=["attention.q_proj", "attention.k_proj", "attention.v_proj"],
        attention_output="attention.o_proj",
        mlp=["feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"],
        projector=[
            Norm(f"{prefix}.norm", config.text_config.rms_norm_eps),
            Join(),
            Linear(merger),
            Linear(f"{prefix}.linear_1"),
            Activation(config.projector_hidden_act),
            Linear(f"{prefix}.linear_2"),
        ],
        rewrites={f"{merger}.weight": lambda weight: swap_inputs(weight, vision.hidden_size)},
    )
