"""Which voices of a repository on the hub a request may make the server fetch."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from despina_backends.tts.catalog import INDEX
from despina_wire.errors import RequestError, SetupError
from support.tts import catalog_of, write_sine_voice

SOURCE = "some/voices"
NAMES = ("en_US-ljspeech-medium", "de_DE-eins-low", "de_DE-zwei-low", "pt_PT-três-low", "zh_CN-si-low")


@pytest.fixture
def hub(hub, tmp_path, monkeypatch):
    """A mirror that answers only for `main`."""
    index = {}
    for name in NAMES:
        write_sine_voice(tmp_path / "hub" / (graph := f"{name[:2]}/{name}.onnx"))
        index[name] = {"num_speakers": 1, "language": {"code": name[:5]}, "files": {graph: {}}}
    (tmp_path / "hub" / INDEX).write_text(json.dumps(index))
    hub.knows_commits = False
    hub.publish(tmp_path / "hub")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    return hub


def fetch(catalog, name):
    return catalog.fetch(catalog.find(name, "voice").voice)


def listed(catalog):
    return [name for name in catalog.names() if name in NAMES]


@pytest.mark.slow
def test_the_limit_holds_across_restarts_and_commits(hub, tmp_path):
    first = catalog_of(SOURCE, max_voice_downloads=1)
    default = fetch(first, "alloy")
    hub.publish(tmp_path / "hub")
    assert fetch(first, "pt_PT-três-low").graph.parents[1] != default.graph.parents[1]
    hub.asked.clear()
    for catalog in (first, catalog_of(SOURCE, max_voice_downloads=1)):
        with pytest.raises(RequestError, match=r"at most 1 .*--allowed-voices") as refused:
            catalog.find("de_DE-eins-low", "audio.voice")
        assert (refused.value.event.status, refused.value.event.param) == (400, "audio.voice")
        assert listed(catalog) == ["en_US-ljspeech-medium", "pt_PT-três-low"]
        assert all(fetch(catalog, name).graph.is_file() for name in listed(catalog))
    assert hub.asked == []


@pytest.mark.slow
def test_requests_at_once_share_the_limit(hub, tmp_path):
    catalog = catalog_of(SOURCE, max_voice_downloads=1)
    voices = [catalog.find(name, "voice").voice for name in NAMES[1:]]
    with ThreadPoolExecutor(4) as pool:
        errors = [fetched.exception() for fetched in [pool.submit(catalog.fetch, voice) for voice in voices]]
    assert sum(isinstance(error, RequestError) for error in errors) == 3
    assert len(list(tmp_path.glob("hub-cache/*/snapshots/**/*.onnx"))) == 1


def test_the_voice_that_takes_the_last_place_is_not_refused_while_it_comes(hub, monkeypatch):
    catalog, run = catalog_of(SOURCE, max_voice_downloads=1), subprocess.run

    def ask_meanwhile(*arguments, **options):
        assert catalog.find("de_DE-eins-low", "voice").voice.name == "de_DE-eins-low"
        with pytest.raises(RequestError, match="at most 1"):
            catalog.find("de_DE-zwei-low", "voice")
        return run(*arguments, **options)

    monkeypatch.setattr(subprocess, "run", ask_meanwhile)
    assert fetch(catalog, "de_DE-eins-low").graph.is_file()


@pytest.mark.slow
def test_a_download_that_fails_uses_up_nothing(hub):
    del hub.files["de/de_DE-eins-low.onnx"]
    catalog = catalog_of(SOURCE, max_voice_downloads=1)
    with pytest.raises(SetupError, match="'de_DE-eins-low' cannot be downloaded"):
        fetch(catalog, "de_DE-eins-low")
    assert fetch(catalog, "de_DE-zwei-low").graph.is_file()


def test_the_operator_allows_voices_by_name_or_pattern(hub):
    catalog = catalog_of(SOURCE, max_voice_downloads=0, allowed_voices="de_de-*, pt_PT-três-low")
    assert listed(catalog) == list(NAMES[:4])
    assert fetch(catalog, "de_DE-zwei-low").graph.is_file()
    with pytest.raises(RequestError, match="at most 0"):
        catalog.find("zh_CN-si-low", "voice")
    assert catalog.remedy("Hani") == "the operator must add a voice such as zh_CN-si-low with --allowed-voices"
    assert catalog_of(SOURCE).remedy("Hani") == "try zh_CN-si-low"
    assert "this model has none" in catalog.remedy("Cyrl")
    with pytest.raises(SetupError, match="no voice 'de_DE-ein-low'; try de_DE-eins-low"):
        catalog_of(SOURCE, allowed_voices="de_DE-ein-low")


@pytest.mark.slow
def test_a_pinned_collection_takes_no_voice_from_another_commit(hub, tmp_path):
    pinned, hub.knows_commits = hub.head, True
    hub.publish(tmp_path / "hub")
    commits = [fetch(catalog_of(each), "alloy").graph.parents[1].name for each in (SOURCE, f"{SOURCE}@{pinned}")]
    assert commits == [hub.head, pinned]
