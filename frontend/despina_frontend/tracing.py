"""OpenTelemetry traces: a span for a request, for each call to a model, and for each stage. None holds users' text."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from importlib import import_module
from threading import Thread
from urllib.parse import urlsplit

import msgspec
from opentelemetry import propagate
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from despina_frontend.middleware.access_log import FIRST_MESSAGES, UNLOGGED_PATHS
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError
from despina_wire.events import Delta, Done, Event, Failed
from despina_wire.logs import request_id

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}
_FLUSH_SECONDS = 3
_WRITE_SECONDS = 0.2
"""Calls' spans are written together this often, which costs less than each alone, with a cold cache."""
_OPERATIONS = {"completion": "text_completion", "embedding": "embeddings"}
"""By the request's job, where the GenAI conventions have another name for it."""
_SETTINGS = ("max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty")


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


@asynccontextmanager
async def open_tracer() -> AsyncIterator[Tracer | None]:
    """None unless the environment names a collector.

    The provider is not made global, or FastAPI would export spans too, whose URLs may be signed ones.
    """
    if not (endpoint := _setting("ENDPOINT")) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield None
        return
    if (protocol := _setting("PROTOCOL") or "http/protobuf") not in _EXPORTERS:
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is '{protocol}'; use {' or '.join(_EXPORTERS)}.")
    if protocol != "grpc" and urlsplit(endpoint).scheme not in ("http", "https"):
        raise SetupError("OTEL_EXPORTER_OTLP_ENDPOINT needs http:// or https://, or OTEL_EXPORTER_OTLP_PROTOCOL=grpc.")
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = import_module(f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter")
    resource = Resource.create({SERVICE_NAME: "despina"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter()))
    try:
        yield provider.get_tracer("despina")
    finally:
        await asyncio.sleep(2 * _WRITE_SECONDS)
        # A collector that is down must not hold up the exit.
        (flushing := Thread(target=provider.shutdown, daemon=True)).start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)


class TracingMiddleware:
    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in UNLOGGED_PATHS:
            await self._app(scope, receive, send)
            return
        method, status = scope.get("method", "GET"), 499

        async def send_and_watch(message: Message) -> None:
            nonlocal status
            if message["type"] in FIRST_MESSAGES:
                status = message.get("status", 101)
            await send(message)

        # An exception's message may quote a prompt.
        with self._tracer.start_as_current_span(
            method,
            propagate.extract(Headers(scope=scope)),
            SpanKind.SERVER,
            {"http.request.method": method, "despina.request_id": request_id.get()},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                await self._app(scope, receive, send_and_watch)
            finally:
                span.set_attribute("http.response.status_code", status)
                if route := getattr(scope.get("route"), "path", ""):
                    span.update_name(f"{method} {route}")
                    span.set_attribute("http.route", route)
                if status >= 500:
                    span.set_status(StatusCode.ERROR)
                    span.set_attribute("error.type", str(status))


class CallTrace:
    """The span of one call to Triton, and those of its stages. They are written after the reply, not before it."""

    def __init__(self, tracer: Tracer, model: ServedModel, request: msgspec.Struct) -> None:
        self._tracer, self._model, self._request = tracer, model, request
        self._began = time.time_ns()
        self._has_ended = False
        self._finish_reasons: dict[int, str] = {}

    def observe(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Delta) and event.finish_reason:
                self._finish_reasons[event.choice] = event.finish_reason
            elif isinstance(event, Done):
                self.end(event)

    def end(self, last: Done | Failed) -> None:
        """Only the first counts. The callback runs in this task's context, which has the request's span."""
        if not self._has_ended:
            self._has_ended, loop = True, asyncio.get_running_loop()
            loop.call_later(_WRITE_SECONDS - loop.time() % _WRITE_SECONDS, self._write, last, time.time_ns())

    def _write(self, last: Done | Failed, ended: int) -> None:
        job = str(self._request.__struct_config__.tag)
        operation = _OPERATIONS.get(job, job)
        settings = {name: value for name in _SETTINGS if (value := getattr(self._request, name, None)) is not None}
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "despina",
            "gen_ai.request.model": self._model.name,
            "gen_ai.response.model": self._model.id,
            **{f"gen_ai.request.{name}": value for name, value in settings.items()},
        }
        name = f"{operation} {self._model.id}"
        span = self._tracer.start_span(name, kind=SpanKind.CLIENT, attributes=attributes, start_time=self._began)
        if isinstance(last, Failed):
            span.set_attribute("error.type", last.code or str(last.status))
            span.set_status(StatusCode.ERROR)
        elif span.is_recording():
            self._describe(span, last)
        span.end(ended)

    def _describe(self, span: Span, done: Done) -> None:
        parent = set_span_in_context(span)
        for stage in done.stages:
            units = {f"despina.{stage.unit_in}_in": stage.units_in, f"despina.{stage.unit_out}_out": stage.units_out}
            began = stage.ended_ns - round(stage.time_ms * 1e6)
            self._tracer.start_span(stage.name, parent, attributes=units, start_time=began).end(stage.ended_ns)
        if reasons := [reason for _, reason in sorted(self._finish_reasons.items())]:
            span.set_attribute("gen_ai.response.finish_reasons", reasons)
        if usage := done.usage:
            span.set_attributes(
                {
                    "gen_ai.usage.input_tokens": usage.prompt_tokens,
                    "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                    "gen_ai.usage.output_tokens": usage.output_tokens,
                    "gen_ai.latency.time_in_queue": usage.queue_wait_ms / 1000,
                    "gen_ai.latency.time_to_first_token": (usage.queue_wait_ms + usage.prompt_ms) / 1000,
                }
            )
