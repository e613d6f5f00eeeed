"""The order of events and of work, with a voice that speaks only when the test lets it."""

import threading

import pytest

from despina_backends.core.engine import CANCELLED, Job
from despina_backends.tts import scheduler
from despina_backends.tts.engine import TTSEngine
from despina_backends.tts.kind import SpeakOptions
from despina_backends.tts.scheduler import ReplyBatch
from despina_backends.tts.voice import MAX_PHONEMES, Voice
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, CallDelta, Delta, Done, Failed
from despina_wire.tts import AudioChunk, SpeechParams, SpeechRequest, SpokenReply
from support.servers import wait_until

ALOUD = SpokenReply("reply", SpeechParams(format="pcm"))


class Sink:
    def __init__(self, log):
        self.log, self.events, self.is_open = log, [], True
        self.job = Job(self)

    def emit(self, events):
        assert self.is_open
        self.events += events
        self.log += events
        self.is_open = not isinstance(events[-1], Done | Failed)

    def close(self, carry=None):
        assert self.is_open
        self.is_open = False


class Rig:
    def __init__(self, engine):
        self.engine, self.log, self.said, self.sinks = engine, [], [], []
        self.may_speak = threading.Event()

    def say(self, text, owner="", **speech):
        self.sinks.append(sink := Sink(self.log))
        self.engine.submit(SpeechRequest(input=text, speech=SpeechParams(**speech), owner=owner), sink.job)
        return sink

    def batch(self, *events, spoken_reply=ALOUD):
        self.sinks.append(sink := Sink(self.log))
        self.engine.submit(ReplyBatch(spoken_reply, [spoken_reply, *events]), sink.job)

    def finish(self):
        self.may_speak.set()
        wait_until(lambda: not any(sink.is_open for sink in self.sinks))


@pytest.fixture
def max_requests():
    return 2


@pytest.fixture
def rig(voices, max_requests, monkeypatch):
    rig = Rig(TTSEngine(SpeakOptions(checkpoint=str(voices), voice="hum", max_voices=1, max_requests=max_requests)))
    say = Voice.synthesize

    def gated(self, text, speaker):
        if threading.current_thread().name == "speak":
            rig.said.append(text)
            rig.may_speak.wait()
        return say(self, text, speaker)

    monkeypatch.setattr(Voice, "synthesize", gated)
    yield rig
    rig.may_speak.set()
    rig.engine.close()


def test_text_never_waits_for_audio_and_the_finish_does(rig):
    rig.batch(Accepted(), Delta(0, "Well,"), Delta(0, " yes"))
    wait_until(lambda: rig.said == ["Well,"])
    rig.batch(Delta(0, ". Bye.", finish_reason="stop"), Done())
    assert rig.log == [Accepted(), Delta(0, "Well,"), Delta(0, " yes"), Delta(0, ". Bye.")]
    rig.finish()
    *chunks, finish, done = rig.log[4:]
    assert [(chunk.transcript, chunk.is_last) for chunk in chunks] == [
        *((phrase, False) for phrase in ("Well, ", "yes. ", "Bye.")),
        ("", True),
    ]
    assert (finish, done.stages[0].units_out) == (Delta(0, finish_reason="stop"), sum(len(s.data) for s in chunks) / 2)


def test_reasoning_and_calls_are_not_spoken(rig):
    call = [CallDelta(0, '{"city": "Rome"}', "id", "weather")]
    rig.batch(Accepted(), Delta(0, reasoning="Hm. So."), Delta(0, "I will look."), Delta(0, calls=call))
    rig.finish()
    assert rig.said == ["I will look."]
    rig.batch(Delta(0, finish_reason="tool_calls"), Delta(1, calls=call, finish_reason="tool_calls"), Done())
    rig.finish()
    assert rig.said == ["I will look."] and {e.choice for e in rig.log if isinstance(e, AudioChunk)} == {0}


def test_a_reply_may_open_with_a_foreign_name_and_fails_at_a_foreign_sentence(rig):
    rig.batch(Accepted(), Delta(0, "北京, the capital, is large. It"))
    rig.finish()
    rig.batch(Delta(0, " is. 今天天气很好。再"))
    rig.finish()
    assert rig.said == ["北京,", "the capital,", "is large."]
    assert (rig.log[-1].status, rig.log[-1].param) == (400, "audio.voice")


def test_a_short_text_overtakes_a_long_one(rig):
    long = rig.say("This goes on and on. " * 50)
    wait_until(lambda: rig.said)
    rig.say("Short.")
    rig.finish()
    assert rig.said.index("Short.") == 1 and rig.log[-1] is long.events[-1]


def test_speech_that_is_far_ahead_waits_until_the_text_is_written(rig):
    slow = SpokenReply("slow", SpeechParams(format="pcm", speed=0.25))
    rig.may_speak.set()
    rig.batch(Accepted(), Delta(0, "7777777 " * 11 + "\nLater."), spoken_reply=slow)
    wait_until(lambda: any(isinstance(event, AudioChunk) for event in rig.log))
    other = rig.say("Another text. " * 20, speed=0.25)
    wait_until(lambda: not other.is_open)
    assert sum(isinstance(event, AudioChunk) for event in rig.sinks[0].events) == 1
    rig.batch(Delta(0, finish_reason="stop"), Done(), spoken_reply=slow)
    rig.finish()
    assert rig.said[-1] == "Later."


def test_a_text_of_many_phonemes_is_made_in_bounded_runs(rig):
    rig.say("7777777 " * 30, format="pcm")
    rig.finish()
    seconds = [len(event.data) / 48_000 for event in rig.log if isinstance(event, AudioChunk)]
    assert sum(seconds) > 60 and max(seconds) <= (2 * MAX_PHONEMES + 3) * 400 / 16_000 + 0.2


def test_a_cancelled_text_is_not_said_further(rig):
    cancelled = rig.say("One. Two. Three.")
    wait_until(lambda: rig.said)
    cancelled.job.cancel()
    rig.say("Next.")
    rig.finish()
    assert (rig.said, cancelled.events) == (["One.", "Next."], [Accepted(), CANCELLED])


def test_the_batches_of_a_refused_reply_are_dropped(rig):
    spoken_reply = SpokenReply("other", SpeechParams(voice="nobody"))
    with pytest.raises(RequestError, match="no voice 'nobody'"):
        rig.engine.submit(ReplyBatch(spoken_reply, [spoken_reply, Accepted()]), Sink(rig.log).job)
    rig.batch(Delta(0, "Hi. There."), spoken_reply=spoken_reply)
    rig.batch(CANCELLED, spoken_reply=spoken_reply)
    rig.finish()
    assert rig.log == rig.said == []


def test_a_reply_that_triton_dropped_holds_no_request_and_is_forgotten(rig, monkeypatch):
    rig.batch(Accepted(), Delta(0, "Well, I"))
    rig.finish()
    monkeypatch.setattr(scheduler, "_ABANDONED_SECONDS", 0)
    other_voice = rig.say("Hi.", voice="zumbão")
    rig.finish()
    assert isinstance(other_voice.events[-1], Done)
    with pytest.raises(RequestError, match="given up"):
        rig.batch(Delta(0, " think"))


@pytest.mark.parametrize("max_requests", [3])
def test_an_owner_who_fills_the_queue_neither_shuts_out_another_nor_goes_before_them(rig):
    rig.say("First.", "greedy")
    wait_until(lambda: rig.said)
    rig.say("Second.", "greedy")
    rig.say("Third.", "greedy")
    with pytest.raises(RequestError, match="busy"):
        rig.say("Fourth.", "greedy")
    rig.sinks.pop()
    rig.say("Other.", "modest")
    rig.finish()
    rig.say("Again.", "greedy")
    rig.finish()
    assert rig.said.index("Other.") < rig.said.index("Third.") < rig.said.index("Again.")


def test_requests_and_voices_are_bounded(rig):
    rig.say("One.")
    with pytest.raises(RequestError, match="other voices") as voices:
        rig.say("Two.", voice="zumbão")
    rig.say("Two.")
    with pytest.raises(RequestError, match="2 requests") as requests:
        rig.say("Three.")
    assert voices.value.event.status == requests.value.event.status == 429
