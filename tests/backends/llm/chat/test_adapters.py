"""Templates that take tools, calls or the reasoning switch in ways of their own."""
# ruff: noqa: RUF001

import json

import pytest

from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.options import PromptOptions
from despina_wire.errors import RequestError
from despina_wire.requests import ChatRequest, Message, Tool, ToolCall
from support.templates import quirky, with_special_markers
from templates import MODES, TRIPS, renderer_of, round_trips, written

TOOLS = MODES["tools"]
_TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}CALLS</>{% endfor %}"
_HEADER = "{% if add_generation_prompt %}<assistant>{% endif %}"


def template(before="", call="", after=""):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return before + _TURNS.replace("CALLS", calls) + _HEADER + after


WITHOUT_CALLS = {
    "hermes": template("{{ xml_tools }}"),
    "lfm2": template("List of tools: {{ tools }}"),
    "granite3": template("Write <|tool_call|> followed by a list. {{ tools }}"),
    "phi4-mini": template("{% if messages[0].tools %}{{ '<|tool|>' + messages[0].tools + '<|/tool|>' }}{% endif %}"),
}
_DEEPSEEK = template(call="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}")
_KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>ID<|tool_call_argument_begin|>{{ f.arguments | tojson }}"


def render(source, history, **fields):
    return renderer_of(source).render(ChatRequest(messages=written(history), **fields))


@pytest.mark.parametrize(("name", "source"), WITHOUT_CALLS.items())
def test_a_template_that_cannot_write_calls_is_given_them_in_its_models_format(name, source):
    rendered = render(source, "user text-call:a result:a", **TOOLS)
    assert rendered.reply_format.tool_parser == name and rendered.text.count("Finds a value.") == 1
    assert "<assistant>text01.\n<" in rendered.text and "<tool>text02." in rendered.text
    assert round_trips(renderer_of(source), TRIPS["awkward"])


def test_a_template_with_no_place_for_tools_gets_them_after_the_system_message_and_arguments_as_text():
    rendered = render(_DEEPSEEK, "system user call:a result:a", **TOOLS)
    system, _, rest = rendered.text.partition("</>")
    assert rendered.reply_format.tool_parser == "deepseek-v3.1"
    assert system.startswith("<system>text00.\n\n") and "Finds a value." in system and "<｜tool▁sep｜>" in system
    assert 'find<｜tool▁sep｜>{"key": "text02a."}' in rest
    assert render(_DEEPSEEK, "user").text == "<user>text00.</><assistant>"


def test_a_template_that_garbles_later_calls_is_given_them_all_written_out():
    only_first = "{{ '<｜tool▁calls▁begin｜>' if m == messages | selectattr('tool_calls') | first }}"
    source = _DEEPSEEK.replace("<｜tool▁calls▁begin｜>", only_first)
    text = render(source, "user call:a result:a call:b result:b", **TOOLS).text
    assert text.partition("<user>")[2].count("<assistant><｜tool▁calls▁begin｜>") == 2


@pytest.mark.parametrize(("written_id", "last"), [("{{ c.id }}", 2), ("functions.{{ f.name }}:{{ loop.index0 }}", 0)])
def test_kimis_results_are_headed_by_the_ids_that_their_calls_have(written_id, last):
    source = template("{{ tools }}", _KIMI.replace("ID", written_id)).replace("</>", "#{{ m.tool_call_id }}</>")
    text = render(source, "user call:ab result:a result:b call:c result:c", **TOOLS).text
    assert "text03.#functions.find:1<" in text and f"text05.#functions.find:{last}<" in text
    assert f'find:{last}<|tool_call_argument_begin|>{{"key": "text04c."}}' in text


def test_a_call_is_never_written_outside_a_turn():
    source = quirky(content="'' if m.tool_calls else m.content + '</>'").removesuffix("<assistant>") + _HEADER
    goes_on = "{% if loop.first or loop.previtem.role != m.role %}<{{ m.role }}>{% endif %}"
    text = render(source.replace("<{{ m.role }}>", goes_on), "user text-call:a result:a", **TOOLS).text
    assert "text01.</><user></><assistant><tool_call>" in text


@pytest.mark.parametrize(
    ("ending", "on", "off"),
    [
        ("{{ '<think>' if thinking else '</think>' }}", "<think>", "</think>"),
        ("{# <think> #}{{ '!' if enable_thinking }}", "!", ""),
        ("{# <think> #}{{ '!' if thinking }}", "<think>", "<think></think>"),
    ],
)
def test_reasoning_is_switched_by_the_templates_own_variable_if_it_has_one(ending, on, off):
    prompts = [render(template(after=ending), "user", enable_thinking=each).text for each in (True, False)]
    assert [prompt.partition("<assistant>")[2] for prompt in prompts] == [on, off]


def test_only_the_markers_of_a_written_call_are_special_and_not_those_in_its_arguments(tiny, tmp_path):
    folder, marker = with_special_markers(tiny("qwen3"), tmp_path / "model"), "<|tool_call_end|>"
    processor = InputProcessor(PromptOptions(checkpoint=str(folder), trust_request_chat_template=True))
    call = ToolCall(id="a", name="f", arguments=json.dumps({marker: marker}))
    messages = [Message(role="user", content=marker), Message(role="assistant", content=marker, tool_calls=[call])]
    request = ChatRequest(messages=messages, tools=[Tool(name="f")], chat_template=WITHOUT_CALLS["lfm2"])
    token_ids = processor.task(request).prompts[0].token_ids
    assert processor.detokenize(token_ids).count(marker) == 5
    assert [processor.detokenize([each]) for each in token_ids].count(marker) == 1


_BY_EFFORT = template(after="{{ reasoning_effort }}<think>{{ '</think>' if reasoning_effort not in ['low', 'high'] }}")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "<think></think>"),
        ({"enable_thinking": True}, "high<think>"),
        ({"enable_thinking": True, "reasoning_effort": "minimal"}, "low<think>"),
        ({"enable_thinking": True, "chat_template_kwargs": {"reasoning_effort": "low"}}, "low<think>"),
        ({"enable_thinking": False, "reasoning_effort": "high"}, "<think></think>"),
        ({"reasoning_effort": "none"}, "<think></think>"),
    ],
)
def test_a_template_that_knows_only_efforts_is_switched_by_one(fields, ending):
    assert render(_BY_EFFORT, "user", **fields).text.partition("<assistant>")[2] == ending


def test_reasoning_is_refused_where_the_template_always_closes_the_block():
    with pytest.raises(RequestError, match="closes the reasoning block"):
        render(template(after="<think></think>"), "user", enable_thinking=True)


_STRING = {"type": "string"}
_WALKER = template(
    "{% for t in tools or [] %}{{ t.function.description }}("
    "{% for name, p in t.function.parameters.properties.items() if name not in ['description', 'type'] %}"
    "{{ raise_exception('No') if name == 'odd' }}{{ name }}:{{ p.type }}{{ p.enum }}{% endfor %}){% endfor %}",
    "<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
)


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"description": _STRING}},
        {"properties": {"type": {}}},
        {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": _STRING}},
        {"properties": {"a": {"anyOf": [{"enum": ["x"]}, {"type": "null"}]}}},
        {"properties": {"a": {"type": "array", "items": {"properties": {"b": _STRING}}}}},
        {"properties": {"a": {"const": "x"}, "odd": _STRING}},
        {"properties": {}, "allOf": [{"properties": {"a": _STRING}}]},
    ],
)
def test_only_a_tool_whose_schema_the_template_would_cut_has_it_in_its_description(parameters):
    whole = Tool(name="g", description="Whole.", parameters={"properties": {"title": _STRING | {"enum": ["x"]}}})
    tools = [whole, Tool(name="f", description="Cut.", parameters=parameters)]
    start = f"Whole.(title:string['x'])Cut. Its arguments fit this JSON schema: {json.dumps(parameters)}("
    assert render(_WALKER, "user", tools=tools).text.startswith(start)
    assert "JSON schema" not in render(WITHOUT_CALLS["lfm2"], "user", tools=tools).text
