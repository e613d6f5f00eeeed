"""The queries for batches.

One transaction appends some lines' answers to the output and error files, and marks those lines as answered. It is
refused unless the batch is just as its writer last left it. So no crash, and no second writer, answers a line twice.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import sqlalchemy as sa

from despina_frontend.store.backend import BYTES_PER_SECOND, Backend
from despina_frontend.store.records import Batch, BatchProgress, OpenBatch, Upload, expiry, sortable_id
from despina_frontend.store.tables import batch_jobs, has_id, uploads
from despina_frontend.store.uploads import append_content, one_upload

_PURGED_ROWS = 500


class Batches:
    """To any other owner, a batch does not exist. A frontend holds the lock of each that it runs."""

    def __init__(self, backend: Backend, days: int) -> None:
        self._backend = backend
        self._days = days

    def create(self, batch: Batch) -> bool:
        """False if its input has just been deleted."""
        row = {"id": batch.id, "owner": batch.owner, "input_file_id": batch.input.id, "stops_at": batch.expires_at}
        with self._backend.writing() as connection:
            if not connection.execute(one_upload(batch.owner, batch.input.id).with_for_update()).first():
                return False
            connection.execute(batch_jobs.insert(), row | {"record": _encoded(batch), "answered": b""})
        return True

    def find(self, owner: str, batch_id: str) -> Batch | None:
        with self._backend.engine.connect() as connection:
            record = connection.scalar(_one(owner, batch_id))
        return _decoded(record) if record else None

    def page(self, owner: str, after: str, limit: int) -> list[Batch]:
        """The newest first."""
        query = sa.select(batch_jobs.c.record).where(batch_jobs.c.owner == owner)
        query = query.where(batch_jobs.c.id < after) if after else query
        with self._backend.engine.connect() as connection:
            return list(map(_decoded, connection.scalars(query.order_by(batch_jobs.c.id.desc()).limit(limit))))

    def cancel(self, owner: str, batch_id: str) -> Batch | None:
        """Whoever runs it ends it."""
        with self._backend.writing() as connection:
            if not (record := connection.scalar(_one(owner, batch_id).with_for_update())):
                return None
            if (batch := _decoded(record)).status in ("validating", "in_progress"):
                batch.enter("cancelling")
                _update(connection, batch, stops_at=0)
        return batch

    def unended(self) -> list[OpenBatch]:
        """The oldest first."""
        self._backend.locks.renew()
        query = sa.select(batch_jobs.c.record, batch_jobs.c.stops_at).where(batch_jobs.c.ended_at.is_(None))
        with self._backend.engine.connect() as connection:
            found = [OpenBatch(_decoded(row.record), row.stops_at) for row in connection.execute(query)]
        return sorted(found, key=lambda each: each.batch.id)

    def take(self, batch_id: str) -> tuple[Batch, bytes] | None:
        """Take the lock of a batch that nobody runs. With the batch comes a bit for each request that is answered."""
        query = sa.select(batch_jobs.c.record, batch_jobs.c.answered)
        row = self._backend.take_over(
            batch_id, query.where(batch_jobs.c.id == batch_id, batch_jobs.c.ended_at.is_(None))
        )
        return (_decoded(row.record), row.answered) if row else None

    def begin(self, seen: Batch, total: int) -> Batch | None:
        with self._changing(seen) as (connection, batch):
            if batch:
                batch.total = total
                if batch.status == "validating":
                    batch.enter("in_progress")
                _update(connection, batch)
        return batch

    def append(
        self, seen: Batch, progress: BatchProgress, answered: bytes, output: bytes, errors: bytes
    ) -> Batch | None:
        """None if another has answered lines since `seen`."""
        with self._changing(seen, len(output) + len(errors)) as (connection, batch):
            if batch:
                append_content(connection, f"{batch.id}_output", batch.progress.output_bytes, output)
                append_content(connection, f"{batch.id}_error", batch.progress.error_bytes, errors)
                batch.progress = progress
                _update(connection, batch, answered=answered)
        return batch

    def end(self, seen: Batch, status: str, error: tuple[str, str] | None = None) -> None:
        """Its files appear now. `error` is the code and the message of a batch that has failed as a whole."""
        with self._changing(seen) as (connection, batch):
            if batch:
                batch.error = error
                if batch.status == "cancelling":
                    status = "cancelled"
                elif status == "completed":
                    batch.enter("finalizing")
                batch.enter(status)
                batch.output_file_id = self._publish(connection, batch, "output", batch.progress.output_bytes)
                batch.error_file_id = self._publish(connection, batch, "error", batch.progress.error_bytes)
                _update(connection, batch, ended_at=int(time.time()), answered=b"")

    def purge_some(self, oldest_kept: int) -> bool:
        """False once nothing is left."""
        query = sa.select(batch_jobs.c.id).where(batch_jobs.c.ended_at < oldest_kept).limit(_PURGED_ROWS)
        with self._backend.engine.connect() as connection:
            ids = connection.scalars(query).all()
        if ids:
            with self._backend.writing() as connection:
                connection.execute(batch_jobs.delete().where(batch_jobs.c.id.in_(ids)))
        return bool(ids)

    @contextmanager
    def _changing(self, seen: Batch, num_bytes: int = 0) -> Iterator[tuple[sa.Connection, Batch | None]]:
        """A transaction, and the batch as it is now, unless it has ended or has gone on since `seen`."""
        query = _one(seen.owner, seen.id).where(batch_jobs.c.ended_at.is_(None)).with_for_update()
        with self._backend.writing(num_bytes / BYTES_PER_SECOND) as connection:
            batch = _decoded(record) if (record := connection.scalar(query)) else None
            yield connection, batch if batch and batch.progress == seen.progress else None

    def _publish(self, connection: sa.Connection, batch: Batch, kind: str, size: int) -> str | None:
        if not size:
            return None
        now, name = int(time.time()), f"{batch.id}_{kind}"
        expires_at = expiry(now, batch.output_seconds, self._days)
        file = Upload(sortable_id("file-"), f"{name}.jsonl", "batch_output", size, now, expires_at, name)
        connection.execute(uploads.insert(), file._asdict() | {"owner": batch.owner, "is_whole": True})
        return file.id


def _one(owner: str, batch_id: str) -> sa.Select[str]:
    return sa.select(batch_jobs.c.record).where(has_id(batch_jobs, batch_id), batch_jobs.c.owner == owner)


def _update(connection: sa.Connection, batch: Batch, **columns: object) -> None:
    connection.execute(batch_jobs.update().where(batch_jobs.c.id == batch.id), columns | {"record": _encoded(batch)})


def _encoded(batch: Batch) -> str:
    return msgspec.json.encode(batch).decode()


def _decoded(record: str) -> Batch:
    return msgspec.json.decode(record, type=Batch)
