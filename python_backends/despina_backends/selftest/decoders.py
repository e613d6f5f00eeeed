"""Hold a decoder's runner against transformers on the CPU. It needs only torch and transformers."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from despina_backends.llm.runners.base import Logits, Runner
from despina_backends.llm.runners.device.paged import paged_runner
from despina_backends.llm.runners.device.trial import decode, step_seconds
from despina_backends.selftest.checkpoints import DECODER, DELTA_NET, EXPERTS, LLAMA, random_model
from despina_backends.selftest.comparison import TOLERANCES, Comparison, Target

CONTEXT_LENGTH, NUM_SEQUENCES = 1280, 4

_SHAPE = DECODER | LLAMA | {"vocab_size": 1024, "max_position_embeddings": CONTEXT_LENGTH}
_HEAD = {"head_dim": 128}
"""As in published models, since a kernel is chosen by it."""
_MODELS = {
    "decoder": ("qwen3", _SHAPE | _HEAD),
    "experts": ("qwen3_moe", _SHAPE | _HEAD | EXPERTS),
    "recurrent": ("qwen3_5_text", _SHAPE | DELTA_NET),
}
_BATCHES = ((64,), (3, 1100, 17))
"""The lengths of prompts."""
_NEW_TOKENS = 16
_KV_BYTES = 64 << 20


def random_decoder(path: str) -> Any:
    return random_model(*_MODELS[path])


def in_torch(target: Target) -> Comparison:
    model, is_cuda = random_decoder(target.path), target.device != "cpu"
    own = deepcopy(model).to(target.device)
    dtype = torch.float16 if is_cuda and torch.cuda.get_device_capability(own.device) < (8, 0) else torch.bfloat16
    for weight in own.parameters():  # Not its buffers: rotary angles need their precision.
        weight.data = weight.data.to(dtype)
    own.set_attn_implementation("eager")
    runner = paged_runner(own, CONTEXT_LENGTH, NUM_SEQUENCES, _KV_BYTES)
    comparison = compare_decoder(runner, model)
    if is_cuda and target.path == "decoder" and runner.graphs.why_none:
        return replace(comparison, fault=f"it has no CUDA graphs, since {runner.graphs.why_none}")
    return comparison


def compare_decoder(runner: Runner, model: Any) -> Comparison:
    """Rounding makes replies part ways, so the model reads the runner's own tokens.

    A sequence's error is the median of its steps', since rounding alone can send one token to other experts.
    """
    random, errors, is_greedy = np.random.default_rng(0), [], True
    for lengths in _BATCHES:
        prompts, steps = [random.integers(runner.vocab_size, size=each).tolist() for each in lengths], list[Logits]()
        replies = decode(runner, prompts, _NEW_TOKENS, steps)
        for prompt, reply, found in zip(prompts, replies, np.stack(steps, 1), strict=True):
            expected = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=_NEW_TOKENS).logits[0].numpy()
            errors.append(np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
            is_greedy &= bool((found[range(_NEW_TOKENS), reply] == found.max(1)).all())
    return Comparison(
        ran_on=f"{runner.name}, {runner.precision}",
        error=float(np.max(errors)),
        tolerance=TOLERANCES[runner.precision],
        milliseconds=1000 * step_seconds(runner, NUM_SEQUENCES, 64, _NEW_TOKENS),
        work=f"a decode step of {NUM_SEQUENCES} sequences",
        fault="" if is_greedy else "it chose a token that was not the likeliest",
    )
