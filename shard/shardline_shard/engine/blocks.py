"""Track who holds each KV block or recurrent slot, and which prefix each is worth keeping for."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain


def block_key(previous_key: bytes, token_ids: Sequence[int]) -> bytes:
    """Name a full block by its tokens and all before them.

    The hash is a strong one because a collision would hand one caller's context to another.
    """
    return hashlib.sha256(previous_key + array("I", token_ids).tobytes()).digest()


class BlockPool:
    """A block is held by sequences, or idle with a prefix worth keeping, or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest unused first
        # A stack, so that memory which was touched before is reused before any that was not.
        self._blank = list(reversed(range(num_blocks)))
        self._block_by_key: dict[Hashable, int] = {}
        self._key_by_block: dict[int, Hashable] = {}
        self._last_count: tuple[object, int] | None = None  # until any block's holders change

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_by_key

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def num_held_only_by(self, holders: Sequence[tuple[Sequence[int], int]]) -> int:
        """How many more would be free if each of these tables were released, from an index on."""
        # It is asked for every token, and the lists can be long, so the last answer is kept.
        question = [(id(table), len(table)) for table, _ in holders]
        if self._last_count is None or self._last_count[0] != question:
            counts = Counter(chain.from_iterable(table[first:] for table, first in holders)).items()
            self._last_count = question, sum(self._num_holders[b] == n for b, n in counts)
        return self._last_count[1]

    def find(self, keys: Iterable[Hashable]) -> list[int]:
        """The blocks of the longest cached run of `keys`, from the first."""
        blocks = []
        for key in keys:
            if (block := self._block_by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, cached: Sequence[int], num_new: int) -> list[int] | None:
        """Hold the `cached` blocks and `num_new` others, or nothing if there are too few."""
        if num_new + sum(block in self._idle for block in cached) > self.num_free:
            return None
        for block in cached:
            self._idle.pop(block, None)
            self._last_count = None
        blocks = [*cached, *(self._take_free() for _ in range(num_new))]
        for block in blocks:
            self._num_holders[block] = self._num_holders.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        self._last_count = None
        # Last first: the end of a prefix is useless without its start, so it is evicted sooner.
        for block in reversed(blocks):
            self._num_holders[block] -= 1
            if self._num_holders[block] == 0:
                del self._num_holders[block]
                if block in self._key_by_block:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: Hashable) -> None:
        """Let others find a held block, unless another block has that prefix already."""
        if self._block_by_key.setdefault(key, block) == block:
            self._key_by_block[block] = key

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Stop offering these blocks to others."""
        for block in blocks:
            if (key := self._key_by_block.pop(block, None)) is not None:
                del self._block_by_key[key]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def withdraw_all(self) -> None:
        self.withdraw([*self._key_by_block])

    def scatter(self) -> None:
        """Hand out a new pool's last blocks first, so that none follows its neighbour."""
        first = (self.num_blocks - offset for offset in (8, 5, 2, 7, 4, 1, 6, 3))
        self._blank = self._blank[8:] + [block for block in first if block >= 0][::-1]

    def _take_free(self) -> int:
        if not self._blank:
            self.withdraw([next(iter(self._idle))])
        return self._blank.pop()
