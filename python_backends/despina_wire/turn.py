"""Requests and events of turn detection. Audio is mono PCM, 16-bit and little-endian, at `SAMPLE_RATE`."""

from despina_wire.base import BaseEvent, Owner, Record
from despina_wire.packing import Blob

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 512
MAX_FRAMES = 512
"""In one request."""
END_OF_TURN_SAMPLES = 8 * SAMPLE_RATE
"""How much of a turn's end decides whether it is over."""


class VadRequest(Record, kw_only=True, tag_field="job", tag="vad"):
    """Answered with `VoiceActivity`. The caller keeps the stream's state, so any replica can take its next frames."""

    audio: Blob
    """Whole frames."""
    state: bytes = b""
    """From the answer for the frames before. Base64 in JSON."""
    owner: Owner = ""


class EndOfTurnRequest(Record, kw_only=True, tag_field="job", tag="end_of_turn"):
    """Answered with `EndOfTurn`, by a model that has the job `end_of_turn`."""

    audio: Blob
    """A turn, up to a pause."""
    owner: Owner = ""


class VoiceActivity(BaseEvent, tag="voice_activity"):
    probabilities: list[float]
    """That a frame holds speech, for each."""
    state: bytes


class EndOfTurn(BaseEvent, tag="end_of_turn"):
    probability: float
    """That the speaker has finished."""
