"""Input items: the schemas of the many short forms that clients send, and the one full form that is stored.

The stored form is plain JSON. It is what `input_items` lists and what later turns read, and no schema checks it again.
"""

import re
import uuid
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from despina_frontend.api.content import MediaPart, RefusalPart, is_media
from despina_frontend.api.responses.tools import ResponseTool, type_of
from despina_frontend.api.schema import FieldError, Items, JsonObject, Schema, one_of, unsupported_field
from despina_frontend.http.body import Body
from despina_frontend.media import Source
from despina_wire.requests import Attachment, ChatRequest

MAX_ITEMS = 16384
ITEM_ID = re.compile(r"[!-~]{1,128}")

_FETCHED = "fetched"
"""The key under which a stored image keeps the bytes of its URL, since the URL may change or expire."""

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}

LocatedItem = tuple[str, Body]
"""The request's field that brought an item, and the item in its stored form."""


class ItemText(Schema):
    type: Literal["input_text", "output_text", "summary_text", "reasoning_text", "text"] = "input_text"
    text: str


class InputImage(MediaPart):
    @model_validator(mode="after")
    def _refuse_other_media(self) -> Self:
        if self.attachment("").kind != "image":
            raise unsupported_field("audio or video on this route; chat takes them")
        return self


def _text_part_class(given: JsonObject) -> type[Schema]:
    if is_media(given):
        raise unsupported_field("media in an assistant's items")
    kind = "text" if given.get("type") is None and given.get("text") is not None else given.get("type")
    if kind not in ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"):
        raise unsupported_field("parts other than text and images, such as input_file")
    return RefusalPart if kind == "refusal" else ItemText


def _input_part_class(given: JsonObject) -> type[Schema]:
    return InputImage if is_media(given) else _text_part_class(given)


TextContent = str | Items[str | Annotated[ItemText | RefusalPart, one_of(_text_part_class)]]
InputContent = str | Items[str | Annotated[ItemText | RefusalPart | InputImage, one_of(_input_part_class)]]


class _Item(Schema):
    type: str
    id: str = ""
    """Replaced if it is empty, repeats, or is not up to 128 printable ASCII characters."""
    status: JsonValue = "completed"
    """Anything but `incomplete` is stored as `completed`."""

    def stored(self) -> Body:
        return {name: value for name, value in vars(self).items() if value is not None} | {
            "id": self.id if ITEM_ID.fullmatch(self.id) else new_item_id(self.type),
            "status": "incomplete" if self.status == "incomplete" else "completed",
        }


class InputMessageItem(_Item):
    table = "response_message"

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user"]
    content: InputContent

    def stored(self) -> Body:
        return super().stored() | {"content": _stored_parts(self.content)}


class AssistantMessageItem(_Item):
    table = "response_message"

    type: Literal["message"] = "message"
    role: Literal["assistant"]
    content: TextContent = Field(default_factory=list)
    phase: str | None = None

    def stored(self) -> Body:
        blanks: Body = {"annotations": [], "logprobs": []}
        return super().stored() | {"content": [part | blanks for part in _stored_parts(self.content, "output_text")]}


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: TextContent = Field(default_factory=list)
    content: TextContent = Field(default_factory=list)
    encrypted_content: JsonValue = None
    """Refused unless the item also has its reasoning as text."""

    @model_validator(mode="after")
    def _drop_encrypted_content(self) -> Self:
        if self.encrypted_content and self.summary == self.content == []:
            raise unsupported_field("reasoning that another server encrypted", "encrypted_content")
        self.encrypted_content = None
        return self

    def stored(self) -> Body:
        summary, content = _stored_parts(self.summary, "summary_text"), _stored_parts(self.content, "reasoning_text")
        return super().stored() | {"summary": summary, "content": content}


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""
    namespace: str | None = None


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str = ""
    namespace: str | None = None


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: InputContent
    name: str | None = None

    def stored(self) -> Body:
        output = self.output if isinstance(self.output, str) else _stored_parts(self.output)
        return super().stored() | {"output": output}


class AdditionalToolsItem(_Item):
    """Tools that are offered from this turn on, beside the request's own."""

    type: Literal["additional_tools"]
    tools: Items[ResponseTool]

    def stored(self) -> Body:
        return super().stored() | {"role": "developer", "tools": [tool.as_sent() for tool in self.tools]}


class ItemReference(Schema):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str

    def stored(self) -> Body:
        return {"type": self.type, "id": self.id}


_ITEM_CLASSES: dict[str, type[Schema]] = {
    "message": InputMessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
    "additional_tools": AdditionalToolsItem,
    "item_reference": ItemReference,
}


def _item_class(given: JsonObject) -> type[Schema]:
    is_bare_id = given.get("id") is not None and given.get("role") is None and given.get("content") is None
    kind = type_of(given, "item_reference" if is_bare_id else "message")
    if kind not in _ITEM_CLASSES:
        raise unsupported_field("items of that type", "type")
    if kind == "message" and given.get("role") not in ("system", "developer", "user", "assistant"):
        raise FieldError("must be system, developer, user or assistant", "role")
    return AssistantMessageItem if kind == "message" and given["role"] == "assistant" else _ITEM_CLASSES[kind]


InputItem = Annotated[
    InputMessageItem
    | AssistantMessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | AdditionalToolsItem
    | ItemReference,
    one_of(_item_class),
]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def new_item_id(item_type: str) -> str:
    return new_id(_ID_PREFIXES[item_type])


def stored_items(given: str | list[InputItem]) -> list[LocatedItem]:
    """A reference stays one, for the caller to resolve."""
    if isinstance(given, str):
        return [("input", InputMessageItem(role="user", content=given).stored())]
    return [(f"input[{index}]", item.stored()) for index, item in enumerate(given)]


def with_distinct_ids(items: list[Body], taken: set[str]) -> list[Body]:
    """Ids are the cursors of `input_items`, so one that repeats is replaced."""
    distinct: dict[str, Body] = {}
    for item in items:
        item_id = new_id("item") if item["id"] in distinct or item["id"] in taken else item["id"]
        distinct[item_id] = item | {"id": item_id}
    return list(distinct.values())


def image_attachment(part: Body, param: str) -> Attachment:
    """For a stored `input_image`."""
    source = Source(part[_FETCHED if _FETCHED in part else "image_url"] or "", part.get("uuid", ""))
    return Attachment(kind="image", file=source, detail=part["detail"], param=param)


def attach_fetched_images(items: list[Body], loaded: ChatRequest) -> None:
    """The store writes the bytes as base64, which is how a later turn reads them.

    A uuid is not stored: a later turn would otherwise depend on the cache, or put an old file back into it.
    """
    files = (each.file for message in loaded.messages for each in message.attachments)
    sources = (file for file in files if isinstance(file, Source) and (file.is_url or file.uuid))
    fetched = {(source.uuid, source.text): source.data for source in sources}
    for part in (part for item in items for _, parts in _part_lists(item) for part in parts) if fetched else ():
        if (key := (part.pop("uuid", ""), part.get("image_url") or "")) in fetched:
            part.setdefault(_FETCHED, fetched[key])


def without_fetched_images(item: Body) -> Body:
    return item | {
        name: [{key: value for key, value in part.items() if key != _FETCHED} for part in parts]
        for name, parts in _part_lists(item)
    }


def _part_lists(item: Body) -> list[tuple[str, list[Body]]]:
    return [(name, item[name]) for name in ("content", "output") if isinstance(item.get(name), list)]


def _stored_parts(content: TextContent | InputContent, text_type: str = "input_text") -> list[Body]:
    return [_stored_part(part, text_type) for part in ([content] if isinstance(content, str) else content)]


def _stored_part(part: str | ItemText | RefusalPart | InputImage, text_type: str) -> Body:
    if isinstance(part, InputImage):
        image = part.attachment("")
        assert isinstance(image.file, Source)
        stored = {"type": "input_image", "image_url": image.file.text or None, "file_id": None, "detail": image.detail}
        return stored | {"uuid": part.uuid} if part.uuid else stored
    return {"type": text_type, "text": part if isinstance(part, str) else part.text}
