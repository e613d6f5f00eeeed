"""The task that the prompt stage sends to the generate stage, and the checks that the loaded model can run it.

Custom stages see a task's JSON, so its keys are public.
"""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from despina_backends.llm.parsers.reply_format import ReplyFormat
from despina_wire.base import Count, Record, TokenId
from despina_wire.errors import RequestError, context_exceeded
from despina_wire.events import Prompt, StageReport
from despina_wire.images import PromptRewrite
from despina_wire.packing import Blob
from despina_wire.requests import MAX_CHOICES
from despina_wire.sampling import MAX_LOGPROBS, Sampling
from despina_wire.tts import SpeechParams

_MAX_PROMPT_TOKENS = 1 << 24
_MAX_PROMPT_IDS = 1 << 22
_MAX_ECHO_CHARACTERS = 1 << 24


class Tile(Record, kw_only=True):
    """A run of a prompt's tokens that stands for an image, a part of one, a moment of a video, or a sound."""

    start: Count = 0
    rows: Annotated[int, Meta(ge=1)]
    columns: Annotated[int, Meta(ge=1)]
    moment: Annotated[float, Meta(ge=0, le=2**24)] = 0
    """Its position in time, from the start of its video."""
    top: Annotated[int, Meta(ge=0, le=2**24)] = 0
    left: Annotated[int, Meta(ge=0, le=2**24)] = 0
    """Where it lies in its frame, if a sound track divides that."""
    is_sound: bool = False
    """It is one row, whose tokens follow each other in time."""
    has_paired_markers: bool = False
    """The two tokens before its video share one position, and so do the two after."""
    embeddings: Blob | None = None
    """[rows * columns, width] in float32, from the see stage or the listen stage."""

    @property
    def stop(self) -> int:
        return self.start + self.num_tokens

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class Pictures(Record, kw_only=True):
    """A prompt with images, for a remote engine, which has its own vision encoder."""

    text: str
    """The rendered chat, with one placeholder for each file."""
    files: list[Blob]
    add_special_tokens: bool = False
    processor_kwargs: dict[str, Any] = {}


class Task(Record, kw_only=True, tag_field="job", tag="generate"):
    prompts: Annotated[list[Prompt], Meta(min_length=1, max_length=MAX_CHOICES)]
    sampling: Sampling
    prompt_field: str = "prompt"
    """The request's field to blame for a prompt."""
    starts_text: bool = False
    """The reply opens a new text, and does not continue the prompt's last sentence."""
    drops_space: bool = False
    """The reply's first space belongs to the template."""
    end_ids: list[TokenId] = []
    """These end a reply too, like the model's own."""
    prediction: list[TokenId] = []
    """The predicted output, to draft from."""
    tiles: list[Tile] = []
    """Of the one prompt, in order."""
    modalities: list[str] = []
    """The kinds of the prompt's files, which may choose an adapter."""
    pictures: Pictures | None = None
    """In the place of `tiles`. The prompt's token ids then only tell its length."""
    reply_format: ReplyFormat | None = field(default=None, name="form")
    speech: SpeechParams | None = None
    """Set if the TTS stage speaks the reply."""
    brief: PromptRewrite | None = None
    """Set if the reply is the prompt of an image."""
    stages: list[StageReport] = []

    def __post_init__(self) -> None:
        if self.sampling.constraint:
            self.reply_format = replace(self.reply_format or ReplyFormat(), constraint=self.sampling.constraint)
            self.starts_text = self.drops_space = False  # A first space is the grammar's to allow.


def check_task(task: Task, vocab_size: int, context_length: int) -> None:
    sampling, field = task.sampling, task.prompt_field
    check_sampling_ids(sampling, vocab_size)
    require_known(task.prediction, vocab_size, "prediction")
    for prompt in task.prompts:
        length = len(prompt.token_ids)
        check_prompt_length(length, context_length, field)
        if length == context_length and sampling.max_tokens != 0:
            raise context_exceeded(context_length, "fills it, and leaves no room for a reply", field)
        if length + sampling.min_tokens > context_length:
            raise context_exceeded(context_length, f"has {length}, and 'min_tokens' does not fit", "min_tokens")
        require_known(prompt.token_ids, vocab_size, field)
    _check_cost(task)


def check_sampling_ids(sampling: Sampling, vocab_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        require_known(getattr(sampling, name), vocab_size, name)
    if len(set(sampling.stop_token_ids)) > vocab_size // 2:
        raise RequestError("'stop_token_ids' may hold at most half of the vocabulary.", "stop_token_ids")


def require_known(token_ids: Iterable[int], vocab_size: int, param: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise RequestError(f"'{param}' holds token id {token_id}, but ids end at {vocab_size - 1}.", param)


def check_prompt_length(num_tokens: int, context_length: int, param: str) -> None:
    if not num_tokens:
        raise RequestError(f"'{param}' gives no tokens.", param)
    if num_tokens > context_length:
        raise context_exceeded(context_length, f"has {num_tokens} tokens", param)


def _check_cost(task: Task) -> None:
    """What the prompts cost once each of their choices has its copy. A chat's reply has the prompt's logprobs once."""
    sampling, num_tokens = task.sampling, sum(len(prompt.token_ids) for prompt in task.prompts)
    costs = [
        ("n", "tokens of prompts", sampling.n * num_tokens, _MAX_PROMPT_TOKENS),
        ("echo", "characters", sampling.n * sum(len(prompt.echo) for prompt in task.prompts), _MAX_ECHO_CHARACTERS),
        ("return_token_ids", "ids", sampling.n * num_tokens * sampling.return_token_ids, _MAX_PROMPT_IDS),
    ]
    if sampling.prompt_logprobs is not None:
        count = (sampling.n if task.prompt_field == "prompt" else 1) * num_tokens * (1 + sampling.prompt_logprobs)
        param = "logprobs" if task.prompts[0].offsets else "prompt_logprobs"
        costs.append((param, "log-probabilities", count, MAX_LOGPROBS))
    for param, unit, count, limit in costs:
        if count > limit:
            message = f"'{param}' comes to {count} {unit} over all the choices, and the limit is {limit}"
            raise RequestError(f"{message}; ask for fewer choices, or send fewer tokens at a time.", param)


def check_tiles(task: Task, embedding_width: int) -> None:
    if task.pictures:
        raise RequestError("'pictures' is for a model that runs with --engine-url.", "pictures")
    end = 0
    for tile in task.tiles:
        width, rest = divmod(len(tile.embeddings.data) if tile.embeddings else 0, 4 * (tile.stop - tile.start))
        fits = width and not rest and (embedding_width % width == 0 if tile.is_sound else embedding_width == width)
        is_placed = len(task.prompts) == 1 and end <= tile.start and tile.stop <= len(task.prompts[0].token_ids)
        if not (is_placed and embedding_width and fits):
            raise RequestError("'tiles' must lie in order within one prompt, with this model's embeddings.", "tiles")
        end = tile.stop
