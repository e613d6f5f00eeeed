"""Tiny random checkpoints, and the reference that transformers gives for any checkpoint."""

import shutil

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.selftest.checkpoints import DECODER, DELTA_NET, EXPERTS, LLAMA, random_model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_BOTH_KINDS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 20 for index in range(6)],
    "long_factor": [1.0 + index for index in range(6)],
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_GRANITE_4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "position_embedding_type": "rope",
}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 80}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_GEMMA_4 = LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 49152,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,
}
_GEMMA_4_LARGE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}

ON_GRAPH = {
    "llama": LLAMA | {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": LLAMA | {"sliding_window": 12},
    "qwen2": LLAMA | _BOTH_KINDS | {"use_sliding_window": True},
    "qwen3": LLAMA,
    "smollm3": LLAMA | {"no_rope_layers": [1, 0]},
    "gemma": LLAMA | {"tie_word_embeddings": False},
    "gemma2": LLAMA | _BOTH_KINDS | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "gemma3_text": LLAMA | _BOTH_KINDS | {"tie_word_embeddings": False},
    "ministral3": LLAMA | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "granite": LLAMA | _MULTIPLIERS,
    "granitemoe": LLAMA | _MULTIPLIERS | _LOCAL_EXPERTS,
    "granitemoehybrid": LLAMA | _MULTIPLIERS | _GRANITE_4,
    "olmo2": LLAMA,
    "olmo3": LLAMA | _BOTH_KINDS,
    "olmoe": LLAMA | EXPERTS | {"head_dim": 16},
    "mixtral": LLAMA | _LOCAL_EXPERTS,
    "qwen2_moe": LLAMA | _SHARED_EXPERT,
    "qwen3_moe": LLAMA | EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_moe/sliding": LLAMA | EXPERTS | {"use_sliding_window": True, "sliding_window": 12},
    "gpt_oss": LLAMA | _BOTH_KINDS | _LOCAL_EXPERTS | {"rope_parameters": _YARN, "swiglu_limit": 2.0},
}
ON_KERNELS = {
    "phi3": LLAMA | {"head_dim": 16, "rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 48},
    "lfm2": LLAMA | _CONVOLUTIONS | {"conv_bias": True, "block_multiple_of": 16},
    "lfm2_moe": LLAMA | _CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1},
    "qwen3_5_text": LLAMA | DELTA_NET,
    "qwen3_5_moe_text": LLAMA | DELTA_NET | _SHARED_EXPERT,
    "gemma4_text": _GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text/experts": _GEMMA_4 | _GEMMA_4_LARGE,
}
"""These have a graph only with our own operators. A name after a slash tells two forms of one `model_type` apart."""
ON_TORCH = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 112},
    "bloom": {},
    "starcoder2": {"intermediate_size": 112, "num_key_value_heads": 2, "sliding_window": 12},
}


def write_tiny(kind, folder, **overrides):
    """A random model of this `model_type`, with SmolLM2's tokenizer."""
    settings = DECODER | (ON_GRAPH | ON_KERNELS | ON_TORCH).get(kind, {}) | overrides
    random_model(kind.partition("/")[0], settings).save_pretrained(folder)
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
