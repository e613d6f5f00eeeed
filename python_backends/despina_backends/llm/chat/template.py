"""A chat template: render it in a sandbox as transformers does, and probe it to learn what it can render."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from itertools import product
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from despina_backends.core.checkpoint import Checkpoint
from despina_backends.llm.chat.adapters import CALL_ADAPTERS, TOOL_ADAPTERS, Adapter, with_calls_in_content
from despina_backends.llm.chat.adapters import Turn as Turn
from despina_backends.llm.chat.schemas import SchemaProbe
from despina_backends.llm.parsers.formats import EMULATED, NATIVE_FORMATS, THINKING_MARKERS, TOOL_FORMATS
from despina_wire.errors import RequestError, SetupError

MAX_RENDER_SECONDS = 10

_TEMPLATE_FILES = [
    ("default", "chat_template.jinja"),
    ("default", "additional_chat_templates/default.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
]
_PROBE_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_PROBE_PURPOSE = "Probes the template."
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": _PROBE_PURPOSE, "parameters": _PROBE_SCHEMA}}
]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    def __init__(self, source: str) -> None:
        tree = _SANDBOX.parse(source)
        self.variables = meta.find_undeclared_variables(tree)
        self._template = _SANDBOX.from_string(tree)

        question, answer = {"role": "user", "content": "probe"}, {"role": "assistant", "content": "Done"}
        self._blanks: dict[str, str] = {}
        self._adapters: list[Adapter] = []
        self.tool_format = TOOL_FORMATS[EMULATED]
        self._needs_parts = self._needs_reasoning = False
        # One that is meant for tools may use them, or other variables, without asking if they are there.
        blanks = dict.fromkeys(self.variables - {"messages"}, "")
        self._blanks = blanks if not self.probe(question) and self.probe(question, **blanks) else {}
        # Some templates of vision-language models would leave out any content that is a plain string.
        self._needs_parts = "probe" not in self.probe(question) and "probe" in self.probe(_in_parts(question))
        self._needs_reasoning = not self.probe(question, answer) and bool(self.probe(question, _with_reasoning(answer)))
        prompt = self.probe(question, add_generation_prompt=True)
        self.spaces_reply = self.probe(question, answer).startswith(f"{prompt} Done")
        """A reply follows its prompt after a space, as in `Assistant: Done`, which the model writes too."""

        self.tool_parser = self._detect_tool_parser(source)
        self.tool_format = TOOL_FORMATS[self.tool_parser]
        markers = next((pair for pair in THINKING_MARKERS if pair[0] in source or pair[1] in source), None)
        self.thinking_markers = self.tool_format.thinking_markers or markers
        self.thinking_switch = self._detect_thinking_switch()
        self.needs_effort = not self.thinking_switch and self._detect_needs_effort()
        """It closes the reasoning block unless it is given an effort."""
        self.schemas = SchemaProbe(self._probe_parameters)
        self.capabilities = cache(partial(Capabilities, self, with_calls=self.tool_parser != EMULATED))
        """A function of whether the template gets tools."""

    def has_unknown_tool_format(self) -> bool:
        """Whether it writes tool calls, but in a format that no tool parser reads."""
        return self.tool_parser == EMULATED and Capabilities(self, with_tools=True, with_calls=True).calls

    def probe(self, *messages: Turn, **variables: object) -> str:
        """Empty if the template refuses."""
        usual = {"messages": list(messages), "tools": None, "documents": None, "bos_token": "", "eos_token": ""}
        with suppress(RequestError):
            return self.render(usual | variables, "")
        return ""

    def render(self, variables: dict[str, Any], param: str) -> str:
        variables = variables | {name: "" for name in self._blanks if variables.get(name) is None}
        try:
            for adapter in self._adapters:
                variables = adapter(variables, self.tool_format)
            if self._needs_reasoning:
                variables["messages"] = [_with_reasoning(message) for message in variables["messages"]]
            if self._needs_parts:
                variables["messages"] = [_in_parts(message) for message in variables["messages"]]
            return "".join(_with_deadline(self._template.generate(variables)))
        except Exception as error:  # A template fails in any way that Python can.
            raise RequestError(f"The chat template refused this conversation: {str(error)[:300]}", param) from None

    def _probe_parameters(self, parameters: dict[str, Any]) -> str:
        function = {"name": "probe", "description": _PROBE_PURPOSE, "parameters": parameters}
        return self.probe({"role": "user", "content": "Go"}, tools=[{"type": "function", "function": function}])

    def _detect_thinking_switch(self) -> str | None:
        """The variable that turns reasoning on and off, if there is one."""

        def prompts(name: str) -> list[str]:
            question = {"role": "user", "content": "Go"}
            return [self.probe(question, add_generation_prompt=True, **{name: on}).rstrip() for on in (True, False)]

        if len(set(prompts("enable_thinking"))) > 1:
            return "enable_thinking"
        # Granite's variable of this name does more: it has the answer put in tags.
        opened = [text.endswith(self.thinking_markers[0]) for text in prompts("thinking") if self.thinking_markers]
        return "thinking" if opened == [True, False] else None

    def _detect_needs_effort(self) -> bool:
        if self.thinking_markers is None:
            return False
        prompt = partial(self.probe, {"role": "user", "content": "Go"}, add_generation_prompt=True)
        start, end = (marker.rstrip() for marker in self.thinking_markers)
        return prompt().rstrip().endswith(end) and prompt(reasoning_effort="high").rstrip().endswith(start)

    def _detect_tool_parser(self, source: str) -> str:
        """Find its format, and set the adapters by which it gets earlier calls and the tools."""
        name = self._detect_written_format()
        if name is None:
            name = next((name for name, form in NATIVE_FORMATS.items() if form.sign and form.sign in source), None)
            self._adapters = [with_calls_in_content]
        if name is not None:
            self.tool_format, for_calls = NATIVE_FORMATS[name], self._adapters
            for adapters in TOOL_ADAPTERS:
                self._adapters = [*for_calls, *adapters]
                if _PROBE_PURPOSE in self.probe({"role": "user", "content": "Go"}, tools=_PROBE_TOOLS):
                    return name
        self._adapters = []
        return EMULATED

    def _detect_written_format(self) -> str | None:
        """Render a call, and see which format it comes out in."""
        # Some templates quote a string in more ways than one, and others can write nothing but strings.
        for adapters, value, call_id in product(CALL_ADAPTERS, (7, "seven"), ("123456789", "functions.probe:0")):
            self._adapters = adapters
            rendered = self._probe_last_call("user call result", call_id, value)
            found = {name: form.match_length(rendered, "probe", {"a": value}) for name, form in NATIVE_FORMATS.items()}
            if found[name := max(found, key=found.__getitem__)]:
                later = self._probe_last_call("user call result assistant user call result", call_id, value)
                if later and not NATIVE_FORMATS[name].match_length(later, "probe", {"a": value}):
                    self._adapters = [with_calls_in_content]  # DeepSeek-R1's garbles all but the first turn of calls.
                return name
        return None

    def _probe_last_call(self, history: str, call_id: str, value: object) -> str:
        *turns, call, result = _probe_turns(history)[0]
        call["tool_calls"][0] |= {"id": call_id, "function": {"name": "probe", "arguments": {"a": value}}}
        return self.probe(*turns, call, result | {"tool_call_id": call_id}, tools=_PROBE_TOOLS)


def _with_deadline(pieces: Iterator[str]) -> Iterator[str]:
    """Some templates search the whole history for each message, and would hold the stage for minutes."""
    deadline = time.thread_time() + MAX_RENDER_SECONDS
    for count, piece in enumerate(pieces, 1):
        if count % 64 == 0 and time.thread_time() > deadline:
            raise TimeoutError(f"it takes more than {MAX_RENDER_SECONDS} s over it; send fewer messages.")
        yield piece


def _with_reasoning(message: Turn) -> Turn:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


def _in_parts(message: Turn) -> Turn:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class Capabilities:
    """The orders of turns that a template can render: it neither refuses them, nor drops or moves any of their text.

    A probe's history is written as the kinds of its turns, separated by spaces.
    """

    def __init__(self, template: ChatTemplate, with_tools: bool, with_calls: bool) -> None:
        """Many templates take another path when they are given tools. Without `with_calls`, it will be shown none."""
        self._template = template
        self._tools = _PROBE_TOOLS if with_tools else None
        keeps = self._keeps
        self.calls = calls = with_calls and keeps("user call result", "user call result assistant user")
        self.parallel_calls = calls and keeps("user two_calls result result assistant user")
        self.text_beside_call = calls and keeps("user text_and_call result", "user text_and_call result assistant user")
        self.text_before_call = calls and keeps("user assistant call result assistant user") and self._opens_turn()
        """As a turn of its own."""
        self.call_ids = calls and self._render("user call result").count(f"{1:09}") > 1
        """It writes a call's id with the call, as well as with its result."""
        self.user_after_call = calls and keeps("user call result user", "user call user")
        """With no answer between them."""
        self.result_without_call = calls and keeps("user result assistant user", "user assistant result assistant")
        self.system = keeps("system user", "system user assistant user")
        self.system_before_any_end = keeps("system user assistant") and (not calls or keeps("system user call result"))
        """Some write the system message into the last turn, and so only if that is the user's."""
        self.only_system = keeps("system")
        self.late_system = self._keeps_late_system() and (not calls or keeps("user call result system assistant user"))
        self.assistant_first = self._keeps_assistant_first() and (not calls or keeps("call result"))
        self.two_users = keeps("user user", "user assistant user user assistant user")
        self.two_assistants = keeps("user assistant assistant", "user assistant assistant user")
        self.empty_content = keeps("empty_user assistant user", "user empty_assistant user")

    def _render(self, history: str) -> str:
        return self._template.probe(*_probe_turns(history)[0], tools=self._tools, add_generation_prompt=True)

    def _keeps(self, *histories: str) -> bool:
        for history in histories:
            rendered = self._render(history)
            places = [rendered.find(text) for text in _probe_turns(history)[1]]
            in_order = places[1:] if history.startswith("system") else places
            if -1 in places or in_order != sorted(in_order):
                return False
        return True

    def _opens_turn(self) -> bool:
        """It does not end the assistant's turn after its text, and then write a call outside any turn."""
        template, (turns, (_, text)) = self._template, _probe_turns("user assistant")
        ending = template.probe(*turns).partition(text)[2].strip()
        has_header = template.probe(turns[0]) != template.probe(turns[0], add_generation_prompt=True)
        after = self._render("user assistant call result").partition(text)[2].lstrip()
        call = template.tool_format.write([("0", "probe", {})]).partition("probe")[0].strip()
        return not (
            ending and has_header and after.startswith(ending) and after[len(ending) :].lstrip().startswith(call)
        )

    def _keeps_assistant_first(self) -> bool:
        """It does not come out as the user's."""
        is_kept = self._keeps("assistant", "assistant user")
        return is_kept and self._render("assistant user") != self._render("user user")

    def _keeps_late_system(self) -> bool:
        """It leaves the text before it alone, and does not come out as the assistant's."""
        for before in ("user assistant", "system user assistant"):
            history, last = f"{before} system user", _probe_turns(before)[1][-1]
            rendered = self._render(history)
            if not self._keeps(history) or rendered == self._render(f"{before} assistant user"):
                return False
            if not rendered.startswith(self._render(f"{before} user").partition(last)[0]):
                return False
        return self._keeps("user system", "user system user", "user assistant system assistant")


def _probe_turns(history: str) -> tuple[list[Turn], list[str]]:
    """The turns, and the texts in them, of which no two are alike."""
    turns: list[Turn] = []
    texts: list[str] = []
    waiting: list[str] = []

    def text() -> str:
        texts.append(f"probe{len(texts):04}")
        return texts[-1]

    def call() -> dict[str, Any]:
        waiting.append(f"{len(texts):09}")
        return {"id": waiting[-1], "type": "function", "function": {"name": "probe", "arguments": {"a": text()}}}

    for kind in history.split():
        if kind == "result":
            call_id, name = (waiting.pop(0), "probe") if waiting else ("123456789", "")
            turns.append({"role": "tool", "content": text(), "tool_call_id": call_id, "name": name})
        elif "call" in kind:
            content = text() if kind == "text_and_call" else ""
            calls = [call(), call()] if kind == "two_calls" else [call()]
            turns.append({"role": "assistant", "content": content, "tool_calls": calls})
        else:
            turns.append({"role": kind.removeprefix("empty_"), "content": "" if "empty" in kind else text()})
    return turns, texts


def load_templates(checkpoint: Checkpoint) -> dict[str, ChatTemplate]:
    """`default` and `tool_use`, where it has them. A file of its own comes before one in the settings."""
    settings = checkpoint.read("tokenizer_config.json") | checkpoint.read("chat_template.json")
    sources = settings.get("chat_template") or {}
    if isinstance(sources, list):
        sources = {entry["name"]: entry["template"] for entry in sources}
    elif isinstance(sources, str):
        sources = {"default": sources}
    if (checkpoint.folder / "chat_template.jinja").is_file():
        sources = {}
    for name, file in _TEMPLATE_FILES:
        if (path := checkpoint.folder / file).is_file():
            sources[name] = path.read_text("utf-8-sig")
    try:
        return {name: ChatTemplate(sources[name]) for name in ("default", "tool_use") if sources.get(name)}
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"The chat template of {checkpoint.folder} is broken: {error}.") from None
