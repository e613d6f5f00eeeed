"""Sound, pictures and video reach the thinker through Triton as they do in transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.omni import RATE, Film, babble, messages_of, omni_inputs, thinker_reply
from support.vision import noise

pytestmark = pytest.mark.slow

COUNT = 10
CHATS = {
    "text": ["Say hello."],
    "sound": [babble(4.567), "What is said?"],
    "everything": ["Compare", babble(1.3, 1), noise(120, 70), " and ", babble(2.01, 2), Film(3), "."],
    "silence": [np.zeros(RATE, np.float32)],
    "video whose sound is not wanted": [Film(4, sound=babble(2))],
}
WITH_TRACKS = {
    "video with sound": [Film(10, sound=babble(5.2)), "What happens?", babble(1, 3)],
    "frames far apart": [Film(6, fps=0.25, sound=babble(19))],
    "sound that ends early": [Film(8, fps=1.6, sound=babble(0.4)), noise(64, 64)],
}


def ask(server, *turns, **fields):
    usual = {"max_tokens": COUNT, "logprobs": True, "return_token_ids": True, "return_stage_metrics": True}
    return server.chat(messages=messages_of(*turns), **usual | fields)


def assert_same(response, reference, inputs):
    assert response.status_code == 200, response.text
    body, (token_ids, logprobs) = response.json(), thinker_reply(reference, inputs, COUNT)
    assert body["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    assert body["choices"][0]["token_ids"] == token_ids
    num_sounds = body["prompt_token_ids"].count(reference.thinker.config.audio_token_id)
    assert body["usage"]["prompt_tokens_details"]["audio_tokens"] == num_sounds
    assert [each["logprob"] for each in body["choices"][0]["logprobs"]["content"]] == pytest.approx(logprobs, abs=0.01)
    return body


def stages_of(response):
    return {each["name"]: each for each in response.json()["metrics"]["stage_metrics"]}


@pytest.mark.parametrize("name", CHATS | WITH_TRACKS)
def test_alone_and_on_a_later_turn_from_the_cache(omni, omni_folder, omni_reference, name):
    turns, hears = [(CHATS | WITH_TRACKS)[name]], {"use_audio_in_video": name in WITH_TRACKS}
    first = assert_same(ask(omni, *turns, **hears), omni_reference, omni_inputs(omni_folder, *turns, **hears))
    turns += [[first["choices"][0]["message"]["content"]], ["And this?", babble(1.1, 9)]]
    later = assert_same(ask(omni, *turns, **hears), omni_reference, omni_inputs(omni_folder, *turns, **hears))
    assert later["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] - 1


def test_three_at_once(omni, omni_folder, omni_reference):
    chats = [CHATS["sound"], CHATS["everything"][:4], WITH_TRACKS["video with sound"]]
    fields = {"cache_salt": "three", "mm_processor_kwargs": {"use_audio_in_video": True}}
    with ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(lambda chat: ask(omni, chat, **fields), chats))
    for chat, response in zip(chats, responses, strict=True):
        assert_same(response, omni_reference, omni_inputs(omni_folder, chat, use_audio_in_video=True))


def test_a_video_with_no_sound_track_is_only_seen(omni, omni_folder, omni_reference):
    chat = [Film(4)]
    assert_same(ask(omni, chat, use_audio_in_video=True), omni_reference, omni_inputs(omni_folder, chat))


def test_a_reply_goes_on_from_the_last_position_though_it_is_not_the_highest(omni, omni_folder, omni_reference):
    """The frames' columns reach further than the sound, from which the text goes on."""
    turns = [[Film(2, sound=babble(0.2), size=(672, 224))]]
    options = {"use_audio_in_video": True, "min_pixels": 1, "max_pixels": 250_000}
    for _ in range(2):
        response = ask(omni, *turns, mm_processor_kwargs=options)
        body = assert_same(response, omni_reference, omni_inputs(omni_folder, *turns, **options))
        turns += [[body["choices"][0]["message"]["content"]], ["Go on."]]


def test_each_stage_reports_and_a_sound_is_encoded_once(omni):
    chat = [babble(5, 4), noise(64, 64)]
    first, second = (stages_of(ask(omni, [*chat, text])) for text in ("One.", "Two."))
    assert list(first)[:4] == ["prompt", "listen", "see", "generate"]
    assert (first["listen"]["units_in"], second["listen"]["units_in"]) == (3, 0)
    assert "listen" not in stages_of(ask(omni, [noise(64, 64)]))
    assert "see" not in stages_of(ask(omni, [babble(1)]))


def test_another_sound_of_the_same_length_shares_no_prefix(omni):
    first, second = (ask(omni, [babble(3, seed)], cache_salt="length").json() for seed in (5, 6))
    assert first["prompt_token_ids"] == second["prompt_token_ids"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] < 20


def test_tokenize_counts_sound(omni, omni_folder):
    chat = WITH_TRACKS["video with sound"]
    counted = omni.http.post("/tokenize", json={"messages": messages_of(chat), "use_audio_in_video": True}).json()
    assert counted["tokens"] == omni_inputs(omni_folder, chat, use_audio_in_video=True)["input_ids"][0].tolist()


def test_the_shortest_sounds_are_heard(omni, omni_folder, omni_reference):
    for chat in ([babble(0.03)], [babble(0.615)]):
        assert_same(ask(omni, chat), omni_reference, omni_inputs(omni_folder, chat))
    assert stages_of(ask(omni, [babble(1 / RATE)]))["listen"]["units_out"] == 1


def test_refusals_say_what_would_work(omni, family):
    seconds = {"qwen2_5_omni": 81, "qwen3_omni_moe": 157}[family]
    error = ask(omni, [np.zeros(200 * RATE, np.float32)]).json()["error"]
    assert error["code"] == "context_length_exceeded" and f"the {seconds} seconds" in error["message"]
    assert "/v1/audio/transcriptions" in error["message"]
    both = ask(omni, ["Hi"], use_audio_in_video=False, mm_processor_kwargs={"use_audio_in_video": True})
    assert both.status_code == 400 and "use_audio_in_video" in both.text
    damaged = [{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}]
    assert "cannot be decoded as sound" in omni.chat(damaged).json()["error"]["message"]


def test_it_calls_tools_about_a_sound(omni):
    schema = {"type": "object", "properties": {"is_loud": {"type": "boolean"}}, "required": ["is_loud"]}
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema | {"additionalProperties": False}}}]
    choice = {"type": "function", "function": {"name": "note"}}
    reply = ask(omni, [babble(1)], tools=tools, tool_choice=choice, max_tokens=200, enable_thinking=False).json()
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"is_loud"}
