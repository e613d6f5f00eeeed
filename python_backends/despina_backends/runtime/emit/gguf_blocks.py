"""Unpack GGUF's blocks into their codes and scales. The `gguf` package gives only the floats that they stand for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from despina_backends.runtime.emit.matrix import Floats, QuantizedMatrix

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class _Blocks:
    """One block in each row of `data`."""

    data: Bytes

    def half(self, start: int) -> Floats:
        return self.data[:, start : start + 2].copy().view(np.float16).astype(np.float32)

    def fields(self, start: int, end: int, bits: int, run: int) -> Bytes:
        """Each `run` bytes hold `run` numbers in their lowest bits, the next `run` numbers above those, and so on."""
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        numbers = self.data[:, start:end].reshape(len(self.data), -1, 1, run) >> shifts
        numbers &= np.uint8(2**bits - 1)
        return numbers.reshape(len(self.data), -1)


def _centred(codes: Bytes, bits: int, scales: Floats, units: Floats | None = None) -> QuantizedMatrix:
    return QuantizedMatrix(codes, bits, scales, scales * np.float32(-(2 ** (bits - 1))), scale_units=units)


def _nested(codes: Bytes, bits: int, units: tuple[Floats, Floats], steps: tuple[Any, Any]) -> QuantizedMatrix:
    """Scales and minimums are themselves whole multiples of a block's two units."""
    scales, minimums = (unit * own.astype(np.float32) for unit, own in zip(units, steps, strict=True))
    return QuantizedMatrix(codes, bits, scales, -minimums, scale_units=units[0], minimum_units=units[1])


def _with_high_bits(low: Bytes, bits: int, high: Bytes) -> Bytes:
    return low | high << np.uint8(bits)


def _signed(steps: Bytes) -> Floats:
    return steps.astype(np.float32) - np.float32(32)


def _five_bits(blocks: _Blocks, start: int) -> Bytes:
    return _with_high_bits(blocks.fields(start + 4, start + 20, 4, 16), 4, blocks.fields(start, start + 4, 1, 1))


def _q2_k(blocks: _Blocks) -> QuantizedMatrix:
    steps = blocks.fields(0, 16, 4, 16)
    return _nested(blocks.fields(16, 80, 2, 32), 2, (blocks.half(80), blocks.half(82)), (steps[:, :16], steps[:, 16:]))


def _q3_k(blocks: _Blocks) -> QuantizedMatrix:
    steps, unit = (
        _signed(_with_high_bits(blocks.fields(96, 104, 4, 8), 4, blocks.fields(104, 108, 2, 4))),
        blocks.half(108),
    )
    return _centred(
        _with_high_bits(blocks.fields(32, 96, 2, 32), 2, blocks.fields(0, 32, 1, 32)), 3, unit * steps, unit
    )


def _q4_or_q5_k(bits: int, blocks: _Blocks) -> QuantizedMatrix:
    size = blocks.data.shape[1]
    codes = blocks.fields(size - 128, size, 4, 32)
    if bits == 5:
        codes = _with_high_bits(codes, 4, blocks.fields(16, 48, 1, 32))
    steps = gguf.quants.Q4_K.get_scale_min(blocks.data[:, 4:16])
    return _nested(codes, bits, (blocks.half(0), blocks.half(2)), steps)


def _q6_k(blocks: _Blocks) -> QuantizedMatrix:
    steps, unit = blocks.data[:, 192:208].astype(np.int8).astype(np.float32), blocks.half(208)
    return _centred(
        _with_high_bits(blocks.fields(0, 128, 4, 64), 4, blocks.fields(128, 192, 2, 32)), 6, unit * steps, unit
    )


def _iq4_xs(blocks: _Blocks) -> QuantizedMatrix:
    steps, unit = _signed(_with_high_bits(blocks.fields(4, 8, 4, 1), 4, blocks.fields(2, 4, 2, 1))), blocks.half(0)
    return QuantizedMatrix(blocks.fields(8, 136, 4, 16), 4, unit * steps, levels=_IQ4_LEVELS, scale_units=unit)


def _mxfp4(blocks: _Blocks) -> QuantizedMatrix:
    scales = gguf.quants.MXFP4.e8m0_to_fp32_half(blocks.data[:, :1])
    return QuantizedMatrix(blocks.fields(1, 17, 4, 16), 4, scales, levels=np.array(gguf.quants.MXFP4.kvalues, "f4"))


_IQ4_LEVELS = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)

UNPACKERS: dict[str, Callable[[_Blocks], QuantizedMatrix]] = {
    "Q4_0": lambda blocks: _centred(blocks.fields(2, 18, 4, 16), 4, blocks.half(0)),
    "Q4_1": lambda blocks: QuantizedMatrix(blocks.fields(4, 20, 4, 16), 4, blocks.half(0), blocks.half(2)),
    "Q5_0": lambda blocks: _centred(_five_bits(blocks, 2), 5, blocks.half(0)),
    "Q5_1": lambda blocks: QuantizedMatrix(_five_bits(blocks, 4), 5, blocks.half(0), blocks.half(2)),
    "Q8_0": lambda blocks: _centred(blocks.data[:, 2:] ^ np.uint8(128), 8, blocks.half(0)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_or_q5_k, 4),
    "Q5_K": partial(_q4_or_q5_k, 5),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: QuantizedMatrix(blocks.fields(2, 18, 4, 16), 4, blocks.half(0), levels=_IQ4_LEVELS),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
"""The types whose weights are a code's level times a scale. The others' codes stand for several weights at once."""


def unpack(rows: Bytes, kind: str) -> QuantizedMatrix:
    """`rows` is [outputs, the bytes of a row]."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    matrix = UNPACKERS[kind](_Blocks(rows.reshape(-1, block_bytes)))
    return replace(matrix, **{name: array.reshape(len(rows), -1) for name, array in matrix.by_row.items()})
