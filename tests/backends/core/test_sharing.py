"""Stages share the host's cores and memory."""

import os
import signal
import subprocess
import sys
import time

import pytest

from despina_backends.core import machine, sharing
from despina_backends.core.sharing import ROSTER_VARIABLE, CoreShare, Roster, share_of, spare_memory, want_memory

GIB = 1 << 30


@pytest.fixture(autouse=True)
def roster_file(monkeypatch, tmp_path):
    monkeypatch.setenv(ROSTER_VARIABLE, str(tmp_path / "roster.json"))


@pytest.mark.parametrize(
    ("cores", "loads", "share"),
    [(2, [], 2), (2, [1.3], 1), (2, [1, 1, 1], 1), (16, [0.9], 15), (16, [15.5], 8), (16, [8, 8], 5)],
)
def test_a_stage_takes_what_others_leave_or_else_an_equal_part(cores, loads, share):
    assert share_of(cores, loads) == share


def test_a_core_is_left_to_a_process_on_the_roster_for_as_long_as_it_works(monkeypatch):
    def becomes(count):
        give_up = time.monotonic() + 30
        while share.now() != count and time.monotonic() < give_up:
            time.sleep(0.1)
        return share.now() == count

    monkeypatch.setattr(sharing, "usable_cores", lambda: 2)
    share = CoreShare()
    with subprocess.Popen([sys.executable, "-c", "import time\nwhile time.process_time() < 30: pass"]) as other:
        Roster([os.getpid(), other.pid]).write()
        has_yielded = becomes(1)
        time.sleep(0.2)
        other.send_signal(signal.SIGSTOP)
        os.waitpid(other.pid, os.WUNTRACED)
        after_its_work = share.now()
        other.kill()
    assert has_yielded and after_its_work == 2


def test_caches_run_out_of_memory_before_work_does_on_the_machine_and_under_a_budget(monkeypatch):
    monkeypatch.setattr(sharing, "usable_memory", lambda: 32 * GIB)
    monkeypatch.setattr(sharing, "free_memory", lambda: 20 * GIB)
    monkeypatch.setattr(sharing, "resident_bytes", lambda _: 3 * GIB)
    assert [size / GIB for size in spare_memory()] == [19, 19, 19, 17]
    Roster([os.getpid() + 1], memory_budget=16 * GIB, loading_bytes=4 * GIB, work_bytes=2 * GIB).write()
    assert [size / GIB for size in spare_memory()] == [19, 10, 5, 15]
    with monkeypatch.context() as other:
        other.setattr(os, "getpid", lambda own=os.getpid(): own + 1)  # noqa: B008
        want_memory(2 * GIB)
        assert spare_memory().for_caches == 8 * GIB  # It is alone on the roster, and its own wish does not count.
    assert spare_memory().for_caches == 3 * GIB


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/system.slice/despina.service", "system.slice", "memory.max memory.current "),
        ("0::/", "", "memory.max memory.current "),
        ("4:memory:/docker/f00", "memory", "memory.limit_in_bytes memory.usage_in_bytes total_"),
    ],
)
def test_the_memory_limit_of_a_service_or_a_container_counts(monkeypatch, tmp_path, line, folder, files):
    limit, usage, prefix = files.split(" ")
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    (tmp_path / folder).mkdir(exist_ok=True)
    stat = f"anon 7\n{prefix}active_file 20\n{prefix}inactive_file 30\n"
    for name, text in {limit: "1000\n", usage: "600\n", "memory.stat": stat}.items():
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert (machine.usable_memory(), machine.free_memory()) == (1000, 450)
