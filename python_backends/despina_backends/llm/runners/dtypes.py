"""The precisions in which torch runs a model."""

import torch

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.1}
"""By what part of their norm two ways of computing the same logits may differ."""
