"""What the store's users share with its queries. It does not import SQLAlchemy."""

import hashlib
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from despina_frontend.http.body import Body

CUT_OFF = {"code": "server_error", "message": "The server stopped before this response was finished."}
"""The `error` of a response whose frontend died."""
CHUNK_BYTES = 256 << 10
"""The most of a file's content that one row holds."""


class BusyError(Exception):
    """The database is up, but another's transaction is in the way. Nothing was written, so it is safe to try again."""


def default_path() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    folder = data if data.is_absolute() else Path("~/.local/share")
    return Path(os.path.expanduser(folder / "despina/responses.sqlite3"))  # noqa: PTH111 - Path's raises with no home.


@dataclass(frozen=True)
class Turn:
    """What a request adds to a conversation."""

    owner: str
    previous_id: str | None
    inputs: list[Body]
    sources: dict[str, str]
    """For the id of each input that was a reference, the response that it came from."""
    request: bytes | None = None
    """Of a background response: all but its items that another frontend would need to run it again."""


class Entry(NamedTuple):
    """An item without its text: enough to choose, count and page items before any is loaded."""

    id: str
    digest: bytes
    size: int
    role: str | None
    """A message's, or `tool` for the output of a call."""
    num_images: int
    source_id: str
    """The response that it first came with."""

    @classmethod
    def of(cls, owner: str, item: Body) -> tuple["Entry", bytes]:
        """The entry and its JSON text. The text omits the id, so an item that a client resends is stored once."""
        text = msgspec.json.encode({name: value for name, value in item.items() if name != "id"})
        digest = hashlib.sha256(owner.encode())
        digest.update(text)
        lists = (parts for name in ("content", "output") if isinstance(parts := item.get(name), list))
        num_images = sum(part["type"] == "input_image" for parts in lists for part in parts)
        role = "tool" if "output" in item else item.get("role")
        return cls(item["id"], digest.digest()[:20], len(text), role, num_images, ""), text


def sortable_id(prefix: str) -> str:
    """A later one sorts after an earlier one, so an id is also a cursor."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def expiry(now: int, seconds: int | None, days: int) -> int | None:
    """When a file expires: after the `seconds` that its owner asked for, or else the store's `days`, if any."""
    return now + (seconds or days * 86400) if seconds or days else None


class Upload(NamedTuple):
    """A file of /files: one that was uploaded, or a batch's results."""

    id: str
    filename: str
    purpose: str
    size: int
    created_at: int
    expires_at: int | None
    content_id: str
    """What its chunks are kept under."""


class BatchProgress(msgspec.Struct):
    """What the answered lines add up to."""

    completed: int = 0
    failed: int = 0
    output_bytes: int = 0
    error_bytes: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    model: str = ""
    """That of the first answer."""


class Batch(msgspec.Struct, kw_only=True):
    """It is stored as JSON, so its fields are part of the store's format."""

    id: str
    owner: str
    tenant: str | None
    """The `X-Tenant-Id` that its requests have."""
    endpoint: str
    input: Upload
    completion_window: str
    created_at: int
    expires_at: int
    output_seconds: int | None
    metadata: dict[str, str] | None
    models: list[str] = []
    """Those that were served for its endpoint when it was made."""
    status: str = "validating"
    entered_at: dict[str, int] = {}
    """For each later status that it has had."""
    total: int = 0
    """0 until its requests have been counted."""
    progress: BatchProgress = msgspec.field(default_factory=BatchProgress)
    error: tuple[str, str] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    def enter(self, status: str) -> None:
        self.status, self.entered_at[status] = status, int(time.time())


class OpenBatch(NamedTuple):
    batch: Batch
    stops_at: int
    """When it expires, or 0 once it has been cancelled."""
