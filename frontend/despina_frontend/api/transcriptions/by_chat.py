"""Transcribe with a chat model that hears. Its prompt stage cuts the recording into clips, and each is one chat."""

import asyncio
import math
import tempfile
import unicodedata
from collections import deque
from collections.abc import AsyncGenerator
from typing import IO

from msgspec.structs import replace

from despina_frontend.api.transcriptions.schema import TranscriptionForm
from despina_frontend.triton.calls import Call, Uploads
from despina_frontend.triton.gateway import Gateway
from despina_wire.asr import Clip, Segment, TokenLogprob, Transcribed, TranscriptionRequest
from despina_wire.catalogue import ServedModel
from despina_wire.errors import RequestError, cannot_honour
from despina_wire.events import Accepted, Delta, Done, Event, StageReport, Usage
from despina_wire.packing import Blob
from despina_wire.requests import Attachment, ChatRequest, Message
from despina_wire.sampling import FieldNames

_LANGUAGES = {
    "ar": "Arabic",
    "de": "German",
    "en": "English",
    "es": "Spanish",
    "fr": "French",
    "id": "Indonesian",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "ms": "Malay",
    "nl": "Dutch",
    "pt": "Portuguese",
    "ru": "Russian",
    "th": "Thai",
    "tr": "Turkish",
    "ur": "Urdu",
    "vi": "Vietnamese",
    "yue": "Cantonese",
    "zh": "Chinese",
}
"""Those that Qwen3-Omni was taught to hear."""
_CLIPS_AT_ONCE = 4
_SPARE_TOKENS, _TOKENS_PER_SECOND = 32, 16
"""Far more than anyone says. It ends a model that repeats itself."""
_MAX_MEMORY_BYTES = 8 << 20
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "IDEOGRAPHIC", "FULLWIDTH")


async def transcribe_by_chat(
    gateway: Gateway,
    model: ServedModel,
    form: TranscriptionForm,
    request: TranscriptionRequest,
    uploads: Uploads | None,
    *,
    cache_salt: str,
) -> AsyncGenerator[Event, None]:
    """The events that Whisper would give, with one segment for each clip."""
    _refuse_timestamps(form, model)
    transcriber = _ClipTranscriber(gateway, model, request, cache_salt)
    with tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES) as spool:
        clips = []
        with gateway.call(model, request, stream=True, uploads=uploads) as call:
            async for event in call:
                if isinstance(event, Clip):  # They come far faster than they are transcribed.
                    clips.append((replace(event, wav=b""), await asyncio.to_thread(spool.write, event.wav)))
        spool.seek(0)
        running: deque[tuple[Clip, Call | None]] = deque()
        try:
            for index, (clip, size) in enumerate(clips, 1):
                running.append((clip, await transcriber.start(clip, spool, size) if size else None))
                while running and (len(running) >= _CLIPS_AT_ONCE or index == len(clips)):
                    window = await transcriber.finish(*running[0])
                    # Only now, so that a prompt that does not fit is refused before a stream begins.
                    if not running.popleft()[0].start:
                        yield Accepted()
                    yield window
        finally:
            for _, unfinished in running:
                if unfinished:
                    unfinished.close()
    yield Done(transcriber.usage, list(transcriber.stages.values()))


class _ClipTranscriber:
    def __init__(self, gateway: Gateway, model: ServedModel, request: TranscriptionRequest, cache_salt: str) -> None:
        self._gateway, self._model, self._request, self._cache_salt = gateway, model, request, cache_salt
        given = [request.language] if request.language else request.languages
        codes = list(dict.fromkeys(_language(each, "language" if request.language else "languages") for each in given))
        self._language = codes[0] if len(codes) == 1 else ""
        spoken = " or ".join(_LANGUAGES[code] for code in codes) + " " * bool(codes)
        task = f"Translate the {spoken}speech into English text." if request.translate else ""
        self._instruction = task or f"Transcribe the {spoken}audio into text."
        hints = " ".join(filter(None, [request.prompt, ", ".join(request.keywords)]))
        self._system = "You turn speech into text. Write that text, and nothing else."
        if hints:
            self._system += f" Take spellings and style from this, but do not repeat it: {hints}"
        self._last_character = ""
        self.stages: dict[str, StageReport] = {}
        self.usage = Usage(0, 0, 0, 0.0, 0.0, 0.0)
        """These two are summed over the clips; of the usage, only the counts that a transcript reports."""

    async def start(self, clip: Clip, spool: IO[bytes], size: int) -> Call:
        sound = Attachment(kind="audio", file=Blob(await asyncio.to_thread(spool.read, size)), param="file")
        chat = ChatRequest(
            messages=[
                Message(role="system", content=self._system),
                Message(role="user", content=self._instruction, attachments=[sound]),
            ],
            temperature=self._request.temperature,
            seed=self._request.seed,
            max_tokens=_SPARE_TOKENS + math.ceil(_TOKENS_PER_SECOND * (clip.end - clip.start)),
            logprobs=0 if self._request.with_logprobs else None,
            enable_thinking=False,
            cache_salt=self._cache_salt,
            names=FieldNames(messages="prompt"),
        )
        return self._gateway.call(self._model, chat)

    async def finish(self, clip: Clip, call: Call | None) -> Transcribed:
        events: list[Event] = []
        if call:
            with call:
                events = [event async for event in call]
        for done in (event for event in events if isinstance(event, Done)):
            self._add(done)
        segment = self._segment(clip, [event for event in events if isinstance(event, Delta)])
        return Transcribed(clip.end, [segment] if segment else [], self._language)

    def _segment(self, clip: Clip, deltas: list[Delta]) -> Segment | None:
        if not (text := "".join(delta.text for delta in deltas).strip()):
            return None
        is_unspaced = all(
            unicodedata.name(each, "").startswith(_UNSPACED_SCRIPTS) for each in self._last_character + text[0]
        )
        self._last_character, tokens = text[-1], [token for delta in deltas for token in delta.tokens]
        return Segment(
            seek=round(100 * clip.start),
            start=clip.start,
            end=clip.end,
            text=text if is_unspaced else f" {text}",
            tokens=[token.id for token in tokens],
            temperature=self._request.temperature,
            avg_logprob=0,
            compression_ratio=0,
            no_speech_prob=0,
            logprobs=[TokenLogprob(token.utf8, token.logprob) for token in tokens if token.logprob is not None],
        )

    def _add(self, done: Done) -> None:
        if done.usage:
            self.usage.prompt_tokens += done.usage.prompt_tokens
            self.usage.prompt_audio_tokens += done.usage.prompt_audio_tokens
            self.usage.completion_tokens += done.usage.completion_tokens
        for report in done.stages:
            if (total := self.stages.setdefault(report.name, report)) is not report:
                total.time_ms += report.time_ms
                total.units_in += report.units_in
                total.units_out += report.units_out


def _refuse_timestamps(form: TranscriptionForm, model: ServedModel) -> None:
    cause = f"the model '{model.id}' gives no timestamps"
    if form.response_format not in ("json", "text"):
        raise cannot_honour("response_format", f"{cause}; ask for json or text, or use a Whisper model")
    if form.timestamp_granularities:
        raise cannot_honour("timestamp_granularities", f"{cause}; leave it out, or use a Whisper model")


def _language(given: str, param: str) -> str:
    """Its code, from `de`, `de-AT` or `German`."""
    word = given.strip().lower().replace("_", "-").partition("-")[0]
    if code := next((code for code, name in _LANGUAGES.items() if word in (code, name.lower())), None):
        return code
    message = f"'{param}' holds '{given}', which this model does not know; give one of {', '.join(_LANGUAGES)}"
    raise RequestError(f"{message}, or leave it out.", param)
