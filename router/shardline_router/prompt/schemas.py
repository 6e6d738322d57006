"""Keep a model to the properties that a schema lists.

JSON Schema allows others unless it says not, few schemas trouble to, and a model then invents them
until its tokens run out. What a closed schema allows, the original allows too.
"""

import json
from collections.abc import Iterator
from typing import Any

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
