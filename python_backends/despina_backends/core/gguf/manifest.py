"""Where a GGUF model's tensors lie, so that nothing after its first start parses the files."""

import os
from pathlib import Path

import msgspec

from despina_backends.core.disk_cache import file_stamp
from despina_wire.errors import SetupError

MAGIC = b"GGUF"
MANIFEST_FILE = "gguf.json"

Stamp = tuple[str, int, int]
"""As `file_stamp` gives it."""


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
    stamps: list[Stamp]
    """None of a model that is yet to be downloaded."""
    tensors: dict[str, TensorInfo]

    @property
    def files(self) -> list[Path]:
        """A running server keeps its folder, whose offsets would read nonsense from a file that was replaced."""
        paths = [Path(os.fsdecode(bytes.fromhex(path))) for path, _, _ in self.stamps]
        for path, stamp in zip(paths, self.stamps, strict=True):
            if path.exists() and file_stamp(path) != stamp:
                raise SetupError(f"{path.name} has changed since the server started; restart the server.")
        return paths

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=cls)
