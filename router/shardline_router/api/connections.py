"""See that a reply which is sent as it is made comes to an end, whatever its client does."""

import socket

from aiohttp import HttpVersion11, web

STALLED_READER_S = 60


async def watch_unsized_reply(request: web.Request, response: web.StreamResponse) -> None:
    if isinstance(response, web.Response) or request.transport is None:
        return
    # HTTP/1.0 has no chunks, so only hanging up ends the reply. aiohttp would keep the connection
    # open if asked to, as `ab -k` and some proxies do.
    if request.version < HttpVersion11:
        response.force_close()
    # A client that has stopped reading would hold its place for ever. The kernel can tell it from
    # one that is only slow.
    if not request.transport.is_closing():
        connection = request.transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_S * 1000)
