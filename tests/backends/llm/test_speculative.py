"""Drafts change how many steps a reply takes, and nothing else."""

import random
import shutil
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_backends.llm.draft_model import DraftModel
from despina_backends.llm.speculative import NgramProposer, PassCost
from despina_wire.errors import SetupError
from support.checkpoints import DEFAULT, SMALL, sentencepiece_tokenizer
from support.engines import Run, running_engine
from support.scripted import COST, ScriptedRunner, scripted_engine
from support.servers import serving

TEXT = "The red fox ran to the old mill. The blue hen sat on the new gate.\n"


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3, "frequency_penalty": 0.1, "n": 2}])
def test_tokens_are_the_same_with_and_without_drafts(small, tokenizer, sampling):
    runs = []
    for draft_tokens in (0, 15):
        with running_engine(small.folder, precision="fp32", draft_tokens=draft_tokens) as engine:
            runs.append(Run(engine, tokenizer.encode(TEXT * 3).ids, max_tokens=40, ignore_eos=True, **sampling))
            assert runs[-1].usage.completion_tokens == 40 * sampling.get("n", 1)
    assert runs[0].token_ids() == runs[1].token_ids()
    assert runs[0].usage.drafted_tokens == 0 < runs[1].usage.accepted_drafts <= runs[1].usage.drafted_tokens


class ChainRunner(ScriptedRunner):
    """A Markov chain over tokens 100 to 102, whose likely path is just what a draft would guess."""

    PROBABILITIES = np.array([[0.1, 0.8, 0.1], [0.05, 0.15, 0.8], [0.7, 0.2, 0.1]])

    def _run(self, chunk):
        logits = np.full((chunk.num_logits, self.vocab_size), -60, np.float32)
        logits[:, 100:103] = np.log(self.PROBABILITIES[np.array(chunk.token_ids[-chunk.num_logits :]) - 100])
        return logits


@pytest.mark.slow
def test_sampling_with_drafts_follows_the_models_distribution(text_model):
    engine = scripted_engine(ChainRunner(None, context_length=4096), text_model)
    run = Run(engine, [100], temperature=1, seed=0, max_tokens=4000)
    tokens = np.array(run.token_ids()) - 100
    engine.close()
    counts = np.zeros((3, 3))
    np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
    expected = counts.sum(1, keepdims=True) * ChainRunner.PROBABILITIES
    assert ((counts - expected) ** 2 / expected).sum() < 22.5  # Exceeded once in a thousand, at six degrees of freedom.
    assert run.usage.drafted_tokens > run.usage.accepted_drafts > 1000


def test_a_draft_continues_the_earlier_occurrence_and_runs_on_into_itself():
    assert [token for token, _ in NgramProposer([*range(20), 99, *range(9)]).propose(4)] == [9, 10, 11, 12]
    assert [token for token, _ in NgramProposer([7, 8] * 8).propose(5)] == [7, 8, 7, 8, 7]
    assert NgramProposer(list(range(30))).propose(4) == []


@pytest.mark.parametrize("edit", [[99, 10], [99, 11], [99, 98, 12], [12]], ids=["put in", "swapped", "two", "left out"])
def test_a_draft_returns_to_its_source_after_an_edit(edit):
    token_ids = [*range(30), 50, *range(10)]
    proposer = NgramProposer(token_ids)
    proposer.propose(3)
    token_ids += edit
    draft = proposer.propose(3)
    assert [token for token, _ in draft] == [edit[-1] + 1, edit[-1] + 2, edit[-1] + 3]
    assert draft[0][1] > 0.5


@given(st.lists(st.integers(0, 3), min_size=2, max_size=80))
def test_probabilities_fall_along_a_draft_of_tokens_that_were_seen(reply):
    token_ids = reply[:1]
    proposer = NgramProposer(token_ids)
    for token in reply[1:]:
        token_ids.append(token)
        draft = proposer.propose(6)
        assert {token for token, _ in draft} <= set(token_ids)
        assert all(1 >= earlier >= later > 0 for (_, earlier), (_, later) in pairwise(draft))


def test_drafts_back_off_when_they_miss():
    token_ids, rng = [1, 2], random.Random(0)
    proposer, probabilities = NgramProposer(token_ids), []
    for _ in range(30):
        token_ids += [rng.randrange(100, 10**6), rng.randrange(100, 10**6), 1, 2]
        probabilities.append(max((probability for _, probability in proposer.propose(4)), default=0))
    assert probabilities[0] > 0.2 and probabilities[-1] == 0


def test_a_full_batch_gets_no_doubtful_drafts(text_model):
    def drafted(num_choices):
        runner = ScriptedRunner(lambda seen: 100 + len(seen) % 3, num_slots=32)
        engine = scripted_engine(runner, text_model)
        usage = Run(engine, [100, 101, 102, 100], n=num_choices, max_tokens=6).usage
        engine.close()
        return usage.drafted_tokens / num_choices

    assert drafted(1) > 0 == drafted(32)


def novel(seen):
    """A token that depends on all before it, and that no n-gram can guess."""
    return 100 + hash(tuple(seen)) % 40_000


def drafting_engine(text_model, guess, context_length=512, **options):
    target, draft = ScriptedRunner(novel), ScriptedRunner(guess, context_length=context_length)
    draft_model = DraftModel(draft, PassCost(0.5, 0.01, 0.02), target, COST)
    return closing(scripted_engine(target, text_model, draft_model, **options))


@pytest.mark.parametrize(("context_length", "wrong_every"), [(512, 999), (70, 999), (512, 7)])
def test_a_draft_model_sees_what_the_target_sees_in_a_batch_and_after_a_cached_prefix(
    text_model, context_length, wrong_every
):
    def mostly_right(seen):
        return novel(seen) if len(seen) % wrong_every else 5

    def continued(prompt):
        token_ids = list(prompt)
        for _ in range(40):
            token_ids.append(novel(token_ids))
        return token_ids[len(prompt) :]

    prompts = [list(range(200, 200 + length)) for length in (1, 16, 45)]
    with drafting_engine(text_model, mostly_right, context_length, step_tokens=32) as engine:
        for later in ([], [9]):
            prompts = [[*prompt, *continued(prompt)[:9], *later] if later else prompt for prompt in prompts]
            runs = [Run(engine, prompt, max_tokens=40) for prompt in prompts]
            assert [run.token_ids() for run in runs] == list(map(continued, prompts))
            assert runs[0].usage.accepted_drafts > 15
            assert all(run.usage.accepted_drafts == run.usage.drafted_tokens for run in runs) == (wrong_every == 999)
        assert runs[-1].usage.cached_tokens == 45 + 9


def test_a_draft_model_that_is_never_right_is_soon_asked_for_little(text_model):
    with drafting_engine(text_model, lambda _: 5) as engine:
        first, _, last = (Run(engine, [start], max_tokens=200).usage for start in (7, 8, 9))
    assert first.accepted_drafts == 0 and last.drafted_tokens < 200 < first.drafted_tokens


@pytest.mark.parametrize(
    ("salt", "options", "is_used"), [("", {}, True), ("b", {}, False), ("", {"prefix_cache_mb": 0}, False)]
)
def test_earlier_replies_give_drafts_but_only_where_a_prefix_could_be_shared(text_model, salt, options, is_used):
    with closing(scripted_engine(ScriptedRunner(lambda seen: 100 + len(seen)), text_model, **options)) as engine:
        assert Run(engine, [7], max_tokens=30).usage.drafted_tokens == 0
        usage = Run(engine, [8], max_tokens=30, cache_salt=salt).usage
    assert usage.accepted_drafts > 15 if is_used else usage.drafted_tokens == 0


def test_a_cost_goes_through_the_times_that_were_measured():
    assert list(map(PassCost.fitted([50, 56, 110]).of, (1, 4, 16))) == pytest.approx([50, 56, 110])
    assert PassCost.fitted([50, 45, 40]).of(2) > 50 and PassCost.fitted([50, 900, 5000]).of(2) < 100


def test_a_draft_model_of_another_vocabulary_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    sentencepiece_tokenizer().save(str(other / "tokenizer.json"))
    (other / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(SetupError, match="another vocabulary"), running_engine(tiny("qwen3"), draft_model=str(other)):
        pass


@pytest.mark.slow
def test_a_server_with_a_draft_model_gives_the_same_tokens(tokenizer):
    prompt, sampling = tokenizer.encode("The capital of France is").ids, {"max_tokens": 40, "ignore_eos": True}
    with running_engine(DEFAULT, draft_tokens=0) as engine:
        expected = [Run(engine, prompt, temperature=heat, seed=1, **sampling).token_ids() for heat in (0, 0.7)]
    with serving(DEFAULT, "--draft-model", SMALL) as server:
        for heat, token_ids in zip((0, 0.7), expected, strict=True):
            reply = server.complete(prompt, temperature=heat, seed=1, return_token_ids=True, **sampling).json()
            assert reply["choices"][0]["token_ids"] == token_ids and reply["timings"]["draft_n_accepted"] > 0
