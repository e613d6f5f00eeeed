"""Damage to the graph cache is noticed and mended, and what nothing uses is pruned."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from despina_backends.core import disk_cache as cache
from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.disk_cache import UNUSED_SECONDS, cached, digest_of, prune
from despina_backends.llm.loading import load_runner
from despina_backends.llm.models.graph import find_graph
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import run_alone
from despina_backends.runtime import builder
from despina_backends.runtime.exports import Export, compile_plan, find_plan
from despina_backends.runtime.placement import Compiler
from despina_backends.runtime.spec import GraphSpec
from despina_tools.supervisor.model_store import prepare
from despina_wire.errors import SetupError
from support.checkpoints import write_tiny

CONTENT = bytes(range(1, 256)) * 2000


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def blank(path):
    """Its size and its time of modification stay."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(min(4096, before.st_size // 2)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGES = [cut, blank, os.unlink]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DESPINA_KERNELS", "off")
    monkeypatch.setattr(cache, "_held", {})
    yield tmp_path / "cache"
    stop_server()


def stop_server():
    while cache._held:
        cache._held.popitem()[1].close()


def entry(name="a", **options):
    return cached({"test": name}, lambda folder: (folder / "weights").write_bytes(CONTENT), **options)


def let_time_pass(home, seconds=UNUSED_SECONDS + 60):
    for path in home.rglob("*"):
        os.utime(path, (then := path.stat().st_mtime - seconds, then))


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """Gives the engine of one export for a version of TensorRT."""

    def build(_, step, target):
        if step.func is compile_plan:
            target.write_bytes(CONTENT)
        else:
            (target / "manifest.json").write_text('{"inputs": {}, "outputs": [], "profiles": []}')

    monkeypatch.setattr(builder, "build_in_child", build)
    spec = GraphSpec(name="vae.decoder", format=1, source=tmp_path, config={}, weights=[], builder=None)
    return lambda version="11.0": find_plan(Export(spec, "fp16", ""), Compiler("tensorrt", version), None)


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_of_a_decoder_changes_no_logit(tmp_path, home, damage):
    checkpoint = Checkpoint(write_tiny("qwen3", tmp_path / "model", vocab_size=256))

    def logits():
        return run_alone(load_runner(checkpoint, EngineOptions(checkpoint="")), 0, list(range(256)), 256)

    expected, (folder,) = logits(), home.glob("graphs/*/")
    written = {path: path.read_bytes() for path in folder.iterdir()}
    assert len(written) == 8
    for path, content in written.items():
        damage(path)
        np.testing.assert_array_equal(logits(), expected)
        assert path.read_bytes() == content


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["engine.plan", cache.CHECKSUMS_FILE])
def test_a_damaged_engine_is_compiled_again(plan, damage, name):
    content = (file := plan().with_name(name)).read_bytes()
    damage(file)
    assert plan().with_name(name).read_bytes() == content


def test_a_start_reads_the_files_once_unless_they_change(monkeypatch, home):
    folder, read, checksum = entry(), [], cache._checksum
    monkeypatch.setattr(cache, "_checksum", lambda file: read.append(file.name) or checksum(file))
    time.sleep(0.02)  # Longer than a tick of the clock that files are stamped by.
    entry(), entry()
    assert read.count("weights") == 1
    let_time_pass(home, 3600)
    entry()
    assert read.count("weights") == 2
    blank(folder / "weights")
    assert (entry() / "weights").read_bytes() == CONTENT


def test_of_two_servers_that_find_the_same_damage_one_mends_it():
    builds, together = [], threading.Barrier(2)

    def build(folder):
        builds.append((folder / "weights").write_bytes(CONTENT))
        time.sleep(0.1)

    def start(_):
        together.wait()
        return (cached({"test": "a"}, build) / "weights").read_bytes()

    cut(entry() / "weights")
    with ThreadPoolExecutor(2) as servers:
        assert list(servers.map(start, range(2))) == [CONTENT] * 2 and len(builds) == 1


_READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$2" -c "$1"'
_OPEN = """
from despina_backends.core import disk_cache as cache
print(cache.cached({"test": "a"}, None))
cache.prune()
"""


@pytest.mark.slow
def test_a_read_only_cache_serves_and_its_damage_is_named(home):
    isolated = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this machine allows no user namespace, in which a folder could be made read-only")
    folder, command = entry(), [*isolated, "sh", "-c", _READ_ONLY, home, _OPEN, sys.executable]
    (home / "graphs" / f"{digest_of('abandoned')}.partial").mkdir()
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == str(folder)
    blank(folder / "weights")
    said = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert f"damaged or outdated graph, {folder.name}" in said and "Read-only file system" in said


def test_a_failed_build_leaves_nothing_that_is_trusted(home):
    def fail(folder):
        (folder / "half").write_text("")
        raise SetupError("failed")

    with pytest.raises(SetupError):
        cached({"test": "failed"}, fail)
    assert not list(home.glob("graphs/*/half"))
    folder = cached({"test": "failed"}, lambda folder: (folder / "whole").touch())
    assert cached({"test": "failed"}, fail) == folder
    assert (folder / "whole").exists()


def test_new_settings_supersede_a_graph_but_another_precision_or_model_does_not(tmp_path, home):
    first = Checkpoint(write_tiny("qwen3", tmp_path / "first", vocab_size=256))
    second = Checkpoint(shutil.copytree(first.folder, tmp_path / "second"))
    old, *others = (find_graph(*each).path for each in [(first, "int8"), (first, "fp32"), (second, "int8")])
    (first.folder / "config.json").write_text(json.dumps(first.read("config.json") | {"rms_norm_eps": 0.1}))
    new = find_graph(first, "int8").path
    prune()
    assert old.exists()  # Its server still runs.
    stop_server()
    prune()
    assert set(home.glob("graphs/*/graph.onnx")) == {new, *others} and not list(home.glob(f"*/{old.parent.name}*"))


def test_models_that_take_turns_at_one_path_both_stay(tmp_path):
    folders = []
    for name in "ab":
        (tmp_path / "model").mkdir()
        folders.append(entry(name, lineage=[tmp_path / "model"]))
        (tmp_path / "model").rename(tmp_path / name)
    stop_server()
    prune()
    assert all(folder.exists() for folder in folders)


def test_what_is_long_unused_goes_unless_a_server_holds_it(home, plan):
    unused, used, old_plan = entry("unused"), entry("used"), plan("10.0")
    stop_server()
    running = entry("running")
    let_time_pass(home)
    entry("used")
    cache._held.pop(used / cache.CHECKSUMS_FILE).close()
    new_plan = plan()
    prune()
    assert [path.exists() for path in (unused, used, running, new_plan)] == [False, True, True, True]
    assert not list(old_plan.parents[1].glob(f"{old_plan.parent.name}*"))


def test_what_was_pulled_stays_while_its_model_does(home, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        shared, own = entry("shared"), entry(name)
        cache.keep_held(tmp_path / name)
        stop_server()
    (tmp_path / "second").rmdir()
    let_time_pass(home)
    prune()
    assert shared.exists() and not own.exists()


def test_a_server_that_still_runs_does_not_supersede_what_was_pulled_for_the_next(tmp_path):
    def use(name, *, pulls=False):
        time.sleep(0.02)  # The clock of files is coarse.
        folder = entry(name, lineage=["decoder"])
        if pulls:
            cache.keep_held(tmp_path)
        stop_server()
        prune()
        return folder

    abandoned, pulled, running = use("abandoned", pulls=True), use("new", pulls=True), use("old")
    assert [each.exists() for each in (abandoned, pulled, running)] == [False, True, True]
    use("new")
    assert pulled.exists() and not running.exists()


def test_graphs_with_no_checksums_and_abandoned_builds_go_at_once(home, plan):
    kept = plan()
    for folder in (entry("earlier"), entry("earlier", home=f"{home}/engines", label="vae.decoder-fp16-")):
        (folder / cache.CHECKSUMS_FILE).unlink()
    (partial := home / "graphs" / f"{digest_of('killed')}.partial").mkdir()
    (partial / "weights").touch()
    (kept.parents[1] / f"tensorrt-9_0-any-{digest_of('killed')}.partial").mkdir()
    prune()
    assert not list(home.glob("graphs/*")) and not list(home.rglob("*.partial"))
    assert list(home.glob("engines/*/")) == [kept.parents[1]] and kept.exists()


def test_a_build_that_is_under_way_is_left_alone():
    def build(folder):
        (folder / "weights").write_bytes(CONTENT)
        with ThreadPoolExecutor(1) as other:
            other.submit(prune).result()

    assert (cached({"test": "a"}, build) / "weights").read_bytes() == CONTENT


def test_what_is_not_ours_is_never_pruned(tmp_path, home):
    elsewhere, lookalike = entry(home=str(tmp_path / "engines")), home / "graphs" / digest_of("theirs")
    lookalike.mkdir(parents=True)
    (lookalike / "key.json").write_text("{}")
    (home / "graphs" / elsewhere.name).symlink_to(elsewhere)
    for name in ("notes.txt", "graphs/notes.lock", "graphs/mine.partial"):
        (home / name).touch()
    stop_server()
    let_time_pass(tmp_path)
    before = set(tmp_path.rglob("*"))
    prune()
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_preparing_prunes_and_the_supervisor_holds_what_it_may_load_again(tmp_path, home):
    folder, unused = write_tiny("qwen3", tmp_path / "model", vocab_size=256), entry()
    graph = find_graph(Checkpoint(folder), "int8")
    stop_server()
    let_time_pass(home)
    asyncio.run(prepare(str(folder), ["chat"], {}))
    assert not unused.exists()
    let_time_pass(home)
    prune()
    assert graph.path.exists()
    stop_server()
    prune()
    assert not graph.path.exists()


def test_a_cache_that_cannot_be_made_is_named(monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE", "/dev/null/cache")
    prune()
    with pytest.raises(SetupError, match="Cannot write to /dev/null/cache"):
        entry()
