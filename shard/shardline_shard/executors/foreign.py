"""Run a step plan on one of transformers' own models, for a family that has no record.

Each request runs alone, with the cache that the model makes for it. That is slower than padding
them into one batch, but it is right for every architecture, and needs no pad token.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.kinds import Capabilities, with_own_cache
from shardline_shard.base.plan import Chunk, ChunkResult
from shardline_shard.checkpoint.foreign import ForeignModel
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.eager import LOGIT_ROWS
from shardline_shard.executors.gpu.memory import Memory, explaining_exhaustion
from shardline_shard.executors.memory import Needs
from shardline_shard.ops.cpu.select import set_threads
from shardline_shard.ops.gpu.runtime import VENDORS, open_gpu
from shardline_shard.sampling.answers import answer
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.rows import predicting_positions

log = logging.getLogger(__name__)

BLOCK_SIZE = Capabilities.block_size
CACHE_NAMES = ("cache", "past_key_values")  # the second is the older


def load(loading: Loading) -> Device:
    model, reader, config = loading.checkpoint.model, loading.reader, loading.config
    assert isinstance(model, ForeignModel)
    loading.require_host_memory()
    threads = set_threads(config)
    loaded = model.load(reader.tensors, lambda name: reader.whole(name, reader.dtype), reader.dtype)
    reader.close()
    if config.device in VENDORS:
        memory = Memory(gpu := open_gpu(config, 0), config)
        memory.require(loading.checkpoint)
        with explaining_exhaustion(config):
            on_gpu = loaded.to(gpu.device)
            executor = TransformersExecutor(on_gpu, loading.chooser, gpu.runtime.synchronize)
            block_bytes, slot_bytes = executor.state_bytes()
        free_bytes = memory.free_bytes()
        name = f"{config.device} ({gpu.name}, transformers)"
    else:
        executor = TransformersExecutor(loaded, loading.chooser)
        block_bytes, slot_bytes = executor.state_bytes()
        free_bytes = loading.free_host_bytes()
        name = f"cpu (transformers, {threads} threads)"
    can = with_own_cache(config.kind)
    needs = Needs(model.context_length, block_bytes, slot_bytes=slot_bytes)
    return Device(name, executor, can, loading.plan_memory(can, free_bytes, needs))


@dataclass(eq=False)
class Past:
    """What the model remembers of one sequence."""

    cache: dict[str, Any] = field(default_factory=dict)  # as keyword arguments for the model


class TransformersExecutor:
    def __init__(
        self, model: Any, chooser: Chooser, check_device: Callable[[], None] = lambda: None
    ) -> None:
        """`check_device` raises if the device is lost."""
        self._check_device = check_device
        self._model = model
        self._chooser = chooser
        self._arguments = inspect.signature(model.forward).parameters
        self._past_by_block: dict[int, Past] = {}

    @torch.inference_mode()
    def state_bytes(self) -> tuple[int, int]:
        """What a cache grows by with each block, and what it takes besides, found by making two."""

        def size(num_blocks: int) -> int:
            self._forward([0] * BLOCK_SIZE * num_blocks, 0, past := Past(), 1)
            return sum(tensor.nbytes for tensor in _tensors_in(past.cache, set()))

        growth = max(0, size(2) - (first := size(1)))
        fixed = first - growth
        # A cache's own counters are not worth a slot.
        return (max(1, growth), fixed) if fixed > growth / 8 else (max(1, first), 0)

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> list[ChunkResult | RequestError]:
        return [self._run_one(chunk) for chunk in plan]

    def _run_one(self, chunk: Chunk) -> ChunkResult | RequestError:
        past = self._past_by_block[chunk.tables[0][0]] if chunk.start else Past()
        for block in chunk.tables[0][chunk.start // BLOCK_SIZE :]:
            # The engine has given this block away, so its last holder has ended or been preempted.
            if (previous := self._past_by_block.get(block, past)) is not past:
                previous.cache = {}
            self._past_by_block[block] = past

        try:
            count = chunk.end - min(predicting_positions(chunk))
            logits = self._forward(chunk.token_ids[: chunk.end], chunk.start, past, count)
            # The positions are consecutive, and end with the chunk's last.
            [result] = answer(self._chooser, [chunk], logits[-count:].split(LOGIT_ROWS))
        except Exception as error:
            # After a device-side assert or an illegal address, every call to a GPU fails. Asking
            # it tells those from a fault that touched only this request, whatever their wording.
            self._check_device()
            past.cache = {}  # the others may need its memory before its blocks are given away
            log.exception("The model failed on a request")
            return RequestError(ErrorCode.INTERNAL, f"The model failed on this request: {error!r}")
        return result

    def _forward(self, token_ids: Sequence[int], start: int, past: Past, num_rows: int) -> Tensor:
        """At least the last `num_rows` logits. A model with no cache starts again each time."""
        offers = {"use_cache": True, "logits_to_keep": num_rows, "num_logits_to_keep": num_rows}
        options = {name: value for name, value in offers.items() if name in self._arguments}
        new_ids = torch.tensor([token_ids[start if past.cache else 0 :]], device=self._model.device)
        output = self._model(input_ids=new_ids, **options, **past.cache)
        name = next((name for name in CACHE_NAMES if name in output), None)
        past.cache = {name: output[name]} if name else {}
        logits: Tensor = output.logits[0]
        return logits


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for member in value if isinstance(value, list | tuple) else members.values():
        yield from _tensors_in(member, seen)
