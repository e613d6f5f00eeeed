"""Fields and messages as vLLM, llama.cpp, other vendors' libraries and OpenAI's older clients write them."""

import pytest

from despina_wire.errors import RequestError
from support.checkpoints import SMALL
from support.parsing import parse_chat, parse_completion
from support.servers import data_events, user

CAPITAL = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "description": "The forecast.", "parameters": CITY}]


def chat(headers=None, **fields):
    return parse_chat({"messages": user("Hi")} | fields, headers or {})


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def answers(server, text, **fields):
    """Whole, streamed, through `sampling_params_list`, and from Responses."""
    events = data_events(server.chat(text, stream=True, **fields))
    body = {"input": text, "temperature": 0, "max_output_tokens": 8, "store": False} | fields
    return {
        content(server.chat(text, **fields)),
        "".join(event["choices"][0]["delta"].get("content", "") for event in events),
        content(server.chat(text, sampling_params_list=[fields])),
        server.http.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"],
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "capital", "include_stop_str_in_output": True}, "The capital"),
        ({"stop": ["<|im_start|>"], "logit_bias": {"1": 100}, "skip_special_tokens": True}, ""),
        ({"skip_special_tokens": False, "logit_bias": {"1": 100}}, "<|im_start|>" * 8),
        ({"allowed_token_ids": [30]}, "." * 8),
    ],
)
def test_a_field_works_on_every_route(server, fields, expected):
    assert answers(server, CAPITAL, **fields) == {expected}


def test_a_stop_may_be_a_special_token(server):
    fields = {"stop": ["<|im_start|>"], "logit_bias": {"1": 100}}
    for reply in (server.chat(**fields).json(), server.complete(**fields).json()):
        assert (reply["choices"][0]["stop_reason"], reply["usage"]["completion_tokens"]) == ("<|im_start|>", 1)


def test_bad_words_are_not_written(server):
    assert "France" in content(server.chat(CAPITAL))
    (found,) = answers(server, CAPITAL, bad_words=["France"])
    assert found.startswith("The capital") and "France" not in found


def test_bans_hold_under_a_grammar(server):
    choice = {"structured_outputs": {"choice": ["Paris", "Rome"]}}
    assert content(server.chat(CAPITAL, **choice)) == "Paris"
    assert content(server.chat(CAPITAL, bad_words=["P", "Pa", "Par", "Pari", "Paris"], **choice)) == "Rome"
    assert server.chat(CAPITAL, allowed_token_ids=[30], **choice).json()["error"]["param"] == "allowed_token_ids"


def test_a_truncated_prompt_is_its_last_tokens(server, tokenizer):
    ending = "Once upon a time"
    cut = server.complete(f"{'word ' * 9000}\n{ending}", truncate_prompt_tokens=4).json()
    assert cut["choices"] == server.complete(ending).json()["choices"] and cut["usage"]["prompt_tokens"] == 4
    assert server.chat("word " * 9000, truncate_prompt_tokens=20).json()["usage"]["prompt_tokens"] == 20


def test_repeat_penalty_is_a_repetition_penalty(server):
    texts = [
        server.complete("a a a a a a", **fields).json()["choices"][0]["text"]
        for fields in ({}, {"repeat_penalty": 3, "repeat_last_n": 0}, {"repeat_penalty": 3}, {"repetition_penalty": 3})
    ]
    assert texts[0] == texts[1] != texts[2] == texts[3]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": -1}, {"max_tokens": None}),
        ({"n_predict": -1, "max_tokens": 7}, {"max_tokens": 7}),
        ({"repeat_penalty": "1.5"}, {"repetition_penalty": 1.5, "repeat_last_n": 64}),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repeat_last_n": None}),
        ({"repeat_penalty": 1, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2, "repeat_last_n": None}),
        ({"n_cmpl": 2, "top_n_sigma": -1}, {"n": 2, "top_n_sigma": 0, "max_tokens": 16}),
    ],
)
def test_an_alias_sets_our_field(fields, expected):
    request = parse_completion({"prompt": "a"} | fields, {})
    assert {name: getattr(request, name) for name in expected} == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"typical_p": 0.9},
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5},
        {"dynatemp_range": 0.5},
        {"samplers": ["temperature"]},
        {"use_beam_search": True},
        {"n_probs": 3},
        {"logprob_token_ids": [1]},
        {"n_predict": 3, "max_tokens": 4},
        {"repeat_penalty": "high"},
        {"bad_words": [" "]},
        {"truncate_prompt_tokens": 0},
        {"truncation_side": "middle"},
        {"prediction": "text"},
    ],
)
def test_what_is_not_honoured_is_refused_by_name(fields):
    for given in (fields, {"sampling_params_list": [fields]}):
        with pytest.raises(RequestError) as raised:
            chat(**given)
        assert raised.value.event.param.endswith(next(iter(fields)))


def test_the_defaults_of_other_servers_ask_for_nothing():
    off = dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs", "min_keep"], 0)
    tuning = {"mirostat_tau": 5, "dry_base": 1.75, "xtc_threshold": 0.1, "dry_sequence_breakers": ["\n"]}
    others = {"typical_p": 1.0, "samplers": "edskypmxt", "n_predict": -1, "top_n_sigma": -1, "cache_prompt": True}
    vllm = {"use_beam_search": False, "bad_words": [], "skip_special_tokens": True, "thinking_token_budget": -1}
    assert chat(**off | tuning | others | vllm) == chat()


@pytest.mark.parametrize(
    "order",
    [
        "top_k typ_p top_p min_p temperature",
        "top_k tfs_z typical_p top_p min_p temperature",
        "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature adaptive_p",
    ],
)
def test_the_defaults_of_llama_cpps_clients_ask_for_nothing(order):
    assert chat(samplers=order.split(), adaptive_target=-0.01, adaptive_decay=0.9) == chat()


def test_a_body_cannot_set_what_only_the_frontend_does():
    fields = {"owner": "other", "constraint": {"kind": "regex", "source": "a"}, "drop_oldest_turns": True}
    assert chat(**fields) == chat(sampling_params_list=[fields]) == chat()
    tool = {"name": "f", "input_constraint": fields["constraint"]}
    assert chat(tools=[{"function": tool}]).tools[0].input_constraint is None


def test_a_key_has_one_cache_partition_however_its_header_is_written():
    salts = [chat({"authorization": header}).cache_salt for header in ("Bearer k", "bearer   k ", "k", "Bearer K")]
    assert salts[0] == salts[1] == salts[2] != salts[3]


@pytest.mark.parametrize(
    ("part", "fields"),
    [
        ({"type": "thinking", "thinking": "Hm.", "signature": "x"}, {}),
        ({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "closed": True}, {}),
        ({"type": "reasoning", "reasoning": "Hm."}, {}),
        ({"type": "reasoning", "text": "Hm."}, {}),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, {}),
        ({"type": "reasoning_content", "reasoning_content": {"text": "Hm.", "signature": "x"}}, {}),
        ({"type": "thinking", "thinking": "Hm."}, {"reasoning_content": "Hm."}),
        ({"type": "redacted_thinking", "data": "x"}, {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]}),
        ({"type": "thinking", "thinking": ""}, {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}),
    ],
)
def test_replayed_reasoning_is_read_once_wherever_it_is(part, fields):
    (message,) = chat(
        messages=[{"role": "assistant", "content": [part, {"type": "text", "text": "Yes."}]} | fields]
    ).messages
    assert (message.reasoning, message.content) == ("Hm.", "Yes.")


def test_a_thinking_part_is_served_only_from_the_assistant(server):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    replays = ({"content": parts}, {"content": "Yes.", "reasoning": "Hm."})
    first, second = (server.chat(messages=[*user("A?"), {"role": "assistant"} | each, *user("B?")]) for each in replays)
    assert content(first) == content(second)
    assert server.chat(messages=user(parts)).json()["error"]["param"] == "messages[0].content[0]"


def test_functions_are_called_and_answered_in_the_legacy_form(client):
    messages = user("What is the weather in Paris?")
    asked = {"model": SMALL, "temperature": 0, "max_tokens": 60, "functions": FUNCTIONS}
    forced = asked | {"messages": messages, "function_call": {"name": "weather"}}
    (choice,) = client.chat.completions.create(**forced).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == ("function_call", "weather", None)
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**forced, stream=True)]
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert [piece.name for piece in pieces if piece.name] == ["weather"] and "Paris" in call.arguments
    assert ("".join(piece.arguments for piece in pieces), chunks[-1].finish_reason) == (call.arguments, "function_call")
    messages += [choice.message.model_dump(), {"role": "function", "name": "weather", "content": "Sunny."}]
    answer = client.chat.completions.create(**asked | {"max_tokens": 4}, messages=messages, function_call="none")
    assert answer.choices[0].message.content and answer.choices[0].message.function_call is None


def test_a_legacy_result_answers_the_call_before_it():
    turn = [{"role": "assistant", "function_call": {"name": "f"}}, {"role": "function", "name": "f", "content": None}]
    first, first_result, second, second_result = chat(messages=turn * 2).messages
    assert first.tool_calls[0].id == first_result.tool_call_id != second.tool_calls[0].id == second_result.tool_call_id
    assert first_result.role == "tool"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [{"name": "a b"}]}, "functions[0].name"),
        ({"functions": FUNCTIONS, "function_call": {"name": "other"}}, "function_call"),
        ({"functions": FUNCTIONS, "tools": [{"function": FUNCTIONS[0]}]}, "functions"),
        ({"function_call": {"name": "weather"}}, "function_call"),
        ({"allowed_token_ids": [49152]}, "allowed_token_ids"),
    ],
)
def test_an_error_names_the_field_that_was_sent(server, fields, param):
    assert server.chat(**fields).json()["error"]["param"] == param


def test_a_prediction_is_drafted_and_leaves_the_answer_as_it_was(server):
    plain = content(server.chat("Tell me about the sea.", max_tokens=20))
    for predicted, is_right in ((plain, True), ([{"type": "text", "text": "Zero one two three four"}], False)):
        reply = server.chat(
            "Tell me about the sea.", max_tokens=20, prediction={"type": "content", "content": predicted}
        )
        details = reply.json()["usage"]["completion_tokens_details"]
        assert content(reply) == plain
        assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (
            (20, 0) if is_right else (0, 5)
        )


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        ({"seed": -1}, {}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"thinking": True, "reasoning": True}, {"enable_thinking": True}),
        ({"reasoning": False}, {"enable_thinking": False}),
        ({"thinking": "", "reasoning": {"effort": ""}, "reasoning_effort": "null"}, {"reasoning_effort": None}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True, "thinking_budget": 9}),
        ({"thinking": {"type": "adaptive", "effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "high", "exclude": True}}, {"reasoning_effort": "high", "include_reasoning": False}),
        ({"reasoning": {"enabled": False}, "enable_thinking": False}, {"enable_thinking": False}),
        (
            {"messages": [{"role": "assistant", "content": "a", "prefix": True}]},
            {"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": True},
        ),
    ],
)
def test_another_servers_spelling_makes_the_same_request(fields, same):
    assert chat(**fields) == chat(**same)


def test_two_switches_for_reasoning_must_agree():
    with pytest.raises(RequestError, match="'thinking' and 'enable_thinking' are one setting"):
        chat(thinking={"type": "enabled"}, enable_thinking=False)


def test_extra_key_and_cache_prompt_keep_a_prompt_out_of_the_shared_cache(server):
    def cached(**fields):
        return server.complete("word " * 200, max_tokens=1, **fields).json()["usage"]["prompt_tokens_details"]

    assert (
        cached(extra_key="a")
        == cached(extra_key="b")
        == {"cached_tokens": 0, "audio_tokens": 0}
        != cached(extra_key="a")
    )
    assert cached(cache_prompt=False) == cached(cache_prompt=False) == {"cached_tokens": 0, "audio_tokens": 0}


def test_sglangs_rid_ends_the_id(server):
    assert server.chat(rid="mine", max_tokens=1).json()["id"] == "chatcmpl-mine"


def test_llama_cpps_content_is_tokenized(server, tokenizer):
    assert server.http.post("/tokenize", json={"content": "Hello"}).json()["tokens"] == tokenizer.encode("Hello").ids


@pytest.mark.parametrize("name", ["tools", "functions"])
def test_a_stage_names_the_field_that_held_a_bad_schema(server, name):
    function = {"name": "f", "strict": True, "parameters": {"type": "object", "properties": {"a": {"$ref": "#/no"}}}}
    error = server.chat(**{name: [function if name == "functions" else {"function": function}]}).json()["error"]
    assert error["param"] == name and f"in '{name}'" in error["message"]
