"""What a pass changes in a model of transformers: its adapter, and its rotary frequencies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from despina_backends.core.checkpoint import DynamicRope, plain_name
from despina_backends.llm.lora import LoraAdapter
from despina_backends.llm.runners.chunk import Chunk, LoraRequest


class LoraHooks:
    """LoRA adapters as forward hooks on a model's linear layers. One adapter is active in a pass."""

    def __init__(self, model: Any, adapters: list[LoraAdapter]) -> None:
        self._in_use: str | None = None
        self._scale = torch.zeros((), device=model.device)
        """A tensor, so that one CUDA graph serves every scale."""
        self._placed = model.device, model.dtype
        modules = {plain_name(name): module for name, module in model.named_modules()}
        self._shapes = {name: shape for name, module in modules.items() if (shape := _linear_shape(module))}
        self._modules = {name: modules[name] for name in self._shapes}
        self._handles: dict[str, list[Any]] = {}
        self.on_remove: Callable[[str], None] | None = None
        """For whatever has recorded the addresses of an adapter's weights."""
        for adapter in adapters:
            self.add_adapter(adapter)

    def add_adapter(self, adapter: LoraAdapter) -> None:
        adapter.require_fit(self._shapes)
        # All are placed before any is hooked, so that a lack of memory leaves nothing behind.
        placed = {
            name: [torch.tensor(each).to(*self._placed) for each in pair] for name, pair in adapter.factors.items()
        }
        self._handles[adapter.name] = [
            self._modules[name].register_forward_hook(partial(self._adapt, adapter.name, *factors))
            for name, factors in placed.items()
        ]

    def remove_adapter(self, name: str) -> None:
        if self.on_remove:
            self.on_remove(name)
        for handle in self._handles.pop(name):
            handle.remove()

    def use(self, adapter: LoraRequest | None) -> None:
        self._in_use = adapter[0] if adapter else None
        if adapter:
            self._scale.fill_(adapter[1])

    def _adapt(
        self, name: str, down: torch.Tensor, up: torch.Tensor, _: object, inputs: Any, output: torch.Tensor
    ) -> torch.Tensor:
        return output + torch.matmul(inputs[0] @ down * self._scale, up) if self._in_use == name else output


def _linear_shape(module: torch.nn.Module) -> tuple[int, int] | None:
    if isinstance(module, torch.nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if isinstance(module, Conv1D) else None


class RopeHooks:
    """Gives each sequence in a pass its own rotary frequencies, where those change with the length.

    transformers takes them from the longest row that it has lately seen, so one request would change another's answer.
    """

    def __init__(self, model: Any, rope: DynamicRope) -> None:
        self._rope = rope
        self._lengths = torch.empty(0)
        """[rows, tokens]: the length whose frequencies each token takes."""
        for module in model.get_decoder().modules():
            if hasattr(module, "rope_type") and hasattr(module, "max_seq_len_cached"):
                module.forward = partial(self._forward, module.forward)

    def use(self, chunks: Sequence[Chunk]) -> None:
        reaches = ([max(chunk.rope_length, at + 1) for at in range(chunk.start, chunk.stop)] for chunk in chunks)
        self._lengths = torch.tensor([list(map(self._rope.length_for, row)) for row in reaches])

    def _forward(self, plain: Callable[..., Any], x: Tensor, position_ids: Tensor, *more: Any, **named: Any) -> Any:
        """The result is a cosine and a sine of [rows, tokens, width], or one complex tensor."""
        lengths = self._lengths.to(position_ids.device)
        result = plain(x, torch.zeros_like(position_ids), *more, **named)  # It also forgets the last length.
        for length in lengths.unique().tolist():  # In rising order, since it follows only growth.
            own = lengths == length
            positions = torch.nn.functional.pad(position_ids[..., own], (0, 1), value=length - 1)
            found = plain(x, positions.unsqueeze(-2), *more, **named)
            for whole, part in zip(result, found, strict=True) if isinstance(result, tuple) else [(result, found)]:
                whole[own] = part[0, :-1]
        return result
