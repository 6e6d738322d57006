"""The angles of rotary position embedding."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.plan import Span
from shardline_shard.model.spec import Rope


def rotations(ropes: Sequence[Rope], plan: Sequence[Span]) -> Tensor | None:
    """[ropes, tokens, cosine and sine, dim / 2]. The narrower ropes are padded."""
    if not ropes:
        return None
    each, most = [rotation(rope, plan) for rope in ropes], max(rope.dim for rope in ropes) // 2
    turns = np.zeros((len(ropes), len(each[0]), 2, most), np.float32)
    for row, own in zip(turns, each, strict=True):
        row[..., : own.shape[2]] = own
    return torch.from_numpy(turns)


def rotation(rope: Rope, plan: Sequence[Span]) -> NDArray[np.float64]:
    """[tokens, cosine and sine, dim / 2] for the plan's tokens."""
    positions: list[int] = []
    scaled_for: list[int] = []
    for span in plan:
        lengths = span.prompt_length, span.length
        positions += range(span.start, span.end)
        scaled_for += [rope.scaled_for(p, *lengths) for p in range(span.start, span.end)]
    # In NumPy, whose calls cost a third of torch's: a decoding step has only a few angles.
    by_length = {length: frequencies(rope, length).numpy() for length in set(scaled_for)}
    angles = np.array(positions, np.float32)[:, None] * np.array([by_length[n] for n in scaled_for])
    # In float64 and then rounded, because float32's last bit varies with the shape of the tensor.
    angles = angles.astype(np.float64)[:, None]
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.amplitude)


@lru_cache(maxsize=256)
def frequencies(rope: Rope, scaled_for: int) -> Tensor:
    """Radians per position, for each pair of dimensions. See `Rope.scaled_for`."""
    theta, pairs = rope.theta, torch.arange(rope.dim // 2)
    if rope.kind == "dynamic" and scaled_for:
        stretch = 1 + rope.factor * (scaled_for / rope.trained_length - 1)
        theta *= stretch ** (rope.dim / (rope.dim - 2))
    base: Tensor = 1.0 / theta ** (2 * pairs / rope.dim)

    match rope.kind:
        case "linear" | "proportional":
            return base / rope.factor * (pairs < int(rope.turning_share * rope.dim // 2))
        case "longrope":
            return base / torch.tensor(rope.long_factors if scaled_for else rope.short_factors)
        case "llama3":  # blends by the number of turns
            turns = base * rope.trained_length / (2 * math.pi)
            kept = (turns - rope.slow_turns) / max(rope.fast_turns - rope.slow_turns, 1e-9)
            return torch.lerp(base / rope.factor, base, kept.clamp(0, 1))
        case "yarn":  # blends by the pair's index
            first, last = (_pair_that_turns(rope, n) for n in (rope.fast_turns, rope.slow_turns))
            if rope.whole_pairs:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rope.dim - 1)
            stretched = (pairs - first) / (last - first or 1e-3)
            return torch.lerp(base, base / rope.factor, stretched.clamp(0, 1))
    return base


def _pair_that_turns(rope: Rope, times: float) -> float:
    return rope.dim / 2 * math.log(rope.trained_length / (2 * math.pi * times), rope.theta)
