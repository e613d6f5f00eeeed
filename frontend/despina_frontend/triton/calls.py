"""One call to an ensemble: its stream of events, its retries on other replicas, and its cancellation."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Self

import msgspec

from despina_frontend.metrics import RETRIES, CallMetrics
from despina_frontend.middleware.auth import in_batch
from despina_frontend.middleware.limits import TIMED_OUT, deadline
from despina_frontend.tracing import CallTrace
from despina_frontend.triton.output_log import OutputLog
from despina_frontend.triton.replicas import Replica, Target, leased, removed
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, logged_failure, unavailable
from despina_wire.events import Accepted, Delta, Done, Event, Failed
from despina_wire.logs import log, output_log
from despina_wire.owners import BATCH_PREFIX
from despina_wire.requests import DescribeRequest

MAX_UNREAD_TOKENS = 65_536
"""About 30 MB. Each of a token's `top_logprobs` counts too. Audio, images and prompts have their own bounds."""

_EVENTS_AT_ONCE = 64
"""A reader yields to the event loop after this many."""

MAX_TRIES = 3
"""So that a request that kills its stage cannot take every replica down."""

_CANCEL_SECONDS = 30
_MAX_HELD_EVENTS = 8192
"""A longer reply is passed to its reader, which bounds its size, and is not retried."""
_SLOW_CLIENT = Failed(408, f"The client is more than {MAX_UNREAD_TOKENS} tokens behind the reply.", code="slow_client")

Uploads = Callable[[], AsyncIterator[msgspec.Struct]]
"""Yields requests that must reach the same replica before the call, such as the chunks of a long recording."""


class EventBuffer:
    """The events that have arrived for a reply, and that its client has not read yet."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._num_unread_tokens = 0
        self.has_failed = False

    @property
    def is_full(self) -> bool:
        return self._num_unread_tokens > MAX_UNREAD_TOKENS

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if not self.has_failed:
                self.has_failed = isinstance(event, Failed)
                self._num_unread_tokens += _num_tokens(event)
                self._events.put_nowait(event)

    def drop(self) -> None:
        while not self._events.empty():
            self._events.get_nowait()
        self._num_unread_tokens, self.has_failed = 0, False

    async def __aiter__(self) -> AsyncIterator[Event]:
        """A `Failed` event is raised."""
        while True:
            event = await self._events.get()
            self._num_unread_tokens -= _num_tokens(event)
            if isinstance(event, Failed):
                raise RequestError.from_event(event)
            yield event
            if isinstance(event, Done):
                return
            if self._events.qsize() % _EVENTS_AT_ONCE == _EVENTS_AT_ONCE - 1:
                await asyncio.sleep(0)


def _num_tokens(event: Event) -> int:
    return max(1, sum(1 + len(token.top) for token in event.tokens)) if isinstance(event, Delta) else 0


async def cancel_work(replica: Replica, models: list[ServedModel], call_id: str, is_spoken: bool = False) -> None:
    """Tell the stages directly, since cancelling an ensemble request does not reach a stage that is running."""

    async def cancel(stage: str) -> None:
        with suppress(RequestError, TimeoutError):  # A Triton or a model that is down has no work to cancel.
            await asyncio.wait_for(replica.client.cancel(stage, call_id), _CANCEL_SECONDS)

    retiring = {(model.id, model.ensemble): model for model in replica.catalogue.retiring}
    records = (retiring.get((model.id, model.ensemble)) or replica.record_of(model) for model in models)
    alive = [own for own in records if own and own.state != "restarting"]
    await asyncio.gather(*(cancel(stage) for model in alive for stage in model.stages(is_spoken=is_spoken)))


class Call:
    """Iterate for the events; a `Failed` one is raised. End it with `close`, or use it in a `with` block.

    A task of its own reads Triton's stream to the end, even after the client has left: Triton may leak an ensemble
    request that is cut off while a stage works on it.
    """

    def __init__(
        self,
        call_id: str,
        request: msgspec.Struct,
        targets: list[Target],
        metrics: CallMetrics,
        trace: CallTrace | None,
        *,
        stream: bool,
        uploads: Uploads | None,
    ) -> None:
        self._id = call_id
        self._request = request
        self._is_spoken = isinstance(request, DescribeRequest) or bool(getattr(request, "speech", None))
        """Or else it does not pass a model's talker and vocoder."""
        self._is_streamed = stream
        """If not, events are held back, so that a reply that breaks off can be retried on another replica."""
        self._uploads = uploads
        self._untried = targets[:MAX_TRIES]
        self._metrics = metrics
        self._trace = trace
        self._buffer = EventBuffer()
        self._outputs = OutputLog(_writer(targets)) if output_log.isEnabledFor(logging.INFO) else None
        self._held_back: list[Event] = []
        self._was_accepted = False
        self._running_on: Target | None = None
        """Where there may be work to stop."""
        self._is_reading = False
        self._cancellations: list[asyncio.Task[None]] = []
        self._closed = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._outputs.follow(aiter(self._buffer)) if self._outputs else aiter(self._buffer)

    def close(self, reason: Failed | None = None) -> None:
        """Stop the work, if any is left. A reader that is still there gets `reason`."""
        if reason:
            self._buffer.add([reason])
        elif self._outputs:
            self._outputs.flush()
        self._untried = []
        self._closed.set()

    async def _run(self) -> None:
        reader, due = asyncio.create_task(self._read()), deadline.get()
        timer = None if due is None else asyncio.get_running_loop().call_at(due, self.close, TIMED_OUT)
        await self._closed.wait()
        if timer:
            timer.cancel()
        if not self._is_reading:
            reader.cancel()
        self._cancel_work()
        await asyncio.wait([reader, *self._cancellations])

    async def _read(self) -> None:
        last = Failed(499, "The request was cancelled.", code="cancelled")
        try:
            while self._untried:
                last = await self._try(*(target := self._untried.pop(0)))
                if last.status == 503 and not self._was_accepted and (moved := await self._moved(*target)):
                    self._untried.insert(0, moved)
                    continue
                if not self._can_retry(last):
                    break
                log.warning("Trying another replica: %s", last.message)
                RETRIES.inc()
                self._cancel_work()
        except Exception as error:
            last = logged_failure(error)
        finally:
            self._buffer.add([last])
            if self._trace:
                self._trace.end(last)

    async def _moved(self, replica: Replica, models: list[ServedModel]) -> Target | None:
        """Where a call goes whose model was swapped before it began. Raises if that was removed."""
        if not replica.is_serving or self._buffer.has_failed or self._closed.is_set():
            return None
        with suppress(RequestError):
            await replica.refresh()
        if not replica.is_serving:
            return None
        records = [replica.record_of(model) for model in models]
        if (gone := [model for model, own in zip(models, records, strict=True) if not own]) and not self._untried:
            raise removed(gone[0])
        now = [own for own in records if own]
        is_same = [model.ensemble for model in now] == [model.ensemble for model in models]
        return None if gone or is_same or self._closed.is_set() else (replica, now)

    async def _try(self, replica: Replica, models: list[ServedModel]) -> Failed:
        """Run the call on one replica, and return why it failed. After a `Done`, the result is never read."""
        last = unavailable("Triton ended the reply early.").event
        self._held_back = []
        counted = [BATCH_PREFIX * in_batch.get() + model.ensemble for model in models]
        replica.calls.update(counted)
        try:
            async with leased(replica, models, has_parts=bool(self._uploads)) as ensemble, replica.watching(models):
                if not (self._is_spoken or models[1:]):
                    ensemble = models[0].text_ensemble or ensemble
                if self._uploads:
                    await _send_all(replica, ensemble, self._uploads())
                self._running_on, self._is_reading = (replica, models), True
                async for events in replica.client.infer(ensemble, self._id, self._request):
                    if events and isinstance(end := events[-1], Failed):
                        last, events = end, events[:-1]
                        self._take(events)
                        self._fail(end, has_stopped=not (models[1:] or (self._is_spoken and models[0].voice_stages)))
                    else:
                        self._take(events)
        except RequestError as error:
            last = error.event
        finally:
            self._is_reading = False
            replica.calls.subtract(counted)
        return last

    def _take(self, events: list[Event]) -> None:
        if events and isinstance(events[0], Accepted):
            if not self._was_accepted:
                self._buffer.add(events[:1])
            self._was_accepted, events = True, events[1:]
        if not events:
            return
        if isinstance(events[-1], Done):
            self._running_on, self._untried = None, []
        if self._untried and not self._is_streamed and len(self._held_back) < _MAX_HELD_EVENTS:
            self._held_back += events
        elif self._is_streamed and self._buffer.is_full:
            self._buffer.drop()
            self.close(_SLOW_CLIENT)
        else:
            self._untried = []
            self._buffer.add([*self._held_back, *events])
            self._held_back = []
        self._metrics.observe(events)
        if self._trace:
            self._trace.observe(events)

    def _fail(self, cause: Failed, has_stopped: bool) -> None:
        """A stage that fails leaves other models, or a thinker, at work, and the stream open until they are stopped."""
        if has_stopped:
            self._running_on = None
        if self._can_retry(cause):
            self._cancel_work()
        else:
            self._untried = []
            self._buffer.add([cause])

    def _can_retry(self, cause: Failed) -> bool:
        return bool(self._untried) and cause.status in (429, 503)

    def _cancel_work(self) -> None:
        if self._running_on:
            self._cancellations.append(asyncio.create_task(cancel_work(*self._running_on, self._id, self._is_spoken)))
        self._running_on = None


def _writer(targets: list[Target]) -> str:
    """Of the models that a call passes, the one that writes its text."""
    models = targets[0][1]
    return next((model for model in models if "completion" in model.jobs), models[0]).id


async def _send_all(replica: Replica, ensemble: str, requests: AsyncIterator[msgspec.Struct]) -> None:
    async for request in requests:
        events = [event async for batch in replica.client.infer(ensemble, "", request) for event in batch]
        if events and isinstance(events[-1], Failed):
            raise RequestError.from_event(events[-1])
