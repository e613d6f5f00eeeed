"""The base of every request schema, and the one function that parses a body into one.

Routes read their own bodies, so that size limits apply first and large bodies are parsed off the event loop.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import filterfalse
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from fastapi import Request
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticUseDefault

from despina_frontend.api.fields import lacking, section, unknown_fields
from despina_frontend.http.body import Body, read_body
from despina_frontend.http.byte_budget import in_thread_if_large
from despina_wire.errors import UNSUPPORTED_CODE, RequestError

_Item = TypeVar("_Item")
_Schema = TypeVar("_Schema", bound="Schema")


class FieldError(ValueError):
    """Raised by a validator. `problem` follows the field's path in the message, and `field` extends that path."""

    def __init__(self, problem: str, field: str = "", code: str | None = None) -> None:
        super().__init__(problem)
        self.field = field
        self.code = code


def unsupported_field(feature: str, field: str = "") -> FieldError:
    return FieldError(f"cannot be honoured: {lacking(feature)}", field, UNSUPPORTED_CODE)


class Schema(BaseModel):
    # A null is absent, an unknown field is ignored, and a number or a boolean may come as a string.
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=())

    table: ClassVar[str] = ""
    """The section of fields.toml whose refusals apply."""
    _scalars: ClassVar[dict[str, bool]] = {}
    """The fields in which a string may spell a number, a boolean or null, and whether each is only for numbers."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        kinds = {field.alias or name: set(_types(field.annotation)) for name, field in cls.model_fields.items()}
        cls._scalars = {
            name: types <= {int, float, NoneType}
            for name, types in kinds.items()
            if types <= {int, float, bool, NoneType} or types == {Enum, NoneType}
        }

    @model_validator(mode="before")
    @classmethod
    def _read_leniently(cls, given: object) -> object:
        """A subclass's own `before` validator runs earlier, and still sees the nulls."""
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        rows = section(cls.table) if cls.table else {}
        if rows and not fields.keys() <= rows.keys():
            unknown_fields.report(cls.table, filterfalse(rows.__contains__, fields))
        for name in filter(rows.__contains__, fields):
            if rows[name].refuses(fields[name]) and rows[name].refuses(_scalar(fields[name])):
                raise unsupported_field(rows[name].subject, name)
        for name in cls._scalars.keys() & fields.keys():
            if (value := _scalar(fields.pop(name))) is not None:
                fields[name] = _NOT_A_NUMBER if cls._scalars[name] and isinstance(value, bool) else value
        return fields


_NOT_A_NUMBER = object()
"""Stands for a boolean in a numeric field, which pydantic would read as 0 or 1."""


def _types(annotation: Any) -> Iterator[object]:
    """The members of a union, without their constraints. `Enum` stands for a choice among fixed strings."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from (Enum if isinstance(each, str) else type(each) for each in arguments)
    elif origin in (Annotated, Union, UnionType):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _types(argument)
    else:
        yield annotation


def _scalar(value: object) -> object:
    """The number, boolean or null that a string spells. Any other value is unchanged."""
    if isinstance(value, str) and len(value) < 400:
        with suppress(ValueError):
            if not isinstance(spelt := json.loads(value.lower()), str | list | dict):
                return spelt
    return value


def _no_booleans(values: object) -> object:
    if isinstance(values, list) and bool in map(type, values):
        return [_NOT_A_NUMBER if isinstance(value, bool) else value for value in values]
    if isinstance(values, dict) and bool in map(type, values.values()):
        return {key: _NOT_A_NUMBER if isinstance(value, bool) else value for key, value in values.items()}
    return values


OnlyNumbers = BeforeValidator(_no_booleans)
"""Marks a list or an object of numbers, in which `true` is not 1."""

Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list that stops at its first bad item, so that a million bad items cost no more than one."""
Count = Annotated[int, Field(ge=0, le=2**63 - 1)]
NumTop = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[Items[TokenId], OnlyNumbers]
JsonObject = dict[str, Any]
"""An object whose members are the client's own, such as a JSON schema."""
Upload = Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
"""A form's file."""


def is_token_list(given: object) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], int)


Prompts = Annotated[
    Annotated[str | Items[str | TokenIds], Tag("Texts")] | Annotated[TokenIds, Tag("Tokens")],
    Discriminator(lambda given: "Tokens" if is_token_list(given) else "Texts"),
]
"""The first item says which kind of list it is, so that `["1", 2]` is not read as token ids."""


def _default_if_empty(value: object) -> object:
    if not value or (isinstance(value, dict) and all(item is None for item in value.values())):
        raise PydanticUseDefault
    return value


EmptyIsAbsent = BeforeValidator(_default_if_empty)
"""Marks an optional field for which clients also send "", [], {} or false to mean none."""


def one_of(choose: Callable[[JsonObject], type[Schema]]) -> WrapValidator:
    """Marks a union of schemas. `choose` says which one an object is, so that errors are about that one alone."""
    return WrapValidator(lambda given, _: (choose(given) if isinstance(given, dict) else Schema).model_validate(given))


async def read_request(request: Request, schema: type[_Schema], *, with_files: bool = False) -> _Schema:
    """The request's JSON body. `with_files` lets its files take it past the limit for text."""
    body = await read_body(request, with_files=with_files)
    return await in_thread_if_large(lambda: parse(schema, body))


def parse(schema: type[_Schema], body: Body, parent: str = "") -> _Schema:
    """`parent` is the path of `body`, if it is part of a request."""
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        raise _request_error(error.errors(include_url=False, include_input=False), parent) from None


_FIELD_NAME = re.compile(r"(?!(?:str|int|float|bool|none|any)\Z)[a-z_][a-z0-9_]{0,63}")
"""pydantic's locations also hold the branches of unions, which it names after their types."""

_EXPECTED = {
    "string": "a string",
    "int": "an integer",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "list": "a list",
    "tuple": "a list",
    "dict": "an object",
    "model": "an object",
    "literal": "{expected}",
}
_PROBLEMS = {
    "missing": "is required",
    "extra_forbidden": "is not a known field",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "too_short": "must hold at least {min_length} item(s)",
    "too_long": "must hold at most {max_length} item(s)",
    "string_too_short": "must hold at least {min_length} character(s)",
    "string_too_long": "must hold at most {max_length} characters",
    "string_pattern_mismatch": "must match {pattern}",
}


def _request_error(errors: list[ErrorDetails], parent: str) -> RequestError:
    """Reports the first bad field. If that is a union, the branch that read furthest says what is wrong."""
    placed = [(_path(error, parent), error) for error in errors]
    param = placed[0][0]
    for path, _ in placed:
        param = path if path.startswith((f"{param}.", f"{param}[")) else param
    errors = [error for path, error in placed if path == param]
    expected = []
    for error in errors:
        context = error.get("ctx", {})
        if isinstance(cause := context.get("error"), FieldError):
            return RequestError(f"{repr(param) if param else 'The body'} {cause}.", param or None, code=cause.code)
        if problem := _PROBLEMS.get(error["type"]):
            return RequestError(f"'{param}' {problem.format(**context)}.", param or None)
        kind = _EXPECTED.get(error["type"].partition("_")[0], "valid").format(**context)
        expected.append(f"an object whose every key is {kind}" if "[key]" in error["loc"] else kind)
    return RequestError(f"'{param}' must be {' or '.join(dict.fromkeys(expected))}.", param or None)


def _path(error: ErrorDetails, parent: str) -> str:
    """As OpenAI writes it: `messages[0].content[1].text`."""
    steps = error["loc"][: error["loc"].index("[key]") - 1] if "[key]" in error["loc"] else error["loc"]
    path = parent + "".join(
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in steps
        if isinstance(step, int) or _FIELD_NAME.fullmatch(step)
    )
    if error["type"] == "extra_forbidden" and not _FIELD_NAME.fullmatch(unknown := str(steps[-1])):
        path += f".{unknown[:64]}"
    if isinstance(cause := error.get("ctx", {}).get("error"), FieldError) and cause.field:
        path += cause.field if cause.field.startswith("[") else f".{cause.field}"
    return path.lstrip(".")
