"""A prompt with images or video inside the engine: what the caches and the decoder take in place of their tokens."""

import hashlib

import numpy as np

from despina_backends.llm.runners.base import Floats, MultimodalChunk, text_positions
from despina_backends.llm.runners.chunk import Chunk
from despina_backends.llm.task import Tile


class MultimodalPrompt:
    def __init__(self, token_ids: list[int], tiles: list[Tile]) -> None:
        self._token_ids = token_ids
        self._tiles = [(tile, _rows_of(tile)) for tile in tiles]
        self._positions = _positions(len(token_ids), tiles)
        self._position_lag = len(token_ids) - int(self._positions.max()) - 1
        """How far the position of a token after the prompt is behind its index."""
        self.cache_ids = list(token_ids)
        """The token ids, with a negative hash in each tile's place, so that only equal images share a prefix."""
        self.spans = [range(tile.start, tile.stop) for tile in tiles]
        for tile, rows in self._tiles:
            digest = hashlib.sha256(repr((tile.rows, tile.columns, tile.moment)).encode())
            digest.update(rows.data)
            self.cache_ids[tile.start : tile.stop] = [~int.from_bytes(digest.digest())] * len(rows)

    def fill(self, chunk: Chunk) -> MultimodalChunk:
        """What the runner needs for a chunk of `cache_ids`, and of the tokens after them."""
        start, stop = chunk.start, chunk.stop
        token_ids = self._token_ids[start:stop]
        later = text_positions(start + len(token_ids) - self._position_lag, stop - self._position_lag)
        return MultimodalChunk(
            chunk.slot,
            start,
            token_ids + chunk.token_ids[len(token_ids) :],
            chunk.num_logits,
            chunk.adapter,
            pages=chunk.pages,
            num_draft_tokens=chunk.num_draft_tokens,
            embeddings=tuple(
                (max(0, tile.start - start), rows[max(0, start - tile.start) : stop - tile.start])
                for tile, rows in self._tiles
                if tile.start < stop and start < tile.stop
            ),
            positions=np.concatenate([self._positions[start:stop], later]),
        )


def _rows_of(tile: Tile) -> Floats:
    assert tile.embeddings is not None
    return np.frombuffer(tile.embeddings.data, np.float32).reshape(tile.stop - tile.start, -1)


def _positions(length: int, tiles: list[Tile]) -> Floats:
    """M-RoPE's. Text goes on from the highest position so far. Tiles with no text between are frames of one video."""
    parts: list[Floats] = []
    done = following = origin = 0
    for tile in tiles:
        if tile.start > done:
            origin = following + tile.start - done
            parts.append(text_positions(following, origin))
        grid = np.indices((1, tile.rows, tile.columns), np.float32).reshape(3, -1).T
        parts.append(grid + np.array([origin + tile.moment, origin, origin], np.float32))
        done, following = tile.stop, max(following, int(parts[-1].max()) + 1)
    return np.concatenate([*parts, text_positions(following, following + length - done)])
