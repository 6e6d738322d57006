"""Write Lark for the values that a schema allows, in the way that a format spells them.

llguidance's own `%json` takes properties only in the schema's order, so a model that wrote a later
one first would lose the others. It gets just what these rules cannot say.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardline_proto.grammars import JSON_OPTIONS
from shardline_router.prompt.schemas import ANY_KIND, target_of

Member = Callable[
    [str | Sequence[str], object], str
]  # from a key, or those it is not, and a schema

MOST_BITS = 64  # of a rule's parameter, which records the properties that have been written
STRING = r'/"(\\(["\\\/bfnrt]|u[0-9a-fA-F]{4})|[^"\\\x00-\x1F\x7F])*"/'
PYTHON_STRING = r"""/"(\\(?s:.)|[^"\\])*"|'(\\(?s:.)|[^'\\])*'/"""
NUMBERS = {
    "integer": r"/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
COMMA = 'GAP? "," GAP?'
_SPELLED = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
}


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[object, str] = {}

    def add(self, body: str, options: str = "", stem: str = "r") -> str:
        """The name of a rule with this body."""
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
        self, rules: Rules, root: Any, is_loose: bool = False, quote: tuple[str, str] | None = None
    ) -> None:
        """`quote` is the Lark of that mark, and of any text up to it."""
        self._rules, self._root, self._is_loose, self._quote = rules, root, is_loose, quote

    def of(self, schema: object) -> str:
        if not isinstance(schema, dict):
            return self._any()
        if schema is self._root:
            schema = {
                key: own for key, own in schema.items() if key not in ("$defs", "definitions")
            }
        keys, kind = schema.keys() - {"type"}, schema.get("type")
        if keys == {"$ref"}:
            target = target_of(schema["$ref"], self._root)
            return self._rules.recursive((self, id(target)), lambda _: self.of(target))
        if keys in ({"anyOf"}, {"oneOf"}) and (members := schema[keys.pop()]):
            return self._either([self.of(_typed(each, kind)) for each in members])
        if (listed := choices_of(schema)) is not None:
            return self._either([*map(self.constant, listed)])
        if isinstance(kind, list) and kind:
            return self._either([self.of(schema | {"type": each}) for each in kind])
        keys = schema.keys() - {"type"}
        kind = kind or next((name for name, own in _SPELLED.items() if keys & own), None)
        is_spelled = keys <= _SPELLED.get(kind, set()) or kind in ("null", "boolean")
        is_exact = kind in NUMBERS or not (self._is_loose or self._quote)
        if (not is_spelled and is_exact) or (kind and kind not in ANY_KIND):
            return self._by_llguidance(schema)
        return self._of_kind(kind, schema) if kind else self._any()

    def members(self, schema: Mapping[str, Any], member: Member, comma: str) -> str:
        """An object's, in any order."""
        listed, required = schema.get("properties") or {}, schema.get("required") or []
        keys = [*dict.fromkeys([*required, *(k for k in listed if listed[k] is not False)])]
        own = [self._rules.add(member(key, listed.get(key, True))) for key in keys]
        others = schema.get("additionalProperties", True)
        other = "" if others is False else self._rules.add(member([*keys, *listed], others))
        return self._rules.any_order(own, len(set(required)), other, comma)

    def constant(self, value: object) -> str:
        if isinstance(value, str) and self._quote:
            return f"{self._quote[0]} {literal(value)} {self._quote[0]}"
        spellings = [json.dumps(value, ensure_ascii=False), *[repr(value)] * self._is_loose]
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
        if kind == "string":
            return f"({' '.join(self._quote)})" if self._quote else self._string
        constants = {"null": [None], "boolean": [True, False]}.get(kind, ())
        return NUMBERS.get(kind) or self._either([*map(self.constant, constants)])

    @property
    def _string(self) -> str:
        return PYTHON_STRING if self._is_loose else STRING

    def _pair(self, key: str | Sequence[str], schema: object) -> str:
        spell = (lambda own: f"({literal(own)})") if self._quote else self.constant
        if isinstance(key, str):
            own = spell(key)
        else:
            but = f" & ~({' | '.join(map(spell, key))})" if key else ""
            own = self._rules.add((r"/[\w.$@-]+/" if self._quote else self._string) + but, stem="K")
        return f'{own} GAP? ":" GAP? {self.of(schema)}'

    def _any(self) -> str:
        kinds, style = sorted(ANY_KIND - {"integer"}), (self._is_loose, self._quote)
        return self._rules.recursive(
            style, lambda _: " | ".join(self._of_kind(k, {}) for k in kinds)
        )

    def _either(self, options: Sequence[str]) -> str:
        return options[0] if len(options) == 1 else self._rules.add(" | ".join(options))

    def _by_llguidance(self, schema: dict[str, Any]) -> str:
        if '"$ref"' in json.dumps(schema):
            schema = schema | {
                k: self._root[k] for k in ("$defs", "definitions") if k in self._root
            }
        return self._rules.add(by_llguidance(schema))


def by_llguidance(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS}, separators=(',', ':'))}"


def choices_of(schema: object) -> list[Any] | None:
    """If it lists its values, and none has parts."""
    if not isinstance(schema, dict) or not schema.keys() <= {"type", "enum", "const"}:
        return None
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    is_flat = isinstance(listed, list) and not any(isinstance(v, list | dict) for v in listed)
    return listed if is_flat and listed else None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _typed(member: object, kind: object) -> object:
    return {"type": kind} | member if kind and isinstance(member, dict) else member
