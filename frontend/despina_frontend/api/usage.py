"""`usage`, `timings` and `metrics`."""

from typing import NotRequired

import msgspec
from typing_extensions import TypedDict

from despina_frontend.http.body import Body
from despina_wire.events import Done, Usage


class UsageFields(TypedDict):
    # What `usage_fields` adds to a reply, for the OpenAPI description.
    usage: Body
    timings: dict[str, float]
    metrics: NotRequired[Body]


def usage_fields(done: Done, with_stages: bool) -> Body:
    body: Body = {"usage": _usage(done.usage), "timings": _timings(done.usage)} if done.usage else {}
    if with_stages:
        body["metrics"] = {"stage_metrics": msgspec.to_builtins(done.stages)}
    return body


def _usage(usage: Usage) -> Body:
    details = {"reasoning_tokens": usage.reasoning_tokens, "audio_tokens": usage.talker_tokens}
    if usage.talker_tokens:
        details["text_tokens"] = usage.completion_tokens - usage.reasoning_tokens
    if usage.accepted_prediction_tokens or usage.rejected_prediction_tokens:
        details["accepted_prediction_tokens"] = usage.accepted_prediction_tokens
        details["rejected_prediction_tokens"] = usage.rejected_prediction_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "audio_tokens": usage.prompt_audio_tokens},
        "completion_tokens_details": details,
    }


def _timings(usage: Usage) -> Body:
    computed = usage.prompt_tokens - usage.cached_tokens
    return {
        "prompt_n": computed,
        "cache_n": usage.cached_tokens,
        "prompt_ms": usage.prompt_ms,
        "prompt_per_second": _per_second(computed, usage.prompt_ms),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": usage.predicted_ms,
        # The first token comes out of the prefill, and its time is counted there.
        "predicted_per_second": _per_second(usage.completion_tokens - 1, usage.predicted_ms),
        "queue_wait_ms": usage.queue_wait_ms,
        "time_to_first_token_ms": usage.queue_wait_ms + usage.prompt_ms,
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_drafts,
    } | ({"peak_memory": usage.peak_memory_bytes / 1e9} if usage.peak_memory_bytes else {})


def _per_second(count: int, milliseconds: float) -> float:
    return max(count, 0) * 1000 / milliseconds if milliseconds > 0 else 0.0
