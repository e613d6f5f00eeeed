"""Build in a child process, so that torch's memory ends with it, and a compiler's crash takes nothing along."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from despina_backends.core.machine import interpreter
from despina_wire.errors import SetupError


def build_in_child(what: str, build: Callable[[Path], None], target: Path) -> None:
    """`build` is pickled, so it cannot be a lambda or a nested function."""
    command = [interpreter(), "-P", "-m", __name__]
    environment = {"TRANSFORMERS_VERBOSITY": "error", **os.environ}  # It warns even of its own default configs.
    job = pickle.dumps((build, target))
    result = subprocess.run(command, input=job, stdout=subprocess.PIPE, env=environment, check=False)
    if result.returncode:
        last_line = result.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line or f"the builder ended with status {result.returncode}"
        raise SetupError(f"Cannot build {what}: {cause.rstrip('.')}.")


if __name__ == "__main__":
    try:
        build, target = pickle.load(sys.stdin.buffer)
        build(target)
    except Exception as error:  # The parent shows this line as the cause.
        print(" ".join(str(error).split()) or type(error).__name__)
        sys.exit(1)
