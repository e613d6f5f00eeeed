"""The content blocks of Anthropic's messages, and how they become the wire's messages."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, WrapValidator, model_validator

from despina_frontend.api.content import joined
from despina_frontend.api.generation import ReasoningEffort, ToolParameters
from despina_frontend.api.messages.tools import AnyTool, ToolChange
from despina_frontend.api.schema import FieldError, Items, JsonObject, Schema, one_of, unsupported_field
from despina_frontend.media import Source
from despina_wire.requests import Attachment, Message, ToolCall

_BILLING_HEADER = "x-anthropic-billing-header"
_SIGNATURE_PREFIX = "despina."

_Parts = list[str | Attachment]


def signature_of(omitted_reasoning: str) -> str:
    """It carries the reasoning that a block does not show. It proves nothing, since a client may write any history."""
    return _SIGNATURE_PREFIX + base64.b64encode(omitted_reasoning.encode()).decode()


def one_type(what: str, **schemas: type[Schema]) -> WrapValidator:
    """Marks a union that is told apart by `type`."""

    def choose(given: JsonObject) -> type[Schema]:
        if not isinstance(kind := given.get("type"), str):
            raise FieldError(f"must be one of {', '.join(schemas)}", "type")
        if kind not in schemas:
            raise unsupported_field(f"{what} of the type {kind[:64]!r} here, only {', '.join(schemas)}", "type")
        return schemas[kind]

    return one_of(choose)


class TextBlock(Schema):
    table = "text_block"

    type: Literal["text"]
    text: str

    def parts(self, param: str) -> _Parts:
        return [self.text]


def _blocks_or_text(block: object) -> BeforeValidator:
    """Marks a list of `block`, for which a string stands as one text block."""
    return BeforeValidator(
        lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given,
        json_schema_input_type=str | list[block],  # type: ignore[valid-type]
    )


_Text = Annotated[TextBlock, one_type("blocks", text=TextBlock)]
TextBlocks = Annotated[Items[_Text], _blocks_or_text(_Text)]


class Base64Source(Schema):
    """The format is read from the bytes, so `media_type` changes nothing."""

    type: Literal["base64"]
    data: str


class UrlSource(Schema):
    type: Literal["url"]
    url: str


class ImageBlock(Schema):
    table = "image_block"

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, one_type("image sources", base64=Base64Source, url=UrlSource)]

    def parts(self, param: str) -> _Parts:
        text = self.source.url if isinstance(self.source, UrlSource) else self.source.data
        return [Attachment(kind="image", file=Source(text), param=param)]


class PlainTextSource(Schema):
    type: Literal["text"]
    data: str


_TextOrImage = Annotated[TextBlock | ImageBlock, one_type("blocks", text=TextBlock, image=ImageBlock)]


class ContentSource(Schema):
    type: Literal["content"]
    content: Annotated[Items[_TextOrImage], _blocks_or_text(_TextOrImage)]


class DocumentBlock(Schema):
    """Plain text, or text and images. A PDF is refused."""

    table = "document_block"

    type: Literal["document"]
    source: Annotated[
        PlainTextSource | ContentSource,
        one_type("PDFs or other document sources", text=PlainTextSource, content=ContentSource),
    ]
    title: str = ""
    context: str = ""

    def parts(self, param: str) -> _Parts:
        source = self.source
        body = parts_of(source.content, f"{param}.source") if isinstance(source, ContentSource) else [source.data]
        return _tagged(self.type, body, title=self.title, context=self.context)


class SearchResultBlock(Schema):
    table = "search_result_block"

    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextBlocks

    def parts(self, param: str) -> _Parts:
        return _tagged(self.type, parts_of(self.content, param), title=self.title, source=self.source)


def _tagged(tag: str, body: Iterable[str | Attachment], **about: str) -> _Parts:
    """Tags show the model where a document ends and the user's own words begin."""
    return [f"<{tag}>", *(f"<{name}>{text}</{name}>" for name, text in about.items() if text), *body, f"</{tag}>"]


class ToolReferenceBlock(Schema):
    """It loads a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, param: str) -> _Parts:
        return [f"The tool {self.tool_name} can now be called."]


_Input = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
_INPUTS: dict[str, type[Schema]] = {
    "text": TextBlock,
    "image": ImageBlock,
    "document": DocumentBlock,
    "search_result": SearchResultBlock,
}
_Result = Annotated[_Input | ToolReferenceBlock, one_type("blocks", **_INPUTS, tool_reference=ToolReferenceBlock)]


def parts_of(blocks: Iterable[_Input | ToolReferenceBlock], param: str) -> _Parts:
    """`param` is the place of the object whose `content` the blocks are."""
    return [part for index, block in enumerate(blocks) for part in block.parts(f"{param}.content[{index}]")]


class ToolResultBlock(Schema):
    table = "tool_result_block"

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_Result], _blocks_or_text(_Result)] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def to_wire(self, param: str) -> Message:
        """Templates have no place for a failure, so the text says it."""
        has_failed = self.is_error or self.status == "failed"
        content, images = joined(["Error:"] * has_failed + parts_of(self.content, param))
        return Message(role="tool", content=content, attachments=images, tool_call_id=self.tool_use_id)


class ToolUseBlock(Schema):
    table = "tool_use_block"

    type: Literal["tool_use"]
    id: str
    name: str
    input: ToolParameters = {}

    def to_wire(self) -> ToolCall:
        return ToolCall(id=self.id, name=self.name, arguments=json.dumps(self.input, ensure_ascii=False))


class ThinkingBlock(Schema):
    """A redacted block, like another server's signature, holds nothing that this server can read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _restore_omitted(self) -> Self:
        if not self.thinking and self.signature.startswith(_SIGNATURE_PREFIX):
            with suppress(ValueError):
                self.thinking = base64.b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
                return self
            raise FieldError("was changed since this server wrote it", "signature")
        return self


_UserBlock = Annotated[_Input | ToolResultBlock, one_type("a user's blocks", **_INPUTS, tool_result=ToolResultBlock)]


class UserTurn(Schema):
    role: Literal["user"]
    content: Annotated[Items[_UserBlock], _blocks_or_text(_UserBlock)]

    @property
    def results(self) -> list[ToolResultBlock]:
        return [block for block in self.content if isinstance(block, ToolResultBlock)]

    def to_wire(self, param: str) -> Iterator[Message]:
        """Each result is a message, and so is each run of other blocks."""
        if not self.content:
            yield Message(role="user", content="")
        for _, run in groupby(enumerate(self.content), lambda placed: isinstance(placed[1], ToolResultBlock)):
            parts: _Parts = []
            for index, block in run:
                if isinstance(block, ToolResultBlock):
                    yield block.to_wire(f"{param}.content[{index}]")
                else:
                    parts += block.parts(f"{param}.content[{index}]")
            if parts:
                content, images = joined(parts)
                yield Message(role="user", content=content, attachments=images)


_AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock,
    one_type(
        "an assistant's blocks",
        text=TextBlock,
        thinking=ThinkingBlock,
        redacted_thinking=ThinkingBlock,
        tool_use=ToolUseBlock,
    ),
]


class AssistantTurn(Schema):
    """As the last message, it is a prefill, which the reply continues."""

    role: Literal["assistant"]
    content: Annotated[Items[_AssistantBlock], _blocks_or_text(_AssistantBlock)]

    def to_wire(self, param: str) -> Iterator[Message]:
        thoughts = (block.thinking for block in self.content if isinstance(block, ThinkingBlock))
        yield Message(
            role="assistant",
            content="\n".join(block.text for block in self.content if isinstance(block, TextBlock)),
            reasoning="\n".join(filter(None, thoughts)),
            tool_calls=[block.to_wire() for block in self.content if isinstance(block, ToolUseBlock)],
        )

    def clear_thinking(self) -> None:
        self.content = [block for block in self.content if not isinstance(block, ThinkingBlock)]


class TurnConfig(Schema):
    effort: ReasoningEffort | None = None
    """From here on, in place of the request's."""


class ToolByName(Schema):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(Schema):
    type: Literal["tool_definition"]
    definition: AnyTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(Schema):
    """It adds a tool to those that the model is shown, or removes one."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        ToolByName | ToolByDefinition, one_type("tools", tool_reference=ToolByName, tool_definition=ToolByDefinition)
    ]

    def change(self) -> ToolChange:
        definition = self.tool.definition if isinstance(self.tool, ToolByDefinition) else None
        return ToolChange(self.tool.name, self.type == "tool_addition", definition)


_SystemBlock = Annotated[
    TextBlock | ToolChangeBlock,
    one_type("system blocks", text=TextBlock, tool_addition=ToolChangeBlock, tool_removal=ToolChangeBlock),
]


class SystemTurn(Schema):
    role: Literal["system"]
    content: Annotated[Items[_SystemBlock], _blocks_or_text(_SystemBlock)] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    def to_wire(self, param: str) -> Iterator[Message]:
        return system_messages([block for block in self.content if isinstance(block, TextBlock)])


def system_messages(blocks: list[TextBlock]) -> Iterator[Message]:
    """Claude Code's billing line differs in each request, and would defeat the prefix cache."""
    texts = (each.text.partition("\n")[2] if each.text.startswith(_BILLING_HEADER) else each.text for each in blocks)
    if content := "\n".join(filter(None, texts)):
        yield Message(role="system", content=content)


_ROLES: dict[str, type[Schema]] = {"user": UserTurn, "assistant": AssistantTurn, "system": SystemTurn}


def _turn_schema(given: JsonObject) -> type[Schema]:
    if str(given.get("role")) not in _ROLES:
        raise FieldError("must be user, assistant or system", "role")
    for name in filter(given.get, ("tool_calls", "function_call", "reasoning_content")):
        raise unsupported_field("chat's fields in place of content blocks", name)
    return _ROLES[given["role"]]


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, one_of(_turn_schema)]


def tool_changes(turns: Iterable[Turn]) -> Iterator[ToolChange]:
    for block in (block for turn in turns for block in turn.content):
        if isinstance(block, ToolChangeBlock):
            yield block.change()
        elif isinstance(block, ToolResultBlock):
            yield from (ToolChange(each.tool_name) for each in block.content if isinstance(each, ToolReferenceBlock))
