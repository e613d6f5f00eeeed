"""The /audio/transcriptions and /audio/translations routes."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict
from starlette.datastructures import UploadFile

from despina_frontend.api.fields import section, unknown_fields
from despina_frontend.api.openapi import describe
from despina_frontend.api.sampling import CacheFields
from despina_frontend.api.schema import parse
from despina_frontend.api.transcriptions.by_chat import transcribe_by_chat
from despina_frontend.api.transcriptions.schema import LIST_FIELDS, TranscriptionForm, TranslationForm
from despina_frontend.api.transcriptions.stream import TEXT_MEDIA_TYPES, Transcript, TranscriptionReply
from despina_frontend.api.usage import usage_fields
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import Delivery, FileDelivery
from despina_frontend.http.forms import is_form, read_form
from despina_frontend.triton.calls import Uploads
from despina_frontend.triton.gateway import Gateway, gateway_of
from despina_wire.asr import (
    MAX_RECORDING_BYTES,
    PIECE_BYTES,
    Transcribed,
    TranscriptionParams,
    TranscriptionRequest,
    UploadRequest,
)
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, Done, Event
from despina_wire.packing import Blob

router = APIRouter()

_describe = partial(describe, returns=TranscriptionReply, events=True, files=TEXT_MEDIA_TYPES.values())


@router.post("/audio/transcriptions", summary="Transcribe a recording", openapi_extra=_describe(form=TranscriptionForm))
async def create_transcription(request: Request) -> Response:
    return _respond(request, await _read(request, TranscriptionForm))


@router.post("/audio/translations", summary="Transcribe into English", openapi_extra=_describe(form=TranslationForm))
async def create_translation(request: Request) -> Response:
    return _respond(request, await _read(request, TranslationForm))


async def _read(request: Request, schema: type[TranscriptionForm]) -> TranscriptionForm:
    """The form's `file` is left open, for the reply to close."""
    if not is_form(request):
        raise RequestError("The body must be multipart/form-data, with the recording in 'file'.", "file")
    hint = "the recording goes in 'file'"
    with closing(await read_form(request, MAX_RECORDING_BYTES, _too_large, hint)) as form:
        files = [part for name, part in form.parts if name == "file"]
        if len(files) != 1 or not isinstance(file := files[0], UploadFile):
            raise RequestError("'file' must be one uploaded file, as in: curl -F file=@speech.mp3", "file")
        if (file.size or 0) > MAX_RECORDING_BYTES:
            raise _too_large()
        unknown_fields.report(schema.table, form.names_beyond(section(schema.table)))
        body = parse(schema, await form.fields(section(schema.table).keys() - {"file"}, LIST_FIELDS) | {"file": file})
        if not file.size:
            raise RequestError("The file in 'file' is empty.", "file")
        form.parts.remove(("file", file))
        return body


def _too_large() -> RequestError:
    return RequestError(f"The file in 'file' is larger than {MAX_RECORDING_BYTES >> 30} GiB.", "file", status=413)


def _respond(request: Request, body: TranscriptionForm) -> Response:
    bodies = _transcribe(gateway_of(request), body, CacheFields().cache_partition(request.headers))
    if body.response_format in TEXT_MEDIA_TYPES and not body.stream:
        return FileDelivery(_texts(bodies), f"{TEXT_MEDIA_TYPES[body.response_format]}; charset=utf-8")
    return Delivery(bodies, body.stream)


async def _texts(bodies: AsyncGenerator[Body, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(bodies):
        async for body in bodies:
            yield body["text"].encode()


async def _transcribe(gateway: Gateway, body: TranscriptionForm, cache_salt: str) -> AsyncGenerator[Body, None]:
    """A stream's events, or the one body that they fold into."""
    transcript = Transcript(body)
    with closing(body.file.file):
        model = await gateway.find_transcriber(body.model)
        request, uploads = await _split_upload(body.file, body.to_wire())
        if "transcription" in model.jobs:
            events = _whisper_events(gateway, model, body, request, uploads)
        else:
            events = transcribe_by_chat(gateway, model, body, request, uploads, cache_salt=cache_salt)
        async with aclosing(events):
            async for event in events:
                deltas = transcript.add(event) if isinstance(event, Transcribed) else []
                if body.stream:
                    for delta in [{}] if isinstance(event, Accepted) else deltas:
                        yield delta
                if isinstance(event, Done):
                    usage, metrics = event.usage, usage_fields(Done(stages=event.stages), body.return_stage_metrics)
    yield transcript.last_body(usage) | metrics


async def _whisper_events(
    gateway: Gateway, model: ServedModel, form: TranscriptionForm, request: TranscriptionRequest, uploads: Uploads
) -> AsyncGenerator[Event, None]:
    with gateway.call(model, request, stream=form.stream, uploads=uploads) as call:
        async for event in call:
            yield event


async def _split_upload(file: UploadFile, params: TranscriptionParams) -> tuple[TranscriptionRequest, Uploads]:
    """The request, which holds the file's last piece, and the uploads of the pieces before it."""
    last = ((file.size or 1) - 1) // PIECE_BYTES * PIECE_BYTES
    upload = uuid.uuid4().hex if last else ""

    async def piece(start: int) -> Blob:
        await file.seek(start)
        return Blob(await file.read(PIECE_BYTES))

    async def earlier() -> AsyncGenerator[UploadRequest, None]:
        for start in range(0, last, PIECE_BYTES):
            yield UploadRequest(upload=upload, start=start, piece=await piece(start), owner=request.owner)

    request = TranscriptionRequest(**asdict(params), file=await piece(last), upload=upload, start=last)
    return request, earlier
