"""Rotary embeddings, and the three forms that a decoder's attention takes in a graph.

All three update the KV cache in place. Our own operator takes the packed tokens as they are, and the layers that have
window W share their pages:

    places        [tokens, 3]          each token's row in the tables, its position, and its image's last or its own
    tables.W      [sequences, blocks]  the page of each block
    pages.W       [pages, bytes]
    is_long       [tokens]             with LongRoPE, whether the token's sequence takes the long frequencies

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
    key_lengths    [slots]         attention reads a slot where it lies, and stops here
    key_positions  [length]        only with a cap or sinks, where a slice is read: 0, 1, 2, as far as any token sees
"""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
from onnx import TensorProto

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
        angles = _axial_angles(graph, frequencies)
        super().__init__(graph, graph.op("Cos", angles), graph.op("Sin", angles), 2 * frequencies.shape[1], scale)


def _axial_angles(graph: GraphWriter, frequencies: Floats) -> str:
    positions = graph.input("positions", np.float32, ["tokens", len(frequencies)])
    # Not a matmul, whose operands a GPU rounds to eleven bits.
    own = graph.op("Gather", positions, graph.ints(*np.abs(frequencies).argmax(0)), axis=1)
    return graph.op("Mul", own, graph.constant(frequencies.sum(0)))


@dataclass(frozen=True, eq=False)
class Rope:
    """Layers that share one share its tables."""

    frequencies: Floats
    """[axes, pairs]. Only the first `2 * pairs` channels of a head are rotated."""
    scale: float
    context_length: int
    long_frequencies: Floats | None = None

    @property
    def has_axes(self) -> bool:
        return len(self.frequencies) > 1

    def tables(self, graph: GraphWriter) -> list[str]:
        """Cosines and sines, [positions, pairs]."""
        angles = np.arange(self.context_length, dtype=np.float32)[:, None] * self.frequencies
        return [graph.constant(each(angles) * np.float32(self.scale)) for each in (np.cos, np.sin)]


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    """Of the layer that writes its keys and values."""
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    """0 means no window, and no cap."""
    rope: Rope | None = None
    sinks: Floats | None = None
    """A score for each head that takes part in the softmax, and has no value."""
    sees_image: bool = False
    """Whether an image's tokens see each other both ways."""
    first_seen: int = 0
    is_shared: bool = False
    """It is given only queries."""

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the queries, the keys and the values."""
        return tuple(heads * self.head_size for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads))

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

    def positions(self) -> str:
        """int64 [tokens]"""


class PagedAttention:
    def __init__(self, graph: GraphWriter, block_tokens: int, number_bytes: int) -> None:
        self._graph, self._block_tokens, self._number_bytes = graph, block_tokens, number_bytes
        self._places = graph.input("places", np.int32, ["tokens", 3])
        self._angles = cache(self._emit_angles)
        self.offsets: dict[int, int] = {}
        """Where each layer's keys and values are in a page."""
        self.token_numbers: dict[int, int] = {}
        """By window, what the layers so far keep of a token."""

    def narrow(self, rows: str) -> None:
        """Later layers, which must write no keys, get only these tokens."""
        self._places = self._graph.op("Gather", "places", rows)
        self._angles.cache_clear()

    def positions(self) -> str:
        column = self._graph.op("Gather", self._places, self._graph.constant(np.array(1)), axis=1)
        return self._graph.op("Cast", column, to=TensorProto.INT64)

    def emit(self, packed: str, layer: AttentionLayer) -> str:
        graph, window = self._graph, layer.window
        if layer.index not in self.offsets:
            numbers = self.token_numbers.get(window, 0)
            self.offsets[layer.index] = numbers * self._block_tokens * self._number_bytes
            self.token_numbers[window] = numbers + sum(layer.widths[1:])
        place = layer.num_kv_heads, layer.head_size, self._number_bytes, self.offsets[layer.index]
        sinks = () if layer.sinks is None else layer.sinks
        return graph.op(
            "Attention",
            packed,
            self._places,
            graph.input(f"tables.{window}", np.int32, ["sequences", f"blocks_{window}"]),
            graph.input(f"pages.{window}", np.uint8, [f"pages_{window}", f"bytes_{window}"]),
            graph.constant(np.array([*place, window, layer.first_seen, layer.sees_image, layer.is_shared], np.int32)),
            *self._angles(layer.rope),
            graph.constant(np.array([layer.scale, layer.softcap, *sinks], np.float32)),
            domain=DOMAIN,
        )

    def _emit_angles(self, rope: Rope | None) -> list[str]:
        """Each token's cosines and sines. A table of them would take hundreds of megabytes in a long context."""
        graph = self._graph
        if not rope:
            return [graph.constant(np.zeros((1, 0), np.float32))] * 2
        if rope.has_axes:
            angles = _axial_angles(graph, rope.frequencies)
        else:
            if rope.long_frequencies is None:
                frequencies = graph.constant(rope.frequencies)
            else:
                both = graph.constant(np.concatenate([rope.frequencies, rope.long_frequencies]))
                frequencies = graph.op("Gather", both, graph.input("is_long", np.int64, ["tokens"]))
            positions = graph.op("Gather", self._places, graph.ints(1), axis=1)
            angles = graph.op("Mul", graph.op("Cast", positions, to=TensorProto.FLOAT), frequencies)
        return [graph.scaled(graph.op(each, angles), rope.scale) for each in ("Cos", "Sin")]


class PaddedAttention:
    def __init__(self, graph: GraphWriter) -> None:
        self._graph = graph
        graph.input("spread", np.int64, ["slots", "width"])
        graph.input("collect", np.int64, ["tokens"])
        graph.input("position_ids", np.int64, ["slots", "width"])
        graph.input("new_lengths", np.int32, ["slots"])
        graph.input("last_indices", np.int32, ["slots"])
        graph.input("total_length", np.int32, [])
        self._tables = cache(lambda rope: rope.tables(graph))
        self._axial = cache(lambda rope: AxialRotary(graph, rope.frequencies, rope.scale))

    def positions(self) -> str:
        return self._graph.op("Gather", self._graph.op("Reshape", "position_ids", self._graph.ints(-1)), "collect")

    def emit(self, packed: str, layer: AttentionLayer) -> str:
        graph, rope = self._graph, layer.rope
        if rope and rope.has_axes:
            *rotated, values = graph.split(packed, *layer.widths)
            packed, rope = graph.joined([*map(self._axial(rope).rotate, rotated), values]), None
        attended, *presents = graph.op_with_outputs(
            3,
            "GroupQueryAttention",
            graph.op("Gather", packed, "spread"),
            *[""] * 2,
            *layer.pasts(graph),
            "last_indices",
            "total_length",
            *self._tables(rope) if rope else [""] * 2,
            "position_ids",
            "",
            "" if layer.sinks is None else graph.constant(layer.sinks),
            *[""] * 4,
            "new_lengths",
            domain=MICROSOFT,
            num_heads=layer.num_heads,
            kv_num_heads=layer.num_kv_heads,
            scale=layer.scale,
            do_rotary=int(bool(rope)),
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
        self._mask = cache(self._emit_mask)
        self._slot_positions = ""
        self._rotary = cache(self._emit_rotary)

    def positions(self) -> str:
        return self._graph.op("Reshape", "position_ids", self._graph.ints(-1))

    def emit(self, packed: str, layer: AttentionLayer) -> str:
        graph, counts = self._graph, (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
        parts = graph.split(packed, *layer.widths)
        if layer.rope:
            parts[:2] = map(self._rotary(layer.rope).rotate, parts[:2])
        # Given a scale, TensorRT's parser would multiply all of the cached keys by its root.
        parts[0] = graph.scaled(parts[0], layer.scale)
        queries, *new = (self._by_head(part, count, layer) for part, count in zip(parts, counts, strict=True))
        keys, values = (self._append(index, part, layer) for index, part in zip(layer.cache_ids, new, strict=True))
        if layer.softcap or layer.sinks is not None:
            attended = self._spelled_out(queries, keys, values, layer)
        else:
            mask, lengths = (
                self._mask(layer.window, self._all_positions(keys)),
                graph.input("key_lengths", np.int64, ["slots"]),
            )
            attended = graph.op("Attention", queries, keys, values, mask, "", "", lengths, scale=1.0)
        by_token = graph.op("Transpose", attended, perm=[0, 2, 1, 3])
        return graph.op("Reshape", by_token, graph.ints(-1, layer.num_heads * layer.head_size))

    def _by_head(self, x: str, heads: int, layer: AttentionLayer) -> str:
        graph = self._graph
        shape = graph.op("Concat", graph.op("Shape", "position_ids"), graph.ints(heads, layer.head_size), axis=0)
        return graph.op("Transpose", graph.op("Reshape", x, shape), perm=[0, 2, 1, 3])

    def _append(self, index: int, new: str, layer: AttentionLayer) -> str:
        graph = self._graph
        past = graph.input(f"past.{index}", graph.narrow, layer.cache_shape)
        present = graph.op("TensorScatter", past, new, "starts")
        return graph.output(present, f"present.{index}", layer.cache_shape, graph.narrow)

    def _all_positions(self, keys: str) -> str:
        graph = self._graph
        if not self._slot_positions:
            zero, one, two = (graph.constant(np.array(number)) for number in range(3))
            self._slot_positions = graph.op("Range", zero, graph.op("Gather", graph.op("Shape", keys), two), one)
        return self._slot_positions

    def _spelled_out(self, queries: str, keys: str, values: str, layer: AttentionLayer) -> str:
        """TensorRT's attention has no cap and no sinks. The heads that share their keys get an axis of their own."""
        graph = self._graph
        seen = graph.input("key_positions", np.int64, ["length"])
        bounds = graph.ints(0), graph.op("Shape", seen), graph.ints(2)
        keys, values = (graph.op("Slice", x, *bounds) for x in (keys, values))
        rest = graph.op("Shape", queries, start=2)
        groups = graph.ints(0, layer.num_kv_heads, layer.num_heads // layer.num_kv_heads)
        grouped = graph.op("Reshape", queries, graph.op("Concat", groups, rest, axis=0))
        keys, values, mask = (
            graph.op("Unsqueeze", x, graph.ints(2)) for x in (keys, values, self._mask(layer.window, seen))
        )
        scores = graph.widened(graph.op("MatMul", grouped, graph.op("Transpose", keys, perm=[0, 1, 2, 4, 3])))
        if layer.softcap:
            scores = graph.scaled(graph.op("Tanh", graph.scaled(scores, 1 / layer.softcap)), layer.softcap)
        scores = graph.op("Where", mask, scores, graph.scalar(-1e9))
        mixed = graph.op("MatMul", graph.op("Softmax", scores), values)
        if layer.sinks is not None:  # The keys' share of the softmax.
            sinks = graph.constant(layer.sinks.reshape(layer.num_kv_heads, -1, 1, 1))
            lead = graph.op("Sub", graph.op("ReduceLogSumExp", scores, graph.ints(-1)), sinks)
            mixed = graph.op("Mul", mixed, graph.op("Sigmoid", lead))
        return graph.op("Reshape", mixed, graph.op("Shape", queries))

    def _emit_mask(self, window: int, key_positions: str) -> str:
        """[slots, 1, width, keys]. It hides all that `key_lengths` does, so a runtime is free to ignore those."""
        graph = self._graph
        positions = graph.op("Unsqueeze", "position_ids", graph.ints(1, 3))
        seen = graph.op("GreaterOrEqual", positions, key_positions)
        if not window:
            return seen
        return graph.op("And", seen, graph.op("Less", graph.op("Sub", positions, graph.ints(window)), key_positions))

    def _emit_rotary(self, rope: Rope) -> Rotary:
        graph = self._graph
        if rope.has_axes:
            return AxialRotary(graph, rope.frequencies, rope.scale)
        cos, sin = (graph.op("Gather", table, self.positions()) for table in rope.tables(graph))
        return Rotary(graph, cos, sin, 2 * rope.frequencies.shape[1])
