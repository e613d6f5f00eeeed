"""Kokoro's files, voices and phonemes, on a graph that hums the style that it is given."""

# ruff: noqa: RUF001

import json
import shutil

import numpy as np
import pytest

from despina_backends import registry
from despina_backends.tts.catalog import KokoroVoiceFile
from despina_backends.tts.engine import TTSEngine
from despina_backends.tts.kind import SPEECH, SpeakOptions
from despina_backends.tts.kokoro import LANGUAGES, MAX_TOKENS, RELEASE
from despina_backends.tts.voice import KokoroVoice, SharedSession
from despina_wire.errors import RequestError, SetupError
from despina_wire.tts import AudioChunk, SpeechParams, SpeechRequest
from support.jobs import Call
from support.tts import RATE, catalog_of, pitch, write_kokoro

PITCHES = {"af_heart": 1000, "af_alloy": 2000, "am_michael": 3000, "bm_fable": 4000, "jf_alpha": 1, "mine": 1}
PITCHES |= {f"{letter}f_one": 5000 for letter in LANGUAGES}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_kokoro(tmp_path_factory.mktemp("kokoro"), **PITCHES)


def voice_of(folder, name):
    file = catalog_of(folder).find(name, "voice").voice
    assert isinstance(file, KokoroVoiceFile)
    return KokoroVoice(file, 1, SharedSession())


@pytest.mark.parametrize(
    ("voice", "text", "phonemes"),
    [
        ("af_one", "Hey, how high? Go, boy!", ["hˈA, hˌW hˈI?", "ɡˈO, bˈY!"]),
        ("af_one", "church judge butter pixel", ["ʧˈɜɹʧ ʤˈʌʤ bˈʌTəɹ pˈɪksᵊl"]),
        ("af_one", "$5", ["fˈIv dˈɑləɹz"]),
        ("bf_one", "go square", ["ɡˌQ skwˈɛː"]),
        ("ef_one", "mucho", ["mˈuʧo"]),
        ("ff_one", "bon", ["bˈɔ̃"]),
        ("hf_one", "नाम", ["nˈaːm"]),
        ("if_one", "grazie rosso", ["ɡrˈaʦje rˈoSo"]),
        ("pf_one", "noite", ["nˈoɪʧy"]),
    ],
)
def test_a_voice_spells_its_language_in_kokoros_phonemes(folder, voice, text, phonemes):
    assert ["".join(each) for each in voice_of(folder, voice).phonemes(text)] == phonemes


def test_each_run_fits_and_has_the_style_of_its_length_and_no_long_silence(folder):
    voice, text = voice_of(folder, "af_heart"), "Yes. " + "another weather " * 80
    runs = list(voice.synthesize(text, None))
    assert sum(run.num_ids - 2 for run in runs) == sum(map(len, voice.phonemes(text))) > 2 * MAX_TOKENS
    for run in runs:
        assert run.num_ids - 2 <= MAX_TOKENS
        assert pitch(np.pad(run.samples, (0, 10 * RATE))) == pytest.approx(1000 + run.num_ids - 3, abs=0.3)
        assert 0 < len(run.samples) - 600 * run.num_ids <= 0.2 * RATE


def test_openais_names_go_to_their_namesakes_or_by_pitch(folder):
    catalog = catalog_of(folder)
    found = {name: catalog.find(name, "voice").voice.name for name in ("", "alloy", "coral", "fable", "ash", "BF_ONE")}
    assert list(found.values()) == ["af_heart", "af_alloy", "af_heart", "bm_fable", "am_michael", "bf_one"]
    assert catalog_of(folder, "ef_one").find("alloy", "voice").voice.name == "ef_one"


@pytest.mark.parametrize(("name", "cause"), [("jf_alpha", "Japanese phonemizer"), ("mine", "tells no language")])
def test_a_voice_that_cannot_speak_is_not_listed_and_says_why(folder, name, cause):
    assert name not in catalog_of(folder).names()
    with pytest.raises(RequestError, match=cause):
        catalog_of(folder).find(name, "voice")


def test_any_number_of_voices_speak_at_once(folder):
    engine = TTSEngine(SpeakOptions(checkpoint=str(folder), max_voices=1))
    try:
        speeches = [SpeechParams(voice=name, format="pcm") for name in ("alloy", "ash", "fable")]
        calls = [Call(engine, SpeechRequest(input="Hello.", speech=speech)) for speech in speeches]
        assert not any(call.wait() for call in calls)
        sounds = [b"".join(each.data for each in call.events if isinstance(each, AudioChunk)) for call in calls]
    finally:
        engine.close()
    assert [round(pitch(np.frombuffer(each, np.int16)), -2) for each in sounds] == [2000, 3000, 4000]


def test_a_voice_file_that_is_cut_is_named(tmp_path):
    (write_kokoro(tmp_path, af_heart=1) / "voices" / "af_heart.bin").write_bytes(bytes(2048))
    with pytest.raises(SetupError, match=r"'af_heart' cannot load.* 2048 bytes"):
        TTSEngine(SpeakOptions(checkpoint=str(tmp_path)))


def test_from_the_hub_it_takes_all_voices_and_one_graph(hub, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "onnx" / "model_quantized.onnx").touch()
    hub.publish(copy)
    snapshot = registry.prepare("some/kokoro", ["speech"], {}).checkpoint
    assert catalog_of(snapshot).names() == catalog_of(folder).names()
    assert not any("quantized" in path for path in hub.asked)


def test_with_no_voices_it_says_so_before_the_graph_is_fetched(hub, tmp_path):
    hub.publish(write_kokoro(tmp_path / "bare"))
    with pytest.raises(SetupError, match=r"is Kokoro, but has no voices \(voices/\*\.bin\)"):
        registry.prepare("some/kokoro", ["speech"], {})
    assert not any(".onnx" in path for path in hub.asked)


def test_the_pytorch_release_names_the_one_to_serve(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"istftnet": {}, "plbert": {}, "vocab": {"a": 1}}))
    (tmp_path / "kokoro-v1_0.pth").touch()
    assert registry.kind_of(str(tmp_path)) is SPEECH
    with pytest.raises(SetupError, match=f"PyTorch weights are not read; serve {RELEASE}"):
        registry.prepare(str(tmp_path), ["speech"], {})
