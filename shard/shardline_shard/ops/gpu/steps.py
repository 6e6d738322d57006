"""Where a step's tokens read and write their state: worked out on the host, and sent once."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span
from shardline_shard.ops import plain
from shardline_shard.ops.interface import Heads

BLOCK_SIZE = plain.PlainOps.block_size
BUNDLE_VALUES = 2**24  # the scores, or the keys, that plain attention holds at a time


class Step(plain.Step):
    """Each list of addresses goes to the GPU when a layer first asks for it."""

    def __init__(
        self, plan: Sequence[Span], rotations: Tensor | None, device: torch.device, room: int = 0
    ) -> None:
        """A list has `room` for so many numbers, if it is to be refilled with a longer one."""
        super().__init__(plan, rotations)
        self.device = device
        self.is_decoding = all(len(span.token_ids) == 1 for span in plan)
        self._room = room
        self._sent: dict[tuple[Callable[..., Sequence[int]], tuple[Any, ...]], Tensor] = {}
        self._bundles: dict[Heads, list[tuple[Tensor, int]]] = {}

    @cached_property
    def sent_rotations(self) -> Tensor | None:
        return None if self.rotations is None else self.rotations.contiguous().to(self.device)

    def sent(self, make: Callable[..., Sequence[int]], *args: Any, room: int = 0) -> Tensor:
        """`make(plan, *args)`, as int32 on the GPU."""
        if (make, args) not in self._sent:
            own = torch.frombuffer(make(self.plan, *args), dtype=torch.int32)
            self._sent[make, args] = F.pad(own, (0, max(0, room - len(own)))).to(self.device)
        return self._sent[make, args]

    def refill(self, plan: Sequence[Span], rotations: Tensor | None) -> None:
        """Put the addresses of as many other tokens in the same memory, where a graph reads."""
        for (make, args), buffer in self._sent.items():
            new = torch.frombuffer(make(plan, *args), dtype=torch.int32)
            buffer[: len(new)].copy_(new)
        if self.sent_rotations is not None and rotations is not None:
            self.sent_rotations[:, : rotations.shape[1]].copy_(rotations)

    def tiles(self, num_tokens: int = 1) -> Tensor:
        """A tile is up to so many consecutive tokens of a span.

        [tiles, its first row in the step, its length, its first position, and its span]
        """
        return self.sent(_tiles, 1 if self.is_decoding else num_tokens).view(-1, 4)

    def block_table(self, table: int, window: int | None) -> Tensor:
        """Span s has position p in block `result[result[s] + p // BLOCK_SIZE]`, if it sees p."""
        return self.sent(_block_table, table, window, room=self._room)

    def bundles(self, heads: Heads) -> list[tuple[Tensor, int]]:
        """What plain attention takes at once: some of a prompt, or one token of many spans.

        Each is rows, as [spans, tokens], and the most positions that one of the spans sees.
        """
        if heads not in self._bundles:
            on_host = _bundles(self.plan, heads)
            self._bundles[heads] = [(torch.tensor(r, device=self.device), n) for r, n in on_host]
        return self._bundles[heads]


def _tiles(plan: Sequence[Span], num_tokens: int) -> Sequence[int]:
    tiles, row = array("i"), 0
    for number, span in enumerate(plan):
        count = len(span.token_ids)
        for at in range(0, count, num_tokens):
            tiles.extend((row + at, min(num_tokens, count - at), span.start + at, number))
        row += count
    return tiles


def _block_table(plan: Sequence[Span], table: int, window: int | None) -> Sequence[int]:
    """Only what the window covers, so that a long sequence costs the host no more."""
    numbers = array("i", [0] * len(plan))
    for number, span in enumerate(plan):
        first = max(0, span.start + 1 - window) // BLOCK_SIZE if window else 0
        numbers[number] = len(numbers) - first
        numbers.extend(span.tables[table][first : blocks_for(span.end, BLOCK_SIZE)])
    return numbers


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
