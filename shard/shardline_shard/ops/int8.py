"""int8 weights: each group of a row's inputs is whole numbers from -127 to 127, times one scale."""

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.ops.interface import INT8_GROUP


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, inputs] -> int8 [rows, inputs], and float32 scales [rows, groups]."""
    inputs = rows.shape[1]
    groups = F.pad(rows.float(), (0, -inputs % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
    scales = groups.abs().amax(dim=2) / 127
    codes = (groups / scales.clamp(min=torch.finfo().tiny)[:, :, None]).round_()
    return codes.flatten(1)[:, :inputs].to(torch.int8), scales


def widen(values: Tensor, scales: Tensor | None) -> Tensor:
    """Stored rows as float32, whether they are int8 with `scales` or floats without."""
    if scales is None:
        return values.float()
    return values * scales.repeat_interleave(INT8_GROUP, dim=1)[:, : values.shape[1]]
