"""Where a step's tokens read and write their state: worked out on the host, and sent once."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline_shard.base.plan import Span
from shardline_shard.ops import plain
from shardline_shard.ops.block_tables import BlockTables
from shardline_shard.ops.interface import Heads
from shardline_shard.ops.spans import Integers, Spans, counting_from
from shardline_shard.ops.transfers import send

BLOCK_SIZE = plain.PlainOps.block_size
BUNDLE_VALUES = 2**24  # the scores, or the keys, that plain attention holds at a time
PART_TOKENS = 128  # a part of a context is a multiple of this


class Tables:
    """The block tables, which stay on the GPU. A step sends the entries that it has added."""

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        """So many tables, sequences and blocks."""
        self._width = shape[2] + -shape[2] % 4  # Triton compiles anew for another alignment
        self._own = BlockTables((*shape[:2], self._width), BLOCK_SIZE)
        self._flat = self._own.blocks.reshape(shape[0], -1)
        self.blocks = torch.zeros(self._flat.shape, dtype=torch.int32, device=device)

    def update(self, spans: Spans) -> Integers:
        """Span s has position p in `blocks[table, result[s] + p // BLOCK_SIZE]`, if it sees p."""
        rows, changed = self._own.update(spans)
        if changed:
            places = np.array([changed], np.int32)
            sent = send(np.concatenate([places, self._flat[:, places[0]]]), self.blocks.device)
            self.blocks[:, sent[0]] = sent[1:]
        return rows * self._width


class Step(plain.Step):
    """Each list of addresses goes to the GPU when a layer first asks for it."""

    def __init__(
        self,
        plan: Sequence[Span],
        rotations: Tensor | None,
        tables: Tables,
        is_graphs: bool = False,
    ) -> None:
        """A graph's is refilled, so its lists have room for any step of as many tokens."""
        super().__init__(plan, rotations)
        self.spans, self.tables, self.is_graphs = Spans.of(plan), tables, is_graphs
        self.device, self.is_decoding = tables.blocks.device, self.spans.is_decoding
        self._sent: dict[tuple[Callable[..., Integers], tuple[Any, ...]], tuple[Integers, Tensor]]
        self._sent = {}
        self._bundles: dict[Heads, list[tuple[Tensor, int]]] = {}

    @cached_property
    def offsets(self) -> Integers:
        """Of each span's blocks, in a table."""
        return self.tables.update(self.spans)

    @cached_property
    def sent_rotations(self) -> Tensor | None:
        return None if self.rotations is None else send(self.rotations.contiguous(), self.device)

    def sent(self, make: Callable[..., Integers], *args: Any) -> tuple[Integers, Tensor]:
        """`make(self, *args)`, and the same as int32 on the GPU."""
        if (make, args) not in self._sent:
            own = make(self, *args)
            self._sent[make, args] = own, send(own.astype(np.int32, "C"), self.device)
        return self._sent[make, args]

    def refill(self, spans: Spans, rotations: Tensor | None) -> None:
        """Put the addresses of as many other tokens in the same memory, where a graph reads."""
        self.spans, self.offsets = spans, self.tables.update(spans)
        for (make, args), (_, buffer) in self._sent.items():
            send(make(self, *args).astype(np.int32, "C"), self.device, buffer)
        if self.sent_rotations is not None and rotations is not None:
            for own, new in zip(self.sent_rotations, rotations, strict=True):
                send(new, self.device, own[: new.shape[0]])

    def bundles(self, heads: Heads) -> list[tuple[Tensor, int]]:
        """What plain attention takes at once: some of a prompt, or one token of many spans.

        Each is rows, as [spans, tokens], and the most positions that one of the spans sees.
        """
        if heads not in self._bundles:
            on_host = _bundles(self.plan, heads)
            self._bundles[heads] = [(send(np.array(r), self.device), n) for r, n in on_host]
        return self._bundles[heads]


def places(step: Step) -> Integers:
    """[tokens, its position and its span's offset]"""
    return np.array([step.spans.positions, step.offsets.repeat(step.spans.counts)]).T


def work(
    step: Step, among: tuple[int, ...] | None, tile_tokens: int, window: int | None, most_cuts: int
) -> Integers:
    """Attention's items, for the spans of one token or else for those `among` the others.

    A tile is up to so many consecutive tokens of a span. Its context is cut into parts, by the
    real lengths, so that the items are about equal and one long sequence holds up nobody. Each has:
    its tile's first row in the step, length and first position; its span's offset; where its part
    starts and ends; and which that is, of how many. The longest tiles come first.
    """
    spans, offsets = step.spans, step.offsets
    counts, positions, rows = spans.counts, spans.starts, spans.counts.cumsum() - spans.counts
    if not step.is_decoding:
        own = np.flatnonzero(counts == 1) if among is None else np.array(among)
        each = (counts[own] - 1) // tile_tokens + 1
        at, own = counting_from(0, each) * tile_tokens, own.repeat(each)
        counts, positions = np.minimum(counts[own] - at, tile_tokens), positions[own] + at
        rows, offsets = rows[own] + at, offsets[own]
    ends = positions + counts
    starts = (positions + 1 - window).clip(0) if window else ends * 0
    lengths = ends - starts
    size = (int(lengths.sum()) // (most_cuts * PART_TOKENS) + 1) * PART_TOKENS
    parts = (lengths - 1) // size + 1
    order = (-lengths).argsort()
    items: Integers = np.array([rows, counts, positions, offsets, starts, ends, parts, parts])
    items = items.take(order.repeat(parts := parts[order]), 1)
    items[6] = counting_from(0, parts)
    items[4] += items[6] * size
    items[5] = np.minimum(items[5], items[4] + size)
    if not step.is_graphs:
        listed: Integers = items.T
        return listed
    whole = np.zeros((len(spans) + most_cuts, 8), np.int64)
    whole[: items.shape[1]] = items.T
    return whole


def _bundles(plan: Sequence[Span], heads: Heads) -> Iterator[tuple[Sequence[Sequence[int]], int]]:
    single, end = [], 0  # what each span of one token sees, and its row
    for span in plan:
        rows, window = range(end, end := end + len(span.token_ids)), heads.window or span.end
        if len(rows) == 1:
            single.append((min(span.end, window), rows))
            continue
        most = max(1, BUNDLE_VALUES // (span.end * heads.heads))
        for at in range(0, len(rows), most):
            own = rows[at : at + most]
            yield [own], min(span.start + at, window - 1) + len(own)

    single.sort(key=lambda each: -each[0])
    while single:
        longest = single[0][0]
        most = max(1, BUNDLE_VALUES // (longest * heads.kv_heads * heads.head_dim))
        yield [rows for _, rows in single[:most]], longest
        del single[:most]
