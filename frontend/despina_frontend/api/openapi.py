"""/openapi.json, which /docs shows.

FastAPI cannot see the schemas of routes that read their own bodies, so each route declares them with `describe`.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from types import UnionType
from typing import Any, get_args

from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, NoDefault
from pydantic_core import core_schema
from typing_extensions import TypedDict

from despina_frontend.api.fields import section

PATH = "/openapi.json"

router = APIRouter(include_in_schema=False)

_INTRODUCTION = """Despina follows OpenAI's API, and every route also answers without `/v1`.

In a request, `null` means absent, a number may come as a string, and an unknown field is ignored. A field of OpenAI,
vLLM, vLLM-Omni, SGLang or llama.cpp that is not listed here is a harmless hint, or is refused with a 400 that names it.

If the server was started with `--api-key`, give the key under **Authorize**."""

_DESCRIBED: dict[str, type] = {}
"""Each schema that a route names. Its JSON schema is made when the description is first asked for."""


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetail


def describe(
    *,
    json: type | UnionType | None = None,
    form: type | None = None,
    query: type[BaseModel] | None = None,
    returns: type | None = None,
    events: bool = False,
    fails: type | None = None,
    files: Iterable[str] = (),
    example: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """A route's `openapi_extra`.

    `json` and `form` are the schemas of its body, and `query` that of its query string. `returns` is a model or a
    TypedDict of its JSON reply, `events` says that it can stream, and `files` lists its other media types.
    `fails` is the form of its errors, if that is not OpenAI's. `example` is the JSON body that /docs offers to send.
    """
    bodies = _content({"application/json": json, "multipart/form-data": form})
    if example:
        bodies["application/json"]["example"] = example
    replies = _content({"application/json": returns})
    replies |= {kind: {"schema": {"type": "string"}} for kind in [*["text/event-stream"] * events, *files]}
    described: dict[str, Any] = {"responses": {"200": {"content": replies}}}
    if fails:
        described["responses"]["default"] = _error(fails)
    if query:
        fields = query.model_json_schema()["properties"]
        described["parameters"] = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    return described | {"requestBody": {"required": True, "content": bodies}} if bodies else described


def _error(schema: type) -> dict[str, Any]:
    return {"description": "An error", "content": _content({"application/json": schema})}


def _content(schemas: dict[str, type | UnionType | None]) -> dict[str, Any]:
    return {media_type: {"schema": _reference(schema)} for media_type, schema in schemas.items() if schema}


def _reference(schema: type | UnionType) -> dict[str, Any]:
    if isinstance(schema, UnionType):
        return {"anyOf": [_reference(member) for member in get_args(schema)]}
    if _DESCRIBED.setdefault(schema.__name__, schema) is not schema:
        raise TypeError(f"Two schemas are named {schema.__name__}.")
    return {"$ref": f"#/components/schemas/{schema.__name__}"}


@router.get(PATH)
def openapi(request: Request) -> JSONResponse:
    return JSONResponse(_description(request.app))


@cache
def _description(app: FastAPI) -> dict[str, Any]:
    description = get_openapi(
        title="Despina",
        version=version("despina"),
        description=_INTRODUCTION,
        routes=app.routes,
        servers=[{"url": "v1"}],
    )
    error = _error(ErrorReply)
    for operations in description["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own, which no route gives.
            operation["responses"].setdefault("default", error)
            if len(replies := operation["responses"]["200"]["content"]) > 1:  # FastAPI takes every route to give JSON.
                operation["responses"]["200"]["content"] = {
                    kind: each for kind, each in replies.items() if each["schema"]
                }
    used = set(re.findall(r"/schemas/(\w+)", str(description["paths"])))  # The admin's routes may be left out.
    _, definitions = TypeAdapter.json_schemas(
        [(name, "validation", TypeAdapter(schema)) for name, schema in _DESCRIBED.items() if name in used],
        ref_template="#/components/schemas/{model}",
        schema_generator=_PlainSchemas,
    )
    bearer = {"apiKey": {"type": "http", "scheme": "bearer"}}
    components = {"schemas": definitions["$defs"], "securitySchemes": bearer}
    return description | {"components": components, "security": [{"apiKey": []}, {}]}


class _PlainSchemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> dict[str, Any]:
        """A route may refuse a field that it inherits."""
        described, table = super().model_schema(schema), schema["cls"].table
        for name, row in section(table).items() if table else ():
            if row.kind == "refused":
                described["properties"].pop(name, None)
        return described

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        """Swagger UI fills a form's field that shows no default with a made-up value."""
        factory: Any = schema.get("default_factory")
        default = factory() if factory else super().get_default_value(schema)
        return NoDefault if default is None and schema["schema"]["type"] == "function-plain" else default
