"""Choose a token for each row of logits, on the device that holds them.

Penalties, bias, grammar, temperature, min-p, top-k, top-p and typical-p apply in that order. The
token drawn is the first, in order of id, at which the remaining probabilities add up to more than
`uniform(seed, position)`. No state is kept, so a resumed request needs only its ids.

This is also traced into static graphs. So it has no sort and no 64-bit number, ids are float32, and
sound logits make no infinity: a NeuronCore transposes by a product, which turns one into NaN.
"""

import hashlib
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

HUGE = 1e37  # differences between scores of this size still fit in float32
LOWEST = -3e38  # the score of a token that is ruled out
STRETCH = 256  # a running sum costs the square of its length, so a draw takes two short ones

_HASHER, _pack = hashlib.blake2b(digest_size=8), struct.Struct("<QQ").pack

Column = Tensor | float  # [rows, 1], or one number for all rows


class Settings(NamedTuple):
    """A stage is left out if its setting is a number, and the default."""

    given: Column = -1  # a prompt's token, which is scored and not chosen
    sampler_logprobs: Column = 0
    fraction: Column = -1  # of the probability, at which to draw; below 0 is greedy
    scale: Column = 1  # one over the temperature
    floor: Column = -HUGE  # for scores, so that scaling them cannot overflow
    top_k: Column = HUGE
    top_p: Column = HUGE
    typical_p: Column = HUGE
    most_gap: Column = HUGE  # below the best score: minus the logarithm of min-p


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else."""
    (hasher := _HASHER.copy()).update(_pack(seed, position))
    return (int.from_bytes(hasher.digest(), "little") >> 11) * 2.0**-53


def penalise(scores: Tensor, places: Tensor, changes: Tensor) -> Tensor:
    """At `places` in the flattened scores, apply [2, places]: repetition penalties, then bias."""
    flat, penalty, bias = scores.flatten(), changes[0], changes[1]
    before = flat.index_select(0, places)
    gain = before.clamp(min=0).minimum(HUGE * penalty.clamp(max=1)) / penalty
    loss = before.clamp(max=0).maximum(-HUGE / penalty.clamp(min=1)) * penalty
    return flat.index_put((places,), gain + loss + bias).view_as(scores)


class Candidates:
    """The tokens that each row may still choose. No shape depends on a value."""

    def __init__(self, scores: Tensor, masks: Tensor | None) -> None:
        """`masks` has a bit for each id that is allowed, in bytes: [rows or 1, vocabulary / 8]."""
        self.scores = scores
        if masks is not None:
            # The half keeps each fraction clear of 0.5, however a device rounds the powers.
            shifted = (masks.float()[:, :, None] + 0.5) * 0.5 ** (_indices(8, scores) + 1)
            bits = (shifted - shifted.floor()).flatten(1)[:, : scores.shape[1]]
            self.scores = scores.masked_fill(bits < 0.5, LOWEST)

    def temper(self, floor: Column, scale: Column) -> None:
        scores = (self.scores - self.scores.amax(1, keepdim=True)).clamp(min=floor) * scale
        self.scores = scores.masked_fill(self.scores <= LOWEST, LOWEST)

    def keep_nearest(self, distances: Tensor, weights: Tensor, amount: Column) -> None:
        """Keep the fewest whose weights add up to `amount`, nearest first, and any that tie.

        Bisection finds the last distance exactly: first its exponent, and then its other bits.
        """

        def raised(limit: Tensor, trial: Tensor) -> Tensor:
            nearer = (weights * (distances < trial)).sum(1, keepdim=True)
            return torch.where(nearer < amount, trial, limit)

        limit = distances.new_full((len(distances), 1), 2.0**-126)
        for exponent in (125, 63, 31, 16, 8, 4, 2, 1):
            limit = raised(limit, limit * 2.0**exponent)
        power = limit
        for bit in range(1, 24):
            limit = raised(limit, limit + power * 0.5**bit)
        self.keep_within(distances, limit)

    def keep_within(self, distances: Tensor, limit: Column) -> None:
        self.scores = self.scores.masked_fill(distances > limit, LOWEST)

    def best(self) -> Column:
        """Of those that tie, the lowest id."""
        size, is_less = self.scores.shape[1], self.scores < self.scores.amax(1, keepdim=True)
        return _indices(size, self.scores).masked_fill(is_less, size).amin(1, keepdim=True)

    def draw(self, fraction: Column) -> Column:
        stretches = _stretches(self.scores.softmax(1))
        sums = stretches.sum(2)
        target = fraction * sums.sum(1, keepdim=True)
        stretch, order = _first_past(sums, target), _indices(sums.shape[1], sums)
        target = target - sums.masked_fill(order >= stretch, 0).sum(1, keepdim=True)
        within = stretches.masked_fill((order != stretch)[:, :, None], 0).sum(1)
        return stretch * STRETCH + _first_past(within, target)

    def logprobs(self) -> Tensor:
        return self.scores.log_softmax(1)

    @staticmethod
    def report(ids: Any, logprobs: Tensor, logits: Tensor) -> Tensor:
        """[rows, 3]: the token, its logprob, and a sum that is finite only if the logits are."""
        own = logprobs.masked_fill(_indices(logits.shape[1], logits) != ids, 0)
        checksum = (logits * 2.0**-24).sum(1, keepdim=True)  # which no sound row overflows
        return torch.cat([ids, own.sum(1, keepdim=True), checksum], 1)


def choose(logits: Tensor, kept: Candidates, rows: Settings) -> tuple[Tensor, Tensor]:
    """The `report` of each row's token, and all its logprobs."""
    if _may_hold(rows.fraction >= 0):
        _filter(kept, rows)
    chosen = _either(rows.fraction < 0, kept.best, lambda: kept.draw(rows.fraction))
    ids = _either(rows.given < 0, lambda: chosen, lambda: chosen * 0 + rows.given)
    logprobs = _either(rows.sampler_logprobs > 0, kept.logprobs, lambda: logits.log_softmax(1))
    return kept.report(ids, logprobs, logits), logprobs


def _may_hold(condition: Tensor | bool) -> bool:
    return condition is not False


def _either(is_first: Tensor | bool, a: Callable[[], Any], b: Callable[[], Any]) -> Any:
    """Only the one that is needed, if all rows agree."""
    if isinstance(is_first, bool):
        return a() if is_first else b()
    return torch.where(is_first, a(), b())


def _filter(kept: Candidates, rows: Settings) -> None:
    kept.temper(rows.floor, rows.scale)
    if _may_hold(rows.most_gap < HUGE):
        kept.keep_within(kept.scores.abs(), rows.most_gap)
    if _may_hold(rows.top_k < HUGE):
        kept.keep_nearest(kept.scores.abs(), torch.ones_like(kept.scores), rows.top_k)
    if _may_hold(rows.top_p < HUGE):
        # From 1, so that scores tie if they are too close for their probabilities to differ.
        kept.keep_nearest(1 - kept.scores, kept.scores.softmax(1), rows.top_p)
    if _may_hold(rows.typical_p < HUGE):
        chances, logprobs = kept.scores.softmax(1), kept.scores.log_softmax(1)
        mean = _stretches(chances * logprobs).sum(2).sum(1, keepdim=True)
        kept.keep_nearest((logprobs - mean).abs(), chances, rows.typical_p)


def _first_past(weights: Tensor, target: Tensor) -> Tensor:
    """Where each row's running sum passes its target. Rounding cannot land it on a weight of 0."""
    indices, is_empty = _indices(weights.shape[1], weights), weights <= 0
    last = indices.masked_fill(is_empty, 0).amax(1, keepdim=True)
    is_early = is_empty | (weights.cumsum(1) <= target)
    return torch.where(is_early, last, indices).amin(1, keepdim=True)


def _stretches(values: Tensor) -> Tensor:
    """Threads would share out the sum of a whole row, and their number would change its bits."""
    return F.pad(values, (0, -values.shape[1] % STRETCH)).view(len(values), -1, STRETCH)


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device=like.device)[None]
