"""Small chat templates that write calls as each family's own does, and replies in each format."""

import json
import re
import shutil
from itertools import chain

from tokenizers import Tokenizer

from despina_backends.llm.parsers.formats import THINKING_MARKERS, TOOL_FORMATS

_MARKERS = " ".join([*chain(*THINKING_MARKERS), *(each.markers for each in TOOL_FORMATS.values())])
MARKER_TOKENS = set(
    re.findall(r"<\|[^<>]+>|<[^<>]+\|>|</?(?:tool_call|think)>|\[/?[A-Z_]+]|<\uff5c[^<>]+\uff5c>", _MARKERS)
)

_TURNS = """{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}THOUGHT{% endif %}{{ m.content }}{{ m.tool_call_id }}
{%- for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant
"""
_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama3": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "mistral-list": '[TOOL_CALLS][{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, '
    '"id": "{{ c.id }}"}]',
    "mistral-args": "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
    "harmony": " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
}
TEMPLATES = {
    name: _TURNS.replace("CALL", call).replace("THOUGHT", "<think>{{ m.reasoning_content }}</think>")
    for name, call in _CALLS.items()
}


def _refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Refused') }}{% endif %}"


def quirky(before="", each="", turns="messages", content="m.content", calls="m.tool_calls or []", call="hermes"):
    """A template that can render anything, but for the parts that are given."""
    return (
        f"{before}{{% if tools %}}Tools: {{{{ tools | tojson }}}}{{% endif %}}{{% for m in {turns} %}}{each}"
        f"<{{{{ m.role }}}}>{{{{ {content} }}}}{{% for c in {calls} %}}{{% set f = c.function %}}"
        f"{_CALLS.get(call, '')}{{% endfor %}}{{% endfor %}}<assistant>"
    )


_SPOKEN_TURNS_ALTERNATE = (
    "{% for m in messages[(messages[0].role == 'system') | int:] if m.role != 'tool' and not m.tool_calls %}"
    + _refusing("(m.role == 'user') != (loop.index is odd)")
    + "{% endfor %}"
)
_SYSTEM_TEXTS = "messages | selectattr('role', '==', 'system') | map(attribute='content') | join"
QUIRKS = {
    "none": quirky(),
    "no calls": quirky(call=None),
    "strict alternation": quirky(each=_refusing("m.role != loop.cycle('user', 'assistant')"), call=None),
    "alternation but for calls": quirky(_SPOKEN_TURNS_ALTERNATE, call="mistral-args"),
    "alternation, and no text beside calls": quirky(
        _SPOKEN_TURNS_ALTERNATE, content="'' if m.tool_calls else m.content", call="mistral-list"
    ),
    "refuses two calls": quirky(each=_refusing("m.tool_calls | length > 1"), call="llama3"),
    "writes the first call": quirky(calls="(m.tool_calls or [])[:1]", call="harmony"),
    "writes neither of two calls": quirky(calls="(m.tool_calls if m.tool_calls | length == 1 else [])"),
    "writes calls only with tools": quirky(calls="(tools and m.tool_calls) or []"),
    "drops results": quirky(turns="messages if m.role != 'tool'"),
    "drops text beside calls": quirky(content="'' if m.tool_calls else m.content"),
    "drops a later system message": quirky(
        turns="messages[:1] + messages[1:] | rejectattr('role', '==', 'system') | list"
    ),
    "moves a later system message": quirky("{{ " + _SYSTEM_TEXTS + " }}", turns="messages if m.role != 'system'"),
    "refuses a later system message": quirky(each=_refusing("m.role == 'system' and not loop.first")),
    "needs a user": quirky(_refusing("'user' not in messages | map(attribute='role')")),
    "refuses empty turns": quirky(each=_refusing("not m.content and not m.tool_calls")),
    "refuses a result with no call": quirky(
        each=_refusing(
            "m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
        )
    ),
    "needs reasoning": quirky(each=_refusing("m.role == 'assistant' and m.reasoning_content is undefined")),
    "needs tools": quirky("{% for tool in tools %}{% endfor %}"),
    "needs a variable": quirky("{{ 'Today: ' + date }}"),
}
"""What published templates do with histories that they did not expect."""

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "unit": {"$ref": "#/$defs/Unit"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "days": {"type": "array", "items": {"type": "integer"}},
        },
        "required": ["city"],
        "$defs": {"Unit": {"enum": ["C", "F"]}},
    },
}
CLOCK = {"name": "weather2"}
ARGUMENTS = {"city": ' Zürich "}\\ <b>\n🦩', "unit": "C", "note": None, "days": [1, 2]}
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_XML = (
    f"<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n<parameter=unit>\nC\n</parameter>\n"
    "<parameter=note>\nnull\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
)
_PROSE = "<think>\nHm, 1 < 2.\n</think>\n\nLet me [see] {that}.\n"

REPLIES = {
    "hermes": f'{_PROSE}<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather2", "arguments": {}}\n</tool_call>',
    "qwen-xml": f"{_PROSE}<tool_call>\n<function=weather>\n{_XML}</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather2>\n</function>\n</tool_call>",
    "llama3": f'{_PROSE}<|python_tag|>{{"name": "weather", "parameters": {_JSON}}}',
    "mistral-list": f'{_PROSE}[TOOL_CALLS] [{{"name": "weather", "arguments": {_JSON}, "id": "a1b2c3d4e"}}, '
    '{"name": "weather2", "arguments": {}}]',
    "mistral-args": f"{_PROSE}[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_JSON}[TOOL_CALLS]weather2[ARGS]{{}}",
    "harmony": "<|channel|>analysis<|message|>Hm, 1 < 2.<|end|><|start|>assistant"
    "<|channel|>commentary<|message|>Let me [see] {that}.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
}
"""Each reasons "Hm, 1 < 2.", says "Let me [see] {that}.", and calls weather; then weather2, where the format can."""


def with_special_markers(source, folder):
    """A checkpoint's small files, with every marker made a special token, in place of the last words."""
    shutil.copytree(source, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model = tokenizer["model"]
    kept = len(model["vocab"]) - len(MARKER_TOKENS)
    model["vocab"] = {piece: index for piece, index in model["vocab"].items() if index < kept}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["merges"] = [pair for pair in merges if {*pair, "".join(pair)} <= model["vocab"].keys()]
    changed = Tokenizer.from_str(json.dumps(tokenizer))
    changed.add_special_tokens(sorted(MARKER_TOKENS))
    changed.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["added_tokens_decoder"]  # Or transformers takes only the tokens that are listed there.
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
