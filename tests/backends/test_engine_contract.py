"""What `Engine` promises, checked for every engine. A gate holds each model, so that nothing depends on timing."""

import itertools
import queue
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from despina_backends.asr.engine import ASREngine
from despina_backends.asr.transcriber import Transcriber
from despina_backends.core.engine import Engine
from despina_backends.diffusion import engine as denoising
from despina_backends.diffusion.decoder import DecodeEngine
from despina_backends.diffusion.encoder import EncodeEngine
from despina_backends.diffusion.kind import DiffusionOptions
from despina_backends.embedding.engine import EmbeddingEngine
from despina_backends.embedding.kind import EmbedOptions
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.options import EngineOptions, PromptOptions
from despina_backends.llm.prompt_engine import PromptEngine
from despina_backends.llm.task import Task
from despina_backends.omni.audio.engine import ListenEngine
from despina_backends.omni.audio.spec import ListenOptions
from despina_backends.seq2seq.engine import Seq2SeqEngine
from despina_backends.seq2seq.task import Seq2SeqModel, Seq2SeqTask
from despina_backends.tts.engine import TTSEngine
from despina_backends.tts.kind import SpeakOptions
from despina_backends.tts.voice import Voice
from despina_backends.vision.engine import VisionEngine
from despina_backends.vision.kind import SeeOptions
from despina_wire.asr import TranscriptionRequest
from despina_wire.base import RunsOn
from despina_wire.embedding import EmbeddingRequest
from despina_wire.errors import RequestError
from despina_wire.events import Described, Prompt
from despina_wire.images import ImageRequest
from despina_wire.packing import Blob
from despina_wire.requests import CompletionRequest, TokenizeRequest
from despina_wire.sampling import Sampling
from despina_wire.tts import SpeechParams, SpeechRequest
from support.asr import recorded, silence
from support.checkpoints import SMALL
from support.diffusion import attached, scene
from support.embedders import MINILM
from support.jobs import Call
from support.omni import babble, load_omni_processor, wire_message
from support.scripted import ScriptedRunner, scripted_engine
from support.servers import wait_until
from support.vision import chat_request, load_input_processor, noise, user_message


class Gate:
    """Holds each call of a model until it is let through."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._waiting, self._is_open = monkeypatch, queue.SimpleQueue(), False
        self._held, self._lock = [], threading.Lock()

    def hold(self, holder, name):
        call = getattr(holder, name)

        def held(*arguments, **named):
            with self._lock:
                self._held.append(may_pass := threading.Event())
                if self._is_open:
                    may_pass.set()
            self._waiting.put(None)
            assert may_pass.wait(300)
            return call(*arguments, **named)

        self._monkeypatch.setattr(holder, name, held)

    def wait_for_a_call(self):
        self._waiting.get(timeout=300)

    def let_one_through(self):
        self._held.pop(0).set()

    def open(self):
        with self._lock:
            self._is_open = True
            for may_pass in self._held:
                may_pass.set()


@dataclass
class Case:
    engine: Engine
    request: Callable[[str], object]
    """Makes an owner's request."""
    max_jobs: int | None
    second_call: tuple[int, int]
    """How many of three requests run, and how many wait, during the model's second call."""
    settle: Callable[[], object] = list
    """Returns once what was submitted has reached the model's queue."""


def sampling(owner):
    return Sampling(max_tokens=5, ignore_eos=True, owner=owner)


def prompt(gate, fixture):
    gate.hold(processor := InputProcessor(PromptOptions(checkpoint=SMALL)), "task")
    return Case(PromptEngine(processor), lambda owner: CompletionRequest(prompt=["Hi"], owner=owner), None, (1, 1))


def llm(gate, fixture):
    gate.hold(runner := ScriptedRunner(lambda _: 100, num_slots=2), "run")
    engine = scripted_engine(runner, fixture("text_model"), max_sequences=2, max_queued=2)
    first_ids = itertools.count(200)  # A prompt would wait for another with the same prefix.
    return Case(engine, lambda owner: Task(prompts=[Prompt([next(first_ids)])], sampling=sampling(owner)), 4, (2, 1))


def seq2seq(gate, fixture):
    decoder = SimpleNamespace(step=lambda rows: np.zeros((len(rows), 49152), np.float32))
    gate.hold(runner := SimpleNamespace(bytes_per_token=1, encode=lambda _: decoder), "encode")
    model = Seq2SeqModel(fixture("text_model"), 64, 1, None)
    options = EngineOptions(checkpoint="", max_sequences=2, max_queued=2)
    engine = Seq2SeqEngine(runner, model, options, RunsOn("generate", "torch", "cpu", "fp32"))
    return Case(engine, lambda owner: Seq2SeqTask(prompts=[Prompt([200])], sampling=sampling(owner)), 4, (2, 1))


def embedding(gate, fixture):
    gate.hold(engine := EmbeddingEngine(EmbedOptions(checkpoint=MINILM, threads=1, max_queued=0)), "_run")
    return Case(
        engine,
        lambda owner: EmbeddingRequest(input=["Hi"], owner=owner),
        32,
        (2, 0),
        lambda: Call(engine, TokenizeRequest(prompt="Hi")).wait(),
    )


def vision(gate, fixture):
    folder, salts = fixture("tiny_vlm")("qwen2_vl"), itertools.count()
    engine, processor = VisionEngine(SeeOptions(checkpoint=str(folder), max_queued=0)), load_input_processor(folder)
    gate.hold(engine._encoder, "encode")

    def request(owner):
        return processor.task(chat_request(user_message(noise(56, 56)), owner=owner, cache_salt=str(next(salts))))

    return Case(engine, request, 4, (2, 0))


def listen(gate, fixture):
    folder, salts = fixture("mute_omni")("qwen3_omni_moe"), itertools.count()
    engine, processor = ListenEngine(ListenOptions(checkpoint=str(folder), max_queued=0)), load_omni_processor(folder)
    gate.hold(engine._encoder, "encode")

    def request(owner):
        return processor.task(chat_request(wire_message(babble(0.5)), owner=owner, cache_salt=str(next(salts))))

    return Case(engine, request, 4, (2, 0))


def asr(gate, fixture):
    gate.hold(Transcriber, "windows")
    file = Blob(recorded(silence(0.5)))
    engine = ASREngine(fixture("whisper"), max_queued=3)
    return Case(engine, lambda owner: TranscriptionRequest(file=file, owner=owner), 4, (1, 1))


def tts(gate, fixture):
    engine = TTSEngine(SpeakOptions(checkpoint=str(fixture("sine_voice")), max_requests=4))
    gate.hold(Voice, "synthesize")
    speech = SpeechParams(format="pcm")
    return Case(engine, lambda owner: SpeechRequest(input="One. Two.", speech=speech, owner=owner), 4, (1, 2))


def image_options(fixture):
    return DiffusionOptions(checkpoint=str(fixture("tiny_pipeline")("sd2")), max_queued=0)


def image_request(owner, **fields):
    return ImageRequest(**{"prompt": "fog", "width": 32, "height": 32, "num_inference_steps": 3} | fields, owner=owner)


def encode(gate, fixture):
    gate.hold(EncodeEngine, "encode")
    return Case(EncodeEngine(image_options(fixture)), image_request, 17, (1, 1))


def denoise(gate, fixture):
    gate.hold(denoising, "run_batch")
    encoder, engine = EncodeEngine(image_options(fixture)), denoising.DenoiseEngine(image_options(fixture))
    return Case(engine, lambda owner: encoder.encode(image_request(owner), lambda: None), 16, (3, 0))


def decode(gate, fixture):
    options = image_options(fixture)
    with closing(denoising.DenoiseEngine(options)) as engine:
        encoder = EncodeEngine(options)
        tasks = {
            owner: Call(engine, encoder.encode(image_request(owner), lambda: None)).result() for owner in ("", "other")
        }
    gate.hold(DecodeEngine, "decode")
    return Case(DecodeEngine(options), tasks.get, None, (1, 1))


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch)


@pytest.fixture(params=[prompt, llm, seq2seq, embedding, tts, *slow(vision, listen, asr, encode, denoise, decode)])
def case(request, gate):
    case = request.param(gate, request.getfixturevalue)
    yield case
    gate.open()
    case.engine.close()


def start(case, gate, count):
    """Returns with the first request held in the model."""
    calls = [Call(case.engine, case.request(""))]
    gate.wait_for_a_call()
    calls += [Call(case.engine, case.request("")) for _ in range(count - 1)]
    case.settle()
    return calls


def test_stats_count_what_runs_together_as_running_and_the_rest_as_waiting(case, gate):
    assert isinstance(case.engine.describe(), Described) and case.engine.stats() == (0, 0)
    calls = start(case, gate, 3)
    gate.let_one_through()
    gate.wait_for_a_call()
    wait_until(lambda: case.engine.stats() == case.second_call, 30)
    gate.open()
    assert [call.wait() for call in calls] == [None] * 3
    assert case.engine.stats() == (0, 0)


def test_cancelling_ends_one_request_once_and_no_other(case, gate):
    first, cancelled, last = start(case, gate, 3)
    cancelled.job.cancel()
    cancelled.job.cancel()
    gate.open()
    assert (first.wait(), cancelled.wait().code, last.wait()) == (None, "cancelled", None)
    assert case.engine.stats() == (0, 0) and cancelled.num_endings == 1


def test_a_full_queue_refuses_its_owner_and_admits_another(case, gate):
    calls = start(case, gate, case.max_jobs or 300)
    if case.max_jobs:
        with pytest.raises(RequestError) as refused:
            Call(case.engine, case.request(""))
        assert refused.value.event.status == 429
    other = Call(case.engine, case.request("other"))
    for call in calls:
        call.job.cancel()
    gate.open()
    assert other.wait() is None
    for call in calls:
        call.wait()
    assert Call(case.engine, case.request("")).wait() is None


def test_closing_ends_every_open_request_and_refuses_new_ones(case, gate):
    calls = start(case, gate, 3)
    (closer := threading.Thread(target=case.engine.close)).start()
    wait_until(lambda: all(call.job.cancel_reason for call in calls))
    gate.open()
    closer.join()
    assert [call.num_endings for call in calls] == [1] * 3
    assert [call.wait().status for call in calls[1:]] == [503] * 2
    with pytest.raises(RequestError, match="shutting down"):
        Call(case.engine, case.request(""))


@pytest.mark.parametrize("case", slow(encode, decode), indirect=True)
def test_owners_take_turns_at_the_image_encoder_and_decoder(case, gate):
    greedy, other = start(case, gate, 5), Call(case.engine, case.request("other"))
    for _ in range(3):
        gate.let_one_through()
        gate.wait_for_a_call()
    assert other.job.has_ended and sum(call.job.has_ended for call in greedy) == 2


@pytest.mark.parametrize("case", slow(encode), indirect=True)
def test_a_prompt_is_not_encoded_behind_an_edit(case, gate):
    edit = Call(case.engine, image_request("", images=[attached(scene())]))
    gate.wait_for_a_call()
    assert Call(case.engine, image_request("", only_check=True)).wait() is None and not edit.job.has_ended
