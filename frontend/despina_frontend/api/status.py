"""The routes that report on the server: its models, health and metrics, and what it does not serve."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Literal, NotRequired

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from msgspec.structs import replace
from prometheus_client import generate_latest
from typing_extensions import TypedDict

from despina_frontend.api.messages.models import model_info, model_page
from despina_frontend.api.openapi import describe
from despina_frontend.http.body import Body
from despina_frontend.http.errors import is_anthropic
from despina_frontend.metrics import REGISTRY
from despina_frontend.triton.aliases import DEFAULT
from despina_frontend.triton.gateway import gateway_of, model_not_found
from despina_frontend.triton.replicas import Replica
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError

router = APIRouter()

_WAIT_SECONDS = 3
_UP = "# HELP despina_replica_up 1 while a Triton takes requests.\n# TYPE despina_replica_up gauge\ndespina_replica_up"


class ModelCard(TypedDict):
    """The fields after `failure` come once the model has been loaded."""

    id: str
    root: str
    """The model's own id, where `id` is an alias."""
    object: Literal["model"]
    created: int
    owned_by: str
    jobs: list[str]
    ensemble: str
    parent: str | None
    state: str
    failure: NotRequired[str]
    runner: NotRequired[str]
    precision: NotRequired[str]
    runs_on: NotRequired[list[dict[str, str]]]
    max_sequences: NotRequired[int]
    context_length: NotRequired[int]
    max_model_len: NotRequired[int]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Health(TypedDict):
    status: Literal["live", "ready"]


@router.get("/models", summary="List the models", openapi_extra=describe(returns=ModelList))
async def list_models(request: Request) -> JSONResponse:
    cards = [_card(model) for model in await gateway_of(request).listing()]
    if is_anthropic(request.scope):
        return JSONResponse(model_page(request, cards))
    return JSONResponse({"object": "list", "data": cards})


@router.get("/models/{name:path}", summary="Describe a model", openapi_extra=describe(returns=ModelCard))
async def get_model(request: Request, name: str) -> JSONResponse:
    gateway = gateway_of(request)
    models = await gateway.listing()
    target = gateway.aliases.target(name, models) if gateway.aliases.is_alias(name, models) else name
    for model in models:
        if target in (DEFAULT, model.id):
            card = _card(replace(model, alias=name))
            return JSONResponse(model_info(card) if is_anthropic(request.scope) else card)
    raise model_not_found(name, models)


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live", summary="Check that the process is alive", openapi_extra=describe(returns=Health))
async def live() -> JSONResponse:
    return JSONResponse({"status": "live"})


@router.get("/health", include_in_schema=False)  # vLLM's name for it.
@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready", summary="Check that the models can answer", openapi_extra=describe(returns=Health))
async def ready(request: Request, any_model: Annotated[str | None, Query(alias="any")] = None) -> JSONResponse:
    """With `any`, one model that can answer is enough."""
    await gateway_of(request).require_ready(wholly=any_model is None)
    return JSONResponse({"status": "ready"})


def _card(model: ServedModel) -> Body:
    card = {"id": model.name, "root": model.id, "object": "model", "created": model.created, "owned_by": "despina"}
    card |= {"jobs": model.jobs, "ensemble": model.ensemble, "parent": model.parent, "state": model.state}
    if failure := model.failure or model.outage:
        card["failure"] = failure
    if loaded := model.description:
        card |= {"runner": loaded.runner, "precision": loaded.precision}
        card["runs_on"] = msgspec.to_builtins(loaded.runs_on)
        if loaded.max_sequences:
            card["max_sequences"] = loaded.max_sequences
        if loaded.context_length:
            card |= {"context_length": loaded.context_length, "max_model_len": loaded.context_length}
    return card


@router.get("/metrics", summary="Read the metrics of the frontend and of each Triton", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    replicas = gateway_of(request).replicas
    pages = dict(
        zip((each.address for each in replicas), await asyncio.gather(*map(_replica_metrics, replicas)), strict=True)
    )
    return Response(generate_latest(REGISTRY).decode() + merge_metrics(pages), media_type="text/plain; version=0.0.4")


async def _replica_metrics(replica: Replica) -> str:
    text = ""
    with suppress(RequestError, TimeoutError):
        text = (await asyncio.wait_for(replica.refresh(with_metrics=True), _WAIT_SECONDS)).metrics
    return f"{_UP} {int(replica.is_serving)}\n{text}"


def merge_metrics(pages: dict[str, str]) -> str:
    """Each family once, with a `replica` label. The library's parser would rename Triton's counters."""
    families: dict[str, dict[str, None]] = defaultdict(dict)
    for address, page in pages.items():
        family = ""
        for line in filter(None, page.split("\n")):
            if head := re.match(r"# (?:HELP|TYPE) (\S+)", line):
                family = head[1]
            elif sample := re.match(r"([\w:]+)(\{?)(.*)", line):
                name, brace, rest = sample.groups()
                line = f'{name}{{replica="{address}"{"," if brace else "}"}{rest}'
            families[family][line] = None
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


unserved = APIRouter(include_in_schema=False)
"""OpenAI's other routes answer 501, so that a client can tell them from a wrong URL. Include it last."""

_FAMILIES = (
    "assistants audio chatkit containers content_provenance_checks conversations evals "
    "fine_tuning images moderations organization projects realtime skills threads uploads "
    "vector_stores videos"
)
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


async def _refuse(request: Request) -> None:
    message = f"{request.method} {request.url.path[:200]} is an OpenAI route that this server does not serve."
    raise RequestError(message, status=501, code="not_implemented")


unserved.add_api_route("/chat/completions", _refuse, methods=["GET"])
unserved.add_api_route("/chat/completions/{rest:path}", _refuse, methods=_METHODS)
unserved.add_api_route("/responses/compact", _refuse, methods=["POST"])
unserved.add_api_route("/models/{rest:path}", _refuse, methods=["DELETE"])
for _family in _FAMILIES.split():
    unserved.add_api_route(f"/{_family}", _refuse, methods=_METHODS)
    unserved.add_api_route(f"/{_family}/{{rest:path}}", _refuse, methods=_METHODS)
