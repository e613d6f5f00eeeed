"""Each export, run by ONNX Runtime on the CPU inside its real engine, against torch."""

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from despina_backends.asr.engine import load_whisper
from despina_backends.asr.features import log_mel
from despina_backends.asr.kind import HearOptions
from despina_backends.asr.model import Decoder
from despina_backends.runtime.placement import Placement
from quality import PROSE
from support import diffusion, vision
from support.asr import EVENING, MORNING, RATE, silence, spoken, windows_of
from support.checkpoints import ON_GRAPH, load_reference, reference_greedy, reference_logprobs
from support.diffusion import attached, difference, reference_image, scene
from support.diffusion_checkpoints import load_pipeline
from support.embedders import TEXTS, embed
from support.engines import Run, running_engine

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": 20, "ignore_eos": True}


def places(runs_on):
    return [(part.name, part.runner, part.precision, part.note) for part in runs_on]


@pytest.mark.parametrize(
    "kind",
    ["smollm2", "gpt_oss", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ON_GRAPH if kind != "gpt_oss")],
)
def test_the_standard_decoder_drives_the_engine_to_the_same_tokens(exports_in_fp32, small, tiny, tokenizer, kind):
    folder, words = small.folder if kind == "smollm2" else tiny(kind), tokenizer.encode(PROSE.read_text()).ids
    prompts, model = [words[:1], words[10:15], words[100:137], words[100:120] + words[300:350]], load_reference(folder)
    expected = [reference_greedy(model, ids, 20) for ids in prompts]
    with running_engine(folder, precision="fp32", step_tokens=40, context_length=128) as engine:
        assert places(engine.describe().runs_on) == [("generate", "onnxruntime", "fp32", "")]
        assert type(engine._runner._network).__name__ == "ExportedNetwork"
        # The short one leaves an empty slot among the others.
        runs = [Run(engine, prompts[0], **GREEDY), Run(engine, [7, 8], max_tokens=2)]
        runs += [Run(engine, prompt, **GREEDY) for prompt in prompts[1:]]
        assert [run.token_ids() for run in (runs[0], *runs[2:])] == expected
        again = Run(engine, prompts[-1], **GREEDY)
        assert (again.token_ids(), again.usage.cached_tokens) == (expected[-1], len(prompts[-1]) - 1)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_the_decoder_in_half_precision_scores_a_prompt_closely(tiny, kind):
    prompt = list(range(500, 560))
    with running_engine(tiny(kind), precision="fp16") as engine:
        assert places(engine.describe().runs_on) == [("generate", "onnxruntime", "fp16", "")]
        scored = Run(engine, prompt, max_tokens=0, prompt_logprobs=0).events[1]
    expected = reference_logprobs(load_reference(tiny(kind)), prompt)[range(len(prompt) - 1), prompt[1:]]
    assert 1e-5 < np.abs(np.array([token.logprob for token in scored.tokens[1:]]) - expected.numpy()).max() < 0.1


@pytest.mark.parametrize("kind", ["smolvlm", *vision.QWENS])
def test_vision_encoders_give_the_reply_of_transformers(exports_in_fp32, tiny_vlm, kind):
    folder, message = tiny_vlm(kind), vision.user_message(*vision.PARTS, detail="high")
    inputs = (vision.smolvlm_inputs if kind == "smolvlm" else vision.qwen_inputs)(folder, vision.PARTS)
    tiles = {}
    for precision in ("fp32", "fp16"):
        with vision.running_stages(folder, precision, step_tokens=30) as stages:
            assert places(stages.vision_engine.describe().runs_on) == [("see", "onnxruntime", precision, "")]
            found = b"".join(tile.embeddings.data for tile in stages.encode(vision.chat_request(message)).tiles)
            tiles[precision] = np.frombuffer(found, np.float32)
            if precision == "fp32":
                vision.assert_same_reply(stages, message, inputs)
    assert 0 < np.linalg.norm(tiles["fp16"] - tiles["fp32"]) < 0.02 * np.linalg.norm(tiles["fp32"])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("fp16", 0.15)])
def test_whisper_gives_the_logits_of_transformers(exports_in_fp32, whisper_folder, precision, tolerance):
    samples, whisper = spoken(MORNING), load_whisper(HearOptions(checkpoint=str(whisper_folder), precision=precision))
    parts = [(f"hear.{part}", "onnxruntime", precision, "") for part in ("encoder", "decoder")]
    assert places(whisper.description.runs_on) == parts
    features = WhisperFeatureExtractor()(samples, sampling_rate=RATE, return_tensors="pt").input_features
    original = WhisperForConditionalGeneration.from_pretrained(whisper_folder, dtype=torch.float32)
    prompt, more = whisper.tokenizer.sot_sequence("en", False), [50364, 2205, 2446]
    with torch.inference_mode():
        expected = original(features, decoder_input_ids=torch.tensor([prompt + more])).logits[0, -4:]
    decoder = Decoder(whisper, whisper.encode(log_mel(samples, whisper.mel_filters)))
    found = [decoder.logits_after(each) for each in (prompt, *([token] for token in more))]
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_whisper_gives_the_cpus_tokens_and_times(monkeypatch, whisper_folder):
    samples = np.concatenate([spoken(MORNING), silence(27), spoken(EVENING)])

    def heard():
        whisper = load_whisper(HearOptions(checkpoint=str(whisper_folder), precision="fp32"))
        windows = windows_of(whisper, samples, with_words=True, prompt="A walk, and tea.")
        segments = [(each.start, each.end, each.tokens, each.words) for window in windows for each in window.segments]
        return whisper.description.runs_on[-1].name, segments

    name, expected = heard()
    monkeypatch.setattr(Placement, "is_accelerated", True)
    assert name == "hear" and heard() == ("hear.decoder", expected)
    assert sum(len(segment[-1]) for segment in expected) > 25


@pytest.mark.parametrize("kind", ["bert", "modernbert", "qwen3"])
def test_embedders_in_half_precision_give_the_vectors_of_sentence_transformers(tiny_embedder, kind):
    folder, reference = tiny_embedder(kind)
    found, expected = embed(folder, precision="fp16"), reference.encode(TEXTS, batch_size=1)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.min() > 1e-5 and errors.max() < 0.02


@pytest.mark.parametrize(("kind", "precision"), [("sd1", "fp32"), ("sd1", "fp16"), ("lcm", "fp16"), ("sdxl", "fp16")])
def test_stable_diffusions_networks_give_the_picture_of_diffusers(exports_in_fp32, tiny_pipeline, kind, precision):
    request, tolerance = {"prompt": "a red fox", "num_inference_steps": 3}, 0.5 if precision == "fp32" else 2
    with diffusion.running_stages(tiny_pipeline(kind), precision=precision) as stages:
        parts = [part for each in (stages.encoder, stages.engine, stages.decoder) for part in each.describe().runs_on]
        assert {(part.runner, part.note) for part in parts} == {("onnxruntime", "")} and len(parts) >= 4
        (found,) = stages.generate(seed=7, width=80, height=48, **request)
        assert (
            difference(found, reference_image(load_pipeline(tiny_pipeline(kind)), 7, width=80, height=48, **request))
            < tolerance
        )
        if kind == "sd1":
            (edited,) = stages.generate(seed=7, images=[attached(scene())], strength=0.7, **request)
            pipeline = load_pipeline(tiny_pipeline(kind), "StableDiffusionImg2ImgPipeline")
            assert difference(edited, reference_image(pipeline, 7, image=scene(), strength=0.7, **request)) < tolerance


@pytest.mark.parametrize(("kind", "precision"), [("sdxl", "fp16"), ("flux", "bf16"), ("qwen", "bf16"), ("sd3", "bf16")])
def test_pipelines_in_torch_run_in_half_precision(tiny_pipeline, kind, precision):
    request = {"prompt": "a red fox", "num_inference_steps": 3, "width": 80, "height": 48}
    with diffusion.running_stages(tiny_pipeline(kind), precision=precision, runner="torch") as stages:
        assert places(stages.engine.describe().runs_on) == [("denoise", "torch", precision, "")]
        (found,) = stages.generate(seed=7, **request)
    pipeline = load_pipeline(tiny_pipeline(kind))
    pipeline.to({"fp16": torch.float16, "bf16": torch.bfloat16}[precision])
    assert difference(found, reference_image(pipeline, 7, **request)) < 4
