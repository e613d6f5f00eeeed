"""The parts of a message's content, in the forms that clients send: text, reasoning, images, video and audio."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, model_validator

from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Items, JsonObject, Schema, one_of, unsupported_field
from despina_frontend.media import Source
from despina_wire.requests import Attachment

_MEDIA_KINDS: dict[str, Literal["image", "video", "audio"]] = {
    "image_url": "image",
    "image": "image",
    "input_image": "image",
    "video_url": "video",
    "video": "video",
    "input_video": "video",
    "input_audio": "audio",
    "audio_url": "audio",
    "audio": "audio",
}
"""Each name is both a part's type and a key that holds its file."""

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = (
    *("thinking", "reasoning", "reasoning_text", "reasoning_content"),
    *("redacted_thinking", "redacted-reasoning"),
)
_REASONING_KEYS = ("thinking", "reasoning", "reasoning_content", "text", "content", "summary")

MaybeText = Annotated[str | None, BeforeValidator(lambda value: value if isinstance(value, str) else None)]
"""A string, where any other value counts as absent."""


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def _reasoning_text(value: object, path: str = "") -> str:
    """Libraries nest reasoning in blocks and lists. A block that is only a signature, or is encrypted, has no text."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, (_reasoning_text(item, f"{path}[{index}]") for index, item in enumerate(value))))
    if not isinstance(value, dict):
        raise FieldError("must be a string", path.lstrip("."))
    return next((_reasoning_text(value[key], f"{path}.{key}") for key in _REASONING_KEYS if value.get(key)), "")


ReasoningText = Annotated[str, BeforeValidator(lambda value: _reasoning_text(value or ""))]


class ReasoningPart(Schema):
    """An assistant's earlier reasoning, as the libraries of Anthropic, Mistral, LangChain and Vercel write it."""

    type: Literal["thinking", "reasoning"] = "reasoning"
    text: str

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: object) -> object:
        return {"text": _reasoning_text(given)}


class MediaFile(Schema):
    table = "media_file"

    url: MaybeText = None
    """An http(s) URL, a data URI or base64."""
    data: MaybeText = None
    detail: Annotated[Literal["auto", "low", "high", "original"] | None, EmptyIsAbsent] = None


def _as_file(given: object) -> object:
    return (given if isinstance(given, dict) else {"url": given}) if given else None


_File = Annotated[MediaFile | None, BeforeValidator(_as_file, json_schema_input_type=MediaFile | str | None)]


class MediaPart(MediaFile):
    """An image, a video or audio. Its file is under one of these keys, or in its own `url` or `data`."""

    table = "media_part"

    type: str = ""
    uuid: Annotated[str, Field(coerce_numbers_to_str=True), EmptyIsAbsent] = ""
    """A name of your own for the file. Once the server has the file, later requests may leave it out."""
    image_url: _File = None
    image: _File = None
    input_image: _File = None
    video_url: _File = None
    video: _File = None
    input_video: _File = None
    input_audio: _File = None
    audio_url: _File = None
    audio: _File = None

    @model_validator(mode="before")
    @classmethod
    def _check_kind(cls, given: JsonObject) -> JsonObject:
        keys = [key for key in _MEDIA_KINDS if given.get(key)]
        if len(keys) > 1 or given.get("text"):
            raise FieldError("must hold one thing: text, an image, a video or audio")
        name = str(given.get("type") or next(iter(keys or _keys_beside_uuid(given)), ""))
        if name not in _MEDIA_KINDS or (keys and _MEDIA_KINDS[keys[0]] != _MEDIA_KINDS[name]):
            raise FieldError("does not fit the part's file", "type")
        return given | {"type": keys[0] if keys else name}

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not (self._file.url or self.uuid) and self._file.data is None:
            raise FieldError("must give its file as a URL, a data URI or base64", self.type)
        return self

    @property
    def _file(self) -> MediaFile:
        return getattr(self, self.type) or self

    def attachment(self, param: str) -> Attachment:
        """Its file is a `Source`, which has no bytes until it is loaded."""
        file = self._file
        detail = (file.detail if "detail" in file.model_fields_set else self.detail) or "auto"
        source = Source(file.url or file.data or "", self.uuid)
        return Attachment(
            kind=_MEDIA_KINDS[self.type], file=source, detail="high" if detail == "original" else detail, param=param
        )


def is_media(part: JsonObject) -> bool:
    return str(part.get("type")) in _MEDIA_KINDS or any(map(part.get, _MEDIA_KINDS)) or bool(_keys_beside_uuid(part))


def _keys_beside_uuid(part: JsonObject) -> list[str]:
    """A part with no type and no file shows its kind by an empty key, as in `{"image_url": null, "uuid": "a"}`."""
    return [key for key in _MEDIA_KINDS if key in part] if part.get("uuid") and not part.get("type") else []


def _part_schema(given: JsonObject) -> type[Schema]:
    kind = given.get("type")
    if kind in _REASONING_TYPES:
        return ReasoningPart
    if is_media(given):
        return MediaPart
    if given.get("file") is not None or not (given.get("text") is not None if kind is None else kind in _TEXT_TYPES):
        raise unsupported_field("parts other than text, images, video and audio")
    return RefusalPart if kind == "refusal" else TextPart


Part = str | Annotated[TextPart | RefusalPart | ReasoningPart | MediaPart, one_of(_part_schema)]
Content = str | Items[Part]


def refuse_reasoning(content: Content, field: str) -> None:
    """For the validators of content that is not an assistant's reply."""
    for index, part in enumerate(() if isinstance(content, str) else content):
        if isinstance(part, ReasoningPart):
            raise FieldError("is reasoning, which belongs only in an assistant's message", f"{field}[{index}]")


def texts_and_files(content: Content, param: str) -> list[str | Attachment]:
    """`param` is the content's place in the request. Reasoning is left out."""
    if isinstance(content, str):
        return [content]
    found: list[str | Attachment] = []
    for index, part in enumerate(content):
        if isinstance(part, MediaPart):
            found.append(part.attachment(f"{param}[{index}]"))
        elif not isinstance(part, ReasoningPart):
            found.append(part if isinstance(part, str) else part.text)
    return found


def joined(parts: Iterable[str | Attachment]) -> tuple[str, list[Attachment]]:
    """A newline separates two texts in a row. Nothing is added around a file, as in transformers' templates."""
    texts: list[str] = []
    attachments: list[Attachment] = []
    length, separator = 0, ""
    for part in parts:
        if isinstance(part, str):
            texts.append(separator + part)
            length, separator = length + len(texts[-1]), "\n"
        else:
            attachments.append(replace(part, at=length))
            separator = ""
    return "".join(texts), attachments
