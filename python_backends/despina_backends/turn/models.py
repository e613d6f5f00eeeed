"""Run Silero VAD and Smart Turn. Both come as ONNX graphs, and are small enough for one thread of the CPU."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from despina_backends.asr.features import log_mel, mel_filters
from despina_backends.media.audio import Samples
from despina_backends.turn.kind import SILERO
from despina_wire.errors import RequestError
from despina_wire.turn import END_OF_TURN_SAMPLES, FRAME_SAMPLES

_VAD_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"
_CONTEXT_SAMPLES = 64
"""Each frame is read with this much of the one before."""
_LSTM_SIZE = 128
_STATE_SIZE = 2 * _LSTM_SIZE + _CONTEXT_SAMPLES

_NUM_MELS = 80


class SileroVad:
    def __init__(self) -> None:
        # Importing the package would import torch.
        self._session = _open(Path(str(distribution(SILERO).locate_file(_VAD_FILE))))

    def run(self, samples: Samples, state: bytes) -> tuple[list[float], bytes]:
        """The probability of speech in each frame, and the state for the frames that follow."""
        if len(state) not in (0, 4 * _STATE_SIZE) or not np.isfinite(np.frombuffer(state, np.float32)).all():
            raise RequestError("'state' must be empty, or come from an earlier answer.", "state")
        values = np.frombuffer(state or bytes(4 * _STATE_SIZE), np.float32)
        hidden, cell, context = np.split(values, [_LSTM_SIZE, 2 * _LSTM_SIZE])
        frames = sliding_window_view(np.concatenate([context, samples]), _CONTEXT_SAMPLES + FRAME_SAMPLES)
        inputs = {"input": frames[::FRAME_SAMPLES].copy(), "h": hidden[None, None], "c": cell[None, None]}
        probabilities, hidden, cell = self._session.run(None, inputs)
        return probabilities.tolist(), hidden.tobytes() + cell.tobytes() + samples[-_CONTEXT_SAMPLES:].tobytes()


class SmartTurn:
    """A classifier on Whisper's encoder, which hears from words and intonation whether a speaker has finished."""

    def __init__(self, graph: Path) -> None:
        self._session = _open(graph)
        self._filters = mel_filters(_NUM_MELS)

    def features(self, samples: Samples) -> NDArray[np.float32]:
        """[mels, frames], of audio that is padded at its start and scaled to unit variance."""
        padded = np.pad(samples, (END_OF_TURN_SAMPLES - len(samples), 0))
        scaled = (padded - padded.mean()) / np.sqrt(padded.var() + 1e-7)
        return np.ascontiguousarray(log_mel(scaled, self._filters, END_OF_TURN_SAMPLES).T)

    def run(self, samples: Samples) -> float:
        return float(self._session.run(None, {"input_features": self.features(samples)[None]})[0].item())


def _open(graph: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(graph.read_bytes(), options, providers=["CPUExecutionProvider"])
