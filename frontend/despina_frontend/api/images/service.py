"""Run an image request through its ensemble, with a language model in front if the request asks for one."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Request
from msgspec.structs import replace

from despina_frontend.api.images.rewriting import Rewriting
from despina_frontend.media import loader_of
from despina_frontend.middleware.auth import scheduled_owner
from despina_frontend.triton.gateway import Gateway, gateway_of
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError
from despina_wire.events import Delta, Done, Event, Failed
from despina_wire.images import GeneratedImage, ImageLora, ImageRequest, RevisedPrompt


@dataclass(frozen=True)
class ImageJob:
    request: ImageRequest
    rewriting: Rewriting | None
    client_names: dict[str, str]
    """For each field of `request` that the client set under another name, that name."""


@dataclass
class ImageResult:
    """A reply's events, folded."""

    images: list[GeneratedImage] = field(default_factory=list)
    cot_output: str = ""
    """All that the language model wrote."""
    revised_prompt: str | None = None
    done: Done = field(default_factory=Done)

    def add(self, event: Event) -> None:
        match event:
            case Delta():
                self.cot_output += event.reasoning + event.text
            case RevisedPrompt(prompt):
                self.revised_prompt = prompt
            case GeneratedImage(preview=None):
                self.images.append(event)
            case Done():
                self.done = event


async def generate_images(
    http: Request, model: ServedModel, job: ImageJob, stream: bool
) -> AsyncGenerator[Event, None]:
    gateway, request, rewriting = gateway_of(http), _with_model_as_lora(job.request, model), job.rewriting
    try:
        language_model = rewriting and await _find_language_model(gateway, rewriting, model)
        await loader_of(http).load_files(request.attachments)
        if rewriting and language_model:
            await _validate(gateway, model, request, rewriting)
            request.owner = scheduled_owner()  # It travels inside the chat, where the gateway does not look.
            prompt_param = job.client_names.get("prompt", "prompt")
            chat = rewriting.chat_request(request, http.headers, prompt_param, "vision" in language_model.jobs)
            call = gateway.call(language_model, chat, model, stream=stream)
        else:
            call = gateway.call(model, request, stream=stream)
        with call as events:
            async for event in events:
                yield event
    except RequestError as error:
        raise RequestError.from_event(_blaming_client_field(error.event, job.client_names)) from None


async def collect(events: AsyncGenerator[Event, None]) -> ImageResult:
    result = ImageResult()
    async with aclosing(events):
        async for event in events:
            result.add(event)
    return result


def _with_model_as_lora(request: ImageRequest, model: ServedModel) -> ImageRequest:
    """A request whose `model` is an adapter has that one too. A scale with no name is its scale."""
    if not model.parent or any(model.id in lora.names for lora in request.lora):
        return request
    if len(request.lora) == 1 and request.lora[0] == ImageLora(scale=request.lora[0].scale):
        return replace(request, lora=[replace(request.lora[0], names=[model.id])])
    return replace(request, lora=[ImageLora(names=[model.id]), *request.lora])


async def _find_language_model(gateway: Gateway, rewriting: Rewriting, image_model: ServedModel) -> ServedModel:
    try:
        return await gateway.find(rewriting.model, "chat", image_model)
    except RequestError as error:
        if error.event.param != "model":
            raise
        raise RequestError(f"'{rewriting.param}' needs a language model. {error}", rewriting.param) from None


async def _validate(gateway: Gateway, model: ServedModel, request: ImageRequest, rewriting: Rewriting) -> None:
    """The image stages come after the language model, and would otherwise refuse only once a stream had begun."""
    # A prompt that is to be replaced may be longer than the image model reads.
    prompt = request.prompt if rewriting.task == "think" else request.prompt.strip()[:1]
    with gateway.call(model, replace(request, only_check=True, prompt=prompt)) as call:
        async for _ in call:
            pass


def _blaming_client_field(event: Failed, client_names: dict[str, str]) -> Failed:
    """The stages know only the wire's names."""
    if not (name := client_names.get(event.param or "")):
        return event
    return replace(event, param=name, message=f"{event.message} In this request, '{name}' sets '{event.param}'.")
