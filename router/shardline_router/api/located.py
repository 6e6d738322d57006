"""Send a text's tokens with their places in it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

import msgspec
from aiohttp import web
from msgspec import Struct

from shardline_router.api.http import PIPELINE
from shardline_router.model import ServedModel
from shardline_router.prompt.preparer import Preparer


class LocatedToken(Struct, gc=False):
    id: int
    text: str
    start: int  # in UTF-8 bytes
    stop: int


async def send_located(
    request: web.Request,
    model: ServedModel,
    text: str,
    *,
    is_raw: bool = True,
    before: bytes = b"",
    after: bytes = b"",
) -> web.StreamResponse:
    """The list can be fifty times the size of the text, so it is sent as it is made.

    A raw text gets the tokenizer's own special tokens.
    """
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(before + b"[")
        separator = b""
        async for tokens in _located_tokens(request.app[PIPELINE].preparer, model, text, is_raw):
            if tokens:
                await response.write(separator + msgspec.json.encode(tokens)[1:-1])
                separator = b","
        await response.write_eof(b"]" + after)
    return response


async def _located_tokens(
    preparer: Preparer, model: ServedModel, text: str, is_raw: bool
) -> AsyncIterator[list[LocatedToken]]:
    encoder = model.encoder
    character = byte = 0

    def locate(ids: list[int], spans: list[tuple[int, int]]) -> Iterator[LocatedToken]:
        nonlocal character, byte
        for token_id, (start, end) in zip(ids, spans, strict=True):
            character, byte = start, byte + len(text[character:start].encode())
            yield LocatedToken(token_id, own := text[start:end], byte, byte + len(own.encode()))

    yield [LocatedToken(i, encoder.spelling(i), 0, 0) for i in encoder.leading_ids if is_raw]
    async for stretch in preparer.stretches(model, text):
        yield list(locate(stretch.ids, stretch.spans))
    yield [LocatedToken(i, encoder.spelling(i), 0, 0) for i in encoder.trailing_ids if is_raw]
