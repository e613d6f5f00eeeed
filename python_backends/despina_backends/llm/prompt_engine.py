"""The prompt stage's engine: validates text requests and turns them into token ids, on worker threads."""

import time
from functools import partial

from despina_backends.core.engine import Engine, Job, RawRequest, WorkerPool
from despina_backends.llm.input_processor import BaseInputProcessor
from despina_backends.llm.task import Task
from despina_wire.events import Accepted, Described, Done, StageReport, Tokenized
from despina_wire.owners import is_batch
from despina_wire.packing import Packed
from despina_wire.requests import (
    ChatRequest,
    CompletionRequest,
    DescribeRequest,
    DetokenizeRequest,
    Request,
    TokenizeRequest,
    decode_request,
)


class PromptEngine(Engine[RawRequest]):
    """Small requests never wait behind a large one. The queue has no bound, since the LLM engine's is next."""

    request_type = RawRequest

    def __init__(self, processor: BaseInputProcessor) -> None:
        super().__init__()
        self._processor = processor
        self._small = self._add_pool(WorkerPool("small"))
        self._large = self._add_pool(WorkerPool("large", num_threads=2))
        self._videos = self._add_pool(WorkerPool("video"))  # Even a small file may take seconds to decode.

    def describe(self) -> Described:
        lacks_jobs = [] if self._processor.can_chat else ["chat"]
        return Described(0, "", "", lacks_jobs=lacks_jobs, why_no_images=self._processor.why_no_images)

    def submit(self, request: RawRequest, job: Job) -> None:
        self._admit(job, request.owner)
        pool = self._large if request.is_large else self._small
        pool.submit(job, partial(self._parse, request.packed, job), size_class=is_batch(request.owner))

    def _parse(self, packed: Packed, job: Job) -> None:
        request = decode_request(packed)
        chat = request.prompt if isinstance(request, TokenizeRequest) else request
        if isinstance(chat, ChatRequest) and chat.has_attachment("video", "audio"):
            self._videos.submit(job, partial(self._process, request, job))
        else:
            self._process(request, job)

    def _process(self, request: Request, job: Job) -> None:
        assert not isinstance(request, DescribeRequest), "the stage answers it"
        if isinstance(request, TokenizeRequest):
            job.emit([Accepted(), Tokenized(token_ids=self._processor.tokenize(request)), Done()])
        elif isinstance(request, DetokenizeRequest):
            job.emit([Accepted(), Tokenized(text=self._processor.detokenize(request.tokens)), Done()])
        else:
            job.close(self._timed_task(request))

    def _timed_task(self, request: ChatRequest | CompletionRequest) -> Task:
        started = time.perf_counter()
        task = self._processor.task(request)
        elapsed_ms = (time.perf_counter() - started) * 1000
        characters = sum(prompt.num_characters for prompt in task.prompts)
        tokens = sum(len(prompt.token_ids) for prompt in task.prompts)
        task.stages.append(StageReport("prompt", elapsed_ms, characters, "characters", tokens, "tokens"))
        return task
