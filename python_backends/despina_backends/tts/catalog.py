"""The voices of a folder or a Hugging Face repository: look one up by name, and download Piper's on demand.

Run as a program, this module does one download for `_Downloads.fetch`.
"""

import difflib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

import msgspec

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.hub import download, local_folder
from despina_backends.core.machine import interpreter
from despina_backends.tts.kokoro import KokoroFiles, find_kokoro, is_kokoro
from despina_backends.tts.text.scripts import main_language, scripts_of
from despina_wire.errors import RequestError, SetupError
from despina_wire.tts import HIGH_VOICES, LOW_VOICES

INDEX = "voices.json"

_DEFAULT, _LOW_VOICE = "en_US-ljspeech-medium", "en_US-john-medium"
"""Both were trained on recordings in the public domain."""
_KOKORO_DEFAULT, _KOKORO_LOW_VOICE = "af_heart", "am_michael"
_MAX_SUGGESTIONS = 6
_CONFIG_SUFFIX = ".onnx.json"

_T = TypeVar("_T")


class _Language(msgspec.Struct):
    code: str = ""


class _Espeak(msgspec.Struct):
    voice: str = ""


class _VoiceInfo(msgspec.Struct):
    """What we read of a voice's own JSON file, or of its entry in the index."""

    num_speakers: int
    speaker_id_map: dict[str, int] = {}
    phoneme_type: str = "espeak"
    files: dict[str, msgspec.Raw] = {}
    language: _Language = msgspec.field(default_factory=_Language)
    espeak: _Espeak = msgspec.field(default_factory=_Espeak)

    def voice_file(self, name: str, graph: Path) -> "VoiceFile":
        locale = self.language.code or self.espeak.voice
        return VoiceFile(name, graph, locale, self.num_speakers, self.speaker_id_map)


@dataclass(frozen=True)
class VoiceFile:
    name: str
    graph: Path
    """For a voice on the hub, it is within the repository until the voice is fetched."""
    locale: str
    """As `en_US`, or espeak-ng's name for the language."""
    num_speakers: int = 1
    speaker_ids: dict[str, int] = field(default_factory=dict, compare=False)

    @property
    def config(self) -> Path:
        return self.graph.with_suffix(_CONFIG_SUFFIX)

    def exists(self) -> bool:
        return self.graph.is_file() and self.config.is_file()

    def has_own_phonemizer(self) -> bool:
        return _read(self.config, _VoiceInfo).phoneme_type not in ("espeak", "text")


@dataclass(frozen=True, kw_only=True)
class KokoroVoiceFile(VoiceFile):
    """All of a model's voices have the same graph."""

    model: KokoroFiles
    styles: Path

    def exists(self) -> bool:
        return self.graph.is_file() and self.styles.is_file()

    def has_own_phonemizer(self) -> bool:
        return False


@dataclass(frozen=True)
class Speaker:
    voice: VoiceFile
    number: int | None = None
    """Within a voice that has several. `None` is that voice's default."""


class VoiceCatalog:
    def __init__(self, source: str, default_voice: str, allowed_voices: str, max_downloads: int) -> None:
        self._downloads: _Downloads | None = None
        self._refusals: dict[str, str] = {}
        local = local_folder(source)
        self.shares_graph = is_kokoro(Checkpoint(local or _download_marker(source)))
        found: Sequence[VoiceFile]
        if self.shares_graph:
            found = _of_kokoro(model := find_kokoro(source))
            self._refusals = {name.casefold(): cause for name, cause in model.refusals().items()}
        elif local:
            found = _in_folder(local)
        else:
            self._downloads = _Downloads(source, max_downloads)
            found = _in_index(self._downloads.index)
        if not found:
            raise SetupError(f"Cannot serve '{source}': it has no voice, which is a NAME.onnx with its NAME.onnx.json.")
        self._voices = {voice.name.casefold(): voice for voice in found}
        self._aliases: dict[str, Speaker] = {}
        usual, low = (_KOKORO_DEFAULT, _KOKORO_LOW_VOICE) if self.shares_graph else (_DEFAULT, _LOW_VOICE)
        try:
            self.default = self._resolve(default_voice or (usual if self._has(usual) else found[0].name))
            allowed = [voice for pattern in allowed_voices.split(",") for voice in self._matching(pattern)]
        except RequestError as error:
            raise SetupError(f"Cannot serve '{source}': {error}") from None
        is_english = self.default.voice.name.startswith(("a", "b") if self.shares_graph else "en_")
        self._aliases |= dict.fromkeys(("", "default", *HIGH_VOICES), self.default)
        self._aliases |= dict.fromkeys(
            LOW_VOICES, self._resolve(low) if is_english and self._has(low) else self.default
        )
        if self.shares_graph and is_english:  # Some of Kokoro's voices are named after OpenAI's, as af_alloy is.
            namesakes = {voice.name[3:]: Speaker(voice) for voice in found if voice.locale.startswith("en")}
            self._aliases |= {name: namesakes[name] for name in (*HIGH_VOICES, *LOW_VOICES) if name in namesakes}
        if self._downloads:
            self._downloads.allowed = {voice.graph for voice in (*allowed, *(s.voice for s in self._aliases.values()))}

    def find(self, name: str, param: str) -> Speaker:
        """`name` is VOICE, VOICE:SPEAKER or one of OpenAI's."""
        speaker = self._resolve(name, param)
        if self._downloads:
            self._downloads.check_limit(speaker.voice, param)
        return speaker

    def fetch(self, voice: VoiceFile) -> VoiceFile:
        if self._downloads:
            return self._downloads.fetch(voice)
        if not voice.exists():
            raise SetupError(f"The files of the voice '{voice.name}' are gone.")
        return voice

    def offered(self) -> list[VoiceFile]:
        """Those that the download limit cannot refuse."""
        return list(filter(self._is_offered, self._voices.values()))

    def names(self) -> list[str]:
        """List OpenAI's names, and the voices and speakers that the download limit cannot refuse."""
        names = sorted(name for name in (*HIGH_VOICES, *LOW_VOICES) if not self._has(name))
        for voice in self.offered():
            speakers = (voice.speaker_ids or range(voice.num_speakers)) if voice.num_speakers > 1 else ()
            names += [voice.name, *(f"{voice.name}:{speaker}" for speaker in speakers)]
        return names

    def remedy(self, script: str) -> str:
        """Advise on a text in a script that the chosen voice does not read."""
        language = main_language(script)
        readers = [voice for voice in self._voices.values() if script in scripts_of(voice.locale)]
        readers.sort(key=lambda voice: (not voice.locale.startswith(language), not self._is_offered(voice)))
        if not readers:
            return "the operator must serve a Piper voice of its language, since this model has none"
        has_room = self._downloads and self._downloads.has_room()
        if usable := [voice.name for voice in readers if has_room or self._is_offered(voice)]:
            return f"try {', '.join(usable[:_MAX_SUGGESTIONS])}"
        return f"the operator must add a voice such as {readers[0].name} with --allowed-voices"

    def _is_offered(self, voice: VoiceFile) -> bool:
        return not self._downloads or self._downloads.is_offered(voice)

    def _matching(self, pattern: str) -> list[VoiceFile]:
        """A folder's voices are all allowed, and the setting may be meant for another model."""
        if not (self._downloads and (pattern := pattern.strip())):
            return []
        matching = [voice for key, voice in self._voices.items() if fnmatchcase(key, pattern.casefold())]
        return matching or [self._resolve(pattern).voice]

    def _resolve(self, name: str, param: str = "voice") -> Speaker:
        if self._has(name):
            return Speaker(self._voices[name.casefold()])
        if alias := self._aliases.get(name.casefold()):
            return alias
        if cause := self._refusals.get(name.casefold()):
            raise RequestError(f"T{cause[1:]}.", param)
        voice_name, _, speaker = name.partition(":")
        if not self._has(voice_name):
            raise RequestError(f"There is no voice '{name}'; try {self._similar_names(voice_name)}.", param)
        voice = self._voices[voice_name.casefold()]
        numbers = {str(number): number for number in range(voice.num_speakers)} | voice.speaker_ids
        if speaker not in numbers:
            known = ", ".join(list(voice.speaker_ids or numbers)[:_MAX_SUGGESTIONS])
            raise RequestError(f"The voice '{voice.name}' has no speaker '{speaker}'; try {known}.", param)
        return Speaker(voice, numbers[speaker])

    def _has(self, name: str) -> bool:
        return name.casefold() in self._voices

    def _similar_names(self, name: str) -> str:
        keys = [key for key in self._voices if name.casefold() in key]
        keys = keys or difflib.get_close_matches(name.casefold(), self._voices, _MAX_SUGGESTIONS)
        if not keys:
            keys = sorted(self._voices, key=lambda key: (key != _DEFAULT.casefold(), not key.startswith("en_")))
        return ", ".join(self._voices[key].name for key in keys[:_MAX_SUGGESTIONS])


def _download_marker(source: str) -> Path:
    """A folder with Piper's index, or else with the model's config."""
    folder = download(source, [INDEX])
    return folder if (folder / INDEX).is_file() else download(source, ["config.json"])


def _of_kokoro(model: KokoroFiles) -> list[KokoroVoiceFile]:
    voices = model.voices().items()
    return [KokoroVoiceFile(path.stem, model.graph, language, model=model, styles=path) for path, language in voices]


def _in_folder(folder: Path) -> list[VoiceFile]:
    """Only what is there: a folder may hold the whole index beside a few of its voices."""
    graphs = [path for path in sorted(folder.rglob("*.onnx")) if not path.name.startswith(".")]
    return [
        _read(config, _VoiceInfo).voice_file(os.fsencode(graph.stem).decode(errors="replace"), graph)
        for graph in graphs
        if (config := graph.with_suffix(_CONFIG_SUFFIX)).exists()
    ]


def _in_index(index: Path) -> list[VoiceFile]:
    return [
        info.voice_file(name, Path(os.fsdecode(path.encode())))
        for name, info in _read(index, dict[str, _VoiceInfo]).items()
        for path in info.files
        if path.endswith(".onnx")
    ]


def _read(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


class _Downloads:
    """The voices in the hub's cache, with a limit on how many requests may add. It is thread-safe.

    It counts the files in the cache, so the limit outlasts restarts.
    """

    def __init__(self, source: str, limit: int) -> None:
        self._source = source
        self._limit = limit
        self.index = download(source, [INDEX]) / INDEX
        self.allowed: set[Path] = set()
        """The graphs that the limit does not count."""
        self._lock = threading.RLock()
        self._in_progress: set[Path] = set()

    def is_offered(self, voice: VoiceFile) -> bool:
        return voice.graph in self.allowed or self._cached(voice) is not None

    def has_room(self, *uncounted: Path) -> bool:
        with self._lock:
            cached = {path.relative_to(each) for each in self._snapshots() for path in each.rglob("*.onnx")}
            return len((cached | self._in_progress).difference(self.allowed, uncounted)) < self._limit

    def check_limit(self, voice: VoiceFile, param: str) -> None:
        if not (self.is_offered(voice) or self.has_room(voice.graph)):  # Its own download may be under way.
            raise RequestError(
                f"The voice '{voice.name}' is not on this server, which downloads at most {self._limit} on request; "
                "use one that /v1/audio/voices lists, or have the operator add it with --allowed-voices.",
                param,
            )

    def fetch(self, voice: VoiceFile) -> VoiceFile:
        """Download in a child process, because Triton's stub cannot write a name beyond ASCII, as some voices have."""
        if cached := self._cached(voice):
            return cached
        with self._lock:
            self.check_limit(voice, "voice")
            self._in_progress.add(voice.graph)
        # With the index, which the next start looks for in the newest snapshot.
        arguments = [self._source, INDEX, str(voice.graph), str(voice.config)]
        try:
            command = [interpreter(), "-P", "-X", "utf8", "-m", __name__, *arguments]
            result = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=False)
        finally:
            with self._lock:
                self._in_progress.discard(voice.graph)
        if cached := self._cached(voice):
            return cached
        cause = result.stdout.strip().rpartition("cannot be downloaded: ")[2] or "the hub does not have its files."
        raise SetupError(f"The voice '{voice.name}' cannot be downloaded: {cause}")

    def _cached(self, voice: VoiceFile) -> VoiceFile | None:
        """A mirror gives files from its newest commit, so voices with no pin may lie in several snapshots."""
        copies = (replace(voice, graph=snapshot / voice.graph) for snapshot in self._snapshots())
        return next(filter(VoiceFile.exists, copies), None)

    def _snapshots(self) -> list[Path]:
        is_pinned = "@" in self._source
        return [self.index.parent] if is_pinned else sorted(self.index.parents[1].iterdir())


if __name__ == "__main__":
    try:
        download(sys.argv[1], sys.argv[2:])
    except SetupError as error:
        print(error)
        sys.exit(1)
