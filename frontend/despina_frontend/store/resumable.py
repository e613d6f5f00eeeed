"""The queries for background responses that go on after their frontend has stopped."""

import sqlalchemy as sa

from despina_frontend.store.backend import Backend
from despina_frontend.store.tables import responses, resumable

MAX_RESTARTS = 5
"""After these a response that is cut off fails, since it may be what stops the server."""


class Resumable:
    """A background response has a row here while it is running, and has restarts left."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def ids(self) -> list[str]:
        with self._backend.engine.connect() as connection:
            return list(connection.scalars(sa.select(resumable.c.response_id)))

    def has(self, response_id: str) -> bool:
        with self._backend.engine.connect() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(resumable.c.response_id == response_id))))

    def take(self, response_id: str) -> tuple[str, bytes, int] | None:
        """Take the lock of one that nobody runs. Returns its owner, its request, and how often it has restarted."""
        query = sa.select(responses.c.owner, resumable.c.request, resumable.c.num_restarts).join(resumable)
        row = self._backend.take_over(response_id, query.where(responses.c.id == response_id))
        return (row.owner, row.request, row.num_restarts) if row else None

    def count_restart(self, response_id: str) -> None:
        own = resumable.c.response_id == response_id
        with self._backend.writing() as connection:
            connection.execute(resumable.update().where(own).values(num_restarts=resumable.c.num_restarts + 1))
            connection.execute(resumable.delete().where(own, resumable.c.num_restarts >= MAX_RESTARTS))
