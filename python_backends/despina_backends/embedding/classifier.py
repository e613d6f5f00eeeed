"""What the engine does for a classifier or a reranker: it takes texts or pairs, and gives their logits activated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tokenizers import Tokenizer

from despina_backends.core.batching import BatchInputs, Outputs
from despina_backends.embedding.config import GENERAL_FILE, EmbedderShape, EmbeddingConfig
from despina_backends.embedding.engine import PoolingEngine
from despina_backends.embedding.pairs import JoinedPairs, Layout, TemplatedPairs
from despina_backends.runtime.graph import Graph
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import GraphSpec
from despina_wire.embedding import Classified, ClassifyRequest, PairScored, ScoreRequest
from despina_wire.errors import RequestError, SetupError
from despina_wire.events import Described, Tokenized
from despina_wire.packing import Packed
from despina_wire.requests import DetokenizeRequest, TokenizeRequest

Activation = Callable[[NDArray[np.float64]], NDArray[np.float64]]

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "Tanh": np.tanh,
    "ReLU": lambda logits: np.maximum(logits, 0),
}
"""By their names in torch.nn. They work in float64, in which a sigmoid still tells logits of 20 and 30 apart."""


class ClassifierEngine(PoolingEngine):
    stage_name, output_unit = "classify", "scores"

    def describe(self) -> Described:
        has_template = isinstance(self._pairs, TemplatedPairs)
        lacks = ["score"] * (self._shape.dimensions > 1) + ["classify"] * has_template
        return replace(super().describe(), lacks_jobs=lacks)

    def prepare(self, request: Packed) -> BatchInputs | Tokenized:
        match parsed := request.decode(ClassifyRequest | ScoreRequest | TokenizeRequest | DetokenizeRequest):
            case ClassifyRequest():
                return self._texts(parsed)
            case ScoreRequest():
                return self._scores(parsed)
            case _:
                return self._tokenized(parsed)

    def _open(self, spec: GraphSpec, placement: Placement) -> tuple[Graph, Tokenizer, EmbedderShape]:
        if placement.runner != "torch":
            try:
                return super()._open(spec, placement)
            except SetupError as error:
                if placement.demands_tensorrt:
                    raise
                placement.pass_over(str(error))
        from despina_backends.embedding.build import TorchGraph

        try:
            graph = TorchGraph(self._config, placement)
        except (ValueError, OSError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise SetupError(f"Cannot serve {self._config.checkpoint.folder}: {cause}.") from None
        return graph, graph.tokenizer, graph.shape

    def _load(self) -> None:
        config, shape, processor = self._config, self._shape, self._processor
        names = config.checkpoint.read("config.json").get("id2label") or {}
        self._labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(shape.dimensions)]
        self._activation = _own_activation(config, shape.dimensions)
        self._layout = Layout(processor.tokenizer, 1, shape.takes_types)
        has_template = config.template_variables is not None
        self._pairs = TemplatedPairs(processor, config) if has_template else JoinedPairs(processor, shape.takes_types)

    def _texts(self, request: ClassifyRequest) -> BatchInputs:
        request.check()
        if isinstance(self._pairs, TemplatedPairs):
            raise RequestError("This model reads a query with a document; use /score or /rerank.", "model")
        texts = [self._layout.join(self._processor.without_affixes(each)) for each in self._processor.read(request)]
        activation = self._activation if request.use_activation else _ACTIVATIONS["Identity"]
        return BatchInputs(texts, partial(self._classified, activation))

    def _classified(self, activation: Activation, index: int, logits: Outputs) -> Classified:
        return Classified(index, activation(logits.astype(np.float64)).tolist(), self._labels[logits.argmax()])

    def _scores(self, request: ScoreRequest) -> BatchInputs:
        request.check()
        if (count := self._shape.dimensions) > 1:
            raise RequestError(f"This model has {count} labels, and a score needs one; use /classify.", "model")
        pairs = self._pairs.read(request)
        chosen = {"model": self._activation, "sigmoid": _ACTIVATIONS["Sigmoid"], "none": _ACTIVATIONS["Identity"]}

        def scored(index: int, logits: Outputs) -> PairScored:
            (score,) = chosen[request.activation](logits.astype(np.float64)).tolist()
            return PairScored(index, score, pairs[index].is_truncated)

        return BatchInputs([pair.tokens for pair in pairs], scored)


def _own_activation(config: EmbeddingConfig, num_labels: int) -> Activation:
    """That of transformers' `problem_type`, or else the one that sentence-transformers saved, in any of its places."""
    model: dict[str, Any] = config.checkpoint.read("config.json")
    usual = "Softmax" if num_labels > 1 else "Sigmoid"
    problems = {"regression": "Identity", "multi_label_classification": "Sigmoid", "single_label_classification": usual}
    path = (
        problems.get(model.get("problem_type") or "")
        or config.checkpoint.read(GENERAL_FILE).get("activation_fn")
        or (model.get("sentence_transformers") or {}).get("activation_fn")
        or model.get("sbert_ce_default_activation_function")
        or usual
    )
    module, _, name = path.rpartition(".")
    if name not in _ACTIVATIONS or (module and not module.startswith("torch.nn")):
        cause = f"its activation is {path}, and those served are torch.nn's {', '.join(_ACTIVATIONS)}"
        raise SetupError(f"Cannot serve {config.checkpoint.folder}: {cause}.")
    return _ACTIVATIONS[name]
