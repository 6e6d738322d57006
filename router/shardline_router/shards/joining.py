"""Learn the model from the first shard that is ready, and let in only those that agree with it.

No lock is held across a call, so a shard that is slow or frozen holds up no other.
"""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from shardline_proto import shard_pb2 as pb
from shardline_router.config import RouterConfig
from shardline_router.errors import GenerationFailed
from shardline_router.model import ServedModel
from shardline_router.prompt.conversation import describe
from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.template import ChatTemplate
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import ShardLost
from shardline_router.shards.batch import CALL_TIMEOUT_S, RemoteBatch

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

log = logging.getLogger(__name__)

HEAD_START_S = 1  # for one shard to send the tokenizer, before the next is asked as well


class OtherModel(ShardLost):
    """The shard does not serve what the others do."""


class Joiner:
    def __init__(self, config: RouterConfig, dispatcher: Dispatcher) -> None:
        self.model: ServedModel | None = None
        self._config = config
        self._dispatcher = dispatcher
        self._next_download_at = 0.0

    @property
    def _in_use(self) -> ServedModel | None:
        return self.model if self._dispatcher.lanes else None

    async def join(self, stub: "ShardAsyncStub", described: pb.DescribeResponse) -> RemoteBatch:
        """Hand the batch to the dispatcher before any await, or another model could get in."""
        encoder = await self._encoder(stub, described.model)
        template = ChatTemplate(
            described.model.chat_template or None, dict(described.model.special_tokens)
        )
        notes = [] if self._in_use else await asyncio.to_thread(describe, template, encoder)
        in_use = self._in_use
        limits = in_use or self._config
        wanted = pb.WarmupRequest(
            max_input_tokens=limits.max_input_tokens, max_total_tokens=limits.max_total_tokens
        )
        self._require_same(described.model)
        warmup = await stub.Warmup(wanted, timeout=CALL_TIMEOUT_S)
        if warmup.status.boot_id != described.status.boot_id:
            raise ShardLost("it has restarted")
        batch = RemoteBatch(stub, warmup, self._dispatcher.metrics, described.counters.steps)
        await batch.prefill({})
        if self._in_use is not in_use:  # what was checked no longer holds, so begin again
            await batch.close()
            raise ShardLost("")
        if self.model and self.model.fingerprint != warmup.model.fingerprint:
            self._dispatcher.fail_all(GenerationFailed("the shard came back with another model."))
        self.model = in_use or self._read_model(warmup, encoder, template, notes)
        self._dispatcher.metrics.set_limits(
            self.model.max_input_tokens, self.model.max_total_tokens
        )
        return batch

    def _require_same(self, model: pb.Model) -> None:
        if self._in_use and self._in_use.fingerprint != model.fingerprint:
            raise OtherModel(f"it serves {model.id}, not the same model as the others")

    async def _encoder(self, stub: "ShardAsyncStub", model: pb.Model) -> Encoder:
        while not (self.model and self.model.fingerprint == model.fingerprint):
            self._require_same(model)
            if time.monotonic() >= self._next_download_at:
                self._next_download_at = time.monotonic() + HEAD_START_S
                chunks = stub.Tokenizer(pb.TokenizerRequest(), timeout=6 * CALL_TIMEOUT_S)
                data = b"".join([chunk.data async for chunk in chunks])
                return Encoder(
                    await asyncio.to_thread(Tokenizer.from_buffer, data),
                    eos_ids=model.eos_token_ids,
                )
            await asyncio.sleep(HEAD_START_S / 50)
        return self.model.encoder

    def _read_model(
        self,
        warmup: pb.WarmupResponse,
        encoder: Encoder,
        template: ChatTemplate,
        notes: list[dict[str, str]],
    ) -> ServedModel:
        model, limits, config = warmup.model, warmup.limits, self._config
        total = config.max_total_tokens or limits.max_total_tokens
        stated = model.sampling_defaults.ListFields() if config.sampling_defaults else ()
        defaults = {field.name: value for field, value in stated}
        for note in notes:
            level = logging.WARNING if note["topic"] == "warning" else logging.INFO
            log.log(level, "%(topic)s: %(value)s [%(source)s]", note)
        if defaults:
            log.info("On /v1, sampling defaults to %s", defaults)
        return ServedModel(
            sampling_defaults=defaults,
            takes_bans=model.capabilities.takes_bans,
            id=model.id,
            names=config.served_model_name or (model.id,),
            sha=model.sha or None,
            pipeline_tag=model.pipeline_tag or None,
            fingerprint=model.fingerprint,
            dtype=model.dtype,
            device=model.device,
            vocab_size=model.vocab_size,
            max_input_tokens=config.max_input_tokens or min(limits.max_input_tokens, total - 1),
            max_total_tokens=total,
            adapters=list(model.adapters),
            self_check=pb.SelfCheck.Name(model.self_check).removeprefix("SELF_CHECK_").lower(),
            decisions=[
                {"topic": d.topic, "value": d.value, "source": d.source} for d in model.decisions
            ]
            + notes,
            encoder=encoder,
            template=template,
        )
