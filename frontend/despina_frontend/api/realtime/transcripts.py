"""Transcribe a turn in parts, while it is still being spoken."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from despina_frontend.api.realtime.audio import as_wav
from despina_frontend.api.realtime.connection import Tasks
from despina_frontend.api.transcriptions.by_chat import transcribe_by_chat
from despina_frontend.api.transcriptions.schema import TranscriptionForm
from despina_frontend.http.body import Body
from despina_frontend.triton.gateway import Gateway
from despina_wire.asr import Transcribed, TranscriptionParams, TranscriptionRequest
from despina_wire.catalogue import ServedModel
from despina_wire.errors import logged_failure
from despina_wire.events import Done, Event, Failed, StageReport
from despina_wire.packing import Blob

_TRAILS_OFF = re.compile(
    r"(?:[,;:…—–-]|\.\.\.|\b(?:and|but|or|because|if|the|an|my|your|our|their|u+[hm]+|erm?)\.?|\ba)\Z",  # noqa: RUF001
    re.IGNORECASE,
)


def sounds_finished(text: str) -> bool:
    """Whisper ends nearly anything with a full stop, so only what clearly trails off counts as unfinished."""
    return not _TRAILS_OFF.search(text.strip())


@dataclass
class Transcript:
    """Of a turn, up to the end of one of its parts."""

    text: str = ""
    delta: str = ""
    """What the last part added."""
    language: str = ""
    logprobs: list[Body] = field(default_factory=list)
    stages: list[StageReport] = field(default_factory=list)
    failure: Failed | None = None


class Transcriber:
    """One turn's. The audio up to each pause is transcribed at once, in case the turn ends there."""

    def __init__(
        self,
        gateway: Gateway,
        model: ServedModel,
        params: TranscriptionParams,
        cache_salt: str,
        tasks: Tasks,
        on_delta: Callable[[str], None],
    ) -> None:
        self.num_kept_bytes = 0
        """How much of the turn's audio will not be transcribed again."""
        self._gateway = gateway
        self._model = model
        self._params = params
        self._cache_salt = cache_salt
        self._tasks = tasks
        self._on_delta = on_delta
        self._kept: asyncio.Task[Transcript] | None = None
        self._tentative: tuple[asyncio.Task[Transcript], int] | None = None

    def transcribe(self, pcm: bytes) -> asyncio.Task[Transcript]:
        """`pcm` is the whole turn so far. The task is cancelled by `discard`, unless `keep` comes first."""
        if self._tentative is None or self._tentative[1] != len(pcm):
            self.discard()
            self._tentative = self._tasks.start(self._run(self._kept, pcm[self.num_kept_bytes :])), len(pcm)
        return self._tentative[0]

    def keep(self) -> None:
        if self._tentative:
            (self._kept, self.num_kept_bytes), self._tentative = self._tentative, None
            self._kept.add_done_callback(self._report)

    def discard(self) -> None:
        if self._tentative:
            self._tentative[0].cancel()
        self._tentative = None

    def _report(self, task: asyncio.Task[Transcript]) -> None:
        if not task.cancelled() and task.result().delta:
            self._on_delta(task.result().delta)

    async def _run(self, before: asyncio.Task[Transcript] | None, pcm: bytes) -> Transcript:
        earlier = await asyncio.shield(before) if before else Transcript()
        if earlier.failure:
            return Transcript(failure=earlier.failure)
        # A last part may be one word, from which a language is easily mistaken.
        is_known = earlier.text and earlier.language
        fields = asdict(replace(self._params, language=earlier.language, languages=[]) if is_known else self._params)
        result = Transcript(logprobs=list(earlier.logprobs), language=earlier.language)
        try:
            async with aclosing(self._events(TranscriptionRequest(**fields, file=Blob(as_wav(pcm))))) as events:
                async for event in events:
                    if isinstance(event, Transcribed):
                        _add_window(result, event)
                    elif isinstance(event, Done):
                        result.stages = event.stages
        except Exception as error:
            return Transcript(failure=logged_failure(error))
        result.delta = result.delta if earlier.text else result.delta.lstrip()
        result.text = earlier.text + result.delta
        return result

    async def _events(self, request: TranscriptionRequest) -> AsyncGenerator[Event, None]:
        if "transcription" in self._model.jobs:
            with self._gateway.call(self._model, request) as call:
                async for event in call:
                    yield event
        else:
            form = TranscriptionForm(file=request.file, hotwords=[])
            events = transcribe_by_chat(self._gateway, self._model, form, request, None, cache_salt=self._cache_salt)
            async with aclosing(events):
                async for event in events:
                    yield event


def _add_window(transcript: Transcript, window: Transcribed) -> None:
    transcript.language = window.language or transcript.language
    for segment in window.segments:
        transcript.delta += segment.text
        transcript.logprobs += [
            {"token": each.utf8.decode(errors="replace"), "bytes": list(each.utf8), "logprob": each.logprob}
            for each in segment.logprobs
        ]
