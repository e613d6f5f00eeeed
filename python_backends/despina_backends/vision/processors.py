"""What a family's processor tells, from an image's size alone: how the image is cut and resized, and its tokens."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from PIL import Image

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.task import Tile
from despina_backends.vision.task import Crop, Size
from despina_wire.base import Record
from despina_wire.errors import SetupError, invalid

LOW_PIXELS = 512 * 512
AUTO_TOKENS = 1280
"""Checkpoints allow up to 16,384 tokens for an image, and the vision encoder's attention grows with their square."""
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_DEFAULTS: dict[str, Any] = {
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}

_FrameCount = Annotated[int, Meta(ge=1, le=64)]


class VideoKwargs(Record, kw_only=True):
    """The `mm_processor_kwargs` of every family that takes video."""

    fps: Annotated[float, Meta(gt=0, le=1000)] | None = None
    max_frames: _FrameCount = 16
    num_frames: _FrameCount | None = None

    def __post_init__(self) -> None:
        if self.fps and self.num_frames:
            raise ValueError("Give 'fps' or 'num_frames', not both")


class LongestEdge(Record, kw_only=True):
    longest_edge: Annotated[int, Meta(ge=1, le=4096)]


KwargsT = TypeVar("KwargsT", bound=Record)
VideoKwargsT = TypeVar("VideoKwargsT", bound=VideoKwargs)


@dataclass(frozen=True)
class PromptReplacement:
    """What replaces an attachment's placeholder. The text has one of the `tile_tokens` for each token of the tiles."""

    text: str
    tiles: list[Tile]


@dataclass(frozen=True)
class ImagePlan:
    """`crops` and `sizes` are as in `ImageItem`, whose sizes start with the one that was planned for."""

    replacement: PromptReplacement
    crops: list[Crop]
    sizes: list[Size] = field(default_factory=list)


class ImageProcessor(ABC, Generic[KwargsT]):
    """Gives the sizes and tokens of the model's own processor in transformers."""

    kwargs_type: type[KwargsT]
    defaults: ClassVar[dict[str, Any]]
    """The settings that apply where preprocessor_config.json has none."""
    part_types: ClassVar[dict[str, str]] = {"image": "image", "video": "video"}
    """What the chat template calls each kind of attachment."""
    placeholders: ClassVar[dict[str, str]]
    """The token that the chat template writes for each kind that the model takes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.read("processor_config.json").get("image_processor")
        if not (saved := saved or checkpoint.read("preprocessor_config.json")):
            cause = "it has no preprocessor_config.json; copy that from the model that it was made from"
            raise SetupError(f"Cannot serve '{checkpoint.folder}': {cause}.")
        self.settings = _DEFAULTS | self.defaults | _given(saved)
        self.resample = Image.Resampling(self.settings["resample"])

    @property
    def tile_tokens(self) -> set[str]:
        """The tokens whose embeddings the vision encoder gives."""
        return set(self.placeholders.values())

    def parse_kwargs(self, kwargs: dict[str, Any]) -> KwargsT:
        try:
            return msgspec.convert(kwargs, self.kwargs_type)
        except msgspec.ValidationError as error:
            raise invalid(error, "mm_processor_kwargs") from None

    @abstractmethod
    def image(self, size: Size, detail: str, kwargs: KwargsT) -> ImagePlan: ...

    def before_expanding(self, prompt: str) -> str:
        return prompt

    def normalized(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        mean, deviation = (np.array(self.settings[name], np.float32) for name in ("image_mean", "image_std"))
        scaled: NDArray[np.float32] = pixels.astype(np.float32) * self.settings["rescale_factor"]
        return (scaled - mean) / deviation if self.settings["do_normalize"] else scaled

    def _settings_with(self, kwargs: KwargsT) -> dict[str, Any]:
        return self.settings | _given(msgspec.to_builtins(kwargs))


class VideoProcessor(ImageProcessor[VideoKwargsT]):
    default_fps: ClassVar[float]
    frames_per_tile = 1

    @abstractmethod
    def frame_pixels(self, detail: str, kwargs: VideoKwargsT) -> int:
        """The largest area that a video frame is resized to."""

    @abstractmethod
    def frame_size(self, size: Size, detail: str, kwargs: VideoKwargsT) -> Size: ...

    @abstractmethod
    def video(self, size: Size, seconds: list[float], duration: float) -> PromptReplacement:
        """`size` is that of the resized frames, and `seconds` their times."""


def fit_pixels(size: Size, step: int, min_pixels: int, max_pixels: int, min_steps: int = 0) -> Size:
    """The nearest size whose sides are whole steps, unless that has too few or too many pixels."""
    pixels = math.prod(size)
    width, height = (max(min_steps, round(side / step)) for side in size)
    if width * height * step**2 > max_pixels:
        width, height = (max(1, math.floor(side / math.sqrt(pixels / max_pixels) / step)) for side in size)
    elif width * height * step**2 < min_pixels:
        width, height = (math.ceil(side * math.sqrt(min_pixels / pixels) / step) for side in size)
    most = max(1, max_pixels // step**2)  # Where the short side is held at one step, the long one must still fit.
    return min(width, most) * step, min(height, most) * step


def grid_crops(columns: int, rows: int, side: int) -> list[Crop]:
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    return [Crop(box=(left, top, left + side, top + side), size=(side, side)) for left, top in corners]


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
