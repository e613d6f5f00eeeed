"""A record crosses Triton as JSON, with its large byte strings side by side in one UINT8 tensor."""

import base64
from dataclasses import dataclass
from typing import Any

import msgspec

from despina_wire.errors import RequestError, invalid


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
