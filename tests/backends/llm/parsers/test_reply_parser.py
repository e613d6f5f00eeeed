import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_backends.llm.parsers.formats import TOOL_FORMATS
from despina_backends.llm.parsers.reply_format import ReplyFormat, Thinking, first_state
from despina_backends.llm.parsers.reply_parser import ReplyParser
from despina_wire.events import Delta
from despina_wire.requests import Tool
from support.templates import ARGUMENTS, CLOCK, REPLIES, WEATHER


def format_of(tool_parser, state="unopened", tools=(WEATHER, CLOCK)):
    start, end = TOOL_FORMATS[tool_parser].thinking_markers or ("<think>", "</think>")
    thinking = Thinking(start=start, end=end, state=state)
    return ReplyFormat(tool_parser=tool_parser, thinking=thinking, tools=[Tool(**tool) for tool in tools])


def parse(reply_format, text, cuts=()):
    parser, deltas = ReplyParser(first_state(reply_format), lambda: "id"), []
    for start, stop in pairwise([0, *sorted(cuts), len(text)]):
        deltas.append(Delta(0))
        parser.add(text[start:stop], deltas[-1])
    parser.flush(deltas[-1])
    calls = {}
    for call in (call for delta in deltas for call in delta.calls):
        assert bool(call.name) == bool(call.id) == (call.index not in calls)
        calls.setdefault(call.index, [call.name, ""])[1] += call.arguments
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas), list(calls.values())


@pytest.mark.parametrize("tool_parser", REPLIES)
def test_each_tool_parser_gives_its_reasoning_answer_and_calls(tool_parser):
    reasoning, answer, calls = parse(format_of(tool_parser), REPLIES[tool_parser])
    assert (reasoning, answer) == ("Hm, 1 < 2.", "Let me [see] {that}.")
    expected = [("weather", ARGUMENTS), ("weather2", {})][: 1 if tool_parser in ("llama3", "harmony") else 2]
    assert [(name, json.loads(arguments)) for name, arguments in calls] == expected


@pytest.mark.parametrize("tool_parser", REPLIES)
@given(data=st.data())
def test_the_split_makes_no_difference_wherever_the_reply_is_cut_off(tool_parser, data):
    text = REPLIES[tool_parser]
    text = text[: len(text) - data.draw(st.integers(0, len(text)))]
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=80) | st.just(range(len(text))))
    assert parse(format_of(tool_parser), text, cuts) == parse(format_of(tool_parser), text)


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "think", ">", " ", "\n", "a"])), st.data())
def test_any_text_parses_alike_however_it_is_split(parts, data):
    text, reply_format = "".join(parts), format_of("hermes", data.draw(st.sampled_from(["unopened", "open"])), tools=())
    assert parse(reply_format, text, data.draw(st.lists(st.integers(0, len(text))))) == parse(reply_format, text)


@pytest.mark.parametrize(
    ("state", "text", "expected"),
    [
        ("open", "\nSo.\n</think>\n\nYes. \n", ("So.", "Yes. \n")),
        ("open", "Cut off </th", ("Cut off </th", "")),
        ("unopened", " A <think> tag.", ("", " A <think> tag.")),
        ("unopened", "<think>\n", ("\n", "")),
        ("unopened", "<think>\n\n</think>\n\n", ("", "")),
        ("unopened", "<thi", ("", "<thi")),
        ("closed", "a <tool", ("", "a <tool")),
    ],
)
def test_reasoning_starts_where_the_prompt_left_it_and_no_text_is_lost(state, text, expected):
    assert parse(format_of("hermes", state), text)[:2] == expected


@pytest.mark.parametrize("tool_parser", REPLIES)
def test_work_is_linear_since_little_is_ever_held(tool_parser):
    text = REPLIES[tool_parser].replace("Zürich", "x" * 3000).replace("Hm", "y" * 3000).replace("Let", "z" * 3000)
    parser, out = ReplyParser(first_state(format_of(tool_parser)), lambda: "id"), Delta(0)
    for count, character in enumerate(text, 1):
        parser.add(character, out)
        assert count - len(out.text + out.reasoning) - sum(len(call.arguments) for call in out.calls) < 350
