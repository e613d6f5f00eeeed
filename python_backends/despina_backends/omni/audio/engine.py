"""The listen stage's engine: gives a task's sounds their embeddings, from the cache or from the audio encoder."""

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from despina_backends.asr.features import mel_filters
from despina_backends.core.cache import content_key
from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.llm.task import Task
from despina_backends.omni.audio.families import MIN_SAMPLES, AudioEncoderShape, audio_windows
from despina_backends.omni.audio.spec import ListenOptions, audio_encoder_spec
from despina_backends.omni.audio.task import ListenTask
from despina_backends.runtime.graph import open_graph
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import read_shape
from despina_backends.vision.encoder_engine import EncoderEngine
from despina_backends.vision.task import VisionTask, task_fields
from despina_wire.errors import RequestError
from despina_wire.packing import Blob

Window = dict[str, NDArray[Any]]
"""The encoder's inputs."""

_SAMPLE_BYTES = 4


class AudioEncoder:
    stage, unit, is_sound = "listen", "windows", True

    def __init__(self, checkpoint: Checkpoint, options: ListenOptions) -> None:
        self._graph = open_graph(audio_encoder_spec(checkpoint), place(options))
        self.runs_on = self._graph.report("listen")
        self.windows = audio_windows(checkpoint)
        self._filters = mel_filters(read_shape(self._graph.folder, AudioEncoderShape).num_mels)

    def encode(self, window: Window, run: onnxruntime.RunOptions) -> NDArray[np.float32]:
        return self._graph.run(window, run)["embeddings"]

    def digest(self, partition: str, sound: Blob) -> bytes:
        return content_key(partition, sound.data)

    def num_pieces(self, sound: Blob) -> int:
        return len(self.windows.spans(len(sound.data) // _SAMPLE_BYTES))

    def is_large(self, sound: Blob) -> bool:
        return False

    def cut(self, sound: Blob) -> list[Window]:
        samples = np.frombuffer(sound.data, np.float32)
        if not np.isfinite(features := self.windows.features(samples, self._filters)).all():
            raise RequestError("'sounds' must hold finite samples.", "sounds")
        return [self.windows.encoder_inputs(features, span) for span in self.windows.spans(len(samples))]


class ListenEngine(EncoderEngine[ListenTask | VisionTask | Task, Blob, Window]):
    request_type = ListenTask | VisionTask | Task

    def __init__(self, options: ListenOptions) -> None:
        encoder = AudioEncoder(find_checkpoint(options.checkpoint), options)
        super().__init__(encoder, options)
        self._windows = encoder.windows

    def _split(self, task: ListenTask | VisionTask | Task) -> tuple[list[Blob], Task]:
        if not isinstance(task, ListenTask):
            return [], task
        self._check(task)
        return task.sounds, VisionTask(**task_fields(task), items=task.items)

    def _check(self, task: ListenTask) -> None:
        sizes = [divmod(len(sound.data), _SAMPLE_BYTES) for sound in task.sounds]
        if any(rest or not MIN_SAMPLES <= count <= self._windows.max_samples for count, rest in sizes):
            bounds = f"{MIN_SAMPLES} to {self._windows.max_samples}"
            raise RequestError(f"Each of 'sounds' must hold {bounds} samples in float32.", "sounds")
        num_tokens = sum(self._windows.num_tokens(count) for count, _ in sizes)
        if num_tokens != sum(tile.num_tokens for tile in task.tiles if tile.is_sound):
            raise RequestError(f"'sounds' make {num_tokens} tokens, and the tiles have room for others.", "sounds")
