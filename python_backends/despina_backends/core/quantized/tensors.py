"""Gather the codes, scales and zero points of each quantized weight under the name that it had unquantized."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.quantized.config import READABLE, Quantization, read_quantization
from despina_backends.core.safetensors_header import Entry, read_entries
from despina_wire.errors import SetupError

_FP8 = ("F8_E4M3", "F8_E5M2")


@dataclass(frozen=True, kw_only=True)
class QuantizedEntry:
    layout: Literal["gptq", "awq", "mxfp4", "packed", "bytes"]
    """The last two are compressed-tensors' words of codes, and one FP8 or int8 code in each byte."""
    shape: tuple[int, ...]
    """Unquantized."""
    bits: int
    codes: Entry
    scales: Entry
    zeros: Entry | None = None
    groups: Entry | None = None
    """Each input's group, where they may be out of order."""
    quantization: Quantization


def find_tensors(checkpoint: Checkpoint) -> dict[str, Entry | QuantizedEntry]:
    entries = read_entries(checkpoint.weight_files())
    quantization = read_quantization(checkpoint.read("config.json"))
    try:
        quantized = dict(_take_quantized(entries, quantization)) if quantization else {}
    except KeyError as error:
        raise SetupError(f"Cannot serve {checkpoint.folder}: its weights have no tensor {error.args[0]}.") from None
    # Codes that were read as numbers would load, and give nonsense.
    if name := next((name for name, entry in entries.items() if _holds_codes(name, entry)), None):
        cause = f"{name} is quantized in a way that config.json does not describe"
        raise SetupError(f"Cannot serve {checkpoint.folder}: {cause}; give the original, or one in {READABLE}.")
    return {**entries, **quantized}


def _holds_codes(name: str, entry: Entry) -> bool:
    is_narrow = entry.dtype in (*_FP8, "I8", "U8", "I32", "U32", "F4")
    return is_narrow and name.endswith(("weight", "weight_packed", "_proj", "_blocks"))


def _take_quantized(entries: dict[str, Entry], quantization: Quantization) -> Iterator[tuple[str, QuantizedEntry]]:
    """Removes their parts from `entries`."""
    method = quantization.method
    for name, entry in list(entries.items()):
        if method in ("gptq", "awq") and name.endswith(".qweight"):
            module = name.removesuffix(".qweight")
            yield f"{module}.weight", _grouped(entries, module, quantization)
        elif method == "mxfp4" and name.endswith("_blocks"):
            yield (name := name.removesuffix("_blocks")), _mxfp4(entries, name, quantization)
        elif method == "compressed-tensors" and name.endswith("_packed"):
            yield (name := name.removesuffix("_packed")), _packed(entries, name, quantization)
        elif entry.dtype in _FP8 or (method == "compressed-tensors" and entry.dtype == "I8"):
            module = name.removesuffix(".weight")
            scales = f"{name}_scale_inv", f"{name}_scale", f"{module}.qscale_weight", f"{module}.scale"
            if scale := next(filter(entries.__contains__, scales), None):
                yield name, _bytes(entries, name, scale, quantization)


def _grouped(entries: dict[str, Entry], module: str, quantization: Quantization) -> QuantizedEntry:
    codes, scales, zeros = (entries.pop(f"{module}.{part}") for part in ("qweight", "scales", "qzeros"))
    bits, outputs = 8 * zeros.num_bytes // math.prod(scales.shape), scales.shape[1]
    return QuantizedEntry(
        layout="awq" if quantization.method == "awq" else "gptq",
        shape=(outputs, 8 * codes.num_bytes // bits // outputs),
        bits=bits,
        codes=codes,
        scales=scales,
        zeros=zeros,
        groups=entries.pop(f"{module}.g_idx", None),
        quantization=quantization,
    )


def _mxfp4(entries: dict[str, Entry], name: str, quantization: Quantization) -> QuantizedEntry:
    codes, scales = entries.pop(f"{name}_blocks"), entries.pop(f"{name}_scales")
    *experts, outputs, num_blocks, block_bytes = codes.shape
    shape = (*experts, num_blocks * 2 * block_bytes, outputs)  # Unquantized, gpt-oss has its inputs first.
    return QuantizedEntry(layout="mxfp4", shape=shape, bits=4, codes=codes, scales=scales, quantization=quantization)


def _packed(entries: dict[str, Entry], name: str, quantization: Quantization) -> QuantizedEntry:
    codes, stated = entries.pop(f"{name}_packed"), entries.pop(f"{name}_shape")
    inputs = stated.mapped().cast("q")[-1] if stated.dtype == "I64" else stated.mapped().cast("i")[-1]
    return QuantizedEntry(
        layout="packed",
        shape=(*codes.shape[:-1], inputs),
        bits=8 if 4 * codes.shape[-1] >= inputs else 4,
        codes=codes,
        scales=entries.pop(f"{name}_scale"),
        zeros=entries.pop(f"{name}_zero_point", None),
        groups=entries.pop(f"{name}_g_idx", None),
        quantization=quantization,
    )


def _bytes(entries: dict[str, Entry], name: str, scale: str, quantization: Quantization) -> QuantizedEntry:
    codes = entries.pop(name)
    return QuantizedEntry(
        layout="bytes",
        shape=codes.shape,
        bits=8,
        codes=codes,
        scales=entries.pop(scale),
        zeros=entries.pop(f"{name}_zero_point", None),
        groups=entries.pop(f"{name}_g_idx", None),
        quantization=quantization,
    )
