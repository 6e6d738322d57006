"""See that each connection ends, and holds little meanwhile, whatever its caller does."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import cast

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.typedefs import Handler

from shardline_router.api.room import Room
from shardline_router.errors import BadBody, CannotStart, RouterError

ROOM = web.AppKey("room", Room)

HEAD_S = 30  # from connecting, or from the first byte of a later request
IDLE_S = 3630  # a proxy must be the one to close, or it could send a request as we do
STALLED_READER_S = 60
DISCARD_S = 10  # closing on a body that is still coming would reset the reply too
DISCARD_BYTES_PER_S = 50e6
MAX_EARLY_BYTES = 2**16  # of requests that are sent before the last has been answered
MAX_KEPT_BYTES = 2**14  # of headers, on a connection that stays open
MAX_UNSENT_BYTES = 2**17  # in the kernel, which would take megabytes for each slow reader
TCP_NOTSENT_LOWAT = 25  # Linux's; a Python built on old headers, as conda's are, lacks the name
BACKLOG = 2048
MEASURE_S = 1
CLOSE_GRACE_S = 0.5  # the drain is over by then; this is for clients that have stopped reading


class Connection(web.RequestHandler):
    """aiohttp's protocol, with the deadlines that it lacks and a place in the room."""

    def __init__(self, server: web.Server, room: Room) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_S,
            read_bufsize=2**14,
            auto_decompress=False,  # it would inflate even a body that nobody reads
            lingering_time=0,  # and parse one
        )
        self._room = room
        self._body: StreamReader = EMPTY_PAYLOAD  # of the newest request
        self._num_unanswered = self._num_generating = 0
        self._has_half_a_head = False
        self._is_discarding = False
        self._request_bytes = self._early_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        self._measure_timer: asyncio.TimerHandle | None = None
        self._handling: tuple[web.Request, asyncio.Task[object]] | None = None
        self._refusal: RouterError | None = None

    @staticmethod
    def of(request: web.Request) -> "Connection":
        return cast(Connection, request.protocol)

    def hold(self, num_bytes: int) -> None:
        """Count this much more against the room, until the request has been answered."""
        self._request_bytes += num_bytes
        self._measure()

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._room.leave(self)
        self._num_generating += 1
        try:
            yield
        finally:
            self._num_generating -= 1
            self._begin_again()

    def turn_away(self, error: RouterError) -> None:
        """With the reason, if a reply can still give it."""
        if self._handling and not self._handling[0].writer.output_size:
            if self._handling[1] is asyncio.current_task():
                raise error  # it might begin a reply before it noticed being cancelled
            self._refusal = error
            self._handling[1].cancel()
        else:
            self.hang_up()

    def hang_up(self) -> None:
        if self.transport:
            self.transport.abort()

    def hand_over_output(self) -> None:
        """Let the kernel take all that it can, since it goes on sending once we have exited."""
        if self.transport and not self.transport.is_closing():
            with suppress(OSError):
                own = self.transport.get_extra_info("socket")
                own.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, 2**31 - 1)

    async def answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._handling = request, cast(asyncio.Task[object], asyncio.current_task())
        try:
            return await handler(request)
        except asyncio.CancelledError:
            if self._refusal and self.connected:
                raise self._refusal from None
            raise
        finally:
            self._handling = self._refusal = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        with suppress(OSError):  # the caller has left already
            own = transport.get_extra_info("socket")
            # The kernel can tell a client that has stopped reading from one that is only slow.
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_S * 1000)
            own.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
        self._room.enter(self)
        self._await_head()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._room.leave(self)
        for timer in (self._head_timer, self._measure_timer):
            if timer:
                timer.cancel()

    def data_received(self, data: bytes) -> None:
        """aiohttp also calls this with nothing, to go on with what it had put by."""
        # A body that has begun is let in: aiohttp stops reading it until its handler does.
        if data and self._early_bytes > MAX_EARLY_BYTES and self._body.is_eof():
            self._is_discarding = True
            self.close()  # after this reply, and HTTP has the caller send the rest again
        if self._is_discarding:
            self._discard(len(data))
            return
        num_whole = self._num_unanswered - (not self._body.is_eof())
        if num_whole > 0:
            self._early_bytes += len(data)
        elif data and not (self._num_unanswered or self._has_half_a_head):
            self._room.enter(self)
        # The parser does not say whether a head has begun, but what the last byte does shows it.
        if len(data) > 1:
            self._parse(data[:-1])
        was_between = self._body.is_eof()
        has_new_head = self._parse(data[-1:])
        if data:
            self._has_half_a_head = was_between and not has_new_head
            self.hold(len(data))
            if self._has_half_a_head and not self._num_unanswered:
                self._await_head()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reply()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if is_unread := not request.content.is_eof():
            self._is_discarding, self._parser = True, None
        # aiohttp keeps the last request and its reply for as long as the connection is idle.
        if is_unread or sum(len(n) + len(v) for n, v in request.raw_headers) > MAX_KEPT_BYTES:
            resp.force_close()
        if not request.content.exception():
            request.content.read_nowait()
        result = await super().finish_response(request, resp, start_time)
        if isinstance(resp, web.Response):
            resp.body = None
        self._num_unanswered -= 1
        # The next request is early no longer. The parser does not give its size, so take the mean.
        self._early_bytes -= self._early_bytes // max(1, self._num_unanswered)
        self._begin_again()
        if is_unread and self.transport and not self.transport.is_closing():
            with suppress(OSError):
                self.transport.write_eof()
            self._go_on_reading()
            await asyncio.sleep(DISCARD_S)  # cancelled when the caller hangs up
        elif self._has_half_a_head and not self._num_unanswered:
            self._await_head()
        return result

    def _parse(self, data: bytes) -> bool:
        """Returns whether that completed a head, or made the parser give up."""
        queue, num_before = self._messages, len(self._messages)
        super().data_received(data)
        if len(queue) == num_before:
            return False
        for index in range(num_before, len(queue)):
            if not self._body.is_eof():  # aiohttp would leave its reader waiting
                self._body.set_exception(BadBody("The body's chunks are malformed."))
            self._body = queue[index][1]
            self._num_unanswered += 1
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        return True

    def _await_head(self) -> None:
        loop = asyncio.get_running_loop()
        self._head_timer = self._head_timer or loop.call_later(HEAD_S, self.hang_up)

    def _begin_again(self) -> None:
        self._request_bytes = 0
        if self.connected and not self._num_generating:
            self._room.enter(self)
            self._measure()

    def _measure(self) -> None:
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        self._room.hold(self, self._request_bytes + unsent)

    def _watch_reply(self) -> None:
        if self._measure_timer:
            self._measure_timer.cancel()
        self._measure()
        if self.transport and self.transport.get_write_buffer_size():
            self._measure_timer = asyncio.get_running_loop().call_later(
                MEASURE_S, self._watch_reply
            )

    def _discard(self, num_bytes: int) -> None:
        if self.transport and num_bytes:
            self.transport.pause_reading()
            delay_s = max(num_bytes / DISCARD_BYTES_PER_S, 0.001)
            asyncio.get_running_loop().call_later(delay_s, self._go_on_reading)

    def _go_on_reading(self) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.resume_reading()


@web.middleware
async def allow_refusal(request: web.Request, handler: Handler) -> web.StreamResponse:
    return await Connection.of(request).answer(request, handler)


async def end_unsized_reply(request: web.Request, response: web.StreamResponse) -> None:
    # HTTP/1.0 has no chunks, so only hanging up ends the reply. aiohttp would keep the connection
    # open if asked to, as `ab -k` and some proxies do.
    if not isinstance(response, web.Response) and request.version < HttpVersion11:
        response.force_close()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request is told why. aiohttp would also log the bad line, which can be a key."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | ConnectionError)


async def _hand_over_at(stop: asyncio.Event, server: web.Server) -> None:
    await stop.wait()
    for connection in server.connections:
        cast(Connection, connection).hand_over_output()


@asynccontextmanager
async def listening(
    app: web.Application,
    hostname: str,
    port: int,
    port_flag: str = "--port",
    stop: asyncio.Event | None = None,
) -> AsyncIterator[tuple[str, int]]:
    """Serve the app, and give the address. A drain begins at `stop`."""
    server_logger.addFilter(_is_our_fault)
    # A client that leaves cancels its handler, and so its request.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=CLOSE_GRACE_S)
    await runner.setup()
    server = cast(web.Server, runner.server)
    loop, path = asyncio.get_running_loop(), hostname.partition("unix://")[2]
    connect = partial(Connection, server, app[ROOM])
    try:
        try:
            listener = await (
                loop.create_unix_server(connect, path, backlog=BACKLOG)
                if path
                else loop.create_server(connect, hostname, port, backlog=BACKLOG)
            )
        except OSError as error:
            raise CannotStart(
                f"Cannot listen on {hostname}:{port} ({error.strerror}). "
                f"Change --hostname or {port_flag}."
            ) from None
        handing_over = asyncio.create_task(_hand_over_at(stop or asyncio.Event(), server))
        try:
            yield (path, 0) if path else listener.sockets[0].getsockname()[:2]
        finally:
            handing_over.cancel()
            listener.close()
    finally:
        await runner.cleanup()
