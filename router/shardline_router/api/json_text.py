"""Turn JSON as people save and send it into a request type, or say why it cannot be."""

import json
import re
from array import array
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import TypeVar

import msgspec

from shardline_router.api.undeclared import Accounted
from shardline_router.errors import BadBody, Invalid

T = TypeVar("T")

MAX_DEPTH = 128  # TGI's parser has the same limit
MAX_OBJECTS = 100_000
BYTES_PER_OBJECT = 20  # where --payload-limit is raised, that limit follows it
PIECE_BYTES = 2**15  # that take about a millisecond, at worst
# What Java's and PowerShell's HTTP clients have long sent by default, and say so.
OLD_CHARSET = re.compile(r'charset="?(iso-8859-1|windows-1252)\b', re.IGNORECASE)

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def to_utf8(data: bytearray, content_type: str) -> bytes:
    """The same JSON in UTF-8 with no BOM."""
    encoding: str = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Only now is the label believed, since clients also put it on bodies that are UTF-8.
        if not (label := OLD_CHARSET.search(content_type)):
            raise BadBody(f"The body is not UTF-8, at byte {error.start}. Send it so.") from None
        text = data.decode(encoding := label[1], "replace")
    if not text or text.isspace():
        raise BadBody("The body is empty. Send a JSON object.")
    return bytes(data) if encoding == "utf-8" else text.encode()


class Census:
    """Counts the parts of JSON, a piece at a time, and refuses too many before any is made.

    Decoding cannot be paused, and takes time for each part. No step here is a loop in Python.
    """

    def __init__(self, payload_limit: int = 0, num_token_ids: int = 0) -> None:
        self.depth = 0  # the greatest so far
        self._max_objects = max(MAX_OBJECTS, payload_limit // BYTES_PER_OBJECT)
        self._max_entries = self._max_objects + num_token_ids
        self._level = self._num_quotes = self._num_openers = self._num_commas = 0
        self._escape = b""  # a backslash that ended the last piece

    @classmethod
    def of(cls, data: bytes) -> "Census":
        """For JSON that came inside a string, where the body's own census did not look."""
        census = cls()
        for at in range(0, len(data), PIECE_BYTES):
            census.add(data[at : at + PIECE_BYTES])
        return census

    @property
    def num_objects(self) -> int:
        """Strings, keys included, and arrays and objects."""
        return self._num_quotes // 2 + self._num_openers

    @property
    def decoded_bytes(self) -> int:
        """Roughly what Python takes for the parts and a chat's copies of them, less their text."""
        return 200 * self.num_objects + 32 * self._num_commas

    def add(self, piece: bytes) -> None:
        piece = (self._escape + piece).replace(b"\\\\", b"")
        self._escape = b"\\" * piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(parts[self._num_quotes % 2 :: 2])  # those outside strings
        steps = marks.replace(b",", b"")
        self._num_quotes += len(parts) - 1
        self._num_commas += len(marks) - len(steps)
        self._num_openers += (num_openers := steps.count(1))
        self.depth = max(self.depth, *accumulate(array("b", steps), initial=self._level))
        self._level += 2 * num_openers - len(steps)

        if self.depth > MAX_DEPTH:
            raise BadBody(
                f"The body is nested {self.depth} levels deep, and the limit is {MAX_DEPTH}."
            )
        if self.num_objects > self._max_objects:
            raise Invalid(
                f"the body has over {self._max_objects} strings, arrays and objects. Send fewer "
                "prompts, messages or tools."
            )
        if self._num_commas >= self._max_entries:
            raise Invalid(f"the body has over {self._max_entries} values. Send fewer.")


def find_long_list(data: bytes, limits: Mapping[str, int]) -> str | None:
    """The key of a list with more than its limit of entries, unless those are numbers."""
    with suppress(ValueError, RecursionError):
        found = msgspec.json.decode(data, type=_beginnings(*limits.items()))
        for key in limits:
            if (last := getattr(found, key).last) and memoryview(last)[0] in b'"[{':
                return key
    return None


@cache
def _beginnings(*limits: tuple[str, int]) -> type[msgspec.Struct]:
    """A struct that is read from an array passes over what it has no field for, and makes none."""
    fields = []
    for key, most in limits:
        names = [*(f"entry_{index}" for index in range(most)), "last"]
        entries = [(name, msgspec.Raw, msgspec.Raw()) for name in names]
        kind = msgspec.defstruct(key, entries, array_like=True, frozen=True)
        fields.append((key, kind, kind()))
    return msgspec.defstruct("Beginnings", fields)


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        body = msgspec.json.decode(data, type=kind)
        if isinstance(body, Accounted):
            body.account_for(data)
        return body
    except msgspec.ValidationError as error:
        raise Invalid(str(error)) from None
    except ValueError as error:
        raise BadBody(f"The body cannot be read as JSON: {error}") from None
