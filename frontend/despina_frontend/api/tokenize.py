"""/tokenize and /detokenize."""

from contextlib import suppress
from typing import Self

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import model_validator
from typing_extensions import TypedDict

from despina_frontend.api.chat.audio_ids import AudioIds
from despina_frontend.api.chat.schema import ChatCompletionRequest
from despina_frontend.api.openapi import describe
from despina_frontend.api.sampling import merge_alias
from despina_frontend.api.schema import FieldError, Schema, TokenIds, parse, read_request
from despina_frontend.http.body import read_body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_frontend.media import loader_of
from despina_frontend.triton.gateway import Gateway, gateway_of
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.events import Tokenized
from despina_wire.requests import ChatRequest, DetokenizeRequest, TokenizeRequest

router = APIRouter()


class TokenizeText(Schema):
    table = "tokenize"

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    """True by default, but false for `content`, as in llama.cpp."""
    content: str | None = None
    """llama.cpp's name for `prompt`."""
    add_special: bool | None = None

    @model_validator(mode="after")
    def _merge_aliases(self) -> Self:
        merge_alias(self, "add_special", "add_special_tokens", self.add_special)
        if self.add_special_tokens is None:
            self.add_special_tokens = self.prompt is not None
        merge_alias(self, "content", "prompt", self.content)
        if self.prompt is None:
            raise FieldError("or 'messages' is required", "prompt")
        return self


class TokenizeChat(ChatCompletionRequest):
    table = "tokenize_chat"


class DetokenizeBody(Schema):
    table = "detokenize"

    model: str = ""
    tokens: TokenIds


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizedText(TypedDict):
    prompt: str


@router.post(
    "/tokenize",
    summary="Turn text into tokens",
    openapi_extra=describe(json=TokenizeText | TokenizeChat, returns=Tokens, example={"prompt": "Hello!"}),
)
async def tokenize(request: Request) -> JSONResponse:
    raw = await read_body(request, with_files=True)
    if "messages" in raw:
        chat = await in_thread_if_large(lambda: parse(TokenizeChat, raw))
        await AudioIds(request).resolve(chat.messages)
        name = chat.model
        job = TokenizeRequest(prompt=await in_thread_if_large(lambda: chat.to_wire(request.headers)))
    else:
        text = parse(TokenizeText, raw)
        name = text.model
        job = TokenizeRequest(prompt=text.prompt or "", add_special_tokens=bool(text.add_special_tokens))
    answer, context_length = await run_tokenizer(request, name, job)
    return JSONResponse(Tokens(tokens=answer.token_ids, count=len(answer.token_ids), max_model_len=context_length))


@router.post(
    "/detokenize",
    summary="Turn tokens into text",
    openapi_extra=describe(json=DetokenizeBody, returns=DetokenizedText, example={"tokens": [1, 2, 3]}),
)
async def detokenize(request: Request) -> JSONResponse:
    body = await read_request(request, DetokenizeBody)
    answer, _ = await run_tokenizer(request, body.model, DetokenizeRequest(tokens=body.tokens))
    return JSONResponse(DetokenizedText(prompt=answer.text))


async def run_tokenizer(request: Request, name: str, job: TokenizeRequest | DetokenizeRequest) -> tuple[Tokenized, int]:
    """The stage's answer, and the model's context length."""
    gateway = gateway_of(request)
    chat = job.prompt if isinstance(job, TokenizeRequest) else None
    if isinstance(chat, ChatRequest) and chat.has_attachment("image", "video", "audio"):
        model = await gateway.find_chat_model(name, chat)
        await loader_of(request).load(chat)
    else:
        model = await _find_model(gateway, name)
    with gateway.call(model, job) as call:
        (answer,) = [event async for event in call if isinstance(event, Tokenized)]
    loaded = model.description or (await _find_model(gateway, model.id)).description
    assert loaded is not None
    return answer, loaded.context_length


async def _find_model(gateway: Gateway, name: str) -> ServedModel:
    """A language model, or failing that an embedding model, a reranker or a classifier."""
    try:
        return await gateway.find(name, "completion")
    except RequestError:
        for job in ("embedding", "score", "classify"):
            with suppress(RequestError):
                return await gateway.find(name, job)
        raise
