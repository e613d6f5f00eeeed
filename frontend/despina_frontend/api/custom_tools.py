"""Custom tools, whose input is one string. The model knows only functions, so it calls one that takes `input`."""

import json
import re
from typing import Literal

from pydantic import WrapValidator

from despina_frontend.api.schema import FieldError, JsonObject, Schema, one_of
from despina_wire.requests import Tool
from despina_wire.sampling import Constraint

_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*')
"""The inside of a JSON string, short of an escape or a surrogate pair that is not all there."""


class CustomToolText(Schema):
    type: Literal["text"] = "text"


class InputGrammar(Schema):
    syntax: Literal["lark", "regex"]
    definition: str


def text_or(grammar_format: type[Schema]) -> WrapValidator:
    """Marks a custom tool's `format`. Chat and Responses each have their own shape for a grammar."""

    def choose(given: JsonObject) -> type[Schema]:
        if given.get("type") not in (None, "text", "grammar"):
            raise FieldError("must have the type text or grammar")
        return grammar_format if given.get("type") == "grammar" else CustomToolText

    return one_of(choose)


def custom_tool(name: str, description: str, grammar: InputGrammar | None) -> Tool:
    """The model is shown the grammar, and held to it."""
    tool = Tool(name=name, description=description, parameters=_PARAMETERS)
    if grammar:
        tool.input_constraint = Constraint(kind=grammar.syntax, source=grammar.definition, param="tools")
        note = f"The input must follow this {grammar.syntax} grammar:\n{grammar.definition}"
        tool.description = f"{description}\n{note}" if description else note
    return tool


def input_as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """The model writes `{"input": "..."}`, and the client gets the string as it grows."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    def read(self, arguments: str) -> str:
        """What more of the arguments adds to the string."""
        self._unread += arguments
        if not self._is_inside and (start := _INPUT_START.match(self._unread)):
            self._unread, self._is_inside = self._unread[start.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread) if self._is_inside else None
        if not whole:
            return ""
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text.encode(errors="replace").decode()
