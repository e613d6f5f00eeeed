"""The parts of a session that need no server: endpointing, what was heard, codecs, and limits."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from despina_frontend.api.realtime import conversation, session
from despina_frontend.api.realtime.audio import Decoder, Encoder
from despina_frontend.api.realtime.conversation import Conversation, Item, Recording, Speech, messages_of
from despina_frontend.api.realtime.router import SessionLimit
from despina_frontend.api.realtime.schema import AudioFormat, SemanticVad, ServerVad, SessionSettings
from despina_frontend.api.realtime.transcripts import sounds_finished
from despina_frontend.api.realtime.turns import FRAME_MS, MAX_TURN_MS, Endpointer
from despina_frontend.middleware import Policy
from despina_wire.errors import RequestError
from support.realtime import text_item


def changes(frames, rules):
    """A frame is speech (#), silence (.) or in doubt (?)."""
    endpointer, levels = Endpointer(), {"#": 0.9, "?": 0.4, ".": 0.0}
    return [(at, change) for at, frame in enumerate(frames) if (change := endpointer.step(levels[frame], rules))]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ("##.##.#", []),
        ("###..#?????#", [(2, "started")]),
        ("###...#.?.??", [(2, "started"), (5, "paused"), (6, "resumed"), (9, "paused"), (11, "stopped")]),
    ],
)
def test_clicks_start_no_turn_and_doubt_continues_what_came_before(frames, expected):
    assert changes(frames, ServerVad(silence_duration_ms=5 * FRAME_MS)) == expected


def test_a_turn_with_no_pause_ends_at_its_limit():
    at, change = changes("#" * (MAX_TURN_MS // FRAME_MS + 3), SemanticVad(type="semantic_vad"))[-1]
    assert (at, change) == (MAX_TURN_MS // FRAME_MS + 2, "stopped")


@pytest.mark.parametrize(
    "text", ["Yes.", "Plan B", "What is it for?", "I think so.", "Thailand.", "Wie spät ist es?", ""]
)
def test_a_sentence_sounds_finished(text):
    assert sounds_finished(text)


@pytest.mark.parametrize("text", ["I would like a", "We went home, and.", "Well,", "It is...", "So, umm.", "I was-"])
def test_one_that_trails_off_does_not(text):
    assert not sounds_finished(text)


def test_only_whole_words_that_were_played_are_heard():
    speech = Speech()
    for text, duration_ms in (("One two. ", 400), ("", 500), ("**", 0), ("你好世界。", 500), ("Goodbye.", 500)):
        speech.add(text, duration_ms)
    heard = [speech.text_until(time_ms) for time_ms in (0, 200, 500, 900, 1100, 1800, 1900)]
    assert heard == ["", "", "One", "One two. **", "One two. **你好", "One two. **你好世界。", speech.text]


def test_text_that_ran_ahead_of_its_audio_is_spread_over_it():
    speech = Speech(is_aligned=False)
    speech.add("word " * 100, 100)
    speech.add("", 1900)
    assert speech.text_until(2000).split() == ["word"] * 6
    speech.is_whole = True
    assert speech.text_until(1000).split() == ["word"] * 50


@pytest.mark.parametrize("kind", ["audio/pcm", "audio/pcmu", "audio/pcma"])
def test_a_tone_survives_each_format_however_its_bytes_are_cut(kind):
    tone = (10_000 * np.sin(np.arange(16_000) * 2 * np.pi * 440 / 16_000)).astype("<i2")
    data, decoder = Encoder(AudioFormat(type=kind), 16_000).encode(tone.tobytes()), Decoder(AudioFormat(type=kind))
    back = np.frombuffer(b"".join(decoder.decode(data[at : at + 77]) for at in range(0, len(data), 77)), "<i2")
    assert len(back) > 15_900 and np.abs(back - tone[: len(back)])[100:].max() < 500


def test_an_update_changes_only_what_it_names_and_null_turns_things_off():
    audio = {"input": {"turn_detection": {"threshold": 0.7}}, "output": {"voice": {"id": "ash"}}}
    first = SessionSettings().updated({"instructions": "", "audio": audio})
    second = first.updated({"instructions": None, "audio": {"output": {"speed": 2}}})
    assert (second.instructions, second.audio.output.voice, second.audio.input) == ("", "ash", first.audio.input)
    assert second.updated({"audio": {"input": {"turn_detection": None}}}).audio.input.turn_detection is None


@pytest.fixture
def items():
    return Conversation(SimpleNamespace(emit=lambda *_, **__: None))


def spoken_item(number):
    body = {"id": str(number), "type": "message", "role": "user", "content": [{"type": "input_audio"}]}
    return Item(body, {0: Recording(bytes(1 << 19))})


@pytest.mark.parametrize(("hears_natively", "num_kept"), [(False, 4), (True, 20)])
def test_old_audio_is_kept_only_for_a_model_that_hears_it(items, hears_natively, num_kept):
    for number in range(20):
        items.add(spoken_item(number))
        items.keep_within_limits(hears_natively)
    assert items.num_bytes == num_kept << 19
    messages = asyncio.run(messages_of(items.items, hears_natively))
    assert sum(len(message.attachments) for message in messages) == 20 * hears_natively


def test_past_its_limit_a_conversation_loses_its_oldest_items_but_for_system_messages(items, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_ITEMS", 3)
    for number in range(6):
        items.add(Item(text_item("a", "user" if number else "system", id=str(number))))
        items.keep_within_limits(False)
    assert [item.id for item in items.items] == ["0", "4", "5"]


def test_invented_keys_cannot_pass_twice_the_limit_of_sessions():
    limit = SessionLimit(4)
    places = [limit.place(owner) for owner in "aaaabbcde"]
    for place in places[:8]:
        place.__enter__()
    with pytest.raises(RequestError, match="limit of 4 sessions"):
        places[8].__enter__()


@pytest.mark.parametrize(("idle", "lifetime", "code"), [(0, 0, "session_idle"), (600, 0.01, "session_expired")])
def test_a_session_ends_when_it_is_idle_or_old(monkeypatch, idle, lifetime, code):
    monkeypatch.setattr(session, "IDLE_SECONDS", idle)
    state = SimpleNamespace(settings=SessionSettings())
    assert asyncio.run(session.Session(state, None, Policy(request_seconds=lifetime))._watch()).code == code
