"""Learn what a template knows by having it write samples. A model's name says nothing of that."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from shardline_router.errors import TemplateFailed
from shardline_router.generation import Message, Token, Tool
from shardline_router.prompt.formats import (
    GRANITE,
    HERMES,
    OWN_FORMATS,
    PLAIN,
    PYTHON,
    THINKING,
    CallFormat,
    Layout,
    Thinking,
)
from shardline_router.prompt.patterns import alternatives, compiled, joined, written
from shardline_router.prompt.reader import ReplyReader
from shardline_router.prompt.template import ChatTemplate

ASK: Message = {"role": "user", "content": "QUESTION"}
ANSWER: Message = {"role": "assistant", "content": "WORDS"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_KEY = {"key": {"type": "string", "description": "Any."}}
PROBE = Tool("probe", "PURPOSE", {"type": "object", "properties": _KEY, "required": ["key"]})


def described(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


@lru_cache(maxsize=8)
def habits_of(template: ChatTemplate, with_tools: bool) -> "Habits":
    """A checkpoint may have a second template for requests with tools."""
    return Habits(template, [described(PROBE)] if with_tools else None)


@dataclass(frozen=True, eq=False)
class Habits:
    template: ChatTemplate
    tools: Sequence[Mapping[str, Any]] | None

    def sample(self, *messages: Message, **variables: object) -> str:
        """Empty if the template refuses them."""
        filled = [{**self.filling, **m} if m["role"] == "assistant" else m for m in messages]
        return self._written(*filled, **variables)

    def prints(self, *roles: str) -> bool:
        """Whether a conversation of these roles keeps every message."""
        text = self.sample(*({"role": r, "content": f"SAID{i}"} for i, r in enumerate(roles)))
        return all(f"SAID{i}" in text for i in range(len(roles)))

    @cached_property
    def filling(self) -> dict[str, str]:
        """What an assistant's message must have."""
        is_refused = not self._written(ASK, ANSWER)
        return {REASONING_KEYS[0]: ""} if is_refused else {}

    @cached_property
    def instructing_role(self) -> str:
        """`developer`, if the template knows that role wherever it may stand."""
        shapes = ("developer user", "system developer user", "user assistant developer user")
        is_known = self.template.mentions("developer")
        return (
            "developer" if is_known and all(self.prints(*s.split()) for s in shapes) else "system"
        )

    @cached_property
    def most_leading_instructions(self) -> int | None:
        """None for any number."""
        if not self.prints("system", "user"):
            return 0 if self.prints("user") else None  # a broken one is left to say so
        return None if self.prints("system", "system", "user") else 1

    @cached_property
    def takes_later_instructions(self) -> bool:
        shapes = ("system user assistant system user", "user assistant user system")
        return all(self.prints(*shape.split()) for shape in shapes)

    @cached_property
    def reasoning_key(self) -> str:
        def is_printed(key: str) -> bool:
            turns = ANSWER, self.calling(PLAIN, 1)
            return any("THOUGHT" in self.sample(ASK, {**turn, key: "THOUGHT"}) for turn in turns)

        return next(filter(is_printed, REASONING_KEYS), REASONING_KEYS[0])

    @cached_property
    def takes_thought_beside_content(self) -> bool:
        """In a message with calls."""
        turn = {**self.calling(self.calls, 1), **ANSWER}
        return bool(self.sample(ASK, turn | {self.reasoning_key: "THOUGHT"}))

    @cached_property
    def calls(self) -> CallFormat:
        return self._own_calls[0] if self._own_calls else self._taught_calls or PLAIN

    @cached_property
    def shows_tools(self) -> bool:
        """Otherwise the prompt must list them."""
        return self.calls is not PLAIN and "PURPOSE" in self.sample(ASK)

    @property
    def writes_calls(self) -> bool:
        """Otherwise those of earlier turns must be written for it."""
        return bool(self._own_calls)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        text = self.sample(ASK, self.calling(self.calls, 2))
        return "value0" in text and "value1" in text

    @cached_property
    def takes_broken_arguments(self) -> bool:
        turn = self.calling(self.calls, 1)
        turn["tool_calls"][0]["function"]["arguments"] = '{"CUT'
        return "CUT" in self.sample(ASK, turn)

    @cached_property
    def endings(self) -> list[str]:
        """What follows the last words of a turn, and the last call."""
        alone, followed = (
            self.sample(ASK, ANSWER, *more).rpartition("WORDS") for more in ([], [ASK])
        )
        words = alone[2].strip() or followed[2].partition("QUESTION")[0]
        return [words] * bool(alone[1]) + [*self._own_calls[1:]] * bool(self._own_calls)

    def thinking(self, has_token: Callable[[str], bool]) -> Thinking | None:
        plain = (own for own in THINKING if not own.frame.closes and has_token(own.closer))
        return self._own_thinking or next(plain, None)

    @staticmethod
    def calling(form: CallFormat, count: int) -> dict[str, Any]:
        calls = [
            {
                "id": form.written_id(f"a1b2c3d4{number}", PROBE.name, number),
                "type": "function",
                "function": {"name": PROBE.name, "arguments": {"key": f"value{number}"}},
            }
            for number in range(count)
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    @cached_property
    def _own_thinking(self) -> Thinking | None:
        """One that the template writes around a thought, or else one that it only names."""
        thought = {**ANSWER, self.reasoning_key: "THOUGHT"}
        texts = [self.sample(ASK, thought, enable_thinking=True, thinking=True)]
        texts += [self.sample(ASK, {**thought, **self.calling(PLAIN, 1)}), self.sample(ASK)]

        def surrounds(own: Thinking) -> bool:
            whole = compiled((), whole=f"{own.opener}~THOUGHT~{own.closer}")
            return any(
                "THOUGHT" in t and written(own.closer) in t and whole.search(t) for t in texts
            )

        def is_named(own: Thinking) -> bool:
            words = [own.opener.strip(), *[own.closer] * (not own.frame.glue)]
            return any(self.template.mentions(w) or any(w in t for t in texts) for w in words)

        return next(filter(surrounds, THINKING), None) or next(filter(is_named, THINKING), None)

    @cached_property
    def _own_calls(self) -> tuple[CallFormat, str] | tuple[()]:
        """The format whose reader gets the sample call back, and what follows that call."""
        samples: dict[str, tuple[str, str]] = {}
        for form in OWN_FORMATS:
            turn = self.calling(form, 1)
            if (call_id := turn["tool_calls"][0]["id"]) not in samples:
                result = {"role": "tool", "content": "OUTCOME", "name": "probe"}
                answered = self.sample(ASK, turn, result | {"tool_call_id": call_id})
                samples[call_id] = self.sample(ASK, turn).rpartition("QUESTION")[2], answered
            text, answered = samples[call_id]
            for rest in _after_calls(form, text) if "OUTCOME" in answered else ():
                return form, rest
        return ()

    @cached_property
    def _taught_calls(self) -> CallFormat | None:
        """Some templates show the tools, but leave it to the caller to write earlier calls."""
        shown = self.sample(ASK) if self.tools else ""
        if "PURPOSE" not in shown or "value0" in self.sample(ASK, self.calling(PLAIN, 1)):
            return None
        if "OUTCOME" not in self.sample(ASK, ANSWER, {"role": "tool", "content": "OUTCOME"}):
            return None
        signs = {"<tool_call>": HERMES, "<|tool_call|>": GRANITE, "List of tools:": PYTHON}
        return next((form for sign, form in signs.items() if sign in shown), None)

    def _written(self, *messages: Message, **variables: object) -> str:
        try:
            is_open = messages[-1]["role"] != "assistant"
            return self.template.render(messages, self.tools, variables, opens_turn=is_open)
        except TemplateFailed:
            return ""


def _after_calls(form: CallFormat, text: str) -> Iterator[str]:
    """What follows each place where the text has the sample call in this format."""
    words = re.split(r"[~\s]|\$\w+", alternatives(form.opener, form.head)[0])
    if not all(word in text for word in words):  # which spares compiling most formats
        return
    start = compiled((), start=joined(form.after, "~", form.opener, form.head))
    for found in start.finditer(text):
        reader, own = ReplyReader(Layout(calls=form)), text[found.start() + len(form.after) :]
        calls = reader.read([Token(0, 0, own, "", 0, False, ())], is_last=True).calls
        end = compiled((), end=joined(form.tail, form.closer, "~")).match(reader.rest)
        read = [(call.name, call.arguments.replace(" ", "").replace("\n", "")) for call in calls]
        if end and read == [("probe", '{"key":"value0"}')]:
            yield reader.rest[end.end() :]
