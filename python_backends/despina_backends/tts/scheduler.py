"""What the engines that make speech share: they follow chat replies batch by batch, and take turns among streams.

One thread synthesizes, a step at a time. Owners get equal shares, and an owner's most urgent stream goes first.
This is not a `StepEngine`, because a reply's text must pass through while its sound is being made.
"""

import threading
import time
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from despina_backends.core.engine import Engine, Job, QueueStats, RequestT
from despina_backends.core.fairness import FairClock, Flow
from despina_backends.tts.stream import SpeechStream, Synthesizer, Track
from despina_wire.errors import RequestError, logged_failure, unavailable
from despina_wire.events import Accepted, Done, Event, Failed
from despina_wire.tts import SpeechParams, SpokenReply

_ABANDONED_SECONDS = 3600.0
"""Triton does not tell a later stage that it has dropped a reply, so one that is silent for this long is forgotten."""
_GIVEN_UP = "The reply was silent for so long that its speech was given up."


@dataclass(frozen=True)
class ReplyBatch:
    """The next events of a chat reply that is to be spoken."""

    spoken_reply: SpokenReply
    events: list[Event]


class SpeechEngine(Engine[RequestT]):
    """A chat reply is many jobs, one for each batch, so the queue's bound and its statistics count streams instead."""

    def __init__(self, stage: str, max_streams: int) -> None:
        super().__init__(max_streams)
        self._changed = threading.Condition()
        self._streams: dict[Hashable, SpeechStream] = {}
        """A whole text's is under its job, and a chat reply's under `SpokenReply.reply`."""
        self._clock = FairClock()
        self._last_batch_at: dict[str, float] = {}
        """For each chat reply that has batches to come, even if its stream has failed. The oldest is first."""
        self._speaking: Hashable | None = None
        self._thread = threading.Thread(target=self._loop, name=stage, daemon=True)
        self._thread.start()

    def stats(self) -> QueueStats:
        """A reply that waits for more text, or is far ahead of its listener, neither runs nor waits."""
        with self._changed:
            num_waiting = sum(stream.is_due for key, stream in self._streams.items() if key != self._speaking)
            return QueueStats(int(self._speaking in self._streams), num_waiting)

    def close(self) -> None:
        with self._changed:
            super().close()
            self._changed.notify()
        self._thread.join()

    @abstractmethod
    def _synthesizer(self, speech: SpeechParams, param: str) -> Synthesizer:
        """For a new stream, under the lock. `param` names the voice in a refusal."""

    def _follow(self, spoken_reply: SpokenReply, events: list[Event], job: Job) -> None:
        key = spoken_reply.reply
        if job.cancel_reason:
            events = [job.cancel_reason, *events]
        with self._changed:
            is_known = self._last_batch_at.pop(key, None) is not None
            if not isinstance(events[-1], Done | Failed):
                self._last_batch_at[key] = time.monotonic()
            if not is_known:
                if not any(isinstance(event, Accepted | Failed) for event in events):
                    raise unavailable(_GIVEN_UP)
                self._open_stream(key, spoken_reply.owner, spoken_reply.speech, "audio.voice")
            if key not in self._streams:
                job.close()
                return
            self._admit(job, spoken_reply.owner, is_bounded=False)
            self._streams[key].follow(events, job)
            self._settle(key)
        job.on_cancel(partial(self._fail, key))

    def _fail(self, key: Hashable, failed: Failed) -> None:
        with self._changed:
            if stream := self._streams.pop(key, None):
                self._limit.release(stream.owner)
                stream.fail(failed)

    def _open_stream(self, key: Hashable, owner: str, speech: SpeechParams, param: str) -> SpeechStream:
        self._forget_abandoned()
        self._limit.acquire(owner)
        try:
            synthesizer = self._synthesizer(speech, param)
        except RequestError:
            self._limit.release(owner)
            raise
        stream = self._streams[key] = SpeechStream(owner, synthesizer)
        if not stream.voice.done():
            stream.voice.add_done_callback(lambda _: self._resume(key))
        return stream

    def _forget_abandoned(self) -> None:
        for key, last_batch_at in list(self._last_batch_at.items()):
            if time.monotonic() - last_batch_at < _ABANDONED_SECONDS:
                return
            del self._last_batch_at[key]
            self._fail(key, unavailable(_GIVEN_UP).event)

    def _resume(self, key: Hashable) -> None:
        with self._changed:
            if key in self._streams:
                self._streams[key].send()
                self._settle(key)

    def _settle(self, key: Hashable) -> None:
        """After a change to a stream: drop it if it has ended, or wake the thread if it has work."""
        if self._streams[key].has_ended:
            self._limit.release(self._streams.pop(key).owner)
        elif self._streams[key].next_track():
            self._changed.notify()

    def _loop(self) -> None:
        while chosen := self._wait_for_work():
            try:
                self._advance(*chosen)
            except Exception as error:
                self._fail(chosen[0], logged_failure(error))
            del chosen  # Or the last track's state would stay while the thread waits.

    def _wait_for_work(self) -> tuple[Hashable, Track] | None:
        with self._changed:
            while not self._is_closed:
                due, seconds = self._due_tracks()
                if due:
                    self._speaking, track = due[self._clock.choose(due)]
                    return self._speaking, track
                self._speaking = None
                self._changed.wait(seconds)
        return None

    def _due_tracks(self) -> tuple[dict[Flow, tuple[Hashable, Track]], float | None]:
        """Each owner's most urgent, and the seconds until another falls due."""
        waits = []
        due: dict[Flow, tuple[Hashable, Track]] = {}
        for key, stream in sorted(self._streams.items(), key=lambda item: item[1].due_at):
            if track := stream.next_track():
                if seconds := stream.seconds_to_spare():
                    waits.append(seconds)
                else:
                    due.setdefault((0, stream.owner), (key, track))
        return due, min(waits, default=None)

    def _advance(self, key: Hashable, track: Track) -> None:
        began, num_before = time.perf_counter(), track.num_samples
        if not (work := track.work):  # Its stream has just failed.
            return
        step = next(work[0], None)  # The only slow part, and so outside the lock.
        with self._changed:
            if step is None:
                work.popleft()
            if stream := self._streams.get(key):
                seconds = time.perf_counter() - began
                self._clock.charge((0, stream.owner), seconds)
                stream.take(step or [], track.num_samples - num_before, seconds)
                self._settle(key)
