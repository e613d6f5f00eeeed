"""Random matrices in the forms that quantized checkpoints have."""

import numpy as np

from despina_backends.runtime.emit.matrix import QuantizedMatrix

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_UNEVEN = np.float32(np.rint(np.sinh(np.linspace(-2, 1.9, 16)) * 35))
_E4M3 = np.float32([(code % 8 / 8 + (code >= 8)) * 2.0 ** (max(code // 8, 1) - 7) for code in range(128)])

# Bits, the size of a block (0 for a row), how scales are stored, how minimums are, and levels.
FORMS = {
    "Q2_K": (2, 16, "counts", "counts", None),
    "Q3_K": (3, 16, "counts", "middle", None),
    "Q4_0": (4, 32, "fp16", "middle", None),
    "Q4_1": (4, 32, "fp16", "fp16", None),
    "Q4_K": (4, 32, "counts", "counts", None),
    "Q5_0": (5, 32, "fp16", "middle", None),
    "Q5_K": (5, 32, "counts", "counts", None),
    "Q6_K": (6, 16, "counts", "middle", None),
    "Q8_0": (8, 32, "fp16", "middle", None),
    "IQ4_XS": (4, 32, "counts", None, _UNEVEN),
    "MXFP4": (4, 32, "powers", None, E2M1),
    "GPTQ": (4, 128, "fp16", "zeros", None),
    "GPTQ, sorted": (4, 32, "bf16", "zeros", None),
    "int8, by row": (8, 0, "fp32", "zeros", None),
    "int8, as levels": (8, 16, "bf16", None, np.arange(256).astype(np.int8).astype(np.float32)),
    "6 bits, odd blocks": (6, 96, "fp32", "fp32", None),
    "FP8": (8, 0, "fp32", None, np.concatenate([_E4M3, -_E4M3])),
}


def random_matrix(name, outputs, inputs, seed=0):
    rng, (bits, block_size, scale_type, minimum_type, levels) = np.random.default_rng(seed), FORMS[name]
    shape, middle = (outputs, inputs // (block_size or inputs)), 1 << bits - 1

    def numbers(kind, size):
        """And their units."""
        if kind == "counts":
            units = numbers("fp16", size / 32)[0][:, :: 256 // block_size]
            return np.float32(rng.integers(64, size=shape)) * units.repeat(256 // block_size, 1)[:, : shape[1]], units
        values = np.float32(rng.uniform(0.5, 1.5, shape) * size)
        mask = {"bf16": 0xFFFF0000, "powers": 0xFF800000}.get(kind, 0xFFFFFFFF)
        return np.float32(np.float16(values)) if kind == "fp16" else (values.view(np.uint32) & mask).view("f4"), None

    scales, scale_units = numbers(scale_type, 0.01)
    minimums = minimum_units = None
    if minimum_type in ("middle", "zeros"):
        minimums = -scales * (middle if minimum_type == "middle" else np.float32(rng.integers(2 * middle, size=shape)))
    elif minimum_type:
        minimums, minimum_units = numbers(minimum_type, -0.01 * middle)
    codes = rng.integers(1 << bits, size=(outputs, inputs), dtype=np.uint8)
    order = rng.permutation(inputs) if "sorted" in name else None
    return QuantizedMatrix(codes, bits, scales, minimums, levels, order, scale_units, minimum_units)
