"""Read a GGUF model's tensors as those of the checkpoint that it was converted from. This imports torch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.gguf.layout import Order, Part, Recipe, recipes
from despina_backends.core.gguf.manifest import Manifest
from despina_backends.runtime.emit.gguf_blocks import UNPACKERS, Bytes, unpack
from despina_backends.runtime.emit.matrix import Matrix, QuantizedMatrix
from despina_backends.runtime.emit.stored import Stored

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufTensor(Stored):
    def __init__(self, recipe: Recipe, files: list[Path]) -> None:
        self._recipe, self._files = recipe, files
        self.shape = (recipe.shape[0], *recipe.shape[:0:-1]) if recipe.is_transposed else recipe.shape
        self.is_quantized = any(part.info.is_quantized for part in recipe.parts)

    def read(self, expert: int | None) -> torch.Tensor | QuantizedMatrix:
        """With outputs before inputs, even where the published tensor is transposed."""
        recipe = self._recipe
        if recipe.parts[0].is_stack and expert is None and recipe.expert is None:
            return torch.stack([self._floats(each, recipe.shape[1:]) for each in range(recipe.shape[0])])
        index, shape = (recipe.expert or 0, recipe.shape) if expert is None else (expert, recipe.shape[1:])
        kind, *others = {part.info.type for part in recipe.parts}
        if others or kind not in UNPACKERS or recipe.restore or len(shape) != 2:
            return self._floats(index, shape)
        rows = np.concatenate([self._bytes(part, index) for part in recipe.parts])
        matrix = unpack(rows if recipe.rows is None else rows[recipe.rows], kind)
        return matrix if recipe.columns is None else _with_columns(matrix, recipe.columns)

    def matrix(self, expert: int | None, is_transposed: bool) -> Matrix:
        return super().matrix(expert, is_transposed and not self._recipe.is_transposed)

    def pieces(self, num_rows: int) -> Iterator[Matrix]:
        """A table of tokens, some rows at a time. Gemma 4's would take several gigabytes to unpack at once."""
        (part,), (size, width) = self._recipe.parts, self.shape
        for start in range(0, size, num_rows):
            rows = part.rows[start : start + num_rows]
            recipe = replace(self._recipe, parts=[replace(part, rows=rows)], shape=(len(rows), width))
            yield GgufTensor(recipe, self._files).matrix(None, is_transposed=False)

    def tensor(self) -> torch.Tensor:
        return super().tensor().mT.contiguous() if self._recipe.is_transposed else super().tensor()

    def _floats(self, expert: int, shape: tuple[int, ...]) -> torch.Tensor:
        recipe = self._recipe
        first, *others = (_values(self._bytes(part, expert), part.info.type) for part in recipe.parts)
        values = torch.cat([first, *others]) if others else first
        if recipe.rows is not None:
            values = values[recipe.rows]
        if recipe.columns is not None:
            values = values[:, recipe.columns]
        if recipe.restore:
            values = torch.from_numpy(recipe.restore(values.float().numpy()))
        return values.reshape(shape)

    def _bytes(self, part: Part, expert: int) -> Bytes:
        """Read and not mapped, so that the file does not stay resident."""
        info, path = part.info, self._files[part.info.file]
        row_bytes = info.num_bytes // math.prod(info.shape[: 1 + part.is_stack])
        start = info.offset + (expert * part.inner_shape[0] + part.rows.start) * row_bytes
        data = np.fromfile(path, np.uint8, len(part.rows) * row_bytes, offset=start)
        return data.reshape(len(part.rows), row_bytes)


def _values(rows: Bytes, kind: str) -> torch.Tensor:
    if kind in _FLOAT_TYPES:
        return torch.from_numpy(rows).view(_FLOAT_TYPES[kind])
    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]))


def _with_columns(matrix: QuantizedMatrix, columns: Order) -> QuantizedMatrix:
    """Blocks move whole if they can. Otherwise they stay, and the matmul reorders its inputs."""
    runs = columns.reshape(-1, matrix.block_size)
    blocks = runs[:, 0] // matrix.block_size
    if matrix.scale_units is not None or (runs != np.arange(len(columns)).reshape(runs.shape)[blocks]).any():
        return replace(matrix, order=np.argsort(columns))
    minimums = None if matrix.minimums is None else matrix.minimums[:, blocks]
    return replace(matrix, codes=matrix.codes[:, columns], scales=matrix.scales[:, blocks], minimums=minimums)


def gguf_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    manifest = Manifest.read(checkpoint.folder)
    files, made = manifest.files, recipes(manifest, checkpoint.read("config.json"))
    return {name: GgufTensor(recipe, files) for name, recipe in made.items()}
