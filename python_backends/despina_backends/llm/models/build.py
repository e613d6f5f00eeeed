"""Build a decoder's CPU graph or its export, with the tables that stand beside it. This imports torch."""

from pathlib import Path

import msgspec
import numpy as np

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.core.machine import usable_cores
from despina_backends.llm.block_pool import BLOCK_TOKENS
from despina_backends.llm.models.calibration import input_powers
from despina_backends.llm.models.check import CHECK_FILE, check_sequences, checked_positions, thinned_logits
from despina_backends.llm.models.decoder import DecoderEmitter
from despina_backends.llm.models.parts import Parts
from despina_backends.llm.models.shapes import MAX_DECODE_WIDTH, MAX_PREFILL_WIDTH, MAX_ROWS, kv_number_bytes
from despina_backends.llm.models.source import DecoderSource
from despina_backends.llm.models.tables import (
    ADAPTED_GRAPH_FILE,
    DRAFT_GRAPH_FILE,
    EMBEDDINGS_FILE,
    LAYER_EMBEDDINGS_FILE,
    DecoderShape,
    DecoderTables,
)
from despina_backends.runtime.cpu import open_session
from despina_backends.runtime.emit.attention import PaddedAttention, PagedAttention, StandardAttention
from despina_backends.runtime.emit.standard import Sample, finish_export, write_standard_graph
from despina_backends.runtime.emit.writer import layer_progress, write_graph
from despina_backends.runtime.exports import MANIFEST_FILE, Manifest
from despina_backends.runtime.spec import GRAPH_FILE, Profile, write_shape

_DECODE: Profile = {
    "slots": (1, 1, MAX_ROWS),
    "width": (1, 1, MAX_DECODE_WIDTH),
    "tokens": (1, 1, MAX_ROWS * MAX_DECODE_WIDTH),
    "logit_rows": (1, 1, MAX_ROWS * MAX_DECODE_WIDTH),
}
_PREFILL: Profile = {
    "slots": (1, 1, 1),
    "width": (1, MAX_PREFILL_WIDTH // 2, MAX_PREFILL_WIDTH),
    "tokens": (1, MAX_PREFILL_WIDTH // 2, MAX_PREFILL_WIDTH),
    "logit_rows": (1, 1, MAX_PREFILL_WIDTH),
}
_SAMPLE_CAPACITY = 2 * MAX_DECODE_WIDTH
"""No slot is smaller."""


class DecoderBuilder:
    def __init__(self, source: DecoderSource, emitter_type: type[DecoderEmitter] = DecoderEmitter) -> None:
        self._source, self._emitter_type = source, emitter_type

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "DecoderBuilder":
        return cls(DecoderSource(checkpoint))

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        source, number_bytes = self._source, kv_number_bytes(precision)
        is_calibrated = (precision == "int4" or (precision == "int8" and with_kernels)) and not source.is_quantized
        is_calibrated &= source.own_family is None
        powers = input_powers(source, layer_progress("table of activations")) if is_calibrated else {}
        with write_graph(folder / GRAPH_FILE) as graph:
            paged = PagedAttention(graph, BLOCK_TOKENS, number_bytes) if with_kernels else None
            parts = Parts(graph, source, precision, with_kernels, powers)
            emitter = self._emitter_type(parts, paged or PaddedAttention(graph))
            emitter.emit(layer_progress(f"{precision} graph"))
            if paged and source.has_draft_head:
                head = graph.beside()
                own = PagedAttention(head, BLOCK_TOKENS, number_bytes)
                own.offsets = paged.offsets
                DecoderEmitter(Parts(head, source, precision, with_kernels), own).emit_draft_head(emitter)
                head.save(folder / DRAFT_GRAPH_FILE)
        parts.add_adapter_inputs()
        graph.save(folder / ADAPTED_GRAPH_FILE)
        self._write_tables(parts, emitter, folder)

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            parts = Parts(graph, self._source)  # The writer narrows its weights.
            emitter = self._emitter_type(parts, StandardAttention(graph))
            emitter.emit(layer_progress(f"{precision} decoder"))
        self._write_tables(parts, emitter, folder)
        tables = DecoderTables(folder)
        in_place = {f"present.{index}": f"past.{index}" for index in range(2 * tables.shape.num_layers)}
        cases = [(_DECODE, _sample(tables, [0, 3], 2)), (_PREFILL, _sample(tables, [0], MAX_DECODE_WIDTH + 4))]
        finish_export(folder, cases, in_place)
        _write_check(tables, folder)

    def _write_tables(self, parts: Parts, emitter: DecoderEmitter, folder: Path) -> None:
        source, mixers = self._source, emitter.mixers
        for file, name in [(EMBEDDINGS_FILE, "embed_tokens"), (LAYER_EMBEDDINGS_FILE, "embed_tokens_per_layer")]:
            if file == EMBEDDINGS_FILE or source.has(f"model.{name}"):
                source.save_table(f"model.{name}.weight", folder / file, parts.precision == "fp32")
        names = [f"model.layers.{layer}.self_attn" for layer in range(source.config.num_hidden_layers)]
        first = next(mixers.settings(name, layer) for layer, name in enumerate(names) if source.has(name))
        shape = DecoderShape(
            num_layers=len(names),
            num_kv_heads=first.num_kv_heads,
            head_size=first.head_size,
            vocab_size=source.config.vocab_size,
            context_length=source.context_length,
            embedding_scale=source.embedding_scale,
            matmuls=parts.matmuls,
            token_numbers=mixers.attention.token_numbers if isinstance(mixers.attention, PagedAttention) else {},
            state_bytes=mixers.states.page_bytes,
            has_mrope=source.family.has_mrope,
            short_length=rope.original_length if (rope := source.checkpoint.dynamic_rope()) else 0,
            extra_width=emitter.extra_width,
            hidden_width=0 if source.hidden_layer is None else source.config.hidden_size,
            image_token_id=source.setting("pad_token_id", 0),
        )
        write_shape(folder, shape)


def _write_check(tables: DecoderTables, folder: Path) -> None:
    """Each sequence runs alone and whole, which a device's runner never does."""
    session, shape, expected = open_session(folder / GRAPH_FILE, usable_cores(), None, spins=False), tables.shape, []
    inputs = msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=Manifest).inputs
    for index, token_ids in enumerate(check_sequences(shape.vocab_size, shape.context_length)):
        wanted = np.array(checked_positions(index, shape.context_length))
        sample = _inputs(tables, [0], token_ids, len(token_ids)) | {"wanted": wanted}
        (logits,) = session.run(
            ["logits"], {name: np.asarray(sample[name], each.dtype) for name, each in inputs.items()}
        )
        if not np.isfinite(logits).all():
            raise ValueError("its 'logits' is not finite")
        expected.append(thinned_logits(logits))
    np.savez(folder / CHECK_FILE, *expected)


def _sample(tables: DecoderTables, starts: list[int], width: int) -> Sample:
    token_ids = np.random.default_rng(0).integers(min(tables.shape.vocab_size, 5000), size=len(starts) * width)
    return _inputs(tables, starts, token_ids.tolist(), _SAMPLE_CAPACITY) | {"wanted": np.array([1, len(token_ids) - 1])}


def _inputs(tables: DecoderTables, starts: list[int], token_ids: list[int], capacity: int) -> Sample:
    shape, positions = tables.shape, np.add.outer(starts, np.arange(len(token_ids) // len(starts)))
    cache = np.zeros((len(starts), shape.num_kv_heads, capacity, shape.head_size))
    return {f"past.{index}": cache for index in range(2 * shape.num_layers)} | {
        "embeddings": tables.embed(token_ids),
        "positions": positions.reshape(-1, 1).repeat(3, 1),
        "position_ids": positions,
        "starts": np.array(starts),
        "key_positions": np.arange(positions.max() + 1),
        "key_lengths": positions[:, -1] + 1,
    }
