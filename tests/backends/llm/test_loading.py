import shutil

import pytest
from safetensors.torch import load_file, save_file

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.loading import load_runner
from despina_backends.llm.options import EngineOptions
from despina_wire.errors import RequestError, SetupError
from support.checkpoints import write_tiny
from support.engines import Run, running_engine


def runner_of(folder, **options):
    return load_runner(find_checkpoint(str(folder)), EngineOptions(checkpoint="", **options))


def test_what_the_emitter_cannot_write_runs_on_torch(tmp_path):
    assert runner_of(write_tiny("llama", tmp_path, head_dim=8)).name == "torch"


def test_a_precision_that_torch_lacks_is_refused(tiny):
    with pytest.raises(SetupError, match="only fp32"):
        runner_of(tiny("gpt2"), precision="int8")


def test_a_missing_tensor_is_never_made_up(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.ln_f.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"ln_f\.weight"):
        runner_of(folder)


def test_the_context_is_what_the_memory_holds_unless_more_was_demanded(tmp_path):
    folder = write_tiny("llama", tmp_path, max_position_embeddings=8192)  # A token takes 512 bytes.
    with running_engine(folder, kv_cache_mb=1) as engine:
        assert engine.describe().context_length == 2048
        assert Run(engine, [5] * 2040, ignore_eos=True).usage.completion_tokens == 8
        with pytest.raises(RequestError, match=r"2048.*2049"):
            Run(engine, [5] * 2049)
    for length, cause in [
        (8192, "take 4 MiB of KV cache, and it has 1 MiB; raise --kv-cache-mb"),
        (8193, "model's 8192"),
    ]:
        with pytest.raises(SetupError, match=cause), running_engine(folder, kv_cache_mb=1, context_length=length):
            pass


def test_sliding_layers_need_no_memory_for_a_long_context(tmp_path):
    folder = write_tiny("mistral", tmp_path, max_position_embeddings=8192)
    with running_engine(folder, kv_cache_mb=1) as engine:
        assert Run(engine, list(range(8000)), max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
