"""LoRA adapters: read PEFT's files with no torch, and find the adapter that a request names."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
from numpy.typing import NDArray

from despina_backends.core.checkpoint import Checkpoint, plain_name
from despina_backends.core.machine import reachable
from despina_backends.llm.models.tables import widened
from despina_wire.errors import RequestError, SetupError
from despina_wire.packing import MODALITIES

_Weights = NDArray[np.float32]

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


@dataclass(frozen=True)
class LoraAdapter:
    name: str
    factors: dict[str, tuple[_Weights, _Weights]]
    """By each module's plain name, `down` [inputs, rank] and `up` [rank, outputs]. It gains `x @ down @ up`."""

    def require_fit(self, modules: dict[str, tuple[int, int]]) -> None:
        """`modules` has the inputs and outputs of each that can be adapted."""
        for module, (down, up) in self.factors.items():
            if modules.get(module) != (len(down), up.shape[1]):
                raise SetupError(f"The adapter '{self.name}' does not fit this model at {module}.")


class AdapterHost(Protocol):
    """What holds adapters' weights for a runner. It is changed only between two passes."""

    def add_adapter(self, adapter: LoraAdapter) -> None: ...

    def remove_adapter(self, name: str) -> None: ...


def adapter_paths(listing: str) -> dict[str, str]:
    """By name, from one NAME=PATH on each line."""
    return dict(line.split("=", 1) for line in listing.splitlines())


def read_adapters(listing: str) -> list[LoraAdapter]:
    return [read_adapter(name, path) for name, path in adapter_paths(listing).items()]


def find_adapter(paths: dict[str, str], wanted: Iterable[str]) -> str:
    """The one adapter that all of these names or paths mean. A path is compared, never opened."""
    known = {path: name for name, path in reversed(paths.items())} | {name: name for name in paths}
    names = {known.get(each, "") for each in wanted}
    if "" in names:
        raise RequestError(f"'lora' names no registered adapter. Registered: {', '.join(paths) or 'none'}.", "lora")
    if len(names) > 1:
        raise RequestError(f"'lora' names different adapters: {', '.join(sorted(names))}.", "lora")
    return names.pop()


def default_adapters(listing: str, names: Collection[str]) -> dict[str, str]:
    """By modality, from one MODALITY=NAME on each line. `names` are those of the model's adapters."""
    defaults: dict[str, str] = {}
    for modality, _, name in (line.partition("=") for line in listing.splitlines()):
        if modality not in MODALITIES or modality in defaults:
            raise SetupError(
                f"'default_mm_loras' takes each of {', '.join(MODALITIES)} at most once, not '{modality}'."
            )
        if name not in names:
            raise SetupError(f"The default adapter for {modality} is '{name}', and the model has none of that name.")
        defaults[modality] = name
    return defaults


def default_adapter(defaults: dict[str, str], modalities: Iterable[str]) -> str:
    """For a prompt that names none. A pass runs one adapter, and to pick either would drop the other in silence."""
    chosen = {modality: defaults[modality] for modality in modalities if modality in defaults}
    if len(set(chosen.values())) > 1:
        each = " and ".join(f"'{name}' for {modality}" for modality, name in chosen.items())
        raise RequestError(f"This prompt has different default adapters, {each}; choose one with 'lora'.", "lora")
    return next(iter(chosen.values()), "")


def read_adapter(name: str, path: str) -> LoraAdapter:
    folder = reachable(path)
    config = Checkpoint(folder).read("adapter_config.json") if folder.is_dir() else {}
    if config.get("peft_type") != "LORA":
        raise SetupError(f"The adapter '{name}' is no PEFT LoRA: {path} has no adapter_config.json for one.")
    if config.get("target_parameters"):  # PEFT sets it for a target among experts.
        raise SetupError(f"The adapter '{name}' changes experts or other bare parameters; train one on linear layers.")
    variant = next((key for key in _VARIANTS if config.get(key)), "")
    if variant or str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        raise SetupError(f"The adapter '{name}' is not a plain LoRA: it sets {variant or 'init_lora_weights'}.")
    halves: dict[str, dict[str, _Weights]] = {}
    for key, tensor in _tensors(name, folder / "adapter_model.safetensors").items():
        if not (match := _FACTOR.fullmatch(key)) or tensor.ndim != 2:
            raise SetupError(f"The adapter '{name}' is not a plain LoRA: it also holds {key}.")
        halves.setdefault(match[1], {})[match[2]] = tensor
    if not halves or any(len(pair) < 2 for pair in halves.values()):
        raise SetupError(f"The adapter '{name}' lacks some of its weights.")
    factors = {
        plain_name(module): (
            np.ascontiguousarray(pair["A"].T),
            np.ascontiguousarray(pair["B"].T) * _scaling(config, module, len(pair["A"])),
        )
        for module, pair in halves.items()
        if pair["B"].any()  # Training on text leaves those of a vision encoder so.
    }
    return LoraAdapter(name, factors)


def _scaling(config: dict[str, Any], module: str, rank: int) -> np.float32:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return np.float32(next(own, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _tensors(name: str, path: Path) -> dict[str, _Weights]:
    try:
        stored = safetensors.deserialize(path.read_bytes())
        return {key: widened(np.frombuffer(t["data"], _TYPES[t["dtype"]]).reshape(t["shape"])) for key, t in stored}
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise SetupError(f"Cannot read {path.name} of the adapter '{name}': {error}.") from None
