"""Requests and events of transcription (ASR). Times are in seconds from the start of the audio."""

from typing import Annotated

import msgspec
from msgspec import Meta

from despina_wire.base import BaseEvent, Count, Fraction, Owner, Record
from despina_wire.packing import Blob

MAX_RECORDING_BYTES = 2 << 30
"""It holds an hour of stereo WAV at 96 kHz and 24 bits."""
PIECE_BYTES = 4 << 20
"""Triton keeps the memory that a large tensor took, so a larger file crosses it in pieces of this size."""

UploadId = Annotated[str, Meta(max_length=128)]
Language = Annotated[str, Meta(max_length=64)]


class TranscriptionParams(Record, kw_only=True):
    """How a recording is to be transcribed. The names are those of the HTTP API, where it has them."""

    language: Language = ""
    languages: Annotated[list[Language], Meta(max_length=128)] = []
    """Those that detection may choose from."""
    prompt: str = ""
    keywords: Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=256)] = []
    temperature: Fraction = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    translate: bool = False
    with_words: bool = False
    with_logprobs: bool = False
    pool_padding: bool = False
    """Approximate the silence that fills Whisper's window, which on a CPU makes a short recording much faster."""


class UploadRequest(Record, kw_only=True, tag_field="job", tag="upload"):
    """One piece of a large file. The stage keeps it on disk for the request that brings the last."""

    upload: UploadId
    """Chosen by the caller."""
    start: Count
    """How many bytes came before."""
    piece: Blob
    owner: Owner = ""


class TranscriptionRequest(TranscriptionParams, kw_only=True, tag_field="job", tag="transcription"):
    file: Blob
    """The whole file or, with `upload`, its last piece."""
    upload: UploadId = ""
    start: Count = 0
    owner: Owner = ""


class TokenLogprob(msgspec.Struct):
    utf8: bytes
    """The token's own bytes, which may be part of a character. Base64 in JSON."""
    logprob: float


class Word(msgspec.Struct):
    word: str
    start: float
    end: float


class Segment(msgspec.Struct, kw_only=True, omit_defaults=True):
    seek: int
    """Where its window starts, in hundredths of a second."""
    start: float
    end: float
    text: str
    """With the space before it, in a language that has spaces."""
    tokens: list[int]
    """With its timestamps."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    """These four are its window's."""
    words: list[Word] = []
    logprobs: list[TokenLogprob] = []
    """These two are filled only on request."""


class Clip(BaseEvent, tag="clip"):
    """A part of a recording, which an omni model's prompt stage cuts at pauses. A chat then transcribes each."""

    start: float
    end: float
    wav: bytes = b""
    """Base64 in JSON. It is empty if the part holds only silence or steady noise."""


class Transcribed(BaseEvent, tag="transcribed"):
    """One more window of the recording."""

    seconds: float
    """How far the recording has been transcribed. In the last, that is its length."""
    segments: list[Segment] = []
    language: str = ""
    language_name: str = ""
    """As in `de` and `german`. Both are empty until they are known."""
