"""The vision engine: gives a task's tiles their embeddings, from the cache or from the vision encoder."""

import math
import threading
import time
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from msgspec import structs
from numpy.typing import NDArray

from despina_backends.core.cache import Cache, content_key
from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.engine import Engine, Job, WorkerPool
from despina_backends.core.fairness import FairExecutor
from despina_backends.llm.task import Task
from despina_backends.runtime.graph import open_graph
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import read_shape
from despina_backends.vision.families import load_processor
from despina_backends.vision.kind import SeeOptions, vision_encoder_spec
from despina_backends.vision.patches import Pixels, VisionEncoderShape, cut_crops, encoder_inputs
from despina_backends.vision.processors import ImageProcessor
from despina_backends.vision.task import FramesItem, VisionItem, VisionTask, task_fields
from despina_wire.events import Described, StageReport
from despina_wire.packing import Blob

Key = tuple[bytes, int]
"""An item's digest, and the index of one of its crops."""

_MAX_RUNNING = 4
"""This many requests hold their pixels, and take turns at the encoder by crop. As many more may be other owners'."""
_SMALL_CROP_PIXELS = 1 << 19
"""After a larger crop, ONNX Runtime gives its working memory back."""


class VisionEncoder:
    def __init__(self, checkpoint: Checkpoint, options: SeeOptions, processor: ImageProcessor[Any]) -> None:
        self._graph = open_graph(vision_encoder_spec(checkpoint), place(options))
        self.runs_on = self._graph.report("see")
        self._shape = read_shape(self._graph.folder, VisionEncoderShape)
        self._processor = processor

    def encode(self, pixels: Pixels, run: onnxruntime.RunOptions) -> NDArray[np.float32]:
        """[tokens, width]. On the CPU, setting `run.terminate` from any thread makes it raise at the next operator."""
        frames = self._processor.normalized(pixels)
        return self._graph.run(encoder_inputs(frames, self._shape), run)["embeddings"]


class _VisionState:
    """One request's tiles, and the embeddings that it has so far."""

    def __init__(self, task: VisionTask, job: Job) -> None:
        self.task = task
        self.job = job
        self.arrived_at = time.perf_counter()
        digests = [_digest(task.sampling.cache_salt, item) for item in task.items]
        self.keys = [
            [(digest, index) for index in range(len(item.crops))]
            for digest, item in zip(digests, task.items, strict=True)
        ]
        self.embeddings: dict[Key, bytes] = {}
        self.num_encoded = 0
        self.run = onnxruntime.RunOptions()
        self.run.log_severity_level = 4  # It would log each cancellation as an error.
        if any(math.prod(crop.size) > _SMALL_CROP_PIXELS for item in task.items for crop in item.crops):
            self.run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def interrupt(self, _: object) -> None:
        """Stop the encoder in the middle of a crop."""
        self.run.terminate = True

    def result(self) -> Task:
        task, blobs = self.task, []
        for item, keys in zip(task.items, self.keys, strict=True):
            for crop, key in zip(item.crops, keys, strict=True):
                data, size = self.embeddings[key], len(self.embeddings[key]) // crop.num_tiles
                blobs += [Blob(data[index * size : (index + 1) * size]) for index in range(crop.num_tiles)]
        tiles = [structs.replace(tile, embeddings=blob) for tile, blob in zip(task.tiles, blobs, strict=True)]
        elapsed_ms = (time.perf_counter() - self.arrived_at) * 1000
        num_tokens = sum(tile.stop - tile.start for tile in tiles)
        report = StageReport("see", elapsed_ms, self.num_encoded, "tiles", num_tokens, "tokens")
        return structs.replace(Task(**task_fields(task)), tiles=tiles, stages=[*task.stages, report])


class VisionEngine(Engine[VisionTask | Task]):
    """A request counts as running from when its images are decoded until its last crop is encoded."""

    request_type = VisionTask | Task

    def __init__(self, options: SeeOptions) -> None:
        super().__init__(_MAX_RUNNING + options.max_queued)
        checkpoint = find_checkpoint(options.checkpoint)
        self._processor = load_processor(checkpoint)
        self._encoder = VisionEncoder(checkpoint, options, self._processor)
        self._cache: Cache[bytes] = Cache(options.embedding_cache_mb << 20)
        self._workers = self._add_pool(WorkerPool("see", _MAX_RUNNING, num_spare=_MAX_RUNNING))
        self._encoder_thread = self._add_pool(FairExecutor(1, "encoder"))
        self._decoding = threading.Lock()  # A large photograph takes half a gigabyte until it is shrunk.

    def describe(self) -> Described:
        return Described(0, "", "", runs_on=[self._encoder.runs_on])

    def submit(self, task: VisionTask | Task, job: Job) -> None:
        """A task with no images, or only with images that are in the cache, waits for no other request."""
        if not isinstance(task, VisionTask):
            job.close(task)
        elif not self._missing(state := _VisionState(task, job)):
            job.close(state.result())
        else:
            self._admit(job, task.sampling.owner)
            job.on_cancel(state.interrupt)
            self._workers.submit(job, partial(self._work, state))

    def _missing(self, state: _VisionState) -> dict[bytes, VisionItem]:
        """Take what the cache has, and return the images that still lack a crop."""
        missing = {}
        for image, keys in zip(state.task.items, state.keys, strict=True):
            for key in keys:
                if found := state.embeddings.get(key) or self._cache.get(key):
                    state.embeddings[key] = found
                else:
                    missing[key[0]] = image
        return missing

    def _work(self, state: _VisionState) -> None:
        job = state.job
        # All are decoded first, so that a damaged one is refused before the encoder runs.
        crops = {digest: self._cut(image, job) for digest, image in self._missing(state).items()}
        for digest, cut in crops.items():
            for index, pixels in enumerate(cut):
                if (digest, index) not in state.embeddings:
                    encode = partial(self._encode, state, (digest, index), pixels)
                    self._encoder_thread.submit(job.owner, encode).result()
        job.check()
        job.close(state.result())

    def _cut(self, image: VisionItem, job: Job) -> list[Pixels]:
        with self._decoding:
            job.check()
            return cut_crops(image, self._processor.resample)

    def _encode(self, state: _VisionState, key: Key, pixels: Pixels) -> None:
        state.job.check()
        # Another request may have brought the same image while this one waited for its turn.
        if (embeddings := self._cache.get(key)) is None:
            embeddings = self._encoder.encode(pixels, state.run).tobytes()
            self._cache.put(key, embeddings, len(embeddings))
            state.num_encoded += 1
        state.embeddings[key] = embeddings


def _digest(partition: str, item: VisionItem) -> bytes:
    if isinstance(item, FramesItem):
        return content_key(partition, item.pixels.data, item.size)
    return content_key(partition, item.file.data, item.sizes, item.crops)
