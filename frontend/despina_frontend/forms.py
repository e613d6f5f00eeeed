"""Read a multipart form. Its files wait on disk, not in memory."""

import json
import re
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from despina_frontend.body import Body, parse_body, without_nulls
from despina_wire.errors import RequestError, busy

_MAX_FIELD_BYTES = 256 << 10
_LIMITS = {"max_files": 32, "max_fields": 300, "max_part_size": _MAX_FIELD_BYTES}


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def parse_form(request: Request, pieces: AsyncGenerator[bytes, None], hint: str) -> FormData:
    """`pieces` is the body, within the route's limit. `hint` says where the route's file goes. Close the result."""
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("Compressed bodies are not read; send it with no Content-Encoding.", status=415)
    try:
        return await MultiPartParser(request.headers, pieces, **_LIMITS).parse()
    except MultiPartException as error:
        raise RequestError(f"The form cannot be read; {hint}, as a file. {error.message}") from None
    except ClientDisconnect:
        raise RequestError("The body was cut off.") from None
    except OSError:
        raise busy("There is no room on disk for the file") from None


async def form_fields(parts: FormData, lists: Collection[str], known: Collection[str]) -> Body:
    """The fields named in `known`. Those in `lists` may repeat, with or without `[]` after their name."""
    fields: Body = {}
    for spelt, part in parts.multi_items():
        name = spelt.partition("[")[0]
        if name not in (*known, "extra_body") or not (value := await _text(part, name)):
            continue
        if member := re.fullmatch(r"\w+(\[\d*\])?\[([^\d\]][^\]]*)\]", spelt):
            _add_member(fields, name, bool(member[1]), member[2], value)
        elif name in lists:
            listed = fields.get(name, [])
            fields[name] = [*(listed if isinstance(listed, list) else [listed]), *_items(value)]
        else:
            fields[name] = value if name == spelt else {spelt: value}
    extra = fields.pop("extra_body", {})
    return without_nulls(from_json(extra, "extra_body"), "extra_body") | fields


def from_json(value: object, param: str) -> object:
    """A form has only text, so an object or a list may come as JSON."""
    if not (isinstance(value, str) and value.startswith(("{", "["))):
        return value
    try:
        return parse_body(f'{{"value": {value}}}'.encode(), "")["value"]
    except RequestError:
        raise RequestError(f"'{param}' is not valid JSON.", param) from None


def _add_member(fields: Body, name: str, is_listed: bool, member: str, value: str) -> None:
    """The SDKs spell an object's members as `name[member]`, and those of objects in a list as `name[][member]`."""
    held = fields.setdefault(name, [] if is_listed else {})
    if is_listed and isinstance(held, list):
        if not held or not isinstance(held[-1], dict) or member in held[-1]:
            held.append({})
        held = held[-1]
    if not isinstance(held, dict):
        raise RequestError(f"The form gives '{name}' in two ways.", name)
    held[member] = value


async def _text(part: str | UploadFile, name: str) -> str:
    """A field may come as a file too, as an editor saved it."""
    if isinstance(part, UploadFile):
        data = await part.read(_MAX_FIELD_BYTES + 1)
        if len(data) > _MAX_FIELD_BYTES:
            raise RequestError(f"'{name}' is larger than {_MAX_FIELD_BYTES >> 10} KiB.", name, status=413)
        try:
            part = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            part = data.decode("latin-1")
    return part.removeprefix("\ufeff").strip()


def _items(value: str) -> list[object]:
    """Some clients send a list as one field of JSON."""
    with suppress(RequestError):
        if isinstance(items := from_json(value, ""), list):
            return items
    return [value]
