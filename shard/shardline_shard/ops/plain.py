"""The ops in plain torch: the readable reference, and what any CPU without our kernels runs.

Weights and KV are stored in the chosen dtype, but all arithmetic is float32: on most CPUs torch's
16-bit products are several times slower.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.ops import plain_attention, plain_recurrent, rounding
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
    Vector,
    WideNorm,
)
from shardline_shard.ops.packing import INT8, Packing
from shardline_shard.ops.plain_attention import Cache, inverse_root, normalise
from shardline_shard.ops.plain_matrix import Matrix, tensors_of

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU_SQUARED: lambda x: F.relu(x).square(),
    Activation.IDENTITY: lambda x: x,
    Activation.CLAMPED: lambda x: (gate := x.clamp(max=7.0)) * torch.sigmoid(1.702 * gate),
}
OUT = -1e30  # the merit of an expert that cannot be chosen, or chosen again

WIDENED_VALUES = 2**20  # how much of a matrix is held as float32 at a time


@dataclass(frozen=True)
class Step:
    plan: Sequence[Span]
    rotations: Tensor | None


class PlainOps:
    name = "plain torch"
    block_size = 16
    records_torch = True

    def __init__(
        self,
        dtype: torch.dtype,
        *,
        quantise: bool = False,
        kv_dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`device` is where matrices and KV are stored."""
        self._device = device
        self._dtype, self._kv_dtype = dtype, kv_dtype or dtype
        self._quantise = quantise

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
        if self._quantise and not delicate and not packing:
            parts, packing = (rounding.rounded(p.to(self._device)) for p in floats(parts)), INT8
        if packing:
            return Matrix.of_codes(parts, shape, bias, stacked, packing, self._device)
        weight, end = torch.empty(shape, dtype=self._dtype, device=self._device), 0
        for part in floats(parts):
            weight[end : (end := end + len(part))] = part
        return Matrix(weight, bias, stacked)

    def blank(self, stacked: int, shape: tuple[int, int], *, is_split: bool) -> Matrix:
        zeros, whole = torch.zeros(shape), (stacked * shape[0], shape[1])
        return self.matrix([zeros] * stacked, whole, None, delicate=True, stacked=stacked)

    def write(self, target: Matrix | Tensor, first: int, values: Tensor) -> None:
        whole = target.weight if isinstance(target, Matrix) else target
        whole.view(-1, *values.shape[2:])[first : first + values.shape[1]].copy_(values[0])

    def on_host(self) -> "PlainOps":
        return PlainOps(self._dtype, quantise=self._quantise)

    def exchange(self, own: Matrix | Tensor, spare: Matrix | Tensor) -> None:
        for ours, theirs in zip(tensors_of(own), tensors_of(spare), strict=True):
            kept = ours.to("cpu", copy=True)
            ours.copy_(theirs)
            theirs.copy_(kept)

    def paged(self, state: Paged, num_blocks: int) -> Cache:
        size = 2 - state.is_latent, num_blocks * self.block_size, state.kv_heads, state.head_dim
        both = torch.empty(size, dtype=self._kv_dtype, device=self._device)
        return Cache(both[0], both[-1])

    def slots(self, shape: tuple[int, ...], num_slots: int) -> Tensor:
        return torch.empty(num_slots, *shape, device=self._device)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        return Step(plan, rotations)

    def send(self, integers: Tensor) -> Tensor:
        return integers

    def replay(
        self, function: Callable[..., Tensor], x: Tensor, step: Step, *more: Tensor
    ) -> Tensor:
        return function(x, step, *more)

    def rows(self, vector: Tensor, ids: Tensor) -> Tensor:
        return vector.index_select(-2, ids)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.rows(ids)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        count = max(1, WIDENED_VALUES // x.shape[1])
        stretches = (
            matrix.rows(slice(at, at + count)) for at in range(0, len(matrix.weight), count)
        )
        out = torch.cat([F.linear(x, stretch) for stretch in stretches], dim=1)
        return out if matrix.bias is None else out + matrix.bias

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        matrices = stack.weight.to(x.dtype).unflatten(0, (stack.stacked, -1))
        rows = x.unflatten(1, (stack.stacked, -1)).transpose(0, 1)
        return torch.bmm(rows, matrices.transpose(1, 2)).transpose(0, 1).flatten(1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def affine(self, x: Tensor, scale: Vector, shifts: Vector) -> Tensor:
        out = x if scale is None else x * scale[..., None, :]
        return (out if shifts is None else out + shifts[..., None, :]).to(x.dtype)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[..., start:stop]

    def join(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([each.unflatten(-1, (heads, -1)) for each in (x, y)], -1).flatten(-2)

    def mean_squares(self, x: Tensor, norm: WideNorm) -> Tensor:
        squares = x.float().unflatten(-1, (norm.heads.shape[-2], -1)).square().sum(-1, True)
        return torch.sum(squares * norm.heads[..., None, :, 1:] * _membership(norm), -2)

    def wide_norm(self, x: Tensor, mean_squares: Tensor, norm: WideNorm) -> Tensor:
        scales = (inverse_root(mean_squares, norm.eps)[:, None] * _membership(norm)).sum(-1, True)
        out: Tensor = x.unflatten(-1, (scales.shape[-2], -1)) * scales
        return (out.flatten(-2) * norm.weight[..., None, :]).to(x.dtype)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        if update is not None:
            residual = residual + update * norm.update_scale
        heads = residual.unflatten(-1, (-1, len(norm.weight)))
        return residual, normalise(heads, norm).flatten(-2)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.tensor_split(2, dim=-1)
        up = up.clamp(-7.0, 7.0) + 1 if activation is Activation.CLAMPED else up
        return ACTIVATIONS[activation](gate) * up

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        parts: Tensor = x.unflatten(-1, (gates.shape[-1], -1))
        return (parts * ACTIVATIONS[activation](gates)[..., None]).flatten(-2)

    def attention(
        self, qkv: Tensor, heads: Heads, norms: Norms, kv: KV, step: Step, sinks: Vector = None
    ) -> Tensor:
        size, seen, positions, contexts = self.block_size, [], [], []
        for span in step.plan:
            oldest = max(0, span.start + 1 - (heads.window or span.end))
            seen.append(own := torch.arange(oldest, span.end))
            positions.append(own[span.start - oldest :])
            contexts.append(torch.tensor(span.tables[kv.table])[own // size] * size + own % size)
        counts = [len(each) for each in positions]
        written = torch.cat([each[-n:] for each, n in zip(contexts, counts, strict=True)])
        rotations, attend = step.rotations, partial(plain_attention.attend, heads, kv.cache)
        query, *new = plain_attention.prepare(qkv, heads, norms, rotations, torch.cat(positions))
        plain_attention.store(heads, kv.cache, written, new)
        spans = zip(query.split(counts), positions, seen, contexts, strict=True)
        return torch.cat([attend(q, p[:, None] - s, c, sinks) for q, p, s, c in spans])

    def route(
        self, scores: Tensor, routing: Routing, bias: Vector = None, gains: Vector = None
    ) -> tuple[Tensor, Tensor]:
        shares, merits = shares_and_merits(scores.float(), routing, bias)
        chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
        weights = routed_weights(shares.gather(1, chosen), routing)
        return chosen.int(), weights if gains is None else weights * gains[chosen]

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        x = x.repeat_interleave(chosen.shape[1], dim=0) if len(x) == len(chosen) else x
        out = x.new_zeros(len(x), len(stack.weight) // stack.stacked)
        for index in chosen[chosen >= 0].unique().tolist():
            rows = chosen.flatten() == index
            out[rows] = self.linear(x[rows], stack.entry(index))
        return out

    def add_low_rank(
        self, out: Tensor, x: Tensor, down: Matrix, up: Matrix, chosen: Tensor
    ) -> Tensor:
        return out + self.grouped_linear(self.grouped_linear(x, down, chosen), up, chosen)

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
        rates: Sequence[Tensor],
        memory: Tensor,
        step: Step,
    ) -> Tensor:
        return plain_recurrent.delta_rule(qkv, gates, heads, rates, memory, step.plan)


def shares_and_merits(scores: Tensor, routing: Routing, bias: Vector) -> tuple[Tensor, Tensor]:
    """Each expert's share, and what it is chosen by. This has no sort, so it can be traced."""
    shares = scores.sigmoid() if routing.sigmoid else scores.softmax(1)
    merits = shares if bias is None else shares + bias
    if routing.chosen_groups == routing.groups:
        return shares, merits
    grouped = merits.unflatten(1, (routing.groups, -1))
    best, _, rest = take_best(grouped)
    totals = left = (best + rest.amax(-1, keepdim=True))[..., 0]
    for _ in range(routing.chosen_groups):
        *_, left = take_best(left)
    return shares, grouped.masked_fill((left == totals)[..., None], OUT).flatten(1)


def take_best(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last axis: the largest, its first place, and the values with OUT in that place."""
    count, best = values.shape[-1], values.amax(-1, keepdim=True)
    places = torch.arange(count, dtype=torch.float32, device=values.device)
    place = places.expand_as(values).masked_fill(values < best, count).amin(-1, True)
    return best, place, values.masked_fill(places == place, OUT)


def routed_weights(shares: Tensor, routing: Routing) -> Tensor:
    """Of the chosen experts."""
    weights = shares / (shares.sum(1, True) + 1e-20) if routing.renormalise else shares
    return weights if routing.scale == 1 else weights * routing.scale


def _membership(norm: WideNorm) -> Tensor:
    """[..., 1, heads, groups]"""
    groups = torch.arange(norm.num_groups, dtype=torch.float32, device=norm.heads.device)
    return (norm.heads[..., None, :, :1] == groups).float()
