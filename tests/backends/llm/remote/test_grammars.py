"""The grammars that go upstream, read as vLLM reads them: by llguidance, with a Hugging Face tokenizer."""

import re

import llguidance
import pytest
from tokenizers import Tokenizer

from despina_backends.llm.grammar.lark import spell_tokens
from despina_backends.llm.grammar.writer import write_portable_grammar
from despina_backends.llm.parsers.formats import NATIVE_FORMATS
from despina_backends.llm.parsers.reply_format import ReplyFormat, Thinking, first_state
from despina_backends.llm.parsers.tool_format import NamedIds
from despina_backends.llm.tokenizer import Vocabulary
from despina_wire.requests import Tool
from despina_wire.sampling import Constraint
from support.grammars import call, says

PARAMETERS = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city", "days"]}
TOOLS = [Tool(name="f", parameters=PARAMETERS, strict=True)]
EOS, END_OF_TURN = 2, 0


@pytest.fixture(scope="module")
def accepts(tokenizer):
    """With a tokenizer in which every tag of every format is one special token."""
    tagged = Tokenizer.from_str(tokenizer.to_str())
    markers = "\0".join([*(form.markers for form in NATIVE_FORMATS.values()), "<think></think>"])
    tagged.add_special_tokens(sorted(set(re.findall(r"<[^<>$\0]+>|\[[A-Z_/]+\]", markers))))
    compiled, added_ids = llguidance.LLTokenizer(tagged.to_str(), eos_token=EOS), Vocabulary(tagged).added_ids

    def check(text, end=EOS, is_spelt=False, **fields):
        lark = write_portable_grammar(first_state(ReplyFormat(**fields)), added_ids, {EOS, END_OF_TURN})
        matcher = llguidance.LLMatcher(compiled, llguidance.grammar_from("grammar", lark), log_level=0)
        assert not matcher.get_error()
        for token_id in (tokenizer if is_spelt else tagged).encode(text, add_special_tokens=False).ids:
            if not (matcher.compute_logit_bias()[token_id] and matcher.consume_token(token_id)):
                return False
        return bool(matcher.compute_logit_bias()[end])

    return check


@pytest.mark.parametrize("name", NATIVE_FORMATS)
def test_a_call_is_written_with_added_tokens_and_held_to_its_schema(accepts, name):
    call_id = "0" if isinstance(NATIVE_FORMATS[name].ids, NamedIds) else "a" * 9
    good, bad = (NATIVE_FORMATS[name].write([(call_id, "f", {"city": "Oslo", "days": days})]) for days in (3, "few"))
    fields = {"tool_parser": name, "tools": TOOLS}
    assert accepts(good, **fields) and accepts(good, **fields, must_call=True)
    assert accepts(good, is_spelt=True, **fields)
    assert not accepts(bad, **fields)


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_reasoning_and_text_end_with_any_end_token(accepts, end):
    fields = {"thinking": Thinking(start="<think>", end="</think>"), "tools": TOOLS, "end": end}
    assert accepts("<think>\nHm.\n</think>\n\nIt rains.", **fields)
    assert accepts("<think>Hm.</think>Wait. " + call("hermes", {"city": "Oslo", "days": 3}), **fields)
    assert not accepts("<think>\nHm.", **fields)


def test_a_requests_own_grammar_keeps_its_names(accepts):
    fields = {
        "thinking": Thinking(start="<think>", end="</think>", state="open"),
        "constraint": Constraint(kind="lark", source='start: r1 TEXT\nr1: "a"\nTEXT: /b+/ // The end'),
    }
    assert accepts("Hm.</think>abb", **fields)
    assert not accepts("Hm.</think>abc", **fields)


def test_a_lark_grammar_may_name_a_token_by_its_id():
    constraint = Constraint(kind="lark", source='start: "a" <[1]> "<[1]>"')
    assert says("a<|im_start|><[1]>", constraint=constraint)
    assert not says("a<|endoftext|><[1]>", constraint=constraint)
    assert spell_tokens("A: /<[1]>/ // <[1]>", lambda _: b"x") == ("A: /<[1]>/ // <[1]>", set())
