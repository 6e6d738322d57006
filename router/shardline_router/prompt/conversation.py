"""Write a conversation and its tools as the model knows them, and foresee its reply's layout."""

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from shardline_router.errors import Invalid
from shardline_router.generation import ChatPrompt, Message, Tool, Tools
from shardline_router.model import ServedModel
from shardline_router.prompt.arguments import Schema
from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.formats import PLAIN, CallFormat, Frame, Kinds, Layout, Thinking
from shardline_router.prompt.habits import Habits, described, habits_of
from shardline_router.prompt.history import respelled
from shardline_router.prompt.literals import as_json
from shardline_router.prompt.patterns import joined, written
from shardline_router.prompt.template import ChatTemplate

HOW_TO_CALL = "To call a tool, reply with only {}, one line for each call."
MAY_CALL = "If you need no tool, or already have its result, answer in ordinary words."
MUST_CALL = "You must call one now."


def write_chat(model: ServedModel, prompt: ChatPrompt) -> tuple[str, Layout]:
    tools, messages = prompt.tools, prompt.messages
    habits = habits_of(model.template, tools is not None)
    if tools and (
        note := tools.instruction if habits.shows_tools else _listed(tools, habits.calls)
    ):
        messages = _with_note(messages, note)
    messages = respelled(messages, habits)
    offered = [described(tool) for tool in tools.offered] if tools and habits.shows_tools else None
    text = model.template.render(messages, offered, prompt.variables, opens_turn=prompt.opens_turn)

    layout = _usual_layout(habits, model.encoder)
    if own := layout.thinking:
        is_continued = prompt.opens_turn is None and messages[-1]["role"] == "assistant"
        begun = messages[-1]["content"].strip() if is_continued else ""
        thinking = _left_open(own, text.rstrip(), begun)
        if thinking and not (prompt.may_think or begun):
            if own.frame.glue or not thinking.opener:
                text += "".join(map(written, (thinking.opener, own.closer, own.frame.glue)))
                thinking = None
            else:  # a model that never thinks keeps the prompt that it knows
                opening = (i for m, i in layout.marker_ids.items() if own.opener.startswith(m))
                layout = replace(layout, banned_ids=tuple(opening))
        is_inside = is_continued and not thinking
        frame = replace(own.frame, opens="") if is_inside else own.frame
        layout = replace(layout, thinking=thinking, frame=frame)
    if tools:
        layout = replace(layout, tools={t.name: _kinds_by_key(t, layout) for t in tools.callable})
    return text, layout


def describe(template: ChatTemplate, encoder: Encoder) -> list[dict[str, str]]:
    """Decisions like a shard's, for the log, /info and `shardline check`."""
    if not habits_of(template, False).prints("user"):
        return []
    layout = _usual_layout(habits_of(template, True), encoder)
    assert layout.calls
    notes = [("tool calls", f"in the {layout.calls.name} format")]
    if layout.calls is PLAIN:
        told = "tools are explained in the prompt, in words that the model was not trained on"
        notes.append(("warning", f"the template writes no calls that are known, so {told}"))
    if own := layout.thinking:
        notes.append(("reasoning", f"between {own.opener.strip()} and {own.closer}"))
    for end in *map(encoder.spelling, layout.end_ids), *layout.end_texts:
        notes.append(("repair", f"{end} ends a chat's reply, though it is no end token"))
    return [{"topic": t, "value": value, "source": "the chat template"} for t, value in notes]


@lru_cache(maxsize=8)
def _usual_layout(habits: Habits, encoder: Encoder) -> Layout:
    known, thinking = encoder.marker_ids, habits.thinking(encoder.marker_ids.__contains__)
    form = habits.calls if habits.tools else None
    patterns = "\0".join(
        [*(form.patterns if form else ()), *(thinking.patterns if thinking else ())]
    )
    ids = {marker: known[marker] for marker in known if marker.strip() and marker in patterns}
    end_ids, end_texts = [], []
    for ending in habits.endings:
        found = sorted((ending.find(m), -len(m), m) for m in known if m in ending and m not in ids)
        if found:
            end_ids.append(known[found[0][2]])
        elif (tag := re.match(r"\s*(<[^<>\s]+>)", ending)) and tag[1] not in patterns:
            end_texts.append(tag[1])
    ends = tuple(sorted({*end_ids} - {*encoder.eos_ids}))
    words = tuple(sorted(encoder.word_ids - {*ids.values(), *ends, *encoder.eos_ids}))
    frame = thinking.frame if thinking else Frame()
    marks = (thinking.opener, thinking.closer) if thinking and not frame.closes else ()
    quotable = tuple(ids[mark] for mark in marks if ids.get(mark) in encoder.word_ids)
    texts = tuple(dict.fromkeys(end_texts))
    return Layout(thinking, form, ids, frame, None, words, ends, texts, quotable)


def _left_open(own: Thinking, text: str, begun: str) -> Thinking | None:
    """What remains of a thought after the prompt. `begun` is the message that is continued."""
    opener, inside = own.opener.strip(), replace(own, opener="")
    if begun:
        return inside if begun.startswith(opener) and own.closer not in begun else None
    if text.endswith(opener):
        return inside
    is_closed = text.endswith(written(own.frame.opens).strip() or own.closer)
    return None if is_closed or (text.endswith(own.closer) and not own.frame.glue) else own


def _kinds_by_key(tool: Tool, layout: Layout) -> dict[str, Kinds]:
    if not (layout.calls and layout.calls.value_end):
        return {}
    try:
        own = Schema(tool.parameters)
        return {key: own.kinds(part) for key, part in own.arguments().get("properties", {}).items()}
    except (ValueError, TypeError, RecursionError) as error:
        raise Invalid(f"the schema of {tool.name!r} cannot be used: {error}") from None


def _listed(tools: Tools, form: CallFormat) -> str:
    listed = "\n".join(as_json(described(tool)["function"]) for tool in tools.offered)
    arguments = "<its arguments>" if form.parameter else "<a JSON object>"
    call = written(joined(form.opener, form.head, arguments, form.tail, form.closer), "<its name>")
    call = call.replace('"<its name>"', "<its name>")
    own = f"{HOW_TO_CALL.format(call)} {MUST_CALL if tools.is_required else MAY_CALL}"
    return f"You have these tools:\n{listed}\n{tools.instruction or own}"


def _with_note(messages: Sequence[Message], note: str) -> list[Message]:
    """After the user's last words, where even a small model heeds it."""
    at = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    noted = {**messages[at], "content": f"{messages[at]['content']}\n\n{note}"}
    return [*messages[:at], noted, *messages[at + 1 :]]
