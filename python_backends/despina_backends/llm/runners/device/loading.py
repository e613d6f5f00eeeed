"""Choose the best runner that works on a device, and share its free memory between the KV and prefix caches."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.machine import free_memory
from despina_backends.llm.kind import EngineOptions
from despina_backends.llm.kv_cache import KVBudget
from despina_backends.llm.lora import read_adapters
from despina_backends.llm.memory import LEAST_PREFIX_BYTES
from despina_backends.llm.models.families import image_layer_types
from despina_backends.llm.models.graph import decoder_spec, device_context, tries_export
from despina_backends.llm.models.shapes import MAX_PREFILL_WIDTH, KVShapes, capacity_for
from despina_backends.llm.models.tables import DecoderTables
from despina_backends.llm.runners.base import Runner
from despina_backends.llm.runners.device.cuda_graphs import CudaRecorder
from despina_backends.llm.runners.device.runner import DeviceRunner, DeviceSlotStore, PaddedBatch
from despina_backends.llm.runners.device.static import NotStaticError, StaticNetwork
from despina_backends.llm.runners.dtypes import PRECISIONS
from despina_backends.llm.runners.slots import bytes_per_token
from despina_backends.llm.runners.torch_hooks import LoraHooks
from despina_backends.llm.runners.torch_runner import choose_runner
from despina_backends.llm.runners.torch_weights import load_decoder, packing_note
from despina_backends.runtime.accelerated import AcceleratedGraph, release_memory
from despina_backends.runtime.graph import open_export
from despina_backends.runtime.placement import Placement
from despina_wire.errors import SetupError

WORK_BYTES = 1 << 30
"""For a step's own values, and for graphs."""
_FEW_SLOTS = 4


class ExportedNetwork:
    """A decoder's export as a `Network`, on TensorRT or ONNX Runtime."""

    reads_images_whole = False

    def __init__(self, graph: AcceleratedGraph) -> None:
        self._graph = graph
        self._tables = DecoderTables(graph.folder)
        self.name, self.precision = graph.executor.name, graph.export.precision
        self.dtype = PRECISIONS[self.precision]
        self.vocab_size, self.embedding_width = self._tables.shape.vocab_size, self._tables.embedding_width
        self.shapes = self._tables.shape.kv_shapes

    def forward(self, batch: PaddedBatch, kv_cache: DeviceSlotStore) -> Tensor:
        embeddings = self._tables.embed(batch.token_ids.ravel().tolist())
        for first, rows in batch.embeddings:
            embeddings[first : first + len(rows)] = rows
        inputs = {
            "embeddings": torch.from_numpy(embeddings),
            "positions": torch.from_numpy(batch.axes).flatten(0, 1),
            "position_ids": torch.from_numpy(batch.positions),
            "starts": torch.from_numpy(batch.starts),
            "key_positions": torch.arange(batch.length, device=self._graph.executor.device),
            "wanted": torch.tensor(batch.wanted or [0]),
        }
        for index, tensor in enumerate(kv_cache.tensors):
            inputs[f"past.{index}"] = tensor[batch.slots.start : batch.slots.stop]
        return self._graph.run_tensors(inputs)["logits"][: len(batch.wanted)]


@dataclass(frozen=True)
class Budget:
    num_slots: int
    prefix_cache_mb: int


def plan_budget(options: EngineOptions, free_bytes: int, slot_bytes: int) -> Budget:
    """A few slots are taken even from what is reserved for others: they may never load, and this model has."""
    usable = free_bytes - WORK_BYTES
    share = (usable - (options.gpu_reserve_mb << 20)) // options.gpu_sharers
    prefix_mb = (
        max(LEAST_PREFIX_BYTES, share // 4) >> 20 if options.prefix_cache_mb is None else options.prefix_cache_mb
    )
    if slot_bytes > min(usable, options.kv_cache_mb << 20 if options.kv_cache_mb else usable):
        limit = f"{max(0, usable) >> 20} MiB is free" if slot_bytes > usable else "--kv-cache-mb is less"
        raise SetupError(f"One sequence takes {slot_bytes >> 20} MiB of the GPU, and {limit}; lower --context-length.")
    room = max(share - (prefix_mb << 20), min(_FEW_SLOTS * slot_bytes, usable // 2))
    if options.kv_cache_mb:
        room = min(usable, options.kv_cache_mb << 20)
    return Budget(max(1, min(options.max_sequences, room // slot_bytes)), prefix_mb)


class DeviceLoader:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, placement: Placement) -> None:
        self._checkpoint = checkpoint
        self._placement = placement
        self._context_length = device_context(checkpoint, options.context_length)
        self.options = replace(options, step_tokens=options.step_tokens or MAX_PREFILL_WIDTH)
        """With a device's defaults."""
        self.budget = KVBudget(0)
        """Once it has loaded."""

    def load(self) -> Runner:
        checkpoint, placement = self._checkpoint, self._placement
        torch.set_num_threads(placement.threads)
        is_exported = tries_export(checkpoint, placement, has_lora=bool(self.options.lora))
        try:
            if is_exported and (graph := open_export(decoder_spec(checkpoint, self._context_length), placement)):
                network = ExportedNetwork(graph)
                return DeviceRunner(network, self._kv_cache(network.dtype, network.shapes))
            return self._in_torch()
        except torch.OutOfMemoryError:
            raise SetupError(f"{checkpoint.folder} does not fit in what is free of {placement.device}.") from None

    def _in_torch(self) -> Runner:
        placement, adapters = self._placement, read_adapters(self.options.lora)
        dtype, keeps_codes = PRECISIONS[placement.torch_precision], placement.precision != "fp32"
        model = load_decoder(self._checkpoint, dtype, placement.device, "eager", keeps_codes=keeps_codes)
        if note := packing_note(model):
            placement.pass_over(note)
        lora_hooks, rope = LoraHooks(model, adapters), self._checkpoint.dynamic_rope()
        try:
            if rope and self._context_length > rope.original_length:
                raise NotStaticError(f"its rotary frequencies change beyond {rope.original_length} tokens")
            recorder = CudaRecorder(model.device) if placement.gpu else None
            network = StaticNetwork(
                model, recorder, lora_hooks.use, image_layer_types(self._checkpoint.read("config.json"))
            )
        except NotStaticError as error:
            placement.pass_over(f"it takes transformers' own cache, and no CUDA graphs, since {error}")
            slots_for = partial(self._kv_cache, model.dtype)
            runner, shortfall = choose_runner(model, lora_hooks, rope, self._context_length, slots_for)
            if shortfall:
                placement.pass_over(shortfall)
            return runner
        if network.why_no_graphs:
            placement.pass_over(f"it has no CUDA graphs, since {network.why_no_graphs}")
        return DeviceRunner(network, self._kv_cache(network.dtype, network.shapes))

    def _kv_cache(self, dtype: torch.dtype, shapes: KVShapes, state_bytes: int = 0) -> DeviceSlotStore:
        device = self._placement.device
        release_memory()
        free_bytes = torch.cuda.mem_get_info(device)[0] if self._placement.gpu else free_memory() // 2 + WORK_BYTES
        slot_bytes = capacity_for(self._context_length) * bytes_per_token(shapes, dtype.itemsize) + state_bytes
        budget = plan_budget(self.options, free_bytes, slot_bytes)
        self.budget = KVBudget(budget.num_slots * slot_bytes, idle=budget.prefix_cache_mb << 20)
        kv_cache = DeviceSlotStore(shapes, budget.num_slots, self._context_length, dtype, device)
        if self._placement.gpu:
            # torch keeps what is freed for this process, so a model that loads later does not count it as free.
            with suppress(torch.OutOfMemoryError):
                torch.empty(budget.prefix_cache_mb << 20, dtype=torch.uint8, device=device)
        return kv_cache
