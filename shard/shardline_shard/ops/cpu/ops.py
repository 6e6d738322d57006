"""The ops, computed by the C kernels. kernels/panel.h explains how numbers are laid out."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.ops.cpu import operands
from shardline_shard.ops.cpu.calls import Caller
from shardline_shard.ops.cpu.library import (
    Kernel,
    checked,
    shape_of,
)
from shardline_shard.ops.cpu.matrices import Matrix, Store
from shardline_shard.ops.cpu.memory import zeroed_pages
from shardline_shard.ops.cpu.operands import Cache
from shardline_shard.ops.cpu.recurrent import RecurrentOps
from shardline_shard.ops.cpu.steps import Step
from shardline_shard.ops.interface import (
    KV,
    Activation,
    Heads,
    Norm,
    Norms,
    Parts,
    Routing,
    Vector,
    WideNorm,
)
from shardline_shard.ops.packing import Packing


class CpuOps(RecurrentOps):
    records_torch = False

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
        self._library = library
        self.block_size: int = library.panel_width()
        self._tile_rows: int = library.tile_rows()
        self._grouped_scratch = library.grouped_scratch
        self._caller = Caller(library, threads)
        self._dtype = dtype
        self._quantise = quantise
        self._threads = threads
        self._store = Store(library, threads, rounds_inputs=dtype != torch.float32)

    def vector(self, values: Tensor, *, is_split: bool = False) -> Tensor:
        return values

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
        dtype = torch.int8 if self._quantise and not delicate else self._dtype
        return self._store.matrix(parts, shape, bias, packing or dtype, stacked or 1)

    def blank(self, stacked: int, shape: tuple[int, int], *, is_split: bool) -> Matrix:
        return self._store.blank(stacked, shape, self._dtype)

    def write(self, target: Matrix | Tensor, first: int, values: Tensor) -> None:
        if isinstance(target, Matrix):
            target.write(first, values[0])
        else:
            target[first : first + values.shape[1]] = values[0]

    def on_host(self) -> "CpuOps":
        return CpuOps(self._library, self.name, self._dtype, 1, quantise=self._quantise)

    def exchange(self, own: Matrix | Tensor, spare: Any) -> None:
        self._caller.forget()
        if isinstance(own, Matrix):
            own.exchange(spare)
        else:
            own.data, spare.data = spare.data, own.data

    def paged(self, state: Paged, num_blocks: int) -> Cache:
        row = state.kv_heads * num_blocks * self.block_size * self._dtype.itemsize
        keys, padded = (
            zeroed_pages(row * state.head_dim, huge=False),
            -state.head_dim % self.block_size,
        )
        values = (
            None if state.is_latent else zeroed_pages(row * (state.head_dim + padded), huge=False)
        )
        self._caller.step.num_blocks = max(self._caller.step.num_blocks, num_blocks)
        return Cache(state, self._dtype, num_blocks, keys, values)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        self._caller.step.fill(plan, rotations, self.block_size, self._tile_rows)
        return self._caller.step

    def send(self, integers: Tensor) -> Tensor:
        return integers

    def replay(
        self, function: Callable[..., Tensor], x: Tensor, step: Step, *more: Tensor
    ) -> Tensor:
        return self._caller.replay(lambda x, *rest: function(x, step, *rest), [x, *more], function)

    def rows(self, vector: Tensor, ids: Tensor) -> Tensor:
        return vector.index_select(0, ids)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        ids = checked(ids.long() if ids.dtype is torch.int32 else ids, (len(ids),), torch.long)
        if not all(0 <= i < table.outputs for i in ids.tolist()):
            raise ValueError(f"An id lies outside the table's {table.outputs} rows.")
        return self._caller.call(Kernel.EMBED, table.struct, (len(ids), table.inputs), ids)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.struct.entries > 1:
            raise ValueError("A stack of matrices is for `grouped_linear`.")
        rows = x.shape[0]
        x, scratch = checked(x, (rows, matrix.inputs)), rows * matrix.rounded_width
        shape = rows, matrix.outputs
        return self._caller.call(Kernel.LINEAR, matrix.struct, shape, x, scratch=scratch)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        rows, heads = x.shape[0], stack.struct.entries
        x, shape = checked(x, (rows, heads * stack.inputs)), (rows, heads * stack.outputs)
        size = self._grouped_scratch(ctypes.byref(stack.struct), 1, rows * heads, self._threads)
        kernel = Kernel.LINEAR_BY_HEAD
        return self._caller.call(kernel, stack.struct, shape, x, scratch=size, count=heads)

    def affine(self, x: Tensor, scale: Vector, shifts: Vector) -> Tensor:
        struct = self._caller.once(operands.affine_struct, scale, shifts)
        shape = shape_of(x) if shifts is None else (len(x), len(shifts))
        return self._caller.call(Kernel.AFFINE, struct, shape, checked(x, shape))

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        rows, width = shape_of(x)
        if not 0 <= start < stop <= width:
            raise ValueError(f"Rows of {width} have no columns from {start} to {stop}.")
        x, shape = checked(x, (rows, width)), (rows, stop - start)
        return self._caller.call(Kernel.COLUMNS, None, shape, x, count=width, option=start)

    def join(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        (rows, left), (_, right) = shape_of(x, heads), shape_of(y, heads)
        x, y, shape = checked(x, (rows, left)), checked(y, (rows, right)), (rows, left + right)
        return self._caller.call(Kernel.JOIN, None, shape, x, y, count=heads, option=left // heads)

    def mean_squares(self, x: Tensor, norm: WideNorm) -> Tensor:
        struct = self._caller.once(operands.wide_norm_struct, norm)
        x = checked(x, (len(x), len(norm.weight)))
        return self._caller.call(Kernel.MEAN_SQUARES, struct, (len(x), norm.num_groups), x)

    def wide_norm(self, x: Tensor, mean_squares: Tensor, norm: WideNorm) -> Tensor:
        struct, shape = (
            self._caller.once(operands.wide_norm_struct, norm),
            (len(x), len(norm.weight)),
        )
        means = checked(mean_squares, (len(x), norm.num_groups))
        return self._caller.call(Kernel.WIDE_NORM, struct, shape, checked(x, shape), means)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        shape = shape_of(x)
        return self._caller.call(Kernel.ADD, None, shape, checked(x, shape), checked(y, shape))

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        struct = self._caller.once(operands.norm_struct, norm)
        shape = shape_of(residual, width := struct.width)
        residual = checked(residual, shape)
        update = None if update is None else checked(update, shape)
        return residual, self._caller.call(
            Kernel.ADD_NORM, struct, shape, residual, update, count=shape[1] // width
        )

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        rows, width = shape_of(x, 1 + gated)
        x, shape, kind = checked(x, (rows, width)), (rows, width // (1 + gated)), activation.value
        return self._caller.call(Kernel.ACTIVATE, None, shape, x, count=gated, option=kind)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        shape = shape_of(x, count := shape_of(gates)[1])
        x, gates, kind = checked(x, shape), checked(gates, (shape[0], count)), activation.value
        return self._caller.call(Kernel.GATE, None, shape, x, gates, count=count, option=kind)

    def attention(
        self, qkv: Tensor, heads: Heads, norms: Norms, kv: KV, step: Step, sinks: Vector = None
    ) -> Tensor:
        struct = self._caller.once(operands.cache_struct, heads, *kv, sinks, *norms or ())
        if not 0 <= kv.table < step.num_tables:
            raise ValueError(f"The step has {step.num_tables} block tables, so none is {kv.table}.")
        turned = 2 * min(step.rotated_pairs, heads.pairs or step.rotated_pairs)
        if heads.rope is not None and (
            heads.rope >= step.num_ropes or heads.latent + turned > heads.head_dim
        ):
            raise ValueError(f"The step has no rotations that fit {heads}.")
        qkv = checked(qkv, (step.tokens, struct.all_heads * heads.head_dim))
        shape = step.tokens, heads.heads * heads.value_dim
        size = self._library.attention_scratch(ctypes.byref(struct))
        return self._caller.call(Kernel.ATTENTION, struct, shape, qkv, scratch=size)

    def route(
        self, scores: Tensor, routing: Routing, bias: Vector = None, gains: Vector = None
    ) -> tuple[Tensor, Tensor]:
        struct = self._caller.once(operands.routing_struct, routing, bias, gains)
        shape, count = (len(scores), routing.chosen), routing.count
        scores, chosen = checked(scores, (shape[0], count)), self._caller.empty(*shape, torch.int32)
        return chosen, self._caller.call(Kernel.ROUTE, struct, shape, scores, chosen)

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        tokens, k = shape_of(chosen)
        sharing = k if x.shape[0] == tokens else 1  # choices for each row of x
        x = checked(x, (tokens * k // sharing, stack.inputs))
        chosen, shape = checked(chosen, (tokens, k), torch.int32), (tokens * k, stack.outputs)
        size = self._grouped_scratch(ctypes.byref(stack.struct), sharing, shape[0], self._threads)
        return self._caller.call(
            Kernel.GROUPED_LINEAR, stack.struct, shape, x, chosen, scratch=size, count=sharing
        )

    def add_low_rank(
        self, out: Tensor, x: Tensor, down: Matrix, up: Matrix, chosen: Tensor
    ) -> Tensor:
        if not up.struct.bands or (down.outputs, down.struct.entries) != (
            up.inputs,
            up.struct.entries,
        ):
            raise ValueError("The factors must be two blank stacks that fit one another.")
        inner = self.grouped_linear(x, down, chosen)
        shape, chosen = (len(inner), up.outputs), checked(chosen, shape_of(chosen), torch.int32)
        size = self._grouped_scratch(ctypes.byref(up.struct), 1, shape[0], self._threads)
        return self._caller.call(
            Kernel.ADD_GROUPED,
            up.struct,
            shape,
            inner,
            chosen,
            scratch=size,
            into=checked(out, shape),
        )

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        (tokens, k), width = shape_of(weights), shape_of(x)[1]
        x, weights = checked(x, (tokens * k, width)), checked(weights, (tokens, k))
        return self._caller.call(Kernel.WEIGHTED_SUM, None, (tokens, width), x, weights, count=k)
