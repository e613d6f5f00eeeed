"""The `transcription` kind of model: Whisper, in the hear stage."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Meta

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.kind import ModelKind, Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, stage_options
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import CpuSettings, GraphBuilder, GraphSpec

_CPU_PRECISIONS = ("int8", "int4", "fp32")


class HearOptions(DeviceOptions, kw_only=True):
    max_queued: Annotated[int, Meta(ge=0)] = 256


def whisper_specs(checkpoint: Checkpoint) -> tuple[GraphSpec, GraphSpec]:
    """The encoder's and the decoder's. The second has only an export: the first's CPU graph holds both networks."""
    encoder = GraphSpec(
        name="encoder",
        format=6,
        source=checkpoint.folder,
        config=[checkpoint.read("config.json"), checkpoint.read("generation_config.json").get("alignment_heads")],
        weights=checkpoint.weight_files(),
        builder=partial(_builder, checkpoint, is_decoder=False),
        cpu=CpuSettings(precisions=_CPU_PRECISIONS, kernel_precisions=_CPU_PRECISIONS),
    )
    return encoder, replace(encoder, name="decoder", builder=partial(_builder, checkpoint, is_decoder=True))


def _builder(checkpoint: Checkpoint, *, is_decoder: bool) -> GraphBuilder:
    from despina_backends.asr.build import DecoderExporter, WhisperBuilder

    return (DecoderExporter if is_decoder else WhisperBuilder)(checkpoint)


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.asr.model import prepare_whisper

    placement = place(stage_options(source, parameters, "hear", HearOptions))
    return prepare_whisper(*whisper_specs(find_checkpoint(source)), placement)


TRANSCRIPTION = ModelKind(
    name="transcription",
    description="Whisper",
    matches=lambda checkpoint: checkpoint.read("config.json").get("model_type") == "whisper",
    stages=(StageSpec("hear", "despina_backends.stages.hear:HearStage", HearOptions),),
    jobs=("transcription",),
    joins_chat="before",
    prepare=_prepare,
    graph_specs=lambda source, _: whisper_specs(find_checkpoint(source)),
)
