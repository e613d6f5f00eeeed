"""Both databases, with no server."""

import json
import os
import subprocess
import sys
import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from despina_frontend.store import tables
from despina_frontend.store.opening import open_database
from despina_wire.errors import SetupError
from support.servers import DESPINA, free_port


@pytest.fixture
def url(new_store):
    return new_store()


@pytest.fixture
def connection(url):
    open_database(url, 0).close()
    engine = sa.create_engine(url.replace("postgresql", "postgresql+psycopg", 1), isolation_level="AUTOCOMMIT")
    with engine.connect() as opened:
        yield opened
    engine.dispose()


def keep(database, name, days_ago=0):
    response = {"id": name, "created_at": int(time.time()) - days_ago * 86400, "output": [{"id": f"{name}-out"}]}
    database.begin("me", response, [{"id": f"{name}-in"}])
    database.finish(response, [])


def test_the_migrations_build_the_tables_that_the_queries_use(connection):
    context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
    assert context.get_current_revision() == tables.VERSION
    assert compare_metadata(context, tables.metadata) == []


def test_a_store_of_the_first_format_opens_whole(url, connection):
    database = open_database(url, 0)
    keep(database, "kept")
    database.close()
    tables.files.drop(connection)
    connection.execute(sa.text(f"UPDATE {tables.VERSION_TABLE} SET version_num = '1'"))
    database = open_database(url, 0)
    assert database.response("me", "kept")["output"] == [{"id": "kept-out"}]
    assert database.file("none") is None
    database.close()


def test_an_expired_file_is_hidden_at_once_and_then_removed(url, connection):
    database = open_database(url, 0)
    database.keep_files({"old": b"\0old"}, int(time.time()) - 1)
    database.keep_files({"new": b"\0new"}, int(time.time()) + 3600)
    assert (database.file("old"), database.file("new")) == (None, b"\0new")
    database.purge()
    database.close()
    assert list(connection.scalars(sa.select(tables.files.c.name))) == ["new"]


def test_a_newer_format_is_refused(url, connection):
    connection.execute(sa.text(f"UPDATE {tables.VERSION_TABLE} SET version_num = '999'"))
    with pytest.raises(SetupError, match="format 999"):
        open_database(url, 0)


def test_several_processes_may_migrate_at_once(url):
    script = (
        "import sys, alembic.command, psycopg; from despina_frontend.store.opening import open_database;"
        "print(flush=True); sys.stdin.read(); open_database(sys.argv[1], 0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, url], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]


def test_an_expired_response_is_hidden_at_once_and_then_removed(url, connection):
    database = open_database(url, 2)
    keep(database, "old", days_ago=3)
    keep(database, "new", days_ago=1)
    assert database.response("me", "old") is None and database.inputs("me", "old") == []
    assert list(database.find_items("me", ["old-out", "new-out"])) == ["new-out"]
    database.close()
    for days, left in [(0, {"old", "new"}), (2**31, {"old", "new"}), (2, {"new"})]:
        open_database(url, days).close()
        assert set(connection.scalars(sa.select(tables.responses.c.id))) == left
        assert set(connection.scalars(sa.select(tables.items.c.response_id))) == left


def test_the_first_to_end_a_response_wins(url):
    database = open_database(url, 0)
    response = {"id": "r", "created_at": 1, "status": "in_progress", "output": []}
    database.begin("me", response, [])
    assert database.end(response | {"status": "cancelled"}, [])
    assert not database.finish(response | {"status": "completed"}, [])
    assert database.response("me", "r")["status"] == "cancelled"
    database.close()


def test_locks_are_taken_again_after_postgresql_restarts(postgres):
    url = postgres.new_database()
    mine, theirs = open_database(url, 0), open_database(url, 0)
    mine.begin("me", {"id": "r", "created_at": 1, "status": "in_progress", "output": []}, [])
    postgres.control("restart")
    assert mine.still_running(["r"]) == {"r"}
    assert theirs.response("me", "r")["status"] == "in_progress"
    mine.close()
    theirs.close()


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


def test_a_named_store_is_checked_before_any_model():
    store = f"postgres://me:hunter2@127.0.0.1:{free_port()}/db"
    command = [DESPINA, "serve", f"{os.devnull}/model", "--port", "0", "--store", store]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("despina: Cannot open the store") and "hunter2" not in line
