"""An omni model transcribes where no Whisper is served, and takes the sound that other models cannot."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from despina_backends import registry
from support.omni import RATE, Film, babble, messages_of, omni_inputs, thinker_reply, wav
from support.servers import serving

pytestmark = pytest.mark.slow

SYSTEM = "You turn speech into text. Write that text, and nothing else."


def transcribe(server, samples, route="transcriptions", **fields):
    return server.http.post(f"/v1/audio/{route}", files={"file": wav(samples)}, data=fields)


@pytest.mark.parametrize(
    ("route", "fields", "instruction", "hint"),
    [
        ("transcriptions", {"model": "whisper-1"}, "Transcribe the audio into text.", ""),
        (
            "translations",
            {"language": "de-AT", "prompt": "Graz"},
            "Translate the German speech into English text.",
            " Take spellings and style from this, but do not repeat it: Graz",
        ),
    ],
)
def test_it_gives_the_text_of_transformers(omni, omni_folder, omni_reference, route, fields, instruction, hint):
    inputs = omni_inputs(omni_folder, [babble(1), instruction], system=SYSTEM + hint, enable_thinking=False)
    expected = AutoTokenizer.from_pretrained(omni_folder).decode(thinker_reply(omni_reference, inputs, 48)[0])
    body = transcribe(omni, babble(1), route, **fields).json()
    assert (body["text"], body["usage"]["seconds"]) == (expected.strip(), 1)
    num_sounds = int((inputs["input_ids"] == omni_reference.thinker.config.audio_token_id).sum())
    details = {"audio_tokens": num_sounds, "text_tokens": inputs["input_ids"].numel() - num_sounds}
    assert (body["usage"]["type"], body["usage"]["input_token_details"]) == ("tokens", details)


def test_a_long_recording_comes_clip_by_clip_and_its_silence_is_skipped(omni):
    samples = np.concatenate([babble(3), np.zeros(140 * RATE, "f4"), babble(2, 1)])  # It crosses Triton in pieces.
    response = transcribe(omni, samples, stream=True, return_stage_metrics=True, **{"include[]": "logprobs"})
    lines = [line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {")]
    *deltas, done = map(json.loads, lines)
    assert len(deltas) == 2 and "".join(each["delta"] for each in deltas) == done["text"]
    assert len(done["logprobs"]) > 64
    assert [each["name"] for each in done["metrics"]["stage_metrics"]] == ["prompt", "listen", "generate"]
    assert transcribe(omni, samples[3 * RATE : 5 * RATE], response_format="text").text == "\n"


def test_tenants_share_no_cached_sound(omni):
    def num_encoded(tenant):
        form = {"files": {"file": wav(babble(1, 77))}, "data": {"return_stage_metrics": True}}
        body = omni.http.post("/v1/audio/transcriptions", headers={"X-Tenant-Id": tenant}, **form).json()
        return next(each["units_in"] for each in body["metrics"]["stage_metrics"] if each["name"] == "listen")

    assert [num_encoded(tenant) for tenant in "aab"] == [1, 0, 1]


@pytest.mark.parametrize(
    ("fields", "param", "remedy"),
    [
        ({"response_format": "srt"}, "response_format", "json or text"),
        ({"response_format": "verbose_json"}, "response_format", "json or text"),
        ({"timestamp_granularities[]": "segment"}, "timestamp_granularities", "Whisper"),
        ({"language": "tlh"}, "language", "ar, de, en"),
        ({"prompt": "1" * 3000, "stream": True}, "prompt", "context length"),
    ],
)
def test_what_it_cannot_give_is_refused(omni, fields, param, remedy):
    response = transcribe(omni, babble(1), **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param) and remedy in response.text


def test_beside_a_text_model_it_takes_the_sound_that_names_no_model(tiny, mute_omni):
    folders = [str(tiny("qwen3")), str(mute_omni("qwen3_omni_moe"))]
    for folder in folders:
        registry.kind_of(folder).prepare(folder, {})
    with serving(*folders) as server:
        cards = server.http.get("/v1/models").json()["data"]
        assert cards[1]["jobs"] == ["chat", "completion", "vision", "audio"]
        deaf, hearing = (card["id"] for card in cards[:2])
        assert server.chat().json()["model"] == deaf
        for part, fields in ((babble(1), {}), (Film(2, sound=babble(1)), {"use_audio_in_video": True})):
            assert server.chat(messages=messages_of([part]), **fields).json()["model"] == hearing
            refused = server.chat(messages=messages_of([part]), model=deaf, **fields)
            assert refused.status_code == 400 and f"use {hearing}" in refused.text
        assert transcribe(server, babble(1), model=hearing).json()["text"]
        assert transcribe(server, babble(1), model=deaf).status_code == 400

        stages = {name: process for name, process in server.stages().items() if "audio" in name or name == "listen"}
        assert stages.keys() == {"prompt--audio", "listen", "see--audio", "generate--audio"}
        assert not [each for process in stages.values() for each in process.memory_maps() if "libtorch" in each.path]
