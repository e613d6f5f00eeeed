"""In fp32, every way of running a request gives transformers' tokens."""

import random

import numpy as np
import pytest

from quality import PROSE, divergence
from support.checkpoints import DEFAULT, ON_TORCH, load_reference, reference_greedy, reference_logprobs
from support.engines import Run, running_engine

NEW_TOKENS = 20
GREEDY = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
ON_EITHER = ("llama", "qwen2", "smollm3", "gemma2", "gemma3_text", "ministral3", "gpt_oss")
"""These cover what differs with no kernels. models/test_families.py has every family."""


@pytest.fixture(params=["kernels", "no kernels"])
def operators(request, monkeypatch):
    monkeypatch.setenv("DESPINA_KERNELS", "off" if request.param == "no kernels" else "")


@pytest.fixture(scope="module", params=["smollm2", *ON_EITHER, *ON_TORCH])
def case(request, small, tiny, tokenizer):
    folder = small.folder if request.param == "smollm2" else tiny(request.param)
    words = tokenizer.encode(PROSE.read_text()).ids
    prompts = [words[:1], words[10:15], words[100:137], words[100:120] + words[300:350]]
    model = load_reference(folder)
    return request.param, folder, model, prompts, [reference_greedy(model, ids, NEW_TOKENS) for ids in prompts]


@pytest.mark.slow
def test_alone_cold_and_whole_then_cached(case, operators):
    kind, folder, _, prompts, expected = case
    with running_engine(folder, precision="fp32") as engine:
        assert engine.describe().runner.partition("+")[0] == ("torch" if kind in ON_TORCH else "onnxruntime")
        for index, (prompt, tokens) in enumerate(zip(prompts, expected, strict=True)):
            for num_cached in (0, len(prompt) - 1):
                run = Run(engine, prompt, cache_salt=str(index), **GREEDY)
                assert (run.token_ids(), run.usage.cached_tokens) == (tokens, num_cached)


@pytest.mark.slow
@pytest.mark.parametrize("step_tokens", [7, 512])
def test_batched_in_chunks_or_whole(case, operators, step_tokens):
    _, folder, _, prompts, expected = case
    with running_engine(folder, precision="fp32", step_tokens=step_tokens) as engine:
        # The short one leaves an empty slot among the others.
        runs = [Run(engine, prompts[0], **GREEDY), Run(engine, [7, 8], max_tokens=2)]
        runs += [Run(engine, prompt, **GREEDY) for prompt in prompts[1:]]
        assert [run.token_ids() for run in (runs[0], *runs[2:])] == expected


def test_prompt_logprobs_match(case):
    _, folder, model, prompts, _ = case
    prompt = prompts[-1]
    with running_engine(folder, precision="fp32", step_tokens=24) as engine:
        scored = Run(engine, prompt, max_tokens=0, prompt_logprobs=0).events[1]
    expected = reference_logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose([token.logprob for token in scored.tokens[1:]], expected, atol=2e-3)


def test_preempted_sequences_give_the_same_tokens(tiny):
    folder = tiny("qwen3")
    prompts = [random.Random(seed).choices(range(49152), k=150) for seed in range(6)]
    # A token takes 1 KiB, so all six fit at first, and not at the end.
    with running_engine(folder, precision="fp32", kv_cache_mb=1, prefix_cache_mb=0) as engine:
        run = Run(engine, *prompts, max_tokens=60, ignore_eos=True)
        model = load_reference(folder)
        assert [run.token_ids(index) for index in range(6)] == [reference_greedy(model, ids, 60) for ids in prompts]


def test_repetition_penalty_matches(small, reference, tokenizer):
    prompt = tokenizer.encode("one two one two one two one").ids
    with running_engine(small.folder, precision="fp32") as engine:
        found = Run(engine, prompt, repetition_penalty=1.8, **GREEDY).token_ids()
    assert found == reference_greedy(reference, prompt, NEW_TOKENS, repetition_penalty=1.8)
    assert found != reference_greedy(reference, prompt, NEW_TOKENS)


@pytest.mark.slow
def test_four_bits_stay_close_to_fp32_on_the_default_model():
    assert 0 < divergence(DEFAULT, "int4", PROSE.read_text()) <= 0.06


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["", "off"])
def test_eight_bits_stay_close_to_fp32_on_the_default_model(monkeypatch, kernels):
    monkeypatch.setenv("DESPINA_KERNELS", kernels)
    kl = divergence(DEFAULT, "int8", PROSE.read_text())
    assert 0 < kl <= 0.006


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.0035), ("int4", 0.17)])
def test_quantizing_pads_a_width_that_is_no_multiple_of_the_block(tiny, precision, limit):
    """They measure 0.0027 and 0.156."""
    kl = divergence(str(tiny("qwen3")), precision, PROSE.read_text()[:600])
    assert 0 < kl < limit
