"""How much memory a KV cache may take: of the host's, at most and just now, and of a GPU's."""

import os
import sys
from typing import Any

from despina_backends.core.kind import GIB, KVPool
from despina_backends.core.sharing import SpareMemory, most_memory, resident_bytes
from despina_backends.llm.block_pool import BLOCK_TOKENS, blocks_for
from despina_backends.llm.kv_cache import KVBudget
from despina_backends.llm.options import EngineOptions

LEAST_PREFIX_BYTES = 192 << 20
"""Idle prefixes may keep this much while any is spare, so that a small machine still has a prefix cache."""
DEVICE_WORK_BYTES = GIB
"""What a decoder on a GPU needs beside its KV cache, for a step's own values and for CUDA graphs."""
CHAT_TOKENS = 1000
"""The length of a chat for which a GPU's KV cache is planned."""

_STATE_BYTES = 4 << 20
"""An allowance for one sequence's state in one recurrent layer."""
_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba")


def most_kv_bytes(options: EngineOptions) -> int:
    """For running sequences, once the weights are loaded."""
    most = max(0, most_memory() - resident_bytes(os.getpid()))
    return min(most, options.kv_cache_mb << 20) if options.kv_cache_mb else most


def host_budget(options: EngineOptions, most_bytes: int, used_bytes: int, spare: SpareMemory) -> KVBudget:
    """`--prefix-cache-mb` comes on top of `--kv-cache-mb`. Without it, idle prefixes take what sequences leave."""
    prefix_bytes = None if options.prefix_cache_mb is None else options.prefix_cache_mb << 20
    for_caches = min(used_bytes + spare.for_caches, max(used_bytes + spare.ample, LEAST_PREFIX_BYTES))
    return KVBudget(
        running=min(most_bytes, used_bytes + spare.for_work),
        idle=sys.maxsize if prefix_bytes is None else prefix_bytes,
        total=min(most_bytes + (prefix_bytes or 0), for_caches),
        alone=min(most_bytes, used_bytes + spare.safe),
    )


def device_kv_bytes(text_config: dict[str, Any], num_tokens: int, number_bytes: int = 2) -> int:
    """What one running sequence takes on a GPU, from config.json alone. It has a block to grow into."""

    def first(*keys: str) -> int:
        return int(next((value for key in keys if isinstance(value := text_config.get(key), int) and value), 0))

    num_layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1
    if not (num_heads := first("num_attention_heads", "n_head", "n_heads", "num_heads")):
        return num_layers * _STATE_BYTES
    num_recurrent = sum(each in _RECURRENT_LAYERS for each in text_config.get("layer_types") or ())
    latent_head_size = first("qk_nope_head_dim") + first("qk_rope_head_dim")
    head_size = latent_head_size or first("global_head_dim", "head_dim")
    head_size = head_size or first("hidden_size", "n_embd", "d_model") // num_heads
    token_bytes = 2 * (num_layers - num_recurrent) * (first("num_key_value_heads") or num_heads) * head_size
    num_places = (blocks_for(num_tokens) + 1) * BLOCK_TOKENS
    return num_places * token_bytes * number_bytes + num_recurrent * _STATE_BYTES


def device_prefix_bytes(options: EngineOptions) -> int:
    """What a pool on a GPU should have for idle prefixes, even if every sequence fills its context."""
    return LEAST_PREFIX_BYTES if options.prefix_cache_mb is None else options.prefix_cache_mb << 20


def device_pool(text_config: dict[str, Any], options: EngineOptions, context_length: int, device: str) -> KVPool:
    number_bytes, num_sequences = 4 if options.precision == "fp32" else 2, options.for_device().num_sequences
    whole, chat = (
        device_kv_bytes(text_config, min(length, context_length), number_bytes)
        for length in (context_length, CHAT_TOKENS)
    )
    sizes = whole, max(whole, num_sequences * chat), num_sequences * whole + device_prefix_bytes(options)
    return KVPool(device, *(min(-(-size >> 20), options.kv_cache_mb or sys.maxsize) << 20 for size in sizes))


def slots_shortfall(text_config: dict[str, Any], options: EngineOptions, context_length: int, room: int | None) -> str:
    """Why an export is not worth trying, if so: it needs a whole context for each sequence, and pages need none.

    `room` is what the GPU has beside the weights. A runner that was asked for by name is tried in any case.
    """
    wanted = options.for_device().num_sequences
    pool = min(sys.maxsize if room is None else room - DEVICE_WORK_BYTES, (options.kv_cache_mb or sys.maxsize) << 20)
    slot_bytes = device_kv_bytes(text_config, context_length, 4 if options.precision == "fp32" else 2)
    held = max(0, pool - device_prefix_bytes(options)) // slot_bytes
    if held >= wanted or options.runner in ("tensorrt", "onnxruntime"):
        return ""
    return f"an export's KV cache holds only {held} whole contexts here, and pages serve {wanted} sequences"
