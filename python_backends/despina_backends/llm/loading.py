"""Choose a runner for a checkpoint, measure what its passes cost, and start an engine on it."""

import time
from bisect import bisect_right
from functools import partial

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.machine import usable_cores
from despina_backends.core.sharing import most_memory, spare_memory, want_memory
from despina_backends.llm.draft_model import DraftModel
from despina_backends.llm.engine import EngineSetup, LLMEngine
from despina_backends.llm.kind import STEP_TOKENS, EngineOptions
from despina_backends.llm.kv_cache import KVBudget, KVCache
from despina_backends.llm.lora import read_adapters
from despina_backends.llm.memory import host_budget, most_kv_bytes
from despina_backends.llm.models.config import TextModel, choose_context_length
from despina_backends.llm.models.graph import find_draft, find_graph, takes_device_path
from despina_backends.llm.models.shapes import KVShapes
from despina_backends.llm.models.tables import DecoderShape, DecoderTables
from despina_backends.llm.runners.base import Runner, run_alone
from despina_backends.llm.runners.graph_runner import GraphRunner, Layout, PaddedLayout, PagedLayout
from despina_backends.llm.runners.slots import FLOAT_BYTES, HostSlotStore, bytes_per_token
from despina_backends.llm.speculative import TIMED_ROWS, PassCost
from despina_backends.runtime.placement import place
from despina_wire.errors import SetupError

_TIMING_SECONDS = 0.5
_DEVICE_COST = PassCost(first_row=24, early_row=0.1, late_row=0.8)
"""Far fewer rows than a GPU's arithmetic allows, since a draft widens every row of its batch."""


def host_slots(shapes: KVShapes, model_context: int, options: EngineOptions) -> HostSlotStore:
    context_length = choose_context_length(options.context_length, model_context)
    try:
        return HostSlotStore(shapes, options.max_sequences, context_length)
    except OSError:
        size = options.max_sequences * context_length * bytes_per_token(shapes, FLOAT_BYTES) >> 30
        message = f"Cannot reserve {size} GiB of address space"
        raise SetupError(f"{message}; lower --max-sequences or --context-length.") from None


def paged_layout(shape: DecoderShape, precision: str, options: EngineOptions, max_bytes: int) -> PagedLayout:
    context_length = choose_context_length(options.context_length, shape.context_length)
    try:
        return PagedLayout(shape, precision, options.max_sequences, context_length, max_bytes)
    except OSError:  # Under `ulimit -v`, or where the system does not overcommit.
        raise SetupError(f"Cannot reserve {max_bytes >> 20} MiB of address space; set --memory-budget.") from None


def load_runner(checkpoint: Checkpoint, options: EngineOptions) -> Runner:
    """For the CPU."""
    threads, adapters = options.threads or usable_cores(), read_adapters(options.lora)
    if graph := find_graph(checkpoint, options.precision):
        tables = DecoderTables(graph.folder)
        shape = tables.shape
        if graph.kernels:
            layout: Layout = paged_layout(shape, graph.precision, options, most_memory())
        else:
            layout = PaddedLayout(host_slots(shape.kv_shapes, shape.context_length, options))
        return GraphRunner(graph, tables, layout, threads, adapters)
    from despina_backends.llm.runners.torch_runner import load_torch_runner

    slots_for = partial(host_slots, model_context=checkpoint.context_length(), options=options)
    return load_torch_runner(checkpoint, slots_for, threads, adapters)


def load_engine(options: EngineOptions) -> LLMEngine:
    checkpoint, placement = find_checkpoint(options.checkpoint), place(options)
    model, draft = TextModel.read(checkpoint), find_draft(checkpoint, options.draft_model, placement)
    if takes_device_path(placement):
        from despina_backends.llm.runners.device.loading import DeviceLoader

        loader = DeviceLoader(checkpoint, options, placement)
        runner, options, budget = loader.load(), loader.options, loader.budget
        _time_pass(runner, 1)  # It shows now that the model runs.
        setup = EngineSetup(_DEVICE_COST, lambda *_: budget, runner.context_length)
    else:
        runner = load_runner(checkpoint, options)
        setup = _host_setup(runner, draft, options)
    return LLMEngine(runner, model, options, setup, [placement.report("generate", runner.name, runner.precision)])


def _host_setup(runner: Runner, draft: Checkpoint | None, options: EngineOptions) -> EngineSetup:
    cost, draft_model, stores = _measure(runner), None, runner.stores
    if draft and options.draft_tokens:
        own = EngineOptions(checkpoint="", threads=options.threads, max_sequences=options.max_sequences)
        draft_runner = load_runner(draft, own)
        draft_model = DraftModel(draft_runner, _measure(draft_runner), runner, cost)
        stores = [*stores, *draft_model.stores]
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
    run_alone(runner, 0, [0] * num_rows, num_rows)
    elapsed = time.perf_counter() - started
    for store in runner.stores:
        store.vacate(0)
    return elapsed
