"""The stage that runs a language model, and marks its events for a later stage that speaks or draws them."""

import os
import uuid
from typing import Any

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.engine import Engine, Job
from despina_backends.llm.engine import LLMEngine
from despina_backends.llm.loading import load_engine
from despina_backends.llm.models.families import hidden_layer
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.task import Task
from despina_backends.omni.thinker import ThinkerEngine
from despina_backends.stages.adapter import EngineStage
from despina_backends.stages.base import Reply
from despina_wire.changes import STAGE_SECRET_VARIABLE, AdapterChange, is_secret
from despina_wire.errors import RequestError
from despina_wire.events import Delta, Done, Event
from despina_wire.images import PromptRewrite, RewriteResult
from despina_wire.requests import DescribeRequest
from despina_wire.tts import SpokenReply


class GenerateStage(EngineStage[EngineOptions]):
    options_type = EngineOptions
    own_requests = DescribeRequest | AdapterChange

    @staticmethod
    def load_engine(options: EngineOptions) -> Engine[Any]:
        if options.engine_url:
            from despina_backends.llm.remote.engine import RemoteEngine  # It imports an HTTP client.

            return RemoteEngine(options)
        checkpoint = find_checkpoint(options.checkpoint)
        if not checkpoint.is_encoder_decoder():
            has_talker = hidden_layer(checkpoint.read("config.json")) is not None
            return load_engine(options, ThinkerEngine if has_talker else LLMEngine)
        from despina_backends.seq2seq.engine import load_seq2seq_engine  # It imports torch.

        return load_seq2seq_engine(checkpoint, options)

    def load(self, parameters: dict[str, str]) -> None:
        self._is_remote = bool(parameters.get("engine_url"))
        super().load(parameters)

    def peak_memory_bytes(self) -> int:
        return 0 if self._is_remote else super().peak_memory_bytes()

    def submit(self, request: Any, reply: Reply, num_bytes: int = 0) -> None:
        if not isinstance(request, AdapterChange):
            super().submit(request, reply, num_bytes)
        elif not is_secret(request.secret, os.environ.get(STAGE_SECRET_VARIABLE, "")):
            raise RequestError("Adapters are changed through /admin/models.", status=403, code="forbidden")
        elif isinstance(self.engine, LLMEngine):
            self.engine.change_adapter(request.name, request.path, Job(reply))
        else:
            raise RequestError("This engine takes no adapters while it runs.", status=501)

    def new_job(self, request: Task, reply: Reply, num_bytes: int) -> Job:
        if request.brief:
            return _ImagePromptJob(reply, request.brief)
        if request.speech is not None and not isinstance(self.engine, ThinkerEngine):
            return _SpokenJob(reply, SpokenReply(uuid.uuid4().hex, request.speech, request.sampling.owner))
        return Job(reply)


class _SpokenJob(Job):
    """Leads each batch of events with `SpokenReply`, by which the TTS stage knows the reply."""

    def __init__(self, reply: Reply, aloud: SpokenReply) -> None:
        super().__init__(reply)
        self._aloud = aloud

    def emit(self, events: list[Event]) -> None:
        super().emit([self._aloud, *events])


class _ImagePromptJob(Job):
    """Sends the whole answer again just before `Done`, so that the image stage keeps nothing between two batches."""

    def __init__(self, reply: Reply, brief: PromptRewrite) -> None:
        super().__init__(reply)
        self._brief = brief
        self._texts: list[str] = []

    def emit(self, events: list[Event]) -> None:
        self._texts += [event.text for event in events if isinstance(event, Delta)]
        *earlier, last = events
        super().emit(
            [*earlier, RewriteResult(self._brief, "".join(self._texts)), last] if isinstance(last, Done) else events
        )
