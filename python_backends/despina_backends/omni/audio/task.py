"""The task that the prompt stage passes to the listen stage: the see stage's task, with its sounds."""

from despina_backends.vision.task import VisionTask
from despina_wire.packing import Blob


class ListenTask(VisionTask, kw_only=True, tag="listen"):
    sounds: list[Blob]
    """Each is 16 kHz mono in float32. They give the embeddings of the `tiles` that are sound, in order."""
