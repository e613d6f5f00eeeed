"""Other names for models, and the token ids that come under OpenAI's."""

import os
import shutil

import numpy as np
import openai
import pytest
import tiktoken

from despina_backends.embedding.kind import EMBEDDINGS
from despina_backends.llm.kind import CHAT
from despina_frontend.triton.aliases import Aliases, stands_in_for_openai
from despina_tools.settings import read_settings
from despina_wire.catalogue import ServedModel
from despina_wire.errors import SetupError
from support.checkpoints import SMALL
from support.embedders import MINILM
from support.servers import free_port, serving, user
from support.tiktoken_cache import tiktoken_cache

MODELS = [ServedModel(name, "chat", ["chat"], [], 0) for name in ("one", "two", "claude-like")]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(("ours", "one"), ("gpt-4o", "two"), ("tts-1", "two"), ("two", "one")),
        *(("claude-like", "claude-like"), ("claude-9", "two"), ("a[1m]", "one"), ("a1", "rest")),
        *(("", "default"), ("whisper-1", "default"), ("x" * 257, "x" * 257)),
    ],
)
def test_a_whole_alias_comes_before_an_id_and_a_pattern_after(name, target):
    table = {"claude-*": "two", "*[1m]": "one", "*": "rest", "gpt-4o": "two", "tts-1": "two", "two": "one"}
    assert Aliases(table, ["ours"]).target(name, MODELS) == target


def test_a_pattern_catches_one_of_openais_fixed_names_only_for_its_job():
    models = [*MODELS, ServedModel("vectors", "embeddings", ["embedding"], [], 0)]
    aliases = Aliases({"gpt-*": "two", "text-embedding-*": "vectors", "*t": "two", "*": "one"}, [])
    found = [aliases.target(name, models) for name in ("text-embedding-3-large", "gpt-image-1", "tts-1", "default")]
    assert found == ["vectors", "default", "default", "default"]
    assert [aliases.pattern_for("gpt-realtime", job, models) for job in ("chat", "transcription")] == ["two", ""]


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gpt2", "olmo", "default", "text-embedding-qwen3"])
def test_open_models_names_are_not_taken_for_openais(name):
    assert not stands_in_for_openai(name, MODELS[0])


def test_flags_that_name_nothing_or_a_name_twice_are_refused(capsys):
    with pytest.raises(SetupError, match="'a' is given twice"):
        read_settings(["--alias", "a=b", "--served-model-name", "c", "a"])
    for given, cause in (("a", "is not NAME=MODEL"), ("default=b", "always means the first model")):
        with pytest.raises(SystemExit):
            read_settings(["--alias", given])
        assert cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def aliased(tmp_path_factory):
    """Its cache for tiktoken starts empty, and its proxy is a closed port."""
    cache = tmp_path_factory.mktemp("tiktoken")
    closed = f"http://127.0.0.1:{free_port()}"
    aliases = ["gpt-4o-mini=default", f"claude-*={SMALL}", "old=gone", f"text-embedding-3-large={MINILM}"]
    flags = [*(word for each in aliases for word in ("--alias", each)), "--served-model-name", "ours", "ours-too"]
    env = os.environ | {"TIKTOKEN_CACHE_DIR": str(cache), "https_proxy": closed, "no_proxy": "127.0.0.1"}
    for model, kind in ((SMALL, CHAT), (MINILM, EMBEDDINGS)):
        kind.prepare(model, {"precision": "fp32"})
    with serving(SMALL, MINILM, "--precision", "fp32", *flags, env=env) as running:
        running.tiktoken_cache = cache
        yield running
        assert "Traceback" not in running.log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-4o-mini", "claude-opus", "ours", "ours-too"])
def test_a_reply_repeats_the_alias(aliased, name):
    client, expected = aliased.client, aliased.chat().json()
    assert expected["model"] == SMALL
    found = aliased.chat(model=name).json()
    assert (found["model"], found["choices"]) == (name, expected["choices"])
    chunks = client.chat.completions.create(model=name, messages=user("Hi"), max_tokens=2, stream=True)
    assert {chunk.model for chunk in chunks} == {name}
    assert client.completions.create(model=name, prompt="Hi", max_tokens=1).model == name
    assert client.responses.create(model=name, input="Hi", max_output_tokens=1).model == name
    assert (card := client.models.retrieve(name)).id == name and card.root == SMALL
    with client.realtime.connect(model=name) as session:
        assert session.recv().session.model == name


@pytest.mark.slow
def test_aliases_are_listed_and_one_of_no_model_is_named(aliased):
    roots = {model.id: model.root for model in aliased.client.models.list()}
    expected = dict.fromkeys([SMALL, "ours", "ours-too", "gpt-4o-mini"], SMALL)
    assert roots == expected | dict.fromkeys([MINILM, "text-embedding-3-large"], MINILM)
    assert "An --alias stands for 'gone', which is not served" in aliased.log
    for name, cause in (("old", "is an alias of 'gone'"), ("gpt-4o", "'gpt-4o' is not served")):
        refused = aliased.chat(model=name)
        assert refused.status_code == 404 and cause in refused.text and "gpt-4o-mini" in refused.text


@pytest.mark.slow
def test_token_ids_for_a_language_model_are_refused_under_openais_name(aliased):
    for send, fields in ((aliased.chat, {"logit_bias": {"9": 5}}), (aliased.complete, {"prompt": [9906, 1917]})):
        assert send(model="gpt-4o-mini", **fields).json()["error"]["param"] == next(iter(fields))
        assert send(model="ours", **fields).status_code == 200


@pytest.mark.slow
def test_tiktokens_ids_are_refused_with_the_remedy_until_its_vocabulary_is_at_hand(aliased, monkeypatch):
    def embed(given, model="text-embedding-3-small"):
        return [item.embedding for item in aliased.client.embeddings.create(model=model, input=given).data]

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(cache := tiktoken_cache()))
    texts = ["Hello world", "Naïve café in 東京 🙂"]
    ids = tiktoken.get_encoding("cl100k_base").encode_batch(texts)
    with pytest.raises(openai.BadRequestError, match=r"check_embedding_ctx_length=False.*TIKTOKEN_CACHE_DIR"):
        embed(ids)
    shutil.copytree(cache, aliased.tiktoken_cache, dirs_exist_ok=True)
    for name in ("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002"):
        np.testing.assert_allclose(embed(ids, name), embed(texts), atol=1e-6)
    np.testing.assert_allclose(embed(ids[0]), embed(texts[0]), atol=1e-6)
    for given, model, cause in (
        ([[101, 7592, 102]], "text-embedding-3-small", "looks like token ids of"),
        ([9906] * 8193, "text-embedding-3-small", "over 8192"),
        ([9906, 200_000], "text-embedding-3-small", "an id that cl100k_base does not have"),
        (ids, MINILM, "check_embedding_ctx_length=False"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            embed(given, model)
    with pytest.raises(openai.APIStatusError, match="larger than 16 MiB"):
        embed([[58040] * 8192] * 17)  # Each is 128 spaces.
