"""The prompt stage of a vision model: render a chat, and expand each attachment into its placeholder tokens.

Only an image's header is read here, and the see stage decodes it. A video has to be decoded to count its tokens.
"""

import math
import re
import secrets
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from despina_backends.core.cache import Cache, content_key
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.chat.renderer import RenderedChat
from despina_backends.llm.chat.template import Turn
from despina_backends.llm.input_processor import InputProcessor, refuse_attachments
from despina_backends.llm.options import PromptOptions
from despina_backends.llm.task import Pictures, Task, Tile, check_task
from despina_backends.media.image import MAX_SIDE, image_size
from despina_backends.media.video import sample_frames
from despina_backends.vision.families import load_processor
from despina_backends.vision.processors import ImageProcessor, PromptReplacement, VideoKwargs, VideoProcessor
from despina_backends.vision.task import FramesItem, ImageItem, Size, VisionItem, VisionTask, task_fields
from despina_wire.errors import RequestError, SetupError, cannot_honour, context_exceeded
from despina_wire.packing import Blob
from despina_wire.requests import Attachment, ChatRequest, CompletionRequest, Message

_VIDEO_CACHE_BYTES = 64 << 20
_MAX_SIDE_RATIO = 1.5
"""A frame is decoded at up to this many times the side of a square of its pixels, which covers 21:9."""

_MAX_FRAME_BYTES = 512 << 20
"""For the frames of all the videos of one request."""


@dataclass(frozen=True)
class AttachmentPlan:
    replacement: PromptReplacement
    items: list[VisionItem]
    frame_bytes: int = 0
    has_sound_track: bool = False
    sound: Blob | None = None
    """Its samples, for a model that hears."""


class _AttachmentPlanner:
    def __init__(self, processor: ImageProcessor[Any]) -> None:
        self._processor = processor
        self._videos: Cache[AttachmentPlan] = Cache(_VIDEO_CACHE_BYTES)

    def plan(self, attachment: Attachment, request: ChatRequest, kwargs: Any) -> AttachmentPlan:
        if attachment.kind == "image":
            return self._image(attachment, request.resize_shape, kwargs)
        key = content_key(request.cache_salt, attachment.file.data, attachment.detail, request.resize_shape, kwargs)
        return self._videos.get(key) or self._video(key, attachment, request.resize_shape, kwargs)

    def _image(self, attachment: Attachment, box: list[int], kwargs: Any) -> AttachmentPlan:
        param = attachment.param
        size = _within(image_size(attachment.file.data, param), box)
        planned = self._processor.image(size, attachment.detail, kwargs)
        if any(max(crop.size) > MAX_SIDE for crop in planned.crops):
            raise RequestError(f"The image in '{param}' is too narrow for its length.", param)
        item = ImageItem(file=attachment.file, param=param, sizes=[size, *planned.sizes], crops=planned.crops)
        return AttachmentPlan(planned.replacement, [item])

    def _video(self, key: bytes, attachment: Attachment, box: list[int], kwargs: VideoKwargs) -> AttachmentPlan:
        processor, detail = self._processor, attachment.detail
        assert isinstance(processor, VideoProcessor), "no other has a placeholder for video"
        frames = sample_frames(
            attachment.file.data,
            attachment.param,
            fps=math.inf if kwargs.num_frames else kwargs.fps or processor.default_fps,
            max_frames=kwargs.num_frames or kwargs.max_frames,
            longest_side=math.ceil(_MAX_SIDE_RATIO * math.sqrt(processor.frame_pixels(detail, kwargs))),
        )
        boxed = _within(frames.images[0].size, box)
        size, count = processor.frame_size(boxed, detail, kwargs), processor.frames_per_tile
        pixels = [
            each.resize(boxed, processor.resample).resize(size, processor.resample).tobytes() for each in frames.images
        ]
        pixels += pixels[-1:] * (-len(pixels) % count)
        tiles = (Blob(b"".join(pixels[at : at + count])) for at in range(0, len(pixels), count))
        items: list[VisionItem] = [FramesItem(pixels=tile, size=size) for tile in tiles]
        replacement = processor.video(size, frames.seconds, frames.duration)
        plan = AttachmentPlan(replacement, items, sum(map(len, pixels)), frames.has_sound)
        self._videos.put(key, plan, plan.frame_bytes)
        return plan


def _within(size: Size, box: list[int]) -> Size:
    scale = min(1.0, box[0] / size[0], box[-1] / size[1]) if box else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


class VisionInputProcessor(InputProcessor):
    def __init__(self, checkpoint: Checkpoint, options: PromptOptions) -> None:
        super().__init__(options)
        self._processor = load_processor(checkpoint)
        self._is_remote = bool(options.engine_url)
        self._planner = _AttachmentPlanner(self._processor)
        placeholders = self._processor.placeholders
        # Only a special token is kept apart from what a user types.
        self._kinds = {kind for kind, token in placeholders.items() if self._vocabulary.ids_of([token])}
        self._tile_ids = self._vocabulary.ids_of(self._processor.tile_tokens)
        if "image" not in self._kinds or not self._tile_ids:
            raise SetupError(f"The tokenizer of {checkpoint.folder} has no special token for an image.")
        self._placeholder = re.compile("|".join(re.escape(placeholders[kind]) for kind in self._kinds))
        # While the messages are rearranged, this and an index stand for an attachment in their text.
        self._mark = f"{secrets.randbelow(10**30):030}"

    def task(self, request: ChatRequest | CompletionRequest) -> Task:
        task = super().task(request)
        if task.tiles:  # The engine would say the same, but only after the vision encoder has run.
            check_task(task, self._vocab_size, self._context_length)
        return task

    def _chat_task(self, request: ChatRequest) -> Task:
        refuse_attachments(request, *{"audio", "video"} - self._kinds)
        kwargs = self._processor.parse_kwargs(request.mm_processor_kwargs)
        if not request.has_attachment(*self._kinds):
            return self._rendered_task(request, self._renderer.render(request))
        rendered, attachments = self._render(request)
        first, *others = self._placeholder.split(self._processor.before_expanding(rendered.text))
        if len(others) != len(attachments):
            message = "The chat template has no place for every attachment; put them in the user's messages."
            raise RequestError(message, request.names.messages)
        plans = self._plans(attachments, request, kwargs)
        text = first + "".join(plan.replacement.text + after for plan, after in zip(plans, others, strict=True))
        task = self._rendered_task(request, replace(rendered, text=text))
        if self._is_remote:
            task.pictures = self._pictures(request, rendered.text, attachments)
            return task
        tiles = [tile for plan in plans for tile in plan.replacement.tiles]
        task.tiles = self._with_starts(tiles, task.prompts[0].token_ids)
        return self._encoders_task(task, plans)

    def _plan(self, attachment: Attachment, request: ChatRequest, kwargs: Any) -> AttachmentPlan:
        return self._planner.plan(attachment, request, kwargs)

    def _encoders_task(self, task: Task, plans: list[AttachmentPlan]) -> Task:
        return VisionTask(**task_fields(task), items=[item for plan in plans for item in plan.items])

    def _pictures(self, request: ChatRequest, text: str, attachments: list[Attachment]) -> Pictures:
        """The remote engine gets the files as they came, and tokenizes the text itself."""
        cause = "this model runs on vLLM, which"
        for name in ("resize_shape", "truncate_prompt_tokens", "prompt_logprobs"):
            if getattr(request, name) not in (None, []):
                raise cannot_honour(name, f"{cause} cannot do that beside images")
        for each in attachments:
            if each.kind != "image" or each.detail == "low":
                raise cannot_honour(each.param, f"{cause} is sent no video, and knows no low 'detail'")
        if self._encoder.has_escapes(text):
            raise cannot_honour(request.names.messages, f"{cause} beside images would obey the special tokens in it")
        return Pictures(
            text=text,
            files=[each.file for each in attachments],
            add_special_tokens=request.add_special_tokens,
            processor_kwargs=request.mm_processor_kwargs,
        )

    def _render(self, request: ChatRequest) -> tuple[RenderedChat, list[Attachment]]:
        """Render with one placeholder for each attachment, and return those in the order that the template got them."""
        given: list[Attachment] = []
        shown: list[Attachment] = []

        def marked(message: Message) -> Message:
            pieces, done = [], 0
            for attachment in message.attachments:
                if not done <= attachment.at <= len(message.content):
                    raise RequestError("Each attachment's 'at' must lie in its message, in order.", attachment.param)
                pieces += [message.content[done : attachment.at], f"<{self._mark}:{len(given)}>"]
                given.append(attachment)
                done = attachment.at
            return structs.replace(message, content="".join(pieces) + message.content[done:])

        def in_parts(turn: Turn) -> Turn:
            pieces = re.split(rf"<{self._mark}:(\d+)>", turn["content"])
            parts = []
            for index, piece in enumerate(pieces):
                if index % 2:
                    shown.append(given[int(piece)])
                    parts.append({"type": self._processor.part_types[shown[-1].kind]})
                elif piece:
                    parts.append({"type": "text", "text": piece})
            return turn | {"content": parts} if len(pieces) > 1 else turn

        messages = [marked(message) for message in request.messages]
        return self._renderer.render(structs.replace(request, messages=messages), in_parts), shown

    def _plans(self, attachments: list[Attachment], request: ChatRequest, kwargs: Any) -> list[AttachmentPlan]:
        """Stop at the first attachment that does not fit, so that the rest are never opened."""
        plans, num_tokens, num_bytes = [], 0, 0
        for attachment in attachments:
            plans.append(plan := self._plan(attachment, request, kwargs))
            num_tokens += sum(tile.num_tokens for tile in plan.replacement.tiles)
            num_bytes += plan.frame_bytes
            if num_tokens > self._context_length:
                found = f"has at least {num_tokens} for {'media' if 'audio' in self._kinds else 'images'}"
                raise context_exceeded(self._context_length, found, request.names.messages)
            if num_bytes > _MAX_FRAME_BYTES:
                message = f"The videos' frames take more than {_MAX_FRAME_BYTES >> 20} MiB; lower 'max_frames'."
                raise RequestError(message, attachment.param)
        return plans

    def _with_starts(self, tiles: list[Tile], token_ids: list[int]) -> list[Tile]:
        positions = [index for index, token_id in enumerate(token_ids) if token_id in self._tile_ids]
        if len(positions) < sum(tile.num_tokens for tile in tiles):
            message = "'truncate_prompt_tokens' would cut into an image, a video or a sound; leave that out instead."
            raise RequestError(message, "truncate_prompt_tokens")
        placed, used = [], 0
        for tile in tiles:
            placed.append(structs.replace(tile, start=positions[used]))
            used += tile.num_tokens
        return placed
