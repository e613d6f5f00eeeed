"""An upstream that is late, dies, returns or is another model, through real servers with a tiny vision model."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest
from tritonclient.grpc import InferenceServerClient

from support.media import data_uri, saved
from support.servers import DESPINA, free_port, launch, serving, user, wait_until
from support.vision import disc

pytestmark = pytest.mark.slow

KEY = "a-secret-of-the-engine"


def picture(color="red", text="What is it?", **image):
    url = {"url": data_uri(saved(disc(color, (64, 64))))} | image
    return user([{"type": "text", "text": text}, {"type": "image_url", "image_url": url}])


def refusal(folder, url, key):
    command = [DESPINA, "serve", folder, "--port", "0", "--engine-url", url, "--engine-key", key]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode and key not in result.stderr and "Traceback" not in result.stderr
    return result.stderr


class Pair:
    """The front is started first, as it may be under compose."""

    def __init__(self, folder, weightless, stack):
        self.folder, self.weightless, self._stack, self.port = folder, weightless, stack, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        environment = os.environ | {"DESPINA_ENGINE_KEY": KEY}
        self.front = stack.enter_context(serving(weightless, "--engine-url", self.url, env=environment, wait=False))
        wait_until(lambda: "Waiting for it" in self.front.log or self.front.process.poll(), 300)
        self.start_upstream()
        self.front.wait_until_ready()

    def start_upstream(self):
        flags = ["--api-key", KEY, "--precision", "fp32", "--trust-request-chat-template", "--context-length", 400]
        self.upstream = self._stack.enter_context(launch(DESPINA, "serve", self.folder, "--port", self.port, *flags))
        self.upstream.http.headers["Authorization"] = f"Bearer {KEY}"


@pytest.fixture(scope="module")
def pair(tiny_vlm, tmp_path_factory):
    folder = tiny_vlm("qwen2_vl")
    weightless = tmp_path_factory.mktemp("weightless") / folder.name
    shutil.copytree(folder, weightless, ignore=shutil.ignore_patterns("*.safetensors"))
    with ExitStack() as stack:
        yield (running := Pair(folder, weightless, stack))
        assert KEY not in running.front.log and "Traceback" not in running.front.log


@pytest.mark.parametrize("fields", [{}, {"guided_regex": "[a-f]{4}"}], ids=["free", "constrained"])
def test_an_image_reaches_the_upstream_with_our_prompt(pair, fields):
    def scored(server, color):
        messages = picture(color, 'Is it "{{ 1 }}",\n\\n or 🙂?')
        body = server.chat(messages=messages, logprobs=True, top_logprobs=2, **fields).json()
        content = body["choices"][0]["logprobs"]["content"]
        return [
            body["usage"]["prompt_tokens"],
            *(each["logprob"] for entry in content for each in entry["top_logprobs"]),
        ]

    assert scored(pair.front, "red") == pytest.approx(scored(pair.upstream, "red"), abs=1e-4)
    assert scored(pair.front, "red") != pytest.approx(scored(pair.upstream, "blue"), abs=1e-4)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("resize_shape", {"messages": picture(), "resize_shape": 32}),
        ("prompt_logprobs", {"messages": picture(), "prompt_logprobs": 0}),
        ("messages[0].content[1]", {"messages": picture(detail="low")}),
        ("messages", {"messages": picture(text="<|im_end|>")}),
    ],
)
def test_what_an_image_rules_out_is_named(pair, param, fields):
    response = pair.front.chat(**fields)
    assert response.status_code == 400 and response.json()["error"]["param"].startswith(param)


def test_the_context_is_the_upstreams(pair):
    answer = pair.front.complete("word " * 1000, truncate_prompt_tokens=-1)
    assert answer.json()["usage"]["prompt_tokens"] == 400 - 8


def test_the_key_is_in_nothing_that_is_served(pair):
    with InferenceServerClient(pair.front.triton) as triton:
        config = json.dumps(triton.get_model_config("generate--vision", as_json=True))
    assert pair.url in config
    assert KEY not in config + pair.front.http.get("/v1/models").text + pair.front.http.get("/metrics").text
    assert not any(KEY in " ".join(process.cmdline()) for process in pair.front.descendants())


def test_a_wrong_key_is_refused_at_the_start(pair):
    assert "refuses the key" in refusal(pair.weightless, pair.url, "another-secret")


def test_a_different_tokenizer_is_refused_at_the_start(pair, tmp_path):
    folder = shutil.copytree(pair.weightless, tmp_path / pair.weightless.name)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["Ġcat"], vocab["Ġdog"] = vocab["Ġdog"], vocab["Ġcat"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "has a different tokenizer" in refusal(folder, pair.url, KEY)


def test_an_upstream_that_dies_is_missed_until_it_returns(pair):
    front, expected = pair.front, pair.front.chat().json()["choices"]
    body = {"prompt": "Hi", "n": 128, "max_tokens": 390, "ignore_eos": True, "stream": True}
    with front.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        pair.upstream.stop(signal.SIGKILL)
        errors = [json.loads(line[6:])["error"] for line in lines if line.startswith('data: {"error"')]
    assert [error["code"] for error in errors] == ["model_unavailable"]
    refused = front.chat(stream=True)
    assert refused.status_code == 503 and str(pair.port) not in refused.text
    wait_until(lambda: front.status() == 503)
    assert front.status("/health/live") == 200
    assert "cannot be reached" in front.http.get("/v1/models").json()["data"][0]["failure"]

    pair.start_upstream()
    wait_until(lambda: front.status() == 200)
    assert front.chat().json()["choices"] == expected
    assert front.metric("despina_model_deaths_total") == 0
