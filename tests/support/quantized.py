"""Write quantized checkpoints as their makers do.

A packer takes a weight, and gives its tensors by their suffixes, and the values that those stand for.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits, places=None):
    """int32 words along the last axis. `places` lists the codes of a word, from its lowest bits up."""
    per_word = 32 // bits
    runs = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    return sum(runs[..., code] << bits * place for place, code in enumerate(places or range(per_word))).int()


def rounded(weight, bits, size, is_symmetric=False, is_shuffled=False):
    """Unsigned codes, float16 scales and zero points [outputs, groups], each input's group, and the values."""
    most, inputs = 2**bits - 1, weight.shape[1]
    groups = (torch.randperm(inputs) if is_shuffled else torch.arange(inputs)) // (size if size > 0 else inputs)
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([-each.abs().amax(1) if is_symmetric else each.amin(1).clamp(max=0) for each in members], 1)
    high = -low if is_symmetric else torch.stack([each.amax(1) for each in members], 1)
    scales = ((high - low) / most).half()
    zeros = torch.full(low.shape, (most + 1) / 2) if is_symmetric else (-low / scales).round().clamp(0, most)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(weight, bits=4, size=32, offset=1, **options):
    codes, scales, zeros, groups, values = rounded(weight, bits, size, **options)
    qzeros = words((zeros.T - offset) % 2**bits, bits)
    return {".qweight": words(codes, bits).T, ".qzeros": qzeros, ".scales": scales.T, ".g_idx": groups}, values


def awq(weight):
    codes, scales, zeros, _, values = rounded(weight, 4, 32)
    pack = partial(words, bits=4, places=[0, 2, 4, 6, 1, 3, 5, 7])
    return {".qweight": pack(codes.T), ".qzeros": pack(zeros.T), ".scales": scales.T}, values


def pack_quantized(weight, bits=4, size=32, **options):
    codes, scales, zeros, groups, values = rounded(weight, bits, size, **options)
    tensors = {"packed": words(codes, bits), "scale": scales, "shape": torch.tensor(weight.shape)}
    tensors |= {} if options.get("is_symmetric") else {"zero_point": words(zeros.T, bits).T}
    tensors |= {"g_idx": groups} if options.get("is_shuffled") else {}
    return {f".weight_{part}": tensor for part, tensor in tensors.items()}, values


def int_quantized(weight, is_symmetric=True):
    codes, scales, zeros, _, values = rounded(weight, 8, -1, is_symmetric)
    tensors = {".weight": (codes - 128).to(torch.int8), ".weight_scale": scales}
    return tensors | ({} if is_symmetric else {".weight_zero_point": (zeros - 128).to(torch.int8)}), values


def fp8(weight, block=(10**9, 10**9), scale=".weight_scale_inv", squeezes=False):
    rows, columns = block
    scales = torch.tensor([[each.abs().max() / 448 for each in band.split(columns, 1)] for band in weight.split(rows)])
    spread = scales[torch.arange(weight.shape[0]) // rows][:, torch.arange(weight.shape[1]) // columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {".weight": codes, scale: scales.squeeze() if squeezes else scales}, codes.float() * spread


def mxfp4(weight):
    """Of one expert, [outputs, inputs]."""
    blocks = weight.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(2, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**exponents)[..., None] - E2M1).abs().argmin(3)
    tensors = {"_blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "_scales": exponents[..., 0] + 127}
    return {part: each.to(torch.uint8) for part, each in tensors.items()}, (E2M1[codes] * 2**exponents).flatten(1)


def gptq_config(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32} | settings


def compressed_config(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


_PACKED_INT4 = compressed_config("pack-quantized", num_bits=4, group_size=32)
FORMATS = {
    "gptq": (gptq_config(), partial(gptq, is_symmetric=True)),
    "gptq desc_act": (gptq_config(desc_act=True), partial(gptq, is_shuffled=True)),
    "gptq v2": (gptq_config(checkpoint_format="gptq_v2"), partial(gptq, offset=0)),
    "gptq 8 bits": (gptq_config(bits=8), partial(gptq, bits=8)),
    "gptq whole rows": (gptq_config(group_size=-1), partial(gptq, size=-1)),
    "gptq short last group": (gptq_config(group_size=128), partial(gptq, size=128, is_shuffled=True)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, partial(fp8, block=(128, 128))),
    "fp8 tensors": ({"quant_method": "fp8"}, partial(fp8, scale=".weight_scale", squeezes=True)),
    "fp8 of Mistral": ({"quant_method": "fp8", "weight_block_size": None}, partial(fp8, squeezes=True)),
    "float-quantized": (compressed_config("float-quantized"), partial(fp8, block=(1, 10**9), scale=".weight_scale")),
    "int-quantized": (compressed_config("int-quantized"), int_quantized),
    "int-quantized with zeros": (compressed_config("int-quantized"), partial(int_quantized, is_symmetric=False)),
    "pack-quantized": (_PACKED_INT4, partial(pack_quantized, is_symmetric=True)),
    "pack-quantized with zeros and order": (_PACKED_INT4, partial(pack_quantized, is_shuffled=True)),
    "pack-quantized 8 bits": (compressed_config("pack-quantized"), partial(pack_quantized, bits=8, size=-1)),
}


def write_tensors(folder, tensors, quantization):
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | ({"quantization_config": quantization} if quantization else {})))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def pack_stack(name, stack, packer):
    """Stacked experts' tensors by their names, and their values."""
    parts, values = zip(*map(packer, stack), strict=True)
    tensors = {name + part.removeprefix(".weight"): torch.stack([each[part] for each in parts]) for part in parts[0]}
    return tensors, torch.stack(values)


def write_quantized(original, folder, format_name):
    """Returns the folders of the quantized checkpoint, and of a plain one with the same values.

    With "mxfp4" it is gpt-oss's experts that are quantized, and otherwise every projection.
    """
    torch.manual_seed(0)
    quantization, packer = FORMATS.get(format_name) or ({"quant_method": format_name}, None)
    packed, plain = {}, load_file(original / "model.safetensors")
    for name, weight in plain.items():
        if packer and name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            parts, plain[name] = packer(weight.float())
            packed |= {name.removesuffix(".weight") + suffix: part for suffix, part in parts.items()}
        elif not packer and name.endswith("_proj"):
            parts, values = pack_stack(name, weight.mT, mxfp4)
            packed, plain[name] = packed | parts, values.mT
        else:
            packed[name] = weight
    copy = partial(shutil.copytree, original, ignore=shutil.ignore_patterns("*.safetensors"))
    return (
        write_tensors(copy(folder / "quantized"), packed, quantization),
        write_tensors(copy(folder / "plain"), plain, None),
    )
