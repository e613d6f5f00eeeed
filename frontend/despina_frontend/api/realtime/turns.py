"""The input audio buffer, and the rules that cut it into turns. Times are in milliseconds of the session's audio."""

from dataclasses import dataclass
from typing import Literal

from despina_frontend.api.realtime.audio import BYTES_PER_MS
from despina_frontend.api.realtime.schema import SemanticVad, ServerVad, TurnDetection
from despina_wire.turn import FRAME_SAMPLES, MAX_FRAMES

FRAME_MS = 2 * FRAME_SAMPLES // BYTES_PER_MS
PAUSE_MS = 3 * FRAME_MS
MAX_BUFFER_MS = 600_000
MAX_TURN_MS = 300_000
"""With turn detection, a turn ends here even without a pause."""

_ONSET_MS = 3 * FRAME_MS
"""Less is a click or a knock, which must not interrupt an answer."""
_HYSTERESIS = 0.15
_SEMANTIC_MS = {"high": (200, 2000), "medium": (500, 4000), "auto": (500, 4000), "low": (800, 8000)}
"""The silence that ends a turn which sounds finished, and one which does not."""

Change = Literal["started", "paused", "resumed", "undecided", "stopped"]


class AudioBuffer:
    def __init__(self) -> None:
        self.start_ms = 0
        self.checked_ms = 0
        """How far the VAD has come."""
        self._pcm = bytearray()

    def __len__(self) -> int:
        return len(self._pcm)

    @property
    def end_ms(self) -> int:
        return self.start_ms + len(self._pcm) // BYTES_PER_MS

    def append(self, pcm: bytes) -> None:
        self._pcm += pcm

    def read(self, start_ms: int, end_ms: int) -> bytes:
        return bytes(self._pcm[(start_ms - self.start_ms) * BYTES_PER_MS : (end_ms - self.start_ms) * BYTES_PER_MS])

    def unchecked_frames(self, at_least: int) -> bytes:
        num_frames = min((self.end_ms - self.checked_ms) // FRAME_MS, MAX_FRAMES)
        return self.read(self.checked_ms, self.checked_ms + num_frames * FRAME_MS) if num_frames >= at_least else b""

    def drop_before(self, time_ms: int) -> None:
        if time_ms > self.start_ms:
            del self._pcm[: (time_ms - self.start_ms) * BYTES_PER_MS]
            self.start_ms, self.checked_ms = time_ms, max(self.checked_ms, time_ms)


@dataclass
class Endpointer:
    """Follows the VAD's probabilities frame by frame, through one turn."""

    speech_ms: int = 0
    silence_ms: int = 0
    has_started: bool = False
    is_finished: bool | None = None
    """For semantic VAD, which sets it when it is told "undecided": whether the speaker sounds done at this pause."""
    last_pause_ms: int = 0
    """The length of the pause that speech has just ended."""
    _turn_ms: int = 0

    @property
    def is_paused(self) -> bool:
        return self.silence_ms >= PAUSE_MS

    @property
    def surplus_ms(self) -> int:
        """The silence that the models are not given. So what they began at the pause still holds when the turn ends."""
        return max(0, self.silence_ms - PAUSE_MS)

    def step(self, probability: float, rules: TurnDetection) -> Change | None:
        threshold = (rules if isinstance(rules, ServerVad) else DEFAULT_VAD).threshold
        if not self.has_started:
            self.speech_ms = self.speech_ms + FRAME_MS if probability >= threshold else 0
            self.has_started = self.speech_ms >= _ONSET_MS
            return "started" if self.has_started else None
        self._turn_ms += FRAME_MS
        if self._turn_ms >= MAX_TURN_MS:
            return "stopped"
        if probability >= threshold:
            was_paused, self.last_pause_ms = self.is_paused, self.silence_ms
            self.silence_ms, self.is_finished = 0, None
            return "resumed" if was_paused else None
        if self.silence_ms or probability < max(threshold - _HYSTERESIS, threshold / 2):
            self.silence_ms += FRAME_MS
        return self._after_silence(rules)

    def _after_silence(self, rules: TurnDetection) -> Change | None:
        if isinstance(rules, SemanticVad):
            shortest, longest = _SEMANTIC_MS[rules.eagerness]
        else:
            shortest = longest = max(rules.silence_duration_ms, FRAME_MS)
        if self.silence_ms >= longest:
            return "stopped"
        if self.silence_ms >= shortest and self.is_finished is None:
            return "undecided"
        return "paused" if self.silence_ms == PAUSE_MS else None


DEFAULT_VAD = ServerVad()
