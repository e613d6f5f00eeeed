"""Each family's processor and vision encoder, with no decoder."""

import re
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from despina_backends.runtime.placement import Placement
from despina_backends.vision.engine import VisionEngine
from despina_backends.vision.kind import SeeOptions
from support.vision import (
    PARTS,
    Stages,
    chat_request,
    load_input_processor,
    load_vlm_reference,
    noise,
    reference_inputs,
    user_message,
)

ENCODERS = ["qwen3_5", "gemma3", "gemma4", "gemma4_large", "mistral3", "lfm2_vl"]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}


def embeddings_of(folder, precision="fp32", **fields):
    with closing(VisionEngine(SeeOptions(checkpoint=str(folder), precision=precision))) as engine:
        stages = Stages(folder, load_input_processor(folder), engine, None)
        tiles = stages.encode(chat_request(user_message(*PARTS, detail="high"), **fields)).tiles
    rows = [np.frombuffer(tile.embeddings.data, np.float32).reshape(tile.stop - tile.start, -1) for tile in tiles]
    return np.concatenate(rows)


@torch.inference_mode()
def reference_embeddings(folder, **options):
    inputs = reference_inputs(folder, PARTS, **options)
    visual = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image", "spatial"))}
    return torch.cat(list(load_vlm_reference(folder).model.get_image_features(**visual).pooler_output)).numpy()


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "kwargs"), [*((kind, {}) for kind in ENCODERS), ("gemma3", PAN_AND_SCAN)])
def test_the_embeddings_are_those_of_transformers(tiny_vlm, kind, kwargs):
    found = embeddings_of(tiny_vlm(kind), mm_processor_kwargs=kwargs)
    assert error(found, reference_embeddings(tiny_vlm(kind), **kwargs)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [
        ("gemma3", PAN_AND_SCAN),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_max_num_crops": 3}),
        ("gemma4", {"max_soft_tokens": 70}),
        ("mistral3", {"size": {"longest_edge": 500}}),
        ("lfm2_vl", {"max_image_tokens": 30}),
    ],
)
def test_images_of_any_shape_get_the_tokens_of_the_models_own_processor(tiny_vlm, kind, kwargs):
    sizes = [(1, 1), (900, 5), (7, 700), (1100, 260), (300, 1000), (301, 299), (420, 140), (170, 330), (257, 129)]
    parts, folder = [part for size in sizes for part in (noise(*size), "and\n")], tiny_vlm(kind)
    request = chat_request(user_message(*parts, detail="high"), mm_processor_kwargs=kwargs)
    task = load_input_processor(folder, context_length=9999).task(request)
    assert task.prompts[0].token_ids == reference_inputs(folder, parts, **kwargs)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [
        ("gemma3", "vision_tower.vision_model."),
        ("gemma3", "model.vision_tower."),
        ("mistral3", "model.vision_tower."),
        ("lfm2_vl", "model.vision_tower.vision_model."),
    ],
)
def test_the_tensor_names_of_other_versions_of_transformers_are_read(tiny_vlm, tmp_path, kind, prefix):
    file = shutil.copytree(tiny_vlm(kind), tmp_path / kind) / "model.safetensors"
    saved = load_file(file)
    renamed = {re.sub(r"^(model\.)?vision_tower\.(vision_model\.)?", prefix, name): saved[name] for name in saved}
    assert renamed.keys() != saved.keys()
    save_file(renamed, file)
    assert np.array_equal(embeddings_of(file.parent), embeddings_of(tiny_vlm(kind)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ENCODERS)
def test_eight_bits_stay_close(tiny_vlm, kind):
    assert 0 < error(embeddings_of(tiny_vlm(kind), "int8"), embeddings_of(tiny_vlm(kind))) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ENCODERS)
def test_the_export_gives_the_embeddings_of_transformers(tiny_vlm, kind, monkeypatch):
    monkeypatch.setattr(Placement, "is_accelerated", True)
    expected = reference_embeddings(tiny_vlm(kind))
    exact, half = (error(embeddings_of(tiny_vlm(kind), precision), expected) for precision in ("fp32", "fp16"))
    assert exact < 1e-4 < half < 0.02
