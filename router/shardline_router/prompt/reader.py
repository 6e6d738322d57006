"""Divide a chat reply into reasoning, content and tool calls, as its tokens arrive.

The result does not depend on how tokens divide the text. Calls are written under the grammar of
lark.py, so their form needs no check here.
"""

import re
from collections.abc import Callable, Iterable

from msgspec import Struct

from shardline_router.generation import Token
from shardline_router.prompt.formats import BLANKS, Layout


class CallPart(Struct):
    index: int
    id: str | None = None  # a call's first part has its id and its name
    name: str | None = None
    arguments: str = ""


class Parts(Struct):
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = []  # at most one part of each call


class ReplyReader:
    """Each state takes what it can from `_text`, and returns the next state, or None to wait."""

    def __init__(self, layout: Layout) -> None:
        self.num_calls = 0
        self._thinking, self._form = layout.thinking, layout.calls
        self._unseen = set(layout.marker_ids)  # until its token comes, a marker is only text
        self._text = ""
        self._parts = Parts()
        self._is_last = self._has_reasoned = False
        self._depth, self._in_string, self._is_escaped = 0, False, False
        self._state: Callable[[], object] = self._answer
        if self._thinking:
            self._state = self._opening if self._thinking.opener else self._reasoning

    @property
    def is_plain(self) -> bool:
        """Whether all that follows is content, and so need not be shown to the reader."""
        return self._form is None and self._state == self._content

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._state == self._head

    def read(self, tokens: Iterable[Token], is_last: bool) -> Parts:
        self._parts, self._is_last = Parts(), False
        for token in tokens:
            self._unseen.discard(token.piece)
            self._text += token.text
            if token.special and token.piece in self._awaited():
                self._text += token.piece
            self._advance()
        if is_last:
            self._is_last = True
            self._advance()
        return self._parts

    def _advance(self) -> None:
        while callable(following := self._state()):
            self._state = following

    def _awaited(self) -> Iterable[str]:
        """Special tokens have no text, and get it back only where it has a meaning."""
        if self._thinking and self._state == self._reasoning:
            return [self._thinking.closer]
        if self._state == self._arguments:  # a stop string can delay their end past a marker
            return []
        markers = list(self._form.markers.values()) if self._form else []
        if self._thinking and self._state == self._opening:
            markers.append(self._thinking.opener)
        return markers

    def _opening(self) -> object:
        assert self._thinking
        opener, text = self._thinking.opener, self._text.lstrip(BLANKS)
        is_live = opener not in self._unseen
        if is_live and text.startswith(opener):
            self._text = text.removeprefix(opener)
            return self._reasoning
        may_follow = opener.startswith(text) if is_live else not text
        return None if may_follow and not self._is_last else self._answer

    def _reasoning(self) -> object:
        assert self._thinking
        if not self._has_reasoned:
            self._text = self._text.lstrip(BLANKS)
        text, is_closed = self._take_until(self._thinking.closer)
        self._parts.reasoning += text
        self._has_reasoned |= bool(text)
        if not is_closed:
            return None
        self._text = self._text.removeprefix(self._thinking.closer)
        return self._gap

    def _gap(self) -> object:
        self._text = self._text.lstrip("\n")
        return self._answer if self._text else None

    def _answer(self) -> object:
        if self._form is None or self._form.opener:
            return self._content
        text = self._text.lstrip(BLANKS)
        starts = ("{", *(set(self._form.markers.values()) - self._unseen))
        if text.startswith(starts):
            return self._head
        may_follow = any(start.startswith(text) for start in starts)
        return None if may_follow and not self._is_last else self._content

    def _content(self) -> object:
        if self._form and self._form.opener:
            text, has_call = self._take_until(self._form.opener)
        else:
            text, has_call, self._text = self._text, False, ""
        self._parts.content += text
        return self._head if has_call else None

    def _head(self) -> object:
        assert self._form
        if not (head := re.search(self._form.head, self._text)):
            return None
        self._text = self._text[head.end() :]
        self._parts.calls.append(CallPart(self.num_calls, self._form.new_id(), head[1]))
        self.num_calls += 1
        return self._arguments

    def _arguments(self) -> object:
        if self._depth == 0:
            self._text = "".join(self._text.partition("{")[1:])
        if not self._text:
            return None
        end = self._end_of_object()
        if not self._parts.calls:
            self._parts.calls.append(CallPart(self.num_calls - 1))
        self._parts.calls[-1].arguments += self._text[:end]
        self._text = self._text[end:] if end else ""
        return self._head if end else None

    def _end_of_object(self) -> int | None:
        for at, character in enumerate(self._text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """Text that is sure to precede the marker and the blanks before it; and if it has come."""
        text, end = self._text, len(self._text)
        is_live = marker not in self._unseen
        if is_live and (found := text.find(marker)) >= 0:
            self._text = text[found:]
            return text[:found].rstrip(BLANKS), True
        if not self._is_last:
            if is_live:
                starts = range(max(0, end - len(marker)), end)
                end = next((at for at in starts if marker.startswith(text[at:])), end)
            end = len(text[:end].rstrip(BLANKS))
        self._text = text[end:]
        return text[:end], False
