"""The `embeddings` kind of model: sentence-transformers, in the embed stage."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from despina_backends.core.kind import ModelKind, Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, Positive, stage_options
from despina_backends.embedding.config import EmbeddingConfig, load_embedding_config
from despina_backends.llm.options import ContextLength
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import CpuSettings, ExportSettings, GraphBuilder, GraphSpec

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
        name="embedder",
        format=3,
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


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.runtime.cpu import find_cpu_graph
    from despina_backends.runtime.graph import prepare_graph

    placement = place(stage_options(source, parameters, "embed", EmbedOptions), quantizes=False)
    spec = embedder_spec(load_embedding_config(source))
    if placement.is_accelerated and placement.precision != "fp32" and not placement.demands_tensorrt:
        find_cpu_graph(spec)  # A text that overflows runs on it, and no request should wait for a build.
    return prepare_graph(spec, placement)


EMBEDDINGS = ModelKind(
    name="embeddings",
    description="sentence-transformers (which have a modules.json)",
    matches=lambda checkpoint: (checkpoint.folder / "modules.json").is_file(),
    marker_files=("modules.json",),
    stages=(StageSpec("embed", "despina_backends.stages.embed:EmbedStage", EmbedOptions),),
    jobs=("embedding",),
    prepare=_prepare,
    graph_specs=lambda source, _: [embedder_spec(load_embedding_config(source))],
)
