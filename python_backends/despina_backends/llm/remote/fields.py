"""A task's fields in vLLM's protocol: what is refused, and the body of each request to the upstream."""

import base64
import hashlib
import json
from collections import Counter
from dataclasses import dataclass

from despina_backends.llm.models.config import TextModel
from despina_backends.llm.remote.choice import MAX_LISTED_TOKENS, RemoteChoice
from despina_backends.llm.task import Pictures, Task
from despina_backends.llm.tokenizer import Vocabulary
from despina_backends.llm.upstream import Body
from despina_wire.errors import cannot_honour
from despina_wire.sampling import Sampling

_MAX_STOP_TOKENS = 112
"""vLLM's workers hold 128, and it adds the model's own."""
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Grammars:
    """In Lark. The upstream can follow a grammar only from its start."""

    reply: str = ""
    answer: str = ""
    """For what follows the reasoning, if a budget may end that."""


def refuse_unsupported(task: Task, model: TextModel) -> None:
    sampling = model.with_defaults(task.sampling)  # The penalty that `repeat_last_n` bounds may be the model's own.
    lacking = {
        "top_n_sigma": sampling.top_n_sigma,
        "repeat_last_n": sampling.repeat_last_n is not None and sampling.repetition_penalty not in (None, 1),
        "prediction": task.prediction,
        "lora_scale": sampling.lora and sampling.lora.scale != 1,
        "tiles": task.tiles,
    }
    for name, is_given in lacking.items():
        if is_given:
            raise cannot_honour(name, "this model runs on vLLM, which has no such setting")
    limits = dict.fromkeys(("allowed_token_ids", "logit_bias"), MAX_LISTED_TOKENS) | {
        "stop_token_ids": _MAX_STOP_TOKENS - len(task.end_ids)
    }
    for name, limit in limits.items():
        if len(set(getattr(sampling, name))) > limit:
            raise cannot_honour(name, f"this model runs on vLLM, which takes at most {limit} of them")


def common_fields(sampling: Sampling, model: str, is_priority_global: bool) -> Body:
    body: Body = {"model": model}
    if sampling.cache_salt:  # vLLM limits its length and its characters.
        body["cache_salt"] = hashlib.sha256(sampling.cache_salt.encode()).hexdigest()
    # The upstream knows no owners, so there a priority would put one key's work before another's.
    if is_priority_global and sampling.priority:
        body["priority"] = max(-_MAX_INT32, min(sampling.priority, _MAX_INT32))
    return body


def stream_request(task: Task, choice: RemoteChoice, grammars: Grammars, vocabulary: Vocabulary) -> tuple[str, Body]:
    """The path and the body that ask for the rest of a choice, or for its one dictated token."""
    sampling = task.sampling
    body = _sampling_fields(sampling, choice, grammars)
    if not task.pictures:
        prompt_ids = task.prompts[choice.index // sampling.n].token_ids
        return "/v1/completions", body | {"prompt": prompt_ids + choice.token_ids}
    if sampling.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
    if sampling.max_tokens is None and not choice.dictated_ids:  # The upstream counts the images' tokens itself.
        del body["max_tokens"]
    written = b"".join(map(vocabulary.bytes_of, choice.token_ids)).decode(errors="replace")
    return "/v1/chat/completions", body | _picture_fields(task.pictures, written)


def _picture_fields(pictures: Pictures, written: str) -> Body:
    """Only a chat takes images. Its template is one string, so the prompt is still the one that was rendered here."""
    urls = (f"data:image/*;base64,{base64.b64encode(file.data).decode()}" for file in pictures.files)
    body: Body = {
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}],
        "chat_template": f"{{{{ {json.dumps(pictures.text + written, ensure_ascii=False)} }}}}",
        "add_special_tokens": pictures.add_special_tokens,
    }
    return body | ({"mm_processor_kwargs": pictures.processor_kwargs} if pictures.processor_kwargs else {})


def _sampling_fields(sampling: Sampling, choice: RemoteChoice, grammars: Grammars) -> Body:
    """Even neutral values are stated, since the upstream has defaults of its own."""
    num_written = len(choice.token_ids)
    max_tokens = 1 if choice.dictated_ids else choice.max_tokens - num_written
    body: Body = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
        "max_tokens": max_tokens,
        "min_tokens": max(0, min(sampling.min_tokens - num_written, max_tokens)),
        "ignore_eos": sampling.ignore_eos,
        "stop_token_ids": sorted(choice.end_ids),
        "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
        # vLLM refuses a top_p of 0, which keeps one token.
        "top_p": sampling.top_p or 1.0,
        "top_k": 1 if sampling.top_p == 0 else max(0, min(sampling.top_k or 0, _MAX_INT32)),
        "min_p": sampling.min_p or 0.0,
        "repetition_penalty": sampling.repetition_penalty or 1.0,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }
    if sampling.seed is not None:
        body["seed"] = _seed(sampling.seed, choice.index % sampling.n, num_written)
    if bias := _logit_bias(sampling, choice.token_ids):
        body["logit_bias"] = bias
    if allowed := choice.dictated_ids or sorted(set(sampling.allowed_token_ids)):
        body["allowed_token_ids"] = allowed
    if sampling.logprobs is not None:
        body |= {"logprobs": sampling.logprobs, "return_tokens_as_token_ids": True}
    if not choice.dictated_ids:
        if sampling.bad_words:
            body["bad_words"] = sampling.bad_words
        if grammar := grammars.answer if choice.starts_answer else "" if num_written else grammars.reply:
            body["structured_outputs"] = {"grammar": grammar}
    return body


def _seed(seed: int, choice: int, num_written: int) -> int:
    """Each stream needs random numbers of its own. The first gives what the upstream would for the same seed."""
    if not (choice or num_written):
        return seed % 2**63
    return int.from_bytes(hashlib.sha256(repr((seed, choice, num_written)).encode()).digest()[:8]) >> 1


def _logit_bias(sampling: Sampling, written: list[int]) -> dict[int, float]:
    """To the upstream a resumed reply's tokens are prompt, which it does not penalize. So their penalties go here."""
    bias = dict(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token_id, count in Counter(written).most_common(MAX_LISTED_TOKENS - len(bias)):
            penalty = sampling.presence_penalty + count * sampling.frequency_penalty
            bias[token_id] = max(-100.0, min(bias.get(token_id, 0.0) - penalty, 100.0))
    return bias
