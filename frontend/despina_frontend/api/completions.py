"""/completions: text that continues a raw prompt."""

from collections.abc import Mapping
from typing import Annotated, Literal, NotRequired, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from despina_frontend.api.constraints import ResponseFormat
from despina_frontend.api.generation import GenerationFields
from despina_frontend.api.openapi import describe
from despina_frontend.api.replies import ChoiceDelta, ChoiceFields, Format, ReplyFields, encoded_array, generate_reply
from despina_frontend.api.schema import (
    EmptyIsAbsent,
    FieldError,
    JsonObject,
    NumTop,
    Prompts,
    is_token_list,
    read_request,
)
from despina_frontend.http.body import Body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_frontend.http.delivery import Delivery
from despina_wire.events import Token
from despina_wire.requests import CompletionRequest

router = APIRouter()

_DEFAULT_MAX_TOKENS = 16


class TextCompletionRequest(GenerationFields):
    table = "completions"

    prompt: Prompts
    """A text, a list of token ids, or a list of either."""
    suffix: str = ""
    """The text after the reply, for a model that can fill in the middle."""
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumTop | bool = False
    """How many alternatives to list for each token. As in chat, `true` takes that number from `top_logprobs`."""
    top_logprobs: NumTop = 0
    response_format: ResponseFormat | None = None

    num_beams: Annotated[int, Field(ge=1, le=32)] = 1
    """Like `length_penalty`, `early_stopping`, `src_lang` and `tgt_lang`, it is for encoder-decoder models."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    early_stopping: Annotated[bool | Literal["never"], EmptyIsAbsent] = False
    src_lang: str = ""
    tgt_lang: str = ""

    @model_validator(mode="after")
    def _check_completion(self) -> Self:
        if "max_tokens" not in self.model_fields_set:
            self.max_tokens = _DEFAULT_MAX_TOKENS
        if self.top_logprobs and self._num_logprobs() != self.top_logprobs:
            raise FieldError("is for chat; on this route, 'logprobs' is that number", "top_logprobs")
        if self.num_beams > 1 and self.stream:
            raise FieldError("above 1 cannot stream: the best beam is known only at the end", "num_beams")
        return self

    def _num_logprobs(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs else None
        return self.logprobs

    def to_wire(self, headers: Mapping[str, str]) -> CompletionRequest:
        answer_schema = self.response_format.answer_schema() if self.response_format else None
        prompts = [self.prompt] if isinstance(self.prompt, str) or is_token_list(self.prompt) else self.prompt
        return self.wire_request(
            CompletionRequest, headers, answer_schema, prompt=prompts, logprobs=self._num_logprobs()
        )


class TextChoice(ChoiceFields):
    text: str
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[JsonObject | None]]


class TextCompletion(ReplyFields):
    choices: list[TextChoice]


@router.post(
    "/completions",
    summary="Continue a raw prompt",
    openapi_extra=describe(
        json=TextCompletionRequest, returns=TextCompletion, events=True, example={"prompt": "Once upon"}
    ),
)
async def create_completion(request: Request) -> Response:
    body = await read_request(request, TextCompletionRequest)
    completion = await in_thread_if_large(lambda: body.to_wire(request.headers))
    reply_format = CompletionFormat(completion, body.reply_options())
    return Delivery(generate_reply(request, reply_format), body.stream)


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    @property
    def scores_prompt(self) -> bool:
        return super().scores_prompt or (self.request.echo and self.request.logprobs is not None)

    def body(self, deltas: list[ChoiceDelta]) -> Body:
        return {
            "choices": [
                self._choice(delta) | {"text": delta.text, "logprobs": self._logprobs(delta)} | self.about_prompt(delta)
                for delta in deltas
            ]
        }

    def _logprobs(self, delta: ChoiceDelta) -> Body | None:
        if (num_top := self.request.logprobs) is None:
            return None
        echoed = delta.prompt_tokens if self.request.echo else []
        tokens = echoed + delta.tokens
        offsets = [token.offset for token in echoed]
        offsets += [delta.prompt.num_characters + token.offset for token in delta.tokens]
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": encoded_array(self._top(token, num_top) for token in tokens),
            "text_offset": offsets,
        }

    def _top(self, token: Token, num_top: int) -> Body | None:
        """As at OpenAI, the token itself is always among them."""
        if token.logprob is None:
            return None
        return {self._name(entry): entry.logprob for entry in (*token.top[:num_top], token)}
