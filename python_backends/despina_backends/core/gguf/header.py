"""Read the metadata and the table of tensors at the start of GGUF files, and refuse files that are not whole."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from despina_backends.core.gguf.manifest import MAGIC, CutOffError, TensorInfo, UnusableError

_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    """Of all a model's files."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    paths: Sequence[Path]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def __getitem__(self, key: str) -> Any:
        """One of the architecture's own settings."""
        return self.metadata[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def has(self, ending: str) -> bool:
        return any(name.endswith(f".{ending}") for name in self.tensors)

    def floats(self, name: str) -> list[float]:
        """A small tensor's values. None if there is no such tensor, or if only the files' starts are here."""
        if not (info := self.tensors.get(name)):
            return []
        data = np.fromfile(self.paths[info.file], np.uint8, info.num_bytes, offset=info.offset)
        if len(data) < info.num_bytes:
            return []
        return list(map(_plain, gguf.dequantize(data, gguf.GGMLQuantizationType[info.type])))


class _Reader(gguf.GGUFReader):
    """The package makes two arrays for each token and each merge, which takes it a gigabyte and many seconds."""

    def __init__(self, path: Path) -> None:
        self._arrays: dict[int, list[Any]] = {}
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, field in self.fields.items():
            if field.types[0] == _ARRAY:
                values[name] = self._arrays[field.offset + sum(part.nbytes for part in field.parts[:3])]
            elif field.types[0] == _STRING:
                values[name] = field.parts[-1].tobytes().decode(errors="replace")
            else:
                values[name] = _plain(field.parts[-1][0])
        return values

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = self._get(orig_offs, np.uint32)[0], int(self._get(orig_offs + 4, np.uint64)[0])
        end, items = orig_offs + 12, []
        if kind == _STRING:
            data = self.data.data
            for _ in range(count):
                start = end + 8
                if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                    raise EOFError
                items.append(str(data[start:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            end, items = end + numbers.nbytes, numbers.tolist()
        self._arrays[orig_offs] = items
        return end - orig_offs, [], [], [_ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.table = {
            field.name: (int(start_offs) + int(offset[0]), int(kind[0]), tuple(reversed(sizes.tolist())))
            for field in fields
            for *_, sizes, kind, offset in [field.parts]
        }


def read_header(paths: Sequence[Path], sizes: Sequence[int]) -> Header:
    """`sizes` are those of the whole files, of which `paths` may hold only the starts."""
    readers = list(map(_open, paths))
    metadata = readers[0].metadata()
    tensors: dict[str, TensorInfo] = {}
    for index, (path, size, reader) in enumerate(zip(paths, sizes, readers, strict=True)):
        own = {name: _tensor_info(name, index, *entry) for name, entry in reader.table.items()}
        if (needed := max((info.offset + info.num_bytes for info in own.values()), default=0)) > size:
            raise UnusableError(f"{path.name} is cut off, at {size:,} of {needed:,} bytes; download it again")
        tensors |= own
    if (count := metadata.get("split.count") or 1) != len(paths):
        names = f"NAME-00001-of-{count:05}.gguf and so on"
        raise UnusableError(f"it is one of {count} files; put them all in one folder, as {names}")
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise UnusableError("its files are not all of one model; download them again")
    return Header(metadata, tensors, paths)


def _open(path: Path) -> _Reader:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise UnusableError(f"{path.name} is not a GGUF file; download it again")
        if file.read(4) == gguf.GGUF_VERSION.to_bytes(4, "big"):
            raise UnusableError(f"{path.name} is for big-endian machines; give the usual, little-endian file")
    try:
        return _Reader(path)
    except EOFError:
        raise CutOffError(f"{path.name} is cut off or damaged in its metadata; download it again") from None
    except (ValueError, KeyError) as error:
        raise UnusableError(f"{path.name} is damaged ({error}); download it again") from None


def _tensor_info(name: str, file: int, offset: int, kind: int, shape: tuple[int, ...]) -> TensorInfo:
    label = f"number {kind}"
    try:
        label = (known := gguf.GGMLQuantizationType(kind)).name
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[known]
        gguf.dequantize(np.zeros(block_bytes, np.uint8), known)
    except (ValueError, NotImplementedError):
        raise UnusableError(f"{name} is of the type {label}, which is not read; choose Q4_K_M or Q8_0") from None
    if not shape or shape[-1] % block_size:
        raise UnusableError(f"{name} has a damaged shape; download it again")
    return TensorInfo(file, offset, math.prod(shape) // block_size * block_bytes, label, shape)


def _plain(number: Any) -> Any:
    """A float32 as the decimal that it was made from, such as 1e-05."""
    return float(str(number)) if isinstance(number, np.float32) else number.item()
