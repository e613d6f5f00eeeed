"""How much of the host's memory a KV cache may take: at most, and just now."""

import os
import sys

from despina_backends.core.sharing import SpareMemory, most_memory, resident_bytes
from despina_backends.llm.kind import EngineOptions
from despina_backends.llm.kv_cache import KVBudget

LEAST_PREFIX_BYTES = 192 << 20
"""Idle prefixes may keep this much while any is spare, so that a small machine still has a prefix cache."""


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
