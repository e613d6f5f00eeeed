"""The engine of a stage that gives a task's tiles their embeddings, from the cache or from its encoder."""

import threading
import time
from abc import abstractmethod
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np
import onnxruntime
from msgspec import structs
from numpy.typing import NDArray

from despina_backends.core.cache import Cache
from despina_backends.core.engine import Engine, Job, WorkerPool
from despina_backends.core.fairness import FairExecutor
from despina_backends.llm.task import Task
from despina_backends.vision.kind import SeeOptions
from despina_wire.base import RunsOn
from despina_wire.events import Described, StageReport
from despina_wire.packing import Blob

TaskT = TypeVar("TaskT", bound=Task)
Item = TypeVar("Item")
Item_contra = TypeVar("Item_contra", contravariant=True)
"""An image, some frames of a video, or a sound."""
Piece = TypeVar("Piece")
"""What the encoder takes in one pass: a crop, or a window of sound."""

Key = tuple[bytes, int]
"""An item's digest, and the index of one of its pieces."""

_MAX_RUNNING = 4
"""This many requests hold their pieces, and take turns at the encoder by piece. As many more may be other owners'."""


class Encoder(Protocol[Item_contra, Piece]):
    stage: str
    unit: str
    """What its stage's report calls the pieces."""
    is_sound: bool
    """As in the tiles that it fills."""
    runs_on: RunsOn

    def digest(self, partition: str, item: Item_contra, /) -> bytes: ...

    def num_pieces(self, item: Item_contra, /) -> int: ...

    def is_large(self, item: Item_contra, /) -> bool:
        """Whether ONNX Runtime should give its working memory back afterwards."""

    def cut(self, item: Item_contra, /) -> list[Piece]: ...

    def encode(self, piece: Piece, run: onnxruntime.RunOptions, /) -> NDArray[np.float32]:
        """[tokens, width]. On the CPU, setting `run.terminate` from any thread makes it raise at the next operator."""


class _EncoderState(Generic[Item, Piece]):
    """One request's items, and the embeddings that it has so far."""

    def __init__(self, encoder: Encoder[Item, Piece], items: list[Item], task: Task, job: Job) -> None:
        self._encoder = encoder
        self._task = task
        self._arrived_at = time.perf_counter()
        self.items = items
        self.job = job
        digests = [encoder.digest(task.sampling.cache_salt, item) for item in items]
        self.keys = [
            [(digest, index) for index in range(encoder.num_pieces(item))]
            for digest, item in zip(digests, items, strict=True)
        ]
        self.embeddings: dict[Key, bytes] = {}
        self.num_encoded = 0
        self.run = onnxruntime.RunOptions()
        self.run.log_severity_level = 4  # It would log each cancellation as an error.
        if any(map(encoder.is_large, items)):
            self.run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def interrupt(self, _: object) -> None:
        """Stop the encoder in the middle of a piece."""
        self.run.terminate = True

    def result(self) -> Task:
        """The pieces' tokens are those of the encoder's tiles, in order, however the two are divided."""
        task, encoder, tiles = self._task, self._encoder, list(self._task.tiles)
        own = [index for index, tile in enumerate(tiles) if tile.is_sound == encoder.is_sound]
        data = b"".join(self.embeddings[key] for keys in self.keys for key in keys)
        num_tokens, start = sum(tiles[index].num_tokens for index in own), 0
        for index in own:
            stop = start + len(data) * tiles[index].num_tokens // num_tokens
            tiles[index], start = structs.replace(tiles[index], embeddings=Blob(data[start:stop])), stop
        elapsed_ms = (time.perf_counter() - self._arrived_at) * 1000
        report = StageReport(encoder.stage, elapsed_ms, self.num_encoded, encoder.unit, num_tokens, "tokens")
        return structs.replace(task, tiles=tiles, stages=[*task.stages, report])


class EncoderEngine(Engine[TaskT], Generic[TaskT, Item, Piece]):
    """A request counts as running from when its items are cut until its last piece is encoded."""

    def __init__(self, encoder: Encoder[Item, Piece], options: SeeOptions) -> None:
        super().__init__(_MAX_RUNNING + options.max_queued)
        self._encoder = encoder
        self._cache: Cache[bytes] = Cache(options.embedding_cache_mb << 20)
        self._workers = self._add_pool(WorkerPool(encoder.stage, _MAX_RUNNING, num_spare=_MAX_RUNNING))
        self._encoder_thread = self._add_pool(FairExecutor(1, "encoder"))
        self._cutting = threading.Lock()  # A large photograph takes half a gigabyte until it is shrunk.

    @abstractmethod
    def _split(self, task: TaskT) -> tuple[list[Item], Task]:
        """The items for this encoder, and the task for the next stage."""

    def describe(self) -> Described:
        return Described(0, "", "", runs_on=[self._encoder.runs_on])

    def submit(self, task: TaskT, job: Job) -> None:
        """A task with no items, or only with items that are in the cache, waits for no other request."""
        items, rest = self._split(task)
        if not items:
            job.close(rest)
        elif not self._missing(state := _EncoderState(self._encoder, items, rest, job)):
            job.close(state.result())
        else:
            self._admit(job, task.sampling.owner)
            job.on_cancel(state.interrupt)
            self._workers.submit(job, partial(self._work, state))

    def _missing(self, state: _EncoderState[Item, Piece]) -> dict[bytes, Item]:
        """Take what the cache has, and return the items that still lack a piece."""
        missing = {}
        for item, keys in zip(state.items, state.keys, strict=True):
            for key in keys:
                if found := state.embeddings.get(key) or self._cache.get(key):
                    state.embeddings[key] = found
                else:
                    missing[key[0]] = item
        return missing

    def _work(self, state: _EncoderState[Item, Piece]) -> None:
        job = state.job
        # All are decoded first, so that a damaged one is refused before the encoder runs.
        pieces = {digest: self._cut(item, job) for digest, item in self._missing(state).items()}
        for digest, cut in pieces.items():
            for index, piece in enumerate(cut):
                if (digest, index) not in state.embeddings:
                    encode = partial(self._encode, state, (digest, index), piece)
                    self._encoder_thread.submit(job.owner, encode).result()
        job.check()
        job.close(state.result())

    def _cut(self, item: Item, job: Job) -> list[Piece]:
        with self._cutting:
            job.check()
            return self._encoder.cut(item)

    def _encode(self, state: _EncoderState[Item, Piece], key: Key, piece: Piece) -> None:
        state.job.check()
        # Another request may have brought the same item while this one waited for its turn.
        if (embeddings := self._cache.get(key)) is None:
            embeddings = self._encoder.encode(piece, state.run).tobytes()
            self._cache.put(key, embeddings, len(embeddings))
            state.num_encoded += 1
        state.embeddings[key] = embeddings
