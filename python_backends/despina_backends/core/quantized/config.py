"""Read config.json's `quantization_config`, and name the quantizations that cannot be read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]

READABLE = "GPTQ, AWQ, FP8, compressed-tensors, MXFP4 or GGUF"
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class UnknownQuantizationError(ValueError):
    """Its text names the quantization."""


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int
    """The fewest, where layers differ. Each tensor's own follow from its shapes."""
    block_sizes: tuple[int, ...] = ()
    """Along either axis. Shapes alone do not tell them where the last block is short."""
    zero_offset: int = 0
    """What was subtracted from the zero points."""


def read_quantization(config: Settings) -> Quantization | None:
    """`config` is config.json. Settings for activations and the KV cache are ignored: those stay more precise."""
    holders = config, config.get("text_config") or {}
    keys = "quantization_config", "compression_config", "quantization"
    settings = next((holder[key] for holder in holders for key in keys if holder.get(key)), None)
    if settings is None:
        return None
    try:
        method = str(settings.get("quant_method") or _unnamed_method(settings)).lower()
        if method not in _METHODS:
            raise UnknownQuantizationError(" ".join(filter(None, [method, settings.get("quant_algo")])))
        return _METHODS[method](settings)
    except (AttributeError, KeyError, TypeError):
        raise UnknownQuantizationError("a malformed quantization_config") from None


def _unnamed_method(settings: Settings) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else "a method that it does not name"


def _gptq(settings: Settings) -> Quantization:
    layout = "marlin" if settings.get("is_marlin_format") else _layout(settings, "gptq")
    _require(layout in ("gptq", "gptq_v2"), f"GPTQ in the {layout} layout")
    layers = [settings, *(settings | own for own in (settings.get("dynamic") or {}).values())]
    bits = _fewest_bits("GPTQ", [each["bits"] for each in layers])
    return Quantization("gptq", bits, _sizes(each.get("group_size") for each in layers), int(layout == "gptq"))


def _awq(settings: Settings) -> Quantization:
    layout = "llm-awq" if settings.get("backend") == "llm-awq" else _layout(settings, "gemm")
    _require(layout == "gemm", f"AWQ in the {layout} layout")
    _require((bits := settings.get("bits", 4)) == 4, f"{bits}-bit AWQ")
    return Quantization("awq", bits, _sizes([settings.get("group_size")]))


def _fp8(settings: Settings) -> Quantization:
    _require(settings.get("expert_dtype", "fp8") == "fp8", f"FP8 with {settings.get('expert_dtype')} experts")
    return Quantization("fp8", 8, _sizes(settings.get("weight_block_size") or ()))


def _compressed_tensors(settings: Settings) -> Quantization:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"compressed-tensors in the {sparsity} format")
    _require(not settings.get("transform_config"), "compressed-tensors with transforms")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:  # Only its KV cache or its activations are quantized.
        return Quantization("compressed-tensors", 16)
    for layout in (group.get("format") or settings["format"] for group in groups):
        _require(layout in _COMPRESSED_FORMATS, f"compressed-tensors in the {layout} format")
    schemes = [group["weights"] for group in groups]
    sizes = _sizes(size for each in schemes for size in each.get("block_structure") or [each.get("group_size")])
    bits = _fewest_bits("compressed-tensors", [each["num_bits"] for each in schemes])
    return Quantization("compressed-tensors", bits, sizes)


_METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Quantization("mxfp4", 4),
}


def _layout(settings: Settings, default: str) -> str:
    """AutoAWQ, AutoGPTQ and GPTQModel each have a key for it. GPTQ's `version` is a release's number."""
    keys = ["version"] * (default == "gemm") + ["checkpoint_format", "format"]
    return str(next((settings[key] for key in keys if settings.get(key)), default)).lower()


def _fewest_bits(name: str, widths: list[int]) -> int:
    for bits in widths:
        _require(bits in (4, 8), f"{bits}-bit {name}")
    return min(widths)


def _sizes(stated: Iterable[int | None]) -> tuple[int, ...]:
    """A size of -1 means a whole row."""
    return tuple(size for size in stated if size and size > 0)


def _require(is_readable: bool, name: str) -> None:
    if not is_readable:
        raise UnknownQuantizationError(name)
