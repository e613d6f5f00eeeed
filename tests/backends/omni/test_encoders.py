"""The engines before the thinker, with no Triton: their other precisions and runners, and what they refuse."""

import json
import shutil
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from despina_backends import registry
from despina_backends.llm.multimodal import mrope_positions
from despina_backends.omni.audio.engine import ListenEngine
from despina_backends.omni.audio.spec import ListenOptions
from despina_backends.omni.prompt_engine import cut_at_pauses
from despina_backends.runtime.placement import Placement
from despina_backends.vision.engine import VisionEngine
from despina_backends.vision.kind import SeeOptions
from despina_wire.errors import RequestError
from despina_wire.packing import Blob
from support.engines import Run, running_engine
from support.jobs import Call
from support.omni import RATE, Film, babble, load_omni_processor, omni_inputs, thinker_reply, wire_message
from support.omni_checkpoints import load_omni
from support.vision import chat_request, noise

CHAT = [Film(4, fps=1.6, sound=babble(2.3)), "and", babble(2.013, 1), noise(70, 90)]


def task_for(folder, *parts, **options):
    request = chat_request(wire_message(*parts), logprobs=0, mm_processor_kwargs={"use_audio_in_video": True})
    return load_omni_processor(folder, **options).task(request)


@contextmanager
def listening(folder, **options):
    with closing(ListenEngine(ListenOptions(checkpoint=str(folder), **options))) as engine:
        yield engine


def assert_same_reply(folder, reference, inputs, runs_on, **options):
    seeing = VisionEngine(SeeOptions(checkpoint=str(folder), precision="fp32"))
    with listening(folder, precision="fp32") as listener, closing(seeing):
        task = Call(seeing, Call(listener, task_for(folder, *CHAT)).result()).result()
    with running_engine(folder, precision="fp32", step_tokens=50, **options) as engine:
        assert engine.describe().runner == runs_on
        tokens = Run(engine, task=task).tokens()
    token_ids, logprobs = thinker_reply(reference, inputs, 8)
    assert [each.id for each in tokens] == token_ids
    assert [each.logprob for each in tokens] == pytest.approx(logprobs, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["onnxruntime", "torch"])
def test_the_exports_and_torch_give_the_reply_of_transformers(monkeypatch, omni_folder, omni_reference, runner):
    monkeypatch.setattr(Placement, "is_accelerated", True)
    inputs, options = omni_inputs(omni_folder, CHAT, use_audio_in_video=True), {"runner": runner, "context_length": 512}
    assert_same_reply(omni_folder, omni_reference, inputs, runner, **options)


@pytest.mark.slow
def test_a_thinker_that_was_saved_alone_is_served_too(mute_omni, family, tmp_path):
    whole = mute_omni(family)
    folder = shutil.copytree(whole, tmp_path / "alone", ignore=shutil.ignore_patterns("*.safetensors"))
    (reference := load_omni(whole)).thinker.save_pretrained(folder)
    assert "thinker_config" not in json.loads((folder / "config.json").read_text())
    assert registry.kind_of(str(folder)).name == "audio"
    assert_same_reply(folder, reference, omni_inputs(whole, CHAT, use_audio_in_video=True), "onnxruntime+kernels")


@pytest.mark.parametrize(
    ("precision", "runner", "tolerance"),
    [("fp32", "onnxruntime", 1e-3), (None, "onnxruntime+kernels", 0.05), ("fp16", "onnxruntime", 0.02)],
)
def test_the_audio_encoder_in_each_precision(omni_folder, omni_reference, precision, runner, tolerance):
    with listening(omni_folder, precision=precision) as engine:
        assert engine.describe().runs_on[0].runner == runner
        for seconds in (0.5, 2, 2.015, 2.05, 4.321):
            (tile,) = Call(engine, task_for(omni_folder, babble(seconds))).result().tiles
            inputs = omni_inputs(omni_folder, [babble(seconds)])
            with torch.inference_mode():
                heard = omni_reference.thinker.get_audio_features(
                    inputs["input_features"], inputs["feature_attention_mask"]
                )
            expected = heard.last_hidden_state.numpy()
            found = np.frombuffer(tile.embeddings.data, "f4").reshape(len(expected), -1)
            assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(("fps", "seconds"), [(2, 0.1), (1.6, 9), (0.5, 7), (0.1, 45), (0.05, 20)])
def test_tokens_and_positions_are_those_of_transformers(omni_folder, omni_reference, fps, seconds):
    chat = ["A", Film(6, fps, babble(seconds)), noise(60, 90), babble(1)]
    task, inputs = task_for(omni_folder, *chat), omni_inputs(omni_folder, chat, use_audio_in_video=True)
    assert task.prompts[0].token_ids == inputs["input_ids"][0].tolist()
    names = ["input_ids", "image_grid_thw", "video_grid_thw", "attention_mask", "use_audio_in_video"]
    lengths = inputs["feature_attention_mask"].sum(1)
    expected, _ = omni_reference.thinker.get_rope_index(
        *map(inputs.get, names), lengths, inputs["video_second_per_grid"]
    )
    np.testing.assert_allclose(mrope_positions(expected.shape[-1], task.tiles), expected[:, 0].T, atol=1e-3)


def test_a_sound_that_is_too_long_for_the_encoder_is_refused(mute_omni):
    folder, silence = mute_omni("qwen2_5_omni"), np.zeros(300 * RATE + 1, np.float32)
    assert task_for(folder, silence[1:], context_length=32768).tiles[0].num_tokens == 7500
    with pytest.raises(RequestError, match=r"300 seconds that this model's audio encoder takes; send a shorter"):
        task_for(folder, silence, context_length=32768)


def test_a_direct_callers_sounds_must_fit_their_tiles(omni_folder):
    task = task_for(omni_folder, babble(1))
    with listening(omni_folder, precision="fp32") as engine:
        for samples in (b"", bytes(64_001), bytes(128_000), np.full(RATE, np.nan, "f4").tobytes()):
            with pytest.raises(RequestError, match="'sounds'"):
                Call(engine, replace(task, sounds=[Blob(samples)])).result()


def test_a_recording_is_cut_in_its_pauses_and_loses_no_sample():
    samples = np.concatenate([babble(7), np.zeros(RATE, "f4"), babble(6, 1), np.zeros(RATE, "f4"), babble(5, 2)])
    clips = list(cut_at_pauses(np.split(samples, 20), 10 * RATE))
    first, second, _ = np.cumsum([len(clip) for clip in clips]) / RATE
    assert 7 < first < 8 and 14 < second < 15 and np.array_equal(np.concatenate(clips), samples)
