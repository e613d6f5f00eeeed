"""The forms that convolutions and group norms take in a graph. Values are [batch, height, width, channels]."""

import numpy as np

from despina_backends.runtime.emit.writer import Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN

Padding = tuple[int, int]
"""Before and after, on both axes."""

# As in kernels/convolution.c and kernels/group_norm.c.
_PANEL, _CHUNK, _NORM_LANES = 32, 32, 16


class Convolutions:
    """In standard operators."""

    def __init__(self, graph: GraphWriter) -> None:
        self._graph = graph

    def convolve(self, x: str, weight: Floats, bias: Floats, stride: int, padding: Padding) -> str:
        """`weight` is [outputs, inputs, side, side]."""
        graph, (before, after) = self._graph, padding
        operands = graph.op("Transpose", x, perm=[0, 3, 1, 2]), graph.constant(weight), graph.constant(bias)
        y = graph.op("Conv", *operands, strides=[stride, stride], pads=[before, before, after, after])
        return graph.op("Transpose", y, perm=[0, 2, 3, 1])

    def group_norm(self, x: str, gain: Floats, bias: Floats, groups: int, epsilon: float, with_silu: bool) -> str:
        graph = self._graph
        channels_first = graph.op("Transpose", x, perm=[0, 3, 1, 2])
        grouped = graph.op("Reshape", channels_first, graph.ints(0, groups, -1))
        normal = self._normalized(grouped, groups, epsilon)
        y = graph.op("Transpose", graph.op("Reshape", normal, graph.op("Shape", channels_first)), perm=[0, 2, 3, 1])
        y = graph.op("Add", graph.op("Mul", y, graph.constant(gain)), graph.constant(bias))
        return graph.op("Mul", y, graph.op("Sigmoid", y)) if with_silu else y

    def _normalized(self, grouped: str, groups: int, epsilon: float) -> str:
        plain = (self._graph.constant(np.full(groups, value, np.float32)) for value in (1, 0))
        return self._graph.op("InstanceNormalization", grouped, *plain, epsilon=epsilon)


class ExportedConvolutions(Convolutions):
    """In the standard operators that a GPU has."""

    def _normalized(self, grouped: str, groups: int, epsilon: float) -> str:
        """Spelled out: ONNX Runtime's CUDA provider has no InstanceNormalization at this opset, and its
        LayerNormalization needs a scale as long as a row, whose length varies here.
        """
        graph = self._graph
        wide = graph.widened(grouped)
        centred = graph.op("Sub", wide, graph.op("ReduceMean", wide, graph.ints(2)))
        variance = graph.op("ReduceMean", graph.op("Mul", centred, centred), graph.ints(2))
        return graph.op("Div", centred, graph.op("Sqrt", graph.op("Add", variance, graph.scalar(epsilon))))


class KernelConvolutions(Convolutions):
    """In our own operators, where the shapes allow."""

    def convolve(self, x: str, weight: Floats, bias: Floats, stride: int, padding: Padding) -> str:
        graph, (outputs, inputs, *window) = self._graph, weight.shape
        if (window, stride, padding) != ([3, 3], 1, (1, 1)) or inputs % _CHUNK:
            return super().convolve(x, weight, bias, stride, padding)
        spare = -outputs % _PANEL
        panels = np.pad(weight, [(0, spare), (0, 0), (0, 0), (0, 0)]).reshape(-1, _PANEL, inputs, 9)
        operands = graph.constant(panels.transpose(0, 2, 3, 1)), graph.constant(np.pad(bias, (0, spare)))
        y = graph.op("Convolution", x, *operands, domain=DOMAIN)
        return graph.op("Slice", y, graph.ints(0), graph.ints(outputs), graph.ints(3)) if spare else y

    def group_norm(self, x: str, gain: Floats, bias: Floats, groups: int, epsilon: float, with_silu: bool) -> str:
        if len(gain) % _NORM_LANES:
            return super().group_norm(x, gain, bias, groups, epsilon, with_silu)
        operands = gain, bias, np.array([groups, epsilon, with_silu], np.float32)
        return self._graph.op("GroupNorm", x, *map(self._graph.constant, operands), domain=DOMAIN)
