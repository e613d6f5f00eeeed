"""The interface of a runner, the logits that it returns, and chunks that carry image embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from despina_backends.llm.block_pool import PageStore, blocks_for
from despina_backends.llm.runners.chunk import Chunk

Floats = NDArray[np.float32]
Logits = Floats


class DeviceLogits:
    """A row of logits on a device. It is copied to the host only if more than its sampled token is needed."""

    def __init__(self, fetch: Callable[[], Logits]) -> None:
        self._fetch = fetch
        self._logits: Logits | None = None
        self.sampled: tuple[float, int] | None = None
        """The random number that the device sampled with, and the token that it gave."""

    def fetch(self) -> Logits:
        if self._logits is None:
            self._logits = self._fetch()
        if not np.isfinite(self._logits.max()):
            raise FloatingPointError("the model's logits are not finite; try --precision bf16 or fp32")
        return self._logits


LogitsRow = Logits | DeviceLogits
LogitsRows = Logits | list[DeviceLogits]


def on_host(row: LogitsRow) -> Logits:
    return row.fetch() if isinstance(row, DeviceLogits) else row


class Runner(Protocol):
    precision: str
    vocab_size: int
    embedding_width: int
    """Of the embeddings that a chunk may bring in place of tokens. 0 if it takes none."""
    hidden_width: int
    """Of the hidden states that a chunk may ask for. 0 if it gives none."""
    samples_on_device: bool
    """Whether it uses a chunk's `sampling`."""
    num_slots: int
    """How many sequences may run at once."""
    context_length: int
    stores: list[PageStore]
    """The memory of its KV cache."""

    @property
    def name(self) -> str: ...

    def run(self, chunks: Sequence[Chunk]) -> Sequence[LogitsRows]:
        """Append each chunk to its sequence, and return its [num_logits, vocab_size], which the caller then owns."""


@runtime_checkable
class Interruptible(Protocol):
    """A runner that can break off a pass."""

    def run_until_interrupted(self, chunks: Sequence[Chunk], spares_core: bool) -> Sequence[LogitsRows] | None:
        """As `run`, or None if it was interrupted. The chunks' own positions in the KV cache are then undefined."""

    def interrupt(self) -> None:
        """From any thread. It ends the `run_until_interrupted` that is under way, or else the next."""


def run_alone(runner: Runner, start: int, token_ids: list[int], num_logits: int) -> LogitsRows:
    """Run a chunk with no engine. Its sequence takes the first slot, and the first pages."""
    blocks = range(blocks_for(start + len(token_ids)))
    pages = [[0 if store.is_recurrent else block for block in blocks] for store in runner.stores]
    return runner.run([Chunk(0, start, token_ids, num_logits, pages=pages)])[0]


@dataclass(frozen=True, slots=True)
class MultimodalChunk(Chunk):
    """A chunk of a sequence that has images, whether or not these tokens are part of one."""

    embeddings: tuple[tuple[int, Floats], ...] = ()
    """Embeddings that replace those of its tokens, each run with the index of its first token.

    Where an image's tokens see each other both ways, a run goes on to its image's end.
    """
    positions: Floats | None = None
    """[tokens, 3]: M-RoPE's time, row and column."""


def positions_of(chunk: Chunk) -> Floats:
    if isinstance(chunk, MultimodalChunk) and chunk.positions is not None:
        return chunk.positions
    return text_positions(chunk.start, chunk.stop)


def text_positions(start: int, stop: int) -> Floats:
    """A text token has the same position on every axis."""
    return np.arange(start, stop, dtype=np.float32)[:, None].repeat(3, 1)
