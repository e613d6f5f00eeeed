"""One response, from the call to Triton to its last event."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable

from despina_frontend.body import Body
from despina_frontend.calls import Call
from despina_frontend.renaming import renamed
from despina_frontend.responses.reply import Reply, last_event
from despina_frontend.responses.translation import Translation
from despina_frontend.store.store import Store
from despina_wire.errors import RequestError, failure
from despina_wire.events import Accepted, Failed

_STOPPED = Failed(409, "The response was cancelled or deleted.")

_log = logging.getLogger(__name__)


class Run:
    """A task of its own writes the events, and any number of clients follow them.

    The first event and the last are each stored before they can be read, so a client is told nothing that a crash
    could take back.
    """

    def __init__(self, call: Call, asked: Translation, reply: Reply, store: Store, owner: str) -> None:
        self.id = reply.id
        self.owner = owner
        self.events: list[Body] = []
        self.failure: Failed | None = None
        self.is_stored = False
        self._call = call
        self._asked = asked
        self._reply = reply
        self._store = store
        self._has_ended = False
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._call.close(_STOPPED)

    async def follow(self, start: int = 0) -> AsyncIterator[Body]:
        """Raises the error of a request that was refused, and so has no events."""
        while start < len(self.events) or not self._has_ended:
            if start < len(self.events):
                yield self.events[start]
                start += 1
            else:
                await self._changed.wait()
        if self.failure and not self.events:
            raise RequestError.from_event(self.failure)

    async def _run(self) -> None:
        try:
            response = await self._generate()
            if self.events:
                self._emit([last_event(await self._keep(response), len(self.events))])
        finally:
            self._has_ended = True
            self._emit([])

    async def _generate(self) -> Body:
        try:
            async for event in self._call:
                if isinstance(event, Accepted):
                    await self._begin()
                self._emit(self._reply.add(event))
            return self._reply.finished()
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("A response failed")
            self._emit(self._reply.break_off())
            return self._fail(failure(error))
        finally:
            self._call.close()

    async def _begin(self) -> None:
        response = self._reply.response("in_progress")
        if self._asked.options.store:
            await self._store.ask(lambda database: database.begin(self.owner, response, self._asked.inputs))
            self.is_stored = True
        self._emit({"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress"))

    async def _keep(self, response: Body) -> Body:
        """The response as the client is to see it, once the store has had its say."""
        if not self.is_stored:
            return response
        events = [*self.events, last_event(response, len(self.events))] if self._asked.options.background else []
        try:
            is_kept = await self._store.ask(lambda database: database.finish(response, events))
            stored = response if is_kept else await self._store.ask(lambda db: db.response(self.owner, self.id))
        except RequestError as error:
            return self._fail(error.event)
        return stored or self._fail(_STOPPED)

    def _fail(self, cause: Failed) -> Body:
        self.failure = renamed(cause, self._asked.origins)
        return self._reply.response("cancelled") if cause == _STOPPED else self._reply.failed(self.failure)

    def _emit(self, events: Iterable[Body]) -> None:
        for event in events:
            self.events.append(event | {"sequence_number": len(self.events)})
        self._changed.set()
        self._changed.clear()
