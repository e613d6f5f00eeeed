"""Convert between a session's audio formats and the PCM that the stages take and give."""

import base64
import io
import wave

import av

from despina_frontend.api.realtime.schema import AudioFormat
from despina_wire.turn import SAMPLE_RATE

BYTES_PER_MS = 2 * SAMPLE_RATE // 1000
"""Of input audio, once it is decoded."""

_CODECS = {"audio/pcm": "pcm_s16le", "audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}


def bytes_per_second(audio_format: AudioFormat) -> int:
    return audio_format.sample_rate * (2 if audio_format.type == "audio/pcm" else 1)


class Decoder:
    """A stream in a session's format, to PCM at `SAMPLE_RATE`. The resampler holds back a millisecond or two."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self.format = audio_format
        self._codec = _open_codec(audio_format, "r")
        self._resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
        self._half_sample = b""

    def decode(self, data: bytes) -> bytes:
        data = self._half_sample + data
        end = len(data) - len(data) % 2 if self.format.type == "audio/pcm" else len(data)
        self._half_sample = data[end:]
        frames = self._codec.decode(av.Packet(data[:end])) if end else []
        return b"".join(_pcm_of(each) for frame in frames for each in self._resampler.resample(frame))


class Encoder:
    """A stream of PCM at `rate`, to a session's format."""

    def __init__(self, audio_format: AudioFormat, rate: int) -> None:
        self._rate = rate
        self._codec = _open_codec(audio_format, "w")

    def encode(self, pcm: bytes) -> bytes:
        if not pcm:
            return b""
        frame = av.AudioFrame("s16", "mono", len(pcm) // 2, align=1)
        frame.sample_rate = self._rate
        frame.planes[0].update(pcm)
        return b"".join(map(bytes, self._codec.encode(frame)))


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def as_wav(pcm: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


def _open_codec(audio_format: AudioFormat, mode: str) -> av.AudioCodecContext:
    codec: av.AudioCodecContext = av.CodecContext.create(_CODECS[audio_format.type], mode)  # type: ignore[call-overload]
    codec.sample_rate, codec.layout, codec.format = audio_format.sample_rate, "mono", "s16"
    return codec


def _pcm_of(frame: av.AudioFrame) -> bytes:
    return bytes(frame.planes[0])[: 2 * frame.samples]
