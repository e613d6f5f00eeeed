"""What the stages that make pictures read and emit."""

from typing import Literal

import msgspec

from despina_wire.event_base import BaseEvent

FileFormat = Literal["png", "jpeg", "webp", "mp4"]


class Brief(msgspec.Struct, forbid_unknown_fields=True):
    """In a chat request: a picture is to be made of its answer."""

    request: bytes
    """An `ImageRequest` in JSON, with its files in base64."""
    use: Literal["replace", "append", "caption"]
    """The answer is the new prompt, follows the old one, or is a JSON object whose `caption` is the new prompt."""


class Briefed(BaseEvent):
    """The answer to a request with a brief, just before its `done`. The encode stage takes both out of the stream."""

    brief: Brief
    answer: str


class Revised(BaseEvent):
    """The prompt that is drawn, where it is not the request's."""

    prompt: str


class Picture(BaseEvent):
    """A picture, one layer of it, or a video."""

    index: int
    seed: int
    width: int
    height: int
    format: FileFormat
    data: bytes
    """The file. Base64 in JSON."""
    layer: int | None = None
    preview: int | None = None
    """Counts a picture's previews from 0. Absent for the picture itself."""
