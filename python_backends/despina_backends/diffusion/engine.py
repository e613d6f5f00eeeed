"""The denoise stage's engine: each step runs one pass of the denoiser, for as many images as can share it.

Each image is a call of its diffusers pipeline, in a coroutine that pauses whenever the pipeline calls the denoiser.
So the loop, with its scheduler and generator, stays diffusers' own, and the engine decides when each pass runs.
"""

import inspect
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from msgspec.structs import replace
from PIL import Image
from torch import Tensor

from despina_backends.core.engine import Job, StepEngine
from despina_backends.core.fairness import FairClock, flow_of
from despina_backends.diffusion import replay
from despina_backends.diffusion.checkpoint import DENOISERS
from despina_backends.diffusion.families import Family
from despina_backends.diffusion.kind import DiffusionOptions
from despina_backends.diffusion.model import DiffusionModel
from despina_backends.diffusion.tasks import (
    DecodeTask,
    DenoiseTask,
    ImageLatents,
    pack_image,
    pack_tensor,
    pipeline_error,
    raw_bytes,
    unsafe_image_error,
)
from despina_backends.runtime.accelerated import release_memory
from despina_backends.runtime.peak_memory import peak_memory_bytes
from despina_wire.errors import logged_failure
from despina_wire.events import Accepted, Described, Done, Event, Failed, StageReport
from despina_wire.images import RevisedPrompt
from despina_wire.packing import Blob

_MAX_BATCH = 16


@dataclass(frozen=True)
class DenoiserCall:
    """A call of a denoiser that has yet to run."""

    forward: Callable[..., Any]
    inputs: dict[str, Any]


def _pause_at(denoiser: Any) -> None:
    """Make each call of the denoiser switch to the engine, which resumes it with the output."""
    forward, names = denoiser.forward, list(inspect.signature(type(denoiser).forward).parameters)[1:]

    def pause(*arguments: Any, **named: Any) -> Any:
        engine = getcurrent().parent
        assert engine is not None, "only a coroutine may call the denoiser"
        return engine.switch(DenoiserCall(forward, dict(zip(names, arguments, strict=False)) | named))

    denoiser.forward = pause


class ImageCoroutine(greenlet):
    """One image's pipeline call. It belongs to the thread that creates it, and `switch` raises its errors."""

    def __init__(self, state: "DenoiseState", index: int) -> None:
        super().__init__(lambda _: state.generate(index))
        self.state = state
        self.waiting: DenoiserCall | None = None
        """`None` before it starts, and after it ends."""


class DenoiseState:
    """One request: a coroutine for each image, and the latents that they have made so far."""

    def __init__(self, model: DiffusionModel, task: DenoiseTask, job: Job) -> None:
        self._model = model
        self._task = task
        self._job = job
        self._results: list[ImageLatents] = []
        self._arrived_at = time.perf_counter()
        self._canvas = task.plan.canvas
        self.plan = task.plan
        self.flow = flow_of(task.plan.owner, task.plan.priority, model.options.global_priority)
        self.cost = task.plan.num_pixels * int(task.plan.arguments["num_inference_steps"]) * len(task.plan.seeds)
        self.coroutines: list[ImageCoroutine] = []
        """Those that have not ended."""
        self.due = 0.0
        """The engine's virtual time at which it would end, if all requests ran at an equal rate."""
        self.first_pass_at: float | None = None
        self.num_passes = 0

    def generate(self, index: int) -> None:
        model, task = self._model, self._task
        blanks = [Image.new("RGBA" if model.family.has_alpha else "RGB", size) for size in task.image_sizes]
        pipeline, arguments = model.prepare_call(self.plan, self.plan.seeds[index], blanks)
        call = partial(pipeline, **arguments)
        if model.family.is_generic:
            self._results.append(ImageLatents(index, self._generate_generic(call, index)))
            return
        replay.intercept(pipeline, replay.player(task.encoder_outputs, model.device, model.dtype))
        if self.plan.num_previews:
            self._send_previews(pipeline, index)
        self._results.append(ImageLatents(index, pack_tensor(model.family.denoise(call))))

    def result(self) -> DecodeTask:
        plan, earlier, now = self.plan, self._task.usage, time.perf_counter()
        began = self.first_pass_at or self._arrived_at
        tokens = len(plan.seeds) * self._model.family.count_tokens(self._canvas, plan.num_frames)
        usage = replace(
            earlier,
            completion_tokens=earlier.completion_tokens + tokens,
            completion_image_tokens=tokens,
            queue_wait_ms=earlier.queue_wait_ms + (began - self._arrived_at) * 1000,
            predicted_ms=earlier.predicted_ms + (now - began) * 1000,
            peak_memory_bytes=peak_memory_bytes(),
        )
        report = StageReport("denoise", (now - began) * 1000, self.num_passes, "passes", tokens, "tokens")
        results = sorted(self._results, key=lambda result: result.index)
        return DecodeTask(plan=plan, results=results, usage=usage, stages=[*self._task.stages, report])

    def _generate_generic(self, call: Callable[..., Any], index: int) -> Blob:
        try:
            result = call(output_type="pil")
        except ValueError as error:
            raise pipeline_error(error, self.plan) from None
        flags = (getattr(result, name, None) for name in ("nsfw_content_detected", "nsfw_detected"))
        if any(flag and flag[0] for flag in flags):
            raise unsafe_image_error(self.plan.seeds[index])
        image = result.images[0]
        self._canvas = image.size
        return pack_image(image)

    def _send_previews(self, pipeline: Any, index: int) -> None:
        scheduler, step = pipeline.scheduler, pipeline.scheduler.step
        steps_done = 0

        @wraps(step)  # Pipelines read its signature.
        def step_with_preview(prediction: Any, timestep: Any, latents: Any, *others: Any, **named: Any) -> Any:
            nonlocal steps_done
            if steps_done in (due := preview_steps(pipeline.num_timesteps, self.plan.num_previews)):
                estimate = self._model.family.estimate(scheduler, prediction, timestep, latents)
                result = ImageLatents(index, pack_tensor(estimate), due.index(steps_done))
                self._job.hand_on(DecodeTask(plan=self.plan, results=[result]))
            steps_done += 1
            return step(prediction, timestep, latents, *others, **named)

        scheduler.step = step_with_preview


class DenoiseEngine(StepEngine[DenoiseTask, DenoiseState]):
    """Owners get equal shares. Each one's requests go in the order in which they would end at an equal rate.

    So equal requests go in turn, a small one overtakes a long one, and a long one is not overtaken for ever.
    The requests of the latest batch count as running, and the others as waiting.
    """

    request_type = DenoiseTask

    def __init__(self, options: DiffusionOptions) -> None:
        self._model = DiffusionModel(options, "denoise")
        self._queue: list[DenoiseState] = []
        self._fair_clock = FairClock()
        self._virtual_time = 0.0
        """The work that a request would have had by now, at an equal rate, in pixels times steps."""
        for name in DENOISERS:
            if denoiser := getattr(self._model.family.pipeline, name, None):
                _pause_at(denoiser)
        super().__init__(_MAX_BATCH + options.max_queued)

    def describe(self) -> Described:
        """An image model goes by its denoiser's runner and precision."""
        runs_on = self._model.runs_on
        return replace(Described.of(0, runs_on[0]), runs_on=runs_on)

    def submit(self, task: DenoiseTask, job: Job) -> None:
        state = DenoiseState(self._model, task, job)
        self._admit(job, task.plan.owner)
        if not task.is_accepted:
            job.emit([Accepted()])
        if task.revised_prompt is not None:
            job.emit([RevisedPrompt(task.revised_prompt)])
        self._attach(state, job)
        self._soon(state, partial(self._enqueue, state))

    def _end_job(self, state: DenoiseState, job: Job, events: list[Event]) -> None:
        """A failure is carried too, or it would overtake the previews that the next stage has yet to send."""
        if isinstance(ending := events[-1], Failed):
            job.close(DecodeTask(plan=replace(state.plan, inpaint=None), failure=ending))
        else:
            job.close(state.result())

    def _is_idle(self) -> bool:
        return not self._queue

    def _enqueue(self, state: DenoiseState) -> None:
        state.coroutines = [ImageCoroutine(state, index) for index in range(len(state.plan.seeds))]
        state.due = self._virtual_time + state.cost
        self._queue = sorted([*self._queue, state], key=lambda each: (each.plan.priority, each.due))

    @torch.no_grad()
    def _step(self) -> None:
        flow = self._fair_clock.choose([state.flow for state in self._queue])
        states = sorted(self._queue, key=lambda state: state.flow != flow)  # The others may still share its pass.
        images = [image for state in states for image in state.coroutines]
        if self._model.family.is_generic:  # Nothing is known of the state that it keeps in its networks.
            images = [image for image in images if image.waiting] or images[:1]
        if unstarted := [image for image in images if image.state.flow == flow and not image.waiting]:
            self._mark_running([unstarted[0].state])
            self._fair_clock.charge(flow, unstarted[0].state.plan.num_pixels)
            self._resume(unstarted[0], None)
        else:
            self._run(self._schedule(images))

    def _drop(self, state: DenoiseState) -> None:
        if state in self._queue:
            self._queue.remove(state)
        while state.coroutines:  # They refer back to the state, and such a cycle would keep its tensors.
            state.coroutines.pop().throw()
        if not self._queue:
            release_memory()

    def _schedule(self, images: list[ImageCoroutine]) -> list[ImageCoroutine]:
        """The first, and as many others as can share its pass."""

        def key(image: ImageCoroutine) -> object:
            return image.waiting and (image.state.plan.adapters, batch_key(image.waiting, self._model.family))

        first, num_pixels = images[0], images[0].state.plan.num_pixels
        room = min(self._model.options.batch_pixels // num_pixels, _MAX_BATCH)
        candidates = [image for image in images[1:] if room > 1 and image.state.plan.num_pixels == num_pixels]
        wanted = key(first) if candidates else None
        return [first, *(image for image in candidates if key(image) == wanted)][: max(room, 1)]

    def _run(self, batch: list[ImageCoroutine]) -> None:
        states = [image.state for image in batch]
        self._mark_running(states)
        self._virtual_time += sum(state.plan.num_pixels for state in states) / len(self._queue)
        for state in states:
            self._fair_clock.charge(state.flow, state.plan.num_pixels)
            state.first_pass_at = state.first_pass_at or time.perf_counter()
        try:
            with self._working(states[0]):
                outputs = run_batch([image.waiting for image in batch if image.waiting], self._model.family)
        except Exception as error:
            if len(batch) == 1:
                self._deliver(states[0], [logged_failure(error)])
                return
        else:
            for image, output in zip(batch, outputs, strict=True):
                image.state.num_passes += 1
                self._resume(image, output)
            return
        for image in batch:  # Alone, each may fit in memory, and one that is at fault fails no other.
            if image.state in self._queue:
                self._run([image])

    def _resume(self, image: ImageCoroutine, output: Any) -> None:
        if (state := image.state) not in self._queue:
            return
        try:
            with self._working(state):
                image.waiting = image.switch(output)
        except Exception as error:
            self._deliver(state, [logged_failure(error)])
            return
        if image.dead:
            state.coroutines.remove(image)
        if not state.coroutines:
            self._deliver(state, [Done()])

    @contextmanager
    def _working(self, state: DenoiseState) -> Iterator[None]:
        self._model.adapters.activate(state.plan.adapters)
        with self._model.guard.working():
            yield


def batch_key(waiting: DenoiserCall, family: Family) -> Hashable:
    """Equal for passes that can run together."""
    return waiting.forward, tuple(
        (name, (value.shape, raw_bytes(value)) if name in family.shared_inputs else _signature(value))
        for name, value in waiting.inputs.items()
        if name not in family.ragged_inputs
    )


def run_batch(passes: list[DenoiserCall], family: Family) -> list[Any]:
    """Run passes that have one `batch_key` as one call of the denoiser, and return each one's output."""
    first = passes[0]
    if len(passes) == 1:
        return [first.forward(**first.inputs)]
    calls = family.align([each.inputs for each in passes])
    rows = [len(call["sample" if "sample" in call else "hidden_states"]) for call in calls]
    inputs = {
        name: calls[0][name] if name in family.shared_inputs else _concatenated([call[name] for call in calls], rows)
        for name in calls[0]
    }
    return [(part,) for part in first.forward(**inputs)[0].split(rows)]


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    if isinstance(value, dict):
        return tuple((name, _signature(item)) for name, item in value.items())
    return repr(value)


def _concatenated(values: list[Any], rows: list[int]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):  # A timestep may be one number for all of a call's rows.
        return torch.cat([value.expand(count, *value.shape[1:]) for value, count in zip(values, rows, strict=True)])
    if isinstance(first, dict):
        return {name: _concatenated([value[name] for value in values], rows) for name in first}
    return [item for value in values for item in value] if isinstance(first, list) else first


def preview_steps(num_steps: int, num_previews: int) -> list[int]:
    """The steps after which a preview is sent: counted from 0, and evenly spread."""
    return sorted({max(place * num_steps // (num_previews + 1) - 1, 0) for place in range(1, num_previews + 1)})
