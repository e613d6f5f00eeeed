"""Round a matmul's weight, [outputs, inputs], to fewer bits, and lay it out for the operator that reads it."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from despina_backends.core.machine import usable_cores
from despina_backends.runtime.emit.writer import Floats
from despina_backends.runtime.kernels import find_kernels
from despina_wire.errors import SetupError

Codes = NDArray[np.uint8]
Packed = tuple[Codes, NDArray[np.uint16]]
"""The codes, [STREAMS, ...], and the scales of one of our own matmuls."""
Piece = TypeVar("Piece")

BLOCK_SIZE = 32
"""Of ONNX Runtime's `MatMulNBits`."""

# As in the kernels.
GROUP, PANEL, STREAMS, _SUPER_GROUPS, _SUPERBLOCK_WORDS = 64, 32, 4, 4, 320

_PIECE_WEIGHTS = 1 << 18
"""So many, and their temporaries, stay in a core's cache."""


def quantize_blocks(weight: Floats, bits: int) -> tuple[Codes, Floats]:
    """Round each run of BLOCK_SIZE inputs to its own symmetric grid.

    Returns codes [outputs, blocks, bytes], offset by half their range, and scales [outputs, blocks].
    """
    half = 1 << (bits - 1)
    blocks = np.pad(weight, [(0, 0), (0, -weight.shape[1] % BLOCK_SIZE)]).reshape(len(weight), -1, BLOCK_SIZE)
    # The grid has one more step below zero than above, so the sign of the scale puts the extreme weight there.
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / np.float32(-half)
    codes = (np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-half, half - 1) + half).astype(np.uint8)
    if bits == 4:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes, scales[..., 0]


def column_scales(weight: Floats, input_power: Floats | None) -> Floats:
    """What to multiply each column by before it is rounded, and divide its input by.

    A block's rounding errors are as large as its weights, and count as much as the inputs that they meet. Their
    product is least when each column's weights and inputs are equally large. `input_power` has the inputs' mean
    squares. The result also brings the weights to a size whose units float16 holds well.
    """
    power = np.einsum("oi,oi->i", weight, weight) / len(weight) + np.float32(1e-20)
    scales = np.ones_like(power)
    if input_power is not None:  # The floors are for what the sample did not show, and for columns of zeros.
        scales = ((input_power + 0.05 * input_power.mean() + 1e-20) / (power + 0.01 * power.mean())) ** 0.25
    return np.asarray(scales * 64 / np.sqrt((power * scales**2).mean()), np.float32)


def quantize(weight: Floats, by_column: Floats, bits: int) -> Packed:
    """For our own 8 or 4 bits. Each column takes its scale, and each group of inputs is rotated, and then rounded."""
    weight, by_column = (np.ascontiguousarray(array, np.float32) for array in (weight, by_column))
    num_panels, num_groups = -(-len(weight) // PANEL), -(-weight.shape[1] // GROUP)
    codes = np.empty((STREAMS, num_panels, num_groups * GROUP * PANEL * bits // 8 // STREAMS), np.uint8)
    words = num_groups * PANEL if bits == 8 else -(-num_groups // _SUPER_GROUPS) * _SUPERBLOCK_WORDS
    scales = np.zeros((num_panels, words), np.uint16)
    # The `Rounding` of `kernels/quantize.c`.
    job = (ctypes.c_int64 * 6)(*(array.ctypes.data for array in (weight, by_column, codes, scales)), *weight.shape)
    round_panels = partial(getattr(_library(), f"quantize_int{bits}"), job)
    in_pieces(weight.shape, lambda start, stop: round_panels(ctypes.c_int64(start), ctypes.c_int64(stop)))
    return codes, scales


def in_pieces(shape: tuple[int, ...], work: Callable[[int, int], Piece]) -> list[Piece]:
    """What `work` makes of each few panels of a weight, given where they start and stop."""
    num_panels, count = -(-shape[0] // PANEL), max(1, _PIECE_WEIGHTS // (PANEL * shape[1]))
    starts = range(0, num_panels, count)
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(work, starts, [*starts[1:], num_panels]))


@cache
def _library() -> ctypes.CDLL:
    """Every level gives the same codes."""
    path, why_not = find_kernels()
    if path is None:
        raise SetupError(f"A graph for our kernels cannot be built, since {why_not}.")
    return ctypes.CDLL(str(path))
