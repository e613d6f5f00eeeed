"""Each kind of checkpoint, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from despina_backends.embedding import network
from despina_backends.embedding.config import POOLINGS, load_embedding_config
from despina_backends.embedding.input_processor import EmbeddingInputProcessor
from despina_backends.runtime import builder
from despina_backends.runtime.builder import build_in_child
from despina_wire.embedding import EmbeddingRequest
from despina_wire.errors import RequestError, SetupError
from support.embedders import ENCODERS, TEXTS, WIDTH, embed, write_embedder

pytestmark = pytest.mark.slow


def assert_matches(folder, reference):
    np.testing.assert_allclose(embed(folder), reference.encode(TEXTS, batch_size=1), atol=3e-4, rtol=1e-3)


def amend(path, change):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | change if isinstance(change, dict) else change(content)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    write_embedder(folder, layers=[Dense(WIDTH, 8)])
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize("kind", ENCODERS)
def test_each_encoder_with_every_pooling(tmp_path, kind):
    assert_matches(tmp_path, write_embedder(tmp_path, kind, tuple(reversed(POOLINGS))))


def test_the_modules_after_pooling_and_the_default_prompt(tmp_path):
    norm = LayerNorm(16)
    torch.nn.init.normal_(norm.norm.weight)
    layers = [
        Dense(WIDTH, 24),
        Dropout(0.5),
        Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        norm,
        Normalize(),
    ]
    options = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 12}
    assert_matches(tmp_path, write_embedder(tmp_path, layers=layers, **options))


def test_older_files_are_read_and_a_change_to_them_builds_again(folder):
    before = embed(folder)
    flags = {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 190, "do_lower_case": True}))
    amend(folder / "tokenizer_config.json", {"do_lower_case": False})
    torch.save(Dense(WIDTH, 8).state_dict(), folder / "2_Dense/pytorch_model.bin")
    (folder / "2_Dense/model.safetensors").unlink()
    assert_matches(folder, SentenceTransformer(str(folder), device="cpu"))
    assert not np.allclose(before, embed(folder), atol=0.1)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("modules.json", lambda old: [*old, {"path": "3", "type": "sentence_transformers.models.LSTM"}], "Dense, LSTM"),
        ("modules.json", lambda old: [*old[:2], old[2] | {"type": "other.Dense"}], "other.Dense"),
        ("modules.json", lambda old: old[:1], "its modules are Transformer, and"),
        ("modules.json", lambda old: [*old[:2], old[2] | {"path": "../2_Dense"}], "one folder down"),
        ("modules.json", lambda old: [*old[:2], old[2] | {"path": "gone"}], "no gone/config.json"),
        ("modules.json", lambda old: {}, "no modules.json that lists"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pools by 'median'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "other than the pooled vector"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "sets 'transformer_task'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "it is a SparseEncoder"),
    ],
)
def test_what_would_give_other_vectors_is_refused(folder, name, change, cause):
    amend(folder / name, change)
    with pytest.raises(SetupError, match=cause):
        load_embedding_config(str(folder))


def test_a_failed_build_gives_its_cause(folder, monkeypatch):
    monkeypatch.setattr(builder, "build_in_child", build_in_child)
    amend(folder / "config.json", {"num_hidden_layers": 3})
    with pytest.raises(SetupError, match=r"Cannot build a graph from .*: its weights lack encoder\.layer\.2"):
        embed(folder)


def test_a_trace_that_holds_only_for_its_example_is_refused(folder, monkeypatch):
    monkeypatch.setitem(network._POOLERS, "mean", lambda states, _: states[:, 0] * (1 if states.shape[1] < 9 else -1))
    with pytest.raises(SetupError, match="does not give the model's own vectors"):
        embed(folder)


def test_a_model_that_adds_no_special_tokens_takes_no_token_ids():
    processor = EmbeddingInputProcessor(Tokenizer(WordLevel({"a": 0, "b": 1})), "", 2, 8)
    assert processor.read(EmbeddingRequest(input="b"))[0].tolist() == [1]
    with pytest.raises(RequestError, match=r"'input\[0\]' must be text.*check_embedding_ctx_length"):
        processor.read(EmbeddingRequest(input=[[1, 0]]))
