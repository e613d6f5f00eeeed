"""Load a checkpoint through transformers, and report its failures in one sentence."""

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
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from despina_backends.core.checkpoint import Checkpoint
from despina_wire.errors import SetupError

_TOWERS = ("vision", "visual", "audio", "sound", "vq")
"""Words in the names of their configurations."""


def from_pretrained(loader: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """`loader` is one of transformers' `Auto` classes. The checkpoint's own code is never run."""
    try:
        return loader.from_pretrained(checkpoint.folder, trust_remote_code=False, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # transformers has no error type of its own.
        reason = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise SetupError(f"transformers cannot load {checkpoint.folder}: {reason}.") from None


def load_pretrained_model(loader: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """The model, ready for inference, with every one of its weights from the checkpoint."""
    model, report = from_pretrained(loader, checkpoint, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
        raise SetupError(f"Cannot serve {checkpoint.folder}: its weights have no tensor {missing[0]}.")
    return model.eval()


def load_decoder(checkpoint: Checkpoint, dtype: torch.dtype, device: str, attention: str | None = None) -> Any:
    """A causal model. Of one that also sees or hears, the towers are left out."""
    config = from_pretrained(AutoConfig, checkpoint)
    is_wrapped = checkpoint.has_vision_encoder() or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    is_wrapped &= type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader: Any = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    parts = (getattr(config, name, None) for name in config.sub_configs if any(word in name for word in _TOWERS))
    towers = {type(part) for part in parts if part is not None}
    settings = {"dtype": dtype, "device_map": None if device == "cpu" else device, "attn_implementation": attention}
    with _leaving_out(towers):
        model = load_pretrained_model(loader, checkpoint, use_kernels=False, **settings)  # They are code from the Hub.
    for module in list(model.modules()):  # Those that the model builds without asking transformers.
        if type(getattr(module, "config", None)) in towers:
            module._modules.clear()
            module._parameters.clear()
    return model


@contextmanager
def _leaving_out(towers: set[type]) -> Iterator[None]:
    """A tower that is never built takes no memory, and needs none of its own libraries, as Gemma 3n's needs timm."""

    def unless_tower(build: Any) -> Any:
        def wrapped(cls: type, config: Any, **options: Any) -> Any:
            return torch.nn.Identity() if type(config) in towers else build.__func__(cls, config, **options)

        return classmethod(wrapped)

    with (
        patch.object(AutoModel, "from_config", unless_tower(AutoModel.from_config)),
        patch.object(PreTrainedModel, "_from_config", unless_tower(PreTrainedModel._from_config)),
    ):
        yield
