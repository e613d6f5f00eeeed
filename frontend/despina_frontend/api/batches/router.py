"""The routes under /batches."""

import re
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from despina_frontend.api.batches.service import BatchService
from despina_frontend.api.files import Cursor, Expiration, Page, file_not_found, find_file, page_response
from despina_frontend.api.openapi import describe
from despina_frontend.api.schema import FieldError, JsonObject, Schema, parse, read_request
from despina_frontend.http.body import Body
from despina_frontend.middleware.auth import owner_of
from despina_frontend.store.records import Batch, sortable_id
from despina_frontend.store.store import store_of
from despina_wire.errors import RequestError

router = APIRouter(prefix="/batches")

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_WINDOW_DAYS = 30

_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class CreateBatchRequest(Schema):
    input_file_id: str
    """A file of JSON lines that was uploaded with the purpose `batch`."""
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: str = "24h"
    """A number and one of the units s, m, h and d, up to 30 days. What is not answered by then expires."""
    metadata: _Metadata | None = None
    output_expires_after: Expiration | None = None

    @field_validator("completion_window")
    @classmethod
    def _check_window(cls, window: str) -> str:
        if not (re.fullmatch(r"[1-9][0-9]{0,6}[smhd]", window) and _seconds(window) <= _MAX_WINDOW_DAYS * 86400):
            raise FieldError(f"must be a time such as 24h, 90m or 7d, of at most {_MAX_WINDOW_DAYS} days")
        return window


class BatchesQuery(Schema):
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    after: Cursor = ""
    """The id of the last batch of the page before."""


class RequestCounts(TypedDict):
    total: int
    completed: int
    failed: int


class BatchObject(TypedDict, total=False):
    """It also has the time at which it came to each status, as in `completed_at`."""

    id: str
    object: Literal["batch"]
    endpoint: str
    model: str
    status: Literal["validating", "in_progress", "completed", "failed", "expired", "cancelling", "cancelled"]
    input_file_id: str
    output_file_id: str
    error_file_id: str
    completion_window: str
    created_at: int
    expires_at: int
    request_counts: RequestCounts
    usage: JsonObject
    errors: JsonObject
    metadata: dict[str, str] | None


class BatchList(Page):
    data: list[BatchObject]


@router.post("", summary="Start a batch", openapi_extra=describe(json=CreateBatchRequest, returns=BatchObject))
async def create_batch(request: Request) -> Response:
    body = await read_request(request, CreateBatchRequest)
    file = await find_file(request, body.input_file_id, "input_file_id")
    if file.purpose != "batch":
        message = f"'input_file_id' names a file whose purpose is '{file.purpose}'; upload it with the purpose 'batch'."
        raise RequestError(message, "input_file_id")
    now = int(time.time())
    batch = Batch(
        id=sortable_id("batch_"),
        owner=owner_of(request),
        tenant=request.headers.get("x-tenant-id"),
        endpoint=body.endpoint,
        input=file._replace(filename=""),  # The name goes when the file does.
        completion_window=body.completion_window,
        created_at=now,
        expires_at=now + _seconds(body.completion_window),
        output_seconds=body.output_expires_after.seconds if body.output_expires_after else None,
        metadata=body.metadata,
        models=_service_of(request).client.models_for(body.endpoint),
    )
    if not await store_of(request).write(lambda database: database.batches.create(batch)):
        raise file_not_found("input_file_id")
    _service_of(request).wake()
    return JSONResponse(_batch_object(batch))


@router.get("", summary="List batches", openapi_extra=describe(query=BatchesQuery, returns=BatchList))
async def list_batches(request: Request) -> Response:
    query, owner = parse(BatchesQuery, dict(request.query_params)), owner_of(request)
    batches = await store_of(request).read(lambda database: database.batches.page(owner, query.after, query.limit + 1))
    return page_response([_batch_object(batch) for batch in batches], query.limit)


@router.get("/{batch_id}", summary="Get a batch", openapi_extra=describe(returns=BatchObject))
async def get_batch(request: Request, batch_id: str) -> Response:
    owner = owner_of(request)
    return JSONResponse(
        _batch_object(_found(await store_of(request).read(lambda db: db.batches.find(owner, batch_id))))
    )


@router.post("/{batch_id}/cancel", summary="Cancel a batch", openapi_extra=describe(returns=BatchObject))
async def cancel_batch(request: Request, batch_id: str) -> Response:
    owner = owner_of(request)
    batch = _found(await store_of(request).write(lambda database: database.batches.cancel(owner, batch_id)))
    if batch.status not in ("cancelling", "cancelled"):
        raise RequestError(f"A batch whose status is '{batch.status}' cannot be cancelled.", "batch_id")
    _service_of(request).wake()
    return JSONResponse(_batch_object(batch))


def _seconds(window: str) -> int:
    return int(window[:-1]) * _UNIT_SECONDS[window[-1]]


def _found(batch: Batch | None) -> Batch:
    if batch is None:
        raise RequestError("No batch has this id.", "batch_id", status=404, code="batch_not_found")
    return batch


def _batch_object(batch: Batch) -> Body:
    progress = batch.progress
    described: Body = {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": progress.model or None,
        "status": batch.status,
        "input_file_id": batch.input.id,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "completion_window": batch.completion_window,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{status}_at": at for status, at in batch.entered_at.items()},
        "request_counts": {"total": batch.total, "completed": progress.completed, "failed": progress.failed},
        "usage": {
            "input_tokens": progress.input_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.output_tokens,
            "output_tokens_details": {"reasoning_tokens": progress.reasoning_tokens},
            "total_tokens": progress.input_tokens + progress.output_tokens,
        },
    }
    if batch.error:
        code, message = batch.error
        described["errors"] = {
            "object": "list",
            "data": [{"code": code, "message": message, "param": None, "line": None}],
        }
    return {name: value for name, value in described.items() if value is not None} | {"metadata": batch.metadata}


def _service_of(request: Request) -> BatchService:
    service: BatchService = request.app.state.batches
    return service
