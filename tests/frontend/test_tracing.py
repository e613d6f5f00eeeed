"""Traces, from a frontend of its own on the shared server's Triton."""

import asyncio
import os

import pytest

from despina_frontend.tracing import open_tracer
from despina_wire.errors import SetupError
from support.checkpoints import SMALL
from support.collector import collecting
from support.servers import endless_stream, free_port, serving, user

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def traced(server, environment):
    return serving("--frontend-only", "--triton-address", server.triton, env=os.environ | environment)


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_request_is_a_trace_with_a_span_for_each_stage_and_none_of_its_text(server, protocol):
    with collecting(protocol) as collector:
        with traced(server, collector.environment) as frontend:
            body = {"messages": user("A secret question"), "max_tokens": 4, "temperature": 0}
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
            usage = frontend.http.post("/v1/chat/completions?secret=1", json=body, headers=headers).json()["usage"]
            assert frontend.chat("secret " * 9000).status_code == 400
            frontend.http.post("/v1/chat/completions", json=body, headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
            endless_stream(frontend).close()
            assert frontend.status() == 200
        spans = collector.spans  # Stopping sends what was left.

    ours = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    assert ours.keys() == {"POST /chat/completions", f"chat {SMALL}", "prompt", "generate"}
    request, call, prompt, generate = map(ours.get, ["POST /chat/completions", f"chat {SMALL}", "prompt", "generate"])
    assert (request.parent_span_id.hex(), call.parent_span_id) == (PARENT, request.span_id)
    assert prompt.parent_span_id == generate.parent_span_id == call.span_id
    times = [call.start_time_unix_nano, prompt.end_time_unix_nano, generate.end_time_unix_nano, call.end_time_unix_nano]
    assert times == sorted(times) and generate.start_time_unix_nano > prompt.start_time_unix_nano
    told = attributes(call)
    assert (told["gen_ai.usage.input_tokens"], told["gen_ai.usage.output_tokens"]) == (usage["prompt_tokens"], 4)
    assert told["gen_ai.response.finish_reasons"].values[0].string_value == "length"
    assert attributes(collector.batches[0].resource)["service.name"] == "despina"

    failures = [attributes(span).get("error.type") for span in spans if span.name == call.name and span is not call]
    assert [each for each in failures if each] == ["context_length_exceeded", "cancelled"]
    assert len({span.trace_id for span in spans}) == 3  # Neither the health check nor what its caller did not sample.
    assert "secret" not in str(collector.batches)


@pytest.mark.slow
def test_a_collector_that_is_down_fails_no_request_and_no_exit(server):
    with traced(server, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}) as frontend:
        assert frontend.chat().status_code == 200
        assert frontend.stop() == 0 and "Traceback" not in frontend.log


def test_tracing_is_off_unless_a_collector_is_named_rightly(monkeypatch):
    async def tracer():
        async with open_tracer() as opened:
            return opened

    assert asyncio.run(tracer()) is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:4318")
    with pytest.raises(SetupError, match="needs http://"):
        asyncio.run(tracer())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(SetupError, match="use http/protobuf or grpc"):
        asyncio.run(tracer())
