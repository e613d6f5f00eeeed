"""Find this machine's GPUs and compilers, and decide from a stage's options where it runs and which runners it tries.

It asks NVIDIA's driver and the packages' metadata, so it imports no framework and takes no GPU memory.
"""

import ctypes
import runpy
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from despina_backends.core.machine import usable_cores
from despina_backends.core.options import DeviceOptions
from despina_wire.base import RunsOn
from despina_wire.errors import SetupError

LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76
"""The driver's attribute numbers for the compute capability."""

TARGETS = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
"""Each compiler's module, by the name of the extra that installs it."""
_RTX_CAPABILITIES = {(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)}
_QUANTIZED = ("int8", "int4")
_LEAST_DRIVERS = {12: 525, 13: 580}
"""By CUDA's major version."""
_TOO_OLD = ("SYSTEM_DRIVER_MISMATCH", "COMPAT_NOT_SUPPORTED_ON_DEVICE")
"""What the compatibility library in NVIDIA's images answers, over a driver that it cannot make up for."""


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int] | None = None
    """The newest CUDA that it runs."""
    gpus: tuple[Gpu, ...] = ()
    """Those that CUDA_VISIBLE_DEVICES leaves."""
    fault: str = ""
    """Why there are none."""


@dataclass(frozen=True)
class Compiler:
    """An installed TensorRT or TensorRT-RTX."""

    target: str
    version: str

    @property
    def module(self) -> str:
        return TARGETS[self.target]

    @property
    def needs_gpu(self) -> bool:
        return self.target == "tensorrt"

    def serves(self, gpu: Gpu | None) -> bool:
        return self.target == "tensorrt" or gpu is None or gpu.capability in _RTX_CAPABILITIES


@cache
def find_driver(library: str = LIBRARY) -> Driver:
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return Driver(fault="no NVIDIA driver is installed")

    def number(function: str, *arguments: int, kind: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_int) -> int:
        result = kind()
        cuda[function](ctypes.byref(result), *arguments)
        return result.value

    def gpu(index: int) -> Gpu:
        device, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (number("cuDeviceGetAttribute", attribute, device) for attribute in (_MAJOR, _MINOR))
        memory = number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
        return Gpu(index, name.value.decode(errors="replace"), (major, minor), memory)

    version = divmod(number("cuDriverGetVersion") // 10, 100)
    if status := cuda.cuInit(0):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return Driver(version, fault=f"the NVIDIA driver answers {(name.value or b'').decode() or status}")
    gpus = tuple(map(gpu, range(number("cuDeviceGetCount"))))
    return Driver(version, gpus, "" if gpus else "the NVIDIA driver sees no GPU")


def find_compilers() -> list[Compiler]:
    """Those that are installed, the preferred first."""
    versions = {target: installed(f"{target}-cu13", f"{target}-cu12", target) for target in TARGETS}
    return [Compiler(target, found) for target, found in versions.items() if found]


def why_no_gpu(driver: Driver) -> str:
    """Empty if the GPUs can be used. Every runner keeps its buffers in torch's tensors."""
    if driver.fault or not driver.cuda:
        return driver.fault
    if (needed := torch_cuda()) is None:
        return "this build of PyTorch has no CUDA"
    if needed > driver.cuda[0]:
        return f"PyTorch needs a driver for CUDA {needed}, and this one is for {driver.cuda[0]}.{driver.cuda[1]}"
    return ""


def gpu_remedy(driver: Driver) -> str:
    """For what `why_no_gpu` finds."""
    needed = torch_cuda()
    if not driver.cuda:
        return "for a GPU, install NVIDIA's driver, and for a container also the NVIDIA Container Toolkit"
    if needed and (needed > driver.cuda[0] or any(name in driver.fault for name in _TOO_OLD)):
        release = f"release {_LEAST_DRIVERS[needed]} or later" if needed in _LEAST_DRIVERS else f"one for CUDA {needed}"
        return f"update the host's NVIDIA driver to {release}"
    return "check nvidia-smi and CUDA_VISIBLE_DEVICES" if driver.fault else "install PyTorch's default build"


def torch_cuda() -> int | None:
    """The major version of the CUDA that torch was built with."""
    spec = find_spec("torch")
    built = spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda")
    return int(built.partition(".")[0]) if built else None


def installed(*distributions: str) -> str | None:
    """The version of the first that is there."""
    for name in distributions:
        with suppress(PackageNotFoundError):
            return version(name)
    return None


@dataclass
class Placement:
    """Where one stage runs. Its notes gather why better runners were passed over."""

    gpu: Gpu | None = None
    runner: str = "auto"
    precision: str | None = None
    """fp32, fp16 or bf16, if one was asked for."""
    cpu_precision: str | None = None
    """fp32, int8 or int4, if one was asked for."""
    threads: int = field(default_factory=usable_cores)
    compiler: Compiler | None = None
    engines: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu.index}" if self.gpu else "cpu"

    @property
    def is_accelerated(self) -> bool:
        """Whether it takes a GPU's path. That also runs on the CPU, slowly, to check what a GPU would run."""
        return bool(self.gpu or self.compiler) or self.precision in ("fp16", "bf16")

    @property
    def demands_tensorrt(self) -> bool:
        return self.runner == "tensorrt"

    @property
    def torch_precision(self) -> str:
        """GPUs before Ampere have no bf16."""
        return self.precision or ("fp32" if not self.gpu else "bf16" if self.gpu.capability >= (8, 0) else "fp16")

    @property
    def export_runners(self) -> list[str]:
        """Those that may run an export here, the best first."""
        has_onnx = not self.demands_tensorrt and (self.gpu is None or installed("onnxruntime-gpu"))
        return [*(["tensorrt"] if self.compiler else []), *(["onnxruntime"] if has_onnx else [])]

    def can_run_exports(self) -> bool:
        if self.is_accelerated and not self.export_runners:
            self.pass_over("onnxruntime-gpu is not installed")
        return self.is_accelerated and bool(self.export_runners)

    def tries_export_before_torch(self, why_no_graph: str, has_lora: bool) -> bool:
        """For a model that torch can run on the device too."""
        if self.runner == "torch":
            return False
        if why_no_graph:
            self.pass_over(why_no_graph)
        elif has_lora:
            self.pass_over("adapters run only in torch")
        elif self.precision == "bf16":
            self.pass_over("bf16 runs only in torch")
        else:
            return self.can_run_exports()
        return False

    def pass_over(self, reason: str) -> None:
        """Note why something falls short of TensorRT. Raises if TensorRT was demanded."""
        reason = reason.rstrip(".")
        if self.demands_tensorrt:
            raise SetupError(f"TensorRT was demanded, but {reason[0].lower()}{reason[1:]}.")
        if reason not in self.notes:
            self.notes.append(reason)

    def report(self, name: str, runner: str, precision: str, device: str | None = None) -> RunsOn:
        """The notes so far move into the report."""
        notes, self.notes = self.notes, []
        return RunsOn(name, runner, device or self.device, precision, "; ".join(notes))


def place(options: DeviceOptions, *, quantizes: bool = True) -> Placement:
    """A stage that never quantizes takes no notice of int8 and int4."""
    is_quantized = options.precision in _QUANTIZED
    runner, precision = options.runner.replace("graph", "auto"), None if is_quantized else options.precision
    placement = Placement(
        runner=runner,
        precision=precision,
        cpu_precision=options.cpu_precision,
        threads=options.threads or usable_cores(),
        engines=options.engines,
    )
    placement.gpu, why_not = _choose_gpu(options, is_quantized and quantizes)
    if placement.gpu is None:
        if options.device.startswith("cuda"):
            remedy = gpu_remedy(driver) if why_no_gpu(driver := find_driver()) else "choose another --device"
            raise SetupError(f"Cannot run on {options.device}: {why_not}; {remedy}.")
        if placement.demands_tensorrt or (options.device == "auto" and find_driver().cuda):
            placement.pass_over(why_not)
    elif runner in ("auto", "tensorrt"):
        placement.compiler = next((each for each in find_compilers() if each.serves(placement.gpu)), None)
        if placement.compiler is None:
            placement.pass_over(f"no TensorRT for the {placement.gpu.name} is installed")
    return placement


def _choose_gpu(options: DeviceOptions, is_quantized: bool) -> tuple[Gpu | None, str]:
    if options.device == "cpu":
        return None, "the device is the CPU"
    driver, index = find_driver(), int(options.device.partition(":")[2] or 0)
    if fault := why_no_gpu(driver):
        return None, fault
    if is_quantized:
        return None, f"{options.precision} runs only on the CPU"
    if index >= len(driver.gpus):
        return None, f"the last GPU is cuda:{len(driver.gpus) - 1}"
    return driver.gpus[index], ""
