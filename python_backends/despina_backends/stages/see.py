"""The stage that runs the vision encoder, between `prompt` and `generate`."""

from typing import Any

from despina_backends.core.engine import Engine, Job
from despina_backends.llm.task import Task
from despina_backends.stages.adapter import EngineStage
from despina_backends.vision.engine import VisionEngine
from despina_backends.vision.kind import SeeOptions
from despina_wire.events import Described


class SeeStage(EngineStage[SeeOptions]):
    options_type = SeeOptions
    is_last = False

    @staticmethod
    def load_engine(options: SeeOptions) -> Engine[Any]:
        return _Bypass() if options.engine_url else VisionEngine(options)


class _Bypass(Engine[Task]):
    """A remote engine has its own vision encoder, and Triton cannot skip a step."""

    request_type = Task

    def describe(self) -> Described:
        return Described(0, "", "")

    def submit(self, task: Task, job: Job) -> None:
        job.close(task)
