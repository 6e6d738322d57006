"""Answer a chat request."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from msgspec import Struct

from shardline_router.api.bodies import generating
from shardline_router.api.http import PIPELINE
from shardline_router.api.openai.body import SamplingBody
from shardline_router.api.openai.chat_body import ChatBody
from shardline_router.api.openai.reply import check_size, finish_reason, new_envelope, send_reply
from shardline_router.following import Generation
from shardline_router.generation import CallPart, Candidate, Finish, Parts, Token
from shardline_router.pacing import PACE
from shardline_router.prompt.reader import ReplyReader

Json = dict[str, Any]


# TGI's own client needs the role in every chunk, and other libraries would join them all.
TGIS_CLIENT = re.compile(r"python-requests/|Python/\S+ aiohttp/")


class Delta(Struct, omit_defaults=True, gc=False):
    role: str | None = None
    content: str | None = None
    # Clients are divided over its name.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None


class StreamedChoice(Struct, omit_defaults=True, gc=False):
    index: int
    delta: Delta
    logprobs: Json | None
    finish_reason: str | None
    token_ids: list[int] | None = None


@asynccontextmanager
async def chatting(request: web.Request, body: ChatBody) -> AsyncIterator[tuple[Generation, int]]:
    """For any dialect. It also gives the number of characters in the messages."""
    pipeline, pace = request.app[PIPELINE], PACE.get()
    prompt = await pace.run(body.prompt)
    parameters = await pace.run(body.translate, pipeline.choose_model(body.model, body.adapter_id))
    check_size(pipeline, 1, parameters.num_choices)
    async with generating(request, [prompt], parameters) as generation:
        yield generation, sum(len(message["content"]) for message in prompt.messages)


def model_name(request: web.Request, body: SamplingBody) -> str:
    """As it was asked for."""
    return (
        body.model if body.model and body.model != "tgi" else request.app[PIPELINE].model().names[0]
    )


async def answer_chat(request: web.Request, body: ChatBody) -> web.StreamResponse:
    agent = request.headers.get("User-Agent", "")
    repeats_role = bool(TGIS_CLIENT.match(agent)) if request.path.startswith("/v1/") else True
    async with chatting(request, body) as (generation, num_characters):
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        readers = generation.readers
        writers = [ChatWriter(index, body, readers, repeats_role) for index in range(len(readers))]
        envelope = new_envelope(kind, "chatcmpl", model_name(request, body))
        return await send_reply(request, body, generation, envelope, writers, num_characters)


class ChatWriter:
    def __init__(
        self, index: int, body: ChatBody, readers: Sequence[ReplyReader | None], repeats_role: bool
    ) -> None:
        self._index, self._body, self._readers = index, body, readers
        self.has_logprobs = bool(body.logprobs)
        self._role: str | None = "assistant"
        self._later_role = self._role if repeats_role else None

    def write(
        self,
        scored: Sequence[Candidate],
        tokens: Sequence[Token],
        finish: Finish | None,
        parts: Parts | None,
    ) -> object:
        body, logprobs, reasoning, calls = self._body, None, None, None
        if self.has_logprobs:
            logprobs = {"content": [_logprob(token, body.top_logprobs or 0) for token in tokens]}
        reason = finish_reason(finish) if finish else None
        ids = [token.id for token in tokens] if body.return_token_ids else None
        content: str | None
        if parts is None:
            content = "".join([token.text for token in tokens])
        else:
            if reason == "stop" and (own := self._readers[self._index]) and own.has_whole_calls:
                reason = "tool_calls"
            reasoning = parts.reasoning or None if body.include_reasoning is not False else None
            calls = [*map(self._call, parts.calls)] or None
            content = parts.content or (None if calls else "")
        if not body.stream:
            optional = {"reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
            message = {"role": self._role, "content": content}
            return {
                "index": self._index,
                "message": message | {key: value for key, value in optional.items() if value},
                "logprobs": logprobs,
                "finish_reason": reason,
            } | ({} if ids is None else {"token_ids": ids})
        if parts and not (content or reasoning or calls or logprobs or reason or ids):
            return None
        delta = Delta(self._role, content, reasoning, reasoning, calls)
        self._role = self._later_role
        return StreamedChoice(self._index, delta, logprobs, reason, ids)

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.id is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": part.id, "type": "function", "function": function}


def _logprob(token: Token, num_top: int) -> Json:
    return _scored(token) | {"top_logprobs": [*map(_scored, token.top[:num_top])]}


def _scored(token: Token | Candidate) -> Json:
    is_whole = "\N{REPLACEMENT CHARACTER}" not in token.piece
    spelled = list(token.piece.encode()) if is_whole else None
    return {"token": token.piece, "logprob": token.logprob, "bytes": spelled}
