"""Write whole replies and errors."""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.api import anthropic_errors, openai_errors
from shardline_router.errors import Incomplete, RouterError
from shardline_router.following import Generation
from shardline_router.generation import Completion
from shardline_router.pacing import PACE
from shardline_router.pipeline import Pipeline
from shardline_router.telemetry.calls import CALL

log = logging.getLogger(__name__)

T = TypeVar("T")

PIPELINE = web.AppKey("pipeline", Pipeline)
COSTLY_TOKENS = 500
RETRY_AFTER_S = 1
# As msgspec ends a message, or as ours begin. A caller's text is always within quotes.
_FIELD = re.compile(r"at `\$\.([\w.\[\]]{1,80})`\.?\Z|\A[^'\"`]*`([a-z_.]{1,40})`", re.ASCII)


def json_reply(
    content: object, *, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def for_each_token(
    completions: Sequence[Completion], work: Callable[..., T], *arguments: object
) -> T:
    """Do work that writes something for each token of a whole reply."""
    if sum(len(each.prompt_tokens) + len(each.tokens) for each in completions) > COSTLY_TOKENS:
        return await PACE.get().in_thread(work, *arguments)
    return work(*arguments)


def field_named_in(message: str) -> str | None:
    found = [*_FIELD.finditer(message)][-1:]
    return next(
        (match[1] or match[2] for match in found), "prompt" if " prompt " in message else None
    )


def error_body(error: RouterError) -> dict[str, str]:
    return {"error": str(error), "error_type": error.error_type}


@web.middleware
async def report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    shape = openai_errors.error_body if request.path.startswith("/v1/") else error_body
    if is_anthropics := request.path.startswith(anthropic_errors.ROUTE):
        shape = anthropic_errors.error_body
    try:
        return await handler(request)
    except RouterError as error:
        if request.writer.output_size:
            log.warning("A reply was cut short: %s", error)
            raise ConnectionAbortedError from None  # only hanging up can tell of it
        if error.status == 424:
            log.warning("%s", error)
        status = anthropic_errors.status_of(error) if is_anthropics else error.status
        if error.status == 422:
            CALL.get().field_at_fault = field_named_in(str(error))
        retry = {"Retry-After": str(RETRY_AFTER_S)} if status == 429 else None
        return json_reply(shape(error), status=status, headers=retry)
    except web.HTTPClientError as error:  # no such route, or not with this method
        own = RouterError(error.reason)
        own.status, own.error_type = error.status, error.reason.lower().replace(" ", "_")
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return json_reply(shape(own), status=error.status, headers=allowed)


@web.middleware
async def report_faults(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Clients read every error as JSON, and aiohttp's own 500 is plain text."""
    try:
        return await handler(request)
    except (RouterError, web.HTTPException):
        raise
    except Exception as error:
        if isinstance(error, OSError) and _has_left(request):
            raise ConnectionResetError from None
        if request.writer.output_size:  # the reply has begun, so only hanging up can tell of it
            raise
        log.exception("A request failed unexpectedly")
        raise Incomplete from None


@web.middleware
async def send_rest(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A drain waits for a slow client to read the end of its stream."""
    response = await handler(request)
    if response.prepared:
        with request.app[PIPELINE].unfinished():
            await response.write_eof()
    return response


def _has_left(request: web.Request) -> bool:
    return request.transport is None or request.transport.is_closing()


def compute_headers(request: web.Request, num_characters: int) -> dict[str, str]:
    pipeline = request.app[PIPELINE]
    kind = pipeline.config.compute_type or pipeline.model().device.split()[0]
    return {"x-compute-type": kind, "x-compute-characters": str(num_characters)}


def timing_headers(generation: Generation, completions: Sequence[Completion]) -> dict[str, str]:
    ended_at = time.monotonic()
    started_at = min(job.started_at or ended_at for job in generation.jobs)
    num_generated = sum(len(each.tokens) for each in completions)
    seconds = {
        "x-total-time": ended_at - generation.received_at,
        "x-validation-time": generation.validated_at - generation.received_at,
        "x-queue-time": started_at - generation.validated_at,
        "x-inference-time": ended_at - started_at,
        "x-time-per-token": (ended_at - started_at) / max(1, num_generated),
    }
    return {name: str(int(value * 1000)) for name, value in seconds.items()} | {
        "x-compute-time": f"{seconds['x-total-time']:.6f}",
        "x-prompt-tokens": str(sum(each.finish.prompt_tokens for each in completions)),
        "x-generated-tokens": str(num_generated),
    }
