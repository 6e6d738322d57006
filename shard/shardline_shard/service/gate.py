"""Count every call against its caller, from before its message is read until it ends."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import RequestError
from shardline_shard.service import callers
from shardline_shard.service.callers import Caller, Callers, Context
from shardline_shard.service.messages import error_message
from shardline_shard.service.statuses import Abort, invalid, status_of, too_many
from shardline_shard.service.wire import has_more_fields, holds_lists

MESSAGE_TIMEOUT_S = 20
BULKY_BYTES = 2**14  # a smaller message is parsed within a millisecond, whatever it holds
FIELDS_PER_REQUEST = 20  # one of TGI's has up to 15 that count

CALLER: ContextVar[Caller] = ContextVar("caller")  # of the call that this task serves


class Gate(grpc.aio.ServerInterceptor):
    """Serves each method as one that streams requests, which gRPC starts without a message."""

    def __init__(self, config: ShardConfig) -> None:
        self._callers = Callers(config.requests_per_caller)
        self._max_fields = FIELDS_PER_REQUEST * config.most_requests
        self._stream_timeout_s = max(MESSAGE_TIMEOUT_S, config.batch_lease)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        make: Any = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return make(partial(self._serve, handler), None, handler.response_serializer)

    async def _serve(self, handler: Any, messages: Any, context: Context) -> Any:
        try:
            return await _answer(handler, await self._receive(handler, context), context)
        except Abort as abort:
            await context.abort(*abort.args)
        except RequestError as error:
            await context.abort(*status_of(error_message(error)))

    async def _receive(self, handler: Any, context: Context) -> Any:
        """The call's message, or an iterator of them."""
        caller, size, task = self._callers.find(context), 0, asyncio.current_task()
        if caller.num_calls >= caller.max_calls:
            raise too_many(f"You have {caller.max_calls} calls in progress, the limit.")

        async def receive(timeout_s: float) -> Any:
            """None once the caller has sent its last."""
            nonlocal size
            if not isinstance(data := await _read(context, timeout_s), bytes):
                return None
            caller.num_bytes += len(data) - size
            size = len(data)
            if size > callers.SMALL_MESSAGE_BYTES and caller.num_bytes > callers.MAX_HELD_BYTES:
                limit = callers.MAX_HELD_BYTES
                raise too_many(f"Your calls in progress would hold over {limit} bytes.")
            try:
                if size <= BULKY_BYTES:
                    return handler.request_deserializer(data)
                return await caller.on_loop(partial(self._parse, handler, data))
            except DecodeError as error:
                raise invalid(f"Not a valid message: {error}") from None

        async def stream() -> AsyncIterator[Any]:
            while (message := await receive(self._stream_timeout_s)) is not None:
                yield message

        def release(_: object) -> None:
            caller.num_calls -= 1
            caller.num_bytes -= size

        CALLER.set(caller)
        caller.num_calls += 1
        assert task is not None
        task.add_done_callback(release)  # the task goes on until the last reply has been taken
        request = stream() if handler.request_streaming else await receive(MESSAGE_TIMEOUT_S)
        if request is None:
            raise invalid("The call has no message.")
        return request

    def _parse(self, handler: Any, data: bytes) -> Any:
        kind = handler.request_deserializer(b"").DESCRIPTOR
        if holds_lists(kind) and has_more_fields(data, kind, self._max_fields):
            raise DecodeError(f"its lists hold over {self._max_fields} fields. Send several calls.")
        return handler.request_deserializer(data)


async def _read(context: Context, timeout_s: float) -> Any:
    """A timer, since `wait_for` would start a task for every Decode."""
    task, is_late = asyncio.current_task(), False

    def give_up() -> None:
        nonlocal is_late
        is_late = task is not None and task.cancel()

    timer = asyncio.get_running_loop().call_later(timeout_s, give_up)
    try:
        return await context.read()
    except asyncio.CancelledError:
        if not is_late:
            raise
        message = f"No whole message arrived within {timeout_s:g} s."
        raise Abort(StatusCode.DEADLINE_EXCEEDED, message) from None
    finally:
        timer.cancel()


async def _answer(handler: Any, request: Any, context: Context) -> Any:
    serve = handler.unary_unary or handler.unary_stream or handler.stream_unary
    answer = (serve or handler.stream_stream)(request, context)
    if not isinstance(answer, AsyncGenerator):
        return await answer
    async with aclosing(answer):
        async for reply in answer:
            await context.write(reply)
    return None
