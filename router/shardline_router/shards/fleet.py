"""Keep a connection to each shard, and learn the model from the first that is ready."""

import asyncio
import logging
from typing import TYPE_CHECKING

import grpc
from tokenizers import Tokenizer

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_router.config import RouterConfig
from shardline_router.errors import CannotStart, GenerationFailed
from shardline_router.model import ServedModel
from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.template import ChatTemplate
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import ShardLost
from shardline_router.shards.batch import CALL_TIMEOUT_S, RemoteBatch

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

log = logging.getLogger(__name__)

RETRY_S = 0.2
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),  # a proxy that is set for the Hub is not the way to a shard
]


class Fleet:
    def __init__(self, config: RouterConfig, dispatcher: Dispatcher) -> None:
        self.model: ServedModel | None = None
        self._config = config
        self._dispatcher = dispatcher
        self._joining = asyncio.Lock()

    async def run(self) -> None:
        """Ends only by raising CannotStart, if the first shard contradicts our settings."""
        await asyncio.gather(*map(self._keep_connected, self._config.shard))

    async def _keep_connected(self, address: str) -> None:
        reported, lost = None, None
        async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            stub = ShardStub(channel)
            while True:
                try:
                    batch = await self._join(address, stub)
                except (grpc.aio.AioRpcError, ShardLost) as error:
                    why = self._why_not(address, error)
                    if why and why != reported:
                        log.warning("Cannot use the shard at %s: %s", address, why)
                    elif reported is None:
                        log.info("Waiting for the shard at %s", address)
                    reported = why
                else:
                    if lost:  # the shard may only have stalled, and still hold those requests
                        await lost.close()
                    await self._use(lost := batch)
                await asyncio.sleep(RETRY_S)

    def _why_not(self, address: str, error: grpc.aio.AioRpcError | ShardLost) -> str:
        """Empty for a shard that is only not up yet."""
        if isinstance(error, ShardLost):
            return str(error)
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION and self.model is None:
            raise CannotStart(f"The shard at {address} refuses our limits: {error.details()}")
        return "" if error.code() == grpc.StatusCode.UNAVAILABLE else str(error.details())

    async def _use(self, batch: RemoteBatch) -> None:
        assert self.model is not None
        log.info("Ready: serving %s from the shard at %s", self.model.id, batch.address)
        try:
            await self._dispatcher.use(batch)
        except ShardLost as error:
            log.warning("Lost the shard at %s: %s", batch.address, error)

    async def _join(self, address: str, stub: "ShardAsyncStub") -> RemoteBatch:
        # Describe is polled, because a Warmup that waits would not notice a shard that freezes.
        described = await stub.Describe(pb.DescribeRequest(), timeout=CALL_TIMEOUT_S)
        if described.status.phase != pb.PHASE_READY:
            raise ShardLost(described.detail if described.status.phase == pb.PHASE_FAILED else "")
        async with self._joining:
            in_use = self.model if self._dispatcher.lanes else None
            if in_use and described.model.fingerprint != in_use.fingerprint:
                raise ShardLost(f"it serves {described.model.id}, not the same model as the others")
            limits = in_use or self._config
            wanted = pb.WarmupRequest(
                max_input_tokens=limits.max_input_tokens, max_total_tokens=limits.max_total_tokens
            )
            warmup = await stub.Warmup(wanted, timeout=CALL_TIMEOUT_S)
            model = in_use or await self._learn_model(stub, warmup)
            batch = RemoteBatch(address, stub, warmup)
            await batch.prefill({})
            if self.model and self.model.fingerprint != model.fingerprint:
                self._dispatcher.fail_all(
                    GenerationFailed("the shard came back with another model.")
                )
            self.model = model
            return batch

    async def _learn_model(self, stub: "ShardAsyncStub", warmup: pb.WarmupResponse) -> ServedModel:
        model, limits, config = warmup.model, warmup.limits, self._config
        if self.model and self.model.fingerprint == model.fingerprint:
            encoder = self.model.encoder
        else:
            chunks = stub.Tokenizer(pb.TokenizerRequest(), timeout=6 * CALL_TIMEOUT_S)
            data = b"".join([chunk.data async for chunk in chunks])
            encoder = Encoder(await asyncio.to_thread(Tokenizer.from_buffer, data))
        total = config.max_total_tokens or limits.max_total_tokens
        return ServedModel(
            id=model.id,
            sha=model.sha or None,
            pipeline_tag=model.pipeline_tag or None,
            fingerprint=model.fingerprint,
            dtype=model.dtype,
            device=model.device,
            vocab_size=model.vocab_size,
            max_input_tokens=config.max_input_tokens or min(limits.max_input_tokens, total - 1),
            max_total_tokens=total,
            self_check=pb.SelfCheck.Name(model.self_check).removeprefix("SELF_CHECK_").lower(),
            decisions=[
                {"topic": d.topic, "value": d.value, "source": d.source} for d in model.decisions
            ],
            encoder=encoder,
            template=ChatTemplate(model.chat_template or None, dict(model.special_tokens)),
        )
