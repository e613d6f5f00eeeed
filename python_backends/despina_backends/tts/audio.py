"""Change the speed and sample rate of synthesized audio, and encode it as a file that can be streamed."""

import struct
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from despina_wire.tts import SAMPLE_RATE, AudioFormat

Samples = NDArray[np.int16]

_CODECS = {
    "mp3": ("mp3", "libmp3lame", 64_000, {"write_xing": "0", "id3v2_version": "0"}),
    # Ogg would gather a second of audio into each page.
    "opus": ("ogg", "libopus", 48_000, {"page_duration": "60000"}),
    "aac": ("adts", "aac", 64_000, {}),
    "flac": ("flac", "flac", 0, {"metadata_header_padding": "0"}),
}
"""Container, codec, bits per second, and the container's options."""
_UNKNOWN_SIZE = 0xFFFFFFFF
_FLAC_COUNT = slice(22, 26)
"""Where the head of a FLAC file has the low 32 bits of its number of samples."""
_STRETCH_TAIL_SECONDS = 0.2


def silence(seconds: float) -> Samples:
    return np.zeros(round(seconds * SAMPLE_RATE), np.int16)


def change_speed(samples: NDArray[np.float32], rate: int, speed: float) -> Samples:
    """Keep the pitch. Piper's own `length_scale` rounds each phoneme up, so it cannot reach a high speed."""
    changer = SpeedChanger(rate, speed)
    return np.concatenate([changer.write(samples), changer.close()])


class SpeedChanger:
    """For a sound that comes in pieces. Each call returns its next samples, at the same pitch and at `SAMPLE_RATE`."""

    def __init__(self, rate: int, speed: float) -> None:
        self._rate, self._speed = rate, speed
        self._num_in = self._num_out = 0
        self._held = silence(0)
        # One atempo slows to a half at most, and skips samples above double.
        tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        graph = self._graph = av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(format="flt", sample_rate=rate, layout="mono", time_base=Fraction(1, rate)),
            *(graph.add("atempo", f"{tempo:f}") for tempo in tempos),
            graph.add("aformat", f"sample_fmts=s16:sample_rates={SAMPLE_RATE}"),
            graph.add("abuffersink"),
        ).configure()

    def write(self, samples: NDArray[np.float32]) -> Samples:
        if len(samples):
            self._graph.push(_frame(samples, "flt", self._rate, self._num_in))
        self._num_in += len(samples)
        return self._pull()

    def close(self) -> Samples:
        tail = np.zeros(int(self._rate * _STRETCH_TAIL_SECONDS), np.float32)  # atempo loses the end of its input.
        self._graph.push(_frame(tail, "flt", self._rate, self._num_in))
        self._graph.push(None)
        return self._pull()

    def _pull(self) -> Samples:
        """No more than the input so far stands for."""
        parts: list[Any] = [self._held]
        with suppress(av.EOFError, av.BlockingIOError):
            while True:
                parts.append(self._graph.pull().to_ndarray()[0])
        length = round(self._num_in * SAMPLE_RATE / self._rate / self._speed)
        samples, self._held = np.split(np.concatenate(parts), [length - self._num_out])
        self._num_out += len(samples)
        return samples


class AudioEncoder:
    """Each call returns the file's next bytes. A codec holds back a few hundredths of a second until `close`."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self.num_samples = 0
        self._format = audio_format
        self._sink = _Sink()
        self._stream: Any = None
        if audio_format == "wav":
            self._sink.write(_wav_header(_UNKNOWN_SIZE))
        elif audio_format != "pcm":
            name, codec, bit_rate, options = _CODECS[audio_format]
            self._container = av.open(self._sink, "w", name, container_options={"flush_packets": "1", **options})
            self._stream = self._container.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
            self._stream.bit_rate = bit_rate
            self._stream.thread_count = 1

    def write(self, samples: Samples) -> bytes:
        if self._stream is None:
            self._sink.write(samples.astype("<i2").tobytes())
        else:
            self._container.mux(self._stream.encode(_frame(samples, "s16", SAMPLE_RATE, self.num_samples)))
        self.num_samples += len(samples)
        return self._sink.take()

    def close(self) -> bytes:
        if self._stream is not None:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        return self._sink.take()

    def header(self) -> bytes:
        """The first bytes as they would be, had the length been known."""
        if self._format == "wav":
            return _wav_header(2 * self.num_samples)
        if self._format == "flac":
            return self._sink.head[: _FLAC_COUNT.start] + self.num_samples.to_bytes(4, "big")
        return b""


class _Sink:
    """It cannot seek, which tells FFmpeg to write for a stream."""

    def __init__(self) -> None:
        self.head = b""
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self.head += data[: _FLAC_COUNT.stop - len(self.head)]
        self._parts.append(data)
        return len(data)

    def take(self) -> bytes:
        data, self._parts = b"".join(self._parts), []
        return data


def _frame(samples: NDArray[Any], sample_format: str, rate: int, start: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], sample_format, "mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start
    return frame


def _wav_header(num_bytes: int) -> bytes:
    """The plain 44 bytes, which many clients skip without reading. FFmpeg would add a chunk of its own."""
    form = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    whole, data = (struct.pack("<I", min(size, _UNKNOWN_SIZE)) for size in (36 + num_bytes, num_bytes))
    return b"RIFF%bWAVEfmt %bdata%b" % (whole, form, data)
