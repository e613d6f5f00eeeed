"""The log-mel spectrogram that Whisper reads, and voice activity detection (VAD) on it.

Whisper invents words over silence and steady noise, so those are told from levels that rise and fall as speech does.
The VAD errs towards activity, since the model may still find no speech in what it lets through.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from despina_backends.media.audio import SAMPLE_RATE, Samples

FRAME_SAMPLES = 160
FRAMES_PER_SECOND = SAMPLE_RATE // FRAME_SAMPLES
FRAMES_PER_POSITION = 2
"""The encoder's positions, and timestamps, are this far apart."""
WINDOW_FRAMES = 30 * FRAMES_PER_SECOND
WINDOW_SAMPLES = WINDOW_FRAMES * FRAME_SAMPLES

_DECIBELS_PER_UNIT = 40
_FFT_SAMPLES = 400
_TAPER = np.hanning(_FFT_SAMPLES + 1)[:-1]
_MIN_POWER = 1e-10

Features = NDArray[np.float32]
"""[frames, mels]"""

_BANDS = 4
_SYLLABLE_FRAMES = 12
_PAUSE_FRAMES = 24
_EDGE_FRAMES = 2
"""A cut spreads over every band of the frames beside it."""
_RISE_DECIBELS = 4
"""Steady noise of any colour stays within about 3."""
_FOREGROUND_DECIBELS = 20
_MIN_FRAMES = _SYLLABLE_FRAMES + 2 * _EDGE_FRAMES


def mel_filters(num_mels: int) -> NDArray[np.float32]:
    """[frequencies, mels]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mels."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / log_step, num_mels + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    hertz = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
    triangles = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in sliding_window_view(edges, 3)]
    return np.array(triangles, np.float32).T


def log_mel(samples: Samples, filters: NDArray[np.float32], window_samples: int = WINDOW_SAMPLES) -> Features:
    """The spectrogram of a whole window, padded with silence after the samples."""
    padded = np.pad(np.pad(samples, (0, window_samples - len(samples))), _FFT_SAMPLES // 2, "reflect")
    power = np.zeros((window_samples // FRAME_SAMPLES, filters.shape[1]), np.float32)
    num_touched = min(len(power), (len(samples) + _FFT_SAMPLES) // FRAME_SAMPLES + 1)
    frames = sliding_window_view(padded, _FFT_SAMPLES)[::FRAME_SAMPLES][:num_touched]
    for start in range(0, num_touched, WINDOW_FRAMES):  # A long sound's whole spectrum would take gigabytes.
        spectrum = np.fft.rfft(frames[start : start + WINDOW_FRAMES] * _TAPER)
        power[start : start + len(spectrum)] = (spectrum.real**2 + spectrum.imag**2).astype(np.float32) @ filters
    levels = np.log10(np.maximum(power, _MIN_POWER))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)


def first_activity(features: Features) -> int | None:
    """The first frame at which some band stands clearly above its own quiet level."""
    rises = _rises(_levels(features)).any(0) if len(features) > _MIN_FRAMES else np.zeros(1, np.bool_)
    return int(rises.argmax()) if rises.any() else None


def foreground(features: Features) -> NDArray[np.bool_]:
    """Mark the active frames that also come near the loudest, which leaves out a room's own noises."""
    levels = _levels(features)
    overall = levels.mean(0)
    return np.asarray(_rises(levels).any(0) & (overall > np.percentile(overall, 98) - _FOREGROUND_DECIBELS))


def quietest_frame(features: Features) -> int:
    """The middle of the quietest stretch that is as long as a pause."""
    return int(sliding_window_view(features.mean(1), _PAUSE_FRAMES).mean(1).argmin()) + _PAUSE_FRAMES // 2


def pauses(features: Features, num_parts: int) -> list[int]:
    """The quietest frames that cut the audio into parts of roughly one length."""
    levels = sliding_window_view(features.mean(1), _PAUSE_FRAMES).mean(1)
    length = len(levels) // num_parts
    starts = [index * length - length // 4 for index in range(1, num_parts)]
    return [start + int(levels[start : start + length // 2].argmin()) + _PAUSE_FRAMES // 2 for start in starts]


def _levels(features: Features) -> Features:
    """[bands, frames], in decibels."""
    inner = features[_EDGE_FRAMES:-_EDGE_FRAMES]
    bands = np.stack([band.mean(1) for band in np.array_split(inner, _BANDS, axis=1)])
    return np.asarray(sliding_window_view(bands, _SYLLABLE_FRAMES, axis=1).mean(2) * _DECIBELS_PER_UNIT)


def _rises(levels: Features) -> NDArray[np.bool_]:
    return np.asarray(levels > np.percentile(levels, 5, axis=1, keepdims=True) + _RISE_DECIBELS)
