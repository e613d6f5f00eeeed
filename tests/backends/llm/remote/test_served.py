"""`--engine-url`, with a second Despina as the upstream. What that gives by itself is the reference."""

import json
import shutil

import pytest

from support.checkpoints import SMALL
from support.servers import data_events, endless_stream, serving, user, wait_until

pytestmark = pytest.mark.slow

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]},
    },
}
THINKS = {"enable_thinking": True, "thinking_start_token": "<think>", "thinking_end_token": "</think>"}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": value}}}


@pytest.fixture(scope="module")
def front(server, small, sine_voice, tmp_path_factory):
    """Its copy of the checkpoint has no weights."""
    folder = tmp_path_factory.mktemp("weightless") / SMALL.rpartition("/")[2]
    shutil.copytree(small.folder, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    with serving(folder, sine_voice, "--engine-url", f"{server.url}/v1") as running:
        yield running
        assert "Traceback" not in running.log


def comparable(response, parse_float=float):
    assert response.status_code == 200, response.text
    body = response.json(parse_float=parse_float)
    for choice in body["choices"]:
        for call in choice.get("message", {}).get("tool_calls") or ():
            del call["id"]
    counts = [body["usage"].get(name) for name in ("prompt_tokens", "completion_tokens", "completion_tokens_details")]
    return body["choices"], body.get("prompt_logprobs"), counts


def same(ours, theirs):
    assert comparable(ours) == comparable(theirs, lambda text: pytest.approx(float(text), abs=2e-3))


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 40, "return_token_ids": True},
        {"stop": ["you"], "n": 2},
        {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": 2},
        {"temperature": 1.5, "seed": 7, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 2, "top_p": 0},
        {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.5, "max_tokens": 24},
        {"min_tokens": 16, "max_tokens": 20, "logit_bias": {"2": 100}},
        {"ignore_eos": True, "logit_bias": {"2": 100}, "skip_special_tokens": False},
        {"allowed_token_ids": [100, 200, 300], "repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
        {"bad_words": ["Hello", "help"], "stop_token_ids": [47]},
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60},
        {"tools": [WEATHER]},
        {"guided_regex": "[0-9]{3}-(yes|no)"},
        schema({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}),
        THINKS | {"thinking_budget": 3, "max_tokens": 16},
        THINKS | {"thinking_budget": 0, "max_tokens": 12, "logprobs": True},
        THINKS | {"thinking_budget": 3, "max_tokens": 16, "guided_choice": ["Good day", "Farewell"]},
    ],
    ids="-".join,
)
def test_a_chat_is_answered_as_by_a_local_model(front, server, fields):
    same(front.chat(**fields), server.chat(**fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["Once upon", "Les naïves 🙂"], "n": 2, "max_tokens": 4},
        {"echo": True, "logprobs": 2, "max_tokens": 2},
        {"echo": True, "logprobs": 0, "max_tokens": 0},
    ],
    ids="-".join,
)
def test_a_completion_is_answered_as_by_a_local_model(front, server, fields):
    same(front.complete(**fields), server.complete(**fields))


def test_a_rule_that_the_upstream_cannot_be_told_still_holds(front):
    array = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 3, "maxItems": 3}
    fields = {
        "max_tokens": 30,
        "logit_bias": {str(front.http.post("/tokenize", json={"prompt": "1"}).json()["tokens"][0]): 50},
    }

    def answer(value):
        return json.loads(front.chat(**fields, **schema(value)).json()["choices"][0]["message"]["content"])

    assert answer(array) == [1, 1, 1]
    assert sorted(answer(array | {"uniqueItems": True})) == [1, 2, 3]


def test_seeded_choices_differ_and_repeat(front):
    def texts():
        return [each["text"] for each in front.complete(n=3, seed=1, temperature=1.5).json()["choices"]]

    first = texts()
    assert len(set(first)) == 3 and texts() == first


def test_the_upstream_shares_a_prefix_only_within_a_salt_and_a_key(front):
    def cached(key="a", **fields):
        body = {"prompt": "A prefix that is kept apart. " * 8, "max_tokens": 1} | fields
        answer = front.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0
    assert cached() > 32
    assert (cached(cache_salt="a/b" * 100), cached("b")) == (0, 0)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("top_n_sigma", {"top_n_sigma": 1}),
        ("repeat_last_n", {"repeat_last_n": 8, "repetition_penalty": 1.1}),
        ("prediction", {"prediction": {"type": "content", "content": "Hello"}}),
        ("allowed_token_ids", {"allowed_token_ids": list(range(1025))}),
        ("logit_bias", {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}),
        ("stop_token_ids", {"stop_token_ids": list(range(128))}),
        ("lora", {"lora": "unknown"}),
        ("min_tokens", {"min_tokens": 2, "guided_regex": "a+"}),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(front, param, fields):
    response = front.chat(stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_no_peak_memory_is_given_for_a_model_that_runs_elsewhere(front, server):
    assert ["peak_memory" in each.chat().json()["timings"] for each in (front, server)] == [False, True]


def test_a_stream_has_the_whole_reply(front):
    events = data_events(front.chat(stream=True))
    text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    assert text == front.chat().json()["choices"][0]["message"]["content"]


def test_a_reply_is_spoken(front):
    spoken = front.chat(modalities=["text", "audio"], audio={"voice": "alloy", "format": "wav"})
    audio = spoken.json()["choices"][0]["message"]["audio"]
    assert audio["transcript"] == front.chat().json()["choices"][0]["message"]["content"] and len(audio["data"]) > 1000


def test_a_stored_response_is_continued(front):
    first = front.client.responses.create(model="default", input=user("Hello!"), max_output_tokens=16)
    second = front.client.responses.create(
        model="default", input="And?", previous_response_id=first.id, max_output_tokens=16
    )
    assert second.usage.input_tokens > first.usage.total_tokens and second.output_text


def test_a_client_that_leaves_cancels_upstream(front, server):
    with endless_stream(front):
        wait_until(lambda: server.metric("despina_slots_in_use", stage="generate"))
        wait_until(lambda: front.metric("despina_slots_in_use", stage="generate") == 128)
    for each in (server, front):
        wait_until(lambda each=each: not each.metric("despina_stage_requests", stage="generate"), 30)


def test_the_model_is_described_without_the_upstreams_address(front, server):
    card = front.http.get("/v1/models").json()["data"][0]
    assert (card["runner"], card["context_length"]) == ("vllm", 8192)
    assert server.url.rpartition(":")[2] not in json.dumps(card | {"created": 0})
