import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.media.video import sample_frames
from despina_backends.vision.families import load_processor
from despina_backends.vision.patches import cut_crops
from despina_wire.sampling import Lora
from support.media import filmed
from support.vision import (
    PARTS,
    QWENS,
    assert_same_reply,
    chat_request,
    disc,
    gemma4_inputs,
    load_input_processor,
    load_vlm_reference,
    noise,
    qwen_inputs,
    reference_inputs,
    reference_reply,
    running_stages,
    smolvlm_inputs,
    user_message,
)
from support.vision_checkpoints import VLMS

pytestmark = pytest.mark.slow


def test_smolvlm_answers_as_transformers_does(smolvlm):
    parts = [disc("green", (400, 300)), "What colour is the disc?"]
    inputs = smolvlm_inputs(smolvlm, parts, size={"longest_edge": 512})
    with running_stages(smolvlm) as stages:
        text = assert_same_reply(stages, user_message(*parts), inputs).text()
    assert "green" in text.lower()
    assert text == text.lstrip()


@pytest.mark.parametrize("kind", [kind for kind in VLMS if kind != "llava"])
def test_several_images_give_the_reply_of_transformers(stages, kind):
    inputs = reference_inputs(stages(kind).folder, PARTS)
    assert_same_reply(stages(kind), user_message(*PARTS, detail="high"), inputs)


@pytest.mark.parametrize("kind", ["gemma3", "mistral3", "qwen3_5"])
def test_a_prompt_whose_second_image_is_new_resumes_after_the_first(stages, kind):
    stages(kind).run(user_message(*PARTS, detail="high")).token_ids()
    parts = [*PARTS[:3], noise(90, 200, seed=5), "And now?"]
    inputs = reference_inputs(stages(kind).folder, parts)
    assert assert_same_reply(stages(kind), user_message(*parts, detail="high"), inputs).usage.cached_tokens > 16


@pytest.mark.parametrize("kind", ["smolvlm", *QWENS])
def test_text_alone_gives_the_reply_of_transformers(stages, kind):
    tokenizer = AutoTokenizer.from_pretrained(stages(kind).folder)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert_same_reply(stages(kind), user_message("Hello there"), {"input_ids": inputs["input_ids"]})


def test_onnx_runtimes_own_attention_takes_positions_with_axes_too(tiny_vlm, monkeypatch):
    monkeypatch.setenv("DESPINA_KERNELS", "off")
    with running_stages(tiny_vlm("qwen3_vl"), step_tokens=30) as stages:
        assert_same_reply(stages, user_message(*PARTS, detail="high"), qwen_inputs(stages.folder, PARTS))


def test_an_adapter_of_the_decoder_gives_the_reply_of_peft(stages, tmp_path):
    folder, message = stages("qwen2_vl").folder, user_message(*PARTS, detail="high")
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = get_peft_model(load_vlm_reference(folder), config)
    model.save_pretrained(tmp_path)
    expected, _ = reference_reply(model, qwen_inputs(folder, PARTS))
    with running_stages(folder, lora=f"tuned={tmp_path}") as tuned:
        assert tuned.run(message, lora=Lora(name="tuned")).token_ids() == expected != tuned.run(message).token_ids()


def test_a_config_in_the_flat_form_that_qwen_publishes_gives_the_same_reply(stages, tmp_path):
    folder = shutil.copytree(stages("qwen2_5_vl").folder, tmp_path / "flat")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    flat = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    (folder / "config.json").write_text(json.dumps(text | config | flat))
    with running_stages(folder) as published:
        assert (
            published.run(user_message(*PARTS)).token_ids()
            == stages("qwen2_5_vl").run(user_message(*PARTS)).token_ids()
        )


@pytest.mark.parametrize("kind", [*QWENS, "qwen3_5"])
def test_a_video_gives_the_reply_of_transformers(stages, kind):
    folder, pad = stages(kind).folder, "<|video_pad|>"
    processor, tokenizer = Qwen2VLImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    video = filmed([noise(120, 64, seed) for seed in range(5)], rate=1)
    frames = sample_frames(video, "", fps=1, max_frames=5, longest_side=999).images
    stills = processor([*frames, frames[-1]], return_tensors="pt")
    _, rows, columns = stills["image_grid_thw"][0].tolist()
    # The processor of images repeats each along the axis of time, where a video has two frames.
    patches = stills["pixel_values"].view(3, 2, rows * columns, 3, 2, -1)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
    pads = [pad * (rows * columns // 4 * (1 if kind.startswith("qwen3") else 3))]
    seen = [f"<|vision_start|>{each}<|vision_end|>" for each in pads]
    seen = [f"<{at} seconds>{seen[0]}" for at in (0.5, 2.5, 4.0)] if kind.startswith("qwen3") else seen
    text = f"<|im_start|>user\n{''.join(seen)}What happens?<|im_end|>\n<|im_start|>assistant\n"
    token_ids = tokenizer(text, return_tensors="pt")["input_ids"]
    inputs = {
        "input_ids": token_ids,
        "mm_token_type_ids": 2 * (token_ids == tokenizer.vocab[pad]).int(),
        "pixel_values_videos": patches.reshape(3 * rows * columns, -1),
        "video_grid_thw": torch.tensor([[3, rows, columns]]),
    }
    inputs |= {"second_per_grid_ts": torch.tensor([2.0])} if kind == "qwen2_5_vl" else {}
    assert_same_reply(stages(kind), user_message(video, "What happens?"), inputs, mm_processor_kwargs={"fps": 1})


def test_gemma4_reads_a_video_as_transformers_does(stages):
    folder, video = stages("gemma4_large").folder, filmed([noise(120, 64, seed) for seed in range(3)], rate=1)
    frames = sample_frames(video, "", fps=1, max_frames=3, longest_side=999).images
    stills = gemma4_inputs(folder, frames, max_soft_tokens=70)
    tokenizer, count = AutoTokenizer.from_pretrained(folder), int(stills["mm_token_type_ids"].sum()) // 3
    seen = " ".join(f"00:0{second} <|image>{'<|video|>' * count}<image|>" for second in range(3))
    text = f"<|im_start|>user\n{seen}What happens?<|im_end|>\n<|im_start|>assistant\n"
    token_ids = tokenizer(text, return_tensors="pt")["input_ids"]
    inputs = {
        "input_ids": token_ids,
        "mm_token_type_ids": 2 * (token_ids == tokenizer.vocab["<|video|>"]).int(),
        "pixel_values_videos": stills["pixel_values"],
        "video_position_ids": stills["image_position_ids"],
        "num_frames_per_video": torch.tensor([3]),
    }
    assert_same_reply(stages("gemma4_large"), user_message(video, "What happens?"), inputs)


@pytest.mark.parametrize(
    ("size", "kwargs"),
    [
        ((640, 480), {}),
        ((1, 1), {"size": {"longest_edge": 600}}),
        ((200, 20), {}),
        ((333, 1001), {"size": {"longest_edge": 1100}}),
        ((700, 500), {"do_image_splitting": False}),
    ],
)
def test_high_detail_gives_the_tokens_and_pixels_of_smolvlms_own_processor(smolvlm, size, kwargs):
    parts = ["Look: ", noise(*size), "\nWell?"]
    expected = smolvlm_inputs(smolvlm, parts, **kwargs)
    task = load_input_processor(smolvlm).task(
        chat_request(user_message(*parts, detail="high"), mm_processor_kwargs=kwargs)
    )
    assert task.prompts[0].token_ids == expected["input_ids"][0].tolist()
    tiles = np.concatenate(cut_crops(task.items[0], load_processor(Checkpoint(smolvlm)).resample))
    assert np.array_equal(tiles.transpose(0, 3, 1, 2), np.rint((expected["pixel_values"][0].numpy() + 1) * 127.5))


@pytest.mark.parametrize(("kind", "kernels"), [("smolvlm", ""), ("qwen2_5_vl", "off")])
def test_the_vision_encoder_in_eight_bits_stays_close(stages, kind, kernels, monkeypatch):
    request, folder = chat_request(user_message(*PARTS)), stages(kind).folder
    monkeypatch.setenv("DESPINA_KERNELS", kernels)
    with running_stages(folder, "int8") as rounded:
        both = [each.encode(request).tiles for each in (stages(kind), rounded)]
    exact, found = (np.frombuffer(b"".join(tile.embeddings.data for tile in tiles), np.float32) for tiles in both)
    assert 0 < np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
