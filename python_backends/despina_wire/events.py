"""What stages emit.

A reply starts with `Accepted` and ends with `Done`. `Failed` may take the place of any event, and also ends it.
"""

from functools import cache, reduce
from operator import or_
from types import GenericAlias
from typing import Any, Literal, TypeAlias

import msgspec

from despina_wire import asr, embedding, images, tts, turn  # noqa: F401 (they define events)
from despina_wire.base import BaseEvent, RunsOn
from despina_wire.base import Failed as Failed
from despina_wire.base import StageReport as StageReport


class Candidate(msgspec.Struct, omit_defaults=True, gc=False):
    """A token, with its place in the raw distribution if that was asked for."""

    id: int
    utf8: bytes = b""
    """The token's own bytes, which may be part of a character. Base64 in JSON."""
    logprob: float | None = None
    rank: int | None = None


class Token(Candidate, omit_defaults=True):
    offset: int = 0
    """Where it starts, in characters of the prompt's or the choice's text."""
    top: list[Candidate] = []


class Prompt(msgspec.Struct, omit_defaults=True):
    token_ids: list[int]
    num_characters: int = 0
    echo: str = ""
    """Text to put before each of its choices."""
    offsets: list[int] = []
    """Where each token starts in `echo`, if its tokens are to be scored."""
    num_tokens: int = 0
    """Set in `Accepted`, which has the ids only on request."""


class Usage(msgspec.Struct):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_wait_ms: float
    prompt_ms: float
    predicted_ms: float
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    prompt_image_tokens: int = 0
    completion_image_tokens: int = 0
    """These two are the shares of `prompt_tokens` and `completion_tokens` that a denoiser has as images."""
    accepted_prediction_tokens: int = 0
    """Tokens of the request's `prediction` that the reply repeated, over all choices."""
    rejected_prediction_tokens: int = 0
    """And those that it did not."""
    prompt_audio_tokens: int = 0
    cached_audio_tokens: int = 0
    """These two are the shares of `prompt_tokens` and `cached_tokens` that stand for sound."""
    talker_tokens: int = 0
    """The frames of sound that an omni model's talker wrote. They are not among `completion_tokens`."""
    peak_memory_bytes: int = 0
    """Of the stage that ran the model, since it started. 0 if that runs elsewhere."""

    @property
    def output_tokens(self) -> int:
        """Text and sound together, as OpenAI counts them."""
        return self.completion_tokens + self.talker_tokens


class Accepted(BaseEvent, tag="accepted"):
    """The request is valid. Choice `i` of a request for `n` belongs to prompt `i // n`."""

    prompts: list[Prompt] = []


class Scored(BaseEvent, tag="scored"):
    """Every token of one prompt with its log-probability. It comes before any delta of that prompt."""

    prompt: int
    tokens: list[Token]


class CallDelta(msgspec.Struct, omit_defaults=True):
    """More of one tool call. Its first delta alone has the id and the name, and it ends before the next begins."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


FinishReason = Literal["stop", "length", "tool_calls"]


class Delta(BaseEvent, tag="delta"):
    """More of one choice. Text may lag behind tokens, while it is incomplete or may become a marker.

    Within a delta, reasoning comes before text, and text before calls.
    """

    choice: int
    text: str = ""
    tokens: list[Token] = []
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    calls: list[CallDelta] = []


class Tokenized(BaseEvent, tag="tokenized"):
    token_ids: list[int] = []
    text: str = ""


class Described(BaseEvent, tag="described"):
    context_length: int
    """0 for a model that reads no tokens."""
    runner: str
    precision: str
    adapters: list[str] = []
    lacks_jobs: list[str] = []
    """Jobs of its ensemble that this checkpoint cannot do."""
    more_jobs: list[str] = []
    runs_on: list[RunsOn] = []
    max_sequences: int = 0
    why_no_images: str = ""
    """Set for a vision model that is served for text alone."""
    voices: list[str] = []
    """An omni model's speakers."""

    @classmethod
    def of(cls, context_length: int, main: RunsOn) -> "Described":
        """For jobs other than text and ASR, ONNX Runtime in fp32 on the CPU goes by the name of `graph`."""
        is_plain = (main.runner.partition("+")[0], main.device, main.precision) == ("onnxruntime", "cpu", "fp32")
        return cls(context_length, "graph" if is_plain else main.runner, main.precision, runs_on=[main])


class Done(BaseEvent, tag="done"):
    usage: Usage | None = None
    stages: list[StageReport] = []


Event: TypeAlias = BaseEvent
"""A new kind of model adds an event by subclassing this, in a module that both its stage and its route import."""


def event_list_type() -> Any:
    """For msgspec, which decodes into a union of all the classes."""
    return _event_decoder(tuple(BaseEvent.__subclasses__())).type


def decode_events(data: bytes) -> list[Event]:
    return _event_decoder(tuple(BaseEvent.__subclasses__())).decode(data)


@cache
def _event_decoder(classes: tuple[type[Event], ...]) -> msgspec.json.Decoder[list[Event]]:
    return msgspec.json.Decoder(GenericAlias(list, reduce(or_, classes)))
