"""Run a chat or a completion, and turn its events into deltas. A stream sends each delta; a whole reply joins them."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NotRequired

import msgspec
from fastapi import Request
from typing_extensions import TypedDict

from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.usage import UsageFields, usage_fields
from despina_frontend.http.body import Body
from despina_frontend.http.byte_budget import spend
from despina_frontend.media import loader_of
from despina_frontend.triton.gateway import gateway_of
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, CallDelta, Candidate, Delta, Done, Event, Prompt, Scored, Token
from despina_wire.requests import ChatRequest, CompletionRequest
from despina_wire.sampling import MAX_LOGPROBS
from despina_wire.tts import AudioChunk

_FEW_TOKENS = 64
"""With 20 alternatives each, these take about a millisecond to write."""
_BYTES_PER_LOGPROB = 300
"""As a record, and then as JSON."""
_AUDIO_UNIT_BYTES = 6
"""The SDKs join deltas of audio as base64, which needs threes of bytes, and players need whole 16-bit samples."""


@dataclass
class AudioDelta:
    data: bytearray
    transcript: str
    whole_transcript: str | None = None
    """In the last delta."""
    header: bytes = b""
    id: str = ""
    expires_at: int = 0
    """In the last delta, once its transcript is kept."""


@dataclass
class ChoiceDelta:
    index: int
    prompt: Prompt
    is_first: bool = False
    text: str = ""
    prompt_tokens: list[Token] = field(default_factory=list)
    """The scored prompt, in the first delta."""
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    audio: AudioDelta | None = None


class DeltaSplitter:
    """Each choice's first delta holds its echo, and waits for the prompt's scores if those are due."""

    def __init__(self, n: int, waits_for_scores: bool) -> None:
        self._n = n
        self._waits_for_scores = waits_for_scores
        self._prompts: list[Prompt] = []
        self._spoken: dict[int, AudioDelta] = {}
        """For each choice, the bytes that are held back, and the transcript so far."""

    def split(self, event: Event) -> list[ChoiceDelta]:
        match event:
            case Delta(choice, text, tokens, finish_reason, stop_reason, reasoning, calls):
                prompt = self._prompts[choice // self._n]
                return [
                    ChoiceDelta(choice, prompt, False, text, [], tokens, finish_reason, stop_reason, reasoning, calls)
                ]
            case Accepted(prompts):
                self._prompts = prompts
                numbers = () if self._waits_for_scores else range(len(prompts))
                return [delta for number in numbers for delta in self._first_deltas(number, [])]
            case Scored(number, tokens):
                return self._first_deltas(number, tokens)
            case AudioChunk():
                return [ChoiceDelta(event.choice, self._prompts[event.choice // self._n], audio=self._audio(event))]
        return []

    def _audio(self, chunk: AudioChunk) -> AudioDelta:
        spoken = self._spoken.setdefault(chunk.choice, AudioDelta(bytearray(), ""))
        spoken.transcript += chunk.transcript
        data = spoken.data + chunk.data
        if chunk.is_last:
            return AudioDelta(data, chunk.transcript, spoken.transcript, chunk.header)
        cut = len(data) - len(data) % _AUDIO_UNIT_BYTES
        spoken.data = data[cut:]
        return AudioDelta(data[:cut], chunk.transcript)

    def _first_deltas(self, number: int, scores: list[Token]) -> list[ChoiceDelta]:
        prompt = self._prompts[number]
        return [ChoiceDelta(number * self._n + place, prompt, True, prompt.echo, scores) for place in range(self._n)]


class ChoiceAccumulator:
    """Each choice's deltas, joined as they come."""

    def __init__(self) -> None:
        self._choices: dict[int, ChoiceDelta] = {}

    def add(self, delta: ChoiceDelta) -> None:
        whole = self._choices.setdefault(delta.index, delta)
        if whole is delta:
            return
        whole.text += delta.text
        whole.tokens += delta.tokens
        whole.reasoning += delta.reasoning
        for call in delta.calls:
            if call.id:
                whole.calls.append(call)
            else:
                whole.calls[call.index].arguments += call.arguments
        if delta.audio:
            whole.audio = _extended(whole.audio, delta.audio)
        whole.finish_reason, whole.stop_reason = delta.finish_reason, delta.stop_reason

    def in_order(self) -> list[ChoiceDelta]:
        return [self._choices[index] for index in sorted(self._choices)]


def _extended(audio: AudioDelta | None, more: AudioDelta) -> AudioDelta:
    audio = audio or AudioDelta(bytearray(), "")
    audio.data += more.data
    audio.data[: len(more.header)] = more.header
    audio.transcript += more.transcript
    audio.id, audio.expires_at = more.id, more.expires_at
    return audio


class ChoiceFields(TypedDict):
    # This and `ReplyFields` are what `Format` writes for every route, for the OpenAPI description.
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]
    stop_reason: NotRequired[str | int | None]
    logprobs: Body | None
    token_ids: NotRequired[list[int]]


class ReplyFields(UsageFields):
    id: str
    object: str
    created: int
    model: str


class Format(ABC):
    """How a route writes a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: ChatRequest | CompletionRequest, options: ReplyOptions) -> None:
        self.request = request
        self.options = options

    @classmethod
    def head(cls, options: ReplyOptions, model: str) -> Body:
        """The fields that open a reply, and each chunk of a stream."""
        return {
            "id": f"{cls.id_prefix}-{options.request_id or uuid.uuid4().hex}",
            "object": cls.chunk_object if options.stream else cls.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None

    @abstractmethod
    def body(self, deltas: list[ChoiceDelta]) -> Body:
        """`choices`, and whatever else these deltas add to a reply or a chunk."""

    def _choice(self, delta: ChoiceDelta) -> Body:
        choice: Body = {"index": delta.index, "finish_reason": delta.finish_reason}
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self.request.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def about_prompt(self, delta: ChoiceDelta, with_scores: bool = True) -> Body:
        about: Body = {}
        if delta.is_first and self.request.return_token_ids:
            about["prompt_token_ids"] = delta.prompt.token_ids
        if delta.is_first and with_scores and (num_top := self.request.prompt_logprobs) is not None:
            about["prompt_logprobs"] = encoded_array(self._ranked(token, num_top) for token in delta.prompt_tokens)
        return about

    def _ranked(self, token: Token, num_top: int) -> Body | None:
        if token.logprob is None:
            return None
        return {
            str(entry.id): {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": self._name(entry)}
            for entry in (token, *token.top[:num_top])
        }

    def _name(self, token: Candidate) -> str:
        """A token that is only part of a character gets a name that no other token has."""
        if self.options.return_tokens_as_token_ids:
            return f"token_id:{token.id}"
        try:
            return token.utf8.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)


def encoded_array(items: Iterable[object]) -> msgspec.Raw:
    """Encoded an item at a time. One call for all would hold the GIL throughout, and need every item in memory."""
    return msgspec.Raw(b"[%b]" % b",".join(map(msgspec.json.encode, items)))


async def generate_reply(
    request: Request, reply_format: Format, issue_audio_id: Callable[[str], Awaitable[tuple[str, int]]] | None = None
) -> AsyncGenerator[Body, None]:
    """A stream's chunks, or the one body that they fold into."""
    gateway, options = gateway_of(request), reply_format.options
    if isinstance(reply_format.request, ChatRequest):
        model = await gateway.find_chat_model(options.model, reply_format.request)
        await loader_of(request).load(reply_format.request)
    else:
        model = await gateway.find(options.model, "completion")
    head = reply_format.head(options, model.name)
    size = ReplySize(reply_format.request, options.stream, model.description.context_length if model.description else 0)
    splitter, choices = DeltaSplitter(reply_format.request.n, reply_format.scores_prompt), ChoiceAccumulator()
    with gateway.call(model, reply_format.request, stream=options.stream) as call:
        async for event in call:
            size.add(event)
            if options.stream and isinstance(event, Accepted):
                yield {}
            for delta in splitter.split(event):
                if issue_audio_id and delta.audio and delta.audio.whole_transcript is not None:
                    delta.audio.id, delta.audio.expires_at = await issue_audio_id(delta.audio.whole_transcript)
                if options.stream:
                    yield head | await _written(reply_format, [delta])
                else:
                    choices.add(delta)
            if isinstance(event, Done):
                totals = usage_fields(event, options.return_stage_metrics)
                if not options.stream:
                    yield head | await _written(reply_format, choices.in_order()) | totals
                elif options.stream_options.include_usage or options.return_stage_metrics:
                    yield head | {"choices": []} | totals


async def _written(reply_format: Format, deltas: list[ChoiceDelta]) -> Body:
    if sum(len(delta.prompt_tokens) + len(delta.tokens) for delta in deltas) > _FEW_TOKENS:
        return await asyncio.to_thread(reply_format.body, deltas)
    return reply_format.body(deltas)


class ReplySize:
    """Bounds what one reply holds in this process. The generate stage bounds what its prompts add."""

    def __init__(self, request: ChatRequest | CompletionRequest, is_streamed: bool, context_length: int) -> None:
        """One long choice is refused only if it does grow too large, since `max_tokens` is seldom reached."""
        self._request = request
        self._is_streamed = is_streamed
        self._count = 0
        num_choices = request.n * (len(request.prompt) if isinstance(request, CompletionRequest) else 1)
        if not is_streamed and num_choices > 1 and (request.logprobs is not None or request.return_token_ids):
            num_tokens = min(request.max_tokens or request.min_tokens, context_length or MAX_LOGPROBS)
            self._check(num_choices * num_tokens * (1 + (request.logprobs or 0)))

    def add(self, event: Event) -> None:
        if isinstance(event, Scored):
            copies = self._request.n if isinstance(self._request, CompletionRequest) and not self._is_streamed else 1
            spend(_BYTES_PER_LOGPROB * _count(event.tokens) * copies)
        elif isinstance(event, Delta) and event.tokens and not self._is_streamed:
            self._count += (count := _count(event.tokens))
            self._check(self._count)
            spend(_BYTES_PER_LOGPROB * count)

    def _check(self, count: int) -> None:
        if count > MAX_LOGPROBS:
            request = self._request
            param = "top_logprobs" if request.logprobs and isinstance(request, ChatRequest) else "logprobs"
            param = "return_token_ids" if request.logprobs is None else param
            message = f"With '{param}', this reply lists more than {MAX_LOGPROBS} tokens and alternatives"
            raise RequestError(f"{message}; stream it, or lower 'n' or 'max_tokens'.", param)


def _count(tokens: list[Token]) -> int:
    return sum(1 + len(token.top) for token in tokens)
