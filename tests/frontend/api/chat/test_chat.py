import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.checkpoints import SMALL, reference_greedy, reference_logprobs
from support.servers import data_events, user

QUESTION = "What is the capital of France?"


def content(response, index=0):
    assert response.status_code == 200, response.text
    return response.json()["choices"][index]["message"]["content"]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_sdk_streams_the_same_correct_answer_that_it_gets_whole(client):
    asked = {"model": SMALL, "messages": user(QUESTION), "temperature": 0}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        folded = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    for reply in (whole, folded):
        choice = reply.choices[0]
        assert (choice.message.role, choice.finish_reason, reply.model) == ("assistant", "stop", SMALL)
    assert folded.choices[0].message.content == whole.choices[0].message.content
    assert folded.usage.total_tokens == whole.usage.total_tokens


def test_tokens_and_logprobs_are_transformers_own_whatever_the_sampling(server, reference):
    reply = server.chat(QUESTION, return_token_ids=True, logprobs=True, top_logprobs=3, temperature=0.5, top_k=1).json()
    ChatCompletion.model_validate(reply, strict=True)
    prompt, choice = reply["prompt_token_ids"], reply["choices"][0]
    assert choice["token_ids"] == reference_greedy(reference, prompt, 8)
    rows = reference_logprobs(reference, prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    for entry, row in zip(choice["logprobs"]["content"], rows, strict=True):
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(prompt), 8)


def test_logprob_bytes_join_into_the_text(server):
    choice = server.chat(QUESTION, logprobs=True, max_tokens=40).json()["choices"][0]
    joined = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert (joined.decode(), choice["finish_reason"]) == (choice["message"]["content"], "stop")


def test_half_a_character_has_its_true_bytes_and_may_be_named_by_id(server, tokenizer):
    lead = tokenizer.encode("🦩").ids[0]
    fields = {"logit_bias": {lead: 100}, "logprobs": True, "max_tokens": 1}
    (entry,) = server.chat(**fields).json()["choices"][0]["logprobs"]["content"]
    assert (entry["bytes"][0], entry["token"][:10]) == (0xF0, "bytes:\\xf0")
    (entry,) = server.chat(**fields, return_tokens_as_token_ids=True).json()["choices"][0]["logprobs"]["content"]
    assert entry["token"] == f"token_id:{lead}"


def test_a_stream_has_one_role_and_one_end_for_each_choice_and_usage_last(server):
    fields = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "request_id": "mine"}
    *chunks, last = data_events(server.chat(**fields, stream=True, stream_options={"include_usage": True}))
    whole = server.chat(**fields).json()
    assert {ChatCompletionChunk.model_validate(chunk, strict=True).id for chunk in (*chunks, last)} == {"chatcmpl-mine"}
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    for expected in whole["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == expected["index"]]
        assert [piece["delta"].get("role") for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + [expected["finish_reason"]]
        assert "".join(piece["delta"].get("content", "") for piece in own) == expected["message"]["content"]
    assert len({choice["message"]["content"] for choice in whole["choices"]}) > 1


def test_usage_is_streamed_only_on_request(server):
    assert all(chunk["choices"] and "usage" not in chunk for chunk in data_events(server.chat(stream=True)))


def test_requests_in_a_crowd_get_what_they_get_alone_beside_bad_ones(server):
    def ask(seed):
        assert server.chat(logit_bias={"999999": 1}).status_code == 400
        return content(server.chat(f"Tell story {seed}.", temperature=1, seed=seed))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == [ask(seed) for seed in range(6)]


def test_128_choices_count_their_prompt_once(server):
    reply = server.chat(n=128, max_tokens=1).json()
    assert [choice["index"] for choice in reply["choices"]] == list(range(128))
    assert reply["usage"]["prompt_tokens"] == server.chat().json()["usage"]["prompt_tokens"]
    assert reply["usage"]["completion_tokens"] == 128


def test_stop_is_a_string_or_many(server):
    for stop in ("of Fra", ["v", "w", "x", "y", "z", "", "of Fra"]):
        choice = server.chat(QUESTION, stop=stop).json()["choices"][0]
        assert (choice["message"]["content"], choice["stop_reason"]) == ("The capital ", "of Fra")


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"max_tokens": 5, "max_completion_tokens": 2}, 2),
        ({"max_tokens": None, "extra_body": {"max_tokens": 3}}, 3),
        ({"max_tokens": 4, "extra_body": {"max_tokens": 3}}, 4),
        ({"max_tokens": 2.0}, 2),
        ({"sampling_params_list": [{"max_completion_tokens": 1}]}, 1),
        ({"sampling_params_list": [{"max_tokens": 3, "unknown": 1}]}, 3),
        ({"logit_bias": {"2": 100}}, 1),
        ({"logit_bias": {"2": 100}, "min_tokens": 3}, 4),
        ({"logit_bias": {"2": 100}, "ignore_eos": True}, 8),
        ({"logit_bias": {"70": 100}, "stop_token_ids": [70]}, 1),
        ({"logit_bias": {"70": 100}, "repetition_detection": {"max_pattern_size": 2, "min_count": 3}}, 3),
    ],
)
def test_fields_that_set_the_length(server, fields, count):
    assert server.chat(QUESTION, **fields).json()["usage"]["completion_tokens"] == count


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"top_n_sigma": 1e-6}])
def test_each_filter_can_narrow_hot_sampling_to_greedy(server, narrow):
    greedy = content(server.chat(QUESTION))
    assert content(server.chat(QUESTION, temperature=2, seed=1, **narrow)) == greedy
    assert content(server.chat(QUESTION, temperature=2, seed=1)) != greedy


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}])
def test_each_penalty_changes_a_reply_that_repeats_words(server, penalty):
    assert content(server.chat("Describe a cat.", max_tokens=48, **penalty)) != content(
        server.chat("Describe a cat.", max_tokens=48)
    )


def test_a_follow_up_reuses_the_whole_earlier_turn(server):
    first = server.chat(QUESTION, cache_salt="follow-up")
    turns = [*user(QUESTION), first.json()["choices"][0]["message"], *user("And of Spain?")]
    second = server.chat(messages=turns, cache_salt="follow-up")
    assert (cached(first), cached(second)) == (0, first.json()["usage"]["total_tokens"] - 1)


def test_the_salt_the_tenant_and_the_key_each_partition_the_cache(server):
    def ask(headers=None, **fields):
        body = {"messages": user("Partitions"), "max_tokens": 1, "cache_salt": "base"} | fields
        return cached(server.http.post("/chat/completions", json=body, headers=headers))

    assert ask() == 0 < ask(prompt_cache_key="only a hint")
    assert ask(cache_salt="other") == ask({"X-Tenant-Id": "a"}) == ask({"Authorization": "Bearer a"}) == 0
    assert ask({"X-Tenant-Id": "a"}) > 0


def test_peak_memory_is_that_of_the_models_process_and_text_has_no_audio_tokens(server):
    def peak():
        status = Path(f"/proc/{server.stages()['generate'].pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9

    before, reply, after = peak(), server.chat().json(), peak()
    assert before * 0.99 <= reply["timings"]["peak_memory"] <= after * 1.01  # The kernel's count lags by some pages.
    assert [reply["usage"][f"{side}_tokens_details"]["audio_tokens"] for side in ("prompt", "completion")] == [0, 0]


def test_timings_and_stage_metrics_agree_with_usage(server):
    for reply in (
        server.chat(return_stage_metrics=True).json(),
        data_events(server.chat(return_stage_metrics=True, stream=True))[-1],
    ):
        usage, timings = reply["usage"], reply["timings"]
        assert timings["prompt_n"] + timings["cache_n"] == usage["prompt_tokens"]
        assert timings["predicted_n"] == usage["completion_tokens"]
        assert all(math.isfinite(value) and value >= 0 for value in timings.values()) and len(timings) == 12
        stages = [(stage["name"], stage["units_out"]) for stage in reply["metrics"]["stage_metrics"]]
        assert stages == [("prompt", usage["prompt_tokens"]), ("generate", usage["completion_tokens"])]


def test_a_final_message_is_continued_and_echoed(server):
    turns = [*user(QUESTION), {"role": "assistant", "content": "The capital of France is"}]
    fields = {"messages": turns, "continue_final_message": True, "max_tokens": 1}
    assert content(server.chat(**fields)) == " Paris"
    assert content(server.chat(**fields, echo=True)) == "The capital of France is Paris"


def test_prompt_logprobs_cover_the_prompt(server):
    reply = server.chat(prompt_logprobs=1, return_token_ids=True, n=2).json()
    first, *rest = reply["prompt_logprobs"]
    assert first is None
    for token_id, entries in zip(reply["prompt_token_ids"][1:], rest, strict=True):
        assert str(token_id) in entries
        assert min(entry["rank"] for entry in entries.values()) == 1


def test_content_parts_in_every_text_form_are_joined(server):
    parts = [{"type": "text", "text": "a"}, "b", {"text": "c"}]
    forms = [user(parts), user("a\nb\nc")]
    first, second = (server.chat(messages=form, return_token_ids=True).json()["prompt_token_ids"] for form in forms)
    assert first == second
