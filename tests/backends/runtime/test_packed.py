"""In torch, a quantized checkpoint keeps its codes, and gives what a plain one with the same values gives."""

import gguf
import pytest
import torch

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.llm.runners.torch_weights import load_decoder
from despina_backends.runtime import packed
from despina_backends.runtime.packed import PackedTensor
from support.checkpoints import load_reference, reference_greedy, write_tiny
from support.engines import Run, running_engine
from support.gguf_files import converted, write_file
from support.quantized import write_quantized

PROMPT = list(range(300, 320))
SIZES = {"vocab_size": 400, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("kind", "format_name"),
    [("llama", "gptq desc_act"), ("llama", "fp8 blocks"), ("qwen3_moe", "awq"), ("gpt_oss", "mxfp4")],
)
def test_no_weight_is_widened_whole(tmp_path, monkeypatch, kind, format_name):
    """gpt-oss's `down_proj` is square here, as it is in the published model."""
    original = write_tiny(kind, tmp_path / "original", moe_intermediate_size=32, **SIZES)
    quantized, plain = write_quantized(original, tmp_path, format_name)
    monkeypatch.delattr(PackedTensor, "widened")
    monkeypatch.setattr(packed, "_CPU_BAND", 1500)
    model = load_decoder(Checkpoint(quantized), torch.float32, "cpu")
    assert isinstance(next(weight for name, weight in model.named_parameters() if "down_proj" in name), PackedTensor)
    with torch.no_grad():
        found, expected = (each(torch.tensor([PROMPT])).logits for each in (model, load_reference(plain)))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_gguf_file_loads_with_its_embeddings_packed_too(tmp_path, monkeypatch):
    original = write_tiny("qwen3", tmp_path / "original", tie_word_embeddings=True, **SIZES)
    path = write_file(tmp_path / "model.gguf", "qwen3", *converted(original, "qwen3", gguf.GGMLQuantizationType.Q8_0))
    monkeypatch.delattr(PackedTensor, "widened")
    model = load_decoder(find_checkpoint(str(path)), torch.float32, "cpu")
    assert isinstance(model.get_input_embeddings().weight, PackedTensor)
    with torch.no_grad():
        found, expected = (each(torch.tensor([PROMPT])).logits for each in (model, load_reference(original)))
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("precision", "is_packed"), [(None, True), ("fp32", False)])
def test_the_device_path_says_that_it_keeps_the_codes_unless_fp32_is_asked_for(tmp_path, precision, is_packed):
    quantized, plain = write_quantized(write_tiny("qwen3", tmp_path / "original", **SIZES), tmp_path, "gptq")
    with running_engine(quantized, runner="torch", precision=precision) as engine:
        assert ("quantized weights are widened anew" in engine.describe().runs_on[0].note) == is_packed
        found = Run(engine, PROMPT, max_tokens=8, ignore_eos=True).token_ids()
    assert found == reference_greedy(load_reference(plain), PROMPT, 8)
