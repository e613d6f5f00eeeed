"""Build the CPU graph of one part of a pipeline, or export it, and compare it with torch's results."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from despina_backends.core.machine import usable_cores
from despina_backends.diffusion.checkpoint import DiffusersCheckpoint, one_line
from despina_backends.diffusion.emitter import EMITTERS, Blocks
from despina_backends.diffusion.forwards import FORWARDS, Run, on_cpu
from despina_backends.diffusion.memory import is_out_of_memory
from despina_backends.diffusion.networks import load_network
from despina_backends.runtime.emit.convolution import Convolutions, ExportedConvolutions, KernelConvolutions
from despina_backends.runtime.emit.standard import Sample, finish_export, write_standard_graph
from despina_backends.runtime.emit.writer import write_graph
from despina_backends.runtime.exports import TOLERANCE
from despina_backends.runtime.kernels import find_kernels
from despina_backends.runtime.spec import GRAPH_FILE, Profile
from despina_wire.errors import SetupError

_CPU_TOLERANCE = 1e-3
"""Relative to the largest value. Rounding makes about a hundredth of this."""
_MAX_LATENT_SIDE = 128
"""A TensorRT engine takes latents up to this side, or to one and a half times the model's own if that is more."""
_MAX_ROWS = 8
"""The largest batch that the UNet's TensorRT engine takes."""


class PartBuilder:
    def __init__(self, checkpoint: DiffusersCheckpoint, part: str) -> None:
        self._checkpoint, self._part = checkpoint, part
        self._network, _, inner = part.partition(".")
        self._module = load_network(checkpoint, self._network).get_submodule(inner)

    def build(self, precision: str, with_kernels: bool, folder: Path) -> None:
        """diffusers has scores of options that no emitter knows, so a graph that fails or differs is not kept."""
        path, kernels = folder / GRAPH_FILE, find_kernels()[0] if with_kernels else None
        try:
            with write_graph(path) as graph:
                convolutions = KernelConvolutions(graph) if kernels else Convolutions(graph)
                EMITTERS[self._part](Blocks(graph, convolutions), self._module)
            self._compare(on_cpu(path, kernels, usable_cores(), spins=False, is_fused=with_kernels), _CPU_TOLERANCE)
        except OSError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise SetupError(f"There is too little memory to build the graph of the {self._network}.") from None
            print(f"despina: This {self._network} has no graph, and runs in torch: {one_line(error)}", file=sys.stderr)
            for file in folder.iterdir():
                file.unlink()

    def export(self, precision: str, folder: Path) -> None:
        with write_standard_graph(folder, precision) as graph:
            EMITTERS[self._part](Blocks(graph, ExportedConvolutions(graph)), self._module)
        session, sample = on_cpu(folder / GRAPH_FILE, None, usable_cores(), spins=False, is_fused=True), Sample()

        def run(inputs: dict[str, Tensor]) -> list[Tensor]:
            sample.update({name: tensor.numpy() for name, tensor in inputs.items()})
            return session(inputs)

        self._compare(run, TOLERANCE)
        finish_export(folder, [(self._profile(), sample)])

    @torch.no_grad()
    def _compare(self, run: Run, tolerance: float) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            arguments = _random_arguments(self._part, self._module)
        found, expected = FORWARDS[self._part](self._module, run, **arguments), self._module(**arguments)
        if not isinstance(expected, Tensor):
            found, expected = found[0], expected[0]
        if not (found - expected).abs().max() <= tolerance * expected.abs().max():
            raise ValueError("the graph's results differ")

    def _profile(self) -> Profile:
        size = self._checkpoint.read("unet/config.json").get("sample_size") or 64
        side = max(size) if isinstance(size, list) else size
        usual, longest = max(side, 8), max(_MAX_LATENT_SIDE, side * 3 // 2)
        match self._part:
            case "unet":
                sides = (8, usual, longest)
                return {"rows": (1, 2, _MAX_ROWS), "height": sides, "width": sides, "tokens": (1, 77, 77)}
            case "vae.encoder":  # It alone takes pixels.
                scale = 2 ** (len(self._module.down_blocks) - 1)
                sides = (min(32, 8 * scale), usual * scale, longest * scale)
            case "vae.decoder":
                sides = (1, usual, longest)
            case _:
                return {"rows": (1, 1, 1)}
        return {"rows": (1, 1, 1), "height": sides, "width": sides}


def _random_arguments(part: str, module: Any) -> dict[str, Any]:
    """Small arguments for the module's `forward`."""
    if part.startswith("vae"):
        size = (40, 32) if part == "vae.encoder" else (5, 4)
        return {"sample": torch.randn(1, module.conv_in.in_channels, *size)}
    config = module.config
    if part.startswith("text_encoder"):
        if getattr(config, "use_attention_mask", False):
            raise ValueError("it masks its padding")
        return {"input_ids": torch.randint(config.vocab_size, (1, config.max_position_embeddings))}
    arguments: dict[str, Any] = {
        "sample": torch.randn(1, config.in_channels, 9, 12),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(1, 7, config.cross_attention_dim),
    }
    if config.time_cond_proj_dim:
        arguments["timestep_cond"] = torch.randn(1, config.time_cond_proj_dim)
    if config.addition_embed_type:
        width = config.projection_class_embeddings_input_dim - 5 * config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"text_embeds": torch.randn(1, width), "time_ids": torch.rand(1, 5) * 99}
    return arguments
