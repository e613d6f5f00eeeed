"""What a model of transformers keeps between passes, whatever its kind of cache, as a few short passes show it."""

import copy
import math
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.generation.utils import ALL_CACHE_NAMES

from despina_backends.llm.runners.base import Logits
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.runners.torch_model import TorchModel

Path = tuple[Hashable, ...]
"""The attributes, keys and indices that lead to a tensor in a state."""
State = dict[str, Any]
"""The model's cache under its argument's name, and under `_IN_MODULES` what its modules keep in themselves."""

_IN_MODULES = "modules"
_LENGTHS = (7, 23)


def map_tensors(value: Any, change: Callable[[Path, Tensor], Any], path: Path = ()) -> Any:
    """A copy of any nest of containers and objects, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(each, change, (*path, index)) for index, each in enumerate(value))
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: map_tensors(each, change, (*path, key)) for key, each in value.items()})
        return twin
    if hasattr(value, "__dict__") and not (callable(value) or isinstance(value, PreTrainedConfig)):
        twin = copy.copy(value)
        vars(twin).update(map_tensors(vars(value), change, path))
        return twin
    return value


def tensors_of(state: State) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    map_tensors(state, found.__setitem__)
    return found


class StateLayout:
    def __init__(self, model: TorchModel, context_length: int) -> None:
        """Raises `NotImplementedError` for a model that keeps nothing."""
        self._model = model
        self._modules = modules = list(model.module.modules())
        model.run([Chunk(0, 0, [0], 1)], use_cache=False)
        before = [dict(vars(module)) for module in modules]
        output = model.run([Chunk(0, 0, [0, 0], 1)], use_cache=True)[1]
        self._name = next((name for name in ALL_CACHE_NAMES if output.get(name) is not None), None)
        """`None` if the model fills a cache that it is given, and returns none."""
        self._attributes = [
            (name, index)
            for index, module in enumerate(modules)
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value is not before[index].get(name)
        ]
        self.axes: dict[Path, int] = {}
        """Of each tensor that has an entry for every token."""
        self.shapes: list[tuple[int, int]] = []
        """Those tensors' sizes before that axis, and after it."""
        self.page_bytes = 1
        """The most that the other tensors take."""
        short, long = (self.run([Chunk(0, 0, [0] * length, 1)], None)[1] for length in _LENGTHS)
        if not tensors_of(short):
            raise NotImplementedError
        skeletons = {pickle.dumps(map_tensors(state, lambda *_: None)) for state in (short, long)}
        self.stacks = len(skeletons) == 1
        """Whether sequences of any lengths have states that differ only in their tensors, and can be stacked."""
        self._measure(short, long, context_length)

    def run(self, chunks: Sequence[Chunk], state: State | None, **inputs: Any) -> tuple[list[Logits], State]:
        """The state may be changed. With none, the sequence starts."""
        model, name = self._model, self._name or "cache"
        state = state or {name: None if self._name else DynamicCache(config=model.module.config), _IN_MODULES: {}}
        for attribute, index in self._attributes:
            setattr(self._modules[index], attribute, state[_IN_MODULES].get(attribute, {}).get(index))
        logits, output = model.run(chunks, use_cache=True, **{name: state[name]}, **inputs)
        in_modules: dict[str, dict[int, Tensor]] = {}
        for attribute, index in self._attributes:
            in_modules.setdefault(attribute, {})[index] = getattr(self._modules[index], attribute)
        return logits, {name: output.get(name, state[name]), _IN_MODULES: in_modules}

    def _measure(self, short_state: State, long_state: State, context_length: int) -> None:
        short, long = tensors_of(short_state), tensors_of(long_state)
        windows: dict[Path, int] = {
            ("cache", "layers", index, name): window
            for index, layer in enumerate(getattr(short_state.get("cache"), "layers", ()))
            if (window := getattr(layer, "sliding_window", 0))
            for name in ("keys", "values")
        }
        for path, tensor in long.items():
            sizes = list(zip(short.get(path, tensor).shape, tensor.shape, strict=False))
            if path in windows and tensor.numel():
                self.page_bytes += tensor.nbytes // tensor.shape[-2] * min(windows[path], context_length)
            elif _LENGTHS in sizes and tensor.numel() and tensor.dtype == self._model.dtype:
                axis = self.axes[path] = sizes.index(_LENGTHS)
                self.shapes.append((math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis + 1 :])))
                self.stacks &= path[-1] in ("keys", "values")  # Sparse attention's indexer would pick padding.
            elif path in short and tensor.numel() <= short[path].numel():
                self.page_bytes += short[path].nbytes
            else:  # It grows in steps of several tokens, so its rate may be up to twice what was seen.
                self.page_bytes += tensor.nbytes * math.ceil(2 * context_length / _LENGTHS[1])
                self.stacks = False

    def reads_in_chunks(self) -> bool:
        """Whether a pass over several tokens reads each kind of tensor that a pass over one reads.

        Mamba's starts its scan from zeros. Rounding could hide that in a comparison of logits, but not a NaN.
        """

        state = self.run([Chunk(0, 0, [0] * _LENGTHS[0], 1)], None)[1]

        def kind_of(path: Path) -> Path:
            return tuple(part for part in path if isinstance(part, str))

        def reads(kind: Path, count: int) -> bool:
            spoiled = map_tensors(state, lambda path, each: each * torch.nan if kind_of(path) == kind else each.clone())
            chunks = [Chunk(0, _LENGTHS[0], [0] * count, 1)]
            try:
                return bool(np.isnan(self.run(chunks, spoiled, position_ids=self._model.positions(chunks))[0]).any())
            except (RuntimeError, ValueError, AssertionError):  # Some refuse several tokens.
                return False

        tensors = tensors_of(state).items()
        kinds = {kind_of(path) for path, tensor in tensors if tensor.is_floating_point() and path not in self.axes}
        return all(reads(kind, 3) or not reads(kind, 1) for kind in kinds)
