"""Run a step plan on transformers-neuronx's model, and sample on the host.

The library has two calls, told apart by the width of their input. A prefill fills one slot from
position 0. A decode adds a token to every slot, and a slot that it is not told about gets token 0
at position 0, over whatever was there.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.errors import RequestError
from shardline_shard.base.plan import Chunk, ChunkResult
from shardline_shard.sampling.answers import answer
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.rows import predicting_positions


class LegacyExecutor:
    def __init__(self, model: Any, slot_tokens: int, chooser: Chooser) -> None:
        self._model = model
        self._slot_tokens = slot_tokens
        self._chooser = chooser
        self._spoiled_slots: set[int] = set()  # their KV may hold NaN

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> list[ChunkResult | RequestError]:
        for slot in self._spoiled_slots & {_slot(chunk) for chunk in plan if chunk.start == 0}:
            # Attention hides old KV by multiplying it by 0, which does not hide NaN.
            self._spoiled_slots.remove(slot)
            self._prefill(slot, [0] * self._slot_tokens)

        # The decode goes first, since it may overwrite the slots that are about to be filled.
        logits: dict[int, Tensor] = {}
        narrow = [chunk for chunk in plan if chunk.end - chunk.start <= 1]
        if any(chunk.end > chunk.start for chunk in narrow):
            logits |= self._decode(narrow)
        for chunk in plan:
            if chunk.end - chunk.start > 1:
                logits |= self._prefill(_slot(chunk), chunk.token_ids[: chunk.end])

        rows = (logits[_slot(chunk)][None] for chunk in plan if predicting_positions(chunk))
        return answer(self._chooser, plan, rows)

    def _prefill(self, slot: int, token_ids: Sequence[int]) -> dict[int, Tensor]:
        return self._forward([slot], [token_ids], [range(len(token_ids))])

    def _decode(self, chunks: Sequence[Chunk]) -> dict[int, Tensor]:
        """An empty chunk computes its next token early, which leaves its past as it was."""
        token_ids = [[chunk.token_ids[chunk.start]] for chunk in chunks]
        return self._forward(list(map(_slot, chunks)), token_ids, [[c.start] for c in chunks])

    def _forward(
        self,
        slots: Sequence[int],
        token_ids: Sequence[Sequence[int]],
        positions: Sequence[Sequence[int]],
    ) -> dict[int, Tensor]:
        logits: Tensor = self._model(
            input_ids=torch.tensor(token_ids),
            cache_ids=torch.tensor(positions),
            start_ids=torch.tensor(slots),
        ).contiguous()  # [slots, vocabulary]
        are_finite = logits.sum(dim=1).isfinite().tolist()
        self._spoiled_slots |= {s for s, good in zip(slots, are_finite, strict=True) if not good}
        return dict(zip(slots, logits, strict=True))


def _slot(chunk: Chunk) -> int:
    return chunk.tables[0][0]
