"""Drive an engine with no Triton."""

import queue
from contextlib import contextmanager

from despina_backends.llm.loading import load_engine
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.task import Task
from despina_wire.events import Delta, Done, Failed, Prompt
from despina_wire.sampling import Sampling
from support.jobs import submit


class Run:
    def __init__(self, engine, *prompts, task=None, **sampling):
        self._batches = queue.SimpleQueue()
        self._events = []
        sampling = Sampling(**{"temperature": 0, "return_token_ids": True} | sampling)
        task = task or Task(prompts=[Prompt(ids) for ids in prompts], sampling=sampling)
        self.cancel = submit(engine, task, self._batches.put).cancel

    @property
    def events(self):
        while not (self._events and isinstance(self._events[-1], Done | Failed)):
            self._events += self._batches.get(timeout=300)
        return self._events

    @property
    def usage(self):
        return self.events[-1].usage

    def deltas(self, choice=0):
        return [event for event in self.events if isinstance(event, Delta) and event.choice == choice]

    def tokens(self, choice=0):
        return [token for delta in self.deltas(choice) for token in delta.tokens]

    def token_ids(self, choice=0):
        return [token.id for token in self.tokens(choice)]

    def reasoning(self):
        return "".join(delta.reasoning for delta in self.deltas())

    def calls(self):
        """Each as its id, name and arguments."""
        calls = {}
        for call in (call for delta in self.deltas() for call in delta.calls):
            calls.setdefault(call.index, [call.id, call.name, ""])[2] += call.arguments
        return list(calls.values())

    def text(self, choice=0):
        return "".join(delta.text for delta in self.deltas(choice))


@contextmanager
def running_engine(folder, **options):
    engine = load_engine(EngineOptions(checkpoint=str(folder), **options))
    try:
        yield engine
    finally:
        engine.close()
