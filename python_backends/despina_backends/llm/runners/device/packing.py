"""A step's chunks as one row of tokens with no padding between them, and what attention needs to know of each."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from despina_backends.llm.runners.base import Floats, MultimodalChunk, positions_of
from despina_backends.llm.runners.chunk import Chunk

FEW_TOKENS = 64
"""A step of up to this many is taken to be decoding: its tiles are short, and each one's keys are split."""


class Column(IntEnum):
    """Of the one array that describes a step, so that one copy brings it to the device. It has a row for each token."""

    TOKEN_ID = 0
    POSITION = 1
    IMAGE_END = 2
    """The position of its image's last token, or else its own."""
    TABLE = 3
    """The entry at which its sequence's table begins."""
    WANTED = 4
    """Not about this row's token: the index of a token whose logits are needed."""
    TILE_START = 5
    TILE_SIZE = 6
    """Nor are these. A tile is a run of one sequence's tokens that read their keys together. Spare ones are empty."""


def tile_tokens(num_tokens: int) -> int:
    return 4 if num_tokens <= FEW_TOKENS else 16


class PackedBatch:
    def __init__(self, chunks: Sequence[Chunk], tables: NDArray[np.int64], num_tokens: int) -> None:
        """Up to `num_tokens` it is padded, with tokens that stand at position 0 of the scratch frame."""
        self.chunks = chunks
        self.logit_slots = [chunk.slot for chunk in chunks for _ in range(chunk.num_logits)]
        self.embeddings: list[tuple[int, Floats]] = []
        """Embeddings that replace those of tokens, each run with the index of its first token."""
        self.hidden_targets: list[tuple[int, Floats]] = []
        token_ids: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            if isinstance(chunk, MultimodalChunk):
                count = len(chunk.token_ids)
                self.embeddings += [(len(token_ids) + at, rows[: count - at]) for at, rows in chunk.embeddings]
            if chunk.hidden_states is not None:
                self.hidden_targets.append((len(token_ids), chunk.hidden_states))
            token_ids += chunk.token_ids
            wanted += range(len(token_ids) - chunk.num_logits, len(token_ids))
        counts = np.array([len(chunk.token_ids) for chunk in chunks])
        firsts = counts.cumsum() - counts
        self.rows = np.zeros((num_tokens, len(Column)), np.int64)
        real = self.rows[: len(token_ids)]
        real[:, Column.TOKEN_ID], real[:, Column.TABLE] = token_ids, tables.repeat(counts)
        positions = np.arange(len(real)) + ([chunk.start for chunk in chunks] - firsts).repeat(counts)
        real[:, Column.POSITION] = real[:, Column.IMAGE_END] = positions
        for first, rows in self.embeddings:
            real[first : first + len(rows), Column.IMAGE_END] = positions[first + len(rows) - 1]
        real[: len(wanted), Column.WANTED] = wanted
        edges, size = [*firsts.tolist(), len(real), num_tokens], tile_tokens(num_tokens)
        tiles = [(at, min(size, stop - at)) for start, stop in pairwise(edges) for at in range(start, stop, size)]
        self.rows[: len(tiles), [Column.TILE_START, Column.TILE_SIZE]] = tiles

    def axes(self) -> Floats:
        """[tokens, 3], for M-RoPE."""
        axes = np.concatenate([positions_of(chunk) for chunk in self.chunks])
        return np.pad(axes, [(0, len(self.rows) - len(axes)), (0, 0)])
