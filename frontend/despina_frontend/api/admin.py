"""/admin/models: add, swap and remove models and adapters while the server runs. It exists only with an admin key."""

import asyncio
import uuid
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from despina_frontend.api.openapi import describe
from despina_frontend.api.schema import Schema, read_request
from despina_frontend.api.status import ModelCard, get_model
from despina_frontend.middleware import Policy
from despina_frontend.triton.gateway import gateway_of
from despina_frontend.triton.replicas import not_ready
from despina_wire.changes import Change
from despina_wire.errors import RequestError, unavailable

_POLL_SECONDS = 0.1

router = APIRouter()


class AdminModelRequest(Schema):
    model_config = ConfigDict(extra="forbid")  # With a misspelt `replaces`, a model would be added.

    model: Annotated[str, Field(min_length=1)]
    """What `despina serve` takes, or the path of an adapter on the server. It replaces one of the same id."""
    replaces: str = ""
    """The id of a served model whose place it takes. That id goes on working."""
    name: str = ""
    """What requests call an adapter. By default, the name of its folder or file."""
    base: str = ""
    """The id of an adapter's model. By default, the first of its kind."""


class DeletedModel(TypedDict):
    id: str
    object: Literal["model"]
    deleted: bool


@router.post(
    "/admin/models",
    summary="Add or swap a model or an adapter",
    openapi_extra=describe(
        json=AdminModelRequest, returns=ModelCard, example={"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    ),
)
async def put_model(request: Request) -> JSONResponse:
    """It needs the admin key, and answers once the model serves."""
    body = await read_request(request, AdminModelRequest)
    change = _change(request, body.model)
    change.replaces, change.name, change.base = body.replaces, body.name, body.base
    return await get_model(request, await _carry_out(request, change))


@router.delete(
    "/admin/models/{name:path}", summary="Remove a model or an adapter", openapi_extra=describe(returns=DeletedModel)
)
async def delete_model(request: Request, name: str) -> JSONResponse:
    """It needs the admin key, and answers once the model's open requests have ended."""
    change = _change(request, name)
    change.removes = True
    return JSONResponse(DeletedModel(id=await _carry_out(request, change), object="model", deleted=True))


def _change(request: Request, model: str) -> Change:
    return Change(id=uuid.uuid4().hex, admin_key=request.scope["policy"].admin_key, model=model)


async def _carry_out(request: Request, change: Change) -> str:
    """Returns the id that has changed. Once the supervisor has a change, it needs neither us nor our client."""
    policy: Policy = request.scope["policy"]
    replicas = gateway_of(request).replicas
    if replicas[1:]:
        cause = f"This frontend has {len(replicas)} Tritons, and one that starts later would lack the change"
        raise RequestError(f"{cause}; edit their model repository and send each SIGHUP.", status=409, code="conflict")
    if not replicas:
        raise not_ready([])
    while not policy.is_draining:
        if changed := (await replicas[0].refresh(change)).changed:
            return changed
        await asyncio.sleep(_POLL_SECONDS)
    raise unavailable("The server is shutting down.")
