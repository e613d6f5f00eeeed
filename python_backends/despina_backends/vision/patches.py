"""Split an image into crops, and a crop into the vision encoder's inputs, which build.py describes."""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from despina_backends.media.image import open_image
from despina_backends.vision.task import FramesItem, VisionItem

Pixels = NDArray[np.uint8]
"""One crop, as [frames, height, width, 3]."""

NUM_TAPS = {"bilinear": 4, "axial": 2}


class VisionEncoderShape(msgspec.Struct, frozen=True):
    patch_side: int
    """In pixels."""
    merge_side: int
    """In patches: a square of this many becomes one token."""
    num_frames: int = 1
    """Frames in a patch. A still image is repeated."""
    has_rotary: bool = False
    window_side: int = 0
    """In patches, for the layers that attend within windows."""
    table_form: Literal["bilinear", "antialiased", "axial"] | None = None
    """A table of position embeddings is a square that is stretched over the crop, or has a part for each axis."""
    table_side: int = 0


def cut_crops(item: VisionItem, resample: Image.Resampling) -> list[Pixels]:
    if isinstance(item, FramesItem):
        return [np.frombuffer(item.pixels.data, np.uint8).reshape(-1, item.size[1], item.size[0], 3)]
    image = open_image(item.file.data, item.param)
    sources = [image := image if size == image.size else image.resize(size, resample) for size in item.sizes]
    parts = (sources[crop.source].crop(crop.box) if crop.box else sources[crop.source] for crop in item.crops)
    return [np.asarray(part.resize(crop.size, resample))[None] for part, crop in zip(parts, item.crops, strict=True)]


def encoder_inputs(frames: NDArray[Any], shape: VisionEncoderShape) -> dict[str, NDArray[Any]]:
    side, merge = shape.patch_side, shape.merge_side
    rows, columns = frames.shape[1] // side, frames.shape[2] // side
    frames = np.broadcast_to(frames, (shape.num_frames, *frames.shape[1:]))[:, : rows * side, : columns * side]
    squares = frames.reshape(shape.num_frames, rows // merge, merge, side, columns // merge, merge, side, 3)
    inputs = {"patches": squares.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(rows * columns, -1)}
    positions = patch_positions(rows, columns, merge)
    if shape.has_rotary:
        inputs["positions"] = positions.astype(np.float32)
    if shape.window_side:
        inputs |= _windows(positions, shape.window_side)
    if shape.table_form:
        inputs |= _TABLE_READERS[shape.table_form](positions, shape.table_side)
    return inputs


def patch_positions(rows: int, columns: int, merge: int) -> NDArray[np.int64]:
    """Each patch's row and column, in an order that keeps together those which are merged."""
    positions = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return positions.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def _windows(positions: NDArray[np.int64], side: int) -> dict[str, NDArray[Any]]:
    outer, inner = np.divmod(positions, side)
    windows = outer[:, 0] * (outer[:, 1].max() + 1) + outer[:, 1]
    collect = (windows * side + inner[:, 0]) * side + inner[:, 1]
    spread = np.full((windows.max() + 1, side * side), -1)
    spread.flat[collect] = range(len(positions))
    return {"spread": spread, "is_patch": (spread >= 0).astype(np.int32), "collect": collect}


def _bilinear(positions: NDArray[np.int64], side: int) -> dict[str, NDArray[Any]]:
    """The table's corners are on the crop's."""
    exact = positions * (side - 1) / np.maximum(positions.max(0), 1)
    around = exact.astype(np.int64)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
    weights = (1 - np.abs(around - exact[:, None])).prod(-1)
    return {"taps": around.clip(max=side - 1) @ [side, 1], "tap_weights": weights[:, None].astype(np.float32)}


def _antialiased(positions: NDArray[np.int64], side: int) -> dict[str, NDArray[Any]]:
    """Bilinear too, but the edges meet, and where the table shrinks the filter widens with it."""
    scales = side / (positions.max(0) + 1)
    distances = np.abs(((positions + 0.5) * scales - 0.5)[..., None] - np.arange(side))  # [tokens, 2, side]
    weights = (1 - distances / np.maximum(scales, 1)[:, None]).clip(min=0).astype(np.float32)
    weights /= weights.sum(-1, keepdims=True)
    return {"row_weights": (weights[:, 0, :, None] * weights[:, 1, None]).reshape(len(positions), -1)}


def _axial(positions: NDArray[np.int64], side: int) -> dict[str, NDArray[Any]]:
    """The sum of a column's embedding, from the first half of the table, and a row's, from the second."""
    return {"taps": positions + np.array([side, 0]), "tap_weights": np.ones((len(positions), 1, 2), np.float32)}


_TABLE_READERS = {"bilinear": _bilinear, "antialiased": _antialiased, "axial": _axial}
