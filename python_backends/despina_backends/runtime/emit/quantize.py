"""Round a matmul's weight, [outputs, inputs], to fewer bits, and lay it out for the operator that reads it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from despina_backends.core.machine import usable_cores
from despina_backends.runtime.emit.writer import Floats

Codes = NDArray[np.uint8]
Packed = tuple[Codes, NDArray[np.uint16]]
"""The codes, [STREAMS, ...], and the scales of one of our own matmuls."""
Piece = TypeVar("Piece")

BLOCK_SIZE = 32
"""Of our own four bits, and of ONNX Runtime's `MatMulNBits`."""

# As in the kernels.
GROUP, PANEL, STREAMS, _SUPER_BLOCKS, _SIGNS = 64, 32, 4, 8, 0x9E3779B97F4A7C15
_MAX_CODE, _MAX_LENGTH = np.float32(127), np.float32(179)

_PIECE_WEIGHTS = 1 << 17
"""So many, and their temporaries, stay in a core's cache."""
_REFITS = 3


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


@cache
def rotation() -> Floats:
    """What the kernels multiply each group of inputs by: sign flips, and then an unscaled Hadamard matrix."""
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (GROUP.bit_length() - 1))
    signs = np.array([[-1 if _SIGNS >> bit & 1 else 1] for bit in range(GROUP)], np.float32)
    return np.asarray(signs * hadamard, np.float32)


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


def quantize_int8(weight: Floats, by_column: Floats) -> Packed:
    """Each column takes its scale, and each group of inputs is rotated, and then rounded on its own grid."""

    def pack(rows: Floats) -> Packed:
        groups = _rotated(rows)
        runs = np.square(groups).reshape(2, GROUP // 8, 2, 2, -1).sum((1, 3))
        steps = np.maximum(np.abs(groups).max(0) / _MAX_CODE, np.sqrt(runs.max((0, 1))) / _MAX_LENGTH).clip(min=1e-30)
        scales = (steps.view(np.uint32) + 0xFFFF) >> 16  # Rounded up to bfloat16, so that the bounds hold.
        codes = (np.rint(groups / (scales << 16).view(np.float32)) + 128).astype(np.uint8)
        by_panel = scales.astype(np.uint16).reshape(len(rows) // PANEL, PANEL, -1).transpose(0, 2, 1)
        return _dealt_out(codes.T.reshape(len(rows), -1, GROUP)), by_panel

    return _packed(weight, by_column, pack)


def quantize_int4(weight: Floats, by_column: Floats) -> Packed:
    """The same, but each block gets the grid with a minimum that fits it best."""

    def pack(rows: Floats) -> Packed:
        def by_row(array: NDArray[Any]) -> NDArray[Any]:
            return array.reshape(-1, array.shape[-1]).T.reshape(len(rows), -1)

        blocks = _rotated(rows).reshape(GROUP // BLOCK_SIZE, BLOCK_SIZE, -1)
        grids = _Grids(*map(by_row, _fit_grids(blocks)))
        steps, minimums = (each.reshape(-1, len(blocks)).T[:, None] for each in grids.stored())
        return _dealt_out(_paired(by_row(_codes(blocks, steps, minimums).astype(np.uint8)))), grids.packed()

    return _packed(weight, by_column, pack)


class _Grids:
    """Blocks' scales and minimums as they are stored: in a byte each, with float16 units for each superblock."""

    def __init__(self, scales: Floats, minimums: Floats) -> None:
        num_rows, self._num_blocks = scales.shape
        both = np.pad([scales, minimums], [(0, 0), (0, 0), (0, -self._num_blocks % _SUPER_BLOCKS)])
        both = both.reshape(2, num_rows, -1, _SUPER_BLOCKS)
        most = np.array([255, 127], np.float32).reshape(2, 1, 1, 1)
        self._units = (np.abs(both).max(-1, keepdims=True) / most).clip(min=2**-24).astype(np.float16)
        self._counts = np.rint(both / self._units).clip(-most, most)

    def stored(self) -> Floats:
        """The scales, and the minimums."""
        return np.asarray(self._counts * self._units).reshape(2, self._units.shape[1], -1)[..., : self._num_blocks]

    def packed(self) -> NDArray[np.uint16]:
        units, counts = (
            np.ascontiguousarray(each.reshape(2, -1, PANEL, *each.shape[2:]).transpose(1, 3, 4, 0, 2)).view(np.uint16)
            for each in (self._units, self._counts.astype(np.int16).astype(np.uint8))
        )
        return np.concatenate([each.reshape(*each.shape[:2], -1) for each in (units, counts)], axis=2)


def _fit_grids(blocks: Floats) -> tuple[Floats, Floats]:
    """The steps and minimums of blocks along the middle axis. Rounding takes turns with a least-squares line."""
    minimums, mean = blocks.min(1, keepdims=True), blocks.mean(1, keepdims=True)
    steps = (blocks.max(1, keepdims=True) - minimums) / 15
    for _ in range(_REFITS):
        codes = _codes(blocks, steps, minimums)
        codes -= (mean_code := codes.mean(1, keepdims=True))
        covariance, variance = (np.einsum("bin,bin->bn", codes, other)[:, None] for other in (blocks, codes))
        steps = covariance / np.maximum(variance, 1e-30)
        minimums = mean - steps * mean_code
    return steps, minimums


def _codes(blocks: Floats, steps: Floats, minimums: Floats) -> Floats:
    codes = blocks - minimums
    codes *= 1 / np.maximum(steps, 1e-30)
    np.rint(codes.clip(0, 15, out=codes), out=codes)
    return codes


def _paired(codes: Codes) -> Codes:
    quads = np.ascontiguousarray(codes).view(np.uint32)
    return (quads[:, 0::2] | quads[:, 1::2] << 4).view(np.uint8).reshape(len(codes), -1, GROUP // 2)


def _rotated(rows: Floats) -> Floats:
    """[GROUP, rows * groups], since NumPy is fast at sums over a short axis only if that is not the last."""
    return np.asarray(rotation().T / GROUP @ rows.reshape(-1, GROUP).T)


def _dealt_out(codes: Codes) -> Codes:
    """From [outputs, groups, bytes]: four bytes of each column of a panel, and the next four in the next stream."""
    num_panels, num_groups = len(codes) // PANEL, codes.shape[1]
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(num_panels, PANEL, num_groups, -1, STREAMS)
    return (
        np.ascontiguousarray(words.transpose(4, 0, 2, 3, 1)).view(np.uint8).reshape(STREAMS, num_panels, num_groups, -1)
    )


def in_pieces(weight: NDArray[Any], work: Callable[[NDArray[Any]], Piece]) -> list[Piece]:
    """What `work` makes of a few panels at a time."""
    count = PANEL * max(1, _PIECE_WEIGHTS // (PANEL * weight.shape[1]))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(work, (weight[first : first + count] for first in range(0, len(weight), count))))


def _packed(weight: Floats, by_column: Floats, pack: Callable[[Floats], Packed]) -> Packed:
    """`pack` is given whole panels and groups."""

    def pad_and_pack(rows: Floats) -> Packed:
        return pack(np.pad(rows * by_column, [(0, -len(rows) % PANEL), (0, -rows.shape[1] % GROUP)]))

    codes, scales = zip(*in_pieces(weight, pad_and_pack), strict=True)
    return np.concatenate(codes, axis=1), np.concatenate(scales)
