"""Load voices and synthesize with them. Piper and its espeak-ng are GPL, and only this module imports them."""

import json
import logging
import re
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from piper import PhonemeType, PiperConfig, PiperVoice, SynthesisConfig

from despina_backends.core.disk_cache import cache_home
from despina_backends.tts import kokoro
from despina_backends.tts.catalog import KokoroVoiceFile, VoiceFile
from despina_backends.tts.text.normalizer import Normalizer
from despina_backends.tts.text.scripts import LATIN, locale_of, scripts_of
from despina_wire.errors import SetupError, busy, unavailable

MAX_PHONEMES = 200
"""In one run of the graph: about 12 s of audio. It bounds the memory, and how long other requests wait."""

_PEAK, _MAX_GAIN = 0.9, 2.5
"""The cap keeps a short, soft clause from being louder than the sentence around it."""
_SILENT, _LEAD_SECONDS, _TAIL_SECONDS = 0.005, 0.05, 0.15
"""The part of a phrase's peak that is not heard, and how much of such silence stays at its ends."""
_SAMPLES_PER_FRAME = 256
_FEW_DOTS = re.compile(r"(?:[^.]*\.){12}|.+", re.DOTALL)
"""espeak-ng gathers the letters of "a.b.c." with no check of their number, and crashes on a long row."""
_SPELL_COMMAND = "\x0118Y{}\x01Y"
"""espeak-ng's commands to begin and end spelling, in which it names symbols that it otherwise skips."""

# It would quote the phonemes of users' texts.
logging.getLogger("piper").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Synthesis:
    """The audio of one run of the graph: a sentence, or part of a long one."""

    samples: NDArray[np.float32]
    num_ids: int
    ends_sentence: bool

    @property
    def num_frames(self) -> int:
        return len(self.samples) // _SAMPLES_PER_FRAME


class Voice:
    """One of Piper's. Another model's voice changes how it opens, spells phonemes and runs."""

    def __init__(self, file: VoiceFile, threads: int) -> None:
        try:
            session, config = self._open(file, threads)
            self._piper = PiperVoice(session, config, download_dir=cache_home())
            # espeak-ng reads Latin letters as English where a language has no rules for them.
            self._has_espeak = config.phoneme_type == PhonemeType.ESPEAK
            self.scripts = scripts_of(file.locale) | ({LATIN} if self._has_espeak else set())
            self._normalizer = Normalizer(locale_of(file.locale), self.scripts, cache(self._spell_symbol))
            # What is wrong with a voice shows here, before a request is accepted.
            list(self.synthesize("a", None))
        except ImportError as error:
            raise SetupError(f"The voice '{file.name}' needs an extra of piper-tts that brings {error.name}.") from None
        except Exception as error:  # ONNX Runtime's errors have no common base.
            cause = str(error).strip().partition("\n")[0].rpartition("failed:")[2].rstrip(".")[:200]
            raise SetupError(f"The voice '{file.name}' cannot load: {type(error).__name__}: {cause}.") from None
        self.sample_rate = config.sample_rate

    def synthesize(self, text: str, speaker: int | None) -> Iterator[Synthesis]:
        """Run the graph lazily, once for each sentence or part. A text with no phonemes yields nothing."""
        for sentence in self.phonemes(text):
            for phonemes in _split_phonemes(sentence):
                samples, num_ids = self._run(phonemes, speaker)
                gain = _PEAK / max(float(np.abs(samples).max()), _PEAK / _MAX_GAIN)
                yield Synthesis(samples * np.float32(gain), num_ids, phonemes[-1] in ".!?")

    def phonemes(self, text: str) -> Iterator[list[str]]:
        """Yield each sentence's phonemes."""
        for part in _FEW_DOTS.findall(self._normalizer.normalize(text)):
            yield from self._piper.phonemize(part)

    def _open(self, file: VoiceFile, threads: int) -> tuple[onnxruntime.InferenceSession, PiperConfig]:
        config = PiperConfig.from_dict(json.loads(file.config.read_bytes()))
        return _open_session(file.graph, threads), config

    def _run(self, phonemes: list[str], speaker: int | None) -> tuple[NDArray[np.float32], int]:
        """The samples, and the number of ids that they were made from."""
        ids = self._piper.phonemes_to_ids(phonemes)
        audio = self._piper.phoneme_ids_to_audio(ids, SynthesisConfig(speaker_id=speaker))
        return np.asarray(audio, np.float32), len(ids)

    def _spell_symbol(self, symbol: str) -> str | None:
        """The name of a symbol that espeak-ng would skip, as Piper's raw phonemes; `None` if it reads the symbol."""

        def phonemized(text: str) -> str:
            return "".join(phoneme for sentence in self._piper.phonemize(text) for phoneme in sentence)

        if not self._has_espeak or phonemized(f"7 {symbol}7").split() != phonemized("7 7").split():
            return None
        return f"[[{phonemized(_SPELL_COMMAND.format(symbol))}]]"


class KokoroVoice(Voice):
    """Piper only phonemizes for it."""

    def __init__(self, file: KokoroVoiceFile, threads: int, sessions: "SharedSession") -> None:
        self._file, self._sessions = file, sessions
        super().__init__(file, threads)

    def phonemes(self, text: str) -> Iterator[list[str]]:
        for sentence in super().phonemes(text):
            respelt = kokoro.respell("".join(sentence), self._file.locale)
            yield [phoneme for phoneme in respelt.strip() if phoneme in self._ids]

    def _open(self, file: VoiceFile, threads: int) -> tuple[onnxruntime.InferenceSession, PiperConfig]:
        self._ids = self._file.model.vocabulary()
        styles, wanted = self._file.styles.read_bytes(), 4 * kokoro.STYLE_SIZE
        if len(styles) % wanted or len(styles) < wanted * kokoro.MAX_TOKENS:
            raise ValueError(f"its {len(styles)} bytes are not {kokoro.MAX_TOKENS} styles of {wanted}")
        self._styles = np.frombuffer(styles, np.float32).reshape(-1, 1, kokoro.STYLE_SIZE)
        language = kokoro.ESPEAK_NAMES.get(file.locale, file.locale)
        config = PiperConfig(len(self._ids), 1, kokoro.SAMPLE_RATE, language, {}, PhonemeType.ESPEAK)
        return self._sessions.open(file.graph, threads), config

    def _run(self, phonemes: list[str], speaker: int | None) -> tuple[NDArray[np.float32], int]:
        ids = np.array([[0, *map(self._ids.__getitem__, phonemes), 0]], np.int64)
        inputs = {"input_ids": ids, "style": self._styles[len(phonemes) - 1], "speed": np.ones(1, np.float32)}
        samples = self._piper.session.run(None, inputs)[0].ravel()
        return _trimmed(samples, kokoro.SAMPLE_RATE), ids.size


class SharedSession:
    """The one graph of a model whose voices are only inputs to it. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._session: onnxruntime.InferenceSession | None = None

    def open(self, graph: Path, threads: int) -> onnxruntime.InferenceSession:
        with self._lock:
            self._session = self._session or _open_session(graph, threads)
            return self._session


def _trimmed(samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
    """Kokoro puts a long silence around each phrase, which would delay the first word and break up a sentence."""
    is_loud = np.abs(samples) >= _SILENT * np.abs(samples).max()
    first, after_last = int(is_loud.argmax()), len(samples) - int(is_loud[::-1].argmax())
    return samples[max(0, first - int(_LEAD_SECONDS * rate)) : after_last + int(_TAIL_SECONDS * rate)]


def _split_phonemes(phonemes: list[str]) -> Iterator[list[str]]:
    """Cut after a clause or else a word, where one ends in the later half."""
    while len(phonemes) > MAX_PHONEMES:
        places = range(MAX_PHONEMES, MAX_PHONEMES // 2, -1)
        cut = next((at for marks in (",;:", " ") for at in places if phonemes[at - 1] in marks), MAX_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if any(phoneme.isalpha() for phoneme in phonemes):
        yield phonemes


def _open_session(file: Path, threads: int) -> onnxruntime.InferenceSession:
    _share_one_arena()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    # The language model is at work on the same cores, so these threads sleep even between two operators.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # By its descriptor, since inside Triton a path beyond ASCII cannot be handed to a library.
    with file.open("rb") as graph:
        path = f"/proc/self/fd/{graph.fileno()}"
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@cache
def _share_one_arena() -> None:
    """Voices run in turn, and each would otherwise keep some 200 MB of scratch memory."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(place, onnxruntime.OrtArenaCfg({}))


class VoiceCache:
    """An LRU cache of voices. Each loads on its own thread, so that synthesis goes on. It is not thread-safe."""

    def __init__(self, load: Callable[[VoiceFile], Voice], max_voices: int) -> None:
        self._load = load
        self._max_voices = max_voices
        self._voices: dict[VoiceFile, Future[Voice]] = {}
        """The least recently used comes first."""

    def open(self, file: VoiceFile, in_use: Container[Future[Voice]]) -> Future[Voice]:
        """Return the voice, and start loading it if it is absent or failed before."""
        self._voices = {key: kept for key, kept in self._voices.items() if not (kept.done() and kept.exception())}
        voice = self._voices.pop(file, None)
        if voice is None:
            self._make_room(in_use)
            voice = Future()
            threading.Thread(target=self._load_into, args=(voice, file), name="voice", daemon=True).start()
        self._voices[file] = voice
        return voice

    def _make_room(self, in_use: Container[Future[Voice]]) -> None:
        if len(self._voices) < self._max_voices:
            return
        idle = next((file for file, voice in self._voices.items() if voice.done() and voice not in in_use), None)
        if idle is None:
            raise busy(f"The server is busy with {self._max_voices} other voices")
        del self._voices[idle]

    def _load_into(self, voice: Future[Voice], file: VoiceFile) -> None:
        try:
            voice.set_result(self._load(file))
        except Exception as error:
            voice.set_exception(unavailable(str(error)) if isinstance(error, SetupError) else error)
