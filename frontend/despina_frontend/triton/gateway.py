"""The routes' one way to the models: it resolves model names, starts calls and owns those that are open."""

import asyncio
import logging
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from fastapi import Request
from msgspec.structs import replace
from opentelemetry.trace import Tracer

from despina_frontend.metrics import OPEN_CALLS, CallMetrics
from despina_frontend.middleware.auth import in_batch, scheduled_owner
from despina_frontend.tracing import CallTrace
from despina_frontend.triton.aliases import DEFAULT, OPENAI_IMAGE_NAMES, Aliases, stands_in_for_openai
from despina_frontend.triton.calls import Call, Uploads, cancel_work
from despina_frontend.triton.replicas import Replica, ReplicaGroup, ReplicaPool, any_serving, not_ready
from despina_frontend.triton.routing import holders_of, route
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, cannot_honour, unavailable
from despina_wire.logs import printable, prompt_log
from despina_wire.requests import ChatRequest, CompletionRequest, TokenizeRequest
from despina_wire.sampling import Lora, Sampling
from despina_wire.tts import SpeechParams
from despina_wire.turn import VadRequest


class Gateway:
    def __init__(self, tritons: Iterable[str], aliases: Aliases | None = None, tracer: Tracer | None = None) -> None:
        """Each of `tritons` is HOST:PORT."""
        self.aliases = aliases or Aliases({}, ())
        self._tracer = tracer
        self._pool = ReplicaPool(tritons)
        self._calls: set[Call] = set()
        OPEN_CALLS.set_function(lambda: self.open_calls)

    @property
    def replicas(self) -> list[Replica]:
        return self._pool.replicas

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    async def models(self) -> list[ServedModel]:
        """Polled afresh."""
        await self._pool.refresh()
        return self._pool.models

    async def listing(self) -> list[ServedModel]:
        """The models, and each again under the aliases that it has."""
        models = await self.models()
        aliases = self.aliases.listed(models)
        return [*(model for model in models if model.id not in aliases), *self._under_aliases(models)]

    async def require_ready(self, *, wholly: bool = True) -> list[ServedModel]:
        """Each model needs one replica that has it. Without `wholly`, any serving replica is enough."""
        models = await self.models()
        if not wholly and any_serving(self.replicas):
            return models
        for group in self._pool.groups:
            if not group.is_known:
                raise self._unknown_group_error(group)
        for model in models:
            holders = [replica for replica in self.replicas if replica.record_of(model)]
            if not any_serving(holders):
                raise not_ready(holders)
            if model.is_missed:
                raise unavailable(model.fault)
        return models

    async def find(self, name: str, job: str, beside: ServedModel | None = None) -> ServedModel:
        """The model may not be loaded yet; a call loads it. A default is a model on `beside`'s Triton, if possible."""
        models = await self._recent_models()
        capable, target = self._for_job(job, beside), self._target(name)
        if named := [model for model in capable if target in (DEFAULT, model.id)]:
            return self._as_named(named[0], name)
        if not any_serving(self.replicas):  # Only a serving replica lists its adapters.
            raise not_ready(self.replicas)
        if model := next((model for model in models if model.id == target), None):
            hint = "video is made in a chat" if "video" in model.jobs else "/v1/models lists its jobs"
            raise RequestError(f"The model '{name}' does not serve {job}; {hint}.", "model")
        if group := next((group for group in self._pool.groups if not group.is_known), None):  # It may have the model.
            raise self._unknown_group_error(group)
        if not capable:
            raise RequestError(f"No model is served for {job}.", "model", status=404, code="model_not_found")
        raise model_not_found(name, [*capable, *self._under_aliases(models)], target)

    async def find_chat_model(self, name: str, request: ChatRequest) -> ServedModel:
        """If a request with media names no model, it gets the first that can take them."""
        return self._as_named(await self._chat_model(name, request), name)

    async def _chat_model(self, name: str, request: ChatRequest) -> ServedModel:
        model = await self.find(name, "chat")
        is_default = self._target(name) == DEFAULT
        if "audio" not in model.jobs and (hearing := self._hearing_model(is_default, model, request)):
            return hearing
        if request.speech and is_default and not self._for_job("speech"):
            model = next(iter(self._for_job("voice")), model)
        param = _first_param(request, "image", "video")
        if not param or "vision" in model.jobs:
            return model
        vision_models = self._for_job("vision")
        if vision_models and is_default:
            return vision_models[0]
        remedy = f"use {', '.join(each.id for each in vision_models)}" if vision_models else "no served model does"
        cause = model.description and model.description.why_no_images
        since = f", since {cause}" if cause else ""
        message = f"The model '{model.id}' does not take images or video, as in '{param}'{since}; {remedy}."
        raise RequestError(message, param)

    async def find_transcriber(self, name: str) -> ServedModel:
        """Whisper, or else a chat model that hears."""
        return await self._find_either(name, "transcription", "audio")

    async def find_voices(self, name: str) -> ServedModel:
        """A speech model, or else a chat model that speaks by itself."""
        return await self._find_either(name, "speech", "voice")

    async def find_scorer(self, name: str) -> ServedModel:
        """A cross-encoder, or else an embedding model, which scores by cosine."""
        return await self._find_either(name, "score", "embedding")

    async def find_classifier(self, name: str) -> ServedModel:
        """A reranker classifies too, with its one label, but is the last choice of a request that names no model."""
        model = await self.find(name, "classify")
        labelling = (each for each in self._for_job("classify") if "score" not in each.jobs)
        return self._as_named(next(labelling, model), name) if self._target(name) == DEFAULT else model

    async def find_image_model(self, name: str, modalities: object) -> ServedModel | None:
        """The image or video model that a chat request is meant for. None if it is meant for a language model."""
        models = await self._recent_models()
        image_models = [model for model in models if {"image", "video"} & set(model.jobs)]
        if (target := self._target(name)) != DEFAULT:
            return next((self._as_named(model, name) for model in image_models if model.id == target), None)
        for job in ("video", "image"):
            if isinstance(modalities, list) and job in modalities and self._for_job(job):
                return await self.find(name, job)
        if name in OPENAI_IMAGE_NAMES:
            return await self.find(name, "image")
        return self._as_named(image_models[0], name) if image_models and not self._for_job("chat") else None

    def call(
        self,
        model: ServedModel,
        request: msgspec.Struct,
        then: ServedModel | None = None,
        *,
        call_id: str = "",
        stream: bool = False,
        uploads: Uploads | None = None,
    ) -> Call:
        """Start a call, which its caller must close. `then` takes `model`'s answer.

        `stream` says that the client gets the events as they come.
        """
        if stands_in_for_openai(model.name, model) and (param := _token_ids_param(request)):
            cause = f"under the name '{model.name}' its token ids would be OpenAI's, which '{model.id}' does not share"
            raise cannot_honour(param, f"{cause}; to send that model's own, name it by its id")
        if hasattr(request, "owner"):
            request.owner = scheduled_owner()
        if model.parent and isinstance(request, Sampling):
            lora = request.lora or Lora(name=model.id)
            request = replace(request, lora=replace(lora, other_names=[*lora.other_names, model.id]))
        is_notable = not isinstance(request, VadRequest)  # Many of those come each second.
        if is_notable and prompt_log.isEnabledFor(logging.INFO):
            logged = msgspec.json.encode(request, enc_hook=lambda blob: f"({len(blob.data)} bytes)")
            prompt_log.info("To '%s': %s", model.id, printable(logged.decode()))
        targets = route(self.replicas, [*self._path(model, request), *([then] if then else [])], request)
        metrics = CallMetrics((then or model).id, is_live=not in_batch.get())
        trace = CallTrace(self._tracer, then or model, request) if self._tracer and is_notable else None
        call = Call(call_id or uuid.uuid4().hex, request, targets, metrics, trace, stream=stream, uploads=uploads)
        self._calls.add(call)
        call.task.add_done_callback(lambda _: self._calls.discard(call))
        return call

    async def cancel_orphan(self, name: str, job: str, call_id: str) -> None:
        """Triton goes on with the calls of a frontend that was killed, until it is told."""
        with suppress(RequestError):
            models = [await self.find(name, job)]
            await asyncio.gather(*(cancel_work(each, models, call_id) for each in self.replicas if each.is_up))

    async def close(self) -> None:
        """End every open reply with an error, and stop its work."""
        for call in self._calls:
            call.close(unavailable("The server is shutting down.").event)
        if self._calls:
            await asyncio.wait([call.task for call in self._calls], timeout=3)
        await self._pool.close()

    async def _recent_models(self) -> list[ServedModel]:
        """While a replica is serving, polling is fresh enough. Otherwise one may have come up since the last poll."""
        return self._pool.models if any_serving(self.replicas) else await self.models()

    async def _find_either(self, name: str, job: str, other_job: str) -> ServedModel:
        await self._recent_models()
        target = self._target(name)
        is_chosen = target == DEFAULT and not self._for_job(job)
        is_other = any(is_chosen or model.id == target for model in self._for_job(other_job))
        return await self.find(name, other_job if is_other else job)

    def _under_aliases(self, models: list[ServedModel]) -> Iterator[ServedModel]:
        for name, target in self.aliases.listed(models).items():
            if model := next((model for model in models if target in (DEFAULT, model.id)), None):
                yield replace(model, alias=name)

    def _target(self, name: str) -> str:
        return self.aliases.target(name, self._pool.models)

    def _as_named(self, model: ServedModel, name: str) -> ServedModel:
        return replace(model, alias=name) if self.aliases.is_alias(name, self._pool.models) else model

    def _for_job(self, job: str, beside: ServedModel | None = None) -> list[ServedModel]:
        """The models that can do the job. Those that share a Triton with `beside` come first."""
        capable = [model for model in self._pool.models if job in model.jobs]
        return sorted(capable, key=lambda model: not holders_of(self.replicas, [beside, model])) if beside else capable

    def _hearing_model(self, is_default: bool, deaf: ServedModel, request: ChatRequest) -> ServedModel | None:
        """The model that takes a request in place of one that cannot hear it, even through Whisper."""
        wants_tracks = bool(request.mm_processor_kwargs.get("use_audio_in_video"))
        if not (wants_tracks or (request.has_attachment("audio") and not self._for_job("transcription"))):
            return None
        hearing = self._for_job("audio")
        if hearing and is_default:
            return hearing[0]
        remedy = f"use {', '.join(each.id for each in hearing)}" if hearing else "no served model does"
        if wants_tracks:
            raise cannot_honour("use_audio_in_video", f"the model '{deaf.id}' does not hear; {remedy}")
        if hearing and (param := _first_param(request, "audio")):
            cause = "and no model is served to transcribe for it"
            raise RequestError(f"The model '{deaf.id}' does not take sound, as in '{param}', {cause}; {remedy}.", param)
        return None

    def _unknown_group_error(self, group: ReplicaGroup) -> RequestError:
        if not self._pool.groups[1:]:
            return not_ready(group.replicas)
        return unavailable(f"The Triton at {group.name} has yet to say what it serves.")

    def _path(self, model: ServedModel, request: msgspec.Struct) -> list[ServedModel]:
        """The models that the request passes, in order."""
        counted = request.prompt if isinstance(request, TokenizeRequest) else None
        hears = "audio" in model.jobs
        if isinstance(counted, ChatRequest) and not hears and (param := _first_param(counted, "audio")):
            raise RequestError("Audio has no tokens until it is transcribed; send its transcript.", param)
        if not isinstance(request, ChatRequest):
            return [model]
        audio_param = _first_param(request, "audio")
        before = [self._first("transcription", audio_param, model)] if audio_param and not hears else []
        return [*before, model, *self._speaker(model, request.speech)]

    def _speaker(self, model: ServedModel, speech: SpeechParams | None) -> list[ServedModel]:
        """The model that reads a reply aloud, if it is to be spoken, and its own model has no voice."""
        if speech is None or "voice" in model.jobs:
            return []
        voiced = [f"use {each.id}" for each in self._for_job("voice")]
        if speech.sampling:
            remedy = " or ".join(["leave it out", *voiced])
            raise cannot_honour("sampling_params_list[1]", f"the model '{model.id}' has no talker; {remedy}")
        if not (readers := self._for_job("speech", model)):
            remedy = ", or ".join(["ask for text", *voiced, "serve one beside it, such as rhasspy/piper-voices"])
            cause = f"The model '{model.id}' cannot speak, and 'modalities' needs a model for speech"
            raise RequestError(f"{cause}, of which none is served; {remedy}.", "modalities")
        return readers[:1]

    def _first(self, job: str, param: str, beside: ServedModel) -> ServedModel:
        if capable := self._for_job(job, beside):
            return capable[0]
        raise RequestError(f"'{param}' needs a model for {job}, and none is served.", param)


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def model_not_found(name: str, served: list[ServedModel], target: str = "") -> RequestError:
    missing = f"is an alias of '{target}', which is not served" if target and target != name else "is not served"
    message = f"The model '{name[:200]}' {missing}. Served: {', '.join(model.name for model in served)}."
    return RequestError(message, "model", status=404, code="model_not_found")


def _token_ids_param(request: msgspec.Struct) -> str | None:
    """The first of OpenAI's fields in which the request has token ids."""
    if isinstance(request, CompletionRequest) and not all(isinstance(each, str) for each in request.prompt):
        return "prompt"
    return "logit_bias" if isinstance(request, Sampling) and request.logit_bias else None


def _first_param(request: ChatRequest, *kinds: str) -> str | None:
    """The field of the first attachment of these kinds."""
    return next(
        (each.param for message in request.messages for each in message.attachments if each.kind in kinds), None
    )
