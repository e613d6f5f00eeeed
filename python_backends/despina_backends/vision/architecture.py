"""The description of a vision encoder and its projector, which a family gives and build.py writes as a graph.

Its strings name modules, as `plain_name` spells them. A norm that has no bias is an RMS norm.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina_backends.vision.patches import VisionEncoderShape

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Norm:
    name: str = ""
    """One that has no name has no weights."""
    epsilon: float | None = None
    """If it is not the encoder's."""


@dataclass(frozen=True)
class Linear:
    name: str


@dataclass(frozen=True)
class Activation:
    kind: str


@dataclass(frozen=True)
class Join:
    """Each square of patches becomes one token, with the patches side by side."""


@dataclass(frozen=True)
class Pool:
    """Each square of patches becomes one token: their mean, times `scale`."""

    scale: float = 1.0


@dataclass(frozen=True)
class Standardize:
    """Subtract one tensor, and multiply by another."""

    bias: str
    scale: str


Step = Norm | Linear | Activation | Join | Pool | Standardize


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The layers and the projector, which an audio encoder has too."""

    width: int
    num_layers: int
    num_heads: int
    activation: str
    epsilon: float

    frequencies: Floats | None = None
    """Of the rotation, as `AxialRotary` takes them."""

    layer: str
    """With a place for its number. The next six are within it."""
    norms: tuple[str, str]
    """Before the attention, and before the MLP."""
    output_norms: tuple[str, str] | None = None
    """After them."""
    queries_keys_values: list[str]
    head_norms: tuple[str, ...] = ()
    """Of each head's queries, keys and values. As in `Norm`, one may have no name."""
    attention_output: str
    mlp: list[str]
    """Up and down, or a gate before those."""
    windowed_layers: frozenset[int] = frozenset()

    projector: list[Step]
    deepstack_projectors: dict[int, list[Step]] = field(default_factory=dict)
    """By the layer whose output each takes."""

    rewrites: dict[str, Callable[[Floats], Floats]] = field(default_factory=dict)
    """For tensors that are not stored as the graph takes them, by how their names end."""


@dataclass(frozen=True, kw_only=True)
class Architecture(Transformer):
    shape: VisionEncoderShape
    patches: str
    position_table: str = ""
    """A tensor. It has a row for each patch, in their order, unless the shape gives its form."""
    input_norm: str = ""


def plain_name(name: str) -> str:
    """A tensor's name, without the wrappers that differ among the versions of transformers."""
    name = name.removeprefix("thinker.")
    name = re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.|(?<=_proj\.)linear\.", "", name)
    return name.replace("_projection_weight", "_projection.weight")


def siglip(vision: Any, prefix: str, merge_side: int, projector: Sequence[Step]) -> Architecture:
    """The encoder that several families share."""
    return Architecture(
        shape=VisionEncoderShape(vision.patch_size, merge_side),
        width=vision.hidden_size,
        num_layers=vision.num_hidden_layers,
        num_heads=vision.num_attention_heads,
        activation=vision.hidden_act,
        epsilon=vision.layer_norm_eps,
        patches=f"{prefix}.embeddings.patch_embedding",
        position_table=f"{prefix}.embeddings.position_embedding.weight",
        layer=f"{prefix}.encoder.layers.{{}}",
        norms=("layer_norm1", "layer_norm2"),
        queries_keys_values=["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        attention_output="self_attn.out_proj",
        mlp=["mlp.fc1", "mlp.fc2"],
        projector=[Norm(f"{prefix}.post_layernorm"), *projector],
    )


def rope_frequencies(theta: float, count: int) -> Floats:
    return np.asarray(theta ** -(np.arange(count) / count), np.float32)


def swap_inputs(weight: Floats, outer: int) -> Floats:
    """For a matrix whose inputs are [outer, inner], one that takes them as [inner, outer]."""
    return weight.reshape(len(weight), outer, -1).swapaxes(1, 2).reshape(len(weight), -1)
