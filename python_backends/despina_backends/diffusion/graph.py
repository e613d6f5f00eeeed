"""Which parts of a pipeline have graphs, and the `GraphSpec` of each. A part is a component, or a module in one."""

from functools import partial

from despina_backends.diffusion.checkpoint import DiffusersCheckpoint, StageName, stage_of
from despina_backends.runtime.placement import Placement
from despina_backends.runtime.spec import CpuSettings, ExportSettings, GraphBuilder, GraphSpec

UNET_PIPELINES = tuple(
    f"{stem}{task}Pipeline"
    for stem in ("StableDiffusion", "StableDiffusionXL", "LatentConsistencyModel")
    for task in ("", "Img2Img", "Inpaint")
)
_PARTS = {
    "text_encoder": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "text_encoder_2": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "unet": ("UNet2DConditionModel",),
    "vae.encoder": ("AutoencoderKL",),
    "vae.decoder": ("AutoencoderKL",),
}


def graph_parts(checkpoint: DiffusersCheckpoint) -> list[str]:
    if checkpoint.class_name not in UNET_PIPELINES:
        return []
    classes = {name: kind for name, (_, kind) in checkpoint.components.items()}
    return [part for part, kinds in _PARTS.items() if classes.get(part.partition(".")[0]) in kinds]


def part_spec(checkpoint: DiffusersCheckpoint, part: str) -> GraphSpec:
    network = part.partition(".")[0]
    configs = {name: checkpoint.read(f"{name}/config.json") for name in ("unet", "vae", network)}
    # SDXL's VAE says that it overflows, which a small sample might not show. Other pipelines pay that no heed.
    overflows = network == "vae" and "XL" in checkpoint.class_name and configs["vae"].get("force_upcast", True)
    return GraphSpec(
        name=part,
        format=3,
        source=checkpoint.folder,
        config=configs,
        weights=checkpoint.weight_files(network),
        builder=partial(_builder, checkpoint, part),
        cpu=CpuSettings(
            kernel_precisions=("fp32",),
            libraries=("onnx", "diffusers", "transformers"),
            spins=part == "unet",  # Of its thousand operators, most are short.
            builds_in_child=False,  # A pipeline has up to five parts, and its stages import torch anyway.
        ),
        export=ExportSettings(precisions=("fp32",) if overflows else ("fp16",)),
    )


def _builder(checkpoint: DiffusersCheckpoint, part: str) -> GraphBuilder:
    from despina_backends.diffusion.build import PartBuilder

    return PartBuilder(checkpoint, part)


def parts_to_try(checkpoint: DiffusersCheckpoint, placement: Placement, stage: StageName, has_lora: bool) -> list[str]:
    """The parts that a stage tries to run as graphs. The rest run in torch."""
    parts = [part for part in graph_parts(checkpoint) if stage_of(part) == stage]
    if not placement.is_accelerated:
        return [] if placement.runner == "torch" else parts
    why_no_graph = "" if parts else f"a {checkpoint.class_name} has no graph for this stage"
    # With an export beside the network that an adapter needs, the GPU would hold the weights twice.
    return parts if placement.tries_export_before_torch(why_no_graph, has_lora and stage != "decode") else []
