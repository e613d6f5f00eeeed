"""Which decoders the emitter can write, and how they differ."""

from dataclasses import dataclass
from typing import Any

from despina_backends.core.checkpoint import dynamic_rope


@dataclass(frozen=True)
class Family:
    head_norms: bool = False
    """Queries and keys are normalised per head."""
    output_norms: bool = False
    """The attention's and the MLP's outputs are normalised before they join the residual."""
    norm_offset: float = 0.0
    """Added to each norm's stored weight."""
    scaled_embeddings: bool = False
    """Embeddings are multiplied by the root of their width."""
    windows_all_layers: bool = False
    """`sliding_window` holds for every layer, if the configuration lists no types of layer."""
    has_mrope: bool = False
    """Multimodal RoPE: a position is a time, a row and a column."""


FAMILIES = {
    "llama": Family(),
    "smollm3": Family(),
    "mistral": Family(windows_all_layers=True),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "gemma": Family(norm_offset=1.0, scaled_embeddings=True),
    "gemma2": Family(norm_offset=1.0, scaled_embeddings=True, output_norms=True),
    "gemma3_text": Family(norm_offset=1.0, scaled_embeddings=True, output_norms=True, head_norms=True),
    "qwen2_vl_text": Family(has_mrope=True),
    "qwen2_5_vl_text": Family(has_mrope=True),
    "qwen3_vl_text": Family(has_mrope=True, head_norms=True),
}

_INNER_DECODERS = {
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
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

_MAX_HEAD_SIZE = 512  # As in kernels/attention.c.


def has_graph(config: dict[str, Any]) -> bool:
    """Whether the emitter writes the decoder that this config.json describes."""
    if inner := _INNER_DECODERS.get(config.get("model_type", "")):
        config = config | {"model_type": inner} | (config.get("text_config") or {})
    if config.get("model_type") not in FAMILIES or config.get("use_bidirectional_attention"):
        return False
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // config.get("num_attention_heads", 1)
    return (
        (config.get("hidden_activation") or config.get("hidden_act", "silu")) in ACTIVATIONS
        # No fixed table holds frequencies that change with the length.
        and not dynamic_rope(config)
        # The fused attention rotates sixteen channels at a time.
        and head_size % 16 == 0
        and head_size <= _MAX_HEAD_SIZE
    )
