"""One step of the decoder as a pure function of tensors, and the tensors that a step gives it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.group import Group
from shardline_shard.base.limits import Limits, blocks_for
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.executors.static.buckets import BLOCK_SIZE, SPARE_BLOCKS, Bucket, buckets_for
from shardline_shard.executors.static.sampling import NUM_UNFILTERED, SamplerGraph
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.lora.slots import Lora
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.block_tables import BlockTables
from shardline_shard.ops.spans import Spans
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.scalars import TypedScalars
from shardline_shard.ops.static.step import Layout, Step, Table
from shardline_shard.ops.static.store import Store
from shardline_shard.sampling.sampler import Settings

# All the integers and all the floats, since each transfer costs. Any others are on the device.
Inputs = Sequence[Tensor]
FED_RUNS = (
    2  # of the step before, whose choices a graph takes: as a rule its decode and its prefill
)
GREEDY = np.array([Settings()[:NUM_UNFILTERED]])


class StackedGroup(Group):
    """All the devices of one process. The compiler turns these into collectives."""

    def __init__(
        self, num_devices: int, dtype: torch.dtype, replicate: Callable[[Tensor], Tensor]
    ) -> None:
        self.share = Share(0, num_devices)
        self._dtype, self._replicate = dtype, replicate

    def all_reduce(self, x: Tensor, is_exact: bool = False) -> Tensor:
        return (x if is_exact else x.to(self._dtype)).sum(0).float()

    def gather(self, x: Tensor) -> Tensor:
        # Left split, the logits would cost a collective for each of the sampler's sums.
        return self._replicate(x.to(self._dtype)).transpose(0, 1).flatten(1).float()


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
        ranks = torch.tensor([[share.rank] for share in shares], dtype=torch.float32)
        self._ranks = store.add_weight(ranks, 0) if len(shares) > 1 else store.add_weight(ranks[0])
        self._table_size = shares[0].of(spec.vocab_size).size
        self.windows = spec.states().windows
        self._spare_block, self._spare_slot = limits.num_blocks, limits.num_slots
        self._spelled_mask = store.add_weight(spelled_mask[None])
        self.most_rows = max(bucket.rows for bucket in buckets_for(limits))
        self.most_drafts = limits.max_draft_tokens
        self._sampler = SamplerGraph(spelled_mask, spec.vocab_size, self.most_rows)
        width = blocks_for(limits.max_total_tokens, BLOCK_SIZE)
        self._tables = BlockTables((len(self.windows), self.most_rows, width), BLOCK_SIZE)
        sizes = limits.num_blocks + SPARE_BLOCKS, limits.num_slots + 1
        self._decoder = Decoder(spec, ops, weights, lora, group, *sizes)
        ops.allocate()

    def of(self, bucket: Bucket) -> "Graph | SamplerGraph":
        return self._sampler if bucket.stage else self

    def inputs(self, bucket: Bucket) -> Inputs:
        """Examples, which are all padding."""
        earlier = (torch.zeros(self.most_rows, 3) for _ in range(FED_RUNS))
        return [*self.packed(bucket, layout_of(Spans.of([]), bucket)), *earlier]

    def packed(
        self, bucket: Bucket, layout: Layout, settings: NDArray[np.float64] | None = None
    ) -> Inputs:
        """A negative id is -1 less a row of the choices that follow these two, end to end."""
        integers, floats = self._arrays(bucket, layout)
        if settings is not None:
            floats[-1] = settings[:, :NUM_UNFILTERED]
        return (
            torch.from_numpy(np.concatenate(integers, axis=None, dtype=np.int32)),
            torch.from_numpy(np.concatenate(floats, axis=None, dtype=np.float32)),
        )

    def run(
        self, bucket: Bucket, weights: Sequence[Tensor], caches: Sequence[Tensor], inputs: Inputs
    ) -> list[Tensor]:
        """The new caches, then each row's choice, then its logits.

        XLA pairs donated arguments with results in order. In any other, it would copy the caches.
        """
        like = self._arrays(bucket, layout_of(Spans.of([]), bucket))
        ids, positions, last, spans, chains, *rest = _unpack(inputs[0], like[0])
        *turns, settings = _unpack(inputs[1], like[1])
        adapters = rest.pop()[:, None] if self._lora else None
        tables = [Table(*rest[at : at + 2]) for at in range(0, len(rest), 2)]
        grid = positions.view(bucket.rows, bucket.tokens)
        step = Step(grid, last, spans, chains, tables, turns[0].transpose(0, 1) if turns else None)
        decoder, store, kept = self._decoder, self.store, None
        with store.binding(weights, caches), TypedScalars():
            x = decoder.embed(*self._look_up(ids, torch.cat([*inputs[2:]])[:, 0]), positions)
            if bucket.tokens > 1:
                rows = torch.arange(bucket.rows, dtype=torch.int32, device=last.device)
                kept = rows * bucket.tokens + last
            states = decoder.run_layers(x, step, kept, adapters)
            if adapters is not None and kept is not None:
                adapters = adapters.index_select(0, kept)
            logits = decoder.logits(states, adapters)
            choices, _ = self._sampler.choose(logits, logits, store[self._spelled_mask], settings)
            return [*(store[handle] for handle in store.caches), choices, logits]

    def _look_up(self, ids: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row in a rank's part of the table, and whether it is this rank's."""
        chosen = earlier.index_select(0, (-1 - ids).masked_fill(ids >= 0, 0))
        whole = self._decoder.group.broadcast(torch.where(ids < 0, chosen, ids.float()))
        whole = whole.masked_fill(~(whole < self.spec.vocab_size), 0)  # a faulty row's
        owners = ((whole + 0.5) / self._table_size).floor()
        return (whole - owners * self._table_size).int(), owners == self.store[self._ranks]

    def _arrays(
        self, bucket: Bucket, layout: Layout
    ) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """The integers, and the floats."""
        spans = layout.spans
        integers = [layout.spread(spans.token_ids), layout.spread(spans.positions)]
        integers += layout.last, layout.owners, layout.chains(self._spare_slot)
        rows, _ = self._tables.update(spans)
        for blocks, window in zip(self._tables.blocks, self.windows, strict=True):
            integers += layout.table(blocks, rows, window, bucket.blocks, self._spare_block)
        if self._lora:
            slots = np.array(self._lora.slots([span.adapter for span in spans]), np.int32)
            integers.append(layout.spread(slots.repeat(spans.counts), -1))
        turns = rotations(self.spec.ropes, spans)
        floats = [] if turns is None else [layout.spread(turns.numpy().swapaxes(0, 1))]
        return integers, [*floats, GREEDY.repeat(bucket.rows, 0)]


def layout_of(spans: Spans, bucket: Bucket) -> Layout:
    return Layout(spans, bucket.rows, bucket.tokens)


def _unpack(packed: Tensor, like: Sequence[NDArray[Any]]) -> list[Tensor]:
    end = 0
    return [packed[end : (end := end + each.size)].view(each.shape) for each in like]
