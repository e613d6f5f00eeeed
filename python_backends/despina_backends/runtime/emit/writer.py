"""Write an ONNX graph node by node, streaming its weights to a side file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from despina_backends.core.progress import layer_bar
from despina_backends.runtime.kernels import DOMAIN
from despina_backends.runtime.spec import WEIGHTS_FILE

MICROSOFT = "com.microsoft"
_PAGE_BYTES = 4096

Floats = NDArray[np.float32]
Progress = Callable[[range], Iterable[int]]


class GraphWriter:
    """Values are named by strings; the empty string is an omitted optional input."""

    opsets: ClassVar[dict[str, int]] = {"": 21, MICROSOFT: 1, DOMAIN: 1}

    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._graph = onnx.GraphProto(name="despina")

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        """It may be declared by each of its readers."""
        if all(each.name != name for each in self._graph.input):
            self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, value: str, name: str, shape: Sequence[int | str], dtype: DTypeLike = np.float32) -> str:
        """Publish a value, which no node has read, under `name`."""
        for node in self._graph.node:
            node.output[:] = [name if output == value else output for output in node.output]
        self._graph.output.append(_value_info(name, dtype, shape))
        return name

    def widened(self, value: str) -> str:
        """In float32, even in a graph of less precision."""
        return value

    def constant(self, array: NDArray[Any]) -> str:
        name = f"constant.{len(self._graph.initializer)}"
        if array.nbytes < _PAGE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        # On a page boundary, the runtime can map a tensor instead of copying it.
        self._weights.write(bytes(-self._weights.tell() % _PAGE_BYTES))
        place = {"location": Path(self._weights.name).name, "offset": self._weights.tell(), "length": array.nbytes}
        self._weights.write(np.ascontiguousarray(array).data)
        self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
        )
        return name

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def scaled(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.op("Mul", x, self.scalar(factor))

    def split(self, x: str, *widths: int) -> list[str]:
        """Along the last axis."""
        return self.op_with_outputs(len(widths), "Split", x, self.ints(*widths), axis=-1) if len(widths) > 1 else [x]

    def joined(self, parts: Sequence[str]) -> str:
        """Along the last axis."""
        return self.op("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.op_with_outputs(1, kind, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{kind}.{len(self._graph.node)}"
        outputs = [f"{name}.{index}" for index in range(count)]
        self._graph.node.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs

    def beside(self) -> "GraphWriter":
        """Another graph, whose weights go to the same file."""
        return GraphWriter(self._weights)

    def borrow(self, other: "GraphWriter", value: str, given: dict[str, str]) -> str:
        """Compute a value of a graph beside this one, from its weights, with some of its values `given` anew."""
        if value in given or not value:
            return given.get(value, value)
        for tensor in other._graph.initializer:
            if tensor.name == value:
                name = f"constant.{len(self._graph.initializer)}"
                self._graph.initializer.append(tensor)
                self._graph.initializer[-1].name = name
                return name
        node = next(node for node in other._graph.node if value in node.output)
        inputs = [self.borrow(other, each, given) for each in node.input]
        outputs = self.op_with_outputs(len(node.output), node.op_type, *inputs, domain=node.domain)
        self._graph.node[-1].attribute.extend(node.attribute)
        given.update(zip(node.output, outputs, strict=True))
        return given[value]

    def amend(self, value: str, change: Callable[[str], str]) -> None:
        """Put the nodes that `change` emits, the last giving the new value, between a value and all its readers."""
        nodes = self._graph.node
        place, end = next(index for index, node in enumerate(nodes) if value in node.output), len(nodes)
        nodes[place].output[0] = f"{value}.plain"
        change(f"{value}.plain")
        nodes[-1].output[0] = value
        for _ in range(len(nodes) - end):
            nodes.insert(place + 1, nodes.pop())

    def save(self, path: Path) -> None:
        opsets = [helper.make_opsetid(*each) for each in self.opsets.items()]
        path.write_bytes(helper.make_model(self._graph, opset_imports=opsets, ir_version=10).SerializeToString())


@contextmanager
def write_graph(path: Path, weights_name: str = WEIGHTS_FILE) -> Iterator[GraphWriter]:
    with path.with_name(weights_name).open("wb") as weights:
        graph = GraphWriter(weights)
        yield graph
    graph.save(path)


def layer_progress(what: str) -> Progress:
    return partial(layer_bar, what)


def _value_info(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
