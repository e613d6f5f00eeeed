"""A checkpoint's own multi-token head, which transformers skips, against the same sum made of its modules."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from despina_backends.llm.draft_model import DraftModel
from despina_backends.llm.speculative import PassCost
from despina_wire.errors import SetupError
from support.checkpoints import load_reference, reference_greedy
from support.engines import Run, running_engine

PROMPT = list(range(700, 721))


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Its head is a copy of the layer with attention."""
    folder = shutil.copytree(tiny("qwen3_5_text"), tmp_path_factory.mktemp("head") / "model")
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(1)
    head = {
        f"mtp.layers.0.{name.partition('layers.1.')[2]}": tensors[name].clone() for name in tensors if ".1." in name
    }
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{name}.weight"] = 0.2 * torch.randn(64)
    save_file(tensors | head | {"mtp.fc.weight": 0.2 * torch.randn(64, 128)}, folder / "model.safetensors")
    return folder


@torch.inference_mode()
def head_logits(folder, model, token_ids, num_drafts):
    """For the last token. The last `num_drafts` are the head's own, and so are the hidden states before them."""
    tensors, decoder = load_file(folder / "model.safetensors"), model.model

    def norm(x, name):
        return torch.rms_norm(x, (64,), 1 + tensors[f"mtp.{name}.weight"], 1e-6)

    hidden = decoder(torch.tensor([token_ids[: len(token_ids) - num_drafts - 1]])).last_hidden_state
    for _ in range(num_drafts + 1):
        length = hidden.shape[1]
        embedded = decoder.embed_tokens(torch.tensor([token_ids[1 : length + 1]]))
        x = torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], -1)
        angles = decoder.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        last = norm(decoder.layers[1](x @ tensors["mtp.fc.weight"].T, angles, mask), "norm")[:, -1:]
        hidden = torch.cat([hidden, last], 1)
    return model.lm_head(last)[0, 0].numpy()


def test_the_head_drafts_from_the_decoders_states_and_changes_no_token(folder, monkeypatch):
    model, seen, best = load_reference(folder), [], DraftModel._best
    expected = reference_greedy(model, PROMPT, 20)

    def record(self, logits):
        """Every other step's first draft is made right."""
        (drafting,) = self._drafted
        token_ids = drafting.sequence.token_ids + drafting.chunk.token_ids[1:]
        seen.append((token_ids, len(drafting.levels), logits))
        is_right = not drafting.levels and len(token_ids) % 2
        return expected[len(token_ids) - len(PROMPT)] if is_right else best(self, logits)[0], 4

    monkeypatch.setattr(DraftModel, "_best", record)
    with running_engine(folder, precision="fp32", draft_tokens=3) as engine:
        draft_model = engine._setup.draft_model  # Drafts are to pay, whatever this machine measured.
        draft_model._cost, draft_model._target_cost = PassCost(1e-6, 1e-6, 1e-6), PassCost(1, 1e-6, 1e-6)
        run = Run(engine, PROMPT, max_tokens=20, ignore_eos=True)
        assert run.token_ids() == expected
    assert run.usage.accepted_drafts > 0 and {num_drafts for _, num_drafts, _ in seen} == {0, 1, 2}
    for token_ids, num_drafts, logits in seen:
        np.testing.assert_allclose(logits, head_logits(folder, model, token_ids, num_drafts), atol=2e-3)


def test_a_head_that_costs_more_than_it_can_gain_does_not_run(folder, monkeypatch):
    with running_engine(folder, precision="fp32") as engine:
        draft_model = engine._setup.draft_model
        draft_model._cost = draft_model._target_cost = PassCost(1, 0.1, 0.1)
        monkeypatch.setattr(draft_model._runner, "run", None)
        assert Run(engine, PROMPT, max_tokens=8, ignore_eos=True).usage.completion_tokens == 8


def test_a_draft_model_with_recurrent_layers_is_refused(tiny):
    with (
        pytest.raises(SetupError, match="cannot have a recurrent state"),
        running_engine(tiny("qwen3"), precision="fp32", draft_model=str(tiny("lfm2"))),
    ):
        pass
