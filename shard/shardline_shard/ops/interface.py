"""The few operations that the decoder is written in.

Activations are 2-D tensors with one row for each token. A device keeps matrices, the KV cache and a
step's addressing in whatever form suits it; the decoder only hands them back.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from shardline_shard.base.plan import Span
from shardline_shard.model.spec import Activation, Attention

MatrixT = TypeVar("MatrixT")
CacheT = TypeVar("CacheT")
StepT = TypeVar("StepT")


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool  # layer norm; otherwise RMS norm
    update_scale: float = 1.0  # multiplies what `add_norm` adds


class Ops(Protocol[MatrixT, CacheT, StepT]):
    name: str
    block_size: int  # tokens in a KV block
    batch_invariant: bool
    static_shapes: bool  # no shape may depend on a value

    def vector(self, values: Tensor) -> Tensor:
        """Store a norm's float32 weights."""

    def matrix(
        self,
        parts: Iterable[Tensor],
        shape: tuple[int, int],
        bias: Tensor | None,
        *,
        delicate: bool = False,
    ) -> MatrixT:
        """Store a matrix of [outputs, inputs], given as stretches of its outputs.

        A `delicate` one is not quantised.
        """

    def block_bytes(self, attention: Attention) -> int:
        """The memory of one KV block in one layer."""

    def cache(
        self, attention: Attention, num_blocks: int, head_norms: tuple[Norm, Norm] | None
    ) -> CacheT:
        """One layer's KV cache. `head_norms` apply to each query and key head, before rope."""

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> StepT:
        """Work out, once for all layers, where the plan's tokens read and write KV.

        `rotations` is [ropes, tokens, cosine and sine, dim / 2]. The result is valid until
        the next call.
        """

    def replay(self, function: Callable[[Tensor, StepT], Tensor], x: Tensor, step: StepT) -> Tensor:
        """`function(x, step)`, for a function of nothing but the ops below `embed`, which the
        device may record once for each shape of `x`."""

    def embed(self, table: MatrixT, ids: Tensor) -> Tensor:
        """Rows of the matrix."""

    def linear(self, x: Tensor, matrix: MatrixT) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """The sum, and its norm. `residual` may be overwritten."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If `gated`, the activated first half of each row multiplies its second half."""

    def attention(self, qkv: Tensor, cache: CacheT, step: StepT) -> Tensor:
        """Apply rope, store KV and attend. `qkv` may be overwritten.

        [tokens, (heads + 2 kv_heads) x head_dim] -> [tokens, heads x head_dim]
        """
