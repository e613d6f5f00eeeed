"""The speech of one text or one chat reply: a track for each choice, and the events that go out for them."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from despina_backends.core.engine import Job
from despina_backends.tts.audio import AudioEncoder, silence
from despina_wire.errors import RequestError, logged_failure
from despina_wire.events import Accepted, Delta, Done, Event, Failed, StageReport, Usage
from despina_wire.tts import SAMPLE_RATE, AudioChunk, Codes, SpeechParams, SpokenReply

PAUSE_SECONDS = 0.2
"""After a sentence. It is also a text's whole audio if it has nothing to say, since an empty file may not open."""
_LEAD_SECONDS = 6.0
"""Enough buffered audio to cover the longest run of the graph, with a large voice on busy cores."""

Step = list[Event]
"""What one advance of a track's work gives."""


class Track(ABC):
    """One choice's speech. Its public methods only queue iterators, which the synthesis thread advances."""

    def __init__(self, speech: SpeechParams, choice: int) -> None:
        self.work: deque[Iterator[Step]] = deque()
        self.num_units = self.num_samples = 0
        self.num_tokens_in = self.num_tokens_out = 0
        """The usage, where no language model has counted."""
        self.has_words = False
        self._choice = choice
        self._speech = speech
        self._is_whole = False

    def add(self, text: str) -> None:
        self.has_words |= bool(text.strip())

    def add_codes(self, codes: Codes) -> None:
        raise RequestError("This stage speaks text, and was given a talker's codes.")

    @abstractmethod
    def flush(self) -> None:
        """Say what is held back, since no more of it may come for a while."""

    def end(self, then: list[Event]) -> None:
        self._is_whole = True
        self.flush()
        self.work.append(self._close(then))

    @abstractmethod
    def _finish(self) -> Iterator[Step]:
        """What must still be done before the file is closed."""

    @cached_property
    def _encoder(self) -> AudioEncoder:
        return AudioEncoder(self._speech.format)

    def _close(self, then: list[Event]) -> Iterator[Step]:
        yield from self._finish()
        data = b"" if self.num_samples else self._encoder.write(silence(PAUSE_SECONDS))
        self.num_samples = self._encoder.num_samples
        data += self._encoder.close()
        yield [AudioChunk(self._choice, data, is_last=True, header=self._encoder.header()), *then]


@dataclass(frozen=True)
class Synthesizer:
    """What makes one stream's sound."""

    stage: str
    unit: str
    """Of `Track.num_units`, which counts what the stage takes in."""
    new_track: Callable[[int, bool], Track]
    """Given the choice, and whether its first sound should come early."""
    voice: Future[Any]
    """It may still be loading."""


class SpeechStream:
    """Everything here is called under the engine's lock.

    Each batch of a chat reply's events brings its own job. Only the newest stays open, which keeps the events in order,
    and only while there is work: if Triton drops the reply, no batch comes again that could close it.
    """

    def __init__(self, owner: str, synthesizer: Synthesizer) -> None:
        self.owner = owner
        self.voice = synthesizer.voice
        self.has_ended = False
        self.due_at = time.monotonic()
        """When a listener would run out of audio."""
        self._synthesizer = synthesizer
        self._tracks: dict[int, Track] = {}
        self._job: Job | None = None
        self._outgoing: list[Event] = []
        self._done: Done | None = None
        self._seconds = 0.0

    def say(self, text: str, job: Job) -> None:
        """A whole text."""
        track = self._tracks[0] = self._synthesizer.new_track(0, False)
        track.add(text)
        track.end([])
        self._job, self._outgoing, self._done = job, [Accepted()], Done()
        self.send()

    def follow(self, events: list[Event], job: Job) -> None:
        """The next batch of a chat reply."""
        if self._job:
            self._job.close()
        self._job = job
        for event in events:
            match event:
                case Failed():
                    self.fail(event)
                    return
                case Done():
                    self._done = event
                case Delta():
                    self._add_delta(event)
                case Codes():
                    try:
                        self._track_of(event.choice).add_codes(event)
                    except RequestError as error:
                        self.fail(error.event)
                        return
                case _ if not isinstance(event, SpokenReply):
                    self._outgoing.append(event)
        self.send()

    @property
    def is_due(self) -> bool:
        """Whether it wants the synthesizer at this moment, or waits for its voice to load."""
        return self._job is not None and not self.seconds_to_spare()

    def seconds_to_spare(self) -> float:
        """While a reply is still written, speech that is well ahead of its listener leaves the cores to the text."""
        if self._done or len(self._tracks) > 1:
            return 0.0
        return max(0.0, self.due_at - _LEAD_SECONDS - time.monotonic())

    def next_track(self) -> Track | None:
        """Of those with work, the one that has said least."""
        busy = [track for track in self._tracks.values() if track.work] if self.voice.done() else []
        return min(busy, key=lambda track: track.num_samples, default=None)

    def take(self, step: Step, num_samples: int, seconds: float) -> None:
        self._outgoing += step
        self._seconds += seconds
        if num_samples:
            self.due_at = max(self.due_at, time.monotonic()) + num_samples / SAMPLE_RATE
        self.send()

    def fail(self, failed: Failed) -> None:
        if self._job:
            self._job.emit([failed])
        self._end()

    def send(self) -> None:
        """Nothing goes out before the voice has loaded, so that its failure still gets an HTTP status."""
        if self._job is None or not self.voice.done():
            return
        if isinstance(error := self.voice.exception(), Exception):
            self.fail(logged_failure(error))
            return
        events, self._outgoing = self._outgoing, []
        is_idle = self.next_track() is None
        if is_idle and self._done:
            self._job.emit([*events, self._totals(self._done)])
            self._end()
            return
        if events:
            self._job.emit(events)
        if is_idle:
            self._job.close()
            self._job = None

    def _track_of(self, choice: int) -> Track:
        if choice not in self._tracks:
            self._tracks[choice] = self._synthesizer.new_track(choice, True)
        return self._tracks[choice]

    def _add_delta(self, delta: Delta) -> None:
        """Its text goes on at once, and only its finish waits for the audio."""
        track = self._track_of(delta.choice)
        track.add(delta.text)
        if delta.calls and track.has_words:
            track.flush()
        if delta.finish_reason is None or (delta.finish_reason == "tool_calls" and not track.has_words):
            self._outgoing.append(delta)
            return
        if delta.text or delta.tokens or delta.reasoning or delta.calls:
            self._outgoing.append(replace(delta, finish_reason=None, stop_reason=None))
        track.end([Delta(delta.choice, finish_reason=delta.finish_reason, stop_reason=delta.stop_reason)])

    def _totals(self, done: Done) -> Done:
        tracks, time_ms = self._tracks.values(), self._seconds * 1000
        num_units, num_samples = sum(t.num_units for t in tracks), sum(t.num_samples for t in tracks)
        usage = Usage(sum(t.num_tokens_in for t in tracks), 0, sum(t.num_tokens_out for t in tracks), 0.0, 0.0, time_ms)
        report = StageReport(
            self._synthesizer.stage, time_ms, num_units, self._synthesizer.unit, num_samples, "samples"
        )
        return Done(done.usage or usage, [*done.stages, report])

    def _end(self) -> None:
        for track in self._tracks.values():
            track.work = deque()  # The iterators refer back to it, and such a cycle would keep its memory.
        self.has_ended, self._job, self._tracks = True, None, {}
