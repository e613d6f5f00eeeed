"""The /images/generations and /images/edits routes, and the route that serves their images by URL."""

from collections.abc import AsyncGenerator
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from despina_frontend.api.fields import section, unknown_fields
from despina_frontend.api.images.outputs import FORMAT_BY_SUFFIX, Destination, attachment, outputs_of
from despina_frontend.api.images.schema import ImageEditForm, ImageEditRequest, ImageGenerationRequest
from despina_frontend.api.images.service import collect, generate_images
from despina_frontend.api.images.stream import (
    OMNI_CHUNKS,
    ImagesReply,
    b64_json,
    omni_chunks,
    openai_events,
    reply_body,
)
from despina_frontend.api.openapi import describe
from despina_frontend.api.schema import parse, read_request
from despina_frontend.http.body import too_large_with_files
from despina_frontend.http.delivery import TYPED_EVENTS, Delivery, LateResponse
from despina_frontend.http.forms import Form, decode_text, is_form, read_form
from despina_frontend.middleware.auth import FILES_PATH, owner_of
from despina_frontend.triton.gateway import gateway_of
from despina_wire.errors import RequestError
from despina_wire.events import Event
from despina_wire.images import ImageRequest
from despina_wire.packing import MAX_MEDIA_BYTES, Blob, check_file_size

router = APIRouter()

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp")
_ATTACHMENT_TYPES = (*_MEDIA_TYPES, "application/zip")
_FILE_FIELDS = {"image", "images", "url", "mask", "mask_image"}


@router.post(
    "/images/generations",
    summary="Generate images from a prompt",
    openapi_extra=describe(
        json=ImageGenerationRequest,
        example={"prompt": "A lighthouse at dawn"},
        returns=ImagesReply,
        events=True,
        files=_ATTACHMENT_TYPES,
    ),
)
async def create_image(request: Request) -> Response:
    return await _respond(request, await read_request(request, ImageGenerationRequest))


@router.post(
    "/images/edits",
    summary="Edit images",
    openapi_extra=describe(
        json=ImageEditRequest, form=ImageEditForm, returns=ImagesReply, events=True, files=_ATTACHMENT_TYPES
    ),
)
async def edit_image(request: Request) -> Response:
    if is_form(request):
        return await _respond(request, await _read_edit_form(request))
    return await _respond(request, await read_request(request, ImageEditRequest, with_files=True))


@router.head(FILES_PATH + "{name}", include_in_schema=False)
@router.get(
    FILES_PATH + "{name}",
    summary="Download a generated image",
    response_class=Response,
    openapi_extra=describe(files=_MEDIA_TYPES),
)
async def download_image(request: Request, name: str) -> Response:
    """It answers the API key that made the image, or anyone who has the signed URL."""
    return await outputs_of(request).download(owner_of(request), name, request.query_params)


async def _respond(request: Request, body: ImageGenerationRequest) -> Response:
    job, with_stages = body.to_job(request.headers), body.return_stage_metrics
    wanted = job.request
    wanted.allows_video = False
    _check_reply_options(body, wanted)
    destination = _destination(request, body, wanted) if body.response_format == "path" else None
    model = await gateway_of(request).find(body.model, "image")
    events = generate_images(request, model, job, body.stream)
    if not body.stream:
        return LateResponse(partial(_unstreamed, request, events, body, destination))
    is_omni_edit = wanted.images and body.bot_task and not wanted.partial_images
    if (body.stream_format or ("chunks" if is_omni_edit else "events")) == "chunks":
        return Delivery(omni_chunks(events, model.name, with_stages), True, OMNI_CHUNKS)
    prefix = "image_edit" if wanted.images else "image_generation"
    return Delivery(openai_events(events, prefix, wanted.quality, with_stages), True, TYPED_EVENTS)


def _check_reply_options(body: ImageGenerationRequest, wanted: ImageRequest) -> None:
    reply_format, is_chunked = body.response_format, body.stream_format == "chunks"
    for param, is_unmet, need in (
        ("partial_images", wanted.partial_images and (is_chunked or not body.stream), "a 'stream' of OpenAI's events"),
        ("stream_format", is_chunked and not (body.stream and wanted.images), "an edit with 'stream'"),
        ("stream", body.stream and reply_format != "b64_json", "a 'response_format' of b64_json"),
        ("output_path", body.output_path and reply_format != "path", "a 'response_format' of path"),
        ("output_dir", body.output_dir and reply_format != "path", "a 'response_format' of path"),
        ("return_stage_metrics", body.return_stage_metrics and reply_format == "file", "a reply in JSON"),
    ):
        if is_unmet:
            raise RequestError(f"'{param}' needs {need}.", param)


def _destination(request: Request, body: ImageGenerationRequest, wanted: ImageRequest) -> Destination:
    """A file's name also chooses its format."""
    destination = outputs_of(request).destination(body.output_path, body.output_dir)
    if named := FORMAT_BY_SUFFIX.get(Path(destination.name).suffix.lower()):
        if wanted.output_format not in (None, named):
            raise RequestError("The end of 'output_path' does not fit 'output_format'.", "output_path")
        wanted.output_format = named
    return destination


async def _unstreamed(
    request: Request, events: AsyncGenerator[Event, None], body: ImageGenerationRequest, destination: Destination | None
) -> Response:
    outputs = outputs_of(request)
    if body.response_format == "url":
        await outputs.check_store()
    result = await collect(events)
    if body.response_format == "file":
        return attachment(result.images)
    if destination:
        contents = [{"path": str(path)} for path in await destination.save(result.images)]
    elif body.response_format == "url":
        paths = await outputs.publish(owner_of(request), result.images)
        contents = [{"url": f"{request.base_url}v1{path}"} for path in paths]
    else:
        contents = [{"b64_json": b64_json(image)} for image in result.images]
    reply = reply_body(result, contents, body.return_stage_metrics)
    return Response(msgspec.json.encode(reply), media_type="application/json")


async def _read_edit_form(request: Request) -> ImageEditForm:
    hint = "an image goes in 'image'"
    form = await read_form(request, MAX_MEDIA_BYTES, too_large_with_files, hint, in_memory=True)
    with closing(form):
        unknown_fields.report(ImageEditForm.table, form.names_beyond(section(ImageEditForm.table)))
        fields = await form.fields(section(ImageEditForm.table).keys() - _FILE_FIELDS)
        body = parse(ImageEditForm, fields | await _form_files(form))
    if body.rewriting_param() and any(key.startswith("sampling_params_list[]") for key, _ in form.parts):
        message = "A form cannot show where an object of 'sampling_params_list' ends; send the list as JSON text."
        raise RequestError(message, "sampling_params_list")
    return body


async def _form_files(form: Form) -> dict[str, list[str | Blob]]:
    """Uploads, and URLs or base64 as text. A browser sends a file input that was left empty too, which is skipped."""
    files: dict[str, list[str | Blob]] = {}
    for key, part in form.parts:
        if (name := key.partition("[")[0]) not in _FILE_FIELDS:
            continue
        if isinstance(part, UploadFile):
            if part.filename or part.size:
                check_file_size(data := await part.read(), name)
                files.setdefault(name, []).append(Blob(data))
        elif part:
            files.setdefault(name, []).append(decode_text(part, name))
    return files
