"""Tiny random pipelines of diffusers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers as d
import torch
import transformers as t
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from despina_backends.selftest.checkpoints import BYTES, byte_tokenizer

BETAS: dict[str, Any] = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
LAYERS: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
T5: dict[str, Any] = {"vocab_size": 300, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}


def clip_tokenizer() -> Any:
    """One token for each letter."""
    pieces = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    return t.CLIPTokenizer({piece: index for index, piece in enumerate(pieces)}, [], model_max_length=77)


def clip(kind: Any = t.CLIPTextModel, **settings: Any) -> Any:
    ends: dict[str, Any] = {"bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    return kind(t.CLIPTextConfig(vocab_size=514, projection_dim=32, **LAYERS | ends | settings))


def vae(**settings: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return d.AutoencoderKL(block_out_channels=[16, 32, 32, 32], norm_num_groups=8, sample_size=64, **blocks | settings)


def unet(**settings: Any) -> Any:
    shape = {
        "sample_size": 8,
        "block_out_channels": [32, 64],
        "layers_per_block": 1,
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
        "cross_attention_dim": 32,
        "attention_head_dim": 4,
        "norm_num_groups": 8,
    }
    return d.UNet2DConditionModel(**shape | settings)


def _checker(threshold: float) -> dict[str, Any]:
    vision_config = LAYERS | {"image_size": 32, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(t.CLIPConfig(vision_config=vision_config, projection_dim=16))
    checker.concept_embeds_weights.data[:] = threshold  # Of a cosine: below -1, every image passes it.
    checker.special_care_embeds_weights.data[:] = 5
    extractor = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    return {"safety_checker": checker, "feature_extractor": extractor}


def stable(
    kind: Any = d.StableDiffusionPipeline,
    scheduler: Any = None,
    threshold: float = 5,
    activation: str = "quick_gelu",
    **settings: Any,
) -> Any:
    return kind(
        vae=vae(),
        text_encoder=clip(hidden_act=activation, eos_token_id=2),
        tokenizer=clip_tokenizer(),
        unet=unet(**settings),
        scheduler=scheduler or d.PNDMScheduler(skip_prk_steps=True, **BETAS),
        **_checker(threshold),
    )


def flux(guidance_embeds: bool = True) -> Any:
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8]}
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return d.FluxPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae(shift_factor=0.1, scaling_factor=0.4, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip(),
        tokenizer=clip_tokenizer(),
        text_encoder_2=t.T5EncoderModel(t.T5Config(**T5)),
        tokenizer_2=byte_tokenizer(),
        transformer=d.FluxTransformer2DModel(
            num_layers=1, num_single_layers=1, guidance_embeds=guidance_embeds, **heads, **sizes
        ),
    )


def _stir(network: torch.nn.Module) -> None:
    """As they start, norms and biases would hide a mistake, and a deep VAE would all but ignore its input."""
    for module in network.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if isinstance(module, torch.nn.Conv3d):  # An image is one frame, and meets a third of these weights.
            module.weight.data *= module.kernel_size[0] ** 0.5
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)


def write_pipeline(make: Callable[[], Any], folder: Path) -> Any:
    torch.manual_seed(0)
    pipeline = make()
    for name, network in pipeline.components.items():
        if isinstance(network, torch.nn.Module) and name != "safety_checker":
            _stir(network)
    if "processor" in pipeline.components:  # As published checkpoints name it.
        pipeline.register_to_config(processor=("transformers", "Qwen2VLProcessor"))
    pipeline.save_pretrained(folder)
    return pipeline
