"""The turn detection engine. It keeps nothing between requests."""

from functools import partial

import numpy as np

from despina_backends.core.engine import Engine, Job, WorkerPool
from despina_backends.media.audio import Samples
from despina_backends.turn.kind import DetectTurnOptions, find_smart_turn
from despina_backends.turn.models import SileroVad, SmartTurn
from despina_wire.base import RunsOn
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, Described, Done
from despina_wire.turn import (
    END_OF_TURN_SAMPLES,
    FRAME_SAMPLES,
    MAX_FRAMES,
    EndOfTurn,
    EndOfTurnRequest,
    VadRequest,
    VoiceActivity,
)

_MAX_REQUESTS = 1024


class TurnEngine(Engine[VadRequest | EndOfTurnRequest]):
    request_type = VadRequest | EndOfTurnRequest

    def __init__(self, options: DetectTurnOptions) -> None:
        super().__init__(_MAX_REQUESTS)
        graph = find_smart_turn(options.checkpoint)
        self._vad = SileroVad()
        self._smart_turn = SmartTurn(graph) if graph else None
        # Smart Turn takes a hundred times as long as a frame of VAD, which must not wait for it.
        self._vad_thread = self._add_pool(WorkerPool("vad"))
        self._turn_thread = self._add_pool(WorkerPool("end_of_turn"))

    def describe(self) -> Described:
        described = Described.of(0, RunsOn("detect_turn", "onnxruntime", "cpu", "fp32"))
        described.more_jobs = ["end_of_turn"] if self._smart_turn else []
        return described

    def submit(self, request: VadRequest | EndOfTurnRequest, job: Job) -> None:
        if isinstance(request, VadRequest):
            samples = _samples(request.audio.data, FRAME_SAMPLES, MAX_FRAMES * FRAME_SAMPLES)
            pool, work = self._vad_thread, partial(self._detect_speech, samples, request.state, job)
        elif self._smart_turn:
            samples = _samples(request.audio.data, 1, END_OF_TURN_SAMPLES)
            pool, work = self._turn_thread, partial(_detect_end, self._smart_turn, samples, job)
        else:
            raise RequestError("This model only detects speech; the job 'end_of_turn' needs Smart Turn.", "job")
        self._admit(job, request.owner)
        pool.submit(job, work)

    def _detect_speech(self, samples: Samples, state: bytes, job: Job) -> None:
        job.emit([Accepted(), VoiceActivity(*self._vad.run(samples, state)), Done()])


def _detect_end(model: SmartTurn, samples: Samples, job: Job) -> None:
    job.emit([Accepted(), EndOfTurn(model.run(samples)), Done()])


def _samples(pcm: bytes, step: int, most: int) -> Samples:
    if not 0 < len(pcm) <= 2 * most or len(pcm) % (2 * step):
        raise RequestError(f"'audio' must hold {step} to {most} samples of 16 bits, in steps of {step}.", "audio")
    return np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768)
