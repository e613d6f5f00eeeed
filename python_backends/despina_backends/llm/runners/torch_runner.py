"""The fallback for any causal model of transformers: the fastest runner that gives the logits of one whole pass.

Models differ in what they do with padding, with positions, and with several tokens after a cached state, and some are
wrong there. So each runner is tried on a few tokens when the model loads.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch

from despina_backends.core.checkpoint import Checkpoint, DynamicRope
from despina_backends.core.machine import usable_cores
from despina_backends.llm.block_pool import blocks_for
from despina_backends.llm.lora import read_adapters
from despina_backends.llm.models.shapes import KVShapes
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.precision import torch_precision
from despina_backends.llm.runners.base import Logits, Runner, on_host
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.dtypes import PRECISIONS, TOLERANCES
from despina_backends.llm.runners.slot_runner import PagesFor, SlotRunner
from despina_backends.llm.runners.slots import SlotsFor, SlotStore
from despina_backends.llm.runners.state_layout import StateLayout
from despina_backends.llm.runners.state_runner import StateRunner, Stepping, UncachedRunner
from despina_backends.llm.runners.torch_hooks import LoraHooks
from despina_backends.llm.runners.torch_model import TorchModel
from despina_backends.llm.runners.torch_weights import load_decoder, packing_note
from despina_wire.errors import SetupError

_CUTS = ((0, 9, 10, 14, 15), (0, 1, 2, 6, 7))
"""Two sequences' chunks. After the first they are equally long, so that a runner may batch them."""
_MOST_WIDENED_WEIGHTS = 1 << 29
"""A model of up to this many is tried as a copy in float32, where rounding cannot hide a small fault."""

Make = Callable[[TorchModel, SlotsFor], Runner]


class _ScratchSlots(SlotStore):
    """For a trial's sequences."""

    def __init__(self, model: TorchModel, shapes: KVShapes, _state_bytes: int) -> None:
        self._model, length = model, _CUTS[0][-1]
        super().__init__(shapes, len(_CUTS), length, length, model.dtype.itemsize)

    def _allocate(self, dimensions: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(dimensions, dtype=self._model.dtype, device=self._model.device)

    def _clone(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def _clear(self, slot: int) -> None:
        pass


def load_torch_runner(
    checkpoint: Checkpoint, options: EngineOptions, context_length: int, slots_for: SlotsFor
) -> tuple[Runner, LoraHooks, list[str]]:
    """For the CPU. Returns notes too, on how it runs."""
    precision, why = torch_precision(checkpoint, options.precision)
    torch.set_num_threads(options.threads or usable_cores())
    module = load_decoder(checkpoint, PRECISIONS[precision], "cpu", keeps_codes=options.precision != "fp32")
    lora_hooks = LoraHooks(module, read_adapters(options.lora))
    runner, shortfall = choose_runner(module, lora_hooks, checkpoint.dynamic_rope(), context_length, slots_for)
    notes = [f"a '{module.config.model_type}' model has no graph", f"{precision}, since {why}"]
    return runner, lora_hooks, [*notes, *filter(None, [shortfall, packing_note(module)])]


def choose_runner(
    module: Any,
    lora_hooks: LoraHooks,
    rope: DynamicRope | None,
    context_length: int,
    slots_for: SlotsFor,
    pages_for: PagesFor | None = None,
) -> tuple[Runner, str]:
    """The runner, and what it falls short in."""
    is_widened = module.dtype != torch.float32 and module.num_parameters() <= _MOST_WIDENED_WEIGHTS
    widened = TorchModel(copy.deepcopy(module).float(), lora_hooks, rope) if is_widened else None
    model = TorchModel(module, lora_hooks, rope)
    make, shortfall = _first_right(widened or model, context_length)
    del widened  # Before a GPU's free memory is shared out.
    return SlotRunner(model, slots_for, pages_for) if make is SlotRunner else make(model, slots_for), shortfall


def _first_right(model: TorchModel, context_length: int) -> tuple[Make, str]:
    token_ids = [(100 + 37 * index) % model.vocab_size for index in range(_CUTS[0][-1])]
    expected, half = _whole(model, token_ids), len(token_ids) // 2
    if not _is_close(model, _whole(model, token_ids[:half] + token_ids[: half + 1])[:half], expected[:half]):
        kind = model.module.config.model_type
        raise SetupError(f"This '{kind}' model is not causal: its tokens see later ones. Choose a causal one.")

    scratch = partial(_ScratchSlots, model)
    for make, shortfall in _candidates(model, context_length):
        with _trial():
            if all(_is_close(model, rows, expected[: len(rows)]) for rows in _chunked(make(model, scratch), token_ids)):
                return make, shortfall
    return partial(UncachedRunner, context_length), "it has no cache that works, so each step reads all of its tokens"


def _candidates(model: TorchModel, context_length: int) -> Iterator[tuple[Make, str]]:
    yield SlotRunner, ""
    with _trial():
        layout = StateLayout(model, context_length)
        by_tokens = (False, True) if layout.reads_in_chunks() else (True,)
        for by_token, takes_positions, batches in product(by_tokens, (True, False), (True, False)):
            if not batches or (layout.stacks and takes_positions):
                shortfall = "its state cannot be rolled back, so it takes no drafts"
                shortfall += "" if batches else ", and a pass has one sequence"
                shortfall += ", and after a prompt's first chunk it reads one token at a time" if by_token else ""
                yield partial(StateRunner, Stepping(by_token, takes_positions, batches), context_length), shortfall


@contextmanager
def _trial() -> Iterator[None]:
    """Each model fails in its own way when it is called as it does not expect."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return


def _whole(model: TorchModel, token_ids: list[int]) -> Logits:
    return model.run([Chunk(0, 0, token_ids, len(token_ids))], use_cache=False)[0][0]


def _chunked(runner: Runner, token_ids: list[int]) -> list[Logits]:
    """Each sequence's logits."""
    blocks, steps = blocks_for(len(token_ids)), []
    for spans in zip(*map(pairwise, _CUTS), strict=True):
        chunks = []
        for slot, (start, stop) in enumerate(spans):
            pages = [list(range(slot * blocks, (slot + 1) * blocks))] * len(runner.stores)
            chunks.append(Chunk(slot, start, token_ids[start:stop], stop - start, pages=pages))
        steps.append(runner.run(chunks))
    return [np.stack([on_host(row) for rows in own for row in rows]) for own in zip(*steps, strict=True)]


def _is_close(model: TorchModel, found: Logits, expected: Logits) -> bool:
    """Tokens that the model bans are left out, and so is what all of a row's logits share."""
    is_allowed = (expected > -1e4).all(0)
    found, expected = (rows[:, is_allowed] - rows[:, is_allowed].mean(1, keepdims=True) for rows in (found, expected))
    return bool(np.linalg.norm(found - expected) <= TOLERANCES[model.precision] * np.linalg.norm(expected))
