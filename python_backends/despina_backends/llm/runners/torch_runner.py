"""The fallback runner: any causal model of transformers whose only state is a KV cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.pytorch_utils import Conv1D

from despina_backends.core.checkpoint import Checkpoint, DynamicRope, plain_name
from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.lora import LoraAdapter
from despina_backends.llm.models.shapes import KVShapes
from despina_backends.llm.runners.base import Logits
from despina_backends.llm.runners.chunk import Chunk, LoraRequest
from despina_backends.llm.runners.slots import SlotStore
from despina_backends.runtime.pretrained import load_pretrained_model
from despina_wire.errors import SetupError

_VISION_ENCODERS = ("visual", "vision_model", "connector")


class LoraHooks:
    """LoRA adapters as forward hooks on a model's linear layers. One adapter is active in a pass."""

    def __init__(self, model: Any, adapters: list[LoraAdapter]) -> None:
        self._in_use: str | None = None
        self._scale = torch.zeros((), device=model.device)
        """A tensor, so that one CUDA graph serves every scale."""
        modules = {plain_name(name): module for name, module in model.named_modules()}
        shapes = {name: shape for name, module in modules.items() if (shape := _linear_shape(module))}
        for adapter in adapters:
            adapter.require_fit(shapes)
            for name, pair in adapter.factors.items():
                factors = (torch.tensor(factor).to(model.device, model.dtype) for factor in pair)
                modules[name].register_forward_hook(partial(self._adapt, adapter.name, *factors))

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


class TorchRunner:
    """Chunks of one length and adapter share a pass. Pasts are padded on the left, as these models expect."""

    name = "torch"
    embedding_width = 0
    samples_on_device = False

    def __init__(
        self,
        model: Any,
        precision: str,
        lora_hooks: LoraHooks,
        slots_for: Callable[[KVShapes], SlotStore],
        rope: DynamicRope | None = None,
    ) -> None:
        self._model, self._lora_hooks = model, lora_hooks
        self.precision = precision
        with torch.no_grad():
            probe = model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=True)
        self.vocab_size: int = probe.logits.shape[-1]
        slots = slots_for(_cache_shapes(probe, model.name_or_path))
        self.stores: list[PageStore] = [slots]
        self.num_slots, self.context_length = slots.num_slots, slots.context_length
        self._tensors = [torch.as_tensor(tensor) for tensor in slots.tensors]
        self._rope = RopeHooks(model, rope) if rope else None

    def run(self, chunks: Sequence[Chunk]) -> list[Logits]:
        by_slot: dict[int, Logits] = {}
        for _, group in groupby(sorted(chunks, key=_pass_key), key=_pass_key):
            by_slot |= self._run_pass(list(group))
        return [by_slot[chunk.slot] for chunk in chunks]

    @torch.no_grad()
    def _run_pass(self, chunks: list[Chunk]) -> dict[int, Logits]:
        self._lora_hooks.use(chunks[0].adapter)
        if self._rope:
            self._rope.use(chunks)
        total = max(chunk.stop for chunk in chunks)
        pairs = zip(self._tensors[::2], self._tensors[1::2], strict=True)
        inputs = {
            "input_ids": torch.tensor([chunk.token_ids for chunk in chunks]),
            "position_ids": torch.stack([torch.arange(chunk.start, chunk.stop) for chunk in chunks]),
            "attention_mask": torch.stack([torch.arange(total) >= total - chunk.stop for chunk in chunks]).long(),
        }
        output = self._model(
            **{name: tensor.to(self._model.device) for name, tensor in inputs.items()},
            cache=Cache(layers=[_SlotLayer(keys, values, chunks) for keys, values in pairs]),
            use_cache=True,
            logits_to_keep=max(1, *(chunk.num_logits for chunk in chunks)),
        )
        logits = output.logits.float().cpu().numpy()
        return {chunk.slot: rows[len(rows) - chunk.num_logits :] for chunk, rows in zip(chunks, logits, strict=True)}


class _SlotLayer(DynamicLayer):
    """One layer's KV cache, as transformers sees them during one pass."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, chunks: list[Chunk]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._slot_keys, self._slot_values, self._chunks = keys, values, chunks
        self._length = max(chunk.start for chunk in chunks)
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._length += key_states.shape[2]
        return self._append(self._slot_keys, key_states), self._append(self._slot_values, value_states)

    def _append(self, slots: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Store `new`, [rows, heads, tokens, head_size], and return it behind each row's past."""
        for chunk, row in zip(self._chunks, new, strict=True):
            slots[chunk.slot, :, chunk.start : chunk.stop] = row
        if len(new) == 1:
            return slots[self._chunks[0].slot, None, :, : self._length]
        padded = new.new_zeros((*new.shape[:2], self._length, new.shape[3]))
        for chunk, row in zip(self._chunks, padded, strict=True):
            row[:, -chunk.stop :] = slots[chunk.slot, :, : chunk.stop]
        return padded


def _pass_key(chunk: Chunk) -> tuple[LoraRequest | tuple[()], int]:
    return chunk.adapter or (), len(chunk.token_ids)


def load_torch_runner(
    checkpoint: Checkpoint, slots_for: Callable[[KVShapes], SlotStore], threads: int, adapters: list[LoraAdapter]
) -> TorchRunner:
    """For the CPU."""
    torch.set_num_threads(threads)
    model = load_model(checkpoint, torch.float32, "cpu")
    return TorchRunner(model, "fp32", LoraHooks(model, adapters), slots_for, checkpoint.dynamic_rope())


def load_model(checkpoint: Checkpoint, dtype: torch.dtype, device: str, attention: str | None = None) -> Any:
    """Of a vision-language model, only the decoder is kept."""
    loader: Any = AutoModelForImageTextToText if checkpoint.has_vision_encoder() else AutoModelForCausalLM
    settings = {"dtype": dtype, "device_map": None if device == "cpu" else device, "attn_implementation": attention}
    model = load_pretrained_model(loader, checkpoint, **settings)
    for name in _VISION_ENCODERS if checkpoint.has_vision_encoder() else ():
        if hasattr(model.model, name):
            setattr(model.model, name, None)
    return model


def _cache_shapes(probe: Any, folder: str) -> KVShapes:
    cache = getattr(probe, "past_key_values", None)
    layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
    if not layers or any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        raise SetupError(f"Cannot serve {folder}: its state is not a plain attention cache.")
    return [(tensor.shape[1], tensor.shape[3]) for layer in layers for tensor in (layer.keys, layer.values)]
