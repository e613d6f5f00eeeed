"""Run responses, in the foreground or the background, and read, cancel and delete those that any frontend stored."""

import asyncio
import logging
import math
import random
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING

from despina_frontend.api.responses.history import history_gone, restore_request
from despina_frontend.api.responses.items import attach_fetched_images
from despina_frontend.api.responses.stream import ResponseBuilder, last_event
from despina_frontend.api.responses.translation import Translation
from despina_frontend.http.body import Body
from despina_frontend.http.byte_budget import hold_until_done
from despina_frontend.media import FileLoader
from despina_frontend.middleware.auth import current_owner
from despina_frontend.middleware.limits import deadline
from despina_frontend.store.records import CUT_OFF, Turn
from despina_frontend.store.store import BUSY_SECONDS, Store, unavailable
from despina_frontend.triton.calls import Call
from despina_frontend.triton.gateway import Gateway, model_not_found
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, failure, logged_failure
from despina_wire.events import Accepted, Failed, Scored

if TYPE_CHECKING:
    from despina_frontend.store.database import Database

_POLL_SECONDS = 0.5
"""How soon a change that another frontend made is noticed."""
_RETRY_SECONDS = 1.0
_AFTER_ANY_EVENT = 2**31 - 1
"""The number of a last event whose stream was lost with the frontend that wrote it."""
_EVENTS_PER_START = 1 << 24
"""The events after a restart are numbered from the next multiple, so they follow any that a client has seen."""
_RESUME_SECONDS = 86400
"""For so long after it was made, a response that was cut off waits for its model."""
_MAX_RESUMED_AT_ONCE = 16
_STOPPED = Failed(409, "The response was cancelled or deleted.")

_log = logging.getLogger(__name__)


class ResponseRun:
    """One response in progress. A task of its own writes the events, and any number of clients follow them.

    The first event and the last are each stored before they can be read, so a client is told nothing that a crash
    could take back. A background response that loses its model is left in the store as running, for any frontend to
    start again.
    """

    def __init__(
        self,
        call: Call,
        translation: Translation,
        builder: ResponseBuilder,
        store: Store,
        turn: Turn,
        num_restarts: int = 0,
    ) -> None:
        """`num_restarts` includes this start. With any, the response is stored already."""
        self.id = builder.id
        self.events: list[Body] = []
        self.failure: Failed | None = None
        self.is_stored = bool(num_restarts)
        self._first_number = num_restarts * _EVENTS_PER_START
        self._is_suspended = False
        self._call = call
        self._translation = translation
        self._builder = builder
        self._store = store
        self._turn = turn
        self._has_ended = False
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._call.close(_STOPPED)

    async def follow(self, start: int = 0) -> AsyncIterator[Body]:
        """Raises the error of a request that was refused, and so has no events, or of one that will start again."""
        start = max(0, start - self._first_number)
        while start < len(self.events) or not self._has_ended:
            if start < len(self.events):
                yield self.events[start]
                start += 1
            else:
                await self._changed.wait()
        if self.failure and (self._is_suspended or not self.events):
            raise RequestError.from_event(self.failure)

    async def _run(self) -> None:
        unwritten = None
        try:
            response = await self._generate()
            if self.failure and await self._can_restart(self.failure):
                message = f"{self.failure.message} The response will start again; retrieve it, or stream it again."
                self.failure, self._is_suspended = Failed(self.failure.status, message, code=self.failure.code), True
                await self._store.release(self.id)
                return
            if self.is_stored:
                try:
                    response = await self._store_result(response, retries_forever=self._translation.background)
                except RequestError as error:
                    response = unwritten = self._fail(error.event)
            if self.events:
                self._emit([last_event(response, self._next_number)])
        finally:
            self._has_ended = True
            self._emit([])
        if unwritten:
            await self._store_result(unwritten, retries_forever=True)

    @property
    def _next_number(self) -> int:
        return self._first_number + len(self.events)

    async def _can_restart(self, cause: Failed) -> bool:
        if not (self.is_stored and self._translation.background and _is_passing(cause, self._builder.response(""))):
            return False
        with suppress(RequestError):
            return await self._store.read(lambda database: database.resumable.has(self.id))
        return True

    async def _generate(self) -> Body:
        try:
            async for event in self._call:
                if isinstance(event, Accepted):
                    await self._begin()
                events = self._builder.add(event)
                self._emit(await asyncio.to_thread(list, events) if isinstance(event, Scored) else events)
            return self._builder.finished()
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("A response failed")
            self._emit(self._builder.abort())
            return self._fail(failure(error))
        finally:
            self._call.close()

    async def _begin(self) -> None:
        response = self._builder.response("in_progress")
        if self.is_stored:
            await self._store.write(lambda database: database.resumable.count_restart(self.id))
        elif self._translation.store:
            if not await self._store.write(lambda database: database.begin(response, self._turn)):
                raise history_gone(self._turn)
            self.is_stored = True
        self._emit({"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress"))

    async def _store_result(self, response: Body, *, retries_forever: bool) -> Body:
        """Store the ended response. Returns what the client is to see, which differs if another ended it first.

        A store that is only locked is always waited for. Until it is written, the response counts as running.
        """
        owner = self._turn.owner
        has_stream = self._translation.background and self.events
        events = [*self.events, last_event(response, self._next_number)] if has_stream else []

        def finish(database: "Database") -> Body | None:
            kept = response if database.end(owner, response, events) else database.response(owner, self.id)
            database.release(self.id)
            return kept

        while True:
            try:
                return await self._store.write(finish, math.inf) or self._fail(_STOPPED)
            except RequestError:
                if not retries_forever:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _fail(self, cause: Failed) -> Body:
        self.failure = cause
        return self._builder.response("cancelled") if cause == _STOPPED else self._builder.failed(cause)

    def _emit(self, events: Iterable[Body]) -> None:
        for event in events:
            self.events.append(event | {"sequence_number": self._next_number})
        self._changed.set()
        self._changed.clear()


class ResponseService:
    def __init__(self, gateway: Gateway, store: Store, loader: FileLoader) -> None:
        self.store = store
        self._gateway = gateway
        self._loader = loader
        self._runs: dict[str, ResponseRun] = {}
        self._watching: asyncio.Task[None] | None = None
        self._resuming: asyncio.Task[None] | None = None

    @property
    def open_runs(self) -> int:
        """Including those that have ended, and are waiting for the store."""
        return len(self._runs)

    def start_resuming(self, request_seconds: int) -> None:
        """Take up the background responses that no frontend runs. Each has `request_seconds` anew, unless that is 0."""
        self._resuming = asyncio.create_task(self.store.poll(lambda: self._resume_some(request_seconds)))

    def stop_resuming(self) -> None:
        if self._resuming:
            self._resuming.cancel()

    async def create(self, translation: Translation, turn: Turn) -> AsyncGenerator[Body, None]:
        """A stream's events, or the one response that they fold into."""
        run = await self._start(translation, turn)
        is_background, is_stream = translation.background, translation.options.stream
        try:
            async for event in run.follow():
                if is_stream:
                    yield event
                elif is_background:
                    break
            if run.failure and not (is_stream or is_background):
                raise RequestError.from_event(run.failure)
            if not is_stream:
                yield event["response"]
        finally:
            if not (is_background and run.events):
                run.stop()

    async def prepare(self, translation: Translation) -> ServedModel:
        """Choose the request's model, and load its images."""
        model = await self._gateway.find_chat_model(translation.options.model, translation.chat)
        await self._loader.load(translation.chat)
        return model

    async def get(self, owner: str, response_id: str) -> Body:
        response = await self.store.read(lambda database: database.response(owner, response_id))
        if response is None:
            raise _not_found()
        if response["error"] == CUT_OFF:
            await self._gateway.cancel_orphan(response["model"], "chat", response_id)
        return response

    async def replay(self, owner: str, response_id: str, start: int) -> AsyncGenerator[Body, None]:
        """Stream a background response again: live if this frontend runs it, and otherwise once it has ended."""
        response = _require_background(await self.get(owner, response_id), "streamed again", "stream")
        yield {}
        while response["status"] == "in_progress":
            if (run := self._runs.get(response_id)) and run.events:
                async for event in run.follow(start):
                    yield event
                return
            await asyncio.sleep(_POLL_SECONDS)
            response = await self.get(owner, response_id)
        events = await self.store.read(lambda database: database.events(owner, response))
        for event in events or _minimal_stream(response):
            if event["sequence_number"] >= start:
                yield event

    async def cancel(self, owner: str, response_id: str) -> Body:
        response = _require_background(await self.get(owner, response_id), "cancelled", None)
        if run := self._runs.get(response_id):
            run.stop()
            if not (await asyncio.wait([run.task], timeout=BUSY_SECONDS))[0]:
                raise unavailable()
        await self.store.write(lambda database: database.end(owner, response | {"status": "cancelled"}, []))
        return await self.get(owner, response_id)

    async def delete(self, owner: str, response_id: str) -> None:
        if not await self.store.write(lambda database: database.delete(owner, response_id)):
            raise _not_found()
        if run := self._runs.get(response_id):
            run.stop()
        await self.store.erase()

    async def close(self) -> None:
        """Once the gateway has ended their calls, the runs have only to store how they ended."""
        if self._watching:
            self._watching.cancel()
        if self._runs:
            await asyncio.wait([run.task for run in self._runs.values()], timeout=3)
        for run in self._runs.values():
            run.task.cancel()

    async def _start(self, translation: Translation, turn: Turn) -> ResponseRun:
        if translation.background and not translation.store:
            raise RequestError("'background' needs 'store', or the response could never be read.", "background")
        model = await self.prepare(translation)
        attach_fetched_images(turn.inputs, translation.chat)
        builder = ResponseBuilder(translation, model.name)
        call = self._gateway.call(
            model, translation.chat, call_id=builder.id, stream=translation.options.stream or translation.background
        )
        run = ResponseRun(call, translation, builder, self.store, turn)
        hold_until_done(run.task)
        self._add(run)
        return run

    async def _resume_some(self, request_seconds: int) -> None:
        ids = await self.store.read(lambda database: database.resumable.ids())
        random.shuffle(ids)  # Or some that wait for their model would always take the turns.
        num_resumed = 0
        for response_id in (each for each in ids if each not in self._runs):
            # A task of its own, for a context of its own.
            await asyncio.create_task(self._resume(response_id, request_seconds))
            num_resumed += response_id in self._runs
            if num_resumed == _MAX_RESUMED_AT_ONCE:
                return

    async def _resume(self, response_id: str, request_seconds: int) -> None:
        if not (taken := await self.store.write(lambda database: database.resumable.take(response_id))):
            return
        owner, saved, num_restarts = taken
        current_owner.set(owner)
        deadline.set(asyncio.get_running_loop().time() + request_seconds if request_seconds else None)
        try:
            response = await self.store.read(lambda database: database.response(owner, response_id))
            if response:
                await self._restart(owner, response, saved, num_restarts + 1)
        finally:
            if response_id not in self._runs:
                await self.store.release(response_id)

    async def _restart(self, owner: str, response: Body, saved: bytes, num_restarts: int) -> None:
        try:
            translation = await restore_request(self.store, owner, response["id"], saved)
            model = await self.prepare(translation)
            if model.name != response["model"]:
                raise model_not_found(response["model"], [model])
            await self._gateway.cancel_orphan(model.id, "chat", response["id"])
            # The stages remember the ids that were cancelled.
            call = self._gateway.call(model, translation.chat, call_id=uuid.uuid4().hex, stream=True)
        except Exception as error:
            if not _is_passing(cause := logged_failure(error), response):
                failed = response | {"status": "failed", "error": {"code": "server_error", "message": cause.message}}
                await self.store.write(lambda database: database.end(owner, failed, []))
            return
        builder = ResponseBuilder(translation, model.id)
        builder.resume(response)
        self._add(ResponseRun(call, translation, builder, self.store, Turn(owner, None, [], {}), num_restarts))

    def _add(self, run: ResponseRun) -> None:
        self._runs[run.id] = run
        run.task.add_done_callback(lambda _: self._runs.pop(run.id))
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch(), context=Context())  # It serves no one request.

    async def _watch(self) -> None:
        while self._runs:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(RequestError):  # The store may be back before they end.
                await self._stop_those_ended_elsewhere()

    async def _stop_those_ended_elsewhere(self) -> None:
        stored = {run.id: run for run in self._runs.values() if run.is_stored}
        if stored:
            for response_id in stored.keys() - await self.store.read(lambda db: db.still_running(list(stored))):
                stored[response_id].stop()


def _is_passing(cause: Failed, response: Body) -> bool:
    """Whether another try may get over it. Another server on this store may have a model that this one lacks."""
    may_pass = cause.status in (429, 503) or cause.code == "model_not_found"
    return may_pass and time.time() < response["created_at"] + _RESUME_SECONDS


def _minimal_stream(response: Body) -> list[Body]:
    """For a response whose own events were never stored."""
    running = response | {"status": "in_progress", "error": None}
    created = {"type": "response.created", "sequence_number": 0, "response": running}
    return [created, last_event(response, _AFTER_ANY_EVENT)]


def _require_background(response: Body, verb: str, param: str | None) -> Body:
    if not response["background"]:
        raise RequestError(f"Only a response that was made with 'background' can be {verb}.", param)
    return response


def _not_found() -> RequestError:
    return RequestError("No stored response has this id.", "response_id", status=404, code="response_not_found")
