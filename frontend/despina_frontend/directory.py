"""The frontend's copy of the catalogue, and the model that a request means."""

import time

from msgspec.structs import replace

from despina_wire.catalogue import Catalogue, Lease, ServedModel
from despina_wire.client import TritonClient
from despina_wire.errors import RequestError, unavailable

_FRESH_SECONDS = 5.0
IMAGE_NAMES = (
    *("dall-e-2", "dall-e-3", "chatgpt-image-latest"),
    *("gpt-image-1", "gpt-image-1-mini", "gpt-image-1.5", "gpt-image-2", "gpt-image-2-2026-04-21"),
)
_OPENAI_NAMES = (
    *("whisper-1", "gpt-transcribe", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"),
    *("tts-1", "tts-1-hd", "gpt-4o-mini-tts"),
    *("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002"),
    *IMAGE_NAMES,
)
_FIRST_SERVED = ("", "default", *_OPENAI_NAMES)
"""Names that stand for the first model served for a job."""


class Directory:
    def __init__(self, client: TritonClient) -> None:
        self._client = client
        self._catalogue = Catalogue([])
        self._fresh_until = 0.0

    @property
    def may_unload(self) -> bool:
        return self._catalogue.may_unload

    @property
    def models(self) -> list[ServedModel]:
        """As of the last answer. Adapters come last."""
        bases = self._catalogue.models
        return [*bases, *(adapter for base in bases for adapter in _adapters(base))]

    async def refresh(self) -> None:
        await self.send(None)

    async def freshen(self) -> None:
        if time.monotonic() >= self._fresh_until:
            await self.refresh()

    async def send(self, lease: Lease | None) -> str:
        """Returns the lease's ensemble, once that is loaded."""
        try:
            self._catalogue = answer = await self._client.catalogue(lease)
        except RequestError:
            self._fresh_until = 0.0
            raise
        self._fresh_until = time.monotonic() + _FRESH_SECONDS if answer.has_started else 0.0
        if answer.refused:
            raise RequestError.from_event(answer.refused)
        return answer.granted

    async def require_ready(self) -> None:
        await self.refresh()
        self._require_started()
        for model in self.models:
            if model.loads_at_start and model.failure:  # Also while it is tried again.
                raise unavailable(f"The model '{model.id}' cannot load: {model.failure}")

    async def find(self, name: str, job: str) -> ServedModel:
        await self.freshen()
        able = self.able(job)
        if named := [model for model in able if model.id == name] or (able if name in _FIRST_SERVED else []):
            return named[0]
        self._require_started()  # Adapters are listed only then.
        for model in (model for model in self.models if model.id == name):
            hint = "video is made in a chat" if "video" in model.jobs else "/v1/models lists its jobs"
            raise RequestError(f"The model '{name}' does not serve {job}; {hint}.", "model")
        if not able:
            raise RequestError(f"No model is served for {job}.", "model", status=404, code="model_not_found")
        raise model_not_found(name, able)

    def able(self, job: str) -> list[ServedModel]:
        return [model for model in self.models if job in model.jobs]

    def _require_started(self) -> None:
        if not self._catalogue.has_started:
            raise unavailable("The server is loading its models.")


def is_alias(name: str) -> bool:
    return name in _FIRST_SERVED


def model_not_found(name: str, served: list[ServedModel]) -> RequestError:
    message = f"The model '{name[:200]}' is not served. Served: {', '.join(model.id for model in served)}."
    return RequestError(message, "model", status=404, code="model_not_found")


def _adapters(base: ServedModel) -> list[ServedModel]:
    return [replace(base, id=name, parent=base.id) for name in (base.description.adapters if base.description else ())]
