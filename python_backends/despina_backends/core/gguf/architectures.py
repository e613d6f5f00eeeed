"""The architectures that are read from GGUF, by the name that a file gives: their settings and their tensors' names."""

from dataclasses import dataclass, field

from despina_backends.core.gguf import config
from despina_backends.core.gguf.manifest import UnusableError

Names = dict[str, str]
"""From a name in the file to the published checkpoint's, both without their layer.

A name with no ending stands for its `.weight` and `.bias`. One that starts with `/` is outside the layers.
`{expert}` makes a tensor for each expert of a stack. Tensors that get one name are joined, in the table's order.
"""

_LLAMA: Names = {
    "token_embd": "/model.embed_tokens",
    "output_norm": "/model.norm",
    "output": "/lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS: Names = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_POST_ATTENTION: Names = {"post_attention_norm": "post_attention_layernorm"}
_OUTPUT_NORMS = _POST_ATTENTION | {"post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA = _OUTPUT_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}


def _experts(gate: str, up: str, down: str) -> Names:
    return {"ffn_gate_exps.weight": gate, "ffn_up_exps.weight": up, "ffn_down_exps.weight": down}


def _each_expert(module: str, *projections: str) -> Names:
    names = (f"{module}.experts.{{expert}}.{each}.weight" for each in projections)
    return _experts(*names) | {"ffn_gate_inp": f"{module}.gate"}


def _stacked(module: str, gate_and_up: str = "gate_up_proj", down: str = "down_proj") -> Names:
    return _experts(f"{module}.{gate_and_up}", f"{module}.{gate_and_up}", f"{module}.{down}")


_PHI3: Names = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GRANITE_MOE = _stacked("block_sparse_moe", "input_linear.weight", "output_linear.weight") | {
    "ffn_gate_inp": "block_sparse_moe.router.layer"
}
_GPT_OSS = (_POST_ATTENTION | _stacked("mlp.experts")) | {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_LFM2: Names = {
    "token_embd_norm": "/model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
_QWEN35 = (_HEAD_NORMS | _POST_ATTENTION) | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "nextn.eh_proj": "/mtp.fc",
    "nextn.enorm": "/mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "/mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "/mtp.norm",
}
_QWEN35_MOE = (_QWEN35 | _stacked("mlp.experts")) | {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GEMMA4 = (_GEMMA | _HEAD_NORMS | _stacked("experts")) | {
    "per_layer_token_embd": "/model.embed_tokens_per_layer",
    "per_layer_model_proj": "/model.per_layer_model_projection",
    "per_layer_proj_norm": "/model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True)
class Architecture:
    settings: config.Settings
    own_names: Names = field(default_factory=dict)
    """Where they are not Llama's."""
    rope_tensors: tuple[str, ...] = ()
    """Those that its settings are made from."""
    pairs_channels: bool = False
    """The file has the two channels that rotate together side by side, where transformers has a head's two halves."""
    adds_one_to_norms: bool = False
    interleaves_experts: bool = False
    """The published experts are [inputs, outputs], and gate and up take turns."""
    tiles_value_heads: bool = False
    """The file orders DeltaNet's value heads with the key head changing fastest, and transformers slowest."""

    @property
    def names(self) -> Names:
        return _LLAMA | self.own_names


_FREQUENCIES = ("rope_freqs.weight",)
_MIXTRAL = _each_expert("block_sparse_moe", "w1", "w3", "w2")

ARCHITECTURES = {
    "gemma2": Architecture(config.gemma2, _GEMMA, adds_one_to_norms=True),
    "gemma3": Architecture(config.gemma3, _GEMMA | _HEAD_NORMS, adds_one_to_norms=True),
    "gemma4": Architecture(config.gemma4, _GEMMA4, _FREQUENCIES),
    "gpt-oss": Architecture(config.gpt_oss, _GPT_OSS, interleaves_experts=True),
    "granite": Architecture(config.granite, pairs_channels=True),
    "granitemoe": Architecture(config.granitemoe, _GRANITE_MOE, pairs_channels=True),
    "lfm2": Architecture(config.lfm2, _LFM2),
    "llama": Architecture(config.llama, _MIXTRAL, _FREQUENCIES, pairs_channels=True),
    "mistral3": Architecture(config.mistral3, pairs_channels=True),
    "olmo2": Architecture(config.olmo2, _HEAD_NORMS | _OUTPUT_NORMS),
    "phi3": Architecture(config.phi3, _PHI3, ("rope_factors_short.weight", "rope_factors_long.weight")),
    "qwen2": Architecture(config.qwen2),
    "qwen3": Architecture(config.qwen3, _HEAD_NORMS),
    "qwen35": Architecture(config.qwen35, _QWEN35, adds_one_to_norms=True, tiles_value_heads=True),
    "qwen35moe": Architecture(config.qwen35moe, _QWEN35_MOE, adds_one_to_norms=True, tiles_value_heads=True),
    "qwen3moe": Architecture(config.qwen3moe, _HEAD_NORMS | _each_expert("mlp", "gate_proj", "up_proj", "down_proj")),
    "smollm3": Architecture(config.smollm3, pairs_channels=True),
}


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnusableError(f"GGUF is read for {known}, and this is a '{name}'; serve the original checkpoint")
    return ARCHITECTURES[name]
