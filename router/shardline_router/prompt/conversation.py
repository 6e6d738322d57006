"""Write a conversation and its tools as the model knows them, and foresee its reply's layout."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from shardline_router.errors import TemplateFailed
from shardline_router.generation import ChatPrompt, Message, Tool, Tools
from shardline_router.model import ServedModel
from shardline_router.prompt.formats import (
    OWN_FORMATS,
    PLAIN,
    THINKING,
    CallFormat,
    Layout,
    Thinking,
)
from shardline_router.prompt.template import ChatTemplate, is_continued

HOW_TO_CALL = (
    'To call a tool, reply with only {"name": <its name>, "arguments": <a JSON object>}, '
    "one line for each call."
)
MAY_CALL = "If you need no tool, or already have its result, answer in ordinary words."
MUST_CALL = "You must call one now."


def write_chat(model: ServedModel, prompt: ChatPrompt) -> tuple[str, Layout]:
    template, tools, messages = model.template, prompt.tools, prompt.messages
    if not template.mentions("developer"):  # OpenAI's newer name
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    form = _call_format(template, with_tools=tools is not None)
    if tools and (note := _plain_note(tools) if form is PLAIN else tools.instruction):
        messages = _with_note(messages, note)
    messages = _as_prose(messages) if form is PLAIN else _in_format(messages, form)
    offered = [_described(tool) for tool in tools.offered] if tools and form is not PLAIN else None
    text = template.render(messages, offered, prompt.variables)

    begun = messages[-1]["content"] if is_continued(messages) else ""
    thinking = _thinking(model, text, begun)
    markers = [*form.markers.values()] if tools else []
    markers += [thinking.opener, thinking.closer] if thinking else []
    known = model.encoder.marker_ids
    ids = {marker: known[marker] for marker in markers if marker in known}
    return text, Layout(thinking, form if tools else None, ids)


@lru_cache(maxsize=4)
def _call_format(template: ChatTemplate, with_tools: bool) -> CallFormat:
    """Have the template write a call. A fine-tune's name and family say nothing of its format."""
    argument = {"type": "string", "description": "Any."}
    schema = {"type": "object", "properties": {"key": argument}, "required": ["key"]}
    tools = [_described(Tool("probe", "PURPOSE", schema))] if with_tools else None
    function = {"name": "probe", "arguments": {"key": "value"}}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    messages: list[Message] = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "OUTCOME", "name": "probe", "tool_call_id": call["id"]},
    ]
    try:
        text = template.render(messages, tools)
    except TemplateFailed:
        return PLAIN
    if "OUTCOME" not in text or (with_tools and "PURPOSE" not in text):
        return PLAIN
    return next((form for form in OWN_FORMATS if re.search(form.sign, text)), PLAIN)


def _described(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _plain_note(tools: Tools) -> str:
    listed = "\n".join(_json(_described(tool)["function"]) for tool in tools.offered)
    own = f"{HOW_TO_CALL} {MUST_CALL if tools.is_required else MAY_CALL}"
    return f"You have these tools:\n{listed}\n{tools.instruction or own}"


def _with_note(messages: Sequence[Message], note: str) -> list[Message]:
    """After the user's last words, where even a small model heeds it."""
    at = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    noted = {**messages[at], "content": f"{messages[at]['content']}\n\n{note}"}
    return [*messages[:at], noted, *messages[at + 1 :]]


def _in_format(messages: Sequence[Message], form: CallFormat) -> list[Message]:
    written = []
    for message in _one_call_a_turn(messages) if form.has_one_call_a_turn else messages:
        own = dict(message)
        if "tool_calls" in own:
            own["tool_calls"] = [{**c, "id": form.written_id(c["id"])} for c in own["tool_calls"]]
        if own["role"] == "tool":
            own["tool_call_id"] = form.written_id(own.get("tool_call_id", ""))
        written.append(own)
    return [*written]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Parallel calls become a turn each, followed by its result."""
    unanswered: dict[object, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from unanswered.values()
            unanswered = {}
        elif turn := unanswered.pop(message.get("tool_call_id"), None):
            yield turn
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        for index, call in enumerate(calls):
            content = "" if unanswered else message["content"]
            key = index if call["id"] in unanswered else call["id"]  # some clients repeat ids
            unanswered[key] = {**message, "content": content, "tool_calls": [call]}
    yield from unanswered.values()


def _as_prose(messages: Sequence[Message]) -> list[Message]:
    """For a template that knows nothing of tools, and may insist that two roles take turns."""
    turns: list[list[Message]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            named = " ".join(message[key] for key in ("name", "tool_call_id") if key in message)
            message = {"role": "user", "content": f"Result of {named}: {message['content']}"}
        elif calls := message.get("tool_calls"):
            lines = [message["content"], *(_json(call["function"]) for call in calls)]
            message = {"role": message["role"], "content": "\n".join(filter(None, lines))}
        if follows_result and message["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = is_result
    return [{**turn[-1], "content": "\n".join(m["content"] for m in turn)} for turn in turns]


def _thinking(model: ServedModel, text: str, begun: str) -> Thinking | None:
    """`begun` is the message that the reply continues."""
    for marks in THINKING:
        is_mentioned = any(map(model.template.mentions, (marks.opener, marks.closer)))
        if is_mentioned or marks.closer in model.encoder.marker_ids:
            inside = Thinking("", marks.closer)
            if begun.strip():
                is_open = begun.lstrip().startswith(marks.opener) and marks.closer not in begun
                return inside if is_open else None
            if text.rstrip().endswith(marks.opener):
                return inside
            return None if text.rstrip().endswith(marks.closer) else marks
    return None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
