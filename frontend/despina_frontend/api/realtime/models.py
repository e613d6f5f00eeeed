"""The models behind a session."""

import re
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from despina_frontend.api.realtime.schema import ServerVad, SessionSettings, Transcription
from despina_frontend.http.body import Body
from despina_frontend.triton.gateway import Gateway
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.events import Event

_OPENAI_NAME = re.compile(r"gpt-.*(realtime|audio|transcribe)")

_Event = TypeVar("_Event", bound=Event)


@dataclass(frozen=True)
class Models:
    """A job that no served model does is None."""

    chat_name: str
    """What the gateway is asked for, which may choose a vision model for it."""
    chat: ServedModel | None
    asr: ServedModel | None
    vad: ServedModel | None
    can_speak: bool

    @property
    def hears_natively(self) -> bool:
        return self.chat is not None and "audio" in self.chat.jobs

    @property
    def can_hear(self) -> bool:
        return self.asr is not None

    @property
    def chat_id(self) -> str:
        return self.chat.name if self.chat else ""

    def require_speech(self, param: str) -> None:
        if not self.can_speak:
            raise RequestError(f"'{param}' holds audio, and no model for speech is served; ask for text.", param)

    def require_hearing(self, param: str) -> None:
        if not self.can_hear:
            raise RequestError(f"'{param}' needs a model for transcription, and none is served.", param)


async def find_models(gateway: Gateway, settings: SessionSettings) -> Models:
    chat_name, chat = "", None
    if settings.type == "realtime":
        chat_name = await _served_name(gateway, settings.model, "chat")
        chat = await gateway.find(chat_name, "chat")
    asr_name = await _served_name(
        gateway, (settings.audio.input.transcription or Transcription()).model, "transcription"
    )
    if asr_name or not chat:
        asr: ServedModel | None = await gateway.find_transcriber(asr_name)
    else:
        asr = await _first(gateway, "transcription") or await _first(gateway, "audio")
    can_speak = chat is not None and bool("voice" in chat.jobs or await _first(gateway, "speech"))
    return Models(chat_name, chat, asr, await _first(gateway, "turn_detection"), can_speak)


async def first_settings(gateway: Gateway, changes: Body) -> tuple[SessionSettings, Models]:
    """Those of a new session. What `changes` leaves open is on if the server has a model for it."""
    asked = SessionSettings().updated(changes)
    models = await find_models(gateway, asked)
    audio_input = {
        "turn_detection": ServerVad().model_dump() if models.vad and models.can_hear else None,
        "transcription": None if models.chat or not models.asr else {"model": models.asr.id},
    }
    defaults = {
        "output_modalities": ["audio" if models.can_speak else "text"],
        "audio": {"input": audio_input},
    }
    settings = SessionSettings().updated(defaults).updated(changes)
    check_settings(settings, models)
    return settings, models


def check_settings(settings: SessionSettings, models: Models) -> None:
    if models.chat and settings.is_spoken:
        models.require_speech("session.output_modalities")
    if settings.audio.input.turn_detection:
        models.require_hearing("session.audio.input.turn_detection")


async def ask(gateway: Gateway, model: ServedModel, request: msgspec.Struct, answer: type[_Event]) -> _Event:
    """Make a call that is answered with one event."""
    with gateway.call(model, request) as call:
        return [event async for event in call if isinstance(event, answer)][-1]


async def _served_name(gateway: Gateway, name: str, job: str) -> str:
    """Clients send OpenAI's newest names by default, so all of that family stand for the default model."""
    if name not in ("default", "whisper-1") and not _OPENAI_NAME.match(name):
        return name
    models = await gateway.listing()
    if any(model.name == name for model in models):
        return name
    return "" if name == "default" else gateway.aliases.pattern_for(name, job, models)


async def _first(gateway: Gateway, job: str) -> ServedModel | None:
    try:
        return await gateway.find("", job)
    except RequestError as error:
        if error.event.status == 404:
            return None
        raise
