"""The few operations that layers are written in. This imports no torch.

Activations are 2-D tensors with one row for each token. A device keeps matrices, state and a step's
addressing in whatever form suits it; a layer only hands them back. A layer touches activations
through these ops alone, so that any device can record, capture or trace it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from shardline_shard.base.plan import Span
    from shardline_shard.base.states import Paged
    from shardline_shard.ops.codes import Codes
    from shardline_shard.ops.packing import Packing

Matrix: TypeAlias = Any
Step: TypeAlias = Any
Parts: TypeAlias = "Iterable[Tensor | Codes]"
Vector: TypeAlias = "Tensor | None"  # from `Ops.vector`, if the layer has it
Norms: TypeAlias = "Sequence[Norm] | None"  # of each head, for the first few of `Heads.counts`


class Activation(Enum):
    """Numbered as in the CPU kernels."""

    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    TANH = 4
    SIGMOID = 5
    RELU_SQUARED = 6
    IDENTITY = 7
    # gpt-oss's, always gated: g sigmoid(1.702 g) (clamp(up, -7, 7) + 1), with g = min(gate, 7).
    CLAMPED = 8


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool  # layer norm; otherwise RMS norm
    update_scale: float = 1.0  # multiplies what `add_norm` adds


@dataclass(frozen=True)
class WideNorm:
    """An RMS norm over groups of heads, which may lie on several ranks."""

    weight: Tensor  # for each of the rank's columns
    heads: Tensor  # [the rank's heads, 2]: its group, and what each of its squares adds to the mean
    num_groups: int
    eps: float


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: int | None = None  # an index into the step's rotations; None leaves the heads unturned
    window: int | None = None  # how many positions a token sees, its own included
    soft_cap: float | None = None
    # Queries are multiplied by 1 + growth x ln(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 1
    pairs: int | None = None  # that rope turns, if they are fewer than the step's rotations hold
    adjacent: bool = False  # a pair is two neighbours; otherwise it has one of each half
    # A key's first so many dimensions are also its value, and rope turns those after them.
    latent: int = 0
    stores: bool = True  # otherwise another layer has written this step's keys and values

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def counts(self) -> list[int]:
        """The heads of each kind in a row: queries, and then any keys and values."""
        return [self.heads, *[self.kv_heads] * self.stores * (1 if self.latent else 2)]


class KV(NamedTuple):
    """Where a layer's keys and values are."""

    cache: Any  # from `Ops.paged`; layers with other tables share it
    table: int  # which of each span's block tables


@dataclass(frozen=True)
class DeltaHeads:
    """A key head serves consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    def state_shapes(self, kernel: int) -> tuple[tuple[int, ...], ...]:
        """A convolution's history of the queries, keys and values, and then the memory."""
        channels = 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
        return (kernel - 1, channels), (self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True)
class Routing:
    """Each expert's score becomes its share, and the largest are kept. A tie goes to the first."""

    count: int
    chosen: int  # for each token
    renormalise: bool  # the chosen ones' weights add up to 1
    sigmoid: bool = False  # gives the shares; otherwise a softmax does
    # Only so many of the equal groups may be chosen from: those whose best two add up to most.
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0  # multiplies the weights


class Ops(Protocol):
    name: str
    block_size: int  # tokens in a KV block
    records_torch: bool  # `replay` can take a function that also calls torch, on fixed shapes

    def vector(self, values: Tensor, *, is_split: bool = False) -> Tensor:
        """Store small float32 weights. See `matrix`."""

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
        """Store a matrix of [outputs, inputs], given as stretches of its outputs.

        With a `packing` they are codes, and none spans two matrices of a stack. Otherwise they are
        values, which ops that quantise round to int8, unless they are `delicate`; one that is
        `in_layer` can bear coarser scales than the head. If it `is_split`, and this process drives
        several devices, each one's outputs come in turn. If it is `stacked`, a device's outputs
        are those of so many matrices in turn, for `grouped_linear`.
        """

    def blank(self, stacked: int, shape: tuple[int, int], *, is_split: bool) -> Matrix:
        """A stack of matrices of zeros, which `write` can change. The shape is one device's."""

    def write(self, target: Matrix | Tensor, first: int, values: Tensor) -> None:
        """Replace some matrices of a blank stack, or some rows of a vector of zeros.

        `values` is [devices, count, ...], with one device unless the target is split over several.
        """

    def on_host(self) -> Ops:
        """Ops that store weights in the same form, in the host's memory, and only to `exchange`."""

    def exchange(self, own: Matrix | Tensor, spare: Matrix | Tensor) -> None:
        """Swap the values of two weights, so that whatever was recorded or compiled still holds."""

    def paged(self, state: Paged, num_blocks: int) -> Any:
        """A cache of keys and values."""

    def slots(self, shape: tuple[int, ...], num_slots: int) -> Any:
        """One float32 array of recurrent state for each slot. They may start with any values."""

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        """Work out, once for all layers, where the plan's tokens read and write their state.

        `rotations` is [ropes, tokens, cosine and sine, dim / 2]. The result is valid until
        the next call.
        """

    def send(self, integers: Tensor) -> Tensor:
        """A step's own, to the device."""

    def replay(
        self, function: Callable[..., Tensor], x: Tensor, step: Step, *more: Tensor
    ) -> Tensor:
        """`function(x, step, *more)`, for a function of nothing but the ops below `embed`, which
        the device may record once for each shape of `x`. The others have as many rows."""

    def rows(self, vector: Tensor, ids: Tensor) -> Tensor:
        """Of small weights that have two axes."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Rows of the matrix."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """[tokens, heads x inputs] -> [tokens, heads x outputs], by each head's delicate matrix."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def affine(self, x: Tensor, scale: Vector, shifts: Vector) -> Tensor:
        """Times a vector of one number, plus one of a number for each column."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...

    def join(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        """Each head of `x`, with that head of `y` after it."""

    def mean_squares(self, x: Tensor, norm: WideNorm) -> Tensor:
        """[tokens, groups]: this rank's part of each, in float32."""

    def wide_norm(self, x: Tensor, mean_squares: Tensor, norm: WideNorm) -> Tensor:
        """Once the ranks' parts have been summed."""

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """The sum, and its norm. `residual` may be overwritten.

        A norm that is narrower than the rows applies to each of their heads.
        """

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If `gated`, the activated first half of each row multiplies its second half."""

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """Each activated gate multiplies its equal part of the row: one value, a head or all."""

    def attention(
        self, qkv: Tensor, heads: Heads, norms: Norms, kv: KV, step: Step, sinks: Vector = None
    ) -> Tensor:
        """Apply the norms, then rope; store KV; attend. `qkv` may be overwritten.

        [tokens, all of `heads.counts` x head_dim] -> [tokens, heads x value_dim]. A query head's
        sink is one more score in its softmax, with no value.
        """

    def route(
        self, scores: Tensor, routing: Routing, bias: Vector = None, gains: Vector = None
    ) -> tuple[Tensor, Tensor]:
        """[tokens, experts] -> each token's experts as int32 [tokens, k], and their weights.

        `bias` is added to the shares for the choice alone, and `gains` multiply the weights.
        Where it is cheaper, a device may list more than were chosen, with weights of 0.
        """

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        """Each of the [tokens, k] choices takes its own matrix of the stack, or zeros if negative.

        [tokens, inputs], or [tokens x k, inputs] with a row for each -> [tokens x k, outputs]
        """

    def add_low_rank(
        self, out: Tensor, x: Tensor, down: Matrix, up: Matrix, chosen: Tensor
    ) -> Tensor:
        """`out` plus `x` through two blank stacks in turn, each as in `grouped_linear`.

        `out` may be overwritten.
        """

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        """[tokens x k, width] and [tokens, k] -> [tokens, width]"""

    def convolve(
        self, x: Tensor, taps: Tensor, activation: Activation, history: Any, step: Step
    ) -> Tensor:
        """A causal convolution of each channel over the tokens, activated.

        `taps` is [channels, kernel], and the last is the present token's. A slot of `history` is
        [kernel - 1, channels]: the latest inputs, oldest first.
        """

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaHeads,
        rates: Sequence[Tensor],
        memory: Any,
        step: Step,
    ) -> Tensor:
        """[tokens, all queries, keys and values] -> [tokens, value_heads x value_dim]

        `gates` is [tokens, each value head's b, and then each one's a], and `rates` are A_log and
        dt_bias. A slot of `memory` is S, [value_heads, key_dim, value_dim]. With q and k of length
        1 (and 1e-6 inside the root), each token takes S *= exp(-exp(A_log) softplus(a + dt_bias))
        and S += k (x) sigmoid(b) (v - S'k), and gives S'q / sqrt(key_dim).

        With a third rate, D, this is Mamba-2, which corrects nothing. q and k stay as they are, and
        after the same decay S += k (x) softplus(a + dt_bias) v. It gives S'q + D v.
        """
