"""A stand-in for TensorRT's runtime, which needs a GPU. It runs ONNX Runtime on the addresses that it is given.

It shows that the executor binds what it should, and nothing about how TensorRT itself behaves.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx as real

_TYPES = {"tensor(float)": (np.float32, real.DataType.FLOAT), "tensor(float16)": (np.float16, real.DataType.HALF)}


def _at(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._bounds = self._engine._export.bounds(self._engine._export.profiles[profile_index])
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self._bounds[name]
        self._shapes[name], self._needed = shape, None
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def update_device_memory_size_for_shapes(self):
        self._needed = sum(map(sum, self._shapes.values()))
        self._results = self._compute(lambda _, shape, dtype: np.zeros(shape, dtype))
        return self._needed

    def get_tensor_shape(self, name):
        return self._results[name].shape

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_device_memory(self, memory, size):
        assert size >= self._needed

    def execute_async_v3(self, stream_handle):
        addresses, self._addresses = self._addresses, {}
        for output, name in self._engine._export.manifest.in_place.items():
            assert addresses[output] == addresses[name]
        for name, result in self._compute(lambda name, shape, dtype: _at(addresses[name], shape, dtype)).items():
            _at(addresses[name], result.shape, result.dtype)[...] = result * self._engine._gain
        return True

    def _compute(self, read):
        manifest = self._engine._export.manifest
        inputs = {name: read(name, self._shapes[name], value.dtype) for name, value in manifest.inputs.items()}
        return dict(zip(manifest.outputs, self._engine._session.run(None, inputs), strict=True))


class ICudaEngine:
    def __init__(self, export, gain):
        self._export, self._gain = export, gain
        self._session = onnxruntime.InferenceSession(export.graph)

    def create_execution_context(self, strategy):
        assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)

    def get_tensor_dtype(self, name):
        return next(_TYPES[output.type][1] for output in self._session.get_outputs() if output.name == name)


def stand_in(exports, gain=1):
    """A plan holds its export's index in `exports`. Every result is multiplied by `gain`."""

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, serialized_engine):
            return ICudaEngine(exports[int(bytes(serialized_engine))], gain)

    strategies = real.ExecutionContextAllocationStrategy
    return SimpleNamespace(Runtime=Runtime, ILogger=real.ILogger, ExecutionContextAllocationStrategy=strategies)
