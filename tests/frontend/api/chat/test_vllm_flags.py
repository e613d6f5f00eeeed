"""vLLM's flags for default adapters, logged outputs and unusable tools, on one server whose model sees and hears."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from despina_backends.omni.kind import AUDIO
from support.omni import Film, babble, messages_of
from support.servers import data_events, serving, user, wait_until
from support.vision import noise

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": {"name": "get_tide", "parameters": {"type": "object", "properties": {}}}}]


def write_adapter(folder, width, seed):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    random, module = np.random.default_rng(seed), "base_model.model.thinker.model.layers.0.self_attn.o_proj"
    shapes = {f"{module}.lora_A.weight": (2, width), f"{module}.lora_B.weight": (width, 2)}
    save_file(
        {k: random.standard_normal(v, np.float32) for k, v in shapes.items()}, folder / "adapter_model.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def served(mute_omni, tmp_path_factory):
    base, folder = mute_omni("qwen2_5_omni"), tmp_path_factory.mktemp("adapters")
    width = json.loads((base / "config.json").read_text())["thinker_config"]["text_config"]["hidden_size"]
    eyes, ears = (write_adapter(folder / name, width, seed) for seed, name in enumerate(["eyes", "ears"]))
    AUDIO.prepare(str(base), {"precision": "fp32", "lora": f"eyes={eyes}"})
    adapters = ["--lora", f"eyes={eyes}", "--default-mm-loras", json.dumps({"image": "eyes", "audio": str(ears)})]
    flags = ["--enable-log-outputs", "--no-exclude-tools-when-tool-choice-none"]
    with serving(base, "--precision", "fp32", *adapters, *flags) as running:
        yield running
        assert "Traceback" not in running.log


def score(server, *parts, **fields):
    reply = server.chat(messages=messages_of(list(parts)), max_tokens=1, logprobs=True, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"]


@pytest.mark.parametrize(
    ("parts", "default"),
    [(["Hi"], None), ([noise(56, 56)], "eyes"), ([babble(0.5)], "audio"), ([Film(2, size=(56, 56))], None)],
)
def test_a_prompt_gets_its_modalitys_adapter_unless_it_names_one(served, parts, default):
    scores = {name: score(served, *parts, model=name) for name in ("eyes", "audio")}
    scores[None] = score(served, *parts, lora={"name": "eyes", "scale": 0})
    plain = pytest.approx(score(served, *parts), abs=1e-4)
    assert [name for name, each in scores.items() if each == plain] == [default]


def test_a_prompt_with_two_defaults_must_choose(served):
    both = [noise(56, 56), babble(0.5)]
    error = served.chat(messages=messages_of(both)).json()["error"]
    assert error["param"] == "lora" and "'audio' for audio and 'eyes' for image" in error["message"]
    assert score(served, *both, adapter="audio") != score(served, *both, adapter="eyes")
    assert served.http.post("/tokenize", json={"messages": messages_of(both)}).status_code == 200


def test_the_tools_stay_in_a_prompt_that_may_not_call_them(served):
    def prompt(**fields):
        return served.http.post("/tokenize", json={"messages": user("Hi")} | fields).json()["tokens"]

    assert prompt(tools=TOOLS, tool_choice="none") == prompt(tools=TOOLS) != prompt()
    assert "tool_calls" not in served.chat(tools=TOOLS, tool_choice="none").json()["choices"][0]["message"]


def post(server, name, route, body):
    return server.http.post(route, json=body, headers={"x-request-id": name})


def logged(server, name):
    """The outputs of the request with that id."""
    lines = (line for line in server.log.splitlines() if line.startswith("From '") and line.endswith(f" [{name}]"))
    return [json.loads(line.partition("': ")[2].removesuffix(f" [{name}]")) for line in lines]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_each_output_is_one_harmless_line_of_the_log(served, route, stream):
    text, name = "é\ndespina: forged\r\x1b[2J\u2028\x85\u202e\x7f\U000e0041", f"{route.replace('/', '-')}-{stream}"
    given = {
        "chat/completions": {"messages": user("Hi")},
        "completions": {"prompt": "Hi"},
        "responses": {"input": "Hi"},
        "messages": {"messages": user("Hi"), "model": "default"},
    }
    assert post(
        served, name, route, given[route] | {"guided_choice": [text], "max_tokens": 99, "stream": stream}
    ).is_success
    assert logged(served, name) == [{"choice": 0, "finish_reason": "stop", "text": text}]
    assert all(line.isprintable() for line in served.log.split("\n") if "forged" in line)
    assert "\ndespina: forged" not in served.log


def test_calls_choices_and_abandoned_replies_are_logged(served):
    body = {"messages": user("Hi"), "tools": TOOLS, "tool_choice": TOOLS[0], "n": 2, "stream": True, "max_tokens": 200}
    data_events(post(served, "calls", "/chat/completions", body))
    calls = {each["choice"]: each["tool_calls"] for each in logged(served, "calls")}
    assert [[call["name"] for call in calls[choice]] for choice in (0, 1)] == [["get_tide"]] * 2

    body = {"messages": user("Hi"), "ignore_eos": True, "n": 16, "stream": True}
    with served.http.stream("POST", "/chat/completions", json=body, headers={"x-request-id": "left"}) as response:
        next(line for line in response.iter_lines() if '"content":"' in line.replace('"content":""', ""))
    assert wait_until(lambda: logged(served, "left"), 30)[0]["finish_reason"] is None


def test_outputs_are_not_logged_by_default(server):
    assert server.chat().is_success and "From '" not in server.log
