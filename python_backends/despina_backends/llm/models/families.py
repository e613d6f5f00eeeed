"""The families of decoders that the emitter writes, as descriptions over its shared parts.

A description has only what transformers' own modules and config do not show. Those say which layers have biases,
head norms, sinks, experts or a recurrent mixer, and how wide each is.
"""

from typing import Any, NamedTuple

from despina_backends.core.checkpoint import dynamic_rope, thinker_config


class Norms(NamedTuple):
    """The names of a layer's norms, where it has them."""

    before_mixer: str = "input_layernorm"
    after_mixer: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""


class Mlp(NamedTuple):
    name: str = "mlp"
    gate_and_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


class Experts(NamedTuple):
    name: str = "mlp"
    router: str = "gate"
    has_sigmoid: bool = False
    """The router's scores go through a sigmoid, and not a softmax."""
    is_interleaved: bool = False
    """A stack is [experts, inputs, outputs], with gates and ups in turn."""


class Family(NamedTuple):
    norms: Norms = Norms()
    final_norm: str = "norm"
    norm_offset: float = 0.0
    """Added to each norm's stored weight."""
    queries_keys_values: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    head_norms: tuple[str, str] = ("q_norm", "k_norm")
    attention_output: str = "o_proj"
    mlp: Mlp = Mlp()
    experts: Experts = Experts()
    renames: tuple[tuple[str, str], ...] = ()
    """From the names in its files to those of transformers' modules."""
    head_size: int = 0
    """If its config states none. 0 is the hidden size over the heads."""
    scaled_embeddings: bool = False
    """Embeddings are multiplied by the root of their width."""
    windows_all_layers: bool = False
    """`sliding_window` holds for every layer, if the configuration lists no types of layer."""
    has_mrope: bool = False
    """Multimodal RoPE: a position is a time, a row and a column."""
    has_output_gate: bool = False
    """Each head's query is followed by a gate for its output."""
    has_value_norm: bool = False
    recurrent_type: str = ""
    """The type of its layers that have no attention."""
    needs_kernels: bool = False
    """Only our own operators can run it."""
    model_class: str = ""
    """The name of transformers' decoder, if `AutoModel` does not know it."""


_SANDWICH = Norms(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_LLAMA = Family()
_MISTRAL = Family(windows_all_layers=True)
_GEMMA = Family(norm_offset=1.0, scaled_embeddings=True, head_size=256)
_OLMO = Family(norms=_SANDWICH._replace(before_mixer="", before_mlp=""))
_QWEN_VL = Family(has_mrope=True)
_QWEN3_5 = Family(
    norm_offset=1.0, has_mrope=True, has_output_gate=True, recurrent_type="linear_attention", needs_kernels=True
)
_NUMBERED = (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
_NUMBERED_EXPERTS = tuple((rf"(experts\.\d+)\.{old}\.", rf"\1.{new}.") for old, new in _NUMBERED)
_LFM2 = Family(
    norms=Norms("operator_norm", before_mlp="ffn_norm"),
    final_norm="embedding_norm",
    head_norms=("q_layernorm", "k_layernorm"),
    attention_output="out_proj",
    mlp=Mlp("feed_forward", ("w1", "w3"), "w2"),
    experts=Experts("feed_forward", has_sigmoid=True),
    renames=_NUMBERED_EXPERTS,
    recurrent_type="conv",
    needs_kernels=True,
)
_GRANITE_MOE = Family(
    mlp=Mlp("shared_mlp", ("input_linear",), "output_linear"),
    experts=Experts("block_sparse_moe", "router"),
    renames=(
        (r"moe\.input_linear\.weight", "moe.experts.gate_up_proj"),
        (r"moe\.output_linear\.weight", "moe.experts.down_proj"),
        (r"router\.layer\.", "router."),
    ),
)

FAMILIES = {
    **dict.fromkeys(("llama", "smollm3", "granite", "olmoe", "qwen2", "qwen2_moe", "qwen3"), _LLAMA),
    **dict.fromkeys(("mistral", "ministral", "ministral3", "qwen3_moe"), _MISTRAL),
    "mixtral": _MISTRAL._replace(renames=(("block_sparse_moe", "mlp"), *_NUMBERED_EXPERTS)),
    "phi3": _MISTRAL._replace(queries_keys_values=("qkv_proj",), mlp=Mlp(gate_and_up=("gate_up_proj",))),
    "gpt_oss": Family(experts=Experts(router="router", is_interleaved=True), head_size=64),
    "gemma": _GEMMA,
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA._replace(norms=_SANDWICH)),
    "gemma4_text": _GEMMA._replace(
        norms=_SANDWICH,
        norm_offset=0,
        experts=Experts("", "router.proj"),
        has_value_norm=True,
        needs_kernels=True,
    ),
    **dict.fromkeys(("olmo2", "olmo3"), _OLMO),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE_MOE),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"), _QWEN_VL),
    "qwen2_5_omni_text": _QWEN_VL._replace(model_class="Qwen2_5OmniThinkerTextModel"),
    "qwen3_omni_moe_text": _QWEN_VL._replace(model_class="Qwen3OmniMoeThinkerTextModel"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2),
}

_INNER_DECODERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), "llama"),
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
    **{
        name: f"{name}_text"
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
    **{name: f"{name}_text" for name in ("gemma3", "gemma4")},
    **{name + part: f"{name}_text" for name in ("qwen2_5_omni", "qwen3_omni_moe") for part in ("", "_thinker")},
}
"""The decoders within vision-language models. Older files do not name them."""

ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "silu": ("QuickGelu", {"domain": "com.microsoft", "alpha": 1.0}),
    "quick_gelu": ("QuickGelu", {"domain": "com.microsoft", "alpha": 1.702}),
    "gelu": ("Gelu", {}),
    "gelu_pytorch_tanh": ("Gelu", {"approximate": "tanh"}),
}
SIGMOID_GATES = {"silu": (1.0, 0.0), "quick_gelu": (1.702, 0.0), "gelu_pytorch_tanh": (1.5957691, 0.071354816)}
"""The activations that are x * sigmoid(a * x + b * x^3), with their a and b."""

_ATTENTION_TYPES = ("attention", "full_attention", "sliding_attention")
_MAX_HEAD_SIZE = 512  # As in kernels/attention.c.


def has_graph(config: dict[str, Any]) -> bool:
    """Whether the emitter writes the decoder that this config.json describes."""
    config = _decoder_config(config)
    if not (family := FAMILIES.get(config.get("model_type", ""))):
        return False
    stated = config.get("head_dim") or family.head_size
    head_size = stated or config.get("hidden_size", 0) // config.get("num_attention_heads", 1)
    rope = dynamic_rope(config)
    return (
        (config.get("hidden_activation") or config.get("hidden_act", "silu")) in ACTIVATIONS
        and config.get("use_bidirectional_attention") in (None, False, "vision")
        and not config.get("clip_qkv")
        and set(config.get("layer_types") or ()) <= {*_ATTENTION_TYPES, family.recurrent_type}
        and (not rope or rope.changes_once)
        # The kernels take whole vectors.
        and head_size % 16
        == config.get("linear_key_head_dim", 0) % 16
        == config.get("linear_value_head_dim", 0) % 32
        == 0
        and not (family.recurrent_type and config.get("hidden_size", 0) % 16)
        and max(head_size, config.get("global_head_dim") or 0) <= _MAX_HEAD_SIZE
    )


def has_export(config: dict[str, Any]) -> bool:
    """Whether its graph needs none of our own operators, and so can be written for a GPU, or for any CPU."""
    decoder = _decoder_config(config)
    rotated = {"partial_rotary_factor": decoder.get("partial_rotary_factor")} | (decoder.get("rope_parameters") or {})
    return (
        has_graph(config)
        and not FAMILIES[decoder["model_type"]].needs_kernels
        and not dynamic_rope(decoder)
        and rotated["partial_rotary_factor"] in (None, 1)
        and not image_layer_types(config)
    )


def image_layer_types(config: dict[str, Any]) -> tuple[str, ...]:
    """The types of layer in which an image's tokens see each other both ways."""
    if config.get("model_type") == "gemma3":
        return _ATTENTION_TYPES
    return ("sliding_attention",) if _decoder_config(config).get("use_bidirectional_attention") == "vision" else ()


def hidden_layer(config: dict[str, Any]) -> int | None:
    """Which of a thinker's `hidden_states` in transformers its talker reads, if it has one."""
    if not (config.get("talker_config") and config.get("enable_audio_output", True)):
        return None
    return int(config["talker_config"].get("accept_hidden_layer", -1))


def expert_share(config: dict[str, Any]) -> float:
    """How many of a layer's experts one token uses, as a fraction. With none, it is 1."""
    config = _decoder_config(config)
    num_experts = config.get("num_experts") or config.get("num_local_experts")
    num_chosen = config.get("num_experts_per_tok") or config.get("top_k_experts")
    return num_chosen / num_experts if num_experts and num_chosen else 1.0


def _decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    if inner := _INNER_DECODERS.get(config.get("model_type", "")):
        return config | {"model_type": inner} | (thinker_config(config).get("text_config") or {})
    return config
