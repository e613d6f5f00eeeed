"""A prompt with images, video or sound in the engine: what the caches and the decoder take in place of their tokens."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import structs

from despina_backends.llm.runners.base import Floats, MultimodalChunk, text_positions
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.task import Tile


class MultimodalPrompt:
    def __init__(self, token_ids: list[int], tiles: list[Tile], width: int) -> None:
        """Sound has no DeepStack features, so its embeddings are filled up to `width` with zeros."""
        self._width = width
        self._token_ids = token_ids
        self._tiles = [(tile, _rows_of(tile)) for tile in tiles]
        self._positions = mrope_positions(len(token_ids), tiles)
        self._position_lag = np.float32(len(token_ids) - 1) - self._positions[-1].max()
        """How far the position of a token after the prompt is behind its index."""
        self.cache_ids = list(token_ids)
        """The token ids, with a negative hash in each tile's place, so that only equal images share a prefix."""
        self.spans = [range(tile.start, tile.stop) for tile in tiles]
        for tile, rows in self._tiles:
            digest = hashlib.sha256(repr(structs.replace(tile, embeddings=None)).encode())
            digest.update(rows.data)
            self.cache_ids[tile.start : tile.stop] = [~int.from_bytes(digest.digest())] * len(rows)

    def fill(self, chunk: Chunk) -> MultimodalChunk:
        """What the runner needs for a chunk of `cache_ids`, and of the tokens after them."""
        start, stop = chunk.start, chunk.stop
        token_ids = self._token_ids[start:stop]
        later = text_positions(start + len(token_ids), stop) - self._position_lag
        return MultimodalChunk(
            chunk.slot,
            start,
            token_ids + chunk.token_ids[len(token_ids) :],
            chunk.num_logits,
            chunk.adapter,
            pages=chunk.pages,
            num_draft_tokens=chunk.num_draft_tokens,
            embeddings=tuple(
                (max(0, tile.start - start), self._widened(rows[max(0, start - tile.start) : stop - tile.start]))
                for tile, rows in self._tiles
                if tile.start < stop and start < tile.stop
            ),
            positions=np.concatenate([self._positions[start:stop], later]),
        )

    def _widened(self, rows: Floats) -> Floats:
        return np.pad(rows, [(0, 0), (0, self._width - rows.shape[1])]) if rows.shape[1] < self._width else rows


def _rows_of(tile: Tile) -> Floats:
    assert tile.embeddings is not None
    return np.frombuffer(tile.embeddings.data, np.float32).reshape(tile.stop - tile.start, -1)


def mrope_positions(length: int, tiles: Sequence[Tile]) -> Floats:
    """[length, 3]: each token's time, row and column. They need not be whole numbers.

    Tiles with no text between are parts of one video. Text goes on from the highest position of the tile before it.
    """
    parts: list[Floats] = []
    done, following, origin = 0, 0.0, 0.0
    for before, tile in pairwise([None, *tiles, None]):
        if count := (tile.start if tile else length) - done:
            steps = np.ones(count, np.float32)
            steps[0] = 0
            if before and before.has_paired_markers:
                steps[1:2] = 0
            if tile and tile.has_paired_markers:
                steps[-1] = 0
            parts.append(np.repeat(following + steps.cumsum()[:, None], 3, axis=1))
            origin = float(parts[-1][-1, 0]) + 1
        if tile:
            parts.append(origin + _positions_within(tile))
            done, following = tile.stop, float(parts[-1].max()) + 1
    return np.concatenate(parts)


def _positions_within(tile: Tile) -> Floats:
    if tile.is_sound:
        return text_positions(0, tile.num_tokens) + np.float32(tile.moment)
    grid = np.indices((1, tile.rows, tile.columns), np.float32).reshape(3, -1).T
    return np.asarray(grid + np.array([tile.moment, tile.top, tile.left]), np.float32)
