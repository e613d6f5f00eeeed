"""Read a request's body within limits on its size and pace, and parse it as JSON."""

import asyncio
import codecs
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi import Request
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from despina_frontend.http.byte_budget import in_thread_if_large, spend
from despina_frontend.http.inline_files import FileExtractor
from despina_wire.errors import RequestError
from despina_wire.packing import MAX_MEDIA_BYTES

MAX_BODY_BYTES = 16 << 20
MAX_BODY_WITH_FILES_BYTES = MAX_MEDIA_BYTES * 3 // 2
"""Room for base64, its line breaks and the text."""

MAX_DEPTH = 64
MAX_BRACKETS = 100_000
MAX_COMMAS = 1_000_000
"""These two bound how long the parser holds the GIL, and are counted before it runs."""

STALL_SECONDS = 45.0
_PROGRESS_BYTES = 1 << 10
"""A body that brings less than this in `STALL_SECONDS` has stalled. Live speech brings it in two seconds."""
_FEED_BYTES = 1 << 16
"""Files are extracted from this much of a body between two turns of the event loop."""

Body = dict[str, Any]


async def read_chunks(
    request: Request, max_bytes: int, too_large: Callable[[], RequestError], *, in_memory: bool = True
) -> AsyncGenerator[bytes, None]:
    """A body that stays `in_memory` spends the byte budget as it arrives, since a declared length costs nothing."""
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("Compressed bodies are not read; send it with no Content-Encoding.", status=415)
    if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > max_bytes:
        raise too_large()
    num_bytes = 0
    try:
        async for chunk in _with_stall_timeout(request.stream()):
            if (num_bytes := num_bytes + len(chunk)) > max_bytes:
                raise too_large()
            if in_memory:
                spend(len(chunk))
            yield chunk
    except ClientDisconnect:
        raise RequestError("The body was cut off.") from None


async def _with_stall_timeout(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Raise a 408 if the body stalls. Only waits for the client count, and not the reader's time between chunks."""
    now = asyncio.get_running_loop().time
    seconds_left, num_bytes = STALL_SECONDS, 0
    while True:
        started = now()
        try:
            async with asyncio.timeout(seconds_left):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = f"The body stalled: less than {_PROGRESS_BYTES >> 10} KiB came in {STALL_SECONDS:g} seconds."
            raise RequestError(message, status=408) from None
        if chunk is None:
            return
        seconds_left, num_bytes = seconds_left - (now() - started), num_bytes + len(chunk)
        if num_bytes >= _PROGRESS_BYTES:
            seconds_left, num_bytes = STALL_SECONDS, 0
        yield chunk


async def read_body(request: Request, *, with_files: bool = False) -> Body:
    """The body's fields, with those of `extra_body` among them and nulls left out.

    `with_files` lets the files in its messages take it past the limit for text.
    """
    limit = (MAX_BODY_WITH_FILES_BYTES, too_large_with_files) if with_files else (MAX_BODY_BYTES, _too_large)
    data, chunks, charset = bytearray(), read_chunks(request, *limit), _legacy_charset(request)
    async for chunk in chunks:
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            return with_extra_body(await _read_with_files(data, chunks, charset))
    return await in_thread_if_large(lambda: with_extra_body(parse_body(data, charset)))


async def _read_with_files(start: bytearray, rest: AsyncIterator[bytes], charset: str) -> Body:
    extractor = FileExtractor(json.detect_encoding(start))
    for at in range(0, len(start), _FEED_BYTES):
        extractor.feed(bytes(start[at : at + _FEED_BYTES]))
        await asyncio.sleep(0)
    async for chunk in rest:
        extractor.feed(chunk)
        check_text_size(len(extractor.text))
    body = await in_thread_if_large(lambda: extractor.restore(parse_body(extractor.text, charset)))
    check_text_size(extractor.text_bytes)
    return body


def _legacy_charset(request: Request) -> str:
    """The charset that Content-Type names. Empty for Unicode, which `json.loads` reads in every form."""
    _, options = parse_options_header(request.headers.get("content-type"))
    with suppress(LookupError, ValueError):
        name = codecs.lookup(options[b"charset"].decode()).name
        # The last two are codecs for host names, and take quadratic time.
        return "" if name.startswith(("utf", "ascii", "idna", "punycode")) else name
    return ""


def with_extra_body(fields: Body) -> Body:
    """The fields over those of their `extra_body`, less the nulls of both."""
    extra = fields.pop("extra_body", None)
    if not isinstance(extra, dict | None):
        raise RequestError("'extra_body' must be an object.", "extra_body")
    return {name: value for each in (extra or {}, fields) for name, value in each.items() if value is not None}


def parse_body(data: bytes | bytearray, charset: str = "") -> Body:
    try:
        body = json.loads(data.decode(charset) if charset else data, cls=_BoundedDecoder, strict=False)
    except (UnicodeError, LookupError) as error:
        place = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        remedy = "save it as UTF-8, or name its charset in Content-Type"
        raise RequestError(f"The body is not {charset or 'UTF-8'}{place}; {remedy}.") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise RequestError(f"The body is not valid JSON at {place}: {error.msg.removesuffix(' at')}.") from None
    except (RecursionError, ValueError):
        raise RequestError("The body is nested too deeply, or holds a number of thousands of digits.") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    for name, value in body.items():
        _check_value([name, value], name.encode(errors="replace").decode()[:64], 0)
    return body


class _BoundedDecoder(json.JSONDecoder):
    def decode(self, s: str, _w: object = None) -> Any:
        if not (text := s.strip("\ufeff\x00\x1a \t\r\n")):
            raise RequestError("The body is empty; it must be a JSON object.")
        if _has_too_many_values(text) and _has_too_many_values(_outside_strings(text)):
            message = f"The body has more than {MAX_BRACKETS} opening brackets or {MAX_COMMAS} commas."
            raise RequestError(message, status=413)
        return super().decode(text)


def _has_too_many_values(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_BRACKETS or text.count(",") > MAX_COMMAS


def _outside_strings(text: str) -> str:
    """Code or tables in a string cost the parser nothing. To bound this work, only the first strings are left out."""
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_BRACKETS)
    return "".join(pieces[::2])


def _check_value(value: object, param: str, depth: int) -> None:
    """Refuse what Python's parser lets through, but JSON in UTF-8 cannot carry to a stage."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise RequestError(f"'{param}' holds half of a surrogate pair, which is no character.", param) from None
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"'{param}' holds a number that is not finite.", param)
    elif isinstance(value, list | dict):
        if depth > MAX_DEPTH:
            raise RequestError(f"'{param}' is nested more than {MAX_DEPTH} deep.", param)
        for item in value if isinstance(value, list) else [*value, *value.values()]:
            if type(item) is not int:
                _check_value(item, param, depth + 1)


def check_text_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"Apart from its files, the body is larger than {MAX_BODY_BYTES >> 20} MiB."
        raise RequestError(message, status=413)


def _too_large() -> RequestError:
    return RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)


def too_large_with_files() -> RequestError:
    limits = f"{MAX_BODY_WITH_FILES_BYTES >> 20} MiB; its files may come to {MAX_MEDIA_BYTES >> 20} MiB"
    return RequestError(f"The body is larger than {limits}.", status=413)
