"""Tiny random Qwen-Omni checkpoints, which `despina selftest` writes too."""

from despina_backends.selftest.omni_checkpoints import (
    FAMILIES,
    IDS,
    MARKERS,
    SPEAKERS,
    load_omni,
    randomize_vocoder,
    write_tiny_omni,
)

__all__ = ["FAMILIES", "IDS", "MARKERS", "SPEAKERS", "load_omni", "randomize_vocoder", "write_tiny_omni"]
