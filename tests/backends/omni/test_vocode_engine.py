"""The vocode stage's events, with no Triton."""

import io
import threading
import weakref

import av
import numpy as np
import pytest

from despina_backends.core.engine import CANCELLED
from despina_backends.omni.vocoder.engine import VocodeEngine
from despina_backends.omni.vocoder.spec import VocodeOptions
from despina_backends.runtime import builder
from despina_backends.runtime.cpu import CpuSession
from despina_backends.tts.audio import change_speed
from despina_backends.tts.scheduler import ReplyBatch
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, CallDelta, Delta, Done, Failed, StageReport, Usage
from despina_wire.tts import SAMPLE_RATE, AudioChunk, Codes, SpeechParams, SpokenReply
from support.jobs import submit
from support.omni_checkpoints import FAMILIES
from support.servers import wait_until
from support.vocoders import correlation, streamed_sound

QWEN3, QWEN25 = FAMILIES
FRAMES = np.random.default_rng(0).integers(64, size=(30, 4))
STOP = Delta(0, finish_reason="stop")


@pytest.fixture
def family():
    return QWEN3


@pytest.fixture
def engine(tiny_omni, family, monkeypatch):
    monkeypatch.setattr(builder, "build_in_child", lambda _, build, folder: build(folder))
    engine = VocodeEngine(VocodeOptions(checkpoint=str(tiny_omni(family)), device="cpu", precision="fp32", threads=1))
    yield engine
    engine.close()


class Reply:
    def __init__(self, engine, **speech):
        self.engine, self.events = engine, []
        self.lead = SpokenReply(str(id(self)), SpeechParams(**{"format": "pcm"} | speech))

    def batch(self, *events):
        return submit(self.engine, ReplyBatch(self.lead, [self.lead, *events]), self.events.extend)

    def finish(self, *events):
        self.batch(*events)
        wait_until(lambda: self.events and isinstance(self.events[-1], Done | Failed))
        return self

    def chunks(self, choice=0):
        return [event for event in self.events if isinstance(event, AudioChunk) and event.choice == choice]

    def data(self, choice=0):
        return b"".join(chunk.data for chunk in self.chunks(choice))


def codes(frames, choice=0, seed=0):
    return Codes(choice, frames.tolist(), seed)


def sound_of(engine, frames, *voice_and_seed):
    return np.concatenate(list(streamed_sound(engine.vocoder, frames, len(frames), *voice_and_seed)))


def test_text_goes_on_at_once_and_sound_starts_before_the_codes_end(engine):
    reply, usage, talk = Reply(engine), Usage(1, 0, 2, 0, 0, 0), StageReport("talk", 1, 2, "tokens", 30, "frames")
    reply.batch(Accepted(), Delta(0, reasoning="Hm."), Delta(0, "Well,"))
    assert reply.events == [Accepted(), Delta(0, reasoning="Hm."), Delta(0, "Well,")]
    reply.batch(codes(FRAMES[:2]))
    wait_until(reply.chunks)
    assert [(len(chunk.data) // 2, chunk.transcript) for chunk in reply.chunks()] == [(2 * 1920 - 555, "Well,")]
    for frame in FRAMES[2:]:
        reply.batch(Delta(0, " so"), codes(frame[None]))
    *_, last, finish, done = reply.finish(STOP, Done(usage, [talk])).events
    assert last.is_last and finish == STOP and not any(isinstance(each, Codes | SpokenReply) for each in reply.events)
    assert "".join(chunk.transcript for chunk in reply.chunks()) == "Well," + " so" * 28
    np.testing.assert_allclose(np.frombuffer(reply.data(), "<i2"), sound_of(engine, FRAMES) * 32768, atol=1)
    report = done.stages[1]
    assert (done.usage, done.stages[0]) == (usage, talk)
    assert (report.name, report.units_in, report.units_out) == ("vocode", 30, 30 * 1920 - 555)


@pytest.mark.parametrize("family", [QWEN25])
def test_choices_and_replies_at_once_have_their_own_noise_and_voice(engine):
    frames, first, second = FRAMES[:13, :1], Reply(engine, voice="Ethan"), Reply(engine, voice="Chelsie")
    first.batch(Accepted(), codes(frames, 0, seed=1), codes(frames, 1, seed=-2), STOP, Delta(1, finish_reason="stop"))
    second.finish(Accepted(), codes(frames, seed=1), STOP, Done())
    first.finish(Done())
    found = first.data(0), first.data(1), second.data()
    assert len(set(found)) == 3
    for data, voice_and_seed in zip(found, [("Ethan", 1), ("Ethan", -2), ("Chelsie", 1)], strict=True):
        expected = sound_of(engine, frames, *voice_and_seed) * 32768
        np.testing.assert_allclose(np.frombuffer(data, "<i2"), expected, atol=1)
    with pytest.raises(RequestError, match="no voice 'Bob'; use one of: Ethan, Chelsie"):
        Reply(engine, voice="Bob").batch(Accepted())


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_a_change_of_speed_has_no_seam(engine, speed):
    reply = Reply(engine, speed=speed).finish(Accepted(), codes(FRAMES), STOP, Done())
    found, sound = np.frombuffer(reply.data(), "<i2"), sound_of(engine, FRAMES)
    assert len(reply.chunks()) > 2 and len(found) == round(len(sound) / speed)
    assert correlation(found, change_speed(sound, SAMPLE_RATE, speed)) > 0.9999


@pytest.mark.parametrize("audio_format", ["wav", "flac", "mp3", "opus", "aac"])
@pytest.mark.parametrize(("count", "seconds"), [(30, 2.38), (0, 0.2)])
def test_each_format_is_one_file_even_of_an_empty_answer(engine, audio_format, count, seconds):
    reply = Reply(engine, format=audio_format).finish(Accepted(), codes(FRAMES[:count]), STOP, Done())
    with av.open(io.BytesIO(reply.data())) as file:
        assert sum(frame.samples / frame.rate for frame in file.decode()) == pytest.approx(seconds, abs=0.1)


def test_a_choice_of_only_tool_calls_has_no_audio(engine):
    call = Delta(0, calls=[CallDelta(0, "{}", "id", "weather")], finish_reason="tool_calls")
    assert Reply(engine).finish(Accepted(), call, Done()).events[:-1] == [Accepted(), call]


@pytest.mark.parametrize("frame", [[1, 2, 3], [0, 0, 0, 64], [-1, 0, 0, 0]])
def test_codes_that_the_vocoder_lacks_fail_the_reply(engine, frame):
    failed = Reply(engine).finish(Accepted(), Codes(0, [frame])).events[-1]
    assert (failed.status, failed.message) == (400, "Each of the talker's frames must have 4 codes from 0 to 63.")
    assert engine.stats() == (0, 0)


@pytest.mark.parametrize("family", [QWEN25])
def test_a_cancelled_reply_stops_within_a_chunk_and_frees_its_state(engine, monkeypatch):
    runs, states, may_run, run, start = [], [], threading.Event(), CpuSession.run, engine.vocoder.start

    def gated(self, inputs):
        runs.append(self)
        may_run.wait()
        return run(self, inputs)

    def watched(*arguments):
        states.append(weakref.ref(utterance := start(*arguments)))
        return utterance

    monkeypatch.setattr(CpuSession, "run", gated)
    monkeypatch.setattr(engine.vocoder, "start", watched)
    reply = Reply(engine)
    job = reply.batch(Accepted(), Codes(0, [[5]] * 500))
    wait_until(lambda: runs)
    job.cancel()
    may_run.set()
    wait_until(lambda: states[0]() is None)
    assert (len(runs), reply.events) == (1, [Accepted(), CANCELLED])


def test_a_checkpoint_with_no_talker_loads_and_refuses_to_speak(tiny_omni):
    engine = VocodeEngine(VocodeOptions(checkpoint=str(tiny_omni(QWEN3, talker=False))))
    with pytest.raises(RequestError, match="only in text"):
        Reply(engine).batch(Accepted())
    engine.close()
