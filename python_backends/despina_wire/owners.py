"""Which owners' work is a batch's. The KV cache asks too, and its benchmark runs with no msgspec."""

BATCH_PREFIX = "batch:"
"""The work of an owner whose name starts with this gets only the capacity that live requests leave."""


def is_batch(owner: str) -> bool:
    return owner.startswith(BATCH_PREFIX)
