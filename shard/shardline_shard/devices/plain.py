"""The ops in plain torch: the readable reference, and what any CPU without our kernels runs.

Weights and KV are stored in the chosen dtype, but all arithmetic is float32: on most CPUs torch's
16-bit products are several times slower.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.devices.ops import HeadShape, Norm
from shardline_shard.engine.plan import Chunk
from shardline_shard.model.rope import Rotation
from shardline_shard.model.spec import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
}

WIDENED_VALUES = 2**20  # how much of a matrix is held as float32 at a time


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    shape: HeadShape
    scale: float


@dataclass(frozen=True)
class Step:
    positions: list[Tensor]  # for each chunk, of the tokens it computes
    contexts: list[Tensor]  # for each chunk, the slots of all its tokens so far
    slots: Tensor  # [tokens]
    rotation: Rotation | None  # of these tokens


class PlainOps:
    name = "plain torch"
    block_size = 16
    batch_invariant = False

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def matrix(
        self, parts: Iterable[Tensor], shape: tuple[int, int], bias: Tensor | None
    ) -> Matrix:
        weight, row = torch.empty(shape, dtype=self._dtype), 0
        for part in parts:
            weight[row : row + len(part)] = part
            row += len(part)
        return Matrix(weight, bias)

    def block_bytes(self, shape: HeadShape) -> int:
        return 2 * self.block_size * shape.kv_heads * shape.head_dim * self._dtype.itemsize

    def cache(self, shape: HeadShape, num_blocks: int, scale: float) -> Cache:
        size = (2, num_blocks * self.block_size, shape.kv_heads, shape.head_dim)
        keys, values = torch.empty(size, dtype=self._dtype)
        return Cache(keys, values, shape, scale)

    def step(self, plan: Sequence[Chunk], rotation: Rotation | None) -> Step:
        positions, contexts, offsets = [], [], torch.arange(self.block_size)
        for chunk in plan:
            slots = torch.tensor(chunk.blocks)[:, None] * self.block_size + offsets
            contexts.append(slots.flatten()[: chunk.end])
            positions.append(torch.arange(chunk.start, chunk.end))
        written = torch.cat([slots[new] for slots, new in zip(contexts, positions, strict=True)])
        if rotation is not None:
            rotation = Rotation(*(table[torch.cat(positions), None] for table in rotation))
        return Step(positions, contexts, written, rotation)

    def replay(self, function: Callable[[Tensor, Step], Tensor], x: Tensor, step: Step) -> Tensor:
        return function(x, step)

    def embed(self, table: Matrix, ids: Sequence[int]) -> Tensor:
        return table.weight[torch.tensor(ids)].float()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        stretches = matrix.weight.split(max(1, WIDENED_VALUES // x.shape[1]))
        out = torch.cat([F.linear(x, stretch.float()) for stretch in stretches], dim=1)
        return out if matrix.bias is None else out + matrix.bias

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        x = residual = residual if update is None else residual + update
        if norm.centred:
            x = x - x.mean(dim=1, keepdim=True)
        variance = x.square().mean(dim=1, keepdim=True)
        # An overflow here would scale the row to zeros, which look like an answer.
        variance = variance.masked_fill(variance.isinf(), torch.nan)
        x = x * torch.rsqrt(variance + norm.eps) * norm.weight
        return residual, x if norm.bias is None else x + norm.bias

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.chunk(2, dim=1)
        return ACTIVATIONS[activation](gate) * up

    def attention(self, qkv: Tensor, cache: Cache, step: Step) -> Tensor:
        shape = cache.shape
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        query, key, value = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if step.rotation is not None:
            query, key = _rotate(query, step.rotation), _rotate(key, step.rotation)
        cache.keys[step.slots] = key.to(self._dtype)
        cache.values[step.slots] = value.to(self._dtype)

        queries = query.split([len(positions) for positions in step.positions])
        chunks = zip(queries, step.positions, step.contexts, strict=True)
        return torch.cat([_attend(cache, *chunk) for chunk in chunks])


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=-1), rotation
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _attend(cache: Cache, query: Tensor, positions: Tensor, context: Tensor) -> Tensor:
    """One sequence. t: new token, c: context token, k: KV head, g: its query heads, d: dimension"""
    shape = cache.shape
    query = query.reshape(len(query), shape.kv_heads, -1, shape.head_dim)
    scores = torch.einsum("tkgd,ckd->kgtc", query * cache.scale, cache.keys[context].float())
    unseen = torch.arange(len(context)) > positions[:, None]
    weights = scores.masked_fill(unseen, -torch.inf).softmax(dim=-1)
    return torch.einsum("kgtc,ckd->tkgd", weights, cache.values[context].float()).flatten(1)
