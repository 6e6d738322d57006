"""Choose which tokens run in the next step, and who gives way when KV runs out.

Sequences are served oldest first. One that is decoding always gets its token; the others share the
step's budget of prompt tokens. A sequence that needs blocks takes them from any whose caller has
stopped collecting, and then from the newest, so the oldest always advances.
"""

from dataclasses import replace

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.limits import Limits, blocks_for
from shardline_shard.base.plan import Capabilities, Choice, Chunk, ChunkResult
from shardline_shard.engine.blocks import BlockPool
from shardline_shard.engine.sequence import Sequence


class Scheduler:
    def __init__(self, limits: Limits, capabilities: Capabilities) -> None:
        self._limits = limits
        self._capabilities = capabilities
        self.pool = BlockPool(limits.num_blocks)
        self.sequences: dict[Sequence, None] = {}  # an ordered set, oldest first
        self.num_set_asides = 0

    @property
    def num_spare_blocks(self) -> int:
        """What a new sequence could have without holding up one that is moving.

        This is an estimate: it supposes that one which waits will share what it could when it came.
        """
        spare, paused = self.pool.num_free, []
        for sequence in self.sequences:
            if self._is_paused(sequence):
                paused.append(sequence.blocks)
            elif not sequence.blocks:
                spare -= self._blocks_needed(sequence) - sequence.num_shared_blocks
        return max(0, spare + self.pool.num_held_only_by(paused))

    def prepare(self, sequence: Sequence) -> None:
        """Name a new sequence's blocks. This takes time, and needs no lock."""
        self._check_variant(sequence)
        if count := self._num_reusable_blocks(sequence):
            sequence.key(count - 1, self._limits.block_size)

    def add(self, sequence: Sequence) -> None:
        """Raises RequestError if there is no room for the blocks that would be its alone."""
        sequence.num_shared_blocks = self._count_shared(sequence)
        if self._blocks_needed(sequence) - sequence.num_shared_blocks > self.num_spare_blocks:
            raise RequestError(ErrorCode.BUSY, "The shard has no KV room for this prompt now.")
        self.sequences[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence]
        self._release(sequence)

    def plan(self) -> dict[Sequence, Chunk]:
        """Reserve the blocks for a step, and count its tokens as computed. The step must run."""
        plan: dict[Sequence, Chunk] = {}
        budget = full_budget = self._limits.max_batch_prefill_tokens
        spare_rows = self._capabilities.most_decode_rows - len(self.sequences)
        for sequence in self.sequences:
            if sequence.num_left == 0:  # the step that is running chooses its last token
                continue
            self._check_variant(sequence)
            decoding = bool(sequence.blocks) and self._num_wanted(sequence) == 1
            if self._is_paused(sequence) or sequence.is_compiling or (budget <= 0 and not decoding):
                continue
            has_room = sequence.length <= len(sequence.blocks) * self._limits.block_size
            if not (has_room or self._reserve(sequence)):
                budget = 0  # nobody newer may start on blocks that this one is waiting for
                continue
            count = self._num_wanted(sequence)
            if not decoding:
                if self._capabilities.chunks_prompts:
                    count = min(count, budget)
                elif count > budget and budget < full_budget:
                    budget = 0  # a whole prompt may exceed the budget only on its own
                    continue
                budget -= count
            plan[sequence] = chunk = self._advance(sequence, count)
            may_draft = sequence.drafter and decoding and not chunk.scored
            if may_draft and (draft := self._draft(sequence, spare_rows)):
                ids, spare_rows = sequence.token_ids + draft, spare_rows - len(draft)
                plan[sequence] = replace(chunk, token_ids=ids, end=len(ids), num_drafted=len(draft))
        if plan and self._capabilities.fixed_slots:
            resting = [s for s in self.sequences if s.num_computed and s not in plan]
            plan |= {sequence: self._advance(sequence, 0) for sequence in resting}
        return plan

    def commit(self, sequence: Sequence, chunk: Chunk, result: ChunkResult | RequestError) -> None:
        """Give the sequence the tokens that its chunk has chosen."""
        if isinstance(result, RequestError):
            if result.code is not ErrorCode.INVALID:
                self.pool.withdraw(chunk.tables[0])  # they may hold NaN
            result = ChunkResult(choice=Choice(0, 0))  # for a step that is already planned
        if chunk.samples:
            sequence.token_ids += [choice.id for choice in result.choices]
            sequence.length += len(result.confirmed)
            sequence.num_computed += len(result.confirmed)

    def take_back_last(self, sequence: Sequence, plan: dict[Sequence, Chunk]) -> None:
        """Keep a plan that has not begun from choosing a token for this sequence."""
        if (chunk := plan[sequence]).samples:
            chunk.end -= 1
            sequence.num_computed -= 1
            sequence.length -= 1
            if chunk.start == chunk.end:
                del plan[sequence]

    def _draft(self, sequence: Sequence, spare_rows: int) -> list[int]:
        """Only as many tokens as fit without setting anyone aside, or changing the variant."""
        assert sequence.drafter is not None
        size, length = self._limits.block_size, len(sequence.token_ids)
        room = (len(sequence.blocks) + self.pool.num_free) * size - length
        most = min(self._limits.max_draft_tokens, sequence.num_left, room, spare_rows)
        draft = sequence.drafter.draft(sequence.token_ids, most)
        length += len(draft)
        variant = self._capabilities.kv_variant(len(sequence.request.prompt_ids), length)
        if variant != sequence.variant:
            return []
        if (missing := blocks_for(length, size) - len(sequence.blocks)) > 0:
            sequence.blocks += self.pool.acquire([], missing) or []
        return draft

    def _blocks_needed(self, sequence: Sequence) -> int:
        return blocks_for(sequence.length, self._limits.block_size)

    def _num_reusable_blocks(self, sequence: Sequence) -> int:
        return self._capabilities.reuses_prefixes * sequence.num_reusable // self._limits.block_size

    def _count_shared(self, new: Sequence) -> int:
        """How many of its blocks a moving sequence holds, or will have computed before it."""
        count, most, size = 0, self._num_reusable_blocks(new), self._limits.block_size
        for other in self.sequences:
            end = 0 if self._is_paused(other) else min(most, len(other.token_ids) // size)
            # A key stands for all the blocks before it too, so none is compared twice.
            while count < end and other.key(count, size) == new.key(count, size):
                count += 1
        return count

    def _num_wanted(self, sequence: Sequence) -> int:
        """The most tokens of this sequence that the executor could take now."""
        if not self._capabilities.fixed_slots:
            return sequence.num_pending
        return 1 if sequence.num_computed else sequence.next_predicted

    def _is_paused(self, sequence: Sequence) -> bool:
        return sequence.num_uncollected >= self._limits.max_outputs_ahead

    def _check_variant(self, sequence: Sequence) -> None:
        lengths = len(sequence.request.prompt_ids), sequence.length
        if (variant := self._capabilities.kv_variant(*lengths)) != sequence.variant:
            if sequence.blocks:
                self._release(sequence)
            sequence.change_variant(variant)

    def _reserve(self, sequence: Sequence) -> bool:
        """Give the sequence blocks for all its known tokens, setting others aside if need be."""
        while (missing := self._blocks_needed(sequence) - len(sequence.blocks)) > 0:
            cached = [] if sequence.blocks else self._find_prefix(sequence)
            if blocks := self.pool.acquire(cached, missing - len(cached)):
                sequence.blocks += blocks
                sequence.num_computed += len(cached) * self._limits.block_size
                if sequence.num_cached is None:
                    prompt_length = len(sequence.request.prompt_ids)
                    sequence.num_cached = min(sequence.num_computed, prompt_length)
            elif victim := self._choose_victim(sequence):
                self._release(victim)
                self.num_set_asides += 1
            else:
                return False
        return True

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        size, count = self._limits.block_size, self._num_reusable_blocks(sequence)
        return self.pool.find(sequence.key(index, size) for index in range(count))

    def _choose_victim(self, needy: Sequence) -> Sequence | None:
        by_age = list(self.sequences)
        newer = by_age[by_age.index(needy) + 1 :]
        candidates = newer + [s for s in by_age if self._is_paused(s)]
        return next((s for s in reversed(candidates) if s.blocks), None)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = sequence.num_published = 0

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start, size = sequence.num_computed, self._limits.block_size
        sequence.num_computed = end = start + count
        if self._capabilities.reuses_prefixes:
            # Published before they are computed, so that requests which arrive together share.
            while (index := sequence.num_published) < min(end, len(sequence.token_ids)) // size:
                self.pool.publish(sequence.blocks[index], sequence.key(index, size))
                sequence.num_published += 1
        sequence.length += end == sequence.length
        # The logits at position p score the token at p + 1.
        if scored := sequence.unscored:
            scored = scored[: max(0, end + 1 - scored.start)]
            sequence.unscored = sequence.unscored[len(scored) :]
        return Chunk(sequence.request, sequence.token_ids, start, end, [sequence.blocks], scored)
