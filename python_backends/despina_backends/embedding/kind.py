"""The `embeddings` and `classification` kinds of model, in the embed and classify stages."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from despina_backends.core.kind import ModelKind, Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, Positive, stage_options
from despina_backends.embedding.config import GENERAL_FILE, EmbeddingConfig, is_classifier, load_embedding_config
from despina_backends.llm.options import ContextLength
from despina_backends.runtime.placement import Placement, place
from despina_backends.runtime.spec import CpuSettings, ExportSettings, GraphBuilder, GraphSpec
from despina_wire.errors import SetupError

DEFAULT_CONTEXT_LENGTH = 4096
"""Attention's scores take a gigabyte at this length, and four times that at twice the length."""


class EmbedOptions(DeviceOptions, kw_only=True):
    context_length: ContextLength = DEFAULT_CONTEXT_LENGTH
    """The model's own limit holds if that is lower."""
    max_queued: Annotated[int, Meta(ge=0)] = 256
    batch_tokens: Positive | None = None
    """Counting padding."""


def embedder_spec(config: EmbeddingConfig) -> GraphSpec:
    return GraphSpec(
        name="classifier" if config.scores_pairs else "embedder",
        format=5,
        source=config.checkpoint.folder,
        config=[config.checkpoint.read("config.json"), config.digest()],
        weights=config.checkpoint.weight_files(),
        builder=partial(_builder, config),
        cpu=CpuSettings(libraries=("torch", "transformers"), is_fused=False),
        # T5 clamps what overflows, so in half precision it would give a wrong vector with no sign of that.
        export=ExportSettings(precisions=("fp32",)) if config.is_t5 else ExportSettings(),
    )


def _builder(config: EmbeddingConfig) -> GraphBuilder:
    from despina_backends.embedding.build import EmbedderBuilder

    return EmbedderBuilder(config)


def _prepare_graph(spec: GraphSpec, placement: Placement) -> Prepared:
    from despina_backends.runtime.cpu import find_cpu_graph
    from despina_backends.runtime.graph import prepare_graph

    if placement.is_accelerated and placement.precision != "fp32" and not placement.demands_tensorrt:
        find_cpu_graph(spec)  # A text that overflows runs on it, and no request should wait for a build.
    return prepare_graph(spec, placement)


def _prepare_embedder(source: str, parameters: dict[str, str]) -> Prepared:
    placement = place(stage_options(source, parameters, "embed", EmbedOptions), quantizes=False)
    return _prepare_graph(embedder_spec(load_embedding_config(source)), placement)


def _prepare_classifier(source: str, parameters: dict[str, str]) -> Prepared:
    """One with no graph runs in torch. Its stage meets the cause again, and reports it."""
    from despina_backends.llm.tokenizer import find_tokenizer
    from despina_backends.runtime.graph import count_weights, stage_memory

    placement = place(stage_options(source, parameters, "classify", EmbedOptions), quantizes=False)
    spec = embedder_spec(config := load_embedding_config(source))
    if config.template_variables is not None:
        find_tokenizer(config.checkpoint)  # It has the names of the special tokens, for the template.
    if placement.runner != "torch":
        try:
            return _prepare_graph(spec, placement)
        except SetupError:
            if placement.demands_tensorrt:
                raise
    prepared = Prepared(str(spec.source))
    prepared.include(stage_memory(4 * count_weights(spec.weights), placement))
    return prepared


def _graph_specs(source: str, _context_length: int | None) -> list[GraphSpec]:
    return [embedder_spec(load_embedding_config(source))]


EMBEDDINGS = ModelKind(
    name="embeddings",
    description="sentence-transformers (which have a modules.json)",
    matches=lambda checkpoint: (checkpoint.folder / "modules.json").is_file(),
    marker_files=("modules.json",),
    stages=(StageSpec("embed", "despina_backends.stages.embed:EmbedStage", EmbedOptions),),
    jobs=("embedding",),
    prepare=_prepare_embedder,
    graph_specs=_graph_specs,
)

CLASSIFICATION = ModelKind(
    name="classification",
    description="sequence classifiers, cross-encoders",
    matches=is_classifier,
    marker_files=("modules.json", GENERAL_FILE),
    stages=(StageSpec("classify", "despina_backends.stages.classify:ClassifyStage", EmbedOptions),),
    jobs=("score", "classify"),
    prepare=_prepare_classifier,
    graph_specs=_graph_specs,
)
