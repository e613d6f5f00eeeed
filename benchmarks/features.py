"""What a grammar, a grammar being compiled, and adapters cost a stream, each as a ratio within this run.

python benchmarks/features.py [MODEL]

Drafts are off, or the tokens that a grammar forces would hide its cost.
"""

import argparse
import queue
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import cast

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from despina_backends.core.engine import Job, Sink
from despina_backends.llm.engine import LLMEngine
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.loading import load_engine
from despina_backends.llm.options import EngineOptions, PromptOptions
from despina_backends.llm.task import Task
from despina_wire.events import Delta, Done, Event, Failed
from despina_wire.requests import ChatRequest, Message
from despina_wire.sampling import Lora

ROUNDS = 15
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
PEOPLE = {"type": "array", "minItems": 9, "items": {"type": "object", "properties": PERSON, "required": list(PERSON)}}


def job_for(on_events: Callable[[list[Event]], object]) -> Job:
    """The LLM engine only emits events, so its sink needs nothing else."""
    return Job(cast(Sink, SimpleNamespace(emit=on_events)))


def token_times(engine: LLMEngine, task: Task, meanwhile: Callable[[], object] = list) -> list[float]:
    """When each token came. `meanwhile` is called after the first."""
    events: queue.SimpleQueue[tuple[float, list[Event]]] = queue.SimpleQueue()
    engine.submit(task, job_for(lambda batch: events.put((time.perf_counter(), batch))))
    times: list[float] = []
    while True:
        at, batch = events.get()
        if isinstance(batch[-1], Failed):
            raise RuntimeError(batch[-1].message)
        if isinstance(batch[0], Delta):
            times.append(at)
            if len(times) == 1:
                meanwhile()
        if isinstance(batch[-1], Done):
            return times


def speed(engine: LLMEngine, task: Task) -> float:
    times = token_times(engine, task)
    return (len(times) - 1) / (times[-1] - times[0])


def report(name: str, measured: Callable[[], float], baseline: Callable[[], float]) -> None:
    print(f"{name}: {statistics.median(measured() / baseline() for _ in range(ROUNDS)):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    prompter = InputProcessor(PromptOptions(checkpoint=model))

    def task(**fields: object) -> Task:
        fields = {"temperature": 0.7, "seed": 0, "max_tokens": 48, "return_token_ids": True} | fields
        return prompter.task(ChatRequest(messages=[Message(role="user", content="Invent nine people.")], **fields))

    with tempfile.TemporaryDirectory() as folder:
        config = LoraConfig(r=16, target_modules="all-linear")
        get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
        adapted = load_engine(EngineOptions(checkpoint=model, draft_tokens=0, lora=f"a={folder}"))
    plain = load_engine(EngineOptions(checkpoint=model, draft_tokens=0))
    constrained = task(response_format=PEOPLE)
    free = Task(prompts=constrained.prompts, sampling=task(ignore_eos=True).sampling)
    with_adapter = Task(prompts=free.prompts, sampling=task(ignore_eos=True, lora=Lora(name="a")).sampling)

    def longest_pause(compiles: bool) -> float:
        # A new schema each time. Its request is cancelled at once, so only the compiling is left.
        fields = {
            f"f{time.time_ns()}_{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 40},99}}$"} for n in range(400)
        }
        heavy = task()
        heavy.reply_format = task(response_format={"type": "object", "properties": fields}).reply_format
        job = job_for(lambda _: job.cancel())  # Its first event comes once its grammar is compiled.
        times = token_times(plain, free, lambda: plain.submit(heavy, job) if compiles else None)
        return max(later - earlier for earlier, later in pairwise(times))

    report("speed under a schema, over a free stream's", lambda: speed(plain, constrained), lambda: speed(plain, free))
    report(
        "longest pause while a schema compiles, over the usual",
        lambda: longest_pause(True),
        lambda: longest_pause(False),
    )
    report("speed with no adapter, on a server that has one", lambda: speed(adapted, free), lambda: speed(plain, free))
    report("speed with a rank-16 adapter", lambda: speed(adapted, with_adapter), lambda: speed(plain, free))


if __name__ == "__main__":
    main()
