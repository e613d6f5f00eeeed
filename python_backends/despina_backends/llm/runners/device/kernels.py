"""Attention over pages, in the kernel language Triton that comes with torch for CUDA. It is not the Triton server.

One program takes a tile of queries and the heads that share one head of keys, so a page is read once for all of them.
It keeps a running softmax, as FlashAttention does. A decode step has too few tiles to fill a GPU, so there each tile's
keys are split among programs, and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.runners.device.packing import FEW_TOKENS, Column, tile_tokens

_LEAST_SIDE = 16
"""Of a matmul's operands."""
_TILE_BYTES = 16 << 10
"""Of queries, and of keys or values, so that they fit the 64 KiB of shared memory that the smallest GPU has."""
_MOST_ROWS = 64
_PROGRAMS = 1024
"""Keys are split until there are about this many programs."""

_MOST_SPLITS = tl.constexpr(32)
_BLOCK = tl.constexpr(BLOCK_TOKENS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_COLUMNS = tl.constexpr(len(Column))
_POSITION, _TABLE = tl.constexpr(Column.POSITION.value), tl.constexpr(Column.TABLE.value)
_TILE_START, _TILE_SIZE = tl.constexpr(Column.TILE_START.value), tl.constexpr(Column.TILE_SIZE.value)


@triton.jit
def _write_part(new: tl.tensor, pages: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    channels = tl.arange(0, WIDTH)
    tl.store(pages + row * SIZE + channels, tl.load(new + channels, channels < SIZE), channels < SIZE)


@triton.jit
def _write(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    step: tl.tensor,
    table: tl.tensor,
    key_head_stride: int,
    key_token_stride: int,
    value_head_stride: int,
    value_token_stride: int,
    frame_stride: int,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(step + token * _COLUMNS + _POSITION)
    frame = tl.load(table + tl.load(step + token * _COLUMNS + _TABLE) + position // _BLOCK)
    page, row = frame.to(tl.int64) * frame_stride, head * _BLOCK + position % _BLOCK
    key = new_keys + head * key_head_stride + token * key_token_stride
    _write_part(key, keys + page, row, KEY_SIZE, KEY_WIDTH)
    value = new_values + head * value_head_stride + token * value_token_stride
    _write_part(value, values + page, row, VALUE_SIZE, VALUE_WIDTH)


@triton.jit(do_not_specialize=["window", "last_column"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    step: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    results: tl.tensor,
    log_totals: tl.tensor,
    head_stride: int,
    token_stride: int,
    frame_stride: int,
    scale: float,
    window: int,
    last_column: int,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """Scores are kept in base 2. `results` is [tokens, heads, splits, VALUE_SIZE]."""
    tile, split, num_splits = step + tl.program_id(0) * _COLUMNS, tl.program_id(2), tl.num_programs(2)
    first, count = tl.load(tile + _TILE_START).to(tl.int32), tl.load(tile + _TILE_SIZE).to(tl.int32)
    if count == 0:
        return
    num_parts = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    kv_head, rows = tl.program_id(1) // num_parts, tl.arange(0, ROWS)
    member = tl.program_id(1) % num_parts * TILE_HEADS + rows % TILE_HEADS
    is_row = (rows // TILE_HEADS < count) & (member < GROUP)
    # A spare row repeats a real one, and is not stored.
    token, head = first + tl.minimum(rows // TILE_HEADS, count - 1), kv_head * GROUP + tl.minimum(member, GROUP - 1)
    key_channels, value_channels = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    is_key, is_value = key_channels < KEY_SIZE, value_channels < VALUE_SIZE
    query = tl.load(queries + (head * head_stride + token * token_stride)[:, None] + key_channels, is_key, 0.0)

    position = tl.load(step + token * _COLUMNS + _POSITION).to(tl.int32)
    first_seen = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    last_seen = tl.load(step + token * _COLUMNS + last_column).to(tl.int32)
    begin, end = tl.min(first_seen, 0), tl.max(last_seen, 0) + 1
    share = tl.cdiv(end - begin, SPAN * num_splits) * SPAN
    begin += split * share
    end = tl.minimum(end, begin + share)
    frames = table + tl.load(step + first * _COLUMNS + _TABLE)

    # Finite, so that a row which has seen no key yet gets weights of 0, and no NaN.
    best, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # A head's sink is one more score, whose value is zero.
        best = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, best)
        total = tl.where(split == 0, total + 1, total)
    mixed = tl.zeros([ROWS, VALUE_WIDTH], tl.float32)
    for start in range(begin, end, SPAN):
        at = start + tl.arange(0, SPAN)
        page = tl.load(frames + at // _BLOCK, at < end, 0).to(tl.int64)[:, None] * frame_stride
        row, is_written = (kv_head * _BLOCK + at % _BLOCK)[:, None], (at < end)[:, None]
        key = tl.load(keys + page + row * KEY_SIZE + key_channels, is_written & is_key, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        is_seen = (at[None, :] >= first_seen[:, None]) & (at[None, :] <= last_seen[:, None])
        scores = tl.where(is_seen, scores * _LOG2_E, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        value = tl.load(values + page + row * VALUE_SIZE + value_channels, is_written & is_value, 0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        best, total = new_best, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # The best key alone weighs 1, so this changes only a row that saw none.
    place = (token * HEADS + head) * num_splits + split
    tl.store(results + place[:, None] * VALUE_SIZE + value_channels, mixed / total[:, None], is_row[:, None] & is_value)
    if log_totals is not None:
        tl.store(log_totals + place, best + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    results: tl.tensor,
    num_splits: int,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, splits, channels = tl.program_id(0), tl.arange(0, _MOST_SPLITS), tl.arange(0, WIDTH)
    place, is_split, is_channel = row * num_splits + splits, splits < num_splits, channels < SIZE
    logs = tl.load(log_totals + place, is_split, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    found = tl.load(parts + place[:, None] * SIZE + channels[None, :], is_split[:, None] & is_channel[None, :], 0.0)
    tl.store(results + row * SIZE + channels, tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0), is_channel)


def paged_attention(
    queries: Tensor,
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    step: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
    window: int,
    sees_images: bool,
) -> Tensor:
    """`attention.py` describes the arguments."""
    queries, new_keys, new_values = (x if x.stride(2) == 1 else x.contiguous() for x in (queries, new_keys, new_values))
    (heads, num_tokens, key_size), (kv_heads, _, value_size) = queries.shape, new_values.shape
    key_width, value_width = (max(_LEAST_SIDE, triton.next_power_of_2(size)) for size in (key_size, value_size))
    sizes, frame_stride = (key_size, key_width, value_size, value_width), keys.stride(0)
    strides = *new_keys.stride()[:2], *new_values.stride()[:2], frame_stride
    _write[num_tokens, kv_heads](new_keys, new_values, keys, values, step, table, *strides, *sizes, num_warps=1)

    group, tile = heads // kv_heads, tile_tokens(num_tokens)
    span = min(_MOST_ROWS, max(_LEAST_SIDE, _TILE_BYTES // (max(key_width, value_width) * keys.element_size())))
    rows = min(span, max(_LEAST_SIDE, tile * triton.next_power_of_2(group)))
    num_parts = kv_heads * triton.cdiv(group, rows // tile)
    parts = results = queries.new_empty(num_tokens, heads, value_size)
    num_splits, log_totals = 1, None
    if num_tokens <= FEW_TOKENS:
        num_splits = min(_MOST_SPLITS.value, max(2, _PROGRAMS // (num_tokens * num_parts)))
        log_totals = queries.new_empty(num_tokens, heads, num_splits, dtype=torch.float32)
        parts = log_totals.new_empty(*log_totals.shape, value_size)
    tensors = queries, keys, values, step, table, sinks, parts, log_totals
    last_column = Column.IMAGE_END if sees_images else Column.POSITION
    settings = *queries.stride()[:2], frame_stride, scale, window, last_column.value, cap
    tiling = heads, group, rows, rows // tile, span
    _attend[num_tokens, num_parts, num_splits](*tensors, *settings, *tiling, *sizes, num_warps=4, num_stages=2)
    if log_totals is not None:
        _merge[(num_tokens * heads,)](parts, log_totals, results, num_splits, value_size, value_width)
    return results
