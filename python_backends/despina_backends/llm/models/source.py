"""A decoder as the emitter reads it: a checkpoint's tensors, and a weightless model of transformers for the rest."""

import re
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModel

from despina_backends.core.checkpoint import Checkpoint, plain_name, scaled_length
from despina_backends.llm.models.families import FAMILIES, Family, hidden_layer, image_layer_types
from despina_backends.runtime.emit.attention import Rope
from despina_backends.runtime.emit.matrix import Matrix, dequantized, joined
from despina_backends.runtime.emit.torch_io import Weights

HEAD_LAYER = "mtp.layers.0"
"""The layer of a checkpoint's own multi-token head."""
_TABLE_ROWS = 1024


class DecoderSource(Weights):
    """Names are those of transformers' modules, under `model.`. Which parts a layer has is asked of those modules."""

    own_family: Family | None = None
    """Of a subclass for a decoder that is no language model, and so reads no text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        whole, self.config = self.configs(AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False))
        self.family = self.own_family or FAMILIES[self.config.model_type]
        super().__init__(checkpoint, self.module_name)
        self.context_length = scaled_length(self.config.to_dict())
        self._is_tied = any(getattr(config, "tie_word_embeddings", False) for config in (whole, self.config))
        self.image_layer_types = image_layer_types(checkpoint.read("config.json"))
        self.hidden_layer = None if self.own_family else hidden_layer(checkpoint.read("config.json"))
        deepstack = getattr(getattr(whole, "vision_config", None), "deepstack_visual_indexes", ())
        self.num_deepstack_layers = 0 if self.family.recurrent_type else len(deepstack)
        self.activation: str = self.setting("hidden_activation") or self.setting("hidden_act", "silu")
        self.epsilon: float = self.setting("rms_norm_eps") or self.config.norm_eps
        root = self.config.hidden_size**0.5 if self.family.scaled_embeddings else 1.0
        self.embedding_scale: float = self.setting("embedding_multiplier", root)
        model = self.weightless_model()
        self._parts: dict[str, Any] = {
            **dict(model.named_modules(prefix="model")),
            **model.state_dict(prefix="model."),
        }
        self.has_draft_head = "mtp.fc.weight" in self and bool(self.family.recurrent_type)
        if self.has_draft_head:  # It is built like any layer with attention, though transformers skips it.
            like = f"model.layers.{self.config.layer_types.index('full_attention')}"
            own = {name: part for name, part in self._parts.items() if f"{name}.".startswith(f"{like}.")}
            self._parts |= {name.replace(like, HEAD_LAYER): part for name, part in own.items()}
        self.rope = cache(self._read_rope)

    def configs(self, root: Any) -> tuple[Any, Any]:
        """From transformers' config of the checkpoint: that of the model around the decoder, and the decoder's own."""
        whole = getattr(root, "thinker_config", root)
        return whole, whole.get_text_config()

    def module_name(self, name: str) -> str:
        """From a tensor's name in the files."""
        name = plain_name(name)
        for pattern, replacement in self.family.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def weightless_model(self) -> Any:
        with torch.device("meta"):
            if self.family.model_class:
                model_class = getattr(transformers, self.family.model_class)
                return model_class._from_config(deepcopy(self.config), experts_implementation="eager")
            return AutoModel.from_config(deepcopy(self.config), trust_remote_code=False, experts_implementation="eager")

    def setting(self, name: str, default: Any = None) -> Any:
        value = getattr(self.config, name, None)
        return default if value is None else value

    def part(self, name: str) -> Any:
        """A module or a weightless tensor, or `None` if the model has no such part."""
        return self._parts.get(name)

    def has(self, name: str) -> bool:
        return name in self._parts

    def projection(self, name: str) -> Matrix:
        is_tied = name == "lm_head" and self._is_tied and "lm_head.weight" not in self
        weight = self.matrix("model.embed_tokens.weight" if is_tied else f"{name}.weight")
        return _checked(name, weight, self._parts.get(f"{name}.weight", weight).shape)

    def expert(self, prefix: str, name: str, index: int) -> list[Matrix]:
        """The rows of one expert's `gate_up_proj` or `down_proj`, in as few matrices as can be, with the gates first.

        Files have a stack of all experts or a tensor for each, and the gates with the ups or apart.
        """
        is_interleaved = self.family.experts.is_interleaved
        shape = tuple(self._parts[f"{prefix}.{name}"].shape[1:])[:: -1 if is_interleaved else 1]
        if (stack := f"{prefix}.{name}") in self:
            is_transposed = is_interleaved or self.shape_of(stack)[1:] != shape
            weight = _checked(stack, self.matrix(stack, index, is_transposed=is_transposed), shape)
            return [weight[gates_first(len(weight))] if is_interleaved and name == "gate_up_proj" else weight]
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        parts = [
            self.matrix(f"{prefix}.{each}", index)
            if f"{prefix}.{each}" in self
            else self.matrix(f"{prefix}.{index}.{each}.weight")
            for each in names
        ]
        return joined([_checked(stack, part, (shape[0] // len(parts), shape[1])) for part in parts])

    def save_table(self, name: str, path: Path, is_exact: bool) -> None:
        """In its stored type, where uint16 stands for bfloat16. Codes become float16 unless they must be exact."""
        if not self.has_codes(name):
            table = self.stored(name)
            np.save(path, (table.view(torch.uint16) if table.dtype == torch.bfloat16 else table).numpy())
            return
        dtype = np.float32 if is_exact else np.float16
        rows = np.lib.format.open_memmap(path, "w+", dtype, self.shape_of(name))  # type: ignore[no-untyped-call]
        for index, piece in enumerate(self.pieces(name, _TABLE_ROWS)):
            rows[index * _TABLE_ROWS :][:_TABLE_ROWS] = dequantized(piece)
        rows.flush()

    def layer_type(self, layer: int) -> str:
        if types := self.setting("layer_types"):
            return str(types[layer])
        slides = self.family.windows_all_layers and self.config.sliding_window
        return "sliding_attention" if slides else "full_attention"

    def window(self, layer: int) -> int:
        window = int(self.config.sliding_window) if self.layer_type(layer) == "sliding_attention" else 0
        return window if window < self.context_length else 0

    def writer_of(self, layer: int) -> int:
        """The layer whose keys and values this one reads."""
        last = min(layer, self.last_writer)
        return next(each for each in range(last, -1, -1) if self.layer_type(each) == self.layer_type(layer))

    @property
    def last_writer(self) -> int:
        """No later layer keeps anything of a token."""
        return int(self.config.num_hidden_layers - self.setting("num_kv_shared_layers", 0) - 1)

    def rope_of(self, layer: int) -> Rope | None:
        rotates = self.setting("no_rope_layers")  # Despite its name, it has 1 for those that do.
        if not self.has("model.rotary_emb") or (rotates and not rotates[layer]):
            return None
        return self.rope(self.layer_type(layer) if self.layer_type(layer) in self.config.rope_parameters else "")

    def _read_rope(self, layer_type: str) -> Rope:
        rotary, per_type = type(self.part("model.rotary_emb"))(self.config), [layer_type] if layer_type else []

        def read(name: str) -> Any:
            return getattr(rotary, "_".join([*per_type, name]))

        frequencies, long_frequencies = read("inv_freq").numpy()[None].copy(), None
        if self.family.has_mrope:  # A step along one axis shows which frequencies are its own.
            _, sin = rotary(torch.zeros(1), torch.eye(3)[:, None])
            frequencies = (sin[0, :, : frequencies.size] != 0).numpy() * frequencies
        if self.checkpoint.dynamic_rope():
            rotary(torch.zeros(1), torch.tensor([[self.context_length - 1]]), *per_type)
            long_frequencies = read("inv_freq").numpy()[None]
        return Rope(frequencies, read("attention_scaling"), self.context_length, long_frequencies)


def gates_first(num_rows: int) -> Any:
    """The order that parts gates and ups which come in turn."""
    return np.arange(num_rows).reshape(-1, 2).T.ravel()


def _checked(name: str, weight: Matrix, shape: Sequence[int]) -> Matrix:
    if weight.shape != tuple(shape):
        raise ValueError(f"its {name} has the shape {weight.shape}, where its config.json means {tuple(shape)}")
    return weight
