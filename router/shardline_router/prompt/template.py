"""Render a model's chat template as transformers does, in Jinja's sandbox."""

import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline_router.errors import TemplateFailed
from shardline_router.generation import Message

MAX_CHARACTERS = 2**24  # some four million tokens
MAX_RENDER_S = 5  # of the processor's time


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "raise_exception": _raise,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}


def _with_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def mentions(self, word: str) -> bool:
        return word in (self._source or "")

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        opens_turn: bool | None = None,
    ) -> str:
        """The prompt for the assistant's next message, or for the rest of a final one.

        With `opens_turn` the messages are all whole, and it says whether another begins.
        """
        given = {"documents": None, **self._special_tokens, **(variables or {}), "tools": tools}
        if opens_turn is not None or messages[-1]["role"] != "assistant":
            return self._render(given, messages, add_generation_prompt=opens_turn is not False)
        *earlier, last = messages
        # Mark where the message ends, and cut off whatever the template closes it with.
        mark = secrets.token_hex(16)
        marked = {**last, "content": f"{last['content']}{mark} "}
        text = self._render(given, messages=[*earlier, marked], add_generation_prompt=False)
        before, found, after = text.rpartition(mark)
        if not found:
            raise TemplateFailed("the template drops the final message, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()  # the template trims messages

    def _render(
        self, given: Mapping[str, Any], messages: Sequence[Message], add_generation_prompt: bool
    ) -> str:
        if self._wants_parts:
            messages = [*map(_with_parts, messages)]
        return self._run(given, messages=messages, add_generation_prompt=add_generation_prompt)

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates loop over a message's parts, and print nothing at all for a string."""

        def prints(message: Message) -> bool:
            try:
                return "WORDS" in self._run(self._special_tokens, messages=[message], tools=None)
            except TemplateFailed:
                return False

        probe = {"role": "user", "content": "WORDS"}
        return not prints(probe) and prints(_with_parts(probe))

    def _run(self, given: Mapping[str, Any], **own: object) -> str:
        parts, length, deadline = [], 0, time.thread_time() + MAX_RENDER_S
        try:
            # A caller's variable can be printed once for each message, and some templates look
            # through all the messages for each one.
            for part in self._template.generate(given, **own):
                parts.append(part)
                if (length := length + len(part)) > MAX_CHARACTERS:
                    _raise(f"the prompt has over {MAX_CHARACTERS} characters. Shorten the chat.")
                if len(parts) % 16 == 0 and time.thread_time() > deadline:
                    _raise(f"the prompt takes over {MAX_RENDER_S} s to write. Send fewer messages.")
            return "".join(parts)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailed(str(error)) from None

    @cached_property
    def _template(self) -> Template:
        """Compiled on first use, so that a broken template does not stop raw prompts."""
        if self._source is None:
            _raise("this model has no chat template. Send a prompt to /v1/completions instead.")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        # Jinja's own filter escapes HTML, which no model was trained on.
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        return environment.from_string(self._source, globals=_FUNCTIONS)
