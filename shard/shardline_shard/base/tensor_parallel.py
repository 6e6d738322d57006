"""Tensor parallelism: which part of each dimension a rank holds.

Every rank holds the same shapes. What does not divide evenly is padded with zeros, which add
nothing to any sum, and a KV head is copied to each rank that has some of its query heads.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """The stored values from `start` up to `stop`, and then zeros, to make `size` in all."""

    start: int
    stop: int
    size: int

    @classmethod
    def whole(cls, length: int) -> "Run":
        return cls(0, length, length)

    @classmethod
    def part(cls, index: int, size: int, length: int) -> "Run":
        return cls(min(index * size, length), min((index + 1) * size, length), size)

    @property
    def stored(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def padding(self) -> int:
        return self.size - (self.stop - self.start)

    def after(self, offset: int) -> "Run":
        return Run(self.start + offset, self.stop + offset, self.size)

    def times(self, width: int) -> "Run":
        return Run(self.start * width, self.stop * width, self.size * width)


@dataclass(frozen=True)
class Share:
    """One rank's part of a model that `num_ranks` split."""

    rank: int = 0
    num_ranks: int = 1

    def of(self, length: int) -> Run:
        return Run.part(self.rank, -(-length // self.num_ranks), length)

    def heads(self, heads: int, kv_heads: int) -> tuple[Run, Run]:
        """The rank's query heads, and its KV heads."""
        group = heads // kv_heads
        if (copies := self.num_ranks // kv_heads) <= 1:
            kv = self.of(kv_heads)
            return kv.times(group), kv
        head, copy = divmod(self.rank, copies)
        queries = Share(copy, copies).of(group).after(head * group)
        if head >= kv_heads:  # one of the ranks that are left over
            queries = Run(0, 0, queries.size)
        return queries, Run.part(head, 1, kv_heads)


WHOLE = Share()
