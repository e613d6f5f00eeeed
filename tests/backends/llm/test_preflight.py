"""What can never load is refused with its cause and a remedy, and before its weights are downloaded."""

import json
import os
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file

from despina_backends import registry
from despina_backends.core.checkpoint import Checkpoint, find_config
from despina_backends.llm import preflight
from despina_backends.llm.weight_size import INDEX_FILE, estimate_weights, measure_weights
from despina_backends.runtime.graph import TORCH_BYTES
from despina_backends.runtime.placement import Gpu, Placement
from despina_wire.errors import SetupError
from support.checkpoints import write_tiny
from support.gguf_files import converted, write_file
from support.quantized import compressed_config, gptq_config, write_quantized, write_tensors

GIB = 1 << 30
SHARD = "model-00001-of-00001.safetensors"
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "vocab_size": 32768,
    "dtype": "bfloat16",
}


@pytest.fixture
def refusal(hub, tmp_path, monkeypatch):
    """Of a model on the hub, on a machine of 16 GiB."""
    monkeypatch.setattr(preflight, "usable_memory", lambda: 16 * GIB)

    def refuse(config, total_size=1, **parameters):
        index = {"metadata": {"total_size": total_size}, "weight_map": {"lm_head.weight": SHARD}}
        (remote := tmp_path / "remote").mkdir()
        for name, content in {"config.json": LLAMA | config, INDEX_FILE: index, "tokenizer.json": {}, SHARD: 0}.items():
            (remote / name).write_text(json.dumps(content))
        hub.publish(remote)
        with pytest.raises(SetupError) as caught:
            registry.prepare("a/b", ["chat"], {f"generate.{key}": value for key, value in parameters.items()})
        assert not any(SHARD in path for path in hub.asked)
        return str(caught.value)

    return refuse


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "exl2", "bits": 4.25}, "exl2"),
        ({"group_size": 64, "bits": 4}, "mlx"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        (gptq_config(bits=3), "3-bit GPTQ"),
        (gptq_config(dynamic={"+:up": {"bits": 2}}), "2-bit GPTQ"),
        (gptq_config(checkpoint_format="marlin"), "GPTQ in the marlin layout"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the gemv layout"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "FP8 with fp4 experts"),
        (compressed_config("nvfp4-pack-quantized"), "compressed-tensors in the nvfp4-pack-quantized format"),
        (
            compressed_config("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "compressed-tensors in the sparse-24-bitmask format",
        ),
        (compressed_config("int-quantized") | {"transform_config": {"u": 1}}, "compressed-tensors with transforms"),
        ({"quant_method": "gptq"}, "a malformed quantization_config"),
        ("gptq", "a malformed quantization_config"),
    ],
)
def test_an_unknown_quantization_is_named(tmp_path, settings, name):
    for config in ({"quantization_config": settings}, {"text_config": {"quantization_config": settings}}):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
        with pytest.raises(SetupError, match=f"quantized with {name}, which is not read; give the original, or one in"):
            registry.kind_of(str(tmp_path))


def test_an_unknown_quantization_is_not_downloaded(refusal):
    assert "hqq" in refusal({"quantization_config": {"quant_method": "hqq"}})


@pytest.mark.parametrize("architecture", ["WhisperForConditionalGeneration", "T5ForConditionalGeneration"])
def test_only_a_causal_model_may_be_quantized(refusal, architecture):
    config = {"architectures": [architecture], "model_type": architecture.partition("For")[0].lower()}
    assert "only for causal language models; give the" in refusal(config | {"quantization_config": gptq_config()})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "nova"}, "has no language model of the family 'nova'; upgrade"),
        ({"model_type": "nova", "auto_map": {}}, "'nova', and a checkpoint's own code is never run"),
        ({"model_type": "nova", "architectures": ["NovaForConditionalGeneration"], "vision_config": {}}, "'nova'"),
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "clip", "architectures": ["CLIPModel"], "vision_config": {}}, "it is a CLIPModel, and only"),
    ],
)
def test_an_unknown_family_is_named(refusal, config, words):
    assert words in refusal(config)


def test_a_model_whose_vision_encoder_is_unknown_is_a_chat_model(tmp_path):
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert registry.kind_of(str(tmp_path)).name == "chat"
    preflight.require_known_family("llava", Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("config", "gibibytes", "precision", "words"),
    [
        ({}, 40, "", "21094 MiB in int8, and this machine has 16384 MiB; try --precision int4, or a smaller model."),
        ({}, 140, "", "73830 MiB in int8, and this machine has 16384 MiB; try a smaller model."),
        ({}, 14, "fp32", "28672 MiB in fp32, and this machine has 16384 MiB; try --precision int8, or"),
        ({"model_type": "gpt2", "dtype": "float32"}, 20, "", "20480 MiB in fp32, and this machine has 16384 MiB; try"),
        ({"model_type": "gpt2"}, 40, "bf16", "in bf16, and this machine has 16384 MiB; try a 4-bit checkpoint of it"),
        ({"quantization_config": gptq_config()}, 40, "", "as it is quantized, and this machine has 16384 MiB; try a s"),
        ({"quantization_config": gptq_config()}, 4, "fp32", "in fp32, and this machine has 16384 MiB; try --precision"),
    ],
)
def test_a_model_too_large_is_refused_from_its_index(refusal, config, gibibytes, precision, words):
    assert words in refusal(config, gibibytes * GIB, **({"precision": precision} if precision else {}))


def test_a_model_too_large_is_refused_before_it_is_built(monkeypatch, small):
    monkeypatch.setattr(preflight, "usable_memory", lambda: 100 << 20)
    with pytest.raises(SetupError, match="about 132 MiB in int8, and this machine has 100 MiB; try --precision int4"):
        registry.prepare(str(small.folder), ["chat"], {})


def test_a_model_too_large_for_its_gpu_is_refused(small):
    with pytest.raises(SetupError, match="about 256 MiB in bf16, and the T1 has 200 MiB; try a 4-bit checkpoint"):
        preflight.admit(str(small.folder), Placement(gpu=Gpu(0, "T1", (8, 0), 200 << 20), runner="torch"))


def test_a_cut_off_file_is_refused_before_the_build(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(SetupError, match=r"model\.safetensors: it is cut off"):
        registry.prepare(str(folder), ["chat"], {})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    write_tiny("qwen3", folder, vocab_size=64, hidden_size=128, intermediate_size=512)
    return write_tensors(
        folder, {name: each.half() for name, each in load_file(folder / "model.safetensors").items()}, {}
    )


@pytest.mark.parametrize("name", ["gptq", "gptq 8 bits", "awq", "fp8 blocks", "int-quantized", "pack-quantized"])
def test_quantized_weights_are_counted_and_their_estimate_errs_low(original, tmp_path, name):
    folder, _ = write_quantized(original, tmp_path, name)
    tensors, size = load_file(folder / "model.safetensors"), measure_weights(Checkpoint(folder))
    stored_bytes = sum(each.nbytes for each in tensors.values())
    assert size.bytes_in("fp32", keeps_codes=False) == 4 * measure_weights(Checkpoint(original)).num_floats
    assert size.bytes_in("int8", keeps_codes=True) == pytest.approx(stored_bytes, rel=0.15)
    index = {"metadata": {"total_size": stored_bytes}, "weight_map": dict.fromkeys(tensors, SHARD)}
    (folder / INDEX_FILE).write_text(json.dumps(index))
    for precision, keeps_codes in [("int8", True), ("bf16", True), ("fp32", False)]:
        sizes = [
            each.bytes_in(precision, keeps_codes=keeps_codes) for each in (estimate_weights(Checkpoint(folder)), size)
        ]
        assert 0.6 < sizes[0] / sizes[1] <= 1


@pytest.mark.parametrize("kind", ["F32", "Q4_0", "Q4_1", "Q5_0", "Q8_0"])
def test_a_gguf_file_is_counted_at_about_its_size(tmp_path, kind):
    source = write_tiny("qwen3", tmp_path / "source", vocab_size=288, hidden_size=128, intermediate_size=512)
    path = write_file(tmp_path / "model.gguf", "qwen3", *converted(source, "qwen3", GGMLQuantizationType[kind]))
    size = estimate_weights(find_config(str(path), []))
    assert size.num_floats + size.num_codes == measure_weights(Checkpoint(source)).num_floats
    held = size.bytes_in("fp32", keeps_codes=False) if kind == "F32" else size.bytes_in("int8", keeps_codes=True)
    assert held == pytest.approx(path.stat().st_size, rel=0.1)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_an_encoder_decoder_in_half_precision_counts_as_float32(tmp_path, is_pickled):
    config = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text("{}")
    tensors = {"shared.weight": torch.zeros(1000, 1000, dtype=torch.float16)}
    torch.save(tensors, tmp_path / "pytorch_model.bin") if is_pickled else write_tensors(tmp_path, tensors, None)
    assert registry.prepare(str(tmp_path), ["chat"], {}).weight_bytes - TORCH_BYTES == pytest.approx(4e6, rel=0.01)


def test_a_table_of_per_layer_embeddings_that_stays_on_disk_is_not_counted(tiny):
    whole, held = (measure_weights(Checkpoint(tiny("gemma4_text")), is_mapped) for is_mapped in (False, True))
    assert whole.num_floats - held.num_floats == 49152 * 4 * 16
