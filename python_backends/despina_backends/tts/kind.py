"""The `speech` kind of model: a collection of Piper voices, or Kokoro, in the speak stage."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Never

from msgspec import Meta

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.hub import local_folder
from despina_backends.core.kind import ModelKind, Prepared, StageSpec, pulling
from despina_backends.core.options import Positive, stage_options
from despina_backends.runtime.builder import build_in_child
from despina_backends.tts.kokoro import is_kokoro
from despina_wire.base import Record
from despina_wire.errors import SetupError

if TYPE_CHECKING:
    from despina_backends.tts.catalog import VoiceCatalog, VoiceFile

_SHOWN_FAULTS = 4


class SpeakOptions(Record, kw_only=True):
    checkpoint: str
    voice: str = ""
    """The default one."""
    allowed_voices: str = ""
    """Names or patterns, separated by commas. These and the default ones may always be downloaded."""
    max_voice_downloads: Annotated[int, Meta(ge=0)] = 8
    """Of the others, in the hub's cache. Each takes up to 140 MB."""
    max_voices: Positive = 4
    """In memory at once."""
    max_requests: Positive = 256
    threads: Positive | None = None

    def open_catalog(self) -> "VoiceCatalog":
        from despina_backends.tts.catalog import VoiceCatalog

        return VoiceCatalog(self.checkpoint, self.voice, self.allowed_voices, self.max_voice_downloads)


def _has_voices(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    return (folder / "voices.json").is_file() or any(folder.glob("*.onnx.json")) or is_kokoro(checkpoint)


def _graph_specs(_source: str, _context_length: int | None) -> list[Never]:
    raise SetupError("A voice has no graph to export: it comes as one, and runs on the CPU.")


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    """Download the default voice. This runs outside the speak stage, so it must not import Piper, which is GPL."""
    from despina_backends.tts.catalog import KokoroVoiceFile

    catalog = stage_options(source, parameters, "speak", SpeakOptions).open_catalog()
    default = catalog.fetch(catalog.default.voice)
    if pulling.get():
        _pull_voices(catalog)
    # Piper's collection on the hub keeps its id, by which the stage fetches other voices when they are asked for.
    folder = default.model.folder if isinstance(default, KokoroVoiceFile) else local_folder(source)
    return Prepared(str(folder or source), default.graph.stat().st_size)


def _pull_voices(catalog: "VoiceCatalog") -> None:
    """One that fails keeps no other from being fetched."""
    faults = []
    for voice in catalog.offered():
        try:
            if (file := catalog.fetch(voice)).has_own_phonemizer():
                build_in_child(f"the phonemizer of '{voice.name}'", partial(_load_voice, file), file.graph.parent)
        except SetupError as error:
            faults.append(str(error))
    if faults:
        raise SetupError(" ".join(faults[:_SHOWN_FAULTS]))


def _load_voice(file: "VoiceFile", _folder: Path) -> None:
    """Such a phonemizer may download a model of its own when it is first used."""
    from despina_backends.tts.voice import Voice

    Voice(file, threads=1)


SPEECH = ModelKind(
    name="speech",
    description="Piper voices, Kokoro",
    matches=_has_voices,
    marker_files=("voices.json",),
    stages=(StageSpec("speak", "despina_backends.stages.speak:SpeakStage", SpeakOptions),),
    jobs=("speech",),
    joins_chat="after",
    prepare=_prepare,
    graph_specs=_graph_specs,
)
