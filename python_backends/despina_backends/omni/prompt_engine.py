"""The prompt stage of an omni model, which also cuts a long recording into clips that a chat can transcribe."""

import io
import wave
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from despina_backends.asr.features import (
    FRAME_SAMPLES,
    WINDOW_SAMPLES,
    Features,
    first_activity,
    log_mel,
    mel_filters,
    quietest_frame,
)
from despina_backends.asr.uploads import Uploads
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.engine import Job, RawRequest, WorkerPool
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.prompt_engine import PromptEngine
from despina_backends.media.audio import SAMPLE_RATE, AudioReader, Samples
from despina_backends.omni.input_processor import OmniInputProcessor
from despina_wire.asr import Clip, TranscriptionRequest, UploadRequest
from despina_wire.events import Accepted, Done
from despina_wire.packing import Packed

_CONTEXT_SHARE = 3
"""A clip takes no more of the context than one part in this many, since its transcript may take as much again."""
_MIN_CLIP_SAMPLES = 4 * SAMPLE_RATE
_FILTERS = mel_filters(80)


class OmniPromptEngine(PromptEngine):
    def __init__(self, checkpoint: Checkpoint, options: PromptOptions) -> None:
        processor = OmniInputProcessor(checkpoint, options)
        super().__init__(processor)
        self._clip_samples = max(_MIN_CLIP_SAMPLES, min(WINDOW_SAMPLES, processor.max_samples // _CONTEXT_SHARE))
        self._uploads = Uploads()
        self._recordings = self._add_pool(WorkerPool("recording", num_threads=2))

    def submit(self, request: RawRequest, job: Job) -> None:
        if request.kind not in ("transcription", "upload"):
            super().submit(request, job)
            return
        self._admit(job, request.owner)
        # A piece must not wait behind long recordings, or its upload would lapse.
        pool = self._large if request.kind == "upload" else self._recordings
        pool.submit(job, partial(self._cut, request.packed, job))

    def _cut(self, packed: Packed, job: Job) -> None:
        request = packed.decode(TranscriptionRequest | UploadRequest)
        if isinstance(request, UploadRequest):
            self._uploads.add(request.upload, request.start, request.piece.data)
            job.emit([Accepted(), Done()])
            return
        with self._uploads.finish(request.upload, request.start, request.file.data) as file:
            recording, done = AudioReader(file, "file"), 0
            job.emit([Accepted()])
            for samples in cut_at_pauses(recording.read(), self._clip_samples):
                job.check()
                wav = b"" if first_activity(_features(samples)) is None else _wav(samples)
                job.emit([Clip(done / SAMPLE_RATE, (done := done + len(samples)) / SAMPLE_RATE, wav)])
        job.emit([Done()])


def cut_at_pauses(blocks: Iterable[Samples], longest: int) -> Iterator[Samples]:
    """Each cut is at the quietest moment in the second half of what a clip may hold."""
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > longest:
            cut = longest // 2 + quietest_frame(_features(held[longest // 2 : longest])) * FRAME_SAMPLES
            yield held[:cut]
            held = held[cut:]
    yield held


def _features(samples: Samples) -> Features:
    return log_mel(samples, _FILTERS, len(samples) + SAMPLE_RATE)[: len(samples) // FRAME_SAMPLES]


def _wav(samples: Samples) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, len(samples), "NONE", ""))
        writer.writeframes(np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
    return file.getvalue()
