"""Make a batch's Decode calls: over a stream while it is busy, which costs both ends less."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from grpc.aio import StreamStreamCall

from shardline_proto import shard_pb2 as pb
from shardline_router.scheduling.port import ShardLost

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

# A stream is soon replaced, so its one deadline bounds each wait, and no proxy finds it too old.
STREAM_USE_S = 1


class Decoding:
    def __init__(self, stub: "ShardAsyncStub", timeout_s: float) -> None:
        self._stub = stub
        self._timeout_s = timeout_s
        self._stream: StreamStreamCall[pb.DecodeRequest, pb.DecodeResponse] | None = None
        self._opened_at = 0.0

    async def call(self, request: pb.DecodeRequest) -> pb.DecodeResponse:
        if self._stream is None:
            reply = await self._stub.Decode(request, timeout=self._timeout_s)
        else:
            with suppress(asyncio.InvalidStateError):  # it has ended, and reading will say why
                await self._stream.write(request)
            if not isinstance(read := await self._stream.read(), pb.DecodeResponse):
                raise ShardLost("it ended a stream of Decode calls")
            reply = read

        if not reply.num_unfinished or time.monotonic() > self._opened_at + STREAM_USE_S:
            self.close()
        if reply.num_unfinished and self._stream is None:
            self._stream = self._stub.DecodeStream(timeout=self._timeout_s)
            self._opened_at = time.monotonic()
        return reply

    def close(self) -> None:
        if self._stream is not None:
            self._stream.cancel()
            self._stream = None
