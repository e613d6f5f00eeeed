"""Recurrent layers in a graph. kernels/recurrent.c describes the operators, and their inputs `runs` and `states`."""

import numpy as np

from despina_backends.runtime.emit.writer import Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN, MAX_REWIND

_HEADER_NUMBERS = 16


class RecurrentStates:
    """Lays out the states of all layers in one page."""

    def __init__(self, graph: GraphWriter) -> None:
        self._graph = graph
        self.page_bytes = 0

    def convolution(self, x: str, weight: Floats, *, has_silu: bool = False) -> str:
        """`weight` is [channels, taps]."""
        channels, taps = weight.shape
        place = self._reserve((taps + MAX_REWIND) * channels, has_silu)
        return self._graph.op("CausalConvolution", x, *place, self._graph.constant(weight.T), domain=DOMAIN)

    def previous(self, x: str, channels: int) -> str:
        """Each token gets the row of the token before it, and the first gets zeros."""
        return self.convolution(x, np.tile(np.array([1, 0], np.float32), (channels, 1)))

    def delta_net(
        self, x: str, gates: str, key_heads: int, key_size: int, rates: Floats, norm: Floats, epsilon: float
    ) -> str:
        graph, heads = self._graph, rates.shape[1]
        row_numbers = 2 * key_heads * key_size + heads * (2 * len(norm) + 2)
        numbers = _HEADER_NUMBERS + heads * key_size * len(norm) + MAX_REWIND * row_numbers
        place = self._reserve(numbers, key_heads, key_size)
        constants = graph.constant(rates), graph.constant(norm), graph.scalar(epsilon)
        return graph.op("GatedDeltaNet", x, *place, gates, *constants, domain=DOMAIN)

    def _reserve(self, num_floats: int, *settings: int) -> tuple[str, str, str]:
        graph, offset = self._graph, self.page_bytes
        self.page_bytes += 4 * (num_floats + -num_floats % 16)
        runs = graph.input("runs", np.int32, ["sequences", 6])
        states = graph.input("states", np.uint8, ["states", "state_bytes"])
        return runs, states, graph.constant(np.array([offset, *settings], np.int32))
