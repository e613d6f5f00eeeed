"""Whatever its cache, a model in torch gives the log-probabilities of one whole pass in transformers."""

import random
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModel, Gemma3nForConditionalGeneration, Gemma3nTextModel

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm import loading, precision
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners import torch_runner
from despina_backends.llm.runners.base import run_alone
from despina_backends.llm.runners.state_layout import tensors_of
from despina_backends.llm.runners.torch_weights import load_decoder
from despina_wire.errors import SetupError
from despina_wire.sampling import Lora
from support import vision
from support.checkpoints import load_reference, reference_logprobs, write_adapter, write_tiny
from support.engines import Run, running_engine
from support.servers import serving

_ATTENTION = {"intermediate_size": 48, "num_key_value_heads": 2}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_GEMMA_3N = _ATTENTION | {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 400,
    "hidden_size_per_layer_input": 8,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_SPARSE = _LATENT | {"index_topk": 20, "index_n_heads": 32, "index_head_dim": 16, "first_k_dense_replace": 2}
MODELS = {
    "bamba": (_ATTENTION | _MAMBA_2 | {"attn_layer_indices": [1]}, "so it takes no drafts"),
    "mamba": ({}, "no drafts, and after a prompt's first chunk it reads one token at a time"),
    "recurrent_gemma": (_ATTENTION | {"num_hidden_layers": 3, "attention_window_size": 12}, "one token at a time"),
    "rwkv": ({}, "a pass has one sequence"),
    "deepseek_v32": (_ATTENTION | _SPARSE | {"num_key_value_heads": 4}, "a pass has one sequence"),
    "roberta": ({"intermediate_size": 48, "is_decoder": True}, "a pass has one sequence"),
    "gemma3n_text": (_GEMMA_3N, "since --precision says so"),
    "openai-gpt": ({}, "each step reads all of its tokens"),
}
"""Each one's settings, and how its note ends."""
_RARE = ("rwkv", "deepseek_v32", "roberta", "recurrent_gemma")
SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda kind: write_tiny(kind, tmp_path_factory.mktemp(kind), vocab_size=400, **MODELS[kind][0]))


def words(seed, count):
    return random.Random(seed).choices(range(3, 400), k=count)


def assert_as_one_pass(reference, prompt, run, choice=0, tolerance=2e-3):
    tokens = run.tokens(choice)
    rows = reference_logprobs(reference, prompt + run.token_ids(choice))[len(prompt) - 1 : -1]
    assert [token.logprob for token in tokens] == pytest.approx(rows.amax(1).tolist(), abs=tolerance)
    assert tokens


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind in _RARE)) for kind in MODELS])
def test_batched_in_chunks_and_then_continued_from_the_cache(model_of, kind):
    reference, prompts = load_reference(model_of(kind)), [words(0, 1), words(1, 9), words(2, 41)]
    with running_engine(model_of(kind), precision="fp32", step_tokens=20) as engine:
        (report,) = engine.describe().runs_on
        assert report.runner == "torch" and report.note.endswith(MODELS[kind][1])
        run = Run(engine, *prompts, **SCORED)
        for choice, prompt in enumerate(prompts):
            assert_as_one_pass(reference, prompt, run, choice)
        for seed in (3, 4):  # The second finds the state as the first found it.
            longer = prompts[2] + run.token_ids(2) + words(seed, 5)
            continued = Run(engine, longer, **SCORED)
            assert continued.usage.cached_tokens >= 46
            assert_as_one_pass(reference, longer, continued)


@pytest.mark.slow
def test_preempted_sequences_and_adapters_keep_their_own_states(model_of, tmp_path, monkeypatch):
    folder, prompts = model_of("bamba"), [words(seed, 100) for seed in range(3)]
    tuned = write_adapter(folder, tmp_path, 1, target_modules=["q_proj", "up_proj"])
    monkeypatch.setattr(loading, "most_kv_bytes", lambda _: 160_000)
    with running_engine(folder, precision="fp32", prefix_cache_mb=0, lora=f"a={tmp_path}") as engine:
        preempted, preempt = [], engine._scheduler._preempt
        engine._scheduler._preempt = lambda sequence: preempted.append(sequence) or preempt(sequence)
        loras = [None, Lora(name="a"), None]
        runs = [Run(engine, ids, lora=lora, **SCORED | {"max_tokens": 80}) for ids, lora in zip(prompts, loras)]  # noqa: B905
        for prompt, run, lora in zip(prompts, runs, loras, strict=True):
            assert_as_one_pass(tuned if lora else load_reference(folder), prompt, run)
        assert preempted


@pytest.mark.parametrize("kind", ["bamba", "recurrent_gemma"])
def test_a_page_holds_about_the_bytes_that_it_is_counted_as(model_of, kind):
    runner = loading.load_runner(Checkpoint(model_of(kind)), EngineOptions(checkpoint="", precision="fp32"))
    run_alone(runner, 0, words(0, 100), 1)
    states = runner.stores[-1]
    (state,) = states._states.values()
    held = sum(each.untyped_storage().nbytes() for each in tensors_of(state).values() if not each.is_meta)
    assert 0.9 * states.page_bytes < held <= states.page_bytes


def test_a_lost_state_is_found_even_where_rounding_would_hide_it(model_of, monkeypatch):
    monkeypatch.setitem(torch_runner.TOLERANCES, "fp32", 10.0)
    with running_engine(model_of("mamba"), precision="fp32") as engine:
        assert "one token at a time" in engine.describe().runs_on[0].note


@pytest.mark.parametrize(
    ("has_instructions", "stored", "asked", "expected"),
    [
        (True, "bfloat16", None, "bf16, since this CPU has bf16 instructions"),
        (False, "bfloat16", None, "fp32, since this CPU has no bf16 instructions"),
        (True, "float32", None, "fp32, since its weights are float32"),
        (True, "bfloat16", "fp32", "fp32, since --precision says so"),
        (False, "float32", "bf16", "bf16, since --precision says so"),
    ],
)
def test_the_precision_and_its_reason_are_reported(tmp_path, monkeypatch, has_instructions, stored, asked, expected):
    monkeypatch.setattr(precision, "has_bf16_instructions", lambda: has_instructions)
    folder = write_tiny("bamba", tmp_path, vocab_size=400, dtype=stored, initializer_range=0.1, **MODELS["bamba"][0])
    with running_engine(folder, precision=asked, step_tokens=20) as engine:
        (report,) = engine.describe().runs_on
        assert report.precision == expected[:4]
        assert report.note.startswith(f"a 'bamba' model has no graph; {expected}")
        assert_as_one_pass(load_reference(folder), words(0, 30), Run(engine, words(0, 30), **SCORED), tolerance=0.1)


def test_a_model_whose_tokens_see_later_ones_is_refused(tmp_path):
    folder = write_tiny("roberta", tmp_path, vocab_size=400, intermediate_size=48)
    with pytest.raises(SetupError, match="'roberta' model is not causal"), running_engine(folder):
        pass


@pytest.mark.parametrize(
    ("target", "draft", "cause"),
    [("bamba", "gemma3n_text", "cannot take back a wrong draft"), ("gemma3n_text", "bamba", "recurrent state")],
)
def test_a_draft_model_is_refused_where_a_state_cannot_go_back(model_of, target, draft, cause):
    with pytest.raises(SetupError, match=cause), running_engine(model_of(target), draft_model=str(model_of(draft))):
        pass


def test_a_vision_model_loads_without_its_towers_or_their_libraries(tmp_path, monkeypatch):
    text = _GEMMA_3N | {"vocab_size": 700, "hidden_size": 64, "num_attention_heads": 4}
    towers = {"vision_config": {"vocab_offset": 400}, "audio_config": {"vocab_offset": 528}}
    config = AutoConfig.for_model("gemma3n", text_config=text, **towers)

    def part(own):
        return Gemma3nTextModel(own) if own is config.text_config else torch.nn.Linear(3, 3)

    with monkeypatch.context() as patched:
        patched.setattr(AutoModel, "from_config", part)
        whole = Gemma3nForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    decoder = load_decoder(Checkpoint(tmp_path), torch.float32, "cpu")
    assert not [name for name in decoder.state_dict() if "tower" in name]
    torch.testing.assert_close(reference_logprobs(decoder, words(0, 20)), reference_logprobs(whole, words(0, 20)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_images_reach_the_decoder(tiny_vlm, monkeypatch, kind):
    monkeypatch.setattr(loading, "find_graph", lambda *_: None)
    inputs = vision.reference_inputs(tiny_vlm(kind), vision.PARTS)
    with vision.running_stages(tiny_vlm(kind), step_tokens=30) as stages:
        assert stages.engine.describe().runner == "torch"
        vision.assert_same_reply(stages, vision.user_message(*vision.PARTS, detail="high"), inputs)


@pytest.mark.slow
def test_a_served_hybrid_says_how_it_runs_and_continues_from_its_state(model_of):
    with serving(model_of("bamba"), "--precision", "bf16", "--threads", 1) as server:
        assert "runs on torch (cpu, bf16): a 'bamba' model has no graph; bf16, since" in server.log
        (choice,) = server.complete(words(0, 40), ignore_eos=True, return_token_ids=True).json()["choices"]
        usage = server.complete(words(0, 40) + choice["token_ids"] + words(1, 5)).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 47
