"""The frontend's Prometheus metrics."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from despina_wire.events import Delta, Done, Event
from despina_wire.images import GeneratedImage
from despina_wire.tts import AudioChunk

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)] + [1000]


def _seconds(name: str, help_text: str, *labels: str) -> Histogram:
    return Histogram(f"despina_{name}_seconds", help_text, labels, buckets=_BUCKETS, registry=REGISTRY)


def _counter(name: str, help_text: str, *labels: str) -> Counter:
    return Counter(f"despina_{name}", help_text, labels, registry=REGISTRY)


REQUESTS = _counter("requests", "Requests that have ended; 499 if the client left first.", "route", "status")
REQUEST_TIME = _seconds("request", "From a request's first byte to its reply's last.", "route")
OPEN_REQUESTS = Gauge("despina_open_requests", "Requests that are being answered.", registry=REGISTRY)
OPEN_CALLS = Gauge("despina_open_calls", "Calls to Triton that have not ended.", registry=REGISTRY)
OPEN_SESSIONS = Gauge("despina_open_sessions", "Sessions of the Realtime API.", registry=REGISTRY)
RETRIES = _counter("retries", "Calls that went on to another replica.")
BROKEN_STREAMS = _counter("broken_streams", "Replies that failed after their status was sent.", "status")

_TIME_TO_FIRST = {
    Delta: _seconds("time_to_first_token", "From the call to its first token, with the queue.", "model"),
    GeneratedImage: _seconds("time_to_first_picture", "From the call to its first preview or image.", "model"),
    AudioChunk: _seconds("time_to_first_sound", "From the call to its first audio.", "model"),
}
_TIME_BETWEEN_TOKENS = _seconds("time_between_tokens", "Between two deltas of a reply's first choice.", "model")
_QUEUE = _seconds("queue", "A request's time in the queue.", "model")
_STAGE = _seconds("stage", "A request's time in each stage.", "model", "stage")
_PROMPT = _counter("prompt_tokens", "Tokens of prompts.", "model")
_CACHED = _counter("cached_prompt_tokens", "Those of them that came from the prefix cache.", "model")
_COMPLETION = _counter("completion_tokens", "Tokens of replies.", "model")


class CallMetrics:
    """Records the latencies and token counts of one call to Triton, from its events."""

    def __init__(self, model: str, *, is_live: bool = True) -> None:
        """Of a batch's call only the tokens count: it waits by design, and would hide how live requests fare."""
        self._model = model
        self._is_live = is_live
        self._began = time.perf_counter()
        self._awaited = dict[type, Histogram](_TIME_TO_FIRST.items())
        self._last_delta: float | None = None

    def observe(self, events: list[Event]) -> None:
        now = time.perf_counter()
        if events and isinstance(done := events[-1], Done):
            self._count_tokens(done)
        for event in events if self._is_live else ():
            if isinstance(event, AudioChunk) and not event.data:
                continue
            if first := self._awaited.pop(type(event), None):
                first.labels(self._model).observe(now - self._began)
            if isinstance(event, Delta) and event.choice == 0:
                if self._last_delta is not None:
                    _TIME_BETWEEN_TOKENS.labels(self._model).observe(now - self._last_delta)
                self._last_delta = now
            elif isinstance(event, Done):
                self._observe_totals(event)

    def _observe_totals(self, done: Done) -> None:
        for stage in done.stages:
            _STAGE.labels(self._model, stage.name).observe(stage.time_ms / 1000)
        if usage := done.usage:
            _QUEUE.labels(self._model).observe(usage.queue_wait_ms / 1000)

    def _count_tokens(self, done: Done) -> None:
        if usage := done.usage:
            _PROMPT.labels(self._model).inc(usage.prompt_tokens)
            _CACHED.labels(self._model).inc(usage.cached_tokens)
            _COMPLETION.labels(self._model).inc(usage.completion_tokens)
