"""Stores of formats 1 and 2, in which a response holds a copy of all the turns before it."""

import asyncio
import json
import time
import zlib
from contextlib import closing

import msgspec
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from despina_frontend.store import tables
from despina_frontend.store.database import open_database
from despina_frontend.store.store import open_store
from despina_wire.errors import SetupError
from support.stores import connected, history, keep, on_disk, said

INSTRUCTIONS = "Be brief. " * 100


class OldStore:
    def __init__(self, connection, version):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "despina_frontend.store:migrations")
        command.upgrade(config, version)
        self._connection, self._now = connection, int(time.time())
        self.inputs, self.responses = {}, {}

    def add(self, name, previous=None, own=None, is_gone=False, **fields):
        earlier = [*self.inputs[previous], *self.responses[previous]["output"]] if previous else []
        inputs = self.inputs[name] = [*earlier, *(own or [said(f"{name}-in", f"{name}?")])]
        response = {"id": name, "previous_response_id": previous, "instructions": INSTRUCTIONS, "metadata": {"a": "\0"}}
        self.responses[name] = response = response | {"output": [said(f"{name}-out", f"{name}!", "assistant")]} | fields
        if is_gone:
            return
        events = zlib.compress(json.dumps([{"delta": "a"}, {"response": response}]).encode())
        self.run("despina_responses", [(name, "me", self._now, False, json.dumps(response), events)])
        lists = [(False, inputs), (True, response["output"])]
        rows = [(name, kind, at, item["id"], json.dumps(item)) for kind, each in lists for at, item in enumerate(each)]
        self.run("despina_items", rows)

    def run(self, table, rows):
        places = ", ".join(f":v{place}" for place in range(len(rows[0])))
        values = [{f"v{place}": value for place, value in enumerate(row)} for row in rows]
        self._connection.execute(sa.text(f"INSERT INTO {table} VALUES ({places})"), values)


@pytest.fixture(params=["1", "2"])
def old(request, connection):
    """Made within one second, and named against their order."""
    store = OldStore(connection, request.param)
    store.add("z")
    store.add("y", "z", prompt_token_ids=[7], prompt_logprobs=[{"7": {"decoded_token": "scored"}}])
    store.add("branch", "z")
    store.add("gone", "y", is_gone=True)
    store.add("w", "gone")
    store.add("twin", "gone")
    store.add("referrer", own=store.responses["z"]["output"])
    store.add("edited", own=[said("z-in", "Edited."), *store.responses["z"]["output"]], is_gone=True)
    store.add("after-edited", "edited")
    return store


def as_sent(value):
    return json.loads(msgspec.json.encode(value))


def assert_whole(database, old):
    for name, response in old.responses.items():
        if name not in ("gone", "edited"):
            assert as_sent(stored := database.response("me", name)) == response
            assert database.items(database.conversation("me", name, with_output=False)) == old.inputs[name]
            assert as_sent(database.events("me", stored)) == [{"delta": "a"}, {"response": response}]


def test_an_old_store_opens_whole_with_each_text_once(old, database, connection):
    assert_whole(database, old)
    keep(database, "new", "w", [said("again", "z?")], instructions=INSTRUCTIONS)
    text = "".join(connection.scalars(sa.select(tables.texts.c.body)))
    assert [text.count(each) for each in ("z?", "z!", "gone?", INSTRUCTIONS)] == [1, 1, 1, 1]
    assert history(database, "new") == ["z?", "z!", "y?", "y!", "gone?", "gone!", "w?", "w!", "z?", "new!"]


def test_deleting_a_migrated_turn_erases_it_from_the_later_ones(old, database, connection):
    assert database.delete("me", "z") and database.delete("me", "twin")
    assert history(database, "w") == ["y?", "y!", "gone?", "gone!", "w?", "w!"]
    assert history(database, "referrer") == ["referrer!"]
    assert "prompt_" not in str(database.events("me", database.response("me", "y")))
    assert not any("z?" in text or "z!" in text for text in connection.scalars(sa.select(tables.texts.c.body)))


def test_a_migration_that_is_cut_off_is_made_again(old, url):
    def fail_near_the_end(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT INTO despina_signing"):
            raise OSError("No space left on device")

    sa.event.listen(sa.Engine, "before_cursor_execute", fail_near_the_end)
    try:
        with pytest.raises(SetupError, match="No space"):
            open_database(url, 0)
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", fail_near_the_end)
    with closing(open_database(url, 0)) as database:
        assert_whole(database, old)


def test_a_picture_of_format_2_has_no_owner(url, connection):
    OldStore(connection, "2").run("despina_files", [("a.png", int(time.time()) + 3600, b"\0png")])
    with closing(open_database(url, 0)) as database:
        assert database.files("anyone", ["a.png"]) == {"a.png": b"\0png"}


def test_an_old_sqlite_file_shrinks(tmp_path):
    async def start():
        async with open_store(url, 0):
            return len(on_disk(url))

    with connected(url := f"sqlite:///{tmp_path}/store.db") as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        old = OldStore(connection, "2")
        for number in range(40):
            old.add(f"r{number}", f"r{number - 1}" if number else None, [said(f"in{number}", f"{number:04}" * 500)])
    assert len(on_disk(url)) > 8 * asyncio.run(start())


def test_a_store_of_format_3_opens_whole(old, connection, url):
    OldStore(connection, "3")
    with closing(open_database(url, 0)) as database:
        assert_whole(database, old)
        assert database.batches.unended() == []
