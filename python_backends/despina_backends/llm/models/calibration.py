"""Measure how large each input of a decoder's matmuls is, over a sample of text. This imports torch."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import Floats, Progress

SAMPLE = Path(__file__).with_name("calibration.txt")
"""A chat, some code, data and several languages. No benchmark may measure quality on it."""


@torch.inference_mode()
def input_powers(model: Any, weights: Weights, embeddings: Tensor, progress: Progress) -> dict[str, Floats]:
    """The mean square of each input, by the projection's name.

    `model` is transformers' decoder with no weights. Each projection reads its own as it runs, and drops it again.
    """
    powers, layers = {}, iter(progress(range(len(model.layers))))
    next(layers)

    def count_layer(*_: object) -> None:
        next(layers, None)

    def project(name: str, x: Tensor) -> Tensor:
        powers[name] = _power(x[0])
        bias = weights.stored(f"{name}.bias").float() if f"{name}.bias" in weights else None
        return torch.nn.functional.linear(x, weights.stored(f"{name}.weight").float(), bias)

    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            module.forward = partial(project, name)  # type: ignore[method-assign]
        elif type(module).__name__.endswith("RMSNorm"):
            module.weight = torch.nn.Parameter(weights.stored(f"{name}.weight").float())
    model.rotary_emb = type(model.rotary_emb)(model.config)
    for layer in model.layers:
        layer.register_forward_hook(count_layer)
    powers["lm_head"] = _power(model.eval()(inputs_embeds=embeddings[None], use_cache=False).last_hidden_state[0])
    return powers


def _power(x: Tensor) -> Floats:
    """No token counts for more than the median one, since a few have inputs a thousand times as large."""
    lengths = x.norm(dim=1, keepdim=True)
    power: Floats = (x / lengths.clamp(min=lengths.median() + 1e-20)).square().mean(0).numpy()
    return power
