"""A GPU's paths through real Triton. With no GPU, half precision takes them on the CPU."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from despina_backends.asr.engine import load_whisper
from despina_backends.asr.kind import HearOptions
from despina_backends.runtime.placement import find_driver
from despina_tools.commands.build import build
from support.asr import EVENING, MORNING, TINY_WHISPER, recorded, spoken, windows_of
from support.checkpoints import SMALL
from support.diffusion import difference, generate, images_of, reference_image
from support.diffusion_checkpoints import load_pipeline
from support.media import data_uri, saved
from support.servers import DESPINA, serving, user
from support.vision import disc

pytestmark = pytest.mark.slow


def assert_hears_as_the_cpu_does(server):
    """Two requests at once, which take turns at the decoder, each with a KV cache of its own."""
    recordings = [spoken(MORNING), spoken(EVENING)]
    fields = {"model": "whisper-1", "response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    with ThreadPoolExecutor() as pool:
        create = partial(server.client.audio.transcriptions.create, **fields)
        replies = list(pool.map(lambda samples: create(file=("a.wav", recorded(samples))), recordings))
    exact = load_whisper(HearOptions(checkpoint=TINY_WHISPER, precision="fp32"))
    for reply, samples in zip(replies, recordings, strict=True):
        segments = [each for window in windows_of(exact, samples, with_words=True) for each in window.segments]
        assert [each.tokens for each in reply.segments] == [each.tokens for each in segments]
        expected = [(word.start, word.end) for each in segments for word in each.words]
        np.testing.assert_allclose([(word.start, word.end) for word in reply.words], expected, atol=0.05)


def test_every_job_runs_on_what_was_built_and_the_server_says_on_what(tiny_vlm, tiny_embedder, tiny_pipeline, tmp_path):
    embedder, reference = tiny_embedder("bert")
    models = [SMALL, tiny_vlm("qwen3_vl"), TINY_WHISPER, embedder, tiny_pipeline("lcm")]
    for model in models:
        build([str(model), "--target", "onnx", "--out", str(tmp_path)])
    built = set(tmp_path.rglob("*.onnx"))
    with serving(*models, "--precision", "fp16", "--device", "cpu", "--engines", tmp_path) as server:
        fields = {"messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 12}
        assert "Paris" in server.client.chat.completions.create(model=SMALL, **fields).choices[0].message.content
        image = [{"type": "image_url", "image_url": {"url": data_uri(saved(disc("red")))}}]
        assert server.chat(image, model="qwen3_vl").json()["usage"]["completion_tokens"] == 8
        assert_hears_as_the_cpu_does(server)
        vector = server.client.embeddings.create(model="bert", input="A fox").data[0].embedding
        np.testing.assert_allclose(vector, reference.encode("A fox"), atol=0.02)
        expected = reference_image(load_pipeline(tiny_pipeline("lcm")), 1, prompt="a red fox", num_inference_steps=3)
        assert difference(images_of(generate(server))[0], expected) < 2

        cards = server.http.get("/v1/models").json()["data"]
        parts = [(card["id"], part) for card in cards for part in card.get("runs_on", [])]
        assert {
            part["name"] for _, part in parts if (part["runner"], part["precision"]) == ("onnxruntime", "fp16")
        } == {
            *("generate", "see", "hear.encoder", "hear.decoder", "embed", "encode.text_encoder"),
            *("encode.vae.encoder", "denoise.unet", "decode.vae.decoder"),
        }
        for name, part in parts:
            assert f"{name}: {part['name']} runs on {part['runner']} (cpu, {part['precision']})." in server.log
        assert "Traceback" not in server.log
    assert set(tmp_path.rglob("*.onnx")) == built


def test_a_model_with_no_graph_runs_in_torch_and_says_why(tiny):
    with serving(tiny("gpt_neox"), "--precision", "bf16", "--device", "cpu") as server:
        assert server.complete().json()["usage"]["completion_tokens"] == 8
        note = "a 'gpt_neox' model has no graph; bf16, since --precision says so"
        part = {"name": "generate", "runner": "torch", "device": "cpu", "precision": "bf16", "note": note}
        assert server.http.get("/v1/models/gpt_neox").json()["runs_on"] == [part]
        assert f"generate runs on torch (cpu, bf16): {note}." in server.log


@pytest.mark.skipif(bool(find_driver().gpus), reason="there is a GPU")
@pytest.mark.parametrize("flags", [["--runner", "tensorrt"], ["--device", "cuda"]])
def test_demanding_a_gpu_where_there_is_none_stops_the_server(tiny, flags):
    result = subprocess.run([DESPINA, "serve", tiny("qwen3"), "--port", "0", *flags], capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and "NVIDIA driver" in result.stderr
