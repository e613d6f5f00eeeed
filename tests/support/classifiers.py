"""Tiny random classifiers and rerankers, and their engine with no server."""

from contextlib import closing

import numpy as np
import transformers
from sentence_transformers import CrossEncoder

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.embedding.classifier import ClassifierEngine
from despina_backends.embedding.kind import EmbedOptions
from despina_backends.selftest.checkpoints import random_model
from despina_wire.embedding import ClassifyRequest, ScoreRequest
from despina_wire.errors import RequestError
from support.jobs import Call

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MAX_TOKENS = 200

_COMMON = {
    "vocab_size": 30522,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}
_QWEN = {"num_key_value_heads": 1, "head_dim": 16}
CLASSIFIERS = {
    "bert": {},
    "xlm-roberta": {"max_position_embeddings": MAX_TOKENS + 1},
    "modernbert": {"local_attention": 16},
    "electra": {"embedding_size": 16},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 16,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "position_biased_input": False,
        "pooler_hidden_size": 32,
    },
    "qwen3": _QWEN,
    "gpt2": {"pad_token_id": None},
    "bart": {"decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "eos_token_id": 102, "init_std": 0.3},
}
PAIR_TEMPLATE = """{% macro of(role) %}{{ messages | selectattr("role", "eq", role)
| map(attribute="content") | first }}{% endmacro %}{{ cls_token }} Task: {{ of("system") }}. Query: {{ of("query") }}
Document: {{ of("document") }} [SEP] {{ ending }}{% if add_generation_prompt %} Answer:{% endif %}"""


def _save_tokenizer(folder, **settings):
    source = find_checkpoint(RERANKER).folder
    transformers.AutoTokenizer.from_pretrained(source, model_max_length=MAX_TOKENS, **settings).save_pretrained(folder)


def write_classifier(folder, kind="bert", num_labels=1, **settings):
    """It has MiniLM's tokenizer."""
    settings = _COMMON | CLASSIFIERS[kind] | {"num_labels": num_labels} | settings
    random_model(kind, settings, transformers.AutoModelForSequenceClassification).save_pretrained(folder)
    has_types = kind in ("bert", "electra", "deberta-v2")
    _save_tokenizer(folder, model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"])
    return folder


def write_causal_reranker(folder, template=PAIR_TEMPLATE):
    """Laid out as Qwen3-Reranker is. Returns sentence-transformers' own reading of what was saved."""
    random_model("qwen3", _COMMON | _QWEN | {"tie_word_embeddings": True}).save_pretrained(folder / "plain")
    _save_tokenizer(folder / "plain", chat_template=template, model_input_names=["input_ids", "attention_mask"])
    prompts = {"prompts": {"query": "Find the answer"}, "default_prompt_name": "query"}
    model = CrossEncoder(str(folder / "plain"), device="cpu", **prompts)
    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")


def open_classifier(folder, **options):
    return closing(ClassifierEngine(EmbedOptions(checkpoint=str(folder), threads=1, **options)))


def results(engine, request):
    call = Call(engine, request)
    if failure := call.wait():
        raise RequestError.from_event(failure)
    return sorted((event for event in call.events if hasattr(event, "index")), key=lambda event: event.index)


def scores(engine, query, documents, **fields):
    request = ScoreRequest(queries=[query], documents=documents, **fields)
    return np.array([each.score for each in results(engine, request)])


def probs(engine, texts, **fields):
    return np.array([each.probs for each in results(engine, ClassifyRequest(input=texts, **fields))])
