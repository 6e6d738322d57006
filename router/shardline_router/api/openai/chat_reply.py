"""Answer a chat request."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web
from msgspec import Struct

from shardline_router.api.bodies import generating
from shardline_router.api.http import PIPELINE
from shardline_router.api.openai.chat_body import ChatBody
from shardline_router.api.openai.reply import check_size, finish_reason, new_envelope, send_reply
from shardline_router.generation import Candidate, Finish, Token
from shardline_router.pacing import PACE
from shardline_router.prompt.formats import Layout
from shardline_router.prompt.reader import CallPart, ReplyReader

Json = dict[str, Any]


class Delta(Struct, omit_defaults=True, gc=False):
    role: str | None = None
    content: str | None = None
    # Clients are divided over its name.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None


class StreamedChoice(Struct, gc=False):
    index: int
    delta: Delta
    logprobs: Json | None
    finish_reason: str | None


async def answer_chat(request: web.Request, body: ChatBody) -> web.StreamResponse:
    pipeline, prompt = request.app[PIPELINE], await PACE.get().run(body.prompt)
    model = pipeline.model()
    parameters = body.translate(model)
    check_size(pipeline, 1, parameters.num_choices)
    # TGI's clients expect the role in every chunk, but OpenAI's libraries would join them all.
    repeats_role = "OpenAI/" not in request.headers.get("User-Agent", "")

    async with generating(request, [prompt], parameters) as generation:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        name = body.model if body.model and body.model != "tgi" else model.id
        writers = [
            ChatWriter(index, body, job.request.layout, repeats_role)
            for index, job in enumerate(generation.jobs)
        ]
        envelope = new_envelope(kind, "chatcmpl", name)
        num_characters = sum(len(message["content"]) for message in prompt.messages)
        return await send_reply(request, body, generation, envelope, writers, num_characters)


class ChatWriter:
    def __init__(self, index: int, body: ChatBody, layout: Layout, repeats_role: bool) -> None:
        self._index = index
        self._is_streamed, self.has_logprobs = bool(body.stream), bool(body.logprobs)
        self._role: str | None = "assistant"
        self._later_role = self._role if repeats_role else None
        self._reader = ReplyReader(layout)
        self._is_plain = False  # most tokens of most replies skip the reader

    def write(
        self, scored: Sequence[Candidate], tokens: Sequence[Token], finish: Finish | None
    ) -> object:
        logprobs = {"content": [*map(_logprob, tokens)]} if self.has_logprobs else None
        reason = finish_reason(finish) if finish else None
        if self._is_plain:
            delta = Delta(self._later_role, tokens[0].text)
            return StreamedChoice(self._index, delta, logprobs, reason)

        parts = self._reader.read(tokens, is_last=finish is not None)
        self._is_plain = self._reader.is_plain
        if reason == "stop" and self._reader.has_whole_calls:
            reason = "tool_calls"
        reasoning, calls = parts.reasoning or None, [*map(self._call, parts.calls)] or None
        content = parts.content or (None if calls else "")
        if not self._is_streamed:
            optional = {"reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": calls}
            message = {"role": self._role, "content": content}
            return {
                "index": self._index,
                "message": message | {key: value for key, value in optional.items() if value},
                "logprobs": logprobs,
                "finish_reason": reason,
            }
        if not (content or reasoning or calls or logprobs or reason or self._is_plain):
            return None
        delta = Delta(self._role, content, reasoning, reasoning, calls)
        self._role = self._later_role
        return StreamedChoice(self._index, delta, logprobs, reason)

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._is_streamed else {}
        if part.id is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": part.id, "type": "function", "function": function}


def _logprob(token: Token) -> Json:
    return _scored(token) | {"top_logprobs": [*map(_scored, token.top)]}


def _scored(token: Token | Candidate) -> Json:
    is_whole = "\N{REPLACEMENT CHARACTER}" not in token.piece
    spelled = list(token.piece.encode()) if is_whole else None
    return {"token": token.piece, "logprob": token.logprob, "bytes": spelled}
