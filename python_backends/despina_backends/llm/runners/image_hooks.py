"""Give a model of transformers the embeddings that our vision encoder made, and take a layer's hidden states."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina_backends.llm.runners.base import Floats


class ImageHooks:
    """Puts a vision encoder's embeddings in the place of their tokens'.

    The model still gets the tokens' ids, since some have more than one table for them.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        vision_config = getattr(model.config, "vision_config", None)
        self._num_deepstack = len(getattr(vision_config, "deepstack_visual_indexes", ()))
        """Further embeddings join the residual after this many of the first layers."""
        config = model.config.get_text_config()
        self.width: int = getattr(config, "hidden_size", 0) * (1 + self._num_deepstack)
        self.has_mrope = hasattr(getattr(model.get_decoder(), "rotary_emb", None), "mrope_section") or (
            "mrope_section" in (getattr(config, "rope_parameters", None) or {})
        )

    @contextmanager
    def placed(self, runs: Iterable[tuple[int, Floats]]) -> Iterator[None]:
        """Each run of embeddings comes with the flat index of its first token."""
        model, handles = self._model, []
        for first, rows in runs:
            words, *deepstack = torch.tensor(rows).to(model.device, model.dtype).chunk(1 + self._num_deepstack, -1)
            table = model.get_input_embeddings()
            handles.append(table.register_forward_hook(partial(_put, Tensor.copy_, first, words)))
            for index, more in enumerate(deepstack):
                layer = model.get_decoder().layers[index]
                handles.append(layer.register_forward_hook(partial(_put, Tensor.add_, first, more)))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()


class HiddenStateHook:
    """Takes what transformers calls `hidden_states[index]`, without keeping the other layers'."""

    def __init__(self, model: Any, index: int | None) -> None:
        self._module, self.width = None, 0
        if index is not None:
            decoder, self.width = model.get_decoder(), model.config.get_text_config().hidden_size
            self._module = [model.get_input_embeddings(), *decoder.layers[:-1], decoder.norm][index]

    @contextmanager
    def kept(self) -> Iterator[list[Tensor]]:
        """The list gets [tokens, width] from a pass, or nothing if no index was given."""
        found: list[Tensor] = []

        def keep(_: object, _inputs: object, output: Tensor) -> None:
            found.append(output.flatten(0, 1).clone())

        # An image's embeddings count as the model's input, but its DeepStack features not as a layer's output.
        is_first = not isinstance(self._module, torch.nn.Embedding)
        with self._module.register_forward_hook(keep, prepend=is_first) if self._module else nullcontext():
            yield found


def _put(how: Callable[..., Tensor], first: int, rows: Tensor, _: object, _inputs: object, output: Tensor) -> None:
    how(output.view(-1, output.shape[-1])[first : first + len(rows)], rows)
