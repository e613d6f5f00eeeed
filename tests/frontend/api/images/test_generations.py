"""/v1/images/generations, through Triton."""

import asyncio
import base64
import http.client
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from despina_wire.client import TritonClient
from despina_wire.events import Accepted, Done
from despina_wire.images import ImageRequest
from support.diffusion import TOLERANCE, difference, generate, images_of, pixels, reference_image, refused_field
from support.diffusion_checkpoints import load_pipeline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain(image_server):
    return images_of(generate(image_server))[0]


def test_the_sdk_gets_each_image_with_its_own_seed(image_server, tiny_pipeline):
    extra = {"seed": 2**63 - 1, "num_inference_steps": 3, "return_stage_metrics": True}
    reply = image_server.client.images.generate(model="gpt-image-1", prompt="fog", n=2, size="48x32", extra_body=extra)
    assert [(each.seed, each.width, each.height) for each in reply.data] == [(2**63 - 1, 48, 32), (-(2**63), 48, 32)]
    expected = reference_image(
        load_pipeline(tiny_pipeline("sd2")), 2**63, prompt="fog", width=48, height=32, num_inference_steps=3
    )
    assert difference(pixels(base64.b64decode(reply.data[1].b64_json)), expected) < TOLERANCE
    assert (reply.size, reply.output_format, reply.background) == ("48x32", "png", "opaque")
    assert (reply.usage.input_tokens, reply.usage.output_tokens_details.image_tokens) == (5, 2 * 6 * 4)
    stages = [(stage["name"], stage["units_in"]) for stage in reply.metrics["stage_metrics"]]
    assert stages == [("encode", 3), ("denoise", 6), ("decode", 48)]


def test_peak_memory_is_the_denoisers(image_server):
    def peak():
        status = Path(f"/proc/{image_server.stages()['denoise'].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9

    body = {"prompt": "A cat", "size": "64x64", "steps": 1}
    before, reply, after = peak(), image_server.http.post("/images/generations", json=body).json(), peak()
    assert before * 0.99 <= reply["timings"]["peak_memory"] <= after * 1.01


def test_a_seed_that_the_server_chose_draws_the_image_again(image_server):
    first, second = (generate(image_server, seed=None) for _ in range(2))
    again = generate(image_server, seed=first.json()["data"][0]["seed"])
    assert difference(*images_of(first), *images_of(again)) == 0 < difference(*images_of(first), *images_of(second))


@pytest.mark.parametrize(
    "fields",
    [
        {"size": "auto", "quality": "standard", "style": "vivid", "background": "auto", "moderation": "auto"},
        {"width": "64", "height": 64.0, "guidance": 7.5, "generator_device": "cpu", "user": "someone", "unknown": 1},
        {"steps": None, "extra_body": {"num_inference_steps": 3}, "lora": [], "negative_prompt": "", "image": []},
        {"steps": 9, "sampling_params_list": [{"steps": 3}], "bot_task": "vanilla", "use_system_prompt": "dynamic"},
        {"lora": {"name": "ink", "scale": 0}, "only_check": True, "num_frames": 1, "extra_params": {"eta": None}},
    ],
)
def test_other_spellings_and_defaults_give_the_same_image(image_server, plain, fields):
    assert difference(*images_of(generate(image_server, **fields)), plain) == 0


def test_every_spelling_of_an_adapter(image_server, plain):
    path = str(image_server.adapters["oil"])
    (expected,) = images_of(generate(image_server, lora={"name": "oil", "scale": 0.5}))
    assert difference(expected, plain) > TOLERANCE
    for fields in (
        {"lora": [{"name": "my label", "local_path": path, "int_id": 77, "scale": 0.5}]},
        {"lora": {"lora_int_id": 2, "lora_scale": 0.5}},
        *({name: "oil", "lora_scale": 0.5} for name in ("lora", "lora_name", "adapter", "model")),
        {"lora_path": path, "lora_scale": 0.5},
    ):
        assert difference(*images_of(generate(image_server, **fields)), expected) == 0, fields


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"size": size}, "size") for size in ("65x64", "0x0", "64", "9000x8", "4096x4096", 64, "-8x8")),
        ({"width": 64}, "height"),
        ({"width": 64, "height": 60}, "height"),
        ({"temperature": 0.5}, "temperature"),
        ({"resolution": 640}, "resolution"),
        ({"cfg_scale": 4}, "cfg_scale"),
        ({"lora_name": "none"}, "lora_name"),
        ({"lora": {"name": 5}}, "lora.name"),
        ({"lora": {"name": "ink", "weight": 0.5}}, "lora.weight"),
        ({"lora": {"name": "ink", "path": "/etc"}}, "lora"),
        ({"size": "64x64", "width": 32, "height": 32}, "size"),
        *(({name: value}, name) for name in ("n", "steps") for value in (0, 201, 1.5, "many")),
        ({"num_inference_steps": 5}, "steps"),
        ({"guidance": 21}, "guidance"),
        ({"seed": 2**63}, "seed"),
        ({"prompt": " "}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"quality": "hd"}, "quality"),
        *(({"lora": lora}, "lora") for lora in ("none", {"path": "/etc"}, {"int_id": 3}, {"scale": 2}, 7)),
        ({"lora": ["ink", "ink"]}, "lora"),
        ({"lora": "ink", "adapter": "oil"}, "lora"),
        ({"extra_params": {"latents": 1}}, "extra_params.latents"),
        ({"extra_params": {"prompt_2": "fog"}}, "extra_params.prompt_2"),
        ({"sampling_params_list": [{"temperature": 0}]}, "sampling_params_list[0].temperature"),
        ({"sampling_params_list": [{}, {}]}, "sampling_params_list"),
        ({"stream": True, "response_format": "url"}, "stream"),
        ({"stream": True, "size": "65x64"}, "size"),
        ({"stream": True, "stream_format": "chunks"}, "stream_format"),
        ({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "model"),
        *(
            ({name: value}, name)
            for name, value in {
                "layers": 3, "num_frames": 9, "fps": 8, "guidance_scale_2": 2, "flow_shift": 3, "strength": 0.5,
                "output_format": "mp4", "output_compression": 101, "response_format": "xml", "partial_images": 1,
                "background": "transparent", "style": "natural", "moderation": "low", "generator_device": "cuda",
                "image": "abcd", "mask": "abcd", "output_dir": "here", "kv_transfer_params": {"a": 1},
            }.items()
        ),
    ],
)  # fmt: skip
def test_bad_input_is_a_400_that_names_the_field(image_server, fields, param):
    assert refused_field(generate(image_server, **fields)) == param


def test_a_stages_refusal_says_which_of_the_clients_fields_caused_it(image_server):
    assert generate(image_server, size="65x64").json()["error"]["message"].endswith("'size' sets 'width'.")


def test_a_prompt_that_is_too_long_is_refused_or_cut_where_asked(image_server):
    prompt = "a fox " * 30
    error = generate(image_server, prompt=prompt).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 77 tokens")
    cut = generate(image_server, prompt=prompt, truncate_prompt=True)
    assert cut.json()["data"][0]["revised_prompt"] == "a fox " * 18 + "a"
    assert difference(*images_of(cut), *images_of(generate(image_server, prompt="a fox " * 18 + "a"))) == 0


def test_quality_scales_the_models_steps(image_server):
    reply = generate(image_server, steps=None, quality="low", size="16x16", return_stage_metrics=True).json()
    assert reply["metrics"]["stage_metrics"][1]["units_in"] == 25


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_lower_compression_makes_a_smaller_file_of_the_format(image_server, kind):
    replies = (
        generate(image_server, output_format=kind, output_compression=level, size="256x256") for level in (100, 10)
    )
    large, small = (base64.b64decode(reply.json()["data"][0]["b64_json"]) for reply in replies)
    assert len(small) < len(large)
    assert Image.open(io.BytesIO(small)).format == kind.upper()


def test_a_url_serves_the_image(image_server, plain):
    url = generate(image_server, response_format="url").json()["data"][0]["url"]
    found = image_server.http.get(url)
    assert url.startswith(image_server.url) and found.headers["content-type"] == "image/png"
    assert np.array_equal(pixels(found.content), plain)
    bare, another = url.partition("?")[0], {"authorization": "Bearer another"}
    assert image_server.http.get(url, headers=another).content == image_server.http.get(bare).content == found.content
    for wrong in (bare, url.replace(".png", ".jpeg"), f"{url}%00", url.replace("expires=", "expires=9")):
        assert image_server.http.get(wrong, headers=another).status_code == 404


def test_a_file_is_an_attachment_and_several_are_a_zip(image_server, plain):
    one, two = (generate(image_server, response_format="file", n=n) for n in (1, 2))
    assert one.headers["content-disposition"] == 'attachment; filename="image-1.png"'
    assert np.array_equal(pixels(one.content), plain)
    assert zipfile.ZipFile(io.BytesIO(two.content)).namelist() == ["image-1.png", "image-2.png"]


def test_paths_stay_inside_the_root_and_replace_nothing(image_server, plain):
    def saved_at(**fields):
        return [Path(item["path"]) for item in generate(image_server, response_format="path", **fields).json()["data"]]

    assert saved_at(output_path="new/é.png") == [image_server.root / "new/é.png"]
    assert np.array_equal(pixels((image_server.root / "new/é.png").read_bytes()), plain)
    assert [path.name for path in saved_at(output_path="fox.jpg", n=2)] == ["fox-1.jpg", "fox-2.jpg"]
    assert Image.open(image_server.root / "fox-1.jpg").format == "JPEG"
    assert len({*saved_at(output_dir=str(image_server.root / "all")), *saved_at(output_dir="all")}) == 2
    (image_server.root / "link").symlink_to(image_server.root.parent)
    before = set(image_server.root.parent.rglob("*"))
    for fields in (
        *({"output_path": path} for path in ("../out.png", "link/out.png", "new/é.png", "a.txt", "a\0.png")),
        {"output_path": str(image_server.root.parent / "out.png")},
        {"output_path": "fox.jpg", "n": 2, "seed": 0},
        {"output_path": "a.png", "output_format": "webp"},
        *({"output_dir": path} for path in ("..", "link", "new/é.png/in", "x" * 300)),
    ):
        assert refused_field(generate(image_server, response_format="path", **fields)) == next(iter(fields))
    assert set(image_server.root.parent.rglob("*")) == before


def test_a_stream_has_previews_and_then_the_same_image(image_server):
    extra = {"seed": 1, "steps": 8}
    events = list(
        image_server.client.images.generate(prompt="a red fox", stream=True, partial_images=3, extra_body=extra)
    )
    assert [event.type for event in events] == ["image_generation.partial_image"] * 3 + ["image_generation.completed"]
    assert [event.partial_image_index for event in events[:3]] == [0, 1, 2]
    *previews, final = (pixels(base64.b64decode(event.b64_json)) for event in events)
    assert difference(final, *images_of(generate(image_server, steps=8))) == 0
    assert difference(previews[0], final) > difference(previews[2], final) > 0
    assert events[-1].usage.output_tokens == 64


@pytest.mark.parametrize("stream", [True, False])
def test_a_small_request_passes_a_long_one_whose_client_then_stops_it(image_server, stream):
    """The long one would take hours, and the last request waits behind anything that still runs."""
    body = json.dumps({"prompt": "fog", "size": "512x512", "n": 10, "steps": 200, "stream": stream})
    with closing(http.client.HTTPConnection(image_server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/images/generations", body)
        assert not stream or connection.getresponse().status == 200
        for _ in range(2):
            assert images_of(generate(image_server, steps=1))
    assert images_of(generate(image_server, priority=1))


def test_running_out_of_memory_fails_that_request_alone(image_server, plain):
    with ThreadPoolExecutor(1) as client:
        large = client.submit(generate, image_server, size="1024x1024", steps=1, guidance=1)
        assert difference(*images_of(generate(image_server)), plain) == 0
    assert (large.result().status_code, large.result().json()["error"]["code"]) == (507, "out_of_memory")
    assert difference(*images_of(generate(image_server)), plain) == 0
    assert "Starting Triton again" not in image_server.log


def test_a_client_of_triton_needs_no_frontend(image_server, plain):
    async def events(**fields):
        client = TritonClient(image_server.triton)
        request = ImageRequest(prompt="a red fox", seed=1, **fields)
        found = [event async for batch in client.infer("images", "", request) for event in batch]
        await client.close()
        return found

    accepted, image, done = asyncio.run(events(num_inference_steps=3))
    assert (type(accepted), type(done), difference(pixels(image.data), plain)) == (Accepted, Done, 0)
    (failed,) = asyncio.run(events(n=11))
    assert (failed.status, failed.param) == (400, "n")
