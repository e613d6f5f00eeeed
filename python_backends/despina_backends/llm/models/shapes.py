"""The shapes of keys and values, and of a pass on a device."""

from collections.abc import Sequence

KVShapes = Sequence[tuple[int, int]]
"""The heads and head size of each layer's keys, and then of its values."""

# On a device, these bound the shapes of a pass, and so those that a TensorRT engine is compiled for.
MAX_DECODE_WIDTH = 16
"""Chunks of up to this many tokens share a batch. A slot has this many tokens beyond its context, for their padding."""
MAX_ROWS = 64
MAX_PREFILL_WIDTH = 1024


def capacity_for(context_length: int) -> int:
    """A multiple of sixteen, so that every slot is aligned."""
    return context_length + MAX_DECODE_WIDTH + -context_length % 16


def kv_number_bytes(precision: str) -> int:
    """In the paged cache. Only a model in float32, whose use is to be exact, keeps more than float16."""
    return 4 if precision == "fp32" else 2
