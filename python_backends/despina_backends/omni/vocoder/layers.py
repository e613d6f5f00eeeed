"""The layers that vocoders are made of, in standard operators or in our own. Values are [rows, channels]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.runtime.emit.matmul import kernel_inputs, matmul_for
from despina_backends.runtime.emit.quantize import GROUP
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN
from despina_backends.runtime.spec import Profile

FILTER_REACH = 5
"""How many rows on either side a filtered snake reads, as in kernels/snake.c."""
_SNAKE_CHANNELS = 16


@dataclass(frozen=True)
class Emitted:
    """What serving needs to know of a graph, and what an export is compiled for and checked with."""

    shape: msgspec.Struct
    profile: Profile
    sample: Callable[[np.random.Generator], dict[str, NDArray[Any]]]


@dataclass(frozen=True)
class Affine:
    weight: Floats
    """[outputs, inputs], or a convolution's [outputs, inputs, taps]."""
    bias: Floats

    def scaled(self, by_output: Floats) -> "Affine":
        return Affine((self.weight.T * by_output).T, self.bias * by_output)

    def untransposed(self, stride: int, padding: int, offsets: range) -> "Affine":
        """A transposed convolution as a plain one, whose outputs are `stride` rows side by side.

        Its taps are the input's rows at `offsets` from the one that those stand for.
        """
        inputs, outputs, size = self.weight.shape
        places = np.arange(stride)[:, None] + padding - stride * np.array(offsets)
        taps = np.where((places >= 0) & (places < size), self.weight[..., places.clip(0, size - 1)], 0)
        return Affine(taps.transpose(2, 1, 0, 3).reshape(stride * outputs, inputs, -1), np.tile(self.bias, stride))


class Layers:
    """In standard operators."""

    def __init__(self, graph: GraphWriter, weights: Weights, precision: str = "fp32") -> None:
        self.graph = graph
        self.weights = weights
        self._matmul = matmul_for(precision)

    def affine(self, *names: str) -> Affine:
        """Of one module, or of several that read the same input."""
        weights, found = self.weights, [self.weights.weight(f"{name}.weight") for name in names]
        biases = [
            weights.weight(f"{name}.bias") if f"{name}.bias" in weights else np.zeros(len(weight), np.float32)
            for name, weight in zip(names, found, strict=True)
        ]
        return Affine(np.concatenate(found), np.concatenate(biases))

    def parameter(self, name: str) -> str:
        return self.graph.constant(self.weights.weight(name))

    def reshaped(self, x: str, *shape: int) -> str:
        return self.graph.op("Reshape", x, self.graph.ints(*shape))

    def sliced(self, x: str, start: int, stop: int = 2**31 - 1, axis: int = 0) -> str:
        return self.graph.op("Slice", x, *map(self.graph.ints, (start, stop, axis)))

    def convolve(self, x: str, affine: Affine, dilation: int = 1, padding: int = 0, residual: str = "") -> str:
        """Also a linear layer. `padding` is the rows of zeros on either side."""
        graph, weight = self.graph, np.atleast_3d(affine.weight)
        if weight.shape[2] == 1:
            y = graph.op("Add", self._matmul(graph, x, weight[..., 0]), graph.constant(affine.bias))
        else:
            y = self.convolve_exactly(x, affine, dilations=[dilation], pads=[padding, padding])
        return graph.op("Add", residual, y) if residual else y

    def convolve_exactly(self, x: str, affine: Affine, **attributes: Any) -> str:
        """Never quantized."""
        operands = self._channels_first(x), self.graph.constant(affine.weight), self.graph.constant(affine.bias)
        return self._channels_last(self.graph.op("Conv", *operands, **attributes))

    def snake(self, x: str, name: str, lowpass: Floats | None = None) -> str:
        """With `lowpass`, it works at twice the rate, against aliasing."""
        graph, (frequency, gain) = self.graph, self._snake_parameters(name)
        if lowpass is None:
            return self._snake(x, frequency, gain)
        filters, reach, channels = np.tile(lowpass, (len(gain), 1, 1)), FILTER_REACH, len(gain)
        x = graph.op("Pad", self._channels_first(x), graph.ints(0, 0, reach, 0, 0, reach), mode="edge")
        x = graph.op("ConvTranspose", x, graph.constant(2 * filters), strides=[2], pads=[3 * reach] * 2, group=channels)
        x = self._snake(x, frequency[:, None], gain[:, None])
        x = graph.op("Pad", x, graph.ints(0, 0, reach, 0, 0, reach + 1), mode="edge")
        return self._channels_last(graph.op("Conv", x, graph.constant(filters), strides=[2], group=channels))

    def attend(self, queries: str, keys: str, values: str, mask: str) -> str:
        """Of [..., heads, rows, head size]. The queries are scaled already, and the keys are transposed."""
        graph = self.graph
        scores = graph.op("Add", graph.op("MatMul", queries, keys), mask)
        return graph.op("MatMul", graph.op("Softmax", scores, axis=-1), values)

    def rotated(self, x: str, cos: str, sin: str, turn: Floats) -> str:
        """RoPE. `turn` is the matrix of a quarter turn."""
        graph = self.graph
        turned = graph.op("MatMul", x, graph.constant(turn))
        return graph.op("Add", graph.op("Mul", x, cos), graph.op("Mul", turned, sin))

    def waveform(self, x: str, affine: Affine, padding: int) -> None:
        """The last convolution, to one channel, whose rounding would be heard directly."""
        graph, taps = self.graph, affine.weight.shape[2]
        shares = graph.op("MatMul", x, graph.constant(affine.weight[0]))
        summing = Affine(np.eye(taps, dtype=np.float32)[None], affine.bias)
        y = graph.widened(self.convolve_exactly(shares, summing, pads=[padding, padding]))
        graph.output(self.reshaped(graph.op("Clip", y, graph.scalar(-1), graph.scalar(1)), -1), "samples", ["samples"])

    def _snake_parameters(self, name: str) -> tuple[Floats, Floats]:
        alpha, beta = (np.exp(self.weights.weight(f"{name}.{each}")) for each in ("alpha", "beta"))
        return alpha, 1 / (beta + 1e-9)

    def _snake(self, x: str, frequency: Floats, gain: Floats) -> str:
        graph, x = self.graph, self.graph.widened(x)
        sine = graph.op("Sin", graph.op("Mul", x, graph.constant(frequency)))
        return graph.op("Add", x, graph.op("Mul", graph.op("Mul", sine, sine), graph.constant(gain)))

    def _channels_first(self, x: str) -> str:
        return self.graph.op("Unsqueeze", self.graph.op("Transpose", x, perm=[1, 0]), self.graph.ints(0))

    def _channels_last(self, x: str) -> str:
        return self.graph.op("Transpose", self.graph.op("Squeeze", x, self.graph.ints(0)), perm=[1, 0])


class KernelLayers(Layers):
    """In our own operators, with 8-bit weights."""

    def convolve(self, x: str, affine: Affine, dilation: int = 1, padding: int = 0, residual: str = "") -> str:
        graph, weight = self.graph, np.atleast_3d(affine.weight)
        outputs, inputs, taps = weight.shape
        by_tap = np.pad(weight.transpose(0, 2, 1), [(0, 0), (0, 0), (0, -inputs % GROUP)]).reshape(outputs, -1)
        window = np.array([taps, dilation, padding], np.int32)
        operands = map(graph.constant, (*kernel_inputs([by_tap], "int8", None).operands, window, affine.bias))
        residual = residual or graph.constant(np.zeros(0, np.float32))
        return graph.op("ConvolutionInt8", x, *operands, residual, domain=DOMAIN)

    def snake(self, x: str, name: str, lowpass: Floats | None = None) -> str:
        graph, (frequency, gain) = self.graph, self._snake_parameters(name)
        if len(gain) < _SNAKE_CHANNELS:
            return super().snake(x, name, lowpass)
        if lowpass is None:
            return graph.op("Snake", x, *map(graph.constant, (frequency, gain)), domain=DOMAIN)
        return graph.op("FilteredSnake", x, *map(graph.constant, (frequency, gain, lowpass)), domain=DOMAIN)


def rope_frequencies(rope: dict[str, Any], head_size: int) -> NDArray[np.float64]:
    if rope["rope_type"] != "default":
        raise ValueError(f"its vocoder has RoPE of type {rope['rope_type']}")
    return np.asarray(float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size))


def quarter_turn(head_size: int, is_interleaved: bool) -> Floats:
    pair, each = np.array([[0, 1], [-1, 0]]), np.eye(head_size // 2)
    return (np.kron(each, pair) if is_interleaved else np.kron(pair, each)).astype(np.float32)
