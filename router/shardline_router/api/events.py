"""Write a stream of server-sent events."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web

from shardline_router.errors import IncompleteStream, RouterError
from shardline_router.telemetry.calls import CALL

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 15
VERSION_HEADER = "x-model-version"
HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "x-accel-buffering": "no",
}
# Some clients split lines at these characters too, which JSON need not escape.
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]

Send = Callable[[object], None]


async def stream_events(
    request: web.Request,
    headers: Mapping[str, str],
    produce: Callable[[Send], Awaitable[None]],
    error_event: Callable[[RouterError], object],
    closing: bytes = b"",
    *,
    is_named: bool = False,
) -> web.StreamResponse:
    """Send what `produce` gives its argument, as JSON, and then `closing` however it ends.

    This does not wait for the client to read, so that a slow one gives up its request's place.
    If it `is_named`, each event is a dictionary whose `type` is its name too.
    """
    response = web.StreamResponse(headers={**HEADERS, **headers})
    await response.prepare(request)
    stream = _Stream(request, response, is_named)
    pinger = asyncio.create_task(stream.keep_alive())
    try:
        await produce(stream.send)
    except RouterError as error:
        log.warning("%s", error)
        stream.send(error_event(error))
    except Exception:
        log.exception("A stream failed unexpectedly")
        stream.send(error_event(IncompleteStream()))
    finally:
        pinger.cancel()
    if closing:
        stream.write(closing)
    return response


class _Stream:
    """Writes to the transport itself, which needs no task and joins the events of one loop turn.

    What a slow client has not read waits there. That is bounded by the request's length.
    """

    def __init__(self, request: web.Request, response: web.StreamResponse, is_named: bool) -> None:
        self._is_named = is_named
        if request.transport is None:
            raise ConnectionResetError
        self._transport = request.transport
        self._is_chunked = "Transfer-Encoding" in response.headers  # not under HTTP/1.0
        self._written_at = time.monotonic()
        self._call, self._num_renewals = CALL.get(None), 0

    def send(self, event: Any) -> None:
        if (call := self._call) and call.num_renewals != self._num_renewals:
            self._num_renewals = call.num_renewals  # too late for the header
            self.write(f": {VERSION_HEADER}: {call.version}\n\n".encode())
        data = msgspec.json.encode(event)
        if not data.isascii():
            for raw, escaped in _LINE_BREAKS:
                data = data.replace(raw, escaped)
        name = b"event: %b\n" % event["type"].encode() if self._is_named else b""
        self.write(b"%bdata: %b\n\n" % (name, data))

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._written_at + KEEP_ALIVE_S - time.monotonic())
            if time.monotonic() >= self._written_at + KEEP_ALIVE_S:
                self.write(b":\n\n")

    def write(self, data: bytes) -> None:
        self._written_at = time.monotonic()
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
