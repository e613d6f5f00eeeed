"""Where a GGUF model's tensors lie, so that nothing after its first start parses the files."""

import os
from pathlib import Path

import msgspec

MAGIC = b"GGUF"
MANIFEST_FILE = "gguf.json"


class UnusableError(Exception):
    """Its text has the cause and the remedy."""


class CutOffError(UnusableError):
    """The file ends within its metadata."""


class TensorInfo(msgspec.Struct, frozen=True, array_like=True):
    file: int
    offset: int
    num_bytes: int
    type: str
    """Such as F32 or Q4_K."""
    shape: tuple[int, ...]
    """The slowest axis first, as in torch."""

    @property
    def is_quantized(self) -> bool:
        return self.type not in ("F32", "F16", "BF16")


class Manifest(msgspec.Struct, frozen=True):
    architecture: str
    paths: list[bytes]
    """Bytes, since Triton's stub takes file names for ASCII. None of a model that is yet to be downloaded."""
    tensors: dict[str, TensorInfo]

    @property
    def files(self) -> list[Path]:
        return [Path(os.fsdecode(path)) for path in self.paths]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=cls)
