"""/v1/embeddings on the real MiniLM."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from despina_backends.embedding.kind import EMBEDDINGS
from despina_wire.client import TritonClient
from despina_wire.embedding import EmbeddingRequest
from despina_wire.events import Failed
from support.embedders import MINILM
from support.servers import serving

TEXTS = ["A cat sits on the mat.", "Hi", " ", "Naïve café in 東京 🙂\n", "a [SEP] b", "word " * 254]


@pytest.fixture(scope="module")
def embedder():
    EMBEDDINGS.prepare(MINILM, {})
    with serving(MINILM) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


def vectors(server, given, model="text-embedding-3-small", **fields):
    reply = server.client.embeddings.create(model=model, input=given, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def refusal(server, **body):
    response = server.http.post("/v1/embeddings", json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_vectors_match_sentence_transformers_in_both_encodings(embedder, minilm):
    found = vectors(embedder, TEXTS)  # The SDK asks for base64.
    np.testing.assert_allclose(found, minilm.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(vectors(embedder, TEXTS, encoding_format="float"), found, atol=1e-7)
    np.testing.assert_allclose(vectors(embedder, TEXTS[0]), found[:1], atol=1e-6)


def test_usage_counts_the_models_tokens(embedder, minilm):
    reply = embedder.http.post("/embeddings", json={"input": TEXTS, "return_stage_metrics": True, "user": "u"}).json()
    count = sum(map(len, minilm.tokenizer(TEXTS).input_ids))
    assert (reply["model"], reply["usage"]) == (MINILM, {"prompt_tokens": count, "total_tokens": count})
    assert reply["metrics"]["stage_metrics"][0]["units_out"] == len(TEXTS)


def test_token_ids_from_tokenize_give_the_texts_vector(embedder, minilm):
    counted = embedder.http.post("/tokenize", json={"model": MINILM, "prompt": TEXTS[0]}).json()
    ids = counted["tokens"]
    assert (ids, counted["max_model_len"]) == (minilm.tokenizer(TEXTS[0]).input_ids, 256)
    assert "a cat sits" in embedder.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    for given in (ids, [ids]):
        np.testing.assert_allclose(vectors(embedder, given, MINILM), minilm.encode(TEXTS[:1]), atol=1e-5)


def test_dimensions_keeps_the_start_at_unit_length(embedder, minilm):
    expected = minilm.encode(TEXTS[:2], truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(embedder, TEXTS[:2], dimensions=64), expected, atol=1e-5)


@pytest.mark.parametrize("words", [255, 1_000_000])
def test_a_long_input_is_refused_unless_it_may_be_cut(embedder, minilm, words):
    error = refusal(embedder, input=["fine", "secret " * words])
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    assert error["message"].startswith("This model's maximum context length is 256") and "secret" not in str(error)
    for limit, kept in ((-1, 254), (512, 254), (5, 3)):
        found = vectors(embedder, "secret " * words, extra_body={"truncate_prompt_tokens": limit})
        np.testing.assert_allclose(found, minilm.encode(["secret " * kept]), atol=1e-5)


def test_an_input_may_be_cut_from_the_left(embedder, minilm):
    cut = {"truncate_prompt_tokens": 4, "truncation_side": "left"}
    found = vectors(embedder, "secret " * 9000 + "red fox", extra_body=cut)
    np.testing.assert_allclose(found, minilm.encode(["red fox"]), atol=1e-5)


def test_words_after_a_long_blank_are_read(embedder, minilm):
    np.testing.assert_allclose(vectors(embedder, " " * 50_000 + "late"), minilm.encode(["late"]), atol=1e-5)


def test_no_more_than_a_million_characters_of_a_text_are_tokenized(embedder):
    text = " " * (1 << 20) + "late"
    for error in (
        refusal(embedder, input=text),
        embedder.http.post("/tokenize", json={"prompt": text}).json()["error"],
    ):
        assert error["code"] == "context_length_exceeded" and "1048580 characters" in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"input": given}, "input") for given in (None, "", [], 5, ["a"] * 2049)),
        *(({"input": ["a", given]}, "input[1]") for given in ("", [], None, [9906, 1917], [101, 30522, 102])),
        ({"input": [101, -1]}, "input[1]"),
        ({"dimensions": 385}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"prompt_name": "query"}, "prompt_name"),
    ],
)
def test_bad_input_is_named(embedder, fields, param):
    error = refusal(embedder, **{"input": "a"} | fields)
    assert error["param"] == param and param in error["message"]


def test_requests_at_once_each_get_their_own(embedder, minilm):
    texts = [f"Question {number} is about {'cats and ' * (number % 5)}dogs." for number in range(48)]
    with ThreadPoolExecutor(16) as pool:
        found = np.concatenate(list(pool.map(lambda text: vectors(embedder, text), texts)))
    np.testing.assert_allclose(found, minilm.encode(texts), atol=1e-5)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_stage_checks_requests_and_stops_when_told(embedder, anyio_backend):
    client = TritonClient(embedder.triton)
    (model,) = (await client.catalogue()).models
    (refused,) = [events async for events in client.infer(model.ensemble, "a", EmbeddingRequest(input=[""]))]
    assert refused == [Failed(400, "'input[0]' must not be empty.", "input[0]")]
    seen = []
    async for events in client.infer(model.ensemble, "b", EmbeddingRequest(input=["word " * 250] * 500)):
        if not seen:
            await client.cancel(model.cancel_at[0], "b")
        seen += events
    await client.close()
    assert seen[-1].code == "cancelled" and len(seen) < 500


def test_serving_loads_no_torch(embedder):
    maps = [Path(f"/proc/{process.pid}/maps").read_text() for process in embedder.descendants()]
    assert any("onnxruntime" in each for each in maps) and not any("libtorch" in each for each in maps)
    assert embedder.http.get("/v1/models").json()["data"][0]["jobs"] == ["embedding"]
