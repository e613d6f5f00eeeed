"""The /chat/completions route."""

from typing import Any

from fastapi import APIRouter, Request, Response

from despina_frontend.api.chat.audio_ids import AudioIds
from despina_frontend.api.chat.images import ImageChatRequest, image_chat_response
from despina_frontend.api.chat.schema import ChatCompletion, ChatCompletionRequest
from despina_frontend.api.openapi import describe
from despina_frontend.api.replies import generate_reply
from despina_frontend.api.schema import Schema, parse
from despina_frontend.http.body import read_body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_frontend.http.delivery import Delivery
from despina_frontend.triton.gateway import gateway_of

router = APIRouter()

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}


class _Target(Schema):
    """The fields that choose the model, and with it the schema of the rest."""

    model: str = ""
    modalities: Any = None


@router.post(
    "/chat/completions",
    summary="Chat with a model",
    openapi_extra=describe(
        json=ChatCompletionRequest | ImageChatRequest, returns=ChatCompletion, events=True, example=_EXAMPLE
    ),
)
async def create_chat_completion(request: Request) -> Response:
    """The model decides which schema applies: a language model's, or that of an image or video model."""
    raw = await read_body(request, with_files=True)
    target = await in_thread_if_large(lambda: parse(_Target, raw))
    if image_model := await gateway_of(request).find_image_model(target.model, target.modalities):
        return await image_chat_response(request, raw, image_model)
    body = await in_thread_if_large(lambda: parse(ChatCompletionRequest, raw))
    audio_ids = AudioIds(request)
    await audio_ids.resolve(body.messages)
    chat = await in_thread_if_large(lambda: body.to_wire(request.headers))
    return Delivery(generate_reply(request, body.reply_format(chat), audio_ids.issue), body.stream)
