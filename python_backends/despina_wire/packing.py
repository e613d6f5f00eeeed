"""How a request and its files cross Triton: JSON, with the files side by side in one UINT8 tensor.

Every tensor reaches a stage through shared memory, of which containers get little by default.
"""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from despina_wire.base import Count, Record
from despina_wire.errors import RequestError, invalid

MAX_MEDIA_BYTES = 192 << 20
"""For all the files of one request. It holds 50 megapixels uncompressed, or an hour of audio at 320 kbit/s."""

Modality = Literal["image", "video", "audio"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)

SHARED_MEMORY = Path("/dev/shm")
ADVISED_BYTES = 1 << 30
REMEDY = f"give {SHARED_MEMORY} 1 GiB or more (Docker's --shm-size, or a volume of medium Memory in Kubernetes)"


class Blob:
    """In JSON it is `[start, size]` within the media tensor or, from a caller who prefers that, base64."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and self.data == other.data


@dataclass(frozen=True)
class Packed:
    json: bytes = b""
    media: bytes = b""

    def decode(self, kind: Any) -> Any:
        """The record of type `kind` that this holds."""
        unclaimed = len(self.media)

        def blob(_: type, place: Any) -> Blob:
            nonlocal unclaimed
            match place:
                case str():
                    return Blob(base64.b64decode(place, validate=True))
                case [int(start), int(size)] if start >= 0 and 0 <= size <= min(unclaimed, len(self.media) - start):
                    unclaimed -= size  # Or a small request could have one range copied without end.
                    return Blob(self.media[start : start + size])
            raise ValueError("Expected base64, or a range of its own in the 'media' tensor")

        try:
            return msgspec.json.decode(self.json, type=kind, dec_hook=blob)
        except msgspec.ValidationError as error:
            raise invalid(error) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise RequestError("The 'request' tensor does not hold valid JSON in UTF-8.", "request") from None


def pack(record: msgspec.Struct) -> Packed:
    parts: list[bytes] = []
    end = 0

    def place(blob: Blob) -> tuple[int, int]:
        nonlocal end
        parts.append(blob.data)
        end += len(blob.data)
        return end - len(blob.data), len(blob.data)

    return Packed(msgspec.json.encode(record, enc_hook=place), b"".join(parts))


def pack_inline(record: msgspec.Struct) -> bytes:
    """JSON alone, with the blobs in base64."""
    return msgspec.json.encode(record, enc_hook=lambda blob: blob.data)


def check_file_size(data: bytes, param: str) -> None:
    if not data:
        raise RequestError(f"The file in '{param}' is empty.", param)
    if len(data) > MAX_MEDIA_BYTES:
        raise RequestError(f"The file in '{param}' is larger than {MAX_MEDIA_BYTES >> 20} MiB.", param, status=413)


def is_shortage(triton_error: str) -> bool:
    return "--shm-size" in triton_error


def shortage() -> RequestError:
    message = f"The server has too little shared memory for this request; its operator must {REMEDY}."
    return RequestError(message, status=503, code="shared_memory_exhausted")


class Attachment(Record, kw_only=True):
    """A file in a message, still encoded."""

    kind: Modality
    file: Blob
    at: Count = 0
    """How many characters of the message's content come before it."""
    detail: Literal["auto", "low", "high"] = "auto"
    param: str = "messages"
    """The request's field to blame for it."""
