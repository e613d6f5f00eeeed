"""The ASR engine: transcribes recordings, alone or in front of a chat.

Requests take turns at the model, first by owner, so a long recording holds up the others by one window at most.
"""

import io
import time
from collections.abc import Generator, Iterator
from functools import partial
from inspect import GEN_RUNNING, getgeneratorstate

from msgspec.structs import replace

from despina_backends.asr.kind import HearOptions, whisper_specs
from despina_backends.asr.model import Whisper
from despina_backends.asr.transcriber import Transcriber
from despina_backends.asr.uploads import Uploads
from despina_backends.core.cache import Cache, content_key
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.engine import Engine, Job, WorkerPool
from despina_backends.media.audio import MAX_SECONDS, AudioReader, too_long
from despina_backends.runtime.placement import place
from despina_wire.asr import Transcribed, TranscriptionParams, TranscriptionRequest, UploadRequest
from despina_wire.errors import RequestError, busy
from despina_wire.events import Accepted, Described, Done, StageReport
from despina_wire.packing import check_file_size
from despina_wire.requests import Attachment, ChatRequest, Message

MAX_RECORDINGS = 256
_MAX_CACHED_TRANSCRIPTS = 1024
_MAX_HELD_BYTES = 1 << 30

ASRRequest = TranscriptionRequest | UploadRequest | ChatRequest
_Turns = Generator[None, None, None]
"""A request's work, which yields at the end of each turn. The first turn only checks it, and needs no model."""


class _Tally:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.seconds = 0.0
        self._num_tokens = 0

    def count(self, window: Transcribed, earlier_seconds: float = 0.0) -> None:
        self.seconds = earlier_seconds + window.seconds
        self._num_tokens += sum(len(segment.tokens) for segment in window.segments)

    def report(self) -> StageReport:
        time_ms = (time.perf_counter() - self._started) * 1000
        return StageReport("hear", time_ms, round(self.seconds * 1000), "milliseconds", self._num_tokens, "tokens")


class ASREngine(Engine[ASRRequest]):
    request_type = ASRRequest

    def __init__(self, whisper: Whisper, max_queued: int) -> None:
        super().__init__(1 + max_queued)
        self._whisper = whisper
        self._uploads = Uploads()
        self._transcripts: Cache[str] = Cache(_MAX_CACHED_TRANSCRIPTS)
        """Every message of a chat brings its earlier recordings again. Each transcript counts as one byte."""
        self._checkers = self._add_pool(WorkerPool("check", num_threads=2))
        self._model_thread = self._add_pool(WorkerPool("asr"))

    def describe(self) -> Described:
        return self._whisper.description

    def submit(self, request: ASRRequest, job: Job) -> None:
        if isinstance(request, TranscriptionRequest):
            turns = self._transcribe(request, job)
        elif isinstance(request, UploadRequest):
            turns = self._upload(request, job)
        else:
            request.check()
            turns = self._transcribe_chat(request, job)
        self._check_held_bytes(job, request.owner)
        self._admit(job, request.owner)
        job.on_end(partial(_abandon, turns))
        self._checkers.submit(job, partial(self._take_turn, turns, job))

    def _check_held_bytes(self, job: Job, owner: str) -> None:
        """As with the count of requests, an owner within an equal part of the bound is admitted when it is reached."""
        others = self._open_jobs.copy()
        all_bytes = job.num_bytes + sum(other.num_bytes for other in others)
        own_bytes = job.num_bytes + sum(other.num_bytes for other in others if other.owner == owner)
        share = _MAX_HELD_BYTES // len({owner, *(other.owner for other in others)})
        if others and all_bytes > _MAX_HELD_BYTES and own_bytes > share:
            raise busy("Too many recordings are waiting")

    def _take_turn(self, turns: _Turns, job: Job) -> None:
        next(turns, None)
        if not job.has_ended:
            self._model_thread.submit(job, partial(self._take_turn, turns, job))

    def _upload(self, request: UploadRequest, job: Job) -> _Turns:
        self._uploads.add(request.upload, request.start, request.piece.data)
        job.emit([Accepted(), Done()])
        yield from ()

    def _transcribe(self, request: TranscriptionRequest, job: Job) -> _Turns:
        tally = _Tally()
        with self._uploads.finish(request.upload, request.start, request.file.data) as file:
            transcriber = Transcriber(self._whisper, request, job.check)
            recording = AudioReader(file, "file")
            job.emit([Accepted()])
            yield
            for window, is_last in transcriber.windows(recording.read()):
                tally.count(window)
                job.emit([window])
                if not is_last:
                    yield
        job.emit([Done(stages=[tally.report()])])

    def _transcribe_chat(self, chat: ChatRequest, job: Job) -> _Turns:
        """Pass the chat on, with transcripts in place of its recordings."""
        tally = _Tally()
        ordered = [each for message in chat.messages for each in sorted(message.attachments, key=lambda each: each.at)]
        opened = _open_all([each for each in ordered if each.kind == "audio"], chat.cache_salt)
        yield
        transcripts = []
        for key, recording in opened:
            if (text := self._transcripts.get(key)) is None:
                text = yield from self._transcript(recording, job, tally)
                self._transcripts.put(key, text, 1)
            transcripts.append(text)
        unused = iter(transcripts)
        messages = [with_transcripts(message, unused) for message in chat.messages]
        job.close(replace(chat, messages=messages, earlier_stages=[*chat.earlier_stages, tally.report()]))

    def _transcript(self, recording: AudioReader, job: Job, tally: _Tally) -> Generator[None, None, str]:
        text, earlier_seconds = "", tally.seconds
        if earlier_seconds:
            yield
        for window, is_last in Transcriber(self._whisper, TranscriptionParams(), job.check).windows(recording.read()):
            tally.count(window, earlier_seconds)
            if tally.seconds > MAX_SECONDS:
                raise too_long(recording.param)
            text += "".join(segment.text for segment in window.segments)
            if not is_last:
                yield
        return text.strip()


def load_whisper(options: HearOptions) -> Whisper:
    return Whisper(*whisper_specs(find_checkpoint(options.checkpoint)), place(options))


def _abandon(turns: _Turns) -> None:
    """Close the files of a request that was cancelled between two turns."""
    if getgeneratorstate(turns) != GEN_RUNNING:
        turns.close()


def _open_all(attachments: list[Attachment], salt: str) -> list[tuple[bytes, AudioReader]]:
    """Each with the key of its transcript."""
    if len(attachments) > MAX_RECORDINGS:
        raise RequestError(f"'messages' holds more than {MAX_RECORDINGS} recordings.", "messages")
    opened, seconds = [], 0.0
    for each in attachments:
        check_file_size(each.file.data, each.param)
        recording = AudioReader(io.BytesIO(each.file.data), each.param)
        if (seconds := seconds + recording.seconds) > MAX_SECONDS:
            raise too_long("messages")
        opened.append((content_key(salt, each.file.data), recording))
    return opened


def with_transcripts(message: Message, transcripts: Iterator[str]) -> Message:
    """Replace each audio attachment by the next transcript. Other attachments keep their places in the text."""
    content, kept, num_copied, follows_speech = "", [], 0, False
    for attachment in [*sorted(message.attachments, key=lambda each: each.at), None]:
        stop = attachment.at if attachment else len(message.content)
        if typed := message.content[num_copied:stop]:
            content, follows_speech = _spaced(content, typed) if follows_speech else content + typed, False
        num_copied = stop
        if attachment and attachment.kind != "audio":
            kept.append(replace(attachment, at=len(content)))
        elif attachment:
            content, follows_speech = _spaced(content, next(transcripts)), True
    return replace(message, content=content, attachments=kept)


def _spaced(before: str, after: str) -> str:
    return f"{before} {after}" if before[-1:].strip() and after[:1].strip() else before + after
