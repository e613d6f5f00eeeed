"""The talk stage's options and graphs, and what preparing them takes. The supervisor imports this."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from despina_backends.core.checkpoint import SPEAKERS_FILE, Checkpoint, find_checkpoint, scaled_length
from despina_backends.core.kind import Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, Positive, stage_options
from despina_backends.core.safetensors_header import read_entries
from despina_backends.llm.options import ContextLength
from despina_backends.omni.talker import PREDICTOR_CONTEXT
from despina_backends.runtime.placement import place
from despina_backends.runtime.spec import CpuSettings, GraphBuilder, GraphSpec

_FORMAT = 1
"""Raise it with any change to what `build.py` writes."""


class TalkOptions(DeviceOptions, kw_only=True):
    context_length: ContextLength | None = None
    """The thinker's. On a device it sizes the talker's too."""
    max_sequences: Positive | None = None
    max_queued: Annotated[int, Meta(ge=0)] = 256
    global_priority: bool = False
    prefix_cache_mb: Annotated[int, Meta(ge=0)] | None = None
    device_cache_mb: Positive = 2048
    """The most that its KV cache takes of a GPU."""


TALK = StageSpec("talk", "despina_backends.stages.talk:TalkStage", TalkOptions)


def talker_context(checkpoint: Checkpoint, chosen: int | None) -> int:
    """On a device."""
    from despina_backends.llm.models.graph import device_context

    own = checkpoint.read("config.json")["talker_config"]
    return min(device_context(checkpoint, chosen), scaled_length(own.get("text_config") or own))


def talker_specs(checkpoint: Checkpoint, context_length: int | None = None) -> list[GraphSpec]:
    """The talker's, and its code predictor's if it has one."""
    specs = [_spec(checkpoint, "talker", talker_context(checkpoint, context_length))]
    if checkpoint.read("config.json")["talker_config"].get("code_predictor_config"):
        specs.append(_spec(checkpoint, "code_predictor", PREDICTOR_CONTEXT))
    return specs


def prepare_talker(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.runtime.cpu import find_cpu_graph
    from despina_backends.runtime.graph import device_memory, prepare_export

    checkpoint, options = find_checkpoint(source), stage_options(source, parameters, TALK.name, TalkOptions)
    placement, specs = place(options), talker_specs(checkpoint, options.context_length)
    if not all(prepare_export(spec, placement) for spec in specs):
        return Prepared(
            weight_bytes=sum(find_cpu_graph(spec, placement.cpu_precision).resident_bytes for spec in specs)
        )
    entries = read_entries(checkpoint.weight_files())
    prepared = device_memory(
        sum(math.prod(each.shape) for name, each in entries.items() if name.startswith("talker.")), placement
    )
    prepared.include(Prepared(gpu_bytes=dict.fromkeys(prepared.gpu_bytes, options.device_cache_mb << 20)))
    return prepared


def _spec(checkpoint: Checkpoint, name: str, context_length: int | None) -> GraphSpec:
    from despina_backends.llm.models.graph import decoder_spec

    spec, speakers = decoder_spec(checkpoint, context_length), checkpoint.folder / SPEAKERS_FILE
    return replace(
        spec,
        name=name,
        config=[_FORMAT, spec.config],
        weights=[*spec.weights, *filter(Path.is_file, [speakers])],
        builder=partial(_builder, checkpoint, name),
        # No text can calibrate them, and four bits need that.
        cpu=CpuSettings(precisions=("int8", "fp32"), kernel_precisions=("int8", "fp32")),
    )


def _builder(checkpoint: Checkpoint, name: str) -> GraphBuilder:
    from despina_backends.omni.talker.build import TalkerBuilder, predictor_builder

    return TalkerBuilder(checkpoint) if name == "talker" else predictor_builder(checkpoint)
