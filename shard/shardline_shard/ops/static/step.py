"""Where a graph's tokens read and write their state: arrays on the host, and tensors in the graph.

A graph has rows of equally many tokens. Each span takes a row, and the rest is padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.kinds import STATIC_BLOCK_SIZE as BLOCK_SIZE
from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span

Integers: TypeAlias = NDArray[np.int32]


class Table(NamedTuple):
    places: Tensor  # [rows x tokens]: where in a cache each token is written
    blocks: Tensor  # [rows, blocks]: those that each row attends to
    positions: Tensor  # [rows, tokens], counted from the first of those


@dataclass(frozen=True)
class Step:
    positions: Tensor  # [rows, tokens]
    last: Tensor  # [1]: the index of a row's last token that is not padding
    chains: Tensor  # for recurrent state: see `recurrent.chains`
    tables: Sequence[Table]
    rotations: Tensor | None


def table_arrays(
    spans: Sequence[Span],
    table: int,
    window: int | None,
    shape: tuple[int, int, int],
    spare_block: int,
) -> Iterator[Integers]:
    """The fields of a `Table`, for so many rows, tokens and blocks. Padding has the spare block."""
    num_rows, num_tokens, width = shape
    if window:  # the oldest token that a row sees may be the last of its block
        width = min(width, 1 + blocks_for(window + num_tokens - 2, BLOCK_SIZE))
    blocks = np.full((num_rows, width), spare_block, np.int32)
    positions = np.full((num_rows, num_tokens), -1, np.int32)
    for row, span in enumerate(spans):
        first = max(0, span.start + 1 - window) // BLOCK_SIZE if window else 0
        own = span.tables[table][first : blocks_for(span.end, BLOCK_SIZE)]
        start, count = span.start - first * BLOCK_SIZE, len(span.token_ids)
        blocks[row, : len(own)], positions[row, :count] = own, range(start, start + count)
    is_padding, positions = positions < 0, positions.clip(0)
    written = np.take_along_axis(blocks, positions // BLOCK_SIZE, 1)
    places = np.where(is_padding, spare_block, written) * BLOCK_SIZE + positions % BLOCK_SIZE
    yield from (places.ravel(), blocks, positions)
