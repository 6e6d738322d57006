"""Run a request and send its choices, streamed or whole."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import msgspec
from aiohttp import web
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from shardline_router.api.events import Send, stream_events
from shardline_router.api.http import compute_headers, for_each_token, json_reply, timing_headers
from shardline_router.api.openai.body import CommonBody
from shardline_router.api.openai_errors import error_body
from shardline_router.api.status import VERSION
from shardline_router.errors import TooManyPrompts
from shardline_router.following import Generation
from shardline_router.generation import Candidate, Event, Finish, FinishReason, Parts, Token
from shardline_router.pipeline import Pipeline
from shardline_router.scheduling.job import Job


class Envelope(Struct, gc=False):
    object: str
    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: Sequence[Any] = ()
    usage: dict[str, Any] | None = None
    # A completion has these two in its choices.
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[Any] | UnsetType = UNSET


class Writer(Protocol):
    """Writes one choice: all at once, or a token at a time."""

    has_logprobs: bool

    def write(
        self,
        scored: Sequence[Candidate],
        tokens: Sequence[Token],
        finish: Finish | None,
        parts: Parts | None,
    ) -> object:
        """`scored` is the prompt, with the first call. Returns None if there is nothing to send."""


def new_envelope(kind: str, id_prefix: str, model: str) -> Envelope:
    reply_id = f"{id_prefix}-{secrets.token_hex(12)}"
    return Envelope(kind, reply_id, int(time.time()), model, "")


def finish_reason(finish: Finish) -> str:
    return "length" if finish.reason is FinishReason.LENGTH else "stop"


def check_size(pipeline: Pipeline, num_prompts: int, num_choices: int) -> None:
    """More than the server holds at once would be told to try again, for ever."""
    config = pipeline.config
    if num_prompts > (most := min(config.max_client_batch_size, config.sure_places)):
        raise TooManyPrompts(f"`prompt` has {num_prompts} entries, but can have at most {most}.")
    if num_choices > (most := config.sure_places // num_prompts):
        raise TooManyPrompts(f"`n` is {num_choices}, but can be at most {most}.")


async def send_reply(
    request: web.Request,
    body: CommonBody,
    generation: Generation,
    envelope: Envelope,
    writers: Sequence[Writer],
    num_characters: int,
    *,
    usage_on_finish: bool = False,
) -> web.StreamResponse:
    """`usage_on_finish` is TGI's form: usage with each choice's last chunk, without being asked."""
    headers = compute_headers(request, num_characters)
    is_chat = envelope.object.startswith("chat")
    if body.stream:
        produce = partial(_stream, body, generation, envelope, writers, usage_on_finish)
        return await stream_events(request, headers, produce, error_body, b"data: [DONE]\n\n")

    done = await generation.completions()
    headers |= timing_headers(generation, done)
    _stamp(envelope, body, generation.jobs[0])
    if body.length == 0:
        done = [
            replace(each, tokens=(), finish=_without_token(each.finish), parts=None)
            for each in done
        ]
        headers["x-generated-tokens"] = "0"

    def choices() -> list[msgspec.Raw]:
        """Each is encoded by itself, since encoding cannot be paused."""
        return [
            msgspec.Raw(
                msgspec.json.encode(writer.write(d.prompt_tokens, d.tokens, d.finish, d.parts))
            )
            for writer, d in zip(writers, done, strict=True)
        ]

    is_costly = writers[0].has_logprobs or len(done) > 1 or body.prompt_logprobs is not None
    envelope.choices = await for_each_token(done, choices) if is_costly else choices()
    if body.prompt_logprobs is not None and is_chat:
        scored = done[0].prompt_tokens, body.prompt_logprobs
        envelope.prompt_logprobs = await for_each_token(done, prompt_logprobs, *scored)
    envelope.usage = _usage([each.finish for each in done], body.n or 1, generation)
    return json_reply(envelope, headers=headers)


async def _stream(
    body: CommonBody,
    generation: Generation,
    envelope: Envelope,
    writers: Sequence[Writer],
    usage_on_finish: bool,
    send: Send,
) -> None:
    usage_at_end = bool(body.stream_options and body.stream_options.include_usage)
    is_empty = body.length == 0
    is_counting = (
        usage_at_end and body.stream_options and body.stream_options.continuous_usage_stats
    )
    scored: dict[int, list[Candidate]] = {}
    finishes: dict[int, Finish] = {}
    stamped: tuple[str, ...] | None = None

    def on_event(index: int, event: Event) -> None:
        nonlocal stamped
        if (token := event.token) is None:
            scored.setdefault(index, []).extend(event.prompt_tokens)
            return
        if finish := event.finish:
            finishes[index] = finish = _without_token(finish) if is_empty else finish
        tokens, parts = ((), None) if is_empty else ((token,), event.parts)
        choice = writers[index].write(scored.pop(index, ()), tokens, finish, parts)
        if choice is not None:
            if (job := generation.jobs[index]).request.versions != stamped:
                stamped = job.request.versions
                _stamp(envelope, body, job)
            envelope.choices = (choice,)
            has_usage = finish and usage_on_finish and not usage_at_end
            envelope.usage = _usage([finishes[index]], 1) if has_usage else None
            if is_counting:
                counts = len(generation.jobs[index].request.prompt_ids), token.position + 1, 0
                envelope.usage = _usage([finish or Finish(FinishReason.LENGTH, *counts, None)], 1)
            send(envelope)
            envelope.prompt_token_ids = UNSET

    await generation.follow(on_event)
    if usage_at_end:
        in_order = [finishes[index] for index in range(len(writers))]
        send(replace(envelope, choices=(), usage=_usage(in_order, body.n or 1, generation)))


def _stamp(envelope: Envelope, body: CommonBody, job: Job) -> None:
    """What is certain only once the job has begun."""
    envelope.system_fingerprint = f"{VERSION}-native-{'+'.join(job.request.versions)}"
    if body.return_token_ids and envelope.object.startswith("chat"):
        envelope.prompt_token_ids = [*job.request.prompt_ids]


def prompt_logprobs(scored: Sequence[Candidate], num_top: int) -> list[Any]:
    """In vLLM's form. A token's rank is known only if it is among those that were fetched."""

    def listed(token: Candidate) -> dict[int, Any]:
        ranks = {each.id: rank for rank, each in enumerate(token.top, 1)}
        return {
            own.id: {"logprob": own.logprob, "rank": ranks.get(own.id), "decoded_token": own.piece}
            for own in (token, *token.top[:num_top])
        }

    return [None if token.logprob is None else listed(token) for token in scored]


def _without_token(finish: Finish) -> Finish:
    """A shard always generates one, so for `max_tokens` 0 it is taken back."""
    return replace(finish, reason=FinishReason.LENGTH, generated_tokens=0)


def _usage(
    finishes: Sequence[Finish], num_choices: int, generation: Generation | None = None
) -> dict[str, Any]:
    firsts = finishes[::num_choices]  # a prompt counts once, however many choices it has
    prompt = sum(finish.prompt_tokens for finish in firsts)
    generated = sum(finish.generated_tokens for finish in finishes)
    usage: dict[str, Any] = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(f.cached_tokens for f in firsts)},
    }
    if generation and (thought := generation.num_thought_tokens):
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
    return usage
