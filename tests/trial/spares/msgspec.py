"""What the loader and the engine ask of msgspec, for a trial where it is not installed.

It reads only files that the trial has written, so it checks types and no bounds.
"""

import dataclasses
import json as _json
from contextlib import suppress
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints


class DecodeError(ValueError):
    pass


class ValidationError(DecodeError):
    pass


class Meta:
    def __init__(self, **bounds):
        pass


class Struct:
    def __init_subclass__(
        cls, frozen=False, kw_only=False, tag=None, forbid_unknown_fields=False, gc=True
    ):
        cls._is_closed = forbid_unknown_fields
        for name, default in [*vars(cls).items()]:
            if name in cls.__annotations__ and isinstance(default, list | dict):
                setattr(cls, name, dataclasses.field(default_factory=default.copy))
        dataclasses.dataclass(cls, unsafe_hash=frozen, kw_only=kw_only)
        cls.__struct_fields__ = tuple(field.name for field in dataclasses.fields(cls))


def convert(value, kind, strict=True):
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if outer is Annotated:
        return convert(value, inner[0])
    if outer in (Union, UnionType):
        for each in inner:
            with suppress(ValidationError):
                return convert(value, each)
    elif outer in (Any, object) or (outer is Literal and value in inner):
        return value
    elif outer in (list, tuple) and isinstance(value, list | tuple):
        kinds = inner if outer is tuple and ... not in inner else inner[:1] * len(value)
        return outer(convert(*pair) for pair in zip(value, kinds, strict=True))
    elif outer is dict and isinstance(value, dict):
        return {inner[0](key): convert(each, inner[1]) for key, each in value.items()}
    elif dataclasses.is_dataclass(outer) and isinstance(value, dict):
        fields = get_type_hints(outer)
        if getattr(outer, "_is_closed", False) and (unknown := value.keys() - fields):
            raise ValidationError(f"Unknown fields {unknown}")
        return outer(**{key: convert(value[key], fields[key]) for key in fields.keys() & value})
    elif type(value) is outer:
        return value
    elif (type(value), outer) == (int, float):
        return float(value)
    elif (type(value), outer) == (str, bytes):
        return bytes.fromhex(value)
    raise ValidationError(f"Expected {kind}, got {value!r}")


def _plain(value):
    return value.hex() if isinstance(value, bytes) else vars(value)


def _decode(data, type=Any):
    return convert(_json.loads(data), type)


structs = dataclasses  # asdict and replace
json = msgpack = SimpleNamespace(
    encode=lambda value: _json.dumps(value, default=_plain).encode(),
    decode=_decode,
    Decoder=lambda kind: SimpleNamespace(decode=partial(_decode, type=kind)),
)
