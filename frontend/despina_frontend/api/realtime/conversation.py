"""A session's items, what was heard of them, and the chat messages that they make."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from despina_frontend.api.content import joined
from despina_frontend.api.realtime.audio import as_wav
from despina_frontend.api.realtime.connection import Connection, new_id
from despina_frontend.api.realtime.transcripts import Transcript
from despina_frontend.http.body import Body
from despina_wire.errors import RequestError
from despina_wire.packing import Blob
from despina_wire.requests import Attachment, Message, ToolCall

MAX_ITEMS = 1024
MAX_BYTES = 64 << 20
"""Past either, the oldest items are deleted."""
MAX_NEW_BYTES = 32 << 20
"""For the files of one item, or of one response's `input`."""

_MS_PER_CHARACTER = 65
_RETRIEVABLE_BYTES = 2 << 20
"""About a minute of the newest audio is kept even though the model reads only its transcript."""


@dataclass
class Recording:
    """A user's audio, and its transcript if a model makes one."""

    pcm: bytes
    transcript: asyncio.Task[Transcript] | None = None


@dataclass
class Speech:
    """An assistant's audio, as far as it was sent: which text it says when."""

    is_aligned: bool = True
    """Whether each phrase's text came with its audio. An omni model's runs far ahead."""
    text: str = ""
    is_whole: bool = False
    is_truncated: bool = False
    marks: list[tuple[int, float]] = field(default_factory=lambda: [(0, 0.0)])
    """Characters and milliseconds, at the start and at the end of each phrase."""

    @property
    def duration_ms(self) -> float:
        return self.marks[-1][1]

    def add(self, text: str, duration_ms: float) -> None:
        """Audio with no text goes on with the phrase before it."""
        self.text += text
        mark = len(self.text), self.duration_ms + duration_ms
        if self.marks[1:] and not text:
            self.marks.pop()
        self.marks.append(mark)

    def text_until(self, time_ms: float) -> str:
        """Between two marks the characters are taken to be evenly spaced. A word that was cut off is left out."""
        for (start, start_ms), (end, end_ms) in pairwise(self.marks if self.is_aligned else self._estimated_marks()):
            if time_ms < end_ms:
                cut = start + int((end - start) * (time_ms - start_ms) / (end_ms - start_ms))
                if " " in self.text[start:end].strip() or self.text[start:end].isascii():
                    cut = max(start, self.text.rfind(" ", 0, cut + 1))
                return self.text[:cut].rstrip()
        return self.text

    def _estimated_marks(self) -> list[tuple[int, float]]:
        at_usual_pace = max(self.duration_ms, len(self.text) * _MS_PER_CHARACTER)
        return [(0, 0.0), (len(self.text), self.duration_ms if self.is_whole else at_usual_pace)]


@dataclass(eq=False)
class Item:
    body: Body
    """As events show it, and so without its files."""
    files: dict[int, Recording | Attachment] = field(default_factory=dict)
    """By the index of their part."""
    speech: Speech | None = None
    is_in_context: bool = True

    @property
    def id(self) -> str:
        return str(self.body["id"])

    @property
    def role(self) -> str:
        return {"function_call": "assistant", "function_call_output": "tool"}.get(self.body["type"]) or self.body[
            "role"
        ]

    @property
    def recordings(self) -> list[Recording]:
        return [file for file in self.files.values() if isinstance(file, Recording)]

    @property
    def num_characters(self) -> int:
        parts = self.body.get("content", [self.body])
        return sum(len(part.get(key) or "") for part in parts for key in ("text", "transcript", "arguments", "output"))

    @property
    def num_bytes(self) -> int:
        files = (file.pcm if isinstance(file, Recording) else file.file.data for file in self.files.values())
        return self.num_characters + sum(map(len, files))


class Conversation:
    def __init__(self, connection: Connection) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        self.num_bytes = 0
        self._connection = connection

    def find(self, item_id: str, param: str) -> Item:
        if item := next((item for item in reversed(self.items) if item.id == item_id), None):
            return item
        raise RequestError(f"'{param}' names no item of this conversation.", param, code="item_not_found")

    def previous_id(self, item: Item) -> str | None:
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def add(self, item: Item, previous_id: str | None = None) -> None:
        """After that item, or first if it is "root", or else last. The caller announces it."""
        if any(each.id == item.id for each in self.items):
            raise RequestError("The conversation already has an item of this 'item.id'.", "item.id")
        if previous_id in (None, "root"):
            index = 0 if previous_id else len(self.items)
        else:
            index = self.items.index(self.find(str(previous_id), "previous_item_id")) + 1
        self.items.insert(index, item)

    def announce(self, item: Item, kind: str) -> None:
        self._connection.emit(f"conversation.item.{kind}", previous_item_id=self.previous_id(item), item=item.body)

    def truncate(self, item: Item, time_ms: float) -> None:
        """The whole text stays in `speech`, since a client may know better than an estimate that came before."""
        assert item.speech is not None
        item.speech.is_truncated = True
        end_ms = min(time_ms, item.speech.duration_ms)
        item.body["content"][0]["transcript"] = item.speech.text_until(end_ms + 1)  # Clients round down.
        self._connection.emit("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=int(end_ms))

    def delete(self, item: Item) -> None:
        self.items.remove(item)
        self.num_bytes = sum(each.num_bytes for each in self.items)
        self._connection.emit("conversation.item.deleted", item_id=item.id)

    def keep_within_limits(self, hears_natively: bool) -> None:
        room = _RETRIEVABLE_BYTES
        for item in reversed(self.items):
            for recording in item.recordings:
                room -= len(recording.pcm)
                if room < 0 and not (hears_natively and item.is_in_context):
                    recording.pcm = b""
        self.num_bytes = sum(item.num_bytes for item in self.items)
        while len(self.items) > MAX_ITEMS or self.num_bytes > MAX_BYTES:
            self.delete(min(self.items[:-1] or self.items, key=lambda item: item.role == "system"))

    def keep_newest(self, share: float) -> None:
        """Leave the oldest turns out of the context, until about this share of it is left.

        Dropping many at once lets the next turns hit the prefix cache. Dropping one each time would miss it each time.
        """
        turns = [item for item in self.items if item.is_in_context and item.role != "system"]
        sizes = [_weight(item) for item in turns]
        starts = [index for index, item in enumerate(turns) if item.role == "user"]
        start = next((index for index in starts if sum(sizes[index:]) <= share * sum(sizes)), max(starts, default=0))
        for item in turns[:start]:
            item.is_in_context = False


def _weight(item: Item) -> int:
    """In characters, with a rough allowance for the template's marks and for a file's tokens."""
    return 20 + (item.num_characters or 400 * len(item.files))


async def messages_of(items: list[Item], hears_natively: bool) -> list[Message]:
    """Waits for the transcripts that the model needs. An assistant's text and calls in a row make one message."""
    pending = [each.transcript for item in items for each in item.recordings if each.transcript]
    if pending and not hears_natively:
        await asyncio.wait(pending)
    calls = {item.body["call_id"] for item in items if _is_whole_call(item)}
    messages = []
    for role, group in groupby(items, lambda item: item.role):
        if role == "assistant":
            messages.append(_assistant_message(list(group)))
        elif role == "tool":
            answers = [item.body for item in group if item.body["call_id"] in calls]
            messages += [Message(role="tool", content=each["output"], tool_call_id=each["call_id"]) for each in answers]
        else:
            messages += [_input_message(item, hears_natively) for item in group]
    return [each for each in messages if each.content or each.attachments or each.tool_calls or each.role == "tool"]


def _is_whole_call(item: Item) -> bool:
    return bool(item.body["type"] == "function_call" and item.body["status"] == "completed")


def _assistant_message(items: list[Item]) -> Message:
    texts = [part.get("text") or part.get("transcript") for item in items for part in item.body.get("content", ())]
    bodies = [item.body for item in items if _is_whole_call(item)]
    calls = [ToolCall(id=body["call_id"], name=body["name"], arguments=body["arguments"]) for body in bodies]
    return Message(role="assistant", content="\n".join(filter(None, texts)), tool_calls=calls)


def _input_message(item: Item, hears_natively: bool) -> Message:
    content, attachments = joined(_parts(item, hears_natively))
    return Message(role=item.body["role"], content=content, attachments=attachments)


def _parts(item: Item, hears_natively: bool) -> Iterator[str | Attachment]:
    for index, part in enumerate(item.body["content"]):
        file = item.files.get(index)
        if isinstance(file, Attachment):
            yield file
        elif file and file.pcm and hears_natively:
            yield Attachment(kind="audio", file=Blob(as_wav(file.pcm)), param="conversation")
        elif file and file.transcript and file.transcript.done():
            yield "" if file.transcript.cancelled() else file.transcript.result().text
        else:
            yield part.get("text") or part.get("transcript") or ""
