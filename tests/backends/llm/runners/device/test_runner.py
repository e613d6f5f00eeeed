"""The runner that torch has on a GPU, here on the CPU. A traced function stands where a CUDA graph would."""

import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from despina_backends.llm.runners.base import DeviceLogits
from despina_backends.llm.runners.device import paged
from despina_backends.llm.runners.device.paged import paged_runner
from despina_backends.llm.runners.device.runner import sample_tokens
from despina_backends.llm.runners.device.slots import DeviceSlotStore
from despina_backends.llm.runners.device.trial import Driver
from despina_backends.llm.sampler import Sampler
from despina_wire.events import Failed
from despina_wire.sampling import Lora, Sampling
from support import vision
from support.checkpoints import load_reference, reference_greedy, write_adapter, write_tiny
from support.engines import Run, running_engine

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": 20, "ignore_eos": True}
PROMPTS = [[5], [9, 8, 7, 6, 5], list(range(300, 337)), [7, 8, 9] * 25]


class TracedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operators that ran on the tensors that they had, and no Python."""

    def __init__(self, work):
        super().__init__()
        self.calls = []
        work()
        with self:
            work()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, (args, kwargs or {}), result))
        return result

    def __call__(self):
        fresh = {}

        def newest(tensor):
            return fresh.get(id(tensor), tensor)

        for func, arguments, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, newest, arguments)
            fresh |= zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs)), strict=True)


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(paged, "recorder_for", lambda _: TracedGraph)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "ministral3", "gpt_oss", "gemma4_text", "gpt2", "bloom", "lfm2"])
def test_replayed_steps_give_the_tokens_of_transformers(traced, tiny, kind):
    model = load_reference(tiny(kind))
    with running_engine(tiny(kind), runner="torch", step_tokens=40) as engine:
        (report,) = engine.describe().runs_on
        if kind in ("bloom", "lfm2"):
            assert report.runner == "torch" and "transformers' own cache" in report.note
        else:
            assert (report.runner, report.note) == ("torch+graphs", "")
        runs = [Run(engine, PROMPTS[0], **GREEDY), Run(engine, [7, 8], max_tokens=2)]
        runs += [Run(engine, prompt, **GREEDY) for prompt in PROMPTS[1:]]
        assert [run.token_ids() for run in (runs[0], *runs[2:])] == [
            reference_greedy(model, ids, 20) for ids in PROMPTS
        ]
        assert engine.describe().runner == report.runner


def test_a_model_that_reads_a_value_on_the_host_is_not_recorded(traced, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = write_tiny("llama", tmp_path, rope_parameters=rope)
    with running_engine(folder, runner="torch", context_length=512) as engine:
        assert "no CUDA graphs, since the model reads a tensor's value" in engine.describe().runs_on[0].note
        assert Run(engine, PROMPTS[1], **GREEDY).token_ids() == reference_greedy(load_reference(folder), PROMPTS[1], 20)


def test_a_recording_that_fails_costs_no_request(monkeypatch, tiny, capsys):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(paged, "recorder_for", lambda _: refuse)
    with running_engine(tiny("qwen3"), runner="torch") as engine:
        assert Run(engine, [5], **GREEDY).token_ids() == reference_greedy(load_reference(tiny("qwen3")), [5], 20)
        assert engine.describe().runs_on[0].runner == "torch"
    assert "no CUDA graphs, since recording failed: operation not permitted" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["smolvlm", *vision.QWENS, "gemma3", "gemma4_large", "qwen3_5"])
def test_images_reach_the_decoder(traced, tiny_vlm, kind):
    inputs = vision.reference_inputs(tiny_vlm(kind), vision.PARTS)
    with vision.running_stages(tiny_vlm(kind), runner="torch", step_tokens=30) as stages:
        assert stages.engine.describe().runner == ("torch" if kind == "qwen3_5" else "torch+graphs")
        vision.assert_same_reply(stages, vision.user_message(*vision.PARTS, detail="high"), inputs)


def test_adapters_and_their_scales_share_a_batch(traced, tiny, tmp_path):
    base, prompt = tiny("qwen3"), PROMPTS[2]
    tuned = [write_adapter(base, tmp_path / str(alpha), 1, lora_alpha=alpha) for alpha in (8, 16)]
    with running_engine(base, runner="torch", lora=f"a={tmp_path}/8") as engine:
        runs = [Run(engine, prompt, lora=lora, **GREEDY) for lora in (None, Lora(name="a"), Lora(name="a", scale=2.0))]
        expected = [reference_greedy(model, prompt, 20) for model in (load_reference(base), *tuned)]
        assert [run.token_ids() for run in runs] == expected


def test_a_reply_may_fill_its_context_beside_others_and_prefixes_outlive_their_slots(tiny):
    prompts, model = (
        [random.Random(seed).choices(range(999), k=290) for seed in range(3)],
        load_reference(tiny("qwen3")),
    )
    with running_engine(tiny("qwen3"), runner="torch", context_length=300, max_sequences=2) as engine:
        for was_seen in (False, True):
            runs = [Run(engine, prompt, ignore_eos=True) for prompt in prompts]
            assert [run.token_ids() for run in runs] == [reference_greedy(model, ids, 10) for ids in prompts]
            assert all((run.usage.cached_tokens > 250) == was_seen for run in runs)


@pytest.mark.parametrize(
    "sampling", [{}, {"top_k": 5, "top_p": 0.9}, {"min_p": 0.2, "logprobs": 2}, {"frequency_penalty": 0.5}]
)
def test_a_seed_gives_the_tokens_that_it_gives_on_the_cpus_own_path(small, tokenizer, sampling):
    prompt, found = tokenizer.encode("The red fox ran to the old mill. " * 4).ids, []
    for runner in ("auto", "torch"):
        with running_engine(small.folder, precision="fp32", runner=runner, context_length=128) as engine:
            run = Run(engine, prompt, temperature=0.7, seed=3, n=2, **GREEDY, **sampling)
            found.append([run.token_ids(0), run.token_ids(1)])
    assert found[0] == found[1]


def test_logits_stay_on_the_device_unless_they_are_needed(tiny, monkeypatch):
    fetched, fetch = [], DeviceLogits.fetch
    with running_engine(tiny("qwen3"), runner="torch") as engine:
        monkeypatch.setattr(DeviceLogits, "fetch", lambda row: fetched.append(row) or fetch(row))
        assert Run(engine, PROMPTS[3], temperature=0.9, top_p=0.9, **GREEDY).events and not fetched
        assert Run(engine, PROMPTS[3], logprobs=1, **GREEDY).events and fetched


@given(
    seed=st.integers(0, 1000),
    settings=st.lists(
        st.fixed_dictionaries(
            {"temperature": st.sampled_from([0, 0.3, 1, 2])},
            optional={"top_k": st.integers(-1, 600), "top_p": st.floats(0, 1), "min_p": st.floats(0, 1)},
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_the_device_samples_what_the_host_would(seed, settings):
    logits = np.random.default_rng(seed).normal(0, 3, (len(settings), 500)).astype(np.float32)
    samplers = [Sampler(Sampling(seed=seed, **each), 0, [], ()) for each in settings]
    metadata = [sampler.metadata(1) for sampler in samplers]
    found = sample_tokens(torch.from_numpy(logits), metadata, [each.uniforms[0] for each in metadata])
    assert found == [sampler.sample(row) for sampler, row in zip(samplers, logits, strict=True)]


@pytest.mark.parametrize("top_k", [0, 20])
def test_a_large_vocabulary_is_sampled_alike_from_candidates_and_in_bands(monkeypatch, top_k):
    monkeypatch.setattr("despina_backends.llm.runners.device.runner._SAMPLED_LOGITS", 20_000)
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 2, (41, 5000)).astype(np.float32))
    samplers = [Sampler(Sampling(seed=n, temperature=n % 3, top_k=top_k, top_p=0.8), 0, [], ()) for n in range(41)]
    metadata = [sampler.metadata(1) for sampler in samplers]
    expected = [sampler.sample(row) for sampler, row in zip(samplers, logits.numpy().copy(), strict=True)]
    logits[40, 77] = torch.nan
    assert sample_tokens(logits, metadata, [each.uniforms[0] for each in metadata]) == [*expected[:40], -1]


def test_logits_that_overflow_fail_their_request_and_poison_no_page(tiny):
    with running_engine(tiny("qwen3"), runner="torch", max_sequences=1) as engine:
        expected = Run(engine, [5], **GREEDY).token_ids()
        engine._runner._network._model.module.get_input_embeddings().weight.data[77] = torch.inf
        assert isinstance(Run(engine, [77] * 40, **GREEDY).events[-1], Failed)
        assert Run(engine, [5], cache_salt="again", **GREEDY).token_ids() == expected


def test_steps_of_any_size_and_length_share_a_few_graphs(traced, tiny):
    runner = paged_runner(load_reference(tiny("qwen3")), 512, 64, 8 << 20)
    with closing(Driver(runner)) as driver:
        for count in range(1, 65, 3):
            driver.step({slot: [1] * (1 + slot % 4) for slot in range(count)})
    assert {size for size, _ in runner.graphs._graphs} <= {1, 2, 4, 8, 16, *range(32, 257, 32)}


def test_running_out_of_memory_for_a_graph_costs_no_request_and_no_later_graph(monkeypatch, tiny):
    def lack(*_):
        raise torch.OutOfMemoryError

    recorders = [TracedGraph, lack]
    monkeypatch.setattr(paged, "recorder_for", lambda _: lambda work: recorders[-1](work))
    with running_engine(tiny("qwen3"), runner="torch") as engine:
        recorders.pop()
        assert Run(engine, [5], **GREEDY).token_ids() == reference_greedy(load_reference(tiny("qwen3")), [5], 20)
        assert len(engine._runner.graphs)


def test_running_out_of_memory_for_a_slots_prefix_costs_no_request(monkeypatch, tiny):
    def lack():
        raise torch.OutOfMemoryError

    clone = DeviceSlotStore._clone
    monkeypatch.setattr(DeviceSlotStore, "_clone", lambda store, _: clone(store, SimpleNamespace(clone=lack)))
    with running_engine(tiny("lfm2"), runner="torch") as engine:
        for _ in range(2):
            assert Run(engine, [5], **GREEDY).token_ids() == reference_greedy(load_reference(tiny("lfm2")), [5], 20)
