"""Tiny random checkpoints of each family of diffusers pipelines, and adapters for them."""

import json

import diffusers as d
import torch
import transformers as t
from peft import LoraConfig, get_peft_model_state_dict
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from despina_backends.diffusion.families import QwenProcessor
from despina_backends.selftest.checkpoints import byte_tokenizer
from despina_backends.selftest.pipelines import (
    BETAS,
    LAYERS,
    T5,
    clip,
    clip_tokenizer,
    flux,
    stable,
    unet,
    vae,
    write_pipeline,
)

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_STANDARD = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.8, 1.1, 2.0]}
_WIDER = {name: values + values[::-1] for name, values in _STANDARD.items()}
"""With four channels, the layered pipeline would take an RGBA image for latents."""


def _sdxl(scheduler=None):
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    return d.StableDiffusionXLPipeline(
        vae=vae(scaling_factor=0.13),
        text_encoder=clip(),
        text_encoder_2=clip(t.CLIPTextModelWithProjection, hidden_act="gelu"),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet(
            cross_attention_dim=64,
            use_linear_projection=True,
            transformer_layers_per_block=[2, 1],
            projection_class_embeddings_input_dim=80,
            **added,
        ),
        scheduler=scheduler or d.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS),
    )


def _qwen(kind=d.QwenImagePipeline, channels=3, **transformer):
    tokenizer = byte_tokenizer(*_QWEN_TOKENS, "<|im_start|>", "<|im_end|>")
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.pad_token_id)
    config = t.Qwen2_5_VLConfig(
        text_config=LAYERS | ends | {"vocab_size": 300, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 32},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS), strict=True)),
    )
    # The editing forms work at a megapixel, so their VAE shrinks more.
    depth = 3 if kind is d.QwenImagePipeline else 4
    shrinking = {"dim_mult": [1] * depth + [2], "temperal_downsample": [False] * (depth - 2) + [True, True]}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8]}
    sizes = {"in_channels": 32, "out_channels": 8, "joint_attention_dim": 32, "num_layers": 5 - depth}
    processor = QwenProcessor(Qwen2VLImageProcessorPil(max_pixels=20_000), tokenizer)
    return kind(
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=d.AutoencoderKLQwenImage(4, 8, num_res_blocks=1, input_channels=channels, **shrinking, **_WIDER),
        text_encoder=t.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
        transformer=d.QwenImageTransformer2DModel(**heads, **sizes, **transformer),
        **({} if kind is d.QwenImagePipeline else {"processor": processor}),
    )


def _wan(kind=d.WanPipeline, in_channels=4, **settings):
    def expert():
        sizes = {"in_channels": in_channels, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 48}
        return d.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=2, **sizes)

    return kind(
        tokenizer=byte_tokenizer(),
        text_encoder=t.UMT5EncoderModel(t.UMT5Config(**T5)),
        vae=d.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **_STANDARD),
        scheduler=d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        transformer=expert(),
        transformer_2=expert(),
        boundary_ratio=0.8,
        **settings,
    )


def _sd3():
    sizes = {"joint_attention_dim": 64, "caption_projection_dim": 32, "pooled_projection_dim": 64}
    heads = {"attention_head_dim": 8, "num_attention_heads": 4, "num_layers": 2}
    return d.StableDiffusion3Pipeline(
        transformer=d.SD3Transformer2DModel(sample_size=8, in_channels=4, out_channels=4, **heads, **sizes),
        scheduler=d.FlowMatchEulerDiscreteScheduler(),
        vae=vae(shift_factor=0.1, scaling_factor=1.5),
        text_encoder=clip(t.CLIPTextModelWithProjection),
        tokenizer=clip_tokenizer(),
        text_encoder_2=clip(t.CLIPTextModelWithProjection),
        tokenizer_2=clip_tokenizer(),
        text_encoder_3=None,
        tokenizer_3=None,
    )


PIPELINES = {
    "sd1": stable,
    "sd2": lambda: stable(
        scheduler=d.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **BETAS),
        activation="gelu",
        use_linear_projection=True,
        attention_head_dim=[2, 4],
    ),
    "inpainting": lambda: stable(d.StableDiffusionInpaintPipeline, in_channels=9),
    "prudish": lambda: stable(threshold=-5),
    "odd": lambda: stable(act_fn="mish"),
    "lcm": lambda: stable(d.LatentConsistencyModelPipeline, d.LCMScheduler(**BETAS), time_cond_proj_dim=16),
    "sdxl": _sdxl,
    "turbo": lambda: _sdxl(d.EulerAncestralDiscreteScheduler(timestep_spacing="trailing", **BETAS)),
    "flux": flux,
    "schnell": lambda: flux(guidance_embeds=False),
    "qwen": _qwen,
    "qwen_edit": lambda: _qwen(d.QwenImageEditPipeline),
    "qwen_edit_plus": lambda: _qwen(d.QwenImageEditPlusPipeline, zero_cond_t=True),
    "layered": lambda: _qwen(d.QwenImageLayeredPipeline, 4, use_additional_t_cond=True, use_layer3d_rope=True),
    "wan": _wan,
    "wan_i2v": lambda: _wan(d.WanImageToVideoPipeline, 12),
    "ti2v": lambda: _wan(expand_timesteps=True),
    "edm": lambda: _sdxl(d.EDMEulerScheduler()),
    "sd3": _sd3,
}


def write_tiny_pipeline(kind, folder):
    write_pipeline(PIPELINES[kind], folder)
    return folder


def load_pipeline(folder, name=None):
    """diffusers' own, of the checkpoint's class or of this one."""
    index = json.loads((folder / "model_index.json").read_text())
    given = {key: None for key, value in index.items() if key == "processor" or value == [None, None]}
    pipeline = getattr(d, name or index["_class_name"]).from_pretrained(folder, **given)
    if "processor" in index:  # The class that it names needs torchvision.
        pipeline.processor = pipeline.vl_processor = QwenProcessor.from_pretrained(folder / "processor")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def write_lora(checkpoint, folder, seed=0):
    """For the denoiser and, where the family's adapters reach it, the first text encoder."""
    torch.manual_seed(seed)
    pipeline = load_pipeline(checkpoint)
    targets = {"unet": ["to_q", "to_v", "conv1"], "transformer": ["to_q", "to_v"], "text_encoder": ["q_proj", "v_proj"]}
    layers = {}
    for name in sorted(targets.keys() & pipeline.components.keys() & set(pipeline._lora_loadable_modules)):
        network = pipeline.components[name]
        network.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=targets[name], init_lora_weights=False))
        layers[f"{name}_lora_layers"] = get_peft_model_state_dict(network)
    type(pipeline).save_lora_weights(folder, **layers)
    return folder
