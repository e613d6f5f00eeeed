"""Start, draft and cancel a session's responses."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from despina_frontend.api.realtime.conversation import Item, messages_of
from despina_frontend.api.realtime.models import ask
from despina_frontend.api.realtime.response import Response, chat_request
from despina_frontend.api.realtime.schema import ResponseSettings, RetentionRatio
from despina_frontend.api.realtime.state import SessionState
from despina_frontend.api.usage import usage_fields
from despina_frontend.http.body import Body
from despina_frontend.middleware.auth import current_owner
from despina_frontend.triton.calls import Call
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, busy, logged_failure
from despina_wire.events import Done, Failed, StageReport
from despina_wire.requests import ChatRequest, Message

MAX_RESPONSES = 8
"""At once. Only one of them can write to the conversation."""

_FULL_SHARE = 0.75
"""Of the context. The rest is room for the next turn."""
_AUTO_RETENTION = 0.5


@dataclass(frozen=True)
class EndedTurn:
    item: Item
    speech_ended_at: float
    """On the monotonic clock."""
    silence_ms: int


class Responder:
    def __init__(self, state: SessionState) -> None:
        self._latest: Response | None = None
        self._playing: list[Response] = []
        """The conversation's responses that the client may still be playing, in order."""
        self._state = state
        self._open: dict[Response, EndedTurn | None] = {}
        self._due: asyncio.Task[None] | None = None
        """Starts the response to a turn, once that has a transcript."""
        self._unanswered: list[Item] = []
        """The turns that have ended since a response last began."""
        self._interrupted: ResponseSettings | None = None
        """Those of the response that speech has cancelled, until it is known whether that was only noise."""
        self._drafting: asyncio.Task[None] | None = None
        self._draft: tuple[ServedModel, ChatRequest, Call] | None = None
        self._prefill: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._open or self._due)

    @property
    def active(self) -> Response | None:
        return self._latest if self._latest in self._open else None

    @property
    def num_bytes(self) -> int:
        return sum(response.num_bytes for response in self._open)

    def unplayed_ms(self) -> float:
        return max((response.unplayed_ms for response in self._playing), default=0.0)

    def create(
        self, settings: ResponseSettings, items: list[Item] | None, turn: EndedTurn | None = None
    ) -> asyncio.Task[None]:
        """Respond to `items`, or else to the conversation as it is now."""
        state = self._state
        if settings.conversation == "auto" and self.active:
            message = f"The response {self.active.id} is in progress; wait for it, or cancel it."
            raise RequestError(message, code="conversation_already_has_active_response")
        if len(self._open) >= MAX_RESPONSES:
            raise busy(f"A session has at most {MAX_RESPONSES} responses at once")
        response = Response(state.connection, state.conversation, settings, self.unplayed_ms)
        response.num_bytes += sum(item.num_bytes for item in items or ())
        self._open[response] = turn
        if response.is_in_conversation:
            self._forget_turns()
            # A client that has cancelled an answer does not play the rest of it before the next.
            self._playing = [*(each for each in self._playing if each.unplayed_ms and each.done), response]
            self._latest = response
        response.task = state.tasks.start(self._run(response, self._context() if items is None else items))
        return response.task

    def respond_to(self, turn: EndedTurn) -> None:
        self._drop_due()
        items = self._state.conversation.items
        self._unanswered = [item for item in (*self._unanswered, turn.item) if item in items]
        self._due = self._state.tasks.start(self._respond_when_ready(turn))

    def cancel(self, response_id: str | None) -> None:
        response = next((each for each in self._open if each.id == response_id), None) if response_id else self.active
        if response:
            self._end(response, "client_cancelled")
        elif self._due and not response_id:
            self._forget_turns()
            self.discard_draft()
        else:
            raise RequestError("There is no response in progress to cancel.", code="response_cancel_not_active")

    def interrupt(self, is_live: bool) -> None:
        """Keep what the user can have heard, for a client that does not say so itself.

        An answer that was sent whole is only cut if `is_live`: audio has been coming at the pace of a microphone.
        A program that sends recordings plays nothing, and has read all of it.
        """
        active, conversation = self.active, self._state.conversation
        self._drop_due()
        self.discard_draft()
        if active:
            self._end(active, "turn_detected")
            self._interrupted = active.settings if active.settings.input is None else None
        for response in self._playing:
            message = response.message
            if message and message in conversation.items and response.unplayed_ms and (is_live or response is active):
                conversation.truncate(message, response.played_ms)
        self._playing = []

    def prefill(self) -> None:
        """While the user speaks, load the models, and put the conversation so far in the prefix cache."""
        if not self.active and (self._prefill is None or self._prefill.done()):
            self._prefill = self._state.tasks.start(self._run_prefill())

    def draft(self, turn: Item) -> None:
        """Start the answer to a turn that may be over. If the same request is made later, it takes over this call."""
        self.discard_draft()
        if not self.active:
            self._drafting = self._state.tasks.start(self._run_draft([*self._context(), turn]))

    def discard_draft(self) -> None:
        if self._drafting:
            self._drafting.cancel()
        if self._draft:
            self._draft[2].close()
        self._drafting = self._draft = None

    def _context(self) -> list[Item]:
        return [item for item in self._state.conversation.items if item.is_in_context]

    def _drop_due(self) -> None:
        if self._due and self._due is not asyncio.current_task():
            self._due.cancel()
        self._due = None

    def _forget_turns(self) -> None:
        self._drop_due()
        self._unanswered, self._interrupted = [], None

    async def _respond_when_ready(self, turn: EndedTurn) -> None:
        """A cough has no transcript, and gets no answer. An answer that it stopped unheard is made again."""
        state, again = self._state, None
        has_content = bool(await messages_of(self._unanswered, state.models.hears_natively))
        if self._interrupted and not has_content:
            messages = await messages_of(self._context(), state.models.hears_natively)
            again = None if messages and messages[-1].role == "assistant" else self._interrupted
        while has_content and self.active and self.active.task:
            await asyncio.wait([self.active.task])
        self._forget_turns()
        try:
            if has_content or again:
                self.create(again or ResponseSettings.of(state.settings, {}), None, turn)
            elif failure := _failure_of(turn.item):
                state.connection.emit_error(failure)
        except RequestError as error:
            state.connection.emit_error(error.event)

    async def _request(self, settings: ResponseSettings, messages: list[Message]) -> tuple[ServedModel, ChatRequest]:
        state = self._state
        request = chat_request(settings, messages, may_truncate=state.settings.truncation != "disabled")
        request.owner, request.cache_salt = current_owner.get(), state.cache_salt
        request.check()
        return await state.gateway.find_chat_model(state.models.chat_name, request), request

    async def _run_prefill(self) -> None:
        state = self._state
        messages = [*await messages_of(self._context(), state.models.hears_natively), Message(role="user", content=".")]
        with suppress(RequestError):  # The response meets the same fault, and reports it.
            model, request = await self._request(ResponseSettings.of(state.settings, {}), messages)
            speech = None if "voice" in model.jobs else request.speech  # A talker has nothing to load.
            await ask(state.gateway, model, replace(request, max_tokens=0, speech=speech), Done)

    async def _run_draft(self, items: list[Item]) -> None:
        state = self._state
        if not await messages_of(items[-1:], state.models.hears_natively):
            return
        messages = await messages_of(items, state.models.hears_natively)
        with suppress(RequestError):
            model, request = await self._request(ResponseSettings.of(state.settings, {}), messages)
            self._draft = model, request, state.gateway.call(model, request, stream=True)

    async def _run(self, response: Response, items: list[Item]) -> None:
        state = self._state
        try:
            messages = await messages_of(items, state.models.hears_natively)
            if items and not state.models.hears_natively and (failure := _failure_of(items[-1])):
                raise RequestError.from_event(failure)
            model, request = await self._request(response.settings, messages)
            if self._draft and (self._draft[0].id, self._draft[1]) == (model.id, request):
                call, self._draft = self._draft[2], None
            else:
                call = state.gateway.call(model, request, stream=True)
            if response.is_in_conversation:
                self.discard_draft()
            with call:
                await response.read(call, is_aligned="voice" not in model.jobs)
        except Exception as error:
            self._end(response, logged_failure(error))
        else:
            self._end(response, None)
            if response.is_in_conversation and response.settings.input is None:
                self._make_room(model, response)

    def _end(self, response: Response, cause: Failed | str | None) -> None:
        turn, state = self._open.pop(response), self._state
        if response.task and isinstance(cause, str):
            response.task.cancel()
        response.end(cause, _metrics(response, turn) if state.settings.return_stage_metrics else {})
        state.conversation.keep_within_limits(state.models.hears_natively)

    def _make_room(self, model: ServedModel, response: Response) -> None:
        truncation, usage = self._state.settings.truncation, response.done and response.done.usage
        if truncation == "disabled" or not (usage and model.description):
            return
        limit, share = _FULL_SHARE * model.description.context_length, _AUTO_RETENTION
        if isinstance(truncation, RetentionRatio):
            share, own = truncation.retention_ratio, truncation.token_limits.post_instructions
            limit = limit if own is None else min(limit, own + len(response.settings.instructions) / 4)
        if (num_tokens := usage.prompt_tokens + usage.completion_tokens) > limit:
            self._state.conversation.keep_newest(share * limit / num_tokens)


def _failure_of(item: Item) -> Failed | None:
    tasks = [each.transcript for each in item.recordings if each.transcript]
    return next((task.result().failure for task in tasks if task.done() and not task.cancelled()), None)


def _metrics(response: Response, turn: EndedTurn | None) -> Body:
    """The stages overlap, so their times add up to more than `first_audio_ms`."""
    done, stages, metrics = response.done or Done(), [], {}
    if turn:
        stages.append(StageReport("turn", turn.silence_ms, turn.silence_ms, "milliseconds", 1, "turns"))
        for recording in turn.item.recordings:
            stages += (
                recording.transcript.result().stages if recording.transcript and recording.transcript.done() else []
            )
        if response.first_audio_at:
            metrics["first_audio_ms"] = (response.first_audio_at - turn.speech_ended_at) * 1000
    timings = {"timings": usage_fields(done, False)["timings"]} if done.usage else {}
    return timings | {"metrics": metrics | {"stage_metrics": msgspec.to_builtins([*stages, *done.stages])}}
