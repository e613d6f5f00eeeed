"""The input processor of an omni model. A sound is decoded here, since its tokens are counted by its samples."""

import io
from bisect import bisect_right
from dataclasses import replace
from typing import Any

import numpy as np

from despina_backends.core.cache import Cache, content_key
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.task import Task
from despina_backends.media.audio import SAMPLE_RATE, AudioReader
from despina_backends.omni.audio.families import MIN_SAMPLES, audio_windows
from despina_backends.omni.audio.task import ListenTask
from despina_backends.vision.families.qwen_omni import QwenOmniProcessor
from despina_backends.vision.input_processor import AttachmentPlan, VisionInputProcessor
from despina_backends.vision.task import task_fields
from despina_wire.errors import RequestError, context_exceeded
from despina_wire.packing import Blob, check_file_size
from despina_wire.requests import Attachment, ChatRequest

_SOUND_CACHE_BYTES = 64 << 20


class OmniInputProcessor(VisionInputProcessor):
    _processor: QwenOmniProcessor

    def __init__(self, checkpoint: Checkpoint, options: PromptOptions) -> None:
        super().__init__(checkpoint, options)
        self._windows = audio_windows(checkpoint)
        self._sounds: Cache[bytes] = Cache(_SOUND_CACHE_BYTES)
        """Every turn of a chat brings its earlier sounds again."""
        lengths = range(1, self._windows.max_samples + 1)
        self.max_samples = bisect_right(lengths, self._context_length, key=self._windows.num_tokens)
        """Of a sound that both the encoder and the context can hold."""

    def _plan(self, attachment: Attachment, request: ChatRequest, kwargs: Any) -> AttachmentPlan:
        if attachment.kind == "audio":
            sound, num_tokens = self._sound(attachment, request)
            return AttachmentPlan(self._processor.sound(num_tokens), [], sound=sound)
        plan = super()._plan(attachment, request, kwargs)
        if not (kwargs.use_audio_in_video and plan.has_sound_track):
            return plan
        sound, num_tokens = self._sound(attachment, request)
        return replace(plan, replacement=self._processor.with_sound(plan.replacement, num_tokens), sound=sound)

    def _encoders_task(self, task: Task, plans: list[AttachmentPlan]) -> Task:
        items = [item for plan in plans for item in plan.items]
        return ListenTask(**task_fields(task), items=items, sounds=[plan.sound for plan in plans if plan.sound])

    def _sound(self, attachment: Attachment, request: ChatRequest) -> tuple[Blob, int]:
        """Its samples, and the number of its tokens."""
        key = content_key(request.cache_salt, attachment.file.data)
        if (samples := self._sounds.get(key)) is None:
            samples = self._decode(attachment)
            self._sounds.put(key, samples, len(samples))
        return Blob(samples), self._windows.num_tokens(len(samples) // 4)

    def _decode(self, attachment: Attachment) -> bytes:
        """A header's length may be a guess, so the sound is decoded, but no further than the limit."""
        check_file_size(attachment.file.data, attachment.param)
        blocks, count = [], 0
        for block in AudioReader(io.BytesIO(attachment.file.data), attachment.param).read():
            blocks.append(block)
            if (count := count + len(block)) > self.max_samples:
                raise self._too_long(attachment)
        return np.concatenate([*blocks, np.zeros(max(0, MIN_SAMPLES - count))], dtype=np.float32).tobytes()

    def _too_long(self, attachment: Attachment) -> RequestError:
        param, seconds = attachment.param, self.max_samples // SAMPLE_RATE
        other = "leave out 'use_audio_in_video'" if attachment.kind == "video" else "use /v1/audio/transcriptions"
        remedy = f"send a shorter part, or {other}"
        if self.max_samples < self._windows.max_samples:
            found = f"has more in '{param}' than the {seconds} seconds of sound that fill it; {remedy}"
            return context_exceeded(self._context_length, found, param)
        found = f"The sound in '{param}' is longer than the {seconds} seconds that this model's audio encoder takes"
        return RequestError(f"{found}; {remedy}.", param)
