"""The ops on a GPU: Triton kernels where there are any, and otherwise torch.

Products take and give the model's dtype. The residual stream, norms and slots are float32.
"""

# The steps that these methods take are the ones that `step` makes, and not any plain one.
# mypy: disable-error-code="override"

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.ops import plain_attention
from shardline_shard.ops.gpu.graphs import Graphs, Layers
from shardline_shard.ops.gpu.steps import BLOCK_SIZE, Step, Tables, places
from shardline_shard.ops.interface import (
    KV,
    Activation,
    DeltaHeads,
    Heads,
    Norm,
    Norms,
    Parts,
    Vector,
)
from shardline_shard.ops.plain import PlainOps
from shardline_shard.ops.plain_matrix import Matrix
from shardline_shard.ops.transfers import send

if TYPE_CHECKING:
    from shardline_shard.ops.gpu.launches import Kernels

WIDENED_VALUES = 2**24  # of a packed matrix, that are held as floats at a time without its kernel


class GpuOps(PlainOps):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kernels: "Kernels | None",
        *,
        quantise: bool = False,
        kv_dtype: torch.dtype | None = None,
        has_plain_attention: bool = False,
    ) -> None:
        super().__init__(dtype, quantise=quantise, kv_dtype=kv_dtype, device=device)
        self.has_plain_attention = has_plain_attention or kernels is None
        if kernels:
            self.name = "Triton" + " with plain attention" * has_plain_attention
        self.graphs: Graphs | None = None
        self.tables = Tables((1, 1, 1), device)  # until the limits are known
        self._device: torch.device
        self.kernels = kernels

    def vector(self, values: Tensor, *, is_split: bool = False) -> Tensor:
        return values.to(self._device)

    def matrix(
        self, parts: Parts, shape: tuple[int, int], bias: Tensor | None, **options: Any
    ) -> Matrix:
        bias = None if bias is None else bias.to(self._device, self._dtype)
        matrix = super().matrix(parts, shape, bias, **options)
        if self.kernels:
            self.kernels.expect(matrix)
        return matrix

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        return Step(plan, rotations, self.tables)

    def send(self, integers: Tensor) -> Tensor:
        return send(integers, self._device)

    def replay(self, function: Layers, x: Tensor, step: Step, *more: Tensor) -> Tensor:
        if self.graphs:
            return self.graphs.run(function, step, [x, *more])
        return function(x, step, *more)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.rows(send(ids, self._device))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = x.to(self._dtype)
        if not matrix.packing:
            return F.linear(x, matrix.weight, matrix.bias)
        if self.kernels and self.kernels.suits_codes(len(x)):
            return self.kernels.linear(x, matrix)
        count = max(1, WIDENED_VALUES // x.shape[1])
        stretches = (slice(at, at + count) for at in range(0, len(matrix.weight), count))
        out = torch.cat([F.linear(x, matrix.rows(s).to(self._dtype)) for s in stretches], dim=1)
        return out if matrix.bias is None else out + matrix.bias

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        product = self.kernels.linear if self.kernels and len(x) else super().grouped_linear
        return product(x.to(self._dtype), stack, chosen)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        return super().linear_by_head(x.to(self._dtype), stack)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return weights.to(x.dtype)[:, None].bmm(x.view(*weights.shape, x.shape[1]))[:, 0]

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        if self.kernels and len(residual):
            return self.kernels.add_norm(residual, update, norm)
        update = None if update is None else update.float()
        residual, x = super().add_norm(residual.float(), update, norm)
        return residual, x.to(self._dtype)

    def attention(
        self, qkv: Tensor, heads: Heads, norms: Norms, kv: KV, step: Step, sinks: Vector = None
    ) -> Tensor:
        if not self.kernels or self.has_plain_attention:
            return self._plain_attention(qkv.float(), heads, norms, kv, step, sinks).to(self._dtype)
        widths = [count * heads.head_dim for count in heads.counts]
        for own, norm in zip(qkv.split(widths, dim=1), norms or (), strict=False):
            own.copy_(self.add_norm(own, None, norm)[1])
        return self.kernels.attention.attention(qkv, heads, kv, step, sinks)

    def _plain_attention(
        self, qkv: Tensor, heads: Heads, norms: Norms, kv: KV, step: Step, sinks: Vector
    ) -> Tensor:
        positions, offsets = step.sent(places)[1].long().unbind(1)
        cache, table = kv.cache, step.tables.blocks[kv.table]

        def slots(offsets: Tensor, positions: Tensor) -> Tensor:
            blocks = table[offsets + positions // BLOCK_SIZE].long()
            return blocks * BLOCK_SIZE + positions % BLOCK_SIZE

        query, *new = plain_attention.prepare(qkv, heads, norms, step.sent_rotations, positions)
        plain_attention.store(heads, cache, slots(offsets, positions), new)
        out = query.new_empty(len(qkv), heads.heads * heads.value_dim)
        for rows, length in step.bundles(heads):
            own, seen = positions[rows], torch.arange(length, device=self._device)[None]
            if heads.window:
                seen = seen + (own[:, :1] + 1 - heads.window).clamp(min=0)
            # A shorter span repeats its last place, since any other may hold NaN.
            context = slots(offsets[rows[:, :1]], seen.minimum(own[:, -1:]))
            age = own[:, :, None] - seen[:, None]
            out[rows] = plain_attention.attend(heads, cache, query[rows], age, context, sinks)
        return out

    def convolve(
        self, x: Tensor, taps: Tensor, activation: Activation, history: Tensor, step: Step
    ) -> Tensor:
        if not self.kernels:
            return super().convolve(x, taps, activation, history, step)
        out = self.kernels.recurrent.convolve(x, taps, history, step)
        return self.activate(out, activation, gated=False)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaHeads,
        rates: Sequence[Tensor],
        memory: Tensor,
        step: Step,
    ) -> Tensor:
        rule = self.kernels.recurrent.delta_rule if self.kernels else super().delta_rule
        return rule(qkv, gates, heads, rates, memory, step)
