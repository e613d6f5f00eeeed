"""The database that `--store` names, and its queries. They block, so only `Store` calls them, on its threads."""

import os
import time
import zlib
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from despina_frontend.http.body import Body
from despina_frontend.store.backend import BYTES_PER_SECOND, Backend
from despina_frontend.store.batches import Batches
from despina_frontend.store.migrations import upgrade
from despina_frontend.store.records import CUT_OFF, BusyError, Entry, Turn, default_path
from despina_frontend.store.resumable import Resumable
from despina_frontend.store.tables import (
    ENTRY_COLUMNS,
    INPUT,
    OUTPUT,
    PROMPT,
    SETTING,
    NewEntries,
    as_item,
    batches,
    entries,
    files,
    has_id,
    load_items,
    remove_entries,
    responses,
    resumable,
    signing,
    texts,
)
from despina_frontend.store.uploads import Uploads
from despina_wire.errors import SetupError

_POSTGRESQL = ("postgres", "postgresql", "postgresql+psycopg")
_BAD_URL = "--store must be postgresql://USER:PASSWORD@HOST/DATABASE, with any '@' in them as %40, or sqlite:///PATH."

_SHARED_SETTINGS = ("instructions", "tools", "tool_choice", "text", "metadata")
_SHARED_BYTES = 256
"""Clients repeat those in every turn. From this size, one is an entry, and so is stored once."""
_PROMPT_FIELDS = ("prompt_token_ids", "prompt_logprobs")
"""They spell out earlier turns, so they are entries that the deletion of one takes along."""
_PURGE_BATCH_ROWS = 50
_PURGE_LISTED_ROWS = 50_000
_PURGE_EXTRA_SECONDS = 60.0


class _PurgeBatch(NamedTuple):
    file_names: Sequence[str]
    unneeded_ids: Sequence[str]
    history_ids: Sequence[str]
    """Expired responses that a live one follows. They keep their items, and lose the rest."""


class _RawField(msgspec.Struct):
    """A prompt's scores may be a million objects, and are only passed on."""

    value: msgspec.Raw


class Database:
    """An `owner` is the hash of an API key. To any other owner, and once it has expired, a response does not exist."""

    def __init__(self, backend: Backend, days: int) -> None:
        self.backend = backend
        self.resumable = Resumable(backend)
        self.uploads = Uploads(backend)
        self.batches = Batches(backend, days)
        self._engine = backend.engine
        self._locks = backend.locks
        self._days = days
        self._pending_purge: list[_PurgeBatch] = []
        with self._engine.connect() as connection:
            self.secret: bytes = connection.execute(sa.select(signing.c.secret)).scalar_one()

    def close(self) -> None:
        self.backend.close()

    def begin(self, response: Body, turn: Turn) -> bool:
        """It counts as running until `release`, or the end of this process. False if a turn that it needs is gone."""
        new, settings = NewEntries(turn.owner, response["id"]), _large_settings(response)
        new.add(INPUT, turn.inputs, turn.sources)
        new.add(SETTING, [{"id": name, "value": response[name]} for name in settings])
        row = {"id": response["id"], "owner": turn.owner, "created_at": response["created_at"], "is_running": True}
        row |= {"fields": _fields(response, settings), "previous_id": turn.previous_id}
        is_begun = False
        self._locks.hold(response["id"])
        try:
            with self.backend.writing(new.size / BYTES_PER_SECOND) as connection:
                if (depth := self._depth(connection, turn)) is not None:
                    connection.execute(responses.insert(), row | {"depth": depth})
                    new.write(connection)
                    if turn.request:
                        saved = {"response_id": response["id"], "num_restarts": 0, "request": turn.request}
                        connection.execute(resumable.insert(), saved)
            is_begun = depth is not None
        finally:
            if not is_begun:
                self.release(response["id"])
        return is_begun

    def release(self, response_id: str) -> None:
        self._locks.release(response_id)

    def end(self, owner: str, response: Body, events: list[Body]) -> bool:
        """Anyone may end a running response, and the first to do so wins. False if it was ended or deleted."""
        new, settings = NewEntries(owner, response["id"]), _large_settings(response)
        new.add(OUTPUT, response["output"])
        new.add(PROMPT, [{"id": name, "value": response[name]} for name in _PROMPT_FIELDS if name in response])
        apart = [*settings, *_PROMPT_FIELDS]
        bare = [
            event | {"response": _without(event["response"], apart)} if "response" in event else event
            for event in events
        ]
        packed = zlib.compress(msgspec.json.encode(bare)) if events else None
        ended = {"is_running": False, "fields": _fields(response, apart), "events": packed}
        running = responses.update().where(responses.c.id == response["id"], responses.c.is_running)
        with self.backend.writing(new.size / BYTES_PER_SECOND) as connection:
            if not connection.execute(running, ended).rowcount:
                return False
            new.write(connection)
            if response.get("background"):
                connection.execute(resumable.delete().where(resumable.c.response_id == response["id"]))
        return True

    def still_running(self, ids: Collection[str]) -> set[str]:
        self._locks.renew()
        query = sa.select(responses.c.id).where(responses.c.id.in_(ids), responses.c.is_running)
        with self._engine.connect() as connection:
            return set(connection.scalars(query))

    def response(self, owner: str, response_id: str) -> Body | None:
        response, is_running = self._read(owner, response_id)
        if not is_running or self.resumable.has(response_id) or self._locks.is_held(response_id):
            return response
        response, is_running = self._read(owner, response_id)  # It may have ended just before it let go.
        if response is None or not is_running:
            return response
        response |= {"status": "failed", "error": CUT_OFF}
        with suppress(BusyError):  # A reader does not wait for a writer; the next one tries again.
            if not self.end(owner, response, []):
                return self.response(owner, response_id)
        return response

    def is_running(self, owner: str, response_id: str) -> bool | None:
        """None if there is no such response."""
        query = sa.select(responses.c.is_running).where(self._one(owner, response_id))
        with self._engine.connect() as connection:
            is_running: bool | None = connection.scalar(query)
        if is_running:
            response = self.response(owner, response_id)
            return None if response is None else response["status"] == "in_progress"
        return is_running

    def events(self, owner: str, response: Body) -> list[Body]:
        with self._engine.connect() as connection:
            packed = connection.scalar(sa.select(responses.c.events).where(self._one(owner, response["id"])))
        events = msgspec.json.decode(zlib.decompress(packed), type=list[Body]) if packed else []
        if events:
            events[-1]["response"] |= {name: response[name] for name in _PROMPT_FIELDS if name in response}
        settings = {name: response[name] for name in _SHARED_SETTINGS if name in response}
        return [
            event | {"response": settings | event["response"]} if "response" in event else event for event in events
        ]

    def conversation(self, owner: str, response_id: str, *, with_output: bool) -> list[Entry]:
        """The entries of all the turns before a response, oldest first, and then its own."""
        turn = sa.select(responses.c.id, responses.c.previous_id, responses.c.depth)
        chain = turn.where(self._one(owner, response_id)).cte("chain", recursive=True)
        chain = chain.union_all(turn.where(responses.c.id == chain.c.previous_id))
        query = sa.select(*ENTRY_COLUMNS).select_from(chain.join(entries, entries.c.response_id == chain.c.id))
        query = query.join(texts).where(entries.c.part < SETTING)
        if not with_output:
            query = query.where((entries.c.part == INPUT) | (chain.c.id != response_id))
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(chain.c.depth, entries.c.part, entries.c.position))
            return [Entry(*row) for row in rows]

    def find_items(self, owner: str, ids: Collection[str]) -> dict[str, Entry]:
        """Where an id was used again, the model's own item wins, and then the newest."""
        query = sa.select(*ENTRY_COLUMNS).select_from(entries.join(texts))
        query = query.join(responses, responses.c.id == entries.c.response_id)
        query = query.where(responses.c.owner == owner, self._is_kept(), entries.c.part < SETTING)
        query = query.order_by(entries.c.part, responses.c.created_at)
        with self._engine.connect() as connection:
            rows = (row for some in batches(ids) for row in connection.execute(query.where(entries.c.id.in_(some))))
            return {row.id: Entry(*row) for row in rows}

    def items(self, wanted: list[Entry]) -> list[Body | None]:
        with self._engine.connect() as connection:
            return load_items(connection, wanted)

    def delete(self, owner: str, response_id: str) -> bool:
        """Also one that has expired, and is kept as history. The turns after it then follow the one before it."""
        if "\0" in response_id:
            return False
        query = sa.select(responses.c.previous_id).where(responses.c.id == response_id, responses.c.owner == owner)
        with self.backend.writing() as connection:
            if (row := connection.execute(query.where(self._is_kept()).with_for_update(of=responses)).first()) is None:
                return False
            remove_entries(connection, (entries.c.part == PROMPT) & entries.c.response_id.in_(_readers(response_id)))
            following = responses.update().where(responses.c.previous_id == response_id)
            connection.execute(following.values(previous_id=row.previous_id))
            remove_entries(connection, (entries.c.response_id == response_id) | (entries.c.source_id == response_id))
            connection.execute(responses.delete().where(responses.c.id == response_id))
        return True

    def keep_files(self, owner: str, contents: dict[str, bytes], expires_at: int) -> None:
        shared = {"owner": owner, "expires_at": expires_at}
        with self.backend.writing(sum(map(len, contents.values())) / BYTES_PER_SECOND) as connection:
            connection.execute(
                files.insert(), [shared | {"name": name, "content": contents[name]} for name in contents]
            )

    def replace_files(self, owner: str, contents: dict[str, bytes], expires_at: int) -> None:
        """For small files whose names are one owner's alone. In order of name, so that two writers cannot deadlock."""
        statement = sa.text(
            f"INSERT INTO {files.name} (name, content, owner, expires_at) VALUES (:name, :content, :owner, :expires_at)"
            " ON CONFLICT (name) DO UPDATE SET content = excluded.content, expires_at = excluded.expires_at"
        )
        shared = {"owner": owner, "expires_at": expires_at}
        with self.backend.writing() as connection:
            connection.execute(statement, [shared | {"name": n, "content": contents[n]} for n in sorted(contents)])

    def files(self, owner: str | None, names: Collection[str]) -> dict[str, bytes]:
        """With no owner, they may be anyone's."""
        query = sa.select(files.c.name, files.c.content).where(files.c.expires_at > int(time.time()))
        if owner is not None:
            query = query.where(sa.func.coalesce(files.c.owner, owner) == owner)
        with self._engine.connect() as connection:
            rows = (row for some in batches(names) for row in connection.execute(query.where(files.c.name.in_(some))))
            return {row.name: row.content for row in rows}

    def purge_some(self) -> bool:
        """Remove one batch of what has expired, so that other writers get their turns. False once nothing is left."""
        if self.uploads.purge_some() or self.batches.purge_some(self._oldest_kept()):
            return True
        pending, self._pending_purge = self._pending_purge, []  # After a failure, they are listed afresh.
        if not (pending := pending or self._list_expired()):
            return False
        names, unneeded, history = pending[0]
        with self.backend.writing(_PURGE_EXTRA_SECONDS) as connection:
            connection.execute(files.delete().where(files.c.name.in_(names)))
            remove_entries(connection, entries.c.response_id.in_(unneeded))
            connection.execute(responses.delete().where(responses.c.id.in_(unneeded)))
            remove_entries(connection, entries.c.response_id.in_(history) & (entries.c.part >= SETTING))
            connection.execute(responses.update().where(responses.c.id.in_(history)).values(fields="", events=None))
        self._pending_purge = pending[1:]
        return True

    def _list_expired(self) -> list[_PurgeBatch]:
        """It takes no lock, but reads every expired row, so one listing serves many batches."""
        oldest = self._oldest_kept()
        expired, needed = sa.select(responses.c.id).where(responses.c.created_at < oldest), _still_needed(oldest)
        queries = (
            sa.select(files.c.name).where(files.c.expires_at <= int(time.time())),
            expired.where(responses.c.id.not_in(needed)).order_by(responses.c.depth.desc()),
            expired.where(responses.c.id.in_(needed), responses.c.fields != ""),
        )
        with self._engine.connect() as connection:
            found = [connection.scalars(query.limit(_PURGE_LISTED_ROWS)).all() for query in queries]
        starts = range(0, max(map(len, found)), _PURGE_BATCH_ROWS)
        return [_PurgeBatch(*(ids[start : start + _PURGE_BATCH_ROWS] for ids in found)) for start in starts]

    def _read(self, owner: str, response_id: str) -> tuple[Body | None, bool]:
        """In one statement, so that it is never seen half ended or half deleted."""
        own = (entries.c.response_id == responses.c.id) & (entries.c.part > INPUT)
        query = sa.select(responses.c.fields, responses.c.is_running, entries.c.part, entries.c.id, texts.c.body)
        query = query.select_from(
            responses.outerjoin(entries, own).outerjoin(texts, texts.c.digest == entries.c.digest)
        )
        with self._engine.connect() as connection:
            rows = connection.execute(query.where(self._one(owner, response_id)).order_by(entries.c.position)).all()
        if not rows:
            return None, False
        output = [as_item(row.id, row.body) for row in rows if row.part == OUTPUT]
        settings = {row.id: as_item(row.id, row.body)["value"] for row in rows if row.part == SETTING}
        prompt = {row.id: msgspec.json.decode(row.body, type=_RawField).value for row in rows if row.part == PROMPT}
        fields = msgspec.json.decode(rows[0].fields, type=Body)
        return fields | settings | prompt | {"output": output}, rows[0].is_running

    def _depth(self, connection: sa.Connection, turn: Turn) -> int | None:
        for ids in batches(set(turn.sources.values())):
            if connection.scalar(sa.select(sa.func.count()).where(responses.c.id.in_(ids))) != len(ids):
                return None
        if turn.previous_id is None:
            return 0
        query = sa.select(responses.c.depth + 1).where(self._one(turn.owner, turn.previous_id))
        depth: int | None = connection.scalar(query)
        return depth

    def _oldest_kept(self) -> int:
        return max(int(time.time()) - self._days * 86400, 0) if self._days else 0

    def _is_kept(self) -> sa.ColumnElement[bool]:
        """Alive, or the history of one that is."""
        oldest = self._oldest_kept()
        return (responses.c.created_at >= oldest) | responses.c.id.in_(_still_needed(oldest))

    def _one(self, owner: str, response_id: str) -> sa.ColumnElement[bool]:
        is_live = (responses.c.created_at >= self._oldest_kept()) & (responses.c.fields != "")
        return sa.and_(has_id(responses, response_id), responses.c.owner == owner, is_live)


def open_database(text: str | None, days: int) -> Database:
    """Connect to the URL in `text`, or to the default file, and migrate it. Responses are kept for `days`."""
    url = sa.URL.create("sqlite", database=str(default_path())) if text is None else _parse_url(text)
    try:
        with ExitStack() as on_failure:
            backend = _connect(url)
            on_failure.callback(backend.close)
            upgrade(backend)
            database = Database(backend, days)
            on_failure.pop_all()
    except (SQLAlchemyError, OSError, ValueError) as error:
        raise SetupError(f"Cannot open the store: {_reason(error, url)}; name another with --store.") from None
    return database


def _parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        raise SetupError(_BAD_URL) from None
    is_file = url.drivername == "sqlite" and url.database not in (None, "", ":memory:") and not (url.host or url.query)
    # After a second '@', a part of the password would be taken for the host, and be quoted in an error.
    if not (is_file or (url.drivername in _POSTGRESQL and text.count("@") <= 1)):
        raise SetupError(_BAD_URL)
    return url


def _connect(url: sa.URL) -> Backend:
    """Only the driver that is used is imported."""
    if url.drivername in _POSTGRESQL:
        from despina_frontend.store.postgresql import Postgresql

        return Postgresql(url)
    from despina_frontend.store.sqlite import Sqlite

    return Sqlite(Path(os.path.expanduser(url.database or "")).resolve())  # noqa: PTH111 - Path's raises with no home.


def _reason(error: Exception, url: sa.URL) -> str:
    """One line, with no password in it."""
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error
    reason = " ".join(str(cause).partition("\n")[0].split()).rstrip(".")
    for password in filter(None, (url.password, *url.normalized_query.get("password", ()))):
        reason = reason.replace(password, "***")
    return reason


def _still_needed(oldest_kept: int) -> sa.Select[str]:
    """The ids of expired responses that a living one follows, and of all before those."""
    row, later, earlier = (responses.alias() for _ in range(3))
    has_living_next = sa.exists().where(later.c.previous_id == row.c.id, later.c.created_at >= oldest_kept)
    last = sa.select(row.c.id, row.c.previous_id).where(row.c.created_at < oldest_kept, has_living_next)
    needed = last.cte("needed", recursive=True)
    needed = needed.union(sa.select(earlier.c.id, earlier.c.previous_id).where(earlier.c.id == needed.c.previous_id))
    return sa.select(needed.c.id)


def _readers(response_id: str) -> sa.Select[str]:
    """The ids of the responses whose prompts hold this one's items: by following it, or through a reference."""
    referring = sa.select(entries.c.response_id).where(entries.c.source_id == response_id)
    later = responses.alias()
    first = sa.union(referring, sa.select(later.c.id).where(later.c.previous_id == response_id)).subquery()
    found = sa.select(first.c.response_id).cte("readers", recursive=True, nesting=True)
    found = found.union(sa.select(later.c.id).where(later.c.previous_id == found.c.response_id))
    return sa.select(found.c.response_id)


def _large_settings(response: Body) -> list[str]:
    return [name for name in _SHARED_SETTINGS if len(msgspec.json.encode(response.get(name))) >= _SHARED_BYTES]


def _fields(response: Body, shared: list[str]) -> str:
    """The JSON of what is not stored as entries."""
    return msgspec.json.encode(_without(response, [*shared, "output"])).decode()


def _without(body: Body, names: list[str]) -> Body:
    return {name: value for name, value in body.items() if name not in names}
