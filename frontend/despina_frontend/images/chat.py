"""A chat with a model that makes pictures or video."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request

from despina_frontend.accounting import accounts
from despina_frontend.body import Body
from despina_frontend.images.fields import Order, read_order
from despina_frontend.images.making import Made, make
from despina_frontend.images.outputs import media_type
from despina_frontend.images.replies import about, encoded, rewritten
from despina_frontend.images.rewriting import read_rewriting
from despina_frontend.images.uploads import PICTURE_FIELDS, read_masks
from despina_frontend.messages import read_messages
from despina_frontend.parsing import ReplyOptions
from despina_frontend.unsupported import COMPLETION_ONLY_FIELDS, Unsupported, plain_fields, refuse_unsupported
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, Delta
from despina_wire.image_events import Picture

_TEXT_ONLY: Unsupported = {
    "the features of text replies with an image model": {
        **plain_fields(
            "tools functions audio documents chat_template chat_template_kwargs mm_processor_kwargs resize_shape "
            "reasoning_effort thinking_budget thinking_start_token thinking_end_token prompt_logprobs prediction "
            "web_search_options suffix"
        ),
        **dict.fromkeys(("logprobs", "top_logprobs", "echo", "continue_final_message", "add_special_tokens"), (0,)),
        **dict.fromkeys(("return_token_ids", "enable_thinking"), (0,)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("add_generation_prompt", "include_reasoning", "best_of"), (1,)),
        "response_format": ({"type": "text"}, "b64_json"),
    },
    "pictures outside a message's content": plain_fields(" ".join(PICTURE_FIELDS)),
    "the image routes' forms of reply in a chat": {
        "partial_images": (0,),
        **plain_fields("output_path output_dir stream_format"),
    },
    **COMPLETION_ONLY_FIELDS,
}


async def reply_in_pictures(
    request: Request, body: Body, model: ServedModel, options: ReplyOptions
) -> AsyncGenerator[Body, None]:
    """A stream's chunks, or the one body that they fold into. What a language model writes first is the reasoning."""
    head: Body = {
        "id": f"chatcmpl-{options.request_id or uuid.uuid4().hex}",
        "object": "chat.completion.chunk" if options.stream else "chat.completion",
        "created": int(time.time()),
        "model": model.id,
    }

    def reply(message: Body, finish_reason: str | None = None) -> Body:
        choice = {"index": 0, "finish_reason": finish_reason, "logprobs": None}
        return head | {"choices": [choice | {"delta" if options.stream else "message": message}]}

    made = Made()
    async with aclosing(make(request, model, _read(request, body, model), options.stream)) as events:
        async for event in events:
            made.add(event)
            if options.stream and isinstance(event, Accepted):
                yield reply({"role": "assistant", "content": None, "refusal": None})
            elif options.stream and isinstance(event, Delta) and (text := event.reasoning + event.text):
                yield reply(_reasoning(text))
    parts, totals = [_part(picture) for picture in made.pictures], accounts(made.done, options.return_stage_metrics)
    if not options.stream:
        message = {"role": "assistant", "content": parts, "refusal": None} | _reasoning(made.written)
        yield reply(message, "stop") | rewritten(made) | totals
        return
    yield reply({"content": parts}, "stop") | rewritten(made)
    if options.stream_options.include_usage or options.return_stage_metrics:
        yield head | {"choices": []} | totals


def _read(request: Request, body: Body, model: ServedModel) -> Order:
    """The user's last turn is the prompt. An image model has no memory of those before it."""
    refuse_unsupported(body, _TEXT_ONLY)
    asked = body.get("modalities") or model.jobs
    if not isinstance(asked, list) or [each for each in asked if each != "text"] != model.jobs:
        raise RequestError(
            f"The model '{model.id}' makes {model.jobs[0]}, which 'modalities' does not ask for.", "modalities"
        )
    messages = read_messages(body.get("messages"))
    turn = list(itertools.takewhile(lambda message: message["role"] == "user", reversed(messages)))[::-1]
    if not turn:
        raise RequestError("The last of the 'messages' is the prompt, and must be the user's.", "messages")
    pictures = [each for message in turn for each in message["attachments"]]
    for param in (each.param for each in pictures if each.kind != "image"):
        raise RequestError(f"This model takes only text and pictures, unlike '{param}'.", param)
    fields = body | {"prompt": _text(turn, "user"), "allows_video": True}
    if read_rewriting(body) and not (body.get("system_prompt") or body.get("use_system_prompt")):
        fields["system_prompt"] = _text(messages, "system", "developer")
    order = read_order(fields, read_masks(body) | {"images": pictures}, request.headers)
    order.origins.update(prompt="messages", image="messages")
    return order


def _text(messages: list[Body], *roles: str) -> str:
    return "\n".join(message["content"] for message in messages if message["role"] in roles and message["content"])


def _reasoning(text: str) -> Body:
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _part(picture: Picture) -> Body:
    kind = "video_url" if picture.format == "mp4" else "image_url"
    return {"type": kind, kind: {"url": f"data:{media_type(picture)};base64,{encoded(picture)}"}} | about(picture)
