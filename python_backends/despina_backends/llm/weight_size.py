"""Count a language model's weights, from its files or before they are downloaded, and say what memory they take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.gguf.manifest import Manifest, TensorInfo
from despina_backends.core.quantized.config import read_quantization
from despina_backends.core.quantized.tensors import QuantizedEntry, find_tensors

INDEX_FILE = "model.safetensors.index.json"

_FLOAT_BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "int8": 1.03, "int4": 0.6}
_GRAPH_BLOCK_BYTES, _TORCH_BLOCK_BYTES = 3, 8
"""Of a block's scale and minimum."""
_GGUF_BLOCK_SIZE = 32
_GGUF_READ_AS_FLOATS = ("IQ1", "IQ2", "IQ3", "TQ", "NVFP4")
_LAYER_TABLES = ("embed_tokens_per_layer.weight", "per_layer_token_embd.weight")

OMNI_AUDIO, OMNI_VISION = "thinker.audio_tower.", "thinker.visual."
_OTHER_STAGES = (OMNI_AUDIO, OMNI_VISION, "talker.", "code2wav.", "token2wav.")
"""An omni model's tensors that are not its thinker's decoder. Any other model's encoder counts with its decoder."""
_LEAST_THINKER_SHARE = 0.5

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class WeightSize:
    num_floats: int = 0
    num_codes: int = 0
    code_bytes: int = 0
    num_blocks: int = 0

    def __add__(self, other: "WeightSize") -> "WeightSize":
        return WeightSize(*(count + vars(other)[name] for name, count in vars(self).items()))

    @classmethod
    def of_codes(cls, count: int, bits: int, num_blocks: int = 0) -> "WeightSize":
        return cls(0, count, count * max(bits, 4) // 8, num_blocks)

    def bytes_in(self, precision: str, *, keeps_codes: bool) -> int:
        if not keeps_codes:
            return int((self.num_floats + self.num_codes) * _FLOAT_BYTES[precision])
        block_bytes = _GRAPH_BLOCK_BYTES if precision.startswith("int") else _TORCH_BLOCK_BYTES
        return int(self.num_floats * _FLOAT_BYTES[precision]) + self.code_bytes + self.num_blocks * block_bytes


def measure_weights(checkpoint: Checkpoint, is_mapped: bool = False) -> WeightSize:
    """From the headers of its files. `is_mapped` leaves out a table of per-layer embeddings."""

    def held(tensors: Mapping[str, _Entry]) -> list[_Entry]:
        names = (name for name in tensors if not name.startswith(_OTHER_STAGES))
        return [tensors[name] for name in names if not (is_mapped and name.endswith(_LAYER_TABLES))]

    if checkpoint.is_gguf:
        return sum(map(_gguf_size, held(Manifest.read(checkpoint.folder).tensors)), WeightSize())
    files = checkpoint.weight_files()
    if files[0].suffix == ".bin":  # A pickle cannot be counted unread.
        return WeightSize(sum(path.stat().st_size for path in files) // _stored_bytes(checkpoint.text_config()))
    total = WeightSize()
    for entry in held(find_tensors(checkpoint)):
        if isinstance(entry, QuantizedEntry):
            total += WeightSize.of_codes(math.prod(entry.shape), entry.bits, math.prod(entry.scales.shape))
        else:
            total += WeightSize(math.prod(entry.shape))
    return total


def estimate_weights(checkpoint: Checkpoint, is_mapped: bool = False) -> WeightSize:
    """From config.json and the index of its shards. It errs low, and is nothing where there is no index."""
    if checkpoint.is_gguf:  # Its table of tensors came with its config.
        return measure_weights(checkpoint, is_mapped)
    config, index = checkpoint.text_config(), checkpoint.read(INDEX_FILE)
    if is_mapped and config.get("hidden_size_per_layer_input"):  # The index does not say how much that table takes.
        return WeightSize()
    stated, names = index.get("metadata") or {}, set(index.get("weight_map", ()))
    share = _LEAST_THINKER_SHARE if any(name.startswith(_OTHER_STAGES) for name in names) else 1
    total_bytes, quantization = int(share * (stated.get("total_size") or 0)), read_quantization(config)
    if not quantization or quantization.bits > 8:
        return WeightSize(int(share * (stated.get("total_parameters") or 0)) or total_bytes // _stored_bytes(config))
    num_floats = min(_most_floats(config, names), total_bytes // 2)
    # With their scales and zero points, codes take up to a quarter of a bit more, or a whole one in small groups.
    stored_bits = quantization.bits + max(0.25, 32 / min(quantization.block_sizes, default=128))
    num_codes = int((total_bytes - 2 * num_floats) * 8 / stored_bits)
    return WeightSize(num_floats) + WeightSize.of_codes(num_codes, quantization.bits)


def _gguf_size(tensor: TensorInfo) -> WeightSize:
    count = math.prod(tensor.shape)
    if not tensor.is_quantized or tensor.type.startswith(_GGUF_READ_AS_FLOATS):
        return WeightSize(count)
    bits = math.ceil(8 * tensor.num_bytes / count) - 1  # Every type spends up to one more on its scales.
    return WeightSize.of_codes(count, bits, count // _GGUF_BLOCK_SIZE)


def _most_floats(config: dict[str, Any], names: set[str]) -> int:
    """What a quantizer left alone: the tables of tokens, and the matrices with no scales, each taken to be large."""
    scaled = {name.rpartition(".")[0] for name in names if "scale" in name.rpartition(".")[2]}
    modules = {name.removesuffix(".weight") for name in names if name.endswith(".weight") and "norm" not in name}
    width = int(config.get("hidden_size") or 0)
    return 2 * width * (int(config.get("vocab_size") or 0) + width * len(modules - scaled))


def _stored_bytes(config: dict[str, Any]) -> int:
    return 2 if (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16") else 4
