"""Through the real server, with the real SDK."""

import base64
import json
import re
import socket
import time

import httpx
import numpy as np
import openai
import pytest

from despina_backends.llm.models.graph import find_graph
from despina_wire.asr import MAX_RECORDING_BYTES, PIECE_BYTES
from support.asr import EVENING, MORNING, RATE, TINY_WHISPER, recorded, resampled, silence, spoken, word_error
from support.checkpoints import SMALL
from support.servers import data_events, serving, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(whisper, small):
    find_graph(small, "int8")  # Built here, it saves the server the start of a builder.
    with serving(TINY_WHISPER, SMALL) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def speech():
    return recorded(np.concatenate([spoken(MORNING), silence(1), spoken(EVENING)]), "mp3", "libmp3lame")


@pytest.fixture(scope="module")
def transcribe(served, speech):
    create = served.client.audio.transcriptions.create
    return lambda file=speech, **fields: create(model="whisper-1", file=("wrong.txt", file, "text/plain"), **fields)


@pytest.fixture(scope="module")
def verbose(transcribe):
    return transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])


@pytest.fixture(scope="module")
def lecture():
    return recorded(
        np.resize(np.concatenate([spoken(MORNING), spoken(EVENING)]), 3600 * RATE)[::2], "wav", "pcm_u8", 8000
    )


def post(served, file, route="/v1/audio/transcriptions", **fields):
    return served.http.post(route, files={"file": ("a.wav", file)}, data=fields)


def test_speech_comes_back_as_its_words_with_times(verbose):
    assert word_error(verbose.text, f"{MORNING} {EVENING}") < 0.12
    seconds = (len(spoken(MORNING)) + len(spoken(EVENING))) / RATE + 1
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(seconds, abs=0.1))
    assert [segment.id for segment in verbose.segments] == list(range(len(verbose.segments)))
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    (evening,) = (word for word in verbose.words if word.word == "evening")
    assert evening.start == pytest.approx(len(spoken(MORNING)) / RATE + 1.3, abs=0.3)
    type(verbose).model_validate(verbose.to_dict())


def test_every_format_holds_the_same_transcript(transcribe, verbose):
    plain = transcribe(include=["logprobs"], extra_body={"return_stage_metrics": True})
    assert (plain.text, plain.usage.seconds) == (verbose.text, np.ceil(verbose.duration))
    assert b"".join(bytes(map(int, each.bytes)) for each in plain.logprobs).decode().strip() == verbose.text
    assert [stage["name"] for stage in plain.metrics["stage_metrics"]] == ["hear"]
    assert transcribe(response_format="text") == f"{verbose.text}\n"
    cues = [
        f"00:00:{each.start:06.3f} --> 00:00:{each.end:06.3f}\n{each.text.strip()}\n\n" for each in verbose.segments
    ]
    assert transcribe(response_format="vtt") == "WEBVTT\n\n" + "".join(cues)
    numbered = "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))
    assert transcribe(response_format="srt") == re.sub(r"(?<=\d)\.(?=\d)", ",", numbered)


def test_deltas_join_to_the_transcript(transcribe, verbose):
    *deltas, done = transcribe(stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"}
    assert (done.type, done.text) == ("transcript.text.done", verbose.text)
    assert "".join(each.delta for each in deltas) == verbose.text


def test_a_prompt_or_keywords_set_a_spelling(transcribe):
    file = recorded(spoken("My sister Sarah is very nice."))
    for spelling, fields in [
        ("Sarah", {"prompt": "This is a story about Sarah."}),
        ("Sara", {"prompt": "This is a story about Sara."}),
        ("Sara", {"extra_body": {"keywords": ["Sara"]}}),
    ]:
        assert spelling in transcribe(file, **fields).text.replace(",", "").split()


def test_detection_chooses_among_the_given_languages(transcribe):
    reply = transcribe(recorded(spoken("Yes.")), temperature=0.01, extra_body={"languages": ["de", "nl"], "seed": 0})
    assert reply.to_dict()["languages"] in ([{"code": "de"}], [{"code": "nl"}])


def test_a_translation_is_english_whatever_was_spoken(served):
    create, file = served.client.audio.translations.create, recorded(spoken(MORNING))
    reply = create(model=TINY_WHISPER, file=file, response_format="verbose_json", extra_body={"language": "de"})
    assert (reply.task, reply.language) == ("translate", "english")
    assert word_error(reply.text, MORNING) < 0.25


def test_silence_is_empty_in_every_format(served):
    file = recorded(silence(40))
    assert post(served, file, "/audio/transcriptions/").json()["text"] == ""
    texts = [post(served, file, response_format=form).text for form in ("text", "srt", "vtt")]
    assert texts == ["\n", "", "WEBVTT\n\n"]
    assert post(served, file, response_format="verbose_json", language="fr").json()["language"] == "french"
    assert [event["text"] for event in data_events(post(served, file, stream="true"))] == [""]


def test_channels_in_opposite_phase_are_heard(transcribe):
    file = recorded(np.outer(spoken(MORNING), [1, -1]), "flac", "flac", layout="stereo")
    assert word_error(transcribe(file).text, MORNING) < 0.15


def test_a_large_file_arrives_whole(transcribe):
    samples = resampled(np.concatenate([silence(25), spoken(MORNING)]), RATE, 48_000)
    file = recorded(np.stack([0 * samples, samples], 1), "wav", "pcm_f32le", 48_000, "stereo")
    assert len(file) > 2 * PIECE_BYTES
    reply = transcribe(file, response_format="verbose_json")
    assert word_error(reply.text, MORNING) < 0.15
    assert reply.duration == pytest.approx(len(samples) / 48_000, abs=0.01)


def test_a_short_request_passes_a_long_one_and_leaving_stops_the_work(served, transcribe, lecture):
    (stage,) = (
        each
        for each in served.descendants()
        if any("/hear" in word and word.endswith("model.py") for word in each.cmdline())
    )

    def is_idle():
        before = sum(stage.cpu_times()[:2])
        time.sleep(0.3)
        return sum(stage.cpu_times()[:2]) - before < 0.02

    with transcribe(lecture, stream=True) as stream:
        next(stream)
        started = sum(stage.cpu_times()[:2])
        assert word_error(transcribe(recorded(spoken(EVENING))).text, EVENING) < 0.2
        two_windows = sum(stage.cpu_times()[:2]) - started
        assert not is_idle()
    wait_until(is_idle)
    assert sum(stage.cpu_times()[:2]) - started < 10 * two_windows  # The lecture has 120.


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "klingon"}, "language"),
        ({"languages[]": ["en", "xx"]}, "languages"),
        ({"language": "en", "languages": '["de"]'}, "languages"),
        ({"temperature": "1.5"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"extra_body": json.dumps({"temperature": -1})}, "temperature"),
        ({"extra_body": "[1"}, "extra_body"),
        ({"stream": "perhaps"}, "stream"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "pdf"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"include[]": "logprobs", "response_format": "text"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        ({"known_speaker_names[]": "agent"}, "known_speaker_names"),
        ({"known_speaker_references[]": "data:,"}, "known_speaker_references"),
        ({"model": SMALL}, "model"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(served, speech, fields, param):
    response = post(served, speech, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_empty_default_and_unknown_fields_are_fine(served):
    fields = {"language": "", "prompt": "", "chunking_strategy": "auto", "include": "[]", "stream": "False", "x": "y"}
    files = {"file": ("a.wav", recorded(silence(1))), "response_format": ("f.txt", "vtt\r\n".encode("utf-8-sig"))}
    assert served.http.post("/v1/audio/transcriptions", files=files, data=fields).text == "WEBVTT\n\n"


@pytest.mark.parametrize(("file", "cause"), [(b"", "is empty"), (b"words" * 999, "cannot be decoded")], ids=len)
def test_a_bad_file_is_a_400_even_when_streaming(transcribe, file, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(file, stream=True)


def test_a_body_without_a_file_says_how_to_send_one(served):
    for body in ({"json": {"file": "a.wav"}}, {"files": {"file": (None, "a.wav")}}, {"files": {"audio": ("a", b"1")}}):
        response = served.http.post("/v1/audio/transcriptions", **body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "file")
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert served.http.post("/v1/audio/transcriptions", content=b"broken", headers=headers).status_code == 400


def test_an_oversized_file_is_refused_before_it_is_sent(served):
    url = httpx.URL(served.url)
    head = "POST /v1/audio/transcriptions HTTP/1.1\r\nHost: x\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    with socket.create_connection((url.host, url.port), 60) as connection:
        connection.sendall(f"{head}Content-Length: {2 * MAX_RECORDING_BYTES}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_chat_gets_the_transcript_in_the_recordings_place(served, transcribe):
    def ask(*parts):
        return served.chat(messages=[{"role": "user", "content": list(parts)}], return_stage_metrics=True)

    def sound(data):
        return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}

    file = recorded(spoken(EVENING))
    heard, typed = ask(sound(file)).json(), ask({"type": "text", "text": transcribe(file).text}).json()
    assert heard["choices"] == typed["choices"]
    assert heard["usage"]["prompt_tokens"] == typed["usage"]["prompt_tokens"]
    assert [stage["name"] for stage in heard["metrics"]["stage_metrics"]] == ["hear", "prompt", "generate"]
    refused = ask(sound(b"RIFF and then nothing"))
    assert refused.status_code == 400
    assert refused.json()["error"]["param"].startswith("messages[0].content[0]")
