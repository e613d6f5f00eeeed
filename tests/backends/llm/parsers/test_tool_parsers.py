"""From a template to parsed calls, through the real input processor, engine and grammar, on a scripted model."""

import json
import random
import re

import jsonschema
import pytest

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.models.config import TextModel
from despina_backends.llm.options import PromptOptions
from despina_wire.requests import ChatRequest, Message, Tool, ToolCall
from support.engines import Run
from support.scripted import ScriptedRunner, scripted_engine
from support.templates import ARGUMENTS, CLOCK, REPLIES, TEMPLATES, WEATHER, with_special_markers

TOOLS = [Tool(**WEATHER), Tool(**CLOCK)]
EOS = 2


class Rig:
    def __init__(self, folder):
        self.model = TextModel.read(Checkpoint(folder))
        self.processor = InputProcessor(PromptOptions(checkpoint=str(folder), trust_request_chat_template=True))
        self.runner = ScriptedRunner(None, context_length=4096)
        self.engine = scripted_engine(self.runner, self.model)

    def task(self, tool_parser, **fields):
        defaults = {
            "messages": [Message(role="user", content="Hi")],
            "chat_template": TEMPLATES.get(tool_parser, tool_parser),
        }
        return self.processor.task(ChatRequest(**defaults | {"temperature": 0, "max_tokens": 400} | fields))

    def prompt(self, tool_parser, **fields):
        return self.processor.detokenize(self.task(tool_parser, **fields).prompts[0].token_ids)

    def say(self, tool_parser, text, **fields):
        task = self.task(tool_parser, **fields)
        script, start = self.model.vocabulary.encode_continuation(text), len(task.prompts[0].token_ids)
        self.runner.next_token = lambda seen: [*script[len(seen) - start :], EOS][0]
        return Run(self.engine, task=task)


@pytest.fixture(scope="module", params=["markers as text", "markers as special tokens"])
def rig(request, tiny, tmp_path_factory):
    folder = tiny("qwen3")
    if "special" in request.param:
        folder = with_special_markers(folder, tmp_path_factory.mktemp("markers") / "model")
    rig = Rig(folder)
    assert bool(rig.model.vocabulary.ids_of(["<tool_call>"])) == ("special" in request.param)
    yield rig
    rig.engine.close()


def calls_of(run):
    return [(name, json.loads(arguments)) for _, name, arguments in run.calls()]


def ending(run):
    return run.deltas()[-1].finish_reason


@pytest.mark.parametrize("tool_parser", REPLIES)
def test_the_format_is_found_and_its_grammar_lets_a_true_reply_through(rig, tool_parser):
    assert rig.task(tool_parser, tools=TOOLS).reply_format.tool_parser == tool_parser
    run = rig.say(tool_parser, REPLIES[tool_parser], tools=TOOLS)
    assert (run.reasoning(), run.text(), ending(run)) == ("Hm, 1 < 2.", "Let me [see] {that}.", "tool_calls")
    assert (
        calls_of(run) == [("weather", ARGUMENTS), ("weather2", {})][: 1 if tool_parser in ("llama3", "harmony") else 2]
    )
    assert len({call_id for call_id, _, _ in run.calls()}) == len(run.calls())
    assert run.usage.reasoning_tokens > 0


@pytest.mark.parametrize("tool_parser", REPLIES)
def test_a_model_that_babbles_still_makes_calls_that_fit(rig, tool_parser):
    properties = {"n": {"type": "integer", "minimum": 3, "maximum": 9}, "s": {"type": "string", "maxLength": 3}}
    schema = {"type": "object", "properties": properties | {"e": {"enum": ["a", 1]}}, "required": ["n", "s"]}
    for seed in range(4):
        rig.runner.next_token = lambda _, seed=seed: random.Random(seed).randrange(100, 40000)
        fields = {"tool_choice": "required", "enable_thinking": False, "temperature": 1, "seed": seed}
        run = Run(rig.engine, task=rig.task(tool_parser, tools=[Tool(name="f", parameters=schema)], **fields))
        assert (run.text(), ending(run)) == ("", "tool_calls")
        for _, arguments in calls_of(run):
            jsonschema.validate(arguments, schema)


def test_a_grammar_leaves_no_room_for_endless_whitespace(rig):
    space = rig.model.vocabulary.encode_continuation(" ")[0]
    rig.runner.next_token = lambda _: space
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    run = Run(rig.engine, task=rig.task("hermes", response_format=schema, enable_thinking=False))
    assert json.loads(run.text()) in ({"a": True}, {"a": False})
    assert run.usage.accepted_drafts > 0


def test_a_token_that_runs_past_the_marker_is_held_to_the_grammar(rig):
    run = rig.say("hermes", "<tool_call>.\nSorry", tools=[Tool(**CLOCK)])
    assert all(name == "weather2" for name, _ in calls_of(run)) and ending(run) in ("stop", "tool_calls")


def test_one_call_at_most_when_parallel_calls_are_off(rig):
    run = rig.say("hermes", REPLIES["hermes"], tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(run) == [("weather", ARGUMENTS)]


def test_generation_stops_once_the_calls_are_complete(rig):
    run = rig.say("hermes", REPLIES["hermes"] + "\nThe weather is fine.", tools=TOOLS)
    assert (run.text(), len(run.calls()), ending(run)) == ("Let me [see] {that}.", 2, "tool_calls")


def test_a_cut_off_call_is_length(rig):
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "' + "far " * 100
    run = rig.say("hermes", text, tools=TOOLS, max_tokens=40)
    assert ending(run) == "length" and run.calls()[0][2].startswith('{"city": "far far')


@pytest.mark.parametrize("tool_parser", REPLIES)
def test_with_tools_and_a_schema_the_model_may_call_or_answer(rig, tool_parser):
    fields = {"tools": TOOLS, "response_format": {"type": "object"}}
    opening = "<|channel|>final<|message|>" if tool_parser == "harmony" else "<think>So</think>\n"
    assert rig.say(tool_parser, opening + '{"name": "x"}', **fields).text() == '{"name": "x"}'
    assert (
        calls_of(rig.say(tool_parser, REPLIES[tool_parser].replace("Let me [see] {that}.\n", ""), **fields))[0][0]
        == "weather"
    )


@pytest.mark.parametrize("tool_parser", ["hermes", "mistral-args", "llama3"])
def test_no_marker_leaks_when_calls_are_not_allowed(rig, tool_parser):
    earlier = Message(role="assistant", content="", tool_calls=[ToolCall(id="1", name="weather", arguments="{}")])
    run = rig.say(tool_parser, REPLIES[tool_parser], messages=[earlier], tools=TOOLS, tool_choice="none")
    assert (run.text(), run.calls(), ending(run)) == ("Let me [see] {that}.", [], "stop")


@pytest.mark.parametrize("tool_parser", ["hermes", "mistral-args", "llama3"])
def test_tools_that_stay_in_the_prompt_are_still_not_called(rig, monkeypatch, tool_parser):
    assert rig.prompt(tool_parser, tools=TOOLS, tool_choice="none") == rig.prompt(tool_parser)
    monkeypatch.setattr(rig.processor._renderer, "_hides_unusable_tools", False)
    assert rig.prompt(tool_parser, tools=TOOLS, tool_choice="none") == rig.prompt(tool_parser, tools=TOOLS)
    run = rig.say(tool_parser, REPLIES[tool_parser], tools=TOOLS, tool_choice="none")
    assert (run.text(), run.calls(), ending(run)) == ("Let me [see] {that}.", [], "stop")


def test_a_template_that_refuses_a_system_message_gets_it_in_the_first_turn(rig):
    template = "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}|{% endfor %}"
    messages = [Message(role="system", content="Be brief."), Message(role="user", content="Hi")]
    assert rig.prompt(template, messages=messages) == "Be brief.\n\nHi|"


def test_a_late_end_marker_after_a_spent_budget_is_dropped(rig):
    assert rig.say("hermes", "<think></think></think>Yes", thinking_budget=5).text() == "Yes"


def test_stops_match_the_answer_and_not_the_reasoning(rig):
    run = rig.say("hermes", "<think>one two</think>three two four", stop=["two"])
    assert (run.reasoning(), run.text()) == ("one two", "three ")


@pytest.mark.parametrize("tool_parser", ["hermes", "harmony"])
def test_a_spent_budget_forces_the_end_marker(rig, tool_parser):
    word = rig.model.vocabulary.encode_continuation(" on")[0]
    rig.runner.next_token = lambda _: word
    run = Run(rig.engine, task=rig.task(tool_parser, enable_thinking=True, thinking_budget=3, max_tokens=80))
    assert run.reasoning() == "on on on" and run.text().startswith("on on")


def test_hidden_reasoning_is_counted_but_shows_nowhere(rig):
    run = rig.say("hermes", "<think>secret words</think>Yes", include_reasoning=False, logprobs=0)
    assert (run.reasoning(), run.text()) == ("", "Yes") and run.usage.reasoning_tokens >= 4
    assert b"secret" not in b"".join(token.utf8 for token in run.tokens())


def test_the_prompt_decides_where_reasoning_starts(rig):
    opened = TEMPLATES["hermes"] + "<think>\n"
    assert rig.say(opened, "So</think>Yes").reasoning() == "So"
    assert rig.prompt(opened, reasoning_effort="none").endswith("<think></think>")
    assert rig.say("hermes", "Yes", messages=[Message(role="user", content="<think>")]).text() == "Yes"


def test_a_template_that_knows_the_switches_gets_them(rig):
    template = "{{ enable_thinking }} {{ reasoning_effort }} </think> ."
    assert rig.prompt(template, reasoning_effort="xhigh").startswith("True high")


def test_history_is_replayed_with_ids_that_mistral_takes_even_after_a_cut_off_call(rig):
    call = ToolCall(id="call_from_elsewhere", name="weather", arguments='{"city": "Par')
    messages = [
        Message(role="assistant", content="", reasoning="Hm", tool_calls=[call]),
        Message(role="tool", content="Failed:", tool_call_id=call.id),
    ]
    prompt = rig.prompt("mistral-args", messages=messages)
    assert "<think>Hm</think>" in prompt and "Par" in prompt
    assert re.search(r"\[CALL_ID]([a-z0-9]{9})\[ARGS].*Failed:\1<", prompt, re.S)
    ((call_id, _, _),) = rig.say("mistral-args", "[TOOL_CALLS]weather2[ARGS]{}", tools=TOOLS).calls()
    assert re.fullmatch("[a-zA-Z0-9]{9}", call_id)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62)),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, -2.5),
        ({"type": "object", "properties": [], "required": None, "enum": None}, {}),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
        ({"const": {"pattern": "(?!a)", "required": None}}, {"pattern": "(?!a)", "required": None}),
        ({"const": None}, None),
    ],
)
def test_schemas_as_generators_write_them_are_enforced(rig, schema, value):
    schema, value = {"properties": {"pattern": {"anyOf": [schema]}}, "required": ["pattern"]}, {"pattern": value}
    assert json.loads(rig.say("hermes", json.dumps(value), response_format=schema).text()) == value
    call = f"<tool_call>{json.dumps({'name': 'f', 'arguments': value})}</tool_call>"
    assert calls_of(rig.say("hermes", call, tools=[Tool(name="f", parameters=schema, strict=True)])) == [("f", value)]


def test_a_lenient_tool_loses_only_the_patterns_that_cannot_be_enforced(rig):
    properties = {"a": {"type": "string", "pattern": r"\bx"}, "b": {"type": "string", "pattern": "^y$"}}
    tool = Tool(name="f", parameters={"properties": properties, "required": ["a", "b"]})
    run = rig.say("hermes", '<tool_call>{"name": "f", "arguments": {"a": "z", "b": "z"}}</tool_call>', tools=[tool])
    assert calls_of(run) == [("f", {"a": "z", "b": "y"})]


def tree(reference):
    properties = {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": reference}}}
    return {"type": "object", "properties": properties, "required": ["name"]}


@pytest.mark.parametrize(
    "schema",
    [
        tree("#"),
        {"$defs": {"Tree": tree("#/$defs/Tree")}, "$ref": "#/$defs/Tree"},
        {"allOf": [tree("#/allOf/0")]},
        {"anyOf": [tree("#/anyOf/0"), {"properties": {"id": {"type": "integer"}}, "required": ["id"]}]},
        {"properties": {"first": tree("#/properties/first")} | tree("#/properties/first")["properties"]},
    ],
)
def test_xml_parameters_follow_references(rig, schema):
    parameters = '<parameter=name>\na\n</parameter>\n<parameter=kids>\n[{"name": "b"}]\n</parameter>'
    text = f"<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>"
    run = rig.say("qwen-xml", text, tools=[Tool(name="f", parameters=schema)])
    assert calls_of(run) == [("f", {"name": "a", "kids": [{"name": "b"}]})]


@pytest.mark.parametrize(("budget", "text"), [(None, "So<issue_closed>"), (2, "So on on")])
def test_a_requests_own_markers_may_be_special_tokens_under_a_grammar(rig, budget, text):
    markers = {"thinking_start_token": "<issue_start>", "thinking_end_token": "<issue_closed>"}
    run = rig.say("hermes", f"<issue_start>{text}", response_format={"const": 1}, thinking_budget=budget, **markers)
    assert (run.reasoning(), run.text(), ending(run)) == ("So", "1", "stop")


def test_another_formats_special_token_is_not_written_into_the_arguments(rig):
    marker = "<|tool_call_end|>"
    run = rig.say("hermes", REPLIES["hermes"].replace("Zürich", marker), tools=TOOLS)
    is_special = len(rig.model.vocabulary.encode_continuation(marker)) == 1
    assert (marker in run.calls()[0][2]) != is_special


def test_gemmas_markers_are_read_whether_or_not_they_are_special_tokens(rig):
    call = "<|tool_call>call:{{ f.name }}{a:{{ f.arguments.a }}}<tool_call|>"
    template = "{{ tools }}{% for m in messages if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    template += call + "{% endfor %}."
    thought = "<|channel>thought\nSo.\n<channel|>"
    run = rig.say(template, thought + "Yes.")
    assert (run.reasoning(), run.text()) == ("So.", "Yes.")
    run = rig.say(template, thought + '<|tool_call>call:weather{city:<|"|>a"b<|"|>}<tool_call|>', tools=TOOLS)
    assert (run.reasoning(), calls_of(run), ending(run)) == ("So.", [("weather", {"city": 'a"b'})], "tool_calls")
