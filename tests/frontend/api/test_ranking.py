"""/v1/rerank, /score and /classify on a real reranker, classifier and embedder, in one server."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from despina_backends import registry
from support.classifiers import RERANKER, SENTIMENT
from support.embedders import MINILM
from support.servers import serving

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Naïve café in 東京 🙂 [SEP]\n",
    "",
    "Some 200,000 people live in Potsdam, near Berlin.",
]
LONG = "Berlin is a large city with many people in it. " * 80
REVIEWS = ["A superb film.", "Dull, and far too long.", "It is a film."]


@pytest.fixture(scope="module")
def ranker():
    for model in (RERANKER, SENTIMENT, MINILM):
        registry.kind_of(model).prepare(model, {})
    with serving(MINILM, RERANKER, SENTIMENT) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def predict():
    model = CrossEncoder(RERANKER, device="cpu")
    return lambda documents, query=QUERY, **options: model.predict([(query, each) for each in documents], **options)


def post(server, route, status=200, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == status, response.text
    return response.json()


def scored(server, **body):
    data = post(server, "/score", **body)["data"]
    assert [(each["index"], each["object"]) for each in data] == [(index, "score") for index in range(len(data))]
    return [each["score"] for each in data]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("route", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_documents_come_in_cross_encoders_order_with_scores_from_0_to_1(ranker, predict, route):
    reply = post(ranker, route, query=QUERY, documents=DOCUMENTS, request_id="7")
    expected = predict(DOCUMENTS, activation_fn=torch.nn.Sigmoid())
    order = np.argsort(-expected).tolist()
    assert [(each["index"], each["document"]) for each in reply["results"]] == [
        (index, {"text": DOCUMENTS[index]}) for index in order
    ]
    assert_close([each["relevance_score"] for each in reply["results"]], expected[order])
    assert (reply["id"], reply["model"], order[0]) == ("rerank-7", RERANKER, 1) and "warnings" not in reply["meta"]


def test_top_n_and_documents_as_objects(ranker, predict):
    documents = [{"title": "Berlin", "text": text, "id": index} for index, text in enumerate(DOCUMENTS)]
    body = {"query": QUERY, "documents": documents, "use_activation": False}
    (best,) = post(ranker, "/rerank", **body, top_n=1, rank_fields=["title", "text"])["results"]
    expected = predict([f"Berlin\n{text}" for text in DOCUMENTS])
    assert best["document"] == documents[expected.argmax()]
    assert_close(best["relevance_score"], expected.max())
    bare = post(ranker, "/rerank", **body, top_n=99, return_documents=False)["results"]
    assert [set(each) for each in bare] == [{"index", "relevance_score"}] * len(DOCUMENTS)


def test_a_long_document_is_cut_as_cross_encoder_cuts_it_and_marked(ranker, predict):
    reply = post(ranker, "/rerank", query=QUERY, documents=["Cats.", LONG * 200], use_activation=False)
    long, short = reply["results"]
    assert_close([long["relevance_score"]], predict([LONG]))
    assert long["truncated"] and "truncated" not in short and reply["meta"]["warnings"]
    assert reply["usage"] == {"prompt_tokens": 512 + 12, "total_tokens": 512 + 12}


def test_a_query_is_cut_only_on_request(ranker, predict):
    error = post(ranker, "/rerank", 400, query=LONG, documents=DOCUMENTS)["error"]
    assert (error["param"], error["code"]) == ("query", "context_length_exceeded")
    found = scored(ranker, queries=LONG, documents=DOCUMENTS[0], truncate_prompt_tokens=-1)
    assert_close(found, predict(DOCUMENTS[:1], LONG))
    found = scored(ranker, queries=LONG, documents=LONG, max_tokens_per_query=2, max_tokens_per_doc=5)
    assert_close(found, predict(["Berlin is a large city"], "Berlin is"))


@pytest.mark.parametrize("names", ["queries documents", "queries items", "text_1 text_2", "data_1 data_2"])
def test_score_is_cross_encoders_under_each_of_vllms_names(ranker, predict, names):
    first, second = names.split()
    assert_close(scored(ranker, **{first: QUERY, second: DOCUMENTS}), predict(DOCUMENTS))
    each = scored(ranker, **{first: [QUERY, "Where?"], second: DOCUMENTS[:2]})
    assert_close(each, [*predict(DOCUMENTS[:1]), *predict(DOCUMENTS[1:2], "Where?")])
    error = post(ranker, "/v1/score", 400, **{first: QUERY, second: ["a", LONG]})["error"]
    assert (error["param"], error["code"]) == (f"{second}[1]", "context_length_exceeded")


def test_an_embedding_model_scores_by_cosine(ranker):
    model, documents = (
        SentenceTransformer(MINILM, device="cpu"),
        [*DOCUMENTS, *REVIEWS, "Thanks, I will try that.", "Fold in the egg whites", LONG],
    )
    (expected,) = model.similarity(model.encode([QUERY]), model.encode(documents)).numpy()
    assert_close(scored(ranker, model=MINILM, queries=QUERY, documents=documents[:-1]), expected[:-1])
    assert_close(scored(ranker, model=MINILM, queries=[QUERY, "a"], documents=[DOCUMENTS[0], "a"]), [expected[0], 1])
    results = post(ranker, "/rerank", model=MINILM, query=QUERY, documents=documents)["results"]
    assert [each["index"] for each in results] == np.argsort(-expected).tolist() and expected.min() < 0
    assert_close([each["relevance_score"] for each in results], np.sort(expected.clip(0))[::-1])


def test_classes_are_transformers(ranker):
    reference = pipeline("text-classification", SENTIMENT, device="cpu", top_k=None)
    for function, fields in (("softmax", {}), ("none", {"use_activation": False})):
        data = post(ranker, "/classify", input=REVIEWS, **fields)["data"]
        for index, (found, labels) in enumerate(zip(data, reference(REVIEWS, function_to_apply=function), strict=True)):
            assert (found["index"], found["label"], found["num_classes"]) == (index, labels[0]["label"], 2)
            assert_close(found["probs"], [each["score"] for each in sorted(labels, key=lambda each: each["label"])])
    ids = post(ranker, "/tokenize", model=SENTIMENT, prompt=REVIEWS[1])["tokens"]
    assert post(ranker, "/classify", input=ids)["data"][0]["label"] == "NEGATIVE"


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        *(("/rerank", {"query": given}, "query") for given in (None, "", ["a"])),
        *(("/rerank", {"documents": given}, "documents") for given in (None, [], ["a"] * 2049)),
        *(("/rerank", {"documents": ["a", given]}, "documents[1]") for given in (5, {}, {"text": "a", "image": "b"})),
        ("/rerank", {"documents": [LONG], "truncation": False}, "documents[0]"),
        ("/rerank", {"top_n": -1}, "top_n"),
        ("/rerank", {"instruction": "Find pets"}, "instruction"),
        ("/rerank", {"truncate_prompt_tokens": 4}, "truncate_prompt_tokens"),
        ("/score", {"query": ["a", "b"]}, "query"),
        ("/score", {"text_2": "other"}, "text_2"),
        ("/classify", {"input": ["a", LONG]}, "input[1]"),
        ("/classify", {"input": [9906, 1917]}, "input[0]"),
    ],
)
def test_bad_input_is_named(ranker, route, fields, param):
    error = post(ranker, route, 400, **{"query": "a", "documents": ["b"]} | fields)["error"]
    assert error["param"] == param and param in error["message"]


def test_a_model_is_refused_for_a_job_that_it_lacks(ranker):
    assert post(ranker, "/rerank", 400, model=SENTIMENT, query="a", documents="b")["error"]["param"] == "model"
    assert post(ranker, "/classify", 400, model=MINILM, input="a")["error"]["param"] == "model"
    jobs = {card["id"]: card["jobs"] for card in ranker.http.get("/v1/models").json()["data"]}
    assert jobs == {MINILM: ["embedding"], SENTIMENT: ["classify"], RERANKER: ["score", "classify"]}


def test_requests_at_once_each_get_their_own(ranker, predict):
    documents = [f"About {number} people live in {'a town near ' * (number % 5)}Berlin." for number in range(32)]
    with ThreadPoolExecutor(16) as pool:
        found = np.concatenate(list(pool.map(lambda each: scored(ranker, queries=QUERY, documents=each), documents)))
    assert_close(found, predict(documents))


def test_serving_loads_no_torch(ranker):
    assert not any("libtorch" in Path(f"/proc/{process.pid}/maps").read_text() for process in ranker.descendants())
