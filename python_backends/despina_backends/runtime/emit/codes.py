"""Lay out a quantized checkpoint's own codes for the operators that read them, with nothing rounded again."""

import math
import struct
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina_backends.runtime.emit.matrix import Floats, QuantizedMatrix
from despina_backends.runtime.emit.quantize import PANEL, STREAMS, Codes, Packed, in_pieces

# As in `kernels/matmul_codes.c`.
_HALF, _SUPER, _MIN_BLOCK = 32, 256, 16
_FORM = struct.Struct("16s7if16x")
_Storage = IntEnum("_Storage", "ABSENT COUNTS STEPS EXPONENTS HALVES BFLOATS FLOATS", start=0)
_Stored = tuple[_Storage, Codes]


@dataclass(frozen=True)
class CodeForm:
    """Matrices of one form can be the experts of one operator."""

    bits: int
    """As stored: 4, 5, 6 or 8."""
    block_size: int
    """A power of two. Longer blocks repeat their scales."""
    levels: bytes
    """What each code stands for, as whole numbers from 0. Empty if that is the code itself."""
    lowest_level: int = 0
    level_unit: float = 1


def code_form(matrix: QuantizedMatrix) -> CodeForm | None:
    """None if the operators cannot hold it: its blocks are short, or its levels are too fine for a byte, as FP8's."""
    block_size = _SUPER if matrix.scales.shape[1] == 1 else math.gcd(matrix.block_size, _SUPER)
    if block_size < _MIN_BLOCK:
        return None
    if matrix.levels is None:
        return CodeForm(next(bits for bits in (4, 5, 6, 8) if bits >= matrix.bits), block_size, b"")
    for unit in (1, 0.5, 0.25, 0.125):
        levels = matrix.levels / unit
        if (levels == np.rint(levels)).all() and 0 < np.ptp(levels) <= 255:
            table = (levels - levels.min()).astype(np.uint8).tobytes()
            return CodeForm(4 if len(table) <= 16 else 8, block_size, table, int(levels.min()), unit)
    return None


def as_bytes(matrix: QuantizedMatrix, form: CodeForm) -> QuantizedMatrix:
    """The same weights with no table of levels, in eight bits."""
    if not form.levels:
        return matrix
    scales = matrix.scales * np.float32(form.level_unit)
    minimums = scales * form.lowest_level + (0 if matrix.minimums is None else matrix.minimums)
    codes = np.frombuffer(form.levels, np.uint8)[matrix.codes]
    return replace(matrix, codes=codes, bits=8, scales=scales, minimums=minimums, levels=None, minimum_units=None)


def zero_points(matrix: QuantizedMatrix) -> Floats | None:
    """The code that stands for zero in each block, if every block has one."""
    if matrix.minimums is None:
        return np.zeros_like(matrix.scales)
    is_empty = matrix.scales == 0
    with np.errstate(over="ignore", invalid="ignore"):
        zeros: Floats = np.rint(-matrix.minimums / np.where(is_empty, 1, matrix.scales))
        zeros[is_empty] = zeros.flat[is_empty.argmin()]  # Any will do, so they add no new one.
        return zeros if _are_equal(-zeros * matrix.scales, matrix.minimums) else None


def by_block(matrix: QuantizedMatrix, numbers: NDArray[Any], block_size: int) -> NDArray[Any]:
    """A number for each of the matrix's blocks, repeated for each `block_size` inputs."""
    repeats = -(-matrix.block_size // block_size)
    return numbers if repeats == 1 else numbers.repeat(repeats, 1)


def pack_codes(matrix: QuantizedMatrix, form: CodeForm) -> Packed:
    """For `MatMulCodes`. Scales and minimums each take the fewest bytes that hold them exactly."""
    if form.levels and form.bits == 8:
        matrix, form = as_bytes(matrix, form), CodeForm(8, form.block_size, b"")
    matrix = matrix if len(matrix) % PANEL == 0 else matrix[np.arange(len(matrix) + -len(matrix) % PANEL) % len(matrix)]
    scales = _stored(matrix, form, matrix.scales * np.float32(form.level_unit), matrix.scale_units, are_scales=True)
    offset, minimums = _stored_minimums(matrix, form)
    grids = np.concatenate([scales[1], minimums[1]], axis=2)
    sizes = form.bits, bool(form.levels), max(form.levels, default=(1 << form.bits) - 1), form.block_size
    header = _FORM.pack(form.levels, *sizes, scales[0], minimums[0], grids.shape[2], offset + form.lowest_level)
    pieces = in_pieces(matrix.shape, lambda start, stop: _halves(matrix.codes[start * PANEL : stop * PANEL], form.bits))
    halves = np.concatenate(pieces)
    if len(halves) % STREAMS:
        halves = np.pad(halves, [(0, -len(halves) % STREAMS), (0, 0)])
    codes = halves.reshape(-1, STREAMS, halves.shape[1]).transpose(1, 0, 2).reshape(STREAMS, -1)
    return codes, np.concatenate([np.frombuffer(header, np.uint8), grids.ravel()]).view(np.uint16)


def _halves(rows: Codes, bits: int) -> Codes:
    """[panels * halves, bytes]."""
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % _HALF)]) if rows.shape[1] % _HALF else np.ascontiguousarray(rows)
    words = np.ascontiguousarray(rows.view(np.uint32).reshape(-1, PANEL, rows.shape[1] // 4).transpose(0, 2, 1))
    words = words.reshape(-1, _HALF // 4, PANEL)
    if bits == 6:
        fours, places = words.reshape(-1, 2, 4, PANEL), np.array([[6], [4], [2]], np.uint32)
        words = fours[:, :, :3] | fours[:, :, 3:] << places & 0xC0C0C0C0
    elif bits == 5:
        fifths = np.bitwise_or.reduce((words >> 4 & 0x01010101) << np.arange(8, dtype=np.uint32)[:, None], 1)
        low = words & 0x0F0F0F0F
        words = np.concatenate([low[:, 0::2] | low[:, 1::2] << 4, fifths[:, None]], axis=1)
    elif bits == 4:
        words = words[:, 0::2] | words[:, 1::2] << 4
    return words.reshape(len(words), -1).view(np.uint8)


def _stored_minimums(matrix: QuantizedMatrix, form: CodeForm) -> tuple[float, _Stored]:
    """How many scales every minimum has in it, and the rest."""
    zeros = zero_points(matrix)
    if zeros is None or (spread := np.ptp(zeros) / form.level_unit) > 255:
        assert matrix.minimums is not None
        return 0, _stored(matrix, form, matrix.minimums, matrix.minimum_units, are_scales=False)
    lowest = -float(zeros.max()) / form.level_unit
    if not spread:
        return lowest, (_Storage.ABSENT, np.empty((len(matrix) // PANEL, -(-matrix.shape[1] // _SUPER), 0), np.uint8))
    steps = by_block(matrix, (-zeros / form.level_unit - lowest).astype(np.uint8), form.block_size)
    return lowest, (_Storage.STEPS, _by_super(steps, form.block_size))


def _stored(
    matrix: QuantizedMatrix, form: CodeForm, numbers: Floats, units: Floats | None, *, are_scales: bool
) -> _Stored:
    numbers = np.ascontiguousarray(by_block(matrix, numbers, form.block_size), np.float32)
    bits = numbers.view(np.uint32)
    with np.errstate(over="ignore", invalid="ignore"):
        if units is not None and units.shape[1] * _SUPER == matrix.shape[1]:
            spread = units.astype(np.float16).astype(np.float32).repeat(_SUPER // form.block_size, 1)
            counts = np.rint(numbers / np.where(spread == 0, 1, spread)).astype(np.int8)
            if _are_equal(counts * spread, numbers):
                parts = _by_super(units.astype(np.float16), _SUPER), _by_super(counts, form.block_size)
                return _Storage.COUNTS, np.concatenate(parts, axis=2)
        if are_scales and _are_equal((bits & 0x7F800000).view(np.float32), numbers):
            return _Storage.EXPONENTS, _by_super((bits >> 23).astype(np.uint8), form.block_size)
        if not (bits & 0xFFFF).any():
            return _Storage.BFLOATS, _by_super((bits >> 16).astype(np.uint16), form.block_size)
        if _are_equal((halves := numbers.astype(np.float16)).astype(np.float32), numbers):
            return _Storage.HALVES, _by_super(halves, form.block_size)
    return _Storage.FLOATS, _by_super(numbers, form.block_size)


def _by_super(numbers: NDArray[Any], block_size: int) -> Codes:
    """From [outputs, blocks] to [panels, superblocks, bytes]."""
    in_super = _SUPER // block_size
    padded = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % in_super)])
    by_panel = np.ascontiguousarray(padded.reshape(-1, PANEL, padded.shape[1]).transpose(0, 2, 1))
    return by_panel.reshape(len(by_panel), -1, in_super * PANEL).view(np.uint8)


def _are_equal(left: Floats, right: Floats) -> bool:
    """But for subnormal numbers, which MXFP4 has for the scale of a block of zeros."""
    return bool(np.abs(left - right).max() < np.finfo(np.float32).tiny)
