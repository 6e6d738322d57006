"""Read request bodies, letting only a few large ones into memory at a time."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import (
    AsyncIterator,
    Sequence,
)
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.api.http import PIPELINE
from shardline_router.errors import BadBody, BodyTooLarge, Invalid, Overloaded
from shardline_router.generation import Parameters, Prompt
from shardline_router.pipeline import Generation

T = TypeVar("T")
TURNS = web.AppKey("turns", asyncio.Semaphore)
TURN = web.RequestKey["Turn"]("turn")
LARGE_BODY_BYTES = 2**15
LARGE_BODIES_AT_ONCE = 2
LARGE_BODY_WAIT_S = 30


class Turn:
    """A large body's turn to be read and tokenised. Until then it waits in its socket."""

    def __init__(self, turns: asyncio.Semaphore) -> None:
        self._turns = turns
        self._is_held = False

    async def take(self) -> None:
        try:
            await asyncio.wait_for(self._turns.acquire(), LARGE_BODY_WAIT_S)
        except asyncio.TimeoutError:
            raise Overloaded("it is busy with other large bodies. Try again shortly.") from None
        self._is_held = True

    def end(self) -> None:
        if self._is_held:
            self._is_held = False
            self._turns.release()


async def read_body(request: web.Request, kind: type[T]) -> T:
    """The body is JSON whatever its content type says, since `curl -d` calls it a form."""
    limit, data = request.app[PIPELINE].config.payload_limit, bytearray()
    too_large = f"The body is over the limit of {limit} bytes."
    if (request.content_length or 0) > limit:
        raise BodyTooLarge(too_large)
    try:
        async for piece in request.content.iter_chunked(LARGE_BODY_BYTES):
            if len(data) <= LARGE_BODY_BYTES < len(data) + len(piece):
                await request[TURN].take()
            data += piece
            if len(data) > limit:
                raise BodyTooLarge(too_large)
        return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise Invalid(str(error)) from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise BadBody(f"The body cannot be read as JSON in UTF-8: {error}") from None


@asynccontextmanager
async def generating(
    request: web.Request, prompts: Sequence[Prompt], parameters: Parameters
) -> AsyncIterator[Generation]:
    async with request.app[PIPELINE].generate(prompts, parameters) as generation:
        request[TURN].end()
        yield generation


@web.middleware
async def take_turns(request: web.Request, handler: Handler) -> web.StreamResponse:
    request[TURN] = turn = Turn(request.app[TURNS])
    try:
        return await handler(request)
    finally:
        turn.end()
