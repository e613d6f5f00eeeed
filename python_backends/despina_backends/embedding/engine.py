"""The engine of embedders, rerankers and classifiers: it runs the batching loop's sequences on their graph."""

from functools import cache, partial

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from despina_backends.core.batching import BatchingEngine, BatchInputs, Outputs, Tokens
from despina_backends.embedding.config import MAX_BATCH_SIDE, EmbedderShape, load_embedding_config
from despina_backends.embedding.input_processor import EmbeddingInputProcessor, padded
from despina_backends.embedding.kind import EmbedOptions, embedder_spec
from despina_backends.embedding.pairs import Sequence, read_apart
from despina_backends.llm.tokenizer import read_tokenizer
from despina_backends.runtime.cpu import CpuSession, Interruption, find_cpu_graph
from despina_backends.runtime.graph import Graph, open_graph
from despina_backends.runtime.placement import Placement, place
from despina_backends.runtime.spec import GraphSpec, read_shape
from despina_wire.embedding import Embedded, EmbeddingRequest, PairScored, ScoreRequest
from despina_wire.errors import RequestError
from despina_wire.events import Described, Event, Tokenized
from despina_wire.packing import Packed
from despina_wire.requests import DetokenizeRequest, TokenizeRequest

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 8192
"""More is no faster on a CPU, and keeps a new request waiting longer."""


class PoolingEngine(BatchingEngine):
    """A subclass gives `prepare`: which requests it takes, and what a row of the graph's output means."""

    costly_kinds = ("score",)

    def __init__(self, options: EmbedOptions) -> None:
        self._config = config = load_embedding_config(options.checkpoint)
        spec, placement = embedder_spec(config), place(options, quantizes=False)
        self._graph, tokenizer, self._shape = self._open(spec, placement)
        self._runs_on = self._graph.report(self.stage_name)
        self._reruns = self._runs_on.precision == "fp16" and not placement.demands_tensorrt
        # It holds the weights a second time, so it opens only when a text overflows.
        self._in_fp32 = cache(lambda: CpuSession(find_cpu_graph(spec), spec.cpu, placement))
        context_length = min(self._shape.context_length, options.context_length)
        self._processor = EmbeddingInputProcessor(tokenizer, config.prompt, self._shape.vocab_size, context_length)
        self._interruption, self.is_interruptible = Interruption(), isinstance(self._graph, CpuSession)
        self._load()
        batch_tokens = _CPU_BATCH_TOKENS if self._runs_on.device == "cpu" else _GPU_BATCH_TOKENS
        super().__init__(self._run_graph, options.batch_tokens or batch_tokens, options.max_queued)

    def describe(self) -> Described:
        return Described.of(self._processor.context_length, self._runs_on)

    def _open(self, spec: GraphSpec, placement: Placement) -> tuple[Graph, Tokenizer, EmbedderShape]:
        graph = open_graph(spec, placement)
        return graph, read_tokenizer(graph.folder), read_shape(graph.folder, EmbedderShape)

    def _load(self) -> None:
        """Whatever else `prepare` needs. It may raise, since no thread has started yet."""

    def _tokenized(self, request: TokenizeRequest | DetokenizeRequest) -> Tokenized:
        if isinstance(request, DetokenizeRequest):
            return Tokenized(text=self._processor.detokenize(request.tokens))
        if not isinstance(request.prompt, str):
            raise RequestError("This model takes no chat; give 'prompt' as a string.", "messages")
        return Tokenized(token_ids=self._processor.tokenize(request.prompt, request.add_special_tokens))

    def _interrupt_batches(self) -> None:
        if self.is_interruptible:
            self._interruption.request()

    def _run_until_interrupted(self, sequences: list[Tokens]) -> Outputs | None:
        return self._interruption.run(partial(self._run_graph, sequences))

    def _run_graph(self, texts: list[Tokens], options: onnxruntime.RunOptions | None = None) -> Outputs:
        size = len(texts)
        if self._graph.is_export:
            size = MAX_BATCH_SIDE if max(map(len, texts)) <= MAX_BATCH_SIDE else 1
        batches = (padded(texts[first : first + size], self._shape.pad_id) for first in range(0, len(texts), size))
        results = (self._graph.run(inputs, options) for inputs in batches)
        vectors: Outputs = np.concatenate([rows for outputs in results for rows in outputs.values()])
        if self._reruns:
            for index in np.flatnonzero(~np.isfinite(vectors).all(1)):
                (vectors[index : index + 1],) = self._in_fp32().run(padded([texts[index]], self._shape.pad_id)).values()
        return vectors


class EmbeddingEngine(PoolingEngine):
    stage_name, output_unit = "embed", "vectors"

    def prepare(self, request: Packed) -> BatchInputs | Tokenized:
        match parsed := request.decode(EmbeddingRequest | ScoreRequest | TokenizeRequest | DetokenizeRequest):
            case EmbeddingRequest():
                return self._inputs(parsed)
            case ScoreRequest():
                parsed.check()
                texts = read_apart(self._processor, parsed)
                return BatchInputs([text.tokens for text in texts], _Cosines(texts, len(parsed.queries)).add)
            case _:
                return self._tokenized(parsed)

    def _inputs(self, request: EmbeddingRequest) -> BatchInputs:
        request.check()
        sequences, most = self._processor.read(request), self._shape.dimensions
        if request.dimensions and request.dimensions > most:
            raise RequestError(f"'dimensions' may be at most {most}, the size of this model's vectors.", "dimensions")
        return BatchInputs(sequences, partial(self._embedded, request.dimensions or most))

    def _embedded(self, dimensions: int, index: int, vector: Outputs) -> Embedded:
        kept = vector[:dimensions]
        if dimensions < len(vector) and self._shape.is_normalized:
            kept = _unit(kept)
        return Embedded(index, kept.astype("<f4").tobytes())


class _Cosines:
    """Keeps the vectors of a request's queries and documents, and scores every pair when the last has come."""

    def __init__(self, texts: list[Sequence], num_queries: int) -> None:
        self._texts, self._num_queries = texts, num_queries
        self._vectors: dict[int, Outputs] = {}

    def add(self, index: int, vector: Outputs) -> list[Event]:
        self._vectors[index] = _unit(vector)
        num_documents = len(self._texts) - self._num_queries
        return [*map(self._scored, range(num_documents))] if len(self._vectors) == len(self._texts) else []

    def _scored(self, index: int) -> PairScored:
        query, document = index % self._num_queries, self._num_queries + index
        cosine = float(np.clip(self._vectors[query] @ self._vectors[document], -1, 1))
        return PairScored(index, cosine, self._texts[query].is_truncated or self._texts[document].is_truncated)


def _unit(vector: Outputs) -> Outputs:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
