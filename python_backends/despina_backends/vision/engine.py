"""The vision engine: gives a task's tiles their embeddings, from the cache or from the vision encoder."""

import math
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from despina_backends.core.cache import content_key
from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.llm.task import Task
from despina_backends.runtime.graph import open_graph
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import read_shape
from despina_backends.vision.encoder_engine import EncoderEngine
from despina_backends.vision.families import load_processor
from despina_backends.vision.kind import SeeOptions, vision_encoder_spec
from despina_backends.vision.patches import Pixels, VisionEncoderShape, cut_crops, encoder_inputs
from despina_backends.vision.processors import ImageProcessor
from despina_backends.vision.task import FramesItem, VisionItem, VisionTask, task_fields

_SMALL_CROP_PIXELS = 1 << 19
"""After a larger crop, ONNX Runtime gives its working memory back."""


class VisionEncoder:
    stage, unit, is_sound = "see", "tiles", False

    def __init__(self, checkpoint: Checkpoint, options: SeeOptions, processor: ImageProcessor[Any]) -> None:
        self._graph = open_graph(vision_encoder_spec(checkpoint), place(options))
        self.runs_on = self._graph.report("see")
        self._shape = read_shape(self._graph.folder, VisionEncoderShape)
        self._processor = processor

    def encode(self, pixels: Pixels, run: onnxruntime.RunOptions) -> NDArray[np.float32]:
        frames = self._processor.normalized(pixels)
        return self._graph.run(encoder_inputs(frames, self._shape), run)["embeddings"]

    def digest(self, partition: str, item: VisionItem) -> bytes:
        if isinstance(item, FramesItem):
            return content_key(partition, item.pixels.data, item.size)
        return content_key(partition, item.file.data, item.sizes, item.crops)

    def num_pieces(self, item: VisionItem) -> int:
        return len(item.crops)

    def is_large(self, item: VisionItem) -> bool:
        return any(math.prod(crop.size) > _SMALL_CROP_PIXELS for crop in item.crops)

    def cut(self, item: VisionItem) -> list[Pixels]:
        return cut_crops(item, self._processor.resample)


class VisionEngine(EncoderEngine[VisionTask | Task, VisionItem, Pixels]):
    request_type = VisionTask | Task

    def __init__(self, options: SeeOptions) -> None:
        checkpoint = find_checkpoint(options.checkpoint)
        super().__init__(VisionEncoder(checkpoint, options, load_processor(checkpoint)), options)

    def _split(self, task: VisionTask | Task) -> tuple[list[VisionItem], Task]:
        return (task.items, Task(**task_fields(task))) if isinstance(task, VisionTask) else ([], task)
