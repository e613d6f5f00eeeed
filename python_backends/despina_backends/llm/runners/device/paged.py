"""A model of transformers over the paged KV cache. A step's tokens are packed, and short steps are CUDA graphs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina_backends.llm.block_pool import PageStore, blocks_for
from despina_backends.llm.models.check import check_sequences, checked_positions, thinned_logits
from despina_backends.llm.runners.base import Logits
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.runners.device.attention import IMPLEMENTATION, AttentionCall, attending
from despina_backends.llm.runners.device.cuda_graphs import (
    MAX_REPLAYED_ROWS,
    CapturedGraphs,
    HostReads,
    Inputs,
    recorder_for,
)
from despina_backends.llm.runners.device.packing import Column, PackedBatch
from despina_backends.llm.runners.device.runner import DeviceRunner, deliver_hidden, rounded
from despina_backends.llm.runners.device.trial import check_runner
from despina_backends.llm.runners.device_pages import DevicePages, KVLayer, PageLayout
from despina_backends.llm.runners.dtypes import PRECISIONS, TOLERANCES
from despina_backends.llm.runners.image_hooks import HiddenStateHook, ImageHooks

_BUCKET_TOKENS = 32
"""A replayed step is padded to a power of two up to this, and to a multiple of it beyond."""
_MOST_IMAGE_TOKENS = 1120
"""An image that must be read whole may take a chunk this far beyond its step's budget."""
_COPIED_EXPERT_BYTES = 256 << 20
"""The most that one layer of a replayed step may copy. It must fit in a step's working memory."""

UseAdapter = Callable[[LoraRequest | None], None]


class NotPagedError(Exception):
    """The model is as it was, and needs a cache of its own kind."""


class PackedModel:
    """A model of transformers as it is called on one row of tokens, which may be of several sequences."""

    def __init__(self, model: Any, hidden_layer: int | None) -> None:
        self.module, self.images = model, ImageHooks(model)
        self.hidden = HiddenStateHook(model, hidden_layer)

    def logits(self, token_ids: Tensor, positions: Tensor, axes: Tensor | None, wanted: Tensor) -> Tensor:
        """`axes` is [tokens, 3], where M-RoPE's positions are not those of text."""

        def narrow(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, wanted)[None]

        position_ids = positions[None]
        if self.images.has_mrope:
            position_ids = position_ids.float().expand(3, 1, -1) if axes is None else axes.T[:, None]
        with self.module.get_output_embeddings().register_forward_pre_hook(narrow):
            logits: Tensor = self.module(input_ids=token_ids[None], position_ids=position_ids, use_cache=False).logits
        return logits[0]

    def whole(self, token_ids: list[int], wanted: list[int]) -> Logits:
        """Of one sequence, from its start."""
        ids, positions, rows = (
            torch.tensor(each, device=self.module.device) for each in (token_ids, range(len(token_ids)), wanted)
        )
        return self.logits(ids, positions, None, rows).float().cpu().numpy()

    def survey(self) -> tuple[list[KVLayer], list[str]]:
        """Its layers of attention, and the operators that keep it from being recorded."""
        layers = []

        def note(call: AttentionCall) -> Tensor:
            layers.append(KVLayer(len(call.keys), call.keys.shape[2], call.values.shape[2], call.window))
            return call.values.new_zeros(call.queries.shape[1], len(call.queries), call.values.shape[2])

        zeros = torch.zeros(2, dtype=torch.int64, device=self.module.device)
        with attending(note), HostReads() as reads:
            self.logits(zeros, zeros, None, zeros)
        return layers, reads.found


class PagedNetwork:
    runtime = "torch"

    def __init__(
        self,
        model: PackedModel,
        vocab_size: int,
        pages: DevicePages,
        graphs: CapturedGraphs,
        use_adapter: UseAdapter,
        image_layer_types: Sequence[str],
        most_replayed: int,
    ) -> None:
        self.precision = next(name for name, dtype in PRECISIONS.items() if dtype == model.module.dtype)
        self.vocab_size, self.embedding_width = vocab_size, model.images.width
        self.hidden_width = model.hidden.width
        self.stores: list[PageStore] = [*pages.stores]
        self.num_slots, self.context_length = pages.num_slots, pages.context_length
        self.graphs = graphs
        self._model, self._pages, self._use_adapter = model, pages, use_adapter
        self._image_layer_types, self._most_replayed = image_layer_types, most_replayed

    def forward(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Tensor, list[int]]]:
        by_adapter: dict[LoraRequest | None, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            by_adapter[chunk.adapter].append(chunk)
        for adapter, own in by_adapter.items():
            self._use_adapter(adapter)
            yield self._forward(own, adapter[0] if adapter else "")

    def _forward(self, chunks: list[Chunk], adapter: str) -> tuple[Tensor, list[int]]:
        num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
        if is_replayed := num_tokens <= self._most_replayed and self.graphs.is_on:
            num_tokens = min(rounded(num_tokens), num_tokens + -num_tokens % _BUCKET_TOKENS)
        batch = PackedBatch(chunks, self._pages.load_tables(chunks), num_tokens)
        inputs = {"step": torch.from_numpy(batch.rows)}
        inputs |= {"axes": torch.from_numpy(batch.axes())} if self._model.images.has_mrope else {}
        results, count = None, len(batch.logit_slots)
        if is_replayed and not batch.embeddings:
            results = self.graphs.run((num_tokens, adapter), lambda: partial(self._run, num_tokens), inputs, count)
        if results is None:
            with self._model.images.placed(batch.embeddings):
                placed = {name: tensor.to(self._model.module.device) for name, tensor in inputs.items()}
                results = self._run(max(1, count), placed)
        deliver_hidden(results[1:], batch.hidden_targets)
        return results[0][:count], batch.logit_slots

    def _run(self, num_logits: int, inputs: Inputs) -> list[Tensor]:
        step, layers = inputs["step"], iter(self._pages.layers)

        def attend(call: AttentionCall) -> Tensor:
            kind = "sliding_attention" if call.window else "full_attention"
            return call.over(next(layers), step, kind in self._image_layer_types)

        columns = step.T.contiguous()
        wanted = columns[Column.WANTED, :num_logits]
        with attending(attend), self._model.hidden.kept() as hidden:
            logits = self._model.logits(columns[Column.TOKEN_ID], columns[Column.POSITION], inputs.get("axes"), wanted)
        return [logits, *hidden]


@torch.no_grad()
def paged_runner(
    model: Any,
    context_length: int,
    num_slots: int,
    max_bytes: int | Callable[[PageLayout], int],
    use_adapter: UseAdapter = lambda _: None,
    image_layer_types: Sequence[str] = (),
    hidden_layer: int | None = None,
) -> DeviceRunner:
    """Give a model our attention, and check it against the eager attention that it must have been loaded with.

    In the types of layer that are given, an image's tokens see each other both ways.
    """
    config, packed = model.config.get_text_config(), PackedModel(model, hidden_layer)
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise NotPagedError(f"it has '{min(other)}' layers")
    with _or_as_it_was(model):
        vocab_size = packed.whole([0], [0]).shape[1]
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None  # It would read tokens on the host.
        model.set_attn_implementation(IMPLEMENTATION)
        layers, host_reads = packed.survey()
        model.set_attn_implementation("eager")
        if not layers:
            raise ValueError("its attention cannot be replaced")
        if [layer.window for layer in layers] != _stated_windows(config, len(layers)):
            raise ValueError("its attention is not told of its windows")
        expected = [
            thinned_logits(packed.whole(token_ids, checked_positions(index, context_length)))
            for index, token_ids in enumerate(check_sequences(vocab_size, context_length))
        ]
    layout, spare_blocks = PageLayout(layers, model.dtype), 2 + blocks_for(_MOST_IMAGE_TOKENS) * bool(image_layer_types)
    max_bytes = max_bytes(layout) if callable(max_bytes) else max_bytes
    pages = DevicePages(layout, max_bytes, num_slots, context_length, model.device, spare_blocks)
    why_no_graphs = f"the model reads a tensor's value in {host_reads[0]}" if host_reads else ""
    most_replayed = MAX_REPLAYED_ROWS if _groups_experts(model) else most_replayed_tokens(model)
    why_no_graphs = why_no_graphs or ("" if most_replayed else "its experts are too large to copy for each token")
    graphs = CapturedGraphs(recorder_for(model.device), model.device, why_no_graphs)
    runner = DeviceRunner(
        PagedNetwork(packed, vocab_size, pages, graphs, use_adapter, image_layer_types, most_replayed)
    )
    with _or_as_it_was(model):
        model.set_attn_implementation(IMPLEMENTATION)
        _fuse_norms(model)
        check_runner(runner, expected, max_bytes, TOLERANCES[runner.precision])
    return runner


def _groups_experts(model: Any) -> bool:
    """Whether a recorded step multiplies by its experts where they lie. torch has that kernel for few GPUs."""
    if model.device.type != "cuda":
        return True
    return bool(model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(model.device)[0] in (9, 10))


def most_replayed_tokens(model: Any) -> int:
    """Without that kernel, transformers records a copy of each token's experts. Longer steps run faster unrecorded."""
    config, most = model.config.get_text_config(), MAX_REPLAYED_ROWS
    for module in model.modules():
        if isinstance(stack := getattr(module, "down_proj", None), Tensor) and stack.ndim == 3:
            chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
            expert_bytes = sum(each.numel() for each in module.parameters()) * stack.itemsize // len(stack)
            most = min(most, _COPIED_EXPERT_BYTES // (chosen * expert_bytes))
    return rounded(most + 1) // 2  # Down to a power of two, so that padding stays within it.


@contextmanager
def _or_as_it_was(model: Any) -> Iterator[None]:
    """Each model fails in its own way when it is called as it does not expect, and so may the kernel's compiler."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        model.set_attn_implementation("eager")
        raise NotPagedError(" ".join(str(error).split())[:200] or type(error).__name__) from None


def _stated_windows(config: Any, num_layers: int) -> list[int]:
    """A window may be longer than the check, so the configuration must agree. -1 is an unknown kind of layer."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    windows = {"full_attention": 0, "sliding_attention": window}
    return [windows.get(kind, -1) for kind in kinds] if kinds else [window] * num_layers


def _fuse_norms(model: Any) -> None:
    """One kernel in place of eight, for each norm that proves to be a plain one."""
    for module in model.modules():
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and weight is not None and weight.ndim == 1 and epsilon:
            fused = partial(torch.nn.functional.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
            x = torch.linspace(-1, 2, len(weight), dtype=weight.dtype, device=weight.device)[None]
            found, expected = fused(x), module(x)
            if found.dtype == expected.dtype and torch.allclose(found, expected, rtol=4 * torch.finfo(x.dtype).eps):
                module.forward = fused
