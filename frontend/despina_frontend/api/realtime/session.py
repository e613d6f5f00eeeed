"""One session: it reads the client's events in order, and ends when the client leaves or a limit is reached."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from despina_frontend.api.realtime import schema
from despina_frontend.api.realtime.audio import Decoder, Encoder, as_base64, bytes_per_second
from despina_frontend.api.realtime.connection import SMALL_EVENT_BYTES, new_id
from despina_frontend.api.realtime.conversation import MAX_NEW_BYTES, Item, Recording
from despina_frontend.api.realtime.listener import Listener
from despina_frontend.api.realtime.models import ask, check_settings, find_models
from despina_frontend.api.realtime.responder import Responder
from despina_frontend.api.realtime.state import SessionState
from despina_frontend.api.realtime.turns import MAX_BUFFER_MS
from despina_frontend.api.schema import Schema, parse
from despina_frontend.http.body import Body, parse_body
from despina_frontend.http.byte_budget import resize
from despina_frontend.media import FileLoader, Source, decode_inline
from despina_frontend.middleware import Policy
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, logged_failure, unavailable
from despina_wire.events import Done, Failed
from despina_wire.packing import Blob
from despina_wire.requests import Attachment, ChatRequest, DescribeRequest, Message, TokenizeRequest
from despina_wire.turn import SAMPLE_RATE

IDLE_SECONDS = 600
MAX_INPUT_RECORDINGS = 16
"""In one response's `input`. They are all transcribed at once."""

_NORMAL_CLOSURE, _SERVICE_RESTART = 1000, 1012
_WATCH_SECONDS = 0.25
_EXPIRED = Failed(408, "The session has lasted as long as this server's --request-timeout.", code="session_expired")

_Result = TypeVar("_Result")


class Session:
    def __init__(self, state: SessionState, loader: FileLoader, policy: Policy) -> None:
        self._id = new_id("sess")
        self._state = state
        self._loader = loader
        self._policy = policy
        self._responder = Responder(state)
        self._listener = Listener(state, self._responder)
        self._expires_at = time.time() + policy.request_seconds if policy.request_seconds else None
        self._active_at = time.monotonic()
        self._settings_bytes = state.settings.num_bytes
        self._handlers: dict[str, tuple[type[Schema], Callable[[Any], Awaitable[None]]]] = {
            "session.update": (schema.SessionUpdate, self._update),
            "input_audio_buffer.append": (schema.AudioAppend, self._append),
            "input_audio_buffer.commit": (Schema, self._commit),
            "input_audio_buffer.clear": (Schema, self._clear),
            "conversation.item.create": (schema.ItemCreate, self._create_item),
            "conversation.item.retrieve": (schema.ItemEvent, self._retrieve_item),
            "conversation.item.truncate": (schema.ItemTruncate, self._truncate_item),
            "conversation.item.delete": (schema.ItemEvent, self._delete_item),
            "response.create": (schema.ResponseCreate, self._create_response),
            "response.cancel": (schema.ResponseCancel, self._cancel_response),
        }

    async def run(self) -> int:
        """Returns the code to close the socket with."""
        state = self._state
        state.connection.emit("session.created", session=self._body())
        state.tasks.start(self._load(state.models.vad))
        endings = (self._read(), self._watch(), state.connection.wait_until_gone())
        tasks = [state.tasks.start(ending) for ending in endings]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            reason = ended.pop().result()
        finally:
            self._responder.discard_draft()
            await state.tasks.close()
        if reason:
            state.connection.emit_error(reason)
        return _SERVICE_RESTART if reason and reason.status == 503 else _NORMAL_CLOSURE

    async def _watch(self) -> Failed | None:
        """Returns why the session must end. A drain lets it finish the turn that it is in."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._expires_at and time.time() >= self._expires_at:
                return _EXPIRED
            if time.monotonic() - self._active_at >= IDLE_SECONDS:
                return Failed(408, f"The client has sent nothing for {IDLE_SECONDS} seconds.", code="session_idle")
            if self._policy.is_draining and not (self._responder.is_busy or self._listener.is_busy):
                return unavailable("The server is shutting down; open a new session.").event

    async def _read(self) -> None:
        connection = self._state.connection
        while True:
            message = await connection.receive()
            self._active_at, event_id = time.monotonic(), None
            try:
                body = await _off_loop(len(message), parse_body, message)
                event = parse(schema.ClientEvent, body)
                event_id = event.event_id
                if event.type not in self._handlers:
                    known = ", ".join(self._handlers)
                    raise RequestError(f"'type' must be one of {known}.", "type", code="invalid_value")
                kind, handle = self._handlers[event.type]
                if kind is not schema.AudioAppend:
                    await self._listener.detect()
                if event.type.endswith((".append", ".create", ".update")):
                    resize(self._num_bytes() + len(message))
                else:
                    with suppress(RequestError):  # A full budget must not refuse what would free some of it.
                        resize(self._num_bytes())
                await handle(await _off_loop(len(message), parse, kind, body))
            except Exception as error:
                connection.emit_error(logged_failure(error), event_id)
            # Audio that has queued up goes to the VAD in one call, so a session that falls behind catches up.
            if not connection.has_unread or self._listener.is_far_behind:
                await self._listener.detect()

    def _num_bytes(self) -> int:
        held = self._state.conversation.num_bytes + len(self._listener.buffer)
        return held + self._settings_bytes + self._responder.num_bytes

    def _body(self) -> Body:
        expiry = {"expires_at": int(self._expires_at)} if self._expires_at else {}
        return {"id": self._id, **self._state.settings.body(self._state.models.chat_id), **expiry}

    async def _update(self, event: schema.SessionUpdate) -> None:
        state = self._state
        settings = state.settings.updated(event.session)
        if settings.type == "transcription" and not settings.audio.input.transcription:
            settings = settings.updated({"audio": {"input": {"transcription": {}}}})
        models = await find_models(state.gateway, settings)
        check_settings(settings, models)
        state.settings, state.models, self._settings_bytes = settings, models, settings.num_bytes
        if not settings.audio.input.turn_detection:
            self._listener.forget_turn()
        state.connection.emit("session.updated", session=self._body())

    async def _append(self, event: schema.AudioAppend) -> None:
        if self._listener.buffer.end_ms == 0 and not self._state.models.hears_natively:
            self._state.tasks.start(self._load(self._state.models.asr))
        self._listener.append(await _off_loop(len(event.audio), _decode_audio, event.audio, "audio"))

    async def _load(self, model: ServedModel | None) -> None:
        """Ahead of its first use, which reports any fault."""
        if model and model.state != "loaded":
            with suppress(RequestError):
                await ask(self._state.gateway, model, DescribeRequest(), Done)

    async def _commit(self, _: Schema) -> None:
        await self._listener.commit()

    async def _clear(self, _: Schema) -> None:
        self._listener.clear()

    async def _create_item(self, event: schema.ItemCreate) -> None:
        state, conversation = self._state, self._state.conversation
        if isinstance(event.item, schema.FunctionOutputItem) and not any(
            item.body["type"] == "function_call" and item.body["call_id"] == event.item.call_id
            for item in conversation.items
        ):
            raise RequestError("'item.call_id' names no function call of this conversation.", "item.call_id")
        item = await self._new_item(event.item, "item")
        conversation.add(item, event.previous_item_id)
        conversation.announce(item, "added")
        conversation.announce(item, "done")
        self._listener.transcribe(item)
        await self._listener.report(item)
        conversation.keep_within_limits(state.models.hears_natively)

    async def _new_item(self, given: schema.NewItem, param: str, room: int = MAX_NEW_BYTES) -> Item:
        body = given.model_dump(exclude={"content"}) | {"object": "realtime.item", "status": "completed"}
        item = Item(body | {"id": given.id or new_id("item")})
        if isinstance(given, schema.FunctionCallItem):
            item.body["call_id"] = given.call_id or new_id("call")
        elif isinstance(given, schema.MessageItem):
            item.body["content"] = [part.body() for part in given.content]
            for index, part in enumerate(given.content):
                if part.type == "input_image":
                    item.files[index] = await self._load_picture(part, f"{param}.content[{index}]")
                elif part.type == "input_audio" and part.audio is not None:
                    item.files[index] = await self._load_recording(part.audio, f"{param}.content[{index}].audio")
                if item.num_bytes > room:
                    message = f"With '{param}', the event's files are larger than {MAX_NEW_BYTES >> 20} MiB."
                    raise RequestError(message, param, status=413)
        return item

    async def _load_picture(self, part: schema.ContentPart, param: str) -> Attachment:
        """The model checks it now, since one bad picture would fail every later response."""
        state = self._state
        picture = Attachment(kind="image", file=Source(part.image_url or ""), detail=part.detail, param=param)
        chat = ChatRequest(messages=[Message(role="user", content="", attachments=[picture])])
        model = await state.gateway.find_chat_model(state.models.chat_name, chat)
        await self._loader.load_files([picture])
        picture.file = Blob(picture.file.data)
        await ask(state.gateway, model, TokenizeRequest(prompt=chat), Done)
        return picture

    async def _load_recording(self, audio: str, param: str) -> Recording:
        audio_format = self._state.settings.audio.input.format
        self._state.models.require_hearing(param)
        data = await _off_loop(len(audio), _decode_audio, audio, param)
        if not 10 <= 1000 * len(data) / bytes_per_second(audio_format) <= MAX_BUFFER_MS:
            raise RequestError(f"'{param}' must hold from 10 ms to {MAX_BUFFER_MS // 60_000} minutes.", param)
        return Recording(await _off_loop(len(data), Decoder(audio_format).decode, data))

    async def _retrieve_item(self, event: schema.ItemEvent) -> None:
        state = self._state
        item = state.conversation.find(event.item_id, "item_id")
        body = item.body | ({"content": [dict(part) for part in item.body["content"]]} if item.files else {})
        for index, file in item.files.items():
            if isinstance(file, Attachment):
                body["content"][index]["image_url"] = (
                    f"data:application/octet-stream;base64,{as_base64(file.file.data)}"
                )
            elif file.pcm:
                audio = Encoder(state.settings.audio.input.format, SAMPLE_RATE).encode(file.pcm)
                body["content"][index]["audio"] = as_base64(audio)
        state.connection.emit("conversation.item.retrieved", item=body)

    async def _truncate_item(self, event: schema.ItemTruncate) -> None:
        conversation, active = self._state.conversation, self._responder.active
        item = conversation.find(event.item_id, "item_id")
        if item.speech is None:
            raise RequestError("'item_id' must name an answer that this session has spoken.", "item_id")
        if active and active.message is item:
            self._responder.cancel(active.id)
        conversation.truncate(item, event.audio_end_ms)

    async def _delete_item(self, event: schema.ItemEvent) -> None:
        self._state.conversation.delete(self._state.conversation.find(event.item_id, "item_id"))

    async def _create_response(self, event: schema.ResponseCreate) -> None:
        state = self._state
        if state.models.chat is None:
            raise RequestError("A transcription session makes no responses.", "type")
        read = partial(schema.ResponseSettings.of, state.settings, event.response)
        settings, items = await asyncio.to_thread(read) if event.response.get("input") else read(), None
        if settings.is_spoken:
            state.models.require_speech("response.output_modalities")
        if settings.input is not None:
            items, settings.input = await self._input_items(settings.input), []  # The items have its files now.
        task = self._responder.create(settings, items)
        for item in items or ():
            if item.recordings and item not in state.conversation.items and not state.models.hears_natively:
                self._transcribe_for(task, item)

    def _transcribe_for(self, response: asyncio.Task[None], item: Item) -> None:
        """Nothing else reads these transcripts, so they end with the response."""
        self._listener.transcribe(item, is_reported=False)
        for recording in item.recordings:
            if recording.transcript:
                response.add_done_callback(partial(_cancel, recording.transcript))

    async def _input_items(self, listed: list[schema.NewItem | schema.ItemReference]) -> list[Item]:
        parts = (part for given in listed if isinstance(given, schema.MessageItem) for part in given.content)
        if sum(part.type == "input_audio" and part.audio is not None for part in parts) > MAX_INPUT_RECORDINGS:
            raise RequestError(f"'response.input' holds more than {MAX_INPUT_RECORDINGS} recordings.", "response.input")
        items, room = [], MAX_NEW_BYTES
        for index, given in enumerate(listed):
            if isinstance(given, schema.ItemReference):
                items.append(self._state.conversation.find(given.id, f"response.input[{index}].id"))
            else:
                items.append(await self._new_item(given, f"response.input[{index}]", room))
            if (room := room - items[-1].num_bytes) < 0:
                raise RequestError(f"'response.input' is larger than {MAX_NEW_BYTES >> 20} MiB.", "response.input")
        return items

    async def _cancel_response(self, event: schema.ResponseCancel) -> None:
        self._responder.cancel(event.response_id)


def _cancel(task: asyncio.Task[Any], _: object) -> None:
    task.cancel()


def _decode_audio(text: str, param: str) -> bytes:
    try:
        return decode_inline(text, param)
    except RequestError:
        raise RequestError(f"'{param}' is not valid base64.", param) from None


async def _off_loop(num_bytes: int, work: Callable[..., _Result], *arguments: object) -> _Result:
    """Work on a large event must not hold up the other sessions' audio."""
    return await asyncio.to_thread(work, *arguments) if num_bytes > SMALL_EVENT_BYTES else work(*arguments)
