"""Despina's commands in docs/migrating.md run, and its tables name only flags that exist."""

import re
import shlex
import subprocess

import pytest

from support.plain_models import write_multiplier
from support.servers import DESPINA, ROOT, free_port, launch

PAGE = (ROOT / "docs/migrating.md").read_text()
BLOCKS = [block for block in re.findall(r"(?s)```sh\n(.*?)```", PAGE) if "$(ollama" not in block]


def test_the_flags_on_our_side_exist():
    known = set(re.findall(r"--[\w-]+", subprocess.check_output([DESPINA, "serve", "--help"], text=True)))
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \|$", PAGE)
    named = {flag for theirs, ours in rows for flag in re.findall(r"--[\w-]+", theirs if ours == "The same" else ours)}
    assert len(named) > 25 and named <= known


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.split()[0])
def test_the_commands_run(block, tmp_path):
    write_multiplier(tmp_path / "models", "mine", 2)
    ports = {port: str(free_port()) for port in ("8000", "8001", "8080", "11434")}
    lines = re.sub("|".join(ports), lambda port: ports[port[0]], block).replace("\\\n", "").splitlines()
    commands = [shlex.split(line) for line in lines]
    *pulls, serve = [[DESPINA, *words[1:]] for words in commands if words[0] == "despina"]
    for pull in pulls:
        subprocess.run(pull, check=True)
    with launch(*serve, cwd=tmp_path):
        curls = [words for words in commands if words[0] == "curl"]
        assert {subprocess.run([*words, "--fail-with-body"]).returncode for words in curls} == {0}
