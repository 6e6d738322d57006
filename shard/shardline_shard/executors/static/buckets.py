"""The shapes that a static device compiles, and how a step is cut into runs of them.

This imports no torch.
"""

from bisect import bisect
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from shardline_shard.base.kinds import KINDS, STATIC_BLOCK_SIZE, STATIC_ROW_TOKENS
from shardline_shard.base.limits import Limits, blocks_for

BLOCK_SIZE, ROW_TOKENS = STATIC_BLOCK_SIZE, STATIC_ROW_TOKENS
SPARE_BLOCKS = KINDS["xla"].num_spares
MOST_PREFILL_TOKENS = KINDS["xla"].default_prefill_tokens
LEAST_PREFILL_TOKENS = 128
LEAST_BLOCKS = 8
FEW_ROWS = 16  # a decode graph of fewer takes as long as its weights do, so its sizes are far apart
# For each row of a larger one. With longer contexts a step takes more rows than it needs.
USUAL_BLOCKS = 6, 16


@dataclass(frozen=True, order=True)
class Bucket:
    """A row of a decode graph is one token. In a prefill graph, a span takes many rows."""

    rows: int
    tokens: int  # in each row
    blocks: int  # that they attend to, in all
    stage: str = ""  # of the sampler, for a graph that has only that

    def __str__(self) -> str:
        if self.stage:
            return f"{self.stage} {self.rows}"
        kind = "decode" if self.tokens == 1 else "prefill"
        return f"{kind} {self.rows * self.tokens} x {self.blocks * BLOCK_SIZE}"


def buckets_for(limits: Limits) -> list[Bucket]:
    """Smallest first. The last of each kind has both the most rows and the most blocks."""
    longest, batch = blocks_for(limits.max_total_tokens, BLOCK_SIZE), limits.max_batch_size
    # Rows that share blocks each count them, and a request's drafts must be in one run.
    fullest = max(limits.num_blocks, longest * min(batch, max(1, limits.max_draft_tokens)))
    buckets = []
    for rows in _decode_rows(batch):
        most = min(rows * longest, fullest)
        if rows < FEW_ROWS:
            sizes = _sizes(LEAST_BLOCKS * rows, most, 4)
        else:
            least, usual = (rows * each for each in USUAL_BLOCKS)
            sizes = _fine_sizes(least, most if rows == batch else min(most, usual))
        buckets += [Bucket(rows, 1, size) for size in sizes]

    tokens = min(limits.max_batch_prefill_tokens, limits.max_total_tokens, MOST_PREFILL_TOKENS)
    for rows in _sizes(LEAST_PREFILL_TOKENS // ROW_TOKENS, blocks_for(tokens, ROW_TOKENS), 2):
        least = max(LEAST_BLOCKS, rows)
        sizes = _sizes(least, max(longest, rows), 2 if rows * ROW_TOKENS >= tokens > 256 else 4)
        buckets += [Bucket(rows, ROW_TOKENS, size) for size in sizes]
    return sorted(buckets)


def sampler_buckets(limits: Limits) -> list[Bucket]:
    counts = sorted({bucket.rows for bucket in buckets_for(limits)})
    return [Bucket(n, 1, 0, stage) for n in counts for stage in ("penalise", "choose", "filter")]


class Ladder:
    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._decode = sorted(each for each in buckets if each.tokens == 1 and not each.stage)
        self._prefill = sorted(each for each in buckets if each.tokens > 1)
        self.most_decode_rows = self._decode[-1].rows
        self.most_prefill_tokens = self._prefill[-1].rows * ROW_TOKENS

    def runs(
        self, counts: Sequence[int], blocks: Sequence[int], joined: Container[int] = ()
    ) -> Iterator[tuple[slice, Bucket]]:
        """Of spans that have so many tokens, and see so many blocks. They stay in order, since one
        may read what an earlier one writes. One that is `joined` runs with the one before."""
        first = 0
        for is_decoding, group in groupby(counts, (1).__eq__):
            own, buckets = [*group], self._decode if is_decoding else self._prefill
            rows = [
                0,
                *accumulate(own if is_decoding else (blocks_for(n, ROW_TOKENS) for n in own)),
            ]
            seen, start = [0, *accumulate(blocks[first : first + len(own)])], 0
            while start < len(own):
                by_rows = bisect(rows, rows[start] + buckets[-1].rows)
                end = min(by_rows, bisect(seen, seen[start] + buckets[-1].blocks)) - 1
                while first + end in joined:
                    end -= 1
                assert end > start, "no graph holds this span"
                num_rows, num_blocks = rows[end] - rows[start], seen[end] - seen[start]
                bucket = next(b for b in buckets if b.rows >= num_rows and b.blocks >= num_blocks)
                yield slice(first + start, first + end), bucket
                start = end
            first += len(own)


def _decode_rows(most: int) -> list[int]:
    return [*(rows for rows in (1, 4) if rows < most), *_sizes(FEW_ROWS, most, 2)]


def _sizes(least: int, most: int, growth: int) -> list[int]:
    return [least, *_sizes(least * growth, most, growth)] if least < most else [most]


def _fine_sizes(least: int, most: int) -> list[int]:
    """Two for each doubling."""
    return sorted({*_sizes(least, most, 2), *_sizes(least * 4 // 3, most, 2)})
