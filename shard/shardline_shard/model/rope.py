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
from shardline_shard.ops.spans import Integers, Spans

KEPT_POSITIONS, STRETCH = 2**17, 1024  # whose rotations are looked up; how many are added at a time


def rotations(ropes: Sequence[Rope], plan: Sequence[Span]) -> Tensor | None:
    """[ropes, tokens, cosine and sine, dim / 2]. The narrower ropes are padded."""
    if not ropes:
        return None
    spans = Spans.of(plan)
    each, most = [_rotation(rope, spans) for rope in ropes], max(rope.dim for rope in ropes) // 2
    if len(each) == 1:
        return torch.from_numpy(each[0][None])
    turns = np.zeros((len(ropes), len(each[0]), 2, most), np.float32)
    for row, own in zip(turns, each, strict=True):
        row[..., : own.shape[2]] = own
    return torch.from_numpy(turns)


def _rotation(rope: Rope, spans: Spans) -> NDArray[np.float32]:
    """[tokens, cosine and sine, dim / 2]"""
    positions, lengths = spans.positions, [0]
    if rope.scaled_for(0, 2**31, 2**31):
        lengths = [
            rope.scaled_for(position, span.prompt_length, span.length)
            for span in spans
            for position in range(span.start, span.end)
        ]
    if not any(lengths) and (last := int(positions.max(initial=0))) < KEPT_POSITIONS:
        return _table(rope).up_to(last).take(positions, 0)
    by_length = {length: frequencies(rope, length).numpy() for length in set(lengths)}
    return _turned(rope, positions, np.array([by_length[length] for length in lengths]))


def _turned(rope: Rope, positions: Integers, rates: NDArray[np.float32]) -> NDArray[np.float32]:
    # In float64 and then rounded, because float32's last bit varies with the shape of the array.
    angles = (positions.astype(np.float32)[:, None] * rates).astype(np.float64)[:, None]
    turns = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.amplitude
    return np.asarray(turns, np.float32)


class _Table:
    """It takes memory only for the positions that have been reached."""

    def __init__(self, rope: Rope) -> None:
        self._rope, self._count = rope, 0
        self._turns = np.empty((KEPT_POSITIONS, 2, rope.dim // 2), np.float32)

    def up_to(self, last: int) -> NDArray[np.float32]:
        while (first := self._count) <= last:
            positions, rates = np.arange(first, first + STRETCH), frequencies(self._rope, 0)
            self._turns[positions] = _turned(self._rope, positions, rates.numpy())
            self._count = first + STRETCH
        return self._turns


_table = lru_cache(maxsize=16)(_Table)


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
