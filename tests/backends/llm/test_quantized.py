"""A quantized checkpoint gives what transformers gives for its dequantized weights."""

import numpy as np
import pytest

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.models.graph import find_graph
from despina_backends.llm.weight_size import measure_weights
from despina_backends.runtime.spec import WEIGHTS_FILE
from support.checkpoints import load_reference, reference_logprobs, write_tiny
from support.engines import Run, running_engine
from support.quantized import write_quantized
from support.servers import serving

PROMPT = list(range(3, 250, 7))
SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 320, "initializer_range": 0.05}
CLOSE = 0.07
"""A mean error of log-probabilities. Rounding these weights to four bits makes one of 0.12 to 0.25."""


def written(folder, kind, name):
    """A quantized checkpoint, and the log-probabilities of the prompt."""
    quantized, plain = write_quantized(write_tiny(kind, folder / "original", **SIZES), folder, name)
    return quantized, reference_logprobs(load_reference(plain), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


def logprobs(folder, precision):
    with running_engine(folder, precision=precision) as engine:
        assert engine.describe().runner == "onnxruntime+kernels"
        scored = Run(engine, PROMPT, max_tokens=0, prompt_logprobs=0).events[1]
    return np.array([token.logprob for token in scored.tokens[1:]])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen3", "gptq short last group"),
        ("qwen3_moe", "fp8 blocks"),
        slow("gpt_oss", "mxfp4"),
        slow("mixtral", "gptq desc_act"),
        slow("qwen3_5_text", "awq"),
        slow("llama", "int-quantized"),
        slow("gemma3_text", "float-quantized"),
        slow("qwen2", "pack-quantized with zeros and order"),
    ],
)
def test_each_format_is_exact_in_fp32_and_close_and_small_by_default(tmp_path, kind, name):
    folder, expected = written(tmp_path, kind, name)
    np.testing.assert_allclose(logprobs(folder, "fp32"), expected, rtol=0, atol=0.005)
    assert np.abs(logprobs(folder, None) - expected).mean() < CLOSE
    held = (find_graph(Checkpoint(folder), None).folder / WEIGHTS_FILE).stat().st_size
    assert held == pytest.approx(measure_weights(Checkpoint(folder)).bytes_in("int8", keeps_codes=True), rel=0.2)


@pytest.mark.slow
def test_a_server_takes_a_quantized_checkpoint(tmp_path):
    folder, expected = written(tmp_path, "qwen3", "awq")
    with serving(folder) as server:
        reply = server.client.completions.create(model="default", prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
    assert np.abs(reply.choices[0].logprobs.token_logprobs[1:] - expected).mean() < CLOSE
