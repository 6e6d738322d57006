"""Write the grammar of a whole chat reply: reasoning, and then content or tool calls."""

import json
from collections.abc import Iterator, Mapping
from string import Template
from typing import Any

from llguidance import regex_to_lark

from shardline_proto.grammars import JSON_OPTIONS
from shardline_router.errors import Invalid, ToolError
from shardline_router.generation import Grammar, Tool, Tools
from shardline_router.prompt.formats import CallFormat, Layout, Thinking
from shardline_router.prompt.schemas import closed

TERMINALS = (
    r"GAP: /[ \t\r\n]{1,4}/",
    r"TEXT: /(?s:.+)/",
    # Nor a code fence, or a model would put its call inside one.
    r"PROSE: /[ \t\r\n]*[^ \t\r\n{`](?s:.*)/",
)


def reply_grammar(layout: Layout, tools: Tools | None, content: Grammar | None) -> Grammar | None:
    """`content` is what the request asks of the reply's content, if anything."""
    if not tools and not (content and layout.thinking):
        return content
    try:
        return Grammar("lark", "\n".join([*_rules(layout, tools, content), *TERMINALS]))
    except (ValueError, RecursionError) as error:
        raise Invalid(f"the schema cannot be read as a JSON object: {error}") from None


def _rules(layout: Layout, tools: Tools | None, content: Grammar | None) -> Iterator[str]:
    if thinking := layout.thinking:
        yield rf"start: (thought /\n{{1,2}}/?){'?' if thinking.opener else ''} answer"
        yield _thought(layout, thinking)
    else:
        yield "start: answer"
    if content and content.kind == "regex":
        yield f"content: /{regex_to_lark(content.text, '')}/"
    elif content:
        yield f"content: {_json(json.loads(content.text))}"
    if tools and layout.calls:
        yield from _answer(layout, layout.calls, tools, is_shaped=content is not None)
        yield from _calls(layout, layout.calls, tools)
    else:
        yield "answer: content"


def _thought(layout: Layout, thinking: Thinking) -> str:
    opener, closer = thinking.opener, thinking.closer
    if closer in layout.marker_ids:
        start = f"GAP? {_marker(layout, opener)}" if opener else ""
        return f"thought: {start} TEXT? {_marker(layout, closer)}"
    start = f"GAP? {json.dumps(opener)}" if opener else ""
    return f"thought[lazy]: {start} TEXT? {json.dumps(closer)}"


def _answer(layout: Layout, form: CallFormat, tools: Tools, is_shaped: bool) -> Iterator[str]:
    calls = f"GAP? {_marker(layout, form.opener) if form.opener else ''} calls"
    if tools.is_required:
        yield f"answer: {calls}"
    elif is_shaped and not form.opener:
        raise ToolError(
            "this model's calls are plain JSON, so they cannot be told from `response_format`'s. "
            "Leave out one of the two."
        )
    elif is_shaped:
        yield f"answer: content | {calls}"
    elif not form.opener:
        yield f"answer: PROSE? | {calls}"
    elif form.opener in layout.marker_ids:
        yield f"answer: TEXT? ({_marker(layout, form.opener)} calls)?"
    else:
        yield "answer: TEXT? | lead calls"
        yield f"lead[lazy]: TEXT? {json.dumps(form.opener)}"


def _calls(layout: Layout, form: CallFormat, tools: Tools) -> Iterator[str]:
    parts = {name: _marker(layout, marker) for name, marker in form.markers.items()}
    separator = Template(form.separator).substitute(parts)
    more = f"({separator} call)*" if tools.is_parallel else ""
    yield f"calls: {Template(form.calls).substitute(parts, MORE=more)}"
    chosen = [tool for tool in tools.offered if tools.named in (None, tool.name)]
    yield f"call: {' | '.join(f'call_{index}' for index in range(len(chosen)))}"
    for index, tool in enumerate(chosen):
        name = json.dumps(tool.name, ensure_ascii=False)[1:-1]
        call = Template(form.call).substitute(parts, NAME=name, ARGUMENTS=f"arguments_{index}")
        yield f"call_{index}: {call}"
        yield f"arguments_{index}: {_json(_arguments_schema(tool))}"


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema: dict[str, Any] = closed(tool.parameters) | {"type": "object"}
    takes_none = schema.get("properties") == {} and not schema.get("required")
    return {"additionalProperties": False} | schema if takes_none else schema


def _json(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError("it is some other value.")
    text = json.dumps({**schema, "x-guidance": JSON_OPTIONS}, separators=(",", ":"))
    return f"%json {text}"


def _marker(layout: Layout, marker: str) -> str:
    token_id = layout.marker_ids.get(marker)
    return json.dumps(marker) if token_id is None else f"<[{token_id}]>"
