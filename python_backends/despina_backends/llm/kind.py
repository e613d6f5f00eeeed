"""The `chat` kind of model: a causal language model or an encoder-decoder, in the prompt and generate stages."""

import asyncio
import sys
from typing import TYPE_CHECKING

from despina_backends.core.checkpoint import Checkpoint, find_checkpoint, find_config
from despina_backends.core.kind import GIB, ModelKind, Prepared, StageSpec, pulling
from despina_backends.core.options import stage_options
from despina_backends.core.progress import building_for
from despina_backends.llm.options import EngineOptions, PromptOptions
from despina_wire.errors import SetupError

if TYPE_CHECKING:
    from despina_backends.runtime.spec import GraphSpec


_CAUSAL = ("ForCausalLM", "LMHeadModel")
_IMAGE_TEXT = ("ForConditionalGeneration", "ForImageTextToText", "ForVision2Seq")


def _is_language_model(checkpoint: Checkpoint) -> bool:
    """A vision-language model is one too: if the vision kind has passed it over, it serves text."""
    config = checkpoint.text_config()
    architectures = checkpoint.read("config.json").get("architectures") or []
    has_decoder = "vision_config" in config and not config.get("is_encoder_decoder")
    endings = (*_CAUSAL, *_IMAGE_TEXT) if has_decoder else _CAUSAL
    is_causal = any(name.endswith(endings) for name in architectures)
    return bool(config) and (is_causal or checkpoint.is_encoder_decoder() or not architectures)


def _graph_specs(source: str, context_length: int | None) -> list["GraphSpec"]:
    from despina_backends.llm.models.graph import decoder_spec
    from despina_backends.llm.preflight import require_known_family

    require_known_family(source, find_config(source, ["config.json"]))
    return [decoder_spec(find_checkpoint(source), context_length)]


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.llm.lora import read_adapters
    from despina_backends.llm.memory import DEVICE_WORK_BYTES, device_pool, slots_shortfall
    from despina_backends.llm.models.graph import (
        decoder_spec,
        device_context,
        find_draft,
        takes_device_path,
        tries_export,
    )
    from despina_backends.llm.preflight import admit
    from despina_backends.llm.tokenizer import find_tokenizer
    from despina_backends.runtime.graph import TORCH_BYTES, prepare_export, stage_memory
    from despina_backends.runtime.placement import Placement, place

    options = stage_options(source, parameters, "generate", EngineOptions)
    if options.engine_url:
        return _prepare_remote(options)
    if pulling.get():  # No stage will, so a wrong path would show only at the start.
        read_adapters(options.lora)
    placement, has_lora = place(options), bool(options.lora)
    checkpoint, size = admit(source, placement, has_lora=has_lora)
    prepared = Prepared(str(checkpoint.folder))
    has_draft = options.draft_model and not takes_device_path(placement)  # On a device, `find_draft` refuses it.
    draft_size = admit(options.draft_model, Placement())[1] if has_draft else 0
    draft = find_draft(checkpoint, options.draft_model, placement)
    if checkpoint.is_encoder_decoder():
        prepared.weight_bytes = size + TORCH_BYTES
        return prepared
    find_tokenizer(checkpoint)
    if takes_device_path(placement):
        context_length = device_context(checkpoint, options.context_length)
        room = placement.gpu.memory_bytes - size if placement.gpu else None
        has_slots = not slots_shortfall(checkpoint.text_config(), options, context_length, room)
        if has_slots and tries_export(checkpoint, placement, has_lora=has_lora):
            prepare_export(decoder_spec(checkpoint, options.context_length), placement)
        prepared.include(stage_memory(size, placement))
        prepared.gpu_bytes[placement.device] += DEVICE_WORK_BYTES
        prepared.kv_pool = device_pool(checkpoint.text_config(), options, context_length, placement.device)
        return prepared
    prepared.weight_bytes = _prepare_on_host(checkpoint, size, options.cpu_precision)
    if draft:
        with building_for(options.draft_model):
            prepared.weight_bytes += _prepare_on_host(draft, draft_size, None)
    return prepared


def _prepare_remote(options: EngineOptions) -> Prepared:
    from despina_backends.llm.models.config import TextModel
    from despina_backends.llm.upstream import wait_for_upstream

    for flag, value in (
        ("--default-mm-loras", options.default_mm_loras),
        ("--lora", options.lora),
        ("--draft-model", options.draft_model),
    ):
        if value:
            raise SetupError(f"{flag} has no effect with --engine-url; give it to the server there.")
    checkpoint = find_checkpoint(options.checkpoint, with_weights=False)
    if checkpoint.is_encoder_decoder():
        raise SetupError(f"--engine-url needs a causal language model, and '{options.checkpoint}' is not one.")
    model, chosen = TextModel.read(checkpoint), options.context_length
    if pulling.get():
        return Prepared(str(checkpoint.folder))
    found = asyncio.run(wait_for_upstream(options.engine_url, options.engine_model, model, chosen))
    return Prepared(str(checkpoint.folder), context_length=chosen or found.context_length)


def _prepare_on_host(checkpoint: Checkpoint, size: int, precision: str | None) -> int:
    """Returns the bytes of its weights. `size` is their estimate."""
    from despina_backends.llm.models.graph import find_graph
    from despina_backends.runtime.graph import TORCH_BYTES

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
