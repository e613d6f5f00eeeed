"""Kokoro, as its ONNX release lays it out: one graph, a table of styles for each voice, and phonemes of its own."""

# ruff: noqa: RUF001

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.hub import download, local_folder
from despina_wire.errors import SetupError

RELEASE = "onnx-community/Kokoro-82M-v1.0-ONNX"
SAMPLE_RATE = 24_000
MAX_TOKENS, STYLE_SIZE = 510, 256
"""A voice has one style for each length of a phrase."""

LANGUAGES = {"a": "en-us", "b": "en-gb", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br"}
"""By the first letter of a voice's name."""
ESPEAK_NAMES = {"en-gb": "en"}
"""For the languages that espeak-ng calls otherwise."""
_OTHER_PHONEMES = {"j": "Japanese", "z": "Chinese"}
"""These were trained on what other phonemizers write."""

_GRAPH, _TOKENIZER, _VOICES = "onnx/model.onnx", "tokenizer.json", "voices/*.bin"
_VOICE_NAME = re.compile(r"([a-z])[fm](_.*)?", re.IGNORECASE)

_UNITS = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "ɔɪ": "Y", "dʒ": "ʤ", "tʃ": "ʧ"}
_ENGLISH = _UNITS | {"e": "A", "o": "ɔ", "ɐ": "ə", "ɚ": "əɹ", "r": "ɹ", "ɾ": "T", "ʔ": "t", "ɬ": "l", "x": "k"}
_ENGLISH |= {"ç": "k", "ʲ": "", "\u0303": "", "ʔn\u0329": "tn", "ʔˌn\u0329": "tn"}
_ELSEWHERE = _UNITS | {"oʊ": "O", "əʊ": "Q", "ʲ": ""}
_SPELLINGS = {
    "en-us": _ENGLISH | {"oʊ": "O", "ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ɪə": "iə", "ɪʲə": "iə", "ɪʲɚ": "iəɹ", "ː": ""},
    "en-gb": _ENGLISH | {"əʊ": "Q", "eə": "ɛː", "iə": "ɪə", "iʲə": "ɪə"},
    "fr": _ELSEWHERE | {"dʒ": "dʒ", "tʃ": "tʃ"},
    "it": _ELSEWHERE | {"ts": "ʦ", "dz": "ʣ", "ss": "S", "aʊ": "aʊ"},
    "pt-br": _ELSEWHERE | {"ɐ\u0303": "ɐ\u0303", "ɐ": "æ", "h": "x"},
}
"""How Kokoro spells what espeak-ng writes. Piper's espeak-ng marks no ties, so a pair is known by its letters.

It is also newer than the one that Kokoro was trained with, which wrote no glides, and some letters otherwise.
"""
_IN_CONTEXT = {
    "en": (
        (r"(?<![ˈˌʲ])ə(?=l(?![ˈˌaeiouæɐɑɒɔəɚɛɜɪʊʌᵻ]))", "ᵊ"),  # A syllabic l, as in "pixel".
        (r"(?<![ʔˌ])(\w)\u0329", r"ᵊ\1"),
    ),
    "it": ((r"(?<![aeiouɛɔɪʊr])ɾ|ɾ(?![ˈˌaeiouɛɔɪʊ])", "r"),),
    "pt": (
        (r"(?:(?<=\u0303)|(?<=eɪ))[nm](?![ˈˌaeiouɐɛɔɪʊjpb])", "ŋ"),
        (r"(?<![aeiouɐɛɔ\u0303])ɪ(?=s?\b)", "y"),
        (r"(?<=[iou])\u0303(?=[ŋm])", ""),
        (r"e\u0303", "eɪ"),
        (r"(?<=[pbtdkɡfv])ɾ|ɾ\b", "r"),
        (r"ɾ(?=[pbtdkɡfvszʃʒmnl])", "ɾə"),
    ),
}


@dataclass(frozen=True)
class KokoroFiles:
    folder: Path

    @property
    def graph(self) -> Path:
        return self.folder / _GRAPH

    def vocabulary(self) -> dict[str, int]:
        return dict(Checkpoint(self.folder).read(_TOKENIZER).get("model", {}).get("vocab", {}))

    def voices(self) -> dict[Path, str]:
        """Each file of styles that can be spoken, with its language."""
        languages = {path: LANGUAGES.get(_letter(path.stem)) for path in sorted(self.folder.glob(_VOICES))}
        return {path: language for path, language in languages.items() if language}

    def refusals(self) -> dict[str, str]:
        """For each of the other voices, why it cannot."""
        names = (path.stem for path in self.folder.glob(_VOICES) if not path.name.startswith("."))
        return {name: _why_not(name) for name in names if _letter(name) not in LANGUAGES}


def is_kokoro(checkpoint: Checkpoint) -> bool:
    config = checkpoint.read("config.json")
    return config.get("model_type") == "style_text_to_speech_2" or {"istftnet", "plbert"} <= config.keys()


def find_kokoro(source: str) -> KokoroFiles:
    """All voices are fetched, at half a megabyte each. The graph is, once the rest has shown that it can speak."""
    local, wanted = local_folder(source), ["config.json", _TOKENIZER, _VOICES]
    files = KokoroFiles(local or download(source, wanted))
    if not files.vocabulary():
        _refuse(source, f"it is Kokoro, whose PyTorch weights are not read; serve {RELEASE}, or a copy of all of that")
    if "ᵊ" not in files.vocabulary():
        _refuse(source, f"its phonemes are not those of Kokoro 1.0; serve {RELEASE}")
    if refusals := {} if files.voices() else files.refusals():
        _refuse(source, min(refusals.values()))
    if not files.voices():
        remedy = f"give a folder with its files and the voices folder of {RELEASE}, which a mirror may leave out"
        _refuse(source, f"it is Kokoro, but has no voices ({_VOICES}); {remedy}")
    files = KokoroFiles(local or download(source, [*wanted, _GRAPH]))
    if not files.graph.is_file():
        _refuse(source, f"it is Kokoro, but has no {_GRAPH}")
    return files


def respell(phonemes: str, language: str) -> str:
    """From espeak-ng's IPA, decomposed as Piper gives it, to the letters that Kokoro was trained on."""
    phonemes = phonemes.replace("c\u0327", "ç")
    for pattern, replacement in _IN_CONTEXT.get(language[:2], ()):
        phonemes = re.sub(pattern, replacement, phonemes)
    spellings = _SPELLINGS.get(language, _ELSEWHERE)
    return re.sub("|".join(sorted(spellings, key=len, reverse=True)), lambda found: spellings[found[0]], phonemes)


def _letter(voice: str) -> str:
    return match[1].lower() if (match := _VOICE_NAME.fullmatch(voice)) else ""


def _why_not(voice: str) -> str:
    if language := _OTHER_PHONEMES.get(_letter(voice)):
        return f"the voice '{voice}' needs Kokoro's own {language} phonemizer, which Despina lacks; use a Piper voice"
    return f"the name of the voice '{voice}' tells no language; start it as Kokoro's own do, such as af_ or bm_"


def _refuse(source: str, cause: str) -> NoReturn:
    raise SetupError(f"Cannot serve '{source}': {cause}.")
