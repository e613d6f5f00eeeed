"""Which steps are recorded."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from despina_backends.llm.runners.device.cuda_graphs import CapturedGraphs
from despina_backends.llm.runners.device.paged import most_replayed_tokens


def test_a_recording_that_runs_out_of_memory_is_tried_again_but_not_in_every_step():
    tries = []

    def record(work):
        tries.append(work)
        if len(tries) == 1:
            raise torch.OutOfMemoryError
        return work

    graphs, inputs = CapturedGraphs(record, torch.device("cpu")), {"x": torch.ones(1, 2)}
    steps = [graphs.run("key", lambda: lambda given: [given["x"] * 2], inputs, 1) for _ in range(1100)]
    assert steps[:100] == [None] * 100
    assert steps[-1][0].tolist() == [[2, 2]] and len(tries) == 2


@pytest.mark.parametrize(("kind", "expected"), [("qwen3", 256), ("qwen3_moe", 2), ("gpt_oss", 1), ("mixtral", 0)])
def test_copies_of_experts_bound_a_recorded_step(kind, expected):
    """These configurations' defaults are the sizes of published models."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, num_hidden_layers=1), dtype=torch.bfloat16)
    assert most_replayed_tokens(model) == expected
