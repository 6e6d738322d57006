"""The angles of rotary position embedding."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.model.spec import Rope


class Rotation(NamedTuple):
    cos: Tensor  # [positions, head_dim / 2]
    sin: Tensor


def frequencies(rope: Rope, head_dim: int) -> Tensor:
    """Radians per position, for each pair of a head's dimensions."""
    base: Tensor = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.kind == "linear":
        return base / rope.factor
    if rope.kind == "llama3":
        # Pairs that turn often within the trained context are kept, slow ones are stretched, and
        # those between are blended.
        turns = base * rope.original_context_length / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        return torch.lerp(base / rope.factor, base, kept.clamp(0, 1))
    return base


def rotation(rope: Rope, head_dim: int, num_positions: int) -> Rotation:
    """A table, so that a position's angles are the same in every step that uses them."""
    angles = torch.outer(torch.arange(num_positions).float(), frequencies(rope, head_dim))
    return Rotation(angles.cos(), angles.sin())
