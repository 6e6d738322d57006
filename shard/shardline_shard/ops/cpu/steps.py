"""Lay out a step's plan for the kernels, as kernels/step.h has it."""

from array import array
from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p

from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span
from shardline_shard.ops.cpu.library import address, checked, fields


class Step(Structure):
    """There is one for all steps, and it is filled anew for each."""

    _fields_ = fields(c_void_p, "spans pieces blocks rotations") + fields(
        c_int64, "num_spans num_pieces table_length tokens rotated_pairs longest"
    )
    num_tables = num_ropes = 0
    num_blocks = num_slots = 0  # of the largest pools so far

    @property
    def form(self) -> tuple[int, ...]:
        """All that the ops check of a step, and so all that a replay relies on."""
        return self.tokens, self.num_tables, self.num_ropes, self.rotated_pairs

    def fill(
        self, plan: Sequence[Span], rotations: Tensor | None, block_size: int, tile_rows: int
    ) -> None:
        spans, pieces, row, entry = array("i"), array("i"), 0, 0
        tables = [array("i") for _ in plan[0].tables]
        for span in plan:
            start, end = span.start, span.end
            if self.num_slots and not 0 <= min(span.slots) <= max(span.slots) < self.num_slots:
                raise ValueError(f"A span has slots {span.slots}, of {self.num_slots}.")
            spans.extend((row, end - start, start, *span.slots, end - start - span.num_drafted))
            # This many tokens fill whole tiles, however many query heads share a KV head.
            for position in range(start, end, tile_rows):
                count = min(tile_rows, end - position)
                pieces.extend((row, count, position, entry))
                row += count
            needed = blocks_for(end, block_size)
            entry += needed
            for table, own in zip(tables, span.tables, strict=True):
                table.extend(own[:needed])
        blocks = sum(tables, array("i"))
        if self.num_blocks and (
            len(blocks) < entry * len(tables) or max(blocks) >= self.num_blocks
        ):
            raise ValueError(
                f"A block table is too short, or goes beyond {self.num_blocks} blocks."
            )

        self.num_ropes, self.rotated_pairs = 0, 0
        if rotations is not None:
            self.num_ropes, self.rotated_pairs = len(rotations), rotations.shape[-1]
            rotations = checked(rotations, (self.num_ropes, row, 2, self.rotated_pairs))
        self.spans, self.pieces, self.blocks = (a.buffer_info()[0] for a in (spans, pieces, blocks))
        self.rotations, self.longest = address(rotations), max(span.end for span in plan)
        self.num_spans, self.num_pieces, self.tokens = len(plan), len(pieces) // 4, row
        self.num_tables, self.table_length = len(tables), entry
        self._memory = spans, pieces, blocks, rotations
