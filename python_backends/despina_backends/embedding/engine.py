"""The embedding engine: tokenizes each request's texts, and reports the batching loop's outputs as vectors."""

from functools import cache, partial

import numpy as np

from despina_backends.core.batching import BatchingEngine, BatchInputs, Outputs, Tokens
from despina_backends.embedding.config import MAX_BATCH_SIDE, EmbedderShape, load_embedding_config
from despina_backends.embedding.input_processor import EmbeddingInputProcessor, padded
from despina_backends.embedding.kind import EmbedOptions, embedder_spec
from despina_backends.llm.tokenizer import read_tokenizer
from despina_backends.runtime.cpu import CpuSession, find_cpu_graph
from despina_backends.runtime.graph import open_graph
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import read_shape
from despina_wire.embedding import Embedded, EmbeddingRequest
from despina_wire.errors import RequestError
from despina_wire.events import Described, Tokenized
from despina_wire.packing import Packed
from despina_wire.requests import DetokenizeRequest, TokenizeRequest

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 8192
"""More is no faster on a CPU, and keeps a new request waiting longer."""


class EmbeddingEngine(BatchingEngine):
    stage_name, output_unit = "embed", "vectors"

    def __init__(self, options: EmbedOptions) -> None:
        config = load_embedding_config(options.checkpoint)
        spec, placement = embedder_spec(config), place(options, quantizes=False)
        self._graph = open_graph(spec, placement)
        self._runs_on = self._graph.report("embed")
        self._reruns = self._runs_on.precision == "fp16" and not placement.demands_tensorrt
        # It holds the weights a second time, so it opens only when a text overflows.
        self._in_fp32 = cache(lambda: CpuSession(find_cpu_graph(spec), spec.cpu, placement))
        self._shape = shape = read_shape(self._graph.folder, EmbedderShape)
        tokenizer = read_tokenizer(self._graph.folder)
        context_length = min(shape.context_length, options.context_length)
        self._input_processor = EmbeddingInputProcessor(tokenizer, config.prompt, shape.vocab_size, context_length)
        batch_tokens = _CPU_BATCH_TOKENS if self._runs_on.device == "cpu" else _GPU_BATCH_TOKENS
        super().__init__(self._embed, options.batch_tokens or batch_tokens, options.max_queued)

    def describe(self) -> Described:
        return Described.of(self._input_processor.context_length, self._runs_on)

    def prepare(self, request: Packed) -> BatchInputs | Tokenized:
        match parsed := request.decode(EmbeddingRequest | TokenizeRequest | DetokenizeRequest):
            case TokenizeRequest(prompt=str(text)):
                return Tokenized(token_ids=self._input_processor.tokenize(text, parsed.add_special_tokens))
            case TokenizeRequest():
                raise RequestError("An embedding model has no chat template; give 'prompt' as a string.", "messages")
            case DetokenizeRequest():
                return Tokenized(text=self._input_processor.detokenize(parsed.tokens))
            case _:
                return self._inputs(parsed)

    def _inputs(self, request: EmbeddingRequest) -> BatchInputs:
        request.check()
        sequences, most = self._input_processor.read(request), self._shape.dimensions
        if request.dimensions and request.dimensions > most:
            raise RequestError(f"'dimensions' may be at most {most}, the size of this model's vectors.", "dimensions")
        return BatchInputs(sequences, partial(self._embedded, request.dimensions or most))

    def _embed(self, texts: list[Tokens]) -> Outputs:
        size = len(texts)
        if self._graph.is_export:
            size = MAX_BATCH_SIDE if max(map(len, texts)) <= MAX_BATCH_SIDE else 1
        batches = (padded(texts[first : first + size], self._shape.pad_id) for first in range(0, len(texts), size))
        vectors: Outputs = np.concatenate([rows for inputs in batches for rows in self._graph.run(inputs).values()])
        if self._reruns:
            for index in np.flatnonzero(~np.isfinite(vectors).all(1)):
                (vectors[index : index + 1],) = self._in_fp32().run(padded([texts[index]], self._shape.pad_id)).values()
        return vectors

    def _embedded(self, dimensions: int, index: int, vector: Outputs) -> Embedded:
        kept = vector[:dimensions]
        if dimensions < len(vector) and self._shape.is_normalized:
            kept = kept / max(float(np.linalg.norm(kept)), 1e-12)
        return Embedded(index, kept.astype("<f4").tobytes())
