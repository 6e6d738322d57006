"""Read request bodies, letting only a few large ones into memory at a time."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.api.http import PIPELINE
from shardline_router.api.json_text import clean, decode
from shardline_router.errors import BadBody, BodyTooLarge, BodyTooSlow, Overloaded
from shardline_router.generation import Parameters, Prompt
from shardline_router.pipeline import Generation

T = TypeVar("T")
TURNS = web.AppKey("turns", asyncio.Semaphore)
TURN = web.RequestKey["Turn"]("turn")
LARGE_BODY_BYTES = 2**15
LARGE_BODIES_AT_ONCE = 2
LARGE_BODY_WAIT_S = 30
LARGE_BODY_READ_S = 25  # less, so that a stalled upload gives way to those that wait behind it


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
    return decode(await read_json(request), kind)


async def read_json(request: web.Request) -> bytes:
    """In UTF-8. The body is JSON whatever its content type says: `curl -d` calls it a form."""
    limit, data = request.app[PIPELINE].config.payload_limit, bytearray()

    def check_size(num_bytes: int) -> None:
        if num_bytes > limit:
            raise BodyTooLarge(
                f"The body is over the limit of {limit} bytes. Send less, or raise --payload-limit."
            )

    async def read_past(num_bytes: int) -> None:
        while len(data) <= num_bytes and (piece := await request.content.read(LARGE_BODY_BYTES)):
            data.extend(piece)
            check_size(len(data))

    check_size(request.content_length or 0)
    try:
        await read_past(LARGE_BODY_BYTES)
        if len(data) > LARGE_BODY_BYTES:
            await request[TURN].take()
            await asyncio.wait_for(read_past(limit), LARGE_BODY_READ_S)
    except asyncio.TimeoutError:
        raise BodyTooSlow(
            f"The body did not arrive within {LARGE_BODY_READ_S} s. Send it again."
        ) from None
    except web.RequestPayloadError as error:
        raise BadBody(f"The body cannot be read: {' '.join(str(error).split())}") from None
    return clean(bytes(data), request.charset)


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
