"""A PostgreSQL for the tests."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from support.programs import required
from support.servers import free_port


class Postgres:
    """A cluster of its own, on loopback. PostgreSQL refuses to run as root, so then it runs as its own user."""

    def __init__(self, programs, folder):
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._user = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
        self._numbers = itertools.count()
        if self._user:
            shutil.chown(folder, "postgres")
        self._run("initdb", "--username=despina", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8")

    def control(self, action):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._run("pg_ctl", action, "--wait", "--mode=fast", "--log=log", f"--options={options}")

    def url(self, database):
        return f"postgresql://despina@127.0.0.1:{self._port}/{database}"

    def new_database(self):
        name = f"store{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments, "--pgdata=data"]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **self._user)


@contextmanager
def running_postgres():
    programs = required(max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None), "PostgreSQL").parent
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot enter pytest's own.
        cluster = Postgres(programs, folder)
        cluster.control("start")
        yield cluster
        cluster.control("stop")
