"""Tiny random checkpoints, and the reference that transformers gives for any checkpoint."""

import shutil

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM

from despina_backends.core.checkpoint import find_checkpoint

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"

_COMMON = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_LLAMA = {"intermediate_size": 112, "num_key_value_heads": 2, "head_dim": 32}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_BOTH_KINDS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}

ON_GRAPH = {
    "llama": _LLAMA | {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": _LLAMA | {"sliding_window": 12},
    "qwen2": _LLAMA | _BOTH_KINDS | {"use_sliding_window": True},
    "qwen3": _LLAMA,
    "smollm3": _LLAMA | {"no_rope_layers": [1, 0]},
    "gemma": _LLAMA | {"tie_word_embeddings": False},
    "gemma2": _LLAMA | _BOTH_KINDS | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "gemma3_text": _LLAMA | _BOTH_KINDS | {"tie_word_embeddings": False},
}
ON_TORCH = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 112},
    "bloom": {},
    "starcoder2": {"intermediate_size": 112, "num_key_value_heads": 2, "sliding_window": 12},
}


def write_tiny(kind, folder, **overrides):
    """A random model of this `model_type`, with SmolLM2's tokenizer."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **_COMMON | (ON_GRAPH | ON_TORCH).get(kind, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start as ones or zeros, which would hide a mistake.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_checkpoint(SMALL).folder / name, folder / name)
    return folder


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.inference_mode()
def reference_logprobs(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


@torch.inference_mode()
def reference_greedy(model, token_ids, count, **options):
    inputs = torch.tensor([token_ids])
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)[0, len(token_ids) :].tolist()


def sentencepiece_tokenizer():
    """In the form of Llama 2's and Mistral's: a marked space, a BOS token, and bytes for what has no token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abch", "▁a", "ab", "▁h"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "h")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_adapter(base, folder, seed, dtype=torch.float32, **config):
    """Returns PEFT's own model."""
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | config
    model = get_peft_model(load_reference(base), LoraConfig(**config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    return model.float().eval()
