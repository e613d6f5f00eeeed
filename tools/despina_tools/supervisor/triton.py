"""Run one tritonserver process, and find its stages' processes."""

import asyncio
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from despina_backends.core.sharing import resident_bytes
from despina_tools.settings import Settings
from despina_tools.supervisor.http import TritonHttp
from despina_tools.supervisor.platform_check import shared_libpython, triton_wheel
from despina_tools.supervisor.processes import child, lines_of, temporary_prefix
from despina_wire.catalogue import dismissal_address
from despina_wire.client import TritonClient
from despina_wire.errors import SetupError
from despina_wire.logs import relay
from despina_wire.packing import SHARED_MEMORY

MODELS_FOLDER = "models"
"""In the workspace."""

_LOG_LINE = re.compile(r"[IWE]\d{4} [\d:.]+ +\d+ \S+\] ")
_HARMLESS = re.compile(r"E.* (ensemble_scheduler\.cc:.*unable to create stream for |.*CudaDriverHelper has not been)")
"""With no GPU, Triton logs these as errors, and then does without."""
_SCRIPT = re.compile(rf"/{MODELS_FOLDER}/([^/]+)/\d+/.+\.py$")
_DISMISSAL_SECONDS = 2
_RESTRICTED = "model-repository,logging"
_PROBE_SECONDS, _MISSED_PROBES = 4, 5
"""With a probe's own timeout, about 30 s of silence."""


class StageProcess:
    def __init__(self, process: psutil.Process, region: str) -> None:
        self.process = process
        self.found_at = time.monotonic()
        self._region = SHARED_MEMORY / region

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self.process.status() != psutil.STATUS_ZOMBIE
        return False

    @property
    def is_zombie(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self.process.status() == psutil.STATUS_ZOMBIE
        return False

    async def dismiss(self) -> None:
        """Ask it to exit between two responses, and kill it if it does not."""
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(b"!", socket.MSG_DONTWAIT, dismissal_address(self.process.pid))
            give_up = time.monotonic() + _DISMISSAL_SECONDS
            while self.is_alive and time.monotonic() < give_up:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        self.kill()

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self._region.unlink(missing_ok=True)


class Triton:
    def __init__(
        self, process: asyncio.subprocess.Process, client: TritonClient, http: TritonHttp, secret: str, verbose: bool
    ) -> None:
        self.client = client
        self.http = http
        self.credentials = [("triton-grpc-protocol-despina", secret)]
        """Loading a model runs its code, so only we may."""
        self.shows_log = verbose
        """While it starts, its faults are summed up in a sentence. Once it serves, what stages log is shown."""
        self._process = process
        self._verbose = verbose
        self._last_lines: deque[str] = deque(maxlen=20)
        self._reader = asyncio.create_task(self._read_log())

    @property
    def has_exited(self) -> bool:
        return self._process.returncode is not None

    @property
    def resident_bytes(self) -> int:
        return 0 if self.has_exited else resident_bytes(self._process.pid)

    async def wait_until_live(self) -> None:
        while not self.has_exited:
            if await self.client.is_live():
                return
            await asyncio.sleep(0.05)
        errors = [line for line in self._last_lines if line.startswith("E") or "error" in line.lower()]
        cause = _LOG_LINE.sub("", errors[0]).strip('". \n')[:300] if errors else f"status {self._process.returncode}"
        raise SetupError(f"Triton did not start: {cause}.")

    async def probe_liveness(self) -> NoReturn:
        missed = 0
        while missed < _MISSED_PROBES:
            await asyncio.sleep(_PROBE_SECONDS)
            missed = 0 if await self.client.is_live() else missed + 1
        raise SetupError("Triton has stopped answering.")

    def stage_processes(self, stages: list[str] | None = None) -> dict[str, StageProcess]:
        """Those that run. A stage has one."""
        found = self.model_processes()
        return {stage: processes[-1] for stage, processes in found.items() if stages is None or stage in stages}

    def model_processes(self) -> dict[str, list[StageProcess]]:
        """Triton starts each with the path of its model.py, and then the name of its shared memory."""
        found: dict[str, list[StageProcess]] = {}
        with suppress(psutil.NoSuchProcess):
            for process in () if self.has_exited else psutil.Process(self._process.pid).children():
                with suppress(psutil.NoSuchProcess, ValueError):
                    _, script, region, *_ = process.cmdline()
                    if name := _SCRIPT.search(script):
                        found.setdefault(name[1], []).append(StageProcess(process, Path(region).name))
        return found

    async def _read_log(self) -> None:
        assert self._process.stdout is not None
        async for line in lines_of(self._process.stdout):
            if self._verbose or not _HARMLESS.match(line):
                self._last_lines.append(line)
                if self.shows_log:
                    relay(line, "triton")


@asynccontextmanager
async def run_triton(workspace: Path, settings: Settings) -> AsyncIterator[Triton]:
    """Stages hold nothing that must be saved, so Triton is simply killed at the end, and its shared memory removed."""
    secret = secrets.token_hex(16)
    host = f"[{settings.triton_host}]" if ":" in settings.triton_host else settings.triton_host
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    async with AsyncExitStack() as stack:
        prefix = stack.enter_context(temporary_prefix(SHARED_MEMORY))
        # These paths are short and plain, whatever TMPDIR is: Triton 2.51 gives them to a shell unquoted.
        link, http_socket, metrics_socket = (SHARED_MEMORY / f"{prefix}{name}" for name in ("work", "http", "metrics"))
        link.symlink_to(workspace)
        program, environment = _program(link)
        command = [
            *program,
            f"--model-repository={link / MODELS_FOLDER}",
            "--model-control-mode=explicit",
            # It starts each Python model twice, and only an operator's model may need it.
            *([] if settings.model_repository else ["--disable-auto-complete-config"]),
            f"--backend-config=python,shm-region-prefix-name={prefix}",
            f"--grpc-address={host}",
            f"--grpc-port={settings.triton_port}",
            f"--http-address=unix:{http_socket}",
            f"--metrics-address=unix:{metrics_socket}",
            f"--grpc-restricted-protocol={_RESTRICTED}:despina={secret}",
            f"--http-restricted-api={_RESTRICTED}:despina={secret}",
            f"--log-info={settings.verbose}",
            f"--log-warning={settings.verbose}",
        ]
        http = await stack.enter_async_context(aclosing(TritonHttp(http_socket, metrics_socket, {"despina": secret})))
        stack.push_async_callback((client := TritonClient(settings.triton_grpc)).close)
        process = await stack.enter_async_context(child(*command, env=environment, **pipes))
        yield Triton(process, client, http, secret, settings.verbose)


def triton_version() -> str:
    """It has no flag for this, but logs it before it finds that it has no repository."""
    with tempfile.TemporaryDirectory(prefix="despina-") as folder:
        program, environment = _program(Path(folder))
        command = [*program, f"--model-repository={folder}/none"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if found := re.search(r"server_version\W+([\d.]+)", log := result.stdout + result.stderr):
        return f"{found[1]} at {program[0]}"
    cause = log.strip().rpartition("\n")[2][:200] or f"status {result.returncode}"
    raise SetupError(f"{program[0]} does not start ({cause}); install Triton again.")


def _program(workspace: Path) -> tuple[list[str], dict[str, str]]:
    """Triton from NVIDIA's wheel or, as in NVIDIA's image, from the PATH."""
    # The stub embeds Python, and adopts the environment of the first python3 on the PATH.
    environment = {**os.environ, "PATH": _prepended("PATH", Path(sys.executable).parent)}
    # A stage's threads are the model's. These libraries would start a pool each.
    environment |= {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    wheel, libpython = triton_wheel(), shared_libpython()
    if wheel is None or libpython is None:
        return [shutil.which("tritonserver") or "tritonserver"], environment
    backend = workspace / "backends" / "python"
    if not backend.exists():
        backend.mkdir(parents=True)
        stub = wheel / "python_backend_stubs" / f"3.{sys.version_info.minor}" / "triton_python_backend_stub"
        for path in (stub, *(wheel / "backends" / "python").glob("*triton*.*")):
            (backend / path.name).symlink_to(path)
    libraries = wheel.parents[1] / "nvidia_pytriton.libs"
    environment["LD_LIBRARY_PATH"] = _prepended("LD_LIBRARY_PATH", libraries, libpython.parent)
    return [str(wheel / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"], environment


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
