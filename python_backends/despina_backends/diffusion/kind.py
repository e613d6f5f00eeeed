"""The `images` kind of model: a diffusers pipeline, split over the encode, denoise and decode stages."""

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from despina_backends.core.kind import GIB, ModelKind, Prepared, StageSpec
from despina_backends.core.options import DeviceOptions, Positive, stage_options
from despina_backends.diffusion.checkpoint import (
    INDEX,
    STAGES,
    DiffusersCheckpoint,
    find_diffusers_checkpoint,
    find_index,
    stage_of,
)
from despina_wire.errors import SetupError

if TYPE_CHECKING:
    from despina_backends.runtime.spec import GraphSpec


class DiffusionOptions(DeviceOptions, kw_only=True):
    """The `parameters` of config.pbtxt. The stages share them, as each builds the same pipeline around its networks."""

    lora: str = ""
    """Adapters, one NAME=PATH on each line."""
    no_safety_checker: bool = False
    max_pixels: Positive = 2048 * 2048
    batch_pixels: Positive = 1024 * 1024
    work_memory_mb: Positive | None = None
    max_queued: Annotated[int, Meta(ge=0)] = 256
    global_priority: bool = False
    embedding_cache_mb: Annotated[int, Meta(ge=0)] = 64


def _download(source: str, has_safety_checker: bool) -> DiffusersCheckpoint:
    if (index := find_index(source, has_safety_checker)).missing():
        from despina_backends.diffusion.families import family_of

        family_of(index)  # Refuse a pipeline that cannot be served before gigabytes are downloaded.
    return find_diffusers_checkpoint(source, has_safety_checker)


def _graph_specs(source: str, _context_length: int | None) -> list["GraphSpec"]:
    from despina_backends.diffusion.graph import graph_parts, part_spec

    if not graph_parts(index := find_index(source, has_safety_checker=True)):
        raise SetupError(f"A {index.class_name} has no graph to export; only Stable Diffusion's networks have.")
    checkpoint = _download(source, has_safety_checker=True)
    return [part_spec(checkpoint, part) for part in graph_parts(checkpoint)]


def _prepare(source: str, parameters: dict[str, str]) -> Prepared:
    from despina_backends.diffusion.graph import part_spec, parts_to_try
    from despina_backends.diffusion.lora import require_files
    from despina_backends.llm.lora import adapter_paths
    from despina_backends.runtime.cpu import find_cpu_graph
    from despina_backends.runtime.graph import TORCH_BYTES, count_weights, device_memory, prepare_export
    from despina_backends.runtime.placement import place

    stages = {stage: stage_options(source, parameters, stage, DiffusionOptions) for stage in STAGES}
    for name, path in adapter_paths(stages["denoise"].lora).items():
        require_files(name, path)
    checkpoint = _download(source, has_safety_checker=not stages["decode"].no_safety_checker)
    prepared = Prepared(str(checkpoint.folder))
    for stage, options in stages.items():
        placement = place(options, quantizes=False)
        networks = [name for name in checkpoint.networks if stage_of(name) == stage]
        num_weights = count_weights(path for network in networks for path in checkpoint.weight_files(network))
        if placement.is_accelerated:
            prepared.include(device_memory(num_weights, placement))
        else:
            prepared.weight_bytes += 4 * num_weights + TORCH_BYTES
        for part in parts_to_try(checkpoint, placement, stage, has_lora=bool(options.lora)):
            if placement.is_accelerated:
                prepare_export(part_spec(checkpoint, part), placement)
            else:
                find_cpu_graph(part_spec(checkpoint, part))
    return prepared


IMAGES = ModelKind(
    name="images",
    description="diffusers pipelines",
    matches=lambda checkpoint: (checkpoint.folder / INDEX).is_file(),
    marker_files=(INDEX,),
    stages=(
        StageSpec("encode", "despina_backends.stages.encode:EncodeStage", DiffusionOptions, is_probed=False),
        StageSpec("denoise", "despina_backends.stages.denoise:DenoiseStage", DiffusionOptions),
        StageSpec("decode", "despina_backends.stages.decode:DecodeStage", DiffusionOptions, is_probed=False),
    ),
    jobs=("image",),
    optional_jobs=("video",),
    joins_chat="after",
    prepare=_prepare,
    graph_specs=_graph_specs,
    gpu_estimate_bytes=6 * GIB,
    work_bytes=2 * GIB,
)
