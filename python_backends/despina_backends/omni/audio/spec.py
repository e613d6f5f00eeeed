"""The listen stage's options, and the audio encoder's `GraphSpec`."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.runtime.spec import CpuSettings, GraphBuilder, GraphSpec
from despina_backends.vision.kind import SeeOptions


class ListenOptions(SeeOptions, kw_only=True):
    embedding_cache_mb: Annotated[int, Meta(ge=0)] = 256
    """Ten minutes or more."""


def audio_encoder_spec(checkpoint: Checkpoint) -> GraphSpec:
    return GraphSpec(
        name="audio_encoder",
        format=1,
        source=checkpoint.folder,
        config=checkpoint.read("config.json"),
        weights=checkpoint.weight_files(),
        builder=partial(_builder, checkpoint),
        cpu=CpuSettings(precisions=("int8", "fp32"), kernel_precisions=("int8",), spins=False),
    )


def _builder(checkpoint: Checkpoint) -> GraphBuilder:
    from despina_backends.omni.audio.build import AudioEncoderBuilder

    return AudioEncoderBuilder(checkpoint)
