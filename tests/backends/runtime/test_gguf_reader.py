"""A GGUF file gives the tensors and the model that it was converted from, and keeps its codes."""

import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.runtime.emit.gguf_blocks import unpack
from despina_backends.runtime.emit.gguf_reader import gguf_tensors
from despina_backends.runtime.emit.matrix import QuantizedMatrix, dequantized
from despina_backends.runtime.emit.torch_io import Weights
from support.checkpoints import load_reference, reference_logprobs, write_tiny
from support.engines import Run, running_engine
from support.gguf_files import converted, write_file

KEPT = {"Q2_K": 2, "Q3_K": 3, "Q5_0": 5, "Q5_1": 5, "Q5_K": 5, "Q6_K": 6, "Q8_0": 8} | dict.fromkeys(
    ("Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "MXFP4"), 4
)
PROMPT = np.random.default_rng(0).integers(260, size=60).tolist()

_GEMMA = {"query_pre_attn_scalar": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
CASES = {
    "llama": ("llama", {}, {}),
    "mixtral": ("llama", {}, {}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None, "tie_word_embeddings": True}, {}),
    "qwen3_moe": ("qwen3moe", {"mlp_only_layers": []}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": None}, {}),
    "gemma2": ("gemma2", _GEMMA | {"tie_word_embeddings": True}, {}),
    "gemma3_text": ("gemma3", _GEMMA | {"num_hidden_layers": 7, "layer_types": None}, {}),
    "granite": ("granite", {}, {}),
    "phi3": ("phi3", {}, {"phi3.rope.scaling.attn_factor": (1 + np.log(512 / 48) / np.log(48)).item() ** 0.5}),
    "olmo3": ("olmo2", {}, {"olmo2.attention.sliding_window_pattern": [True, False]}),
    "gpt_oss": ("gpt-oss", {"swiglu_limit": 7.0, "rope_parameters": _YARN | {"truncate": False}}, {}),
    "lfm2": (
        "lfm2",
        {"head_dim": 16, "block_auto_adjust_ff_dim": False},
        {"lfm2.attention.head_count_kv": [0, 2, 0], "lfm2.shortconv.l_cache": 3},
    ),
    "qwen3_5_moe_text": ("qwen35moe", {"linear_num_value_heads": 6}, {}),
}
"""The architecture, how the checkpoint differs from the usual tiny one, and what else its file states."""


def written(kind, folder, block_type=Type.F32, change=lambda tensors: tensors):
    architecture, settings, stated = CASES[kind]
    original = write_tiny(kind, folder / "original", vocab_size=288, **settings)
    metadata, tensors = converted(original, architecture, block_type)
    path = write_file(folder / f"{block_type.name}.gguf", architecture, metadata | stated, change(tensors))
    return original, find_checkpoint(str(path))


def as_safetensors(checkpoint, folder):
    weights = Weights(checkpoint)
    save_file({name: weights.stored(name).contiguous() for name in weights}, folder / "model.safetensors")
    shutil.copyfile(checkpoint.folder / "config.json", folder / "config.json")
    return folder


def random_blocks(kind, num_rows, num_columns):
    """Any bytes are blocks, except where a scale is not a number."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(3 * num_rows * num_columns // block_size, block_bytes))
    with np.errstate(all="ignore"):
        usable = np.isfinite(gguf.dequantize(blocks.astype(np.uint8), kind)).all(1)
    return blocks[usable][: len(blocks) // 3].astype(np.uint8).reshape(num_rows, -1)


@pytest.mark.parametrize("name", KEPT)
def test_codes_stand_for_exactly_what_the_package_gives(name):
    rows = random_blocks(Type[name], 24, 512)
    matrix = unpack(rows, name)
    assert (matrix.bits, matrix.codes.max()) == (KEPT[name], 2 ** KEPT[name] - 1)
    np.testing.assert_array_equal(dequantized(matrix), gguf.dequantize(rows, Type[name]))


@pytest.mark.parametrize("name", ["IQ2_XS", "IQ3_S", "TQ2_0", "BF16"])
def test_other_types_are_the_packages_floats(name, tmp_path):
    rows = random_blocks(Type[name], 64, 256)
    _, checkpoint = written("qwen2", tmp_path, change=lambda own: own | {"blk.0.ffn_down.weight": (rows, Type[name])})
    matrix = Weights(checkpoint).matrix("model.layers.0.mlp.down_proj.weight")
    np.testing.assert_array_equal(matrix, gguf.dequantize(rows, Type[name]))


@pytest.mark.parametrize("kind", CASES)
def test_a_file_is_the_model_that_it_was_converted_from(kind, tmp_path):
    original, checkpoint = written(kind, tmp_path)
    found, wanted = load_reference(as_safetensors(checkpoint, tmp_path)), load_reference(original)
    for prompt in (PROMPT, PROMPT[:20]):  # Phi-3's long factors, and its short ones.
        np.testing.assert_allclose(reference_logprobs(found, prompt), reference_logprobs(wanted, prompt), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "name", "expert"),
    [
        ("llama", "self_attn.k_proj.weight", None),
        ("mixtral", "block_sparse_moe.experts.4.w3.weight", None),
        ("gpt_oss", "mlp.experts.gate_up_proj", 3),
        ("qwen3_5_moe_text", "linear_attn.out_proj.weight", None),
    ],
)
def test_codes_are_kept_through_reordering(kind, name, expert, tmp_path):
    original, checkpoint = written(kind, tmp_path, Type.Q4_1)
    found, wanted = (
        Weights(each).matrix(f"model.layers.0.{name}", expert, is_transposed=kind == "gpt_oss")
        for each in (checkpoint, Checkpoint(original))
    )
    assert isinstance(found, QuantizedMatrix) and found.order is None
    np.testing.assert_array_equal(dequantized(found), gguf.dequantize(gguf.quantize(wanted, Type.Q4_1), Type.Q4_1))


def test_a_table_of_tokens_is_unpacked_in_pieces(tmp_path):
    table = gguf_tensors(written("llama", tmp_path, Type.Q4_0)[1])["model.embed_tokens.weight"]
    pieces = list(map(dequantized, table.pieces(100)))
    assert list(map(len, pieces)) == [100, 100, 88]
    np.testing.assert_array_equal(np.concatenate(pieces), table.tensor())


def test_value_heads_within_a_superblock_are_reordered_as_inputs(tmp_path):
    rows = random_blocks(Type.Q4_K, 64, 512)
    metadata, tensors = converted(
        write_tiny("qwen3_5_text", tmp_path, vocab_size=288, linear_num_value_heads=8), "qwen35"
    )
    path = write_file(tmp_path / "a.gguf", "qwen35", metadata, tensors | {"blk.0.ssm_out.weight": (rows, Type.Q4_K)})
    found = Weights(find_checkpoint(str(path))).matrix("model.layers.0.linear_attn.out_proj.weight")
    wanted = gguf.dequantize(rows, Type.Q4_K).reshape(64, 4, 2, 64).swapaxes(1, 2).reshape(64, 512)
    assert found.bits == 4
    np.testing.assert_array_equal(dequantized(found), wanted)


@pytest.mark.parametrize(
    ("kind", "fused", "parts"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3_5_moe_text", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen3_5_moe_text", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("qwen3_5_moe_text", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_projections_that_a_conversion_joined_are_parted(kind, fused, parts, tmp_path):
    def join(tensors):
        rows = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts], axis=-2)
        return tensors | {f"blk.0.{fused}.weight": rows}

    apart, joined = (Weights(written(kind, tmp_path / n, change=each)[1]) for n, each in [("a", dict), ("b", join)])
    assert set(apart) == set(joined)
    for name in apart:
        np.testing.assert_array_equal(joined.weight(name), apart.weight(name))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), (None, 0.15)])
def test_the_engine_runs_the_files_own_weights(precision, tolerance, tmp_path):
    _, checkpoint = written("llama", tmp_path, Type.Q4_0)
    with running_engine(tmp_path / "Q4_0.gguf", precision=precision) as engine:
        scored = Run(engine, PROMPT, max_tokens=0, prompt_logprobs=0).events[1]
    wanted = reference_logprobs(load_reference(as_safetensors(checkpoint, tmp_path)), PROMPT)
    found = np.array([token.logprob for token in scored.tokens[1:]])
    assert np.abs(found - wanted[range(len(PROMPT) - 1), PROMPT[1:]].numpy()).mean() < tolerance
