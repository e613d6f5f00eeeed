"""Tiny random models of real architectures. They need only torch and transformers, and no download."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())

DECODER: dict[str, Any] = {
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
LLAMA: dict[str, Any] = {"intermediate_size": 112, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]},
}
_WHISPER_TOKENS = ("endoftext", "startoftranscript", "en", "startofprev", "nospeech", "notimestamps")


def random_model(model_type: str, settings: dict[str, Any], loader: Any = None) -> Any:
    """`loader` is one of transformers' auto classes, by default the one for causal language models."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings))
    model = (loader or transformers.AutoModelForCausalLM).from_config(config)
    randomize(model)
    return model.eval()


def randomize(model: torch.nn.Module) -> None:
    """Norms, biases and routers start as ones or zeros, and a DeltaNet forgets at once. Each would hide a mistake."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-5, -2)
        elif tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()):
            tensor += 0.2 * torch.randn_like(tensor)


def byte_tokenizer(*special: str) -> Any:
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(BYTES)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", *special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def write_vision_model(folder: Path) -> None:
    """Qwen3-VL, with no tokenizer."""
    vision = {"depth": 3, "num_heads": 2, "hidden_size": 128, "intermediate_size": 192, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 25}
    text = DECODER | LLAMA | {"vocab_size": 300}
    settings = {"text_config": text, "vision_config": vision | {"deepstack_visual_indexes": [0, 1]}}
    random_model(
        "qwen3_vl", settings | {"initializer_range": 0.1}, transformers.AutoModelForImageTextToText
    ).save_pretrained(folder)


def write_whisper(folder: Path) -> None:
    tokenizer = byte_tokenizer(*(f"<|{name}|>" for name in _WHISPER_TOKENS))
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 192}
    settings: dict[str, Any] = {
        f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()
    }
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), len(BYTES))
    settings |= {"d_model": 128, "vocab_size": len(tokenizer) + 1501, "init_std": 0.1, "begin_suppress_tokens": None}
    random_model("whisper", settings, transformers.AutoModelForSpeechSeq2Seq).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"alignment_heads": [[0, 1], [1, 0]]}))
    tokenizer.save_pretrained(folder)


def write_embedder(folder: Path) -> None:
    """Qwen3-Embedding, as sentence-transformers lays it out."""
    random_model("qwen3", DECODER | LLAMA | {"vocab_size": 300}, transformers.AutoModel).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))


def write_reranker(folder: Path) -> None:
    """BERT, which is told which text of a pair each token is from."""
    settings = DECODER | {"vocab_size": 300, "intermediate_size": 112, "num_labels": 1, "pad_token_id": len(BYTES)}
    random_model("bert", settings, transformers.AutoModelForSequenceClassification).save_pretrained(folder)
    backend = byte_tokenizer("<s>").backend_tokenizer
    marks = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A <s>", "<s> $A <s> $B:1 <s>:1", marks)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs)
    tokenizer.save_pretrained(folder)
