"""Write a checkpoint with a published model's shapes and random weights, for limits.py or a server to load.

python benchmarks/random_model.py {qwen3.5-4b,olmoe-7b,gpt-oss-20b} FOLDER

It has SmolLM2's tokenizer, and says nothing that makes sense.
"""

import argparse
import json
import shutil
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from despina_backends.core.checkpoint import find_checkpoint

MODELS = {
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
    },
    "olmoe-7b": {"model_type": "olmoe", "intermediate_size": 1024},
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
"""Beside transformers' defaults."""


def random_tensors(name: str, shape: torch.Size, is_mxfp4: bool) -> dict[str, torch.Tensor]:
    if is_mxfp4 and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        blocks = (shape[0], shape[2], shape[1] // 32)
        return {
            f"{name}_blocks": torch.randint(-(2**63), 2**63 - 1, (*blocks, 2)).view(torch.uint8),
            f"{name}_scales": torch.randint(118, 121, blocks, dtype=torch.uint8),
        }
    if len(shape) == 1:
        return {name: torch.rand(shape).bfloat16()}
    pattern = (0.02 * torch.randn(1_000_003)).bfloat16()  # Drawing billions would take minutes.
    return {name: pattern.repeat(shape.numel() // len(pattern) + 1)[: shape.numel()].view(shape)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    asked = parser.parse_args()
    config = AutoConfig.for_model(**MODELS[asked.model], eos_token_id=2)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(asked.folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder / name, asked.folder / name)
    torch.manual_seed(0)
    shards, is_mxfp4 = {}, "quantization_config" in MODELS[asked.model]
    for index, (_, own) in enumerate(groupby(model.named_parameters(), lambda pair: pair[0].split(".")[:3])):
        tensors = dict(pair for name, weight in own for pair in random_tensors(name, weight.shape, is_mxfp4).items())
        save_file(tensors, asked.folder / f"model-{index}.safetensors")
        shards |= dict.fromkeys(tensors, f"model-{index}.safetensors")
    (asked.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


if __name__ == "__main__":
    main()
