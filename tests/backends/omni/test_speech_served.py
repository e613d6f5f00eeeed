"""An omni model's speech through Triton, against transformers' waveform."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import tritonclient.grpc

from support.direct import streaming
from support.omni import Film, babble, for_generate, messages_of, omni_inputs
from support.omni_checkpoints import SPEAKERS
from support.omni_speech import reference_codes
from support.servers import user, wait_until
from support.vision import noise
from support.vocoders import correlation, reference_sound

pytestmark = pytest.mark.slow

TOKENS, FRAMES, SEED = 8, 30, 7
CHATS = {
    "text": ["Say hello."],
    "sound and a picture": ["Compare", babble(1.3, 1), noise(120, 70)],
    "video with sound": [Film(6, sound=babble(3.2)), "What happens?"],
}


def spoken(messages, voice="Ethan", audio_format="pcm16", talker=None, **fields):
    stages = [{}, {"temperature": 0, "max_tokens": FRAMES} | (talker or {})]
    return {
        "messages": messages,
        "modalities": ["text", "audio"],
        "audio": {"voice": voice, "format": audio_format},
        "max_tokens": TOKENS,
        "seed": SEED,
        "sampling_params_list": stages,
        "return_token_ids": True,
        "return_stage_metrics": True,
    } | fields


def ask(server, *turns):
    response = server.chat(**spoken(messages_of(*turns), use_audio_in_video=True))
    assert response.status_code == 200, response.text
    return response.json()


def samples_of(data):
    return np.frombuffer(base64.b64decode(data), np.int16)


def assert_same(body, folder, reference, *turns):
    inputs, choice = omni_inputs(folder, *turns, use_audio_in_video=True), body["choices"][0]
    token_ids, frames = reference_codes(reference, for_generate(inputs), TOKENS, FRAMES, talker_use_audio_in_video=True)
    assert choice["token_ids"] == token_ids
    assert choice["message"]["audio"]["transcript"] == choice["message"]["content"]
    expected = reference_sound(reference, frames, "Ethan", SEED)
    assert correlation(samples_of(choice["message"]["audio"]["data"]), expected) > 0.99


def stages_of(body):
    return {each["name"]: each for each in body["metrics"]["stage_metrics"]}


def num_requests(server, role):
    with tritonclient.grpc.InferenceServerClient(server.triton) as client:
        return sum(each.execution_count for each in client.get_inference_statistics(role).model_stats)


def is_idle(server):
    return server.metric("despina_slots_in_use") == server.metric("despina_queue_length") == 0


@pytest.mark.parametrize("name", CHATS)
def test_alone_and_on_a_later_turn_from_the_cache(omni, omni_folder, omni_reference, name):
    turns = [[babble(4, 5), *CHATS[name]] if name != "text" else ["Listen well, all of you. " * 3]]
    assert_same(first := ask(omni, *turns), omni_folder, omni_reference, *turns)
    turns += [[first["choices"][0]["message"]["content"]], ["More."]]
    assert_same(later := ask(omni, *turns), omni_folder, omni_reference, *turns)
    assert later["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] - 1
    assert stages_of(later)["talk"]["units_in"] < 32
    assert list(stages_of(later))[-3:] == ["generate", "talk", "vocode"]


def test_three_at_once(omni, omni_folder, omni_reference):
    with ThreadPoolExecutor(3) as pool:
        bodies = list(pool.map(lambda chat: ask(omni, chat), CHATS.values()))
    for chat, body in zip(CHATS.values(), bodies, strict=True):
        assert_same(body, omni_folder, omni_reference, chat)


def test_speech_after_a_written_reply_has_its_cached_states(omni, omni_folder, omni_reference):
    chat = ["First in writing.", babble(1, 8)]
    omni.chat(messages=messages_of(chat))
    assert_same(body := ask(omni, chat), omni_folder, omni_reference, chat)
    assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == body["usage"]["prompt_tokens"] - 1


def test_a_stream_is_the_whole_reply_and_its_sound_starts_before_its_text_ends(omni):
    fields = spoken(user("Stream it."), max_tokens=600, talker={"max_tokens": 60, "ignore_eos": True})
    known = {name: fields.pop(name) for name in ("messages", "modalities", "audio")}
    stream = omni.client.chat.completions.create(
        model="default", temperature=0, stream=True, extra_body=fields, **known
    )
    deltas = [chunk.choices[0].delta.model_dump() for chunk in stream if chunk.choices]
    sounds = [at for at, delta in enumerate(deltas) if (delta.get("audio") or {}).get("data")]
    assert sounds[0] < max(at for at, delta in enumerate(deltas) if delta["content"])
    whole = omni.chat(**known, **fields).json()["choices"][0]["message"]
    assert "".join(delta["content"] or "" for delta in deltas) == whole["content"]
    streamed = samples_of("".join(deltas[at]["audio"]["data"] for at in sounds))
    assert correlation(streamed, samples_of(whole["audio"]["data"])) > 0.99


def test_each_choice_is_a_file_in_the_format_asked_for(omni):
    body = omni.chat(**spoken(user("Twice."), "alloy", "flac", {"temperature": 1, "ignore_eos": True}, n=2)).json()
    files = [base64.b64decode(choice["message"]["audio"]["data"]) for choice in body["choices"]]
    assert files[0] != files[1]
    assert [av.open(io.BytesIO(file)).format.name for file in files] == ["flac", "flac"]


def test_reasoning_and_calls_are_not_spoken(omni, family):
    tool = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object", "properties": {}}}}
    fields = spoken(user("Call."), tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    fields |= {"thinking_budget": 6} if family == "qwen3_omni_moe" else {}
    body = omni.chat(**fields).json()
    assert body["choices"][0]["finish_reason"] == "tool_calls"
    assert "audio" not in body["choices"][0]["message"]
    assert stages_of(body)["talk"]["units_out"] == 0
    assert bool(body["choices"][0]["message"].get("reasoning")) == (family == "qwen3_omni_moe")


def test_a_request_for_text_never_reaches_the_talker(omni):
    assert omni.chat(**spoken(user("Wake up."))).status_code == 200
    before = [num_requests(omni, stage) for stage in ("talk", "vocode")]
    with omni.client.chat.completions.create(model="default", messages=user("Hi"), stream=True) as stream:
        next(stream)
    wait_until(lambda: is_idle(omni))
    assert list(stages_of(omni.chat(return_stage_metrics=True).json()))[-1] == "generate"
    assert [num_requests(omni, stage) for stage in ("talk", "vocode")] == before
    assert all(before)


@pytest.mark.parametrize("thinker", [{"max_tokens": 1900}, {"max_tokens": 2}])
def test_a_client_that_leaves_stops_every_stage(omni, thinker):
    stages = [thinker, {"ignore_eos": True, "max_tokens": 2000}]
    body = spoken(user("Go on."), n=16, stream=True, sampling_params_list=stages)
    with omni.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(line for line in response.iter_lines() if '"audio"' in line)
        before = num_requests(omni, "vocode")
    wait_until(lambda: is_idle(omni) and omni.metric("despina_open_calls") == 0)
    assert num_requests(omni, "vocode") - before < 500  # The talker had nearly 2,000 steps to go.


def test_so_does_a_caller_of_triton_who_only_disconnects(omni):
    speech = {"sampling": {"ignore_eos": True, "max_tokens": 2000}}
    request = {"job": "chat", "messages": user("Go on."), "max_tokens": 2, "n": 64, "speech": speech}
    with streaming(omni, "omni", request=json.dumps(request)) as events:
        next(event for event in events if event["event"] == "sound")
        wait_until(lambda: not is_idle(omni))
    wait_until(lambda: is_idle(omni), 30)  # It has 128,000 frames to write.


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"voice": "nobody"}, "audio.voice", "OpenAI's names"),
        ({"talker": {"stop": "x"}}, "sampling_params_list[1].stop", "give it to the thinker"),
        ({"talker": {"stop_token_ids": [10**6]}}, "sampling_params_list[1].stop_token_ids", "ids end at"),
        ({"modalities": ["text"], "audio": None}, "sampling_params_list", "asks for no audio"),
        ({"sampling_params_list": [{}, {}, {}]}, "sampling_params_list", "2"),
    ],
)
def test_what_cannot_be_spoken_is_refused_before_the_stream(omni, fields, param, words):
    response = omni.chat(**spoken(user("No."), stream=True, **{"max_tokens": 1900} | fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]
    wait_until(lambda: is_idle(omni))


def test_its_voices_and_its_parts_are_listed(omni, family):
    parts = [part["name"].partition(".")[0] for part in omni.http.get("/v1/models").json()["data"][0]["runs_on"]]
    assert list(dict.fromkeys(parts)) == ["listen", "see", "generate", "talk", "vocode"]
    voices = omni.http.get("/v1/audio/voices").json()["voices"]
    assert sorted(voice["id"] for voice in voices) == sorted(SPEAKERS[family])


def test_the_talkers_frames_are_audio_tokens_among_the_completions(omni):
    body = ask(omni, ["Say hello."])
    frames = next(each["units_out"] for each in body["metrics"]["stage_metrics"] if each["name"] == "talk")
    usage, words = body["usage"], len(body["choices"][0]["token_ids"])
    assert frames > 0
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 0, "audio_tokens": frames, "text_tokens": words}
    assert usage["completion_tokens"] == frames + words == usage["total_tokens"] - usage["prompt_tokens"]
    assert body["timings"]["predicted_n"] == words and body["timings"]["peak_memory"] > 0
