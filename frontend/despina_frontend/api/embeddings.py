"""/embeddings: a vector for each text."""

import struct
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, Self

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from despina_frontend.api.openai_tokens import OpenAiTokens
from despina_frontend.api.openapi import describe
from despina_frontend.api.sampling import Limit, merge_alias
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, Prompts, Schema, is_token_list, read_request
from despina_frontend.api.usage import UsageFields, usage_fields
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import Delivery
from despina_frontend.triton.aliases import stands_in_for_openai
from despina_frontend.triton.gateway import Gateway, gateway_of
from despina_wire.embedding import Embedded, EmbeddingRequest
from despina_wire.events import Done

router = APIRouter()


class CreateEmbeddingRequest(Schema):
    model_config = ConfigDict(json_schema_extra={"required": ["input"]})
    table = "embeddings"

    model: str = ""
    input: Prompts | None = None
    """A text, a list of token ids, or a list of either."""
    content: Prompts | None = None
    """llama.cpp's name for `input`."""
    encoding_format: Literal["float", "base64", ""] = "float"
    dimensions: Annotated[int, Field(ge=1, le=2**31)] | None = None
    truncate_prompt_tokens: Limit | None = None
    """Cuts each input to this many tokens, or to the model's limit if that is less or this is -1."""
    truncation_side: Annotated[Literal["left", "right"], EmptyIsAbsent] = "right"
    return_stage_metrics: bool = False

    @model_validator(mode="after")
    def _merge_content(self) -> Self:
        merge_alias(self, "content", "input", self.content or None)
        if self.input is None:
            raise FieldError("is required", "input")
        return self

    def to_wire(self) -> EmbeddingRequest:
        inputs: Any = [self.input] if is_token_list(self.input) else self.input
        request = EmbeddingRequest(
            input=inputs,
            dimensions=self.dimensions,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )
        request.check()
        return request


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(UsageFields):
    object: Literal["list"]
    model: str
    data: list[Embedding]


@router.post(
    "/embeddings",
    summary="Embed texts",
    openapi_extra=describe(json=CreateEmbeddingRequest, returns=EmbeddingList, example={"input": "Cats purr."}),
)
async def create_embedding(request: Request) -> Response:
    body = await read_request(request, CreateEmbeddingRequest)
    return Delivery(_embed(gateway_of(request), request.app.state.openai_tokens, body), stream=False)


async def _embed(
    gateway: Gateway, openai_tokens: OpenAiTokens, body: CreateEmbeddingRequest
) -> AsyncGenerator[Body, None]:
    request = body.to_wire()
    model = await gateway.find(body.model, "embedding")
    if stands_in_for_openai(body.model, model) and any(isinstance(each, list) for each in request.input):
        request.input = await openai_tokens.as_text(gateway, model, request)
    items: dict[int, Body] = {}
    with gateway.call(model, request) as call:
        async for event in call:
            if isinstance(event, Embedded):
                # msgspec writes bytes as base64.
                vector = event.vector if body.encoding_format == "base64" else _json_floats(event.vector)
                items[event.index] = {"object": "embedding", "index": event.index, "embedding": vector}
            elif isinstance(event, Done):
                totals = usage_fields(event, body.return_stage_metrics)
                totals["usage"] = {name: totals["usage"][name] for name in ("prompt_tokens", "total_tokens")}
                yield {
                    "object": "list",
                    "model": model.name,
                    "data": [items[index] for index in sorted(items)],
                } | totals


def _json_floats(vector: bytes) -> msgspec.Raw:
    """Written out as each arrives, since a million numbers at once would stall other streams."""
    return msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{len(vector) // 4}f", vector)))
