"""Choose which tokens run in the next step, and who is preempted when KV runs out.

Sequences are served by priority, and then oldest first. One that is decoding always gets its token;
the others share the step's budget of prompt tokens. A sequence that needs blocks takes them from
any whose caller has stopped collecting, and then from the last in line, so the first advances.

A step has the weights of the first in line, and the adapters of as many as there are slots for.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Chunk, ChunkResult
from shardline_shard.engine.sequence import Sequence
from shardline_shard.engine.state_manager import StateManager

# A swap may take seconds, so a slow reader of the old weights does not get one for each token.
LEAST_STAY_PLANS = 256
NONE_SCORED = range(0)

Results = Iterable[tuple[Sequence, Chunk, ChunkResult | RequestError]]


class Scheduler:
    def __init__(self, limits: Limits, capabilities: Capabilities) -> None:
        self._limits = limits
        self._capabilities = capabilities
        self.states = StateManager(limits, capabilities.reuses_prefixes)
        self.sequences: dict[Sequence, None] = {}  # an ordered set: the line
        self.num_preemptions = 0
        self._weights, self._num_plans_alike = "", 0
        self.only_weights: str | None = None  # all others wait while these are checked

    @property
    def num_spare_blocks(self) -> int:
        """What a new sequence could have without holding up one that is moving.

        This is an estimate: it supposes that one which waits will share what it could when it came.
        """
        pool = self.states.blocks
        spare, paused = pool.num_free, list[tuple[list[int], int]]()
        for sequence in self.sequences:
            if self._is_paused(sequence):
                paused += zip(sequence.tables, sequence.num_freed, strict=True)
            elif not sequence.tables:
                spare -= self._own_blocks(sequence)
        return max(0, spare + pool.num_held_only_by(paused))

    def prepare(self, sequence: Sequence) -> None:
        """Name a new sequence's blocks. This takes time, and needs no lock."""
        self._check_variant(sequence)
        if count := self.states.num_reusable_blocks(sequence):
            sequence.key(count - 1, self._limits.block_size)

    def add(self, sequence: Sequence, *, waits: bool = False) -> None:
        """Unless it `waits`, raises RequestError if there is no room for blocks of its own."""
        sequence.num_shared_blocks, leader = self._count_shared(sequence)
        if not waits and self._own_blocks(sequence) > self.num_spare_blocks:
            raise RequestError(ErrorCode.BUSY, "The shard has no KV room for this prompt now.")
        last, self.sequences[sequence] = next(reversed(self.sequences), sequence), None
        if sequence.request.priority < last.request.priority:
            self.sequences = dict.fromkeys(sorted(self.sequences, key=lambda s: s.request.priority))
        if leader and self.states.keeps_copies:
            leader.copy_points.add(sequence.num_shared_blocks * self._limits.block_size)
            sequence.leader = leader

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence]
        self.states.release(sequence)
        sequence.leader = None

    def plan(self) -> dict[Sequence, Chunk]:
        """Reserve the state for a step, and count its tokens as computed. The step must run."""
        plan: dict[Sequence, Chunk] = {}
        budget = self._limits.max_batch_prefill_tokens
        spare_rows = self._capabilities.most_decode_rows - len(self.sequences)
        self.states.begin_plan()
        for sequence in self._in_turn():
            if (start := sequence.num_computed) < sequence.steady_until:  # as it nearly always is
                sequence.num_computed = end = start + 1
                plan[sequence] = self._chunk(sequence, start, end, NONE_SCORED, len(plan))
                continue
            if sequence.num_left == 0:  # the step that is running chooses its last token
                continue
            self._check_variant(sequence)
            if sequence.is_compiling or self._awaits_slow_mask(sequence):
                continue
            decoding = (
                bool(sequence.tables) and self._num_wanted(sequence) <= sequence.num_to_redo + 1
            )
            if decoding:
                count = self._num_wanted(sequence)
                count *= self._reserve(sequence, count)
                spare_rows -= sequence.num_to_redo
            elif budget <= 0 or self._waits_for_copy(sequence):
                continue
            else:
                count = self._reserve_prefill(sequence, budget)
                budget -= count + -count % self._capabilities.prompt_row_tokens
            if not count:
                budget = 0  # nobody newer may start on what this one is waiting for
                continue
            plan[sequence] = chunk = self._advance(sequence, count, len(plan))
            if decoding:
                sequence.steady_until = self._steady_until(sequence)
            may_draft = sequence.drafter and decoding and not chunk.scored
            if may_draft and (draft := self._draft(sequence, spare_rows)):
                ids, spare_rows = sequence.token_ids + draft, spare_rows - len(draft)
                plan[sequence] = replace(
                    chunk, token_ids=ids, end=len(ids), length=len(ids), num_drafted=len(draft)
                )
        if plan and self._capabilities.fixed_slots:
            resting = [s for s in self.sequences if s.num_computed and s not in plan]
            plan |= {s: self._advance(s, 0, at) for at, s in enumerate(resting, len(plan))}
        return plan

    def commit(self, results: Results) -> None:
        """Give each sequence the tokens that its chunk has chosen."""
        for sequence, chunk, result in results:
            if isinstance(result, RequestError):
                if result.code is not ErrorCode.INVALID:
                    self.states.withdraw(sequence, chunk)  # it may hold NaN
                sequence.token_ids += [0] * chunk.samples  # for a step that is already planned
            elif result.confirmed:
                sequence.token_ids += [choice.id for choice in result.choices]
                sequence.length += len(result.confirmed)
                if self.states.is_recurrent:  # no draft has reached the state, not even a right one
                    sequence.num_to_redo = len(result.confirmed)
                else:
                    sequence.num_computed += len(result.confirmed)
            elif result.choice:
                sequence.token_ids.append(result.choice.id)
                sequence.num_to_redo = 0

    def take_back(self, sequence: Sequence) -> None:
        """The token that the running step chooses for it will not count, so it is preempted."""
        self.states.release(sequence)
        sequence.length -= 1

    def _in_turn(self) -> list[Sequence]:
        """Those whose weights and adapters the next step can have."""
        most = self._limits.max_outputs_ahead
        moving, adapters = [s for s in self.sequences if s.num_uncollected < most], {""}
        wanted = moving[0].request.weights if moving else self._weights
        self._num_plans_alike += 1
        if wanted != self._weights and (
            self._num_plans_alike > LEAST_STAY_PLANS
            or all(sequence.request.weights != self._weights for sequence in moving)
        ):
            self._weights, self._num_plans_alike = wanted, 0
        weights = self._weights if self.only_weights is None else self.only_weights

        def takes_slot(adapter: str) -> bool:
            if len(adapters) <= self._limits.max_loras:
                adapters.add(adapter)
            return adapter in adapters

        return [
            sequence
            for sequence in moving
            if (request := sequence.request).weights == weights
            and (request.adapter in adapters or takes_slot(request.adapter))
        ][: self._limits.max_batch_size]

    def _steady_until(self, sequence: Sequence) -> int:
        """For one that is decoding: where it next needs a block, or anything else looked at."""
        request, size, position = sequence.request, self._limits.block_size, sequence.num_computed
        if request.guide or sequence.drafter or sequence.unscored or sequence.num_pending != 1:
            return 0
        # A block is published once its last id is known, which planning ahead puts off by a step.
        boundary = position + -position % size - (not self._capabilities.is_asynchronous)
        end = min(boundary, position + sequence.num_left)
        variant = self._capabilities.kv_variant(len(request.prompt_ids), end)
        return end if variant == sequence.variant else 0

    def _awaits_slow_mask(self, sequence: Sequence) -> bool:
        """Its last token is still being chosen, and the mask after that may take many steps."""
        guide = sequence.request.guide
        return bool(guide and sequence.length > len(sequence.token_ids) and not guide.is_quick)

    def _reserve_prefill(self, sequence: Sequence, budget: int) -> int:
        """How many of its tokens this step takes."""
        is_new = not sequence.tables
        if is_new and not self.states.start(sequence):
            return 0
        count = self.states.next_stop(sequence) - sequence.num_computed
        count = min(count, self._num_wanted(sequence))
        if self._capabilities.chunks_prompts:
            count = min(count, budget)
        # A whole prompt may exceed the budget only on its own.
        fits = count <= budget or budget == self._limits.max_batch_prefill_tokens
        if not (fits and self._reserve(sequence, count)):
            if is_new:
                self.states.release(sequence)
            return 0
        if sequence.num_cached is None:
            sequence.num_cached = min(sequence.num_computed, len(sequence.request.prompt_ids))
        return count

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Preempts others if need be."""
        while not self.states.reserve(sequence, sequence.num_computed + count):
            if not (victim := self._choose_victim(sequence)):
                return False
            self.states.release(victim)
            self.num_preemptions += 1
        return True

    def _draft(self, sequence: Sequence, spare_rows: int) -> list[int]:
        """Only as many tokens as fit without preempting anyone, or changing the variant."""
        assert sequence.drafter is not None
        room = min(self.states.room_for_drafts(sequence), spare_rows)
        most = min(self._limits.max_draft_tokens, sequence.num_left, room)
        draft = sequence.drafter.draft(sequence.token_ids, most)
        length = len(sequence.token_ids) + len(draft)
        variant = self._capabilities.kv_variant(len(sequence.request.prompt_ids), length)
        if variant != sequence.variant:
            return []
        self.states.extend(sequence, length)
        return draft

    def _own_blocks(self, sequence: Sequence) -> int:
        """The most that its known tokens take at a time, beside what it shares."""
        is_chunked, length = self._capabilities.chunks_prompts, sequence.length
        step_tokens = self._limits.max_batch_prefill_tokens if is_chunked else length
        return self._limits.blocks_held(length, step_tokens, sequence.num_shared_blocks)

    def _count_shared(self, new: Sequence) -> tuple[int, Sequence | None]:
        """How many of its blocks a moving sequence holds, or will have computed before it."""
        most, size = self.states.num_reusable_blocks(new), self._limits.block_size
        count, leader = 0, None
        for other in self.sequences:
            end = 0 if self._is_paused(other) else min(most, len(other.token_ids) // size)
            # A key stands for all the blocks before it too, so none is compared twice.
            while count < end and other.key(count, size) == new.key(count, size):
                count, leader = count + 1, other
        return count, leader

    def _waits_for_copy(self, sequence: Sequence) -> bool:
        """Whether an older one is on its way to where they part, and will leave its state there."""
        leader, point = sequence.leader, sequence.num_shared_blocks * self._limits.block_size
        if sequence.tables or not leader or leader not in self.sequences:
            return False
        return leader.num_computed <= point and not self._is_held_up(leader)

    def _num_wanted(self, sequence: Sequence) -> int:
        """The most tokens of this sequence that the executor could take now."""
        if not self._capabilities.fixed_slots:
            return sequence.num_pending
        return 1 if sequence.num_computed else sequence.next_predicted

    def _is_paused(self, sequence: Sequence) -> bool:
        return sequence.num_uncollected >= self._limits.max_outputs_ahead

    def _is_held_up(self, sequence: Sequence) -> bool:
        return self._is_paused(sequence) or sequence.is_compiling

    def _check_variant(self, sequence: Sequence) -> None:
        lengths = len(sequence.request.prompt_ids), sequence.length
        if (variant := self._capabilities.kv_variant(*lengths)) != sequence.variant:
            self.states.release(sequence)
            sequence.change_variant(variant)

    def _choose_victim(self, needy: Sequence) -> Sequence | None:
        by_age = list(self.sequences)
        newer = by_age[by_age.index(needy) + 1 :]
        weights = needy.request.weights
        resting = [s for s in by_age if self._is_paused(s) or s.request.weights != weights]
        candidates = newer + resting
        return next((s for s in reversed(candidates) if s.tables), None)

    def _advance(self, sequence: Sequence, count: int, place: int) -> Chunk:
        start, end = sequence.num_computed, sequence.num_computed + count
        self.states.advance(sequence, end)
        # The logits at position p score the token at p + 1.
        if scored := sequence.unscored:
            scored = scored[: max(0, end + 1 - scored.start)]
            sequence.unscored = sequence.unscored[len(scored) :]
        return self._chunk(sequence, start, end, scored, place)

    @staticmethod
    def _chunk(own: Sequence, start: int, end: int, scored: range, place: int) -> Chunk:
        length, source = own.length, own.place
        own.length, own.place = length + (end == length), place
        return Chunk(
            own.request, own.token_ids, start, end, own.tables, scored, 0, own.slots,
            length, source, own.tables_key, own.notes,
        )  # fmt: skip
