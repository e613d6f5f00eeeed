"""Work stops when its client leaves, and goes on when a signal comes."""

import json
import os
import pty
import re
import signal
import subprocess
import uuid
from contextlib import ExitStack, closing, suppress

import httpx
import pytest

from support.direct import ask, streaming
from support.embedders import MINILM
from support.plain_models import write_model
from support.servers import DESPINA, endless_stream, free_port, serving, user, wait_until

pytestmark = pytest.mark.slow

CHAT = {"job": "chat", "messages": user("Hi"), "ignore_eos": True}
LONG_WORK = {
    "generate": ("chat", CHAT | {"n": 128}),
    "denoise": (
        "images",
        {"job": "image", "prompt": "fog", "n": 10, "num_inference_steps": 200, "width": 512, "height": 512},
    ),
    "embed": ("embeddings", {"job": "embedding", "input": [f"{number} " + "word " * 250 for number in range(2048)]}),
}


@pytest.fixture(scope="module")
def triton(long, tiny_pipeline, sine_voice):
    with serving(long, tiny_pipeline("sd2"), MINILM, sine_voice, "--threads", 1, "--log-format", "json") as running:
        yield running
        assert "Traceback" not in running.log


def endings(server, stage, request_id=None):
    lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{") and line.endswith("}")]
    own = [line for line in lines if line.get("stage") == stage]
    return [line["status"] for line in own if request_id in (None, line["request_id"])]


@pytest.mark.parametrize("stage", LONG_WORK)
def test_cancelling_the_stream_stops_each_kind_of_work(triton, stage):
    (ensemble, request), name = LONG_WORK[stage], uuid.uuid4().hex
    with streaming(triton, ensemble, name, request=json.dumps(request).encode()) as events:
        assert next(events)["event"] == "accepted"
    last = "decode" if stage == "denoise" else stage
    assert wait_until(lambda: endings(triton, last, name), 60) == [499]


def test_metrics_show_a_batch_of_denoising_requests_as_running_until_their_clients_leave(triton):
    def queue():
        return [triton.metric(f"despina_{name}", stage="denoise") for name in ("slots_in_use", "queue_length")]

    request = json.dumps(LONG_WORK["denoise"][1] | {"n": 5, "width": 64, "height": 64}).encode()
    with ExitStack() as clients:
        for _ in range(4):
            next(clients.enter_context(streaming(triton, "images", request=request)))
        wait_until(lambda: queue() == [4, 0], 60)  # A pass has room for 16 images.
        next(clients.enter_context(streaming(triton, "images", request=request)))
        wait_until(lambda: queue() == [4, 1], 60)
    wait_until(lambda: queue() == [0, 0], 60)


def test_a_crowd_that_leaves_is_all_stopped(triton):
    before, request = len(endings(triton, "generate")), json.dumps(CHAT).encode()
    with ExitStack() as crowd:
        for _ in range(40):
            next(crowd.enter_context(streaming(triton, "chat", "1", request=request)))
    wait_until(lambda: len(endings(triton, "generate")) == before + 40, 60)
    assert set(endings(triton, "generate")[before:]) == {499}


@pytest.mark.parametrize(
    "fields", [{"n": 128}, {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}]
)
def test_the_requests_of_a_killed_frontend_stop(triton, fields):
    with serving("--frontend-only", "--triton-address", triton.triton) as frontend:
        body, name = {"messages": user("Hi"), "stream": True, "ignore_eos": True} | fields, uuid.uuid4().hex
        with frontend.http.stream("POST", "/v1/chat/completions", json=body, headers={"X-Request-Id": name}) as reply:
            lines = reply.iter_lines()
            assert next(lines).startswith("data: ")
            frontend.stop(signal.SIGKILL)
            lines.close()
    assert wait_until(lambda: endings(triton, "generate", name), 60) == [499]
    wait_until(lambda: triton.metric("despina_stage_requests") == 0, 60)


def test_sigterm_lets_a_direct_callers_stream_finish(long):
    with serving(long, "--drain-seconds", 500) as server:
        with streaming(server, "chat", "1", request=json.dumps(CHAT | {"n": 128}).encode()) as events:
            assert next(events)["event"] == "accepted"
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(4)
            ask(server, "generate", "1", cancel=True)
            assert list(events)[-1]["code"] == "cancelled"
        assert server.process.wait(60) == 0


def test_sighup_to_every_process_loses_no_request(triton):
    with endless_stream(triton, "long") as stream:
        before = triton.descendants()
        for process in (triton.process, *before):
            process.send_signal(signal.SIGHUP)
        wait_until(lambda: "has been read again" in triton.log)
        assert triton.chat().status_code == 200 and all(next(stream).choices for _ in range(500))
    assert triton.descendants() == before and triton.status() == 200


def test_it_outlives_its_terminal_and_takes_that_for_no_order(long, tmp_path):
    def answers():
        with suppress(httpx.TransportError):
            return http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200

    def failed(metrics):
        return re.search(r"despina_failed_changes_total\S* [1-9]", metrics)

    (terminal, device), port = pty.openpty(), free_port()
    command = ["setsid", "--ctty", DESPINA, "serve", long, "--port", str(port), "--log-format", "json"]
    command += ["--model-repository", tmp_path]
    process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device)
    os.close(device)
    try:
        with closing(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)) as http:
            with os.fdopen(terminal, "rb") as screen:
                assert any(b"Despina is ready" in line for line in screen)
                write_model(tmp_path, "half_written", 'backend: "python"')
            # The stages' log lines for these would fill a pipe that nobody read.
            assert all(answers() for _ in range(1000))
            assert "despina_failed_changes_total" in (metrics := http.get("/metrics").text) and not failed(metrics)
            wait_until(lambda: process.send_signal(signal.SIGHUP) or failed(http.get("/metrics").text), pause=1)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
