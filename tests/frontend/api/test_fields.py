"""Walk the table of fields: each row says what its schema, and its route, really do."""

import inspect
import json
from itertools import permutations
from typing import get_type_hints

import pytest
from openai.types import (
    completion_create_params,
    embedding_create_params,
    image_edit_params,
    image_generate_params,
)
from openai.types.audio import speech_create_params, transcription_create_params, translation_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

import despina_frontend.app  # noqa: F401  (It imports every schema.)
from despina_frontend.api.fields import TABLE, UnknownFields, section
from despina_frontend.api.responses.items import AssistantMessageItem
from despina_frontend.api.schema import Schema, parse
from despina_wire.errors import RequestError
from support.servers import user

ASKS_FOR_SOMETHING = 7.5
CHAT = {"messages": user("Hi")}
SMALLEST = {
    "chat": CHAT,
    "image_chat": CHAT,
    "tokenize_chat": CHAT,
    "messages": CHAT,
    "text_block": {"type": "text", "text": "a"},
    "image_block": {"type": "image", "source": {"type": "url", "url": "a"}},
    "document_block": {"type": "document", "source": {"type": "text", "data": "a"}},
    "search_result_block": {"type": "search_result", "content": "a"},
    "tool_use_block": {"type": "tool_use", "id": "a", "name": "f"},
    "tool_result_block": {"type": "tool_result", "tool_use_id": "a"},
    "messages_tool": {"name": "f"},
    "messages_thinking": {"type": "adaptive"},
    "completions": {"prompt": "a"},
    "tokenize": {"prompt": "a"},
    "detokenize": {"tokens": [1]},
    "responses": {"input": "a"},
    "embeddings": {"input": "a"},
    "rerank": {"query": "a", "documents": "a"},
    "score": {"queries": "a", "documents": "a"},
    "classify": {"input": "a"},
    "speech": {"input": "a"},
    "image_generations": {"prompt": "a"},
    "image_edits": {"prompt": "a", "image": "data:,"},
    "transcriptions": {"file": "a"},
    "translations": {"file": "a"},
    "message": {"role": "user", "content": "a"},
    "response_message": {"role": "user", "content": "a"},
    "media_part": {"image_url": "a"},
    "tool": {"function": {"name": "f"}},
    "custom_tool": {"type": "custom", "custom": {"name": "f"}},
    "function": {"name": "f"},
}
"""The least that each section's schema accepts, where that is more than nothing."""
ROUTES = {
    "chat": "/chat/completions",
    "completions": "/completions",
    "responses": "/responses",
    "tokenize": "/tokenize",
    "tokenize_chat": "/tokenize",
    "detokenize": "/detokenize",
    "embeddings": "/embeddings",
    "rerank": "/rerank",
    "score": "/score",
    "classify": "/classify",
    "speech": "/audio/speech",
    "transcriptions": "/audio/transcriptions",
    "translations": "/audio/translations",
    "image_generations": "/images/generations",
    "image_edits": "/images/edits",
}


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def is_read(schema):
    """Whether it is the first class to name its section, but for an abstract one."""
    return (
        schema.table
        and not inspect.isabstract(schema)
        and ("table" in vars(schema) or inspect.isabstract(schema.__base__))
    )


SCHEMAS = sorted(filter(is_read, subclasses(Schema)), key=lambda each: each.__name__)
each_schema = pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.table)


def field_names(schema):
    return {field.alias or name for name, field in schema.model_fields.items()}


def read(schema, name, value):
    body = SMALLEST.get(schema.table, {}) | {name: value}
    return parse(schema, body | {"role": "assistant"} if schema is AssistantMessageItem else body)


def test_every_section_is_some_schemas():
    def reached(name):
        return {name}.union(*map(reached, TABLE[name].get("includes", [])))

    # That one applies only to some image requests, and has its own test.
    assert TABLE.keys() - set().union(*(reached(schema.table) for schema in SCHEMAS)) == {"images_without_rewriting"}


def rows_of(table, *kinds):
    return {name: row for name, row in section(table).items() if row.kind in kinds}


@each_schema
def test_what_is_honoured_is_a_field_and_every_field_is_listed(schema):
    table = schema.table
    assert rows_of(table, "honoured", "aliases").keys() <= field_names(schema) <= section(table).keys()
    assert {row.subject for row in rows_of(table, "aliases").values()} <= rows_of(table, "honoured").keys()


@each_schema
def test_a_hint_is_accepted_and_changes_nothing(schema):
    for name in rows_of(schema.table, "hints"):
        hinted, plain = (read(schema, name, value).model_dump(exclude={name}) for value in ("something", None))
        assert hinted == plain, name  # A response repeats some of them.


@each_schema
def test_a_refused_field_is_named_unless_it_asks_for_nothing(schema):
    for name, refusal in rows_of(schema.table, "refused").items():
        with pytest.raises(RequestError) as raised:
            read(schema, name, ASKS_FOR_SOMETHING)
        error = raised.value.event
        assert (error.status, error.param, error.code) == (400, name, "unsupported_parameter")
        assert f"'{name}'" in error.message and refusal.subject in error.message
        for value in refusal.neutral_values:
            read(schema, name, value)
            if not isinstance(value, str | list | dict):
                read(schema, name, json.dumps(value))  # As a form gives it.


@pytest.mark.parametrize(("table", "other"), list(permutations(("chat", "completions", "responses"), 2)))
def test_no_text_route_drops_a_field_that_another_honours(table, other):
    harmless = {"parallel_tool_calls", "max_tool_calls"}  # They limit calls that this route never makes.
    assert rows_of(other, "honoured", "aliases").keys() - section(table).keys() - harmless == set()


@pytest.mark.parametrize(
    ("table", "name", "value"),
    [
        *(("responses", name, "") for name in ("truncation", "truncation_side", "structured_outputs", "bad_words")),
        *(("chat", name, empty) for name in ("guided_json", "guided_choice") for empty in ([], "")),
        *(("chat", name, "") for name in ("reasoning_effort", "thinking_start_token", "thinking_end_token")),
        *((table, "truncation_side", "") for table in ("embeddings", "rerank", "score", "classify")),
        *((table, "stream_format", "") for table in ("speech", "image_edits")),
        ("completions", "early_stopping", ""),
        *(("chat", name, False) for name in ("image", "video", "voice")),
    ],
)
def test_an_empty_value_asks_for_nothing(table, name, value):
    schema = next(each for each in SCHEMAS if each.table == table)
    assert read(schema, name, value).model_dump() == read(schema, name, None).model_dump()


def test_an_unknown_field_is_named_once_in_the_log(server):
    for _ in range(2):
        messages = [{"role": "user", "content": "Hi", "mood\nof_message": 1}]
        assert server.chat(messages=messages, temprature=1, user="known", max_tokens=1).status_code == 200
        server.http.post("/audio/transcriptions", files={"file": b"RIFF"}, data={"langauge": "en"})
    named = [line for line in server.log.splitlines() if "Unknown fields" in line]
    for name, place in [("temprature", "/v1/chat"), ("mood\\nof_message", "A chat message"), ("langauge", "/v1/audio")]:
        (line,) = (line for line in named if f"'{name}'" in line)
        assert place in line and "'user'" not in line


def test_the_names_of_unknown_fields_are_bounded(caplog):
    unknown = UnknownFields()
    for number in range(500):
        unknown.report("chat", [f"{number}-{each}".ljust(1000, "x") for each in range(100)])
    assert len(caplog.messages) == unknown.MAX_NAMES // unknown.MAX_AT_ONCE
    assert max(map(len, caplog.messages)) < 1300
    assert ["No more" in message for message in caplog.messages[-2:]] == [False, True]


def test_sampling_is_refused_for_an_image_unless_a_language_model_writes_its_prompt(server):
    valid = {"stop": "a", "truncation_side": "right", "logit_bias": {"1": 1}, "bad_words": ["a"], "top_p": 0.5}
    valid |= {"stop_token_ids": [1], "allowed_token_ids": [1], "repetition_detection": {"min_count": 2}, "min_p": 0.5}
    valid |= dict.fromkeys(("no_stop_trim", "ignore_eos", "include_stop_str_in_output"), True)
    valid |= {"skip_special_tokens": False}
    for name, refusal in rows_of("images_without_rewriting", "refused").items():
        response = server.http.post("/images/generations", json={"prompt": "a", name: valid.get(name, 2)})
        assert (response.json()["error"]["param"], response.json()["error"]["code"]) == (name, "unsupported_parameter")
        for value in refusal.neutral_values:
            response = server.http.post("/images/generations", json={"prompt": "a", name: value})
            assert response.json()["error"]["code"] == "model_not_found", name


@pytest.mark.parametrize("table", ROUTES)
def test_a_route_refuses_what_its_section_does(server, table):
    for name in rows_of(table, "refused").keys() - ({"messages"} if table == "tokenize" else set()):
        if "file" in SMALLEST[table]:
            body = {"files": {"file": b"RIFF"}, "data": {name: ASKS_FOR_SOMETHING}}
        else:
            body = {"json": SMALLEST[table] | {name: ASKS_FOR_SOMETHING}}
        response = server.http.post(ROUTES[table], **body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize("table", ["chat", "completions", "responses"])
def test_a_reply_is_the_same_with_every_hint_and_neutral_value(server, table):
    refused = rows_of(table, "refused")
    harmless = {name: next(iter(refusal.neutral_values), "") for name, refusal in refused.items()}
    harmless |= dict.fromkeys(rows_of(table, "hints"), "x")
    body = SMALLEST[table] | {"temperature": 0, "max_tokens": 4, "return_token_ids": True}
    plain, hinted = (server.http.post(ROUTES[table], json=each).json() for each in (body, body | harmless))
    tokens = [reply["token_ids"] if table == "responses" else reply["choices"] for reply in (plain, hinted)]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(
    ("table", "parameters"),
    [
        ("chat", chat_params.CompletionCreateParamsStreaming),
        ("completions", completion_create_params.CompletionCreateParamsStreaming),
        ("responses", response_create_params.ResponseCreateParamsStreaming),
        ("embeddings", embedding_create_params.EmbeddingCreateParams),
        ("speech", speech_create_params.SpeechCreateParams),
        ("transcriptions", transcription_create_params.TranscriptionCreateParamsStreaming),
        ("translations", translation_create_params.TranslationCreateParams),
        ("image_generations", image_generate_params.ImageGenerateParamsStreaming),
        ("image_edits", image_edit_params.ImageEditParamsStreaming),
    ],
)
def test_every_field_of_openais_sdk_has_a_row(table, parameters):
    assert get_type_hints(parameters).keys() - section(table).keys() == set()
