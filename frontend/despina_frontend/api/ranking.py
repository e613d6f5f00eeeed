"""/rerank in Cohere's and Jina's form, and /score and /classify in vLLM's."""

import time
import uuid
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, NotRequired, Self, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from despina_frontend.api.openapi import describe
from despina_frontend.api.sampling import Limit, merge_alias
from despina_frontend.api.schema import (
    Count,
    EmptyIsAbsent,
    FieldError,
    Items,
    JsonObject,
    Prompts,
    Schema,
    is_token_list,
    read_request,
    unsupported_field,
)
from despina_frontend.api.usage import UsageFields, usage_fields
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import Delivery
from despina_frontend.triton.gateway import Gateway, gateway_of
from despina_wire.catalogue import ServedModel
from despina_wire.embedding import MAX_INPUTS, Classified, ClassifyRequest, PairScored, ScoreRequest
from despina_wire.events import Done

router = APIRouter()

Texts = str | Items[str]
_Result = TypeVar("_Result", Classified, PairScored)
_MEDIA_KEYS = frozenset(("image", "image_url", "video", "video_url"))


class PoolingFields(Schema):
    model: str = ""
    use_activation: bool | None = None
    """False gives the model's logits."""
    activation: bool | None = None
    softmax: bool | None = None
    """These two are vLLM's older names for `use_activation`."""
    truncate_prompt_tokens: Limit | None = None
    """Cuts each input or pair to this many tokens, or to the model's limit if that is less or this is -1."""
    truncation_side: Annotated[Literal["left", "right"], EmptyIsAbsent] = "right"
    request_id: Annotated[str, Field(max_length=256)] = ""
    return_stage_metrics: bool = False

    @model_validator(mode="after")
    def _merge_activation(self) -> Self:
        for alias in ("activation", "softmax"):
            merge_alias(self, alias, "use_activation", getattr(self, alias))
        return self


class PairFields(PoolingFields):
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    """These two keep that many of a text's first tokens. 0 keeps all."""
    instruction: str = ""
    """For a model whose template takes one, such as Qwen3-Reranker."""
    instruct: str = ""
    """SGLang's name for `instruction`."""
    chat_template_kwargs: JsonObject = {}

    @model_validator(mode="after")
    def _merge_instruct(self) -> Self:
        merge_alias(self, "instruct", "instruction", self.instruct, "")
        return self

    def _score_request(self, **fields: Any) -> ScoreRequest:
        if self.use_activation is False:
            fields["activation"] = "none"
        request = ScoreRequest(
            max_tokens_per_query=self.max_tokens_per_query,
            max_tokens_per_doc=self.max_tokens_per_doc,
            instruction=self.instruction,
            chat_template_kwargs=self.chat_template_kwargs,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            **fields,
        )
        request.check()
        return request


class CreateRerankRequest(PairFields):
    table = "rerank"

    query: str
    documents: str | Annotated[Items[str | JsonObject], Field(max_length=MAX_INPUTS)]
    """Texts, or objects that have `text` or the `rank_fields`."""
    rank_fields: Annotated[Items[str], Field(max_length=64)] = []
    """The members of an object that are read, each on a line."""
    top_n: Count = 0
    """0 gives all."""
    top_k: Count = 0
    """Another name for `top_n`."""
    return_documents: bool = True
    truncation: bool = True
    """False refuses a document that does not fit beside the query, instead of cutting it."""

    _texts: list[str]

    @model_validator(mode="after")
    def _merge_top_k(self) -> Self:
        merge_alias(self, "top_k", "top_n", self.top_k, 0)
        return self

    def to_wire(self) -> ScoreRequest:
        return self._score_request(
            queries=[self.query],
            documents=self._texts,
            activation="sigmoid",
            cuts_documents=self.truncation,
            params=("query", "documents"),
        )

    def document(self, index: int) -> JsonObject:
        given = _listed(self.documents)[index]
        return {"text": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _read_documents(self) -> Self:
        self._texts = [self._text(each, f"documents[{index}]") for index, each in enumerate(_listed(self.documents))]
        return self

    def _text(self, document: str | JsonObject, path: str) -> str:
        if isinstance(document, str):
            return document
        has_parts = isinstance(document.get("content"), list)
        if not self.rank_fields and (has_parts or any(map(document.get, _MEDIA_KEYS))):
            raise unsupported_field("ranking anything but text", path)
        names = list(dict.fromkeys(self.rank_fields)) or ["text"]
        for name in names:
            if not isinstance(document.get(name), str):
                raise FieldError(f"must have a string as {name[:64]!r}", path)
        return "\n".join(document[name] for name in names)


class CreateScoreRequest(PairFields):
    model_config = ConfigDict(json_schema_extra={"required": ["queries", "documents"]})
    table = "score"

    queries: Texts | None = None
    """One text for all documents, or one for each."""
    documents: Texts | None = None
    query: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    """These three are other names for `queries`."""
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None
    """And these for `documents`."""

    _params: list[str]

    @model_validator(mode="after")
    def _merge_names(self) -> Self:
        self._params = []
        for name, *aliases in (("queries", "query", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")):
            if not (given := [each for each in (name, *aliases) if getattr(self, each) is not None]):
                raise FieldError("is required", name)
            self._params.append(given[0])
            for alias in aliases:
                merge_alias(self, alias, name, getattr(self, alias))
        return self

    def to_wire(self) -> ScoreRequest:
        texts = {"queries": _listed(self.queries), "documents": _listed(self.documents)}
        return self._score_request(**texts, params=tuple(self._params))


class CreateClassificationRequest(PoolingFields):
    table = "classify"

    input: Prompts
    """A text, a list of token ids, or a list of either."""

    def to_wire(self) -> ClassifyRequest:
        inputs: Any = [self.input] if is_token_list(self.input) else self.input
        request = ClassifyRequest(
            input=inputs,
            use_activation=self.use_activation is not False,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )
        request.check()
        return request


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Body]
    truncated: NotRequired[Literal[True]]


class PairScore(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class _Reply(UsageFields):
    id: str
    object: Literal["list"]
    created: int
    model: str


class Reranking(_Reply):
    results: list[RerankResult]
    meta: Body


class ScoreList(_Reply):
    data: list[PairScore]


class ClassificationList(_Reply):
    data: list[Classification]


_PAIRS = {"query": "Which animal purrs?", "documents": ["Dogs bark.", "Cats purr."]}


@router.post("/v2/rerank", include_in_schema=False)
@router.post(
    "/rerank",
    summary="Order documents by their relevance to a query",
    description="Also at `/v2/rerank`, where Cohere's newer client calls it.",
    openapi_extra=describe(json=CreateRerankRequest, returns=Reranking, example=_PAIRS),
)
async def rerank(request: Request) -> Response:
    body = await read_request(request, CreateRerankRequest)
    return Delivery(_rerank(gateway_of(request), body), stream=False)


@router.post(
    "/score",
    summary="Score pairs of texts",
    openapi_extra=describe(
        json=CreateScoreRequest,
        returns=ScoreList,
        example={"queries": _PAIRS["query"], "documents": _PAIRS["documents"]},
    ),
)
async def score(request: Request) -> Response:
    body = await read_request(request, CreateScoreRequest)
    return Delivery(_score(gateway_of(request), body), stream=False)


@router.post(
    "/classify",
    summary="Classify texts",
    openapi_extra=describe(json=CreateClassificationRequest, returns=ClassificationList, example={"input": "Superb!"}),
)
async def classify(request: Request) -> Response:
    body = await read_request(request, CreateClassificationRequest)
    return Delivery(_classify(gateway_of(request), body), stream=False)


async def _rerank(gateway: Gateway, body: CreateRerankRequest) -> AsyncGenerator[Body, None]:
    request = body.to_wire()
    model = await gateway.find_scorer(body.model)
    scores, reply = await _collect(gateway, model, request, PairScored, body, "rerank")
    results: list[RerankResult] = []
    for each in sorted(scores, key=lambda each: -each.score)[: body.top_n or None]:
        relevance = each.score if body.use_activation is False else max(each.score, 0.0)  # A cosine may be negative.
        results.append({"index": each.index, "relevance_score": relevance})
        if body.return_documents:
            results[-1]["document"] = body.document(each.index)
        if each.is_truncated:
            results[-1]["truncated"] = True
    meta: Body = {"tokens": {"input_tokens": reply["usage"]["prompt_tokens"]}}
    if count := sum(each.is_truncated for each in scores):
        meta["warnings"] = [f"{count} of {len(scores)} pairs were truncated."]
    yield reply | {"results": results, "meta": meta}


async def _score(gateway: Gateway, body: CreateScoreRequest) -> AsyncGenerator[Body, None]:
    request = body.to_wire()
    model = await gateway.find_scorer(body.model)
    scores, reply = await _collect(gateway, model, request, PairScored, body, "score")
    yield reply | {"data": [PairScore(index=each.index, object="score", score=each.score) for each in scores]}


async def _classify(gateway: Gateway, body: CreateClassificationRequest) -> AsyncGenerator[Body, None]:
    request = body.to_wire()
    model = await gateway.find_classifier(body.model)
    found, reply = await _collect(gateway, model, request, Classified, body, "classify")
    data = [Classification(index=at.index, label=at.label, probs=at.probs, num_classes=len(at.probs)) for at in found]
    yield reply | {"data": data}


async def _collect(
    gateway: Gateway,
    model: ServedModel,
    request: ScoreRequest | ClassifyRequest,
    kind: type[_Result],
    body: PoolingFields,
    id_prefix: str,
) -> tuple[list[_Result], Body]:
    """The results in the order of their inputs, and what every reply has."""
    results: list[_Result] = []
    reply: Body = {"id": f"{id_prefix}-{body.request_id or uuid.uuid4().hex}", "object": "list"}
    reply |= {"created": int(time.time()), "model": model.name}
    with gateway.call(model, request) as call:
        async for event in call:
            if isinstance(event, kind):
                results.append(event)
            elif isinstance(event, Done):
                reply |= usage_fields(event, body.return_stage_metrics)
    reply["usage"] = {name: reply["usage"][name] for name in ("prompt_tokens", "total_tokens")}
    return sorted(results, key=lambda each: each.index), reply


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else given
