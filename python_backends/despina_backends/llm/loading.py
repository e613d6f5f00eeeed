"""Choose a runner for a checkpoint, measure what its passes cost, and start an engine on it."""

import dataclasses
import time
from bisect import bisect_right

import numpy as np
from msgspec.structs import replace

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.machine import usable_cores
from despina_backends.core.sharing import most_memory, spare_memory, want_memory
from despina_backends.llm.batching import EngineSetup
from despina_backends.llm.draft_model import DraftModel
from despina_backends.llm.engine import LLMEngine
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.lora import AdapterHost, read_adapters
from despina_backends.llm.memory import host_budget, most_kv_bytes
from despina_backends.llm.models.config import TextModel, choose_context_length
from despina_backends.llm.models.families import expert_share
from despina_backends.llm.models.graph import find_draft, find_graph, runs_on_graph, takes_device_path
from despina_backends.llm.models.shapes import KVShapes
from despina_backends.llm.models.tables import DecoderShape, DecoderTables
from despina_backends.llm.options import STEP_TOKENS, EngineOptions
from despina_backends.llm.precision import torch_precision
from despina_backends.llm.runners.base import Runner, run_alone
from despina_backends.llm.runners.graph_runner import GraphRunner, Layout, PaddedLayout, PagedLayout
from despina_backends.llm.runners.slots import HostSlotStore, bytes_per_token
from despina_backends.llm.speculative import TIMED_ROWS, PassCost
from despina_backends.runtime.cpu import CpuGraph
from despina_backends.runtime.placement import Placement, place
from despina_wire.errors import SetupError

_TIMING_SECONDS = 0.5
_DEVICE_COST = PassCost(first_row=24, early_row=0.1, late_row=0.8)
"""Far fewer rows than a GPU's arithmetic allows, since a draft can take its step to a larger graph."""


def host_slots(shapes: KVShapes, model_context: int, options: EngineOptions, precision: str = "fp32") -> HostSlotStore:
    context_length = choose_context_length(options.context_length, model_context)
    dtype = np.dtype(np.float32 if precision == "fp32" else np.int16)  # NumPy has no bf16, so torch views these.
    try:
        return HostSlotStore(shapes, options.num_sequences, context_length, dtype)
    except OSError:
        size = options.num_sequences * context_length * bytes_per_token(shapes, dtype.itemsize) >> 30
        message = f"Cannot reserve {size} GiB of address space"
        raise SetupError(f"{message}; lower --max-sequences or --context-length.") from None


def paged_layout(shape: DecoderShape, precision: str, options: EngineOptions, max_bytes: int) -> PagedLayout:
    context_length = choose_context_length(options.context_length, shape.context_length)
    try:
        return PagedLayout(shape, precision, options.num_sequences, context_length, max_bytes)
    except OSError:  # Under `ulimit -v`, or where the system does not overcommit.
        raise SetupError(f"Cannot reserve {max_bytes >> 20} MiB of address space; set --memory-budget.") from None


def graph_runner(graph: CpuGraph, options: EngineOptions) -> GraphRunner:
    tables = DecoderTables(graph.folder)
    shape = tables.shape
    if graph.kernels:
        layout: Layout = paged_layout(shape, graph.precision, options, most_memory())
    else:
        layout = PaddedLayout(host_slots(shape.kv_shapes, shape.context_length, options))
    return GraphRunner(graph, tables, layout, options.threads or usable_cores(), read_adapters(options.lora))


def load_runner(checkpoint: Checkpoint, options: EngineOptions) -> Runner:
    return _host_runner(checkpoint, options, None)[0]


def _host_runner(
    checkpoint: Checkpoint, options: EngineOptions, placement: Placement | None
) -> tuple[Runner, AdapterHost]:
    """For the CPU. The placement's notes learn why a model runs in torch, and how."""
    if graph := find_graph(checkpoint, options.precision):
        return (own := graph_runner(graph, options)), own
    from despina_backends.llm.runners.torch_runner import load_torch_runner

    precision, _ = torch_precision(checkpoint, options.precision)
    context = choose_context_length(options.context_length, checkpoint.context_length())
    runner, lora_hooks, notes = load_torch_runner(
        checkpoint, options, context, lambda shapes, _: host_slots(shapes, context, options, precision)
    )
    if placement:
        placement.notes += notes
    return runner, lora_hooks


def load_engine(options: EngineOptions, engine_type: type[LLMEngine] = LLMEngine) -> LLMEngine:
    checkpoint, placement = find_checkpoint(options.checkpoint), place(options)
    model, draft = TextModel.read(checkpoint), find_draft(checkpoint, options.draft_model, placement)
    # bf16 on a CPU checks the GPU's path, unless the model runs in torch anyway.
    is_cpu_bf16 = placement.precision == "bf16" and not placement.gpu and placement.runner != "torch"
    if takes_device_path(placement) and not (is_cpu_bf16 and not runs_on_graph(checkpoint.read("config.json"))):
        from despina_backends.llm.runners.device.loading import DeviceLoader

        loader = DeviceLoader(checkpoint, options, placement)
        loaded = loader.load()
        runner, options = loaded.runner, loader.options
        setup = dataclasses.replace(device_setup(runner, loaded.budget), adapter_host=loaded.adapter_host)
    else:
        runner, adapter_host = _host_runner(checkpoint, options, placement)
        options = replace(options, step_tokens=options.step_tokens or _host_step_tokens(checkpoint))
        setup = dataclasses.replace(host_setup(runner, draft, options), adapter_host=adapter_host)
    return engine_type(runner, model, options, setup, [placement.report("generate", runner.name, runner.precision)])


def _host_step_tokens(checkpoint: Checkpoint) -> int:
    """A prefill's step reads every expert, so it needs more tokens to give each enough rows."""
    return STEP_TOKENS * min(4, max(1, int(0.25 / expert_share(checkpoint.read("config.json")))))


def device_setup(runner: Runner, budget: KVBudget) -> EngineSetup:
    return EngineSetup(_DEVICE_COST, lambda *_: budget, runner.context_length)


def host_setup(runner: Runner, draft: Checkpoint | None, options: EngineOptions) -> EngineSetup:
    cost, draft_model, stores = _measure(runner), None, runner.stores
    if draft and options.draft_tokens:
        own = EngineOptions(checkpoint="", threads=options.threads, max_sequences=options.num_sequences)
        draft_runner = load_runner(draft, own)
        if any(store.is_recurrent for store in draft_runner.stores):
            raise SetupError("A draft model cannot have a recurrent state; choose one that has only attention.")
        if any(store.is_recurrent and not store.max_rewind for store in stores):
            raise SetupError("This model's state cannot take back a wrong draft; leave out --draft-model.")
        draft_model = DraftModel(draft_runner, _measure(draft_runner), runner, cost)
        stores = [*stores, *draft_model.stores]
    elif options.draft_tokens and isinstance(runner, GraphRunner) and (head := runner.draft_head()):
        draft_model = DraftModel(head, _measure(head), runner, cost)
    most_bytes = most_kv_bytes(options)

    def budget(used_bytes: int, needed_bytes: int) -> KVBudget:
        want_memory(max(0, min(needed_bytes, most_bytes) - used_bytes))
        return host_budget(options, most_bytes, used_bytes, spare_memory())

    cache = KVCache(stores, KVBudget(most_bytes), options.step_tokens or STEP_TOKENS)
    held = bisect_right(range(1, runner.context_length + 1), most_bytes, key=cache.bytes_for)
    if held < (wanted := options.context_length or 2):
        sizes = (
            f"{wanted} tokens take {cache.bytes_for(wanted) >> 20} MiB of KV cache, and it has {most_bytes >> 20} MiB"
        )
        limit = "--kv-cache-mb" if most_bytes == (options.kv_cache_mb or 0) << 20 else "the memory"
        raise SetupError(f"{sizes}; raise {limit}, or lower --context-length.")
    return EngineSetup(cost, budget, held, draft_model)


def _measure(runner: Runner) -> PassCost:
    """The sizes take turns, so that a busy moment hits all alike. This also shows now that the model runs."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 8 and sum(map(sum, rounds)) < _TIMING_SECONDS):
        rounds.append([_time_pass(runner, min(rows, runner.context_length)) for rows in TIMED_ROWS])
    return PassCost.fitted([min(times) for times in zip(*rounds, strict=True)])


def _time_pass(runner: Runner, num_rows: int) -> float:
    started = time.perf_counter()
    # Different tokens, since equal ones would all go to the same few experts.
    run_alone(runner, 0, [97 * row % runner.vocab_size for row in range(num_rows)], num_rows)
    elapsed = time.perf_counter() - started
    for store in runner.stores:
        store.vacate(0)
    return elapsed
