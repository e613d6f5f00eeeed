"""Downloads from a hub that is a mirror, busy or gone, into a cache that other programs use too."""

import json
import os

import huggingface_hub
import pytest

from despina_backends.core import hub as client
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.core.gguf.source import Files, find_files, served_name
from despina_backends.diffusion.checkpoint import find_diffusers_checkpoint
from despina_backends.embedding.config import load_embedding_config
from despina_backends.registry import kind_of
from despina_wire.errors import SetupError
from support.servers import serving

FILES = {
    "config.json": json.dumps({"architectures": ["LlamaForCausalLM"]}),
    "generation_config.json": "{}",
    "tokenizer.json": "{}",
    "tokenizer_config.json": "{}",
    "chat_template.jinja": "one",
    "additional_chat_templates/tool_use.jinja": "tools",
    "model.safetensors": "weights",
}


@pytest.fixture
def remote(hub, tmp_path):
    for name, text in (FILES | {"onnx/model.onnx": "unwanted"}).items():
        (path := tmp_path / "remote" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    hub.publish(tmp_path / "remote")
    return tmp_path / "remote"


def held(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def fetched_by_another(*names):
    for name in names:
        huggingface_hub.hf_hub_download("a/b", name)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    client._listing.cache_clear()


def test_a_mirror_that_knows_no_commit_serves_by_name(hub, remote):
    hub.knows_commits = False
    assert held(find_checkpoint("a/b").folder) == FILES


def test_a_checkpoint_for_a_remote_engine_comes_without_its_weights(hub, remote):
    names = held(find_checkpoint("a/b", with_weights=False).folder).keys()
    assert names == {name for name in FILES if "safetensors" not in name} != FILES.keys()


def test_a_mirror_that_lists_nothing_serves_by_name_and_is_not_taken_for_a_list(hub, remote):
    hub.lists_files = hub.knows_commits = False
    assert kind_of("a/b").name == "chat"
    assert held(find_checkpoint("a/b").folder).keys() == FILES.keys() - {"additional_chat_templates/tool_use.jinja"}
    hub.lists_files = True
    client._listing.cache_clear()
    assert held(find_checkpoint("a/b").folder) == FILES


def test_a_whole_model_is_found_again_with_no_request(hub, remote):
    first = kind_of("a/b"), find_checkpoint("a/b")
    hub.asked.clear()
    client._listing.cache_clear()
    assert (kind_of("a/b"), find_checkpoint("a/b")) == first
    assert hub.asked == []


def test_what_hf_download_fetched_needs_no_request(hub, remote):
    folder = huggingface_hub.snapshot_download("a/b")
    hub.asked.clear()
    assert (kind_of("a/b").name, str(find_checkpoint("a/b").folder), hub.asked) == ("chat", folder, [])


def test_files_that_another_program_left_out_are_fetched(hub, remote):
    fetched_by_another("config.json", "tokenizer.json", "model.safetensors")
    assert held(find_checkpoint("a/b").folder) == FILES


def test_an_embedder_of_which_only_the_encoder_is_cached_is_no_chat_model(hub, remote):
    (remote / "modules.json").write_text("[]")
    hub.publish(remote)
    fetched_by_another("config.json", "tokenizer.json", "model.safetensors")
    assert kind_of("a/b").name == "embeddings"


@pytest.mark.parametrize("knows_commits", [True, False])
def test_files_come_from_one_commit_and_from_the_cached_one_if_the_hub_has_it(hub, remote, knows_commits):
    fetched_by_another("config.json", "model.safetensors")
    changed = {"chat_template.jinja": "two", "model.safetensors": "newer"}
    for name, text in changed.items():
        (remote / name).write_text(text)
    hub.publish(remote)
    hub.knows_commits = knows_commits
    assert held(find_checkpoint("a/b").folder) == (FILES if knows_commits else FILES | changed)


def test_offline_a_file_that_is_known_to_be_missing_is_named(hub, remote, monkeypatch):
    (find_checkpoint("a/b").folder / "generation_config.json").unlink()
    go_offline(monkeypatch)
    with pytest.raises(SetupError, match=r"lacks generation_config\.json.*HF_HUB_OFFLINE"):
        find_checkpoint("a/b")


def test_offline_with_no_list_the_files_that_may_be_missing_are_named_once(hub, remote, monkeypatch, caplog):
    fetched_by_another("config.json", "tokenizer.json", "tokenizer_config.json")
    go_offline(monkeypatch)
    with pytest.raises(SetupError, match=r"has no model\.safetensors"):
        find_checkpoint("a/b")
    assert caplog.text.count("generation_config.json") == 1 and "chat_template" in caplog.text


def test_offline_with_no_list_a_model_is_served_only_with_its_tokenizers_settings(hub, remote, monkeypatch):
    fetched_by_another("config.json", "tokenizer.json", "model.safetensors")
    with monkeypatch.context() as offline, pytest.raises(SetupError, match=r"lacks tokenizer_config\.json"):
        go_offline(offline)
        find_checkpoint("a/b")
    fetched_by_another("tokenizer_config.json")
    go_offline(monkeypatch)
    assert not find_checkpoint("a/b").missing_files()


@pytest.mark.parametrize("faults", [[429], [None], [503, None, 429]])
def test_a_passing_fault_is_tried_again(hub, remote, faults):
    hub.faults = list(faults)
    assert held(find_checkpoint("a/b").folder) == FILES


@pytest.mark.parametrize(("fault", "cause"), [(429, "429"), (None, "timed out")])
def test_a_lasting_fault_ends_with_its_cause(hub, remote, fault, cause):
    hub.faults = [fault] * 10
    with pytest.raises(SetupError, match=f"cannot be downloaded: .*{cause}"):
        find_checkpoint("a/b")
    assert len(hub.asked) == 4


def move_on(hub, remote):
    """Returns the commit that was the newest, which the tag `v1` then names."""
    hub.tags["v1"] = earlier = hub.head
    (remote / "model.safetensors").write_text("newer")
    hub.publish(remote)
    return earlier


@pytest.mark.parametrize("by_tag", [True, False])
@pytest.mark.parametrize("lists_files", [True, False])
def test_a_pinned_revision_is_served_beside_the_newest_and_offline(hub, remote, monkeypatch, by_tag, lists_files):
    commit, hub.lists_files = move_on(hub, remote), lists_files
    source = f"a/b@{'v1' if by_tag else commit}"
    for _ in ("online", "offline"):
        weights = [held(find_checkpoint(each).folder)["model.safetensors"] for each in ("a/b", source, "a/b")]
        assert weights == ["newer", "weights", "newer"] and kind_of(source).name == "chat"
        go_offline(monkeypatch)
    with pytest.raises(SetupError, match=r"a/b@v2.*HF_HUB_OFFLINE"):
        find_checkpoint("a/b@v2")


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_mirror_that_knows_no_commit_serves_a_pin_only_if_it_has_that_one(hub, remote, lists_files):
    earlier, hub.knows_commits, hub.lists_files = move_on(hub, remote), False, lists_files
    assert find_checkpoint(f"a/b@{hub.head}").folder.name == hub.head
    for revision in (earlier, "v1"):
        with pytest.raises(SetupError, match=f"no revision '{revision}' of 'a/b'"):
            find_checkpoint(f"a/b@{revision}")


@pytest.mark.parametrize("source", ["a/b@", "a/b@../c"])
def test_a_pin_that_is_no_revision_is_refused(hub, remote, source):
    with pytest.raises(SetupError, match="no revision after its @"):
        kind_of(source)


@pytest.mark.parametrize("source", ["a/b@v1:Q8_0", "a/b:Q8_0@v1"])
def test_a_gguf_file_is_pinned_and_no_name_has_the_revision(hub, remote, source):
    (remote / "b-Q8_0.gguf").write_text("codes")
    hub.publish(remote)
    (remote / "b-Q8_0.gguf").unlink()
    move_on(hub, remote)
    assert find_files(source) == Files(["b-Q8_0.gguf"], "a/b@v1") and served_name(source) == "a/b:Q8_0"
    assert client.download_start("a/b@v1", "b-Q8_0.gguf", 9, remote / "start") == len("codes")


@pytest.mark.slow
def test_every_kind_is_pinned(hub, tiny_vlm, tiny_embedder, tiny_pipeline, tmp_path):
    finders = {
        tiny_vlm("qwen3_vl"): lambda source: find_checkpoint(source).folder,
        tiny_embedder("bert")[0]: lambda source: load_embedding_config(source).checkpoint.folder,
        tiny_pipeline("lcm"): lambda source: find_diffusers_checkpoint(source, True).folder,
    }
    for folder, find in finders.items():
        hub.publish(folder)
        commit = hub.head
        hub.publish(tmp_path / "empty")
        assert kind_of(f"a/b@{commit}") is kind_of(str(folder)) and find(f"a/b@{commit}").name == commit


@pytest.mark.slow
def test_a_server_starts_from_a_busy_mirror(hub, tiny, tmp_path):
    hub.publish(tiny("qwen3"))
    hub.knows_commits, hub.faults = False, [429]
    with serving(f"a/b@{hub.head}", env=os.environ | {"HF_HOME": f"{tmp_path}/home", "HF_ENDPOINT": hub.url}) as server:
        assert server.chat(model="a/b").json()["usage"]["completion_tokens"] == 8
        assert "status 429" in server.log
