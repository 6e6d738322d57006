"""The RPCs of generate.v2 and generate.v3. tgi.proto says what each promises."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack

from grpc import StatusCode

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_proto import tgi_v2_pb2_grpc, tgi_v3_pb2_grpc
from shardline_shard.base.errors import RequestError
from shardline_shard.base.limits import Limits, blocks_for
from shardline_shard.engine.reply import Reply
from shardline_shard.service.gate import CALLER
from shardline_shard.service.lifecycle import Lifecycle, Serving
from shardline_shard.service.requests import read_request
from shardline_shard.service.servicer import MAX_DROP_IDS, Servicer
from shardline_shard.service.statuses import (
    Abort,
    invalid,
    limit_list,
    not_ready,
    require_serving,
    too_many,
)
from shardline_shard.service.tgi.lockstep import Lockstep, about
from shardline_shard.service.tgi.requests import translate

PROBE_ID = 2**64 - 1  # of the batch with which TGI's router asks whether the model still runs
MAX_UINT32 = 2**32 - 1


class TgiServicer(
    tgi_v2_pb2_grpc.TextGenerationServiceServicer, tgi_v3_pb2_grpc.TextGenerationServiceServicer
):
    def __init__(self, shard: Lifecycle, version: int, address: str, native: Servicer) -> None:
        """Requests are admitted by way of the line in which `native`'s Generate calls wait."""
        self._shard = shard
        self._version = version
        self._address = address
        self._native = native

    async def ServiceDiscovery(
        self, request: tgi.ServiceDiscoveryRequest, context: object
    ) -> tgi.ServiceDiscoveryResponse:
        return tgi.ServiceDiscoveryResponse(urls=[self._address])

    async def ClearCache(
        self, request: tgi.ClearCacheRequest, context: object
    ) -> tgi.ClearCacheResponse:
        for batch_id, batch in self._own_batches().items():
            if batch_id == request.id or not request.HasField("id"):
                batch.close()
        return tgi.ClearCacheResponse()

    async def Info(self, request: tgi.InfoRequest, context: object) -> tgi.InfoResponse:
        model = (await self._serving()).model
        return tgi.InfoResponse(
            requires_padding=True,
            dtype=model.dtype,
            device_type=model.device,
            attention_impl="paged",
            block_size=1,
        )

    async def Warmup(self, request: tgi.WarmupRequest, context: object) -> tgi.WarmupResponse:
        limits = (await self._serving()).model.engine.limits
        for flag, wanted, own in (
            ("--max-input-tokens", request.max_input_tokens, limits.max_input_tokens),
            ("--max-total-tokens", request.max_total_tokens, limits.max_total_tokens),
            ("--max-batch-size", len(request.batch.requests), self._num_slots(limits)),
        ):
            if wanted > own:
                raise Abort(
                    StatusCode.FAILED_PRECONDITION,
                    f"The warm-up asks for a {flag} of {wanted}, but this shard allows {own}. "
                    f"Start the router with {flag} {own}, or raise the shard's limit.",
                )
        total = request.max_total_tokens or limits.max_total_tokens
        # TGI's router will not start with a longer prompt than it can send in one Prefill.
        longest = min(limits.max_input_tokens, total - 1, request.max_prefill_tokens or total)
        return tgi.WarmupResponse(
            # TGI's router cannot be told to wait, so this must hold however short its requests are.
            max_supported_total_tokens=min(limits.assured_tokens, MAX_UINT32),
            max_input_tokens=request.max_input_tokens or longest,
            max_total_tokens=total,
        )

    async def Health(self, request: tgi.HealthRequest, context: object) -> tgi.HealthResponse:
        if not self._shard.is_ready:
            raise not_ready(self._shard)
        return tgi.HealthResponse()

    async def Prefill(self, request: tgi.PrefillRequest, context: object) -> tgi.PrefillResponse:
        began_ns, serving = time.monotonic_ns(), await self._serving()
        batch_id, requests = request.batch.id, request.batch.requests
        limits = serving.model.engine.limits
        if request.HasField("cached_batch"):
            raise invalid("Batches join in Decode here. Leave out `cached_batch`.")
        if not requests or len({each.id for each in requests}) < len(requests):
            raise invalid("A batch needs at least one request, each with its own id.")
        if batch_id == PROBE_ID and self._is_full(serving):
            await self.Health(tgi.HealthRequest(), context)
            return tgi.PrefillResponse()  # a shard that is full of work is not a sick one
        self._check_room(limits, len(requests))

        # A batch that will end with this call needs no name, so probes can overlap.
        lasts = any(each.stopping_parameters.max_new_tokens > 1 for each in requests)
        if lasts and batch_id in self._own_batches():
            raise Abort(
                StatusCode.ALREADY_EXISTS,
                f"You already hold a batch {batch_id}. Clear it, or choose another id.",
            )
        batch = Lockstep(serving.batches, CALLER.get().batches)
        batch.name = (self._version, batch_id) if lasts else None
        reply = tgi.PrefillResponse()
        try:
            with ExitStack() as leases:
                for each in {batch, *self._own_batches().values()}:
                    leases.enter_context(each.lease_held())
                await self._admit(serving, batch, requests)
                await self._step(limits, batch, reply)
        except BaseException:  # refused, or the caller has gone
            batch.close()
            raise
        reply.total_ns = time.monotonic_ns() - began_ns
        return reply

    async def Decode(self, request: tgi.DecodeRequest, context: object) -> tgi.DecodeResponse:
        began_ns, limits = time.monotonic_ns(), (await self._serving()).model.engine.limits
        if not request.batches:
            raise invalid("Decode needs at least one batch.")
        batch_ids = dict.fromkeys(each.id for each in request.batches)
        batch, *others = map(self._batch, batch_ids)
        reply = tgi.DecodeResponse()
        if others:
            request_ids = [each for joining in (batch, *others) for each in joining.streams]
            if len(set(request_ids)) < len(request_ids):
                raise invalid("These batches cannot join, as they share a request id.")
            for other in others:
                batch.absorb(other)
            reply.concat_ns = time.monotonic_ns() - began_ns
        with batch.lease_held():
            await self._step(limits, batch, reply)
        reply.total_ns = time.monotonic_ns() - began_ns
        return reply

    async def FilterBatch(
        self, request: tgi.FilterBatchRequest, context: object
    ) -> tgi.FilterBatchResponse:
        limits, batch = (await self._serving()).model.engine.limits, self._batch(request.batch_id)
        limit_list("request_ids", request.request_ids, MAX_DROP_IDS)
        batch.drop(batch.streams.keys() - request.request_ids)
        return tgi.FilterBatchResponse(batch=self._remainder(limits, batch))

    def _check_room(self, limits: Limits, count: int) -> None:
        """Refuse what no waiting would cure: a caller's batches stand still while it waits."""
        num_slots = self._num_slots(limits)
        if count > (free := self._num_free_slots(limits)):
            raise Abort(
                StatusCode.RESOURCE_EXHAUSTED,
                f"The batch has {count} request(s), but you have room for {free} of the "
                f"{num_slots} that the shard's --max-batch-size and --max-requests-per-caller "
                f"allow. Start the router with --max-batch-size {num_slots}.",
            )
        CALLER.get().require_room_for_batch()

    async def _admit(
        self, serving: Serving, batch: Lockstep, requests: Sequence[tgi.Request]
    ) -> None:
        caller, num_outside = CALLER.get(), len(requests)

        async def enter(read: list[tuple[pb.Request, Reply]]) -> None:
            nonlocal num_outside
            for message, reply in read:
                await self._native.wait_for_room(batch, message, reply)
                num_outside -= 1
                caller.num_streams -= 1

        caller.num_streams += num_outside  # so that its other calls cannot spend the same room
        patience_s = self._shard.config.batch_lease
        try:
            # The wait must end: two such callers that fill the shard would wait for each other.
            await asyncio.wait_for(enter(await self._read(serving, requests)), patience_s)
        except asyncio.TimeoutError:
            cause = f"Other requests have kept the shard full for {patience_s:g} s."
            raise too_many(cause) from None
        finally:
            caller.num_streams -= num_outside

    async def _read(
        self, serving: Serving, requests: Sequence[tgi.Request]
    ) -> list[tuple[pb.Request, Reply]]:
        caller, read = CALLER.get(), []
        for request in requests:
            try:
                message = await caller.in_thread(translate, request, self._version, serving.model)
                read.append((message, await read_request(message, serving, caller)))
            except RequestError as error:
                raise about(request.id, error) from None
        return read

    async def _step(
        self, limits: Limits, batch: Lockstep, reply: tgi.PrefillResponse | tgi.DecodeResponse
    ) -> None:
        """Write each request's next token into `reply`."""
        began_ns = time.monotonic_ns()
        await batch.wait_for_all()
        reply.forward_ns = time.monotonic_ns() - began_ns
        if not batch.is_open:
            raise Abort(StatusCode.ABORTED, "Another call of yours has ended the batch.")
        try:
            reply.generations.extend(batch.take_turns())
        finally:
            if remainder := self._remainder(limits, batch):
                reply.batch.CopyFrom(remainder)
        reply.decode_ns = time.monotonic_ns() - began_ns - reply.forward_ns

    def _remainder(self, limits: Limits, batch: Lockstep) -> tgi.CachedBatch | None:
        """What is left of the batch, which closes if that is nothing."""
        batch.renew()
        if not batch.streams:
            batch.close()
        if not (batch.name and batch.streams):
            return None
        # TGI's router budgets in tokens. With a floor on each request, a full batch spends all.
        capacity = limits.assured_tokens
        floor = -(-capacity // self._num_slots(limits))
        blocks = (blocks_for(s.most_tokens, limits.block_size) for s in batch.streams.values())
        held = (count * capacity // limits.num_blocks_each for count in blocks)
        return tgi.CachedBatch(
            id=batch.name[1],
            request_ids=list(batch.streams),
            size=len(batch.streams),
            max_tokens=min(sum(max(floor, each) for each in held), MAX_UINT32),
            current_tokens=len(batch.streams),
        )

    def _own_batches(self) -> dict[int, Lockstep]:
        """Ids are easy to guess, so they are looked up only among the caller's own."""
        return {
            batch.name[1]: batch
            for batch in CALLER.get().batches.values()
            if isinstance(batch, Lockstep) and batch.name and batch.name[0] == self._version
        }

    def _batch(self, batch_id: int) -> Lockstep:
        if (batch := self._own_batches().get(batch_id)) is None:
            raise Abort(
                StatusCode.NOT_FOUND,
                f"You hold no batch {batch_id}: it ended, joined another or was cleared, its lease "
                "ran out, or the shard restarted.",
            )
        batch.renew()
        return batch

    def _num_slots(self, limits: Limits) -> int:
        """How many requests one caller may have."""
        return min(limits.max_batch_size, self._shard.config.requests_per_caller)

    def _num_free_slots(self, limits: Limits) -> int:
        held = sum(len(batch.streams) for batch in self._own_batches().values())
        return min(self._num_slots(limits) - held, CALLER.get().free_requests)

    def _is_full(self, serving: Serving) -> bool:
        load = (engine := serving.model.engine).load()
        return min(self._num_free_slots(engine.limits), load.free_requests, load.free_tokens) <= 0

    async def _serving(self) -> Serving:
        """It waits, since TGI takes a socket as a sign of readiness, and never retries."""
        await self._shard.settled.wait()
        return require_serving(self._shard)
