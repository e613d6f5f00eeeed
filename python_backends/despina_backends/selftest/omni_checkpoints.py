"""Tiny random Qwen-Omni checkpoints, whole, with their files laid out as the published ones are."""

import json
import string
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import pre_tokenizers

FAMILIES = ("qwen3_omni_moe", "qwen2_5_omni")
SPEAKERS = {"qwen3_omni_moe": ("ethan", "chelsie", "aiden"), "qwen2_5_omni": ("Ethan", "Chelsie")}
_CLASSES = {"qwen3_omni_moe": "Qwen3OmniMoe", "qwen2_5_omni": "Qwen2_5Omni"}

_ROLES = ("assistant", "system", "user")
_MERGES = [(role[:end], role[end]) for role in _ROLES for end in range(1, len(role))]
_MERGES += [("Ġ", letter) for letter in string.ascii_lowercase]
_PIECES = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in _MERGES)]
_MEDIA = ("audio", "audio_bos", "audio_eos", "vision_bos", "vision_eos", "image", "video")
MARKERS = {
    family: {name: f"<|{word}|>" for name, word in zip(_MEDIA, words.split(), strict=True)}
    for family, words in {
        "qwen3_omni_moe": "audio_pad audio_start audio_end vision_start vision_end image_pad video_pad",
        "qwen2_5_omni": "AUDIO audio_bos audio_eos vision_bos vision_eos IMAGE VIDEO",
    }.items()
}
_SPECIAL = {"pad": "<|endoftext|>", "im_start": "<|im_start|>", "im_end": "<|im_end|>"}
_SPECIAL |= {name: f"<{name}>" for name in ("tts_pad", "tts_bos", "tts_eos")}
_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
IDS = {name: index for index, name in enumerate([*_PIECES, *_SPECIAL, *_MEDIA, *_TAGS])}
"""By a token's text, or by its name if it is special. They are the same in both families."""
_VOCAB_SIZE = 352

_PARTS = (
    "{% macro show(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content or [] %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'audio' %}@audio_bos@@audio@@audio_eos@"
    "{% elif part.type == 'image' %}@vision_bos@@image@@vision_eos@"
    "{% elif part.type == 'video' %}@vision_bos@@video@@vision_eos@{% endif %}{% endfor %}{% endif %}{% endmacro %}"
)
_TEMPLATES = {
    "qwen2_5_omni": _PARTS + "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ show(m.content) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "qwen3_omni_moe": _PARTS + "{% if tools %}<|im_start|>system\nTools:\n{% for tool in tools %}{{ tool | tojson }}\n"
    '{% endfor %}Call one so:\n<tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for m in messages %}{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ show(m.content) }}"
    "{{ '\n' }}</tool_response>{% else %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ show(m.content) }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
}

_DECODER: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rope_theta": 100.0,
}
_THINKER: dict[str, Any] = _DECODER | {"vocab_size": _VOCAB_SIZE, "num_hidden_layers": 4, "tie_word_embeddings": False}
_MROPE: dict[str, Any] = {"rope_type": "default", "mrope_section": [6, 5, 5]}
_INTERLEAVED: dict[str, Any] = {
    "rope_scaling": _MROPE | {"interleaved": True, "mrope_interleaved": True},
    "head_dim": 32,
}
_EXPERTS: dict[str, Any] = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
_AUDIO: dict[str, Any] = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "output_dim": 64,
}
_VISION: dict[str, Any] = {
    "depth": 3,
    "num_heads": 3,
    "hidden_size": 48,
    "intermediate_size": 80,
    "out_hidden_size": 64,
}
_BOUNDS: dict[str, Any] = {
    "audio_start_token_id": IDS["audio_bos"],
    "audio_end_token_id": IDS["audio_eos"],
    "vision_start_token_id": IDS["vision_bos"],
    "vision_end_token_id": IDS["vision_eos"],
    "seconds_per_chunk": 2,
}
_QWEN3_MEDIA = _BOUNDS | {f"{name}_token_id": IDS[name] for name in ("audio", "image", "video")}
_QWEN3_MEDIA |= {"position_id_per_seconds": 13}
_QWEN25_MEDIA = _BOUNDS | {f"{name}_token_index": IDS[name] for name in ("audio", "image", "video")}
_QWEN25_MEDIA |= {"position_id_per_seconds": 25}

_QWEN3_CODES = 64
_QWEN3: dict[str, Any] = {
    **{f"{name}_token_id": IDS[name] for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos", *_ROLES)},
    "thinker_config": _QWEN3_MEDIA
    | {
        "user_token_id": IDS["user"],
        "text_config": _THINKER | _INTERLEAVED | _EXPERTS,
        "audio_config": _AUDIO | {"downsample_hidden_size": 16, "n_window": 50, "n_window_infer": 200},
        "vision_config": _VISION | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
    },
    "talker_config": _QWEN3_MEDIA
    | {
        # The last 1,024 of its vocabulary are not codes.
        "text_config": _DECODER
        | _INTERLEAVED
        | _EXPERTS
        | {"hidden_size": 48, "vocab_size": _QWEN3_CODES + 1024, "shared_expert_intermediate_size": 48},
        "code_predictor_config": _DECODER
        | {"hidden_size": 48, "head_dim": 16, "vocab_size": _QWEN3_CODES, "num_code_groups": 4},
        "num_code_groups": 4,
        "thinker_hidden_size": 64,
        "accept_hidden_layer": 3,
        "spatial_merge_size": 2,
        "codec_eos_token_id": _QWEN3_CODES + 102,
        **{
            f"codec_{name}_id": _QWEN3_CODES + offset
            for name, offset in {"pad": 100, "bos": 101, "nothink": 107, "think_bos": 108, "think_eos": 109}.items()
        },
        "speaker_id": {name: _QWEN3_CODES + 253 + index for index, name in enumerate(SPEAKERS["qwen3_omni_moe"])},
    },
    "code2wav_config": {
        "codebook_size": _QWEN3_CODES,
        "num_quantizers": 4,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "sliding_window": 6,
        "decoder_dim": 64,
    },
}

_QWEN25: dict[str, Any] = {
    "thinker_config": _QWEN25_MEDIA
    | {
        "user_token_id": IDS["user"],
        "bos_token_id": IDS["im_start"],
        "eos_token_id": IDS["im_end"],
        "pad_token_id": IDS["pad"],
        "text_config": _THINKER | {"rope_scaling": _MROPE},
        "audio_config": _AUDIO | {"n_window": 100},
        "vision_config": _VISION | {"fullatt_block_indexes": [1], "tokens_per_second": 25},
    },
    # Its codes' ids are the published ones, which `generate` has among its defaults.
    "talker_config": _QWEN25_MEDIA
    | _DECODER
    | {"hidden_size": 48, "embedding_size": 64, "head_dim": 32, "rope_scaling": _MROPE}
    | {
        f"tts_text_{name}_token_id": IDS[f"tts_{own}"] for name, own in (("start", "bos"), ("end", "eos"), ("pad",) * 2)
    },
    "token2wav_config": {
        "dit_config": {
            "hidden_size": 32,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "head_dim": 16,
            "emb_dim": 16,
            "look_ahead_layers": [1],
            "look_backward_layers": [0, 2],
            "enc_emb_dim": 12,
            "enc_dim": 16,
            "enc_channels": [16, 16, 16, 16, 48],
            "enc_attention_channels": 8,
            "enc_se_channels": 8,
        },
        "bigvgan_config": {"upsample_initial_channel": 128},
    },
}
_CONFIGS = {"qwen3_omni_moe": _QWEN3, "qwen2_5_omni": _QWEN25}
_SPEECH_PARTS = ("talker_config", "code2wav_config", "token2wav_config")


def write_tiny_omni(
    family: str,
    folder: Path,
    talker: bool = True,
    overrides: dict[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Path:
    """`overrides` is merged into config.json at any depth. The thinker is the same with and without a talker."""
    settings = _merged(deepcopy(_CONFIGS[family]), overrides or {}) | {"enable_audio_output": talker}
    if not talker:
        settings = {key: value for key, value in settings.items() if key not in _SPEECH_PARTS}
    torch.manual_seed(0)
    model = _class(family, "ForConditionalGeneration")(_class(family, "Config")(**settings))
    _randomize_thinker(model.thinker)
    if talker:
        _randomize_talker(family, model.talker)
        randomize_vocoder(family, model)
    model.to(dtype).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text(), object_hook=_as_published)
    if family == "qwen2_5_omni":
        config["architectures"] = ["Qwen2_5OmniModel"]
        _write_speakers(model.config.token2wav_config.dit_config, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "generation_config.json").write_text("{}")
    _write_tokenizer(family, folder)
    _write_processor(family, folder)
    return folder


def load_omni(folder: Path) -> Any:
    """transformers' whole model."""
    family = json.loads((folder / "config.json").read_text())["model_type"]
    model = _class(family, "ForConditionalGeneration").from_pretrained(folder, dtype=torch.float32).eval()
    if family == "qwen3_omni_moe" and model.has_talker:  # Its talker asks for this, once a prompt has sound and sight.
        model.talker.config.audio_config = model.config.thinker_config.audio_config
    return model


def _class(family: str, suffix: str) -> Any:
    return getattr(transformers, _CLASSES[family] + suffix)


def _merged(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        settings[key] = _merged(dict(settings.get(key, {})), value) if isinstance(value, dict) else value
    return settings


def _as_published(config: dict[str, Any]) -> dict[str, Any]:
    """The published files have the spellings of transformers 4."""
    if (rope := config.pop("rope_parameters", None)) and "depth" not in config:  # A vision encoder states none.
        config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if "mrope_section" in rope else None}
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    return config


@torch.no_grad()
def _randomize(module: Any, gain: float = 1.5) -> None:
    """Large enough for positions to matter, at any width, and with no norm, bias or router left as it starts."""
    tables = {id(each.weight) for each in module.modules() if isinstance(each, torch.nn.Embedding)}
    for name, tensor in module.named_parameters():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        elif id(tensor) in tables:
            tensor.normal_()
        else:
            tensor.normal_(std=gain / (tensor.shape[-1] if "experts" in name else tensor[0].numel()) ** 0.5)


@torch.no_grad()
def _randomize_thinker(thinker: Any) -> None:
    """Its greedy replies are letters and spaces, so that they never end, and read back as the same tokens."""
    _randomize(thinker)
    is_written = torch.zeros(len(thinker.lm_head.weight), dtype=torch.bool)
    is_written[[IDS[f"Ġ{letter}"] for letter in string.ascii_lowercase]] = True
    is_written[[IDS[letter] for letter in string.ascii_uppercase]] = True
    thinker.lm_head.weight[~is_written] = 0
    thinker.lm_head.weight *= 3


@torch.no_grad()
def _randomize_talker(family: str, talker: Any) -> None:
    _randomize(talker)
    if family == "qwen2_5_omni":  # So that it writes only what the vocoder has a row for.
        talker.codec_head.weight[8193:] = 0


@torch.no_grad()
def randomize_vocoder(family: str, model: Any) -> None:
    """As it starts, its waveform is about 1e-7. With large biases it would be a hum, whatever the codes."""
    vocoder = model.code2wav if family == "qwen3_omni_moe" else model.token2wav
    _randomize(vocoder, gain=1)
    for name, module in vocoder.named_modules():
        if isinstance(module, torch.nn.ConvTranspose1d):
            inputs, _, taps = module.weight.shape
            module.weight.normal_(std=(module.stride[0] / (inputs * taps)) ** 0.5)
        if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d) and module.bias is not None:
            module.bias *= 0.1
        if ".conv2.conv" in name or ".convs2." in name:  # The ends of residual branches.
            module.weight *= 0.3
        if hasattr(module, "beta"):
            module.beta += 1
    if family == "qwen3_omni_moe":
        vocoder.decoder[-1].conv.weight *= 0.1
        return
    dit, bigvgan = vocoder.code2wav_dit_model, vocoder.code2wav_bigvgan_model
    dit.text_embed.codec_embed.weight *= 3
    dit.proj_out.weight *= 2
    dit.proj_out.bias -= 4.3  # The middle of the range of log-mels that BigVGAN reads.
    bigvgan.conv_pre.weight *= 2
    bigvgan.conv_post.weight *= 0.1


def _write_speakers(dit: Any, folder: Path) -> None:
    speakers = {
        name: {
            "bos_token": _VOCAB_SIZE - 1 - index,
            "cond": 4 * torch.randn(1, dit.enc_emb_dim),
            "ref_mel": torch.randn(1, 40, dit.mel_dim),
        }
        for index, name in enumerate(SPEAKERS["qwen2_5_omni"])
    }
    torch.save(speakers, folder / "spk_dict.pt")


def _write_tokenizer(family: str, folder: Path) -> None:
    """Qwen3-Omni comes with no tokenizer.json. Both keep their template in chat_template.json."""
    markers, template = MARKERS[family], _TEMPLATES[family]
    added = _SPECIAL | markers | {tag: tag for tag in _TAGS}
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {
            IDS[name]: {"content": text, "special": name not in _TAGS, "normalized": False}
            for name, text in added.items()
        },
        "bos_token": None,
        "unk_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "extra_special_tokens": {f"{name}_token": text for name, text in markers.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "vocab.json").write_text(json.dumps({piece: IDS[piece] for piece in _PIECES}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in _MERGES), "utf-8")
    for name, text in markers.items():
        template = template.replace(f"@{name}@", text)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    if family == "qwen2_5_omni":
        transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))


def _write_processor(family: str, folder: Path) -> None:
    settings = {
        "processor_class": f"{_CLASSES[family]}Processor",
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "hop_length": 160,
        "n_fft": 400,
        "n_samples": 4_800_000,
        "nb_max_frames": 30_000,
        "sampling_rate": 16_000,
        "image_processor_type": "Qwen2VLImageProcessor",
        "merge_size": 2,
        "temporal_patch_size": 2,
        "min_pixels": 56 * 56,
        "max_pixels": 60_000,
    }
    if family == "qwen2_5_omni":
        settings |= {"chunk_length": 300, "patch_size": 14}
    else:
        settings |= {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
