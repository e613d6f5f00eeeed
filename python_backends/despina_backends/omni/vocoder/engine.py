"""The vocode stage's engine: follows a spoken reply as the TTS engine does, and sounds the talker's codes."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.engine import Job
from despina_backends.omni.vocoder.base import Utterance, Vocoder
from despina_backends.omni.vocoder.code2wav import Code2Wav
from despina_backends.omni.vocoder.networks import BIGVGAN, CODE2WAV, DIT
from despina_backends.omni.vocoder.spec import VOCODE, VocodeOptions, vocoder_specs
from despina_backends.omni.vocoder.token2wav import Token2Wav
from despina_backends.runtime.graph import Graph, open_graph
from despina_backends.runtime.placement import place
from despina_backends.tts.audio import Samples, SpeedChanger
from despina_backends.tts.scheduler import ReplyBatch, SpeechEngine
from despina_backends.tts.stream import Step, Synthesizer, Track
from despina_wire.errors import RequestError
from despina_wire.events import Described
from despina_wire.requests import DescribeRequest
from despina_wire.tts import SAMPLE_RATE, AudioChunk, Codes, SpeechParams


class VocodeEngine(SpeechEngine[ReplyBatch]):
    request_type = DescribeRequest
    """All of its work comes as upstream events."""

    def __init__(self, options: VocodeOptions) -> None:
        placement, graphs = place(options), dict[str, Graph]()
        self._runs_on = []
        specs = vocoder_specs(find_checkpoint(options.checkpoint))
        for spec in specs:
            graphs[spec.name] = open_graph(spec, placement)
            part = f".{spec.name}" if len(specs) > 1 else ""
            self._runs_on.append(graphs[spec.name].report(VOCODE.name + part))
        self.vocoder = _vocoder_of(graphs)
        self._loaded: Future[Any] = Future()
        self._loaded.set_result(self.vocoder)
        super().__init__(VOCODE.name, options.max_requests)

    def describe(self) -> Described:
        return Described(0, "", "", runs_on=self._runs_on)

    def submit(self, request: ReplyBatch, job: Job) -> None:
        self._follow(request.spoken_reply, request.events, job)

    def _synthesizer(self, speech: SpeechParams, param: str) -> Synthesizer:
        if (vocoder := self.vocoder) is None:
            raise RequestError("This checkpoint has no vocoder, so it answers only in text.", "modalities")
        if vocoder.speakers and speech.voice not in ("", *vocoder.speakers):
            raise RequestError(f"There is no voice '{speech.voice}'; use one of: {', '.join(vocoder.speakers)}.", param)
        return Synthesizer(VOCODE.name, "frames", lambda choice, _: CodeTrack(vocoder, speech, choice), self._loaded)


def _vocoder_of(graphs: dict[str, Graph]) -> Vocoder | None:
    if CODE2WAV.name in graphs:
        return Code2Wav(graphs[CODE2WAV.name])
    return Token2Wav(graphs[DIT.name], graphs[BIGVGAN.name]) if graphs else None


class CodeTrack(Track):
    """Synthesis runs outside the engine's lock, so text and frames are added at one end and taken from the other."""

    def __init__(self, vocoder: Vocoder, speech: SpeechParams, choice: int) -> None:
        super().__init__(speech, choice)
        self._vocoder = vocoder
        self._texts: deque[str] = deque()
        self._frames: list[list[int]] = []
        self._num_done = 0
        self._seed = 0

    def add(self, text: str) -> None:
        super().add(text)
        self._texts.append(text)

    def add_codes(self, codes: Codes) -> None:
        count, size = self._vocoder.num_codebooks, self._vocoder.codebook_size
        if any(len(frame) != count or min(frame) < 0 or max(frame) >= size for frame in codes.frames):
            raise RequestError(f"Each of the talker's frames must have {count} codes from 0 to {size - 1}.")
        self._seed = codes.seed
        self._frames += codes.frames
        self.num_units += len(codes.frames)
        self.has_words |= bool(codes.frames)
        self.flush()

    def flush(self) -> None:
        if self._next_size():
            self.work.append(self._decode())

    @cached_property
    def _utterance(self) -> Utterance:
        return self._vocoder.start(self._speech.voice, self._seed)

    @cached_property
    def _speed(self) -> SpeedChanger:
        return SpeedChanger(SAMPLE_RATE, self._speech.speed)

    def _next_size(self) -> int:
        is_whole = self._is_whole  # Read first, so that it vouches for the count.
        return self._vocoder.chunking.next_size(self._num_done, len(self._frames), is_whole)

    def _decode(self) -> Iterator[Step]:
        while count := self._next_size():
            frames = np.array(self._frames[: count + self._vocoder.chunking.look_ahead], np.int64)
            del self._frames[:count]
            self._num_done += count
            for sound in self._utterance.decode(frames, count):
                samples = self._speed.write(sound)
                yield [self._chunk(samples)] if len(samples) else []

    def _finish(self) -> Iterator[Step]:
        chunk = self._chunk(self._speed.close())
        if chunk.data or chunk.transcript:
            yield [chunk]

    def _chunk(self, samples: Samples) -> AudioChunk:
        data = self._encoder.write(samples) if len(samples) else b""
        self.num_samples = self._encoder.num_samples
        return AudioChunk(self._choice, data, "".join(self._texts.popleft() for _ in range(len(self._texts))))
