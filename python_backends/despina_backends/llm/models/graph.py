"""The decoder's `GraphSpec`, and the choice between its CPU graph, its export and torch."""

from functools import partial
from typing import Any

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.quantized.config import read_quantization
from despina_backends.llm.models.config import choose_context_length
from despina_backends.llm.models.families import has_export, has_graph
from despina_backends.llm.models.shapes import capacity_for
from despina_backends.llm.tokenizer import load_tokenizer
from despina_backends.runtime.cpu import CpuGraph, find_cpu_graph
from despina_backends.runtime.kernels import find_kernels
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import CpuSettings, ExportSettings, GraphBuilder, GraphSpec
from despina_wire.errors import SetupError

DEVICE_CONTEXT = 8192
"""On a device each slot takes all of its context at once, so a model's full one would leave room for very few."""
_CPU_PRECISIONS = ("int8", "int4", "fp32")


def decoder_spec(checkpoint: Checkpoint, context_length: int | None = None) -> GraphSpec:
    """`context_length` sizes the KV cache that a TensorRT engine is compiled for."""
    config = checkpoint.read("config.json")
    if not has_export(config):
        raise SetupError(f"This '{config.get('model_type')}' model has no graph to export.")
    return _spec(checkpoint, context_length)


def _spec(checkpoint: Checkpoint, context_length: int | None = None) -> GraphSpec:
    context = device_context(checkpoint, context_length)
    capacity = capacity_for(context)
    return GraphSpec(
        name="decoder",
        format=12,
        source=checkpoint.folder,
        config=checkpoint.read("config.json"),
        weights=checkpoint.weight_files(),
        builder=partial(_builder, checkpoint),
        cpu=CpuSettings(precisions=_CPU_PRECISIONS, kernel_precisions=_CPU_PRECISIONS),
        export=ExportSettings(
            precisions=("fp16",),  # If that overflows, torch's bf16 is better than a graph of twice the size.
            sizes={"capacity": (capacity, capacity, capacity), "length": (1, min(context, 1024), capacity)},
            ceilings=dict.fromkeys(("width", "tokens", "logit_rows"), capacity),  # No chunk is wider than a slot.
        ),
    )


def device_context(checkpoint: Checkpoint, chosen: int | None) -> int:
    return choose_context_length(chosen, checkpoint.context_length(), DEVICE_CONTEXT)


def _builder(checkpoint: Checkpoint) -> GraphBuilder:
    from despina_backends.llm.models.build import DecoderBuilder

    return DecoderBuilder.of(checkpoint)


def runs_on_graph(config: dict[str, Any]) -> bool:
    """On this machine's CPU."""
    return has_export(config) or (has_graph(config) and find_kernels()[0] is not None)


def find_graph(checkpoint: Checkpoint, precision: str | None) -> CpuGraph | None:
    """`None` means that the emitter does not write this architecture, so torch must run it."""
    return find_cpu_graph(_spec(checkpoint), precision) if runs_on_graph(checkpoint.read("config.json")) else None


def find_draft(target: Checkpoint, source: str, placement: Placement) -> Checkpoint | None:
    """The checkpoint that `--draft-model` names, if it can propose tokens for this one."""
    if not source:
        return None
    if takes_device_path(placement):
        raise SetupError("A draft model runs only on the CPU's own runners; leave out --draft-model.")
    draft = find_checkpoint(source)
    if draft.is_encoder_decoder() or target.is_encoder_decoder():
        raise SetupError("--draft-model needs two causal language models, and one of these is an encoder-decoder.")
    # Special tokens may differ, as between a model and the base that it was tuned from.
    own, wanted = (load_tokenizer(each).get_vocab(with_added_tokens=False) for each in (draft, target))
    if sum(wanted.get(token) == token_id for token, token_id in own.items()) < 0.99 * max(len(own), len(wanted)):
        raise SetupError(f"The draft model '{source}' has another vocabulary; choose a small one of the same family.")
    return draft


def takes_device_path(placement: Placement) -> bool:
    return placement.is_accelerated or placement.runner == "torch"


def tries_export(checkpoint: Checkpoint, placement: Placement, *, has_lora: bool) -> bool:
    """Whether a decoder on a device tries its export before torch."""
    config = checkpoint.read("config.json")
    why_no_graph = "" if has_export(config) else f"a '{config.get('model_type')}' model has no graph"
    if (read_quantization(config) or checkpoint.is_gguf) and not (why_no_graph or placement.demands_tensorrt):
        why_no_graph = "a graph would widen its quantized weights"
    return placement.tries_export_before_torch(why_no_graph, has_lora)
