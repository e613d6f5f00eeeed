"""The sampling fields that every text route shares, with other servers' names for them."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator
from starlette.datastructures import Headers

from despina_frontend.api.constraints import ConstraintFields
from despina_frontend.api.content import Content, joined, refuse_reasoning, texts_and_files
from despina_frontend.api.schema import (
    Count,
    EmptyIsAbsent,
    FieldError,
    Items,
    NumTop,
    OnlyNumbers,
    Schema,
    TokenId,
    TokenIds,
    unsupported_field,
)
from despina_frontend.media import Source
from despina_frontend.middleware.auth import presented_key
from despina_wire.packing import Attachment
from despina_wire.sampling import Lora, RepetitionDetection, Sampling

_Fields = TypeVar("_Fields", bound="SamplingFields")

_LLAMA_CPP_REPEAT_LAST_N = 64

Limit = Annotated[int, Field(ge=-1, le=2**63 - 1)]
"""-1 is no limit."""
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
_Weight = Annotated[float, Field(ge=-100, le=100)]
_NumChoices = Annotated[int, Field(ge=1, le=128)]
_PatternSize = Annotated[int, Field(ge=0, le=1024)]
_Word = Annotated[str, Field(max_length=128)]
_StopString = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[Items[_StopString], Field(max_length=256)]
_LogitBias = Annotated[
    dict[TokenId, _Weight],
    Field(fail_fast=True),
    OnlyNumbers,
    BeforeValidator(lambda given: {} if given == [] else given),  # PHP's empty object, and llama.cpp's default.
]
_AdapterName = Annotated[str | None, EmptyIsAbsent]


def merge_alias(fields: Schema, alias: str, name: str, value: object, neutral: object = None) -> None:
    """Sets `name` to what the client gave as `alias`. Where both are given they must agree, or one be `neutral`."""
    if getattr(fields, name) in (None, neutral):
        setattr(fields, name, value)
    elif value not in (neutral, getattr(fields, name)):
        raise FieldError(f"and '{name}' are one setting, and differ", alias)


class CacheFields(Schema):
    cache_salt: str = ""
    """Requests share the prefix cache only if they have the same salt, API key and `X-Tenant-Id`."""
    extra_key: str | Items[str] = ""
    """SGLang's second salt."""
    cache_prompt: bool = True
    """False computes the prompt anew."""

    def cache_partition(self, headers: Mapping[str, str]) -> str:
        """Hashed, so that no API key enters Triton."""
        key = presented_key(Headers({"authorization": headers.get("authorization", "")}))
        partition: list[object] = [self.cache_salt, headers.get("x-tenant-id"), key]
        if self.extra_key or not self.cache_prompt:
            partition += [self.extra_key, self.cache_prompt or uuid.uuid4().hex]
        return hashlib.sha256(json.dumps(partition).encode()).hexdigest()

    def key_files(self, attachments: Iterable[Attachment], headers: Mapping[str, str]) -> None:
        """Put their uuids in this request's partition, to which the media cache adds the API key.

        `cache_prompt` has no part in it, so that a new file replaces the old one either way.
        """
        named = [(each.kind, each.file) for each in attachments if isinstance(each.file, Source) and each.file.uuid]
        if named:
            partition = json.dumps([self.cache_salt, self.extra_key or "", headers.get("x-tenant-id")]).encode()
            prefix = hashlib.sha256(partition).digest()
            for kind, source in named:
                source.cache_key = hashlib.sha256(prefix + f"{kind}:{source.uuid}".encode()).digest()


class Prediction(Schema):
    """Text that the reply is likely to repeat. It speeds decoding, and never changes the reply."""

    type: Literal["content"] = "content"
    content: Content

    @model_validator(mode="after")
    def _refuse_all_but_text(self) -> Self:
        refuse_reasoning(self.content, "content")
        if joined(texts_and_files(self.content, ""))[1]:
            raise FieldError("must be text", "content")
        return self


class RepetitionRule(Schema):
    """Ends a reply whose tail is `min_count` copies of a pattern of tokens."""

    table = "repetition_detection"

    min_pattern_size: _PatternSize = 1
    max_pattern_size: _PatternSize = 0
    min_count: Count = 0


class LoraChoice(Schema):
    """A registered adapter, by its name or by the path that it was registered with."""

    name: _AdapterName = None
    path: _AdapterName = None
    local_path: _AdapterName = None
    scale: _Weight | None = None


class TokenSampling(Schema):
    # How tokens are drawn, and where a reply ends. An image request takes these too, for prompt rewriting.
    # The bounds are those of the wire's `Sampling`, where the fields are explained.
    table = "token_sampling"

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """Like `top_p`, `top_k`, `min_p` and `repetition_penalty`, it defaults to the model's `generation_config.json`."""
    top_p: _Fraction | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Fraction | None = None
    repetition_penalty: _RepetitionPenalty | None = None
    repeat_last_n: Limit | None = None
    top_n_sigma: Annotated[float, Field(ge=0, le=1e6), BeforeValidator(lambda given: 0 if given == -1 else given)] = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: _LogitBias = Field(default_factory=dict)
    allowed_token_ids: TokenIds = Field(default_factory=list, max_length=1 << 19)
    bad_words: Annotated[Items[_Word], Field(max_length=1024), EmptyIsAbsent] = Field(default_factory=list)

    max_tokens: Count | None = None
    """By default, what is left of the context; for a completion, 16."""
    max_completion_tokens: Count | None = None
    """It overrides `max_tokens`."""
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: StopStrings | _StopString = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=1024)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    repetition_detection: RepetitionRule | None = None
    truncate_prompt_tokens: Limit | None = None
    truncation_side: Annotated[Literal["left", "right"], EmptyIsAbsent] = "left"

    # llama.cpp's and SGLang's names.
    n_predict: Limit | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    repeat_penalty: _RepetitionPenalty | None = None
    no_stop_trim: bool | None = None

    @model_validator(mode="after")
    def _merge_sampling_aliases(self) -> Self:
        for alias, name, neutral in _ALIASES:
            if (value := getattr(self, alias)) is not None:
                merge_alias(self, alias, name, None if value == -1 else value, neutral)
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.repeat_last_n == -1:
            self.repeat_last_n = None
        elif self.repeat_last_n is None and self.repeat_penalty not in (None, 1):
            self.repeat_last_n = _LLAMA_CPP_REPEAT_LAST_N
        return self


class SamplingFields(TokenSampling, ConstraintFields, CacheFields):
    table = "sampling"

    seed: Annotated[int, Field(ge=-(2**63))] | None = None
    """-1 is random."""
    prediction: Annotated[Prediction | None, EmptyIsAbsent] = None
    n: _NumChoices = 1
    """How many choices to give. A response has one."""
    n_cmpl: _NumChoices | None = None
    """llama.cpp's name for `n`."""
    best_of: Count = 1
    """At most `n`."""
    prompt_logprobs: NumTop | None = None
    return_token_ids: bool = False
    priority: int = 0

    lora: Annotated[LoraChoice | str | None, EmptyIsAbsent] = None
    adapter: _AdapterName = None
    lora_name: _AdapterName = None
    adapter_path: _AdapterName = None
    lora_path: _AdapterName = None
    lora_scale: _Weight | None = None

    @model_validator(mode="after")
    def _check_choices_and_adapter(self) -> Self:
        if self.best_of > self.n:
            raise unsupported_field("picking the best of several choices", "best_of")
        if self.n_cmpl is not None:
            merge_alias(self, "n_cmpl", "n", self.n_cmpl, 1)
        if self.seed == -1:
            self.seed = None
        if isinstance(self.lora, LoraChoice) and len({self.lora.scale, self.lora_scale} - {None}) > 1:
            raise FieldError("and 'lora.scale' differ", "lora_scale")
        return self

    def wire_fields(self, kind: type[Sampling], headers: Mapping[str, str], model: str) -> dict[str, Any]:
        """The arguments of `kind` that the client gave. Most fields have the same name and form on the wire."""
        rule, prediction = self.repetition_detection, self.prediction
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(kind.__struct_fields__)} | {
            "prediction": "".join(map(str, texts_and_files(prediction.content, ""))) if prediction else "",
            "repetition_detection": RepetitionDetection(**rule.model_dump()) if rule else None,
            "cache_salt": self.cache_partition(headers),
            "lora": self._lora(model),
        }

    def _lora(self, model: str) -> Lora | None:
        """With a scale and no name, `model` is the adapter."""
        lora, scale = LoraChoice(name=self.lora) if isinstance(self.lora, str) else self.lora, self.lora_scale
        names = [self.adapter, self.lora_name, self.adapter_path, self.lora_path]
        if lora:
            names, scale = [lora.name, lora.path, lora.local_path, *names], lora.scale if scale is None else scale
        elif not any(names) and scale in (None, 1):
            return None
        name, *others = list(filter(None, names)) or [model]
        return Lora(name=name, other_names=others, scale=1.0 if scale is None else scale)


_ALIASES = (
    ("n_predict", "max_tokens", None),
    ("max_new_tokens", "max_tokens", None),
    ("min_new_tokens", "min_tokens", 0),
    ("repeat_penalty", "repetition_penalty", 1),
    ("no_stop_trim", "include_stop_str_in_output", False),
)
"""Each alias, its field, and the value that gives way to any other."""
_ADAPTER_FIELDS = ("lora", "adapter", "lora_name", "adapter_path", "lora_path", "lora_scale")


class StageSampling(SamplingFields):
    """An entry of vLLM-Omni's `sampling_params_list`."""

    table = "stage_sampling"

    logprobs: NumTop | None = None

    def laid_over(self, fields: _Fields) -> _Fields:
        """A copy of `fields`, with those that this entry gives in their place."""
        given = self.model_fields_set & SamplingFields.model_fields.keys() - set(_ADAPTER_FIELDS)
        if self._lora(""):
            given.update(_ADAPTER_FIELDS)
        return fields.model_copy(update={name: getattr(self, name) for name in given})
