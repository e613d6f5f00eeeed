"""What stands beside a decoder's graph in its folder: its shape, and its embedding table."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from despina_backends.llm.models.shapes import KVShapes
from despina_backends.runtime.spec import read_shape

ADAPTED_GRAPH_FILE = "adapted.onnx"
"""The CPU graph with inputs for a LoRA adapter, over the same weights."""
DRAFT_GRAPH_FILE = "draft.onnx"
"""The checkpoint's own multi-token head, if it has one, over the same weights."""
EMBEDDINGS_FILE = "embeddings.npy"
LAYER_EMBEDDINGS_FILE = "layer_embeddings.npy"


class Projection(msgspec.Struct, frozen=True, array_like=True):
    name: str
    inputs: int
    outputs: int


class DecoderShape(msgspec.Struct, frozen=True, omit_defaults=True):
    num_layers: int
    num_kv_heads: int
    head_size: int
    """These two are the first attention's. Only the paged cache lets layers differ."""
    vocab_size: int
    context_length: int
    embedding_scale: float
    matmuls: list[list[Projection]]
    """The projections that each adaptable matmul joins."""
    token_numbers: dict[int, int]
    """What the paged cache keeps of a token, for the layers of each window. 0 is none."""
    state_bytes: int = 0
    """Of all recurrent layers."""
    has_mrope: bool = False
    short_length: int = 0
    """With LongRoPE, the longest sequence that takes the short frequencies."""
    image_token_id: int = 0
    """The token whose per-layer embeddings an image's tokens take."""
    extra_width: int = 0
    """Of what the graph takes beside a token's embedding, such as an image's DeepStack features."""
    hidden_width: int = 0
    """Of the graph's output `hidden`, if it has one."""

    @property
    def kv_shapes(self) -> KVShapes:
        return [(self.num_kv_heads, self.head_size)] * 2 * self.num_layers


class DecoderTables:
    """Tokens are embedded outside the graph, so that an image's embeddings can take their place."""

    def __init__(self, folder: Path) -> None:
        self.shape = read_shape(folder, DecoderShape)
        # In the checkpoint's own type. Only rows that are used become resident.
        self._table = np.asarray(np.load(folder / EMBEDDINGS_FILE, mmap_mode="r"))
        self.embedding_width: int = self._table.shape[1] + self.shape.extra_width
        path = folder / LAYER_EMBEDDINGS_FILE
        self.layer_table = np.asarray(np.load(path, mmap_mode="r")) if path.exists() else None

    def embed(self, token_ids: list[int]) -> NDArray[np.float32]:
        rows = widened(self._table[token_ids]) * np.float32(self.shape.embedding_scale)
        missing = self.embedding_width - rows.shape[1]
        return np.pad(rows, [(0, 0), (0, missing)]) if missing else rows


def widened(array: NDArray[Any]) -> NDArray[np.float32]:
    """NumPy has no bfloat16, so uint16 stands for it."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)
