"""/v1/realtime on a running server. The tests share it, and the last one stops it."""

import asyncio
import base64
import json
import signal
import socket
import time
from contextlib import ExitStack
from itertools import pairwise

import av
import httpx
import openai
import pytest
from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeModelSendRawMessage, RealtimeRunner
from openai.types.realtime import ClientSecretCreateResponse
from websockets.exceptions import ConnectionClosed, InvalidStatus

from despina_frontend.api.realtime.router import MAX_SESSIONS
from support.asr import EVENING, MORNING, TINY_WHISPER, word_error
from support.checkpoints import SMALL
from support.media import data_uri, quarters, saved
from support.realtime import open_session, open_socket, pcm, text_item
from support.servers import serving, wait_until

pytestmark = pytest.mark.slow

KEY, OTHER_KEY, FRIEND = "sk-first", "sk-second", "https://friend.example"
HELLO = "Good morning, how are you?"
STORY = "Tell me a very long story about a ship."
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def served(whisper, voices, tiny_vlm):
    flags = ["--api-key", KEY, "--api-key", OTHER_KEY, "--cors-origin", FRIEND]
    with serving(SMALL, TINY_WHISPER, voices, tiny_vlm("qwen2_vl"), *flags) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def talk(served):
    """A session whose answers are short and repeatable."""
    with open_session(served, key=KEY) as client:
        client.update(temperature=0, max_output_tokens=12, audio={"input": {"transcription": {"language": "en"}}})
        yield client


def is_idle(server):
    names = ("despina_open_sessions", "despina_open_calls", "despina_stage_requests")
    return not any(map(server.metric, names))


def said(response):
    part = response["output"][0]["content"][0]
    return part.get("text", part.get("transcript"))


def audio_item(audio, num_parts=1):
    part = {"type": "input_audio", "audio": base64.b64encode(audio).decode()}
    return {"type": "message", "role": "user", "content": [part] * num_parts}


def num_heard(server):
    return server.metric("despina_stage_seconds_count", stage="hear")


def start_long_answer(client):
    """Returns its item's id, once some of its audio has come."""
    client.add(text_item(STORY))
    instructions = "You tell long stories, in many paragraphs."
    client.send("response.create", response={"max_output_tokens": 2000, "instructions": instructions})
    return client.until("response.output_audio.delta")["item_id"]


def test_a_spoken_turn_gets_a_spoken_answer_with_events_in_order(talk):
    talk.update(return_stage_metrics=True)
    del talk.events[:]
    talk.append(audio := pcm(1.0, HELLO, 1.0))
    done = talk.until("response.done")
    assert list(dict.fromkeys(event["type"] for event in talk.events)) == [
        *(f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done"),
        *("conversation.item.input_audio_transcription.delta", TRANSCRIBED),
        *("response.created", "response.output_item.added", "response.content_part.added"),
        *("response.output_audio_transcript.delta", "response.output_audio.delta"),
        *("response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "response.output_item.done", "response.done"),
    ]
    started, stopped = talk.events[:2]
    assert started["audio_start_ms"] == pytest.approx(1000 - 300, abs=100)
    assert stopped["audio_end_ms"] == pytest.approx(len(audio) / 48 - 1000 + 500, abs=200)
    assert word_error(talk.all(TRANSCRIBED)[0]["transcript"], HELLO) == 0
    spoken = "".join(event["delta"] for event in talk.all("response.output_audio_transcript.delta"))
    assert said(done["response"]) == spoken and len(talk.audio()) > 48_000
    stages = [each["name"] for each in done["metrics"]["stage_metrics"]]
    assert stages == ["turn", "hear", "prompt", "generate", "speak"]
    assert done["response"]["usage"]["input_token_details"]["cached_tokens"] > 20  # Prefilled during the speech.
    heard = talk.retrieve(started["item_id"])["content"][0]
    assert heard["transcript"] == talk.all(TRANSCRIBED)[0]["transcript"]
    assert len(base64.b64decode(heard["audio"])) == pytest.approx(len(audio) - 48 * 1600, abs=48 * 200)


def test_the_answer_is_begun_in_the_pause_and_dropped_if_speech_resumes(served, talk):
    talk.listen(turn_detection={"type": "server_vad", "silence_duration_ms": 2000})
    drafted = served.metric("despina_completion_tokens_total")
    for text in (HELLO, EVENING):
        talk.append(pcm(text, 0.5), size=1 << 20)
        wait_until(lambda before=drafted: served.metric("despina_completion_tokens_total") > before)
        drafted = served.metric("despina_completion_tokens_total")
    talk.settle()
    assert not talk.all("response.created")
    talk.append(pcm(2.0))
    assert said(talk.until("response.done")["response"])
    assert served.metric("despina_completion_tokens_total") == drafted
    assert word_error(talk.all(TRANSCRIBED)[0]["transcript"], f"{HELLO} {EVENING}") < 0.15


def test_a_long_turn_is_transcribed_while_it_is_spoken(served):
    with open_session(served, "?intent=transcription", KEY) as client:
        assert client.session["type"] == "transcription"
        vad = {"type": "server_vad", "silence_duration_ms": 1000}
        session = {"include": ["item.input_audio_transcription.logprobs"], "audio": {"input": {"turn_detection": vad}}}
        client.update(**session | {"type": "transcription"})
        client.append(pcm(MORNING, HELLO, 0.5, EVENING))
        first = client.until("conversation.item.input_audio_transcription.delta")
        assert not client.all("input_audio_buffer.speech_stopped")
        client.append(pcm(1.5))
        last = client.until(TRANSCRIBED)
        assert last["transcript"] == "".join(event["delta"] for event in client.all(first["type"]))
        assert word_error(last["transcript"], f"{MORNING} {HELLO} {EVENING}") < 0.15
        assert "".join(each["token"] for each in last["logprobs"]).strip() == last["transcript"]
        assert "no responses" in client.refusal("response.create")["message"]


def test_semantic_vad_waits_for_a_sentence_that_trails_off(talk):
    talk.listen(turn_detection={"type": "semantic_vad", "create_response": False})
    talk.append(pcm("We will walk in the forest, and", 2.0))
    talk.settle()
    assert not talk.all("input_audio_buffer.speech_stopped")
    talk.append(pcm("then we will make some green tea.", 0.8))
    assert "tea" in talk.until(TRANSCRIBED)["transcript"] and len(talk.all("input_audio_buffer.committed")) == 1
    talk.settle()
    assert not talk.all("response.created")


def test_speech_stops_the_answer_in_every_stage_and_the_history_keeps_what_was_heard(served, talk):
    talk.listen(turn_detection={"type": "server_vad", "create_response": False})
    item_id = start_long_answer(talk)
    talk.append(pcm(HELLO, 1.0))
    response = talk.until("response.done")["response"]
    assert response["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    talk.until(TRANSCRIBED)
    wait_until(lambda: not served.metric("despina_open_calls") and not served.metric("despina_stage_requests"), 20)
    assert talk.events.index(talk.all("response.output_audio.delta")[-1]) < talk.events.index(
        talk.all("response.done")[0]
    )
    whole, num_tokens = said(response), []
    for end_ms, expected in ((0, ""), (10**6, whole)):
        talk.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=end_ms)
        assert talk.retrieve(item_id)["content"][0]["transcript"] == expected
        num_tokens.append(talk.respond(conversation="none", output_modalities=["text"])["usage"]["input_tokens"])
    assert num_tokens[0] < num_tokens[1]


def test_a_live_microphone_cuts_an_answer_that_was_sent_whole(talk):
    talk.update(max_output_tokens=30, audio={"output": {"speed": 0.25}})
    talk.append(pcm(STORY, 0.7))
    talk.until("input_audio_buffer.committed")
    began, speech = time.monotonic(), pcm(HELLO)[:48_000]
    response = talk.until("response.done")["response"]
    time.sleep(max(0, began + 3 - time.monotonic()))
    talk.append(bytes(int((time.monotonic() - began) * 24_000) * 2 - 12_000) + speech[:12_000], size=1 << 20)
    assert talk.until("conversation.item.truncated")["item_id"] == response["output"][0]["id"]
    heard = talk.retrieve(response["output"][0]["id"])["content"][0]["transcript"]
    assert said(response).startswith(heard) and heard != said(response)


def test_noise_gets_no_answer_and_silence_can_get_one(talk):
    talk.append(pcm(3.0))
    talk.send("input_audio_buffer.commit")
    assert talk.until(TRANSCRIBED)["transcript"] == "" and not talk.all("input_audio_buffer.speech_started")
    talk.listen(turn_detection={"type": "server_vad", "idle_timeout_ms": 5000})
    talk.append(pcm(5.5))
    timeout = talk.until("input_audio_buffer.timeout_triggered")
    assert timeout["audio_end_ms"] - timeout["audio_start_ms"] == pytest.approx(5000, abs=32)
    assert talk.until("response.done") and len(talk.all("response.created")) == 1


@pytest.mark.parametrize(("kind", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_a_telephone_pushes_to_talk_in_g711(served, talk, kind, codec):
    talk.update(
        audio={"input": {"format": {"type": kind}, "turn_detection": None}, "output": {"format": {"type": kind}}}
    )
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.layout, encoder.format = 8000, "mono", "s16"
    frame = av.AudioFrame("s16", "mono", len(data := pcm(MORNING, 1.0, rate=8000)) // 2, align=1)
    frame.sample_rate = 8000
    frame.planes[0].update(data)
    talk.append(b"".join(map(bytes, encoder.encode(frame))), size=160)
    talk.send("input_audio_buffer.commit")
    response = talk.respond()
    assert word_error(talk.all(TRANSCRIBED)[0]["transcript"], MORNING) < 0.15
    assert not talk.all("input_audio_buffer.speech_started")
    narrow = talk.audio()
    del talk.events[:]
    talk.send("conversation.item.delete", item_id=response["output"][0]["id"])
    assert said(talk.respond(audio={"output": {"format": {"type": "audio/pcm"}}})) == said(response)
    assert len(talk.audio()) == pytest.approx(6 * len(narrow), rel=0.01)


def test_items_make_the_same_prompt_as_a_chat(served, talk):
    talk.update(output_modalities=["text"], instructions="Be brief.")
    talk.add(text_item("And then?", id="third"))
    assert talk.add(text_item("Hi", id="first"), previous_item_id="root")["previous_item_id"] is None
    assert talk.add(text_item("Hello.", "assistant"), previous_item_id="first")["previous_item_id"] == "first"
    talk.add(text_item("Gone", id="gone"))
    talk.send("conversation.item.delete", item_id="gone")
    response = talk.respond(metadata={"tag": "é"})
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "And then?")]
    chat = served.chat(messages=[{"role": role, "content": text} for role, text in turns], max_tokens=12).json()
    assert said(response) == chat["choices"][0]["message"]["content"]
    assert said(response) == "".join(event["delta"] for event in talk.all("response.output_text.delta"))
    assert (response["usage"]["input_tokens"], response["metadata"]) == (chat["usage"]["prompt_tokens"], {"tag": "é"})
    aside = talk.respond(conversation="none", input=[{"type": "item_reference", "id": "first"}], max_output_tokens=1)
    assert aside["status_details"]["reason"] == "max_output_tokens" and aside["conversation_id"] is None
    assert aside["usage"]["input_tokens"] < response["usage"]["input_tokens"]
    assert talk.refusal("conversation.item.retrieve", item_id=aside["output"][0]["id"])["code"] == "item_not_found"


def test_a_function_is_called_and_its_output_is_read(talk):
    talk.update(tools=[WEATHER], max_output_tokens=60)
    talk.add(text_item("How warm is it in Oslo?"))
    first = talk.respond(tool_choice={"type": "function", "name": "weather"}, parallel_tool_calls=False)
    (call,), (arguments,) = first["output"], talk.all("response.function_call_arguments.done")
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
    assert (arguments["call_id"], arguments["arguments"]) == (call["call_id"], call["arguments"])
    talk.add({"type": "function_call_output", "call_id": call["call_id"], "output": "warm " * 100})
    second = talk.respond(tool_choice="none", max_output_tokens=4)
    assert said(second) and second["usage"]["input_tokens"] > 100


def test_a_picture_goes_to_the_vision_model_and_a_broken_one_is_refused_at_once(served):
    def picture(data):
        return {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": data_uri(data)}]}

    with open_session(served, "?model=gpt-realtime", KEY) as client:
        assert client.refusal("conversation.item.create", item=picture(b"no picture"))["param"] == "item.content[0]"
        item = client.add(picture(file := saved(quarters())))["item"]
        assert client.retrieve(item["id"])["content"][0]["image_url"] == data_uri(file, "application/octet-stream")
        assert client.respond(output_modalities=["text"], max_output_tokens=2)["usage"]["output_tokens"] == 2
        assert served.metric("despina_stage_seconds_count", stage="see")
    with open_session(served, f"?model={SMALL}", KEY) as client:
        assert "does not take images" in client.refusal("conversation.item.create", item=picture(file))["message"]


def test_old_turns_leave_the_context_many_at_a_time(talk):
    limits = {"type": "retention_ratio", "retention_ratio": 0.4, "token_limits": {"post_instructions": 300}}
    talk.update(output_modalities=["text"], max_output_tokens=1, truncation=limits)
    lengths = []
    for turn in range(12):
        talk.add(text_item(f"{turn}: {MORNING} {EVENING}"))
        lengths.append(talk.respond()["usage"]["input_tokens"])
    num_drops = sum(later < earlier for earlier, later in pairwise(lengths))
    assert max(lengths) < 400 and 1 <= num_drops <= 2


BAD_EVENTS = [
    ("nonsense", {}, "type"),
    ("output_audio_buffer.clear", {}, "type"),
    ("session.update", {}, "session"),
    ("session.update", {"session": {"model": "missing"}}, "model"),
    ("session.update", {"session": {"voice": "ash"}}, "session.voice"),
    ("session.update", {"session": {"prompt": {"id": "a"}}}, "session.prompt"),
    ("session.update", {"session": {"audio": 3}}, "session.audio"),
    ("session.update", {"session": {"tools": [{"type": "mcp", "server_label": "a"}]}}, "session.tools[0].type"),
    (
        "session.update",
        {"session": {"audio": {"input": {"format": {"rate": 16000}}}}},
        "session.audio.input.format.rate",
    ),
    ("input_audio_buffer.append", {"audio": "*"}, "audio"),
    ("input_audio_buffer.append", {"audio": 7}, "audio"),
    ("input_audio_buffer.commit", {}, None),
    ("conversation.item.create", {"item": text_item("a", id="taken")}, "item.id"),
    ("conversation.item.create", {"item": text_item("a"), "previous_item_id": "missing"}, "previous_item_id"),
    ("conversation.item.create", {"item": text_item("a") | {"role": "assistant"}}, "item.content[0].type"),
    (
        "conversation.item.create",
        {"item": {"type": "function_call_output", "call_id": "a", "output": ""}},
        "item.call_id",
    ),
    ("conversation.item.truncate", {"item_id": "taken", "audio_end_ms": 0}, "item_id"),
    ("conversation.item.delete", {"item_id": "missing"}, "item_id"),
    ("response.create", {"response": {"max_output_tokens": 0}}, "response.max_output_tokens"),
    ("response.create", {"response": {"input": [{"type": "item_reference", "id": "a"}]}}, "response.input[0].id"),
    ("response.create", {"response": {"input": [audio_item(bytes(960), 17)]}}, "response.input"),
    ("response.create", {"response": {"audio": {"input": {"turn_detection": None}}}}, "response.audio.input"),
    ("response.create", {"response": {"instructions": "a" * (1 << 20)}}, "response"),
    ("session.update", {"session": {"instructions": "a" * (1 << 20)}}, "session"),
    ("response.cancel", {}, None),
]


def test_a_bad_event_gets_an_error_that_names_its_field_and_changes_nothing(talk):
    talk.add(text_item("Hi", id="taken"))
    before = talk.settle()
    for kind, fields, param in BAD_EVENTS:
        error = talk.refusal(kind, **fields)
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), (kind, error)
    for message in ("", "[]", "{", b"\xff\xfe\xfd", '{"type": "\\ud800"}', "[" * 10_000):
        talk.socket.send(message)
        assert talk.until("error")["error"]["type"] == "invalid_request_error"
    assert talk.settle() == before
    assert talk.respond(audio={"output": {"voice": "missing"}})["status_details"]["error"]["param"] == "audio.voice"
    assert said(talk.respond())


def test_the_buffer_is_bounded(talk):
    talk.listen(format={"type": "audio/pcmu"}, turn_detection=None)
    talk.append(b"\xff" * 8000 * 599, size=1 << 22)
    more = base64.b64encode(b"\xff" * 8000 * 2).decode()
    assert talk.refusal("input_audio_buffer.append", audio=more)["code"] == "input_audio_buffer_full"
    talk.send("input_audio_buffer.clear")
    talk.send("input_audio_buffer.append", audio=more)
    talk.settle()


def test_one_response_at_a_time_which_can_be_cancelled(talk):
    start_long_answer(talk)
    assert talk.refusal("response.create")["code"] == "conversation_already_has_active_response"
    talk.send("response.cancel")
    response = talk.until("response.done")["response"]
    assert (response["status_details"]["reason"], response["output"][0]["status"]) == ("client_cancelled", "incomplete")


def test_a_dropped_socket_frees_everything(served):
    with open_session(served, key=KEY) as client:
        client.listen(turn_detection={"type": "server_vad", "interrupt_response": False})
        start_long_answer(client)
        client.append(pcm(HELLO, 0.3))
        client.until("input_audio_buffer.speech_started")
        client.socket.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: is_idle(served), 20)


@pytest.mark.parametrize("size", [4800, 1 << 23])
def test_audio_that_a_dropped_socket_left_unread_is_not_transcribed(served, size):
    before = num_heard(served)
    with open_session(served, "?intent=transcription", KEY) as client:
        client.append(pcm(HELLO, 0.7) * 30, size)
        client.socket.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: is_idle(served), 60)
    assert num_heard(served) - before < 10


def test_the_recordings_of_a_response_are_transcribed_only_while_it_needs_them(served, talk):
    asked = {"input": [audio_item(pcm(MORNING), 16)], "output_modalities": ["text"]}
    before = num_heard(served)
    talk.send("response.create", response=asked)
    talk.send("response.create", response=asked)
    talk.send("response.cancel")
    assert talk.until("error")["error"]["code"] == "conversation_already_has_active_response"
    assert talk.until("response.done")["response"]["status"] == "cancelled"
    wait_until(lambda: not served.metric("despina_open_calls"))
    assert num_heard(served) - before < 16
    heard = talk.respond(input=[audio_item(pcm(HELLO))], output_modalities=["text"])
    assert said(heard) == said(talk.respond(input=[text_item(HELLO)], output_modalities=["text"]))


@pytest.mark.parametrize("interrupts", [True, False])
def test_noise_after_a_question_does_not_lose_its_answer(talk, interrupts):
    talk.append(pcm(HELLO, 0.6), size=1 << 20)
    talk.listen(turn_detection={"type": "server_vad", "threshold": 0, "interrupt_response": interrupts})
    talk.append(pcm(0.5), size=1 << 20)  # At that threshold, silence starts a turn.
    talk.listen(turn_detection={"type": "server_vad", "interrupt_response": interrupts})
    talk.append(pcm(1.0), size=1 << 20)
    while (response := talk.until("response.done")["response"])["status"] == "cancelled":
        pass
    assert said(response)
    while len(talk.all(TRANSCRIBED)) < 2:
        talk.until(TRANSCRIBED)
    assert sorted(bool(event["transcript"]) for event in talk.all(TRANSCRIBED)) == [False, True]


def test_a_response_that_noise_cancelled_is_made_again(talk):
    talk.listen(turn_detection={"type": "server_vad", "threshold": 0})
    talk.add(text_item(MORNING * 20))
    talk.send("response.create", response={"metadata": {"tag": "mine"}})
    talk.append(pcm(0.5), size=1 << 20)
    assert talk.until("response.done")["response"]["status"] == "cancelled"
    talk.listen(turn_detection={"type": "server_vad"})
    talk.append(pcm(1.0))
    response = talk.until("response.done")["response"]
    assert said(response) and response["metadata"] == {"tag": "mine"}


def test_speech_cuts_every_answer_that_is_still_to_be_played(talk):
    talk.update(max_output_tokens=30, audio={"output": {"speed": 0.25}})
    talk.listen(turn_detection={"type": "server_vad", "create_response": False})
    speech, began = pcm(HELLO)[:24_000], time.monotonic()
    talk.append(pcm(0.1))
    talk.add(text_item(STORY))
    first = talk.respond()
    talk.add(text_item(HELLO))
    second = talk.respond(max_output_tokens=4)
    time.sleep(max(0, began + 4 - time.monotonic()))
    talk.append(bytes(int((time.monotonic() - began) * 24_000) * 2 - 12_000) + speech, size=1 << 22)
    talk.settle()
    cuts = {event["item_id"]: event["audio_end_ms"] for event in talk.all("conversation.item.truncated")}
    assert cuts[first["output"][0]["id"]] > 0 and cuts[second["output"][0]["id"]] == 0


def test_an_answer_comes_before_an_item_that_was_added_while_it_was_made(talk):
    talk.add(text_item(HELLO, id="first"))
    talk.send("response.create")
    talk.add(text_item(STORY, id="second"))
    talk.until("response.done")
    answer = talk.all("conversation.item.done")[-1]
    assert (answer["item"]["role"], answer["previous_item_id"]) == ("assistant", "first")


def test_null_clears_the_temperature_and_reasoning(talk):
    assert talk.update(reasoning={"effort": "low"}).keys() >= {"temperature", "reasoning"}
    assert not talk.update(temperature=None, reasoning=None).keys() & {"temperature", "reasoning"}


def test_the_prefix_cache_is_not_shared_among_keys_and_client_secrets(served):
    def is_cached(key):
        with open_session(served, subprotocols=["realtime", f"openai-insecure-api-key.{key}"]) as client:
            response = client.respond(instructions=EVENING * 8, output_modalities=["text"], max_output_tokens=1)
            return response["usage"]["input_token_details"]["cached_tokens"] > 40

    first, second = (served.http.post("/v1/realtime/client_secrets", json={}).json()["value"] for _ in range(2))
    keys = (KEY, OTHER_KEY, first, second)
    assert [is_cached(key) for key in keys * 2] == [False] * 4 + [True] * 4


def test_a_session_outlives_its_vad_stage(served, talk):
    talk.append(pcm(0.2))
    talk.settle()
    served.stages()["detect_turn"].kill()
    talk.append(pcm(HELLO))
    assert talk.until("error")["error"]["code"] == "model_unavailable"
    wait_until(lambda: served.metric("despina_model_loaded", model="silero-vad") and "detect_turn" in served.stages())
    while not talk.all("input_audio_buffer.speech_started"):
        talk.append(pcm(0.1))
        talk.settle()
    talk.append(pcm(1.0))
    assert word_error(talk.until(TRANSCRIBED)["transcript"], HELLO) == 0


def status_of(server, **options):
    try:
        with open_session(server, **options):
            return 101
    except InvalidStatus as refusal:
        assert json.loads(refusal.response.body)["error"]["message"]
        return refusal.response.status_code


def test_keys_and_origins(served):
    assert [status_of(served, key=key) for key in (None, "wrong", f"ek_{'0' * 40}", KEY)] == [401, 401, 401, 101]
    origins = ("https://stranger.example", "null", FRIEND, served.url)
    assert [status_of(served, key=KEY, origin=origin) for origin in origins] == [403, 403, 101, 101]
    with open_session(served, subprotocols=["realtime", f"openai-insecure-api-key.{KEY}"]) as client:
        assert client.socket.subprotocol == "realtime"
    with open_socket(served, "?model=missing", KEY) as client:
        assert client.until("error")["error"]["code"] == "model_not_found"
    assert served.status("/v1/realtime") == 426


def test_a_client_secret_opens_sessions_with_its_settings_until_it_expires(served):
    session = {"type": "realtime", "instructions": "Be brief. " * 2000}
    body = served.http.post("/v1/realtime/client_secrets", json={"session": session, "expires_after": {"seconds": 10}})
    secret = ClientSecretCreateResponse.model_validate(body.json(), strict=True)
    with open_session(served, subprotocols=["realtime", f"openai-insecure-api-key.{secret.value}"]) as client:
        assert client.session["instructions"] == secret.session.instructions == session["instructions"]
        for path in ("/v1/realtime/client_secrets", "/v1/chat/completions"):
            headers = {"Authorization": f"Bearer {secret.value}"}
            assert httpx.post(served.url + path, json={}, headers=headers, trust_env=False).status_code == 401
        time.sleep(max(0, secret.expires_at + 0.1 - time.time()))
        assert status_of(served, key=secret.value) == 401 and client.settle()


def test_at_the_limit_of_sessions_another_key_still_gets_one(served):
    wait_until(lambda: is_idle(served))
    with ExitStack() as sessions:
        for _ in range(MAX_SESSIONS):
            sessions.enter_context(open_session(served, key=KEY))
        with open_socket(served, key=KEY) as refused:
            assert refused.until("error")["error"]["type"] == "rate_limit_error"
        assert status_of(served, key=OTHER_KEY) == 101


def test_the_openai_package(served):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY)
    with client.realtime.connect(model="gpt-realtime") as connection:
        connection.session.update(session={"type": "realtime", "max_output_tokens": 12})
        connection.input_audio_buffer.append(audio=base64.b64encode(pcm(HELLO, 1.0)).decode())
        done = next(event for event in connection if event.type in ("response.done", "error"))
        assert done.response.output[0].content[0].transcript


def test_the_agents_sdk_with_its_default_settings(served):
    set_tracing_disabled(True)
    cities = []

    @function_tool
    def is_warm(in_oslo: bool) -> str:
        cities.append(in_oslo)
        return "It is warm."

    async def converse():
        config = {"url": f"{served.url.replace('http', 'ws', 1)}/v1/realtime?model=gpt-realtime-2.1", "api_key": KEY}
        agent = RealtimeAgent(name="Guide", instructions="Answer in one short sentence.", tools=[is_warm])
        seen = []

        async def until(kind):
            async for event in session:
                seen.append(event)
                assert event.type != "error", event.error
                if event.type == kind:
                    break

        async def send_raw(kind, **fields):
            await session.model.send_event(RealtimeModelSendRawMessage({"type": kind, "other_data": fields}))

        async with asyncio.timeout(240), await RealtimeRunner(agent).run(model_config=config) as session:
            await send_raw("response.create", response={"tool_choice": "required", "parallel_tool_calls": False})
            await until("tool_end")
            await send_raw("session.update", session={"type": "realtime", "tool_choice": "none"})
            await session.send_audio(pcm(STORY, 5.0))
            await until("audio")
            await session.send_audio(pcm(HELLO))
            await until("audio_interrupted")
            while "story" not in str(getattr(seen[-1], "history", "")):
                await until("history_updated")

    asyncio.run(converse())
    assert len(cities) == 1


def test_a_drain_lets_an_answer_finish_and_then_closes_its_session(served, talk):
    with open_session(served, key=KEY) as quiet:
        talk.append(pcm(HELLO))
        talk.until("input_audio_buffer.speech_started")
        served.process.send_signal(signal.SIGTERM)
        assert "shutting down" in quiet.until("error")["error"]["message"]
    assert status_of(served, key=KEY) == 503
    talk.append(pcm(1.0))
    assert talk.until("response.done")["response"]["status"] != "failed"
    talk.until("error")
    with pytest.raises(ConnectionClosed) as closed:
        talk.receive()
    assert closed.value.rcvd.code == 1012 and served.process.wait(60) == 0
