"""The tables as the newest migration leaves them, and how entries and their shared texts are written and removed."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import TypeVar

import msgspec
import sqlalchemy as sa

from despina_frontend.http.body import Body
from despina_frontend.store.records import Entry

INPUT, OUTPUT, SETTING, PROMPT = range(4)
"""The `part` of an entry. The first two are items, and the others are fields of the response."""

metadata = sa.MetaData()

# JSON is kept as plain text, since PostgreSQL's jsonb refuses a NUL and reorders a schema's properties.
responses = sa.Table(
    "despina_responses",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False, index=True),
    sa.Column("is_running", sa.Boolean, nullable=False),
    # The response, less its entries. Empty once it has expired, and is kept only as history for later turns.
    sa.Column("fields", sa.Text, nullable=False),
    sa.Column("events", sa.LargeBinary),  # A background response's stream, as deflated JSON.
    # The nearest turn before it that has not been deleted, whose depth is lower.
    sa.Column("previous_id", sa.Text, sa.ForeignKey("despina_responses.id"), index=True),
    sa.Column("depth", sa.Integer, nullable=False, server_default="0"),
)

# Each distinct text of an owner, for as long as an entry has it.
texts = sa.Table(
    "despina_texts",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("role", sa.Text),
    sa.Column("num_pictures", sa.Integer, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)

# A response's own items, its large settings, and its prompt's tokens and scores. A field's `id` is its name.
entries = sa.Table(
    "despina_entries",
    metadata,
    sa.Column("response_id", sa.Text, sa.ForeignKey(responses.c.id), primary_key=True),
    sa.Column("part", sa.SmallInteger, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, index=True),
    sa.Column("digest", sa.LargeBinary, sa.ForeignKey(texts.c.digest), nullable=False, index=True),
    # Where a reference pointed. Deleting that response takes this entry along, and its expiry does not.
    sa.Column("source_id", sa.Text, sa.ForeignKey(responses.c.id, ondelete="SET NULL"), index=True),
)

# Images that were asked for as URLs, and the encrypted transcripts of spoken replies.
files = sa.Table(
    "despina_files",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("expires_at", sa.BigInteger, nullable=False, index=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sa.Column("owner", sa.Text),  # Format 2 recorded none, and any key may read those.
)

# A running background response's request, less its input, from which any frontend can run it again.
resumable = sa.Table(
    "despina_resumable",
    metadata,
    sa.Column("response_id", sa.Text, sa.ForeignKey(responses.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("num_restarts", sa.Integer, nullable=False),
    sa.Column("request", sa.LargeBinary, nullable=False),
)

# The files of /files.
uploads = sa.Table(
    "despina_uploads",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False, index=True),
    sa.Column("filename", sa.Text, nullable=False),
    sa.Column("purpose", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.BigInteger, index=True),  # 0 once it has been deleted.
    sa.Column("content_id", sa.Text, nullable=False),
    sa.Column("is_whole", sa.Boolean, nullable=False),
)

# Their contents, and the results so far of batches that have not ended.
chunks = sa.Table(
    "despina_chunks",
    metadata,
    sa.Column("content_id", sa.Text, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

batch_jobs = sa.Table(
    "despina_batches",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False, index=True),
    sa.Column("input_file_id", sa.Text, nullable=False, index=True),
    sa.Column("stops_at", sa.BigInteger, nullable=False),
    sa.Column("ended_at", sa.BigInteger, index=True),
    sa.Column("record", sa.Text, nullable=False),  # A `Batch`.
    sa.Column("answered", sa.LargeBinary, nullable=False),  # A bit for each request, until it has ended.
)

# One row: what every frontend signs URLs with.
signing = sa.Table("despina_signing", metadata, sa.Column("secret", sa.LargeBinary, primary_key=True))


ENTRY_COLUMNS = (
    *(entries.c.id, entries.c.digest, texts.c.size, texts.c.role, texts.c.num_pictures),
    sa.func.coalesce(entries.c.source_id, entries.c.response_id),
)
"""In the order of `Entry`."""

_BATCH_ROWS = 1000

_Row = tuple[object, ...]
"""In the order of its table's columns."""
_Value = TypeVar("_Value")


class NewEntries:
    """The entries of one response. They are encoded before the transaction, which may hold up other writers."""

    def __init__(self, owner: str, response_id: str) -> None:
        self._owner = owner
        self._response_id = response_id
        self._entries: list[_Row] = []
        self._texts: dict[bytes, _Row] = {}
        self.size = 0

    def add(self, part: int, items: list[Body], sources: Mapping[str, str] | None = None) -> None:
        for position, item in enumerate(items):
            entry, text = Entry.of(self._owner, item)
            source_id = sources.get(entry.id) if sources else None
            self._entries.append((self._response_id, part, position, entry.id, entry.digest, source_id))
            self._texts[entry.digest] = entry.digest, entry.size, entry.role, entry.num_images, text.decode()
            self.size += entry.size

    def write(self, connection: sa.Connection) -> None:
        # In one order, so that two writers cannot deadlock.
        _insert_new(connection, texts, (self._texts[digest] for digest in sorted(self._texts)))
        _insert_new(connection, entries, self._entries)


def _insert_new(connection: sa.Connection, table: sa.Table, rows: Iterable[_Row]) -> None:
    """Many rows to a statement. `executemany` would wait for the GIL after each, with the write lock held."""
    mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    head, row = f"INSERT INTO {table.name} ({', '.join(table.c.keys())})", f"({', '.join([mark] * len(table.c))})"
    for batch in batches(rows):
        statement = f"{head} VALUES {', '.join([row] * len(batch))} ON CONFLICT DO NOTHING"
        connection.exec_driver_sql(statement, tuple(chain.from_iterable(batch)))


def load_items(connection: sa.Connection, wanted: list[Entry]) -> list[Body | None]:
    """None stands for an item that was deleted since it was listed."""
    found: dict[bytes, str] = {}
    for digests in batches({entry.digest for entry in wanted}):
        rows = connection.execute(sa.select(texts.c.digest, texts.c.body).where(texts.c.digest.in_(digests)))
        found.update((row.digest, row.body) for row in rows)
    return [as_item(entry.id, found[entry.digest]) if entry.digest in found else None for entry in wanted]


def remove_entries(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Also removes the texts that no other entry has."""
    had = set(connection.scalars(sa.select(entries.c.digest).where(which)))
    connection.execute(entries.delete().where(which))
    is_used = sa.exists().where(entries.c.digest == texts.c.digest)
    for digests in batches(sorted(had)):
        chosen = texts.c.digest.in_(digests)
        # Without the lock, two that remove a text's last entries at once would each see the other's, and leave it.
        locked = sa.select(texts.c.digest).where(chosen).order_by(texts.c.digest).with_for_update()
        connection.scalar(sa.select(sa.func.count()).select_from(locked.subquery()))
        connection.execute(texts.delete().where(chosen, ~is_used))


def has_id(table: sa.Table, given: str) -> sa.ColumnElement[bool]:
    """For an id from a client. PostgreSQL refuses even to compare one that holds a NUL."""
    return sa.false() if "\0" in given else table.c.id == given


def as_item(item_id: str, text: str) -> Body:
    return {"id": item_id} | msgspec.json.decode(text, type=Body)


def batches(values: Iterable[_Value]) -> Iterator[list[_Value]]:
    """A statement takes only so many parameters, and must not take long."""
    rest = iter(values)
    while batch := list(islice(rest, _BATCH_ROWS)):
        yield batch
