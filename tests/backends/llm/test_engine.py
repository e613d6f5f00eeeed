"""The engine's handling of requests, on a model whose words the test decides."""

import pytest

from despina_backends.llm import batching
from despina_backends.llm.kv_cache import KVBudget
from despina_wire.errors import RequestError
from despina_wire.events import Accepted, Delta, Done, Scored
from despina_wire.sampling import RepetitionDetection
from support.engines import Run
from support.scripted import ScriptedRunner, scripted_engine

EOS = 2
PROMPT = [100]


@pytest.fixture
def start(text_model):
    engines = []

    def start(runner, **options):
        engines.append(scripted_engine(runner, text_model, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def saying(start, tokenizer):
    def saying(text, **sampling):
        script = [*tokenizer.encode(text).ids, EOS]
        return Run(start(ScriptedRunner(lambda seen: script[(len(seen) - 1) % len(script)])), PROMPT, **sampling)

    return saying


def ending(run):
    last = run.deltas()[-1]
    return run.text(), last.finish_reason, last.stop_reason


@pytest.mark.parametrize(
    ("said", "sampling", "expected"),
    [
        ("one two three", {}, ("one two three", "stop", None)),
        ("one two three", {"max_tokens": 2}, ("one two", "length", None)),
        ("one two three", {"max_tokens": 0}, ("", "length", None)),
        ("one two three", {"stop": ["o th"]}, ("one tw", "stop", "o th")),
        ("one two three", {"stop": ["two four", "three!"]}, ("one two three", "stop", None)),
        ("one two three", {"stop": ["two three"], "max_tokens": 2}, ("one two", "length", None)),
        ("one two three", {"stop": ["two"], "max_tokens": 2}, ("one ", "stop", "two")),
        ("one two one two", {"stop": ["two"], "min_tokens": 2}, ("one two one ", "stop", "two")),
        ("one two three", {"stop_token_ids": [827]}, ("one", "stop", 827)),
        ("one two", {"ignore_eos": True, "max_tokens": 4}, ("one twoone", "length", None)),
        (
            "go on and on and on and on",
            {"repetition_detection": RepetitionDetection(max_pattern_size=3, min_count=2)},
            ("go on and on and", "length", "repetition_detected"),
        ),
    ],
)
def test_how_a_reply_ends(saying, said, sampling, expected):
    assert ending(saying(said, **sampling)) == expected


def test_a_reply_cut_inside_a_character_ends_with_a_replacement(saying):
    assert saying("🦩", max_tokens=1).text() == "\ufffd"


def test_a_reply_ends_at_the_end_of_the_context(start):
    run = Run(start(ScriptedRunner(lambda _: 100, context_length=20)), [5] * 15, max_tokens=1000)
    assert (run.usage.completion_tokens, run.deltas()[-1].finish_reason) == (5, "length")


def test_prompt_logprobs_come_before_any_choice_even_when_others_hit_the_cache(start):
    engine, prompt = start(ScriptedRunner(lambda _: 100), step_tokens=8), list(range(50, 90))
    assert Run(engine, prompt, max_tokens=1).usage.cached_tokens == 0
    events = Run(engine, prompt, n=3, max_tokens=1, prompt_logprobs=0).events
    assert [type(event) for event in events] == [Accepted, Scored, Delta, Delta, Delta, Done]


def test_a_cancelled_request_runs_no_further_step(start):
    runner = ScriptedRunner(lambda _: 100, num_slots=1)
    engine = start(runner)
    runner.may_run.clear()
    running, queued = Run(engine, PROMPT), Run(engine, PROMPT)
    running.cancel()
    queued.cancel()
    runner.may_run.set()
    assert [run.events[-1].code for run in (running, queued)] == ["cancelled"] * 2
    assert len(runner.steps) <= 1


def test_a_failed_step_fails_its_requests_and_not_the_engine(start):
    engine = start(ScriptedRunner(lambda seen: 100 // (seen[0] - 13)))
    assert Run(engine, [13]).events[-1].status == 500
    assert Run(engine, [14], max_tokens=2).token_ids() == [100, 100]


def lose_the_device(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_a_request_whose_prefix_cannot_be_restored_fails_and_does_not_wait_forever(start):
    runner = ScriptedRunner(lambda _: EOS)
    engine, prompt = start(runner), list(range(50, 90))
    for earlier in (prompt, PROMPT):  # The second frees the slot of the first.
        assert Run(engine, earlier).token_ids() == [EOS]
    runner.stores[0].copy = lose_the_device
    assert Run(engine, prompt).events[-1].status == 500


def test_a_preemption_that_fails_ends_its_requests_and_not_the_engine(start):
    runner = ScriptedRunner(lambda _: 100)
    runner.budget, runner.stores[0].vacate = KVBudget(100), lose_the_device
    engine = start(runner, draft_tokens=0)
    assert Run(engine, [5], [6], max_tokens=90).events[-1].status == 500
    assert engine.stats() == (0, 0)


def test_a_prompt_waits_for_memory_and_is_refused_with_the_sizes_if_none_comes(start, monkeypatch):
    runner = ScriptedRunner(lambda _: EOS)
    runner.budget, runner.stores[0].page_bytes = KVBudget(0, alone=1 << 20), 1 << 20
    engine = start(runner)
    waiting = Run(engine, [7] * 40)
    assert Run(engine, PROMPT).token_ids() == [EOS]
    runner.budget = KVBudget(3 << 20)
    assert waiting.token_ids() == [EOS]
    monkeypatch.setattr(batching, "_STARVED_SECONDS", 0.1)
    failed = Run(engine, [8] * 70).events[-1]
    assert failed.status == 503 and "70 tokens need 5 MiB of KV cache, and the machine has 3 MiB" in failed.message


def test_a_full_queue_refuses_until_there_is_room(start):
    runner = ScriptedRunner(lambda _: EOS, num_slots=1)
    engine = start(runner, max_sequences=1, max_queued=1)
    runner.may_run.clear()
    admitted = [Run(engine, PROMPT), Run(engine, PROMPT)]
    with pytest.raises(RequestError) as caught:
        Run(engine, PROMPT)
    runner.may_run.set()
    assert caught.value.event.status == 429
    assert [run.token_ids() for run in admitted] == [[EOS], [EOS]]
    assert Run(engine, PROMPT).token_ids() == [EOS]
