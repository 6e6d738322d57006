"""The RPCs of shardline.v1.Shard. shard.proto says what each promises."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from grpc import StatusCode
from grpc.aio import ServicerContext

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardServicer
from shardline_shard.engine.request import Request
from shardline_shard.errors import ErrorCode, RequestError
from shardline_shard.service.batches import Batch
from shardline_shard.service.lifecycle import Lifecycle, Serving
from shardline_shard.service.messages import error_message, limits_message, model_message
from shardline_shard.service.requests import read_request
from shardline_shard.state import Phase

TOKENIZER_CHUNK_BYTES = 2**20
DEFAULT_WAIT_MS = 1000
MAX_WAIT_MS = 10_000
BUSY_RETRY_S = 0.05
PATIENCE_S = 1  # after this, Prefill gives way to the Generate that is first in line

_STATUS_CODES = {
    pb.ERROR_CODE_INVALID: StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_NEVER_FITS: StatusCode.OUT_OF_RANGE,
    pb.ERROR_CODE_DRAINING: StatusCode.UNAVAILABLE,
}


class Servicer(ShardServicer):
    def __init__(self, shard: Lifecycle) -> None:
        self._shard = shard
        self._line = asyncio.Lock()  # of Generate calls that wait for room, first come first served
        self._is_room_reserved = False

    async def Describe(
        self, request: pb.DescribeRequest, context: "ServicerContext[Any, Any]"
    ) -> pb.DescribeResponse:
        reply = pb.DescribeResponse(status=self._status(), detail=self._shard.detail)
        if serving := self._shard.serving:
            reply.model.CopyFrom(model_message(serving.model))
            reply.limits.CopyFrom(self._limits(serving))
            reply.counters.CopyFrom(pb.Counters(**asdict(serving.model.engine.counters())))
        return reply

    async def Tokenizer(
        self, request: pb.TokenizerRequest, context: "ServicerContext[Any, Any]"
    ) -> AsyncIterator[pb.TokenizerChunk]:
        data = (await self._serving(context)).model.tokenizer_json
        for start in range(0, len(data), TOKENIZER_CHUNK_BYTES):
            yield pb.TokenizerChunk(data=data[start : start + TOKENIZER_CHUNK_BYTES])

    async def Warmup(
        self, request: pb.WarmupRequest, context: "ServicerContext[Any, Any]"
    ) -> pb.WarmupResponse:
        await self._shard.settled.wait()
        serving = await self._serving(context)
        limits = self._limits(serving)
        for field, wanted in request.ListFields():
            if wanted > (own := getattr(limits, field.name)):
                await context.abort(
                    StatusCode.FAILED_PRECONDITION,
                    f"{field.name} is {wanted}, but this shard allows {own}. Lower it, or raise "
                    f"the shard's --{field.name.replace('_', '-')}.",
                )
        return pb.WarmupResponse(
            status=self._status(), model=model_message(serving.model), limits=limits
        )

    async def Prefill(
        self, request: pb.PrefillRequest, context: "ServicerContext[Any, Any]"
    ) -> pb.PrefillResponse:
        serving = await self._serving(context)
        # Reading may wait for the tokenizer. Admitting must not, or the batch could close midway.
        read: list[Request | RequestError] = []
        for message in request.requests:
            try:
                read.append(await read_request(message, serving.model))
            except RequestError as error:
                read.append(error)

        is_new = not request.batch_id
        batch = serving.batches.open() if is_new else await self._batch(request.batch_id, context)
        admissions: list[pb.Admission] = []
        is_full = self._is_room_reserved
        for message, outcome in zip(request.requests, read, strict=True):
            admissions.append(self._admit(batch, message, outcome, is_full=is_full))
            is_full |= admissions[-1].error.code == pb.ERROR_CODE_BUSY
        return pb.PrefillResponse(batch_id=batch.id, admissions=admissions, status=self._status())

    async def Decode(
        self, request: pb.DecodeRequest, context: "ServicerContext[Any, Any]"
    ) -> pb.DecodeResponse:
        batch = await self._batch(request.batch_id, context)
        wait_ms = request.max_wait_ms if request.HasField("max_wait_ms") else DEFAULT_WAIT_MS
        if wait_ms > MAX_WAIT_MS:
            await context.abort(
                StatusCode.INVALID_ARGUMENT, f"max_wait_ms can be {MAX_WAIT_MS} at most."
            )
        if request.cursor > batch.cursor:
            await context.abort(
                StatusCode.INVALID_ARGUMENT, f"This batch never gave the cursor {request.cursor}."
            )
        outputs, cursor = await batch.collect(request.cursor, wait_ms / 1000)
        return pb.DecodeResponse(
            outputs=outputs,
            cursor=cursor,
            num_unfinished=batch.num_unfinished(cursor),
            status=self._status(),
        )

    async def Filter(
        self, request: pb.FilterRequest, context: "ServicerContext[Any, Any]"
    ) -> pb.FilterResponse:
        batch = await self._batch(request.batch_id, context)
        batch.drop(request.drop_ids)
        if request.close:
            (await self._serving(context)).batches.close(batch)
        return pb.FilterResponse(num_unfinished=batch.num_unfinished(), status=self._status())

    async def Generate(
        self, request: pb.Request, context: "ServicerContext[Any, Any]"
    ) -> AsyncIterator[pb.Output]:
        serving = await self._serving(context)
        try:
            read = await read_request(request, serving.model)
            serving.model.engine.check_fit(read)  # before it stands in line
        except RequestError as error:
            await _abort(context, error_message(error))
        batch, cursor = serving.batches.open(), 0
        try:
            await self._wait_for_room(batch, request, read, context)
            while True:
                await self._batch(batch.id, context)  # a caller that stops reading loses its lease
                outputs, cursor = await batch.collect(cursor, DEFAULT_WAIT_MS / 1000)
                for output in outputs:
                    if output.HasField("error"):
                        await _abort(context, output.error)
                    yield output
                    if output.HasField("finish"):
                        return
        finally:
            serving.batches.close(batch)

    async def _wait_for_room(
        self, batch: Batch, message: pb.Request, read: Request, context: "ServicerContext[Any, Any]"
    ) -> None:
        batch.renew(math.inf)
        async with self._line:
            deadline = time.monotonic() + PATIENCE_S
            try:
                while (admission := self._admit(batch, message, read)).HasField("error"):
                    if admission.error.code != pb.ERROR_CODE_BUSY:
                        await _abort(context, admission.error)
                    self._is_room_reserved = time.monotonic() > deadline
                    await asyncio.sleep(BUSY_RETRY_S)
            finally:
                self._is_room_reserved = False

    def _admit(
        self,
        batch: Batch,
        message: pb.Request,
        read: Request | RequestError,
        *,
        is_full: bool = False,
    ) -> pb.Admission:
        try:
            if isinstance(read, RequestError):
                raise read
            if member := batch.members.get(message.id):
                if member.message != message:
                    raise RequestError(
                        ErrorCode.INVALID, f"The batch has another request with id {message.id}."
                    )
            elif self._shard.phase is Phase.DRAINING:
                raise RequestError(ErrorCode.DRAINING, "The shard is shutting down.")
            elif is_full:
                raise RequestError(ErrorCode.BUSY, "An earlier request is waiting for room.")
            else:
                batch.add(message, read)
        except RequestError as error:
            return pb.Admission(request_id=message.id, error=error_message(error))
        seed = batch.members[message.id].sequence.request.seed
        return pb.Admission(request_id=message.id, seed=seed)

    async def _serving(self, context: "ServicerContext[Any, Any]") -> Serving:
        shard = self._shard
        if shard.serving is None or shard.phase is Phase.FAILED:
            phase = shard.phase.name.lower().replace("_", " ")
            await context.abort(
                StatusCode.UNAVAILABLE, f"The shard is not ready ({phase}: {shard.detail})"
            )
        return shard.serving

    async def _batch(self, batch_id: str, context: "ServicerContext[Any, Any]") -> Batch:
        batch = (await self._serving(context)).batches.find(batch_id)
        if batch is None:
            await context.abort(
                StatusCode.NOT_FOUND,
                "No such batch: it was closed, its lease ran out, or the shard restarted.",
            )
        return batch

    def _limits(self, serving: Serving) -> pb.Limits:
        return limits_message(serving.model.engine.limits, self._shard.config.batch_lease)

    def _status(self) -> pb.Status:
        shard = self._shard
        status = pb.Status(boot_id=shard.boot_id, phase=pb.Phase.Value(f"PHASE_{shard.phase.name}"))
        if shard.serving:
            load = shard.serving.model.engine.load()
            status.num_requests, status.kv_tokens_used = load.num_requests, load.kv_tokens_used
            if shard.phase is Phase.READY and not self._is_room_reserved:
                status.free_requests, status.free_tokens = load.free_requests, load.free_tokens
        return status


async def _abort(context: "ServicerContext[Any, Any]", error: pb.Error) -> None:
    await context.abort(_STATUS_CODES.get(error.code, StatusCode.INTERNAL), error.message)
