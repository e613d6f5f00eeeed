"""The thinker's and the talker's engines together, against transformers' codes."""

import pytest

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.omni.talker import engine as talker_engine
from despina_backends.omni.talker.engine import ReplyStart
from despina_backends.omni.talker.messages import TalkerPrompt
from despina_backends.omni.talker.spec import talker_specs
from despina_backends.omni.talker.voices import find_speaker
from despina_backends.omni.thinker import AnswerTokens
from despina_backends.runtime.exports import Export, find_plan
from despina_backends.runtime.placement import find_compilers
from despina_wire.errors import RequestError
from despina_wire.events import CallDelta, Delta, Failed
from despina_wire.tts import HIGH_VOICES, LOW_VOICES, Codes, SpeechParams, SpokenReply
from support.cuda_provider import assert_runs_on_cuda
from support.jobs import Call
from support.omni_checkpoints import IDS
from support.omni_speech import Speaking, reference_codes, speaking_engines, text_inputs
from support.servers import wait_until


def turn(role, text=None):
    opening = [IDS["im_start"], IDS[role], IDS["Ċ"]]
    return opening if text is None else [*opening, *(IDS[each] for each in text), IDS["im_end"], IDS["Ċ"]]


def chat(text):
    return [*turn("system", "Kind"), *turn("user", text), *turn("assistant")]


@pytest.fixture(scope="module")
def engines(omni_folder):
    with speaking_engines(omni_folder) as both:
        yield both


@pytest.mark.slow
class TestEngines:
    @pytest.mark.parametrize(("num_tokens", "num_frames"), [(1, 6), (9, 24), (20, 5)])
    def test_codes_are_those_of_transformers(self, engines, omni_reference, num_tokens, num_frames):
        run = Speaking(engines, chat("Hello"), {"max_tokens": num_frames}, max_tokens=num_tokens)
        token_ids, frames = reference_codes(omni_reference, text_inputs(chat("Hello")), num_tokens, num_frames)
        assert (run.token_ids(), run.frames()) == (token_ids, frames)
        assert len(frames) == num_frames
        assert run.of(Delta)[-1] is run.events[-2]

    def test_replies_at_once_are_those_alone_even_with_one_slot(self, engines, omni_folder, omni_reference):
        texts = ["Hello", "Another" * 30, "Third"]
        expected = [reference_codes(omni_reference, text_inputs(chat(text)), 30, 40)[1] for text in texts]
        with speaking_engines(omni_folder, talker={"max_sequences": 1}) as narrow:
            for both in (engines, narrow):
                runs = [Speaking(both, chat(text), {"max_tokens": 40}, max_tokens=30) for text in texts]
                assert [run.frames() for run in runs] == expected

    def test_a_later_turn_comes_from_both_caches(self, engines, omni_reference):
        first = Speaking(engines, opening := chat("Cached" * 12), {"max_tokens": 4}, max_tokens=6)
        prompt = [*opening, *first.token_ids(), IDS["im_end"], IDS["Ċ"], *turn("user", "More"), *turn("assistant")]
        second = Speaking(engines, prompt, {"max_tokens": 12}, max_tokens=6)
        assert second.frames() == reference_codes(omni_reference, text_inputs(prompt), 6, 12)[1]
        assert second.events[-1].usage.cached_tokens > len(opening)
        assert second.report.units_in < 40 < first.report.units_in

    def test_each_speaker_and_each_choice_has_its_own_codes(self, engines, omni_reference):
        other = Speaking(engines, chat("Hello"), {"max_tokens": 8}, voice="nova", max_tokens=4)
        assert other.frames() == reference_codes(omni_reference, text_inputs(chat("Hello")), 4, 8, "Chelsie")[1]
        assert other.frames() != reference_codes(omni_reference, text_inputs(chat("Hello")), 4, 8)[1]
        sampled = {"max_tokens": 8, "temperature": 1, "ignore_eos": True}
        runs = [Speaking(engines, chat("Hello"), sampled, max_tokens=4, n=2, seed=seed) for seed in (1, 1, 2)]
        first, again, unlike = ([run.frames(choice) for choice in (0, 1)] for run in runs)
        assert first == again != unlike
        assert first[0] != first[1]
        assert {event.seed for event in runs[0].of(Codes)}.isdisjoint(event.seed for event in runs[0].of(Codes, 1))

    def test_speech_ends_at_its_end_code_and_a_cut_is_reported(self, engines):
        stop_id = Speaking(engines, chat("Hello"), {"max_tokens": 1}, max_tokens=3).token_ids()[2]
        cut = Speaking(engines, chat("Hello"), {"max_tokens": 9}, stop_token_ids=[stop_id])
        end_code = cut.frames()[5][0]
        whole = Speaking(engines, chat("Hello"), {"stop_token_ids": [end_code]}, stop_token_ids=[stop_id])
        assert whole.frames() == cut.frames()[: [frame[0] for frame in cut.frames()].index(end_code)]
        assert [run.of(Delta)[-1].finish_reason for run in (cut, whole)] == ["length", "stop"]
        assert stop_id not in whole.spoken_ids

    def test_a_talker_that_misses_its_end_is_stopped(self, engines):
        run = Speaking(engines, chat("Hello"), {"ignore_eos": True}, max_tokens=2)
        assert len(run.frames()) in (163, 650)  # 13 seconds.

    def test_a_cut_reply_that_is_preempted_before_its_last_word_still_ends(self, engines, monkeypatch):
        prompt, scheduler = chat("Preempted"), engines.thinker._scheduler
        expected, schedule = Speaking(engines, prompt, {"max_tokens": 6}, max_tokens=3).frames(), scheduler.schedule

        def preempt_first(*budget):  # It resumes from the first run's tokens, which are all in the prefix cache.
            for sequence in [each for each in scheduler.running if len(each.token_ids) == len(prompt) + 3]:
                scheduler._preempt(sequence)
            return schedule(*budget)

        monkeypatch.setattr(scheduler, "schedule", preempt_first)
        assert Speaking(engines, prompt, {"max_tokens": 6}, max_tokens=3).frames() == expected

    def test_an_empty_answer_has_no_codes(self, engines):
        run = Speaking(engines, chat("Hello"), logit_bias={IDS["im_end"]: 100})
        assert (run.frames(), run.of(Delta)[-1].finish_reason, run.report.units_out) == ([], "stop", 0)

    def test_prompts_that_would_take_too_much_memory_are_refused(self, engines, monkeypatch):
        monkeypatch.setattr(talker_engine, "_MAX_PROMPT_BYTES", 1)
        starts = [ReplyStart(SpokenReply(key, SpeechParams()), TalkerPrompt(chat("Hi"), [], "", 0, 0)) for key in "ab"]
        first = Call(engines.talker, starts[0])
        with pytest.raises(RequestError, match="busy with 1 long prompts"):
            Call(engines.talker, starts[1])
        first.job.cancel()
        first.wait()
        Call(engines.talker, starts[1]).job.cancel()

    def test_a_cancelled_reply_leaves_nothing(self, engines):
        run = Speaking(engines, chat("Hello"), {"ignore_eos": True}, max_tokens=1500)
        wait_until(lambda: engines.talker.stats().running)
        run.talker_job.cancel()
        run.thinker_job.cancel()
        assert isinstance(run.events[-1], Failed)
        wait_until(lambda: engines.talker.stats() == engines.thinker.stats() == (0, 0))
        assert not engines.talker._replies


@pytest.mark.slow
def test_the_exports_give_the_same_codes_and_compile(omni_folder, omni_reference):
    on_device = {"runner": "onnxruntime", "precision": "fp16", "context_length": 256, "device_cache_mb": 64}
    with speaking_engines(omni_folder, talker=on_device) as both:
        runs = [Speaking(both, chat(text), {"max_tokens": 3}, max_tokens=4) for text in ("Hello", "Other")]
        expected = [reference_codes(omni_reference, text_inputs(chat(text)), 4, 3)[1] for text in ("Hello", "Other")]
        assert [run.frames() for run in runs] == expected
        assert {each.precision for each in both.talker.describe().runs_on} == {"fp16"}
    compiler = next((each for each in find_compilers() if each.target == "tensorrt-rtx"), None)
    if compiler is None:
        pytest.skip("TensorRT-RTX is only for x86")
    for spec in talker_specs(Checkpoint(omni_folder), 256):
        assert b"logits" in find_plan(Export(spec, "fp16", ""), compiler, None).read_bytes()
        assert_runs_on_cuda(spec)


@pytest.mark.parametrize(
    ("steps", "spoken"),
    [
        ([("Hi", {"text": "Hi"}), (" you", {"text": " you"})], [0, 1]),
        ([("<t>", {}), ("t", {"reasoning": "t"}), ("</t>", {}), ("\n", {}), ("t", {"text": "t"})], [4]),
        (
            [("A", {"text": "A"}), ("<c>", {}), ("f", {"calls": [CallDelta(0)]}), ("</c>", {}), ("c", {"text": "c"})],
            [0, 4],
        ),
        ([("a", {}), ("a", {"text": "a"}), ("c", {"text": "ac"})], [0, 1, 2]),
        ([("go S", {"text": "go "}), ("TOP", {})], [0]),
        ([("go S", {"text": "go "}), ("un", {"text": "Sun"})], [0, 1]),
        ([(b"\xc3", {}), (b"\xa9", {"text": "é"}), (b"\xff", {"text": "\ufffd"})], [0, 1, 2]),
    ],
)
def test_only_the_tokens_of_the_answer_are_spoken(steps, spoken):
    answer, found = AnswerTokens(), []
    for position, (data, fields) in enumerate(steps):
        answer.add(position, data if isinstance(data, bytes) else data.encode())
        found += answer.release(Delta(0, **fields))
    assert found == spoken


def test_openais_voices_map_onto_speakers_of_their_pitch():
    speakers = ["Ethan", "Chelsie", "Aiden"]
    assert {find_speaker(name, speakers, "ethan") for name in HIGH_VOICES} == {"Chelsie"}
    assert {find_speaker(name, speakers, "ethan") for name in LOW_VOICES} == {"Ethan", "Aiden"}
    assert [find_speaker(name, speakers, "ethan") for name in ("", "AIDEN")] == ["Ethan", "Aiden"]
    assert find_speaker("alloy", ["Tuned"], "ethan") == "Tuned"
    with pytest.raises(RequestError, match="use Ethan, Chelsie, Aiden"):
        find_speaker("nobody", speakers, "ethan")
