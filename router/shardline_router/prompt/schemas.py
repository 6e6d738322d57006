"""Keep a model to the properties that a schema lists.

JSON Schema allows others unless it says not, few schemas trouble to, and a model then invents them
until its tokens run out. What a closed schema allows, the original allows too.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from shardline_proto.grammars import MAX_GRAMMAR_BYTES
from shardline_router.errors import Invalid
from shardline_router.generation import Grammar

_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_COMBINE = {"$ref", "allOf", "anyOf", "oneOf"}
_ADMIT_OTHERS = {"additionalProperties", "patternProperties", "minProperties"}
# llguidance would pass over these.
_UNENFORCED = (
    "uniqueItems contains not if propertyNames dependencies dependentRequired dependentSchemas "
    "unevaluatedItems unevaluatedProperties $dynamicRef"
).split()
_ENFORCED = (
    "type enum const $ref allOf anyOf oneOf properties required additionalProperties "
    "patternProperties minProperties maxProperties items prefixItems minItems maxItems pattern "
    "format minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
).split()
# Look-around, word boundaries and back-references, which no finite automaton follows.
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")
_KINDS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ANY_KIND = frozenset([*_KINDS.values(), "null"])
MAX_LINKS = 16  # of `$ref`s and unions, that are followed to find a value's types


def closed_grammar(grammar: Grammar) -> Grammar:
    """One that cannot be read is left for llguidance to explain."""
    if grammar.kind != "json_schema" or len(grammar.text) > MAX_GRAMMAR_BYTES:
        return grammar
    try:
        schema = closed(json.loads(grammar.text))
        for part in _subschemas(schema):
            _require_enforceable(part)
        return Grammar("json_schema", json.dumps(schema, separators=(",", ":")))
    except (ValueError, RecursionError):
        return grammar


def closed(schema: object) -> Any:
    copy = json.loads(json.dumps(schema))
    parts = list(_subschemas(copy))
    # Where an object's properties come from several parts, closing one would shut out the rest.
    if not any(map(_is_combined, parts)):
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            if not (listed and isinstance(listed, dict) and isinstance(required, list)):
                continue
            if not part.keys() & _ADMIT_OTHERS and all(str(name) in listed for name in required):
                part["additionalProperties"] = False
    return copy


def for_arguments(schema: object) -> Any:
    """A tool's schema, closed, with only what is enforced. The model is still shown the rest."""
    copy = closed(schema)
    for part in _subschemas(copy):
        for key in part.keys() - {*_ENFORCED, *_HOLD_NAMED}:
            del part[key]
        if _IRREGULAR.search(str(part.get("pattern", ""))):
            del part["pattern"]
    takes_none = copy.get("properties") == {} and not copy.get("required")
    return {"additionalProperties": False} | copy if takes_none else copy


def target_of(reference: object, root: Any) -> Any:
    """Raises ValueError if it points nowhere in the schema."""
    first, *steps = str(reference).split("/")
    try:
        for step in (unquote(each).replace("~1", "/").replace("~0", "~") for each in steps):
            root = root[int(step) if isinstance(root, list) else step]
    except (LookupError, TypeError):
        first = ""
    if first != "#":
        raise ValueError(f"`$ref` {str(reference)[:100]!r} points to no part of it")
    return root


def kinds_of_value(value: object) -> frozenset[str]:
    kind = _KINDS.get(type(value), "null")
    return frozenset([kind, "number"] if kind == "integer" else [kind])


def kinds_of(schema: object, root: object) -> frozenset[str]:
    """The types that its values may have, or more."""
    kinds, waiting = set[str](), [schema]
    for _ in range(MAX_LINKS):
        if not isinstance(part := waiting.pop(), dict):
            return ANY_KIND
        if "const" in part or isinstance(part.get("enum"), list):
            kinds = kinds.union(*map(kinds_of_value, part.get("enum") or [part.get("const")]))
        elif stated := part.get("type"):
            kinds.update(map(str, stated if isinstance(stated, list) else [stated]))
        elif "$ref" in part:
            waiting.append(target_of(part["$ref"], root))
        else:
            members = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
            waiting += members if isinstance(members, list) else [True]
        if not waiting:
            return frozenset(kinds)
    return ANY_KIND


def members_of(root: Any) -> tuple[dict[str, Any], Any]:
    """The properties of a tool's arguments, and the part of its schema that lists them."""
    own = target_of(root["$ref"], root) if "$ref" in root else root
    listed = own.get("properties") if isinstance(own, dict) else None
    return (listed, own) if isinstance(listed, dict) else ({}, {})


def _require_enforceable(part: dict[str, Any]) -> None:
    for keyword in _UNENFORCED:
        if keyword in part and (keyword, part[keyword]) != ("uniqueItems", False):
            raise Invalid(f"the schema's `{keyword}` cannot be enforced. Leave it out.")


def _is_combined(part: dict[str, Any]) -> bool:
    members = part.get("allOf")
    sources = len(part.keys() & _COMBINE) + bool(part.keys() & {"properties", "required"})
    return sources > 1 or (isinstance(members, list) and len(members) > 1)


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            waiting += [part[key] for key in _HOLD_SCHEMAS if key in part]
            waiting += [[*part[k].values()] for k in _HOLD_NAMED if isinstance(part.get(k), dict)]
