"""Read a multipart form. Its files wait on disk, not in memory, and its text is UTF-8."""

import re
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from despina_frontend.http.body import Body, parse_body, read_chunks, with_extra_body
from despina_wire.errors import RequestError, busy

Part = bytearray | UploadFile
"""A text field, not yet decoded, or a file."""

_MAX_FIELD_BYTES = 256 << 10
_FIELDS_ALLOWANCE_BYTES = 1 << 20
_MAX_DEPTH = 8
_LIMITS = {"max_files": 32, "max_fields": 300}


@dataclass
class Form:
    parts: list[tuple[str, Part]]

    def names_beyond(self, known: Collection[str]) -> list[str]:
        names = (key.partition("[")[0] for key, _ in self.parts)
        return [name for name in names if name not in known and name != "extra_body"]

    async def fields(self, known: Collection[str], lists: Collection[str] = ()) -> Body:
        """The `known` fields, nested as a JSON body has them. Those in `lists` may repeat, with or without `[]`."""
        fields: Body = {}
        for key, part in self.parts:
            name = key.partition("[")[0]
            if (name not in known and name != "extra_body") or not (value := await _field_text(part, name)):
                continue
            if name in lists and key in (name, f"{name}[]"):
                for item in _items(value):
                    _put(fields, [name, ""], item, name)
            else:
                _put(fields, [name, *re.findall(r"\[([^\]]*)\]", key)[:_MAX_DEPTH]], value, name)
        return with_extra_body(fields | {"extra_body": from_json(fields.get("extra_body"), "extra_body")})

    def close(self) -> None:
        for _, part in self.parts:
            if isinstance(part, UploadFile):
                part.file.close()


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(
    request: Request, max_file_bytes: int, too_large: Callable[[], RequestError], hint: str, *, in_memory: bool = False
) -> Form:
    """The caller closes the result. `hint` says where the route's file goes.

    With `in_memory` the route loads its files, so they spend the byte budget, and may come as text in base64.
    """
    max_bytes = max_file_bytes + _FIELDS_ALLOWANCE_BYTES

    async def chunks() -> AsyncGenerator[bytes, None]:
        async for chunk in read_chunks(request, max_bytes, too_large, in_memory=in_memory):
            yield chunk
        if parser.is_inside_part:  # The parser would silently leave it out.
            raise RequestError("The form was cut off before its last boundary.")

    parser = _Parser(request.headers, chunks(), max_part_size=max_bytes if in_memory else _MAX_FIELD_BYTES, **_LIMITS)
    try:
        await parser.parse()
    except MultiPartException as error:
        raise RequestError(f"The form cannot be read; {hint}, as a file. {error.message}") from None
    except OSError:
        raise busy("There is no room on disk for the file") from None
    return Form(parser.items)


class _Parser(MultiPartParser):
    """Leaves text fields as bytes, since Starlette takes whatever is not UTF-8 for Latin-1."""

    items: list[Any]
    is_inside_part = False

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self.is_inside_part = True
        super().on_header_field(data, start, end)

    def on_part_end(self) -> None:
        self.is_inside_part = False
        if (part := self._current_part).file is None:
            self.items.append((part.field_name, part.data))
        else:
            super().on_part_end()


def decode_text(data: bytes | bytearray, param: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError(f"'{param}' is not valid UTF-8; send or save it as UTF-8.", param) from None


async def _field_text(part: Part, name: str) -> str:
    """A field may come as a file too, as in `curl -F prompt=@prompt.txt`."""
    if not isinstance(part, UploadFile):
        return decode_text(part, name).strip()
    if len(data := await part.read(_MAX_FIELD_BYTES + 1)) > _MAX_FIELD_BYTES:
        raise RequestError(f"'{name}' is larger than {_MAX_FIELD_BYTES >> 10} KiB.", name, status=413)
    return decode_text(data, name).strip()


def from_json(value: object, param: str) -> object:
    """A form has only text, so an object or a list may come as JSON."""
    if not (isinstance(value, str) and value.startswith(("{", "["))):
        return value
    try:
        return parse_body(f'{{"value": {value}}}'.encode())["value"]
    except RequestError:
        raise RequestError(f"'{param}' is not valid JSON.", param) from None


def _items(value: str) -> list[object]:
    """Some clients send a list as one field of JSON."""
    with suppress(RequestError):
        if isinstance(items := from_json(value, ""), list):
            return items
    return [value]


def _put(holder: Any, path: list[str], value: object, param: str) -> None:
    """The SDKs spell nested values as `name[member]`, `name[]`, `name[0]` and `name[][member]`."""
    key, *rest = path
    if not isinstance(holder, list if _is_index(key) else dict):
        raise RequestError(f"The form gives '{param}' in two ways.", param)
    place: Any = key
    empty: object = ([] if _is_index(rest[0]) else {}) if rest else None
    if isinstance(holder, dict):
        holder.setdefault(key, empty)
    else:
        # With no number, a member belongs to the last object, unless that has it already.
        goes_on = bool(rest and holder and isinstance(holder[-1], dict) and (rest[1:] or rest[0] not in holder[-1]))
        place = min(int(key), len(holder)) if key else len(holder) - goes_on
        holder += [empty] * (place == len(holder))
    if rest:
        _put(holder[place], rest, value, param)
    else:
        holder[place] = value


def _is_index(key: str) -> bool:
    return re.fullmatch(r"[0-9]{0,3}", key) is not None
