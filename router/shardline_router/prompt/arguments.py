"""Read a tool's schema as plain options, with only what is enforced. The model is shown the rest.

Where a schema is unusual this allows more, since a mask that is too strict changes a value unseen.
"""

import json
import re
from typing import Any
from urllib.parse import unquote

from shardline_router.prompt.formats import Kinds
from shardline_router.prompt.schemas import closed

Option = dict[str, Any]  # a schema with no `$ref`, `allOf`, `anyOf` or `oneOf` at its top

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
ANY_KIND = frozenset([*_KINDS.values(), "object", "null"])
BOUNDS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf".split()
LINKS = ("$ref", "allOf", "anyOf", "oneOf")
_ENFORCED: dict[str, Any] = {
    **dict.fromkeys(("type", "const", "items", "additionalProperties", "$ref"), object),
    **dict.fromkeys(("enum", "required", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), int),
    **dict.fromkeys(BOUNDS, int | float),
    "properties": dict,
    "pattern": str,
}
# Look-around, word boundaries and back-references, which no finite automaton follows.
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")


class Schema:
    """Its methods raise ValueError."""

    def __init__(self, root: object) -> None:
        self.root = own = closed(root)
        if own.get("properties") == {} and not own.get("required"):
            own.setdefault("additionalProperties", False)
        self._steps_left = 1024 + len(json.dumps(own))  # so that work grows only with its size

    def options(self, part: object) -> list[Option]:
        """A value must fit one of these."""
        done, waiting = [], [(Option(), [part])]
        while waiting:
            own, rest = waiting.pop()
            self._spend(1 + len(rest))
            if not rest:
                done.append(own)
                continue
            new = enforced(rest[0])
            rest = [*rest[1:], *new.pop("allOf", ())]
            rest += [self._target(new.pop("$ref"))] if "$ref" in new else []
            unions = [new.pop(key) for key in ("anyOf", "oneOf") if key in new]
            own, members = self._merged(own, new), unions[0] if unions else ()
            self._spend(len(members) * len(rest))
            waiting += [(own, [*rest, each]) for each in reversed(members)] or [(own, rest)]
        return done

    def kinds(self, part: object) -> Kinds:
        return Kinds().union(*map(kinds_of_option, self.options(part)))

    def choices(self, part: object) -> list[Any]:
        """All its values, or none if it does not list them."""
        each = [[None] if o.get("type") == ["null"] else listed(o) for o in self.options(part)]
        return [value for own in each for value in own] if all(each) else []

    def arguments(self) -> Option:
        """One object that allows whatever any of its options does."""
        first, *others = options = self.options(self.root)
        if not others:
            return first
        properties: Option = {}
        for option in options:
            self._spend(len(option.get("properties", ())) + len(option.get("required", ())))
            for key, part in option.get("properties", {}).items():
                properties.setdefault(key, {"anyOf": []})["anyOf"].append(part)
        required = {*first.get("required", ())}.intersection(
            *(o.get("required", ()) for o in others)
        )
        is_open = any(own.get("additionalProperties") is not False for own in options)
        return {
            "properties": properties,
            "required": sorted(required),
            "additionalProperties": is_open,
        }

    def _merged(self, own: Option, new: Option) -> Option:
        both = new | own
        for key in own.keys() & new.keys() & {"properties", "required"}:
            self._spend(len(own[key]) + len(new[key]))
            both[key] = new[key] + own[key] if key == "required" else new[key] | own[key]
        return both

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("its `$ref`s and unions go in a circle, or combine in too many ways.")

    def _target(self, reference: object) -> object:
        (first, *steps), part = str(reference).split("/"), self.root
        try:
            for step in (unquote(each).replace("~1", "/").replace("~0", "~") for each in steps):
                part = part[int(step) if isinstance(part, list) else step]
        except (LookupError, TypeError):
            first = ""
        if first != "#":
            raise ValueError(f"`$ref` {str(reference)[:100]!r} points to no part of it")
        return part


def enforced(part: object) -> Option:
    """Its `type`, if it has one, is a list."""
    if not isinstance(part, dict):
        return {}
    own = {k: part[k] for k in part if k in _ENFORCED and isinstance(part[k], _ENFORCED[k])}
    stated = own.pop("type", [])
    kinds = {*map(str, stated if isinstance(stated, list) else [stated])}
    if kinds and kinds <= ANY_KIND:
        own["type"] = sorted(kinds | {"null"} if part.get("nullable") is True else kinds)
    unenforced = {
        "pattern": _IRREGULAR.search(own.get("pattern", "")),
        "items": "prefixItems" in part,
        "additionalProperties": "patternProperties" in part,
        **{
            key: isinstance(own[key], bool) or abs(own[key]) > 2**53 for key in BOUNDS if key in own
        },
    }
    own = {key: value for key, value in own.items() if not unenforced.get(key)}
    return enforced(own["allOf"][0]) if [*own] == ["allOf"] and len(own["allOf"]) == 1 else own


def listed(option: Option) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def kinds_of_option(option: Option) -> Kinds:
    if values := listed(option):
        return Kinds().union(*map(kinds_of_value, values))
    implied = ["object"] if "properties" in option else ["array"] if "items" in option else None
    return Kinds(option.get("type") or implied or ANY_KIND)


def kinds_of_value(value: object) -> Kinds:
    kind = "null" if value is None else _KINDS.get(type(value), "object")
    return Kinds([kind, "number"] if kind == "integer" else [kind])
