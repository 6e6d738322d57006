"""The ops on a GPU: Triton kernels where there are any, and otherwise torch.

Products take and give the model's dtype. The residual stream and the norms are float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.model.layers.attention import Attention
from shardline_shard.ops import plain
from shardline_shard.ops.gpu.graphs import Graphs, Layers
from shardline_shard.ops.gpu.steps import BLOCK_SIZE, Step
from shardline_shard.ops.interface import Activation, Norm
from shardline_shard.ops.plain import Cache, Matrix, PlainOps

if TYPE_CHECKING:
    from shardline_shard.ops.gpu.launches import Kernels

WIDENED_VALUES = 2**24  # how much of an int8 matrix is held as floats at a time, without its kernel


class GpuOps:
    block_size = BLOCK_SIZE
    batch_invariant = False
    static_shapes = False

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kernels: "Kernels | None",
        *,
        quantise: bool = False,
        plain_attention: bool = False,
    ) -> None:
        self.has_plain_attention = plain_attention or kernels is None
        self.name = "Triton" + " with plain attention" * plain_attention
        if kernels is None:
            self.name = "plain torch"
        self.graphs: Graphs | None = None
        self._device = device
        self._dtype = dtype
        self._kernels = kernels
        self._plain = PlainOps(dtype, quantise=quantise, device=device)
        self._int8_kinds: dict[tuple[tuple[int, int], bool], Matrix] = {}

    def compile_products(self) -> None:
        """No step at start-up could give each expert each number of rows."""
        if self._kernels:
            for matrix in self._int8_kinds.values():
                self._kernels.compile_int8(matrix)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device)

    def matrix(
        self,
        parts: Iterable[Tensor],
        shape: tuple[int, int],
        bias: Tensor | None,
        *,
        delicate: bool = False,
    ) -> Matrix:
        bias = None if bias is None else bias.to(self._device, self._dtype)
        matrix = self._plain.matrix(parts, shape, bias, delicate=delicate)
        if matrix.scales is not None:
            self._int8_kinds[shape, bias is None] = matrix
        return matrix

    def block_bytes(self, attention: Attention) -> int:
        return self._plain.block_bytes(attention)

    def cache(
        self, attention: Attention, num_blocks: int, head_norms: tuple[Norm, Norm] | None
    ) -> Cache:
        return self._plain.cache(attention, num_blocks, head_norms)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        return Step(plan, rotations, self._device)

    def replay(self, function: Layers, x: Tensor, step: Step) -> Tensor:
        return self.graphs.run(function, x, step) if self.graphs else function(x, step)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.rows(ids.to(self._device))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = x.to(self._dtype)
        if matrix.scales is None:
            return F.linear(x, matrix.weight, matrix.bias)
        if self._kernels and self._kernels.suits_int8(len(x)):
            return self._kernels.int8_linear(x, matrix)
        count = max(1, WIDENED_VALUES // x.shape[1])
        stretches = (slice(at, at + count) for at in range(0, len(matrix.weight), count))
        out = torch.cat([F.linear(x, matrix.rows(s).to(self._dtype)) for s in stretches], dim=1)
        return out if matrix.bias is None else out + matrix.bias

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        if self._kernels and len(residual):
            return self._kernels.add_norm(residual, update, norm)
        update = None if update is None else update.float()
        residual, x = self._plain.add_norm(residual.float(), update, norm)
        return residual, x.to(self._dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return self._plain.activate(x, activation, gated)

    def attention(self, qkv: Tensor, cache: Cache, step: Step) -> Tensor:
        spec = cache.attention
        if cache.head_norms:
            heads = qkv.view(len(qkv), -1, spec.head_dim)
            query, key, _ = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
            for own, norm in zip((query, key), cache.head_norms, strict=True):
                own.copy_(self.add_norm(own.flatten(0, 1), None, norm)[1].view_as(own))
        if self._kernels and not self.has_plain_attention:
            return self._kernels.attention(qkv, cache, step)

        at = step.addresses()
        query = plain.store(qkv.float(), replace(cache, head_norms=None), at.slots, at.rotations)
        out = query.new_empty(len(qkv), spec.heads * spec.head_dim)
        for each in step.bundles(spec):
            out[each.rows] = plain.attend(cache, query[each.rows], each.positions, each.context)
        return out.to(self._dtype)
