"""Each family's graph gives transformers' log-probabilities in fp32, however its tokens are cut into passes."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.models.families import has_export, has_graph
from despina_backends.llm.request_state import RequestState
from despina_wire.errors import SetupError
from support.checkpoints import ON_GRAPH, ON_KERNELS, load_reference, reference_logprobs
from support.engines import Run, running_engine

SAMPLING = {"max_tokens": 24, "ignore_eos": True, "logprobs": 0}
QUICK = ("gpt_oss", "phi3", "lfm2_moe", "qwen3_5_moe_text", "gemma4_text")
KINDS = [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in ON_GRAPH | ON_KERNELS]


def prompt_of(length):
    return random.Random(length).choices(range(5, 49152), k=length)


def assert_matches(model, prompt, run):
    token_ids = prompt + run.token_ids()
    expected = reference_logprobs(model, token_ids)[len(prompt) - 1 : -1].max(-1).values
    np.testing.assert_allclose([token.logprob for token in run.tokens()], expected, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_alone_batched_with_wrong_drafts_and_from_a_cached_prefix(tiny, kind, monkeypatch):
    model, prompts = load_reference(tiny(kind)), list(map(prompt_of, (1, 15, 53, 90)))
    with running_engine(tiny(kind), precision="fp32", step_tokens=40) as engine:
        assert engine.describe().runner == "onnxruntime+kernels"
        replies = {}
        for prompt in prompts:
            assert_matches(model, prompt, run := Run(engine, prompt, cache_salt="alone", **SAMPLING))
            replies[run.token_ids()[0]] = run.token_ids()

        def partly_right(_, decoding, limit):
            so_far = decoding.choice.token_ids
            right = replies.get(so_far[0], [])[len(so_far) :][: len(so_far) % 5]
            return [(token_id, 0.99) for token_id in [*right, 3, 4, 3, 4, 3, 4, 3, 4][:limit]]

        monkeypatch.setattr(RequestState, "_propose", partly_right)
        runs = [Run(engine, prompt, **SAMPLING) for prompt in prompts]
        for prompt, run in zip(prompts, runs, strict=True):
            assert_matches(model, prompt, run)
        assert 0 < sum(run.usage.accepted_drafts for run in runs) < sum(run.usage.drafted_tokens for run in runs)

        # The conversation goes on; and again with its prompt's end rewritten, as a template that drops reasoning does.
        for turn, least in [(prompts[-1] + runs[-1].token_ids() + [9, 8], 113), (prompts[-1][:-4] + [9] * 20, 80)]:
            assert_matches(model, turn, run := Run(engine, turn, **SAMPLING))
            assert run.usage.cached_tokens >= least


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_moe_text", "gemma4_text", "gemma4_text/experts", "lfm2_moe"])
def test_eight_bits_stay_close(tiny, kind):
    """Random weights this large make a log-probability's error about 0.1. Another token's would be off by 2."""
    prompt = prompt_of(70)
    with running_engine(tiny(kind)) as engine:
        scored = Run(engine, prompt, max_tokens=0, prompt_logprobs=0).events[1]
    expected = reference_logprobs(load_reference(tiny(kind)), prompt)[range(69), prompt[1:]].numpy()
    assert 0 < np.abs([token.logprob for token in scored.tokens[1:]] - expected).mean() < 0.25


def test_a_weight_that_contradicts_the_config_is_refused_by_name(tiny, tmp_path):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "cut")
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.1.self_attn.o_proj.weight"
    save_file(tensors | {name: tensors[name][:32].clone()}, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"o_proj has the shape \(32, 128\)"), running_engine(folder, precision="fp32"):
        pass


def test_a_nested_model_ends_at_the_tokens_that_either_config_names(tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm("gemma3"), tmp_path / "nested", ignore=lambda *_: ["generation_config.json"])
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": [1, 106]}
    config["text_config"]["eos_token_id"] = 7
    (folder / "config.json").write_text(json.dumps(config))
    assert TextModel.read(Checkpoint(folder)).eos_ids >= {1, 7, 106}


def test_only_families_that_need_no_kernels_have_an_export(tiny):
    configs = [json.loads((tiny(kind) / "config.json").read_text()) for kind in QUICK]
    assert [has_export(config) for config in configs] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, True),  # The rest is left to defaults.
        ({"model_type": "granitemoehybrid", "head_dim": 64, "layer_types": ["attention"]}, True),
        ({"model_type": "granitemoehybrid", "head_dim": 64, "layer_types": ["attention", "mamba"]}, False),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, False),
        ({"model_type": "olmoe", "head_dim": 64, "clip_qkv": 8}, False),
    ],
)
def test_a_form_that_the_emitter_lacks_is_left_to_torch(config, expected):
    assert has_graph(config) == expected
