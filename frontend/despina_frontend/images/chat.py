"""A chat with a model that makes pictures or video."""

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
from despina_frontend.images.uploads import MASK_FIELDS, read_files
from despina_frontend.messages import read_messages
from despina_frontend.parsing import ReplyOptions
from despina_frontend.unsupported import COMPLETION_ONLY_FIELDS, Unsupported, plain_fields, refuse_unsupported
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, Delta
from despina_wire.image_events import Picture

_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "top_n_sigma", "presence_penalty", "frequency_penalty", "min_tokens"), (0,)),
    **plain_fields("max_tokens max_completion_tokens logit_bias stop stop_token_ids repetition_detection"),
    "top_k": (0, -1),
    "ignore_eos": (False,),
}
"""They go to the language model, if there is one."""
_TEXT_ONLY: Unsupported = {
    "that with a model that makes pictures": {
        **plain_fields(
            "tools functions audio documents chat_template chat_template_kwargs mm_processor_kwargs resize_shape "
            "reasoning_effort thinking_budget thinking_start_token thinking_end_token prompt_logprobs prediction "
            "web_search_options suffix output_path output_dir"
        ),
        **dict.fromkeys(("logprobs", "top_logprobs", "echo", "continue_final_message", "add_special_tokens"), (0,)),
        **dict.fromkeys(("return_token_ids", "enable_thinking", "partial_images"), (0,)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("add_generation_prompt", "include_reasoning", "best_of"), (1,)),
        "response_format": ({"type": "text"}, "b64_json"),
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
    async with aclosing(make(request, model, _read(request, body, model))) as events:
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
    """The last message is the prompt. An image model has no memory of those before it."""
    refuse_unsupported(body, _TEXT_ONLY)
    modalities = body.get("modalities", [])
    if not isinstance(modalities, list) or any(each not in ("text", *model.jobs) for each in modalities):
        raise RequestError(f"'modalities' asks for what the model '{model.id}' does not make.", "modalities")
    messages = read_messages(body.get("messages"))
    last = messages[-1]
    if last["role"] != "user":
        raise RequestError("The last of the 'messages' is the prompt, and must be the user's.", "messages")
    for attachment in last["attachments"]:
        if attachment.kind != "image":
            raise RequestError(
                f"This model takes only text and pictures, unlike '{attachment.param}'.", attachment.param
            )
    fields = body | {"prompt": last["content"], "allows_video": True}
    files = {name: read_files(body, name) for name in MASK_FIELDS} | {"images": last["attachments"]}
    if read_rewriting(body) is None:
        refuse_unsupported(
            body, {"sampling text with a model that makes pictures, unless 'bot_task' is set": _SAMPLING}
        )
    elif not (body.get("system_prompt") or body.get("use_system_prompt")):
        fields["system_prompt"] = "\n".join(
            each["content"] for each in messages if each["role"] in ("system", "developer")
        )
    order = read_order(fields, files, request.headers, {name: body[name] for name in _SAMPLING if name in body})
    order.origins.update(prompt="messages", image="messages")
    return order


def _reasoning(text: str) -> Body:
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _part(picture: Picture) -> Body:
    kind = "video_url" if picture.format == "mp4" else "image_url"
    return {"type": kind, kind: {"url": f"data:{media_type(picture)};base64,{encoded(picture)}"}} | about(picture)
