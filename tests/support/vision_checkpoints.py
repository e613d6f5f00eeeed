"""Tiny random vision-language models, with SmolVLM's tokenizer."""

import json

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

from despina_backends.core.checkpoint import find_checkpoint
from support.vision import SMOLVLM


def _template(image, video=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}"
        f"{{{{ '{image}' if part.type == 'image' else '{video}' }}}}"
        "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


_PARTS_ONLY_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{% if part['type'] == 'text' %}{{ part.text }}"
    "{% elif part['type'] == 'image' %}<image>{% endif %}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TEXT = {
    "vocab_size": 49344,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_VISION = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
_SLIDING = {"head_dim": 32, "sliding_window": 24, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = {
    "head_dim": 64,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_interleaved": True},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN25_VISION = {"depth": 3, "num_heads": 3, "hidden_size": 48, "intermediate_size": 80, "out_hidden_size": 64}
_QWEN35_VISION = _QWEN25_VISION | {"num_position_embeddings": 25, "patch_size": 16}
_QWEN3_VISION = _QWEN35_VISION | {"deepstack_visual_indexes": [0, 1]}


def _qwen(kind, text, vision):
    start, end, image, video = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
    return {
        "config": {"model_type": kind, "tie_word_embeddings": kind == "qwen2_vl"},
        "text": {"rope_parameters": _ROPE} | text,
        "vision": vision,
        "tokens": {"vision_start": start, "vision_end": end, "image": image, "video": video},
        "template": _template(start + image + end, start + video + end),
        "processor": {"patch_size": vision.get("patch_size", 14), "min_pixels": 56 * 56, "max_pixels": 60_000},
    }


def _gemma4(text, vision):
    return {
        "config": {"model_type": "gemma4"},
        "text": _SLIDING | {"global_head_dim": 64, "vocab_size_per_layer_input": _TEXT["vocab_size"]} | text,
        "vision": _VISION | {"patch_size": 4, "position_embedding_size": 420} | vision,
        "tokens": {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"},
        "template": _template("<|image|>", "<|video|>"),
        "processor": {"patch_size": 4, "max_soft_tokens": 140},
    }


VLMS = {
    "smolvlm": {
        "config": {"model_type": "smolvlm", "scale_factor": 3, "pad_token_id": 2},
        "text": {"model_type": "llama"},
        # As in the larger SmolVLM, the patches leave a remainder, and their number is no power of two.
        "vision": _VISION | {"image_size": 88, "patch_size": 14},
        "tokens": {"image": "<image>"},
        "template": _PARTS_ONLY_TEMPLATE,
        "processor": {"size": {"longest_edge": 264}, "max_image_size": {"longest_edge": 88}},
    },
    "qwen2_vl": _qwen("qwen2_vl", {}, {"depth": 2, "num_heads": 3, "embed_dim": 48, "hidden_size": 64}),
    "qwen2_5_vl": _qwen("qwen2_5_vl", {}, _QWEN25_VISION | {"fullatt_block_indexes": [1], "tokens_per_second": 2}),
    "qwen3_vl": _qwen("qwen3_vl", {"head_dim": 32}, _QWEN3_VISION),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", {"head_dim": 32} | _EXPERTS, _QWEN3_VISION),
    "qwen3_5": _qwen("qwen3_5", _QWEN35, _QWEN35_VISION),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 32}, _QWEN35_VISION),
    "gemma3": {
        "config": {"model_type": "gemma3", "mm_tokens_per_image": 16},
        "text": _SLIDING,
        "vision": _VISION | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        "tokens": {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
        "template": _template("<start_of_image>"),
        "processor": {"size": {"height": 112, "width": 112}, "do_pan_and_scan": None},
    },
    # Like the small published models, and like the large ones.
    "gemma4": _gemma4(
        {"hidden_size_per_layer_input": 16}, {"use_clipped_linears": True, "head_dim": 16, "num_key_value_heads": 3}
    ),
    "gemma4_large": _gemma4(
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        {"standardize": True, "head_dim": 24, "num_key_value_heads": 1},
    ),
    "mistral3": {
        "config": {"model_type": "mistral3", "tie_word_embeddings": False},
        "text": {"model_type": "ministral3", "head_dim": 32, "rms_norm_eps": 0.01},
        "vision": _VISION | {"model_type": "pixtral", "patch_size": 14, "hidden_act": "silu"},
        "tokens": {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        "template": _template("[IMG]"),
        "processor": {"size": {"longest_edge": 224}, "patch_size": {"height": 14, "width": 14}},
    },
    "lfm2_vl": {
        "config": {"model_type": "lfm2_vl", "projector_hidden_size": 80},
        "text": {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16},
        "vision": _VISION | {"num_patches": 36, "vision_use_head": False},
        "tokens": {"image": "<image>", "image_start": "<|image_start|>", "image_end": "<|image_end|>"},
        "template": _template("<image>"),
        "processor": {"tile_size": 128, "min_image_tokens": 4, "max_image_tokens": 16, "max_tiles": 6},
    },
    "llava": {  # Its encoder is not supported.
        "config": {"model_type": "llava"},
        "text": {"model_type": "llama"},
        "vision": _VISION | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        "tokens": {"image": "<image>"},
        "template": _template("<image>"),
        "processor": {},
    },
}


def write_tiny_vlm(kind, folder):
    vlm = VLMS[kind]
    tokenizer = Tokenizer.from_file(str(find_checkpoint(SMOLVLM).folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(vlm["tokens"].values()))
    ids = {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in vlm["tokens"].items()}
    config = AutoConfig.for_model(
        **vlm["config"], **ids, text_config=_TEXT | vlm["text"], vision_config=dict(vlm["vision"])
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():  # Large enough for positions to matter, and with no norm left at one.
        parameter.data += torch.randn_like(parameter) * (0.2 if parameter.ndim <= 3 else 0.03)
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            tensor.uniform_(1, 3).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.normal_()
        elif name.endswith("A_log"):  # Or DeltaNet would forget an image within a token.
            tensor.fill_(-4)
    if scale := float(getattr(model.get_input_embeddings(), "embed_scale", 0)):  # Or a token would drown its context.
        model.get_input_embeddings().weight.data /= scale
        model.model.language_model.norm.weight.data *= scale
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(vlm["processor"]))
    tokenizer.save(str(folder / "tokenizer.json"))
    told = {"chat_template": vlm["template"], "eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(told))
    return folder
