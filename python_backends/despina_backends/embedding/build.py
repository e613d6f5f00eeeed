"""Trace an embedder's or a classifier's network into a graph, or run it as it is. This imports torch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from despina_backends.core.batching import Outputs
from despina_backends.embedding.config import MAX_BATCH_SIDE, EmbedderShape, EmbeddingConfig
from despina_backends.embedding.input_processor import padded
from despina_backends.embedding.network import Network, skip_unread_tokens
from despina_backends.llm.tokenizer import TOKENIZER_FILE
from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.standard import Sample, finish_export
from despina_backends.runtime.emit.torch_io import trace_graph
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import GRAPH_FILE, Profile, write_shape
from despina_wire.base import RunsOn

_PROBE_LENGTHS = (160, 13, 1)
"""The first is past the narrowest windows of local attention."""
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.03}
_LONGEST_COMPILED = 4096


class EmbedderBuilder:
    """Both forms are traces, with the tokenizer beside it as transformers makes it."""

    def __init__(self, config: EmbeddingConfig) -> None:
        self.network, tokenizer = Network(config).eval().requires_grad_(False), _tokenizer(config)
        self.tokenizer: Tokenizer = tokenizer.backend_tokenizer
        encoder, self._scores_pairs = self.network.encoder, config.scores_pairs
        self._max_tokens = min(config.max_tokens or tokenizer.model_max_length, _num_positions(encoder))
        self._pad_id = tokenizer.pad_token_id or 0
        self._takes_types = config.scores_pairs and "token_type_ids" in tokenizer.model_input_names
        sample = _tensors(self._sample(24))
        result = self.network(**sample)
        if self._takes_types:  # A trace leaves out an input that nothing reads.
            self._takes_types = not torch.equal(result, self.network(sample["token_ids"], sample["mask"]))
        self.shape = EmbedderShape(
            dimensions=result.shape[1],
            vocab_size=min(len(tokenizer), encoder.get_input_embeddings().num_embeddings),
            context_length=self._max_tokens,
            pad_id=self._pad_id,
            is_normalized=[layer.kind for layer in config.layers[-1:]] == ["Normalize"],
            takes_types=self._takes_types,
        )
        self._expected = np.concatenate([self._in_torch(self._sample(length)) for length in _PROBE_LENGTHS])

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        skip_unread_tokens(self.network, _tensors(self._sample(7, 4)))  # TensorRT fails to compile the result.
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

    def takes_padding(self) -> bool:
        """Some classifiers read a row's last place, or want as many separators in every row."""
        try:
            return self._agrees(self._in_torch, _TOLERANCES["fp32"])
        except ValueError:
            return False

    def _trace(self, precision: str, folder: Path) -> None:
        network, example = self.network, _tensors(self._sample(7, 4))
        if precision == "fp16":
            for weight in network.encoder.parameters():  # Not its buffers: rotary angles need their precision.
                weight.data = weight.data.half()
        trace_graph(network, example, {0: "texts", 1: "tokens"}, folder)
        session = open_session(folder / GRAPH_FILE, 1, None, is_fused=False)
        if not self._agrees(lambda sample: session.run(None, sample)[0], _TOLERANCES[precision]):
            raise ValueError("its exported graph does not give the model's own vectors")
        self.tokenizer.save(str(folder / TOKENIZER_FILE))
        write_shape(folder, self.shape)

    def _agrees(self, run: Callable[[Sample], Outputs], tolerance: float) -> bool:
        """Run the probes in one batch, and the short ones alone too, since a trace may hold only for its own shapes."""
        together = run(self._sample(*_PROBE_LENGTHS))
        alone = np.concatenate([run(self._sample(length)) for length in _PROBE_LENGTHS[1:]])
        scale = max(np.abs(self._expected).max(), self._scores_pairs)  # A few logits may all be near 0.
        errors = (np.abs(found - self._expected[-len(found) :]).max() for found in (together, alone))
        return all(error <= tolerance * scale for error in errors)

    def _in_torch(self, sample: Sample) -> Outputs:
        outputs: Outputs = self.network(**_tensors(sample)).numpy()
        return outputs

    def _sample(self, *lengths: int) -> Sample:
        """The inputs for texts of these lengths in tokens. A classifier's end as its tokenizer ends them."""
        probe = self.tokenizer.encode("A few words to try it on.", "And some more." if self._scores_pairs else None)
        tokens = np.array(np.column_stack([probe.ids, probe.type_ids]) if self._takes_types else probe.ids, np.int32)
        counts = (min(length, self._max_tokens) for length in lengths)
        places = (np.arange(-count, 0) if self._scores_pairs else np.arange(count) for count in counts)
        return padded([tokens[each % len(tokens)] for each in places], self._pad_id)


class TorchGraph:
    """The network itself, as a `Graph`, for a classifier that does not trace."""

    is_export = False

    def __init__(self, config: EmbeddingConfig, placement: Placement) -> None:
        torch.set_num_threads(placement.threads)
        built = EmbedderBuilder(config)
        self.folder, self.tokenizer, self.shape = config.checkpoint.folder, built.tokenizer, built.shape
        self._takes_padding = built.takes_padding()
        self._network, self._placement = built.network.to(placement.device), placement

    def run(
        self, inputs: Mapping[str, NDArray[Any]], options: onnxruntime.RunOptions | None = None
    ) -> dict[str, NDArray[Any]]:
        batches = [inputs]
        if not self._takes_padding:
            rows = enumerate(inputs["mask"].sum(1))
            batches = [{name: ids[row : row + 1, :length] for name, ids in inputs.items()} for row, length in rows]
        with torch.inference_mode():
            logits = torch.cat([self._network(**_tensors(batch, self._placement.device)) for batch in batches])
        return {"logits": logits.cpu().numpy()}

    def report(self, name: str) -> RunsOn:
        return self._placement.report(name, "torch", "fp32")


def _tensors(sample: Mapping[str, NDArray[Any]], device: str = "cpu") -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in sample.items()}


def _num_positions(encoder: Any) -> int:
    """RoBERTa's positions start after the padding's."""
    count = getattr(encoder.config, "max_position_embeddings", -1)
    table = getattr(getattr(encoder.base_model, "embeddings", None), "position_embeddings", None)
    unused = getattr(table, "padding_idx", None)
    return int(count - (0 if unused is None else unused + 1)) if count > 0 else 2**31


def _tokenizer(config: EmbeddingConfig) -> Any:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(config.checkpoint.folder, trust_remote_code=False)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if config.lowers_case:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer
