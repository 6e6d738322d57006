"""OpenAI's routes: /v1/completions, /v1/chat/completions and /v1/models."""

import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardline_router.api.bodies import generating, read_body
from shardline_router.api.events import Send, stream_events
from shardline_router.api.fields import (
    Count,
    CountOrZero,
    Fraction,
    Penalty,
    Positive,
    Stop,
    Text,
    refuse_unsupported,
    stop_list,
    unsigned_seed,
)
from shardline_router.api.http import (
    PIPELINE,
    compute_headers,
    json_reply,
    timing_headers,
)
from shardline_router.api.status import VERSION
from shardline_router.errors import Invalid, RouterError, SuffixNotSupported, TooManyPrompts
from shardline_router.generation import (
    ChatPrompt,
    Event,
    Finish,
    FinishReason,
    Parameters,
    Sampling,
    TextPrompt,
    Token,
)
from shardline_router.pipeline import Generation

routes = web.RouteTableDef()

Json = dict[str, Any]
# Builds the fields that are particular to a route's choices, from a choice's text and tokens.
ChoiceFields = Callable[[str, Sequence[Token]], Json]


class StreamOptions(Struct):
    include_usage: bool | None = None


class CommonBody(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    typical_p: Fraction | None = None
    repetition_penalty: Positive | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: int | None = None
    stop: Stop = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    best_of: Count | None = None
    grammar: Any = None
    logit_bias: Any = None
    response_format: Any = None

    def translate(self) -> Parameters:
        refuse_unsupported(
            n=self.n not in (None, 1),
            best_of=self.best_of not in (None, 1),
            grammar=self.grammar is not None,
            logit_bias=self.logit_bias,
            response_format=self.response_format not in (None, {"type": "text"}),
        )
        if self.max_tokens and self.max_completion_tokens:
            raise Invalid("give `max_tokens` or `max_completion_tokens`, not both.")
        sampling = Sampling(
            temperature=1 if self.temperature is None else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=unsigned_seed(self.seed),
        )
        length, stop = self.max_tokens or self.max_completion_tokens, stop_list(self.stop)
        return Parameters(sampling, length, stop, ignore_eos=bool(self.ignore_eos))


class CompletionBody(CommonBody):
    prompt: Text | Annotated[list[Text], Meta(min_length=1)]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: int | bool | None = None

    def translate(self) -> Parameters:
        if self.suffix:
            raise SuffixNotSupported("`suffix` is not supported. Leave it out.")
        refuse_unsupported(
            echo=self.echo,
            logprobs=self.logprobs is not None and self.logprobs is not False,
        )
        return super().translate()


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Text
    content: str | list[Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Any = None

    def translate(self) -> Json:
        refuse_unsupported(tool_calls=self.tool_calls)
        content = self.content
        if content is None:
            raise Invalid("each message needs `content`.")
        if isinstance(content, list):
            if other := next((p for p in content if p.type != "text" or p.text is None), None):
                raise Invalid(f"a content part of type {other.type!r} has no text. Send only text.")
            content = "".join(part.text or "" for part in content)
        named = {"name": self.name, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": content} | {k: v for k, v in named.items() if v}


class ChatBody(CommonBody):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: CountOrZero | None = None
    tools: Any = None
    tool_choice: Any = None
    tool_prompt: str | None = None
    functions: Any = None
    chat_template_kwargs: Any = None

    def translate(self) -> Parameters:
        refuse_unsupported(
            tools=self.tools,
            tool_choice=self.tool_choice not in (None, "auto", "none"),
            tool_prompt=self.tool_prompt,
            functions=self.functions,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        if self.top_logprobs and not self.logprobs:
            raise Invalid("`top_logprobs` needs `logprobs` to be true.")
        return replace(
            super().translate(),
            top_n_tokens=self.top_logprobs or 0,
        )


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    name = request.app[PIPELINE].model().id
    entry = {"id": name, "object": "model", "created": 0, "owned_by": name}
    return json_reply({"object": "list", "data": [entry]})


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    return await answer_completion(request, await read_body(request, CompletionBody))


async def answer_completion(request: web.Request, body: CompletionBody) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    config = pipeline.config
    if len(texts) > (most := min(config.max_client_batch_size, config.max_concurrent_requests)):
        raise TooManyPrompts(f"`prompt` has {len(texts)} entries, but can have at most {most}.")

    def fields(text: str, tokens: Sequence[Token]) -> Json:
        return {"text": text, "logprobs": None}

    async with generating(request, [TextPrompt(t) for t in texts], body.translate()) as generation:
        envelope = _envelope("text_completion", "cmpl", pipeline.model().id)
        headers = compute_headers(request, sum(map(len, texts)))
        if body.stream:
            return await _stream(
                request, headers, generation, body, envelope, fields, usage_on_finish=True
            )
        return await _whole(generation, headers, envelope, fields)


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    return await answer_chat(request, await read_body(request, ChatBody))


async def answer_chat(request: web.Request, body: ChatBody) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    messages = [message.translate() for message in body.messages]
    # TGI's clients expect the role in every chunk, but OpenAI's libraries would join them all.
    repeats_role = "OpenAI/" not in request.headers.get("User-Agent", "")

    def fields(text: str, tokens: Sequence[Token]) -> Json:
        logprobs = {"content": [_logprob(token) for token in tokens]} if body.logprobs else None
        has_role = repeats_role or tokens[0].position == 0
        message = {"role": "assistant", "content": text} if has_role else {"content": text}
        return {"delta" if body.stream else "message": message, "logprobs": logprobs}

    async with generating(request, [ChatPrompt(messages)], body.translate()) as generation:
        name = body.model if body.model and body.model != "tgi" else pipeline.model().id
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        envelope = _envelope(kind, "chatcmpl", name)
        headers = compute_headers(request, sum(len(message["content"]) for message in messages))
        if body.stream:
            return await _stream(request, headers, generation, body, envelope, fields)
        return await _whole(generation, headers, envelope, fields)


async def _whole(
    generation: Generation, headers: dict[str, str], envelope: Json, fields: ChoiceFields
) -> web.Response:
    done = await generation.completions()
    choices = [_choice(i, fields(c.text, c.tokens), c.finish) for i, c in enumerate(done)]
    reply = envelope | {"choices": choices, "usage": _usage([c.finish for c in done])}
    return json_reply(reply, headers=headers | timing_headers(generation, done))


async def _stream(
    request: web.Request,
    headers: dict[str, str],
    generation: Generation,
    body: CommonBody,
    envelope: Json,
    fields: ChoiceFields,
    *,
    usage_on_finish: bool = False,
) -> web.StreamResponse:
    """`usage_on_finish` is TGI's form: usage with each prompt's last chunk, without being asked."""
    usage_at_end = bool(body.stream_options and body.stream_options.include_usage)
    finishes = []

    def on_event(send: Send, index: int, event: Event) -> None:
        if (token := event.token) is None:
            return
        usage = None
        if finish := event.finish:
            finishes.append(finish)
            usage = _usage([finish]) if usage_on_finish and not usage_at_end else None
        choice = _choice(index, fields(token.text, [token]), finish)
        send({**envelope, "choices": [choice], "usage": usage})

    async def produce(send: Send) -> None:
        await generation.follow(partial(on_event, send))
        if usage_at_end:
            send(envelope | {"choices": [], "usage": _usage(finishes)})

    def error_event(error: RouterError) -> Json:
        return {"error": {"message": str(error), "http_status_code": error.status}}

    return await stream_events(request, headers, produce, error_event, b"data: [DONE]\n\n")


def _envelope(kind: str, id_prefix: str, model: str) -> Json:
    return {
        "object": kind,
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": f"{VERSION}-native",
    }


def _choice(index: int, fields: Json, finish: Finish | None) -> Json:
    reason = finish and ("length" if finish.reason is FinishReason.LENGTH else "stop")
    return {"index": index, **fields, "finish_reason": reason}


def _logprob(token: Token) -> Json:
    top = [{"token": each.piece, "logprob": each.logprob} for each in token.top]
    return {"token": token.piece, "logprob": token.logprob, "top_logprobs": top}


def _usage(finishes: Sequence[Finish]) -> Json:
    prompt = sum(finish.prompt_tokens for finish in finishes)
    generated = sum(finish.generated_tokens for finish in finishes)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(f.cached_tokens for f in finishes)},
    }
