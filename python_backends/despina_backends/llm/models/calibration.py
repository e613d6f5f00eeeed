"""Measure how large each input of a decoder's matmuls is, over a sample of text. This imports torch."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import logging

from despina_backends.llm.models.source import DecoderSource, gates_first
from despina_backends.llm.tokenizer import load_tokenizer
from despina_backends.runtime.emit.matrix import dequantized
from despina_backends.runtime.emit.writer import Floats, Progress

SAMPLE = Path(__file__).with_name("calibration.txt")
"""A chat, some code, data and several languages. No benchmark may measure quality on it."""


@torch.inference_mode()
def input_powers(source: DecoderSource, progress: Progress) -> dict[str, Floats]:
    """The mean square of each input, by the projection's name.

    transformers' decoder runs with no matrix in memory. Each reads its own as it is needed, and drops it again.
    """
    logging.set_verbosity_error()  # Its advice on faster kernels is not about ours.
    model = source.weightless_model()
    powers, layers = {}, iter(progress(range(len(model.layers))))
    next(layers)

    def count_layer(*_: object) -> None:
        next(layers, None)

    def record(name: str, _: object, inputs: tuple[Tensor, ...]) -> None:
        powers[name] = _power(inputs[0].flatten(0, -2))

    def project(name: str, x: Tensor) -> Tensor:
        bias = source.stored(f"{name}.bias").float() if source.has(f"{name}.bias") else None
        return torch.nn.functional.linear(x, torch.from_numpy(dequantized(source.projection(name))), bias)

    def embed(name: str, scale: float, token_ids: Tensor) -> Tensor:
        return source.stored(f"{name}.weight")[token_ids].float() * scale

    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            module.forward = partial(project, name)  # type: ignore[method-assign]
            module.register_forward_pre_hook(partial(record, name))
        elif isinstance(module, torch.nn.Embedding):
            module.forward = partial(embed, name, getattr(module, "scalar_embed_scale", 1))  # type: ignore[method-assign]
        else:
            _fill(module, name, source)
        if name.endswith(".experts"):
            module.register_forward_pre_hook(partial(record, f"{name}.gate_up_proj"))
    if source.has("model.rotary_emb"):
        model.rotary_emb = type(model.rotary_emb)(model.config)
    for layer in model.layers:
        layer.register_forward_hook(count_layer)
    token_ids = torch.tensor(load_tokenizer(source.checkpoint).encode(SAMPLE.read_text("utf-8")).ids)
    token_ids = token_ids[token_ids < source.config.vocab_size][: source.context_length]
    powers["lm_head"] = _power(model.eval()(input_ids=token_ids[None], use_cache=False).last_hidden_state[0])
    return powers


def _fill(module: torch.nn.Module, prefix: str, source: DecoderSource) -> None:
    """Give a module its own tensors, but not those of the modules within it."""
    for name in [name for name in module.state_dict() if "." not in name]:
        delattr(module, name)
        is_stack = name in ("gate_up_proj", "down_proj")
        value: Any = _Stack(source, prefix, name) if is_stack else source.stored(f"{prefix}.{name}").float()
        setattr(module, name, value)


class _Stack:
    """Stands in for a tensor of all experts."""

    def __init__(self, source: DecoderSource, prefix: str, name: str) -> None:
        self._source, self._prefix, self._name = source, prefix, name

    def __getitem__(self, index: Tensor) -> Tensor:
        weight = np.concatenate(list(map(dequantized, self._source.expert(self._prefix, self._name, int(index)))))
        if not self._source.family.experts.is_interleaved:
            return torch.from_numpy(weight)
        return torch.from_numpy(
            weight[gates_first(len(weight)).argsort()] if self._name == "gate_up_proj" else weight
        ).T


def _power(x: Tensor) -> Floats:
    """No token counts for more than the median one, since a few have inputs a thousand times as large."""
    lengths = x.norm(dim=1, keepdim=True)
    power: Floats = (x / lengths.clamp(min=lengths.median() + 1e-20)).square().mean(0).numpy()
    return power
