"""The config.json that each architecture's metadata stands for.

What a file does not state is what llama.cpp takes for that architecture, and never transformers' default.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from despina_backends.core.gguf.header import Header
from despina_backends.core.gguf.manifest import UnusableError

Config = dict[str, Any]

_YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


def common(header: Header) -> Config:
    heads = header["attention.head_count"]
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": header["embedding_length"],
        "intermediate_size": min(_per_layer(header, "feed_forward_length", 0)),
        "num_hidden_layers": _num_layers(header),
        "num_attention_heads": heads,
        "num_key_value_heads": max(_per_layer(header, "attention.head_count_kv", heads)),
        "head_dim": _head_size(header),
        "max_position_embeddings": header["context_length"],
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(header),
        "attention_bias": header.has("attn_output.bias"),
        "mlp_bias": header.has("ffn_down.bias"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def _model(model_type: str, class_prefix: str, **settings: Any) -> Config:
    return {"model_type": model_type, "architectures": [f"{class_prefix}ForCausalLM"], **settings}


def llama(header: Header) -> Config:
    if header.get("expert_count"):
        return _model("mixtral", "Mixtral", **_experts(header, "num_local_experts"))
    return _model("llama", "Llama", **_llama3_rope(header))


def mistral3(header: Header) -> Config:
    if not (beta := header.get("attention.temperature_scale")):
        return _model("mistral", "Mistral", sliding_window=None)
    scales = {"mscale": 1.0, "mscale_all_dim": header["rope.scaling.yarn_log_multiplier"], "llama_4_scaling_beta": beta}
    return _model("ministral3", "Ministral3", rope_parameters=_rope(header) | scales)


def smollm3(header: Header) -> Config:
    rotates = header.get("attention.rope_pattern") or _pattern(header, 4)
    return _model("smollm3", "SmolLM3", no_rope_layers=list(map(int, rotates)))


def qwen2(_: Header) -> Config:
    return _model("qwen2", "Qwen2")


def qwen3(_: Header) -> Config:
    return _model("qwen3", "Qwen3")


def qwen3moe(header: Header) -> Config:
    dense = [layer for layer in range(_num_layers(header)) if f"blk.{layer}.ffn_down.weight" in header.tensors]
    experts = _experts(header, "num_experts") | {"moe_intermediate_size": header["expert_feed_forward_length"]}
    return _model("qwen3_moe", "Qwen3Moe", norm_topk_prob=True, mlp_only_layers=dense, **experts)


def qwen35(header: Header) -> Config:
    is_linear = [f"blk.{layer}.ssm_a" in header.tensors for layer in range(_num_layers(header))]
    axes = {"mrope_section": header["rope.dimension_sections"][:3], "mrope_interleaved": True}
    return _model(
        "qwen3_5_text",
        "Qwen3_5",
        layer_types=["linear_attention" if each else "full_attention" for each in is_linear],
        linear_conv_kernel_dim=header["ssm.conv_kernel"],
        linear_num_key_heads=header["ssm.group_count"],
        linear_key_head_dim=header["ssm.state_size"],
        linear_num_value_heads=header["ssm.time_step_rank"],
        linear_value_head_dim=header["ssm.inner_size"] // header["ssm.time_step_rank"],
        mtp_num_hidden_layers=header.get("nextn_predict_layers", 0),
        rope_parameters=_partial_rope(header) | axes,
    )


def qwen35moe(header: Header) -> Config:
    return qwen35(header) | _model(
        "qwen3_5_moe_text",
        "Qwen3_5Moe",
        moe_intermediate_size=header["expert_feed_forward_length"],
        shared_expert_intermediate_size=header["expert_shared_feed_forward_length"],
        **_experts(header, "num_experts"),
    )


def gemma2(header: Header) -> Config:
    softcap = header.get("attn_logit_softcapping", 50.0)
    return _model("gemma2", "Gemma2", attn_logit_softcapping=softcap, **_gemma(header, period=2, layers_of_27b=46))


def gemma3(header: Header) -> Config:
    settings = _gemma(header, period=6, layers_of_27b=62)
    return _model("gemma3_text", "Gemma3", rope_parameters=_two_ropes(header, 1e4), **settings)


def _gemma(header: Header, period: int, layers_of_27b: int) -> Config:
    """No file states the scale of the scores. It is the head's size in all but the largest models."""
    per_head = header["embedding_length"] // header["attention.head_count"]
    return _windows(header, period) | {
        "query_pre_attn_scalar": per_head if _num_layers(header) == layers_of_27b else _head_size(header),
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "hidden_activation": "gelu_pytorch_tanh",
    }


def gemma4(header: Header) -> Config:
    windows, ropes = _windows(header, 6), _two_ropes(header, 1e4)
    full, sliding = map(windows["layer_types"].index, ("full_attention", "sliding_attention"))
    kv_heads, widths = _per_layer(header, "attention.head_count_kv"), _per_layer(header, "feed_forward_length")
    if divisors := header.floats("rope_freqs.weight"):  # A huge one stops its channels from rotating.
        share = divisors.count(1) / len(divisors)
        ropes["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": share}
    per_layer_table = header.tensors.get("per_layer_token_embd.weight", header.tensors["token_embd.weight"])
    return windows | _model(
        "gemma4_text",
        "Gemma4",
        head_dim=header["attention.key_length_swa"],
        global_head_dim=header["attention.key_length"],
        num_key_value_heads=kv_heads[sliding],
        num_global_key_value_heads=kv_heads[full],
        attention_k_eq_v=not any(f"blk.{full}.{each}.weight" in header.tensors for each in ("attn_v", "attn_qkv")),
        num_kv_shared_layers=header.get("attention.shared_kv_layers", 0),
        use_double_wide_mlp=max(widths) > min(widths),
        hidden_size_per_layer_input=header.get("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=per_layer_table.shape[0],
        enable_moe_block=header.has("ffn_down_exps.weight"),
        num_experts=header.get("expert_count"),
        top_k_experts=header.get("expert_used_count"),
        moe_intermediate_size=header.get("expert_feed_forward_length"),
        final_logit_softcapping=header.get("final_logit_softcapping"),
        hidden_activation="gelu_pytorch_tanh",
        rope_parameters=ropes,
    )


def phi3(header: Header) -> Config:
    rope, original = _partial_rope(header), header.get("rope.scaling.original_context_length", header["context_length"])
    factors = {f"{each}_factor": header.floats(f"rope_factors_{each}.weight") for each in ("short", "long")}
    if all(factors.values()):
        rope |= factors | {"rope_type": "longrope", "attention_factor": header["rope.scaling.attn_factor"]}
    window = header.get("attention.sliding_window") or None
    return _model(
        "phi3", "Phi3", rope_parameters=rope, original_max_position_embeddings=original, sliding_window=window
    )


def granite(header: Header) -> Config:
    if not header.get("rope.scaling.finetuned", True):
        raise UnusableError("a Granite with no positions is not read from GGUF; serve the original checkpoint")
    return _model(
        "granite",
        "Granite",
        embedding_multiplier=header.get("embedding_scale", 1.0),
        attention_multiplier=header.get("attention.scale", _head_size(header) ** -0.5),
        residual_multiplier=header.get("residual_scale", 1.0),
        logits_scaling=header["logit_scale"],
    )


def granitemoe(header: Header) -> Config:
    return granite(header) | _model("granitemoe", "GraniteMoe", **_experts(header, "num_local_experts"))


def gpt_oss(header: Header) -> Config:
    settings = _windows(header, 2) | _experts(header, "num_local_experts")
    rope = _rope(header)
    return _model("gpt_oss", "GptOss", rope_parameters={"truncate": False} | rope, swiglu_limit=7.0, **settings)


def lfm2(header: Header) -> Config:
    return _model(
        "lfm2",
        "Lfm2",
        layer_types=["full_attention" if heads else "conv" for heads in header["attention.head_count_kv"]],
        conv_L_cache=header["shortconv.l_cache"],
        conv_bias=header.has("shortconv.conv.bias"),
        block_auto_adjust_ff_dim=False,
        norm_eps=header["attention.layer_norm_rms_epsilon"],
    )


def olmo2(header: Header) -> Config:
    if not header.get("attention.sliding_window"):
        return _model("olmo2", "Olmo2")
    return _model("olmo3", "Olmo3", rope_parameters=_two_ropes(header, header["rope.freq_base"]), **_windows(header, 4))


def _num_layers(header: Header) -> int:
    """The file counts a multi-token head's layers too."""
    return int(header["block_count"] - header.get("nextn_predict_layers", 0))


def _head_size(header: Header) -> int:
    return int(header.get("attention.key_length") or header["embedding_length"] // header["attention.head_count"])


def _per_layer(header: Header, key: str, default: int | None = None) -> list[int]:
    value = header[key] if default is None else header.get(key, default)
    return value if isinstance(value, list) else [value] * _num_layers(header)


def _experts(header: Header, count_key: str) -> Config:
    return {count_key: header["expert_count"], "num_experts_per_tok": header["expert_used_count"]}


def _pattern(header: Header, period: int) -> list[bool]:
    """False for the last layer of each period."""
    return [(layer + 1) % period != 0 for layer in range(_num_layers(header))]


def _windows(header: Header, period: int) -> Config:
    window, stated = header.get("attention.sliding_window"), header.get("attention.sliding_window_pattern", period)
    slides = stated if isinstance(stated, list) else _pattern(header, stated)
    types = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or header["context_length"], "layer_types": types}


def _rope(header: Header) -> Config:
    rope = {"rope_type": "default", "rope_theta": header.get("rope.freq_base", 1e4)}
    kind = header.get("rope.scaling.type", "linear")
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear"))
    if kind in ("linear", "yarn") and factor:
        stated = {name: header.get(f"rope.scaling.{key}") for name, key in _YARN_KEYS.items() if kind == "yarn"}
        rope |= {"rope_type": kind, "factor": factor} | {name: own for name, own in stated.items() if own is not None}
    return rope


def _partial_rope(header: Header) -> Config:
    return _rope(header) | {"partial_rotary_factor": header["rope.dimension_count"] / _head_size(header)}


def _two_ropes(header: Header, sliding_base: float) -> Config:
    sliding = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", sliding_base)}
    return {"full_attention": _rope(header), "sliding_attention": sliding}


def _llama3_rope(header: Header) -> Config:
    """The file has each frequency's divisor, and transformers wants the settings that make them.

    A frequency that turns fewer than `low` times in the original context is divided by `factor`. One that turns more
    than `high` times is kept. The share that is kept grows linearly between them.
    """
    divisors, rope = np.array(header.floats("rope_freqs.weight")), _rope(header)
    if (factor := float(divisors.max(initial=1))) == 1:
        return {}
    original = min(8192, header["context_length"] // 2)
    turns = original / (2 * math.pi) / rope["rope_theta"] ** (np.arange(len(divisors)) / len(divisors))
    kept = (factor / divisors - 1) / (factor - 1)
    between = (divisors > 1) & (divisors < factor)
    if between.sum() > 1:
        width, low = np.polyfit(kept[between], turns[between], 1)
    else:  # Any steep ramp through the first divided frequency will do.
        width = turns[first := np.argmax(divisors > 1)] / 100
        low = turns[first] - kept[first] * width
    if not np.allclose(np.clip((turns - low) / width, 0, 1), kept, atol=1e-4):
        raise UnusableError("its rope_freqs are not Llama 3's kind of scaling; serve the original checkpoint")
    ramp = {"factor": factor, "low_freq_factor": float(low), "high_freq_factor": float(low + width)}
    return {"rope_parameters": rope | ramp | {"rope_type": "llama3", "original_max_position_embeddings": original}}


Settings = Callable[[Header], Config]
