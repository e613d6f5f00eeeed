"""Load a checkpoint's decoder as a model of transformers, with no towers, and with any quantized weights packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    PreTrainedModel,
)

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.packed import PackedTensor, packed_tensor
from despina_backends.runtime.pretrained import from_pretrained, load_pretrained_model
from despina_wire.errors import SetupError

_TOWERS = ("vision", "visual", "audio", "sound", "vq")
"""Words in the names of their configurations."""


def load_decoder(
    checkpoint: Checkpoint, dtype: torch.dtype, device: str, attention: str | None = None, *, keeps_codes: bool = True
) -> Any:
    whole = from_pretrained(AutoConfig, checkpoint)
    config = getattr(whole, "thinker_config", whole)
    parts = (getattr(config, name, None) for name in config.sub_configs if any(word in name for word in _TOWERS))
    towers = {type(part) for part in parts if part is not None}
    settings: dict[str, Any] = {"dtype": dtype, "attn_implementation": attention}
    settings["device_map"] = None if device == "cpu" else device
    if checkpoint.is_gguf or "quantization_config" in checkpoint.text_config():
        for each in (config, config.get_text_config()):  # Each of transformers' readers needs a further package.
            vars(each).pop("quantization_config", None)
        weights = Weights(checkpoint, plain=str)
        tensors = {
            name: packed_tensor(weights, name, dtype, device) if keeps_codes else weights.stored(name)
            for name in weights
            if config is whole or name.startswith("thinker.")
        }
        # The other implementations multiply by a whole stack of experts.
        settings |= {"state_dict": tensors, "experts_implementation": "eager"}
    loader = _model_class(checkpoint, config)
    text_config = config.get_text_config()
    settings["config"] = text_config if isinstance(text_config, loader.config_class) else config
    with _leaving_out(towers):
        model = load_pretrained_model(loader, checkpoint, use_kernels=False, **settings)  # Those are code from the Hub.
    for module in list(model.modules()):  # The towers that the model builds without asking transformers.
        if type(getattr(module, "config", None)) in towers:
            module._modules.clear()
            module._parameters.clear()
    return model


def packing_note(model: Any) -> str:
    is_packed = any(isinstance(weight, PackedTensor) for weight in model.parameters())
    return "its quantized weights are widened anew in each step; --precision fp32 does it once" if is_packed else ""


def _model_class(checkpoint: Checkpoint, config: Any) -> Any:
    mappings = [MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for mapping in mappings[::-1] if checkpoint.has_vision_encoder() else mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise SetupError(f"Cannot serve {checkpoint.folder}: transformers has no causal '{config.model_type}' model.")


@contextmanager
def _leaving_out(towers: set[type]) -> Iterator[None]:
    """A tower that is never built takes no memory, and needs none of its own libraries, as Gemma 3n's needs timm."""

    def unless_tower(build: Any) -> Any:
        def wrapped(cls: type, /, config: Any, **options: Any) -> Any:
            return torch.nn.Identity() if type(config) in towers else build.__func__(cls, config, **options)

        return classmethod(wrapped)

    with (
        patch.object(AutoModel, "from_config", unless_tower(AutoModel.from_config)),
        patch.object(PreTrainedModel, "_from_config", unless_tower(PreTrainedModel._from_config)),
    ):
        yield
