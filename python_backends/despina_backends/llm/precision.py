"""The precision in which torch runs a decoder on the CPU. It imports no torch, since the size estimate needs it."""

from pathlib import Path

from despina_backends.core.checkpoint import Checkpoint
from despina_wire.errors import SetupError

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
"""Linux's names for the instructions, on x86-64 and on Arm. Without them a prefill in bf16 is slower than in fp32."""


def has_bf16_instructions() -> bool:
    return not _BF16_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def torch_precision(checkpoint: Checkpoint, asked: str | None) -> tuple[str, str]:
    """fp32 or bf16, and the reason for it."""
    config = checkpoint.text_config()
    if asked in ("fp32", "bf16"):
        return asked, "--precision says so"
    if asked:
        kind = config.get("model_type")
        raise SetupError(f"This '{kind}' model runs on torch, which offers only fp32 and bf16; leave out --precision.")
    if not has_bf16_instructions():
        return "fp32", "this CPU has no bf16 instructions"
    # Such a model may need its bits: GPT-2's logits lie near -100, where bf16 counts in halves.
    if (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32" and not checkpoint.is_gguf:
        return "fp32", "its weights are float32"
    return "bf16", "this CPU has bf16 instructions"
