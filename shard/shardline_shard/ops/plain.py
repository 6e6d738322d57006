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
from shardline_shard.base.states import Paged
from shardline_shard.ops import int8, plain_recurrent
from shardline_shard.ops.interface import (
    KV,
    Activation,
    DeltaHeads,
    Heads,
    Norm,
    Routing,
    num_groups,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
}

WIDENED_VALUES = 2**20  # how much of a matrix is held as float32 at a time


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # if the weight is int8
    bias: Tensor | None
    stacked: int = 0  # its outputs are those of so many matrices in turn

    def entry(self, index: int) -> "Matrix":
        own = self.weight, self.scales, self.bias
        weight, scales, bias = (
            t if t is None else t.unflatten(0, (self.stacked, -1))[index] for t in own
        )
        assert weight is not None
        return Matrix(weight, scales, bias)

    def rows(self, which: slice | Tensor) -> Tensor:
        return int8.widen(self.weight[which], None if self.scales is None else self.scales[which])


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [blocks x block_size, kv_heads, head_dim]
    values: Tensor


@dataclass(frozen=True)
class Step:
    plan: Sequence[Span]
    rotations: Tensor | None


class PlainOps:
    name = "plain torch"
    block_size = 16

    def __init__(
        self, dtype: torch.dtype, *, quantise: bool = False, device: torch.device | None = None
    ) -> None:
        """`device` is where matrices and KV are stored."""
        self._device = device
        self._dtype = dtype
        self._quantise = quantise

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
        return Matrix(weight, scales, bias, stacked)

    def paged(self, state: Paged, num_blocks: int) -> Cache:
        size = (2, num_blocks * self.block_size, state.kv_heads, state.head_dim)
        return Cache(*torch.empty(size, dtype=self._dtype, device=self._device))

    def slots(self, shape: tuple[int, ...], num_slots: int) -> Tensor:
        return torch.empty(num_slots, *shape, device=self._device)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        return Step(plan, rotations)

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

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        if update is not None:
            residual = residual + update * norm.update_scale
        heads = residual.unflatten(-1, (-1, len(norm.weight)))
        return residual, _normalise(heads, norm).flatten(-2)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.tensor_split(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        parts: Tensor = x.unflatten(-1, (gates.shape[-1], -1))
        return (parts * ACTIVATIONS[activation](gates)[..., None]).flatten(-2)

    def attention(
        self, qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm] | None, kv: KV, step: Step
    ) -> Tensor:
        size, seen, positions, contexts = self.block_size, [], [], []
        for span in step.plan:
            oldest = max(0, span.start + 1 - (heads.window or span.end))
            seen.append(own := torch.arange(oldest, span.end))
            positions.append(own[span.start - oldest :])
            contexts.append(torch.tensor(span.tables[kv.table])[own // size] * size + own % size)
        counts = [len(each) for each in positions]
        written = torch.cat([each[-n:] for each, n in zip(contexts, counts, strict=True)])
        query, key, value = prepare(qkv, heads, norms, step.rotations, torch.cat(positions))
        cache = kv.cache
        cache.keys[written], cache.values[written] = storable(key, value, cache.keys.dtype)
        spans = zip(query.split(counts), positions, seen, contexts, strict=True)
        return torch.cat([attend(heads, cache, q, p[:, None] - s, c) for q, p, s, c in spans])

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = scores.float()
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
        weights = scores.softmax(1).gather(1, chosen)
        return chosen.int(), weights / weights.sum(1, True) if routing.renormalise else weights

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        x = x.repeat_interleave(chosen.shape[1], dim=0) if len(x) == len(chosen) else x
        out = x.new_zeros(len(x), len(stack.weight) // stack.stacked)
        for index in chosen[chosen >= 0].unique().tolist():
            rows = chosen.flatten() == index
            out[rows] = self.linear(x[rows], stack.entry(index))
        return out

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.sum(x.unflatten(-2, weights.shape) * weights[..., None], -2)

    def convolve(
        self, x: Tensor, taps: Tensor, activation: Activation, history: Tensor, step: Step
    ) -> Tensor:
        return ACTIVATIONS[activation](plain_recurrent.convolve(x, taps, history, step.plan))

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaHeads,
        rates: tuple[Tensor, Tensor],
        memory: Tensor,
        step: Step,
    ) -> Tensor:
        return plain_recurrent.delta_rule(qkv, gates, heads, rates, memory, step.plan)


def prepare(
    qkv: Tensor,
    heads: Heads,
    norms: tuple[Norm, Norm] | None,
    rotations: Tensor | None,
    positions: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [..., tokens, heads, head_dim], normed, turned and scaled."""
    ends = [heads.heads, heads.heads + heads.kv_heads]
    query, key, value = qkv.unflatten(-1, (-1, heads.head_dim)).tensor_split(ends, dim=-2)
    if norms:
        query, key = map(_normalise, (query, key), norms)
    if heads.rope is not None:
        assert rotations is not None
        query, key = (_rotate(each, rotations[heads.rope]) for each in (query, key))
    if heads.growth:
        periods = (positions // heads.growth_period).float()[:, None, None]
        query = query * (1 + heads.growth * periods.log1p())
    return query * heads.scale, key, value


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
    cos, sin, half = rotation[:, :1], rotation[:, 1:], rotation.shape[2]
    low, high = heads[..., :half], heads[..., half : 2 * half]
    still = [heads[..., 2 * half :]] if 2 * half < heads.shape[-1] else []
    return torch.cat([low * cos - high * sin, high * cos + low * sin, *still], dim=-1)


def attend(heads: Heads, cache: Cache, query: Tensor, age: Tensor, context: Tensor) -> Tensor:
    """One sequence or, with one more dimension in front, several.

    `age` is [t, c]: how far each of the context's places in the cache lies behind each new token.
    t: new token, c: context token, k: KV head, g: its query heads, d: dimension
    """
    query = query.unflatten(-2, (heads.kv_heads, -1))
    scores = torch.einsum("...tkgd,...ckd->kg...tc", query, cache.keys[context].float())
    if heads.soft_cap:
        scores = torch.tanh(scores / heads.soft_cap) * heads.soft_cap
    unseen = (age < 0) | (age >= heads.window) if heads.window else age < 0
    weights = scores.masked_fill(unseen, -torch.inf).softmax(dim=-1)
    mixed = torch.einsum("kg...tc,...ckd->...tkgd", weights, cache.values[context].float())
    return mixed.flatten(-3)
