"""The GPU's runner: it runs a network over a KV cache of fixed size, and samples on the device."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.runners.base import DeviceLogits, Floats, Logits
from despina_backends.llm.runners.chunk import Chunk, SamplingMetadata
from despina_backends.llm.runners.device.cuda_graphs import CapturedGraphs

_CANDIDATES = 1024
"""Where every row has a `top_k` far below this, only so many logits are sorted. The margin is for ties."""
_SAMPLED_LOGITS = 1 << 23
"""At once. Sorting takes some fifty bytes for each, which must fit beside the KV cache."""


def rounded(count: int) -> int:
    """Up to a power of two."""
    return 1 << (max(1, count) - 1).bit_length()


def deliver_hidden(hidden: list[Tensor], targets: Sequence[tuple[int, Floats]]) -> None:
    """Fill each target from the pass's hidden states, if it has any, beginning at the row that comes with it."""
    if hidden and targets:
        rows = hidden[0][: max(first + len(target) for first, target in targets)].float().cpu().numpy()
        for first, target in targets:
            target[:] = rows[first : first + len(target)]


class Network(Protocol):
    """A decoder with its KV cache: `PagedNetwork` in torch, or `ExportedNetwork` in TensorRT or ONNX Runtime."""

    runtime: str
    precision: str
    vocab_size: int
    embedding_width: int
    hidden_width: int
    num_slots: int
    context_length: int
    stores: list[PageStore]
    graphs: CapturedGraphs

    def forward(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Tensor, list[int]]]:
        """Append the chunks to their sequences. Each pass gives its logits, which the caller owns, and their slots."""


class DeviceRunner:
    samples_on_device = True

    def __init__(self, network: Network) -> None:
        self.precision, self.hidden_width = network.precision, network.hidden_width
        self.vocab_size, self.embedding_width = network.vocab_size, network.embedding_width
        self.num_slots, self.context_length = network.num_slots, network.context_length
        self.stores, self.graphs = network.stores, network.graphs
        self._network = network

    @property
    def name(self) -> str:
        return self._network.runtime + "+graphs" * self.graphs.is_on

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk]) -> list[list[DeviceLogits]]:
        parts, logit_slots = [], []
        for logits, slots in self._network.forward(chunks):
            parts.append(logits)
            logit_slots += slots
        rows: dict[int, list[DeviceLogits]] = {chunk.slot: [] for chunk in chunks}
        if logit_slots:
            logits = torch.cat(parts) if parts[1:] else parts[0]
            for index, slot in enumerate(logit_slots):
                rows[slot].append(DeviceLogits(partial(_fetch, logits, index)))
            _sample(logits, logit_slots, {chunk.slot: chunk.sampling for chunk in chunks if chunk.sampling}, rows)
        return [rows[chunk.slot] for chunk in chunks]


def _fetch(logits: Tensor, index: int) -> Logits:
    row: Logits = logits[index].float().cpu().numpy()
    return row


def _sample(
    logits: Tensor, logit_slots: list[int], settings: dict[int, SamplingMetadata], rows: dict[int, list[DeviceLogits]]
) -> None:
    indices = [index for index, slot in enumerate(logit_slots) if slot in settings]
    if not indices:
        return
    waiting = {slot: zip(rows[slot], each.uniforms, strict=True) for slot, each in settings.items()}
    pairs = [next(waiting[logit_slots[index]]) for index in indices]
    chosen = logits if len(indices) == len(logit_slots) else logits[indices]
    token_ids = sample_tokens(
        chosen, [settings[logit_slots[index]] for index in indices], [uniform for _, uniform in pairs]
    )
    for (row, uniform), token_id in zip(pairs, token_ids, strict=True):
        row.sampled = (uniform, token_id) if token_id >= 0 else None


def sample_tokens(logits: Tensor, settings: list[SamplingMetadata], uniforms: list[float]) -> list[int]:
    """For the same random number, each row gives the token that `Sampler` would. One that is not finite gives -1."""
    candidates = None
    top_ks = [each.top_k or _CANDIDATES for each in settings if each.temperature]
    if top_ks and 4 * max(top_ks) <= _CANDIDATES < logits.shape[1]:
        candidates = logits.topk(_CANDIDATES, sorted=False).indices.sort().values  # A draw follows the tokens' order.
        logits = logits.gather(1, candidates)
    size = max(1, _SAMPLED_LOGITS // logits.shape[1]) if top_ks else len(logits)
    bands = (slice(first, first + size) for first in range(0, len(logits), size))
    token_ids = torch.cat([_draw(logits[band], settings[band], uniforms[band]) for band in bands])
    if candidates is not None:
        token_ids = candidates.gather(1, token_ids.clamp(0, _CANDIDATES - 1)[:, None])[:, 0].where(token_ids >= 0, -1)
    found: list[int] = token_ids.tolist()
    return found


def _draw(logits: Tensor, settings: list[SamplingMetadata], uniforms: list[float]) -> Tensor:
    largest, token_ids = logits.max(1)
    if any(each.temperature for each in settings):
        columns = [(s.temperature, s.top_k, s.top_p, s.min_p, u) for s, u in zip(settings, uniforms, strict=True)]
        temperature, top_k, top_p, min_p, uniform = (
            torch.tensor(columns, dtype=torch.float64).to(logits.device).T[..., None]
        )
        scores = logits.float() - largest.float()[:, None]
        weights = (scores / temperature.where(temperature > 0, 1).float()).exp()
        if any(each.temperature and (each.top_k or each.top_p < 1) for each in settings):
            weights = weights * _is_among_best(scores, weights, top_k.long(), top_p)
        totals = (weights * (weights >= min_p.float())).cumsum(1, dtype=torch.float64)
        sampled = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0]
        token_ids = sampled.where(temperature[:, 0] > 0, token_ids)
    return token_ids.where(largest.isfinite(), -1)


def _is_among_best(scores: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    size = scores.shape[1]
    is_kept = ordered >= ordered.gather(1, top_k.where(top_k > 0, size).clamp(max=size) - 1)
    kept = (weights.gather(1, order) * is_kept).double()
    totals = kept.cumsum(1)
    is_kept &= (totals - kept < top_p * totals[:, -1:]) | (top_p >= 1)
    is_kept[:, 0] = True
    return torch.empty_like(is_kept).scatter_(1, order, is_kept)
