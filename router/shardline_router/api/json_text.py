"""Turn JSON as people save and send it into a request type, or say why it cannot be."""

import json
from array import array
from itertools import accumulate
from typing import TypeVar

import msgspec

from shardline_router.errors import BadBody, Invalid

T = TypeVar("T")

MAX_DEPTH = 128  # TGI's parser has the same limit
# What Java's and PowerShell's HTTP clients have long sent by default, and say so.
OLD_CHARSETS = ("iso-8859-1", "windows-1252")

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def clean(data: bytes, charset: str | None) -> bytes:
    """The same JSON in UTF-8 with no BOM, nested no deeper than any later step can follow."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Only now is the label believed, since clients also put it on bodies that are UTF-8.
        if not charset or charset.lower() not in OLD_CHARSETS:
            raise BadBody(f"The body is not UTF-8, at byte {error.start}. Send it so.") from None
        text = data.decode(charset, "replace")
    if not text.strip():
        raise BadBody("The body is empty. Send a JSON object.")
    data = text.encode()
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and (found := depth(data)) > MAX_DEPTH:
        raise BadBody(f"The body is nested {found} levels deep, and the limit is {MAX_DEPTH}.")
    return data


def depth(data: bytes) -> int:
    """How deeply arrays and objects nest. No step is a loop in Python, since bodies can be long."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return max(accumulate(array("b", outside_strings)), default=0)


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise Invalid(str(error)) from None
    except ValueError as error:
        raise BadBody(f"The body cannot be read as JSON: {error}") from None
