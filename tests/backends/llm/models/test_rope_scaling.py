"""Scaled rotary positions lengthen the context, and give transformers' logits beyond the original length."""

import json
import random

import numpy as np
import pytest

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.runtime.placement import Placement
from despina_wire.errors import RequestError
from support.checkpoints import load_reference, reference_greedy, reference_logprobs, write_tiny
from support.engines import Run, running_engine

ORIGINAL = 32
YARN = {"factor": 4.0, "original_max_position_embeddings": ORIGINAL}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16} | YARN
WORDS = random.Random(0).choices(range(3, 256), k=100)


def yarn(factor, original):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


@pytest.mark.parametrize(
    ("stated", "config", "length"),
    [
        (32768, {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}, 131072),
        (40960, {"rope_scaling": yarn(4.0, 32768)}, 131072),
        (40960, {"rope_parameters": yarn(2, 32768)}, 65536),
        (40960, {"rope_parameters": {"rope_type": "default"}, "rope_scaling": yarn(4.0, 32768)}, 131072),
        (40960, {"text_config": {"rope_scaling": yarn(4.0, 32768)}}, 131072),
        (8192, {"rope_parameters": {"full_attention": yarn(8, 8192), "sliding_attention": None}}, 65536),
        (4096, {"rope_scaling": {"type": "yarn", "factor": 1.5}}, 6144),
        (4096, {"rope_scaling": {"type": "linear", "factor": 4.0}}, 16384),
        (4096, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 8192),
        # The stated length of these is scaled already.
        (131072, {"rope_scaling": yarn(32.0, 4096)}, 131072),
        (131072, {"rope_scaling": yarn(None, 4096)}, 131072),
        (131072, {"rope_scaling": yarn(32.0, 8192) | {"rope_type": "llama3"}}, 131072),
        (131072, {"rope_scaling": LONGROPE}, 131072),
        (131072, {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 131072),
        (32768, {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, 32768),
        (32768, {"rope_scaling": None}, 32768),
    ],
)
def test_the_context_follows_the_scaling(tmp_path, stated, config, length):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": stated} | config))
    assert Checkpoint(tmp_path).context_length() == length


def scaled(folder, kind, scaling, stated=ORIGINAL):
    """As a model's card says to: by adding to its config.json."""
    write_tiny(kind, folder, max_position_embeddings=stated, vocab_size=256)
    config = Checkpoint(folder).read("config.json")
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    return load_reference(folder)


def assert_scores(run, model, prompt):
    expected = reference_logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose([token.logprob for token in run.events[1].tokens[1:]], expected, atol=2e-3)


@pytest.mark.parametrize("scaling", [{"type": "yarn"} | YARN, {"rope_type": "linear", "factor": 4.0}])
@pytest.mark.parametrize("runner", ["kernels", "no kernels", "export", "torch"])
def test_every_runner_agrees_beyond_the_original_length(monkeypatch, tmp_path, scaling, runner):
    model = scaled(tmp_path, "qwen3", scaling)
    monkeypatch.setenv("DESPINA_KERNELS", "off" if runner == "no kernels" else "")
    if runner == "export":
        monkeypatch.setattr(Placement, "is_accelerated", True)
    options = {"runner": "torch"} if runner == "torch" else {}
    with running_engine(tmp_path, precision="fp32", step_tokens=24, **options) as engine:
        described = engine.describe()
        assert (described.context_length, described.runner.startswith("torch")) == (128, runner == "torch")
        run = Run(engine, WORDS, max_tokens=28, prompt_logprobs=0, ignore_eos=True)
        assert run.token_ids() == reference_greedy(model, WORDS, 28)
        assert_scores(run, model, WORDS)
        with pytest.raises(RequestError, match="128"):
            Run(engine, WORDS * 2)


@pytest.mark.parametrize("options", [{}, {"runner": "torch"}])
def test_dynamic_scaling_follows_each_sequence_whatever_is_cached_or_runs_beside_it(tmp_path, options):
    scaled(tmp_path, "llama", {"type": "dynamic", "factor": 4.0})
    prompts = [WORDS, WORDS[:60], WORDS[:25], WORDS[:5]]
    with running_engine(tmp_path, step_tokens=24, **options) as engine:
        runs = [Run(engine, prompt, max_tokens=16, ignore_eos=True) for prompt in prompts * 2]
        # Each from a model of its own, since transformers' remembers the longest that it has seen.
        expected = [reference_greedy(load_reference(tmp_path), prompt, 16) for prompt in prompts]
        assert [run.token_ids() for run in runs] == expected * 2
        assert_scores(Run(engine, WORDS, max_tokens=0, prompt_logprobs=0), load_reference(tmp_path), WORDS)


@pytest.mark.parametrize("options", [{}, {"runner": "torch"}])
def test_longrope_takes_its_long_factors_for_all_of_a_sequence_that_is_or_grows_long(tmp_path, options):
    model, prompts = scaled(tmp_path, "llama", LONGROPE, 128), [WORDS, WORDS[:25], WORDS[:5]]
    with running_engine(tmp_path, precision="fp32", step_tokens=24, **options) as engine:
        runs = [Run(engine, prompt, max_tokens=16, ignore_eos=True) for prompt in prompts]
        assert [run.token_ids() for run in runs] == [reference_greedy(model, p, 16, use_cache=False) for p in prompts]
        assert Run(engine, WORDS[:90], max_tokens=1).usage.cached_tokens == 89
