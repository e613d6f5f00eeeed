"""Structured output: `response_format`, and the fields of vLLM, SGLang and llama.cpp that constrain a reply."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from despina_frontend.api.fields import section
from despina_frontend.api.schema import EmptyIsAbsent, FieldError, JsonObject, Schema, one_of, unsupported_field
from despina_frontend.http.body import parse_body
from despina_wire.errors import RequestError
from despina_wire.sampling import Constraint

_GBNF_RULE = re.compile(r"(?m)^[ \t]*[\w-]+[ \t]*::=")


class TextFormat(Schema):
    type: Literal["text"]

    def answer_schema(self) -> None:
        return None


class JsonObjectFormat(Schema):
    type: Literal["json_object"]
    schema_: JsonObject = Field({"type": "object"}, alias="schema")
    """llama.cpp's clients give a schema here."""

    def answer_schema(self) -> JsonObject:
        return self.schema_


class NamedJsonSchema(Schema):
    """It is always enforced, so `name` and `strict` change nothing."""

    description: str = ""
    schema_: JsonObject = Field({"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare_schema(cls, given: object) -> object:
        names = {name for name, value in given.items() if value is not None} if isinstance(given, dict) else set()
        if "schema" not in names and names - {"type", "name", "description", "strict"}:
            raise FieldError("is where the schema belongs", "schema")
        return given

    def answer_schema(self) -> JsonObject:
        """The model is shown the schema, so the description goes into it."""
        own = self.schema_.get("description")
        if self.description and self.description != own:
            return self.schema_ | {"description": f"{self.description}\n{own or ''}".rstrip()}
        return self.schema_


class JsonSchemaFormat(Schema):
    type: Literal["json_schema"]
    json_schema: NamedJsonSchema

    def answer_schema(self) -> JsonObject:
        return self.json_schema.answer_schema()


def one_format(json_schema: type[Schema]) -> WrapValidator:
    """Marks a union of the three formats. Chat and Responses each have their own shape for `json_schema`."""
    kinds: dict[str, type[Schema]] = {"text": TextFormat, "json_object": JsonObjectFormat, "json_schema": json_schema}

    def choose(given: JsonObject) -> type[Schema]:
        if str(given.get("type")) not in kinds:
            raise FieldError("must have the type text, json_object or json_schema")
        return kinds[given["type"]]

    return one_of(choose)


ResponseFormat = Annotated[
    TextFormat | JsonObjectFormat | JsonSchemaFormat,
    one_format(JsonSchemaFormat),
    BeforeValidator(lambda given: given or {"type": "text"}),
]


def _check_choices(given: object) -> object:
    if given not in ("", {}) and not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
        raise FieldError("must be a list of strings")
    return given or []


# An empty string is no constraint, since llama.cpp's clients send one for that.
_Choices = Annotated[list[str], BeforeValidator(_check_choices)]
_JsonSchema = Annotated[JsonObject | str, BeforeValidator(lambda given: "" if given == [] else given)]


class StructuredOutputs(Schema):
    """vLLM's way to constrain a reply. Give one of these."""

    table = "structured_outputs"

    json_: _JsonSchema = Field("", alias="json")
    json_object: Annotated[bool | None, EmptyIsAbsent] = None
    regex: str = ""
    choice: _Choices = []
    grammar: str = ""
    """In Lark's syntax or GBNF."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_kinds(cls, given: Any) -> object:
        for name in sorted(given.keys() - section(cls.table).keys()) if isinstance(given, dict) else ():
            # `_backend` is vLLM's own state, which a dump of its dataclass includes.
            if given[name] is not None and not name.startswith("_backend"):
                raise unsupported_field("that kind of structured output", name[:64])
        return given


class ConstraintFields(Schema):
    structured_outputs: Annotated[StructuredOutputs | None, EmptyIsAbsent] = None
    guided_json: _JsonSchema = ""
    guided_regex: str = ""
    guided_choice: _Choices = []
    guided_grammar: str = ""
    json_schema: _JsonSchema = ""
    regex: str = ""
    grammar: str = ""
    ebnf: str = ""

    def constraint(self, parent: str = "", answer_schema: JsonObject | None = None) -> Constraint | None:
        """`answer_schema` is that of `response_format`. Chat passes it apart, since it also shows it to the model."""
        found = [
            _json(self.guided_json, f"{parent}guided_json"),
            _regex(self.guided_regex, f"{parent}guided_regex"),
            _choice(self.guided_choice, f"{parent}guided_choice"),
            _grammar(self.guided_grammar, f"{parent}guided_grammar"),
            _json(self.json_schema, f"{parent}json_schema"),
            _regex(self.regex, f"{parent}regex"),
            _grammar(self.grammar, f"{parent}grammar"),
            _grammar(self.ebnf, f"{parent}ebnf"),
        ]
        if outputs := self.structured_outputs:
            found += [
                _json(outputs.json_, f"{parent}structured_outputs.json"),
                _json({} if outputs.json_object else "", f"{parent}structured_outputs.json_object"),
                _regex(outputs.regex, f"{parent}structured_outputs.regex"),
                _choice(outputs.choice, f"{parent}structured_outputs.choice"),
                _grammar(outputs.grammar, f"{parent}structured_outputs.grammar"),
            ]
        if answer_schema is not None:
            found.append(_json(answer_schema, "response_format"))
        given = [constraint for constraint in found if constraint]
        if len(given) > 1:
            raise given[0].refuse_beside(f"'{given[1].param}'")
        return given[0] if given else None


def _json(schema: JsonObject | str, param: str) -> Constraint | None:
    if schema == "":
        return None
    if isinstance(schema, str):
        Constraint(kind="json", source=schema, param=param).check()
        try:
            schema = parse_body(schema.encode())
        except RequestError:
            message = f"'{param}' must be a JSON schema: an object, or the JSON text of one."
            raise RequestError(message, param) from None
    source = json.dumps(schema or {"type": "object"}, ensure_ascii=False, separators=(",", ":"))
    return Constraint(kind="json", source=source, param=param)


def _regex(source: str, param: str) -> Constraint | None:
    return Constraint(kind="regex", source=source, param=param) if source else None


def _choice(choices: list[str], param: str) -> Constraint | None:
    if not choices:
        return None
    alternatives = json.dumps(choices, ensure_ascii=False, separators=("|", ":"))[1:-1].replace("\x7f", "\\u007f")
    return Constraint(kind="lark", source=f"start: CHOICE\nCHOICE: {alternatives}", param=param)


def _grammar(source: str, param: str) -> Constraint | None:
    if not source:
        return None
    return Constraint(kind="gbnf" if _GBNF_RULE.search(source) else "lark", source=source, param=param)
