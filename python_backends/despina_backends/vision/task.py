"""The task that the prompt stage passes to the see stage: a language model's task, with its images and frames."""

import math
from typing import Annotated, Any

from msgspec import Meta, structs

from despina_backends.llm.task import Task
from despina_backends.media.image import MAX_PIXELS, MAX_SIDE
from despina_wire.base import Count, Record
from despina_wire.packing import Blob

Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Size = tuple[int, int]
"""Width and height."""
Box = tuple[Count, Count, Side, Side]
"""Left, top, right and bottom."""


class Crop(Record, kw_only=True):
    """What the vision encoder sees in one pass: an image, or a part of one."""

    source: int = -1
    """The index of the image's size at which it is cut."""
    box: Box | None = None
    size: tuple[Side, Side]
    """It is then resized to this."""
    num_tiles: Annotated[int, Meta(ge=1)] = 1
    """Its tokens are divided evenly among this many of the prompt's tiles."""


class ImageItem(Record, kw_only=True, tag=True):
    """An image file. It stays encoded, since its embeddings may be in the cache."""

    file: Blob
    param: str = "messages"
    sizes: Annotated[list[tuple[Side, Side]], Meta(min_length=1, max_length=4)]
    """It is resized to each in turn, as the model's own processor would."""
    crops: Annotated[list[Crop], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if max(*map(math.prod, self.sizes), sum(math.prod(crop.size) for crop in self.crops)) > MAX_PIXELS:
            raise ValueError(f"An image cannot be resized to more than {MAX_PIXELS:,} pixels")
        if not all(map(self._holds, self.crops)):
            raise ValueError("A crop must lie within the image, at one of its sizes")

    def _holds(self, crop: Crop) -> bool:
        if not -len(self.sizes) <= crop.source < len(self.sizes):
            return False
        width, height = self.sizes[crop.source]
        left, top, right, bottom = crop.box or (0, 0, width, height)
        return left < right <= width and top < bottom <= height


class FramesItem(Record, kw_only=True, tag=True):
    """The frames of a video that make one tile."""

    pixels: Blob
    """[frames, height, width, 3] in uint8."""
    size: tuple[Side, Side]

    @property
    def crops(self) -> list[Crop]:
        return [Crop(size=self.size)]


VisionItem = ImageItem | FramesItem


class VisionTask(Task, kw_only=True, tag="see"):
    items: list[VisionItem]
    """They give the embeddings of the `tiles` that are not sound, in order."""

    def __post_init__(self) -> None:
        num_whole = sum(not (tile.is_sound or tile.top or tile.left) for tile in self.tiles)
        if sum(crop.num_tiles for item in self.items for crop in item.crops) != num_whole:
            raise ValueError("The items do not make as many tiles as the prompt has")


def task_fields(task: Task) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(task).items() if name in Task.__struct_fields__}
