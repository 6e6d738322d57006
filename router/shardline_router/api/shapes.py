"""Tell which dialect's body has come, on a route that takes several."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec import Raw, Struct

from shardline_router.api.json_text import decode
from shardline_router.errors import Invalid

T = TypeVar("T")

NULL = Raw(b"null")


class _Keys(Struct):
    inputs: Raw = NULL
    messages: Raw = NULL
    prompt: Raw = NULL


def first_shape(data: bytes | Raw, shapes: Mapping[str, type[T]]) -> T:
    """The first that fits, of those whose key is there. If none does, the first one's fault."""
    keys, faults = decode(data, _Keys), []
    for key, kind in shapes.items():
        if getattr(keys, key) != NULL:
            try:
                return decode(data, kind)
            except Invalid as fault:
                faults.append(fault)
    raise faults[0] if faults else Invalid(f"give one of `{'`, `'.join(shapes)}`.")
