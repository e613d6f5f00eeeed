"""The `omni` kind of model: a vision model that hears too, through an audio encoder in the listen stage."""

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.kind import GIB, ModelKind, Prepared, StageSpec
from despina_backends.core.options import stage_options
from despina_backends.omni.audio.spec import ListenOptions, audio_encoder_spec
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import GraphSpec
from despina_backends.vision.kind import VISION, takes_images
from despina_wire.errors import SetupError

_FAMILIES = ("qwen2_5_omni", "qwen3_omni_moe")


def hears(checkpoint: Checkpoint) -> bool:
    """A thinker that was saved alone does too."""
    family = str(checkpoint.read("config.json").get("model_type")).removesuffix("_thinker")
    return family in _FAMILIES and takes_images(checkpoint)


def _graph_specs(source: str, context_length: int | None) -> list[GraphSpec]:
    others = VISION.graph_specs(source, context_length)
    return [audio_encoder_spec(find_checkpoint(source)), *others]


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.runtime.graph import prepare_graph

    options = stage_options(source, parameters, "listen", ListenOptions)
    if options.engine_url:
        raise SetupError(f"--engine-url cannot serve '{source}', whose encoders give embeddings; leave it out.")
    prepared = VISION.prepare(source, parameters)
    prepared.include(prepare_graph(audio_encoder_spec(find_checkpoint(source)), place(options), shares_weights=True))
    return prepared


LISTEN = StageSpec("listen", "despina_backends.stages.listen:ListenStage", ListenOptions)

OMNI = ModelKind(
    name="omni",
    description="Qwen-Omni",
    matches=hears,
    stages=(VISION.stages[0], LISTEN, *VISION.stages[1:]),
    jobs=(*VISION.jobs, "audio"),
    extends=VISION,
    prepare=_prepare,
    graph_specs=_graph_specs,
    gpu_estimate_bytes=20 * GIB,
    work_bytes=GIB,
)
