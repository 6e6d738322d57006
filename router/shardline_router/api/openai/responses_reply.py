"""Answer a request of OpenAI's Responses API. A whole reply is its stream's last event."""

import itertools
import secrets
import time
from functools import partial
from typing import Any

from aiohttp import web

from shardline_router.api.blocks import Block, write_blocks
from shardline_router.api.events import Send, stream_events
from shardline_router.api.http import compute_headers, json_reply
from shardline_router.api.openai.chat_reply import chatting, model_name
from shardline_router.api.openai.responses_body import ResponsesBody
from shardline_router.api.openai_errors import error_body
from shardline_router.errors import RouterError
from shardline_router.following import Generation
from shardline_router.generation import Finish, FinishReason
from shardline_router.pacing import PACE

Json = dict[str, Any]

# For each kind of block: its item's type, the start of that item's id, and its text's events.
KINDS = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "text": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}


async def answer_response(request: web.Request, body: ResponsesBody) -> web.StreamResponse:
    async with chatting(request, await PACE.get().run(body.as_chat)) as (generation, characters):
        writer = _Writer(body, model_name(request, body), generation)
        headers = compute_headers(request, characters)
        if body.stream:
            return await stream_events(request, headers, writer.run, writer.failure, is_named=True)
        await writer.run(lambda event: None)
        return json_reply(writer.response, headers=headers)


class _Writer:
    def __init__(self, body: ResponsesBody, model: str, generation: Generation) -> None:
        self._generation, self._numbers = generation, itertools.count()
        self._send: Send = lambda event: None
        self._key = secrets.token_hex(12)
        sampling = generation.jobs[0].request.parameters.sampling
        self.response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": model,
            "output": [],
            "usage": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "metadata": body.metadata or {},
        }
        for name in ("instructions", "max_output_tokens", "reasoning", "text"):
            self.response[name] = getattr(body, name)

    async def run(self, send: Send) -> None:
        self._send = send
        for kind in ("created", "in_progress"):
            send(self._event(kind, response=self.response))
        finish = await write_blocks(self._generation, self)
        self.response["status"] = status = _status(finish)
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response["usage"] = {
            "input_tokens": finish.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": finish.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": finish.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._generation.num_thought_tokens},
            "total_tokens": finish.prompt_tokens + finish.generated_tokens,
        }
        send(self._event(status, response=self.response))

    def failure(self, error: RouterError) -> Json:
        own = {"code": "server_error", "message": error_body(error)["error"]["message"]}
        return self._event("failed", response=self.response | {"status": "failed", "error": own})

    def open(self, block: Block) -> None:
        item = self._item(block, "in_progress")
        self._send(self._event("output_item.added", output_index=block.index, item=item))
        if block.kind != "call":
            self._about(block, "content_part.added", part=_part(block))

    def add(self, block: Block, text: str) -> None:
        self._about(block, f"{KINDS[block.kind][2]}.delta", delta=text)

    def close(self, block: Block, finish: Finish | None) -> None:
        done = partial(self._about, block, f"{KINDS[block.kind][2]}.done")
        item = self._item(block, _status(finish))
        if block.kind == "call":
            done(name=block.name, arguments=block.text)
        else:
            done(text=block.text)
            item["content"] = [_part(block)]
            self._about(block, "content_part.done", part=item["content"][0])
        self.response["output"].append(item)
        self._send(self._event("output_item.done", output_index=block.index, item=item))

    def _id(self, block: Block) -> str:
        return f"{KINDS[block.kind][1]}_{self._key}{block.index:02x}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"type": KINDS[block.kind][0], "id": self._id(block), "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        own: Json = {"role": "assistant"} if block.kind == "text" else {"summary": []}
        return item | own | {"content": []}

    def _about(self, block: Block, kind: str, **fields: object) -> None:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        self._send(self._event(kind, item_id=self._id(block), output_index=block.index, **fields))

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _status(finish: Finish | None) -> str:
    return "incomplete" if finish and finish.reason is FinishReason.LENGTH else "completed"


def _part(block: Block) -> Json:
    part: Json = {"type": KINDS[block.kind][2], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
