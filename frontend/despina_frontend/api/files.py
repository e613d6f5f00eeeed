"""/files: the inputs and the results of batches, kept in the store."""

import time
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field
from starlette.datastructures import UploadFile
from typing_extensions import TypedDict

from despina_frontend.api.openapi import describe
from despina_frontend.api.schema import Schema, parse
from despina_frontend.api.schema import Upload as FormFile
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import FileDelivery
from despina_frontend.http.forms import from_json, is_form, read_form
from despina_frontend.middleware.auth import owner_of
from despina_frontend.store.records import CHUNK_BYTES, Upload, expiry, sortable_id
from despina_frontend.store.store import Store, store_of
from despina_wire.errors import RequestError

MAX_FILE_BYTES = 200 << 20

_WRITTEN_BYTES = 4 * CHUNK_BYTES
"""In one transaction, so that other writers get their turns."""
_MAX_NAME_LENGTH = 1024
_CONTENT_TYPE = "application/octet-stream"

router = APIRouter(prefix="/files")

Cursor = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,64}$")]


class Expiration(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=3600, le=30 * 86400)]


class FileForm(Schema):
    file: FormFile
    purpose: Literal["batch", "user_data", "vision", "assistants", "fine-tune", "evals"]
    """Only batches read files. One with another purpose is just kept."""
    expires_after: Annotated[Expiration | None, BeforeValidator(lambda given: from_json(given, "expires_after"))] = None
    """By default it expires after the server's --store-days."""


class FilesQuery(Schema):
    purpose: Cursor = ""
    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    after: Cursor = ""
    """The id of the last file of the page before."""


class FileObject(TypedDict, total=False):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]


class Page(TypedDict):
    object: Literal["list"]
    first_id: str
    last_id: str
    has_more: bool


class FileList(Page):
    data: list[FileObject]


class DeletedFile(TypedDict):
    id: str
    object: Literal["file"]
    deleted: bool


@router.post("", summary="Upload a file", openapi_extra=describe(form=FileForm, returns=FileObject))
async def create_file(request: Request) -> Response:
    if not is_form(request):
        raise RequestError("The body must be multipart/form-data, with the file in 'file'.", "file")
    with closing(await read_form(request, MAX_FILE_BYTES, _too_large, "the upload goes in 'file'")) as form:
        parts = [part for name, part in form.parts if name == "file"]
        if len(parts) != 1 or not isinstance(sent := parts[0], UploadFile):
            raise RequestError("'file' must be one file, with a name, as in curl -F file=@requests.jsonl.", "file")
        fields = parse(FileForm, await form.fields(("purpose", "expires_after")) | {"file": sent})
        return JSONResponse(_file_object(await _keep(store_of(request), owner_of(request), sent, fields)))


@router.get("", summary="List files", openapi_extra=describe(query=FilesQuery, returns=FileList))
async def list_files(request: Request) -> Response:
    query, owner = parse(FilesQuery, dict(request.query_params)), owner_of(request)
    files = await store_of(request).read(
        lambda db: db.uploads.page(
            owner, query.purpose, query.after, query.limit + 1, is_ascending=query.order == "asc"
        )
    )
    return page_response([_file_object(file) for file in files], query.limit)


@router.get("/{file_id}", summary="Describe a file", openapi_extra=describe(returns=FileObject))
async def get_file(request: Request, file_id: str) -> Response:
    return JSONResponse(_file_object(await find_file(request, file_id)))


@router.get("/{file_id}/content", summary="Download a file", openapi_extra=describe(files=[_CONTENT_TYPE]))
async def get_file_content(request: Request, file_id: str) -> Response:
    return FileDelivery(read_file(store_of(request), await find_file(request, file_id)), _CONTENT_TYPE)


@router.delete("/{file_id}", summary="Delete a file", openapi_extra=describe(returns=DeletedFile))
async def delete_file(request: Request, file_id: str) -> Response:
    """A batch that reads it goes on, and the file's content is erased once that has ended."""
    store, owner = store_of(request), owner_of(request)
    if not await store.write(lambda database: database.uploads.expire(owner, file_id)):
        raise file_not_found("file_id")
    while await store.write(lambda database: database.uploads.purge_some(file_id)):
        pass
    await store.erase()
    return JSONResponse({"id": file_id, "object": "file", "deleted": True})


async def find_file(request: Request, file_id: str, param: str = "file_id") -> Upload:
    owner = owner_of(request)
    if file := await store_of(request).read(lambda database: database.uploads.find(owner, file_id)):
        return file
    raise file_not_found(param)


async def read_file(store: Store, file: Upload) -> AsyncGenerator[bytes, None]:
    start = 0
    while start < file.size:
        if not (data := await store.read(lambda db: db.uploads.read(file.content_id, start))):  # noqa: B023
            raise file_not_found("file_id")
        start += len(data)
        yield data


def page_response(found: list[Any], limit: int) -> Response:
    """`found` has one more than `limit` if more follow."""
    data = found[:limit]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    has_more = len(found) > limit
    return JSONResponse(
        {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}
    )


def file_not_found(param: str) -> RequestError:
    return RequestError(f"'{param}' names no file; it may have expired.", param, status=404, code="file_not_found")


async def _keep(store: Store, owner: str, sent: UploadFile, fields: FileForm) -> Upload:
    if not sent.size:
        raise RequestError("'file' is empty.", "file")
    if sent.size > MAX_FILE_BYTES:
        raise _too_large()
    name = sent.filename or "file"
    if len(name) > _MAX_NAME_LENGTH or "\0" in name:
        raise RequestError(f"The name of 'file' must have at most {_MAX_NAME_LENGTH} characters, and no NUL.", "file")
    file_id, now = sortable_id("file-"), int(time.time())
    expires_at = expiry(now, fields.expires_after.seconds if fields.expires_after else None, store.days)
    file = Upload(file_id, name, fields.purpose, sent.size, now, expires_at, file_id)
    for start in range(0, file.size, _WRITTEN_BYTES):
        data = await sent.read(_WRITTEN_BYTES)
        await store.write(lambda database: database.uploads.write(owner, file, start, data))  # noqa: B023
    return file


def _file_object(file: Upload) -> Body:
    described = {"id": file.id, "object": "file", "bytes": file.size, "created_at": file.created_at}
    described |= {"filename": file.filename, "purpose": file.purpose, "status": "processed"}
    return described | ({"expires_at": file.expires_at} if file.expires_at else {})


def _too_large() -> RequestError:
    return RequestError(f"'file' is larger than {MAX_FILE_BYTES >> 20} MiB; split it.", "file", status=413)
