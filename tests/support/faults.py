"""Faults of the kinds that have turned into gibberish elsewhere, put into the production path."""

from dataclasses import replace
from unittest.mock import patch

import torch
from msgspec import structs

from shardline_shard.engine.blocks import BlockPool
from shardline_shard.engine.scheduler import Scheduler
from shardline_shard.executors.eager import DecoderExecutor
from shardline_shard.model import rope, weights
from shardline_shard.ops import rounding
from shardline_shard.ops.codes import Codes


def wrong_rope_base():
    rotation = rope._rotation
    return patch.object(
        rope, "_rotation", lambda r, plan: rotation(replace(r, theta=r.theta / 10), plan)
    )


def with_blocks(chunk, blocks):
    """In place of its first table."""
    return structs.replace(chunk, tables=[blocks, *chunk.tables[1:]], key=0)


def crossed_kv_slots():
    """In a batch, two requests that are decoding get each other's KV."""
    run = DecoderExecutor.run

    def crossed(self, plan):
        if len(plan) > 1 and all(
            chunk.start >= len(chunk.request.prompt_ids) for chunk in plan[:2]
        ):
            pairs = zip(plan[:2], plan[1::-1], strict=True)
            plan = [
                with_blocks(own, [other.tables[0][0], *own.tables[0][1:]]) for own, other in pairs
            ] + plan[2:]
        return run(self, plan)

    return patch.object(DecoderExecutor, "run", crossed)


def transposed_weight(name="1.attention_out"):
    """One matrix, of one layer, is laid out the wrong way round."""
    matrix = weights.Loader.load

    def wrong(self, own_name):
        if own_name != name:
            return matrix(self, own_name)
        values = torch.cat([*self._rows(weight := self._tables[0][name])]).T
        return self._ops.matrix([values.reshape(weight.shape)], weight.shape, None)

    return patch.object(weights.Loader, "load", wrong)


def corrupt_scales():
    """Each row gets its neighbour's int8 scales."""
    rounded = rounding.rounded

    def shifted(rows, *packing):
        codes = rounded(rows, *packing)
        return codes if packing else codes._replace(scales=codes.scales.roll(1, dims=0))

    return patch.object(rounding, "rounded", shifted)


def spoilt_codes(change):
    """The device gets each 4-bit matrix with `change` made to its codes."""
    cut = Codes.cut
    return patch.object(Codes, "cut", lambda *args: change(cut(*args)))


def swapped_nibbles():
    return spoilt_codes(
        lambda c: c._replace(values=c.values.reshape(-1, 2).flip(1).view_as(c.values))
    )


def shifted_groups():
    return spoilt_codes(lambda codes: codes._replace(scales=codes.scales.roll(1, dims=1)))


def wrong_input(is_hit):
    """A chunk for which `is_hit(row, chunk)` holds is computed with its last token replaced."""
    run = DecoderExecutor.run

    def spoil(chunk):
        ids = [*chunk.token_ids]
        ids[chunk.end - 1] = 3 + ids[chunk.end - 1] % 7
        return structs.replace(chunk, token_ids=ids)

    def spoiled(self, plan):
        return run(self, [spoil(c) if is_hit(row, c) else c for row, c in enumerate(plan)])

    return patch.object(DecoderExecutor, "run", spoiled)


def _with_chunks(change):
    run = DecoderExecutor.run
    return patch.object(DecoderExecutor, "run", lambda self, plan: run(self, [*map(change, plan)]))


def adjacent_blocks():
    """The block table is read as if each block followed the first."""

    def wrong(chunk):
        first = chunk.tables[0][0]
        if len(chunk.tables[0]) < 3 or first > max(chunk.tables[0][1:]) - len(chunk.tables[0]):
            return chunk  # which keeps it within the pool
        return with_blocks(chunk, range(first, first + len(chunk.tables[0])))

    return _with_chunks(wrong)


def second_block_unread():
    """Once a request is decoding in its third block, it reads the first in place of the second."""
    return _with_chunks(
        lambda c: (
            with_blocks(c, [c.tables[0][0], c.tables[0][0], *c.tables[0][2:]])
            if len(c.tables[0]) > 2 and c.start >= len(c.request.prompt_ids)
            else c
        )
    )


def lost_end_of_chunk():
    """A chunk that is not a prompt's last leaves out what is past its last whole block."""
    advance = Scheduler._advance

    def wrong(self, *given):
        chunk = advance(self, *given)
        whole = chunk.end - chunk.end % self._limits.block_size
        return chunk if chunk.samples or whole <= chunk.start else structs.replace(chunk, end=whole)

    return patch.object(Scheduler, "_advance", wrong)


def wrong_cached_block():
    """A hit of several blocks gives another prompt's block in place of its last."""
    find = BlockPool.find

    def wrong(self, keys):
        blocks = find(self, keys)
        others = [block for block in self._idle if block not in blocks]
        return [*blocks[:-1], others[-2]] if len(blocks) > 1 and others[1:] else blocks

    return patch.object(BlockPool, "find", wrong)
