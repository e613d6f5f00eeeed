"""Files, batches and restarts in both databases."""

import time

import pytest
import sqlalchemy as sa

from despina_frontend.store import tables
from despina_frontend.store.records import CHUNK_BYTES, Batch, BatchProgress, Turn, Upload, sortable_id
from despina_frontend.store.resumable import MAX_RESTARTS


def upload(database, content=b"{}", missing_bytes=0, expires_at=None):
    name = sortable_id("file-")
    file = Upload(name, "a.jsonl", "batch", len(content) + missing_bytes, int(time.time()), expires_at, name)
    database.uploads.write("me", file, 0, content)
    return file


@pytest.fixture
def batch(database):
    unset = dict.fromkeys(("tenant", "output_seconds", "metadata"))
    times = {"completion_window": "24h", "created_at": 1, "expires_at": 2**40}
    made = Batch(id="batch_1", owner="me", endpoint="/v1/embeddings", input=upload(database), **times, **unset)
    assert database.batches.create(made)
    return made


def purge(database, connection):
    while database.purge_some():
        pass
    return connection.scalar(sa.select(sa.func.count()).select_from(tables.chunks))


def test_of_two_writers_with_the_same_answers_only_one_is_stored(database, batch):
    seen = database.batches.begin(batch, 2)
    answers = BatchProgress(completed=1, output_bytes=4), b"\x01", b"one\n", b""
    after = database.batches.append(seen, *answers)
    assert database.batches.append(seen, *answers) is None
    database.batches.end(seen, "completed")
    assert database.batches.take(batch.id) == (after, b"\x01") and database.batches.take(batch.id) is None
    database.batches.end(database.batches.append(after, BatchProgress(2, 0, 8), b"\x03", b"two\n", b""), "completed")
    ended = database.batches.find("me", batch.id)
    assert (ended.status, ended.error_file_id, database.batches.unended()) == ("completed", None, [])
    assert database.uploads.read(database.uploads.find("me", ended.output_file_id).content_id, 0) == b"one\ntwo\n"


def test_a_deleted_input_is_erased_once_its_batch_has_ended(database, connection, batch):
    assert database.uploads.expire("me", batch.input.id) and not database.uploads.find("me", batch.input.id)
    assert purge(database, connection) == 1 and database.uploads.read(batch.input.content_id, 0) == b"{}"
    database.batches.end(batch, "failed")
    assert purge(database, connection) == 0 and not database.batches.create(batch)


def test_what_has_expired_or_was_cut_off_is_hidden_and_then_purged(database, connection, batch, monkeypatch):
    now = int(time.time())
    database.batches.end(batch, "failed")
    upload(database, missing_bytes=1)
    passing = upload(database, b"x" * 20 * CHUNK_BYTES, expires_at=now + 3600)
    assert database.uploads.page("me", "", "", 9, is_ascending=True) == [batch.input, passing]
    monkeypatch.setattr(time, "time", lambda: now + 3 * 86400)
    assert database.uploads.page("me", "", "", 9, is_ascending=True) == [batch.input]
    assert purge(database, connection) == 1 and database.batches.find("me", batch.id) is None


def test_a_background_response_is_restarted_only_so_often(database):
    response = {"id": "r", "created_at": int(time.time()), "status": "in_progress", "output": [], "background": True}
    assert database.begin(response, Turn("me", None, [], {}, b"saved")) and not database.resumable.take("r")
    for count in range(MAX_RESTARTS):
        database.release("r")
        assert database.response("me", "r")["status"] == "in_progress"
        assert database.resumable.take("r") == ("me", b"saved", count)
        database.resumable.count_restart("r")
    database.release("r")
    assert not database.resumable.take("r") and database.response("me", "r")["status"] == "failed"
