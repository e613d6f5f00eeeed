"""The queries for the files of /files. A file's content is rows of chunks, so that none is ever in memory whole."""

import time
from typing import Any

import sqlalchemy as sa

from despina_frontend.store.backend import Backend
from despina_frontend.store.records import CHUNK_BYTES, Upload
from despina_frontend.store.tables import batch_jobs, chunks, has_id, uploads

_ABANDONED_SECONDS = 3600
"""An upload that is not whole after this long was cut off."""
_REMOVED_BYTES = 4 << 20
"""In one transaction, so that other writers get their turns."""
_COLUMNS = [uploads.c[name] for name in Upload._fields]


class Uploads:
    """To any other owner, and once it has expired, a file does not exist."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def write(self, owner: str, file: Upload, start: int, data: bytes) -> None:
        """The parts come in order, and the file appears with its last."""
        with self._backend.writing() as connection:
            if not start:
                hidden = {"is_whole": False, "expires_at": int(time.time()) + _ABANDONED_SECONDS}
                connection.execute(uploads.insert(), file._asdict() | {"owner": owner} | hidden)
            append_content(connection, file.content_id, start, data)
            if start + len(data) == file.size:
                connection.execute(
                    uploads.update().where(uploads.c.id == file.id), {"is_whole": True, "expires_at": file.expires_at}
                )

    def find(self, owner: str, file_id: str) -> Upload | None:
        with self._backend.engine.connect() as connection:
            row = connection.execute(one_upload(owner, file_id)).first()
        return Upload(*row) if row else None

    def page(self, owner: str, purpose: str, after: str, limit: int, *, is_ascending: bool) -> list[Upload]:
        """Ids sort by age, so a cursor still works once its file has been deleted."""
        query = sa.select(*_COLUMNS).where(_is_visible(owner)).limit(limit)
        if purpose:
            query = query.where(uploads.c.purpose == purpose)
        if after:
            query = query.where(uploads.c.id > after if is_ascending else uploads.c.id < after)
        with self._backend.engine.connect() as connection:
            rows = connection.execute(query.order_by(uploads.c.id if is_ascending else uploads.c.id.desc()))
            return [Upload(*row) for row in rows]

    def read(self, content_id: str, start: int) -> bytes:
        """The next few chunks. Empty if the one at `start` has been removed."""
        query = sa.select(chunks.c.start, chunks.c.data).where(chunks.c.content_id == content_id)
        query = query.where(chunks.c.start >= start, chunks.c.start < start + CHUNK_BYTES)
        with self._backend.engine.connect() as connection:
            rows = connection.execute(query.order_by(chunks.c.start)).all()
        return b"".join(row.data for row in rows) if rows and rows[0].start == start else b""

    def expire(self, owner: str, file_id: str) -> bool:
        """Hide a file at once, for `purge_some` to remove. False if there is none."""
        with self._backend.writing() as connection:
            found = uploads.update().where(has_id(uploads, file_id), _is_visible(owner))
            return bool(connection.execute(found, {"expires_at": 0, "filename": ""}).rowcount)

    def purge_some(self, file_id: str | None = None) -> bool:
        """Remove the first chunks of an expired file, unless a batch still reads it. False once nothing is left."""
        is_read = sa.exists().where(batch_jobs.c.input_file_id == uploads.c.id, batch_jobs.c.ended_at.is_(None))
        query = sa.select(uploads.c.id, uploads.c.content_id).where(uploads.c.expires_at <= int(time.time()), ~is_read)
        with self._backend.engine.connect() as connection:
            file = connection.execute(query.where(uploads.c.id == file_id) if file_id else query.limit(1)).first()
        if file is None:
            return False
        own = chunks.c.content_id == file.content_id
        with self._backend.writing() as connection:
            if (first := connection.scalar(sa.select(sa.func.min(chunks.c.start)).where(own))) is not None:
                connection.execute(chunks.delete().where(own, chunks.c.start < first + _REMOVED_BYTES))
            connection.execute(uploads.delete().where(uploads.c.id == file.id, ~sa.exists().where(own)))
        return True


def one_upload(owner: str, file_id: str) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*_COLUMNS).where(has_id(uploads, file_id), _is_visible(owner))


def append_content(connection: sa.Connection, content_id: str, start: int, data: bytes) -> None:
    for at in range(0, len(data), CHUNK_BYTES):
        row = {"content_id": content_id, "start": start + at, "data": data[at : at + CHUNK_BYTES]}
        connection.execute(chunks.insert(), row)


def _is_visible(owner: str) -> sa.ColumnElement[bool]:
    is_alive = uploads.c.expires_at.is_(None) | (uploads.c.expires_at > int(time.time()))
    return sa.and_(uploads.c.owner == owner, uploads.c.is_whole, is_alive)
