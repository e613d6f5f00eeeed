"""The kinds of model that Despina serves. A new kind is its own package, an entry in `KINDS`, and its route."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from despina_backends.asr.kind import TRANSCRIPTION
from despina_backends.core.checkpoint import Checkpoint, find_config
from despina_backends.core.disk_cache import keep_held
from despina_backends.core.kind import ModelKind, Prepared, pulling
from despina_backends.core.quantized.config import READABLE, UnknownQuantizationError, read_quantization
from despina_backends.diffusion.kind import IMAGES
from despina_backends.embedding.kind import CLASSIFICATION, EMBEDDINGS
from despina_backends.llm.kind import CHAT
from despina_backends.omni.kind import AUDIO, OMNI
from despina_backends.tts.kind import SPEECH
from despina_backends.turn.kind import SILERO, TURN_DETECTION
from despina_backends.vision.kind import VISION
from despina_wire.errors import SetupError

if TYPE_CHECKING:
    from despina_backends.runtime.spec import GraphSpec

Kind: TypeAlias = ModelKind["GraphSpec"]

KINDS: list[Kind] = [
    TURN_DETECTION,
    IMAGES,
    SPEECH,
    CLASSIFICATION,
    EMBEDDINGS,
    TRANSCRIPTION,
    OMNI,
    AUDIO,
    VISION,
    CHAT,
]
"""The first that matches a checkpoint serves it, so the more specific come first."""

KINDS_BY_NAME = {kind.name: kind for kind in KINDS}
STAGES = {stage.name: stage for kind in KINDS for stage in kind.stages}


def kind_of(source: str, *, reads_weights: bool = True) -> Kind:
    """Downloads only small files, and none for a model that was served before."""
    if source == SILERO:
        return TURN_DETECTION
    marker_files = ["config.json", *(name for kind in KINDS for name in kind.marker_files)]
    checkpoint = find_config(source, marker_files)
    config = checkpoint.read("config.json")
    if kind := next((kind for kind in KINDS if kind.matches(checkpoint)), None):
        if reads_weights:
            _check_quantization(source, checkpoint, kind)
        return kind
    if not config:
        raise SetupError(f"Cannot serve '{source}': it has no config.json and no {IMAGES.marker_files[0]}.")
    *others, last = (kind.description for kind in reversed(KINDS))
    served = f"{', '.join(others)} and {last}"
    raise SetupError(f"Cannot serve '{source}': it is a {config['architectures'][0]}, and only {served} are served.")


def _check_quantization(source: str, checkpoint: Checkpoint, kind: Kind) -> None:
    try:
        quantization = read_quantization(checkpoint.read("config.json"))
    except UnknownQuantizationError as name:
        remedy = f"give the original, or one in {READABLE}"
        raise SetupError(
            f"Cannot serve '{source}': it is quantized with {name}, which is not read; {remedy}."
        ) from None
    if quantization and (CHAT not in (kind, *kind.bases) or checkpoint.is_encoder_decoder()):
        cause = f"it is quantized with {quantization.method}, which is read only for causal language models"
        raise SetupError(f"Cannot serve '{source}': {cause}; give the original.")


def kind_for_jobs(jobs: Iterable[str]) -> Kind:
    """The kind of an ensemble, from its `jobs` parameter. Jobs that a kind shares with its base tell nothing."""
    for kind in KINDS:
        if {*kind.jobs, *kind.optional_jobs}.difference(kind.extends.jobs if kind.extends else ()).intersection(jobs):
            return kind
    return CHAT


def prepare(source: str, ensemble_jobs: list[str], parameters: dict[str, str]) -> Prepared:
    """Download and build a checkpoint, for an ensemble that does these jobs."""
    kind = kind_of(source, reads_weights=not parameters.get("generate.engine_url"))
    if kind is not kind_for_jobs(ensemble_jobs):
        cause = f"it belongs in an ensemble like '{kind.name}'"
        raise SetupError(f"Cannot serve '{source}' for {ensemble_jobs[0]}: {cause}.")
    return kind.prepare(source, parameters)


def pull(source: str, ensemble_jobs: list[str], parameters: dict[str, str]) -> Prepared:
    """The same, with all that requests would fetch, and for a start that may be months away."""
    token = pulling.set(True)
    try:
        prepared = prepare(source, ensemble_jobs, parameters)
    finally:
        pulling.reset(token)
    checkpoint = Checkpoint(Path(prepared.checkpoint))
    # A GGUF model's folder is itself in the cache.
    keep_held(next(iter(checkpoint.weight_files()), checkpoint.folder) if checkpoint.is_gguf else checkpoint.folder)
    return prepared


def graph_specs(source: str, context_length: int | None) -> Sequence["GraphSpec"]:
    """Download a checkpoint, and list the graphs that can be exported."""
    return kind_of(source).graph_specs(source, context_length)
