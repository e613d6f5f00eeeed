"""A checkpoint's pipelines as one stage holds them: only the stage's own networks have weights."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from PIL import Image

from despina_backends.diffusion.checkpoint import (
    DENOISERS,
    SAFETY_CHECKER,
    StageName,
    find_diffusers_checkpoint,
    one_line,
    stage_of,
)
from despina_backends.diffusion.families import Family, family_of
from despina_backends.diffusion.forwards import FORWARDS, Run, on_cpu, on_device
from despina_backends.diffusion.graph import UNET_PIPELINES, graph_parts, part_spec, parts_to_try
from despina_backends.diffusion.kind import DiffusionOptions
from despina_backends.diffusion.lora import Adapters
from despina_backends.diffusion.memory import MemoryGuard
from despina_backends.diffusion.networks import drop_weights, load_network, meta_network, pipeline_class
from despina_backends.diffusion.tasks import Mode, Plan, unpack_image
from despina_backends.llm.runners.dtypes import PRECISIONS
from despina_backends.runtime.cpu import find_cpu_graph
from despina_backends.runtime.graph import open_export
from despina_backends.runtime.placement import Placement, place
from despina_wire.base import RunsOn
from despina_wire.errors import SetupError


class DiffusionModel:
    def __init__(self, options: DiffusionOptions, stage: StageName) -> None:
        self.options, self._stage = options, stage
        self.checkpoint = checkpoint = find_diffusers_checkpoint(options.checkpoint, not options.no_safety_checker)
        self.has_safety_checker = SAFETY_CHECKER in checkpoint.components
        self.adapters = Adapters(options.lora)

        placement = place(options, quantizes=False)
        torch.set_num_threads(placement.threads)
        # Stable Diffusion was made for fp16. The later families overflow it.
        is_fp16 = placement.gpu and not placement.precision and checkpoint.class_name in UNET_PIPELINES
        precision = "fp16" if is_fp16 else placement.torch_precision
        self.device, self.dtype = placement.device, PRECISIONS[precision]
        self.guard = MemoryGuard(options.work_memory_mb, limits_host=self.device == "cpu")
        self.runs_on: list[RunsOn] = []
        self._graphs: dict[str, Run] = {}
        self._open_graphs(placement, precision)

        kind = family_of(checkpoint)
        self.family = kind(None if kind.is_generic and stage != "denoise" else self._load(kind))
        self.classes: dict[Mode, Any] = {
            mode: getattr(diffusers, name) for mode, name in self.family.pipelines.items()
        } or {"create": pipeline_class(checkpoint)}
        self._pipelines = {mode: self._pipeline_of(kind) for mode, kind in self.classes.items() if self.family.pipeline}

    def prepare_call(self, plan: Plan, seed: int, images: list[Image.Image]) -> tuple[Any, dict[str, Any]]:
        """One image's pipeline and arguments. The pipeline is a copy that shares only the networks."""
        pipeline = copy.copy(self._pipelines[plan.mode])
        if changes := plan.scheduler_changes:
            pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, **changes)
        else:
            pipeline.scheduler = copy.deepcopy(pipeline.scheduler)
        if getattr(pipeline, "vae", None):
            pipeline.vae = self.vae(plan)
        arguments: dict[str, Any] = {**plan.arguments, "generator": torch.Generator().manual_seed(seed)}
        if images:
            arguments["image"] = self.family.image_argument(images)
        if plan.inpaint:
            arguments["mask_image"] = unpack_image(plan.inpaint.mask).resize(plan.canvas, Image.Resampling.NEAREST)
        return pipeline, arguments

    def vae(self, plan: Plan) -> Any:
        """Copy the VAE, since it keeps its tiling and a video's last frames as state."""
        vae = copy.copy(self.family.pipeline.vae)
        vae.use_tiling = plan.is_tiled
        if self.dtype != torch.float32 and not self.family.is_generic:  # Keep it in float32, whatever pipelines ask.
            encode = vae.encode
            vae.encode = lambda pixels, *others, **named: encode(pixels.float(), *others, **named)
            vae.to = lambda *_, **__: vae
        return vae

    def _open_graphs(self, placement: Placement, precision: str) -> None:
        """Open the graphs that stand in for this stage's networks, and report on those that stay in torch."""
        stage = self._stage
        for part in parts_to_try(self.checkpoint, placement, stage, has_lora=bool(self.options.lora)):
            spec, name = part_spec(self.checkpoint, part), f"{stage}.{part}"
            if placement.is_accelerated:
                if export := open_export(spec, placement):
                    self._graphs[part] = on_device(export, torch.float32 if "vae" in part else self.dtype)
                    self.runs_on.append(export.report(name))
            elif (graph := find_cpu_graph(spec)).path.exists():  # The builder keeps none that differs from torch.
                threads, is_fused = placement.threads, bool(graph.kernels)
                self._graphs[part] = on_cpu(graph.path, graph.kernels, threads, spins=spec.cpu.spins, is_fused=is_fused)
                self.runs_on.append(placement.report(name, graph.runner, graph.precision))
        if not self._graphs:
            self.runs_on.append(placement.report(stage, "torch", "fp32" if stage == "decode" else precision))
            return
        for part in graph_parts(self.checkpoint):
            if stage_of(part) == stage and part not in self._graphs:
                own_precision = "fp32" if "vae" in part else precision
                self.runs_on.append(placement.report(f"{stage}.{part}", "torch", own_precision))

    def _load(self, family: type[Family]) -> Any:
        checkpoint, kind = self.checkpoint, pipeline_class(self.checkpoint)
        try:
            own = family.custom_components(checkpoint)
            networks = {name: self._network(name, family.is_generic) for name in checkpoint.networks}
            pipeline = kind.from_pretrained(checkpoint.folder, **dict.fromkeys([*checkpoint.left_out, *own]) | networks)
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise SetupError(f"Cannot load {checkpoint.folder}: {one_line(error)}.") from None
        pipeline = _rebuilt(pipeline, kind, own) if own else pipeline
        if self._stage != "decode":
            self.adapters.load_into(pipeline)
        if type(encoder := getattr(pipeline, "text_encoder", None)).__name__ == "CLIPTextModel":
            vars(encoder)["text_model"] = encoder  # For `clip_skip`, diffusers looks where transformers 4 had it.
        return pipeline

    def _network(self, name: str, is_generic: bool) -> Any:
        # Many a VAE overflows in half precision. A generic pipeline sees to that itself, and keeps its VAE whole.
        is_split_vae = name == "vae" and not is_generic
        dtype = torch.float32 if is_split_vae else self.dtype
        parts = ["vae.encoder", "vae.decoder"] if is_split_vae else [name]
        local = [part for part in parts if is_generic or stage_of(part) == self._stage]
        if name == SAFETY_CHECKER and not local:
            return None
        # A graph has its own copy of the weights, and no place for an adapter's.
        may_adapt = bool(self.adapters.paths) and name != "vae"
        in_torch = [part for part in local if may_adapt or part not in self._graphs]
        if not local or (name in DENOISERS and not in_torch):
            network = drop_weights(meta_network(self.checkpoint, name, dtype), self.device)
        else:
            network = load_network(self.checkpoint, name, dtype)
        for part in parts:
            module = network.get_submodule(part.partition(".")[2])
            if graph := self._graphs.get(part):
                forward = partial(FORWARDS[part], module, graph)
                module.forward = self._unless_adapted(forward, module.forward) if may_adapt else forward
            if part not in in_torch:
                drop_weights(module, self.device)
        try:
            return network.to(self.device)
        except torch.OutOfMemoryError:
            problem = f"does not fit in what is free of {self.device}"
            raise SetupError(f"The {name} of {self.checkpoint.folder} {problem}.") from None

    def _unless_adapted(self, graph: Callable[..., Any], in_torch: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*arguments: Any, **named: Any) -> Any:
            return (in_torch if self.adapters.active else graph)(*arguments, **named)

        return forward

    def _pipeline_of(self, kind: Any) -> Any:
        base = self.family.pipeline
        pipeline = base if type(base) is kind else _rebuilt(base, kind, {})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


def _rebuilt(base: Any, kind: Any, changes: dict[str, Any]) -> Any:
    """Build another pipeline of the same components. Some change their scheduler's settings, so it is copied."""
    known = {**base.config, **base.components, "scheduler": copy.deepcopy(base.scheduler), **changes}
    return kind(**{name: known[name] for name in inspect.signature(kind).parameters if name in known})
