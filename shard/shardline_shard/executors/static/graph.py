"""One step of the decoder as a pure function of tensors, and the tensors that a step gives it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline_shard.base.group import Group
from shardline_shard.base.plan import Span
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.executors.static import sampling
from shardline_shard.executors.static.buckets import BLOCK_SIZE, SPARE_BLOCKS, Bucket
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Weights
from shardline_shard.ops.plain import Matrix
from shardline_shard.ops.static.ops import StaticOps, Step
from shardline_shard.ops.static.scalars import TypedScalars
from shardline_shard.ops.static.store import Store

Inputs = tuple[Tensor, Tensor]  # all the integers and all the floats, since each transfer costs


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
        weights: Weights[Matrix],
        shares: Sequence[Share],
        group: Group,
        num_blocks: int,
        is_spelled: Tensor,
    ) -> None:
        """`group` has the collectives inside the graph."""
        self.spec = spec
        self.store = store
        ranks = torch.tensor([[share.rank] for share in shares], dtype=torch.int32)
        self._ranks = store.add_weight(ranks, 0) if len(shares) > 1 else store.add_weight(ranks[0])
        self._table_size = shares[0].of(spec.vocab_size).size
        self._spare_block = num_blocks
        self._is_spelled = store.add_weight(is_spelled)
        self._decoder = Decoder(spec, ops, weights, num_blocks + SPARE_BLOCKS, group)

    def inputs(
        self, bucket: Bucket, spans: Sequence[Span] = (), draws: Sequence[tuple[float, float]] = ()
    ) -> Inputs:
        """The spans, padded to the bucket. Padding is token 0 at position 0 of the spare block."""
        ids, positions = np.zeros((2, bucket.sequences, bucket.tokens), np.int32)
        blocks = np.full((bucket.sequences, bucket.blocks), self._spare_block, np.int32)
        counts = np.zeros((bucket.sequences, 1), np.int32)
        for row, span in enumerate(spans):
            counts[row] = count = len(span.token_ids)
            ids[row, :count], positions[row, :count] = span.token_ids, range(span.start, span.end)
            own = span.blocks[: bucket.blocks]
            blocks[row, : len(own)] = own
        is_real = np.arange(bucket.tokens) < counts
        written = np.take_along_axis(blocks, positions // BLOCK_SIZE, 1)
        slots = np.where(is_real, written, self._spare_block) * BLOCK_SIZE + positions % BLOCK_SIZE
        last = np.maximum(counts[0] - 1, 0)
        integers = *np.divmod(ids, self._table_size), positions, slots, blocks, last

        turns = np.zeros(self._float_shapes(bucket)[0], np.float32)
        if spans and (real := rotations(self.spec.ropes, spans)) is not None:
            turns[:, is_real.ravel()] = real.numpy()
        floats = turns, np.array([*draws, *[sampling.GREEDY] * (bucket.sequences - len(draws))])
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
        owners, ids, positions, slots, blocks, last = _unpack(inputs[0], self._int_shapes(bucket))
        turns, draws = _unpack(inputs[1], self._float_shapes(bucket))
        step = Step(positions, slots, blocks, turns if self.spec.ropes else None)
        decoder, store = self._decoder, self.store
        with store.binding(weights, caches), TypedScalars():
            x = decoder.embed(ids, owners == store[self._ranks], positions.flatten())
            logits = decoder.logits(
                decoder.run_layers(x, step, last if bucket.tokens > 1 else None)
            )
            choices = sampling.choose(logits, draws, store[self._is_spelled])
            return [*(store[handle] for handle in store.caches), choices, logits]

    def _int_shapes(self, bucket: Bucket) -> list[tuple[int, ...]]:
        grid, count = (bucket.sequences, bucket.tokens), bucket.sequences * bucket.tokens
        return [(count,), (count,), grid, (count,), (bucket.sequences, bucket.blocks), (1,)]

    def _float_shapes(self, bucket: Bucket) -> list[tuple[int, ...]]:
        ropes, count = self.spec.ropes, bucket.sequences * bucket.tokens
        turns = (len(ropes), count, 2, ropes[0].dim // 2) if ropes else (1, 1)
        return [turns, (bucket.sequences, 2)]


def _unpack(packed: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    end = 0
    return [packed[end : (end := end + math.prod(shape))].view(shape) for shape in shapes]
