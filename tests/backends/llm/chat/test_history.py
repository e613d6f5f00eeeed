"""Any history renders whole, whatever its template refuses, drops or moves."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.chat.encoder import ChatEncoder
from despina_backends.llm.chat.renderer import ChatRenderer
from despina_backends.llm.tokenizer import load_tokenizer
from despina_wire.errors import RequestError
from despina_wire.requests import MAX_MESSAGES, ChatRequest, Message, Tool, ToolCall
from support.templates import QUIRKS, quirky
from templates import MODES, check, outcome, renderer_of, written

TOOLS = MODES["tools"]
_SYSTEM_IN_THE_LAST_TURN = quirky(
    turns="messages if m.role != 'system'",
    content="messages[0].content * (loop.last and m.role == 'user' and messages[0].role == 'system') + m.content",
)
_PIECES = ["user", "empty-user", "assistant", "empty-assistant", "system", "developer", "call:a", "result:z"]
_PIECES += ["call:a result:a", "text-call:ab result:b result:a", "text-call:a empty-result:a"]


def prompt(template, history, **fields):
    messages = written(history) if isinstance(history, str) else history
    return renderer_of(QUIRKS.get(template, template)).render(ChatRequest(messages=messages, **fields)).text


@pytest.mark.parametrize("quirk", QUIRKS)
def test_nothing_is_refused_lost_or_moved_and_every_prefix_is_kept(quirk):
    assert [each for each in check(renderer_of(QUIRKS[quirk])) if each[0] not in ("whole", "kept")] == []


@pytest.mark.parametrize("template", [*QUIRKS.values(), _SYSTEM_IN_THE_LAST_TURN], ids=[*QUIRKS, "system last"])
def test_any_order_of_turns_renders_whole(template):
    renderer = renderer_of(template)

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(_PIECES), min_size=1, max_size=7), st.sampled_from(list(MODES.values())))
    def renders(pieces, fields):
        assert outcome(renderer, ChatRequest(messages=written(" ".join(pieces)), **fields)) == "whole"

    renders()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ raise_exception('No') }}", "refused"),
        ("{{ messages[0].content }}", "lost"),
        ("{{ messages | reverse | map(attribute='content') | join }}", "misplaced"),
    ],
)
def test_the_checker_sees_each_fault(template, expected):
    results = {result for result, _ in check(renderer_of(template))}
    assert expected in results and ("changed" in results or expected == "lost")


def test_a_template_that_takes_a_history_gets_it_as_it_is():
    assert prompt("none", "assistant user user developer assistant assistant") == (
        "<assistant>text00.<user>text01.<user>text02.<system>text03.<assistant>text04.<assistant>text05.<assistant>"
    )


def test_turns_are_joined_for_a_template_that_demands_alternation():
    assert prompt("strict alternation", "system user user assistant assistant system user") == (
        "<user>text00.\n\ntext01.\n\ntext02.<assistant>text03.\n\ntext04.<user>text05.\n\ntext06.<assistant>"
    )


def test_each_call_is_followed_by_its_result_where_a_turn_holds_one_call():
    call = '<assistant>{{"name": "find", "parameters": {{"key": "text01{}."}}}}'.format
    expected = f"<user>text00.{call('a')}<tool>text03.{call('b')}<tool>text02.<assistant>"
    assert prompt("refuses two calls", "user call:ab result:b result:a") == expected


def test_results_with_no_ids_answer_the_calls_in_order():
    history = "user call:ab result:{} result:{}".format
    assert prompt("refuses two calls", history("", "")) == prompt("refuses two calls", history("a", "b"))


def test_an_opening_of_the_assistants_is_not_passed_off_as_the_users():
    template = "<user>{{ messages[0].content }}" + quirky(turns="messages[1:]")
    assert prompt(template, "assistant user") == "<user><assistant>text00.<user>text01.<assistant>"


def test_a_later_system_message_is_not_passed_off_as_the_assistants():
    template = "{% for m in messages %}<{{ 'user' if m.role == 'user' else 'model' }}>{{ m.content }}{% endfor %}"
    assert prompt(template, "user assistant system") == "<user>text00.<model>text01.<user>text02."


def test_an_empty_final_message_is_continued_from_nothing():
    assert prompt("refuses empty turns", "user empty-assistant", continue_final_message=True).endswith("<assistant>")


def test_emulation_adds_no_turn_that_the_user_never_had():
    note, turns = prompt("no calls", "user", **TOOLS).split("<user>")
    assert turns == "text00.<assistant>" and note.startswith("<system>") and "<assistant>" not in note


@pytest.mark.parametrize(
    ("ending", "count"), [("", 1), ("system", 0), ("call:b result:b", 1), ("user", 0), ("assistant user", 0)]
)
def test_emulation_asks_for_an_answer_only_after_the_newest_result(ending, count):
    found = prompt("no calls", f"user call:a result:a {ending}", **TOOLS)
    assert found.count("plain words") == found.rpartition("Result:")[2].count("plain words") == count


@pytest.mark.parametrize("mode", ["none", "no tools"])
def test_a_model_that_may_not_call_is_shown_no_words_as_its_own_but_its_own(mode):
    found = prompt("no calls", "user text-call:a result:a call:b result:b assistant user", **MODES[mode])
    assert [turn.partition("<user>")[0] for turn in found.split("<assistant>")[1:]] == ["text01.", "text05.", ""]


@pytest.mark.parametrize("flawed", [{"properties": {"a": "str"}}, {"properties": []}, {"type": "object"}])
def test_a_schema_that_the_template_cannot_walk_is_shown_in_the_description(flawed):
    walk = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ p.type + ' ' }}"
    sound = TOOLS["tools"][0]
    found = prompt(quirky(walk + "{% endfor %}" * 2), "user", tools=[Tool(name="f", parameters=flawed), sound])
    first, second = (tool["function"] for tool in json.loads(found.partition("Tools: ")[2].partition("<user>")[0]))
    assert json.dumps(flawed) in first["description"] and second["parameters"] == sound.parameters


def test_the_longest_history_renders_and_more_calls_than_that_are_refused():
    many = [Message(role="user", content="x")] * MAX_MESSAGES
    assert prompt("strict alternation", many).count("x") == MAX_MESSAGES
    calls = [ToolCall(id="a", name="f", arguments="{}")] * (MAX_MESSAGES + 1)
    with pytest.raises(RequestError, match="tool calls"):
        prompt("refuses two calls", [Message(role="assistant", content="", tool_calls=calls)])


@pytest.mark.parametrize("quirk", ["none", "no calls"])
def test_a_call_whose_arguments_are_too_deep_to_escape_is_no_internal_error(small, quirk):
    renderer = ChatRenderer(small, ChatEncoder(load_tokenizer(small)).escape, trust_request_template=True)
    call = ToolCall(id="a", name="f", arguments='{"a": ' * 700 + "1" + "}" * 700)
    messages = [*written("user"), Message(role="assistant", content="", tool_calls=[call])]
    with suppress(RequestError):  # Where a comprehension takes no frame, as in Python 3.12, it renders.
        renderer.render(ChatRequest(messages=messages, chat_template=QUIRKS[quirk], **TOOLS))


def test_a_template_that_is_too_slow_over_a_history_is_stopped(monkeypatch):
    monkeypatch.setattr("despina_backends.llm.chat.template.MAX_RENDER_SECONDS", 0.1)
    searching = quirky(each="{% for other in messages if other.role == 'tool' %}{% endfor %}")
    with pytest.raises(RequestError, match="send fewer messages"):
        prompt(searching, [Message(role="user", content="x")] * 4096)


def with_templates(small, folder, layout, **named):
    folder.mkdir()
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(small.folder / name, folder / name)
    settings = small.read("tokenizer_config.json")
    if layout == "files":
        (folder / "chat_template.jinja").write_text(named["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
    else:
        settings["chat_template"] = [{"name": name, "template": source} for name, source in named.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ChatRenderer(Checkpoint(folder), lambda variables: variables, False)


@pytest.mark.parametrize("layout", ["files", "list"])
def test_the_template_for_tools_is_chosen_as_transformers_does(small, tmp_path, layout):
    named = {"default": quirky("Plain", call=None), "tool_use": quirky("For tools")}
    renderer = with_templates(small, tmp_path / "model", layout, **named)
    reference, (tool,) = AutoTokenizer.from_pretrained(tmp_path / "model"), TOOLS["tools"]
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    for fields, tools in [({}, None), (TOOLS, [{"type": "function", "function": function}])]:
        rendered = renderer.render(ChatRequest(messages=written("user"), **fields))
        messages = [{"role": "user", "content": "text00."}]
        assert rendered.text == reference.apply_chat_template(messages, tools=tools, tokenize=False)
    assert rendered.text.startswith("For tools") and rendered.reply_format.tool_parser == "hermes"


def test_a_template_for_tools_gives_way_if_its_calls_could_not_be_read(small, tmp_path):
    unknown = quirky("For tools").replace("<tool_call>", "Action:")
    renderer = with_templates(small, tmp_path / "model", "list", default=quirky("Plain", call=None), tool_use=unknown)
    assert renderer.render(ChatRequest(messages=written("user"), **TOOLS)).text.startswith("Plain")
