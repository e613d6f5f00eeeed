"""Token bans, special tokens, stops and predictions, on a model whose words the test decides."""

from contextlib import closing

import numpy as np
import pytest

from despina_backends.llm.parsers.reply_format import ReplyFormat, Thinking
from despina_backends.llm.sampler import Sampler, TokenBans
from despina_backends.llm.task import Task, check_task
from despina_wire.errors import RequestError
from despina_wire.events import Prompt
from despina_wire.sampling import Sampling
from support.engines import Run
from support.scripted import ScriptedRunner, scripted_engine

PROMPT = [500, 501]
END = 2
POEM = "The red fox ran to the old mill, and a blue hen sat on my new gate while two cats slept under one warm roof."


@pytest.fixture
def say(text_model, tokenizer):
    def run(script, task=None, **sampling):
        token_ids = [*(tokenizer.encode(script).ids if isinstance(script, str) else script), *[END] * 20]
        run.runner = ScriptedRunner(lambda held: token_ids[len(held) - len(PROMPT)])
        sampling = Sampling(**{"temperature": 0, "return_token_ids": True, "max_tokens": 60} | sampling)
        with closing(scripted_engine(run.runner, text_model)) as engine:
            found = Run(engine, task=Task(prompts=[Prompt(PROMPT)], sampling=sampling, **task or {}))
            assert found.events
        return found

    return run


SHOWN, KEPT = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "Yes.\nuser no", None),
        (SHOWN, "Yes.\n<|im_start|>user no", None),
        (KEPT, "Yes.\nuser no", None),
        (SHOWN | KEPT, "Yes.\n<|im_start|>user no<|im_end|>", None),
        ({"stop": "<|im_start|>"}, "Yes.\n", "<|im_start|>"),
        ({"stop": "<|im_start|>"} | SHOWN, "Yes.\n", "<|im_start|>"),
        ({"stop": "<|im_start|>"} | KEPT, "Yes.\n<|im_start|>", "<|im_start|>"),
        ({"stop": "\n<|im_start|>us"}, "Yes.", "\n<|im_start|>us"),
        ({"stop": "<|"}, "Yes.\n", "<|"),
        ({"stop": " no<|im_end|>"}, "Yes.\nuser", " no<|im_end|>"),
        ({"stop": "\n<|im_start|>system"}, "Yes.\nuser no", None),
        ({"stop": "<|im_start|>user none"}, "Yes.\nuser no", None),
        ({"stop": "start"}, "Yes.\nuser no", None),
        ({"stop": "\nuser"}, "Yes.", "\nuser"),
        ({"stop": "se"} | KEPT, "Yes.\nuse", "se"),
        ({"stop_token_ids": [30]}, "Yes", 30),
        ({"stop_token_ids": [30]} | KEPT, "Yes.", 30),
    ],
)
@pytest.mark.parametrize("reply_format", [None, ReplyFormat(thinking=Thinking(start="<think>", end="</think>"))])
def test_stops_and_special_tokens(say, reply_format, fields, text, reason):
    run = say("Yes.\n<|im_start|>user no", {"reply_format": reply_format}, **fields)
    assert (run.text(), run.deltas()[-1].finish_reason, run.deltas()[-1].stop_reason) == (text, "stop", reason)


@pytest.mark.parametrize("pieces", [["Paris"], [" Paris"], [" Par", "is"], [" ", "P", "a", "r", "is"], ["Par", "is"]])
def test_a_bad_word_is_banned_however_it_is_split(say, tokenizer, pieces):
    script = [token_id for piece in ["In", *pieces] for token_id in tokenizer.encode(piece).ids]
    assert "Paris" in say(script).text()
    found = say(script, bad_words=["Paris"]).token_ids()
    assert found[: len(script) - 1] == script[:-1] and found[len(script) - 1] != script[-1]


def test_a_word_that_only_holds_a_bad_word_is_written(say):
    assert say("A category of New Jersey", bad_words=["cat", "New York"]).text() == "A category of New Jersey"
    assert "New York" not in say("To New York", bad_words=["New York"]).text()


def test_bans_that_leave_no_token_end_the_reply_with_an_error(say):
    failed = say("Yes", allowed_token_ids=[END], min_tokens=2).events[-1]
    assert (failed.status, failed.param) == (400, "allowed_token_ids")


@pytest.mark.parametrize("fields", [{"allowed_token_ids": [3]}, {"bad_words": ["a"]}])
def test_a_device_is_not_left_to_sample_under_a_ban(text_model, fields):
    sampling = Sampling(**fields)
    assert Sampler(sampling, 0, [], (), TokenBans.of(sampling, text_model)).metadata(1) is None


@pytest.mark.parametrize(("window", "sampled"), [(None, 3), (64, 3), (2, 0), (0, 0)])
def test_the_penalty_counts_the_newest_tokens_of_prompt_and_reply(window, sampled):
    sampler = Sampler(Sampling(temperature=0, repetition_penalty=2, repeat_last_n=window), 0, [0, 1], ())
    sampler.accept(2)
    assert sampler.sample(np.array([4, 3.9, 3.8, 3], np.float32)) == sampled


@pytest.mark.parametrize(
    ("predicted", "num_rejected", "most_steps"),
    [
        (POEM, 0, 4),
        (POEM.replace("blue", "green"), 1, 9),
        (POEM.replace("a blue hen sat on my new gate while ", ""), 0, 18),
        (POEM.replace("mill,", "mill very early in June,"), 4, 9),
        ("Nothing like it at all", 5, 28),
    ],
)
def test_a_prediction_saves_steps_and_changes_nothing(say, tokenizer, predicted, num_rejected, most_steps):
    prediction = tokenizer.encode(predicted).ids
    run = say(POEM, {"prediction": prediction})
    assert run.text() == POEM and sum(map(bool, say.runner.steps)) <= most_steps
    counts = run.usage.accepted_prediction_tokens, run.usage.rejected_prediction_tokens
    assert counts == (len(prediction) - num_rejected, num_rejected)


@pytest.mark.parametrize(
    ("prompts", "fields", "param"),
    [
        ([Prompt([5] * 3300)], {"n": 128, "prompt_logprobs": 20}, "prompt_logprobs"),
        ([Prompt([5] * 100, offsets=[0] * 100)] * 2048, {"prompt_logprobs": 20}, "logprobs"),
        ([Prompt([5] * 8000)] * 16, {"n": 128, "return_token_ids": True}, "return_token_ids"),
        ([Prompt([5], echo=" " * 200_000)], {"n": 128}, "echo"),
        ([Prompt([5] * 9000)] * 16, {"n": 128}, "n"),
    ],
)
def test_prompts_are_priced_by_their_choices(prompts, fields, param):
    check_task(Task(prompts=prompts[:1], sampling=Sampling(**fields | {"n": 1})), 10, 10_000)
    with pytest.raises(RequestError) as raised:
        check_task(Task(prompts=prompts, sampling=Sampling(**fields)), 10, 10_000)
    assert raised.value.event.param == param
