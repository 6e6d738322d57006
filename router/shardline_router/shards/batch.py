"""One open batch on one shard, over gRPC."""

import asyncio
from collections.abc import Awaitable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from grpc.aio import AioRpcError

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import RouterError
from shardline_router.generation import Request
from shardline_router.model import ServedModel
from shardline_router.scheduling.port import News, NotNow, Room, ShardLost
from shardline_router.shards.decoding import Decoding
from shardline_router.shards.messages import read_error, read_output, read_versions, request_message
from shardline_router.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

# No call waits for the device, so a shard that is silent for this long is frozen or cut off.
CALL_TIMEOUT_S = 10

ReplyT = TypeVar("ReplyT", pb.PrefillResponse, pb.DecodeResponse, pb.FilterResponse)


class RemoteBatch:
    """The ShardPort of scheduling. The first `prefill`, which may be empty, opens the batch."""

    def __init__(
        self,
        stub: "ShardAsyncStub",
        warmup: pb.WarmupResponse,
        model: ServedModel,
        metrics: Metrics,
        last_step: int,
    ) -> None:
        """The shard's steps after `last_step` go into `metrics`."""
        self._stub = stub
        self._warmup = warmup
        self._metrics = metrics
        self._last_step = last_step
        self._batch_id = ""
        self._cursor = 0
        self._waiting_ids: Collection[int] = ()
        self._decoding = Decoding(stub, CALL_TIMEOUT_S)
        self.model = model
        self.has_changed = asyncio.Event()  # the shard, since `adopt`
        self._changes, self._versions = -1, frozenset[str]()
        self.room = self._room(warmup.status)
        self.adopt(warmup.model)

    def adopt(self, described: pb.Model) -> None:
        """Take note of the versions that the shard holds and serves, unless this is old news."""
        if described.changes > self._changes:
            weights, adapters, self._versions = read_versions(described)
            recency = described.catalog.number, self.model.recency[1]
            self.model = replace(self.model, weights=weights, adapters=adapters, recency=recency)
            self.room, self._changes = (
                replace(self.room, versions=self._versions),
                described.changes,
            )

    async def prefill(self, requests: Mapping[int, Request]) -> dict[int, NotNow | RouterError]:
        messages = [request_message(*item) for item in requests.items()]
        call = pb.PrefillRequest(batch_id=self._batch_id, requests=messages)
        reply = await self._await(self._stub.Prefill(call, timeout=CALL_TIMEOUT_S))
        self._batch_id = reply.batch_id
        return {
            each.request_id: read_error(each.error)
            for each in reply.admissions
            if each.HasField("error")
        }

    async def decode(self) -> tuple[list[tuple[int, News]], bool]:
        call = pb.DecodeRequest(
            batch_id=self._batch_id, cursor=self._cursor, steps_after=self._last_step
        )
        reply = await self._await(self._decoding.call(call))
        self._cursor = reply.cursor
        for step in reply.steps:
            method, self._last_step = "prefill" if step.has_prompts else "decode", step.number
            self._metrics.add_step(method, step.forward_s, step.text_s)
        news = [(each.request_id, event) for each in reply.outputs for event in read_output(each)]
        return news, reply.num_unfinished > 0

    async def filter(self, request_ids: Collection[int]) -> None:
        call = pb.FilterRequest(batch_id=self._batch_id, drop_ids=request_ids)
        await self._await(self._stub.Filter(call, timeout=CALL_TIMEOUT_S))

    async def close(self, timeout_s: float = CALL_TIMEOUT_S) -> None:
        """Free whatever the shard still holds of this batch. It may well hold nothing."""
        self._decoding.close()
        with suppress(AioRpcError):
            call = pb.FilterRequest(batch_id=self._batch_id, close=True)
            await self._stub.Filter(call, timeout=timeout_s)

    async def _await(self, call: Awaitable[ReplyT]) -> ReplyT:
        try:
            reply = await call
        except AioRpcError as error:
            raise ShardLost(error.details()) from None
        if reply.status.boot_id != self._warmup.status.boot_id:
            raise ShardLost("it has restarted")
        if isinstance(reply, pb.DecodeResponse):
            self._waiting_ids = frozenset(reply.waiting_ids)
        if reply.status.model_changes > self._changes:
            self.has_changed.set()
        self.room = self._room(reply.status)
        return reply

    def _room(self, status: pb.Status) -> Room:
        return Room(
            is_ready=status.phase == pb.PHASE_READY,
            free_requests=status.free_requests,
            free_tokens=status.free_tokens,
            kv_tokens_used=status.kv_tokens_used,
            kv_tokens_total=self._warmup.limits.max_batch_total_tokens,
            num_requests=status.num_requests,
            is_draining=status.phase == pb.PHASE_DRAINING,
            reuses_prefixes=self._warmup.model.capabilities.reuses_prefixes,
            is_stalled=status.is_stalled,
            waiting_ids=self._waiting_ids,
            versions=self._versions,
        )
