"""The notations in which models write JSON's values, and a reader that turns them back into JSON as they stream."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, AnyStr

BARE_KEY = r"""[^\x00-\x20<"'(){}\[\],:=\\][^\x00-\x1f<"'(){}\[\],:=\\]*"""
"""Where keys have no quotes, any other key still has them."""

_SIGNS = {",": ", ", ":": ": ", "=": ": ", "(": "{", ")": "}", "True": "true", "False": "false", "None": "null"}
_LEXEME = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[\w.+-]+(?:\s+(?=[\w.+-]))?|\S""")
"""A word keeps the space before another, so that `[1 2]` does not become `[12]`."""
_PYTHON_ESCAPES = {"\\'": "'", "\\x": "\\u00"}
_JSON_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in (*range(0x20), *b'"\\')}


@dataclass(frozen=True)
class Notation:
    """How it differs from JSON on one line."""

    comma: str = ", "
    colon: str = ": "
    has_python_constants: bool = False
    """As well as JSON's."""
    has_single_quotes: bool = False
    """As well as double ones."""
    has_keywords: bool = False
    """The outermost object is `(key=value)`."""
    delimiter: str = ""
    """Strings are between two of these, with no escapes, and keys are bare."""

    def write(self, arguments: dict[str, Any]) -> str:
        if not self.has_keywords:
            return self.spell(arguments)
        return f"({self.comma.join(f'{self.bare_key(key)}={self.spell(each)}' for key, each in arguments.items())})"

    def spell(self, value: Any) -> str:
        if self == JSON:
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict):
            key = self.bare_key if self.delimiter else self.spell
            return f"{{{self.comma.join(key(name) + self.colon + self.spell(each) for name, each in value.items())}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.spell, value))}]"
        if isinstance(value, str) and self.delimiter and self.delimiter not in value:
            return self.delimiter + value + self.delimiter
        if self.has_single_quotes and (value is None or isinstance(value, bool)):
            return repr(value)
        return json.dumps(value, ensure_ascii=False)

    def respell(self, text: str) -> str:
        """With the spacing and the escapes that a grammar wants. What is no value stays none."""

        def respelt(lexeme: str) -> str:
            if lexeme.startswith('"'):
                with suppress(ValueError):  # Encoding refuses half a surrogate pair.
                    return json.dumps(json.loads(lexeme), ensure_ascii=False).encode().decode()
            return {",": self.comma, ":": self.colon}.get(lexeme, lexeme)

        return "".join(map(respelt, _LEXEME.findall(text)))

    def bare_key(self, key: str) -> str:
        return key if re.fullmatch(BARE_KEY, key) else self.spell(key)


JSON = Notation()


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return text.translate(_JSON_ESCAPES)


def overlap(text: AnyStr, marker: AnyStr) -> AnyStr:
    """The longest end of `text` that begins `marker`."""
    ends = (text[start:] for start in range(max(len(text) - len(marker), 0), len(text)))
    return next(filter(marker.startswith, ends), marker[:0])


class JsonReader:
    """Reads one value, which a grammar holds to its notation. How the text is split makes no difference."""

    def __init__(self, notation: Notation, end: str = "") -> None:
        """The value stops at `end`, or without one at its closing bracket."""
        self._delimiter = notation.delimiter
        self._end = end
        self._brackets = ""
        self._closer = ""
        """What ends the string or the bare key that is open."""
        self._is_at_bare_key = False
        self._held = ""
        self.rest: str | None = None
        """The text after the value, once that has ended."""

    def read(self, text: str) -> str:
        written = []
        for index, character in enumerate(text):
            if self.rest is not None:
                self.rest += text[index:]
                break
            held, self._held = self._held + character, ""
            written.append(self._in_string(held) if self._closer else self._between_strings(held))
        return "".join(written)

    def meanings(self) -> list[str]:
        """The JSON that the text which is held back may turn out to begin."""
        if not (self._held and self._closer):
            return [""]
        return ["\\", "'"] if self._held == "\\" else ['"', escaped(self._held)]

    def _in_string(self, text: str) -> str:
        if self._closer in "\"'" and text[0] == "\\":
            self._held = text if len(text) == 1 else ""
            return "" if self._held else _PYTHON_ESCAPES.get(text, text)
        if text == self._closer:
            self._closer = ""
            return '"' + _SIGNS.get(text, "")
        self._held = overlap(text, self._closer)
        return escaped(text.removesuffix(self._held))

    def _between_strings(self, text: str) -> str:
        if not self._brackets and self._end.startswith(text):
            self._held, self.rest = text, ("" if text == self._end else None)
            return ""
        if text in (" ", "\n"):
            return ""
        was_at_bare_key, self._is_at_bare_key = self._is_at_bare_key, False
        if was_at_bare_key and re.fullmatch(BARE_KEY, text):
            self._closer = "=" if self._brackets == "(" else ":"
            return '"' + text
        if text in ('"', "'", self._delimiter):
            self._closer = text
            return '"'
        if text not in _SIGNS and any(sign.startswith(text) for sign in (self._delimiter, "True", "False", "None")):
            self._held = text
            return ""
        if text in "{[(":
            self._brackets += text
        elif text in "}])":
            self._brackets = self._brackets[:-1]
            self.rest = None if self._brackets or self._end else ""
        if text in "{(,":
            self._is_at_bare_key = self._brackets == "(" or (self._brackets.endswith("{") and bool(self._delimiter))
        return _SIGNS.get(text, text)
