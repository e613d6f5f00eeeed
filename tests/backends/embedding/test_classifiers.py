"""Each kind of classifier and reranker, against transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from despina_backends import registry
from despina_backends.embedding.config import load_embedding_config
from despina_backends.embedding.network import Network, skip_unread_tokens
from despina_wire.embedding import ClassifyRequest, ScoreRequest
from despina_wire.errors import RequestError, SetupError
from support.classifiers import (
    CLASSIFIERS,
    MAX_TOKENS,
    open_classifier,
    probs,
    results,
    scores,
    write_causal_reranker,
    write_classifier,
)

pytestmark = pytest.mark.slow

QUERY = "Which animal purrs?"
DOCUMENTS = ["Cats purr.", "Dogs do.", "A somewhat longer Sentence, with commas.", "a [SEP] b [PAD]", "Café, 東京", ""]
LONG = " ".join(map(str, range(400)))


def logits(folder, *columns, **options):
    """Each text or pair alone."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side=options.pop("side", "right"))
    rows = (tokenizer(*([text] for text in row), return_tensors="pt", **options) for row in zip(*columns, strict=True))
    with torch.no_grad():
        return torch.cat([model(**row).logits for row in rows])


def assert_close(found, expected, atol=1e-3):
    np.testing.assert_allclose(found, expected, atol=atol)


def amend(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    reference = write_causal_reranker(folder := tmp_path_factory.mktemp("causal"))
    with open_classifier(folder) as engine:
        yield folder, engine, reference


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_each_architecture_gives_transformers_logits(tmp_path, kind):
    assert registry.kind_of(str(write_classifier(tmp_path, kind))).name == "classification"
    documents, texts = [*DOCUMENTS, LONG], DOCUMENTS[:-1]
    with open_classifier(tmp_path) as engine:
        found = scores(engine, QUERY, documents, activation="none", cuts_documents=True)
        assert_close(found, logits(tmp_path, [QUERY] * len(documents), documents, truncation=True)[:, 0])
        assert_close(probs(engine, texts), logits(tmp_path, texts).sigmoid())
        assert np.ptp(found) > 0.1
        assert engine.describe().runner == ("torch" if kind == "bart" else "graph")


@pytest.mark.parametrize(("options", "atol"), [({"runner": "torch"}, 1e-3), ({"precision": "fp16"}, 0.02)])
def test_torch_and_the_export_give_the_same(bert, options, atol):
    with open_classifier(bert, **options) as engine:
        assert {engine.describe().runner, engine.describe().precision} >= set(options.values())
        found = scores(engine, QUERY, DOCUMENTS, activation="none")
    assert_close(found, logits(bert, [QUERY] * len(DOCUMENTS), DOCUMENTS)[:, 0], atol)


def test_the_last_layer_skips_the_tokens_that_are_not_read(bert):
    network = Network(load_embedding_config(str(bert))).eval().requires_grad_(False)
    skip_unread_tokens(network, {"token_ids": torch.arange(1, 15).view(2, 7), "mask": torch.ones(2, 7, dtype=int)})
    changed = [name for name, module in network.named_modules() if type(module).__name__ == "_FirstTokenLinear"]
    parts = ["attention.self.query", "attention.output.dense", "intermediate.dense", "output.dense"]
    assert changed == [f"encoder.bert.encoder.layer.1.{part}" for part in parts]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_is_cut_as_its_tokenizer_cuts_it(bert, side):
    words = LONG.split()
    sizes = [(3, 40), (40, 3), (8, 40), (9, 40), (9, 9), (30, 30), (31, 30), (30, 31), (8, 9), (20, 0)]
    queries, documents = ([" ".join(words[at : at + size[at]]) for size in sizes] for at in (0, 1))
    with open_classifier(bert) as engine:
        for limit in (20, 21):
            fields = {"truncate_prompt_tokens": limit, "truncation_side": side, "activation": "none"}
            found = results(engine, ScoreRequest(queries=queries, documents=documents, **fields))
            expected = logits(bert, queries, documents, truncation=True, max_length=limit, side=side)
            assert_close([each.score for each in found], expected[:, 0])
            assert [each.is_truncated for each in found] == [sum(size) + 3 > limit for size in sizes]


@pytest.mark.parametrize(
    ("settings", "activate"),
    [
        ({}, lambda x: x.softmax(1)),
        ({"problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"problem_type": "regression"}, lambda x: x),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, torch.tanh),
    ],
)
def test_the_activation_is_the_checkpoints(tmp_path, settings, activate):
    write_classifier(tmp_path, num_labels=3, id2label={0: "a", 1: "b", 2: "c"}, **settings)
    expected = logits(tmp_path, DOCUMENTS[:-1])
    with open_classifier(tmp_path, runner="torch") as engine:
        found = results(engine, ClassifyRequest(input=DOCUMENTS[:-1]))
        assert_close([each.probs for each in found], activate(expected))
        assert [each.label for each in found] == ["abc"[index] for index in expected.argmax(1)]
        assert engine.describe().lacks_jobs == ["score"]
        with pytest.raises(RequestError, match="has 3 labels"):
            scores(engine, QUERY, DOCUMENTS)


def test_what_sentence_transformers_saves_is_read(bert, tmp_path):
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    CrossEncoder(str(bert), max_length=64, activation_fn=torch.nn.Tanh(), **prompts).save(
        str(tmp_path), create_model_card=False
    )
    assert registry.kind_of(str(tmp_path)).name == "classification"
    with open_classifier(tmp_path, runner="torch") as engine:
        found = scores(engine, QUERY, [*DOCUMENTS, LONG], cuts_documents=True)
    assert_close(found, CrossEncoder(str(tmp_path)).predict([(QUERY, each) for each in [*DOCUMENTS, LONG]]))


def test_a_cross_encoder_of_pooling_and_dense_modules(bert, tmp_path):
    last = Dense(16, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    modules = [Transformer(str(bert)), Pooling(32, "cls"), Dense(32, 16), LayerNorm(16), last]
    (reference := CrossEncoder(modules=modules, device="cpu")).save(str(tmp_path), create_model_card=False)
    with open_classifier(tmp_path) as engine:
        assert_close(scores(engine, QUERY, DOCUMENTS), reference.predict([(QUERY, each) for each in DOCUMENTS]))


def test_pickled_weights_are_read(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "copy")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert registry.prepare(str(folder), ["score"], {"runner": "torch"}).weight_bytes > 4 * 32 * 30522
    with open_classifier(folder) as engine:
        assert_close(probs(engine, DOCUMENTS[:2]), logits(bert, DOCUMENTS[:2]).sigmoid())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 3}, r"its weights lack bert\.encoder\.layer\.2"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "code of its own"),
        ({"sbert_ce_default_activation_function": "own.Sigmoid"}, "its activation is own.Sigmoid"),
    ],
)
def test_what_would_give_other_scores_is_refused(bert, tmp_path, change, cause):
    amend(shutil.copytree(bert, tmp_path / "copy") / "config.json", change)
    with pytest.raises(SetupError, match=cause):
        open_classifier(tmp_path / "copy")


def test_a_causal_reranker_answers_at_the_end_of_its_prompt(causal):
    folder, engine, reference = causal
    assert registry.kind_of(str(folder)).name == "classification"
    assert (engine.describe().runner, engine.describe().lacks_jobs) == ("graph", ["classify"])
    documents = [*DOCUMENTS, LONG]
    pairs = [(QUERY, each) for each in documents]
    found = scores(engine, QUERY, documents, cuts_documents=True, activation="none")
    assert_close(found, reference.predict(pairs, activation_fn=torch.nn.Identity()))
    told = scores(engine, QUERY, documents, cuts_documents=True, instruction="Find pets")
    assert_close(told, reference.predict(pairs, prompt="Find pets"))
    assert np.ptp(found) > 0.1


def test_a_causal_reranker_honours_the_fields_for_texts_and_its_template(causal):
    _, engine, reference = causal
    found = scores(engine, QUERY, [LONG], max_tokens_per_query=2, max_tokens_per_doc=3)
    assert_close(found, reference.predict([("Which animal", "0 1 2")]))
    found = scores(engine, QUERY, ["a"], chat_template_kwargs={"ending": "So", "instruction": "Go"})
    variables = {"chat_template": {"ending": "So", "add_generation_prompt": True}}
    assert_close(found, reference.predict([(QUERY, "a")], prompt="Go", processing_kwargs=variables))


@pytest.mark.parametrize(
    ("query", "fields", "param"),
    [
        (QUERY, {}, "documents[0]"),
        ("word " * MAX_TOKENS, {"cuts_documents": True}, "queries"),
        ("word " * MAX_TOKENS, {"truncate_prompt_tokens": -1}, "queries"),
        (QUERY, {"truncate_prompt_tokens": 10}, "truncate_prompt_tokens"),
        (QUERY, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_causal_reranker_never_loses_its_query_or_its_prompt(causal, query, fields, param):
    with pytest.raises(RequestError) as caught:
        scores(causal[1], query, [LONG], **fields)
    assert (caught.value.event.status, caught.value.event.param) == (400, param)


def test_a_template_that_drops_the_document_is_refused(causal, tmp_path):
    folder = shutil.copytree(causal[0], tmp_path / "copy")
    (folder / "chat_template.jinja").write_text("{% for m in messages if m.role == 'query' %}{{ m }}{% endfor %}")
    with pytest.raises(SetupError, match="roles 'query' and 'document'"):
        open_classifier(folder, runner="torch")
