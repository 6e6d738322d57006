"""One step of the decoder as a pure function of tensors, and the tensors that a step gives it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.group import Group
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Span
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.executors.static.buckets import SPARE_BLOCKS, Bucket
from shardline_shard.executors.static.sampling import NUM_UNFILTERED, SamplerGraph, choose
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.lora.slots import Lora
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.recurrent import chains
from shardline_shard.ops.static.scalars import TypedScalars
from shardline_shard.ops.static.step import Step, Table, table_arrays
from shardline_shard.ops.static.store import Store
from shardline_shard.sampling.sampler import Settings

# All the integers and all the floats, since each transfer costs. Any others are on the device.
Inputs = Sequence[Tensor]


class StackedGroup(Group):
    """All the devices of one process. The compiler turns these into collectives."""

    def __init__(self, num_devices: int, replicate: Callable[[Tensor], Tensor]) -> None:
        self.share = Share(0, num_devices)
        self._replicate = replicate

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.sum(0)

    def gather(self, x: Tensor) -> Tensor:
        # Left split, the logits would cost a collective for each of the sampler's sums.
        return self._replicate(x).transpose(0, 1).flatten(1)


class Graph:
    def __init__(
        self,
        spec: ModelSpec,
        store: Store,
        ops: StaticOps,
        weights: Mapping[str, Any],
        shares: Sequence[Share],
        group: Group,
        limits: Limits,
        spelled_mask: Tensor,
        lora: Lora | None = None,
    ) -> None:
        """`group` has the collectives inside the graph."""
        self.spec = spec
        self.store = store
        self._lora = lora
        ranks = torch.tensor([[share.rank] for share in shares], dtype=torch.int32)
        self._ranks = store.add_weight(ranks, 0) if len(shares) > 1 else store.add_weight(ranks[0])
        self._table_size = shares[0].of(spec.vocab_size).size
        self._windows = spec.states().windows
        self._spare_block, self._spare_slot = limits.num_blocks, limits.num_slots
        self._spelled_mask = store.add_weight(spelled_mask[None])
        self._sampler = SamplerGraph(spelled_mask, spec.vocab_size)
        sizes = limits.num_blocks + SPARE_BLOCKS, limits.num_slots + 1
        self._decoder = Decoder(spec, ops, weights, lora, group, *sizes)
        ops.allocate()

    def of(self, bucket: Bucket) -> "Graph | SamplerGraph":
        return self._sampler if bucket.stage else self

    def inputs(
        self, bucket: Bucket, spans: Sequence[Span] = (), draws: Sequence[Settings] = ()
    ) -> Inputs:
        """The spans, padded to the bucket. Padding is token 0 at position 0."""
        integers, floats = self._integers(bucket, spans), self._floats(bucket, spans, draws)
        return (
            torch.from_numpy(np.concatenate(integers, axis=None, dtype=np.int32)),
            torch.from_numpy(np.concatenate(floats, axis=None, dtype=np.float32)),
        )

    def run(
        self, bucket: Bucket, weights: Sequence[Tensor], caches: Sequence[Tensor], inputs: Inputs
    ) -> list[Tensor]:
        """The new caches, then each sequence's choice, then its logits.

        XLA pairs donated arguments with results in order. In any other, it would copy the caches.
        """
        owners, ids, positions, last, slots, *rest = _unpack(inputs[0], self._integers(bucket, ()))
        turns, draws = _unpack(inputs[1], self._floats(bucket, (), ()))
        adapters = rest.pop() if self._lora else None
        tables = [Table(*rest[at : at + 3]) for at in range(0, len(rest), 3)]
        step = Step(positions, last, slots, tables, turns)
        decoder, store = self._decoder, self.store
        with store.binding(weights, caches), TypedScalars():
            x = decoder.embed(ids, owners == store[self._ranks], positions.flatten())
            states = decoder.run_layers(x, step, last if bucket.tokens > 1 else None, adapters)
            logits = decoder.logits(states, None if adapters is None else adapters[: len(states)])
            choices, _ = choose(logits, logits, store[self._spelled_mask], draws)
            return [*(store[handle] for handle in store.caches), choices, logits]

    def _integers(self, bucket: Bucket, spans: Sequence[Span]) -> list[NDArray[Any]]:
        ids, positions = np.zeros((2, bucket.sequences, bucket.tokens), np.int32)
        count = len(spans[0].token_ids) if spans else 1
        for row, span in enumerate(spans):
            ids[row, :count], positions[row, :count] = span.token_ids, range(span.start, span.end)
        arrays = [*np.divmod(ids.ravel(), self._table_size), positions, np.array([count - 1])]
        arrays.append(chains(spans if self._spare_slot else (), bucket.sequences, self._spare_slot))
        shape = bucket.sequences, bucket.tokens, bucket.blocks
        for table, window in enumerate(self._windows):
            arrays += table_arrays(spans, table, window, shape, self._spare_block)
        if self._lora:
            slots = np.full((bucket.sequences, bucket.tokens), -1)
            slots[: len(spans)].T[:] = self._lora.slots([span.adapter for span in spans])
            arrays.append(slots.reshape(-1, 1))
        return arrays

    def _floats(
        self, bucket: Bucket, spans: Sequence[Span], draws: Sequence[Settings]
    ) -> list[NDArray[Any]]:
        ropes, count = self.spec.ropes, bucket.sequences * bucket.tokens
        shape = (len(ropes), count, 2, max(r.dim for r in ropes) // 2) if ropes else (1, 1)
        turns = np.zeros(shape, np.float32)
        if spans and (real := rotations(ropes, spans)) is not None:
            turns[:, : real.shape[1]] = real.numpy()  # padding comes after all tokens
        padded = [*draws, *[Settings()] * (bucket.sequences - len(draws))]
        return [turns, np.array(padded)[:, :NUM_UNFILTERED]]


def _unpack(packed: Tensor, like: Sequence[NDArray[Any]]) -> list[Tensor]:
    end = 0
    return [packed[end : (end := end + each.size)].view(each.shape) for each in like]
