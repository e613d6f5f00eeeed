"""Write a reply's state machine, and the JSON values in it, as one grammar in llguidance's Lark."""

import re
from collections.abc import Callable, Collection, Hashable
from functools import cache, lru_cache, partial
from itertools import count

from despina_backends.llm.grammar.json_values import Array, Object, Scalar, Value
from despina_backends.llm.grammar.lark import NO_FORCING, literal, pack_grammars
from despina_backends.llm.grammar.limits import is_wide
from despina_backends.llm.grammar.notation import BARE_KEY, JSON, Notation
from despina_backends.llm.grammar.states import Arguments, BareValue, Markers, State, TaggedArguments, Text

_PYTHON_ESCAPE = r"""\\(?:["'\\bfnrt]|(?:x|u00)(?:[01][0-9a-f]|7f))"""
_PYTHON_STRING = " | ".join(rf"/{quote}(?:[^{quote}\\]|{_PYTHON_ESCAPE})*{quote}/" for quote in "\"'")


def write_grammar(first: State) -> str:
    return pack_grammars(*_write(first, _LarkBuilder({})))


def write_portable_grammar(first: State, added_ids: dict[str, int], eos_ids: Collection[int]) -> str:
    """One text, for another server's llguidance. To that an added token is no text, and only one token ends a reply.

    So a marker may also be written with its added tokens, by their ids, and any of `eos_ids` may follow the reply.
    """
    ends = " | ".join(f"<[{token_id}]>" for token_id in sorted(eos_ids))
    lark, subgrammars = _write(first, _LarkBuilder(added_ids), f" ({ends})?" if ends else "")
    return "\n".join([NO_FORCING, lark, *(f"{name}: %lark {{\n{each}\n}}" for name, each in subgrammars.items())])


def _write(first: State, lark: "_LarkBuilder", ending: str | None = None) -> tuple[str, dict[str, str]]:
    """Returns the grammar, and those that it calls by name. With an `ending` it calls them as rules of its own."""
    states = _StateWriter(lark, "@" if ending is None else "")
    lark.define("TEXT", ["/(?s:.*)/"])
    lark.define("GAP", ["/[ \\n]{1,2}|\\n {4}/"])
    lark.define("start", [states.name(first) + (ending or "")])
    return lark.finish(), states.subgrammars


@lru_cache(maxsize=4)
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    """As a tokenizer finds its added tokens, the longest first. Those that are plain words or spaces stay text."""
    marks = sorted((text for text in texts if text.strip() and not text.isalnum()), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, marks)) or '(?!)'})")


class _LarkBuilder:
    """A grammar that is being written. Equal rules and terminals are written once."""

    def __init__(self, added_ids: dict[str, int]) -> None:
        self._added_ids = added_ids
        self._split = _any_of(tuple(added_ids)).split
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._numbers = count(1)
        self._deferred: list[tuple[str, Callable[[], list[str]]]] = []

    def finish(self) -> str:
        while self._deferred:
            name, alternatives = self._deferred.pop()
            self.define(name, alternatives())
        return "\n".join(self._lines)

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, head: str, alternatives: list[str]) -> None:
        self._lines.append(f"{head}: {' | '.join(alternatives)}")

    def rule(self, body: str, attributes: str = "") -> str:
        if (body, attributes) not in self._names:
            self._names[body, attributes] = name = self.new_name()
            self.define(name + attributes, [body])
        return self._names[body, attributes]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = name = self.new_name().upper()
            self.define(name, [body])
        return self._names[body, "terminal"]

    def marker(self, text: str, padding: str = "") -> str:
        """`padding` may come before it."""
        spelt = self.terminal(f"{literal(padding)}? {literal(text)}") if padding else literal(text)
        head, tokens = self._with_tokens(text)
        if not tokens:
            return spelt
        before = f"{literal(padding)}? " if padding else ""
        return self.rule(f"{spelt} | {before}{head} {tokens}")

    def up_to(self, terminal: str, marker: str) -> str:
        """A text that ends at the first `marker`, and that marker."""
        spelt = self.rule(f"{terminal} {literal(marker)}", "[lazy]")
        head, tokens = self._with_tokens(marker)
        if not tokens:
            return spelt
        before = f"{terminal} {head}".strip()
        return self.rule(f"{spelt} | {before and self.terminal(before)} {tokens}")

    def _with_tokens(self, text: str) -> tuple[str, str]:
        """In Lark: what comes before its first added token, and the rest."""
        pieces = [
            f"<[{self._added_ids[piece]}]>" if index % 2 else piece and literal(piece)
            for index, piece in enumerate(self._split(text))
        ]
        return pieces[0], " ".join(filter(None, pieces[1:]))

    def deferred_rule(self, key: Hashable, alternatives: Callable[[], list[str]]) -> str:
        """A rule that may lead back to itself, so it is named now, and written by `finish`."""
        if key not in self._names:
            self._names[key] = self.new_name()
            self._deferred.append((self._names[key], alternatives))
        return self._names[key]

    def any_order(
        self,
        required: list[str],
        optional: list[str],
        separator: str,
        closer: str,
        *,
        keeps_required_order: bool = False,
        other: str = "",
        other_comes_late: bool = False,
        at_least: int = 0,
        at_most: int | None = None,
    ) -> str:
        """A rule for members that each come at most once, and then `closer`. Every string is a piece of Lark.

        `other` may come any number of times, or with `other_comes_late` only after the required members. The bounds
        do not count it. The rule's size, and the parser's work for a member, are linear in the number of members.
        """
        listed = [*required, *optional]
        num_required, total = len(required), len(listed)
        may_be_empty = not num_required and not at_least
        if is_wide(listed) or not listed:
            each = self.rule(" | ".join(filter(None, [*listed, other])))
            some = f"{each} ({separator} {each})*"
            return self.rule(f"({some}){'?' if may_be_empty else ''} {closer}")
        member, after = self.new_name(), self.new_name()
        has_required = f"is_ones([0:{num_required}])" if num_required else "true"
        has_room = "true"
        if at_most is not None and optional:
            has_room = f"bit_count_lt([{num_required}:{total}], {at_most - num_required})"
        choices = []
        for bit, body in enumerate(listed):
            is_next = f"is_ones([0:{bit}])" if keeps_required_order and bit else "true"
            condition = f"and(bit_clear({bit}), {is_next if bit < num_required else has_room})"
            choices.append(f"{body} {after}::set_bit({bit}) %if {condition}")
        if other:
            choices.append(f"{other} {after}::_ %if {has_required if other_comes_late else 'true'}")
        self.define(f"{member}::_", choices)
        has_more = "true" if other else f"bit_count_lt(_, {min(total, at_most or total)})"
        is_whole = f"and({has_required}, bit_count_ge(_, {at_least}))"
        self.define(f"{after}::_", [f"{separator} {member}::_ %if {has_more}", f"{closer} %if {is_whole}"])
        return self.rule(f"{member}::0 | {closer}" if may_be_empty else f"{member}::0")


class _StateWriter:
    """One rule for each state."""

    def __init__(self, lark: _LarkBuilder, subgrammar_sign: str) -> None:
        self._lark = lark
        self._subgrammar_sign = subgrammar_sign
        self._arguments = cache(partial(_ValueWriter, lark, keeps_required_order=False))
        # An answer's schema may put the steps before the result, so that the model works them out first.
        self._answers = _ValueWriter(lark, JSON, keeps_required_order=True)
        self._without_rule: set[State] = set()
        self.subgrammars: dict[str, str] = {}

    def name(self, state: State) -> str:
        if state in self._without_rule:
            return ""
        return self._lark.deferred_rule(state, lambda: self._alternatives(state))

    def _alternatives(self, state: State) -> list[str]:
        match state:
            case Arguments(end=""):
                return [f"GAP? {self._arguments(state.notation).outermost(state.value)} {self.name(state.then)}"]
            case Arguments():
                value = self._arguments(state.notation).ended(state.value, state.end, state.padding)
                return [f"{value} {self.name(state.then)}"]
            case BareValue():
                values = self._arguments(state.notation).bare(state.value, state.end, state.padding)
                return [f"{value} {self.name(state.then)}" for value in values]
            case TaggedArguments():
                return [self._tagged_arguments(state)]
            case Markers():
                return self._markers(state)
            case Text():
                return self._text(state)

    def _tagged_arguments(self, state: TaggedArguments) -> str:
        self._without_rule.add(state.between)  # A value's rule ends there, and this one says what may follow.
        written = self._lark.marker
        closer = f"{written(state.closer)} {self.name(state.edges[state.closer].target)}"
        members = {marker: f"{written(marker)} {self.name(value)}" for marker, value in state.parameters.items()}
        if state.may_repeat or not members:
            return " ".join([*(f"(GAP? {member})*" for member in members.values()), "GAP?", closer])
        gap = self._lark.rule("GAP?")
        required = [members.pop(marker) for marker in state.required]
        in_any_order = self._lark.any_order(required, list(members.values()), gap, f"{gap} {closer}")
        return f"{gap} {in_any_order}"

    def _markers(self, state: Markers) -> list[str]:
        otherwise = state.otherwise
        gap = "GAP? "
        if isinstance(otherwise, Text) and otherwise.value is None:
            # Text could swallow a marker, unless the marker is lazy: then it wins as soon as it is complete.
            spaces = "" if otherwise.is_verbatim else "/\\s{0,8}/"
            markers = {marker: self._lark.up_to(spaces, marker) for marker in state.edges}
            gap = gap if otherwise.language and not otherwise.is_verbatim else ""
        else:
            markers = {marker: f"GAP? {self._lark.marker(marker)}" for marker in state.edges}
        alternatives = [f"{markers[marker]} {self.name(edge.target)}" for marker, edge in state.edges.items()]
        if otherwise:
            alternatives.append(gap + self.name(otherwise))
        if state.may_end:
            alternatives.append("GAP?" if state.edges else '""')
        return alternatives

    def _text(self, state: Text) -> list[str]:
        if state.language is not None:
            name = self._lark.new_name()
            self.subgrammars[name] = state.language.lark
            return [self._subgrammar_sign + name]
        if state.value is not None:
            return [self._answers.name(state.value)]
        text = f"/{state.pattern}/" if state.pattern else "TEXT"
        alternatives = [
            f"{self._lark.up_to(text, marker)} {self.name(edge.target)}" for marker, edge in state.edges.items()
        ]
        return [*alternatives, text] if state.may_end else alternatives


class _ValueWriter:
    """Its values are on one line, and spaced as the notation says."""

    def __init__(self, lark: _LarkBuilder, notation: Notation, *, keeps_required_order: bool) -> None:
        self._lark = lark
        self._notation = notation
        self._up_to = lark.up_to
        self._comma = literal(notation.comma)
        self._keeps_required_order = keeps_required_order
        self._names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        if value.objects or value.arrays:
            return self._lark.deferred_rule((self, value), lambda: self._alternatives(value))
        if value not in self._names:
            self._names[value] = self._lark.rule(" | ".join(self._alternatives(value)))
        return self._names[value]

    def outermost(self, value: Value) -> str:
        """A call's arguments."""
        if not (self._notation.has_keywords and value.objects):
            return self.name(value)
        return self._lark.rule(" | ".join(self._object(shape, as_keywords=True) for shape in value.objects))

    def ended(self, value: Value, end: str, padding: str) -> str:
        return f"{self.name(value)} {self._lark.marker(end, padding)}"

    def bare(self, value: Value, end: str, padding: str) -> list[str]:
        """Each way to write it and then `end`, with no quotes around a string."""
        if any(scalar.is_any_string for scalar in value.scalars):
            return [self._up_to("TEXT", end)]
        strings = [self._up_to(self._padded(each.bare_before(end), padding), end) for each in value.strings().scalars]
        rest = value.without_strings()
        return strings if rest.is_empty else [*strings, self.ended(rest, end, padding)]

    def _padded(self, body: str, padding: str) -> str:
        """A text that itself ends as the padding does must have the padding too, since the parser drops one."""
        text = self._lark.terminal(body)
        if not padding:
            return text
        return self._lark.terminal(f"({text} {literal(padding)}) | ({text} & ~(TEXT {literal(padding)}))")

    def _alternatives(self, value: Value) -> list[str]:
        scalars = dict.fromkeys(each for scalar in value.scalars for each in self._scalar(scalar))
        return [*scalars, *map(self._object, value.objects), *map(self._array, value.arrays)]

    def _scalar(self, scalar: Scalar) -> list[str]:
        lark, notation = self._lark, self._notation
        if scalar.is_string and notation.delimiter and (bare := scalar.bare_before(notation.delimiter)):
            text = "TEXT" if scalar.is_any_string else lark.terminal(bare)
            return [f"{lark.marker(notation.delimiter)} {self._up_to(text, notation.delimiter)}"]
        if scalar.is_any_string and notation.has_single_quotes:
            return [lark.terminal(_PYTHON_STRING)]
        as_json = lark.rule(scalar.lark) if scalar.lark.startswith("%json") else lark.terminal(scalar.lark)
        if scalar.bare and notation.has_single_quotes:
            return [as_json, lark.terminal(rf""" "'" ({scalar.bare} & /[^'\\]*/) "'" """)]
        constants = [each for each in scalar.values or () if each is None or isinstance(each, bool)]
        others = list(map(repr, constants)) if notation.has_python_constants else []
        if notation.delimiter or notation.has_single_quotes:
            others += [notation.spell(each) for each in scalar.values or () if isinstance(each, dict | list)]
        return [as_json, *map(lark.marker, others)]

    def _listed_key(self, name: str, colon: str, is_bare: bool) -> str:
        if is_bare:
            return literal(self._notation.bare_key(name) + colon)
        key = literal(literal(name))
        if self._notation.has_single_quotes and not {"'", "\\"} & set(name):
            key = self._lark.terminal(" | ".join([key, literal(f"'{name}'")]))
        return f"{key} {literal(colon)}"

    def _other_key(self, key: Value, colon: str, is_bare: bool) -> str:
        bodies = [scalar.bare for scalar in key.scalars if scalar.bare and is_bare]
        bare = [self._lark.terminal(f"({body} & /{BARE_KEY}/) {literal(colon)}") for body in bodies]
        return f"({' | '.join([*bare, f'{self.name(key)} {literal(colon)}'])})"

    def _object(self, shape: Object, as_keywords: bool = False) -> str:
        opener, colon, closer = ('"("', "=", '")"') if as_keywords else ('"{"', self._notation.colon, '"}"')
        keys = colon, as_keywords or bool(self._notation.delimiter)
        members = {
            name: f"{self._listed_key(name, *keys)} {self.name(each)}" for name, each in shape.properties.items()
        }
        required = [members.pop(name) for name in shape.required]
        others = [f"{self._other_key(key, *keys)} {self.name(each)}" for key, each in shape.others]
        other = self._lark.rule(" | ".join(others)) if others else ""
        if shape.at_most == 0 or not (shape.properties or other):
            return f"{opener} {closer}"
        if not shape.properties:
            some = f"{other} {self._repeated(other, shape.at_least, shape.at_most, 1)}"
            return f"{opener} ({some}){'' if shape.at_least else '?'} {closer}"
        if not members and (self._keeps_required_order or (len(required) == 1 and not other)):
            more = self._repeated(other, 0, None, 0) if other else ""
            return f"{opener} {f' {self._comma} '.join(required)} {more} {closer}"
        in_any_order = self._lark.any_order(
            required,
            optional=list(members.values()),
            separator=self._comma,
            closer=closer,
            keeps_required_order=self._keeps_required_order,
            other=other,
            other_comes_late=not shape.is_opened,  # Or a small model makes up keys, and never gets to its own.
            at_least=shape.at_least,
            at_most=shape.at_most,
        )
        return f"{opener} {in_any_order}"

    def _array(self, shape: Array) -> str:
        if shape.at_most == 0:
            return '"[" "]"'
        first = (shape.first or [shape.rest])[: shape.at_most]
        has_rest = shape.at_most is None or shape.at_most > len(first)
        tail = self._repeated(self.name(shape.rest), shape.at_least, shape.at_most, len(first)) if has_rest else ""
        for index in reversed(range(len(first))):
            items = self._lark.rule(f"{self._comma if index else ''} {self.name(first[index])} {tail}")
            tail = items if index < shape.at_least else f"{items}?"
        return f'"[" {tail} "]"'

    def _repeated(self, item: str, at_least: int, at_most: int | None, num_before: int) -> str:
        """The items after the first few, each with its comma."""
        if at_most == num_before:
            return ""
        most = "" if at_most is None else at_most - num_before
        return f"({self._comma} {item}){{{max(at_least - num_before, 0)},{most}}}"
