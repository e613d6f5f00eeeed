"""Rebuild an embedder, a reranker or a classifier as one torch module."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from despina_backends.embedding.config import WEIGHT_FILES, EmbeddingConfig, Layer

_MATMULS_IN_A_LAYER = 7

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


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
    """From token ids to a vector, or a logit for each class."""

    def __init__(self, config: EmbeddingConfig) -> None:
        super().__init__()
        self.encoder = _encoder(config)
        self._head = config.head
        self._scores_last_token = config.head == "classifier" and _scores_last_token(self.encoder)
        self._poolers = [_POOLERS[mode] for mode in config.poolings]
        self._layers = nn.Sequential(*map(_layer, config.layers))
        self._kept = config.kept_dimensions

    def forward(self, token_ids: Tensor, mask: Tensor, type_ids: Tensor | None = None) -> Tensor:
        model, weights = self.encoder, mask[..., None].float()
        inputs = {"input_ids": token_ids, "attention_mask": mask}
        inputs |= {} if type_ids is None else {"token_type_ids": type_ids}
        if self._scores_last_token:
            return _last_token_scores(model, inputs, weights)
        states: Tensor = model(**inputs)[0].float()
        if self._head == "classifier":
            return states
        if self._head == "logits":
            logits = _POOLERS["lasttoken"](states, weights)
            return logits[:, :1] - logits[:, 1:].sum(1, keepdim=True)
        vectors: Tensor = self._layers(torch.cat([pool(states, weights) for pool in self._poolers], 1))
        return vectors[:, : self._kept]


def _last_token_scores(model: Any, inputs: dict[str, Tensor], mask: Tensor) -> Tensor:
    """As a decoder's classifier does, whose own search takes no batch without a pad id, and has no CUDA kernel."""
    if (pad_id := getattr(model.config, "pad_token_id", None)) is not None:
        mask = mask * ((inputs["input_ids"][..., None] != pad_id) | (mask.cumsum(1) == 1))
    return _POOLERS["lasttoken"](model.score(model.base_model(**inputs)[0]).float(), mask)


def _scores_last_token(model: Any) -> bool:
    if not hasattr(model, "score") or model.config.is_encoder_decoder:
        return False
    inputs = {"input_ids": torch.arange(5, 9)[None], "attention_mask": torch.ones(1, 4, dtype=torch.int64)}
    return torch.allclose(_last_token_scores(model, inputs, torch.ones(1, 4, 1)), model(**inputs)[0], atol=1e-4)


def _encoder(config: EmbeddingConfig) -> Any:
    model_config = config.checkpoint.read("config.json")
    loader = {
        "pooling": "AutoModelForTextEncoding" if config.is_t5 else "AutoModel",
        "classifier": "AutoModelForSequenceClassification",
        "logits": "AutoModelForCausalLM",
    }[config.head]
    if {"AutoModel", loader} & model_config.get("auto_map", {}).keys():
        raise ValueError("it brings code of its own, which is never run")
    model, report = getattr(transformers, loader).from_pretrained(
        config.checkpoint.folder,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ValueError(f"its weights lack {missing[0]}")
    model.config.use_cache = False
    if config.head == "logits":
        model.set_output_embeddings(_some_rows(model.get_output_embeddings(), config.answer_ids))
    return model


def _some_rows(whole: nn.Linear, rows: list[int]) -> nn.Linear:
    part = nn.Linear(whole.in_features, len(rows), whole.bias is not None)
    part.load_state_dict({name: tensor[rows] for name, tensor in whole.state_dict().items()})
    return part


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


class _FirstTokenLinear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        return super().forward(states[:, :1]).expand(-1, states.shape[1], -1).contiguous()


def skip_unread_tokens(network: Network, sample: dict[str, Tensor]) -> None:
    """Where only the first token is read, most matmuls of the last layer need no other. Have those skip the rest.

    Which they are is found by trial, for any architecture: a NaN in a row that is read would reach the result.
    """
    shape, is_by_token = sample["token_ids"].shape, dict[nn.Module, bool]()

    def note(linear: nn.Module, inputs: Any, output: Tensor) -> None:
        is_by_token[linear] = is_by_token.get(linear, True) and output.shape[:-1] == shape

    def spoil(linear: nn.Module, inputs: Any, output: Tensor) -> None:
        output[:, 1:] = torch.nan

    with ExitStack() as hooks:
        for linear in (module for module in network.modules() if type(module) is nn.Linear):
            hooks.enter_context(linear.register_forward_hook(note))
        expected = network(**sample)
    for candidate in [module for module, by_token in is_by_token.items() if by_token][-_MATMULS_IN_A_LAYER:]:
        with candidate.register_forward_hook(spoil):
            is_unread = torch.allclose(network(**sample), expected, atol=1e-5)
        if is_unread:
            candidate.__class__ = _FirstTokenLinear
