"""Divide a chat reply into reasoning, content and tool calls, as its tokens arrive.

The result does not depend on how tokens divide the text. Calls are written under the grammar of
lark.py, so their form needs no check here.
"""

import json
import typing
from collections.abc import Callable, Iterable

import regex

from shardline_proto.stops import StopMatcher
from shardline_router.generation import CallPart, Parts, Token
from shardline_router.prompt.arguments import ANY_KIND, kinds_of_value
from shardline_router.prompt.formats import Kinds, Layout
from shardline_router.prompt.literals import Literal, as_json
from shardline_router.prompt.patterns import BLANKS, Pattern, compiled, joined, sign_of

State = Callable[[], object]


class ReplyReader:
    """Each state takes what it can from `_text`, and returns the next state, or None to wait."""

    def __init__(
        self, layout: Layout, stops: StopMatcher | None = None, unstopped: int = 0
    ) -> None:
        """`stops` apply to the content, after so many tokens."""
        self.num_calls = self.num_thought_tokens = 0
        self.stops, self._unstopped = stops, unstopped
        self._layout, self._thinking, self._form = layout, layout.thinking, layout.calls
        self._markers = tuple(layout.marker_ids)
        self._restore: dict[int, str] = {}  # what each sign is, where it turns out to be text
        self._text = ""
        self._parts = Parts()
        self._is_last = self._is_inside = False  # the second once a text has had its first letter
        self._literal = Literal()
        self._name = ""
        self._num_arguments = 0
        self._kinds: Kinds = ANY_KIND
        self._bare: list[str] = []
        self._state: State = self._answer
        if self._thinking:
            self._state = self._opening if self._thinking.opener else self._reasoning

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._state in (self._next_head, self._content)

    @property
    def rest(self) -> str:
        """What follows the last whole call."""
        return self._text

    def read(self, tokens: Iterable[Token], is_last: bool) -> Parts:
        self._parts, self._is_last = Parts(), False
        for token in tokens:
            self._text += self._signed(token) if token.piece in self._markers else token.text
            was_thinking = self._state == self._reasoning
            self._advance()
            self.num_thought_tokens += was_thinking or self._state == self._reasoning
            self._unstopped -= 1
        if is_last:
            self._is_last = True
            self._advance()
        parts = self._parts
        if self.stops and self._unstopped < 0:
            is_over = is_last or self.num_calls > 0
            parts.content, is_stopped = self.stops.push(parts.content, is_last=is_over)
            parts.calls = [] if is_stopped else parts.calls
        return parts

    def _signed(self, token: Token) -> str:
        """A special token has no text."""
        sign = sign_of(token.piece, self._markers)
        self._restore[ord(sign)] = token.piece * token.text.endswith(token.piece)
        return token.text.removesuffix(token.piece) + sign

    def _advance(self) -> None:
        while callable(following := self._state()):
            self._state = following

    def _opening(self) -> object:
        assert self._thinking
        own, glue = self._thinking, self._layout.frame.glue
        if not (found := self._begins(glue=glue, opener=own.opener, closer=own.closer)):
            return None if found is None else self._answer
        return self._reasoning if found["opener"] else self._opening if found["glue"] else self._gap

    def _reasoning(self) -> object:
        """Some models begin a call without closing their thought."""
        closer = self._thinking.closer if self._thinking else self._layout.frame.closes
        if not self._is_inside:
            self._text = self._text.lstrip(BLANKS)
        opener = self._layout.opener_in_thought
        text, found = self._take_until(closer=closer, opener=opener)
        self._parts.reasoning += text
        self._is_inside |= bool(text)
        return found and (self._head if found["opener"] else self._gap)

    def _gap(self) -> object:
        self._text = self._text.lstrip("\n")
        return self._answer if self._text else None

    def _answer(self) -> object:
        form, frame, before = self._form, self._layout.frame, self._text
        head = form.head if form and not form.opener else ""
        if not (head or frame.closes):
            return self._content
        found = self._begins(glue=frame.glue, opens=frame.opens, thought=frame.thought, head=head)
        if found is None or (found and found["thought"]):
            return found and self._reasoning
        if found and found["head"]:
            if self._layout.tools is None or found["name"] in self._layout.tools:
                return self._call(found["name"])
            self._text = before
        return self._answer if found and found["glue"] else self._content

    def _content(self) -> object:
        opener, closes = self._form.opener if self._form else "", self._layout.frame.closes
        if not (opener or closes):
            self._parts.content += self._text.translate(self._restore)
            self._text = ""
            return None
        text, found = self._take_until(opener=opener, closes=closes)
        self._parts.content += text
        return found and (self._head if found["opener"] else self._answer)

    def _head(self) -> object:
        assert self._form
        return (found := self._take(head=self._form.head)) and self._call(found["name"])

    def _next_head(self) -> object:
        form = self._form
        assert form
        head = compiled(self._markers, head=joined(form.tail, form.separator, form.head))
        if found := head.match(self._text, partial=True):
            self._text = self._text if found.partial else self._text[found.end() :]
            return not found.partial and self._call(found["name"])
        if not form.opener or self._layout.frame.closes or self._layout.tools is None:
            return None
        end = compiled(self._markers, end=joined(form.tail, form.closer)).match(self._text)
        if end and (rest := self._text[end.end() :].lstrip(BLANKS)):
            self._text = rest
            return self._content
        return None

    def _call(self, name: str) -> State:
        form = self._form
        assert form
        self._parts.calls.append(CallPart(self.num_calls, form.new_id(), name))
        self.num_calls, self._name, self._num_arguments = self.num_calls + 1, name, 0
        self._literal = Literal(restore=self._restore)
        self._write("{" * bool(form.parameter))
        return self._parameter if form.parameter else self._value

    def _parameter(self) -> object:
        form = self._form
        assert form
        comma = "~," * bool(self._num_arguments and not form.value_end)
        if compiled(self._markers, tail=form.tail).match(self._text):
            self._write("}")
            return self._next_head
        if not (found := self._take(parameter=joined(comma, form.parameter))):
            return None
        self._write(f"{', ' * bool(self._num_arguments)}{as_json(found['key'])}: ")
        self._num_arguments += 1
        self._kinds = (self._layout.tools or {}).get(self._name, {}).get(found["key"], ANY_KIND)
        if found.groupdict().get("type") in ("true", "string") and "string" in self._kinds:
            self._kinds = Kinds(["string"])
        quote = sign_of(form.quote, self._markers) if form.quote in self._markers else form.quote
        self._literal = Literal(quote, self._restore)
        return self._padding if form.value_end else self._value

    def _value(self) -> object:
        assert self._form
        text, self._text = self._literal.take(self._text)
        self._write(text)
        if self._literal.is_done:
            return self._parameter if self._form.parameter else self._next_head
        return None

    def _padding(self) -> object:
        assert self._form
        if not self._text:
            return None
        self._text, self._bare = self._text.removeprefix(self._form.padding), []
        self._write('"' * (self._kinds == {"string"}))
        return self._bare_value

    def _bare_value(self) -> object:
        """A string is sent as it comes. Any other value must be whole before its type is known."""
        form = self._form
        assert form
        text, found = self._take_until(form.padding, end=form.value_end)
        if self._kinds == {"string"}:
            self._write(as_json(text)[1:-1] + '"' * bool(found))
        else:
            self._bare.append(text)
            self._write(_typed("".join(self._bare), self._kinds) if found else "")
        return found and self._parameter

    def _write(self, arguments: str) -> None:
        if arguments:
            self._parts.calls = self._parts.calls or [CallPart(self.num_calls - 1)]
            self._parts.calls[-1].arguments += arguments

    def _take(self, **patterns: Pattern) -> "regex.Match[str] | None":
        if found := compiled(self._markers, **patterns).match(self._text):
            self._text = self._text[found.end() :]
        return found

    def _begins(self, **patterns: Pattern) -> "regex.Match[str] | typing.Literal[False] | None":
        """Take whichever of these comes first, after any blanks. None if it is too soon to tell."""
        text = self._text.lstrip(BLANKS)
        found = compiled(self._markers, **patterns).match(text, partial=not self._is_last)
        if not found or found.partial:
            return None if found else False
        self._text = text[found.end() :]
        return found

    def _take_until(
        self, padding: str | None = None, /, **patterns: Pattern
    ) -> "tuple[str, regex.Match[str] | None]":
        """Text that is sure to precede one of these, and its match if it has come.

        The blanks before it are left out: all of them, or just one `padding`.
        """
        found = compiled(self._markers, **patterns).search(self._text, partial=not self._is_last)
        text = self._text[: found.start()] if found else self._text
        if found or not self._is_last:
            text = text.rstrip(BLANKS) if padding is None else text.removesuffix(padding)
        found = None if found and found.partial else found
        self._text = self._text[found.end() if found else len(text) :]
        return text.translate(self._restore), found


def _typed(text: str, kinds: Kinds) -> str:
    """Only the tool's schema tells the number 1 from the string."""
    literal = Literal()
    own, rest = literal.take(f"{text} ")
    try:
        fits = (kinds_of_value(json.loads(own)) & kinds) - {"string"} or "string" not in kinds
    except (ValueError, RecursionError):
        fits = False
    return own if fits and literal.is_done and not rest.strip() else as_json(text)
