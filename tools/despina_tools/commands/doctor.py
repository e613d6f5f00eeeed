"""`despina doctor`: what this machine has of what Despina needs, and how to get the rest."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from despina_backends.core.disk_cache import cache_home
from despina_backends.runtime.kernels import find_kernels
from despina_backends.runtime.placement import Driver, find_compilers, find_driver, gpu_remedy, installed, why_no_gpu
from despina_tools.arguments import Parser, size
from despina_tools.supervisor.platform_check import TENSORRT_REQUIREMENTS, require_supported_python, require_triton
from despina_tools.supervisor.triton import triton_version
from despina_wire.errors import SetupError
from despina_wire.packing import ADVISED_BYTES, SHARED_MEMORY

_LEAST_CACHE_BYTES = 10 << 30


@dataclass(frozen=True)
class Finding:
    """With a `fault`, Despina does not serve. With a `note`, it serves, but slower or less than it could."""

    level: Literal["ok", "note", "fault"]
    found: str
    remedy: str = ""


def python() -> Finding:
    require_supported_python()
    return Finding("ok", f"{platform.python_version()} at {sys.executable}")


def triton() -> Finding:
    require_triton()
    return Finding("ok", triton_version())


def kernels() -> Finding:
    library, why_not = find_kernels()
    if library:
        return Finding("ok", "compiled for this CPU")
    return Finding("note", f"none, since {why_not}", "For twice the speed on a CPU, use gcc and an x86 with AVX2.")


def driver(found: Driver) -> Finding:
    if not found.gpus or not found.cuda:
        return Finding("note", f"{found.fault}, so models run on the CPU", _sentence(gpu_remedy(found)))
    gpus = ", ".join(f"cuda:{gpu.index} {gpu.name} ({gpu.memory_bytes >> 30} GiB)" for gpu in found.gpus)
    if fault := why_no_gpu(found):
        return Finding("note", f"{gpus}, unused since {fault}", _sentence(gpu_remedy(found)))
    return Finding("ok", f"CUDA {found.cuda[0]}.{found.cuda[1]}; {gpus}")


def gpu_kernels() -> Finding:
    if shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").is_file():
        return Finding("ok", "gcc and Python's headers are there to build them")
    return Finding("note", "gcc or Python.h is missing, so attention is slower", "Install gcc and python3-dev.")


def providers(found: Driver) -> Finding:
    swap = "Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install"
    listed, is_ok = _run_python(
        "import despina_backends, onnxruntime as o; print(o.__version__, *o.get_available_providers())"
    )
    if not is_ok:
        return Finding("fault", listed, f"{swap} onnxruntime{'-gpu' if found.gpus else ''}")
    release, *names = listed.replace("ExecutionProvider", "").split()
    listed = f"ONNX Runtime {release}: {', '.join(names)}"
    if installed("onnxruntime") and installed("onnxruntime-gpu"):
        return Finding("note", f"{listed}; its two packages have overwritten each other", f"{swap} onnxruntime-gpu")
    if found.gpus and "CUDA" not in names:
        return Finding("note", f"{listed}; it has no CUDA", f"{swap} onnxruntime-gpu")
    return Finding("ok", listed)


def tensorrt(found: Driver) -> Finding:
    compilers = find_compilers()
    for compiler in compilers:
        said, is_ok = _run_python(f"import {compiler.module}")
        if not is_ok:
            remedy = f"Run: pip install --force-reinstall '{TENSORRT_REQUIREMENTS[compiler.target]}'"
            return Finding("note", f"{compiler.target} does not load: {said}", remedy)
    listed = ", ".join(f"{compiler.target} {compiler.version}" for compiler in compilers) or "not installed"
    if unserved := [gpu for gpu in found.gpus if not any(compiler.serves(gpu) for compiler in compilers)]:
        remedy = f"Run: pip install '{TENSORRT_REQUIREMENTS['tensorrt']}'"
        return Finding("note", f"{listed}; none for the {unserved[0].name}", remedy)
    return Finding("ok", listed if compilers else f"{listed}, and not needed with no GPU")


def shared_memory(folder: Path = SHARED_MEMORY, least: int = ADVISED_BYTES) -> Finding:
    remedy = f"Give {folder} 1 GiB or more; with Docker, that is --shm-size."
    if not os.access(folder, os.W_OK):
        return Finding("fault", f"{folder} cannot be written", remedy)
    return _room(folder, least, remedy)


def cache(least: int = _LEAST_CACHE_BYTES) -> Finding:
    home, remedy = cache_home(), "Make room there, or set DESPINA_CACHE to another folder."
    nearest = next(folder for folder in (home, *home.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Finding("fault", f"{home} cannot be written", remedy)
    room = _room(nearest, least, remedy)
    used = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    return Finding(room.level, f"{used / 2**30:.1f} GiB in {home}; {room.found.partition(' in ')[0]}", room.remedy)


def doctor(arguments: list[str]) -> int:
    parser = Parser(prog="despina doctor", description="Check what Despina needs. The status is 1 if it cannot serve.")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="plan for this chat model (default: compose's)")
    parser.add_argument("--gpu-memory", type=size, metavar="SIZE", help="plan for such a GPU (default: this one)")
    options = parser.parse_args(arguments)
    found = find_driver()
    if options.model and not (options.gpu_memory or found.gpus):
        raise SetupError("There is no GPU to plan for; state one, as in --gpu-memory 24G.")
    checks: dict[str, Callable[[], Finding]] = {
        "Python": python,
        "Triton": triton,
        "CPU kernels": kernels,
        "Driver": lambda: driver(found),
        **({"GPU kernels": gpu_kernels} if found.gpus else {}),
        "Providers": lambda: providers(found),
        "TensorRT": lambda: tensorrt(found),
        "Shared memory": shared_memory,
        "Cache": cache,
    }
    has_fault = False
    for name, check in checks.items():
        try:
            finding = check()
        except (SetupError, OSError) as error:
            cause, _, remedy = str(error).partition("; ")
            finding = Finding("fault", cause, remedy[:1].upper() + remedy[1:])
        print(f"{finding.level:6}{name:15}{finding.found}" + (f"\n{'':21}{finding.remedy}" if finding.remedy else ""))
        has_fault |= finding.level == "fault"
    if not has_fault and (options.gpu_memory or found.gpus):  # The plan imports what may be broken.
        _print_plan(found, options.gpu_memory, options.model)
    return int(has_fault)


def _print_plan(found: Driver, stated_bytes: int | None, model: str | None) -> None:
    from despina_tools.commands.doctor_plan import describe_plan
    from despina_tools.supervisor.model_store import free_gpu_bytes

    capacity = stated_bytes or asyncio.run(free_gpu_bytes("cuda:0"))
    card = "a GPU" if stated_bytes else f"the {found.gpus[0].name}"
    print(f"\nThe plan for {card} with {capacity / 2**30:.1f} GiB free:", *describe_plan(capacity, model), sep="\n")


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _room(folder: Path, least: int, remedy: str) -> Finding:
    free = shutil.disk_usage(folder).free
    found = f"{free / 2**30:.1f} GiB free in {folder}"
    return Finding("ok", found) if free >= least else Finding("note", found, remedy)


def _run_python(code: str) -> tuple[str, bool]:
    """In another process, since a broken library may crash. Returns its last line, and whether it succeeded."""
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)
    said = (result.stderr if result.returncode else result.stdout).strip().rpartition("\n")[2]
    return said or f"status {result.returncode}", not result.returncode
