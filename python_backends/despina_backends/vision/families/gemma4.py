"""Gemma 4: an encoder that is built like its decoder, and sees an image in its own proportions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.architecture import (
    Architecture,
    Floats,
    Linear,
    Norm,
    Pool,
    Standardize,
    rope_frequencies,
    swap_inputs,
)
from despina_backends.vision.patches import VisionEncoderShape
from despina_backends.vision.processors import ImagePlan, PromptReplacement, VideoKwargs, VideoProcessor
from despina_backends.vision.task import Crop, Size

_START, _IMAGE, _VIDEO, _END = "<|image>", "<|image|>", "<|video|>", "<image|>"
_BUDGETS = (70, 140, 280, 560, 1120)
"""In tokens. It was trained with these."""
_LOW_TOKENS = _BUDGETS[0]
"""Also the default for a video's frame."""


class Gemma4Kwargs(VideoKwargs, kw_only=True):
    max_soft_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_soft_tokens not in (None, *_BUDGETS):
            raise ValueError(f"'max_soft_tokens' must be one of {', '.join(map(str, _BUDGETS))}")


class Gemma4Processor(VideoProcessor[Gemma4Kwargs]):
    """Scales an image, or a frame, to one tile that fills a budget of tokens."""

    kwargs_type = Gemma4Kwargs
    defaults = {
        "resample": Image.Resampling.BICUBIC,
        "do_normalize": False,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "max_soft_tokens": 280,
    }
    placeholders = {"image": _IMAGE, "video": _VIDEO}
    default_fps = 1.0

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._token_side: int = self.settings["patch_size"] * self.settings["pooling_kernel_size"]

    def image(self, size: Size, detail: str, kwargs: Gemma4Kwargs) -> ImagePlan:
        fitted = self._fit(size, _budget(detail, kwargs, self.settings["max_soft_tokens"]))
        tile = self._tile(fitted)
        return ImagePlan(PromptReplacement(f"{_START}{_IMAGE * tile.stop}{_END}", [tile]), [Crop(size=fitted)])

    def frame_pixels(self, detail: str, kwargs: Gemma4Kwargs) -> int:
        return _budget(detail, kwargs, _LOW_TOKENS) * self._token_side**2

    def frame_size(self, size: Size, detail: str, kwargs: Gemma4Kwargs) -> Size:
        return self._fit(size, _budget(detail, kwargs, _LOW_TOKENS))

    def video(self, size: Size, seconds: list[float], duration: float) -> PromptReplacement:
        tile = self._tile(size)
        frames = [f"{int(at) // 60:02}:{int(at) % 60:02} {_START}{_VIDEO * tile.stop}{_END}" for at in seconds]
        return PromptReplacement(" ".join(frames), [tile] * len(frames))

    def normalized(self, pixels: NDArray[np.uint8]) -> Floats:
        """In transformers, the model centres them itself."""
        return 2 * super().normalized(pixels) - 1

    def _tile(self, size: Size) -> Tile:
        return Tile(rows=size[1] // self._token_side, columns=size[0] // self._token_side)

    def _fit(self, size: Size, max_tokens: int) -> Size:
        step = self._token_side
        scale = math.sqrt(max_tokens * step**2 / math.prod(size))
        width, height = (min(max_tokens, max(1, math.floor(scale * side / step))) for side in size)
        return width * step, height * step


def _budget(detail: str, kwargs: Gemma4Kwargs, default: int) -> int:
    return _LOW_TOKENS if detail == "low" else kwargs.max_soft_tokens or default


def gemma4_encoder(config: Any) -> Architecture:
    vision = config.vision_config
    head_size, table_side = vision.head_dim, vision.position_embedding_size
    patches, table = (f"vision_tower.patch_embedder.{name}" for name in ("input_proj", "position_embedding_table"))

    def paired(weight: Floats) -> Floats:
        """It rotates each half of a head by itself. With the middle quarters swapped, the pairs are the usual ones."""
        return weight.reshape(-1, 2, 2, head_size // 4, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)

    def for_each_head(weight: Floats) -> Floats:
        heads = weight.reshape(vision.num_key_value_heads, -1)
        return heads.repeat(vision.num_attention_heads // len(heads), axis=0).reshape(-1, vision.hidden_size)

    frequencies = rope_frequencies(vision.rope_parameters["rope_theta"], head_size // 4)
    standardize = [Standardize("vision_tower.std_bias", "vision_tower.std_scale")] if vision.standardize else []
    return Architecture(
        shape=VisionEncoderShape(
            vision.patch_size, vision.pooling_kernel_size, has_rotary=True, table_form="axial", table_side=table_side
        ),
        width=vision.hidden_size,
        num_layers=vision.num_hidden_layers,
        num_heads=vision.num_attention_heads,
        activation=vision.hidden_activation,
        epsilon=vision.rms_norm_eps,
        patches=patches,
        position_table=table,
        frequencies=np.kron(np.eye(2, dtype=np.float32)[::-1], frequencies),  # Columns come first.
        layer="vision_tower.encoder.layers.{}",
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        queries_keys_values=["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        head_norms=("self_attn.q_norm", "self_attn.k_norm", ""),
        attention_output="self_attn.o_proj",
        mlp=["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
        projector=[Pool(vision.hidden_size**0.5), *standardize, Norm(), Linear("embed_vision.embedding_projection")],
        rewrites={
            f"{patches}.weight": lambda weight: swap_inputs(weight, vision.patch_size**2),
            table: lambda table: table.reshape(2 * table_side, -1),
            "q_proj.weight": paired,
            "k_proj.weight": lambda weight: for_each_head(paired(weight)),
            "v_proj.weight": for_each_head,
            "q_norm.weight": lambda weight: paired(weight) * head_size**0.5,  # Its scores are not scaled down.
            "k_norm.weight": paired,
        },
    )
