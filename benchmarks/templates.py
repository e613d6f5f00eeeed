"""Render awkward histories on every chat template in some folders, and count those that are refused or lose text.

python benchmarks/templates.py FOLDER... [--verbose]

It also adds each history's messages one by one, and counts those that change the prompt before them. And it has each
template write calls, which the grammar of its tool format must allow, and the parser must read back.
"""

import argparse
import json
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.chat.renderer import ChatRenderer
from despina_backends.llm.detokenizer import Detokenizer
from despina_backends.llm.parsers.formats import EMULATED
from despina_backends.llm.parsers.reply_format import ReplyFormat
from despina_backends.llm.structured_output import GrammarCompiler, StructuredOutput
from despina_backends.llm.tokenizer import Vocabulary
from despina_wire.errors import RequestError, SetupError
from despina_wire.events import Delta
from despina_wire.requests import ChatRequest, Message, Tool, ToolCall

HISTORIES = [
    "system user assistant user",
    "system",
    "system developer user",
    "assistant",
    "assistant user",
    "system assistant user",
    "user user",
    "system user user assistant user user user",
    "user assistant assistant user",
    "system user assistant",
    "user system",
    "user developer user",
    "system user assistant system user",
    "user assistant system assistant user",
    "user assistant user developer assistant system",
    "empty-user assistant user",
    "empty-system user empty-assistant user",
    "user assistant empty-user",
    "system user call:a result:a assistant user",
    "user call:ab result:a result:b assistant user",
    "user call:abc result:c result:a result:b",
    "user call:a result:a call:b result:b assistant user call:a result:a",
    "user text-call:a result:a assistant user",
    "system user text-call:ab result:a result:b text-call:c result:c assistant user",
    "user assistant call:a result:a assistant",
    "user call:a result:a user assistant user",
    "user call:a result:a system assistant user",
    "user call:a result:a developer user",
    "user call:a empty-result:a assistant user",
    "system call:a result:a assistant user",
    "user call:a user",
    "user call:ab result:b assistant user",
    "user call:a call:b result:a result:b",
    "user result:a assistant user",
]
"""Letters are the ids of calls."""

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [Tool(name="find", description="Finds a value.", parameters=_SCHEMA)]
MODES = {"no tools": {}, "tools": {"tools": _TOOLS}, "none": {"tools": _TOOLS, "tool_choice": "none"}}
_TEXT = re.compile(r"text\d\d[a-z]?\.")
_OUTCOMES = ("whole", "refused", "lost", "misplaced")

_STOP = {"type": "object", "properties": {"city": {"type": "string"}, "nights": {"type": "integer"}}}
_TRIP = {
    "note": {"type": "string", "description": "Any text."},
    "day": {"type": "string", "format": "date", "description": "The first."},
    "seat": {"type": "string", "enum": ["aisle", "window"], "description": "Where."},
    "budget": {"type": "number", "description": "In euros."},
    "is_return": {"type": "boolean", "description": "Both ways."},
    "stops": {"type": "array", "items": _STOP, "description": "In order."},
}
_TRIP_TOOLS = [
    Tool(name="plan", description="Plans a trip.", parameters={"type": "object", "properties": _TRIP}, strict=True),
    Tool(name="plan_again", description="Starts afresh."),
]
_VALUES = {"day": "2024-02-29", "seat": "aisle", "budget": -1.5, "is_return": True}
TRIPS = {
    "plain": {"note": "By train", **_VALUES, "stops": [{"city": "Zürich", "nights": 2}, {}]},
    "awkward": {"note": "a \"b\" 'c' \\n\n<d>, e={f: [1]})", "stops": [{"city": "\"}], '\n"}]},
}
"""The arguments of calls."""


def written(history: str) -> list[Message]:
    """Every text in them is unlike any other, and sorts by its message's place."""
    messages = []
    for place, word in enumerate(history.split()):
        kind, _, ids = word.partition(":")
        content = "" if kind.startswith(("empty", "call")) else f"text{place:02}."
        if kind.endswith("call"):
            calls = [ToolCall(id=each, name="find", arguments=f'{{"key": "text{place:02}{each}."}}') for each in ids]
            messages.append(Message(role="assistant", content=content, tool_calls=calls))
        else:
            role = kind.removeprefix("empty-").replace("result", "tool")
            messages.append(Message(role=role, content=content, tool_call_id=ids))
    return messages


def outcome(renderer: ChatRenderer, request: ChatRequest) -> str:
    try:
        prompt = renderer.render(request).text
    except RequestError:
        return "refused"
    if any(text not in prompt for text in _TEXT.findall(repr(request.messages))):
        return "lost"
    is_ordered = all(prompt.find(one) < prompt.find(other) for one, other in _orders(request.messages))
    return "whole" if is_ordered else "misplaced"


def _orders(messages: list[Message]) -> Iterator[tuple[str, str]]:
    """Pairs of texts that must come in this order. The system message at the start is the template's to place."""
    start = next((i for i, each in enumerate(messages) if each.role not in ("system", "developer")), len(messages))
    spoken = [message.content for message in messages[start:] if message.content and message.role != "tool"]
    yield from pairwise(spoken)
    calls, answered = {}, []
    for message in messages:
        calls |= {call.id: _TEXT.findall(call.arguments)[0] for call in message.tool_calls}
        if message.role == "tool" and message.content and message.tool_call_id in calls:
            answered.append((calls[message.tool_call_id], message.content))
    yield from answered
    results = [result for _, result in sorted(answered)]
    yield from pairwise(results)


def kept_prefixes(renderer: ChatRenderer, messages: list[Message], fields: dict) -> Iterator[bool]:
    """For each prompt that a client would send on the way: does the next begin with it, up to its last text?"""
    prompts = []
    for count, message in enumerate(messages, 1):
        following = messages[count].role if count < len(messages) else None
        has_begun = any(each.role not in ("system", "developer") for each in messages[:count])
        if has_begun and message.role != "assistant" and following != "tool":
            try:
                prompts.append(renderer.render(ChatRequest(messages=messages[:count], **fields)).text)
            except RequestError:
                prompts.append(None)
    for earlier, later in pairwise(prompts):
        end = max((match.end() for match in _TEXT.finditer(earlier or "")), default=0)
        yield earlier is not None and later is not None and later.startswith(earlier[:end])


def check(renderer: ChatRenderer) -> Iterator[tuple[str, str]]:
    """Each result, with what it is the result of."""
    for mode, fields in MODES.items():
        for history in HISTORIES:
            messages, case = written(history), f"{mode}: {history}"
            yield outcome(renderer, ChatRequest(messages=messages, **fields)), case
            yield from (("kept" if kept else "changed", case) for kept in kept_prefixes(renderer, messages, fields))


@cache
def _byte_compiler() -> tuple[Vocabulary, GrammarCompiler]:
    """For a model whose tokens are the 256 bytes, and its end."""
    pieces = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(pieces, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    vocabulary = Vocabulary(tokenizer)
    return vocabulary, GrammarCompiler(vocabulary, frozenset({256}), 257)


def read_calls(reply_format: ReplyFormat, text: str) -> list[tuple[str, object]] | None:
    """The calls of a model that tries to write `text` from its first call on, or `None` if it is forced off that."""
    vocabulary, compiler = _byte_compiler()
    reply_format = replace(reply_format, thinking=None, must_call=True)
    grammar = compiler.compile(reply_format)
    start = min((text.find(marker) for marker in grammar.first_state.edges if marker in text), default=0)
    structured, out = StructuredOutput(reply_format, vocabulary, grammar), Delta(0, finish_reason="stop")
    detokenizer, written = Detokenizer(vocabulary, starts_text=False), ""
    for wanted in [*vocabulary.encode_continuation(text[start:]), 256]:
        token_id = structured.sample(np.eye(1, 257, wanted, np.float32)[0], lambda row: int(row.argmax()), True)
        if token_id in (None, 256):
            break
        if token_id != wanted:
            return None
        written += (piece := detokenizer.add(token_id))
        structured.add(token_id, piece, out)
    structured.finish("", out)
    if out.finish_reason != "tool_calls" or reply_format.tool_format.closing.strip() not in written:
        return None
    return [(call.name, json.loads(call.arguments)) for call in out.calls]


def round_trips(renderer: ChatRenderer, arguments: dict) -> bool:
    """Whether a turn's calls, as the template writes them, are allowed and read back."""
    calls = [("plan", arguments), ("plan_again", {})]
    made = [ToolCall(id=f"call_{name}", name=name, arguments=json.dumps(each)) for name, each in calls]
    results = [Message(role="tool", content="Done.", tool_call_id=call.id) for call in made]
    messages = [*written("user"), Message(role="assistant", content="", tool_calls=made), *results]
    rendered = renderer.render(ChatRequest(messages=messages, tools=_TRIP_TOOLS))
    reply = rendered.text.partition(messages[0].content)[2]
    takes_many = rendered.reply_format.tool_format.separator is not None
    is_one_turn = takes_many and "plan_again" in reply.partition("Done.")[0]
    return read_calls(rendered.reply_format, reply) == calls[: 1 + is_one_turn]


def tool_format_of(renderer: ChatRenderer) -> str:
    return renderer.render(ChatRequest(messages=written("user"), tools=_TOOLS)).reply_format.tool_parser


def renderer_of(source: str) -> ChatRenderer:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Tokenizer(models.BPE({"<s>": 0, "</s>": 1}, [])).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
        (folder / "chat_template.jinja").write_text(source, "utf-8")
        return ChatRenderer(Checkpoint(folder), lambda variables: variables, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of .jinja files")
    parser.add_argument("--verbose", action="store_true", help="name each history that fails, and each tool format")
    arguments = parser.parse_args()
    paths = sorted(path for folder in arguments.folders for path in folder.glob("*.jinja"))
    total, clean, trips, formats = Counter(), Counter(), Counter(), defaultdict(list)
    for source, path in {path.read_text("utf-8"): path for path in paths}.items():
        try:
            renderer = renderer_of(source)
        except SetupError as error:
            print(f"{path.stem}: left out: {error}")
            continue
        if outcome(renderer, ChatRequest(messages=written("user assistant user"))) != "whole":
            print(f"{path.stem}: left out, since it cannot hold a plain chat")
            continue
        tool_format = tool_format_of(renderer)
        if tool_format != EMULATED or re.search(r"\btools\b|tool_calls", source):
            formats[tool_format].append(path.stem)
        for name, values in TRIPS.items() if tool_format != EMULATED else ():
            trips[name] += (is_read := round_trips(renderer, values))
            if not is_read:
                print(f"{path.stem}: its {name} call is not read back as {tool_format}")
        results = list(check(renderer))
        counts = Counter(result for result, _ in results)
        faults = {name: count for name, count in counts.items() if name not in ("whole", "kept")}
        total += counts
        clean.update(all=1, whole=faults.keys() <= {"changed"}, kept="changed" not in faults)
        if faults:
            print(f"{path.stem}: {faults}")
        for result, case in dict.fromkeys(results) if arguments.verbose else ():
            if result in faults:
                print(f"    {result}, {case}")
    print(f"{clean['all']} templates: {clean['whole']} render every history whole, {clean['kept']} keep every prefix")
    print("Histories:", ", ".join(f"{total[name]} {name}" for name in _OUTCOMES))
    print(f"Prefixes: {total['kept']} kept, {total['changed']} changed")
    num_emulated, num_all = len(formats[EMULATED]), sum(map(len, formats.values()))
    print(f"Tools: {num_all} templates have them, and {num_emulated} of those get emulation")
    print(f"Calls read back, of {num_all - num_emulated}:", ", ".join(f"{trips[name]} {name}" for name in TRIPS))
    for tool_format, names in sorted(formats.items()) if arguments.verbose else ():
        print(f"    {tool_format}: {', '.join(names)}")


if __name__ == "__main__":
    main()
