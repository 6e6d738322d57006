"""Send a text's tokens with their places in it."""

import sys
from collections.abc import Iterator

import msgspec
from aiohttp import web
from msgspec import Struct

from shardline_router.api.connections import Connection
from shardline_router.pacing import PACE
from shardline_router.prompt.encoder import Encoder


class LocatedToken(Struct, gc=False):
    id: int
    text: str
    start: int  # in UTF-8 bytes
    stop: int


async def send_located(
    request: web.Request,
    encoder: Encoder,
    text: str,
    *,
    is_raw: bool = True,
    before: bytes = b"",
    after: bytes = b"",
) -> web.StreamResponse:
    """The list can be fifty times the size of the text, so it is made only as fast as it is read.

    A raw text gets the tokenizer's own special tokens.
    """
    Connection.of(request).hold(sys.getsizeof(text) + len(before))
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    pieces = _pieces(encoder, text, is_raw)
    first = await PACE.get().in_thread(next, pieces, b"")
    await response.prepare(request)
    await response.write(before + b"[" + first)
    while piece := await PACE.get().in_thread(next, pieces, b""):
        await response.write(b"," + piece)
    await response.write_eof(b"]" + after)
    return response


def _pieces(encoder: Encoder, text: str, is_raw: bool) -> Iterator[bytes]:
    """Runs of the list's entries, as JSON. None is empty."""

    def added(ids: list[int]) -> list[LocatedToken]:
        return [LocatedToken(i, encoder.spelling(i), 0, 0) for i in ids if is_raw]

    tokens, character, byte = added(encoder.leading_ids), 0, 0
    for stretch in encoder.stretches(text):
        for token_id, (start, end) in zip(stretch.ids, stretch.spans, strict=True):
            character, byte = start, byte + len(text[character:start].encode())
            own = text[start:end]
            tokens.append(LocatedToken(token_id, own, byte, byte + len(own.encode())))
        if tokens:
            yield msgspec.json.encode(tokens)[1:-1]
            tokens = []
    if tokens := added(encoder.trailing_ids):
        yield msgspec.json.encode(tokens)[1:-1]
