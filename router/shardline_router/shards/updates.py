"""Keep all shards on one catalog: what updates have changed since they were started.

Each shard keeps the last that it was given, so a router that starts, or that shares its shards with
another, learns it from them.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from grpc import StatusCode
from grpc.aio import AioRpcError

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import Unavailable, UpdateRefused
from shardline_router.shards.batch import CALL_TIMEOUT_S, RemoteBatch
from shardline_router.shards.joining import OtherModel

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_S = 10  # for a version that a shard could not load
MOST_ADAPTERS = 1024  # as in shard.proto
REFUSALS = (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION, StatusCode.UNIMPLEMENTED)


@dataclass(eq=False)
class Member:
    """A shard that is ready, whether or not its weights allow it to serve."""

    address: str
    stub: "ShardAsyncStub"
    boot_id: str
    model_id: str
    first_adapters: Sequence[str]  # of --lora-adapters
    batch: RemoteBatch | None = None
    refusals: dict[str, tuple[float, str]] = field(default_factory=dict)  # by id: when, and why


class Updates:
    def __init__(self) -> None:
        self.members: set[Member] = set()
        self._catalog = pb.Catalog()
        self._one_at_a_time = asyncio.Lock()

    def weights_for(self, model_id: str) -> str:
        """The id of those that have replaced this model's own, if any have."""
        return self._catalog.weights.id * (model_id in (self._catalog.replaces or [model_id]))

    async def load_adapter(self, name: str, path: str, require_free: Callable[[], None]) -> str:
        """Returns the version's id, as does the next. Raises RouterError, and then none has it."""
        async with self._one_at_a_time:
            require_free()
            if len({name, *self._catalog.adapters}) > MOST_ADAPTERS:
                raise UpdateRefused(f"There are {MOST_ADAPTERS} adapters, the limit. Unload one.")
            version = await self._stage(pb.StageRequest(path=path, is_adapter=True))
            await self._publish(lambda catalog: catalog.adapters[name].CopyFrom(version))
            return version.id

    async def load_weights(self, path: str) -> str:
        async with self._one_at_a_time:
            model_ids = sorted({member.model_id for member in self.members})
            version = await self._stage(pb.StageRequest(path=path))

            def change(catalog: pb.Catalog) -> None:
                catalog.weights.CopyFrom(version)
                catalog.replaces[:] = model_ids

            await self._publish(change)
            return version.id

    async def unload_adapter(self, name: str) -> None:
        def change(catalog: pb.Catalog) -> None:
            catalog.adapters[name].Clear()
            if not any(name in member.first_adapters for member in self.members):
                del catalog.adapters[name]

        async with self._one_at_a_time:
            await self._publish(change)

    async def reset_prefix_caches(self) -> None:
        await self._on_all(lambda stub: stub.ResetPrefixCache(pb.Empty(), timeout=CALL_TIMEOUT_S))

    async def catch_up(self, member: Member, model: pb.Model) -> pb.Model:
        """Raises OtherModel if it cannot have the weights. An adapter that it lacks is logged."""
        self._adopt(model.catalog)
        catalog, stub = self._catalog, member.stub
        if is_behind := model.catalog.number < catalog.number:
            has_weights = self.weights_for(model.id) in ("", *model.held_versions)
            if not has_weights and (why := await _restore(member, catalog.weights, False)):
                raise OtherModel(f"it cannot load the weights that the others were given. {why}")
            try:
                model = await stub.Publish(catalog, timeout=CALL_TIMEOUT_S)
            except AioRpcError as error:
                if error.code() in REFUSALS:
                    raise OtherModel(f"it cannot take updates. {error.details()}") from None
                if error.code() is not StatusCode.ABORTED:  # as when an update has overtaken this
                    raise
        held = {"", *model.held_versions}
        lacking = {name: own for name, own in catalog.adapters.items() if own.id not in held}
        for version in lacking.values():
            await _restore(member, version, True)
        if is_behind or lacking:
            model = (await stub.Describe(pb.DescribeRequest(), timeout=CALL_TIMEOUT_S)).model
        return model

    async def follow(self, member: Member, batch: RemoteBatch) -> None:
        """For ever, or raises why the shard cannot be used."""
        while True:
            batch.has_changed.clear()
            described = await member.stub.Describe(pb.DescribeRequest(), timeout=CALL_TIMEOUT_S)
            batch.adopt(described.model)
            batch.adopt(await self.catch_up(member, described.model))
            delay_s = RETRY_S if member.refusals else 10**6
            timer = asyncio.get_running_loop().call_later(delay_s, batch.has_changed.set)
            try:
                await batch.has_changed.wait()
            finally:
                timer.cancel()

    def _adopt(self, catalog: pb.Catalog) -> None:
        if catalog.number > self._catalog.number:
            self._catalog = catalog
            for member in self.members:
                if member.batch:
                    member.batch.has_changed.set()

    async def _stage(self, request: pb.StageRequest) -> pb.Version:
        first, *others = await self._on_all(lambda stub: stub.Stage(request))
        if any(other.id != first.id for other in others):
            raise UpdateRefused(
                f"The shards find different versions in {request.path}. It is still being written, "
                "or their hosts have different files there."
            )
        return first

    async def _publish(self, change: Callable[[pb.Catalog], object]) -> None:
        """A shard that misses it catches up before it takes another request."""
        (catalog := pb.Catalog()).CopyFrom(self._catalog)
        change(catalog)
        # By the clock, so that a router which has seen none of the others' still comes after them.
        catalog.number = max(catalog.number + 1, time.time_ns() // 1000)
        members = self._staying()
        calls = (member.stub.Publish(catalog, timeout=CALL_TIMEOUT_S) for member in members)
        replies = await asyncio.gather(*calls, return_exceptions=True)
        if not any(isinstance(reply, pb.Model) for reply in replies):
            _raise_first(zip(members, replies, strict=True))
        self._adopt(catalog)
        for member, reply in zip(members, replies, strict=True):
            if member.batch and isinstance(reply, pb.Model):
                member.batch.adopt(reply)

    async def _on_all(self, call: Callable[["ShardAsyncStub"], Awaitable[T]]) -> list[T]:
        members = self._staying()
        replies = await asyncio.gather(*(call(m.stub) for m in members), return_exceptions=True)
        _raise_first(zip(members, replies, strict=True))
        return [reply for reply in replies if not isinstance(reply, BaseException)]

    def _staying(self) -> list[Member]:
        if members := [m for m in self.members if not (m.batch and m.batch.room.is_draining)]:
            return members
        raise Unavailable("no shard is ready.")


async def _restore(member: Member, version: pb.Version, is_adapter: bool) -> str:
    """Why it cannot be loaded, or nothing."""
    tried_at, known = member.refusals.get(version.id, (-RETRY_S, ""))
    if time.monotonic() - tried_at < RETRY_S:
        return known
    try:
        await member.stub.Stage(
            pb.StageRequest(path=version.path, is_adapter=is_adapter, id=version.id)
        )
    except AioRpcError as error:
        if error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
            raise
        member.refusals[version.id] = time.monotonic(), (why := str(error.details()))
        if is_adapter and why != known:
            log.warning("The shard at %s goes without an adapter: %r", member.address, why)
        return why
    member.refusals.pop(version.id, None)
    return ""


def _raise_first(replies: Iterable[tuple[Member, object]]) -> None:
    for member, reply in replies:
        if isinstance(reply, AioRpcError):
            if reply.code() is StatusCode.INVALID_ARGUMENT:
                raise UpdateRefused(reply.details())
            kind = Unavailable if reply.code() is StatusCode.UNAVAILABLE else UpdateRefused
            raise kind(f"Nothing has changed. The shard at {member.address}: {reply.details()}")
        if isinstance(reply, BaseException):
            raise reply
