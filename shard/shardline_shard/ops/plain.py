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

from shardline_shard.base.plan import Span
from shardline_shard.model.layout import num_groups
from shardline_shard.model.spec import Activation, Attention
from shardline_shard.ops import int8
from shardline_shard.ops.interface import Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
    Activation.TANH: torch.tanh,
}

WIDENED_VALUES = 2**20  # how much of a matrix is held as float32 at a time


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # if the weight is int8
    bias: Tensor | None

    def rows(self, which: slice | Tensor) -> Tensor:
        return int8.widen(self.weight[which], None if self.scales is None else self.scales[which])


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    attention: Attention
    head_norms: tuple[Norm, Norm] | None


@dataclass(frozen=True)
class Step:
    positions: list[Tensor]  # for each span, of the tokens it computes
    contexts: list[Tensor]  # for each span, the slots of all its tokens so far
    slots: Tensor  # [tokens]
    rotations: Tensor | None


class PlainOps:
    name = "plain torch"
    block_size = 16
    batch_invariant = False
    static_shapes = False

    def __init__(
        self, dtype: torch.dtype, *, quantise: bool = False, device: torch.device | None = None
    ) -> None:
        """`device` is where matrices and KV are stored."""
        self._device = device
        self._dtype = dtype
        self._quantise = quantise

    def vector(self, values: Tensor) -> Tensor:
        return values

    def matrix(
        self,
        parts: Iterable[Tensor],
        shape: tuple[int, int],
        bias: Tensor | None,
        *,
        delicate: bool = False,
    ) -> Matrix:
        is_int8 = self._quantise and not delicate
        weight = torch.empty(
            shape, dtype=torch.int8 if is_int8 else self._dtype, device=self._device
        )
        scales = (
            torch.empty(shape[0], num_groups(shape[1]), device=self._device) if is_int8 else None
        )
        end = 0
        for part in parts:
            rows = slice(end, end := end + len(part))
            if scales is None:
                weight[rows] = part
            else:
                weight[rows], scales[rows] = int8.quantise(part.to(weight.device))
        return Matrix(weight, scales, bias)

    def block_bytes(self, attention: Attention) -> int:
        return 2 * self.block_size * attention.kv_heads * attention.head_dim * self._dtype.itemsize

    def cache(
        self, attention: Attention, num_blocks: int, head_norms: tuple[Norm, Norm] | None
    ) -> Cache:
        size = (2, num_blocks * self.block_size, attention.kv_heads, attention.head_dim)
        keys, values = torch.empty(size, dtype=self._dtype, device=self._device)
        return Cache(keys, values, attention, head_norms)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        positions, contexts, offsets = [], [], torch.arange(self.block_size)
        for span in plan:
            slots = torch.tensor(span.blocks)[:, None] * self.block_size + offsets
            contexts.append(slots.flatten()[: span.end])
            positions.append(torch.arange(span.start, span.end))
        written = torch.cat([slots[new] for slots, new in zip(contexts, positions, strict=True)])
        return Step(positions, contexts, written, rotations)

    def replay(self, function: Callable[[Tensor, Step], Tensor], x: Tensor, step: Step) -> Tensor:
        return function(x, step)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.rows(ids)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        count = max(1, WIDENED_VALUES // x.shape[1])
        stretches = (
            matrix.rows(slice(at, at + count)) for at in range(0, len(matrix.weight), count)
        )
        out = torch.cat([F.linear(x, stretch) for stretch in stretches], dim=1)
        return out if matrix.bias is None else out + matrix.bias

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        if update is not None:
            residual = residual + update * norm.update_scale
        return residual, _normalise(residual, norm)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.chunk(2, dim=1)
        return ACTIVATIONS[activation](gate) * up

    def attention(self, qkv: Tensor, cache: Cache, step: Step) -> Tensor:
        query = store(qkv, cache, step.slots, step.rotations)
        queries = query.split([len(positions) for positions in step.positions])
        spans = zip(queries, step.positions, step.contexts, strict=True)
        return torch.cat([attend(cache, *span) for span in spans])


def store(qkv: Tensor, cache: Cache, slots: Tensor, rotations: Tensor | None) -> Tensor:
    """Apply the heads' norms and rope, and store KV. Returns [tokens, heads, head_dim] queries."""
    spec = cache.attention
    heads = qkv.view(len(qkv), -1, spec.head_dim)
    query: Tensor
    query, key, value = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
    if cache.head_norms:
        query, key = map(_normalise, (query, key), cache.head_norms)
    if rotations is not None:
        query, key = (_rotate(each, rotations[spec.rope]) for each in (query, key))
    cache.keys[slots], cache.values[slots] = storable(key, value, cache.keys.dtype)
    return query


def storable(key: Tensor, value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Move any fault from a value to its key, where a mask can hide it.

    A weight of 0 would not hide NaN from earlier tokens, whose block another request may share.
    """
    value = value.to(dtype)
    is_sound = (value.abs() < torch.inf).all(dim=-1, keepdim=True)
    return key.to(dtype).masked_fill(~is_sound, torch.nan), value.masked_fill(~is_sound, 0)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        x = x - x.mean(dim=-1, keepdim=True)
    variance = x.square().mean(dim=-1, keepdim=True)
    # An overflow here would scale the row to zeros, which look like an answer.
    variance = variance.masked_fill(variance.isinf(), torch.nan)
    x = x * torch.rsqrt(variance + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (cos, sin), half = rotation.chunk(2, dim=1), rotation.shape[2]
    low, high, still = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)


def attend(cache: Cache, query: Tensor, positions: Tensor, context: Tensor) -> Tensor:
    """One sequence or, with one more dimension in front, several.

    t: new token, c: context token, k: KV head, g: its query heads, d: dimension
    """
    spec, length = cache.attention, context.shape[-1]
    query = query.unflatten(-2, (spec.kv_heads, -1)) * spec.scale
    scores = torch.einsum("...tkgd,...ckd->kg...tc", query, cache.keys[context].float())
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    age = positions[..., None] - torch.arange(length, device=context.device)
    unseen = (age < 0) | (age >= (spec.window or length))
    weights = scores.masked_fill(unseen, -torch.inf).softmax(dim=-1)
    mixed = torch.einsum("kg...tc,...ckd->...tkgd", weights, cache.values[context].float())
    return mixed.flatten(-3)
