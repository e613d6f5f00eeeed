"""`despina selftest`: run every hot path on each runner, against the CPU, and write a report.

Each runs in a process of its own, so a crash ends only that one. This module imports only the standard library, and
runs from a bare checkout too: `PYTHONPATH=python_backends:tools python -m despina_tools.commands.selftest`.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKER = [sys.executable, "-P", "-m", "despina_backends.selftest"]

_LOG_LINES = 40
_PRIVATE_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|PROXY|URL|ENDPOINT|^(USER|LOGNAME)$", re.IGNORECASE)
_PATH = re.compile(r"(?<![\w.])(?:/[^\s/'\"():,]+)+")


class _JobError(Exception):
    """Its arguments are the cause, and the end of the process's output."""


@dataclass(frozen=True)
class _Row:
    path: str
    runner: str
    verdict: str
    detail: str
    log: str = ""


def selftest(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="despina selftest", description="Check and time every hot path here.")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="only these, such as decoder or whisper")
    parser.add_argument("--runner", action="append", choices=["cpu", "onnxruntime", "tensorrt", "torch"])
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: the first GPU, else the CPU)")
    parser.add_argument(
        "--out", type=Path, default="despina-selftest.md", metavar="FILE", help="(default: %(default)s)"
    )
    parser.add_argument("--timeout", type=int, default=900, metavar="SECONDS", help="for each (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", options.device):
        parser.error(f"'{options.device}' is not auto, cpu, cuda or cuda:N")
    if options.timeout < 1:
        parser.error("--timeout must be 1 or more")
    try:
        options.out.touch()
    except OSError as error:
        parser.error(f"cannot write {options.out}: {error.strerror}")

    with tempfile.TemporaryDirectory(prefix="despina-selftest-") as scratch:
        try:
            machine = _run(Path(scratch), options.timeout, options.device)
        except _JobError as error:
            machine, rows = {"facts": {}, "cases": []}, [_shown(_Row("machine", options.device, "FAILED", *error.args))]
        else:
            rows, known = [], list(dict.fromkeys(case[0] for case in machine["cases"]))
            if unknown := set(options.paths) - set(known):
                parser.error(f"there is no path '{min(unknown)}'; there are {', '.join(known)}")
        for path, runner, why_skipped in machine["cases"]:
            if path in (options.paths or [path]) and runner in (options.runner or [runner]):
                job = Path(scratch), options.timeout, machine["device"], path, runner
                rows.append(_shown(_Row(path, runner, "skipped", why_skipped) if why_skipped else _judge(*job)))
                options.out.write_text(_report(machine["facts"], rows), "utf-8")  # The next may take the machine down.
    options.out.write_text(_report(machine["facts"], rows), "utf-8")
    counts = Counter(row.verdict for row in rows)
    summary = ", ".join(f"{count} {verdict.lower()}" for verdict, count in counts.items())
    print(f"{summary or 'No such path has such a runner'}. The report is {options.out}.")
    return int(bool(counts["FAILED"] or not counts["passed"]))


def _judge(scratch: Path, seconds: int, device: str, path: str, runner: str) -> _Row:
    try:
        found = _run(scratch, seconds, device, path, runner)
    except _JobError as error:
        return _Row(path, runner, "FAILED", *error.args)
    is_right = found["error"] <= found["tolerance"] and not found["fault"]
    error_told = f"error {found['error']:.2%}, of {found['tolerance']:.1%} allowed"
    told = found["fault"], found["ran_on"], error_told, f"{found['milliseconds']:.2f} ms for {found['work']}"
    return _Row(path, runner, "passed" if is_right else "FAILED", "; ".join(filter(None, told)))


def _run(scratch: Path, seconds: int, *arguments: str) -> Any:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    result, log = folder / "result.json", folder / "log"
    environment = os.environ | {"DESPINA_CACHE": str(scratch / "cache"), "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    with log.open("wb") as output:
        command = [*WORKER, str(result), *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        status: int | None = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        with suppress(ProcessLookupError):  # With any builder that it has started.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status == 0 and result.exists():
        return json.loads(result.read_bytes())
    lines = log.read_text("utf-8", "replace").strip().splitlines()[-_LOG_LINES:]
    if status is None:
        cause = f"it did not end in {seconds} s"
    else:
        cause = f"it crashed: {signal.strsignal(-status)}" if status < 0 else (lines or [f"status {status}"])[-1]
    raise _JobError(cause, "\n".join(lines))


def _shown(row: _Row) -> _Row:
    print(f"{row.verdict:8}{row.path:18}{row.runner:13}{row.detail}", flush=True)
    return row


def _report(facts: dict[str, str], rows: list[_Row]) -> str:
    lines = ["# Despina selftest", "", *(f"- {name}: {fact}" for name, fact in facts.items())]
    lines += ["", "| Path | Runner | Result | Details |", "|---|---|---|---|"]
    for row in rows:
        lines.append(f"| {row.path} | {row.runner} | {row.verdict} | {_scrubbed(row.detail).replace('|', '/')} |")
    for row in rows:
        if row.log:
            lines += ["", f"## {row.path} on {row.runner}", "", "```", _scrubbed(row.log), "```"]
    return "\n".join(lines) + "\n"


def _scrubbed(text: str) -> str:
    """With no folder, and no name of the user or the machine, nor any value of a variable that may be a secret."""
    known = {os.path.abspath(each) for each in (str(Path.home()), ".", tempfile.gettempdir(), sys.prefix, *sys.path)}  # noqa: PTH100
    for folder in sorted(known - {"/"}, key=len, reverse=True):  # Their names may have spaces.
        text = re.sub(rf"{re.escape(folder)}(?!\w)", "/folder", text)
    values = [value for name, value in os.environ.items() if _PRIVATE_VARIABLE.search(name)]
    words = {
        platform.node(),
        Path.home().name,
        *values,
        *(word for each in values for word in re.split(r"[,\s]", each)),
    }
    for word in sorted((each for each in words if len(each) > 2), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", "[hidden]", text)
    return _PATH.sub(lambda found: f".../{Path(found[0]).name if Path(found[0]).suffix else ''}", text)


if __name__ == "__main__":
    sys.exit(selftest(sys.argv[1:]))
