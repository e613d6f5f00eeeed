"""The formats in which models write tool calls. To add one, describe it here.

A model gets the format in which its chat template writes a call. The parser and the grammar follow from the same entry.
"""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars.)

from dataclasses import replace

from despina_backends.llm.grammar.notation import Notation
from despina_backends.llm.parsers.tool_format import NamedIds, NineCharacterIds, Tags, ToolFormat

THINKING_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
"""The reasoning blocks that a model may use with any tool format."""

_PYTHON = Notation(has_python_constants=True, has_single_quotes=True)
_KEYWORDS = replace(_PYTHON, has_keywords=True)

_OBJECT = ToolFormat(head='{"name": "$name", "arguments": ', end="}")
_OBJECT_LIST = replace(_OBJECT, is_list=True)
_OBJECTS_WITH_IDS = replace(_OBJECT_LIST, end=("}", ', "id": "$id"}'))
_DEEPSEEK = ToolFormat(
    opening="<｜tool▁calls▁begin｜>",
    start="<｜tool▁call▁begin｜>",
    head="$name<｜tool▁sep｜>",
    end="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)


def _dsml(section: str, prefix: str = "｜DSML｜") -> ToolFormat:
    return ToolFormat(
        opening=f"<{prefix}{section}>\n",
        start=f'<{prefix}invoke name="',
        head='$name">\n',
        arguments=Tags(
            f'<{prefix}parameter name="$key"', f"</{prefix}parameter>", ' string="false">', ' string="true">'
        ),
        end=f"\n</{prefix}invoke>\n",
        closing=f"</{prefix}{section}>",
    )


def _arg_tags(tag: str) -> Tags:
    """`tag` makes a tag's name of a word."""
    key, value = tag.format("arg_key"), tag.format("arg_value")
    return Tags(f"<{key}>$key</{key}>", f"</{value}>", f"<{value}>")


NATIVE_FORMATS = {
    # Arguments in JSON.
    "hermes": replace(_OBJECT, start="<tool_call>\n", end="}\n</tool_call>", separator="\n", sign="xml_tools"),
    "llama3": ToolFormat(
        opening=("", "<|python_tag|>"),
        head=('{"name": "$name", "parameters": ', '{"type": "function", "name": "$name", "parameters": '),
        end="}",
        separator=None,
    ),
    "mistral-list": replace(_OBJECTS_WITH_IDS, opening="[TOOL_CALLS]", ids=NineCharacterIds()),
    "mistral-args": ToolFormat(
        start="[TOOL_CALLS]", head=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"), ids=NineCharacterIds()
    ),
    "harmony": ToolFormat(
        head=tuple(
            f"{recipient}{kind}<|message|>"
            for recipient in ("<|channel|>commentary to=functions.$name", "to=functions.$name<|channel|>commentary")
            for kind in (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", "")
        ),
        separator=None,
        thinking_markers=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer_marker="<|channel|>final<|message|>",
        preamble_marker="<|channel|>commentary<|message|>",
    ),
    "deepseek-v3": replace(
        _DEEPSEEK,
        head="function<｜tool▁sep｜>$name\n```json\n",
        end="\n```<｜tool▁call▁end｜>",
        separator="\n",
        sign="<｜tool▁sep｜>",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "kimi-k2": ToolFormat(
        opening="<|tool_calls_section_begin|>",
        start="<|tool_call_begin|>",
        head="functions.$name:$id<|tool_call_argument_begin|>",
        end="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        ids=NamedIds(),
        sign="<|tool_calls_section_begin|>",
    ),
    "granite3": replace(_OBJECT_LIST, opening=("<|tool_call|>", "<tool_call>"), sign="<|tool_call|> followed by"),
    "phi4-mini": replace(_OBJECT_LIST, opening="<|tool_call|>", closing="<|/tool_call|>", sign="<|/tool|>"),
    "nemotron": replace(_OBJECT_LIST, opening="<TOOLCALL>", closing="</TOOLCALL>"),
    "apriel": replace(
        _OBJECTS_WITH_IDS,
        opening="<tool_calls>",
        closing="</tool_calls>",
        thinking_markers=("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        answer_tags=("[END FINAL RESPONSE]",),
    ),
    "minimax-m1": replace(_OBJECT, opening="<tool_calls>\n", separator="\n", closing="\n</tool_calls>"),
    "gigachat3.1": replace(_OBJECT, opening="<|function_call|>", separator=None),
    "functionary": ToolFormat(start="<function=", head="$name>", end="</function>"),
    "apertus": ToolFormat(
        opening="<|tools_prefix|>",
        is_list=True,
        head='{"$name": ',
        end="}",
        closing="<|tools_suffix|>",
        thinking_markers=("<|inner_prefix|>", "<|inner_suffix|>"),
        calls_while_reasoning=True,
    ),
    "command": ToolFormat(
        opening="<|START_ACTION|>",
        is_list=True,
        head='{"tool_call_id": "$id", "tool_name": "$name", "parameters": ',
        end="}",
        closing="<|END_ACTION|>",
        thinking_markers=("<|START_THINKING|>", "<|END_THINKING|>"),
        answer_tags=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    # Arguments in tags.
    "qwen-xml": ToolFormat(
        start="<tool_call>\n",
        head="<function=$name>\n",
        arguments=Tags("<parameter=$key>", "</parameter>", "\n", notation=_PYTHON, padding="\n"),
        end="\n</function>\n</tool_call>",
        separator="\n",
    ),
    "seed": ToolFormat(
        start="<seed:tool_call>\n",
        head="<function=$name>\n",
        arguments=Tags("<parameter=$key>", "</parameter>", notation=_PYTHON),
        end="\n</function>\n</seed:tool_call>",
        separator="\n",
        thinking_markers=("<seed:think>", "</seed:think>"),
    ),
    "glm": ToolFormat(start="<tool_call>", head="$name", arguments=_arg_tags("{}"), end="</tool_call>"),
    "hunyuan3": ToolFormat(
        opening="<tool_calls:opensource>\n",
        start="<tool_call:opensource>",
        head="$name<tool_sep:opensource>\n",
        arguments=_arg_tags("{}:opensource"),
        end="\n</tool_call:opensource>\n",
        closing="</tool_calls:opensource>",
        thinking_markers=("<think:opensource>", "</think:opensource>"),
    ),
    "k2-horizon": ToolFormat(
        opening="<ifm|tool_calls>\n",
        start="<ifm|tool_call>",
        head="$name\n",
        arguments=_arg_tags("ifm|{}"),
        end="\n</ifm|tool_call>\n",
        closing="</ifm|tool_calls>",
        thinking_markers=("<ifm|think>", "</ifm|think>"),
    ),
    "minimax-m2": ToolFormat(
        opening="<minimax:tool_call>\n",
        start='<invoke name="',
        head='$name">\n',
        arguments=Tags('<parameter name="$key">', "</parameter>"),
        end="\n</invoke>\n",
        closing="</minimax:tool_call>",
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", prefix="｜DSML｜ "),
    "kimi-k3": ToolFormat(
        opening="<|open|>tools<|sep|>",
        start='<|open|>call tool="',
        head='$name" index="$id"<|sep|>',
        arguments=Tags(
            '<|open|>argument key="$key"',
            "<|close|>argument<|sep|>",
            tuple(f' type="{kind}"<|sep|>' for kind in ("number", "boolean", "null", "array", "object")),
            ' type="string"<|sep|>',
        ),
        end="<|close|>call<|sep|>",
        closing="<|close|>tools<|sep|>",
        thinking_markers=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer_tags=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "muse": ToolFormat(
        head='to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',
        arguments=Tags('<atem:parameter name="$key">', "</atem:parameter>"),
        end="\n</atem:invoke>\n</atem:function_calls>",
        separator="<|eom|><|start|>assistant ",
        thinking_markers=(" to=self<|message|>", "<|eom|><|start|>assistant"),
        answer_marker="to=user<|message|>",
        preamble_marker="to=commentary<|message|>",
    ),
    # Arguments in other notations.
    "lfm2": ToolFormat(
        opening="<|tool_call_start|>",
        is_list=True,
        head="$name",
        arguments=_KEYWORDS,
        closing="<|tool_call_end|>",
        sign="List of tools: ",
    ),
    "olmo3": ToolFormat(
        opening="<function_calls>", head="$name", arguments=_KEYWORDS, separator="\n", closing="</function_calls>"
    ),
    "gemma4": ToolFormat(
        start="<|tool_call>",
        head="call:$name",
        arguments=Notation(comma=",", colon=":", has_python_constants=True, delimiter='<|"|>'),
        end="<tool_call|>",
        thinking_markers=("<|channel>thought\n", "<channel|>"),
    ),
}
EMULATED = "emulated"
"""For a template with no tool format that is known here. The prompt teaches the model Hermes's."""
TOOL_FORMATS = NATIVE_FORMATS | {EMULATED: NATIVE_FORMATS["hermes"]}
