"""How far a precision is from transformers in float32: the mean KL divergence of the next token, over some prose.

python benchmarks/quality.py [MODEL] [--precision int8 int4] [--depth 0 3000] [--gguf FILE ...] [--text FILE]

At a depth, the prose follows that many tokens of the manual. A GGUF file of the same model is widened to float32 and
run in transformers, which leaves out llama.cpp's rounding of activations, and so flatters it. That needs the `gguf`
package, and a model of Llama's layout.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.loading import load_runner
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.runners.base import Runner, run_alone
from despina_backends.llm.tokenizer import load_tokenizer

PROSE = Path(__file__).with_name("prose.txt")
MANUAL = Path(__file__).parents[1] / "docs/api.md"
CHUNK_TOKENS = 128


@torch.inference_mode()
def torch_logprobs(model: torch.nn.Module, token_ids: list[int], depth: int) -> torch.Tensor:
    return model(torch.tensor([token_ids]), logits_to_keep=len(token_ids) - depth).logits[0].log_softmax(-1)


def own_logprobs(runner: Runner, token_ids: list[int], depth: int) -> torch.Tensor:
    rows = []
    for start in range(0, len(token_ids), CHUNK_TOKENS):
        piece = token_ids[start : start + CHUNK_TOKENS]
        rows.append(run_alone(runner, start, piece, min(len(piece), max(0, start + len(piece) - depth))))
    return torch.from_numpy(np.concatenate(rows)).log_softmax(-1)


@torch.no_grad()
def take_gguf_weights(model: torch.nn.Module, file: Path) -> None:
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    pairs = model.model.layers[0].self_attn.head_dim // 2
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # The file has the two rows of each rotation together.
            weight = weight.unflatten(0, (-1, pairs, 2)).transpose(1, 2)
        parameter.copy_(weight.reshape(parameter.shape))


def divergences(
    model: str, precisions: list[str], text: str, depths: list[int], files: list[Path]
) -> Iterator[tuple[str, int, float, float]]:
    """For each form of the model and each depth, the mean KL divergence and the share of equal top tokens."""
    checkpoint = find_checkpoint(model)
    tokenizer = load_tokenizer(checkpoint)
    manual, prose = tokenizer.encode(MANUAL.read_text()).ids, tokenizer.encode(text).ids
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    expected = {depth: torch_logprobs(reference, manual[:depth] + prose, depth) for depth in depths}

    def compare(name, logprobs, runner):
        for depth, exact in expected.items():
            found = logprobs(runner, manual[:depth] + prose, depth)
            kl = (exact.exp() * (exact - found)).sum(-1).mean()
            yield name, depth, float(kl), float((exact.argmax(-1) == found.argmax(-1)).float().mean())

    for file in files:
        take_gguf_weights(reference, file)
        yield from compare(file.name, torch_logprobs, reference)
    del reference
    for precision in precisions:
        yield from compare(
            precision, own_logprobs, load_runner(checkpoint, EngineOptions(checkpoint="", precision=precision))
        )


def divergence(model: str, precision: str, text: str, depth: int = 0) -> float:
    return next(divergences(model, [precision], text, [depth], []))[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precision", nargs="+", default=["int8"])
    parser.add_argument("--depth", nargs="+", type=int, default=[0])
    parser.add_argument("--gguf", nargs="+", type=Path, default=[])
    parser.add_argument("--text", type=Path, default=PROSE)
    asked = parser.parse_args()
    for name, depth, kl, same in divergences(
        asked.model, asked.precision, asked.text.read_text(), asked.depth, asked.gguf
    ):
        print(f"{name}, {depth} tokens deep: mean KL {kl:.4f}, same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
