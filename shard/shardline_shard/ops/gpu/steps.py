"""Where a step's tokens read and write KV: worked out on the host, and sent to the GPU once."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span
from shardline_shard.model.layers.attention import Attention
from shardline_shard.ops.plain import PlainOps

BLOCK_SIZE = PlainOps.block_size
BUNDLE_VALUES = 2**24  # the scores, or the keys, that plain attention holds at a time


@dataclass(frozen=True)
class Addresses:
    # A tile is some consecutive tokens of one sequence: its first row in the step, its length,
    # its first position, and where the sequence's blocks begin in `blocks`.
    tiles: Tensor  # [tiles, 4]
    blocks: Tensor
    slots: Tensor  # [tokens]
    rotations: Tensor | None

    @classmethod
    def of(cls, plan: Sequence[Span], rotations: Tensor | None, tile_tokens: int) -> "Addresses":
        tiles, blocks, slots = array("i"), array("i"), array("q")
        for span in plan:
            for position in range(span.start, span.end, tile_tokens):
                count = min(tile_tokens, span.end - position)
                tiles.extend((len(slots) + position - span.start, count, position, len(blocks)))
            blocks.extend(span.blocks[: blocks_for(span.end, BLOCK_SIZE)])
            slots.extend(
                span.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
                for p in range(span.start, span.end)
            )
        return cls(
            torch.frombuffer(tiles, dtype=torch.int32).view(-1, 4),
            torch.frombuffer(blocks, dtype=torch.int32),
            torch.frombuffer(slots, dtype=torch.int64),
            rotations,
        )

    def to(self, device: torch.device) -> "Addresses":
        rotations = None if self.rotations is None else self.rotations.contiguous().to(device)
        tiles, blocks, slots = (each.to(device) for each in (self.tiles, self.blocks, self.slots))
        return Addresses(tiles, blocks, slots, rotations)


@dataclass(frozen=True)
class Bundle:
    """Tokens that plain attention takes at once: some of a prompt, or one of many sequences."""

    rows: Tensor  # [sequences, tokens]
    positions: Tensor  # the same shape
    context: Tensor  # [sequences, the longest one's length], as slots


class Step:
    def __init__(
        self, plan: Sequence[Span], rotations: Tensor | None, device: torch.device
    ) -> None:
        self.plan = plan
        self.rotations = rotations  # on the host
        self._device = device
        self._addresses: dict[int, Addresses] = {}
        self._bundles: dict[Attention, list[Bundle]] = {}

    @cached_property
    def is_decoding(self) -> bool:
        return all(len(span.token_ids) == 1 for span in self.plan)

    def addresses(self, tile_tokens: int = 1) -> Addresses:
        tile_tokens = 1 if self.is_decoding else tile_tokens
        if tile_tokens not in self._addresses:
            on_host = Addresses.of(self.plan, self.rotations, tile_tokens)
            self._addresses[tile_tokens] = on_host.to(self._device)
        return self._addresses[tile_tokens]

    def bundles(self, attention: Attention) -> list[Bundle]:
        if attention not in self._bundles:
            self._bundles[attention] = [*self._make_bundles(attention)]
        return self._bundles[attention]

    def _make_bundles(self, attention: Attention) -> Iterator[Bundle]:
        single: list[tuple[int, int]] = []  # the length and the row of each span of one token
        row = 0
        for span in self.plan:
            count = len(span.token_ids)
            if count == 1:
                single.append((span.end, row))
            else:
                most = max(1, BUNDLE_VALUES // (span.end * attention.heads))
                whole = self._context([row + count - 1], span.end)
                for at in range(0, count, most):
                    own = torch.arange(at, min(at + most, count), device=self._device)[None]
                    seen = whole[:, : span.start + at + own.shape[1]]
                    yield Bundle(row + own, span.start + own, seen)
            row += count

        single.sort(reverse=True)
        while single:
            longest = single[0][0]
            most = max(1, BUNDLE_VALUES // (longest * attention.kv_heads * attention.head_dim))
            rows, single = [row for _, row in single[:most]], single[most:]
            on_device = torch.tensor(rows, device=self._device)[:, None]
            yield Bundle(
                on_device, self.addresses().tiles[on_device, 2], self._context(rows, longest)
            )

    def _context(self, rows: list[int], length: int) -> Tensor:
        """The slots up to each row's own. That one is repeated, since any other may hold NaN."""
        at = self.addresses()  # a tile for each token
        tiles = at.tiles[rows].long()
        positions = torch.arange(length, device=self._device).minimum(tiles[:, 2:3])
        blocks = at.blocks[tiles[:, 3:] + positions // BLOCK_SIZE].long()
        return blocks * BLOCK_SIZE + positions % BLOCK_SIZE
