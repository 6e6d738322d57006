"""The RPCs of generate.v2 and generate.v3. tgi.proto says what each promises."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn, TypeAlias

from grpc import StatusCode
from grpc.aio import ServicerContext

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_proto import tgi_v2_pb2_grpc, tgi_v3_pb2_grpc
from shardline_shard.base.errors import RequestError
from shardline_shard.base.phases import Phase
from shardline_shard.engine.reply import Reply
from shardline_shard.service.batches import Batch
from shardline_shard.service.callers import MAX_BATCHES
from shardline_shard.service.gate import CALLER, refuse
from shardline_shard.service.lifecycle import Lifecycle, Serving
from shardline_shard.service.messages import error_message
from shardline_shard.service.requests import read_request
from shardline_shard.service.servicer import MAX_DROP_IDS, STATUS_CODES, limit_list
from shardline_shard.service.tgi.lockstep import Lockstep, about
from shardline_shard.service.tgi.messages import MAX_UINT32, batch_message, generation_message
from shardline_shard.service.tgi.requests import translate

PROBE_ID = 2**64 - 1  # of the batch with which TGI's router asks whether the model still runs

Context: TypeAlias = "ServicerContext[Any, Any]"
WaitForRoom = Callable[[Batch, pb.Request, Reply, Context], Awaitable[None]]


class TgiServicer(
    tgi_v2_pb2_grpc.TextGenerationServiceServicer, tgi_v3_pb2_grpc.TextGenerationServiceServicer
):
    def __init__(
        self, shard: Lifecycle, version: int, address: str, wait_for_room: WaitForRoom
    ) -> None:
        """`wait_for_room` admits a request by way of the line in which Generate calls wait."""
        self._shard = shard
        self._version = version
        self._address = address
        self._wait_for_room = wait_for_room

    async def ServiceDiscovery(
        self, request: tgi.ServiceDiscoveryRequest, context: Context
    ) -> tgi.ServiceDiscoveryResponse:
        return tgi.ServiceDiscoveryResponse(urls=[self._address])

    async def ClearCache(
        self, request: tgi.ClearCacheRequest, context: Context
    ) -> tgi.ClearCacheResponse:
        if serving := self._shard.serving:
            for batch_id, batch in self._own_batches().items():
                if batch_id == request.id or not request.HasField("id"):
                    serving.batches.close(batch)
        return tgi.ClearCacheResponse()

    async def Info(self, request: tgi.InfoRequest, context: Context) -> tgi.InfoResponse:
        model = (await self._serving(context)).model
        return tgi.InfoResponse(
            requires_padding=True,
            dtype=model.dtype,
            device_type=model.device,
            attention_impl="paged",
            block_size=1,
        )

    async def Warmup(self, request: tgi.WarmupRequest, context: Context) -> tgi.WarmupResponse:
        serving = await self._serving(context)
        limits = serving.model.engine.limits
        for flag, wanted, own in (
            ("--max-input-tokens", request.max_input_tokens, limits.max_input_tokens),
            ("--max-total-tokens", request.max_total_tokens, limits.max_total_tokens),
            ("--max-batch-size", len(request.batch.requests), self._num_slots(serving)),
        ):
            if wanted > own:
                await context.abort(
                    StatusCode.FAILED_PRECONDITION,
                    f"The warm-up asks for a {flag} of {wanted}, but this shard allows {own}. "
                    f"Start the router with {flag} {own}, or raise the shard's limit.",
                )
        total = request.max_total_tokens or limits.max_total_tokens
        # TGI's router will not start with a longer prompt than it can send in one Prefill.
        longest = min(limits.max_input_tokens, total - 1, request.max_prefill_tokens or total)
        return tgi.WarmupResponse(
            max_supported_total_tokens=min(limits.max_batch_total_tokens, MAX_UINT32),
            max_input_tokens=request.max_input_tokens or longest,
            max_total_tokens=total,
        )

    async def Health(self, request: tgi.HealthRequest, context: Context) -> tgi.HealthResponse:
        if not self._shard.is_ready:
            await self._not_ready(context)
        return tgi.HealthResponse()

    async def Prefill(self, request: tgi.PrefillRequest, context: Context) -> tgi.PrefillResponse:
        began_ns, serving = time.monotonic_ns(), await self._serving(context)
        batch_id, requests = request.batch.id, request.batch.requests
        if request.HasField("cached_batch"):
            await _invalid(context, "Batches join in Decode here. Leave out `cached_batch`.")
        if not requests or len({each.id for each in requests}) < len(requests):
            await _invalid(context, "A batch needs at least one request, each with its own id.")
        if batch_id == PROBE_ID and self._is_full(serving):
            await self.Health(tgi.HealthRequest(), context)
            return tgi.PrefillResponse()  # a shard that is full of work is not a sick one
        await self._check_room(serving, len(requests), context)

        # A batch that will end with this call needs no name, so probes can overlap.
        lasts = any(each.stopping_parameters.max_new_tokens > 1 for each in requests)
        if lasts and batch_id in self._own_batches():
            await context.abort(
                StatusCode.ALREADY_EXISTS,
                f"You already hold a batch {batch_id}. Clear it, or choose another id.",
            )
        batch = serving.batches.open_as(Lockstep, CALLER.get().batches)
        batch.name = (self._version, batch_id) if lasts else None
        reply = tgi.PrefillResponse()
        try:
            with ExitStack() as leases:
                for each in {batch, *self._own_batches().values()}:
                    leases.enter_context(each.lease_held())
                await self._admit(serving, batch, requests, context)
                await self._step(serving, batch, reply, context)
        except BaseException:  # refused, or the caller has gone
            serving.batches.close(batch)
            raise
        reply.total_ns = time.monotonic_ns() - began_ns
        return reply

    async def Decode(self, request: tgi.DecodeRequest, context: Context) -> tgi.DecodeResponse:
        began_ns, serving = time.monotonic_ns(), await self._serving(context)
        if not request.batches:
            await _invalid(context, "Decode needs at least one batch.")
        batch_ids = dict.fromkeys(each.id for each in request.batches)
        batch, *others = [await self._batch(batch_id, context) for batch_id in batch_ids]
        reply = tgi.DecodeResponse()
        if others:
            request_ids = [each for joining in (batch, *others) for each in joining.streams]
            if len(set(request_ids)) < len(request_ids):
                await _invalid(context, "These batches cannot join, as they share a request id.")
            for other in others:
                batch.absorb(other)
                serving.batches.close(other)
            reply.concat_ns = time.monotonic_ns() - began_ns
        with batch.lease_held():
            await self._step(serving, batch, reply, context)
        reply.total_ns = time.monotonic_ns() - began_ns
        return reply

    async def FilterBatch(
        self, request: tgi.FilterBatchRequest, context: Context
    ) -> tgi.FilterBatchResponse:
        serving, batch = await self._serving(context), await self._batch(request.batch_id, context)
        await limit_list(context, "request_ids", request.request_ids, MAX_DROP_IDS)
        batch.drop(batch.streams.keys() - request.request_ids)
        return tgi.FilterBatchResponse(batch=self._remainder(serving, batch))

    async def _check_room(self, serving: Serving, count: int, context: Context) -> None:
        """Refuse what no waiting would cure: a caller's batches stand still while it waits."""
        caller, num_slots = CALLER.get(), self._num_slots(serving)
        if count > (free := self._num_free_slots(serving)):
            await context.abort(
                StatusCode.RESOURCE_EXHAUSTED,
                f"The batch has {count} request(s), but you have room for {free} of the "
                f"{num_slots} that the shard's --max-batch-size and --max-requests-per-caller "
                f"allow. Start the router with --max-batch-size {num_slots}.",
            )
        if len(caller.batches) >= MAX_BATCHES:
            await refuse(context, f"You have {MAX_BATCHES} open batches, the limit.")

    async def _admit(
        self, serving: Serving, batch: Lockstep, requests: Sequence[tgi.Request], context: Context
    ) -> None:
        caller, num_outside = CALLER.get(), len(requests)

        async def enter(read: list[tuple[pb.Request, Reply]]) -> None:
            nonlocal num_outside
            for message, reply in read:
                await self._wait_for_room(batch, message, reply, context)
                num_outside -= 1
                caller.num_streams -= 1

        caller.num_streams += num_outside  # so that its other calls cannot spend the same room
        patience_s = self._shard.config.batch_lease
        try:
            # The wait must end: two such callers that fill the shard would wait for each other.
            await asyncio.wait_for(enter(await self._read(serving, requests)), patience_s)
        except RequestError as error:
            await _fail(context, error)
        except asyncio.TimeoutError:
            await refuse(context, f"Other requests have kept the shard full for {patience_s:g} s.")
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
        self,
        serving: Serving,
        batch: Lockstep,
        reply: tgi.PrefillResponse | tgi.DecodeResponse,
        context: Context,
    ) -> None:
        """Write each request's next token into `reply`."""
        began_ns = time.monotonic_ns()
        await batch.wait_for_all()
        reply.forward_ns = time.monotonic_ns() - began_ns
        if not batch.is_open:
            await context.abort(StatusCode.ABORTED, "Another call of yours has ended the batch.")
        try:
            reply.generations.extend(map(generation_message, batch.take_turns()))
        except RequestError as error:
            self._remainder(serving, batch)
            await _fail(context, error)
        if remainder := self._remainder(serving, batch):
            reply.batch.CopyFrom(remainder)
        reply.decode_ns = time.monotonic_ns() - began_ns - reply.forward_ns

    def _remainder(self, serving: Serving, batch: Lockstep) -> tgi.CachedBatch | None:
        """What is left of the batch, which closes if that is nothing."""
        batch.renew()
        if not batch.streams:
            serving.batches.close(batch)
        return batch_message(batch, serving.model.engine.limits, self._num_slots(serving))

    def _own_batches(self) -> dict[int, Lockstep]:
        """Ids are easy to guess, so they are looked up only among the caller's own."""
        return {
            batch.name[1]: batch
            for batch in CALLER.get().batches
            if isinstance(batch, Lockstep) and batch.name and batch.name[0] == self._version
        }

    async def _batch(self, batch_id: int, context: Context) -> Lockstep:
        if (batch := self._own_batches().get(batch_id)) is None:
            await context.abort(
                StatusCode.NOT_FOUND,
                f"You hold no batch {batch_id}: it ended, joined another or was cleared, its lease "
                "ran out, or the shard restarted.",
            )
        batch.renew()
        return batch

    def _num_slots(self, serving: Serving) -> int:
        """How many requests one caller may have."""
        most = serving.model.engine.limits.max_batch_size
        return min(most, self._shard.config.requests_per_caller)

    def _num_free_slots(self, serving: Serving) -> int:
        held = sum(len(batch.streams) for batch in self._own_batches().values())
        return min(self._num_slots(serving) - held, CALLER.get().free_requests)

    def _is_full(self, serving: Serving) -> bool:
        load = serving.model.engine.load()
        return min(self._num_free_slots(serving), load.free_requests, load.free_tokens) <= 0

    async def _serving(self, context: Context) -> Serving:
        """It waits, since TGI takes a socket as a sign of readiness, and never retries."""
        await self._shard.settled.wait()
        if self._shard.serving is None or self._shard.phase is Phase.FAILED:
            await self._not_ready(context)
        return self._shard.serving

    async def _not_ready(self, context: Context) -> NoReturn:
        phase, detail = self._shard.phase.name.lower(), self._shard.activity
        await context.abort(StatusCode.UNAVAILABLE, f"The shard is not ready ({phase}: {detail})")


async def _invalid(context: Context, message: str) -> NoReturn:
    await context.abort(StatusCode.INVALID_ARGUMENT, message)


async def _fail(context: Context, error: RequestError) -> NoReturn:
    await context.abort(
        STATUS_CODES.get(error_message(error).code, StatusCode.INTERNAL), str(error)
    )
