"""Read a batch's file as a stream of lines, and each line as a request."""

import asyncio
import codecs
import hashlib
import io
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from despina_frontend.api.schema import JsonObject, Schema, parse
from despina_frontend.http.body import MAX_BODY_BYTES, Body, parse_body, with_extra_body
from despina_wire.errors import RequestError, cannot_honour
from despina_wire.events import Failed

MAX_REQUESTS = 50_000

_HEAD_LENGTH = 4096
"""How much of a line that cannot be parsed is searched for its `custom_id`."""
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*")')
_LINES_AT_ONCE = 512
"""Between two turns of the event loop."""
_BLANKS = "\ufeff\x00\x1a \t"


class Line(NamedTuple):
    number: int
    """As an editor counts, from 1."""
    text: str
    """Bytes that are not UTF-8 stand as surrogates. Of a line that is too long, only the head."""
    is_too_long: bool


class LineRequest(NamedTuple):
    number: int
    custom_id: str | None
    body: bytes | Failed
    """What its route is sent, or why it is not."""


class _Envelope(Schema):
    custom_id: str
    method: str = "POST"
    url: str = ""
    body: JsonObject


class _Mode(Schema):
    stream: bool = False
    background: bool = False


async def read_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[Line]:
    """Those that are not blank. The file may be in any form of Unicode that a body may, with any line endings."""
    number, start, is_too_long = 1, "", False
    async for text in _decoded(chunks):
        *ended, rest = text.split("\n")
        for end in ended:
            whole = start if is_too_long else start + end
            if is_too_long or len(whole) > MAX_BODY_BYTES:
                yield Line(number, whole[:_HEAD_LENGTH], True)
            elif whole.strip(_BLANKS):
                yield Line(number, whole, False)
            number, start, is_too_long = number + 1, "", False
            if not number % _LINES_AT_ONCE:
                await asyncio.sleep(0)
        start += rest
        if is_too_long or len(start) > MAX_BODY_BYTES:
            start, is_too_long = start[:_HEAD_LENGTH], True


async def _decoded(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """It ends with a line break. A bad character is kept, to fail its own line."""
    decoder = None
    async for chunk in chunks:
        if decoder is None:
            encoding = json.detect_encoding(chunk)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
        try:
            text = decoder.decode(chunk)
        except UnicodeDecodeError:
            message = f"The file begins as {encoding.upper()}, but is not that throughout; save it as UTF-8."
            raise RequestError(message, code="invalid_encoding") from None
        yield text
    yield "\n"


class LineParser:
    """It is given every line in order, also those that are answered already, since the first with an id owns it."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._first_lines: dict[bytes, int] = {}
        """By a hash of the `custom_id`."""

    def parse(self, line: Line) -> LineRequest:
        custom_id = None
        try:
            fields = _fields(line)
            if isinstance(custom_id := fields.get("custom_id"), str):
                self._claim(custom_id, line.number)
            return LineRequest(line.number, custom_id, self._body(parse(_Envelope, fields)))
        except RequestError as error:
            return LineRequest(line.number, custom_id if isinstance(custom_id, str) else _guess_id(line), error.event)

    def _claim(self, custom_id: str, number: int) -> None:
        digest = hashlib.blake2b(custom_id.encode(), digest_size=12).digest()
        if (first := self._first_lines.setdefault(digest, number)) != number:
            raise RequestError(f"Line {first} has the same 'custom_id'.", "custom_id", code="duplicate_custom_id")

    def _body(self, envelope: _Envelope) -> bytes:
        if envelope.method.upper() != "POST":
            raise RequestError("'method' must be POST.", "method", code="invalid_method")
        if envelope.url and f"/v1/{envelope.url.strip('/').removeprefix('v1/')}" != self._endpoint:
            raise RequestError(f"'url' must be {self._endpoint}, the batch's endpoint.", "url", code="invalid_url")
        body = with_extra_body(envelope.body)
        body.pop(
            "extra_body", None
        )  # The route would unpack one that was inside it, which it does for no live request.
        mode = parse(_Mode, body)
        if mode.stream:
            raise cannot_honour("stream", "a batch gives each reply whole")
        if mode.background and self._endpoint == "/v1/responses":
            raise cannot_honour("background", "a batch waits for each response")
        return msgspec.json.encode(body)


def _fields(line: Line) -> Body:
    if line.is_too_long:
        raise RequestError(f"It is longer than {MAX_BODY_BYTES >> 20} MiB.", code="line_too_long")
    try:
        return parse_body(line.text.encode())
    except UnicodeEncodeError as error:
        message = f"It is not UTF-8 at column {error.start + 1}; save the file as UTF-8."
        raise RequestError(message, code="invalid_encoding") from None
    except RequestError as error:
        message = error.event.message.replace("The body", "It").replace("line 1, ", "")
        raise RequestError(message, error.event.param, code="invalid_json_line") from None


def _guess_id(line: Line) -> str | None:
    """So that the owner of a line that was cut off, or is too long, still finds its error."""
    with suppress(ValueError, msgspec.DecodeError):
        if found := _CUSTOM_ID.search(line.text, 0, _HEAD_LENGTH):
            return msgspec.json.decode(found[1], type=str)
    return None
