"""Every tool format, and every way to write arguments: found in a template, allowed by its grammar, and read back."""
# ruff: noqa: RUF001

import json
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from despina_backends.llm.chat.template import ChatTemplate
from despina_backends.llm.grammar.notation import JsonReader
from despina_backends.llm.parsers.formats import NATIVE_FORMATS
from despina_backends.llm.parsers.reply_format import ReplyFormat, Thinking, first_state
from despina_backends.llm.parsers.reply_parser import ReplyParser
from despina_wire.events import Delta
from despina_wire.requests import Tool
from despina_wire.sampling import Constraint
from support.grammars import SYNTAXES, babbles, call, says
from templates import read_calls

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    Tool(name="probe", parameters={"properties": {"a": INTEGER}}),
    Tool(name="probe2", parameters={"properties": {"s": STRING}}),
]
CALLS = [("probe", {"a": 7}), ("probe2", {"s": "x y"})]

_A, _S = '{"a": 7}', '{"s": "x y"}'
_ONE, _TWO = f'{{"name": "probe", "arguments": {_A}}}', f'{{"name": "probe2", "arguments": {_S}}}'


def both(text, separator="", first=("probe", _A), second=("probe2", _S)):
    return text.format(*first) + separator + text.format(*second)


def tagged(text, separator=""):
    return both(text, separator, ("probe", "a", 7, "false", "number"), ("probe2", "s", "x y", "true", "string"))


def dsml(section, lead="｜DSML｜"):
    text = '<@invoke name="{0}">\n<@parameter name="{1}" string="{3}">{2}</@parameter>\n</@invoke>\n'
    return f"<@{section}>\n{tagged(text)}</@{section}>".replace("@", lead)


def deepseek(text, separator):
    calls = both(f"<｜tool▁call▁begin｜>{text}<｜tool▁call▁end｜>", separator)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


_PAIR = "<arg_key>{1}</arg_key>\n<arg_value>{2}</arg_value>\n"
REPLIES = {
    "hermes": f"<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>",
    "llama3": f'{{"name": "probe", "parameters": {_A}}}',
    "mistral-list": f"[TOOL_CALLS] [{_ONE}, {_TWO}]",
    "mistral-args": both("[TOOL_CALLS]{}[ARGS]{}"),
    "harmony": f" to=functions.probe<|channel|>commentary json<|message|>{_A}",
    "deepseek-v3": deepseek("function<｜tool▁sep｜>{}\n```json\n{}\n```", "\n"),
    "deepseek-v3.1": deepseek("{}<｜tool▁sep｜>{}", ""),
    "kimi-k2": "<|tool_calls_section_begin|>"
    + both("<|tool_call_begin|>functions.{}:12<|tool_call_argument_begin|>{}<|tool_call_end|>")
    + "<|tool_calls_section_end|>",
    "granite3": f"<tool_call>[{_ONE}, {_TWO}]",
    "phi4-mini": f"<|tool_call|>[{_ONE}, {_TWO}]<|/tool_call|>",
    "nemotron": f"<TOOLCALL>[{_ONE}, {_TWO}]</TOOLCALL>",
    "apriel": f'<tool_calls>[{_ONE[:-1]}, "id": "call_1"}}, {_TWO}]</tool_calls>',
    "minimax-m1": f"<tool_calls>\n{_ONE}\n{_TWO}\n</tool_calls>",
    "gigachat3.1": f"<|function_call|>{_ONE}",
    "functionary": both("<function={}>{}</function>"),
    "apertus": f'<|tools_prefix|>[{{"probe": {_A}}}, {{"probe2": {_S}}}]<|tools_suffix|>',
    "command": "<|START_ACTION|>["
    + both('\n    {{"tool_call_id": "0", "tool_name": "{}", "parameters": {}}}', ",")
    + "\n]<|END_ACTION|>",
    "qwen-xml": tagged("<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>", "\n"),
    "seed": tagged("<seed:tool_call>\n<function={}>\n<parameter={}>{}</parameter>\n</function>\n</seed:tool_call>"),
    "glm": tagged("<tool_call>{}<arg_key>{}</arg_key><arg_value>{}</arg_value></tool_call>"),
    "hunyuan3": (
        "<tool_calls>\n" + tagged(f"<tool_call>{{0}}<tool_sep>\n{_PAIR}</tool_call>\n") + "</tool_calls>"
    ).replace(">", ":opensource>"),
    "k2-horizon": ("<tool_calls>\n" + tagged(f"<tool_call>{{0}}\n{_PAIR}</tool_call>\n") + "</tool_calls>")
    .replace("<", "<ifm|")
    .replace("ifm|/", "/ifm|"),
    "minimax-m2": "<minimax:tool_call>\n"
    + tagged('<invoke name="{}">\n<parameter name="{}">{}</parameter>\n</invoke>\n')
    + "</minimax:tool_call>",
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4": dsml("tool_calls"),
    "deepseek-v4.1": dsml("calls", "｜DSML｜ "),
    "kimi-k3": "<|open|>tools<|sep|>"
    + tagged(
        '<|open|>call tool="{0}" index="1"<|sep|><|open|>argument key="{1}" type="{4}"<|sep|>{2}'
        "<|close|>argument<|sep|><|close|>call<|sep|>"
    )
    + "<|close|>tools<|sep|>",
    "muse": tagged(
        ' to={0}<|message|><atem:function_calls>\n<atem:invoke name="{0}">\n'
        '<atem:parameter name="{1}">{2}</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
        "<|eom|><|start|>assistant",
    ),
    "lfm2": "<|tool_call_start|>[probe(a=7), probe2(s='x y')]<|tool_call_end|>",
    "olmo3": '<function_calls>probe(a=7)\nprobe2(s="x y")</function_calls>',
    "gemma4": '<|tool_call>call:probe{a:7}<tool_call|><|tool_call>call:probe2{s:<|"|>x y<|"|>}<tool_call|>',
}
"""`CALLS` as each model writes them, or the first where it makes one call."""


def parse(state, text, cuts=()):
    parser, out = ReplyParser(state, lambda: "id"), Delta(0)
    for start, stop in pairwise([0, *cuts, len(text)]):
        parser.add(text[start:stop], out)
    parser.flush(out)
    return out.reasoning, out.text, [(each.name, each.arguments) for each in out.calls]


def holding(value):
    return [Tool(name="f", parameters={"properties": {"v": value}, "required": ["v"]}, strict=True)]


def read_back(tool_parser, schema, value):
    """What comes out if a model may write this value, or else `None`."""
    calls = read_calls(ReplyFormat(tool_parser=tool_parser, tools=holding(schema)), call(tool_parser, {"v": value}))
    return calls and calls[0][1]


@pytest.mark.parametrize("name", NATIVE_FORMATS)
def test_a_format_is_found_allowed_and_read_at_every_split(name):
    text, reply_format = REPLIES[name], ReplyFormat(tool_parser=name, tools=TOOLS)
    template = "{{ tools }}{% for m in messages %}{% if m.tool_calls %}{% raw %}" + text + "{% endraw %}{% endif %}"
    assert ChatTemplate(template + "{% endfor %}").tool_parser == name

    expected = CALLS if "probe2" in text else CALLS[:1]
    assert read_calls(reply_format, text) == expected
    assert read_calls(reply_format, text.replace("7", "x")) is None
    assert read_calls(reply_format, text.replace("probe", "other")) is None
    state = first_state(reply_format)
    for cuts in [range(len(text)), *([cut] for cut in range(len(text)))]:
        assert parse(state, text, cuts) == ("", "", [(tool, json.dumps(each)) for tool, each in expected])


@pytest.mark.parametrize("name", NATIVE_FORMATS)
def test_a_model_that_babbles_makes_just_the_one_call_that_it_must(name):
    schema = {"properties": {"n": {"enum": [3, None]}, "s": STRING | {"maxLength": 3}}, "required": ["n", "s"]}
    tools = [Tool(name="f", parameters=schema)]
    reply = babbles(0, likes='"]},<', tool_parser=name, tools=tools, must_call=True, many_calls=False)
    (arguments,) = reply.arguments
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    jsonschema.validate(json.loads(arguments), schema)


_SIGNS = ['"', "'", "\\", "\n", " ", "{", "]", ")", ",", ":", "=", "<", '<|"', "</", "é🦩", "\x01", "None", "a"]
_TEXTS = st.lists(st.sampled_from([*_SIGNS, "<tool_call|>", "<|tool_call_end|>", "</tool_call>"]), max_size=5).map(
    "".join
)
_VALUES = st.recursive(
    _TEXTS | st.sampled_from([None, True, -2, 1.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("tool_parser", SYNTAXES)
@settings(max_examples=25)
@given(_TEXTS, _VALUES)
def test_any_value_is_read_back_whatever_signs_it_holds(tool_parser, text, value):
    arguments = {"s": text, "list": [value]}
    tools = [Tool(name="f", parameters={"properties": {"s": STRING, "list": {"type": "array"}}})]
    assert read_calls(ReplyFormat(tool_parser=tool_parser, tools=tools), call(tool_parser, arguments)) == [
        ("f", arguments)
    ]


@given(_VALUES)
def test_pythons_own_spelling_is_read(value):
    reader = JsonReader(NATIVE_FORMATS["lfm2"].arguments)
    assert json.loads(reader.read(f"(v={value!r})]")) == {"v": value} and reader.rest == "]"


def test_a_tags_end_inside_a_nested_string_does_not_end_the_value():
    assert read_back("glm", {"type": "array"}, ["</arg_value>"]) == {"v": ["</arg_value>"]}


@pytest.mark.parametrize("tool_parser", ["glm", "lfm2", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (STRING | {"minLength": 2, "maxLength": 3}, 'é"\n', "a"),
        (STRING | {"pattern": "^a.*z$"}, "a<z", "a<y"),
        (STRING | {"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"enum": ["a", "ab", 1, None, {"k": ["x"]}]}, {"k": ["x"]}, "b"),
        ({"enum": ["a", "abc", 1], "maxLength": 2}, "a", "abc"),
        ({"anyOf": [STRING | {"format": "time"}, INTEGER]}, 12, "12:60"),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["b", "a"], ["a", "a"]),
        ({"type": "object", "propertyNames": {"enum": ["a", "b:c"]}}, {"b:c": 1, "a": 2}, {"c": 1}),
    ],
)
def test_a_schema_holds_in_each_syntax(tool_parser, schema, right, wrong):
    assert read_back(tool_parser, schema, right) == {"v": right}
    assert read_back(tool_parser, schema, wrong) is None


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("uri", "https://me@example.com:80/a%20b?c=d#e", "example.com/a"),
        ("hostname", "a-1.example.com", "a-.com"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "fe80::1::2"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("duration", "P1DT2H", "P2H"),
    ],
)
def test_a_string_with_no_quotes_is_held_to_its_format(name, right, wrong):
    schema = STRING | {"format": name}
    assert (read_back("glm", schema, right), read_back("glm", schema, wrong)) == ({"v": right}, None)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({}, ["5 apples", 5, "[see]", [1, "a"], {"k": None}, True, "", " 5"]),
        ({"type": ["string", "null"]}, [None, "nullable", "5"]),
        ({"anyOf": [STRING, {"type": "array", "uniqueItems": True}]}, [[1, 2], "[1, 1]"]),
    ],
)
def test_text_between_tags_is_a_string_unless_it_is_another_value_that_fits(schema, values):
    reply_format = ReplyFormat(tool_parser="glm", tools=holding(schema))
    for value in values:
        assert read_back("glm", schema, value) == {"v": value}
        assert parse(first_state(reply_format), call("glm", {"v": value}))[2] == [("f", json.dumps({"v": value}))]


@pytest.mark.parametrize("tool_parser", ["qwen-xml", "lfm2", "gemma4"])
def test_a_model_that_babbles_is_never_left_with_only_a_repeat(tool_parser):
    tools = holding({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True, "minItems": 1})
    for seed in range(2):
        reply = babbles(seed, likes=",", tool_parser=tool_parser, tools=tools, must_call=True, many_calls=False)
        jsonschema.validate(json.loads(reply.arguments[0]), tools[0].parameters)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|channel>thought\nSo.\n<channel|>Yes."),
        ("command", "<|START_THINKING|>So.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>"),
        ("apertus", "<|inner_prefix|>So.<|inner_suffix|>Yes."),
        ("apriel", "Here are my reasoning steps:\nSo.\n[BEGIN FINAL RESPONSE]\nYes.\n[END FINAL RESPONSE]"),
        ("muse", " to=self<|message|>So.<|eom|><|start|>assistant to=user<|message|>Yes."),
    ],
)
def test_a_formats_own_reasoning_and_answer_markers_are_left_out(name, text):
    start, end = NATIVE_FORMATS[name].thinking_markers
    fields = {"tool_parser": name, "thinking": Thinking(start=start, end=end)}
    assert parse(first_state(ReplyFormat(**fields)), text, range(len(text))) == ("So.", "Yes.", [])
    reply = says(text, tools=TOOLS, **fields)
    assert (reply.reasoning, reply.text) == ("So.", "Yes.")


def qwen_call(parameters):
    body = "".join(f"<parameter={key}>\n{text}</parameter>\n" for key, text in parameters.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "texts", "wrong"),
    [
        (STRING, {"": "", "\n": "", "foo": "foo", "foo\n": "foo", "\nfoo\n\n": "\nfoo\n"}, []),
        (STRING | {"minLength": 2, "maxLength": 2}, {"ab": "ab", "ab\n": "ab", "a\n\n": "a\n"}, ["a\n", "ab\n\n"]),
        ({"enum": ["a", "b\n", 1]}, {"a": "a", "a\n": "a", "b\n\n": "b\n", "1": 1, "1\n": 1}, ["b\n", ""]),
        ({"type": "array"}, {"[1]": [1], "[1]\n": [1]}, [""]),
        ({}, {"5": 5, "5\n": 5, "": ""}, []),
    ],
)
def test_qwens_value_ends_at_its_tag_with_or_without_a_newline(schema, texts, wrong):
    tools = [Tool(name="f", parameters={"properties": {"a": schema, "b": schema}})]
    reply_format = ReplyFormat(tool_parser="qwen-xml", tools=tools)
    for text, value in texts.items():
        reply, arguments = qwen_call({"a": text, "b": text}), {"a": value, "b": value}
        assert read_calls(reply_format, reply) == [("f", arguments)]
        assert parse(first_state(reply_format), reply)[2] == [("f", json.dumps(arguments))]
    assert not any(read_calls(reply_format, qwen_call({"a": text})) for text in wrong)


@pytest.mark.parametrize(("text", "value"), [("a", "a"), ("a\n", "a"), ("b\n\n", "b\n"), ("b\n", None), ("", None)])
def test_qwens_newline_is_no_part_of_a_custom_tools_input(text, value):
    tools = [Tool(name="f", input_constraint=Constraint(kind="regex", source=r"a|b\n", param="tools"))]
    calls = read_calls(ReplyFormat(tool_parser="qwen-xml", tools=tools), qwen_call({"input": text}))
    assert calls == (value and [("f", {"input": value})])


@pytest.mark.parametrize("tool_parser", ["qwen-xml", "glm"])
def test_an_array_or_an_object_that_could_be_a_string_is_read_in_any_spacing(tool_parser):
    shapes = [{"type": "array", "items": {"type": ["string", "integer"]}, "uniqueItems": True}, {"type": "object"}]
    reply_format = ReplyFormat(tool_parser=tool_parser, tools=holding({"anyOf": [STRING, *shapes]}))
    values = ['["x","y, z:"]', '[\n  "x" ,\n\t1\n]', '\n{"k":{"a" :[ ]}} ', r'["\u00e9\ud83e\udda9\/"]']
    strings = ["[1 2]", "[1,1]", "[null]", "[1] or so", '["x",]', '{"k":1,"k":2}', '["x', "[" * 3000, " \n"]
    expected = {text: json.loads(text) for text in values} | {text: text for text in strings}
    expected["['x','y']"] = ["x", "y"] if tool_parser == "qwen-xml" else "['x','y']"
    state = first_state(reply_format)
    for text, value in expected.items():
        reply = call(tool_parser, {"v": text})
        for cuts in ((), range(len(reply))):
            assert json.loads(parse(state, reply, cuts)[2][0][1]) == {"v": value}
    assert read_calls(reply_format, call(tool_parser, {"v": values[0]})) == [("f", {"v": ["x", "y, z:"]})]


def test_a_string_in_brackets_streams_where_it_can_be_no_array():
    state = first_state(ReplyFormat(tool_parser="glm", tools=holding({"type": ["string", "null"]})))
    assert parse(state, call("glm", {"v": "[1,2]"}).partition("]")[0])[2] == [("f", '{"v": "[1,2')]


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("ending", ["", "<|inner_suffix|>"])
def test_apertus_may_call_with_its_reasoning_still_open(ending, must_call):
    thinking = Thinking(start="<|inner_prefix|>", end="<|inner_suffix|>")
    text = f"<|inner_prefix|>So.{ending}{REPLIES['apertus']}"
    reply = says(text, tool_parser="apertus", thinking=thinking, tools=TOOLS, must_call=must_call)
    assert (reply.reasoning, reply.arguments, reply.finish_reason) == ("So.", [_A, _S], "tool_calls")
