"""Choose the tiles of the kernels in recurrent_kernels.py, and launch them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2  # type: ignore[import-untyped]

from shardline_shard.ops.gpu import recurrent_kernels as kernels
from shardline_shard.ops.gpu.steps import Step
from shardline_shard.ops.interface import DeltaHeads
from shardline_shard.ops.spans import Integers

CONVOLUTION_TILE = 8, 128  # tokens and channels
MOST_PARTS = 32  # that share out a span's convolution
CHUNK = 16  # tokens that the delta rule takes at once
VALUES = 32  # of a head's, for each program: the columns of a state do not affect each other


class RecurrentKernels:
    def __init__(self, takes_chunks: bool) -> None:
        """A chunk takes more arithmetic than its tokens in turn, which only tensor cores repay."""
        self._takes_chunks = takes_chunks

    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, step: Step) -> Tensor:
        (channels, kernel), (rows, columns) = taps.shape, CONVOLUTION_TILE
        rows, out = max(rows, next_power_of_2(kernel - 1)), x.new_empty(x.shape)
        parts = min(MOST_PARTS, cdiv(len(x) - len(step.plan) + 1, rows))
        kernels.convolve[len(step.plan), cdiv(channels, columns), parts](
            *(x.contiguous(), taps, step.sent(_spans)[1], history, out),
            CHANNELS=channels,
            KERNEL=kernel,
            ROWS=rows,
            COLUMNS=columns,
        )
        return out

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaHeads,
        rates: Sequence[Tensor],
        memory: Tensor,
        step: Step,
    ) -> Tensor:
        out = qkv.new_empty(len(qkv), heads.value_heads * heads.value_dim, dtype=torch.float32)
        kernels.delta_rule[len(step.plan), heads.value_heads, cdiv(heads.value_dim, VALUES)](
            *(qkv.contiguous(), gates.contiguous(), *(*rates, None)[:3], step.sent(_spans)[1]),
            *(memory, out),
            KEY_HEADS=heads.key_heads,
            VALUE_HEADS=heads.value_heads,
            KEY_DIM=heads.key_dim,
            VALUE_DIM=heads.value_dim,
            CHUNK=CHUNK if self._takes_chunks and not step.is_decoding else 1,
            KEYS=max(CHUNK, next_power_of_2(heads.key_dim)),
            VALUES=VALUES,
            num_warps=8,
        )
        return out


def _spans(step: Step) -> Integers:
    """As `recurrent_kernels._span` reads them."""
    counts, (sources, targets, drafted) = step.spans.counts, step.spans.slots_and_drafts()
    sources = np.where(step.spans.starts > 0, sources, -1)
    return np.array([counts.cumsum() - counts, counts, counts - drafted, sources, targets]).T
