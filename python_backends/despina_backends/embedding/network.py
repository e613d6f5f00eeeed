"""A recipe as one torch module, from token ids to vectors. Only a build imports this."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from despina_backends.embedding.recipe import WEIGHT_FILES, Layer, Recipe

_WITH_DECODERS = ("t5", "mt5", "umt5")


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


_POOLERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _weighted_mean(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}
"""From states [texts, tokens, width] and a mask [texts, tokens, 1]. Padding is on the right."""


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, config.get("bias", True))
        self.activation_function = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _LayerNorm(nn.Sequential):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Network(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.encoder = _encoder(recipe)
        self._poolers = [_POOLERS[mode] for mode in recipe.poolings]
        self._layers = nn.Sequential(*map(_layer, recipe.layers))
        self._kept = recipe.kept_dimensions

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=token_ids, attention_mask=mask)[0].float()
        weights = mask[..., None].to(states.dtype)
        vectors: Tensor = self._layers(torch.cat([pool(states, weights) for pool in self._poolers], 1))
        return vectors[:, : self._kept]


def _encoder(recipe: Recipe) -> Any:
    config = recipe.checkpoint.read("config.json")
    if "AutoModel" in config.get("auto_map", {}):
        raise ValueError("it brings code of its own, which is never run")
    has_decoder = config.get("model_type") in _WITH_DECODERS
    model, report = (transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel).from_pretrained(
        recipe.checkpoint.folder,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ValueError(f"its weights lack {missing[0]}")
    model.config.use_cache = False
    return model


def _layer(layer: Layer) -> nn.Module:
    if layer.kind == "Normalize":
        return _Normalize()
    module = _Dense(layer.config) if layer.kind == "Dense" else _LayerNorm(layer.config)
    safe, pickled = (layer.folder / name for name in WEIGHT_FILES)
    module.load_state_dict(load_file(safe) if safe.is_file() else torch.load(pickled, "cpu", weights_only=True))
    return module


def _activation(path: str) -> nn.Module:
    kind = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"the activation of its Dense module, {path}, is not one of torch.nn")
    return kind()
