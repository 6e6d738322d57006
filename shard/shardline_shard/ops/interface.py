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

Matrix: TypeAlias = Any
Step: TypeAlias = Any

INT8_GROUP = 64  # inputs that share one float32 scale, as in the CPU kernels


def num_groups(inputs: int) -> int:
    return -(-inputs // INT8_GROUP)


class Activation(Enum):
    """Numbered as in the CPU kernels."""

    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    TANH = 4
    SIGMOID = 5


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool  # layer norm; otherwise RMS norm
    update_scale: float = 1.0  # multiplies what `add_norm` adds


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


@dataclass(frozen=True)
class Routing:
    """A softmax over the experts' scores, of which the best are kept. A tie goes to the first."""

    count: int
    chosen: int  # for each token
    renormalise: bool  # the chosen ones' weights add up to 1


class Ops(Protocol):
    name: str
    block_size: int  # tokens in a KV block

    def vector(self, values: Tensor, *, is_split: bool = False) -> Tensor:
        """Store small float32 weights. See `matrix`."""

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
        """Store a matrix of [outputs, inputs], given as stretches of its outputs.

        A `delicate` one is not quantised. If it `is_split`, and this process drives several
        devices, each one's outputs come in turn. If it is `stacked`, a device's outputs are those
        of so many matrices in turn, for `grouped_linear`.
        """

    def paged(self, state: Paged, num_blocks: int) -> Any:
        """A cache of keys and values."""

    def slots(self, shape: tuple[int, ...], num_slots: int) -> Any:
        """One float32 array of recurrent state for each slot. They may start with any values."""

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        """Work out, once for all layers, where the plan's tokens read and write their state.

        `rotations` is [ropes, tokens, cosine and sine, dim / 2]. The result is valid until
        the next call.
        """

    def replay(self, function: Callable[[Tensor, Step], Tensor], x: Tensor, step: Step) -> Tensor:
        """`function(x, step)`, for a function of nothing but the ops below `embed`, which the
        device may record once for each shape of `x`."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Rows of the matrix."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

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
        self, qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm] | None, kv: KV, step: Step
    ) -> Tensor:
        """Apply the norms of queries and of keys, then rope; store KV; attend.

        [tokens, (heads + 2 kv_heads) x head_dim] -> [tokens, heads x head_dim]. `qkv` may be
        overwritten.
        """

    def route(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """[tokens, experts] -> each token's experts as int32 [tokens, k], and their weights.

        Where it is cheaper, a device may list more than were chosen, with weights of 0.
        """

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        """Each of the [tokens, k] choices takes its own matrix of the stack, or zeros if negative.

        [tokens, inputs], or [tokens x k, inputs] with a row for each -> [tokens x k, outputs]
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
        rates: tuple[Tensor, Tensor],
        memory: Any,
        step: Step,
    ) -> Tensor:
        """[tokens, all queries, keys and values] -> [tokens, value_heads x value_dim]

        `gates` is [tokens, each value head's b, and then each one's a], and `rates` are A_log and
        dt_bias. A slot of `memory` is S, [value_heads, key_dim, value_dim]. With q and k of length
        1 (and 1e-6 inside the root), each token takes S *= exp(-exp(A_log) softplus(a + dt_bias))
        and S += k (x) sigmoid(b) (v - S'k), and gives S'q / sqrt(key_dim).
        """
