"""Write an export: a graph in ONNX's standard operators, which TensorRT compiles, with its manifest and reference.

Emitters name ONNX Runtime's fused operators, and `StandardWriter` spells those out.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper

from despina_backends.core.machine import usable_cores
from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.writer import MICROSOFT, GraphWriter
from despina_backends.runtime.exports import MANIFEST_FILE, REFERENCE_FILE, Manifest, Value, thinned
from despina_backends.runtime.spec import GRAPH_FILE, WEIGHTS_FILE, Profile

Sample = dict[str, NDArray[Any]]

_DTYPES = {"fp16": np.float16, "fp32": np.float32}
_NARROW = {"MatMul", "Conv", "Attention", "TensorScatter"}
_WIDE = {"LayerNormalization", "RMSNormalization", "Softmax"}
_GIVES_NO_FLOATS = {"Shape", "Cast"}
_FLOAT32 = np.dtype(np.float32)
_LOG_ONLY_ERRORS = 3


class HalfWriter(GraphWriter):
    """Writes a graph in half precision. TensorRT has no flag for that: it computes in the types that a graph states.

    Matmuls and attention take halves, and norms take float32. Any other operator takes float32 if one of its operands
    is that, so a residual which starts in float32 stays so. Inputs and outputs are float32, except for a KV cache.
    """

    def __init__(self, weights: BinaryIO, dtype: DTypeLike) -> None:
        """With float32 for `dtype`, it casts nothing."""
        super().__init__(weights)
        self.narrow = np.dtype(dtype)
        self._types: dict[str, np.dtype[Any]] = {}
        """Of the values that are floats."""
        self._unwritten: dict[str, NDArray[Any]] = {}
        """A constant takes the type of its first reader."""
        self._written: dict[str, str] = {}
        self._casts: dict[tuple[str, np.dtype[Any]], str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        if np.dtype(dtype).kind == "f":
            self._types[name] = np.dtype(dtype)
        return super().input(name, dtype, shape)

    def output(self, value: str, name: str, shape: Sequence[int | str], dtype: DTypeLike = np.float32) -> str:
        self._types[name] = np.dtype(dtype)
        return super().output(self._as(value, np.dtype(dtype)), name, shape, dtype)

    def constant(self, array: NDArray[Any]) -> str:
        if array.dtype != _FLOAT32:
            return super().constant(array)
        name = f"unwritten.{len(self._unwritten) + len(self._written)}"
        self._unwritten[name] = array
        return name

    def widened(self, value: str) -> str:
        return self._as(value, _FLOAT32)

    def op_with_outputs(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        has_wide = any(self._types[name] == _FLOAT32 for name in inputs if name in self._types)
        dtype = _FLOAT32 if kind in _WIDE or (has_wide and kind not in _NARROW) else self.narrow
        # The scales of a Resize are always float32.
        typed = [self._as(name, _FLOAT32 if index and kind == "Resize" else dtype) for index, name in enumerate(inputs)]
        outputs = super().op_with_outputs(count, kind, *typed, **attributes)
        if kind not in _GIVES_NO_FLOATS and any(name in self._types for name in typed):
            self._types.update(dict.fromkeys(outputs, dtype))
        return outputs

    def _as(self, value: str, dtype: np.dtype[Any]) -> str:
        if value in self._unwritten:
            self._written[value] = super().constant(narrowed(self._unwritten.pop(value), dtype))
            self._types[self._written[value]] = dtype
        value = self._written.get(value, value)
        if self._types.get(value, dtype) == dtype:
            return value
        if (value, dtype) not in self._casts:
            (cast,) = super().op_with_outputs(1, "Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))
            self._casts[value, dtype], self._types[cast] = cast, dtype
        return self._casts[value, dtype]


class StandardWriter(HalfWriter):
    opsets = {"": 24}

    def op_with_outputs(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        is_foreign = attributes.pop("domain", "") == MICROSOFT
        match kind:
            case "SimplifiedLayerNormalization":
                return [self.op("RMSNormalization", *inputs, **attributes)]
            case "SkipSimplifiedLayerNormalization":
                total = self.op("Add", *inputs[:2])
                return [self.op("RMSNormalization", total, inputs[2], **attributes), "", "", total]
            case "QuickGelu":
                alpha = attributes["alpha"]
                scaled = inputs[0] if alpha == 1 else self.op("Mul", inputs[0], self.scalar(alpha))
                return [self.op("Mul", inputs[0], self.op("Sigmoid", scaled))]
            case "BiasGelu":
                return [self.op("Gelu", self.op("Add", *inputs))]
            case "MultiHeadAttention":
                return [self._attend(*inputs, heads=attributes["num_heads"], causal=attributes.get("unidirectional"))]
        if is_foreign and kind != "Gelu":
            raise ValueError(f"{kind} has no form in standard operators")
        return super().op_with_outputs(count, kind, *inputs, **attributes)

    def _attend(self, *inputs: str, heads: int, causal: int | None) -> str:
        """Queries, keys and values of [rows, tokens, width], and perhaps their joined bias, and which keys count."""
        parts, (bias, counts, *_) = list(inputs[:3]), (*inputs[3:], "", "")
        if bias:
            biases = self.op_with_outputs(3, "Split", bias, num_outputs=3)
            parts = [self.op("Add", *pair) for pair in zip(parts, biases, strict=True)]
        split = [self.op("Reshape", part, self.ints(0, 0, heads, -1)) for part in parts]
        operands = [self.op("Transpose", part, perm=[0, 2, 1, 3]) for part in split]
        if counts:
            mask = self.op("Unsqueeze", self.op("Cast", counts, to=TensorProto.BOOL), self.ints(1, 2))
            square = self.op("Concat", *[self.op("Shape", counts, start=1)] * 2, axis=0)
            operands.append(self.op("Expand", mask, square))
        attended = self.op("Attention", *operands, is_causal=causal or 0)
        return self.op("Reshape", self.op("Transpose", attended, perm=[0, 2, 1, 3]), self.ints(0, 0, -1))


@contextmanager
def write_standard_graph(folder: Path, precision: str) -> Iterator[StandardWriter]:
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = StandardWriter(weights, _DTYPES[precision])
        yield graph
    graph.save(folder / GRAPH_FILE)


def finish_export(folder: Path, cases: list[tuple[Profile, Sample]], in_place: dict[str, str] | None = None) -> None:
    """Describe the folder's graph, and save as its reference what ONNX Runtime gives on the CPU for each case.

    A case is a profile, and sample inputs within it. Inputs that are updated in place start as zeros.
    """
    graph = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph
    inputs = {value.name: _value(value.type.tensor_type) for value in graph.input}
    manifest = Manifest(inputs, [value.name for value in graph.output], [case[0] for case in cases], in_place or {})
    onnxruntime.set_default_logger_severity(_LOG_ONLY_ERRORS)  # It would warn of each cache that this one run copies.
    session, saved = open_session(folder / GRAPH_FILE, usable_cores(), None, spins=False), Sample()
    for index, (_, sample) in enumerate(cases):
        typed = {name: np.asarray(sample[name], value.dtype) for name, value in inputs.items()}
        saved |= {f"{index}/in/{name}": array for name, array in typed.items()}
        for name, array in zip(manifest.outputs, session.run(None, typed), strict=True):
            if not np.isfinite(array).all():
                raise ValueError(f"its '{name}' is not finite")
            saved |= {f"{index}/out/{name}": thinned(array), f"{index}/shape/{name}": np.array(array.shape)}
    np.savez_compressed(folder / REFERENCE_FILE, **saved)
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))


def narrowed(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(over="raise"):
        try:
            return array.astype(dtype, copy=False)
        except FloatingPointError:
            raise ValueError("a weight is too large for half precision") from None


def _value(tensor: Any) -> Value:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Value(dtype.name, [dimension.dim_param or dimension.dim_value for dimension in tensor.shape.dim])
