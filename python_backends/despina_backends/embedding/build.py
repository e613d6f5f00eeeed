"""Rebuild a sentence-transformers model as one torch module, and trace it into a graph. This imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import Tensor, nn

from despina_backends.core.batching import Outputs
from despina_backends.embedding.config import MAX_BATCH_SIDE, WEIGHT_FILES, EmbedderShape, EmbeddingConfig, Layer
from despina_backends.embedding.input_processor import padded
from despina_backends.llm.tokenizer import TOKENIZER_FILE
from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.standard import Sample, finish_export
from despina_backends.runtime.emit.torch_io import trace_graph
from despina_backends.runtime.spec import GRAPH_FILE, Profile, write_shape

_PROBE_LENGTHS = (160, 13, 1)
"""The first is past the narrowest windows of local attention."""
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.03}
_LONGEST_COMPILED = 4096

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
    """From token ids to vectors."""

    def __init__(self, config: EmbeddingConfig) -> None:
        super().__init__()
        self.encoder = _encoder(config)
        self._poolers = [_POOLERS[mode] for mode in config.poolings]
        self._layers = nn.Sequential(*map(_layer, config.layers))
        self._kept = config.kept_dimensions

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=token_ids, attention_mask=mask)[0].float()
        weights = mask[..., None].to(states.dtype)
        vectors: Tensor = self._layers(torch.cat([pool(states, weights) for pool in self._poolers], 1))
        return vectors[:, : self._kept]


def _encoder(config: EmbeddingConfig) -> Any:
    model_config = config.checkpoint.read("config.json")
    if "AutoModel" in model_config.get("auto_map", {}):
        raise ValueError("it brings code of its own, which is never run")
    model, report = (transformers.AutoModelForTextEncoding if config.is_t5 else transformers.AutoModel).from_pretrained(
        config.checkpoint.folder,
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


class EmbedderBuilder:
    """Both forms are the same trace, with the tokenizer beside it as transformers makes it."""

    def __init__(self, config: EmbeddingConfig) -> None:
        self._network, self._tokenizer = Network(config).eval().requires_grad_(False), _tokenizer(config)
        encoder, tokenizer = self._network.encoder, self._tokenizer
        positions = getattr(encoder.config, "max_position_embeddings", -1)
        self._max_tokens = min(config.max_tokens or tokenizer.model_max_length, positions if positions > 0 else 2**31)
        self._pad_id = tokenizer.pad_token_id or 0
        self._is_normalized = [layer.kind for layer in config.layers[-1:]] == ["Normalize"]

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        self._trace(precision, folder)

    def export(self, precision: str, folder: Path) -> None:
        self._trace(precision, folder)
        longest = min(self._max_tokens, _LONGEST_COMPILED)
        short = min(longest, MAX_BATCH_SIDE)
        batches: Profile = {"texts": (1, 8, MAX_BATCH_SIDE), "tokens": (1, min(short, 64), short)}
        cases = [(batches, self._sample(13, 2))]
        if longest > short:
            cases.append(({"texts": (1, 1, 1), "tokens": (short, min(longest, 512), longest)}, self._sample(short + 1)))
        finish_export(folder, cases)

    def _trace(self, precision: str, folder: Path) -> None:
        network = self._network
        expected = np.concatenate([network(**_tensors(self._sample(length))).numpy() for length in _PROBE_LENGTHS])
        if precision == "fp16":
            for weight in network.encoder.parameters():  # Not its buffers: rotary angles need their precision.
                weight.data = weight.data.half()
        trace_graph(network, _tensors(self._sample(7, 4)), {0: "texts", 1: "tokens"}, folder)
        self._check(folder, expected, _TOLERANCES[precision])
        self._tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
        vocab_size = min(len(self._tokenizer), network.encoder.get_input_embeddings().num_embeddings)
        write_shape(
            folder, EmbedderShape(expected.shape[1], vocab_size, self._max_tokens, self._pad_id, self._is_normalized)
        )

    def _check(self, folder: Path, expected: Outputs, tolerance: float) -> None:
        """Run the probes in one batch, and the short ones alone too, since a trace may hold only for its own shapes."""
        session = open_session(folder / GRAPH_FILE, 1, None, is_fused=False)
        together = session.run(None, self._sample(*_PROBE_LENGTHS))[0]
        alone = np.concatenate([session.run(None, self._sample(length))[0] for length in _PROBE_LENGTHS[1:]])
        for found in (together, alone):
            if not np.abs(found - expected[-len(found) :]).max() <= tolerance * np.abs(expected).max():
                raise ValueError("its exported graph does not give the model's own vectors")

    def _sample(self, *lengths: int) -> Sample:
        """The inputs for texts of these lengths in tokens."""
        sentence = np.array(self._tokenizer.backend_tokenizer.encode("A few words to try it on.").ids, np.int32)
        return padded([np.resize(sentence, min(length, self._max_tokens)) for length in lengths], self._pad_id)


def _tensors(sample: Sample) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in sample.items()}


def _tokenizer(config: EmbeddingConfig) -> Any:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(config.checkpoint.folder, trust_remote_code=False)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if config.lowers_case:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer
