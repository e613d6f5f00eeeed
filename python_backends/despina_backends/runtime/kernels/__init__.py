"""Our own operators for x86 CPUs, compiled on first use. Without them, graphs use ONNX Runtime's."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from despina_backends.core.disk_cache import cached
from despina_backends.core.machine import interpreter, usable_cores
from despina_backends.core.sharing import CoreShare
from despina_wire.errors import SetupError

DOMAIN = "despina"
MAX_REWIND = 7
"""How many draft tokens a recurrent layer can take back, as in recurrent.c."""

_SOURCES = Path(__file__).parent
_LIBRARY = "kernels.so"
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_INSTRUCTIONS = {
    "amx": (*_AVX512, "amx-tile", "amx-int8"),
    "avx512": _AVX512,
    "avxvnni": (*_AVX2, "avxvnni"),
    "avx2": _AVX2,
}
# A multiplication and an addition fuse only where the source says so, or results would depend on unrolling.
_ARITHMETIC = ["-ffp-contract=off", "-fno-math-errno"]
_FLAGS = ["-O3", "-std=gnu11", *_ARITHMETIC, "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete"]


class _NoKernelsError(Exception):
    pass


@cache
def available_levels() -> list[str]:
    """Those that this CPU runs, the fastest first."""
    flags = set(Path("/proc/cpuinfo").read_text("utf-8", "replace").replace("_", "").split())
    return [level for level, needed in _INSTRUCTIONS.items() if flags >= {name.replace("-", "") for name in needed}]


def find_kernels() -> tuple[Path | None, str]:
    """The compiled library, or why there is none. DESPINA_KERNELS names a level, or is `off`."""
    wanted = os.environ.get("DESPINA_KERNELS", "")
    if wanted and wanted not in ("off", *available_levels()):
        raise SetupError(f"DESPINA_KERNELS must be one of: {', '.join([*available_levels(), 'off'])}.")
    if wanted == "off" or not available_levels():
        return None, "DESPINA_KERNELS is off" if wanted else "this CPU has no AVX2"
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))).hexdigest()
    why_not = ""
    for level in [wanted] if wanted else available_levels():  # An older gcc lacks the newest instructions.
        flags = [*_FLAGS, *(f"-m{name}" for name in _INSTRUCTIONS[level])]
        try:
            key = {"kernels": source, "flags": flags}
            return cached(key, partial(_compile, flags), lineage=("kernels", level)) / _LIBRARY, ""
        except _NoKernelsError as error:
            why_not = str(error)
    return None, why_not


def share_cores(library: Path, threads: int) -> None:
    """Call it before a run. The operators then use this many threads, or fewer while other stages are busy."""
    _load(library).limit_threads(threads if (share := _core_share().now()) >= usable_cores() else min(threads, share))


_load = cache(ctypes.CDLL)
_core_share = cache(CoreShare)


def _compile(flags: list[str], folder: Path) -> None:
    compiler = shutil.which("gcc")
    if compiler is None:
        raise _NoKernelsError("gcc is not installed")

    def run(*arguments: str | Path) -> None:
        command = [compiler, *flags, *arguments]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
        if result.returncode:
            cause = next((line for line in result.stderr.splitlines() if "error" in line), "")
            raise _NoKernelsError(f"gcc failed: {cause}")

    with TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(usable_cores()) as pool:
        objects = {source: Path(scratch, f"{source.stem}.o") for source in sorted(_SOURCES.glob("*.c"))}
        list(pool.map(lambda source: run("-c", source, "-o", objects[source]), objects))
        run(*objects.values(), "-lm", "-o", folder / _LIBRARY)
    # Its own check of AMX runs here first, where an instruction that a virtual machine refuses kills no stage.
    check = [interpreter(), "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1]).has_amx()", str(folder / _LIBRARY)]
    if "-mamx-tile" in flags and subprocess.run(check, capture_output=True, check=False).returncode:
        raise _NoKernelsError("this CPU does not run its AMX instructions")
