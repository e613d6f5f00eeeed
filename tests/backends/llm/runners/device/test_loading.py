"""What loading on a device checks, and how it chooses among runners."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import cuda_runner
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.models.families import hidden_layer
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.device import loading
from despina_backends.llm.runners.device.attention import AttentionCall
from despina_backends.llm.runners.device.exported import ExportedNetwork
from despina_backends.llm.runners.device.packing import Column
from despina_backends.llm.runners.torch_weights import load_decoder
from despina_backends.runtime.placement import Placement
from despina_wire.errors import SetupError
from support.checkpoints import load_reference, reference_greedy, write_tiny
from support.engines import Run, running_engine
from support.omni_checkpoints import FAMILIES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_tiny("qwen3", tmp_path_factory.mktemp("long"), max_position_embeddings=1200)


def loader_for(folder, **fields):
    options = EngineOptions(checkpoint=str(folder), max_sequences=4, **fields)
    placement = Placement(precision="fp16", threads=1)
    return loading.DeviceLoader(find_checkpoint(str(folder)), options, placement), placement


def forgets_far_keys(over):
    return lambda call, *more: over(replace(call, window=512), *more)


def mixes_up_a_decoding_batch(over):
    def faulty(call, pages, step, sees_images):
        attended = over(call, pages, step, sees_images)
        return attended.flip(0) if len(step) == len(step[:, Column.TABLE].unique()) else attended

    return faulty


@pytest.mark.parametrize(("fault", "length"), [(forgets_far_keys, 1100), (mixes_up_a_decoding_batch, 14)])
def test_paged_attention_with_a_fault_gives_way_to_transformers_own(monkeypatch, long_model, fault, length):
    monkeypatch.setattr(AttentionCall, "over", fault(AttentionCall.over))
    with running_engine(long_model, runner="torch") as engine:
        assert f"off after {length} tokens of a batch" in engine.describe().runs_on[0].note
        expected = reference_greedy(load_reference(long_model), [5, 6], 8)
        assert Run(engine, [5, 6], max_tokens=8, ignore_eos=True).token_ids() == expected


def test_an_export_that_forgets_far_keys_gives_way_to_torch(monkeypatch, long_model):
    loader, placement = loader_for(long_model)
    assert loader.load().runner.name == "onnxruntime"
    inputs = ExportedNetwork._inputs

    def faulty(*arguments):
        found = inputs(*arguments)
        return found | {"key_lengths": found["key_lengths"].clamp(max=512)}

    monkeypatch.setattr(ExportedNetwork, "_inputs", faulty)
    assert loader.load().runner.name == "torch" and "off after 1100 tokens" in placement.notes[0]


def test_an_export_that_would_serve_fewer_sequences_is_not_built(tiny, tmp_path):
    with running_engine(tiny("qwen3"), precision="fp16", kv_cache_mb=1, engines=str(tmp_path)) as engine:
        described = engine.describe()
    assert (described.runner, described.max_sequences) == ("torch", 64) and not [*tmp_path.iterdir()]
    assert "whole contexts" in described.runs_on[0].note


@pytest.mark.parametrize(("winner", "num_loads"), [("onnxruntime", 3), ("torch", 2)])
def test_the_faster_runner_is_kept_and_no_two_are_loaded_at_once(monkeypatch, tiny, winner, num_loads):
    (loader, placement), weights, timing = loader_for(tiny("qwen3")), [], loading.brief_timing
    monkeypatch.setattr(loading, "brief_timing", lambda runner: (timing(runner) > 0) * (1 + (runner.name != winner)))

    def watched(load):
        def alone():
            assert not any(each() for each in weights)
            network = (loaded := load()).runner._network
            weights.append(weakref.ref(network._graph.executor if loaded.folder else network._model.module))
            return loaded

        return alone

    gc.disable()
    try:
        loaded = loading.fastest([watched(loader.exported), watched(loader.in_torch)], placement)
    finally:
        gc.enable()
    assert (loaded.runner.name, len(weights)) == (winner, num_loads)
    assert [note.endswith("took 2.00 times as long") for note in placement.notes] == [True]


def test_a_runner_that_does_not_load_leaves_the_one_that_did(tiny):
    def refuse():
        raise SetupError("It has no room.")

    loader, placement = loader_for(tiny("qwen3"))
    assert loading.fastest([loader.exported, refuse], placement).runner.name == "onnxruntime"
    assert placement.notes == ["It has no room"]
    assert loading.fastest([refuse, loader.in_torch], placement).runner.name == "torch"


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("way", ["exported", "in_torch"])
def test_a_thinker_gives_the_hidden_states_of_transformers(tiny_omni, kind, way):
    checkpoint, prompts = find_checkpoint(str(tiny_omni(kind))), [list(range(3, 33)), [9, 8, 7]]
    runner = getattr(loader_for(tiny_omni(kind), context_length=64)[0], way)().runner
    found = [np.zeros((len(prompt), runner.hidden_width), np.float32) for prompt in prompts]
    for page in range(4):
        runner.stores[0].place(page, *divmod(page, 2))
    pages = [[[0, 1]], [[2, 3]]]
    runner.run([Chunk(n, 0, prompts[n], 1, pages=pages[n], hidden_states=found[n]) for n in range(2)])
    decoder = load_decoder(checkpoint, torch.float32, "cpu").get_decoder()
    for prompt, rows in zip(prompts, found, strict=True):
        states = decoder(input_ids=torch.tensor([prompt]), output_hidden_states=True).hidden_states
        expected = states[hidden_layer(checkpoint.read("config.json"))][0].detach().numpy()
        assert np.linalg.norm(rows - expected) < 0.02 * np.linalg.norm(expected)


def test_the_benchmark_runs_with_none_of_our_other_dependencies():
    absent = ["msgspec", "onnx", "onnxruntime", "llguidance", "tritonclient", "accelerate", "peft", "psutil", "PIL"]
    code = f"import runpy, sys; sys.modules |= dict.fromkeys({absent}); "
    code += f"runpy.run_path({cuda_runner.__file__!r}, None, '__main__')"
    arguments = ["--model", "tiny", "--device", "cpu", "--prompt", "20", "--tokens", "3", "--rounds", "1"]
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments, "--bandwidth", "9"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("the goal is") == 3
