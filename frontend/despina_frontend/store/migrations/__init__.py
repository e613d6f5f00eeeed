"""Migrate a store to this release's format, with Alembic. A new script in `versions/` also raises `VERSION`."""

import sqlalchemy as sa

from despina_frontend.store.backend import Backend
from despina_wire.errors import SetupError

VERSION = "4"
VERSION_TABLE = "despina_version"


def upgrade(backend: Backend) -> None:
    """In one transaction, so an upgrade that is cut off changes nothing."""
    with backend.engine.connect() as connection:
        found = _version(connection)
    if found == VERSION:
        return
    if not (found.isdecimal() and int(found) < int(VERSION)):
        raise SetupError(f"The store has format {found}, and this Despina reads only up to {VERSION}; upgrade Despina.")
    # Most starts have nothing to migrate, and are spared Alembic's memory.
    from alembic import command
    from alembic.config import Config

    with backend.migrating() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "despina_frontend.store:migrations")
        command.upgrade(config, "head")


def _version(connection: sa.Connection) -> str:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return "0"
    return str(connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")) or "0")
