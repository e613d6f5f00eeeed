"""`Weights` gives a quantized checkpoint's tensors under their unquantized names, with their codes as they are."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.runtime.emit.matrix import dequantized
from despina_backends.runtime.emit.torch_io import Weights
from despina_wire.errors import SetupError
from support.quantized import FORMATS, fp8, gptq, gptq_config, mxfp4, pack_stack, write_tensors

assert_close = partial(np.testing.assert_allclose, rtol=0, atol=1e-6)


@pytest.fixture
def weights_of(tmp_path):
    torch.manual_seed(0)
    return lambda tensors, quantization=None: Weights(Checkpoint(write_tensors(tmp_path, tensors, quantization)))


def named(module, parts):
    return {module + suffix: part for suffix, part in parts.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_values_under_the_unquantized_name(weights_of, name):
    quantization, packer = FORMATS[name]
    parts, values = packer(torch.randn(136, 192))  # Neither is a whole number of blocks of 128.
    weights = weights_of(named("model.language_model.up", parts) | {"norm.weight": torch.ones(3)}, quantization)
    assert set(weights) == {"model.up.weight", "norm.weight"} and weights.shape_of("model.up.weight") == (136, 192)
    assert weights.is_quantized and weights.has_codes("model.up.weight") and not weights.has_codes("norm.weight")
    matrix = weights.matrix("model.up.weight")
    stored_bytes = max(part.nbytes for part in parts.values())
    assert matrix.bits == 8 * stored_bytes // values.numel() and matrix.codes.max() < 2**matrix.bits
    assert (matrix.order is not None) == getattr(packer, "keywords", {}).get("is_shuffled", False)
    assert_close(dequantized(matrix), values)
    assert_close(weights.weight("model.up.weight"), values)
    assert_close(np.concatenate([dequantized(piece) for piece in weights.pieces("model.up.weight", 50)]), values)


def test_a_zero_point_of_zero_survives_the_first_gptq_convention(weights_of):
    parts, values = gptq(torch.rand(8, 32))
    assert (parts[".qzeros"] == -1).all()
    assert_close(weights_of(named("up", parts), gptq_config()).weight("up.weight"), values)


def test_gptq_layers_may_differ_in_bits_and_groups(weights_of):
    (up, up_values), (down, down_values) = gptq(torch.randn(8, 96)), gptq(torch.randn(8, 96), bits=8, size=64)
    del down[".g_idx"]
    config = gptq_config(dynamic={"+:down": {"bits": 8, "group_size": 64}, "-:gate": {}})
    weights = weights_of(named("up", up) | named("down", down), config)
    assert_close(weights.weight("up.weight"), up_values)
    assert_close(weights.weight("down.weight"), down_values)


def test_mxfp4_experts_are_outputs_by_inputs_and_their_stack_is_as_transformers_has_it(weights_of):
    tensors, values = pack_stack("up_proj", torch.randn(3, 40, 64), mxfp4)
    weights = weights_of(tensors, {"quant_method": "mxfp4"})
    matrix = weights.matrix("up_proj", 2, is_transposed=True)
    assert (matrix.bits, matrix.block_size, list(weights)) == (4, 32, ["up_proj"])
    assert_close(dequantized(matrix), values[2])
    expected = convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32)
    assert weights.shape_of("up_proj") == expected.shape and torch.equal(weights.stored("up_proj"), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("block", [(16, 32), (1, 64), (48, 64)])
def test_fp8_experts_have_scales_of_their_own(weights_of, block, is_transposed):
    tensors, values = pack_stack("up_proj", torch.randn(3, 48, 64), partial(fp8, block=block))
    weights = weights_of(tensors, {"quant_method": "fp8"})
    matrix = weights.matrix("up_proj", 1, is_transposed=is_transposed)
    assert_close(dequantized(matrix), values[1].T if is_transposed else values[1])
    assert_close(weights.stored("up_proj"), Fp8Dequantize(None)._dequantize_one(*tensors.values()))


def test_an_unquantized_expert_is_transposed_when_the_family_says_so(weights_of):
    stack = torch.randn(3, 4, 5).bfloat16()
    weights = weights_of({"up_proj": stack})
    assert not weights.is_quantized and torch.equal(weights.stored("up_proj"), stack)
    assert_close(weights.matrix("up_proj", 2), stack[2].float())
    assert_close(weights.matrix("up_proj", 2, is_transposed=True), stack[2].T.float())


@pytest.mark.parametrize("name", ["gptq", "fp8 blocks", "int-quantized", "pack-quantized"])
def test_codes_are_never_read_as_numbers(weights_of, name):
    quantization, packer = FORMATS[name]
    tensors = named("up", packer(torch.randn(8, 32))[0])
    with pytest.raises(SetupError, match=r"up\.\w+ is quantized in a way that config.json does not describe"):
        weights_of(tensors)
    with pytest.raises(SetupError, match=r"no tensor up\.\w*scale|up\.weight is quantized in a way"):
        weights_of({part: tensor for part, tensor in tensors.items() if "scale" not in part}, quantization)


@pytest.mark.parametrize("length", [0, 20, 1000])
def test_a_cut_off_file_is_named_with_the_remedy(tmp_path, length):
    os.truncate(write_tensors(tmp_path, {"up.weight": torch.ones(500)}, None) / "model.safetensors", length)
    with pytest.raises(SetupError, match=r"model\.safetensors: it is cut off or damaged .*; fetch it again"):
        Weights(Checkpoint(tmp_path))
