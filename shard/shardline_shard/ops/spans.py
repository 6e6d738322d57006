"""A step's spans as arrays, so that addressing many of them takes no loop in Python."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardline_shard.base.plan import Span

Integers: TypeAlias = NDArray[np.int64]


class Spans(list[Span]):
    token_ids: Integers  # of all spans, end to end
    starts: Integers
    counts: Integers

    @classmethod
    def of(cls, plan: Sequence[Span]) -> "Spans":
        if isinstance(plan, Spans):
            return plan
        own = cls(plan)
        own.token_ids = integers([each for span in plan for each in span.token_ids])
        own.starts = integers([span.start for span in plan])
        is_decoding = len(own.token_ids) == len(plan)
        own.counts = np.ones(len(plan), np.int64)
        if not is_decoding:
            own.counts = integers([len(span.token_ids) for span in plan])
        return own

    @property
    def is_decoding(self) -> bool:
        return len(self.token_ids) == len(self)

    @property
    def ends(self) -> Integers:
        return self.starts + self.counts

    @property
    def positions(self) -> Integers:
        """Of each token."""
        return self.starts if self.is_decoding else counting_from(self.starts, self.counts)

    def slots_and_drafts(self) -> Integers:
        """[3, spans]: the slot that each reads, the one that it writes, and its drafted tokens."""
        return integers([n for s in self for n in (*s.slots, s.num_drafted)]).reshape(-1, 3).T

    def part(self, own: slice) -> "Spans":
        if own == slice(0, len(self)):
            return self
        first, counts = self.counts[: own.start].sum(), self.counts[own]
        part = Spans(self[own])
        part.token_ids = self.token_ids[first : first + counts.sum()]
        part.starts, part.counts = self.starts[own], counts
        return part

    def padded(self, idle: Span, size: int) -> "Spans":
        """With copies of a span that is token 0 at position 0."""
        if not (missing := size - len(self)):
            return self
        own, zeros = Spans(self + [idle] * missing), np.zeros(missing, np.int64)
        own.token_ids = np.concatenate([self.token_ids, zeros])
        own.starts = np.concatenate([self.starts, zeros])
        own.counts = np.concatenate([self.counts, zeros + 1])
        return own


def integers(values: Sequence[int]) -> Integers:
    if isinstance(values, range):
        return np.arange(values.start, values.stop)
    return np.fromiter(values, np.int64, len(values))


def counting_from(firsts: Integers | int, counts: Integers) -> Integers:
    """So many numbers from each of the firsts on, end to end."""
    before = counts.cumsum() - counts
    shifts: Integers = (firsts - before).repeat(counts)
    return shifts + np.arange(len(shifts))
