"""Text to speech (TTS): /audio/speech, /audio/voices, and the schema of a chat's `audio`."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal, Self

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from despina_frontend.api.openapi import describe
from despina_frontend.api.sampling import merge_alias
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Schema, read_request
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import TYPED_EVENTS, Delivery, FileDelivery
from despina_frontend.triton.gateway import Gateway, gateway_of
from despina_wire.events import Described, Done, Event
from despina_wire.requests import DescribeRequest
from despina_wire.tts import (
    MAX_INPUT_CHARACTERS,
    AudioChunk,
    AudioFormat,
    SpeechParams,
    SpeechRequest,
    VoiceList,
    VoicesRequest,
)

router = APIRouter()


def _voice_name(given: object) -> object:
    """OpenAI's custom voices come as `{"id": ...}`."""
    return given.get("id") if isinstance(given, dict) else given


_Voice = Annotated[str, Field(max_length=256), BeforeValidator(_voice_name)]
_Format = Annotated[Literal[AudioFormat, "pcm16"] | None, EmptyIsAbsent]
_Input = Annotated[str, Field(max_length=MAX_INPUT_CHARACTERS)]


class _VoiceFields(Schema):
    voice: _Voice = ""
    """One of /audio/voices. OpenAI's names map onto the model's voices."""
    speaker: _Voice = ""
    """vLLM-Omni's name for `voice`."""
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    instructions: str = ""
    """A hint, which is never read aloud. A Piper voice has one manner, so it changes nothing."""

    @model_validator(mode="after")
    def _merge_speaker(self) -> Self:
        merge_alias(self, "speaker", "voice", self.speaker, "")
        return self

    def _params(self, audio_format: Literal[AudioFormat, "pcm16"]) -> SpeechParams:
        return SpeechParams(
            voice=self.voice, format="pcm" if audio_format == "pcm16" else audio_format, speed=self.speed
        )


class AudioParams(_VoiceFields):
    """How a chat's reply is spoken."""

    table = "chat_audio"

    format: _Format = None
    """By default, wav."""

    def to_wire(self) -> SpeechParams:
        return self._params(self.format or "wav")


class CreateSpeechRequest(_VoiceFields):
    model_config = ConfigDict(json_schema_extra={"required": ["input"]})
    table = "speech"

    model: str = ""
    input: _Input = ""
    prompt: _Input = ""
    """llama.cpp's name for `input`."""
    response_format: _Format = None
    """By default, mp3."""
    stream: bool = True
    """The reply always streams, sentence by sentence. `stream_format` chooses its form."""
    stream_format: Annotated[Literal["audio", "sse"], EmptyIsAbsent] = "audio"
    return_stage_metrics: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        merge_alias(self, "prompt", "input", self.prompt, "")
        if self.return_stage_metrics and self.stream_format != "sse":
            problem = """needs 'stream_format': "sse", since an audio file has no place for them"""
            raise FieldError(problem, "return_stage_metrics")
        return self

    def to_wire(self) -> SpeechRequest:
        request = SpeechRequest(input=self.input, speech=self._params(self.response_format or "mp3"))
        request.check()
        return request


_MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}


@router.post(
    "/audio/speech",
    summary="Speak a text",
    response_class=Response,
    openapi_extra=describe(
        json=CreateSpeechRequest, example={"input": "Hello there."}, events=True, files=_MEDIA_TYPES.values()
    ),
)
async def create_speech(request: Request) -> Response:
    body = await read_request(request, CreateSpeechRequest)
    speech = body.to_wire()
    events = _call(gateway_of(request), body.model, speech)
    if body.stream_format == "sse":
        return Delivery(_typed_events(events, body.return_stage_metrics), stream=True, framing=TYPED_EVENTS)
    return FileDelivery(_audio_bytes(events), _MEDIA_TYPES[speech.speech.format])


class Voices(TypedDict):
    """Each has an `id` and a `name`."""

    voices: list[dict[str, str]]


@router.get("/audio/voices", summary="List a speech model's voices", openapi_extra=describe(returns=Voices))
async def list_voices(request: Request, model: str = "") -> Response:
    gateway = gateway_of(request)
    found, names = await gateway.find_voices(model), []
    with gateway.call(found, DescribeRequest() if "voice" in found.jobs else VoicesRequest()) as call:
        async for event in call:
            if isinstance(event, VoiceList | Described):
                names = event.names if isinstance(event, VoiceList) else event.voices
    return JSONResponse(Voices(voices=[{"id": name, "name": name} for name in names]))


async def _call(gateway: Gateway, model: str, request: SpeechRequest) -> AsyncGenerator[Event, None]:
    with gateway.call(await gateway.find(model, "speech"), request, stream=True) as call:
        async for event in call:
            yield event


async def _audio_bytes(events: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for event in events:
            if isinstance(event, AudioChunk) and event.data:
                yield event.data


async def _typed_events(events: AsyncGenerator[Event, None], with_stages: bool) -> AsyncGenerator[Body, None]:
    async with aclosing(events):
        async for event in events:
            match event:
                case AudioChunk(data=data) if data:
                    yield {"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()}
                case Done(usage, stages) if usage:
                    counts = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
                    metrics = {"metrics": {"stage_metrics": msgspec.to_builtins(stages)}} if with_stages else {}
                    totals = counts | {"total_tokens": sum(counts.values())}
                    yield {"type": "speech.audio.done", "usage": totals, **metrics}
