"""Count every call against its caller, from before its message is read until it ends."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc.aio import ServicerContext

from shardline_shard.service import callers
from shardline_shard.service.callers import Caller, Callers

CALLER: ContextVar[Caller] = ContextVar("caller")  # of the call that this task serves


class Gate(grpc.aio.ServerInterceptor):
    """Serves each method as one that streams requests, which gRPC starts without a message."""

    def __init__(self, max_requests_per_caller: int) -> None:
        self._callers = Callers(max_requests_per_caller)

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

    async def _serve(
        self, handler: Any, messages: Any, context: "ServicerContext[Any, Any]"
    ) -> Any:
        caller, size = self._callers.find(context), 0
        if caller is None:
            await refuse(context, f"The shard has {callers.MAX_CALLERS} other callers.")
        if caller.num_calls >= caller.max_calls:
            await refuse(context, f"You have {caller.max_calls} calls in progress, the limit.")

        async def parse(data: bytes) -> Any:
            nonlocal size
            caller.num_bytes += len(data) - size
            size = len(data)
            if size > callers.SMALL_MESSAGE_BYTES and caller.num_bytes > callers.MAX_HELD_BYTES:
                limit = callers.MAX_HELD_BYTES
                await refuse(context, f"Your calls in progress would hold over {limit} bytes.")
            try:
                return handler.request_deserializer(data)
            except DecodeError as error:
                await context.abort(StatusCode.INVALID_ARGUMENT, f"Not a valid message: {error}")

        CALLER.set(caller)
        caller.num_calls += 1
        try:
            if handler.request_streaming:
                request = (await parse(data) async for data in messages)
            elif isinstance(data := await context.read(), bytes):
                request = await parse(data)
            else:
                await context.abort(StatusCode.INVALID_ARGUMENT, "The call has no message.")
            return await _answer(handler, request, context)
        finally:
            caller.num_calls -= 1
            caller.num_bytes -= size


async def refuse(context: "ServicerContext[Any, Any]", cause: str) -> NoReturn:
    await context.abort(StatusCode.RESOURCE_EXHAUSTED, f"{cause} Try again when one has ended.")


async def _answer(handler: Any, request: Any, context: "ServicerContext[Any, Any]") -> Any:
    serve = handler.unary_unary or handler.unary_stream or handler.stream_unary
    answer = (serve or handler.stream_stream)(request, context)
    if not isinstance(answer, AsyncGenerator):
        return await answer
    async with aclosing(answer):
        async for reply in answer:
            await context.write(reply)
    return None
