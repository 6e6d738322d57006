"""The ops, computed by the C kernels. kernels/panel.h explains how numbers are laid out."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.ops.cpu.calls import Caller
from shardline_shard.ops.cpu.library import (
    DTYPE_CODES,
    ActivationStruct,
    CacheStruct,
    Kernel,
    NormStruct,
    StepStruct,
    address,
)
from shardline_shard.ops.cpu.matrices import Matrix, Store
from shardline_shard.ops.cpu.memory import zeroed_pages
from shardline_shard.ops.interface import INT8_GROUP, KV, Activation, Heads, Norm, num_groups


@dataclass(frozen=True)
class Cache:
    num_blocks: int
    keys: Tensor
    values: Tensor


Step = tuple[object, ...]  # the memory that the one StepStruct points into


def _norm_struct(norm: Norm) -> NormStruct:
    addresses = address(norm.weight), address(norm.bias)
    return NormStruct(*addresses, norm.weight.numel(), norm.centred, norm.eps, norm.update_scale)


class CpuOps:
    """The kernels take contiguous float32 activations, which is all that these ops ever return."""

    batch_invariant = True

    def __init__(
        self,
        library: ctypes.CDLL,
        name: str,
        dtype: torch.dtype,
        threads: int,
        *,
        quantise: bool = False,
    ) -> None:
        self.name = name
        self.block_size: int = library.panel_width()
        self._tile_rows: int = library.tile_rows()
        self._caller = Caller(library, threads)
        self._step = StepStruct()  # refilled for each step, so that recorded calls can point to it
        self._dtype = dtype
        self._quantise = quantise
        self._threads = threads
        self._store = Store(library, threads)

    def vector(self, values: Tensor, *, is_split: bool = False) -> Tensor:
        return values

    def matrix(
        self,
        parts: Iterable[Tensor],
        shape: tuple[int, int],
        bias: Tensor | None,
        *,
        delicate: bool = False,
        is_split: bool = True,
        stacked: int = 0,
    ) -> Matrix:
        dtype = torch.int8 if self._quantise and not delicate else self._dtype
        return self._store.matrix(parts, shape, bias, dtype)

    def paged(self, state: Paged, num_blocks: int) -> Cache:
        row = state.kv_heads * num_blocks * self.block_size * self._dtype.itemsize
        dims = state.head_dim, state.head_dim + -state.head_dim % self.block_size
        return Cache(num_blocks, *(zeroed_pages(row * dim, huge=False) for dim in dims))

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        tiles, blocks, row = array("i"), array("i"), 0
        for span in plan:
            # This many tokens fill whole tiles, however many query heads share a KV head.
            for position in range(span.start, span.end, self._tile_rows):
                count = min(self._tile_rows, span.end - position)
                tiles.extend((row, count, position, len(blocks)))
                row += count
            blocks.extend(span.tables[0])

        # An odd number of panels, so that the rows of scores do not compete for one cache set.
        stride = (blocks_for(max(span.end for span in plan), self.block_size) | 1) * self.block_size
        scores = torch.empty(self._threads, self._tile_rows, stride)
        step = self._step
        step.spans, step.num_spans = tiles.buffer_info()[0], len(tiles) // 4
        step.blocks = blocks.buffer_info()[0]
        step.rotations, step.tokens = address(rotations), row
        step.rotated_pairs = 0 if rotations is None else rotations.shape[3]
        step.scores, step.score_stride = scores.data_ptr(), stride
        return tiles, blocks, scores, rotations

    def replay(self, function: Callable[[Tensor, Step], Tensor], x: Tensor, step: Step) -> Tensor:
        return self._caller.replay(lambda own_x: function(own_x, step), x, key=function)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        assert all(0 <= i < table.struct.columns for i in ids.tolist())
        ids = ids.long().contiguous()
        return self._caller.call(Kernel.EMBED, table.struct, ids, table.struct.depth)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        struct, rounded = matrix.struct, None
        assert x.shape[1] == struct.depth
        if (
            struct.scales
        ):  # room for x as int16, with its scales and outliers: see kernels/integers.h
            width = num_groups(struct.depth) * (INT8_GROUP // 2 + 1 + 3) + 2
            rounded = self._caller.empty(len(x), width)
        return self._caller.call(Kernel.LINEAR, struct, x, struct.columns, address(rounded))

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        struct = _norm_struct(norm)
        assert residual.shape[1] == struct.width
        out = self._caller.call(Kernel.ADD_NORM, struct, residual, struct.width, address(update))
        return residual, out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        struct = ActivationStruct(activation.value, x.shape[1] // (2 if gated else 1), gated)
        return self._caller.call(Kernel.ACTIVATE, struct, x, struct.width)

    def attention(
        self, qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm] | None, kv: KV, step: Step
    ) -> Tensor:
        struct = CacheStruct(
            keys=kv.cache.keys.data_ptr(),
            values=kv.cache.values.data_ptr(),
            dtype=DTYPE_CODES[self._dtype],
            num_blocks=kv.cache.num_blocks,
            heads=heads.heads,
            kv_heads=heads.kv_heads,
            head_dim=heads.head_dim,
            rope=heads.rope or 0,
            window=heads.window or 2**62,
            scale=heads.scale,
            soft_cap=heads.soft_cap or 0,
        )
        if norms:
            struct.query_norm, struct.key_norm = map(_norm_struct, norms)
        extra = ctypes.addressof(self._step)
        return self._caller.call(
            Kernel.ATTENTION, struct, qkv, struct.heads * struct.head_dim, extra
        )
