"""Verify and time the torch runner on a GPU, against transformers' `generate`, on random weights of Qwen3.

python benchmarks/cuda_runner.py [--model 0.6B] [--device cuda:0] [--tokens 256]

It needs only torch, transformers and this checkout, and no network. The status is 1 if a check fails.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "python_backends"))
from despina_backends.llm.runners.chunk import Chunk, SamplingMetadata
from despina_backends.llm.runners.device.cuda_graphs import CudaRecorder
from despina_backends.llm.runners.device.runner import DeviceRunner, DeviceSlotStore
from despina_backends.llm.runners.device.static import StaticNetwork

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {"0.6B": (1024, 3072, 28, 16, 8), "4B": (2560, 9728, 36, 32, 8), "tiny": (64, 96, 2, 4, 2)}
STREAMS = (1, 8)
PROMPT_TOKENS = 64
GREEDY = SamplingMetadata(uniforms=(0.0,))
AIM = 5


def random_model(name: str, device: str) -> Any:
    sizes = dict(zip(_NAMES, MODELS[name], strict=True))
    vocab_size = 1000 if name == "tiny" else 151_936
    config = transformers.Qwen3Config(**sizes, head_dim=128, vocab_size=vocab_size, tie_word_embeddings=False)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def decode(
    runner: DeviceRunner, prompts: list[list[int]], count: int, logits: list[Any] | None = None
) -> list[list[int]]:
    """Greedily. `logits` gets each step's, as [streams, vocabulary]."""
    replies: list[list[int]] = [[] for _ in prompts]
    chunks = [Chunk(slot, 0, prompt, 1, sampling=GREEDY) for slot, prompt in enumerate(prompts)]
    for _ in range(count):
        rows = [row for (row,) in runner.run(chunks)]
        for reply, row in zip(replies, rows, strict=True):
            reply.append(row.sampled[1] if row.sampled else -1)
        if logits is not None:
            logits.append(torch.stack([torch.from_numpy(row.fetch()) for row in rows]))
        chunks = [Chunk(chunk.slot, chunk.stop, replies[chunk.slot][-1:], 1, sampling=GREEDY) for chunk in chunks]
    return replies


def verify(runner: DeviceRunner, model: Any, prompts: list[list[int]], count: int) -> bool:
    """Rounding makes replies part ways, so both are held against fp32 on the runner's own tokens."""
    steps: list[Any] = []
    replies, exact = decode(runner, prompts, count, steps), copy.deepcopy(model).float()
    ours, theirs, is_greedy = [], [], True
    for prompt, reply, found in zip(prompts, replies, torch.stack(steps, 1), strict=True):
        token_ids = torch.tensor([prompt + reply[:-1]], device=model.device)
        expected, rounded = (each(token_ids, logits_to_keep=count).logits[0].float().cpu() for each in (exact, model))
        ours.append(float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max()))
        theirs.append(float(((rounded - expected).norm(dim=1) / expected.norm(dim=1)).max()))
        is_greedy &= bool((found[range(count), reply] == found.amax(1)).all())
    is_right = is_greedy and all(own <= 2 * max(theirs) for own in ours)
    errors = f"logits within {max(ours):.2%} of fp32 (transformers in bf16: {max(theirs):.2%})"
    print(f"{len(prompts)} streams: {errors}; {'right' if is_right else 'WRONG'}")
    return is_right


def compare(runner: DeviceRunner, model: Any, prompts: list[list[int]], count: int, rounds: int) -> None:
    token_ids = torch.tensor(prompts, device=model.device)
    settings = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones_like(token_ids)}

    def rate(work: Callable[[], object]) -> float:
        """Both kinds of work end by bringing tokens to the host, which waits for the device."""
        began = time.perf_counter()
        work()
        return count * len(prompts) / (time.perf_counter() - began)

    works = (lambda: decode(runner, prompts, count), lambda: model.generate(token_ids, **settings).tolist())
    _warming, *pairs = [[rate(work) for work in works] for _ in range(1 + rounds)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios, aim = [own / other for own, other in pairs], f"; the aim is {AIM}x" * (len(prompts) == 1)
    spread = f"rounds {min(ratios):.2f} to {max(ratios):.2f}{aim}"
    print(f"{len(prompts)} streams: {ours:.0f} against {theirs:.0f} tokens/s, {ours / theirs:.2f}x ({spread})")


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="0.6B")
    parser.add_argument("--device", type=torch.device, default="cuda:0", help="cpu checks all but the CUDA graphs")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    device, is_cuda = str(asked.device), asked.device.type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu checks all but the CUDA graphs")
    model, own = random_model(asked.model, device), random_model(asked.model, device)
    own.set_attn_implementation("eager")
    network = StaticNetwork(own, CudaRecorder(own.device) if is_cuda else None)
    runner = DeviceRunner(
        network, DeviceSlotStore(network.shapes, max(STREAMS), 4 * PROMPT_TOKENS + asked.tokens, own.dtype, device)
    )
    hardware = torch.cuda.get_device_name(device) if is_cuda else "the CPU"
    print(
        f"Qwen3-{asked.model} in bf16 on {hardware}; torch {torch.__version__}, transformers {transformers.__version__}"
    )

    def prompts(*lengths: int) -> list[list[int]]:
        return [torch.randint(network.vocab_size, (length,)).tolist() for length in lengths]

    verdicts = [verify(runner, model, each, asked.tokens) for each in (prompts(PROMPT_TOKENS), prompts(3, 200, 17))]
    for streams in STREAMS:
        compare(runner, model, prompts(*[PROMPT_TOKENS] * streams), asked.tokens, asked.rounds)
    if is_cuda:
        print(f"{len(network.graphs)} CUDA graphs" if network.graphs else f"NO CUDA graphs: {network.why_no_graphs}")
    return int(not all(verdicts) or (is_cuda and not network.graphs))


if __name__ == "__main__":
    sys.exit(main())
