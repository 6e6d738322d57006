"""Faults of the kinds that have turned into gibberish elsewhere, put into the production path."""

from dataclasses import replace
from unittest.mock import patch

import torch

from shardline_shard.devices import int8
from shardline_shard.devices.executor import DecoderExecutor
from shardline_shard.model import rope, weights


def wrong_rope_base():
    rotation = rope.rotation
    return patch.object(
        rope, "rotation", lambda r, plan: rotation(replace(r, theta=r.theta / 10), plan)
    )


def crossed_kv_slots():
    """In a batch, two requests that are decoding get each other's KV."""
    run = DecoderExecutor.run

    def crossed(self, plan):
        if len(plan) > 1 and all(
            chunk.start >= len(chunk.request.prompt_ids) for chunk in plan[:2]
        ):
            pairs = zip(plan[:2], plan[1::-1], strict=True)
            plan = [
                replace(own, blocks=[other.blocks[0], *own.blocks[1:]]) for own, other in pairs
            ] + plan[2:]
        return run(self, plan)

    return patch.object(DecoderExecutor, "run", crossed)


def transposed_weight(name="1.attention_out"):
    """One matrix, of one layer, is laid out the wrong way round."""
    matrix = weights.Loader.matrix

    def wrong(self, own_name):
        if own_name != name:
            return matrix(self, own_name)
        values = torch.cat([*self._rows(weight := self._tables[0][name])]).T
        return self._ops.matrix([values.reshape(weight.shape)], weight.shape, None)

    return patch.object(weights.Loader, "matrix", wrong)


def corrupt_scales():
    """Each row gets its neighbour's int8 scales."""
    quantise = int8.quantise

    def shifted(rows):
        codes, scales = quantise(rows)
        return codes, scales.roll(1, dims=0)

    return patch.object(int8, "quantise", shifted)


def wrong_input(is_hit):
    """A chunk for which `is_hit(row, chunk)` holds is computed with its last token replaced."""
    run = DecoderExecutor.run

    def spoil(chunk):
        ids = [*chunk.token_ids]
        ids[chunk.end - 1] = 3 + ids[chunk.end - 1] % 7
        return replace(chunk, token_ids=ids)

    def spoiled(self, plan):
        return run(self, [spoil(c) if is_hit(row, c) else c for row, c in enumerate(plan)])

    return patch.object(DecoderExecutor, "run", spoiled)
