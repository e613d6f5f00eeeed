"""Two kinds of model: `audio`, a vision model that hears too, and `omni`, which also has a talker and a vocoder."""

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.kind import GIB, ModelKind, Prepared, StageSpec
from despina_backends.core.options import stage_options
from despina_backends.llm.models.families import hidden_layer
from despina_backends.omni.audio.spec import ListenOptions, audio_encoder_spec
from despina_backends.omni.talker.spec import TALK, prepare_talker, talker_specs
from despina_backends.omni.vocoder.spec import VOCODE, prepare_vocoder, vocoder_specs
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
    from despina_backends.llm.weight_size import OMNI_AUDIO
    from despina_backends.runtime.graph import prepare_graph

    options = stage_options(source, parameters, "listen", ListenOptions)
    if options.engine_url:
        raise SetupError(f"--engine-url cannot serve '{source}', whose encoders give embeddings; leave it out.")
    prepared = VISION.prepare(source, parameters)
    prepared.include(prepare_graph(audio_encoder_spec(find_checkpoint(source)), place(options), prefix=OMNI_AUDIO))
    return prepared


LISTEN = StageSpec("listen", "despina_backends.stages.listen:ListenStage", ListenOptions)

AUDIO = ModelKind(
    name="audio",
    description="Qwen-Omni's thinkers",
    matches=hears,
    stages=(VISION.stages[0], LISTEN, *VISION.stages[1:]),
    jobs=(*VISION.jobs, "audio"),
    extends=VISION,
    prepare=_prepare,
    graph_specs=_graph_specs,
    gpu_estimate_bytes=20 * GIB,
    work_bytes=GIB,
)


def speaks(checkpoint: Checkpoint) -> bool:
    return hears(checkpoint) and hidden_layer(checkpoint.read("config.json")) is not None


def _graph_specs_with_voice(source: str, context_length: int | None) -> list[GraphSpec]:
    others, checkpoint = _graph_specs(source, context_length), find_checkpoint(source)
    return [*others, *talker_specs(checkpoint, context_length), *vocoder_specs(checkpoint)]


def _prepare_with_voice(source: str, parameters: dict[str, str]) -> Prepared:
    prepared = _prepare(source, parameters)
    prepared.include(prepare_talker(source, parameters))
    prepared.include(prepare_vocoder(source, parameters))
    return prepared


OMNI = ModelKind(
    name="omni",
    description="Qwen-Omni",
    matches=speaks,
    stages=(*AUDIO.stages, TALK, VOCODE),
    voice_stages=(TALK, VOCODE),
    jobs=(*AUDIO.jobs, "voice"),
    extends=AUDIO,
    prepare=_prepare_with_voice,
    graph_specs=_graph_specs_with_voice,
    gpu_estimate_bytes=24 * GIB,
    work_bytes=GIB,
)
