"""Read request bodies, a short step at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from aiohttp import compression_utils as codecs
from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.api.connections import Connection
from shardline_router.api.http import PIPELINE
from shardline_router.api.json_text import PIECE_BYTES, Census, decode, find_long_list, to_utf8
from shardline_router.config import RouterConfig
from shardline_router.errors import BadBody, BodyTooLarge, BodyTooSlow, Invalid, TooManyPrompts
from shardline_router.following import Generation
from shardline_router.generation import Parameters, Prompt
from shardline_router.pacing import PACE, Pace
from shardline_router.telemetry.calls import CALL

T = TypeVar("T")

BODY_S = 25  # of waiting for the caller
COSTLY_OBJECTS = 2000  # a template takes a few milliseconds over so many
COSTLY_BYTES = 2**16  # a string can hold JSON too: a schema, or a call's arguments


async def read_body(request: web.Request, kind: type[T]) -> T:
    return await read_with(request, lambda data: decode(data, kind))


async def read_with(request: web.Request, parse: Callable[[bytes], T]) -> T:
    """The body is JSON whatever its content type says: `curl -d` calls it a form."""
    pace, pipeline, whole = PACE.get(), request.app[PIPELINE], bytearray()
    config, model = pipeline.config, pipeline.fleet.models.last
    _check_size(request, request.content_length or 0)
    async for piece in _inflated(request):
        whole += piece
        _check_size(request, len(whole))
    data = await pace.step(to_utf8, whole, request.headers.get("Content-Type", ""))
    num_ids = config.max_client_batch_size * model.max_input_tokens if model else 0
    census = Census(config.payload_limit, num_ids)
    try:
        for at in range(0, len(data), PIECE_BYTES):
            await pace.step(census.add, data[at : at + PIECE_BYTES])
    except Invalid:
        await pace.step(_check_batch, data, config)
        raise
    pace.is_costly = census.num_objects > COSTLY_OBJECTS or len(data) > COSTLY_BYTES
    CALL.get().body_bytes = len(data) + census.decoded_bytes
    await pace.step(Connection.of(request).hold, census.decoded_bytes)
    return pace.at_once(parse, data)


def _check_batch(data: bytes, config: RouterConfig) -> None:
    """A list that is too long even to decode gets the error of any other that is too long."""
    most = config.sure_places
    limits = {"prompt": min(most, config.max_client_batch_size), "instances": most}
    if key := find_long_list(data, limits):
        raise TooManyPrompts(f"`{key}` has too many entries, and can have at most {limits[key]}.")


def _check_size(request: web.Request, num_bytes: int) -> None:
    if num_bytes > (limit := request.app[PIPELINE].config.payload_limit):
        raise BodyTooLarge(
            f"The body is over the limit of {limit} bytes. Send less, or raise --payload-limit."
        )


async def _arriving(request: web.Request) -> AsyncIterator[bytes]:
    content, pace, left_s = request.content, PACE.get(), float(BODY_S)

    def give_up() -> None:
        error = BodyTooSlow(f"The body did not arrive within {BODY_S} s. Send it again.")
        Connection.of(request).turn_away(error)

    while not content.at_eof():
        # Reading is work, since it parses more chunks, and these can be of one byte each.
        if not (data := await pace.step(content.read_nowait)):
            began, timer = time.monotonic(), asyncio.get_running_loop().call_later(left_s, give_up)
            try:
                data = await content.readany()
            finally:
                timer.cancel()
            left_s -= time.monotonic() - began
        _check_size(request, content.total_bytes)
        for at in range(0, len(data), PIECE_BYTES):
            yield data[at : at + PIECE_BYTES]


async def _inflated(request: web.Request) -> AsyncIterator[bytes]:
    encoding, codec = request.headers.get("Content-Encoding", "").lower(), None
    async for data in _arriving(request):
        if encoding not in ("gzip", "deflate", "br", "zstd"):
            yield data
            continue
        codec = codec or _codec(encoding, data)
        while data or codec.data_available:
            piece, data = await PACE.get().step(_inflate, codec, encoding, data), b""
            Connection.of(request).hold(len(piece))
            yield piece


def _codec(encoding: str, start: bytes) -> codecs.DecompressionBaseHandler:
    if encoding == "br" and codecs.HAS_BROTLI:
        return codecs.BrotliDecompressor()
    if encoding == "zstd" and codecs.HAS_ZSTD:
        return codecs.ZSTDDecompressor()
    if encoding in ("gzip", "deflate"):
        is_bare = encoding == "deflate" and start[0] & 0xF != 8  # as some clients send it
        return codecs.ZLibDecompressor(encoding, suppress_deflate_header=is_bare)
    raise BadBody(f"This server cannot read the encoding {encoding}. Send gzip, or plain JSON.")


def _inflate(codec: codecs.DecompressionBaseHandler, encoding: str, data: bytes) -> bytes:
    try:
        return codec.decompress_sync(data, PIECE_BYTES)
    except Exception:  # each library has its own
        raise BadBody(f"The body is not {encoding}, as its Content-Encoding says.") from None


@asynccontextmanager
async def generating(
    request: web.Request, prompts: Sequence[Prompt], parameters: Parameters
) -> AsyncIterator[Generation]:
    async with request.app[PIPELINE].generate(prompts, parameters) as generation:
        with Connection.of(request).generating():
            yield generation


@web.middleware
async def keep_pace(request: web.Request, handler: Handler) -> web.StreamResponse:
    PACE.set(Pace(request.app[PIPELINE].pacer))
    return await handler(request)
