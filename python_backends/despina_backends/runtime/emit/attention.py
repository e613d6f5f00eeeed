"""Rotary embeddings, and the three forms that a decoder's attention takes in a graph.

All three update the KV cache in place. Our own operator takes the packed tokens as they are, and the layers that have
window W share their pages:

    places        [tokens, 2]          each token's row in the tables, and its position
    tables.W      [sequences, blocks]  the page of each block
    pages.W       [pages, bytes]

The others keep each sequence in a slot, with keys at even N and values at odd:

    past.N        [slots, kv_heads, capacity, head_size]

ONNX Runtime's sees one padded row for each slot, and needs `present.N` bound to the same memory as `past.N`:

    spread        [slots, width]  the packed token at each place of those rows
    collect       [tokens]        each packed token's place in those rows, flattened
    position_ids  [slots, width]
    new_lengths   [slots]         how many places of a row are real; 0 leaves its slot alone
    last_indices  [slots]         the index in its slot of each row's last real token
    total_length  []              the longest slot's length after this pass

An export's, in standard operators, also binds `present.N`. Its tokens are a row for each of a run of adjacent slots:

    starts         [slots]         where in its slot each row is written, padding and all
    position_ids   [slots, width]  a token sees the keys up to its position
    key_positions  [length]        0, 1, 2 and so on, as far as any token sees
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from despina_backends.runtime.emit.standard import StandardWriter
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter
from despina_backends.runtime.kernels import DOMAIN


class Rotary:
    """Rotates queries and keys in standard operators."""

    def __init__(self, graph: GraphWriter, cos: str, sin: str, head_size: int, scale: float = 1.0) -> None:
        """`cos` and `sin` are [tokens, head_size / 2]."""
        self._graph = graph
        self._half = head_size // 2
        cos, sin = (graph.op("Unsqueeze", each, graph.ints(1, 2)) for each in (cos, sin))
        self._cos = graph.op("Mul", cos, graph.scalar(scale))
        self._sin = graph.op("Mul", sin, graph.constant(np.array([[-scale], [scale]], np.float32)))

    def rotate(self, x: str) -> str:
        """`x` is [tokens, heads * head_size]."""
        graph = self._graph
        halves = graph.op("Reshape", x, graph.ints(0, -1, 2, self._half))
        swapped = graph.op("Gather", halves, graph.ints(1, 0), axis=2)
        rotated = graph.op("Add", graph.op("Mul", halves, self._cos), graph.op("Mul", swapped, self._sin))
        return graph.op("Flatten", rotated, axis=1)


class AxialRotary(Rotary):
    """For positions that have several axes, which no fused attention takes. Adds the input `positions`."""

    def __init__(self, graph: GraphWriter, frequencies: Floats, scale: float = 1.0) -> None:
        """`frequencies` is [axes, head_size / 2], and each column is zero for all axes but one."""
        positions = graph.input("positions", np.float32, ["tokens", len(frequencies)])
        # Not a matmul, whose operands a GPU rounds to eleven bits.
        own = graph.op("Gather", positions, graph.ints(*np.abs(frequencies).argmax(0)), axis=1)
        angles = graph.op("Mul", own, graph.constant(frequencies.sum(0)))
        super().__init__(graph, graph.op("Cos", angles), graph.op("Sin", angles), 2 * frequencies.shape[1], scale)


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int
    softcap: float
    """0 means no window, and no cap."""
    rotary_tables: list[str]
    """Cosines and sines, or nothing if attention is not to rotate its queries and keys."""

    @property
    def cache_ids(self) -> tuple[int, int]:
        return 2 * self.index, 2 * self.index + 1

    @property
    def cache_shape(self) -> list[int | str]:
        return ["slots", self.num_kv_heads, "capacity", self.head_size]

    def pasts(self, graph: GraphWriter) -> list[str]:
        return [graph.input(f"past.{index}", np.float32, self.cache_shape) for index in self.cache_ids]


class AttentionForm(Protocol):
    def emit(self, packed: str, layer: AttentionLayer) -> str:
        """From each token's queries, keys and values, side by side."""


class PagedAttention:
    def __init__(self, graph: GraphWriter, block_tokens: int, number_bytes: int) -> None:
        self._graph, self._block_tokens, self._number_bytes = graph, block_tokens, number_bytes
        graph.input("places", np.int32, ["tokens", 2])
        self._page_bytes: dict[int, int] = {}
        """By window, what the layers so far take."""

    def emit(self, packed: str, layer: AttentionLayer) -> str:
        graph, window = self._graph, layer.window
        if window not in self._page_bytes:
            graph.input(f"tables.{window}", np.int32, ["sequences", f"blocks_{window}"])
            graph.input(f"pages.{window}", np.uint8, [f"pages_{window}", f"bytes_{window}"])
        offset = self._page_bytes.get(window, 0)
        size = self._block_tokens * 2 * layer.num_kv_heads * layer.head_size * self._number_bytes
        self._page_bytes[window] = offset + size
        return graph.op(
            "Attention",
            packed,
            "places",
            f"tables.{window}",
            f"pages.{window}",
            graph.constant(np.array([layer.num_kv_heads, layer.head_size, self._number_bytes, offset], np.int32)),
            *layer.rotary_tables or [graph.constant(np.zeros((1, 0), np.float32))] * 2,
            graph.constant(np.array([layer.scale, window, layer.softcap], np.float32)),
            domain=DOMAIN,
        )


class PaddedAttention:
    def __init__(self, graph: GraphWriter) -> None:
        self._graph = graph
        graph.input("spread", np.int64, ["slots", "width"])
        graph.input("collect", np.int64, ["tokens"])
        graph.input("position_ids", np.int64, ["slots", "width"])
        graph.input("new_lengths", np.int32, ["slots"])
        graph.input("last_indices", np.int32, ["slots"])
        graph.input("total_length", np.int32, [])

    def emit(self, packed: str, layer: AttentionLayer) -> str:
        graph = self._graph
        attended, *presents = graph.op_with_outputs(
            3,
            "GroupQueryAttention",
            graph.op("Gather", packed, "spread"),
            *[""] * 2,
            *layer.pasts(graph),
            "last_indices",
            "total_length",
            *layer.rotary_tables or [""] * 2,
            "position_ids",
            *[""] * 6,
            "new_lengths",
            domain=MICROSOFT,
            num_heads=layer.num_heads,
            kv_num_heads=layer.num_kv_heads,
            scale=layer.scale,
            do_rotary=int(bool(layer.rotary_tables)),
            local_window_size=layer.window or -1,
            softcap=layer.softcap,
        )
        for index, present in zip(layer.cache_ids, presents, strict=True):
            graph.output(present, f"present.{index}", layer.cache_shape)
        return graph.op("Gather", graph.op("Flatten", attended, axis=2), "collect")


class StandardAttention:
    def __init__(self, graph: StandardWriter) -> None:
        self._graph = graph
        graph.input("starts", np.int64, ["slots"])
        graph.input("position_ids", np.int64, ["slots", "width"])
        graph.input("key_positions", np.int64, ["length"])
        self._masks: dict[int, str] = {}
        self._rotaries: dict[str, Rotary] = {}

    def emit(self, packed: str, layer: AttentionLayer) -> str:
        graph, counts = self._graph, (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
        parts = graph.op_with_outputs(3, "Split", packed, graph.ints(*(n * layer.head_size for n in counts)), axis=1)
        if layer.rotary_tables:
            parts[:2] = map(self._rotary(layer).rotate, parts[:2])
        queries, *new = (self._by_head(part, count, layer) for part, count in zip(parts, counts, strict=True))
        keys, values = (self._append(index, part, layer) for index, part in zip(layer.cache_ids, new, strict=True))
        if layer.softcap:
            attended = self._capped(queries, keys, values, layer)
        else:
            attended = graph.op("Attention", queries, keys, values, self._mask(layer.window), scale=layer.scale)
        by_token = graph.op("Transpose", attended, perm=[0, 2, 1, 3])
        return graph.op("Reshape", by_token, graph.ints(-1, layer.num_heads * layer.head_size))

    def _by_head(self, x: str, heads: int, layer: AttentionLayer) -> str:
        graph = self._graph
        shape = graph.op("Concat", graph.op("Shape", "position_ids"), graph.ints(heads, layer.head_size), axis=0)
        return graph.op("Transpose", graph.op("Reshape", x, shape), perm=[0, 2, 1, 3])

    def _append(self, index: int, new: str, layer: AttentionLayer) -> str:
        """Returns as much of the cache as is seen."""
        graph = self._graph
        past = graph.input(f"past.{index}", graph.narrow, layer.cache_shape)
        present = graph.op("TensorScatter", past, new, "starts")
        present = graph.output(present, f"present.{index}", layer.cache_shape, graph.narrow)
        return graph.op("Slice", present, graph.ints(0), graph.op("Shape", "key_positions"), graph.ints(2))

    def _capped(self, queries: str, keys: str, values: str, layer: AttentionLayer) -> str:
        """TensorRT's attention has no cap. The heads that share their keys get an axis of their own."""
        graph = self._graph
        rest = graph.op("Shape", queries, start=2)
        groups = graph.ints(0, layer.num_kv_heads, layer.num_heads // layer.num_kv_heads)
        grouped = graph.op("Reshape", queries, graph.op("Concat", groups, rest, axis=0))
        keys, values, mask = (graph.op("Unsqueeze", x, graph.ints(2)) for x in (keys, values, self._mask(layer.window)))
        scores = graph.widened(graph.op("MatMul", grouped, graph.op("Transpose", keys, perm=[0, 1, 2, 4, 3])))
        squashed = graph.op("Tanh", graph.op("Mul", scores, graph.scalar(layer.scale / layer.softcap)))
        capped = graph.op("Where", mask, graph.op("Mul", squashed, graph.scalar(layer.softcap)), graph.scalar(-1e9))
        return graph.op("Reshape", graph.op("MatMul", graph.op("Softmax", capped), values), graph.op("Shape", queries))

    def _mask(self, window: int) -> str:
        """[slots, 1, width, length]"""
        graph = self._graph
        if window not in self._masks:
            ages = graph.op("Sub", graph.op("Unsqueeze", "position_ids", graph.ints(1, 3)), "key_positions")
            seen = graph.op("GreaterOrEqual", ages, graph.ints(0))
            self._masks[window] = graph.op("And", seen, graph.op("Less", ages, graph.ints(window))) if window else seen
        return self._masks[window]

    def _rotary(self, layer: AttentionLayer) -> Rotary:
        graph, name = self._graph, layer.rotary_tables[0]
        if name not in self._rotaries:
            positions = graph.op("Reshape", "position_ids", graph.ints(-1))
            cos, sin = (graph.op("Gather", table, positions) for table in layer.rotary_tables)
            self._rotaries[name] = Rotary(graph, cos, sin, layer.head_size)
        return self._rotaries[name]
