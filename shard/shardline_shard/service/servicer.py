"""The RPCs of shardline.v1.Shard. shard.proto says what each promises."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from functools import partial

from grpc import StatusCode

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardServicer
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.phases import Phase
from shardline_shard.engine.reply import Reply
from shardline_shard.service.batches import Batch, digest_of
from shardline_shard.service.callers import Caller
from shardline_shard.service.gate import CALLER
from shardline_shard.service.lifecycle import Lifecycle
from shardline_shard.service.messages import error_message, filled, limits_message, model_message
from shardline_shard.service.requests import read_request
from shardline_shard.service.statuses import (
    Abort,
    invalid,
    limit_list,
    require_serving,
    status_of,
    too_many,
)
from shardline_shard.service.updates import Updates

TOKENIZER_CHUNK_BYTES = 2**16
MAX_DROP_IDS = 2**16
DEFAULT_WAIT_MS = 1000
MAX_WAIT_MS = 10_000
BUSY_RETRY_S = 0.05
READS_PER_TURN = 32  # of the event loop
PATIENCE_S = 1  # after this, others give way to a Generate that waits for room
WAITING = "An earlier request is waiting for room."
STALLED = "A step is far past its usual time."


class Servicer(Updates, ShardServicer):
    def __init__(self, shard: Lifecycle) -> None:
        super().__init__(shard)
        self._overdue: dict[Caller, None] = {}  # those that have long waited for room, in order
        self._at_cap = (
            "You have as many requests here, running or uncollected, as the shard's "
            f"--max-requests-per-caller ({shard.config.requests_per_caller}) allows."
        )

    async def Describe(self, request: pb.DescribeRequest, context: object) -> pb.DescribeResponse:
        reply = pb.DescribeResponse(status=self._status(), detail=self._shard.activity)
        if serving := self._shard.serving:
            reply.model.CopyFrom(model_message(model := serving.model))
            reply.limits.CopyFrom(limits_message(model.engine.limits, self._shard.config))
            reply.counters.CopyFrom(filled(pb.Counters, model.engine.counters()))
        return reply

    async def Tokenizer(
        self, request: pb.TokenizerRequest, context: object
    ) -> AsyncIterator[pb.TokenizerChunk]:
        data = require_serving(self._shard).model.tokenizer_json
        for start in range(0, len(data), TOKENIZER_CHUNK_BYTES):
            piece = data[start : start + TOKENIZER_CHUNK_BYTES]
            yield await CALLER.get().on_loop(partial(pb.TokenizerChunk, data=piece))

    async def Warmup(self, request: pb.WarmupRequest, context: object) -> pb.WarmupResponse:
        await self._shard.settled.wait()
        model = require_serving(self._shard).model
        limits = limits_message(model.engine.limits, self._shard.config)
        for field, wanted in request.ListFields():
            if wanted > (own := getattr(limits, field.name)):
                raise Abort(
                    StatusCode.FAILED_PRECONDITION,
                    f"{field.name} is {wanted}, but this shard allows {own}. Lower it, or raise "
                    f"the shard's --{field.name.replace('_', '-')}.",
                )
        return pb.WarmupResponse(status=self._status(), model=model_message(model), limits=limits)

    async def Prefill(self, request: pb.PrefillRequest, context: object) -> pb.PrefillResponse:
        serving, caller = require_serving(self._shard), CALLER.get()
        limit_list("requests", request.requests, self._shard.config.most_requests)
        # Reading may wait for the tokenizer. Admitting must not, or the batch could close midway.
        read: list[Reply | pb.Error] = []
        for message in request.requests:
            try:
                read.append(await read_request(message, serving, caller))
            except RequestError as error:
                read.append(error_message(error))  # the error's own frames hold the prompt's ids
            if len(read) % READS_PER_TURN == 0:
                await asyncio.sleep(0)

        if request.batch_id:
            batch = self._batch(request.batch_id, caller.batches)
        else:
            caller.require_room_for_batch()
            batch = Batch(serving.batches, caller.batches)
        admissions: list[pb.Admission] = []
        most_members = len(batch.members) + caller.free_requests
        busy = WAITING if self._must_give_way(caller) else None
        for message, outcome in zip(request.requests, read, strict=True):
            if len(batch.members) >= most_members:
                busy = self._at_cap
            admissions.append(self._admit(batch, message, outcome, busy))
            if admissions[-1].error.code == pb.ERROR_CODE_BUSY:
                busy = busy or WAITING
        return pb.PrefillResponse(batch_id=batch.id, admissions=admissions, status=self._status())

    async def Decode(self, request: pb.DecodeRequest, context: object) -> pb.DecodeResponse:
        engine = require_serving(self._shard).model.engine
        batch = self._batch(request.batch_id, CALLER.get().batches)
        wait_ms = request.max_wait_ms if request.HasField("max_wait_ms") else DEFAULT_WAIT_MS
        if wait_ms > MAX_WAIT_MS:
            raise invalid(f"max_wait_ms can be {MAX_WAIT_MS} at most.")
        if request.cursor > batch.cursor:
            raise invalid(f"This batch never gave the cursor {request.cursor}.")
        outputs, cursor = await batch.collect(request.cursor, wait_ms / 1000)
        steps = engine.steps_after(request.steps_after) if request.HasField("steps_after") else []
        return pb.DecodeResponse(
            outputs=outputs,
            cursor=cursor,
            num_unfinished=batch.num_unfinished(cursor),
            status=self._status(),
            steps=[pb.StepTime(**step._asdict()) for step in steps],
            waiting_ids=batch.waiting_ids,
        )

    async def DecodeStream(
        self, requests: AsyncIterator[pb.DecodeRequest], context: object
    ) -> AsyncIterator[pb.DecodeResponse]:
        async for request in requests:
            yield await self.Decode(request, context)

    async def Filter(self, request: pb.FilterRequest, context: object) -> pb.FilterResponse:
        batch = self._batch(request.batch_id, CALLER.get().batches)
        limit_list("drop_ids", request.drop_ids, MAX_DROP_IDS)
        batch.drop(request.drop_ids)
        if request.close:
            batch.close()
        return pb.FilterResponse(num_unfinished=batch.num_unfinished(), status=self._status())

    async def Generate(self, request: pb.Request, context: object) -> AsyncIterator[pb.Output]:
        serving, caller = require_serving(self._shard), CALLER.get()
        if not caller.free_requests:
            raise too_many(self._at_cap)
        batch, cursor = Batch(serving.batches, caller.streaming), 0
        batch.renew(math.inf)
        caller.num_streams += 1
        try:
            await self.wait_for_room(batch, request, await read_request(request, serving, caller))
            while True:
                self._batch(batch.id, caller.streaming)  # its lease may have run out
                outputs, cursor = await batch.collect(cursor, DEFAULT_WAIT_MS / 1000)
                for output in outputs:
                    if output.HasField("error"):
                        raise Abort(*status_of(output.error))
                    yield output
                    if output.HasField("finish"):
                        return
        finally:
            caller.num_streams -= 1
            batch.close()

    async def wait_for_room(self, batch: Batch, message: pb.Request, read: Reply) -> None:
        """Each caller's calls wait in order, and only its first competes with other callers."""
        async with (caller := CALLER.get()).line:
            deadline = time.monotonic() + PATIENCE_S
            try:
                while True:
                    busy = WAITING if self._must_give_way(caller, is_first=True) else None
                    if not (admission := self._admit(batch, message, read, busy)).HasField("error"):
                        return
                    if admission.error.code != pb.ERROR_CODE_BUSY:
                        raise Abort(*status_of(admission.error))
                    if time.monotonic() > deadline:
                        self._overdue[caller] = None
                    await asyncio.sleep(BUSY_RETRY_S)
            finally:
                self._overdue.pop(caller, None)

    def _must_give_way(self, caller: Caller, is_first: bool = False) -> bool:
        """A caller that has requests running may be waiting for those, so it holds up no other."""
        for other in self._overdue:
            if other is caller:
                return not is_first
            if not other.has_running:
                return True
        return False

    def _admit(
        self, batch: Batch, message: pb.Request, read: Reply | pb.Error, busy: str | None
    ) -> pb.Admission:
        if isinstance(read, pb.Error):
            return pb.Admission(request_id=message.id, error=read)
        try:
            if member := batch.members.get(message.id):
                if member.digest != digest_of(message):
                    raise invalid(f"The batch has another request with id {message.id}.")
            elif self._shard.phase is Phase.DRAINING:
                raise RequestError(ErrorCode.DRAINING, "The shard is shutting down.")
            elif busy or self._shard.is_stalled:
                raise RequestError(ErrorCode.BUSY, busy or STALLED)
            else:
                batch.add(message, read)
        except RequestError as error:
            return pb.Admission(request_id=message.id, error=error_message(error))
        return pb.Admission(request_id=message.id, seed=batch.members[message.id].seed)

    def _batch(self, batch_id: str, owned: dict[str, Batch]) -> Batch:
        require_serving(self._shard)
        if (batch := owned.get(batch_id)) is None:
            message = "No such batch: it was closed, its lease ran out, or the shard restarted."
            raise Abort(StatusCode.NOT_FOUND, message)
        batch.renew()
        return batch

    def _status(self) -> pb.Status:
        shard = self._shard
        # Not a phase of its own, for which older callers would have no name.
        phase = Phase.CHECKING if shard.is_stalled and shard.phase is Phase.READY else shard.phase
        status = pb.Status(
            boot_id=shard.boot_id,
            phase=pb.Phase.Value(f"PHASE_{phase.name}"),
            is_stalled=shard.is_stalled,
        )
        if shard.serving:
            status.model_changes = shard.serving.model.versions.changes
            load = shard.serving.model.engine.load()
            status.num_requests, status.kv_tokens_used = load.num_requests, load.kv_tokens_used
            if shard.is_ready and not self._must_give_way(CALLER.get()):
                status.free_requests = min(load.free_requests, CALLER.get().free_requests)
                status.free_tokens = load.free_tokens
        return status
