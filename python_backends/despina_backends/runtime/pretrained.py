"""Load a checkpoint through transformers, and report its failures in one sentence."""

from typing import Any

import torch

from despina_backends.core.checkpoint import Checkpoint
from despina_wire.errors import SetupError


def from_pretrained(loader: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """`loader` is one of transformers' `Auto` classes. The checkpoint's own code is never run."""
    try:
        return loader.from_pretrained(
            None if "state_dict" in options else checkpoint.folder, trust_remote_code=False, **options
        )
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
