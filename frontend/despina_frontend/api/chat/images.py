"""A chat with a model that makes images or video."""

import itertools
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Annotated

from fastapi import Request, Response

from despina_frontend.api.chat.audio_ids import AudioIds
from despina_frontend.api.chat.messages import Messages, wire_messages
from despina_frontend.api.chat.stream import ChatFormat
from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.images.outputs import media_type
from despina_frontend.api.images.schema import MAX_PROMPT_CHARACTERS, ImageFields, MaskFields
from despina_frontend.api.images.service import ImageJob, ImageResult, generate_images
from despina_frontend.api.images.stream import b64_json, image_details, rewriting_fields
from despina_frontend.api.schema import EmptyIsAbsent, Items, parse
from despina_frontend.api.usage import usage_fields
from despina_frontend.http.body import Body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_frontend.http.delivery import Delivery
from despina_wire.catalogue import ServedModel
from despina_wire.errors import UNSUPPORTED_CODE, RequestError
from despina_wire.events import Accepted, Delta, Event
from despina_wire.images import MAX_IMAGES, GeneratedImage
from despina_wire.requests import Message

_SYSTEM_ROLES = ("system", "developer")


class ImageChatRequest(ImageFields, MaskFields, ReplyOptions):
    """A chat whose `model` makes images or video."""

    table = "image_chat"

    messages: Messages
    """The user's last turn is the prompt, and its images are edited. Only a language model in front reads the rest."""
    modalities: Annotated[Items[str] | None, EmptyIsAbsent] = None

    def to_job(self, headers: Mapping[str, str], model: ServedModel) -> ImageJob:
        if [each for each in self.modalities or model.jobs if each != "text"] != model.jobs:
            problem = f"The model '{model.id}' makes {model.jobs[0]}, which 'modalities' does not ask for."
            raise RequestError(problem, "modalities")
        messages = wire_messages(self.messages)
        dialogue = [message for message in messages if message.role not in _SYSTEM_ROLES]
        turn = list(itertools.takewhile(lambda message: message.role == "user", reversed(dialogue)))[::-1]
        if not turn:
            raise RequestError("The last of the 'messages' is the prompt, and must be the user's.", "messages")
        images = [each for message in turn for each in message.attachments]
        for param in (each.param for each in images if each.kind != "image"):
            raise RequestError(f"This model takes only text and images, unlike '{param}'.", param)
        if len(images) > MAX_IMAGES:
            raise RequestError(f"The last turn of the 'messages' may hold at most {MAX_IMAGES} images.", "messages")
        self._take_system_prompt(messages)
        job = self.job(headers, _text(turn), images=images, masks=self, history=_history(dialogue[: -len(turn)]))
        job.client_names.update(prompt="messages", image="messages")
        return job

    def _take_system_prompt(self, messages: list[Message]) -> None:
        """A system message does not call for a language model: under "You are helpful", a reply would be drawn."""
        system = {f"messages[{at}]": message for at, message in enumerate(messages) if message.role in _SYSTEM_ROLES}
        for param in (each.param for message in system.values() for each in message.attachments):
            raise RequestError(f"With this model a system message takes only text, unlike '{param}'.", param)
        if not (text := _text(system.values())).strip():
            return
        param = next(param for param, message in system.items() if message.content)
        if self.system_prompt or self.use_system_prompt not in (None, "dynamic", "custom"):
            other = "system_prompt" if self.system_prompt else "use_system_prompt"
            raise RequestError(f"'{param}' and '{other}' each give a system prompt; keep one.", param)
        if self.use_system_prompt != "custom" and not self.rewriting_param():
            remedy = "put its words in the user's message, or set 'bot_task' for a language model to follow it"
            problem = f"'{param}' is a system message, which an image model cannot follow; {remedy}."
            raise RequestError(problem, param, code=UNSUPPORTED_CODE)
        self.system_prompt = text


def _text(messages: Iterable[Message]) -> str:
    if len(text := "\n".join(message.content for message in messages if message.content)) > MAX_PROMPT_CHARACTERS:
        raise RequestError(f"A prompt in 'messages' may hold at most {MAX_PROMPT_CHARACTERS} characters.", "messages")
    return text


def _history(messages: list[Message]) -> list[Message]:
    """In place of a reply's images stands what the language model wrote for them."""
    return [
        Message(role="assistant" if message.role == "assistant" else "user", content=text)
        for message in messages
        if (text := message.content or message.reasoning)
    ]


async def image_chat_response(request: Request, raw: Body, model: ServedModel) -> Response:
    body = await in_thread_if_large(lambda: parse(ImageChatRequest, raw))
    await AudioIds(request).resolve(body.messages)
    job = await in_thread_if_large(lambda: body.to_job(request.headers, model))
    events = generate_images(request, model, job, body.stream)
    return Delivery(_reply(events, model, body.reply_options()), body.stream)


async def _reply(
    events: AsyncGenerator[Event, None], model: ServedModel, options: ReplyOptions
) -> AsyncGenerator[Body, None]:
    """A stream's chunks, or the one body that they fold into. What a language model writes first is the reasoning."""
    head = ChatFormat.head(options, model.name)

    def reply(message: Body, finish_reason: str | None = None) -> Body:
        choice = {"index": 0, "finish_reason": finish_reason, "logprobs": None}
        return head | {"choices": [choice | {"delta" if options.stream else "message": message}]}

    result = ImageResult()
    async with aclosing(events):
        async for event in events:
            result.add(event)
            if options.stream and isinstance(event, Accepted):
                yield reply({"role": "assistant", "content": None, "refusal": None})
            elif options.stream and isinstance(event, Delta) and (text := event.reasoning + event.text):
                yield reply(_reasoning(text))
    parts, totals = [_part(image) for image in result.images], usage_fields(result.done, options.return_stage_metrics)
    if not options.stream:
        message = {"role": "assistant", "content": parts, "refusal": None} | _reasoning(result.cot_output)
        yield reply(message, "stop") | rewriting_fields(result) | totals
        return
    yield reply({"content": parts}, "stop") | rewriting_fields(result)
    if options.stream_options.include_usage or options.return_stage_metrics:
        yield head | {"choices": []} | totals


def _reasoning(text: str) -> Body:
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _part(image: GeneratedImage) -> Body:
    kind = "video_url" if image.format == "mp4" else "image_url"
    return {"type": kind, kind: {"url": f"data:{media_type(image)};base64,{b64_json(image)}"}} | image_details(image)
