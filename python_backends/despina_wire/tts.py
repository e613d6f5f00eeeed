"""Requests and events of text to speech (TTS)."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from despina_wire.base import BaseEvent, Owner, Record
from despina_wire.errors import RequestError
from despina_wire.sampling import Sampling

SAMPLE_RATE = 24_000

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
"""All are mono. `pcm` is 16-bit and little-endian, with no header."""

MAX_INPUT_CHARACTERS = 16_384

HIGH_VOICES = ("alloy", "coral", "marin", "nova", "sage", "shimmer")
LOW_VOICES = ("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse")
"""OpenAI's, by pitch."""


class SpeechParams(Record, kw_only=True):
    """How a text is spoken."""

    voice: Annotated[str, Meta(max_length=256)] = ""
    """Empty for the model's default."""
    format: AudioFormat = "wav"
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    sampling: Sampling | None = None
    """For an omni model's talker."""


class SpokenReply(BaseEvent, tag="aloud"):
    """Leads every batch of a reply that is to be spoken, since Triton hands each batch on as a request of its own."""

    reply: str
    """Unique, unlike a request's id, which a direct caller chooses."""
    speech: SpeechParams
    owner: str = ""


class Codes(BaseEvent, tag="codes"):
    """More of one choice's speech, from an omni model's talker to its vocoder. It goes no further."""

    choice: int
    frames: list[list[int]]
    """For each of the talker's steps, a code from each codebook."""
    seed: int = 0
    """For the noise that a vocoder starts from. It is the same in all of a choice's events."""


class AudioChunk(BaseEvent, tag="sound"):
    """More of one choice's audio file. The last comes before the delta that finishes the choice."""

    choice: int = 0
    data: bytes = b""
    """Base64 in JSON."""
    transcript: str = ""
    """The text that it stands for, with any marks that were not read aloud."""
    is_last: bool = False
    header: bytes = b""
    """In the last: the file's first bytes again, now with its length, for whoever still holds them."""


class VoiceList(BaseEvent, tag="voicelist"):
    """What `SpeechParams.voice` may be without a download that could be refused."""

    names: list[str]


class SpeechRequest(Record, kw_only=True, tag_field="job", tag="speech"):
    input: Annotated[str, Meta(max_length=MAX_INPUT_CHARACTERS)]
    speech: SpeechParams = msgspec.field(default_factory=SpeechParams)
    owner: Owner = ""

    def check(self) -> None:
        if not self.input.strip():
            raise RequestError("'input' must not be empty.", "input")


class VoicesRequest(Record, tag_field="job", tag="voices"):
    """Answered with a `VoiceList`."""
