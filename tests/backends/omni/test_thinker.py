"""An omni checkpoint's thinker is a text model like any other."""

import numpy as np
import pytest
import torch

from despina_backends import registry
from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.weight_size import WeightSize, measure_weights
from support.engines import Run, running_engine
from support.omni_checkpoints import IDS, load_omni
from support.quantized import write_quantized

PROMPT = list(range(20, 70))


@pytest.mark.parametrize(
    ("options", "runner"),
    [({}, "onnxruntime+kernels"), pytest.param({"runner": "torch"}, "torch", marks=pytest.mark.slow)],
)
def test_it_writes_what_transformers_writes(tiny_omni, family, options, runner):
    with running_engine(tiny_omni(family), precision="fp32", **options) as engine:
        assert engine.describe().runner.startswith(runner)
        run = Run(engine, PROMPT, max_tokens=12, logprobs=0)
        token_ids = torch.tensor([PROMPT + run.token_ids()])
    with torch.inference_mode():
        logits = load_omni(tiny_omni(family)).thinker(token_ids).logits[0, len(PROMPT) - 1 : -1]
    np.testing.assert_allclose([each.logprob for each in run.tokens()], logits.log_softmax(-1).amax(-1), atol=5e-3)


def test_its_end_its_context_and_its_size_are_its_own(tiny_omni, family):
    whole, mute = (find_checkpoint(str(tiny_omni(family, talker))) for talker in (True, False))
    assert TextModel.read(whole).eos_ids == {IDS["im_end"]}
    assert (whole.text_config()["hidden_size"], whole.context_length()) == (64, 2048)
    thinker = load_omni(mute.folder).thinker
    own = sum(each.numel() for part in (thinker.get_decoder(), thinker.lm_head) for each in part.parameters())
    assert measure_weights(whole) == measure_weights(mute) == WeightSize(own)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["auto", "torch"])
def test_a_quantized_one_gives_what_its_values_give(tiny_omni, family, tmp_path, runner):
    quantized, plain = write_quantized(tiny_omni(family, False), tmp_path, "fp8 tensors")
    assert registry.kind_of(str(quantized)).name == "audio"
    with running_engine(quantized, precision="fp32", runner=runner) as engine:
        scored = Run(engine, PROMPT, max_tokens=0, prompt_logprobs=0).events[1]
    with torch.inference_mode():
        expected = load_omni(plain).thinker(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    found = [each.logprob for each in scored.tokens[1:]]
    np.testing.assert_allclose(found, expected[range(len(expected)), PROMPT[1:]], atol=0.01)


def test_a_download_has_the_files_of_a_tokenizer_that_comes_in_parts(tiny_omni, hub):
    folder = tiny_omni("qwen3_omni_moe", False)
    hub.publish(folder)
    assert {path.name for path in find_checkpoint("qwen/omni").folder.iterdir()} == {
        each.name for each in folder.iterdir()
    }
