"""A model of transformers as the torch runners call it: on chunks, each with its adapter, positions and images."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from despina_backends.core.checkpoint import DynamicRope
from despina_backends.llm.block_pool import PageStore
from despina_backends.llm.models.families import image_layer_types
from despina_backends.llm.runners.base import Logits, MultimodalChunk, positions_of
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.device_pages import DevicePages
from despina_backends.llm.runners.dtypes import PRECISIONS
from despina_backends.llm.runners.image_hooks import ImageHooks
from despina_backends.llm.runners.slots import SlotStore
from despina_backends.llm.runners.torch_hooks import LoraHooks, RopeHooks
from despina_wire.errors import SetupError


class TorchModel:
    def __init__(self, module: Any, lora_hooks: LoraHooks, rope: DynamicRope | None) -> None:
        self.module, self.config = module, module.config.get_text_config()
        self.device, self.dtype = module.device, module.dtype
        self.precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        self.images = ImageHooks(module)
        self._lora_hooks = lora_hooks
        names = {"token_type_ids", "mm_token_type_ids"} & set(inspect.signature(module.forward).parameters)
        self._image_marks = names if image_layer_types(module.config.to_dict()) else set()
        """The arguments that tell the model which tokens see each other both ways."""
        self._rope = RopeHooks(module, rope) if rope else None
        try:
            self.vocab_size: int = self.run([Chunk(0, 0, [0, 0], 1)], use_cache=False)[0][0].shape[1]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # As when it must have a picture.
            remedy = "choose another model" if self.precision == "fp32" else "try --precision fp32"
            cause = f"fails on plain text in {self.precision} ({' '.join(str(error).split())[:200]})"
            raise SetupError(f"This '{module.config.model_type}' model {cause}; {remedy}.") from None

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk], **inputs: Any) -> tuple[list[Logits], Any]:
        """One pass over chunks of one length and adapter. Returns each one's logits, and all of the model's output."""
        self._lora_hooks.use(chunks[0].adapter)
        if self._rope:
            self._rope.use(chunks)
        token_ids = torch.tensor([chunk.token_ids for chunk in chunks], device=self.device)
        embeddings = [
            (row * token_ids.shape[1] + first, rows)
            for row, chunk in enumerate(chunks)
            if isinstance(chunk, MultimodalChunk)
            for first, rows in chunk.embeddings
        ]
        if embeddings and self._image_marks:
            marks = torch.zeros_like(token_ids)
            for first, rows in embeddings:
                marks.view(-1)[first : first + len(rows)] = 1
            past = max(chunk.start for chunk in chunks)
            inputs |= dict.fromkeys(self._image_marks, torch.nn.functional.pad(marks, (past, 0)))
        with self.images.placed(embeddings):
            num_logits = max(1, *(chunk.num_logits for chunk in chunks))
            output = self.module(input_ids=token_ids, logits_to_keep=num_logits, return_dict=True, **inputs)
        logits = output.logits[:, -num_logits:].float().cpu().numpy()
        return [rows[num_logits - chunk.num_logits :] for chunk, rows in zip(chunks, logits, strict=True)], output

    def positions(self, chunks: Sequence[Chunk]) -> Tensor:
        """[rows, tokens], or [3, rows, tokens] for M-RoPE."""
        if self.images.has_mrope:
            return torch.from_numpy(np.stack([positions_of(chunk).T for chunk in chunks], 1)).to(self.device)
        return torch.stack([torch.arange(chunk.start, chunk.stop) for chunk in chunks]).to(self.device)

    def padding_mask(self, chunks: Sequence[Chunk]) -> Tensor:
        """For sequences that are padded on the left to the longest."""
        total = max(chunk.stop for chunk in chunks)
        return torch.stack([torch.arange(total) >= total - chunk.stop for chunk in chunks]).long().to(self.device)


class TorchRunner:
    """What the runners of such a model have in common."""

    name = "torch"
    samples_on_device = False

    def __init__(self, model: TorchModel, memory: SlotStore | DevicePages) -> None:
        self._model = model
        self.hidden_width = 0
        self.precision, self.vocab_size, self.embedding_width = model.precision, model.vocab_size, model.images.width
        self.num_slots, self.context_length = memory.num_slots, memory.context_length
        if isinstance(memory, DevicePages):
            self.stores: list[PageStore] = [*memory.stores]
            self._tensors = [part for layer in memory.layers for part in (layer.keys, layer.values)]
        else:
            self.stores = [memory] if memory.tensors else []
            self._tensors = [torch.as_tensor(tensor).view(model.dtype) for tensor in memory.tensors]
