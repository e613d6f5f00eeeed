"""Time the torch runner on a GPU against its three goals, on random weights of Qwen3.

python benchmarks/cuda_runner.py [--model 4B] [--device cuda:0] [--prompt 128] [--tokens 256]

It needs only torch, transformers and this checkout, and no network. All rates are of decode steps alone, with sampling,
and without the server's scheduler and detokenizer.
"""

import argparse
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "python_backends"))
from despina_backends.llm.runners.base import Runner
from despina_backends.llm.runners.device.paged import paged_runner
from despina_backends.llm.runners.device.trial import Driver

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {"0.6B": (1024, 3072, 28, 16, 8), "4B": (2560, 9728, 36, 32, 8), "tiny": (64, 96, 2, 4, 2)}
STREAMS = 64


def random_model(name: str, device: torch.device) -> Any:
    sizes = dict(zip(_NAMES, MODELS[name], strict=True))
    vocab_size = 1000 if name == "tiny" else 151_936
    config = transformers.Qwen3Config(**sizes, head_dim=128, vocab_size=vocab_size, tie_word_embeddings=True)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generate_rate(model: Any, prompt: list[int], count: int) -> float:
    """A reply of one token is timed too, so that the prefill can be taken out."""
    token_ids = torch.tensor([prompt], device=model.device)

    def seconds(length: int) -> float:
        began = time.perf_counter()
        model.generate(token_ids, attention_mask=torch.ones_like(token_ids), max_new_tokens=length).tolist()
        return time.perf_counter() - began

    return count / (seconds(1 + count) - seconds(1))


def runner_rate(runner: Runner, prompts: list[list[int]], count: int) -> float:
    with closing(Driver(runner)) as driver:
        found, began = driver.start(prompts), time.perf_counter()
        for _ in range(count):  # A step ends by bringing its tokens to the host, which waits for the device.
            found = driver.step_greedily(found)
        return count * len(prompts) / (time.perf_counter() - began)


def peak_bandwidth(device: torch.device) -> float:
    """In bytes a second: two transfers for each tick of the memory's clock, which is in kHz."""
    card = torch.cuda.get_device_properties(device)
    return float(2e3 * card.memory_clock_rate * card.memory_bus_width / 8)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="4B")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=256, help="tokens in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bandwidth", type=float, help="the memory's peak in GB/s (default: what the GPU states)")
    asked = parser.parse_args()
    device, is_cuda = asked.device, asked.device.type == "cuda"
    if not (torch.cuda.is_available() if is_cuda else asked.bandwidth):
        parser.error("torch sees no GPU; to try the script on a CPU, give --device cpu and a --bandwidth")
    bandwidth = asked.bandwidth * 1e9 if asked.bandwidth else peak_bandwidth(device)

    def median(rate: Any, *arguments: Any) -> float:
        _warming, *rates = (rate(*arguments, asked.tokens) for _ in range(1 + asked.rounds))
        return float(statistics.median(rates))

    model = random_model(asked.model, device)
    prompts = torch.randint(model.config.vocab_size, (STREAMS, asked.prompt)).tolist()
    theirs = median(generate_rate, model, prompts[0])
    model.set_attn_implementation("eager")
    length = asked.prompt + asked.tokens
    runner = paged_runner(model, length, STREAMS, lambda layout: STREAMS * layout.bytes_for(length, length))
    one, many = (median(runner_rate, runner, each) for each in (prompts[:1], prompts))

    # A step reads every weight once, since the table of tokens is also the output layer, and the sequence's keys.
    kv_bytes = sum(store.page_bytes for store in runner.stores) / 16 * (asked.prompt + asked.tokens / 2)
    limit = bandwidth / (sum(weight.nbytes for weight in model.parameters()) + kv_bytes)
    hardware = torch.cuda.get_device_name(device) if is_cuda else "the CPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"Qwen3-{asked.model} in bf16 on {hardware} ({bandwidth / 1e9:.0f} GB/s); {runner.name}; {versions}")
    print(f"One stream: {one:.0f} tokens/s, {one / theirs:.2f}x generate's {theirs:.0f}; the goal is 5x")
    print(f"Bandwidth: {one / limit:.0%} of the limit of {limit:.0f} tokens/s; the goal is 70% at 4B")
    print(f"{STREAMS} streams: {many:.0f} tokens/s, {many / one:.1f}x one stream; the goal is 30x")
    if has_failed := is_cuda and not runner.graphs.is_on:
        print(f"NO CUDA graphs: {runner.graphs.why_none}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
