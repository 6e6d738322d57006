"""Write Lark for the values that a schema allows, in the way that a format spells them.

llguidance's own `%json` takes properties only in the schema's order, so a model that wrote a later
one first would lose the others. It gets just the strings and numbers that have limits.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardline_proto.grammars import JSON_OPTIONS, MAX_GRAMMAR_BYTES
from shardline_router.prompt.arguments import (
    ANY_KIND,
    BOUNDS,
    LINKS,
    Option,
    Schema,
    enforced,
    kinds_of_option,
    listed,
)

# From a key, or those that it is not, and a schema.
Member = Callable[[str | Sequence[str], object], str]

MOST_BITS = 64  # of a rule's parameter, which records the properties that have been written
STRING = r'/"(\\(["\\\/bfnrt]|u[0-9a-fA-F]{4})|[^"\\\x00-\x1F\x7F])*"/'
PYTHON_STRING = r"""/"(\\(?s:.)|[^"\\])*"|'(\\(?s:.)|[^'\\])*'/"""
BARE_KEY = r'/[^\s:,{}\[\]<>"]+/'
NUMBERS = {
    "integer": r"/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
COMMA = 'GAP? "," GAP?'
_LIMITS = {"string": ("pattern", "minLength", "maxLength"), "integer": BOUNDS, "number": BOUNDS}


class Rules:
    def __init__(self, has_limits: bool) -> None:
        """Without `has_limits`, no string has a pattern or length, and no number has bounds."""
        self.has_limits = has_limits
        self.lines: list[str] = []
        self._names: dict[object, str] = {}
        self._bytes_left = 8 * MAX_GRAMMAR_BYTES  # repeats are counted too, since they take time

    def add(self, body: str, options: str = "", stem: str = "r") -> str:
        """The name of a rule with this body."""
        self._bytes_left -= len(body)
        if self._bytes_left < 0:
            raise ValueError(f"it needs more than the limit of {MAX_GRAMMAR_BYTES} bytes.")
        if (key := (body, options, stem)) not in self._names:
            name = self._names[key] = f"{stem}{len(self._names)}"
            self.lines.append(f"{name}{options}: {body}")
        return self._names[key]

    def recursive(self, key: object, body: Callable[[str], str], options: str = "") -> str:
        """`body` is given the rule's name."""
        if key not in self._names:
            name = self._names[key] = f"r{len(self._names)}"
            text = body(name)
            self.lines.append(f"{name}{options}: {text}")
        return self._names[key]

    def any_order(self, members: Sequence[str], num_required: int, other: str, comma: str) -> str:
        """Each member once at most, and the first few once at least. `other` may come any time."""
        marked, others = members[:MOST_BITS], [*filter(None, [other]), *members[MOST_BITS:]]
        if not (marked or others):
            return '""'
        comma = comma and self.add(comma)
        end = f'"" %if is_ones([0:{min(num_required, MOST_BITS)}])' if num_required else '""'

        def rest(name: str) -> str:
            once = (
                f"{comma} {own} {name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, own in enumerate(marked)
            )
            return " | ".join([end, *once, *(f"{comma} {own} {name}::_" for own in others)])

        if len(marked) == 1 and not others:
            return f"{marked[0]}{'' if num_required else '?'}"
        name = self.recursive((*members, num_required, other, comma), rest, "::_")
        firsts = [f"{own} {name}::{1 << bit:#x}" for bit, own in enumerate(marked)]
        firsts += [f"{own} {name}::0x0" for own in others]
        return self.add(" | ".join(firsts)) + "?" * (not num_required)


class Values:
    """Of one schema. They are JSON, or also Python's if `is_loose`, or Gemma's with a `quote`."""

    def __init__(
        self,
        rules: Rules,
        schema: Schema,
        is_loose: bool = False,
        quote: tuple[str, str] | None = None,
    ) -> None:
        """`quote` is the Lark of that mark, and of any text up to it."""
        self._rules, self._schema, self._is_loose, self._quote = rules, schema, is_loose, quote

    def of(self, part: object, only: frozenset[str] = ANY_KIND) -> str:
        """Its values of these types."""

        def body(_: str = "") -> str:
            each = (own for o in self._schema.options(part) for own in self._of_option(o, only))
            return " | ".join(dict.fromkeys(each)) or self._any()

        if not (own := enforced(part)).keys() & LINKS:
            return self._rules.add(body())
        key = str(own["$ref"]) if [*own] == ["$ref"] else id(part)
        return self._rules.recursive((self, key, only), body)

    def _of_option(self, option: Option, only: frozenset[str]) -> list[str]:
        values, kinds = listed(option), kinds_of_option(option) & only
        if values and not any(isinstance(value, list | dict) for value in values):
            return [*map(self.constant, values)]
        if kinds == ANY_KIND:
            return [self._any()]
        return [self._of_kind(kind, option) for kind in sorted(kinds)]

    def members(self, schema: Mapping[str, Any], member: Member, comma: str) -> str:
        """An object's, in any order."""
        named, required = schema.get("properties", {}), schema.get("required", [])
        keys = [*dict.fromkeys([*required, *(k for k in named if named[k] is not False)])]
        own = [self._rules.add(member(key, named.get(key, True))) for key in keys]
        others = schema.get("additionalProperties", True)
        other = "" if others is False else self._rules.add(member([*keys, *named], others))
        return self._rules.any_order(own, len(set(required)), other, comma)

    def constant(self, value: object) -> str:
        if isinstance(value, str) and self._quote:
            return f"{self._quote[0]} {literal(value)} {self._quote[0]}"
        spellings = [json.dumps(value, ensure_ascii=False), repr(value)]
        spellings = spellings if self._is_loose or self._quote else spellings[:1]
        spellings += [f"{value:.0f}"] if isinstance(value, float) and value.is_integer() else []
        return f"({' | '.join(map(literal, dict.fromkeys(spellings)))})"

    def _of_kind(self, kind: str, schema: Mapping[str, Any]) -> str:
        if kind == "object":
            return self._rules.add(f'"{{" GAP? {self.members(schema, self._pair, COMMA)} GAP? "}}"')
        if kind == "array":
            item, least, most = self.of(schema.get("items")), schema.get("minItems", 0), ""
            if "maxItems" in schema:
                most = str(int(schema["maxItems"]) - 1)
            more = f"({COMMA} {item}){{{max(0, int(least) - 1)},{most}}}" * (most != "0")
            items = f"({item} {more} GAP?){'?' * (not least)}" * (most != "-1")
            return self._rules.add(f'"[" GAP? {items} "]"')
        limits = {key: schema[key] for key in _LIMITS.get(kind, ()) if key in schema}
        is_json = kind in NUMBERS or not (self._is_loose or self._quote)
        if limits and is_json and self._rules.has_limits:
            return self._rules.add(f"%json {json.dumps({'type': kind} | limits)}")
        if kind == "string":
            return f"({' '.join(self._quote)})" if self._quote else self._string
        constants: list[object] = [None] if kind == "null" else [True, False]
        return NUMBERS.get(kind) or self._rules.add(" | ".join(map(self.constant, constants)))

    @property
    def _string(self) -> str:
        return PYTHON_STRING if self._is_loose else STRING

    def _pair(self, key: str | Sequence[str], schema: object) -> str:
        spell = (lambda own: f"({literal(own)})") if self._quote else self.constant
        if isinstance(key, str):
            own = spell(key)
        else:
            but = f" & ~({' | '.join(map(spell, key))})" if key else ""
            own = self._rules.add((BARE_KEY if self._quote else self._string) + but, stem="K")
        return f'{own} GAP? ":" GAP? {self.of(schema)}'

    def _any(self) -> str:
        kinds, style = sorted(ANY_KIND - {"integer"}), (self._is_loose, self._quote)
        return self._rules.recursive(
            style, lambda _: " | ".join(self._of_kind(k, {}) for k in kinds)
        )


def by_llguidance(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS}, separators=(',', ':'))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
