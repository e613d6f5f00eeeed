"""The `chat` kind of model: a causal language model or an encoder-decoder, in the prompt and generate stages."""

import sys
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint
from despina_backends.core.kind import GIB, ModelKind, Prepared, StageSpec
from despina_backends.core.machine import usable_memory
from despina_backends.core.options import DeviceOptions, Positive, stage_options
from despina_wire.base import Record
from despina_wire.errors import SetupError

if TYPE_CHECKING:
    from despina_backends.runtime.spec import GraphSpec


ContextLength = Annotated[int, Meta(ge=2)]

STEP_TOKENS = 128
"""The default on a CPU."""
_WEIGHT_BYTES = {"fp32": 4.0, "int8": 1.03, "int4": 0.6}


class PromptOptions(Record, kw_only=True):
    """The `parameters` of the prompt stage."""

    checkpoint: str
    context_length: ContextLength | None = None
    trust_request_chat_template: bool = False


class EngineOptions(DeviceOptions, kw_only=True):
    """The `parameters` of the generate stage."""

    context_length: ContextLength | None = None
    max_sequences: Positive = 32
    max_queued: Annotated[int, Meta(ge=0)] = 256
    global_priority: bool = False
    """Whether `priority` also puts one owner's work before another's."""
    step_tokens: Positive | None = None
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 15
    draft_model: str = ""
    """The checkpoint of a small model that proposes them."""
    kv_cache_mb: Positive | None = None
    prefix_cache_mb: Annotated[int, Meta(ge=0)] | None = None
    lora: str = ""
    """Adapters, one NAME=PATH on each line."""
    gpu_reserve_mb: Annotated[int, Meta(ge=0)] = 0
    """What other stages will need of its GPU. The supervisor sets this, and the next."""
    gpu_sharers: Positive = 1
    """The caches that share the rest, with this one."""


def _is_language_model(checkpoint: Checkpoint) -> bool:
    config = checkpoint.read("config.json")
    architectures = config.get("architectures") or []
    is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
    return bool(config) and (is_causal or checkpoint.is_encoder_decoder() or not architectures)


def _graph_specs(source: str, context_length: int | None) -> list["GraphSpec"]:
    from despina_backends.llm.models.graph import decoder_spec

    return [decoder_spec(find_checkpoint(source), context_length)]


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.llm.models.graph import decoder_spec, find_draft, takes_device_path, tries_export
    from despina_backends.llm.tokenizer import find_tokenizer
    from despina_backends.runtime.graph import count_weights, device_memory, prepare_export
    from despina_backends.runtime.placement import place

    checkpoint, options = find_checkpoint(source), stage_options(source, parameters, "generate", EngineOptions)
    prepared, placement = Prepared(str(checkpoint.folder)), place(options)
    if not checkpoint.is_encoder_decoder():
        find_tokenizer(checkpoint)
    draft = find_draft(checkpoint, options.draft_model, placement)
    if takes_device_path(placement) and not checkpoint.is_encoder_decoder():
        if tries_export(checkpoint, placement, has_lora=bool(options.lora)):
            prepare_export(decoder_spec(checkpoint, options.context_length), placement)
        prepared.include(device_memory(count_weights(checkpoint.weight_files()), placement))
        return prepared
    if checkpoint.is_encoder_decoder():  # Its weights may be a pickle, which cannot be counted unread.
        prepared.weight_bytes = sum(path.stat().st_size for path in checkpoint.weight_files())
        return prepared
    prepared.weight_bytes = _prepare_on_host(source, checkpoint, options.cpu_precision)
    if draft:
        prepared.weight_bytes += _prepare_on_host(options.draft_model, draft, None)
    return prepared


def _prepare_on_host(source: str, checkpoint: Checkpoint, precision: str | None) -> int:
    """Returns the bytes of its weights. A model that could never load is refused before its graph is built."""
    from despina_backends.llm.models.families import has_graph
    from despina_backends.llm.models.graph import find_graph
    from despina_backends.runtime.graph import TORCH_BYTES, count_weights

    is_emitted, num_weights = has_graph(checkpoint.read("config.json")), count_weights(checkpoint.weight_files())
    chosen = (precision or "int8") if is_emitted else "fp32"
    if (size := int(num_weights * _WEIGHT_BYTES[chosen])) > usable_memory():
        sizes = f"'{source}' needs about {size >> 20} MiB in {chosen}, and this machine has {usable_memory() >> 20} MiB"
        remedy = "--precision int4, or " if is_emitted and chosen != "int4" else ""
        raise SetupError(f"{sizes}; try {remedy}a smaller model.")
    if not (graph := find_graph(checkpoint, precision)):
        return size + TORCH_BYTES
    if graph.why_no_kernels:
        print(f"despina: Using ONNX Runtime's slower operators, since {graph.why_no_kernels}.", file=sys.stderr)
    return graph.resident_bytes


PROMPT = StageSpec("prompt", "despina_backends.stages.prompt:PromptStage", PromptOptions, is_probed=False)
GENERATE = StageSpec("generate", "despina_backends.stages.generate:GenerateStage", EngineOptions)

CHAT = ModelKind(
    name="chat",
    description="causal language models, T5, NLLB, M2M-100",
    matches=_is_language_model,
    stages=(PROMPT, GENERATE),
    jobs=("chat", "completion"),
    prepare=_prepare,
    graph_specs=_graph_specs,
    gpu_estimate_bytes=8 * GIB,
)
