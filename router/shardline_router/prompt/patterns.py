"""The little language in which formats are written, and its meaning as a regular expression.

A pattern is text with holes. Blanks in it stand for any few blanks or none, and so does `~`, which
is written as nothing. `$name` is a tool's name, `$key` an argument's, `$type` its type, and `$id`
any short word. A tuple is alternatives, of which none may be the beginning of another.

A marker is a part of that text which has a token of its own. The same letters in other tokens are
only text, so a reader puts a sign for each marker, which no decoded text can hold.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

import regex

Pattern = str | tuple[str, ...]
Piece = tuple[Literal["text", "marker", "gap", "hole"], str]

BLANKS = " \t\r\n"
GAP = r"[ \t\r\n]{0,40}"
WORD = r"[A-Za-z0-9_-]{1,40}"
FIRST_SIGN = 0xD800  # of the surrogates
_HOLES = {
    "$name": r"(?P<name>[\w.:/-](?:[\w .:/-]{0,126}[\w.:/-])?)",
    "$key": r"(?P<key>[^\s<\")},\ud800-\udfff][^\n\ud800-\udfff]{0,127}?)",
    "$type": f"(?P<type>{WORD})",
    "$id": WORD,
}
_NAME_ENDS = r"(?= ?[^\w .:/-])"
# A bare key may hold colons. No bare value does, so the last one before a value's end is the key's.
KEY_ENDS = r"(?=[^:{}\[\],<\ud800-\udfff]*[{}\[\],<\ud800-\udfff])"


def alternatives(*patterns: Pattern) -> tuple[str, ...]:
    """Of all these patterns, less any that is empty."""
    each = (own for one in patterns for own in ((one,) if isinstance(one, str) else one))
    return tuple(filter(None, each))


def joined(*patterns: Pattern) -> tuple[str, ...]:
    """One after another."""
    out = [""]
    for pattern in patterns:
        out = [before + own for before in out for own in alternatives(pattern) or [""]]
    return tuple(out)


def written(pattern: Pattern, name: str = "") -> str:
    """Its first alternative, as a model would write it."""
    return "".join(alternatives(pattern)[:1]).replace("~", "").replace("$name", name)


def pieces(pattern: str, markers: Sequence[str]) -> Iterator[Piece]:
    longest_first = sorted(markers, key=len, reverse=True)
    parts = "|".join([*map(re.escape, longest_first), r"\$(?:name|key|type|id)", r"[~\s]+"])
    for index, part in enumerate(re.split(f"({parts})", pattern)):
        if index % 2:
            yield "marker" if part in markers else "hole" if part in _HOLES else "gap", part
        elif part:
            yield "text", part


def sign_of(marker: str, markers: Sequence[str]) -> str:
    return chr(FIRST_SIGN + markers.index(marker))


def source(pattern: Pattern, markers: Sequence[str] = ()) -> str:
    """For text that has signs in place of these markers."""

    def meaning(kind: str, text: str) -> str:
        if kind == "marker":
            return sign_of(text, markers)
        return regex.escape(text) if kind == "text" else _HOLES.get(text, GAP)

    each = (
        "".join(meaning(*piece) for piece in pieces(own, markers))
        + _NAME_ENDS * own.endswith("$name")
        + KEY_ENDS * own.endswith("$key:")
        for own in alternatives(pattern)
    )
    return f"(?:{'|'.join(each) or '(?!)'})"


@lru_cache(maxsize=512)
def compiled(markers: tuple[str, ...], **named: Pattern) -> "regex.Pattern[str]":
    """Matches any of the patterns, in a group of that name."""
    groups = (f"(?P<{name}>{source(own, markers)})" for name, own in named.items())
    return regex.compile("|".join(groups))
