"""Both databases, with no server."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from despina_frontend.store import migrations, tables
from despina_frontend.store.database import open_database
from despina_wire.errors import SetupError
from support.servers import DESPINA, free_port
from support.stores import keep


def test_the_migrations_build_the_tables_that_the_queries_use(database, connection):
    context = MigrationContext.configure(connection, opts={"version_table": migrations.VERSION_TABLE})
    assert context.get_current_revision() == migrations.VERSION
    assert compare_metadata(context, tables.metadata) == []


def test_a_file_is_its_owners_until_it_expires(database, connection):
    database.keep_files("me", {"old": b"\0old"}, int(time.time()) - 1)
    database.keep_files("me", {"new": b"\0new"}, int(time.time()) + 3600)
    found = [database.files(owner, ["old", "new"]) for owner in ("me", None, "you")]
    assert found == [{"new": b"\0new"}, {"new": b"\0new"}, {}]
    assert [database.purge_some(), database.purge_some()] == [True, False]
    assert list(connection.scalars(sa.select(tables.files.c.name))) == ["new"]


def test_a_file_may_be_replaced_even_after_it_has_expired(database):
    database.replace_files("me", {"a": b"\0old"}, int(time.time()) - 1)
    database.replace_files("me", {"b": b"\0b", "a": b"\0new"}, int(time.time()) + 3600)
    assert database.files("me", ["a", "b"]) == {"a": b"\0new", "b": b"\0b"}


def test_a_newer_format_is_refused(url, database, connection):
    connection.execute(sa.text(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '999'"))
    with pytest.raises(SetupError, match="format 999"):
        open_database(url, 0)


@pytest.mark.slow
def test_several_processes_may_migrate_at_once(url):
    script = (
        "import sys, alembic.command, psycopg; from despina_frontend.store.database import open_database;"
        "print(flush=True); sys.stdin.read(); open_database(sys.argv[1], 0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, url], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]


def test_an_expired_response_is_hidden_at_once_and_then_removed(url, database, connection):
    keep(database, "old", days_ago=3)
    keep(database, "new", days_ago=1)
    assert database.response("me", "old") is None and database.conversation("me", "old", with_output=True) == []
    assert list(database.find_items("me", ["old-out", "new-out"])) == ["new-out"]
    for days, left in [(0, {"old", "new"}), (2**31, {"old", "new"}), (2, {"new"})]:
        with closing(open_database(url, days)) as other:
            other.purge_some()
        assert set(connection.scalars(sa.select(tables.responses.c.id))) == left
        assert set(connection.scalars(sa.select(tables.entries.c.response_id))) == left


def test_the_first_to_end_a_response_wins(database):
    response = keep(database, "r", ends=False)
    assert database.end("me", response | {"status": "cancelled"}, [])
    assert not database.end("me", response | {"status": "completed"}, [])
    assert database.response("me", "r")["status"] == "cancelled"


@pytest.mark.slow
def test_a_response_is_not_taken_for_cut_off_when_postgresql_restarts(postgres, monkeypatch):
    url = postgres.new_database()
    with closing(open_database(url, 0)) as mine, closing(open_database(url, 0)) as theirs:
        keep(mine, "r", ends=False)
        postgres.control("restart")
        assert theirs.response("me", "r")["status"] == "in_progress"
        assert mine.still_running(["r"]) == {"r"}
        monkeypatch.setattr(theirs.backend.locks, "_trusted_from", 0)
        assert theirs.response("me", "r")["status"] == "in_progress"
        mine.release("r")
        assert theirs.response("me", "r")["status"] == "failed"


def test_the_default_store_is_private_and_in_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", "")
    open_database(None, 0).close()
    assert (tmp_path / ".local/share/despina/responses.sqlite3").stat().st_mode & 0o777 == 0o600


def test_the_frontend_starts_without_sqlalchemy():
    script = "import json, sys, despina_frontend.server; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert "despina_frontend.store.store" in modules and not {"sqlalchemy", "alembic", "psycopg"} & set(modules)


@pytest.mark.parametrize(
    "template",
    [
        "hunter2",
        "",
        "sqlite://",
        "mysql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/db",
        "postgresql://127.0.0.1:{port}/db?password=hunter2&nonsense=1",
        "sqlite:///{folder}",
        "sqlite:///{folder}/text",
        "sqlite:///{folder}/text/below",
    ],
)
def test_a_bad_store_is_one_sentence_with_no_password(template, tmp_path):
    (tmp_path / "text").write_text("This is not a database. " * 20)
    with pytest.raises(SetupError, match="--store") as caught:
        open_database(template.format(port=free_port(), folder=tmp_path), 0)
    assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.slow
def test_a_named_store_is_checked_before_any_model():
    store = f"postgres://me:hunter2@127.0.0.1:{free_port()}/db"
    command = [DESPINA, "serve", f"{os.devnull}/model", "--port", "0", "--store", store]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("despina: Cannot open the store") and "hunter2" not in line
