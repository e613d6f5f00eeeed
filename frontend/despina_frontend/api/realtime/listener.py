"""Take a session's audio: detect its turns, transcribe them, and have them answered.

Work starts at each pause, in case the turn ends there. If speech resumes, that work is thrown away.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from despina_frontend.api.realtime.audio import BYTES_PER_MS, Decoder, bytes_per_second
from despina_frontend.api.realtime.connection import error_of, new_id
from despina_frontend.api.realtime.conversation import Item, Recording
from despina_frontend.api.realtime.models import ask
from despina_frontend.api.realtime.responder import EndedTurn, Responder
from despina_frontend.api.realtime.schema import ServerVad, Transcription, TurnDetection
from despina_frontend.api.realtime.state import SessionState
from despina_frontend.api.realtime.transcripts import Transcriber, Transcript, sounds_finished
from despina_frontend.api.realtime.turns import DEFAULT_VAD, FRAME_MS, MAX_BUFFER_MS, PAUSE_MS, AudioBuffer, Endpointer
from despina_wire.errors import RequestError
from despina_wire.packing import Blob
from despina_wire.turn import END_OF_TURN_SAMPLES, EndOfTurn, EndOfTurnRequest, VadRequest, VoiceActivity

_MIN_COMMIT_MS = 100
_MIN_FRAMES = 2
"""In one call to the VAD. A call costs far more than a frame."""
_MAX_UNCHECKED_MS = 2_000
_IDLE_BUFFER_MS = 30_000
"""What turn detection keeps while nobody speaks, for a client that commits by hand."""
_MAX_TRANSCRIBING = 4
"""Turns. A client that sends faster than that is made to wait."""
_KEPT_PARTS_MS = ((6_000, 300), (20_000, 0))
"""A part of a turn that is this long, before a pause that is this long, is not transcribed again."""
_SMART_TURN_PAUSE_MS = 200
"""It expects this much silence. With less, few turns sound finished to it, and with more, nearly all."""
_NO_SPEECH = "(The user says nothing.)"
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


@dataclass
class _Turn:
    item_id: str
    start_ms: int
    transcriber: Transcriber | None
    is_drafted: bool = False


class Listener:
    def __init__(self, state: SessionState, responder: Responder) -> None:
        self.buffer = AudioBuffer()
        self._state = state
        self._responder = responder
        self._decoder = Decoder(state.settings.audio.input.format)
        self._endpointer = Endpointer()
        self._vad_state = b""
        self._is_vad_down = False
        self._turn: _Turn | None = None
        self._reports: list[asyncio.Task[None]] = []
        self._speech_ended_at = 0.0
        self._quiet_since_ms = 0
        self._arrivals = (0.0, 0)
        """When the audio began or a turn last ended, on the monotonic clock, and how much had come by then."""

    @property
    def is_busy(self) -> bool:
        return self._turn is not None or not all(task.done() for task in self._reports)

    @property
    def is_far_behind(self) -> bool:
        return self.buffer.end_ms - self.buffer.checked_ms > _MAX_UNCHECKED_MS

    def append(self, data: bytes) -> None:
        state, settings = self._state, self._state.settings.audio.input
        state.models.require_hearing("audio")
        if len(self.buffer) / BYTES_PER_MS + 1000 * len(data) / bytes_per_second(settings.format) > MAX_BUFFER_MS:
            message = f"The input audio buffer holds at most {MAX_BUFFER_MS // 60_000} minutes; commit or clear it."
            raise RequestError(message, "audio", status=413, code="input_audio_buffer_full")
        if self._decoder.format != settings.format:
            self._decoder = Decoder(settings.format)
        if self.buffer.end_ms == 0:
            self._arrivals = time.monotonic(), 0
        self.buffer.append(self._decoder.decode(data))
        if not settings.turn_detection:
            self.buffer.checked_ms = self._quiet_since_ms = self.buffer.end_ms

    async def commit(self) -> None:
        buffer = self.buffer
        if (length := buffer.end_ms - buffer.start_ms) < _MIN_COMMIT_MS:
            message = f"The input audio buffer holds {length} ms, and a commit needs {_MIN_COMMIT_MS}."
            raise RequestError(message, code="input_audio_buffer_commit_empty")
        if self._turn:
            self._emit_stopped(self._turn, buffer.end_ms)
        await self._commit(self._turn or self._new_turn(buffer.start_ms), buffer.end_ms, buffer.end_ms)

    def clear(self) -> None:
        self.forget_turn()
        self.buffer.drop_before(self.buffer.end_ms)
        self._state.connection.emit("input_audio_buffer.cleared")

    def forget_turn(self) -> None:
        if self._turn and self._turn.transcriber:
            self._turn.transcriber.discard()
        self._responder.discard_draft()
        self._turn, self._endpointer = None, Endpointer()

    def transcribe(self, item: Item, is_reported: bool = True) -> None:
        """Start on the audio of an item that the client made."""
        for index, file in item.files.items():
            if isinstance(file, Recording) and (transcriber := self._new_transcriber(item.id, index)):
                file.transcript = transcriber.transcribe(file.pcm)
                if is_reported:
                    transcriber.keep()

    async def report(self, item: Item) -> None:
        """Tell the client of an item's transcripts, as they come."""
        self._reports = [task for task in self._reports if not task.done()]
        for index, file in item.files.items():
            if isinstance(file, Recording) and file.transcript:
                work = self._report(item, index, file.transcript, len(file.pcm) / BYTES_PER_MS / 1000)
                self._reports.append(self._state.tasks.start(work))
        if len(self._reports) > _MAX_TRANSCRIBING:
            await asyncio.wait(self._reports[:-_MAX_TRANSCRIBING])

    async def detect(self) -> None:
        """Act on the audio that has been appended."""
        buffer = self.buffer
        if (rules := self._state.settings.audio.input.turn_detection) is None:
            return
        while frames := buffer.unchecked_frames(_MIN_FRAMES):
            if (probabilities := await self._speech_probabilities(frames)) is None:
                return
            for probability in probabilities:
                buffer.checked_ms += FRAME_MS
                await self._step(probability, rules)
        if self._turn is None:
            buffer.drop_before(buffer.checked_ms - _IDLE_BUFFER_MS)
        elif self._endpointer.is_paused and not self._turn.is_drafted:
            self._turn.is_drafted = True
            item = self._user_item(self._turn, buffer.checked_ms - self._endpointer.surplus_ms)
            if rules.create_response and self._state.models.chat:
                self._responder.draft(item)

    async def _speech_probabilities(self, frames: bytes) -> list[float] | None:
        """None while the stage is down. The audio then waits in the buffer, and the client is told once."""
        state = self._state
        try:
            if state.models.vad is None:
                raise RequestError("No model for turn detection is served.", "session.audio.input.turn_detection")
            request = VadRequest(audio=Blob(frames), state=self._vad_state)
            activity = await ask(state.gateway, state.models.vad, request, VoiceActivity)
        except RequestError as error:
            if not self._is_vad_down:
                state.connection.emit_error(error.event)
            self._is_vad_down = True
            return None
        self._vad_state, self._is_vad_down = activity.state, False
        return activity.probabilities

    async def _step(self, probability: float, rules: TurnDetection) -> None:
        endpointer, now_ms = self._endpointer, self.buffer.checked_ms
        change, turn = endpointer.step(probability, rules), self._turn
        if endpointer.silence_ms <= FRAME_MS:
            self._speech_ended_at = time.monotonic() - (self.buffer.end_ms - now_ms + endpointer.silence_ms) / 1000
        if turn is None:
            if change == "started":
                self._start_turn(now_ms - endpointer.speech_ms, rules)
            elif isinstance(rules, ServerVad) and rules.idle_timeout_ms:
                await self._check_idle(rules.idle_timeout_ms, rules.create_response)
        elif change == "resumed":
            self._resume(turn)
        elif change == "undecided":
            endpointer.is_finished = await self._sounds_finished(turn)
        if turn and (change == "stopped" or endpointer.is_finished):
            self._emit_stopped(turn, now_ms)
            item = await self._commit(turn, now_ms - endpointer.surplus_ms, now_ms)
            if rules.create_response and self._state.models.chat:
                self._responder.respond_to(EndedTurn(item, self._speech_ended_at, endpointer.silence_ms))

    def _start_turn(self, onset_ms: int, rules: TurnDetection) -> None:
        padding_ms = (rules if isinstance(rules, ServerVad) else DEFAULT_VAD).prefix_padding_ms
        self.buffer.drop_before(onset_ms - padding_ms)
        turn = self._turn = self._new_turn(self.buffer.start_ms)
        self._state.connection.emit(
            "input_audio_buffer.speech_started", item_id=turn.item_id, audio_start_ms=turn.start_ms
        )
        if rules.interrupt_response:
            self._responder.interrupt(self._is_live())
        if self._state.models.chat:
            self._responder.prefill()

    def _is_live(self) -> bool:
        """Whether audio has been coming at the pace of a microphone."""
        since, since_ms = self._arrivals
        elapsed_ms = (time.monotonic() - since) * 1000
        return abs(self.buffer.end_ms - since_ms - elapsed_ms) < elapsed_ms / 4

    def _resume(self, turn: _Turn) -> None:
        self._responder.discard_draft()
        turn.is_drafted = False
        if transcriber := turn.transcriber:
            pause_ms = self._endpointer.last_pause_ms
            length_ms = self.buffer.checked_ms - turn.start_ms - transcriber.num_kept_bytes // BYTES_PER_MS
            if any(length_ms >= part and pause_ms >= pause for part, pause in _KEPT_PARTS_MS):
                end_ms = self.buffer.checked_ms - FRAME_MS - pause_ms + PAUSE_MS
                transcriber.transcribe(self.buffer.read(turn.start_ms, end_ms))  # As a rule it has begun already.
                transcriber.keep()
            else:
                transcriber.discard()

    async def _sounds_finished(self, turn: _Turn) -> bool:
        """By Smart Turn if it is served, and else by the transcript."""
        state = self._state
        now_ms, endpointer = self.buffer.checked_ms, self._endpointer
        with suppress(RequestError):  # If its stage is down, the next call to the VAD reports that.
            vad = await state.gateway.find("", "turn_detection")  # Its jobs are known once it has loaded.
            if "end_of_turn" in vad.jobs:
                pcm = self.buffer.read(turn.start_ms, now_ms - endpointer.silence_ms + _SMART_TURN_PAUSE_MS)
                request = EndOfTurnRequest(audio=Blob(pcm[-2 * END_OF_TURN_SAMPLES :]))
                return (await ask(state.gateway, vad, request, EndOfTurn)).probability > 0.5
        pcm = self.buffer.read(turn.start_ms, now_ms - endpointer.surplus_ms)
        return not turn.transcriber or sounds_finished((await turn.transcriber.transcribe(pcm)).text)

    async def _check_idle(self, timeout_ms: int, create_response: bool) -> None:
        now_ms = self.buffer.checked_ms
        if self._responder.is_busy or self._responder.unplayed_ms():
            self._quiet_since_ms = now_ms
        elif now_ms - self._quiet_since_ms >= timeout_ms:
            item = _item_of(new_id("item"), None)
            times = {"audio_start_ms": self._quiet_since_ms, "audio_end_ms": now_ms}
            self._state.connection.emit("input_audio_buffer.timeout_triggered", item_id=item.id, **times)
            await self._add(item, now_ms)
            if create_response and self._state.models.chat:
                self._responder.respond_to(EndedTurn(item, time.monotonic(), 0))

    def _emit_stopped(self, turn: _Turn, end_ms: int) -> None:
        self._state.connection.emit("input_audio_buffer.speech_stopped", item_id=turn.item_id, audio_end_ms=end_ms)

    async def _commit(self, turn: _Turn, speech_end_ms: int, end_ms: int) -> Item:
        item = self._user_item(turn, speech_end_ms)
        if turn.transcriber:
            turn.transcriber.keep()
        await self._add(item, end_ms)
        return item

    async def _add(self, item: Item, end_ms: int) -> None:
        state = self._state
        self.buffer.drop_before(end_ms)
        self._turn, self._endpointer, self._quiet_since_ms = None, Endpointer(), end_ms
        self._arrivals = time.monotonic(), self.buffer.end_ms
        state.conversation.add(item)
        previous_id = state.conversation.previous_id(item)
        state.connection.emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)
        state.conversation.announce(item, "added")
        state.conversation.announce(item, "done")
        await self.report(item)
        state.conversation.keep_within_limits(state.models.hears_natively)

    def _new_turn(self, start_ms: int) -> _Turn:
        item_id = new_id("item")
        return _Turn(item_id, start_ms, self._new_transcriber(item_id, 0))

    def _new_transcriber(self, item_id: str, index: int) -> Transcriber | None:
        state = self._state
        asked = state.settings.audio.input.transcription
        if state.models.asr is None or (state.models.hears_natively and not asked):
            return None
        params = (asked or Transcription()).to_wire(with_logprobs=bool(state.settings.include))
        on_delta = partial(self._emit_delta, item_id, index)
        return Transcriber(state.gateway, state.models.asr, params, state.cache_salt, state.tasks, on_delta)

    def _user_item(self, turn: _Turn, end_ms: int) -> Item:
        pcm = self.buffer.read(turn.start_ms, end_ms)
        return _item_of(turn.item_id, Recording(pcm, turn.transcriber.transcribe(pcm) if turn.transcriber else None))

    def _emit_delta(self, item_id: str, index: int, text: str) -> None:
        if self._state.settings.audio.input.transcription:
            self._state.connection.emit(f"{_TRANSCRIPTION}.delta", item_id=item_id, content_index=index, delta=text)

    async def _report(self, item: Item, index: int, task: asyncio.Task[Transcript], seconds: float) -> None:
        state = self._state
        result = await task
        if not result.failure:
            item.body["content"][index]["transcript"] = result.text
        if not state.settings.audio.input.transcription:
            return
        emit = partial(state.connection.emit, item_id=item.id, content_index=index)
        if result.failure:
            emit(f"{_TRANSCRIPTION}.failed", error=error_of(result.failure))
        else:
            extra = {"logprobs": result.logprobs} if state.settings.include else {}
            usage = {"type": "duration", "seconds": seconds}
            emit(f"{_TRANSCRIPTION}.completed", transcript=result.text, usage=usage, **extra)


def _item_of(item_id: str, recording: Recording | None) -> Item:
    part = {"type": "input_audio", "transcript": None if recording else _NO_SPEECH}
    body = {"id": item_id, "object": "realtime.item", "type": "message", "status": "completed", "role": "user"}
    return Item(body | {"content": [part]}, {0: recording} if recording else {})
