"""The input processor and the engine with no Triton, on the tiny translators."""

import json
import queue
import shutil
from contextlib import ExitStack, closing
from itertools import product

import pytest
import torch

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.options import EngineOptions, PromptOptions
from despina_backends.seq2seq.engine import load_seq2seq_engine
from despina_backends.seq2seq.input_processor import Seq2SeqInputProcessor
from despina_wire.errors import RequestError, SetupError
from despina_wire.events import Accepted, Delta, Done, Failed
from despina_wire.requests import CompletionRequest
from support.jobs import submit

TEXTS = ["the river runs past the mill", "bread and salt", "a long road goes over the hills to the sea"]
ENDLESS = {"prompt": ["a"] * 2000, "ignore_eos": True}


class Served:
    """The events of all its requests come through one queue, in the engine's order."""

    def __init__(self, folder, **options):
        checkpoint = find_checkpoint(str(folder))
        self._processor = Seq2SeqInputProcessor(checkpoint, PromptOptions(checkpoint=""))
        self._engine = load_seq2seq_engine(checkpoint, EngineOptions(checkpoint="", threads=1, **options))
        self._events = queue.SimpleQueue()
        self.close = self._engine.close

    def submit(self, name, **fields):
        task = self._processor.task(CompletionRequest(**{"prompt": TEXTS[:1], "return_token_ids": True} | fields))
        return submit(self._engine, task, lambda events: [self._events.put((name, event)) for event in events]).cancel

    def until(self, kind):
        events = [self._events.get(timeout=120)]
        while not isinstance(events[-1][1], kind):
            events.append(self._events.get(timeout=120))
        return events

    def deltas(self, **fields):
        self.submit("", **fields)
        *events, last = [event for _, event in self.until(Done | Failed)]
        assert isinstance(last, Done), last
        return [event for event in events if isinstance(event, Delta)]

    def token_ids(self, **fields):
        choices = {}
        for delta in self.deltas(**fields):
            choices.setdefault(delta.choice, []).extend(token.id for token in delta.tokens)
        return [choices[index] for index in range(len(choices))]


@pytest.fixture
def serve(m2m):
    with ExitStack() as stack:
        yield lambda folder=m2m.folder, **options: stack.enter_context(closing(Served(folder, **options)))


def test_every_rule_for_beams_gives_the_hypotheses_of_transformers(serve, m2m):
    served, french, outcomes = serve(), m2m.tokenizer.get_lang_id("fr"), {}
    for text, penalty, early in product(TEXTS, [-1.0, 0.0, 1.0, 2.5], [False, True, "never"]):
        search = {"num_beams": 4, "length_penalty": penalty, "early_stopping": early}
        found = served.token_ids(prompt=[text], src_lang="de", tgt_lang="fr", max_tokens=20, n=4, **search)
        prompt = m2m.encode(text, "de")
        assert found == m2m.generate(prompt, 20, forced_bos_token_id=french, num_return_sequences=4, **search), search
        outcomes.setdefault(early, []).append(found)
    assert outcomes[True] != outcomes[False] != outcomes["never"]


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 3.0}, {"repetition_penalty": 3.0}),
        ({"min_tokens": 19}, {"min_new_tokens": 19}),
        ({"logit_bias": {7: 8.0}}, {"sequence_bias": {(7,): 8.0}}),
    ],
)
def test_adjusted_scores_give_the_tokens_of_transformers(serve, m2m, num_beams, ours, theirs):
    served, request = serve(), {"prompt": TEXTS, "max_tokens": 20, "num_beams": num_beams}
    expected = [m2m.generate(m2m.encode(text, "en"), 20, num_beams=num_beams, **theirs)[0] for text in TEXTS]
    assert served.token_ids(**request, **ours) == expected != served.token_ids(**request)


def test_a_beam_ends_at_a_stop_token_and_may_ignore_the_models_own(serve):
    served = serve()
    (delta,) = served.deltas(num_beams=2, max_tokens=9, stop_token_ids=[7], logit_bias={7: 100}, min_tokens=3)
    assert (len(delta.tokens), delta.finish_reason, delta.stop_reason) == (4, "stop", 7)
    (delta,) = served.deltas(num_beams=2, max_tokens=9, logit_bias={2: 100}, ignore_eos=True)
    assert (len(delta.tokens), delta.finish_reason) == (9, "length")


def test_the_shortest_replies_still_give_every_choice(serve, m2m):
    served, search = serve(), {"num_beams": 3, "n": 2, "tgt_lang": "fr"}
    assert served.token_ids(max_tokens=0, **search) == [[], []]
    assert served.token_ids(max_tokens=1, **search) == [[m2m.tokenizer.get_lang_id("fr")]] * 2


def test_sampled_choices_keep_their_own_past_as_others_end(serve):
    request = {"n": 7, "temperature": 1.0, "seed": 3, "max_tokens": 30, "tgt_lang": "fr"}
    together = serve(max_sequences=4).token_ids(**request)
    assert together == serve(max_sequences=1).token_ids(**request)
    assert len(set(map(len, together))) > 2


@pytest.mark.parametrize("legacy", [False, True])
def test_nllb_puts_its_languages_where_transformers_does(serve, nllb, tmp_path, legacy):
    folder = shutil.copytree(nllb.folder, tmp_path / "model")
    edit(folder / "tokenizer_config.json", legacy_behaviour=legacy)
    served, reference = serve(folder), type(nllb)(folder)
    prompt, french = reference.encode(TEXTS[0], "deu_Latn"), reference.tokenizer.convert_tokens_to_ids("fra_Latn")
    found = served.token_ids(src_lang="deu_Latn", tgt_lang="fra_Latn", num_beams=2, max_tokens=12)
    assert found == reference.generate(prompt, 12, forced_bos_token_id=french, num_beams=2)
    served.submit("", src_lang="deu_Latn")
    assert served.until(Accepted)[-1][1].prompts[0].token_ids == prompt
    with pytest.raises(RequestError, match=r"'tgt_lang'.*fra_Latn"):
        served.submit("", tgt_lang="fr")


def test_a_checkpoint_may_name_its_target_language(serve, m2m, tmp_path):
    folder, german = shutil.copytree(m2m.folder, tmp_path / "model"), m2m.tokenizer.get_lang_id("de")
    edit(folder / "generation_config.json", forced_bos_token_id=german)
    served = serve(folder)
    assert served.token_ids(max_tokens=1) == [[german]] != served.token_ids(max_tokens=1, tgt_lang="fr")
    with pytest.raises(RequestError, match="stop_token_ids"):
        served.submit("", stop_token_ids=[german])


def test_a_short_request_passes_a_long_one_which_ends_when_cancelled(serve):
    served = serve()
    cancel = served.submit("long", **ENDLESS)
    served.submit("short", max_tokens=3)
    assert served.until(Done)[-1][0] == "short"
    cancel()
    name, event = served.until(Done | Failed)[-1]
    assert (name, event.status) == ("long", 499)


def test_the_queue_is_bounded_and_goes_by_priority(serve):
    served = serve(max_sequences=1, max_queued=3)
    cancel_running = served.submit("long", **ENDLESS)
    served.until(Delta)
    served.submit("later", max_tokens=1)
    served.submit("urgent", max_tokens=9, priority=-1)
    cancel_waiting = served.submit("gone", priority=-2)
    with pytest.raises(RequestError) as refusal:
        served.submit("extra")
    assert refusal.value.event.status == 429
    cancel_waiting()
    cancel_running()
    assert [served.until(Done | Failed)[-1][0] for _ in range(4)] == ["gone", "long", "urgent", "later"]
    assert served.deltas(max_tokens=1)


def test_requests_wait_for_cache_and_one_that_can_never_fit_is_refused(serve):
    """A token takes 512 bytes, so there is room for 2,048."""
    served = serve(kv_cache_mb=1)
    with pytest.raises(RequestError, match="there are 2048"):
        served.submit("", num_beams=32)
    served.submit("first", n=16, ignore_eos=True)
    served.submit("second", n=16, prompt=[[5] * 60], max_tokens=1)
    assert served.until(Done)[-1][0] == "first"


def test_closing_ends_open_requests(serve):
    served = serve()
    served.submit("long", **ENDLESS)
    served.close()
    assert served.until(Done | Failed)[-1][1].status == 503


@pytest.mark.parametrize(
    ("options", "words"),
    [({"precision": "int8"}, "--precision"), ({"lora": "a=b"}, "--lora"), ({"context_length": 65}, "64 tokens")],
)
def test_a_flag_that_cannot_apply_is_refused(serve, options, words):
    with pytest.raises(SetupError, match=words):
        serve(**options)


def test_a_checkpoint_that_lacks_a_part_is_refused(serve, m2m, tmp_path):
    folder = shutil.copytree(m2m.folder, tmp_path / "model")
    weights = torch.load(folder / "pytorch_model.bin")
    del weights["model.encoder.layer_norm.weight"]
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"layer_norm\.weight"):
        serve(folder)
    (folder / "sentencepiece.bpe.model").unlink()
    with pytest.raises(SetupError, match=r"it has no tokenizer\.json"):
        serve(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_another_owner_waits_for_neither_rows_nor_priority(serve):
    served = serve(max_sequences=2)
    cancels = [served.submit("greedy", n=8, priority=-1000, owner="a", **ENDLESS) for _ in range(3)]
    served.until(Delta)
    served.submit("modest", max_tokens=3, owner="b")
    assert served.until(Done)[-1][0] == "modest"
    for cancel in cancels:
        cancel()
