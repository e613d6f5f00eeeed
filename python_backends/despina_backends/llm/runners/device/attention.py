"""Attention over pages as an operator of torch, and as an attention function of transformers.

The operator writes a step's keys and values into their pages, and returns [tokens, heads, value_size]. It takes:

    queries, new_keys, new_values   [heads, tokens, head_size]
    keys, values, table             a layer's `LayerPages`
    step                            a `PackedBatch`'s rows
    sinks                           [heads], or none
    cap, window                     0 is none
    sees_images                     whether an image's tokens see each other both ways

All that changes from one step to the next is in tensors, so a CUDA graph can hold it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.runners.device.packing import Column
from despina_backends.llm.runners.device_pages import LayerPages

IMPLEMENTATION = "despina_paged"
_OPERATOR = "despina::paged_attention"

torch.library.define(
    _OPERATOR,
    "(Tensor queries, Tensor new_keys, Tensor new_values, Tensor(a!) keys, Tensor(b!) values, Tensor table,"
    " Tensor step, Tensor? sinks, float scale, float cap, int window, bool sees_images) -> Tensor",
)


def _on_cuda(queries: Tensor, *arguments: Any) -> Tensor:
    from despina_backends.llm.runners.device.kernels import paged_attention  # Only torch for CUDA brings its language.

    with torch.cuda.device(queries.device):  # A kernel starts on its thread's current GPU.
        return paged_attention(queries, *arguments)


def plain_attention(
    queries: Tensor,
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    step: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
    window: int,
    sees_images: bool,
) -> Tensor:
    """The operator on a CPU, and what the kernel is held against."""
    positions, tables = step[:, Column.POSITION], step[:, Column.TABLE]
    frames = table[tables + positions // BLOCK_TOKENS]
    for pages, new in ((keys, new_keys), (values, new_values)):
        pages[frames, :, positions % BLOCK_TOKENS] = new.transpose(0, 1).to(pages.dtype)
    first_seen = (positions + 1 - window).clamp(min=0) if window else torch.zeros_like(positions)
    last_seen = step[:, Column.IMAGE_END] if sees_images else positions
    results, stop = [], 0
    for count in tables.unique_consecutive(return_counts=True)[1].tolist():
        own, stop = slice(stop, stop + count), stop + count
        at = torch.arange(int(first_seen[own].min()), int(last_seen[own].max()) + 1, device=step.device)
        frames = table[tables[own.start] + at // BLOCK_TOKENS]
        key, value = (pages[frames, :, at % BLOCK_TOKENS].transpose(0, 1).float() for pages in (keys, values))
        scores = (queries[:, own].float().reshape(len(key), -1, key.shape[2]) @ key.mT * scale).view(-1, count, len(at))
        scores = (scores / cap).tanh() * cap if cap else scores
        scores.masked_fill_((at < first_seen[own, None]) | (at > last_seen[own, None]), -torch.inf)
        if sinks is not None:  # A head's sink is one more score, whose value is zero.
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, count, 1)], 2)
        weights = scores.softmax(2)[..., : len(at)].reshape(len(key), -1, len(at))
        results.append((weights @ value).view(len(queries), count, -1).transpose(0, 1))
    return torch.cat(results).to(queries.dtype).contiguous()


torch.library.impl(_OPERATOR, "cuda", _on_cuda)
torch.library.impl(_OPERATOR, "cpu", plain_attention)


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """What a layer of transformers asks for."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    sinks: Tensor | None
    scale: float
    cap: float
    window: int

    def over(self, pages: LayerPages, step: Tensor, sees_images: bool) -> Tensor:
        new = (each.to(pages.keys.dtype) for each in (self.queries, self.keys, self.values))
        settings = self.sinks, self.scale, self.cap, self.window, sees_images
        attend = torch.ops.despina.paged_attention.default
        attended: Tensor = attend(*new, pages.keys, pages.values, pages.table, step, *settings)
        return attended


_current: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attend")


@contextmanager
def attending(attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """A model with our implementation calls this for each layer in turn. Its batch must have one row."""
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def _attention(
    _module: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **settings: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("its attention has a bias")
    scale, cap = float(settings.get("scaling") or query.shape[-1] ** -0.5), float(settings.get("softcap") or 0)
    window = settings.get("sliding_window") or 0
    return _current.get()(AttentionCall(query[0], key[0], value[0], settings.get("s_aux"), scale, cap, window))[
        None
    ], None


AttentionInterface.register(IMPLEMENTATION, _attention)
