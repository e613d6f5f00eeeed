"""`despina selftest`, on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from despina_backends.llm.runners.device import paged
from despina_backends.runtime.accelerated import OnnxExecutor
from despina_backends.selftest.paths import run_path, survey
from despina_tools.commands import selftest as command

ROOT = Path(__file__).parents[3]
FAULTY_WORKER = """
import json, os, sys, time
file, device, *case = sys.argv[1:]
found = {"ran_on": "torch", "error": 0.0, "tolerance": 0.1, "milliseconds": 1, "work": "a step", "fault": ""}
match case[:1]:
    case []:
        paths = ["crashes", "hangs", "raises", "differs", "overflows", "strays", "works"]
        cases = [[path, "torch", ""] for path in paths] + [["works", "tensorrt", "it needs a GPU"]]
        found = {"device": "cpu", "facts": {"CPU": "2 cores"}, "cases": cases}
    case ["crashes"]: os.abort()
    case ["hangs"]: time.sleep(60)
    case ["raises"]: raise OSError(f"{os.environ['HF_TOKEN']} in {os.environ['HOME']}/a/model.py and /srv/payroll/q3")
    case ["differs"]: found["error"] = 0.2
    case ["overflows"]: found["error"] = float("nan")
    case ["strays"]: found["fault"] = "it fell back"
json.dump(found, open(file, "w"))
"""


def verdicts(report):
    rows = [line.split(" | ") for line in report.splitlines() if line.startswith("| ")][1:]
    return {(path[2:], runner): verdict for path, runner, verdict, _ in rows}


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "WORKER", [sys.executable, "-c", FAULTY_WORKER])
    monkeypatch.chdir(tmp_path)
    return tmp_path / "despina-selftest.md"


@pytest.mark.slow
def test_no_failure_stops_the_others_and_the_report_keeps_no_secret(faulty, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abc123")
    monkeypatch.setenv("HOME", "/home/Ada Byron")
    assert command.selftest(["--timeout", "3"]) == 1
    report, failed = faulty.read_text(), ["crashes", "hangs", "raises", "differs", "overflows", "strays"]
    others = {("works", "torch"): "passed", ("works", "tensorrt"): "skipped"}
    assert verdicts(report) == {(path, "torch"): "FAILED" for path in failed} | others
    assert all(each in report for each in ("Aborted", "did not end in 3 s", "OSError", "model.py", "20.00%", "2 cores"))
    assert not any(each in report for each in ("hf_abc123", "Ada", "Byron", "payroll", "q3"))


def test_the_status_is_zero_only_if_something_passed_and_nothing_failed(faulty, capsys):
    assert command.selftest(["works"]) == 0
    assert command.selftest(["works", "--runner", "tensorrt"]) == 1
    for arguments, cause in [
        (["nope"], "no path 'nope'"),
        (["--out", "a/b"], "cannot write"),
        (["--device", "0"], "cuda:N"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            command.selftest(arguments)
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_every_path_agrees_with_the_cpu(tmp_path):
    cases = [(path, runner) for path, runner, why_skipped in survey("cpu")["cases"] if not why_skipped]
    assert {runner for _, runner in cases} == {"cpu", "onnxruntime", "torch"}
    for path, runner in cases:
        found = run_path(path, runner, "cpu", tmp_path / path / runner)
        assert found["error"] < found["tolerance"] < 0.5 and not found["fault"], (path, runner, found)


@pytest.mark.slow
def test_a_runner_that_is_wrong_only_after_it_has_loaded_is_found(monkeypatch, tmp_path):
    execute = OnnxExecutor._execute

    def forgetful(self, inputs):
        if inputs.get("positions", [0])[0] == 205:
            inputs["past.1"].zero_()
        return execute(self, inputs)

    monkeypatch.setattr(OnnxExecutor, "_execute", forgetful)
    found = run_path("whisper", "onnxruntime", "cpu", tmp_path)
    assert found["error"] > found["tolerance"] and not found["fault"]


@pytest.mark.slow
def test_a_decoder_that_loses_its_keys_is_found(monkeypatch, tmp_path):
    over = paged.AttentionCall.over
    monkeypatch.setattr(paged, "check_runner", lambda *_: None)

    def lossy(self, *arguments):
        return over(self, *arguments) * (self.queries.shape[1] != 3)

    monkeypatch.setattr(paged.AttentionCall, "over", lossy)
    found = run_path("decoder", "torch", "cpu", tmp_path)
    assert found["error"] > found["tolerance"]


@pytest.mark.slow
def test_its_torch_part_runs_from_a_checkout_with_only_torch_and_transformers(tmp_path):
    absent = "msgspec onnx onnxruntime llguidance tritonclient accelerate peft psutil PIL av diffusers xxhash gguf"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({absent.split()})")
    folders = os.pathsep.join(map(str, [tmp_path, ROOT / "python_backends", ROOT / "tools"]))
    arguments = [sys.executable, "-m", command.__name__, "decoder", "whisper", "--device", "cpu"]
    result = subprocess.run(arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": folders}, capture_output=True)
    found = verdicts(report := (tmp_path / "despina-selftest.md").read_text())
    assert result.returncode == 0, report
    assert found.pop(("decoder", "torch")) == "passed" and set(found.values()) == {"skipped"}
    assert "is not installed" in report
