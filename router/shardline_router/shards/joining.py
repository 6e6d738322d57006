"""Learn the model from each shard that is ready, and let in only versions of the same one.

No lock is held across a call, so a shard that is slow or frozen holds up no other.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from shardline_proto import shard_pb2 as pb
from shardline_router.config import RouterConfig
from shardline_router.model import ServedModel
from shardline_router.prompt.conversation import describe
from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.template import ChatTemplate
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import ShardLost
from shardline_router.shards.batch import CALL_TIMEOUT_S, RemoteBatch
from shardline_router.shards.messages import read_versions
from shardline_router.shards.models import Models

if TYPE_CHECKING:
    from shardline_proto.shard_pb2_grpc import ShardAsyncStub

log = logging.getLogger(__name__)

HEAD_START_S = 1  # for one shard to send the tokenizer, before the next is asked as well


class OtherModel(ShardLost):
    """The shard does not serve what the others do."""


class Joiner:
    def __init__(self, config: RouterConfig, dispatcher: Dispatcher, models: Models) -> None:
        self._config = config
        self._metrics = dispatcher.metrics
        self._models = models
        self._next_download_at = 0.0
        self._known_ids: set[str] = set()
        self._num_met = itertools.count()

    @property
    def is_first(self) -> bool:
        return self._models.last is None

    async def join(
        self, stub: "ShardAsyncStub", described: pb.DescribeResponse, model: pb.Model
    ) -> RemoteBatch:
        """Hand the batch to the dispatcher before any await, or another model could get in."""
        encoder = await self._encoder(stub, model)
        template = ChatTemplate(model.chat_template or None, dict(model.special_tokens))
        twin = self._twin(model, self._models.in_use)
        notes = [] if twin else await asyncio.to_thread(describe, template, encoder)
        limits = twin or self._config
        wanted = pb.WarmupRequest(
            max_input_tokens=limits.max_input_tokens, max_total_tokens=limits.max_total_tokens
        )
        warmup = await stub.Warmup(wanted, timeout=CALL_TIMEOUT_S)
        if warmup.status.boot_id != described.status.boot_id:
            raise ShardLost("it has restarted")
        own = twin or self._read_model(warmup, encoder, template, notes)
        batch = RemoteBatch(stub, warmup, own, self._metrics, described.counters.steps)
        await batch.prefill({})
        others = self._models.in_use
        if not (twin or self._is_version(model, others)) or (
            not twin and self._twin(model, others)
        ):
            await batch.close()  # what was checked no longer holds, so begin again
            raise ShardLost("")
        if not twin:
            self._announce(batch.model, notes, others)
        self._models.last = batch.model
        self._known_ids.add(model.id)
        self._metrics.set_limits(own.max_input_tokens, own.max_total_tokens)
        return batch

    def _twin(self, model: pb.Model, others: Iterable[ServedModel | None]) -> ServedModel | None:
        """One with the same weights, and so with the same tokenizer and template."""
        weights, *_ = read_versions(model)
        return next((other for other in others if other and other.weights == weights), None)

    def _is_version(self, model: pb.Model, others: Sequence[ServedModel]) -> bool:
        shape = model.family, model.shape
        return not others or any(other.is_version_of(model.id, shape) for other in others)

    async def _encoder(self, stub: "ShardAsyncStub", model: pb.Model) -> Encoder:
        while not (twin := self._twin(model, [*self._models.in_use, self._models.last])):
            if not self._is_version(model, self._models.in_use):
                raise OtherModel(f"it serves {model.id}, not the same model as the others")
            if time.monotonic() >= self._next_download_at:
                self._next_download_at = time.monotonic() + HEAD_START_S
                chunks = stub.Tokenizer(pb.TokenizerRequest(), timeout=6 * CALL_TIMEOUT_S)
                data = b"".join([chunk.data async for chunk in chunks])
                return Encoder(
                    await asyncio.to_thread(Tokenizer.from_buffer, data),
                    eos_ids=model.eos_token_ids,
                )
            await asyncio.sleep(HEAD_START_S / 50)
        return twin.encoder

    def _announce(
        self, model: ServedModel, notes: list[dict[str, str]], others: Sequence[ServedModel]
    ) -> None:
        for note in notes:
            level = logging.WARNING if note["topic"] == "warning" else logging.INFO
            log.log(level, "%(topic)s: %(value)s [%(source)s]", note)
        if model.sampling_defaults:
            log.info("On /v1, sampling defaults to %s", model.sampling_defaults)
        if (last := self._models.last) and last.weights != model.weights:
            log.warning(
                "A shard has version %s of the model, %s version %s",
                model.weights,
                "and shares the requests with" if others else "in place of",
                last.weights,
            )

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
        weights, adapters, _ = read_versions(model)
        return ServedModel(
            sampling_defaults=defaults,
            has_sampler_logprobs=config.logprobs_mode == "processed_logprobs",
            takes_bans=model.capabilities.takes_bans,
            id=model.id,
            names=config.served_model_name or (model.id,),
            known_ids=self._known_ids,
            sha=model.sha or None,
            pipeline_tag=model.pipeline_tag or None,
            dtype=model.dtype,
            device=model.device,
            vocab_size=model.vocab_size,
            max_input_tokens=config.max_input_tokens or min(limits.max_input_tokens, total - 1),
            max_total_tokens=total,
            weights=weights,
            adapters=adapters,
            shape=(model.family, model.shape),
            max_loras=limits.max_loras,
            max_lora_rank=limits.max_lora_rank,
            takes_updates=bool(config.update_root),
            recency=(model.catalog.number, next(self._num_met)),
            self_check=pb.SelfCheck.Name(model.self_check).removeprefix("SELF_CHECK_").lower(),
            decisions=[
                {"topic": d.topic, "value": d.value, "source": d.source} for d in model.decisions
            ]
            + notes,
            encoder=encoder,
            template=template,
        )
