"""Hand out blocks and slots, and find what a sequence can take from the prefix cache.

A cached prefix serves if each table has the blocks that its window reaches and, with recurrent
layers, if a copy of their state was kept just there. That state cannot be rewound, so copies are
kept where they are likely to be asked for: near a prompt's end, at a reply's last whole block, and
where two prompts part. Keeping one moves no data: the next chunk only writes to another slot.
"""

import itertools

from shardline_shard.base.limits import Limits, blocks_for
from shardline_shard.base.plan import Chunk
from shardline_shard.engine.blocks import BlockPool
from shardline_shard.engine.sequence import Sequence

NO_BLOCK = -1  # in a table, before a cached prefix's window
# A chat template ends a prompt with a few tokens that the next turn's history leaves out.
TEMPLATE_TAIL_TOKENS = 8
_KEYS = itertools.count(1)  # an executor can outlive a state manager


class StateManager:
    def __init__(self, limits: Limits, reuses_prefixes: bool) -> None:
        self.blocks = BlockPool(limits.num_blocks)
        self.slots = BlockPool(limits.num_slots)
        self.is_recurrent = limits.num_slots > 0
        self.keeps_copies = self.is_recurrent and reuses_prefixes
        self._reuses_prefixes = reuses_prefixes
        self._size = limits.block_size
        self._windows = limits.windows
        self._moving: set[Sequence] = set()  # the last plan takes their state to another slot

    def num_reusable_blocks(self, sequence: Sequence) -> int:
        return self._reuses_prefixes * sequence.num_reusable // self._size

    def begin_plan(self) -> None:
        """Only now may another sequence write to the slots that the last plan read."""
        for sequence in self._moving:
            source, target = sequence.slots
            self.slots.release([source])
            sequence.slots = target, target
        self._moving.clear()

    def start(self, sequence: Sequence) -> bool:
        """Give it the longest cached prefix, and a slot. If none is free, one will be next step."""
        count, count_of_kv = self._find_prefix(sequence)
        if self.is_recurrent:
            copy = self.slots.find([sequence.key(count - 1, self._size)]) if count else []
            if not (slots := self.slots.acquire(copy, 1)):
                return False
            sequence.slots = slots[0], slots[-1]
        if self.keeps_copies:
            tail = (len(sequence.request.prompt_ids) - TEMPLATE_TAIL_TOKENS) // self._size
            sequence.copy_points |= {count_of_kv * self._size, tail * self._size}

        sequence.tables_key = next(_KEYS)
        sequence.num_computed, sequence.num_published = count * self._size, count
        sequence.num_freed = [self._first_seen(w, sequence.num_computed) for w in self._windows]
        for table, first in enumerate(sequence.num_freed):
            keys = ((table, sequence.key(index, self._size)) for index in range(first, count))
            cached = self.blocks.acquire(self.blocks.find(keys), 0) or []
            sequence.tables.append([NO_BLOCK] * first + cached)
        return True

    def next_stop(self, sequence: Sequence) -> int:
        """Where its next chunk must end at the latest, so that a copy can be kept."""
        ahead = (point for point in sequence.copy_points if point > sequence.num_computed)
        return min(ahead, default=sequence.length)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Blocks for its next chunk, up to `end`. Those that its windows have passed are freed."""
        for number, window in enumerate(self._windows):
            first, freed = self._first_seen(window, sequence.num_computed), sequence.num_freed
            if first > freed[number]:
                self.blocks.release(sequence.tables[number][freed[number] : first])
                freed[number] = first
        return self.extend(sequence, end)

    def extend(self, sequence: Sequence, end: int) -> bool:
        """All or nothing. A table with no window gets blocks for all the known tokens at once."""
        if max(end, len(sequence.token_ids)) <= len(sequence.tables[-1]) * self._size:
            return True  # windows come last, so that table is the shortest
        missing = []
        for table, window in zip(sequence.tables, self._windows, strict=True):
            length = end if window else max(end, len(sequence.token_ids))
            missing += [table] * (blocks_for(length, self._size) - len(table))
        blocks = self.blocks.acquire([], len(missing))
        for table, block in zip(missing, blocks or [], strict=False):
            table.append(block)
        return blocks is not None

    def room_for_drafts(self, sequence: Sequence) -> int:
        """So many fit without preempting anyone, and without passing the place of a copy."""
        length, tables = len(sequence.token_ids), sequence.tables
        room = (len(tables[-1]) + self.blocks.num_free // len(tables)) * self._size - length
        return min(room, (-length - 1) % self._size) if self.keeps_copies else room

    def advance(self, sequence: Sequence, end: int) -> None:
        """Count its tokens up to `end` as computed. The step must run."""
        start, sequence.num_computed = sequence.num_computed, end
        if self.keeps_copies and start and start % self._size == 0:
            self._keep_copy(sequence, start)
        if sequence.slots[0] != sequence.slots[1]:
            self._moving.add(sequence)
        if self._reuses_prefixes:
            # Published before they are computed, so that requests which arrive together share.
            num_whole = min(end, len(sequence.token_ids)) // self._size
            while (index := sequence.num_published) < num_whole:
                for number, table in enumerate(sequence.tables):
                    if index >= sequence.num_freed[number]:  # drafts can outrun a short window
                        self.blocks.publish(table[index], (number, sequence.key(index, self._size)))
                sequence.num_published += 1

    def withdraw(self, sequence: Sequence, chunk: Chunk) -> None:
        """Take all that a chunk has read out of the prefix cache."""
        for table in chunk.tables:
            self.blocks.withdraw(table)
        for key in sequence.keys:
            self.slots.withdraw(self.slots.find([key]))

    def release(self, sequence: Sequence) -> None:
        if sequence.tables and self.is_recurrent:
            self.slots.release([*dict.fromkeys(sequence.slots)])
            self._moving.discard(sequence)
        for table, num_freed in zip(sequence.tables, sequence.num_freed, strict=True):
            self.blocks.release(table[num_freed:])
        sequence.tables, sequence.num_freed = [], []
        sequence.num_computed = sequence.num_published = sequence.num_to_redo = 0
        sequence.steady_until = 0

    def _first_seen(self, window: int | None, position: int) -> int:
        """The first block that a token at this position reads."""
        return max(0, position + 1 - window) // self._size if window else 0

    def _find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """In blocks: the longest prefix that serves, and the longest whose KV would."""
        count = count_of_kv = 0
        gaps = [-1] * len(self._windows)  # the last block that each table lacks
        for index in range(self.num_reusable_blocks(sequence)):
            key, end, has_kv = sequence.key(index, self._size), (index + 1) * self._size, True
            for table, window in enumerate(self._windows):
                if (table, key) not in self.blocks:
                    if not window:
                        return count, count_of_kv
                    gaps[table] = index
                has_kv = has_kv and gaps[table] < self._first_seen(window, end)
            if has_kv:
                count_of_kv = index + 1
                if not self.is_recurrent or key in self.slots:
                    count = index + 1
        return count, count_of_kv

    def _keep_copy(self, sequence: Sequence, position: int) -> None:
        """An earlier step has computed it, so others may read it in this one."""
        is_wanted = position in sequence.copy_points
        if not is_wanted and position < len(sequence.request.prompt_ids):
            return
        (source, target), key = sequence.slots, sequence.key(position // self._size - 1, self._size)
        if source != target or key in self.slots:
            return
        if not is_wanted:  # it takes the place of the reply's last
            self.slots.withdraw(self.slots.find([sequence.reply_copy]))
            sequence.reply_copy = key
        if slots := self.slots.acquire([], 1):
            self.slots.publish(source, key)
            sequence.slots = source, slots[0]
