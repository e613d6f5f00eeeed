"""The `vision` kind of model: a language model with a vision encoder, which runs in the see stage."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.kind import GIB, ModelKind, Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, stage_options
from despina_backends.llm.kind import CHAT, GENERATE, PROMPT
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import CpuSettings, GraphBuilder, GraphSpec


class SeeOptions(DeviceOptions, kw_only=True):
    max_queued: Annotated[int, Meta(ge=0)] = 256
    embedding_cache_mb: Annotated[int, Meta(ge=0)] = 64
    engine_url: str = ""
    """If it is set, images go past this stage, and no encoder is loaded."""


def vision_encoder_spec(checkpoint: Checkpoint) -> GraphSpec:
    return GraphSpec(
        name="vision_encoder",
        format=4,
        source=checkpoint.folder,
        config=checkpoint.read("config.json"),
        weights=checkpoint.weight_files(),
        builder=partial(_builder, checkpoint),
        # With a thousand rows in each matmul, four bits would be no faster than eight.
        cpu=CpuSettings(precisions=("int8", "fp32"), kernel_precisions=("int8",), spins=False),
    )


def _builder(checkpoint: Checkpoint) -> GraphBuilder:
    from despina_backends.vision.build import VisionEncoderBuilder

    return VisionEncoderBuilder(checkpoint)


def takes_images(checkpoint: Checkpoint) -> bool:
    """Any other model that has a vision encoder is of the chat kind."""
    if not checkpoint.has_vision_encoder():
        return False
    from despina_backends.vision.families import why_text_only

    return not why_text_only(checkpoint)


def _download(source: str) -> Checkpoint:
    from despina_backends.vision.families import load_processor

    checkpoint = find_checkpoint(source)
    load_processor(checkpoint)
    return checkpoint


def _graph_specs(source: str, context_length: int | None) -> list[GraphSpec]:
    return [vision_encoder_spec(_download(source)), *CHAT.graph_specs(source, context_length)]


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.llm.weight_size import OMNI_VISION
    from despina_backends.runtime.graph import prepare_graph

    options = stage_options(source, parameters, "see", SeeOptions)
    prepared = CHAT.prepare(source, parameters)  # First, since it may refuse the model before it is downloaded.
    if options.engine_url:
        return prepared
    spec = vision_encoder_spec(_download(source))
    prepared.include(prepare_graph(spec, place(options), prefix=OMNI_VISION))
    return prepared


VISION = ModelKind(
    name="vision",
    description="vision models",
    matches=takes_images,
    stages=(PROMPT, StageSpec("see", "despina_backends.stages.see:SeeStage", SeeOptions), GENERATE),
    jobs=(*CHAT.jobs, "vision"),
    extends=CHAT,
    prepare=_prepare,
    graph_specs=_graph_specs,
    gpu_estimate_bytes=6 * GIB,
    work_bytes=GIB,
)
