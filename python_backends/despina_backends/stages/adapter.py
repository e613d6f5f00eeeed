"""The stage that serves any engine. A model's own stage names only its options and its engine."""

import os
from collections.abc import Callable
from typing import Any, Generic

from msgspec.structs import replace

from despina_backends.core.engine import Engine, Job, QueueStats, RawRequest
from despina_backends.core.options import Options, read_options
from despina_backends.core.sharing import ROSTER_VARIABLE, LiveWork
from despina_backends.stages.base import Reply, Stage
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, Described, Done, Event
from despina_wire.packing import Packed
from despina_wire.requests import DescribeRequest


class EngineStage(Stage, Generic[Options]):
    """Parses each request, answers `describe`, and gives the rest to the engine as jobs that can be cancelled."""

    options_type: type[Options]
    """The record that the `parameters` of config.pbtxt are read into."""
    load_engine: Callable[[Options], Engine[Any]]
    """The engine's class, or a static method."""
    is_last = True
    """Whether it ends its model's ensemble. An earlier stage passes `describe` on, with its own part added."""
    follows_answer = False
    """Whether it is a later stage of a model whose `generate` answers `describe`. It adds its part to that event."""

    own_requests: Any = DescribeRequest
    """The records that it takes besides its engine's."""

    def load(self, parameters: dict[str, str]) -> None:
        self.engine = self.load_engine(read_options(parameters, self.options_type))
        if ROSTER_VARIABLE in os.environ and any(each.device == "cpu" for each in self.engine.describe().runs_on):
            self.engine.live_work = LiveWork()

    def handle(self, request: Packed, reply: Reply) -> None:
        parsed = self._parse(request)
        if isinstance(parsed, DescribeRequest):
            self._describe(parsed, reply)
        else:
            self.submit(parsed, reply, len(request.json) + len(request.media))

    def forward(self, events: list[Event], reply: Reply) -> None:
        for event in events if self.follows_answer else ():
            if isinstance(event, Described):
                own = self.engine.describe()
                event.runs_on, event.voices = [*event.runs_on, *own.runs_on], own.voices or event.voices
        super().forward(events, reply)

    def submit(self, request: Any, reply: Reply, num_bytes: int = 0) -> None:
        """Start a job. A stage that makes work of upstream events calls this from `forward`."""
        job = self.new_job(request, reply, num_bytes)
        if not self.cancellations.start(reply, reply.request_id, lambda: job.cancel):
            job.cancel()  # The cancellation overtook the request. The engine still decides how the reply ends.
        self.engine.submit(request, job)

    def new_job(self, request: Any, reply: Reply, num_bytes: int) -> Job:
        return Job(reply, num_bytes)

    def queue(self) -> QueueStats:
        return self.engine.stats()

    def outage(self) -> str:
        return self.engine.outage()

    def unload(self) -> None:
        self.engine.close()

    def _count_batch_requests(self) -> int:
        return self.engine.num_batch_jobs

    def _parse(self, request: Packed) -> Any:
        if self.engine.request_type is not RawRequest:
            return request.decode(self.engine.request_type | self.own_requests)
        raw = RawRequest.peek(request)
        return request.decode(DescribeRequest) if raw.kind == "describe" else raw

    def _describe(self, request: DescribeRequest, reply: Reply) -> None:
        """Add the engine's part to the earlier stages': lists are joined, and a value replaces an earlier one."""
        earlier, own = request.described or Described(0, "", ""), self.engine.describe()
        lacks_jobs, runs_on = [*request.lacks_jobs, *own.lacks_jobs], [*request.runs_on, *own.runs_on]
        described = Described(
            own.context_length or earlier.context_length,
            own.runner or earlier.runner,
            own.precision or earlier.precision,
            adapters=[*earlier.adapters, *own.adapters],
            more_jobs=[*earlier.more_jobs, *own.more_jobs],
            max_sequences=own.max_sequences or earlier.max_sequences,
            why_no_images=own.why_no_images or earlier.why_no_images,
        )
        if not self.is_last:
            reply.close(DescribeRequest(lacks_jobs=lacks_jobs, runs_on=runs_on, described=described))
        elif described.runner:
            reply.emit([Accepted(), replace(described, lacks_jobs=lacks_jobs, runs_on=runs_on), Done()])
        else:
            raise RequestError("Ask the ensemble to describe itself, not its last stage.")
