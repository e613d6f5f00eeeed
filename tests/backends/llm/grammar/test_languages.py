"""Regexes and grammars, for a reply and for a custom tool's input."""

import gc
import json
import re
import time

import pytest

from despina_backends.llm.grammar.limits import TimeMeter
from despina_backends.llm.parsers.reply_format import ReplyFormat, Thinking
from despina_wire.errors import RequestError
from despina_wire.requests import Tool
from despina_wire.sampling import Constraint
from support.grammars import SYNTAXES, babbles, call, compiler, says, vocabulary
from support.parsing import parse_completion

SUMS = 'root ::= term ("+" term)*  # A comment.\nterm ::= [0-9]+ "0" |\n  "(" root ")"'
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "File: " /(.+)/ LF line+
line: ("+" | "-") /(.*)/ LF -> changed
%import common.LF
"""
EDIT = 'BEGIN\nFile: a "b".py\n+print("é\\n")\n+\n-\tx = {"input": "</p>"}\nEND'


def held(**body):
    return {"constraint": parse_completion({"prompt": "a"} | body, {}).constraint}


def custom(kind, source):
    return [Tool(name="f", input_constraint=Constraint(kind=kind, source=source)), Tool(name="g")]


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        ({"guided_choice": ["a.b", "a", ' "é|\n']}, ["a.b", "a", ' "é|\n'], ["axb", "a.", ""]),
        ({"structured_outputs": {"choice": ["", "x"]}}, ["", "x"], ["xx"]),
        ({"regex": r"^\d{,2}/\w+$"}, ["1/é", "/a"], ["123/a", "1/a\n"]),
        ({"guided_regex": r"(?i)(?!no)[a-z]+|\s"}, ["Yes", "N", " "], ["NOt", "a b"]),
        ({"structured_outputs": {"regex": "yes|no"}}, ["no"], ["yesno", " no"]),
        ({"guided_json": '{"type": "array", "items": {"const": 1}}'}, ["[1, 1]"], ["[2]", "{}"]),
        ({"json_schema": {}}, ['{"a": 1}'], ["1"]),
        ({"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}, ["{}"], ["[]"]),
        ({"grammar": 'root ::= line "."\nline ::= [^\\n]+'}, ["a.b."], ["a.b", "."]),
        ({"grammar": 'root ::= start{2} .\nstart ::= | [\\u00e9\\]^-] "\\x41\\["'}, ["\n", "éA[-A[z"], ["aA[z"]),
        ({"ebnf": SUMS}, ["100+(20+30)"], ["1+20", "(20"]),
        ({"guided_grammar": '  ?start: "SELECT " name\n  ?name: /[a-z]+/'}, ["SELECT a"], ["SELECT 1"]),
        ({"grammar": 'pair: WORD "::=" WORD\nWORD: /[a-z]+/\n%ignore " "'}, ["a ::= b"], ["a b"]),
        ({"structured_outputs": {"grammar": EDITS}}, [EDIT], ["BEGIN\nEND"]),
    ],
)
def test_each_spelling_holds_the_answer_with_or_without_reasoning(body, right, wrong):
    thinking = Thinking(start="<think>", end="</think>")
    for text in right:
        assert says(text, **held(**body)).text == text
        assert says(text, thinking=thinking, **held(**body)).text == text
        reply = says(f"<think>Hm</think>{text}", thinking=thinking, **held(**body))
        assert (reply.reasoning, reply.text) == ("Hm", text)
        assert says(f"<|channel|>final<|message|>{text}", tool_parser="harmony", **held(**body)).text == text
    assert [text for text in wrong if says(text, **held(**body))] == []


def test_the_gap_after_reasoning_is_the_answers_only_if_the_answer_may_start_so():
    thinking = Thinking(start="<think>", end="</think>", state="open")
    assert says("Hm</think>\n\nYES", thinking=thinking, **held(regex="YES")).text == "YES"
    assert says("Hm</think>\n\nYES", thinking=thinking, **held(regex=r"\s+YES")).text == "\n\nYES"


@pytest.mark.parametrize("body", [{"regex": "(?s).*"}, {"grammar": 'start: /(.|\\n)+/\n%ignore " "'}, {"regex": "ok"}])
def test_beside_tools_the_model_calls_or_gives_an_answer_that_fits(body):
    fields = {"tools": [Tool(name="f")], "thinking": Thinking(start="<think>", end="</think>")} | held(**body)
    assert says("ok", **fields).text == "ok"
    assert says("<think>Hm</think>" + call("hermes", {}), **fields).arguments == ["{}"]
    assert says(call("hermes", {}, "other"), **fields) is None


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "structured_outputs.json_object"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices"),
        ({"structured_outputs": "a"}, "structured_outputs"),
        ({"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy"),
        ({"guided_choice": [1]}, "guided_choice"),
        ({"guided_choice": [1]}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"type": "str"}}, "guided_json"),
        *(({"regex": source}, "regex") for source in ["(a", "a)", "[a", "*", r"(a)\1", "(?=a)b", 5, "(" * 5000]),
        *(({"grammar": text}, "grammar") for text in ["root ::= a", 'a ::= "b"', 'root ::= ("a"', "root ::= @", "{"]),
        ({"grammar": "start: missing"}, "grammar"),
        ({"regex": "a?" * 20_000}, "regex"),
        ({"regex": "[" * 60_000}, "regex"),
        ({"regex": "".join(f"(?=.*{each})" for each in "abcdefghi") + ".{20,200}"}, "regex"),
        ({"grammar": "start: T\nT: /.{20,200}/" + "".join(f" & /.*{each}.*/" for each in "abcdefghi")}, "grammar"),
        ({"json_schema": {"type": "string", "allOf": [{"pattern": each} for each in "abcdefghij"]}}, "json_schema"),
        ({"grammar": "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(16)) + 'T16: "a"?\nstart: T0'}, "grammar"),
        (
            {"json_schema": {"allOf": [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(40)]}},
            "json_schema",
        ),
    ],
)
def test_a_bad_constraint_is_refused_by_name_before_any_token(body, param):
    with pytest.raises(RequestError) as caught:
        compiler().compile(ReplyFormat(**held(**body)))
    assert (caught.value.event.status, caught.value.event.param) == (400, param)


@pytest.mark.parametrize("tool_parser", SYNTAXES)
def test_a_custom_tools_input_is_held_to_its_grammar_and_not_to_its_escapes(tool_parser):
    fields = {"tool_parser": tool_parser, "tools": custom("lark", EDITS)}
    for text in [EDIT, EDIT + "\n"]:
        assert json.loads(says(call(tool_parser, {"input": text}), **fields).arguments[0]) == {"input": text}
    for text in ["", "\n" + EDIT, EDIT[:-1], EDIT + "\n\n", EDIT.replace("\n+\n", "\n\n"), EDIT.replace("\n", "\\n")]:
        assert says(call(tool_parser, {"input": text}), **fields) is None


@pytest.mark.parametrize("tool_parser", SYNTAXES)
@pytest.mark.parametrize("pattern", ["YES|NO", r'["\\\n\x01]{3}é?', r"\n\d*\n"])
def test_a_model_that_babbles_still_writes_an_input_that_fits(tool_parser, pattern):
    for seed in range(4):
        reply = babbles(
            seed, likes='"\n\\<', tool_parser=tool_parser, tools=custom("regex", pattern)[:1], must_call=True
        )
        assert reply.arguments and all(re.fullmatch(pattern, json.loads(each)["input"]) for each in reply.arguments)


def test_each_call_of_a_custom_tool_starts_afresh():
    text = call("hermes", {"input": "YES"}) + call("hermes", {}, "g") + call("hermes", {"input": "NO"})
    assert len(says(text, tools=custom("regex", "YES|NO")).arguments) == 3


@pytest.mark.parametrize(
    "body",
    [
        {"json_schema": {"type": "string", "pattern": "^0{100000}$"}},
        {"json_schema": {"type": "array", "items": {"const": 0}, "minItems": 1_000_000}},
        {"regex": "(0{100000}){100000}"},
        {"grammar": 'start: a{100000}\na: "' + "0" * 1000 + '"'},
    ],
)
def test_only_the_start_of_a_long_forced_text_is_worked_out(body):
    matcher = compiler().compile(ReplyFormat(**held(**body))).new_matcher()
    for _ in range(20):
        forced = matcher.forced_tokens()
        assert 0 < sum(len(vocabulary().bytes_of(token_id)) for token_id in forced) <= 64
        matcher.advance(forced[0])


@pytest.mark.parametrize("text", ["[^<]+", "text"])
def test_a_repeat_within_a_repeat_of_a_recursive_grammar_is_followed_in_one_way(text):
    fields = held(grammar=f'root ::= "<b>" ({text} | root)* "</b>"\ntext ::= [^<]+')
    written = f"<b>{'Some words. ' * 300}<b></b><b>x</b></b>"
    assert says(written, **fields).text == written
    assert says("<b>x<b></b>", **fields) is None
    assert babbles(0, likes="", max_tokens=20, **fields).text.startswith("<b>")


@pytest.mark.parametrize("length", ["{8,20}", "{8,64}"])
def test_a_passwords_pattern_is_within_the_limit_on_a_step(length):
    pattern = rf"^(?=.*\d)(?=.*[A-Z])(?=.*[a-z])(?=.*[!@#]).{length}$"
    reply = babbles(0, schema={"type": "string", "pattern": pattern})
    assert re.search(pattern, json.loads(reply.text))


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    chain = "".join(f"a{number}: a{number + 1}\n" for number in range(15_000))
    assert says("b", **held(grammar=f'start: a0\n{chain}a15000: "b"')).text == "b"


def test_a_grammar_that_keeps_other_streams_waiting_ends_its_own_request(monkeypatch):
    clock, meter = [0.0], TimeMeter("regex")
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])

    def write(num_tokens, seconds_each):
        for _ in range(num_tokens):
            with meter:
                clock[0] += seconds_each
            meter.count_token()

    write(1, 0.25)
    write(1000, 0.015)
    with pytest.raises(RequestError, match=r"'regex' .* 20 ms a token"):
        write(12, 0.05)


def test_a_garbage_collection_is_not_charged_to_the_grammar(monkeypatch):
    clock = [0.0]

    def collecting(_phase, _info):
        clock[0] += 1

    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    gc.collect()
    gc.callbacks.append(collecting)
    try:
        with TimeMeter("regex"):
            kept = [[] for _ in range(10 * gc.get_threshold()[0])]
        kept += [[] for _ in kept]
    finally:
        gc.callbacks.remove(collecting)
    assert clock[0] > 0  # It ran afterwards.
