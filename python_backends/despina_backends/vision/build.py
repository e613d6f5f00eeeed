"""Write a vision encoder, with its projection into the decoder, as an ONNX graph of one crop. This imports torch.

    patches      [tokens, 3 * frames * side * side]   those that are merged into one of the decoder's tokens adjacent
    positions    [tokens, 2]                          with rotary positions: row and column

Layers that attend within windows see one padded row for each:

    spread       [windows, places]                    the patch at each place
    is_patch     [windows, places]                    0 for padding
    collect      [tokens]                             each patch's place in those rows, flattened

A table of position embeddings that serves crops of any size is read through:

    taps         [tokens, taps]                       the rows that each patch mixes
    tap_weights  [tokens, 1, taps]

or, if a patch may mix any number of them:

    row_weights  [tokens, rows]

It gives `embeddings`, as the decoder takes them.
"""

from abc import ABC, abstractmethod
from functools import reduce
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from transformers import AutoConfig

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.models.families import ACTIVATIONS
from despina_backends.runtime.emit.attention import AxialRotary
from despina_backends.runtime.emit.matmul import MatMul, matmul_for
from despina_backends.runtime.emit.standard import finish_export, write_standard_graph
from despina_backends.runtime.emit.torch_io import Weights
from despina_backends.runtime.emit.writer import MICROSOFT, Floats, GraphWriter, Progress, layer_progress, write_graph
from despina_backends.runtime.spec import GRAPH_FILE, Profile, write_shape
from despina_backends.vision.architecture import (
    Activation,
    Architecture,
    Join,
    Linear,
    Norm,
    Pool,
    Standardize,
    Step,
    Transformer,
    plain_name,
)
from despina_backends.vision.families import FAMILIES
from despina_backends.vision.patches import NUM_TAPS, encoder_inputs

_OPTIMAL_TOKENS, _MAX_TOKENS = 256, 4096
"""How many of the decoder's tokens one crop becomes, in a TensorRT engine."""
_SAMPLE_SIDE = 6

TransformerT = TypeVar("TransformerT", bound=Transformer)


class EncoderEmitter(ABC, Generic[TransformerT]):
    def __init__(self, graph: GraphWriter, weights: Weights, arch: TransformerT, matmul: MatMul) -> None:
        self._graph = graph
        self._weights = weights
        self._arch = arch
        self._matmul = matmul
        self._rotary = None if arch.frequencies is None else AxialRotary(graph, arch.frequencies)
        if arch.windowed_layers:
            graph.input("spread", np.int64, ["windows", "places"])
            graph.input("is_patch", np.int32, ["windows", "places"])
            graph.input("collect", np.int64, ["tokens"])

    def emit(self, progress: Progress) -> None:
        graph, arch = self._graph, self._arch
        x, deep = graph.widened(self._embed()), []  # Some residuals grow beyond half precision.
        for layer in progress(range(arch.num_layers)):
            prefix = arch.layer.format(layer)
            for index, block in enumerate((self._attention, self._mlp)):
                y = block(self._norm(x, f"{prefix}.{arch.norms[index]}"), layer)
                if arch.output_norms:
                    y = self._norm(y, f"{prefix}.{arch.output_norms[index]}")
                x = graph.op("Add", x, y)
            if layer in arch.deepstack_projectors:
                deep.append(reduce(self._step, arch.deepstack_projectors[layer], x))
        joined = graph.op("Concat", reduce(self._step, arch.projector, x), *deep, axis=1)
        graph.output(joined, "embeddings", ["merged", "width"])

    @abstractmethod
    def _embed(self) -> str:
        """From the graph's inputs to the first layer's, [tokens, width]."""

    @abstractmethod
    def _merge(self, x: str, step: Join | Pool) -> str: ...

    def _attention(self, x: str, layer: int) -> str:
        graph, arch, prefix = self._graph, self._arch, self._arch.layer.format(layer)
        names = [f"{prefix}.{name}" for name in arch.queries_keys_values]
        if self._is_clipped(names[0]):  # Each has bounds of its own.
            parts = [self._linear(x, name) for name in names]
        else:
            parts = graph.op_with_outputs(3, "Split", self._linear(x, *names), axis=1, num_outputs=3)
        for index, norm in enumerate(arch.head_norms):
            heads = graph.op("Reshape", parts[index], graph.ints(0, arch.num_heads, -1))
            head_size = len(self._tensor(f"{prefix}.{arch.head_norms[0]}.weight"))
            parts[index] = graph.op("Flatten", self._norm(heads, norm and f"{prefix}.{norm}", width=head_size), axis=1)
        if self._rotary:
            parts[:2] = map(self._rotary.rotate, parts[:2])
        settings: dict[str, Any] = {"domain": MICROSOFT, "num_heads": arch.num_heads}
        if layer in arch.windowed_layers:
            rows = [graph.op("Gather", part, "spread") for part in parts]
            attended = graph.op("MultiHeadAttention", *rows, "", "is_patch", mask_filter_value=-1e30, **settings)
            x = graph.op("Gather", graph.op("Flatten", attended, axis=2), "collect")
        else:
            rows = [graph.op("Unsqueeze", part, graph.ints(0)) for part in parts]
            x = graph.op("Flatten", graph.op("MultiHeadAttention", *rows, **settings), axis=2)
        return self._linear(x, f"{prefix}.{arch.attention_output}")

    def _mlp(self, x: str, layer: int) -> str:
        first, *gated, last = (f"{self._arch.layer.format(layer)}.{name}" for name in self._arch.mlp)
        hidden = self._activate(self._linear(x, first), self._arch.activation)
        return self._linear(self._graph.op("Mul", hidden, self._linear(x, *gated)) if gated else hidden, last)

    def _step(self, x: str, step: Step) -> str:
        graph = self._graph
        match step:
            case Norm(name, epsilon):
                return self._norm(x, name, epsilon, self._arch.width)
            case Linear(name):
                return self._linear(x, name)
            case Activation(kind):
                return self._activate(x, kind)
            case Join() | Pool():
                return self._merge(x, step)
            case Standardize(bias, factors):
                return graph.op("Mul", graph.op("Sub", x, self._constant(bias)), self._constant(factors))

    def _activate(self, x: str, kind: str) -> str:
        if kind not in ACTIVATIONS:
            raise ValueError(f"its encoder's activation, {kind}, is not supported")
        activation, attributes = ACTIVATIONS[kind]
        return self._graph.op(activation, x, **attributes)

    def _linear(self, x: str, *names: str, matmul: MatMul | None = None) -> str:
        """One matmul for all the named projections, their outputs side by side."""
        graph = self._graph
        weight = np.concatenate([self._tensor(f"{name}.weight") for name in names])
        y = (matmul or self._matmul)(graph, self._clip(x, names[0], "input"), weight.reshape(len(weight), -1))
        if f"{names[0]}.bias" in self._weights:
            y = graph.op("Add", y, graph.constant(np.concatenate([self._bias(name) for name in names])))
        return self._clip(y, names[0], "output")

    def _bias(self, linear: str) -> Floats:
        return self._tensor(f"{linear}.bias")

    def _is_clipped(self, linear: str) -> bool:
        return f"{linear}.input_min" in self._weights

    def _clip(self, x: str, linear: str, end: str) -> str:
        if not self._is_clipped(linear):
            return x
        bounds = [self._graph.scalar(self._tensor(f"{linear}.{end}_{bound}").item()) for bound in ("min", "max")]
        return self._graph.op("Clip", x, *bounds)

    def _norm(self, x: str, name: str, epsilon: float | None = None, width: int = 0) -> str:
        """One with no name has no weights, and so needs its `width`."""
        operands = [self._constant(f"{name}.weight") if name else self._graph.constant(np.ones(width, np.float32))]
        if has_bias := f"{name}.bias" in self._weights:
            operands.append(self._constant(f"{name}.bias"))
        kind = "LayerNormalization" if has_bias else "SimplifiedLayerNormalization"
        return self._graph.op(kind, x, *operands, axis=-1, epsilon=epsilon or self._arch.epsilon)

    def _constant(self, name: str) -> str:
        return self._graph.constant(self._tensor(name))

    def _tensor(self, name: str) -> Floats:
        stored = self._weights.weight(name)
        return next((rewrite(stored) for end, rewrite in self._arch.rewrites.items() if name.endswith(end)), stored)


class VisionEncoderEmitter(EncoderEmitter[Architecture]):
    def _embed(self) -> str:
        graph, arch, shape = self._graph, self._arch, self._arch.shape
        patches = graph.input("patches", np.float32, ["tokens", 3 * shape.num_frames * shape.patch_side**2])
        # Rounding the pixels would lose faint detail, and save under one percent.
        x = self._linear(patches, arch.patches, matmul=matmul_for("fp32"))
        if arch.position_table:
            x = graph.op("Add", x, self._positions(self._constant(arch.position_table)))
        return self._norm(x, arch.input_norm) if arch.input_norm else x

    def _positions(self, table: str) -> str:
        graph, shape = self._graph, self._arch.shape
        if not shape.table_form:
            return table
        if not (count := NUM_TAPS.get(shape.table_form)):
            return graph.op("MatMul", graph.input("row_weights", np.float32, ["tokens", shape.table_side**2]), table)
        around = graph.op("Gather", table, graph.input("taps", np.int64, ["tokens", count]))
        mixed = graph.op("MatMul", graph.input("tap_weights", np.float32, ["tokens", 1, count]), around)
        return graph.op("Flatten", mixed, axis=1)

    def _merge(self, x: str, step: Join | Pool) -> str:
        graph, square, width = self._graph, self._arch.shape.merge_side**2, self._arch.width
        if isinstance(step, Join):
            return graph.op("Reshape", x, graph.ints(-1, square * width))
        squares = graph.op("Reshape", x, graph.ints(-1, square, width))
        return graph.op("Mul", graph.op("ReduceMean", squares, graph.ints(1), keepdims=0), graph.scalar(step.scale))


class VisionEncoderBuilder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._weights = Weights(checkpoint, plain_name)
        self._architecture = FAMILIES[config.model_type].encoder(getattr(config, "thinker_config", config))

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        with write_graph(folder / GRAPH_FILE) as graph:
            self._emit(graph, matmul_for(precision, with_kernels), precision, folder)

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            self._emit(graph, matmul_for("fp32"), precision, folder)
        shape, table = self._architecture.shape, self._architecture.position_table
        square, side = shape.merge_side**2, _SAMPLE_SIDE * shape.merge_side
        profile: Profile = {"tokens": (square, _OPTIMAL_TOKENS * square, _MAX_TOKENS * square)}
        if table and not shape.table_form:  # Its crops have one size.
            count = len(self._weights.weight(table))
            profile, side = {"tokens": (count, count, count)}, int(count**0.5)
        if places := shape.window_side**2:  # Twice as many windows as would be full, for those at the edges.
            _, optimal, largest = profile["tokens"]
            profile["places"] = (places, places, places)
            profile["windows"] = (1, max(1, optimal // places), 2 * largest // places)
        frames = np.random.default_rng(0).uniform(-1, 1, (1, side * shape.patch_side, side * shape.patch_side, 3))
        finish_export(folder, [(profile, encoder_inputs(frames, shape))])

    def _emit(self, graph: GraphWriter, matmul: MatMul, precision: str, folder: Path) -> None:
        emitter = VisionEncoderEmitter(graph, self._weights, self._architecture, matmul)
        emitter.emit(layer_progress(f"{precision} vision encoder"))
        write_shape(folder, self._architecture.shape)
