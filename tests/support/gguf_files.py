"""Write GGUF files as llama.cpp's converter does. Tensors are named by the `gguf` package's own table."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from support.checkpoints import sentencepiece_tokenizer

_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.freq_base": "rope_theta",
    "rope.dimension_sections": "mrope_section",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_SPELLINGS = {
    r"block_sparse_moe\.experts": "feed_forward.experts",
    r"^model\.(?=.*feed_forward\.experts)": "",
    r"dt_bias": "dt_proj.bias",
    r"sinks|(?<=experts\.)\w+_proj$": r"\g<0>.weight",
    r"_proj_bias": "_proj.bias",
}


def vocabulary_of(tokenizer, **metadata):
    """A byte-level one keeps its merges, and SentencePiece gets scores in their place."""
    model, added = json.loads(tokenizer.to_str())["model"], tokenizer.get_added_tokens_decoder()
    tokens = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    types = [(3 if added[i].special else 4) if i in added else 6 if "<0x" in t else 1 for i, t in enumerate(tokens)]
    own = {"tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    if model["byte_fallback"]:
        own |= {"model": "llama", "scores": [-float(i) for i in range(len(tokens))]}
    else:
        own |= {"model": "gpt2", "merges": list(map(" ".join, model["merges"]))}
    return {f"tokenizer.ggml.{key}": value for key, value in (own | metadata).items()}


def write_file(path, architecture, metadata, tensors, **options):
    """A tensor is floats, or its bytes and their type. `None` leaves a key out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (np.ascontiguousarray(tensor, np.float32), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(folder, architecture, kind=Type.F32):
    """A checkpoint's metadata and tensors, with a small SentencePiece vocabulary."""
    config = json.loads((folder / "config.json").read_text())
    config |= (rope := config["rope_parameters"].get("full_attention", config["rope_parameters"]))
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    settings = {key: config[name] for key, names in _SETTINGS.items() for name in names.split() if name in config}
    settings["rope.dimension_count"] = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if "linear_value_head_dim" in config:
        settings["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
    tensors = _rope_tensors(rope, config["head_dim"])
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    for name, tensor in _stacked(load_file(folder / "model.safetensors"), architecture).items():
        for pattern, spelling in _SPELLINGS.items():
            name = re.sub(pattern, spelling, name)
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        tensor = _stored(own, tensor.squeeze(), architecture, config)
        is_quantized = kind != Type.F32 and tensor.ndim > 1 and tensor.shape[-1] % 32 == 0
        tensors[own] = (gguf.quantize(np.ascontiguousarray(tensor), kind), kind) if is_quantized else tensor
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return metadata | vocabulary_of(sentencepiece_tokenizer()), tensors


def _rope_tensors(rope, head_size):
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{each}.weight": np.array(rope[f"{each}_factor"]) for each in ("short", "long")}
    if rope["rope_type"] != "llama3":
        return {}
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    ramp = [rope["low_freq_factor"], rope["high_freq_factor"]]
    speeds = np.interp(rope["original_max_position_embeddings"] / wavelengths, ramp, [1 / rope["factor"], 1])
    return {"rope_freqs.weight": 1 / speeds}


def _stacked(tensors, architecture):
    stacks, result = defaultdict(dict), {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)(.*)", name):
            stacks[match[1] + match[3]][int(match[2])] = tensor
        elif architecture == "gpt-oss" and "experts" in name:
            tensor = tensor if name.endswith("bias") else tensor.swapaxes(1, 2)
            halves = {"gate": tensor[:, ::2], "up": tensor[:, 1::2]} if "gate_up" in name else {"": tensor}
            result |= {name.replace("gate_up", half): own for half, own in halves.items()}
        else:
            result[name] = tensor
    return result | {name: np.stack([own[i] for i in sorted(own)]) for name, own in stacks.items()}


def _stored(name, tensor, architecture, config):
    if architecture in ("llama", "granite", "smollm3") and re.search(r"attn_[qk]\.", name):
        halves = tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if architecture.startswith(("gemma", "qwen35")) and name.endswith("norm.weight") and "ssm" not in name:
        return tensor + 1
    if architecture.startswith("qwen35") and re.search(r"attn_qkv|attn_gate|ssm_(?!norm)", name):
        num_keys, num_values = config["linear_num_key_heads"], config["linear_num_value_heads"]
        rows = tensor.T if "ssm_out" in name else tensor
        size = num_values * (1 if len(rows) == num_values else config["linear_value_head_dim"])
        tiled = rows[-size:].reshape(num_keys, num_values // num_keys, -1).swapaxes(0, 1)
        rows = np.concatenate([rows[:-size], tiled.reshape(rows[-size:].shape)])
        return rows.T if "ssm_out" in name else -np.exp(rows) if name.endswith("ssm_a") else rows
    return tensor
