"""Choose the fastest runner that is right on a device, and give its KV cache one pool of memory."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.machine import free_memory
from despina_backends.llm.kv_cache import KVBudget
from despina_backends.llm.lora import read_adapters
from despina_backends.llm.memory import DEVICE_WORK_BYTES, device_prefix_bytes, slots_shortfall
from despina_backends.llm.models.check import CHECK_FILE
from despina_backends.llm.models.families import hidden_layer, image_layer_types
from despina_backends.llm.models.graph import decoder_spec, device_context, tries_export
from despina_backends.llm.models.shapes import KVShapes, capacity_for
from despina_backends.llm.models.tables import DecoderTables
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import Runner
from despina_backends.llm.runners.device.exported import ExportedNetwork
from despina_backends.llm.runners.device.paged import NotPagedError, paged_runner
from despina_backends.llm.runners.device.runner import DeviceRunner
from despina_backends.llm.runners.device.slots import DeviceSlotStore
from despina_backends.llm.runners.device.trial import WrongLogitsError, brief_timing, check_runner
from despina_backends.llm.runners.device_pages import DevicePages, PageLayout
from despina_backends.llm.runners.dtypes import PRECISIONS, TOLERANCES
from despina_backends.llm.runners.slots import bytes_per_token
from despina_backends.llm.runners.torch_hooks import LoraHooks
from despina_backends.llm.runners.torch_runner import choose_runner
from despina_backends.llm.runners.torch_weights import load_decoder, packing_note
from despina_backends.llm.weight_size import measure_weights
from despina_backends.runtime.accelerated import release_memory
from despina_backends.runtime.graph import open_export
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import GraphSpec
from despina_wire.errors import SetupError


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    budget: KVBudget
    folder: Path | None = None
    """Its export's, if it runs one."""
    adapter_host: LoraHooks | None = None


def pool_bytes(options: EngineOptions, free_bytes: int, sequence_bytes: int) -> int:
    """The size of the KV cache, idle prefixes included. `sequence_bytes` is for one that fills its context."""
    usable = free_bytes - DEVICE_WORK_BYTES
    allowed = min(usable, options.kv_cache_mb << 20) if options.kv_cache_mb else usable
    if sequence_bytes > allowed:
        limit = f"{max(0, usable) >> 20} MiB is free" if sequence_bytes > usable else "--kv-cache-mb is less"
        size = f"One sequence takes up to {sequence_bytes >> 20} MiB of the GPU"
        raise SetupError(f"{size}, and {limit}; lower --context-length.")
    return min(allowed, options.num_sequences * sequence_bytes + device_prefix_bytes(options))


def plan_slots(options: EngineOptions, pool: int, slot_bytes: int) -> tuple[int, KVBudget]:
    """How many slots a pool holds. Idle prefixes are copied out of their slots, into the rest of it."""
    most_idle = sys.maxsize if options.prefix_cache_mb is None else options.prefix_cache_mb << 20
    num_slots = options.num_sequences
    if num_slots * slot_bytes > pool:
        num_slots = max(1, (pool - min(pool // 4, most_idle)) // slot_bytes)
    return num_slots, KVBudget(num_slots * slot_bytes, idle=min(most_idle, pool - num_slots * slot_bytes))


class _Pool:
    """Makes one runner's KV cache, once its weights are loaded."""

    def __init__(self, options: EngineOptions, placement: Placement, context_length: int) -> None:
        self._options, self._placement, self._context_length = options, placement, context_length
        self.budget = KVBudget(0)

    def page_bytes(self, layout: PageLayout) -> int:
        options = self._options
        pool = self._bytes(layout.bytes_for(self._context_length, options.step_tokens or self._context_length))
        idle = sys.maxsize if options.prefix_cache_mb is None else options.prefix_cache_mb << 20
        self.budget = KVBudget(pool, idle, total=pool)
        return pool

    def pages(self, layout: PageLayout) -> DevicePages:
        sizes = self.page_bytes(layout), self._options.num_sequences, self._context_length
        return DevicePages(layout, *sizes, torch.device(self._placement.device))

    def slots(self, dtype: torch.dtype, shapes: KVShapes, state_bytes: int = 0) -> DeviceSlotStore:
        slot_bytes = capacity_for(self._context_length) * bytes_per_token(shapes, dtype.itemsize) + state_bytes
        num_slots, self.budget = plan_slots(self._options, self._bytes(slot_bytes), slot_bytes)
        store = DeviceSlotStore(shapes, num_slots, self._context_length, dtype, self._placement.device)
        if self._placement.gpu:
            # torch keeps what is freed for this process, so a model that loads later does not count it as free.
            with suppress(torch.OutOfMemoryError):
                torch.empty(self.budget.idle, dtype=torch.uint8, device=self._placement.device)
        return store

    def _bytes(self, sequence_bytes: int) -> int:
        _free_unused()
        placement = self._placement
        free_bytes = (
            torch.cuda.mem_get_info(placement.device)[0] if placement.gpu else free_memory() // 2 + DEVICE_WORK_BYTES
        )
        return pool_bytes(self._options, free_bytes, sequence_bytes)


def _free_unused() -> None:
    gc.collect()  # A model and its hooks refer to each other.
    release_memory()


def exported_runner(
    spec: GraphSpec, placement: Placement, options: EngineOptions, context_length: int
) -> Loaded | None:
    """A decoder's export on the best runtime. With `None`, the placement's notes say why there is none."""
    if not (graph := open_export(spec, placement)):
        return None
    tables, pool = DecoderTables(graph.folder), _Pool(options, placement, context_length)
    slots = pool.slots(PRECISIONS[graph.export.precision], tables.shape.kv_shapes)
    runner = DeviceRunner(ExportedNetwork(graph, tables, slots))
    try:
        with np.load(graph.folder / CHECK_FILE) as expected:
            # Even in fp32, both runtimes multiply in TF32, whose mantissa is that of fp16.
            check_runner(runner, list(expected.values()), pool.budget.running, TOLERANCES["fp16"])
    except (WrongLogitsError, FloatingPointError) as error:
        placement.pass_over(f"the {spec.name} failed on {graph.executor.name}: {error}")
        return None
    return Loaded(runner, pool.budget, graph.folder)


def fastest(loaders: Sequence[Callable[[], Loaded | None]], placement: Placement) -> Loaded | None:
    """Load and time each in turn. One is gone before the next loads, so a winner that was not the last loads again."""
    timings: list[tuple[float, int, str]] = []
    loaded = None
    for index, load in enumerate(loaders):
        loaded = None
        _free_unused()
        try:
            loaded = load()
        except (SetupError, torch.OutOfMemoryError) as error:
            if not timings and load is loaders[-1]:
                raise
            placement.pass_over(str(error).partition("\n")[0] or "a runner ran out of memory")
        if loaded:
            if not timings and load is loaders[-1]:
                return loaded
            timings.append((brief_timing(loaded.runner), index, loaded.runner.name))
    if not timings:
        return None
    (best, index, _), *slower = sorted(timings)
    if not loaded or index < len(loaders) - 1:
        loaded = None
        _free_unused()
        loaded = loaders[index]()
    placement.notes[:] = dict.fromkeys(placement.notes)  # A second load repeats its notes.
    placement.notes += [f"{name} took {seconds / best:.2f} times as long" for seconds, _, name in slower]
    return loaded


class DeviceLoader:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, placement: Placement) -> None:
        self._checkpoint = checkpoint
        self._placement = placement
        self._context_length = device_context(checkpoint, options.context_length)
        self.options = options.for_device()

    def load(self) -> Loaded:
        checkpoint, placement = self._checkpoint, self._placement
        torch.set_num_threads(placement.threads)
        try:
            if not self._tries_export():
                return self.in_torch()
            # A CPU's timings say nothing of a GPU's, and there the path is taken only to check it.
            if placement.gpu and placement.runner == "auto":
                return fastest([self.exported, self.in_torch], placement) or self.in_torch()
            if loaded := self.exported():
                return loaded
            _free_unused()
            return self.in_torch()
        except torch.OutOfMemoryError:
            raise SetupError(f"{checkpoint.folder} does not fit in what is free of {placement.device}.") from None

    def _tries_export(self) -> bool:
        checkpoint, placement = self._checkpoint, self._placement
        if not tries_export(checkpoint, placement, has_lora=bool(self.options.lora)):
            return False
        weight_bytes = measure_weights(checkpoint).bytes_in(placement.precision or "fp16", keeps_codes=False)
        room = torch.cuda.mem_get_info(placement.device)[0] - weight_bytes if placement.gpu else None
        if shortfall := slots_shortfall(checkpoint.text_config(), self.options, self._context_length, room):
            placement.pass_over(shortfall)
        return not shortfall

    def exported(self) -> Loaded | None:
        spec = decoder_spec(self._checkpoint, self._context_length)
        placement, wanted = self._placement, self.options.num_sequences
        loaded = exported_runner(spec, placement, self.options, self._context_length)
        if loaded and placement.gpu and placement.runner == "auto" and loaded.runner.num_slots < wanted:
            # Its runtime has taken more than its weights.
            placement.pass_over(f"{loaded.runner.name} has room for only {loaded.runner.num_slots} whole contexts")
            return None
        return loaded

    def in_torch(self) -> Loaded:
        checkpoint, placement, context_length = self._checkpoint, self._placement, self._context_length
        dtype, keeps_codes = PRECISIONS[placement.torch_precision], placement.precision != "fp32"
        adapters, config = read_adapters(self.options.lora), checkpoint.read("config.json")
        model = load_decoder(checkpoint, dtype, placement.device, "eager", keeps_codes=keeps_codes)
        if note := packing_note(model):
            placement.pass_over(note)
        lora_hooks, rope = LoraHooks(model, adapters), checkpoint.dynamic_rope()
        pool = _Pool(self.options, placement, context_length)
        try:
            if rope and context_length > rope.original_length:
                raise NotPagedError(f"its rotary frequencies change beyond {rope.original_length} tokens")
            parts = lora_hooks.use, image_layer_types(config), hidden_layer(config)
            paged = paged_runner(model, context_length, self.options.num_sequences, pool.page_bytes, *parts)
        except NotPagedError as error:
            placement.pass_over(f"it takes transformers' own cache, and no CUDA graphs, since {error}")
        else:
            if paged.graphs.why_none:
                placement.pass_over(f"it has no CUDA graphs, since {paged.graphs.why_none}")
            graphs = paged.graphs
            lora_hooks.on_remove = lambda name: graphs.forget(lambda key: key[-1] == name)
            return Loaded(paged, pool.budget, adapter_host=lora_hooks)
        _free_unused()
        runner, shortfall = choose_runner(
            model, lora_hooks, rope, context_length, partial(pool.slots, model.dtype), pool.pages
        )
        if shortfall:
            placement.pass_over(shortfall)
        return Loaded(runner, pool.budget, adapter_host=lora_hooks)
