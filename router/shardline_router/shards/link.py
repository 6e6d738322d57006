"""Keep trying one address, and serve from the shard there whenever it is ready."""

import asyncio
import logging
from typing import TYPE_CHECKING

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_router.config import RouterConfig
from shardline_router.errors import CannotStart
from shardline_router.model import ServedModel
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import ShardLost, Sighting
from shardline_router.shards.batch import CALL_TIMEOUT_S, RemoteBatch
from shardline_router.shards.channel import explain, is_not_up
from shardline_router.shards.joining import Joiner, OtherModel
from shardline_router.shards.messages import read_versions
from shardline_router.shards.updates import Member, Updates

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

log = logging.getLogger(__name__)

RETRY_S = 0.2
FAREWELL_S = 1  # that a router which is stopping waits for a shard to close its batch
MAX_REASONS = 8  # that are logged for one outage
_STATES = {n: name.removeprefix("PHASE_").lower() for name, n in pb.Phase.items() if n}


class Link:
    def __init__(
        self,
        address: str,
        config: RouterConfig,
        dispatcher: Dispatcher,
        joiner: Joiner,
        updates: Updates,
        claims: dict[str, "Link"],
    ) -> None:
        """`claims` is shared by all links: which of them uses the shard with each boot id."""
        self._address = address
        self._config = config
        self._dispatcher = dispatcher
        self._joiner = joiner
        self._updates = updates
        self._member: Member | None = None
        self._last: ServedModel | None = None  # that was served from here
        self._claims = claims
        self._boot_id = ""
        self._batch: RemoteBatch | None = None  # the latest, whether in use or lost
        self._has_left = False
        self._reasons: set[str] = set()
        self._state = "unreachable"

    def sighting(self) -> Sighting:
        if self._state != "ready" or self._batch is None:
            return Sighting(self._state)
        room = self._batch.room
        return Sighting(
            "draining" if room.is_draining else "stalled" if room.is_stalled else "ready", room
        )

    def leave(self) -> None:
        """Take no new requests. `run` returns when those that the shard has are over."""
        log.info("The shard at %s has left DNS, and gets no new requests", self._address)
        self._has_left = True
        self._release()  # another address may still lead to it
        if self._batch:
            self._dispatcher.retire(self._batch)

    async def run(self, channel: grpc.aio.Channel) -> None:
        async with channel:
            stub = ShardStub(channel)
            while not self._has_left:
                try:
                    await self._serve(stub)
                except (grpc.aio.AioRpcError, ShardLost) as error:
                    if isinstance(error, grpc.aio.AioRpcError):
                        is_refusal = error.code() == grpc.StatusCode.FAILED_PRECONDITION
                        self._state = "refused" if is_refusal else "unreachable"
                    if not isinstance(error, OtherModel):  # an update may yet mend that one
                        self._updates.members.discard(self._member)
                    self._report(self._why_not(error))
                except asyncio.CancelledError:
                    # Other routers may share the shard, and need not wait for a lease to run out.
                    if self._batch:
                        await self._batch.close(FAREWELL_S)
                    raise
                finally:
                    self._release()
                await asyncio.sleep(RETRY_S / 8 if self._state == "checking" else RETRY_S)
            self._updates.members.discard(self._member)

    async def _serve(self, stub: "ShardAsyncStub") -> None:
        # Describe is polled, because a Warmup that waits would not notice a shard that freezes.
        described = await stub.Describe(pb.DescribeRequest(), timeout=CALL_TIMEOUT_S)
        if described.status.phase != pb.PHASE_READY:
            phase = _STATES.get(described.status.phase, "starting")
            self._state = "stalled" if described.status.is_stalled else phase
            raise ShardLost(described.detail if described.status.phase == pb.PHASE_FAILED else "")
        if self._batch:  # the shard may only have stalled, and still hold those requests
            await self._batch.close()
            self._batch = None
        if not await self._claim(described.status.boot_id):
            return
        member = self._enrol(stub, described)
        try:
            model = await self._updates.catch_up(member, described.model)
            self._require_unchanged(model)
            self._batch = member.batch = batch = await self._joiner.join(stub, described, model)
        except OtherModel:
            self._state = "refused"
            if self._last is None or self._last.id != described.model.id:
                self._updates.members.discard(member)
            raise
        if not self._has_left:
            log.info("Ready: serving %s from the shard at %s", described.model.id, self._address)
            self._reasons.clear()
            self._state = "ready"
            following = asyncio.create_task(self._follow(member, batch))
            try:
                await self._dispatcher.use(batch)
            except ShardLost as error:
                self._state = "unreachable"
                if batch.room.is_draining:
                    log.info("The shard at %s has shut down", self._address)
                else:
                    log.warning("Lost the shard at %s: %s", self._address, error)
                return
            finally:
                following.cancel()
                self._updates.members.discard(member)
                self._last, member.batch = batch.model, None
        await batch.close()

    def _enrol(self, stub: "ShardAsyncStub", described: pb.DescribeResponse) -> Member:
        model, boot_id = described.model, described.status.boot_id
        if not (self._member and self._member.boot_id == boot_id):
            self._updates.members.discard(self._member)
            self._member = Member(self._address, stub, boot_id, model.id, model.first_adapters)
        self._updates.members.add(self._member)
        return self._member

    def _require_unchanged(self, model: pb.Model) -> None:
        """Where new weights have a way to be announced, a restart is not that way."""
        config, last = self._config, self._last
        if not (last and last.id == model.id and (config.owns_shards or config.update_root)):
            return
        weights, adapters, _ = read_versions(model)
        own = (name for name in adapters if name not in model.catalog.adapters)
        changed = [
            name for name in own if last.adapters.get(name, adapters[name]) != adapters[name]
        ]
        if weights != (self._updates.weights_for(model.id) or last.weights):
            changed.append(model.id)
        if changed:
            cause = f"it has restarted, and {changed[0]} has been overwritten since it was loaded."
            if not (config.update_root or self._dispatcher.lanes):
                raise CannotStart(
                    f"The shard is not used: {cause} Start again to serve it as it is."
                )
            remedy = "Send an update" if config.update_root else "Restart the server"
            raise OtherModel(f"{cause} {remedy} to serve what is there now.")

    async def _follow(self, member: Member, batch: RemoteBatch) -> None:
        while True:
            try:
                await self._updates.follow(member, batch)
            except OtherModel:
                return self._dispatcher.retire(batch)  # joining again will say why
            except grpc.aio.AioRpcError:
                await asyncio.sleep(RETRY_S)  # the lane finds out whether it is lost

    async def _claim(self, boot_id: str) -> bool:
        """False, once it has let go, if another link has this shard."""
        if other := self._claims.get(boot_id):
            log.info("%s and %s are one shard, which is used once", other._address, self._address)
            self._state = "duplicate"
            while boot_id in self._claims and not self._has_left:  # noqa: ASYNC110
                await asyncio.sleep(RETRY_S)
        if other or self._has_left:
            return False
        self._boot_id, self._claims[boot_id] = boot_id, self
        return True

    def _release(self) -> None:
        if self._claims.get(self._boot_id) is self:
            del self._claims[self._boot_id]

    def _why_not(self, error: grpc.aio.AioRpcError | ShardLost) -> str:
        """Empty for a shard that is only not up yet."""
        if isinstance(error, ShardLost):
            return str(error)
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION and self._joiner.is_first:
            raise CannotStart(f"The shard at {self._address} refuses our limits: {error.details()}")
        return "" if is_not_up(error) else explain(error, self._config)

    def _report(self, why: str) -> None:
        if why in self._reasons or len(self._reasons) >= MAX_REASONS:
            return
        self._reasons.add(why)
        if why:
            log.warning("Cannot use the shard at %s: %s", self._address, why)
        else:
            log.info("Waiting for the shard at %s", self._address)
