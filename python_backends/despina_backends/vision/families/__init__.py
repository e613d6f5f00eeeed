"""The families that take images. Each has a module, with its processor and the description of its vision encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.models.families import has_graph
from despina_backends.vision.architecture import Architecture
from despina_backends.vision.families import gemma3, gemma4, lfm2, mistral3, qwen, qwen_omni, smolvlm
from despina_backends.vision.processors import ImageProcessor
from despina_wire.errors import SetupError


@dataclass(frozen=True)
class VisionFamily:
    processor: type[ImageProcessor[Any]]
    encoder: Callable[[Any], Architecture]
    """From transformers' config of the whole model."""


FAMILIES = {
    "idefics3": VisionFamily(smolvlm.SmolVLMProcessor, smolvlm.smolvlm_encoder),
    "smolvlm": VisionFamily(smolvlm.SmolVLMProcessor, smolvlm.smolvlm_encoder),
    "qwen2_vl": VisionFamily(qwen.Qwen2VLProcessor, qwen.qwen2_encoder),
    "qwen2_5_vl": VisionFamily(qwen.Qwen25VLProcessor, qwen.qwen25_encoder),
    "qwen3_vl": VisionFamily(qwen.Qwen3VLProcessor, qwen.qwen3_encoder),
    "qwen3_vl_moe": VisionFamily(qwen.Qwen3VLProcessor, qwen.qwen3_encoder),
    "qwen3_5": VisionFamily(qwen.Qwen3VLProcessor, qwen.qwen35_encoder),
    "qwen3_5_moe": VisionFamily(qwen.Qwen3VLProcessor, qwen.qwen35_encoder),
    **dict.fromkeys(
        ("qwen2_5_omni", "qwen2_5_omni_thinker"),
        VisionFamily(qwen_omni.Qwen25OmniProcessor, qwen_omni.qwen25_omni_encoder),
    ),
    **dict.fromkeys(
        ("qwen3_omni_moe", "qwen3_omni_moe_thinker"),
        VisionFamily(qwen_omni.Qwen3OmniProcessor, qwen_omni.qwen3_omni_encoder),
    ),
    "gemma3": VisionFamily(gemma3.Gemma3Processor, gemma3.gemma3_encoder),
    "gemma4": VisionFamily(gemma4.Gemma4Processor, gemma4.gemma4_encoder),
    "mistral3": VisionFamily(mistral3.PixtralProcessor, mistral3.mistral3_encoder),
    "lfm2_vl": VisionFamily(lfm2.Lfm2Processor, lfm2.lfm2_encoder),
}


def why_text_only(checkpoint: Checkpoint) -> str:
    """Why a checkpoint whose config.json has a `vision_config` takes no images, or nothing if it takes them."""
    config = checkpoint.config()
    family = config.get("model_type")
    if family not in FAMILIES:
        return f"the vision encoder of its family, '{family}', is not supported"
    if not checkpoint.has_vision_encoder() or config["vision_config"] is None:
        return f"this '{family}' checkpoint has no vision encoder"
    if not has_graph(config):
        return f"the vision encoder of '{family}' is not supported with this decoder, which has no graph"
    return ""


def load_processor(checkpoint: Checkpoint) -> ImageProcessor[Any]:
    if not (family := FAMILIES.get(checkpoint.read("config.json").get("model_type", ""))):
        raise SetupError(f"Cannot serve '{checkpoint.folder}' for images: {why_text_only(checkpoint)}.")
    return family.processor(checkpoint)
