"""What /admin/models and SIGHUP decide, over a Triton that loads at once."""

import asyncio
import copy
import shutil
from unittest.mock import AsyncMock, MagicMock

import pytest
from google.protobuf import text_format

from despina_backends import registry
from despina_backends.core import disk_cache
from despina_backends.core.kind import Prepared
from despina_frontend.triton.aliases import Aliases
from despina_tools.settings import Settings
from despina_tools.supervisor import changes, model_store, rollout
from despina_tools.supervisor.blueprints import Blueprint
from despina_tools.supervisor.command_line import adapt_repository
from despina_tools.supervisor.ensembles import chain, stage_config
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.changes import Change

SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    async def find_kind(source):
        return registry.KINDS_BY_NAME["speech" if "voice" in source else "chat"]

    monkeypatch.setattr(changes, "find_kind", find_kind)
    monkeypatch.setattr(rollout, "NOTICE_SECONDS", 0)
    for name in ("chat", "prompt", "generate"):
        shutil.copytree(default_repository() / name, tmp_path / "models" / name)
    (tmp_path / "style").mkdir()
    (tmp_path / "style/adapter_config.json").write_text("{}")
    return tmp_path / "models"


class Served:
    def __init__(self, folder, *models):
        settings, kinds = Settings(list(models), admin_key="boss"), [registry.KINDS_BY_NAME["chat"]] * len(models)
        self.live, self.lineup = copy.deepcopy(read := Repository(folder)), rollout.Lineup()
        adapt_repository(self.live, settings, kinds)
        store = model_store.ModelStore(self.live)
        for name, model in store.models.items():
            self.lineup.put(rollout.Place(name, model, Blueprint.of(self.live, name)))
        self.changes = changes.Changes(settings, kinds, read, self.live, self.lineup)
        self.residency = AsyncMock(holding=MagicMock())
        self.rollout = rollout.Rollout(self.lineup, self.live, store, AsyncMock(), self.residency)

    def change(self, model, **fields):
        change = Change(id="", admin_key="boss", model=str(model), **fields)
        assert isinstance(outcome := asyncio.run(self.changes._carry_out(change, self.rollout)), str), outcome

    def num_failures_of_sighup(self):
        return asyncio.run(self.changes._read_again(self.rollout, AsyncMock(return_value=[])))

    def ids(self):
        return [model.id for model in self.lineup.models]

    def parameter(self, name):
        return self.live.main_stage(self.lineup.models[0].ensemble).get(name)


def set_parameter(folder, name, value):
    with (folder / "generate/config.pbtxt").open("a") as file:
        file.write(f'parameters {{ key: "{name}", value {{ string_value: "{value}" }} }}\n')


def test_a_served_name_and_the_default_stay_with_the_first_model(folder):
    served, aliases = Served(folder, "my/a", "my/b"), Aliases({}, ["prod"])
    served.change("my/c", replaces="my/a")
    assert aliases.target("prod", served.lineup.models) == "my/c"
    served.change("my/c", removes=True)
    assert aliases.target("prod", served.lineup.models) not in served.ids()
    served.change("my/c")
    assert not served.num_failures_of_sighup()
    assert served.ids() == ["my/c", "my/b"] and aliases.target("prod", served.lineup.models) == "my/c"


def test_a_renamed_ensemble_stays_the_default(folder):
    (served := Served(folder)).change("my/b")
    (folder / "chat").rename(folder / "zed")
    assert not served.num_failures_of_sighup() and served.ids() == [SMOL, "my/b"]


def test_a_rejected_reading_reaches_neither_the_old_model_nor_a_later_swap(folder, tmp_path):
    served = Served(folder)
    served.live.write(tmp_path / "written", ["generate"])
    (folder / "generate/1/model.py").write_text("import broken")
    set_parameter(folder, "threads", 99)
    served.residency.bring_in.side_effect = OSError("It is broken.")
    assert served.num_failures_of_sighup() == 1
    served.live.entries["generate"].set("kv_cache_mb", "77")
    served.live.write(tmp_path / "written", ["generate"])
    assert "77" in (tmp_path / "written/generate/config.pbtxt").read_text()
    assert "broken" not in (tmp_path / "written/generate/1/model.py").read_text()
    served.residency.bring_in.side_effect = None
    served.change(SMOL)
    assert not served.parameter("threads")


def test_sighup_refuses_a_stage_that_an_added_model_would_pass_by(folder):
    (served := Served(folder)).change("my/voice")
    entries, redact = Repository(folder).entries, stage_config("redact", has_carry=False)
    ensemble = chain("chat", [redact, entries["prompt"].config, entries["generate"].config])
    ensemble.parameters.MergeFrom(entries["chat"].config.parameters)
    for config in (redact, ensemble):
        (folder / config.name).mkdir(exist_ok=True)
        (folder / config.name / "config.pbtxt").write_text(text_format.MessageToString(config))
    assert served.num_failures_of_sighup() == 1 and served.lineup.models[0].ensemble == "chat"


def test_the_repository_may_take_over_an_added_model_and_a_removed_adapter(folder):
    served, style = Served(folder), folder.parent / "style"
    served.change("my/b")
    served.change(style, name="own", base="my/b")
    served.change(style)
    served.change("style", removes=True)
    for old, new, before, after in [
        ("generate", "generate--b", SMOL, "my/b"),
        ("chat", "b", '"generate"', '"generate--b"'),
    ]:
        config = shutil.copytree(folder / old, folder / new) / "config.pbtxt"
        config.write_text(config.read_text().replace(before, after))
    set_parameter(folder, "lora", f"style={style}")
    for _ in range(2):
        assert not served.num_failures_of_sighup()
        adapters = {name: list(place.blueprint.adapters) for name, place in served.lineup.places.items()}
        assert adapters == {"chat": ["style"], "b": ["own"]}


def test_a_default_goes_with_its_adapter_so_that_the_model_can_be_replaced(folder):
    set_parameter(folder, "lora", f"style={folder.parent / 'style'}")
    set_parameter(folder, "default_mm_loras", "image=style")
    served = Served(folder)
    served.change("style", removes=True)
    served.change("my/b", replaces=SMOL)
    assert not served.num_failures_of_sighup()
    assert served.ids() == ["my/b"] and not served.parameter("default_mm_loras")


@pytest.mark.parametrize("source", ["{}:Q4_K_M", "{}/m-Q4_K_M-00001-of-00002.gguf"])
def test_any_part_of_a_local_gguf_file_counts_as_a_change(folder, source):
    (home := folder.parent / "gguf").mkdir()
    for part in (1, 2):
        (last := home / f"m-Q4_K_M-0000{part}-of-00002.gguf").write_bytes(b"GGUF")
    before = Blueprint.of(Repository(folder), "chat", source.format(home))
    assert before.with_source(before.source).digest == before.digest
    last.write_bytes(b"GGUF, and more")
    assert before.with_source(before.source).digest != before.digest


def test_a_retired_model_lets_go_of_the_graphs_that_no_other_holds(monkeypatch, tmp_path):
    async def in_child(source, *_):
        return model_store.msgspec.json.encode(Prepared(source, cached=["shared", source.partition("/")[0]]))

    async def retire():
        for name in ("chat", "speech"):
            await store.prepare(store.models[name])
        store.release("speech")

    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_held", {})
    monkeypatch.setattr(model_store, "_in_child", in_child)
    for name in ("shared", "HuggingFaceTB", "rhasspy"):
        (tmp_path / name).touch()
    store = model_store.ModelStore(Repository(default_repository()))
    asyncio.run(retire())
    assert {path.name for path in disk_cache.held()} == {"shared", "HuggingFaceTB"}
    for name in list(store.models):
        store.release(name)
