"""The ops with fixed shapes, no sort and no 64-bit number, to be traced into graphs.

Where one process drives several devices, each split matrix has a leading axis with an entry for
each of them, and so has all that is computed from one until it is summed. Nothing else mixes that
axis, so a compiler that shards it needs no collective but the sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.kinds import STATIC_BLOCK_SIZE as BLOCK_SIZE
from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.ops import plain, plain_attention, rounding
from shardline_shard.ops.codes import floats
from shardline_shard.ops.interface import (
    KV,
    Activation,
    DeltaHeads,
    Heads,
    Norm,
    Norms,
    Parts,
    Routing,
    Step,
    Vector,
    WideNorm,
)
from shardline_shard.ops.packing import WHOLE_ROW, Packing
from shardline_shard.ops.plain_matrix import Matrix, tensors_of
from shardline_shard.ops.plain_recurrent import delta_terms
from shardline_shard.ops.static import attention, recurrent
from shardline_shard.ops.static.store import HostStore, Region, Store

GATHER_PASSES = 3  # at worst, a gathered matrix is read, written and read again

# With one scale for each output, the product reads the codes themselves.
INT8 = Packing("int8", WHOLE_ROW, "float32")

Select = Callable[[Tensor], Tensor]


class StaticOps(plain.PlainOps):
    """What it hands the decoder are the store's handles, which it looks up again in each op."""

    name = "static shapes"
    block_size = BLOCK_SIZE

    def __init__(
        self,
        store: Store,
        dtype: torch.dtype,
        num_devices: int,
        quantise: bool,
        least_pool_bytes: int,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dtype, quantise=quantise, kv_dtype=kv_dtype)
        self._store = store
        self._num_devices = num_devices
        self._least_pool_bytes = least_pool_bytes
        self._regions: list[Region] = []
        self._unsummed: tuple[Tensor, Tensor, Matrix] | None = None  # see `weighted_sum`

    def vector(self, values: Tensor, *, is_split: bool = False) -> Tensor:
        if is_split and self._num_devices > 1:
            return self._store.add_weight(values.unflatten(0, (self._num_devices, -1)), 0)
        return self._store.add_weight(values)

    def matrix(
        self,
        parts: Parts,
        shape: tuple[int, int],
        bias: Tensor | None,
        *,
        delicate: bool = False,
        in_layer: bool = False,
        is_split: bool = True,
        stacked: int = 0,
        packing: Packing | None = None,
    ) -> Matrix:
        def add(values: Tensor) -> Tensor:
            if stacked:
                count = stacked * (self._num_devices if is_split else 1)
                values = values.unflatten(0, (count, -1))
            return self.vector(values, is_split=is_split)

        if self._quantise and in_layer and not (delicate or packing):
            parts, packing = (rounding.rounded(part, INT8) for part in floats(parts)), INT8
        bias = None if bias is None else bias[:, None]
        whole = super().matrix(parts, shape, bias, delicate=delicate, packing=packing)
        return replace(whole.map(add), stacked=stacked)

    def blank(self, stacked: int, shape: tuple[int, int], *, is_split: bool) -> Matrix:
        count = stacked * (self._num_devices if is_split else 1)
        zeros = torch.zeros(count, *shape, dtype=self._dtype)
        return Matrix(self.vector(zeros, is_split=is_split), stacked=stacked)

    def write(self, target: Matrix | Tensor, first: int, values: Tensor) -> None:
        whole = self._store.changing(*tensors_of(target)).view(len(values), -1, *values.shape[2:])
        whole[:, first : first + values.shape[1]] = values

    def on_host(self) -> "StaticOps":
        return StaticOps(HostStore(), self._dtype, self._num_devices, self._quantise, 0)

    def exchange(self, own: Matrix | Tensor, spare: Matrix | Tensor) -> None:
        for handle, values in zip(tensors_of(own), tensors_of(spare), strict=True):
            self._store.exchange(handle, values)

    def paged(self, state: Paged, num_blocks: int) -> Any:
        shape = num_blocks * BLOCK_SIZE, self._num_devices * state.kv_heads * state.head_dim
        keys_and_values = [Region(shape, self._kv_dtype) for _ in range(2 - state.is_latent)]
        self._regions += keys_and_values
        return keys_and_values

    def slots(self, shape: tuple[int, ...], num_slots: int) -> Any:
        """The last is the spare one."""
        shape = num_slots, self._num_devices * shape[0], *shape[1:]
        self._regions.append(region := Region(shape, torch.float32))
        return region

    def allocate(self) -> None:
        """Once all layers have asked for their state."""
        self._store.add_pools(self._regions, self._least_pool_bytes * self._num_devices)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        raise TypeError("A graph gets its step as tensors.")

    def rows(self, vector: Tensor, ids: Tensor) -> Tensor:
        return super().rows(self._store[vector], ids)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return self._rows(table, lambda values: values.index_select(-2, ids)).float()

    def linear(self, x: Tensor, matrix: Matrix, select: Select = lambda all: all) -> Tensor:
        packing, scales = matrix.packing, None
        is_bare = packing and packing.kind == "int8" and packing.group >= matrix.inputs
        is_bare = (
            is_bare and matrix.zeros is None and matrix.gains is None and matrix.groups is None
        )
        if is_bare and self._dtype != torch.float16:  # which the sums of codes would overflow
            weight = select(self._store[matrix.weight]).to(self._dtype)
            scales = self._held(matrix.scales)
        else:
            weight = self._rows(matrix, select)
        x = x.to(self._dtype).expand(*weight.shape[:-2], -1, -1)
        out = (x @ weight.transpose(-1, -2)).float()
        if scales is not None:
            out = out * select(scales).float().transpose(-1, -2)
        if matrix.bias is None:
            return out
        return out + select(self._store[matrix.bias]).transpose(-1, -2)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        rows = x.unflatten(-1, (stack.stacked, -1)).transpose(-3, -2)
        return self.linear(rows, stack).transpose(-3, -2).flatten(-2)

    def affine(self, x: Tensor, scale: Vector, shifts: Vector) -> Tensor:
        return super().affine(x, self._held(scale), self._held(shifts))

    def mean_squares(self, x: Tensor, norm: WideNorm) -> Tensor:
        return super().mean_squares(x, replace(norm, heads=self._store[norm.heads]))

    def wide_norm(self, x: Tensor, mean_squares: Tensor, norm: WideNorm) -> Tensor:
        norm = replace(norm, weight=self._store[norm.weight], heads=self._store[norm.heads])
        return super().wide_norm(x, mean_squares, norm)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        return super().add_norm(residual, update, self._bound(norm))

    def attention(
        self, qkv: Tensor, heads: Heads, norms: Norms, kv: KV, step: Step, sinks: Vector = None
    ) -> Tensor:
        table, positions = step.tables[kv.table], step.positions.flatten()
        norms, rows = [*map(self._bound, norms or ())], self._by_device(qkv)
        query, *new = plain_attention.prepare(rows, heads, norms, step.rotations, positions)
        new = plain_attention.storable(heads, new, self._kv_dtype)
        for region, rows in zip(kv.cache, new, strict=False):
            self._store.write(region, table.places, rows.transpose(0, 1).flatten(1))
        held = [self._fetch(region, heads, table.blocks[0]) for region in kv.cache]
        values = held[0][..., : heads.latent] if heads.latent else held[1]
        query, sinks = query.to(self._dtype), self._held(sinks)
        out = attention.attend(heads, query, held[0], values, step, table, sinks)
        return out.reshape(*qkv.shape[:-1], -1)

    def route(
        self, scores: Tensor, routing: Routing, bias: Vector = None, gains: Vector = None
    ) -> tuple[Tensor, Tensor]:
        """Unless gathering is cheaper, each expert has a column, with -1 where it is not chosen."""
        shares, left = plain.shares_and_merits(scores, routing, self._held(bias))
        experts = torch.arange(routing.count, dtype=torch.float32, device=scores.device)
        picks = []
        for _ in range(routing.chosen):
            _, pick, left = plain.take_best(left)
            picks.append(pick)
        chosen = torch.cat(picks, 1)
        is_other = chosen[:, :, None] != experts  # [tokens, chosen, experts]
        is_passed_over = is_other.float().amin(1) > 0
        weights = plain.routed_weights(shares.masked_fill(is_passed_over, 0), routing)
        weights = weights if gains is None else weights * self._store[gains]
        if GATHER_PASSES * len(scores) * routing.chosen <= routing.count:
            return chosen.int(), weights[:, None].expand_as(is_other).masked_fill(is_other, 0).sum(
                2
            )
        return experts.expand_as(left).masked_fill(is_passed_over, -1).int(), weights

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        rows = x.unflatten(-2, (len(chosen), -1))  # [..., tokens, 1 or k, inputs]
        is_dense, is_shared = chosen.shape[1] == stack.stacked, rows.shape[-2] == 1
        if not is_dense:
            rows = rows.expand(*rows.shape[:-2], chosen.shape[1], -1).flatten(-3, -2)[..., None, :]
            picks = chosen.flatten().masked_fill(chosen.flatten() < 0, 0)
            out = self.linear(rows, stack, lambda values: values.index_select(-3, picks))
        elif is_shared:
            out = self.linear(x, stack, lambda values: values.flatten(-3, -2))
            out = out.unflatten(-1, (stack.stacked, -1))
        else:
            out = self.linear(rows.transpose(-3, -2), stack).transpose(-3, -2)
        out = out.flatten(-3, -2).masked_fill(chosen.reshape(-1, 1) < 0, 0)
        if is_dense and not is_shared and stack.bias is None and len(chosen) > x.shape[-1]:
            self._unsummed = out, rows, stack
        return out

    def add_low_rank(
        self, out: Tensor, x: Tensor, down: Matrix, up: Matrix, chosen: Tensor
    ) -> Tensor:
        """Several rows go through all the slots, which is cheaper than a copy of one for each."""
        if len(chosen) == 1:
            return super().add_low_rank(out, x, down, up, chosen)
        slots = torch.arange(down.stacked, dtype=torch.int32, device=chosen.device)
        each = slots.expand(len(chosen), -1).masked_fill(chosen != slots, -1)
        parts = self.grouped_linear(self.grouped_linear(x, down, each), up, each)
        return out + self.weighted_sum(parts, (each >= 0).float())

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        """Every expert's output for every token could take gigabytes. So where `x` is that, and
        outweighs the experts, one product sums over them too, and `x` drops out of the graph."""
        unsummed, self._unsummed = self._unsummed, None
        if unsummed is None or unsummed[0] is not x:
            return super().weighted_sum(x, weights)
        rows, stack = (unsummed[1] * weights[..., None]).to(self._dtype), self._rows(unsummed[2])
        # Not einsum, which torch-xla lowers with no regard for the precision.
        return (rows.flatten(-2) @ stack.transpose(-1, -2).flatten(-3, -2)).float()

    def convolve(
        self, x: Tensor, taps: Tensor, activation: Activation, history: Any, step: Step
    ) -> Tensor:
        before = self._recall(history, step)
        out, after = recurrent.convolve(self._by_device(x), self._store[taps], before, step)
        self._store.write(history, step.chains[1], after)
        return self.activate(out.reshape(x.shape), activation, gated=False)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaHeads,
        rates: Sequence[Tensor],
        memory: Any,
        step: Step,
    ) -> Tensor:
        rates = [self._store[rate] for rate in rates]
        shape = self._num_devices, qkv.shape[-2], heads.value_heads, -1
        terms = [term.reshape(shape) for term in delta_terms(qkv, gates, heads, rates)]
        out, after = recurrent.delta_rule(terms, self._recall(memory, step), step, not rates[2:])
        if rates[2:]:
            out = out + terms[2] * rates[2].reshape(self._num_devices, 1, -1, 1)
        self._store.write(memory, step.chains[1], after)
        return out.reshape(*qkv.shape[:-1], -1)

    def _recall(self, region: Region, step: Step) -> Tensor:
        state = self._store.read(region, step.chains[0])
        is_new = step.chains[0] == region.shape[0] - 1
        return state.masked_fill(is_new.view(-1, *[1] * (state.ndim - 1)), 0)

    def _fetch(self, region: Region, heads: Heads, blocks: Tensor) -> Tensor:
        """[devices, blocks, tokens in each, kv_heads, head_dim]"""
        pool, blocks = self._store[region.pool], blocks + region.first // BLOCK_SIZE
        pages = pool.view(-1, BLOCK_SIZE, pool.shape[1]).index_select(0, blocks).to(self._dtype)
        return pages.view(*pages.shape[:2], self._num_devices, heads.kv_heads, -1).permute(
            2, 0, 1, 3, 4
        )

    def _by_device(self, x: Tensor) -> Tensor:
        return x.reshape(self._num_devices, *x.shape[-2:])

    def _bound(self, norm: Norm) -> Norm:
        return replace(norm, weight=self._store[norm.weight], bias=self._held(norm.bias))

    def _held(self, handle: Vector) -> Vector:
        return None if handle is None else self._store[handle]

    def _rows(self, matrix: Matrix, select: Select = lambda all: all) -> Tensor:
        own = replace(matrix, bias=None).map(lambda handle: select(self._store[handle]))
        return own.widen().to(self._dtype) if own.packing else own.weight
