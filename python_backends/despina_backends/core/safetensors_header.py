"""Where each tensor of a safetensors file lies.

The library parses a file's whole header for each mapping that it makes, and a model with experts has 70,000 tensors.
"""

import json
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from despina_wire.errors import SetupError

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Entry:
    path: Path
    offset: int
    num_bytes: int
    dtype: str
    """As the file spells it, such as `BF16`."""
    shape: tuple[int, ...]

    def __getitem__(self, index: int) -> "Entry":
        """A slice along the first axis."""
        if not 0 <= index < self.shape[0]:
            raise IndexError(f"a tensor of shape {list(self.shape)} has no slice {index}")
        size = self.num_bytes // self.shape[0]
        return Entry(self.path, self.offset + index * size, size, self.dtype, self.shape[1:])

    def mapped(self) -> memoryview:
        """A private mapping, which ends with the view. One for the file would keep all that was read resident."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), lead + self.num_bytes, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        return memoryview(memory)[lead:]


def read_entries(files: Iterable[Path]) -> dict[str, Entry]:
    return {name: entry for path in files for name, entry in _read_header(path).items()}


def _read_header(path: Path) -> dict[str, Entry]:
    try:
        safe_open(path, "numpy")  # It checks the header against the file's length.
    except SafetensorError as error:
        cause = f"it is cut off or damaged ({str(error).rpartition(': ')[2]})"
        raise SetupError(
            f"Cannot read {path}: {cause}; fetch it again, as with `hf download --force-download`."
        ) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    spans = {name: about["data_offsets"] for name, about in header.items()}
    return {
        name: Entry(path, start + first, last - first, header[name]["dtype"], tuple(header[name]["shape"]))
        for name, (first, last) in spans.items()
    }
