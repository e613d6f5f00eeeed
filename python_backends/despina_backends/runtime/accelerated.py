"""Run an export on TensorRT or ONNX Runtime, whichever first reproduces its reference outputs. This imports torch.

Both executors take torch's tensors, and bind them by address.
"""

import copy
import gc
import mmap
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.exports import (
    REFERENCE_FILE,
    TOLERANCE,
    Export,
    error_log,
    export_precisions,
    find_plan,
    thinned,
)
from despina_backends.runtime.placement import Compiler, Placement
from despina_backends.runtime.spec import GraphSpec
from despina_wire.base import RunsOn
from despina_wire.errors import RequestError, SetupError

CUDA_PROVIDER = "CUDAExecutionProvider"
_DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16}

Inputs = Mapping[str, Tensor | NDArray[Any]]


class OutsideProfileError(Exception):
    """The engine was not compiled for the inputs' shapes."""


class WrongResultError(Exception):
    """A runner's outputs differ from the export's reference."""


class Executor(ABC):
    name: str
    _is_for_capture = False

    def __init__(self, export: Export, device: str) -> None:
        self.device = torch.device(device)
        self._export = export
        self._in_place = export.manifest.in_place
        self._dtypes = {name: getattr(torch, value.dtype) for name, value in export.manifest.inputs.items()}

    def placed(self, inputs: Inputs) -> dict[str, Tensor]:
        """On the device and in the graph's types, so that no run copies them."""
        tensors = {name: x if isinstance(x, Tensor) else torch.tensor(x) for name, x in inputs.items()}
        return {name: x.to(self.device, self._dtypes[name]).contiguous() for name, x in tensors.items()}

    def run(self, inputs: Inputs) -> dict[str, Tensor]:
        """Inputs may be anywhere, except those that are updated in place. The other outputs stay on the device."""
        placed = self.placed({name: inputs[name] for name in self._dtypes})
        for name in self._in_place.values():
            assert placed[name] is inputs[name], f"{name} would be updated in a copy"
        with self._selected():
            if self.device.type == "cuda" and not self._is_for_capture:  # Each runtime has a stream of its own.
                torch.cuda.current_stream().synchronize()
            return self._execute(placed)

    @abstractmethod
    def _execute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns when the device has finished."""

    def _selected(self) -> AbstractContextManager[object]:
        """Each thread has its own current GPU."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


class OnnxExecutor(Executor):
    name = "onnxruntime"

    def __init__(self, export: Export, device: str, threads: int) -> None:
        super().__init__(export, device)
        self._place = self.device.type, self.device.index or 0
        if self.device.type == "cuda":
            self._session = _cuda_session(export, self._place[1])
        else:
            self._session = open_session(export.graph, threads, None, spins=False)

    def _execute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        binding, outputs = self._session.io_binding(), self._export.manifest.outputs
        for name in inputs:
            binding.bind_input(name, *self._address(name, inputs))
        for name in outputs:
            binding.bind_output(
                name, *(self._address(self._in_place[name], inputs) if name in self._in_place else self._place)
            )
        self._session.run_with_iobinding(binding)
        values = zip(outputs, binding.get_outputs(), strict=True)
        found = {name: from_dlpack(value).clone() for name, value in values if name not in self._in_place}
        if self.device.type == "cuda":  # The runtime takes its memory back when the binding goes.
            torch.cuda.current_stream().synchronize()
        return found

    def _address(self, name: str, inputs: dict[str, Tensor]) -> tuple[Any, ...]:
        dtype = np.dtype(self._export.manifest.inputs[name].dtype).type
        return *self._place, dtype, tuple(inputs[name].shape), inputs[name].data_ptr()


def _cuda_session(export: Export, index: int) -> onnxruntime.InferenceSession:
    onnxruntime.preload_dlls()  # CUDA and cuDNN, from the packages that came with torch.
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False
    # Other stages share the GPU, and timing every convolution anew for each shape would stall requests.
    settings = {"device_id": index, "arena_extend_strategy": "kSameAsRequested", "cudnn_conv_algo_search": "HEURISTIC"}
    session = onnxruntime.InferenceSession(export.graph, options, providers=[(CUDA_PROVIDER, settings)])
    if CUDA_PROVIDER not in session.get_providers():  # It would go on with the CPU.
        raise RuntimeError("its CUDA provider did not start")
    session.disable_fallback()
    return session


class TensorRTExecutor(Executor):
    """Runs an engine of TensorRT 11, or of TensorRT-RTX, which has the same API.

    Working memory is taken for each run's own shapes, since the largest in a profile would need many times that.
    """

    def __init__(self, export: Export, device: str, compiler: Compiler, plan: Path) -> None:
        super().__init__(export, device)
        self.name = compiler.target
        trt = import_module(compiler.module)
        self._log = error_log(trt)
        self._lock = threading.Lock()
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        with self._selected(), plan.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as content:
            self._runtime = trt.Runtime(self._log)  # It must outlive the engine.
            self._engine = self._runtime.deserialize_cuda_engine(content)
            self._require(self._engine, f"{plan.name} does not load")
        self._strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts: dict[int, Any] = {}
        """By profile, like the next two."""
        self._shapes: dict[int, dict[str, tuple[int, ...]]] = {}
        """As each context was last told."""
        self._work_bytes: dict[int, int] = {}
        outputs = (name for name in export.manifest.outputs if name not in self._in_place)
        self._outputs = {name: _DTYPES[self._engine.get_tensor_dtype(name).name] for name in outputs}

    def for_capture(self) -> "TensorRTExecutor":
        """The same engine for one CUDA graph: it runs on torch's current stream, and never waits for the device.

        Its context is its own, since a change to a context breaks the graphs that were recorded from it.
        """
        twin = copy.copy(self)
        twin._is_for_capture, twin._stream = True, None
        twin._contexts, twin._shapes, twin._work_bytes = {}, {}, {}
        return twin

    @property
    def _handle(self) -> int:
        return (self._stream or torch.cuda.current_stream()).cuda_stream if self.device.type == "cuda" else 0

    def _execute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        if (index := self._export.profile_for(shapes)) is None:
            name = next((name for name in shapes if self._export.profile_for({name: shapes[name]}) is None), None)
            raise OutsideProfileError(f"'{name}' of shape {list(shapes[name])}" if name else "a batch of these shapes")
        with self._lock:
            context = self._shaped(index, shapes)
            outputs = {name: self._empty(context.get_tensor_shape(name), kind) for name, kind in self._outputs.items()}
            aliases = {output: inputs[name] for output, name in self._in_place.items()}
            bound = {name: _aligned(tensor) for name, tensor in inputs.items()} | outputs | aliases
            for name, tensor in bound.items():
                self._require(context.set_tensor_address(name, tensor.data_ptr()), f"'{name}' was refused")
            work = self._empty([max(1, self._work_bytes[index])], torch.uint8)
            context.set_device_memory(work.data_ptr(), len(work))
            if self._stream:
                self._stream.wait_stream(torch.cuda.current_stream())
            has_started = context.execute_async_v3(self._handle)
            self._finish()
            self._require(has_started, "the engine did not run")
        return outputs

    def _context(self, index: int) -> Any:
        context = self._engine.create_execution_context(self._strategy)
        self._require(context, "the engine cannot start")
        self._require(context.set_optimization_profile_async(index, self._handle), "the engine lacks a profile")
        self._finish()
        return context

    def _shaped(self, index: int, shapes: dict[str, tuple[int, ...]]) -> Any:
        if index not in self._contexts:
            self._contexts[index] = self._context(index)
        context, known = self._contexts[index], self._shapes.get(index, {})
        if shapes != known:
            self._shapes[index] = {}
            for name, shape in shapes.items():
                if shape != known.get(name):
                    self._require(context.set_input_shape(name, shape), f"the shape of '{name}' was refused")
            self._shapes[index], self._work_bytes[index] = shapes, context.update_device_memory_size_for_shapes()
        return context

    def _empty(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def _finish(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def _require(self, result: object, what: str) -> None:
        if result is None or result is False:
            raise self._log.fault(what)


def _aligned(tensor: Tensor) -> Tensor:
    """TensorRT takes addresses that are multiples of 256. A view of some rows may have another."""
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % 256 else tensor


class AcceleratedGraph:
    """An export as a `Graph`. Shapes that its TensorRT engine lacks run on ONNX Runtime."""

    is_export = True

    def __init__(self, export: Export, executor: Executor, placement: Placement) -> None:
        self.folder = export.folder
        self.export = export
        self.executor = executor
        self._placement = placement
        self._fallback: Executor | None = None
        self._lock = threading.Lock()

    def report(self, name: str) -> RunsOn:
        return self._placement.report(name, self.executor.name, self.export.precision)

    def empty_caches(self) -> dict[str, Tensor]:
        """The inputs that are updated in place, as zeros of their smallest shapes."""
        manifest, bounds = self.export.manifest, self.export.bounds(self.export.profiles[0])
        dtypes = {name: getattr(torch, manifest.inputs[name].dtype) for name in manifest.in_place.values()}
        device = self.executor.device
        return {name: torch.zeros(bounds[name][0], dtype=dtype, device=device) for name, dtype in dtypes.items()}

    def run_tensors(self, inputs: Inputs) -> dict[str, Tensor]:
        try:
            return self.executor.run(inputs)
        except OutsideProfileError as error:
            fault = f"The {self.export.name}'s engine was not compiled for {error}"
        if self._placement.demands_tensorrt:
            raise RequestError(f"{fault}, and the server runs only on TensorRT.", code="outside_profile")
        return {name: tensor.to(self.executor.device) for name, tensor in self._fall_back(fault).run(inputs).items()}

    def run(
        self, inputs: Mapping[str, NDArray[Any]], options: onnxruntime.RunOptions | None = None
    ) -> dict[str, NDArray[Any]]:
        return {name: tensor.cpu().numpy() for name, tensor in self.run_tensors(inputs).items()}

    def _fall_back(self, fault: str) -> Executor:
        """The fallback holds the weights a second time, so it opens only when needed."""
        with self._lock:
            if self._fallback is None:
                self._fallback = self._open_fallback()
                place = f"onnxruntime ({self._fallback.device})"
                print(f"despina: {fault}; such shapes run on {place}.", file=sys.stderr, flush=True)
            return self._fallback

    def _open_fallback(self) -> Executor:
        if CUDA_PROVIDER in onnxruntime.get_available_providers():
            try:
                return _verified(_open("onnxruntime", self.export, self._placement), self.export)
            except Exception as error:
                print(f"despina: {_failed('onnxruntime', self.export, error)}.", file=sys.stderr, flush=True)
        return OnnxExecutor(self.export, "cpu", self._placement.threads)


def accelerate(spec: GraphSpec, placement: Placement) -> AcceleratedGraph | None:
    """Try each runner in the first precision, and go on to the next if the export fails or gives wrong results.

    With `None` the caller falls back, and the placement's notes say why.
    """
    runners, faults = placement.export_runners, list[str]()
    for precision in export_precisions(spec, placement):
        try:
            export = Export(spec, precision, placement.engines)
        except SetupError as error:
            faults.append(str(error))
            continue
        was_wrong = False
        for runner in runners:
            try:
                executor = _verified(_open(runner, export, placement), export)
            except Exception as error:  # Neither runtime has an error type of its own.
                was_wrong |= isinstance(error, WrongResultError)
                faults.append(str(error) if isinstance(error, SetupError) else _failed(runner, export, error))
            else:
                placement.notes += [fault.rstrip(".") for fault in faults]
                return AcceleratedGraph(export, executor, placement)
            gc.collect()  # The error's frames held the executor.
            release_memory()
        if not was_wrong:
            break
    for fault in faults:
        placement.pass_over(fault)
    return None


def release_memory() -> None:
    """Give the other stages what torch has kept for later."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _open(runner: str, export: Export, placement: Placement) -> Executor:
    if runner == "onnxruntime" or placement.compiler is None:
        return OnnxExecutor(export, placement.device, placement.threads)
    plan = find_plan(export, placement.compiler, placement.gpu)
    return TensorRTExecutor(export, placement.device, placement.compiler, plan)


def _verified(executor: Executor, export: Export) -> Executor:
    """Raises `WrongResultError` unless it gives the outputs that were saved at export."""
    with np.load(export.folder / REFERENCE_FILE) as file:
        saved = dict(file)
    for index in range(len(export.profiles)):
        _check_sample(executor, export, saved, index)
    release_memory()
    return executor


def _check_sample(executor: Executor, export: Export, saved: dict[str, NDArray[Any]], index: int) -> None:
    """A function of its own, so that one sample's KV caches are freed before the next's are made."""
    inputs = {name: torch.from_numpy(saved[f"{index}/in/{name}"]) for name in export.manifest.inputs}
    for name in export.manifest.in_place.values():  # An engine may have more room than the sample had.
        smallest = export.bounds(export.profiles[index])[name][0]
        inputs[name] = inputs[name].new_zeros([*map(max, smallest, inputs[name].shape)], device=executor.device)
    outputs = executor.run(inputs) | {output: inputs[name] for output, name in export.manifest.in_place.items()}
    for name in export.manifest.outputs:
        expected, shape = saved[f"{index}/out/{name}"], tuple(saved[f"{index}/shape/{name}"])
        found = outputs[name][tuple(map(slice, shape))] if name in export.manifest.in_place else outputs[name]
        if tuple(found.shape) != shape:
            raise WrongResultError(f"its '{name}' has another shape than the reference")
        error = np.linalg.norm(thinned(found.cpu().numpy()) - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            how = f"differs from the reference by {error:.0%}" if np.isfinite(error) else "is not finite"
            raise WrongResultError(f"its '{name}' {how} in {export.precision}")


def _failed(runner: str, export: Export, error: Exception) -> str:
    return f"The {export.name} failed on {runner}: {' '.join(str(error).split())[:400] or type(error).__name__}"
