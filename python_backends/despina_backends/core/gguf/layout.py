"""How each tensor of the published checkpoint is made from a GGUF file's: the converter's steps, undone."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina_backends.core.gguf.architectures import ARCHITECTURES, Architecture
from despina_backends.core.gguf.config import Config
from despina_backends.core.gguf.manifest import Manifest, TensorInfo, UnusableError

Order = NDArray[np.int64]

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|\.scale)?$", re.DOTALL)
_CONVOLUTIONS = ("ssm_conv1d", "shortconv.conv")


@dataclass(frozen=True)
class Part:
    """Some rows of a tensor in the file, or of each expert in a stack. A vector's numbers are its rows."""

    info: TensorInfo
    is_stack: bool
    rows: range

    @property
    def inner_shape(self) -> tuple[int, ...]:
        return self.info.shape[self.is_stack :]


@dataclass(frozen=True, eq=False)
class Recipe:
    parts: list[Part]
    """Their rows are joined."""
    shape: tuple[int, ...]
    """Of the result, with outputs before inputs."""
    rows: Order | None = None
    """For each row of the result, the file's."""
    columns: Order | None = None
    restore: Callable[[NDArray[np.float32]], NDArray[Any]] | None = None
    expert: int | None = None
    is_transposed: bool = False
    """The published checkpoint has its inputs first."""


def recipes(manifest: Manifest, config: Config) -> dict[str, Recipe]:
    """By the published names. A tensor with no place is refused, since the model would be wrong without it."""
    architecture = ARCHITECTURES[manifest.architecture]
    names, rank = architecture.names, {name: index for index, name in enumerate(architecture.names)}
    groups: dict[str, list[tuple[int, str, str, Part]]] = defaultdict(list)
    for name, info in manifest.tensors.items():
        if name in architecture.rope_tensors:
            continue
        layer, fused, ending = _NAME.findall(name)[0]
        for stem, part in _unfused(fused, ending, layer, info, manifest, config):
            key = stem + ending if stem + ending in names or ending == ".scale" else stem
            if key not in names:
                cause = f"its tensor {name} is not one of the '{manifest.architecture}' that is read"
                raise UnusableError(f"{cause}; give a newer conversion, or serve the original checkpoint")
            published = _placed(names[key], int(layer or 0), config) + (ending if key == stem else "")
            groups[published].append((rank[key], stem, ending, part))
    made = {}
    for name, members in groups.items():
        members.sort(key=lambda member: member[0])
        recipe = _recipe(*members[0][1:3], [part for *_, part in members], architecture, config)
        if "{expert}" in name:
            for expert in range(recipe.shape[0]):
                made[name.format(expert=expert)] = replace(recipe, shape=recipe.shape[1:], expert=expert)
        else:
            made[name] = recipe
    return made


def _placed(name: str, layer: int, config: Config) -> str:
    if name.startswith("/"):
        return name[1:]
    beyond = layer - config["num_hidden_layers"]
    return f"model.layers.{layer}.{name}" if beyond < 0 else f"mtp.layers.{beyond}.{name}"


def _unfused(
    stem: str, ending: str, layer: str, info: TensorInfo, manifest: Manifest, config: Config
) -> Iterator[tuple[str, Part]]:
    """Some conversions join the projections that share an input."""
    is_stack = stem.endswith("_exps") and ending != ".scale"
    size = info.shape[is_stack]
    sizes = {stem: size}
    if stem == "ffn_gate_up_exps":
        sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), size // 2)
    elif stem == "ssm_beta_alpha":
        sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), size // 2)
    elif stem == "attn_qkv_gate":
        gate = manifest.tensors[f"blk.{layer}.ssm_out.weight"].shape[1]
        sizes = {"attn_qkv": size - gate, "attn_gate": gate}
    elif stem == "attn_qkv" and _is_split(layer, manifest):
        head_size = manifest.tensors[f"blk.{layer}.attn_output.weight"].shape[1] // config["num_attention_heads"]
        keys = head_size * config["num_key_value_heads"]
        sizes = {"attn_q": size - 2 * keys, "attn_k": keys, "attn_v": keys}
    for own, (start, end) in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
        yield own, Part(info, is_stack, range(start, end))


def _is_split(layer: str, manifest: Manifest) -> bool:
    """Whether the published checkpoint has this layer's queries, keys and values apart."""
    is_attention = f"blk.{layer}.attn_output.weight" in manifest.tensors
    return is_attention and not ARCHITECTURES[manifest.architecture].names.get("attn_qkv", "").startswith("self_attn")


def _recipe(stem: str, ending: str, parts: list[Part], architecture: Architecture, config: Config) -> Recipe:
    first, size = parts[0], sum(len(part.rows) for part in parts)
    recipe = Recipe(parts, (*first.info.shape[: first.is_stack], size, *first.inner_shape[1:]))
    if stem in _CONVOLUTIONS and ending == ".weight":
        recipe = replace(recipe, shape=(size, 1, recipe.shape[-1]))
    if stem == "ffn_gate_inp_shexp":
        recipe = replace(recipe, shape=(1, recipe.shape[-1]))
    if architecture.pairs_channels and stem in ("attn_q", "attn_k"):
        return replace(recipe, rows=_swapped(size, config["head_dim"] // 2, 2, 1))
    if architecture.adds_one_to_norms and stem.endswith("norm") and stem != "ssm_norm":
        return replace(recipe, restore=lambda stored: stored - 1)
    if architecture.interleaves_experts and first.is_stack:
        rows = _swapped(size, len(parts), size // len(parts), 1)
        return replace(recipe, rows=rows, is_transposed=ending == ".weight")
    return _untiled(recipe, stem, size, config) if architecture.tiles_value_heads else recipe


def _untiled(recipe: Recipe, stem: str, size: int, config: Config) -> Recipe:
    num_keys, num_values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    is_per_head = stem in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
    width = 1 if is_per_head else config["linear_value_head_dim"]
    order = _swapped(num_values * width, num_values // num_keys, num_keys, width)
    if stem == "ssm_out":
        return replace(recipe, columns=order)
    if is_per_head or stem in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        start = size - len(order)  # Queries and keys come before the values.
        recipe = replace(recipe, rows=np.concatenate([np.arange(start), start + order]))
    return replace(recipe, restore=lambda stored: np.log(-stored)) if stem == "ssm_a" else recipe


def _swapped(size: int, outer: int, inner: int, width: int) -> Order:
    """The order that turns [..., outer, inner, width] into [..., inner, outer, width]."""
    return np.arange(size).reshape(-1, outer, inner, width).swapaxes(1, 2).ravel()
