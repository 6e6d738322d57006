"""Answer a request of Anthropic's Messages API."""

import secrets
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from shardline_router.api.anthropic.body import MessagesBody
from shardline_router.api.anthropic_errors import error_body
from shardline_router.api.blocks import Block, write_blocks
from shardline_router.api.events import Send, stream_events
from shardline_router.api.http import compute_headers, json_reply
from shardline_router.api.openai.chat_reply import chatting, model_name
from shardline_router.following import Generation
from shardline_router.generation import Finish, FinishReason
from shardline_router.pacing import PACE

Json = dict[str, Any]

DELTAS = {  # the type of each kind of block's, and its field
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
REASONS = {
    FinishReason.LENGTH: "max_tokens",
    FinishReason.EOS_TOKEN: "end_turn",
    FinishReason.STOP_SEQUENCE: "stop_sequence",
}


async def answer_messages(request: web.Request, body: MessagesBody) -> web.StreamResponse:
    async with chatting(request, await PACE.get().run(body.as_chat)) as (generation, characters):
        writer = _Writer(body, model_name(request, body), generation)
        headers = compute_headers(request, characters)
        if body.stream:
            return await stream_events(request, headers, writer.run, error_body, is_named=True)
        await writer.run(lambda event: None)
        return json_reply(writer.message, headers=headers)


class _Writer:
    def __init__(self, body: MessagesBody, model: str, generation: Generation) -> None:
        self._generation, self._stops = generation, body.stop_sequences or body.stop or ()
        self._hides_thought = bool(body.thinking and body.thinking.display == "omitted")
        self._send: Send = lambda event: None
        self.message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(len(generation.jobs[0].request.prompt_ids)),
        }

    async def run(self, send: Send) -> None:
        self._send = send
        send({"type": "message_start", "message": self.message})
        finish, [reader] = await write_blocks(self._generation, self), self._generation.readers
        reason, stop = REASONS[finish.reason], finish.stop_text
        if stop and stop not in self._stops:  # the end of the template's turn
            reason, stop = "end_turn", None
        if reason == "end_turn" and reader and reader.has_whole_calls:
            reason = "tool_use"
        delta = {"stop_reason": reason, "stop_sequence": stop}
        usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.generated_tokens)
        self.message |= delta | {"usage": usage}
        send({"type": "message_delta", "delta": delta, "usage": usage})
        send({"type": "message_stop"})

    def open(self, block: Block) -> None:
        own = _content(block, "")
        self._send({"type": "content_block_start", "index": block.index, "content_block": own})

    def add(self, block: Block, text: str) -> None:
        if not (block.kind == "reasoning" and self._hides_thought):
            kind, field = DELTAS[block.kind]
            delta = {"type": kind, field: text}
            self._send({"type": "content_block_delta", "index": block.index, "delta": delta})

    def close(self, block: Block, finish: Finish | None) -> None:
        is_hidden = block.kind == "reasoning" and self._hides_thought
        self.message["content"].append(_content(block, "" if is_hidden else block.text))
        self._send({"type": "content_block_stop", "index": block.index})


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    call: Json = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    with suppress(ValueError, RecursionError):  # if it was cut short
        call["input"] = msgspec.json.decode(text, type=msgspec.Raw)
    return call


def _usage(prompt: int, cached: int = 0, generated: int = 0) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }
