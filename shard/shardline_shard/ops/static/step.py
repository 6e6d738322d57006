"""Where a graph's tokens read and write their state: arrays on the host, and tensors in the graph.

A graph has rows of equally many tokens. A span takes as many rows as it needs, and the rest is
padding. The blocks that the spans see are one list, so a long span widens no other's attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.kinds import STATIC_BLOCK_SIZE as BLOCK_SIZE
from shardline_shard.base.limits import blocks_for
from shardline_shard.ops.spans import Integers, Spans, counting_from


class Table(NamedTuple):
    places: Tensor  # [rows x tokens]: where in a cache each token is written
    blocks: Tensor  # [3, blocks]: each that is attended to, its span or -1, and its first position


@dataclass(frozen=True)
class Step:
    positions: Tensor  # [rows, tokens]
    last: Tensor  # [rows]: the index of each one's last token that is not padding
    spans: Tensor  # [rows]: whose each is. A row of padding is nobody's
    chains: Tensor  # for recurrent state: see `Layout.chains`
    tables: Sequence[Table]
    rotations: Tensor | None


def first_blocks(spans: Spans, window: int | None) -> Integers:
    """That each span sees."""
    return (spans.starts + 1 - window).clip(0) // BLOCK_SIZE if window else spans.starts * 0


class Layout:
    """Some spans in a graph's rows. Padding is token 0 at position 0."""

    def __init__(self, spans: Spans, num_rows: int, row_tokens: int) -> None:
        self.spans, self._shape = spans, (num_rows, row_tokens)
        self._rows_each = (spans.counts - 1) // row_tokens + 1
        self.last_rows = self._rows_each.cumsum() - 1  # of each span
        self._real: Integers | slice = slice(len(spans))  # where its tokens are, among all
        self.last, self.owners = np.zeros(num_rows, np.int32), np.full(num_rows, -2, np.int32)
        owners = np.arange(len(spans)).repeat(self._rows_each)
        self.owners[: len(owners)] = owners
        if row_tokens > 1:
            first_rows = self.last_rows + 1 - self._rows_each
            self._real = counting_from(first_rows * row_tokens, spans.counts)
            self.last[: len(owners)] = row_tokens - 1
            self.last[self.last_rows] = (spans.counts - 1) % row_tokens

    def spread(self, by_token: NDArray[Any], padding: int = 0) -> NDArray[Any]:
        """[tokens, ...] -> [rows x tokens in each, ...]"""
        shape = self._shape[0] * self._shape[1], *by_token.shape[1:]
        whole = np.full(shape, padding, by_token.dtype)
        whole[self._real] = by_token
        return whole

    def table(
        self, blocks: NDArray[np.int32], rows: Integers, window: int | None, room: int, spare: int
    ) -> list[NDArray[Any]]:
        """The fields of a `Table`, from one of `BlockTables` and the spans' rows in it."""
        spans, (num_rows, row_tokens) = self.spans, self._shape
        if window:  # the oldest token that a row sees may be the last of its block
            room = min(room, num_rows * (1 + blocks_for(window + row_tokens - 2, BLOCK_SIZE)))
        firsts, positions = first_blocks(spans, window), spans.positions
        counts, flat = (spans.ends - 1) // BLOCK_SIZE + 1 - firsts, blocks.ravel()
        numbers, offsets = counting_from(firsts, counts), rows * blocks.shape[1]
        seen = np.empty((3, room), np.int32)
        seen[:, len(numbers) :] = (spare,), (-1,), (0,)
        seen[0, : len(numbers)] = flat.take(offsets.repeat(counts) + numbers)
        seen[1, : len(numbers)] = np.arange(len(spans)).repeat(counts)
        seen[2, : len(numbers)] = numbers * BLOCK_SIZE
        written = flat.take(offsets.repeat(spans.counts) + positions // BLOCK_SIZE)
        return [
            self.spread(written * BLOCK_SIZE + positions % BLOCK_SIZE, spare * BLOCK_SIZE),
            seen,
        ]

    def chains(self, spare_slot: int) -> NDArray[np.int32]:
        """[3, rows]: the slot that each reads, the one that it writes, and its chain's first row.

        To read the spare slot is to start from zeros. What nobody will need is written there.
        """
        table = np.full((3, self._shape[0]), spare_slot, np.int32)
        table[2] = rows = np.arange(self._shape[0])
        if not (spare_slot and self.spans):
            return table
        sources, targets, drafted = self.spans.slots_and_drafts().repeat(self._rows_each, 1)
        sources[self.spans.starts.repeat(self._rows_each) == 0] = spare_slot
        follows = np.append(False, targets[1:] == targets[:-1])
        firsts = np.maximum.accumulate(np.where(follows, 0, rows[: len(follows)]))
        is_needless = (drafted > 0) | np.append((follows & (drafted == 0))[1:], False)
        table[:, : len(firsts)] = (
            sources[firsts],
            np.where(is_needless, spare_slot, targets),
            firsts,
        )
        return table
