"""Read the tensors of safetensors files, and unpack the codes of quantized ones. This imports torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.quantized.tensors import QuantizedEntry, find_tensors
from despina_backends.core.safetensors_header import Entry
from despina_backends.runtime.emit.matrix import Floats, QuantizedMatrix
from despina_backends.runtime.emit.stored import Stored

Codes = NDArray[np.uint8]

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
"""The nibble of a word that holds each of its eight outputs."""


class _Plain(Stored):
    is_quantized = False

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.shape = entry.shape

    def read(self, expert: int | None) -> torch.Tensor:
        return _load(self._entry, expert)


class _Quantized(Stored):
    is_quantized = True

    def __init__(self, entry: QuantizedEntry) -> None:
        self._entry = entry
        self.shape = entry.shape

    def _matrix(
        self, codes: Codes, scales: Floats, zeros: Floats | None, expert: int | None, levels: Floats | None = None
    ) -> QuantizedMatrix:
        """`scales` and `zeros` have a value for each block of rows and group of inputs."""
        entry, order = self._entry, None
        rows, groups = map(self._blocks, codes.shape, scales.shape)
        if entry.groups and (stated := _load(entry.groups, expert).numpy()).min() >= 0:  # Unused ones hold -1.
            order = np.argsort(stated, kind="stable") if (np.diff(stated) < 0).any() else None
            codes, groups = (codes, stated) if order is None else (codes.take(order, axis=1), stated[order])
        # Where the last group is short, the others are cut into blocks as small.
        blocks = np.ix_(rows, groups[:: np.gcd.reduce(np.bincount(groups))])
        minimums = None if zeros is None else (-zeros * scales)[blocks]
        return QuantizedMatrix(np.ascontiguousarray(codes), entry.bits, scales[blocks], minimums, levels, order)

    def _blocks(self, length: int, count: int) -> NDArray[np.int64]:
        """The block of each index along an axis."""
        sizes = *self._entry.quantization.block_sizes, max(1, length // count)
        if not (size := next((size for size in sizes if -(-length // size) == count), None)):
            raise ValueError(f"its weights have {count} scales for {length} values, which fits no block size")
        return np.arange(length) // size


class _Gptq(_Quantized):
    """Words run down the inputs: codes are [inputs / n, outputs], and zero points [groups, outputs / n]."""

    def read(self, expert: int | None) -> QuantizedMatrix:
        entry = self._entry
        assert entry.zeros
        # The subtraction wrapped a zero point of 0 around.
        zeros = (_unpack(_load(entry.zeros), entry.bits) + entry.quantization.zero_offset) & ((1 << entry.bits) - 1)
        codes = _unpack(_load(entry.codes).T, entry.bits)
        return self._matrix(codes, _floats(entry.scales).T, zeros.T.astype(np.float32), expert)


class _Awq(_Quantized):
    """Words run along the outputs, interleaved: codes are [inputs, outputs / 8]."""

    def read(self, expert: int | None) -> QuantizedMatrix:
        entry = self._entry
        assert entry.zeros
        codes, zeros = (
            _unpack(_load(part), 4).reshape(part.shape[0], -1, 8).take(_AWQ_PLACES, axis=2).reshape(part.shape[0], -1).T
            for part in (entry.codes, entry.zeros)
        )
        return self._matrix(codes, _floats(entry.scales).T, zeros.astype(np.float32), expert)


class _Mxfp4(_Quantized):
    def read(self, expert: int | None) -> QuantizedMatrix:
        codes = _unpack(_load(self._entry.codes, expert).flatten(1), 4)
        return QuantizedMatrix(codes, 4, _floats(self._entry.scales, expert), levels=_E2M1)

    def tensor(self) -> torch.Tensor:
        return super().tensor().transpose(-1, -2).contiguous()


class _Packed(_Quantized):
    """Signed codes, offset by half their range: [outputs, inputs / n], and zero points [outputs / n, groups]."""

    def read(self, expert: int | None) -> QuantizedMatrix:
        entry = self._entry
        codes = _unpack(_load(entry.codes, expert), entry.bits)[:, : self.shape[-1]]
        scales, zeros = _grid(entry.scales, expert), np.full(1, 1 << (entry.bits - 1), np.float32)
        if entry.zeros and entry.zeros.dtype == "I32":
            zeros = _unpack(_load(entry.zeros, expert).T, entry.bits).T[: len(scales)].astype(np.float32)
        elif entry.zeros:
            zeros = zeros + _grid(entry.zeros, expert)
        return self._matrix(codes, scales, zeros, expert)


class _Bytes(_Quantized):
    """FP8 or int8, in the unquantized tensor's own shape."""

    def read(self, expert: int | None) -> QuantizedMatrix:
        return self.matrix(expert, is_transposed=False)

    def matrix(self, expert: int | None, is_transposed: bool) -> QuantizedMatrix:
        entry = self._entry
        stored, scales = _load(entry.codes, expert), _grid(entry.scales, expert, is_transposed)
        codes = (stored.T if is_transposed else stored).view(torch.uint8).numpy()
        if stored.is_floating_point():
            levels = torch.arange(256, dtype=torch.uint8).view(stored.dtype).float().nan_to_num(0, 0, 0)
            return self._matrix(codes, scales, None, expert, levels.numpy())
        zeros = _grid(entry.zeros, expert, is_transposed) if entry.zeros else np.zeros(1, np.float32)
        return self._matrix(codes ^ np.uint8(128), scales, zeros + 128, expert)


_LAYOUTS: dict[str, Callable[[QuantizedEntry], Stored]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "mxfp4": _Mxfp4,
    "packed": _Packed,
    "bytes": _Bytes,
}


def safetensors_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    return {
        name: _Plain(entry) if isinstance(entry, Entry) else _LAYOUTS[entry.layout](entry)
        for name, entry in find_tensors(checkpoint).items()
    }


def _load(entry: Entry, expert: int | None = None) -> torch.Tensor:
    entry, dtype = entry if expert is None else entry[expert], _DTYPES[entry.dtype]
    flat = torch.frombuffer(entry.mapped(), dtype=dtype) if entry.num_bytes else torch.empty(0, dtype=dtype)
    return flat.reshape(entry.shape)


def _floats(entry: Entry, expert: int | None = None) -> Floats:
    """Scales. A byte holds a power of two."""
    stored = _load(entry, expert)
    floats: Floats = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float().numpy()
    return floats


def _grid(entry: Entry, expert: int | None, is_transposed: bool = False) -> Floats:
    """[blocks of outputs, groups of inputs], also from one value for each output, or one for all."""
    is_shared = all(size == 1 for size in entry.shape)
    values = _floats(entry, None if is_shared else expert)
    if values.ndim != 2:
        return values.reshape(-1, 1)
    return values.T if is_transposed else values


def _unpack(words: torch.Tensor, bits: int) -> Codes:
    """The codes of each row's words, lowest first."""
    packed: NDArray[Any] = np.ascontiguousarray(words.numpy()).view(np.uint8)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
