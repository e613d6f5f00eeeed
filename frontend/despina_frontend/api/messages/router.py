"""The routes under /messages."""

from collections.abc import AsyncGenerator
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from typing_extensions import TypedDict

from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.messages.schema import MessagesRequest
from despina_frontend.api.messages.stream import FRAMING, AnthropicMessage, MessageBuilder
from despina_frontend.api.openapi import describe
from despina_frontend.api.schema import read_request
from despina_frontend.api.tokenize import run_tokenizer
from despina_frontend.http.body import Body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_frontend.http.delivery import Delivery
from despina_frontend.media import loader_of
from despina_frontend.triton.gateway import gateway_of
from despina_wire.errors import RequestError
from despina_wire.requests import ChatRequest, TokenizeRequest

router = APIRouter(prefix="/messages")

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}


class MessageTokenCount(TypedDict):
    input_tokens: int


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str


@router.post(
    "",
    summary="Create a message, as in Anthropic's API",
    openapi_extra=describe(
        json=MessagesRequest, returns=AnthropicMessage, events=True, fails=AnthropicError, example=_EXAMPLE
    ),
)
async def create_message(request: Request) -> Response:
    body = await read_request(request, MessagesRequest, with_files=True)
    chat = await in_thread_if_large(lambda: body.to_wire(request.headers))
    return Delivery(_reply(request, chat, body.reply_options(), body.shows_thinking), body.stream, FRAMING)


@router.post(
    "/count_tokens",
    summary="Count a message's input tokens",
    openapi_extra=describe(json=MessagesRequest, returns=MessageTokenCount, fails=AnthropicError, example=_EXAMPLE),
)
async def count_tokens(request: Request) -> Response:
    body = await read_request(request, MessagesRequest, with_files=True)
    chat = await in_thread_if_large(lambda: body.to_wire(request.headers, is_counted=True))
    answer, _ = await run_tokenizer(request, body.model, TokenizeRequest(prompt=chat))
    return JSONResponse(MessageTokenCount(input_tokens=len(answer.token_ids)))


@router.api_route("/batches", methods=["GET", "POST"], include_in_schema=False)
@router.api_route("/batches/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
async def refuse_batches() -> None:
    raise RequestError("Anthropic's message batches are not served.", status=501, code="not_implemented")


async def _reply(
    request: Request, chat: ChatRequest, options: ReplyOptions, shows_thinking: bool
) -> AsyncGenerator[Body, None]:
    """A stream's events, or the one message that they fold into."""
    gateway = gateway_of(request)
    model = await gateway.find_chat_model(options.model, chat)
    await loader_of(request).load(chat)
    builder = MessageBuilder(chat, options, model.name, shows_thinking)
    with gateway.call(model, chat, stream=options.stream) as call:
        async for event in call:
            for body in builder.add(event):
                if options.stream:
                    yield body
    if not options.stream:
        yield builder.message
