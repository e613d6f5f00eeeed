"""The routes under /responses."""

from dataclasses import replace

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from despina_frontend.api.openapi import describe
from despina_frontend.api.responses.history import gather_items, load_items, saved_request
from despina_frontend.api.responses.items import without_fetched_images
from despina_frontend.api.responses.schema import (
    DeletedResponse,
    InputTokenCount,
    ItemList,
    ItemsQuery,
    ResponseObject,
    ResponseRequest,
    RetrieveQuery,
)
from despina_frontend.api.responses.service import ResponseService
from despina_frontend.api.responses.translation import Translation, translate
from despina_frontend.api.schema import parse
from despina_frontend.http.body import Body, read_body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_frontend.http.delivery import TYPED_EVENTS, Delivery
from despina_frontend.middleware.auth import owner_of
from despina_frontend.store.records import Entry, Turn
from despina_frontend.triton.gateway import gateway_of
from despina_wire.errors import RequestError
from despina_wire.events import Tokenized
from despina_wire.requests import TokenizeRequest

router = APIRouter(prefix="/responses")

_EXAMPLE = {"input": "Say hello.", "max_output_tokens": 32}


@router.post(
    "",
    summary="Create a response",
    openapi_extra=describe(json=ResponseRequest, returns=ResponseObject, events=True, example=_EXAMPLE),
)
async def create_response(request: Request) -> Response:
    translation, turn = await _read(request)
    return Delivery(_service_of(request).create(translation, turn), translation.options.stream, TYPED_EVENTS)


@router.post(
    "/input_tokens",
    summary="Count a response's input tokens",
    openapi_extra=describe(json=ResponseRequest, returns=InputTokenCount, example=_EXAMPLE),
)
async def count_input_tokens(request: Request) -> Response:
    translation, _ = await _read(request)
    model = await _service_of(request).prepare(translation)
    with gateway_of(request).call(model, TokenizeRequest(prompt=translation.chat)) as call:
        (answer,) = [event async for event in call if isinstance(event, Tokenized)]
    return JSONResponse({"object": "response.input_tokens", "input_tokens": len(answer.token_ids)})


@router.get(
    "/{response_id}",
    summary="Get a stored response",
    openapi_extra=describe(query=RetrieveQuery, returns=ResponseObject, events=True),
)
async def get_response(request: Request, response_id: str) -> Response:
    query, service, owner = parse(RetrieveQuery, dict(request.query_params)), _service_of(request), owner_of(request)
    if query.stream:
        return Delivery(service.replay(owner, response_id, query.starting_after + 1), True, TYPED_EVENTS)
    return _json(await service.get(owner, response_id))


@router.delete("/{response_id}", summary="Delete a stored response", openapi_extra=describe(returns=DeletedResponse))
async def delete_response(request: Request, response_id: str) -> Response:
    await _service_of(request).delete(owner_of(request), response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


@router.post(
    "/{response_id}/cancel", summary="Cancel a background response", openapi_extra=describe(returns=ResponseObject)
)
async def cancel_response(request: Request, response_id: str) -> Response:
    return _json(await _service_of(request).cancel(owner_of(request), response_id))


@router.get(
    "/{response_id}/input_items",
    summary="List a response's input",
    openapi_extra=describe(query=ItemsQuery, returns=ItemList),
)
async def list_input_items(request: Request, response_id: str) -> Response:
    query, service, owner = parse(ItemsQuery, dict(request.query_params)), _service_of(request), owner_of(request)
    await service.get(owner, response_id)
    entries = await service.store.read(lambda database: database.conversation(owner, response_id, with_output=False))
    page, has_more = _page(entries, query)
    items = [without_fetched_images(item) for item in await load_items(service.store, page) if item]
    first_id, last_id = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    return _json({"object": "list", "data": items, "first_id": first_id, "last_id": last_id, "has_more": has_more})


async def _read(request: Request) -> tuple[Translation, Turn]:
    raw = await read_body(request, with_files=True)
    body = await in_thread_if_large(lambda: parse(ResponseRequest, raw))
    items, turn = await gather_items(_service_of(request).store, owner_of(request), body)
    translation = await in_thread_if_large(lambda: translate(body, request.headers, items))
    return translation, replace(turn, request=saved_request(raw, translation)) if body.background else turn


def _page(entries: list[Entry], query: ItemsQuery) -> tuple[list[Entry], bool]:
    """The entries that the query asks for, and whether more follow."""
    ordered = entries if query.order == "asc" else entries[::-1]
    ids = [entry.id for entry in ordered]
    if query.after and query.after not in ids:
        raise RequestError("'after' is not the id of one of this response's input items.", "after")
    start = ids.index(query.after) + 1 if query.after else 0
    return ordered[start : start + query.limit], start + query.limit < len(ordered)


def _json(body: Body) -> Response:
    """msgspec writes it, since a response may hold fields that are still encoded."""
    return Response(msgspec.json.encode(body), media_type="application/json")


def _service_of(request: Request) -> ResponseService:
    service: ResponseService = request.app.state.responses
    return service
