"""One choice's speech from a voice of Piper or Kokoro, which says its text a phrase at a time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from despina_backends.tts.audio import change_speed, silence
from despina_backends.tts.stream import PAUSE_SECONDS, Step, Track
from despina_backends.tts.text.markdown import MarkdownStripper
from despina_backends.tts.text.phrases import PhraseSplitter
from despina_backends.tts.text.scripts import Refusal, ScriptCheck
from despina_backends.tts.voice import Voice
from despina_wire.tts import AudioChunk, SpeechParams


class PhraseTrack(Track):
    """Its tokens are phoneme ids in, and frames of audio out."""

    def __init__(
        self,
        speech: SpeechParams,
        voice: Future[Voice],
        speaker: int | None,
        refusal: Refusal,
        choice: int,
        low_latency: bool,
    ) -> None:
        super().__init__(speech, choice)
        self._voice = voice
        self._speaker = speaker
        self._phrases = PhraseSplitter(low_latency)
        self._markdown = MarkdownStripper()
        self._scripts = ScriptCheck(refusal)
        self._unchecked: deque[str] = deque()
        self._checked: deque[str] = deque()
        """The phrases that are stripped and checked, and not yet synthesized."""

    def add(self, text: str) -> None:
        super().add(text)
        self.num_units += len(text)
        self._queue(self._phrases.add(text))

    def flush(self) -> None:
        self._queue(self._phrases.flush())

    def _finish(self) -> Iterator[Step]:
        self._check_ahead()
        yield from ()

    def _queue(self, phrases: list[str]) -> None:
        self._unchecked += phrases
        self.work.extend(map(self._say, phrases))

    def _check_ahead(self) -> None:
        """All the text that has come is checked before more is said, so a whole text is refused before any audio."""
        is_whole, scripts = self._is_whole, self._voice.result().scripts
        while self._unchecked:
            self._checked.append(self._markdown.strip(self._unchecked.popleft()))
            self._scripts.add(self._checked[-1], scripts)
        self._scripts.check(is_whole)

    def _say(self, phrase: str) -> Iterator[Step]:
        self._check_ahead()
        voice, speed, transcript = self._voice.result(), self._speech.speed, phrase
        for run in voice.synthesize(self._checked.popleft(), self._speaker):
            data = self._encoder.write(change_speed(run.samples, voice.sample_rate, speed))
            if run.ends_sentence or "\n" in phrase:
                data += self._encoder.write(silence(PAUSE_SECONDS / speed))
            self.num_tokens_in += run.num_ids
            self.num_tokens_out += run.num_frames
            self.num_samples = self._encoder.num_samples
            yield [AudioChunk(self._choice, data, transcript)]
            transcript = ""
        if transcript:
            yield [AudioChunk(self._choice, b"", transcript)]
