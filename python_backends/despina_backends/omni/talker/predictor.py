"""Qwen3-Omni's code predictor: a small decoder that completes a frame from its first code, a codebook in each pass."""

from collections.abc import Sequence

import numpy as np

from despina_backends.llm.block_pool import blocks_for
from despina_backends.llm.runners.base import Floats, MultimodalChunk, Runner
from despina_backends.llm.sampler import Sampler
from despina_backends.omni.talker.families import EmbeddingTable


class CodePredictor:
    """Its sequences last for one frame, so they take fixed pages, and need no scheduler."""

    def __init__(self, runner: Runner, tables: list[EmbeddingTable]) -> None:
        """`tables` has one for each codebook."""
        self.runner, self._tables = runner, tables
        count = blocks_for(len(tables))
        self._pages = [[list(range(slot * count, (slot + 1) * count))] for slot in range(runner.num_slots)]

    def complete(self, frames: Sequence[list[int]], states: Sequence[Floats], samplers: Sequence[Sampler]) -> None:
        """Append to each frame, given the talker's hidden state from which its first code came."""
        for book, table in enumerate(self._tables[:-1]):
            chunks = []
            for slot, (frame, state) in enumerate(zip(frames, states, strict=True)):
                rows = table[frame[-1:]] if book else np.stack([state, table[frame[0]]])
                start, pages = book + 2 - len(rows), self._pages[slot]
                chunks.append(MultimodalChunk(slot, start, [0] * len(rows), 1, pages=pages, embeddings=((0, rows),)))
            for frame, sampler, logits in zip(frames, samplers, self.runner.run(chunks), strict=True):
                frame.append(sampler.sample(logits[0]))
